use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use api::{Breaker, ListBreakersRequest, SetBreakerRequest};
use serde_json::{Value, json};

use crate::{
    cli,
    output::{Output, some, some_time},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// [default: all when listing, else the only one]
    #[arg(long, global = true, value_name = "NAME", default_value = "", hide_default_value = true)]
    policy: String,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the breakers that are open, or were within the last day (the default)
    List,
    /// Open a tool's breaker
    Open {
        tool: String,
        /// Why, for other operators
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        /// Probe the tool after this long [default: it stays open until it is reset]
        #[arg(long, visible_alias = "for", value_name = "DURATION", value_parser = cli::duration)]
        expire: Option<Duration>,
    },
    /// Close a tool's breaker, and forget its failures
    Reset { tool: String },
}

pub(crate) async fn execute(Args { command, policy, connection }: Args, output: Output) -> Result<ExitCode> {
    let mut client = connection.open().await?;
    let request = match command.unwrap_or(Command::List) {
        Command::List => {
            let breakers = client.list_breakers(ListBreakersRequest { policy }).await?.into_inner().breakers;
            output.table(
                breakers.iter().map(row).collect(),
                &["policy", "tool", "state", "since", "until", "cause"],
                "All breakers are closed.",
            )?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Open { tool, reason, expire } => {
            SetBreakerRequest { policy, tool, open: true, reason, ttl_seconds: cli::seconds(expire) }
        }
        Command::Reset { tool } => SetBreakerRequest { policy, tool, ..Default::default() },
    };
    let answer = client.set_breaker(request).await?.into_inner();
    let breaker = answer.breaker.unwrap_or_default();
    super::reach::print(
        answer.reach,
        row(&breaker),
        &format!("The breaker of `{}` is {};", breaker.tool, breaker.state),
        output,
    )
}

fn row(Breaker { policy, tool, state, cause, since_us, until_us }: &Breaker) -> Value {
    json!({"policy": policy, "tool": tool, "state": state, "cause": some(cause), "since": some_time(*since_us), "until": some_time(*until_us)})
}
