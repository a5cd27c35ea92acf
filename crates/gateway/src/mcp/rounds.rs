//! Calls that take several requests of a modern client. The state that it carries between them is Pawlgate's own,
//! sealed, and good for that call of that caller alone.

use std::time::Duration;

use content::json::{self, Object};
use engine::{Call, ROUND_MS};
use http::StatusCode;
use identity::{Sealed, unix_seconds};
use ledger::Address;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use upstream::mcp::{Reply, Request, wire};

use super::{Answer, Context, error::Error, news, outlet::LAST};

const MAX_ROUNDS: u32 = 32;
const INPUT: &str = "input";
/// How soon the node that holds a call must say that it still does.
const ACKNOWLEDGE_WITHIN: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub(super) struct Round {
    pub(super) id: String,
    call: String,
    expires: u64,
    count: u32,
    pub(super) next: Next,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Next {
    /// The server is modern too. The call is sent again, with this state of the server's.
    Resend(Option<String>),
    /// The server is legacy, and waits. The call is still under way, at the node with this mailbox.
    Wake(Address),
}

/// What a later request tells the call that waits.
#[derive(Serialize, Deserialize)]
struct Response {
    result: Option<String>,
    from: Address,
    id: String,
}

impl Sealed for Round {
    const KIND: &str = "round";
}

/// What the requests of one call have in common.
pub(super) fn binding(context: &Context, call: &Call) -> String {
    let parts = [
        &context.caller.agent,
        call.tool,
        call.arguments,
        call.conversation.unwrap_or_default(),
        call.idempotency_key.unwrap_or_default(),
        call.about.method,
    ];
    context.topic(&parts).as_str().into()
}

impl Round {
    /// `state` is JSON text.
    pub(super) fn open(context: &Context, state: &str, call: &Call) -> Result<Self, Error> {
        let round = json::string(state).and_then(|state| context.live.revision.keys.open::<Self>(state.as_bytes()));
        let round = round.filter(|round| {
            round.call == binding(context, call) && unix_seconds() < round.expires && round.count <= MAX_ROUNDS
        });
        round.ok_or_else(|| Error::invalid("`requestState` is not that of this call, or has expired"))
    }

    fn seal(context: &Context, call: String, count: u32, next: Next) -> String {
        json::quote(&context.live.revision.keys.seal(&Self {
            id: format!("{:x}", fastrand::u128(..)),
            call,
            expires: unix_seconds() + ROUND_MS / 1000,
            count,
            next,
        }))
    }

    /// A modern server's request for input, with its state inside Pawlgate's.
    pub(super) fn wrap(context: &Context, call: &Call, earlier: Option<&Self>, reply: &Reply) -> String {
        let mut result = Object::parse(str::from_utf8(&reply.payload).unwrap_or_default()).unwrap_or_default();
        let next = Next::Resend(result.get("requestState").map(Into::into));
        result.set(
            "requestState",
            Self::seal(context, binding(context, call), earlier.map_or(1, |round| round.count + 1), next),
        );
        result.text().into_owned()
    }
}

/// Puts a legacy server's question to a modern client, which ends the request that it has made, and waits for its next.
pub(super) async fn ask(
    context: &Context,
    id: &str,
    call: String,
    method: &str,
    params: &str,
) -> Option<Result<String, String>> {
    let mut mailbox = context.mailbox(None);
    let state = Round::seal(context, call, 0, Next::Wake(mailbox.address));
    let result = format!(
        r#"{{"resultType":"input_required","inputRequests":{{"{INPUT}":{{"method":{},"params":{params}}}}},"requestState":{state}}}"#,
        json::quote(method)
    );
    context.outlet.end_early(context, wire::response(id, "result", &result));
    let Response { result, from, id } =
        serde_json::from_str(&news::unwrap(&context.live, &mailbox.next().await)).ok()?;
    context.outlet.pass_to(from, id);
    context.post(from, b"");
    result.map(Ok)
}

/// Brings the client's response to the call that waits at `address`, and passes on what comes of it.
pub(super) async fn wake(
    context: &Context,
    id: &str,
    request: &Request<'_>,
    address: Address,
    patience: Duration,
) -> Result<Answer, Error> {
    let mut mailbox = context.mailbox(None);
    let result = request
        .params
        .get("inputResponses")
        .and_then(|responses| Object::parse(responses).ok()?.get(INPUT).map(Into::into));
    context.post(
        address,
        &serde_json::to_vec(&Response { result, from: mailbox.address, id: id.into() }).unwrap_or_default(),
    );
    let mut within = ACKNOWLEDGE_WITHIN;
    while let Ok(mail) = timeout(within, mailbox.next()).await {
        match news::unwrap(&context.live, &mail).as_bytes() {
            [] => within = patience + ACKNOWLEDGE_WITHIN,
            [LAST, answer @ ..] => return Ok((StatusCode::OK, answer.to_vec().into())),
            notification => context.outlet.push(context, notification),
        }
    }
    Err(Error::invalid("the call that asked for this has ended, and may have taken effect"))
}
