use std::time::Duration;

use identity::Caller;
use policy::Definition;
use serde_json::Value;

use crate::{
    Code, Refusal, Status,
    case::{Case, Route},
    permit::Permit,
};

/// Runs a permitted call.
pub trait Dispatch {
    type Reply;

    fn send(self, target: Target<'_>) -> impl Future<Output = Result<(Self::Reply, Status), Failure>> + Send;
}

/// A call that may run. Only the engine can make one.
#[non_exhaustive]
pub struct Target<'a> {
    pub caller: &'a Caller,
    pub upstream: &'a str,
    /// Its `name` is the upstream's own.
    pub definition: &'a Definition,
    /// JSON text, and the same parsed.
    pub arguments: &'a str,
    pub values: &'a Value,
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
            Reach::Unknown if writes => {
                let message = format!(
                    "`{tool}` gave no answer and may have taken effect; do not repeat it before you have checked, and tell the user."
                );
                (Status::Unknown, Refusal::new(Code::OutcomeUnknown, "upstream", message))
            }
            Reach::Faulted if writes => (
                Status::Unknown,
                failed("the call may have taken effect, so check before you repeat it, and tell the user"),
            ),
            Reach::Busy | Reach::Faulted | Reach::Unknown => {
                (Status::Failed, failed("try again in a moment").retry_after(1000))
            }
            Reach::Rejected => (Status::Failed, failed("do not retry, and tell the user")),
        }
    }
}

/// Sends the call, under its tool's deadline.
pub(crate) async fn execute<D: Dispatch>(
    dispatch: D,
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
    };
    let timeout = Duration::from_millis(permit.ticket().timeout_ms);
    let timed_out = |_| {
        Err(Failure {
            reach: Reach::Unknown,
            detail: format!("no answer within {}", humantime::format_duration(timeout)),
        })
    };
    tokio::time::timeout(timeout, dispatch.send(target)).await.unwrap_or_else(timed_out)
}
