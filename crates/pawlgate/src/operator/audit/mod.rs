mod timeline;

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::Result;
use api::{Audited, Change, ExportAuditRequest, Finding, ListChangesRequest, VerifyAuditRequest, VerifyAuditResponse};
use serde_json::{Value, json};

use super::Client;
use crate::{
    cli, export,
    output::{Output, some, some_time, visible},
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
    /// List the latest calls that match, oldest first
    Search {
        #[command(flatten)]
        filter: Filter,
        /// At most this many
        #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
        limit: u64,
    },
    /// Show a conversation or a trace as a timeline
    Show(timeline::Args),
    /// Write one JSON object a call, oldest first; without filters all of them, unfinished ones too
    Export {
        #[command(flatten)]
        filter: Filter,
        /// Give users' messages, failed authentication and operators' changes lines of their own
        #[arg(long)]
        events: bool,
    },
    /// Check that no record has been edited, removed or lost
    Verify {
        /// Only from the day (UTC) of this time on, or of this long ago
        #[arg(long, value_name = "TIME", value_parser = cli::time)]
        since: Option<i64>,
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

/// Which calls a command is about.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct Selection {
    /// From this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = cli::time)]
    pub(crate) since: Option<i64>,
    /// Before this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = cli::time)]
    pub(crate) until: Option<i64>,
    /// Only under this policy
    #[arg(long, value_name = "NAME")]
    pub(crate) policy: Option<String>,
    /// Only of this tenant
    #[arg(long)]
    pub(crate) tenant: Option<String>,
    /// Only of this user
    #[arg(long)]
    pub(crate) user: Option<String>,
    /// Only of this agent
    #[arg(long)]
    pub(crate) agent: Option<String>,
    /// Only to this tool; `*` stands for any text
    #[arg(long)]
    pub(crate) tool: Option<String>,
    /// Only in this conversation
    #[arg(long, value_name = "ID")]
    pub(crate) conversation: Option<String>,
    /// Only in this trace, or only the call with this id
    #[arg(long, value_name = "ID")]
    pub(crate) trace: Option<uuid::Uuid>,
}

#[derive(clap::Args)]
struct Filter {
    #[command(flatten)]
    selection: Selection,
    /// Only those that were allowed, or refused
    #[arg(long, value_parser = ["allow", "refuse"])]
    verdict: Option<String>,
    /// Only calls that were refused, or failed, with this code; `unauthenticated` gives failed authentication
    #[arg(long, value_parser = clap::builder::PossibleValuesParser::new(engine::Code::ALL.map(engine::Code::name).into_iter().chain([STRANGERS])))]
    code: Option<String>,
}

const STRANGERS: &str = "unauthenticated";

impl Selection {
    pub(crate) fn request(&self) -> ExportAuditRequest {
        let Self { since, until, policy, tenant, user, agent, tool, conversation, trace } = self.clone();
        let [policy, tenant, user, agent, tool, conversation, trace] =
            [policy, tenant, user, agent, tool, conversation, trace.map(String::from)].map(Option::unwrap_or_default);
        let (since_us, until_us) = (since.unwrap_or_default(), until.map_or(0, |until| until.max(1)));
        ExportAuditRequest {
            policy,
            tenant,
            user,
            agent,
            tool,
            conversation,
            trace,
            since_us,
            until_us,
            ..Default::default()
        }
    }
}

impl Filter {
    fn request(self) -> ExportAuditRequest {
        let (verdict, code) = (self.verdict.unwrap_or_default(), self.code.unwrap_or_default());
        ExportAuditRequest { entries: code == STRANGERS, verdict, code, ..self.selection.request() }
    }
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<ExitCode> {
    let mut client = args.connection.open().await?;
    match args.command {
        Command::Search { filter, limit } => {
            let mut events =
                collect(&mut client, ExportAuditRequest { newest_first: true, limit, ..filter.request() }).await?;
            events.reverse();
            if output.json {
                print_json(events)?;
            } else {
                let columns =
                    ["time", "id", "tenant", "user", "conversation", "tool", "verdict", "code", "rule", "outcome"];
                output.table(events.iter().map(row).collect(), &columns, "No call matches.")?;
            }
        }
        Command::Show(args) => timeline::show(args, &mut client, output).await?,
        Command::Export { filter, events } => {
            let request = filter.request();
            let has_own_lines = events || request.entries;
            let (mut out, mut lines) = (BufWriter::with_capacity(1 << 16, io::stdout()), export::Lines::default());
            let write = |event| {
                if has_own_lines {
                    writeln!(out, "{}", export::any_event(event)?)?;
                } else if let Some(line) = lines.take(event) {
                    serde_json::to_writer(&mut out, &line).map_err(io::Error::from)?;
                    out.write_all(b"\n")?;
                }
                Ok(())
            };
            each(&mut client, ExportAuditRequest { entries: true, changes: events, ..request }, write).await?;
            out.flush()?;
        }
        Command::Verify { since } => {
            return verify(
                client.verify_audit(VerifyAuditRequest { since_us: since.unwrap_or_default() }).await?.into_inner(),
                output,
            );
        }
        Command::Changes { since, limit } => {
            let changes = client
                .list_changes(ListChangesRequest { since_us: since.unwrap_or_default(), limit })
                .await?
                .into_inner()
                .changes;
            let row = |it: Change| json!({"time": some_time(it.at_us), "by": it.by, "action": it.action, "tenant": some(it.tenant), "detail": it.detail});
            output.table(
                changes.into_iter().map(row).collect(),
                &["time", "by", "action", "tenant", "detail"],
                "Nothing has been changed.",
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn each(
    client: &mut Client,
    request: ExportAuditRequest,
    mut take: impl FnMut(Audited) -> Result<()>,
) -> Result<()> {
    let mut pages = client.export_audit(request).await?.into_inner();
    while let Some(page) = pages.message().await? {
        page.events.into_iter().try_for_each(&mut take)?;
    }
    Ok(())
}

pub(crate) async fn collect(client: &mut Client, request: ExportAuditRequest) -> Result<Vec<Audited>> {
    let mut events = Vec::new();
    let push = |event| {
        events.push(event);
        Ok(())
    };
    each(client, request, push).await.map(|()| events)
}

fn print_json(events: Vec<Audited>) -> Result<()> {
    let lines = events.into_iter().map(export::any_event).collect::<Result<Vec<_>, _>>()?;
    Ok(writeln!(io::stdout(), "[{}]", lines.join(","))?)
}

fn row(event: &Audited) -> Value {
    let ([tenant, user, _, conversation], time) = (event.whose().map(some), some_time(event.at_us()));
    match (&event.decision, &event.entry) {
        (Some(it), _) => json!({
            "time": time, "id": api::id(&it.call_id), "tenant": tenant, "user": user, "conversation": conversation, "tool": it.tool,
            "verdict": if it.code.is_empty() { "allow" } else if it.observed { "would refuse" } else { "refuse" },
            "code": some(&it.code).or(event.outcome.as_ref().and_then(|outcome| some(&outcome.code))), "rule": it.rule, "outcome": event.outcome.as_ref().map(|outcome| &outcome.status),
        }),
        (_, Some(it)) => json!({
            "time": time, "id": api::id(&it.id), "user": it.address, "verdict": "refuse", "code": it.kind, "rule": it.text,
            "outcome": (it.repeats > 0).then(|| format!("and {} more", it.repeats)),
        }),
        _ => Value::Null,
    }
}

fn verify(
    VerifyAuditResponse { records, batches, expired, findings }: VerifyAuditResponse,
    output: Output,
) -> Result<ExitCode> {
    let faults = findings.iter().filter(|finding| finding.kind != "restarted").count();
    let line = |it: &Finding| {
        let when = match (some_time(it.from_us), some_time(it.to_us)) {
            (Some(from), Some(to)) => format!(" From {from} to {to}."),
            (None, Some(last)) => format!(" Its last record is of {last}."),
            _ => String::new(),
        };
        format!("{:<10} {}{when}\n", it.kind, visible(&it.text, &[]))
    };
    let mut text: String = findings.iter().map(line).collect();
    text += &format!(
        "Checked {records} record(s) in {batches} batch(es): {}.",
        if faults == 0 { "the record is whole".into() } else { format!("{faults} fault(s)") }
    );
    text.extend((expired > 0).then(|| format!(" Retention has dropped {expired} partition(s).")));
    let findings = findings.iter().map(|it| json!({"kind": it.kind, "text": it.text, "node": some(&it.node), "from": some_time(it.from_us), "to": some_time(it.to_us)}));
    output.print(&json!({"ok": faults == 0, "records": records, "batches": batches, "expired": expired, "findings": Value::from_iter(findings)}), text)?;
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
