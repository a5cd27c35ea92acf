use std::time::Duration;

use api::KeptResult;
use foldhash::HashMap;
use identity::Caller;
use parking_lot::RwLock;
use policy::Definition;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};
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
    /// Its `name` is the upstream's own.
    pub definition: &'a Definition,
    /// JSON text, and the same parsed.
    pub arguments: &'a str,
    pub values: &'a Value,
    pub idempotency_key: Option<&'a str>,
    /// The span of this call, if spans are exported.
    pub parent: Option<Parent>,
}

/// Why an upstream gave no answer.
#[derive(Debug)]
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
}

impl Failure {
    pub(crate) fn explain(&self, tool: &str, writes: bool) -> (Status, Refusal) {
        let failed = |next: &str| {
            Refusal::new(Code::UpstreamFailed, "upstream", format!("The server of `{tool}` failed to answer; {next}."))
        };
        match self.reach {
            Reach::NotSent => (Status::Failed, Refusal::unreachable(tool)),
            Reach::Unknown if writes => (Status::Unknown, unknown_outcome(tool)),
            Reach::Faulted if writes => (
                Status::Unknown,
                failed("the call may have taken effect, so check before you repeat it, and tell the user"),
            ),
            Reach::Busy | Reach::Faulted | Reach::Unknown => {
                (Status::Failed, failed("try again in a moment").retry_around(1000))
            }
            Reach::Rejected => (Status::Failed, failed("do not retry, and tell the user")),
        }
    }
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
    let Route { upstream, definition } = route;
    let target = Target {
        caller: case.call.caller,
        upstream,
        definition,
        arguments: &case.arguments.sent,
        values: &case.arguments.value,
        idempotency_key: permit.ticket().idempotency_key(),
        parent: permit.ticket().watched.as_ref().and_then(|watched| watched.outgoing()),
    };
    let timeout = Duration::from_millis(permit.ticket().timeout_ms);
    let timed_out = |_| {
        Err(Failure {
            reach: Reach::Unknown,
            detail: format!("no answer within {}", humantime::format_duration(timeout)),
        })
    };
    let (deadline, mut pause, mut left) =
        (Instant::now() + timeout, FIRST_PAUSE, case.tool.map_or(0, |tool| tool.retries));
    retries.with(upstream, Budget::deposit);
    loop {
        let result = timeout_at(deadline, dispatch.send(target)).await.unwrap_or_else(timed_out);
        let is_safe = match result.as_ref().map_err(|failure| failure.reach) {
            Ok(_) | Err(Reach::Rejected) => return result,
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
