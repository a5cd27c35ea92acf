use anyhow::Result;
use api::{Budget, GrantBudgetRequest, Holder, ListBudgetsRequest};
use serde_json::{Value, json};

use crate::output::{Output, some};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// [default: all when listing, else the only one]
    #[arg(long, global = true, value_name = "NAME")]
    policy: Option<String>,
    #[arg(long, global = true, help_heading = "Whose")]
    tenant: Option<String>,
    #[arg(long, global = true, help_heading = "Whose")]
    user: Option<String>,
    #[arg(long, global = true, help_heading = "Whose")]
    conversation: Option<String>,
    /// Also names a user's conversation that has no id
    #[arg(long, global = true, help_heading = "Whose")]
    agent: Option<String>,
    #[arg(long, global = true, help_heading = "Whose")]
    client: Option<String>,
    /// For a budget `per: [tool]`
    #[arg(long, global = true, help_heading = "Whose")]
    model: Option<String>,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List what is spent and what is left, the fullest first (the default)
    List {
        /// Only this budget
        name: Option<String>,
    },
    /// Top up one holder's budget
    Grant {
        name: String,
        tokens: u64,
        /// Why, for the record
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let (mut client, policy) = (args.connection.open().await?, args.policy.unwrap_or_default());
    let holder = Some(Holder::of(
        [args.tenant, args.user, args.conversation, args.agent, args.client, args.model].map(Option::unwrap_or_default),
    ));
    match args.command.unwrap_or(Command::List { name: None }) {
        Command::List { name } => {
            let budgets = client
                .list_budgets(ListBudgetsRequest { policy, name: name.unwrap_or_default(), holder })
                .await?
                .into_inner()
                .budgets;
            let columns =
                ["policy", "budget", "holder", "span", "tokens", "hard_stop", "granted", "spent", "reserved", "left"];
            Ok(output.table(budgets.iter().map(row).collect(), &columns, "No such budget has been used.")?)
        }
        Command::Grant { name, tokens, reason } => {
            let budget = client
                .grant_budget(GrantBudgetRequest { policy, name, holder, tokens, reason })
                .await?
                .into_inner()
                .budget
                .unwrap_or_default();
            let left = budget.left.map(|left| format!("; {left} are left")).unwrap_or_default();
            Ok(output.print(&row(&budget), format!("Granted {tokens} tokens of `{}`{left}.", budget.name))?)
        }
    }
}

fn row(it: &Budget) -> Value {
    let holder = it.holder.clone().unwrap_or_default();
    let mut row = json!({
        "policy": it.policy, "budget": it.name, "holder": holder.describe(), "span": it.span, "tokens": it.tokens, "hard_stop": it.hard_stop,
        "granted": it.granted, "spent": it.spent, "reserved": it.reserved, "left": it.left,
    });
    row.as_object_mut().into_iter().for_each(|row| {
        row.extend(Holder::NAMES.into_iter().zip(holder.parts()).map(|(name, part)| (name.into(), json!(some(part)))))
    });
    row
}
