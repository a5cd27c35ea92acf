//! `replay`: what a policy would have made of recorded calls.

mod files;
mod lines;
mod player;
mod recording;
mod report;
mod rerun;
mod source;

use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use api::Audited;
use engine::replay::{Replayer, Reporter, Ruling};
use files::Item;
use foldhash::HashMap;
use lines::Lines;
pub(crate) use player::Player;
use policy::{Policy, scenario::Who};
pub(crate) use recording::{Recording, Step};
pub(crate) use report::describe;
pub(crate) use source::Source;

use crate::{
    cli,
    operator::{Connection, audit::Selection, token},
    output::Output,
    policy_file,
};

pub(crate) const DAY: Duration = Duration::from_secs(86_400);

#[derive(clap::Args)]
#[command(
    after_help = "Without FILE, the calls come from the control plane, by default those of the last 24 hours. The filters choose \
    what is reported; all calls are replayed, since they spend from the same counters. A recording or a transcript names no caller, so there \
    --user, --tenant and --agent say who calls."
)]
pub(crate) struct Args {
    /// The policy to try
    #[arg(value_name = "POLICY")]
    candidate: PathBuf,
    /// An audit export, recordings, or OpenAI-style transcripts; gzipped or not; `-` for standard input
    file: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Also replay the calls of this long before, unreported, so that counters and conversations do not start empty
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = crate::cli::duration_or_zero)]
    warm_up: Duration,
    /// How many calls to list under each rule
    #[arg(long, default_value_t = 20, value_name = "N")]
    examples: usize,
    /// Exit with 3 if any call would be decided differently, or is undecidable
    #[arg(long)]
    check: bool,
    /// A role of the caller of recordings; repeat for several
    #[arg(long)]
    role: Vec<String>,
    /// A scope of that caller
    #[arg(long)]
    scope: Vec<String>,
    /// A claim of that caller: KEY=TEXT, or KEY:=JSON
    #[arg(long, value_name = "K=V", value_parser = token::claim)]
    claim: Vec<(String, String)>,
    #[command(flatten)]
    limit: policy_file::Limit,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    live: rerun::Args,
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<ExitCode> {
    let policy = Arc::new(policy_file::load(&args.candidate, args.limit)?);
    let claims =
        args.claim.iter().map(|(key, json)| Ok((key.clone(), serde_json::from_str(json)?))).collect::<Result<_>>()?;
    let (Selection { user, tenant, agent, .. }, anonymous) =
        (args.selection.clone(), policy.identity.anonymous.as_ref());
    let (user, tenant) =
        (user.or(anonymous.map(|it| it.user.clone())), tenant.or(anonymous.map(|it| it.tenant.clone())));
    let names_caller = !(args.role.is_empty() && args.scope.is_empty() && args.claim.is_empty());
    let Selection { since, until, policy: named, tool, conversation, trace, .. } = &args.selection;
    let filters_calls =
        since.or(*until).is_some() || trace.is_some() || [named, tool, conversation].iter().any(|it| it.is_some());
    let caller = Who {
        user,
        tenant,
        agent,
        roles: Some(args.role),
        scopes: Some(args.scope),
        claims: Some(claims),
        ..Who::default()
    }
    .caller();
    let roots = crate::tls::Roots::read(args.connection.tls_ca.as_deref())?.0;
    let source = Source::open(args.file, args.connection, args.selection, &policy.name, DAY, args.warm_up).await?;

    if args.live.model.is_some() {
        let recordings = gather(&source, args.live.conversations).await?;
        let (rerun, mut differing) = (rerun::Rerun::new(&args.live, &policy, &recordings, args.limit, roots)?, 0);
        for recording in &recordings {
            let report = rerun.play(recording, &caller).await?;
            differing += usize::from(report.differs());
            output.print(&serde_json::to_value(&report)?, report.describe())?;
        }
        eprintln!("Of {} conversation(s), {differing} went differently.", recordings.len());
        return Ok(if args.check && differing > 0 { cli::INCOMPLETE.into() } else { ExitCode::SUCCESS });
    }
    let (mut player, mut replayer) = (Player::new(Arc::clone(&policy), caller)?, Replayer::new(policy)?);
    let mut told = (Reporter::new(args.examples), output.json.then(Lines::new));
    let tell = |(reporter, lines): &mut (Reporter, Option<Lines>), event: &Audited, ruling: Ruling| {
        if source.selects(event) {
            reporter.add_recorded(event, &ruling);
            lines.iter_mut().for_each(|lines| lines.call(event, ruling.clone()));
        }
    };
    let mut take = |item| {
        match item {
            Item::Event(_) if names_caller => {
                bail!("--role, --scope and --claim are for recordings and transcripts; the audit has its callers")
            }
            Item::Recording(_) if filters_calls => bail!(
                "recordings and transcripts are replayed whole; of the filters they take only --user, --tenant and --agent"
            ),
            Item::Event(event) if source.is_foreign(&event) => {}
            Item::Event(event) => replayer.push(*event, &mut |event, ruling| tell(&mut told, event, ruling)),
            Item::Recording(recording) => {
                let rulings = player.play(&recording, &mut told.0);
                let steps =
                    recording.steps.iter().zip(rulings).map(|(step, ruling)| lines::Step::new(&step.tool, ruling));
                told.1
                    .as_mut()
                    .into_iter()
                    .for_each(|lines| lines.recording(&recording.id, &Vec::from_iter(steps.clone())));
            }
        }
        Ok(())
    };
    source.read(&mut take).await?;
    replayer.finish(&mut |event, ruling| tell(&mut told, event, ruling));

    let report = told.0.finish();
    ensure!(report.calls > 0 || output.json && !args.check, "there is no call to replay");
    match (told.1, player.result_bytes) {
        (Some(lines), _) => lines.finish()?,
        (None, (0, _)) => output.print(&serde_json::Value::Null, describe(&report))?,
        (None, (all, kept)) => {
            let text = format!("{}\nThe audit would keep {kept} of the results' {all} bytes.", describe(&report));
            output.print(&serde_json::Value::Null, text)?;
        }
    }
    Ok(if args.check && report.changed + report.undecidable > 0 { cli::INCOMPLETE.into() } else { ExitCode::SUCCESS })
}

