//! What a caller holds while its tool runs, or its model answers.

use api::{
    FinishRequest, Permit, SettleRequest, Usage, decide_request::Request, decide_response::Response,
    finish_response::Outcome,
};
use bytes::Bytes;

use crate::{Client, Error, error::unreadable, lease::Lease};

/// Of a result that is too large for an enforcer. That is far more than a model is shown.
const HEAD: usize = 1 << 20;

/// A tool's answer, as the model may see it: screened, redacted, cut and marked.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub text: String,
    pub is_error: bool,
}

/// Permission to run a tool once. It renews itself. Dropped, it reports that the call's outcome is unknown.
#[must_use]
pub struct Guard {
    /// JSON, to run the tool with in place of the model's: the policy's `set_args` are filled in.
    pub arguments: String,
    /// In the audit log.
    pub call_id: String,
    /// To pass on to whatever the tool calls. Empty if the call has no key.
    pub idempotency_key: String,
    lease: Lease,
}

/// Tokens that are set aside for one request to a model. Dropped, it stays charged in full.
#[must_use]
pub struct Reservation {
    /// The one to call, which is another if a budget has downgraded it.
    pub model: String,
    /// The cap to send with the request.
    pub max_output_tokens: u64,
    lease: Lease,
}

impl Guard {
    pub(crate) fn new(client: Client, permit: Permit) -> Self {
        let Permit { permit, call_id, arguments, idempotency_key, renew_every_ms, .. } = permit;
        let lease = Lease::new(client, permit, renew_every_ms, |client, permit| {
            Box::pin(async move {
                _ = finish(&client, FinishRequest { permit, abandoned: true, ..FinishRequest::default() }).await
            })
        });
        Self { arguments: text(&arguments), call_id, idempotency_key, lease }
    }

    /// Reports the tool's answer, or with `is_error` its error, and returns what to show the model.
    pub fn finish(self, result: String, is_error: bool) -> impl Future<Output = Result<Output, Error>> {
        self.lease.report(move |client, permit| async move {
            let (end, result) = (result.floor_char_boundary(HEAD), Bytes::from(result));
            let request = |result| FinishRequest { permit: permit.clone(), result, is_error, abandoned: false };
            let outcome = match finish(&client, request(result.clone())).await {
                Err(Error::Invalid(_)) if end < result.len() => finish(&client, request(result.slice(..end))).await,
                outcome => outcome,
            };
            match outcome? {
                Outcome::Result(cleaned) => Ok(Output { text: text(&cleaned), is_error }),
                Outcome::Refusal(refusal) => Err(refusal.into()),
            }
        })
    }
}

impl Reservation {
    pub(crate) fn new(client: Client, reservation: api::Reservation) -> Self {
        let api::Reservation { permit, model, max_output_tokens, renew_every_ms, .. } = reservation;
        let lease = Lease::new(client, permit, renew_every_ms, |client, permit| {
            Box::pin(async move { _ = settle(client, SettleRequest { permit, ..SettleRequest::default() }).await })
        });
        Self { model, max_output_tokens, lease }
    }

    /// Reports what the model used, and whether its provider failed. Returns the weighted tokens that are charged.
    pub fn settle(self, usage: Usage, failed: bool) -> impl Future<Output = Result<u64, Error>> {
        self.lease.report(move |client, permit| settle(client, SettleRequest { permit, usage: Some(usage), failed }))
    }
}

async fn finish(client: &Client, request: FinishRequest) -> Result<Outcome, Error> {
    match client.patiently(|| client.anywhere(|link| link.decide(Request::Finish(request.clone()), ""))).await? {
        Response::Finish(response) => response.outcome.ok_or_else(unreadable),
        _ => Err(unreadable()),
    }
}

async fn settle(client: Client, request: SettleRequest) -> Result<u64, Error> {
    let ask =
        || client.anywhere(|link| async { Ok(link.stub().settle(request.clone()).await?.into_inner().charged_tokens) });
    client.patiently(ask).await
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
