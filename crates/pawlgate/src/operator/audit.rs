use std::io::{self, BufWriter, Write};

use anyhow::Result;
use api::{AuditedCall, Change, ExportAuditRequest, ListChangesRequest, Outcome};
use chrono::SecondsFormat;
use serde::Serialize;
use serde_json::{json, value::RawValue};
use uuid::Uuid;

use crate::{
    cli,
    output::{Output, some, some_time, timestamp},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Write one JSON object a call, oldest first; without filters all of them, unfinished ones too
    Export {
        /// From this time, or this long ago
        #[arg(long, value_name = "TIME", value_parser = cli::time)]
        since: Option<i64>,
        /// Before this time, or this long ago
        #[arg(long, value_name = "TIME", value_parser = cli::time)]
        until: Option<i64>,
        /// Only under this policy
        #[arg(long, value_name = "NAME")]
        policy: Option<String>,
        /// Only of this tenant
        #[arg(long)]
        tenant: Option<String>,
        /// Only of this user
        #[arg(long)]
        user: Option<String>,
        /// Only to this tool
        #[arg(long)]
        tool: Option<String>,
        /// Only in this conversation
        #[arg(long, value_name = "ID")]
        conversation: Option<String>,
    },
    /// List what operators and breakers have changed, oldest first
    Changes {
        /// From this time, or this long ago
        #[arg(long, value_name = "TIME", value_parser = cli::time)]
        since: Option<i64>,
        /// At most this many of the latest
        #[arg(long, default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
        limit: u32,
    },
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let mut client = args.connection.open().await?;
    match args.command {
        Command::Export { since, until, policy, tenant, user, tool, conversation } => {
            let [policy, tenant, user, tool, conversation] =
                [policy, tenant, user, tool, conversation].map(Option::unwrap_or_default);
            let (since_us, until_us) = (since.unwrap_or_default(), until.map_or(0, |until| until.max(1)));
            export(client, ExportAuditRequest { policy, tenant, user, tool, conversation, since_us, until_us }).await
        }
        Command::Changes { since, limit } => {
            let changes = client
                .list_changes(ListChangesRequest { since_us: since.unwrap_or_default(), limit })
                .await?
                .into_inner()
                .changes;
            let row = |it: Change| json!({"time": some_time(it.at_us), "by": it.by, "action": it.action, "tenant": some(it.tenant), "detail": it.detail});
            Ok(output.table(
                changes.into_iter().map(row).collect(),
                &["time", "by", "action", "tenant", "detail"],
                "Nothing has been changed.",
            )?)
        }
    }
}

async fn export(mut client: super::Client, request: ExportAuditRequest) -> Result<()> {
    let mut pages = client.export_audit(request).await?.into_inner();
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout());
    while let Some(page) = pages.message().await? {
        for line in page.calls.iter().filter_map(Line::new) {
            serde_json::to_writer(&mut out, &line).map_err(io::Error::from)?;
            out.write_all(b"\n")?;
        }
    }
    Ok(out.flush()?)
}

#[derive(Serialize)]
struct Line<'a> {
    id: Uuid,
    time: String,
    tenant: &'a str,
    user: &'a str,
    agent: Option<&'a str>,
    client: &'a str,
    conversation: Option<&'a str>,
    tool: &'a str,
    arguments: Option<Box<RawValue>>,
    set_args: Option<Box<RawValue>>,
    verdict: &'a str,
    code: Option<&'a str>,
    rule: &'a str,
    message: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval_id: Option<String>,
    alerts: &'a [String],
    outcome: Option<Ended<'a>>,
    mode: &'a str,
    policy: &'a str,
    policy_version: u64,
    door: &'a str,
    node: &'a str,
}

#[derive(Serialize)]
struct Ended<'a> {
    status: &'a str,
    duration_ms: f64,
    detail: Option<&'a str>,
}

impl<'a> Line<'a> {
    fn new(call: &'a AuditedCall) -> Option<Self> {
        let decision = call.decision.as_ref()?;
        let some = |text: &'a String| some(text.as_str());
        // In JSON a line break can only be space between tokens, and here it would end the line.
        let json = |text: &str| RawValue::from_string(text.replace(['\n', '\r'], " ")).ok();
        let ended = |it: &'a Outcome| Ended {
            status: &it.status,
            duration_ms: it.duration_us as f64 / 1e3,
            detail: some(&it.detail),
        };
        Some(Self {
            id: Uuid::from_slice(&decision.call_id).unwrap_or_default(),
            time: timestamp(decision.at_us, SecondsFormat::Micros),
            tenant: &decision.tenant,
            user: &decision.user,
            agent: some(&decision.agent),
            client: &decision.client,
            conversation: some(&decision.conversation),
            tool: &decision.tool,
            arguments: json(&decision.arguments),
            set_args: json(&decision.set_args),
            verdict: if decision.code.is_empty() { "allow" } else { "refuse" },
            code: some(&decision.code),
            rule: &decision.rule,
            message: some(&decision.message),
            approval_id: crate::output::some(decision.approval_id.clone()),
            repeats: (decision.repeats > 0).then_some(decision.repeats),
            alerts: &decision.alerts,
            outcome: call.outcome.as_ref().map(ended),
            mode: if decision.observed { "observe" } else { "enforce" },
            policy: &decision.policy,
            policy_version: decision.policy_version,
            door: &decision.door,
            node: &call.node,
        })
    }
}