/// The first conversations in which the user has said something.
async fn gather(source: &Source, most: usize) -> Result<Vec<Recording>> {
    let (mut recordings, mut gathered) = (Vec::new(), rerun::Gathered::default());
    let mut take = |item| {
        match item {
            Item::Event(event) if source.selects(&event) && !source.is_foreign(&event) => gathered.add(*event, most),
            Item::Recording(it)
                if recordings.len() < most
                    && (it.user.is_some() || it.steps.iter().any(|step| step.user_before.is_some())) =>
            {
                recordings.push(it)
            }
            _ => {}
        }
        Ok(())
    };
    source.read(&mut take).await?;
    recordings.extend(gathered.into_recordings());
    ensure!(!recordings.is_empty(), "there is no conversation with a message of its user");
    Ok(recordings)
}

/// Replays the calls of an audit that `is_wanted`, and tells `ruled` of those selected. Returns each limit's highest count.
pub(crate) async fn audit(
    policy: &Arc<Policy>,
    source: &Source,
    is_wanted: impl Fn(&Audited) -> bool,
    mut ruled: impl FnMut(&Audited, Ruling),
) -> Result<HashMap<String, u64>> {
    let mut replayer = Replayer::new(Arc::clone(policy))?;
    let mut ruled = |event: &Audited, ruling| {
        if source.selects(event) {
            ruled(event, ruling);
        }
    };
    let mut take = |item| {
        match item {
            Item::Event(event) if !source.is_foreign(&event) && is_wanted(&event) => replayer.push(*event, &mut ruled),
            Item::Event(_) => {}
            Item::Recording(_) => bail!("this needs the output of `audit export`, which has times and callers"),
        }
        Ok(())
    };
    source.read(&mut take).await?;
    Ok(replayer.finish(&mut ruled))
}
