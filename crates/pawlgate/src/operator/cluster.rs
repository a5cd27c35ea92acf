use anyhow::Result;
use api::{AddMemberRequest, GetClusterRequest, Member, RemoveMemberRequest};
use serde_json::{Value, json};

use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the control nodes
    Status,
    /// Make a running control node a member, in place of any earlier one at its URL
    Add { url: String },
    /// Take a control node out of the cluster
    Remove {
        #[arg(value_name = "ID|URL")]
        member: String,
    },
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let mut client = args.connection.open().await?;
    match args.command {
        Command::Status => {}
        Command::Add { url } => _ = client.add_member(AddMemberRequest { url }).await?,
        Command::Remove { member } => _ = client.remove_member(RemoveMemberRequest { member }).await?,
    }
    let members = client.get_cluster(GetClusterRequest {}).await?.into_inner().members;
    let columns = ["id", "url", "state", "has_quorum", "applied_index", "enforcers"];
    Ok(output.table(
        members.into_iter().map(row).collect(),
        &columns,
        "This node is not part of a cluster yet; its log says what it waits for.",
    )?)
}

fn row(Member { id, url, state, applied_index, compacted_index, enforcers, has_quorum }: Member) -> Value {
    if state == "unreachable" {
        return json!({"id": id, "url": url, "state": state});
    }
    json!({
        "id": id, "url": url, "state": state, "has_quorum": has_quorum, "applied_index": applied_index,
        "compacted_index": compacted_index, "enforcers": enforcers,
    })
}
