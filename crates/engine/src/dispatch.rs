use std::time::Duration;

use api::KeptResult;
use foldhash::HashMap;
use identity::Caller;
use parking_lot::{Mutex, RwLock};
use policy::{Definition, Vars};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};
use tower::retry::budget::{Budget, TpsBudget};

use crate::{
    Code, Parent, Refusal, Status,
    case::{Case, Route},
    permit::Permit,
};

/// Runs a permitted call.
pub trait Dispatch: Sync {
    type Reply: Send + Sync;

    fn send(&self, target: Target<'_>) -> impl Future<Output = Result<(Self::Reply, Status), Failure>> + Send;

    /// The credentials of `upstream` that are this caller's own, to keep out of records.
    fn secrets(&self, upstream: &str, caller: &Caller) -> Vec<String>;

    fn keep(reply: &Self::Reply) -> KeptResult;

    fn replay(&self, kept: KeptResult) -> Self::Reply;

    /// `reply`, with `cleaned` in place of what [`Self::keep`] gave.
    fn replace(&self, reply: Self::Reply, cleaned: KeptResult) -> Self::Reply;
}

const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// Holds each upstream's retries to a fifth of its calls, and ten a second besides.
#[derive(Default)]
pub(crate) struct Retries(RwLock<HashMap<String, TpsBudget>>);

impl Retries {
    fn with<T>(&self, upstream: &str, act: impl FnOnce(&TpsBudget) -> T) -> T {
        if let Some(budget) = self.0.read().get(upstream) {
            return act(budget);
        }
        act(self.0.write().entry(upstream.into()).or_insert_with(|| TpsBudget::new(Duration::from_secs(10), 10, 0.2)))
    }
}

/// A call that may run. Only the engine can make one.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Target<'a> {
    pub caller: &'a Caller,
    pub upstream: &'a str,
    /// The upstream's own, for a tool or a prompt.
    pub name: &'a str,
    pub definition: Option<&'a Definition>,
    /// `None` for a tool that the policy does not list.
    pub vars: Option<Vars<'a>>,
    pub clock: &'a Clock,
    /// JSON text, and the same parsed.
    pub arguments: &'a str,
    pub values: &'a Value,
    pub idempotency_key: Option<&'a str>,
    /// The span of this call, if spans are exported.
    pub parent: Option<Parent>,
}

/// A call's deadline does not run while a person is asked, or a server starts.
#[derive(Default)]
pub struct Clock(Mutex<Pauses>);

#[derive(Default)]
struct Pauses {
    count: u32,
    since: Option<Instant>,
    past: Duration,
}

impl Clock {
    /// `work` must have a limit of its own.
    pub async fn paused<T>(&self, work: impl Future<Output = T>) -> T {
        struct Pause<'a>(&'a Clock);
        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                let Pauses { count, since, past } = &mut *self.0.0.lock();
                *count -= 1;
                *past += since.take_if(|_| *count == 0).map(|since| since.elapsed()).unwrap_or_default();
            }
        }
        let _pause = {
            let mut pauses = self.0.lock();
            pauses.count += 1;
            pauses.since.get_or_insert_with(Instant::now);
            Pause(self)
        };
        work.await
    }

    async fn reaches(&self, deadline: Instant) {
        loop {
            let due = {
                let pauses = self.0.lock();
                deadline + pauses.past + pauses.since.map(|since| since.elapsed() + FIRST_PAUSE).unwrap_or_default()
            };
            if due <= Instant::now() {
                return;
            }
            sleep_until(due).await;
        }
    }
}

/// Why an upstream gave no answer.
#[derive(Clone, Debug)]
pub struct Failure {
    pub reach: Reach,
    /// For the record and the log. The model never sees it.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// The request never left.
    NotSent,
    /// The upstream turned the request away, and would again.
    Rejected,
    /// The upstream was too busy to take it.
    Busy,
    /// The upstream said that it broke, which may have been after the tool ran.
    Faulted,
    /// The tool may have run.
    Unknown,
    /// The caller took the call back. The tool may have run.
    Cancelled,
}

