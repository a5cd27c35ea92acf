//! `policy suggest`: a tighter policy, from what has been used.

mod baseline;
mod changes;
mod draft;

use std::{fmt::Write, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use api::{Audited, GetVersionRequest};
use baseline::Baseline;
use changes::Suggestion;
use draft::Draft;
use engine::replay::{Reporter, Ruling};
use foldhash::HashMap;
use policy::Policy;
use serde_json::{Value, json};

use crate::{
    operator::{Connection, audit::Selection},
    output::{Output, some, visible},
    policy_file,
    replay::{self, DAY, Source},
};

/// Where the changes cannot all be made at once, so many are tried one by one.
const MAX_TRIES: usize = 200;
const MAX_OUTLIERS_SHOWN: usize = 20;

#[derive(clap::Args)]
#[command(
    after_help = "Without --from, the baseline is the last 7 days of the audit. The output can be given to `patch`."
)]
pub(crate) struct Args {
    /// The policy to tighten [default: the version in force]
    file: Option<PathBuf>,
    /// Take the baseline from this audit export
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// The baseline begins at this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = crate::cli::time)]
    since: Option<i64>,
    /// It ends at this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = crate::cli::time)]
    until: Option<i64>,
    /// Whose calls it has [default: the policy's own, or the only one's; with --from, all]
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    #[command(flatten)]
    limit: policy_file::Limit,
}

pub(crate) async fn execute(args: Args, connection: Connection, output: Output) -> Result<()> {
    ensure!(
        args.from.as_ref().is_none_or(|from| from != "-"),
        "the baseline is read three times, so --from needs a file"
    );
    let (label, source) = match &args.file {
        Some(file) => (file.clone(), policy_file::read(file, args.limit)?),
        None => {
            let request =
                GetVersionRequest { policy: args.policy.clone().unwrap_or_default(), version: 0, live_before: true };
            let found = connection.clone().open().await?.get_version(request).await?.into_inner();
            (format!("{}.yaml", found.version.unwrap_or_default().policy).into(), found.source)
        }
    };
    let policy = Arc::new(policy_file::compile(&label, &source)?);
    let selection = Selection { since: args.since, until: args.until, policy: args.policy, ..Selection::default() };
    let calls = Source::open(args.from, connection, selection, &policy.name, 7 * DAY, DAY).await?;

    let mut baseline = Baseline::default();
    replay::audit(&policy, &calls, |_| true, |event, _| baseline.add(&policy, event)).await?;
    ensure!(baseline.calls > 0, "no recorded call matches, so there is no baseline");
    let outliers = baseline.outliers();
    let is_usual =
        |event: &Audited| outliers.is_empty() || !outliers.contains_key(&event.conversation().map(String::from));
    let peaks = replay::audit(&policy, &calls, is_usual, |_, _| {}).await?;
    let suggestions = changes::find(
        &policy,
        &Draft::new(&source).context("the policy's layout cannot be edited")?,
        &baseline,
        &peaks,
    );
    let (changed, is_made) = apply(&source, &suggestions);

    let (mut reporter, mut refused) = (Reporter::new(0), HashMap::<_, u64>::default());
    let mut latest_causes = HashMap::default();
    let count = |event: &Audited, ruling: Ruling| {
        reporter.add_recorded(event, &ruling);
        let differs = |decision: &&_| ruling.differs_from(&Ruling::recorded(decision, event.outcome.as_ref()));
        if let Some(decision) = event.decision.as_ref().filter(differs) {
            let entry = policy.tool(&decision.tool).filter(|_| ruling.rule == "tools").map(|tool| tool.name.clone());
            let own = (ruling.rule, entry);
            // The calls after a stop count against the change that led to it.
            let cause = latest_causes.entry(event.conversation().map(String::from)).or_insert_with(|| own.clone());
            if own.0 != engine::ALREADY_STOPPED {
                *cause = own;
            }
            *refused.entry(cause.clone()).or_default() += 1;
        }
    };
    replay::audit(&Arc::new(policy_file::compile(&label, &changed)?), &calls, |_| true, count).await?;
    let (report, label) = (reporter.finish(), label.display().to_string());

    let mut text =
        format!("The baseline has {} call(s) in {} conversation(s).\n", baseline.calls, baseline.conversations.len());
    let mut rows = Vec::new();
    for (Suggestion { change, evidence, rule, .. }, is_made) in suggestions.iter().zip(is_made) {
        let refuses = is_made.then(|| refused.get(rule).copied().unwrap_or_default());
        let result = refuses
            .map_or("The diff leaves it out: other settings, or an anchor, must change with it.".into(), |calls| {
                format!("In a replay it refuses {calls} call(s).")
            });
        writeln!(text, "\n{}\n  {}\n  {result}", visible(change, &[]), visible(evidence, &[]))?;
        rows.push(json!({"change": change, "evidence": evidence, "in_diff": is_made, "refuses": refuses}));
    }
    text += if suggestions.is_empty() { "\nThere is nothing to tighten.\n" } else { "" };
    text.extend(
        (!outliers.is_empty()).then(|| format!("\n{} conversation(s) lie far outside the baseline:\n", outliers.len())),
    );
    for ([tenant, user, _, id], why) in outliers.iter().take(MAX_OUTLIERS_SHOWN) {
        writeln!(
            text,
            "  {}",
            visible(
                &format!("{}, of {user} of {tenant}: {}", some(id.as_str()).unwrap_or("without an id"), why.join("; ")),
                &[]
            )
        )?;
    }
    write!(text, "\n{}", replay::describe(&report))?;
    let diff = policy::diff::unified(&label, &source, &label, &changed);
    let outliers = outliers.iter().map(
        |([tenant, user, _, id], why)| json!({"tenant": tenant, "user": user, "conversation": some(id), "why": why}),
    );
    let json = json!({
        "calls": baseline.calls, "conversations": baseline.conversations.len(), "suggestions": rows, "outliers": Value::from_iter(outliers),
        "changed": report.changed, "undecidable": report.undecidable, "diff": diff, "source": changed,
    });
    let comments: String = text.lines().map(|line| format!("{}\n", format!("# {line}").trim_end())).collect();
    Ok(output.print(&json, comments + &diff)?)
}

/// The text with as many of `suggestions` as leave a valid policy, and which those are.
fn apply(source: &str, suggestions: &[Suggestion]) -> (String, Vec<bool>) {
    let with = |source: &str, some: &[Suggestion]| {
        let mut draft = Draft::new(source)?;
        some.iter().try_for_each(|suggestion| suggestion.apply(&mut draft))?;
        draft.text().filter(|text| Policy::compile(text, None).is_ok())
    };
    if let Some(text) = with(source, suggestions) {
        return (text, vec![true; suggestions.len()]);
    }
    let mut text = source.to_owned();
    let try_one =
        |(index, one)| (index < MAX_TRIES).then(|| with(&text, one)).flatten().map(|changed| text = changed).is_some();
    let is_made = suggestions.chunks(1).enumerate().map(try_one).collect();
    (text, is_made)
}
