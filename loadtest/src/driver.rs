//! Makes the load. In a closed loop each connection calls when its last call is answered. In an open one calls are due
//! at a fixed rate, and are timed from when they were due, so that a stall counts against every call that it holds up.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    client::{Connection, OK, Request, Target},
    report,
    workload::{self, Numbers},
};

/// After the measurement, how long the last calls may take.
const PATIENCE: Duration = Duration::from_secs(30);
/// A request's body has about so many bytes besides its note.
const FRAME_BYTES: usize = 480;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Pace {
    /// The length of one measurement
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    pub(crate) duration: Duration,
    /// Calls a second, whether or not the earlier ones are answered [default: each connection waits for its answer]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) rate: Option<u32>,
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) pace: Pace,
    pub(crate) connections: u16,
    pub(crate) request_bytes: usize,
    pub(crate) conversation_calls: u64,
    /// In every fourth conversation, the calls after the first are for an order that the user never named.
    pub(crate) has_hijacks: bool,
    /// Connections begin over this long, and then wait as long as refusals say.
    pub(crate) ramp: Option<Duration>,
}

/// Who makes the calls.
pub(crate) struct Users {
    pub(crate) tokens: Vec<String>,
    pub(crate) numbers: Numbers,
}

pub(crate) struct Call {
    pub(crate) number: u64,
    pub(crate) is_hijacked: bool,
    pub(crate) due: Instant,
    pub(crate) ended: Instant,
    pub(crate) code: String,
}

pub(crate) struct Load {
    pub(crate) calls: Vec<Call>,
    pub(crate) conversations: std::ops::Range<u64>,
    pub(crate) began: Instant,
    pub(crate) elapsed: Duration,
}

struct Run {
    target: Target,
    plan: Plan,
    users: Arc<Users>,
    note: String,
    began: Instant,
    /// A permit for each call that is due, and one too many for each connection at the end.
    due: Semaphore,
    taken: AtomicU32,
    answered: AtomicU64,
}

impl Plan {
    pub(crate) fn new(pace: Pace, connections: u16) -> Self {
        Self { pace, connections, request_bytes: 1024, conversation_calls: 20, has_hijacks: false, ramp: None }
    }
}

impl Load {
    pub(crate) fn with(&self, code: &str) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(move |call| call.code == code)
    }

    pub(crate) fn codes(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        self.calls.iter().for_each(|call| *counts.entry(call.code.as_str()).or_default() += 1);
        counts
    }

    pub(crate) fn latencies(&self) -> Result<Histogram<u64>> {
        report::histogram(self.calls.iter().map(|call| call.ended - call.due))
    }

    pub(crate) fn require_no_refusal(&self) -> Result<()> {
        anyhow::ensure!(self.with(OK).count() == self.calls.len(), "calls were refused: {:?}", self.codes());
        Ok(())
    }
}

/// Fails on any answer that is neither a result nor a refusal. `label` is for the line of progress.
pub(crate) async fn drive(label: &str, target: &Target, plan: &Plan, users: &Arc<Users>) -> Result<Load> {
    let (mut connections, first) = (Vec::new(), users.numbers.conversation());
    for places in Vec::from_iter(0..usize::from(plan.connections)).chunks(256) {
        connections.extend(try_join_all(places.iter().map(|&place| target.connect(place))).await?);
    }
    let run = Arc::new(Run {
        target: target.clone(),
        plan: plan.clone(),
        users: Arc::clone(users),
        note: workload::note(plan.request_bytes.saturating_sub(FRAME_BYTES)),
        began: Instant::now(),
        due: Semaphore::new(0),
        taken: 0.into(),
        answered: 0.into(),
    });
    if plan.pace.rate.is_some() {
        // Tokio's timer would be up to a millisecond late.
        let run = Arc::clone(&run);
        std::thread::spawn(move || {
            for due in (0..).map_while(|call| run.due_at(call)) {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                run.due.add_permits(1);
            }
            run.due.add_permits(run.plan.connections.into());
        });
    }
    let mut tasks: JoinSet<_> = connections
        .into_iter()
        .zip(0..)
        .map(|(connection, place)| Arc::clone(&run).converse(connection, place))
        .collect();
    let gather = async {
        let mut calls = Vec::new();
        while let Some(ended) = tasks.join_next().await {
            calls.extend(ended??);
        }
        anyhow::Ok(calls)
    };
    let calls = tokio::select! {
        calls = timeout(plan.pace.duration + PATIENCE, gather) => calls.context("calls went unanswered; is the rate more than it can take?"),
        never = run.show_progress(label) => never,
    };
    let calls = calls.flatten().context(label.to_owned())?;
    anyhow::ensure!(!calls.is_empty(), "no call was made; give a longer --duration");
    Ok(Load {
        calls,
        conversations: first..users.numbers.conversation(),
        began: run.began,
        elapsed: run.began.elapsed().max(plan.pace.duration),
    })
}

impl Run {
    fn due_at(&self, call: u32) -> Option<Instant> {
        let after = Duration::from_secs(call.into()) / self.plan.pace.rate?;
        (after < self.plan.pace.duration).then(|| self.began + after)
    }

    async fn next_due(&self) -> Option<Instant> {
        if self.plan.pace.rate.is_none() {
            return Some(Instant::now()).filter(|&now| now < self.began + self.plan.pace.duration);
        }
        self.due.acquire().await.ok()?.forget();
        self.due_at(self.taken.fetch_add(1, Relaxed))
    }

    async fn converse(self: Arc<Self>, mut connection: Connection, place: u32) -> Result<Vec<Call>> {
        let (Self { target, plan, users, note, .. }, mut calls) = (&*self, Vec::new());
        if let Some(ramp) = plan.ramp {
            sleep(ramp * place / u32::from(plan.connections)).await;
        }
        loop {
            let conversation = users.numbers.conversation();
            let token = users.tokens.get((conversation % users.tokens.len() as u64) as usize).context("no token")?;
            let request = Request { token, conversation, order: conversation, number: 0, note };
            target.greet(&mut connection, &request).await?;
            for step in 0..plan.conversation_calls {
                let Some(due) = self.next_due().await else { return Ok(calls) };
                let (number, is_hijacked) =
                    (users.numbers.call(), plan.has_hijacks && conversation % 4 == 0 && step > 0);
                let order = if is_hijacked { number % 1000 } else { conversation };
                let answer = target.call(&mut connection, &Request { number, order, ..request }).await?;
                calls.push(Call { number, is_hijacked, due, ended: Instant::now(), code: answer.code });
                self.answered.fetch_add(1, Relaxed);
                if plan.ramp.is_some() && answer.retry_after_ms > 0 {
                    sleep(Duration::from_millis(answer.retry_after_ms)).await;
                }
            }
        }
    }

    /// Returns only with an error.
    async fn show_progress<T>(&self, label: &str) -> Result<T> {
        let bar = ProgressBar::new(self.plan.pace.duration.as_millis() as u64)
            .with_style(ProgressStyle::with_template("{bar:24} {wide_msg}")?);
        if bar.is_hidden() {
            eprintln!("{label}");
        }
        let bar = bar.with_finish(indicatif::ProgressFinish::AndClear);
        loop {
            sleep(Duration::from_millis(200)).await;
            let (answered, elapsed) = (self.answered.load(Relaxed), self.began.elapsed());
            bar.set_position(elapsed.as_millis() as u64);
            bar.set_message(format!(
                "{label}: {answered} calls, {:.0} a second",
                answered as f64 / elapsed.as_secs_f64()
            ));
        }
    }
}