impl Failure {
    pub(crate) fn explain(&self, tool: &str, writes: bool) -> (Status, Refusal) {
        let failed = |next: &str| {
            Refusal::new(Code::UpstreamFailed, "upstream", format!("The server of `{tool}` failed to answer; {next}."))
        };
        match self.reach {
            Reach::NotSent => (Status::Failed, Refusal::unreachable(tool)),
            Reach::Cancelled if !writes => (Status::Abandoned, cancelled(tool)),
            Reach::Unknown | Reach::Cancelled if writes => (Status::Unknown, unknown_outcome(tool)),
            Reach::Faulted if writes => (
                Status::Unknown,
                failed("the call may have taken effect, so check before you repeat it, and tell the user"),
            ),
            Reach::Busy | Reach::Faulted | Reach::Unknown | Reach::Cancelled => {
                (Status::Failed, failed("try again in a moment").retry_around(1000))
            }
            Reach::Rejected => (Status::Failed, failed("do not retry, and tell the user")),
        }
    }
}

pub(crate) const CANCELLED: &str = "the caller cancelled it";

impl Failure {
    pub fn unknown(detail: impl Into<String>) -> Self {
        Self { reach: Reach::Unknown, detail: detail.into() }
    }

    pub fn rejected(detail: impl Into<String>) -> Self {
        Self { reach: Reach::Rejected, detail: detail.into() }
    }

    pub(crate) fn cancelled() -> Self {
        Self { reach: Reach::Cancelled, detail: CANCELLED.into() }
    }
}

pub(crate) fn timed_out(timeout: Duration) -> Failure {
    Failure { reach: Reach::Unknown, detail: format!("no answer within {}", humantime::format_duration(timeout)) }
}

pub(crate) fn cancelled(tool: &str) -> Refusal {
    Refusal::new(Code::UpstreamFailed, "cancelled", format!("The call to `{tool}` was cancelled."))
}

pub(crate) fn unknown_outcome(tool: &str) -> Refusal {
    let message = format!(
        "`{tool}` gave no answer and may have taken effect; do not repeat it before you have checked, and tell the user."
    );
    Refusal::new(Code::OutcomeUnknown, "upstream", message)
}

/// Sends the call, and again where that is safe, all within its tool's deadline.
pub(crate) async fn execute<D: Dispatch>(
    dispatch: &D,
    retries: &Retries,
    permit: &Permit<'_>,
    case: &Case<'_>,
    route: Route<'_>,
) -> Result<(D::Reply, Status), Failure> {
    let (Route { upstream, name, definition }, clock) = (route, &Clock::default());
    let target = Target {
        caller: case.call.caller,
        upstream,
        name,
        definition,
        vars: case.tool.map(|tool| case.vars(tool)),
        clock,
        arguments: &case.arguments.sent,
        values: &case.arguments.value,
        idempotency_key: permit.ticket().idempotency_key(),
        parent: permit.ticket().watched.as_ref().and_then(|watched| watched.outgoing()),
    };
    let timeout = Duration::from_millis(permit.ticket().timeout_ms);
    let (deadline, mut pause, mut left) =
        (Instant::now() + timeout, FIRST_PAUSE, case.tool.map_or(0, |tool| tool.retries));
    retries.with(upstream, Budget::deposit);
    loop {
        let result = tokio::select! {
            biased;
            result = dispatch.send(target) => result,
            () = clock.reaches(deadline) => Err(timed_out(timeout)),
            // A client that gives up on a write under a key will come back for its result.
            () = case.call.cancelled(), if target.idempotency_key.is_none() => Err(Failure::cancelled()),
        };
        let is_safe = match result.as_ref().map_err(|failure| failure.reach) {
            Ok(_) | Err(Reach::Rejected | Reach::Cancelled) => return result,
            Err(reach) => reach == Reach::NotSent || !permit.ticket().writes,
        };
        if !is_safe || left == 0 || Instant::now() + 2 * pause >= deadline || !retries.with(upstream, Budget::withdraw)
        {
            return result;
        }
        Box::pin(sleep(pause.mul_f64(0.5 + fastrand::f64()))).await;
        (pause, left) = (2 * pause, left - 1);
    }
}
