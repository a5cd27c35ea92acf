//! What an MCP client gets while its call waits for approval: progress, and for `by: self`, an elicitation.
//!
//! The question travels with a sealed token that names the request and its caller, so the answer
//! can come to any node.

use std::sync::OnceLock;

use api::{Confirmation, consult_request};
use content::json::{self, Object};
use engine::{Attendant, Confirming, Declined, Refusal};
use http::HeaderValue;
use identity::Sealed;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use upstream::mcp::{Request, wire};

use super::{Context, stream::Notifications};
use crate::Persistence;

/// A legacy client says what it can do only once, so its session id says it from then on.
const CAN_ELICIT: HeaderValue = HeaderValue::from_static("pawlgate-elicitation");
const INPUT: &str = "pawlgate-approval";

#[derive(Serialize, Deserialize)]
struct Question {
    approval_id: String,
    /// The tenant, the user and the agent.
    of: [String; 3],
}

impl Sealed for Question {
    const KIND: &str = "question";
}

pub(super) struct Attending<'a> {
    pub(super) context: &'a Context,
    pub(super) request: &'a Request<'a>,
    pub(super) notifications: &'a Notifications,
    pub(super) persistence: &'a Persistence,
    /// The result with which to ask a modern client's user.
    pub(super) input_required: OnceLock<String>,
}

impl Attendant for Attending<'_> {
    fn waiting(&self, seconds: u64) {
        if let Some(token) = self.request.meta.get("progressToken") {
            // It stays small, since the tool's own progress may follow and must be greater.
            let params = format!(
                r#"{{"progressToken":{token},"progress":{},"message":"Waiting for approval"}}"#,
                seconds as f64 / 1e6
            );
            self.notifications
                .push(format!(r#"{{"jsonrpc":"2.0","method":"notifications/progress","params":{params}}}"#).as_bytes());
        }
    }

    fn confirm(&self, approval_id: &str, question: &str) -> Confirming {
        let token =
            self.context.live.revision.keys.seal(&Question { approval_id: approval_id.into(), of: who(self.context) });
        let (method, params) = (
            "elicitation/create",
            json!({"message": question, "requestedSchema": {"type": "object", "properties": {}}}),
        );
        if self.request.is_modern && self.request.meta.get(wire::META_CAPABILITIES).is_some_and(takes_forms) {
            let requests = json!({INPUT: {"method": method, "params": params}});
            self.input_required.get_or_init(|| {
                json!({"resultType": "input_required", "inputRequests": requests, "requestState": token}).to_string()
            });
            Confirming::WithTheAnswer
        } else if self.context.headers.get(wire::SESSION) == Some(&CAN_ELICIT) && self.notifications.are_taken() {
            self.notifications.push(
                json!({"jsonrpc": "2.0", "id": token, "method": method, "params": params}).to_string().as_bytes(),
            );
            Confirming::Asked
        } else {
            Confirming::Unable
        }
    }

    fn see_through(&self) {
        self.persistence.see_through();
    }
}

/// The session id for a legacy client whose `initialize` this is.
pub(super) fn session(body: &[u8]) -> Option<HeaderValue> {
    memchr::memmem::find(body, br#""initialize""#)?;
    let envelope = Object::parse(str::from_utf8(body).ok()?)
        .ok()
        .filter(|it| it.string("method").as_deref() == Some("initialize"))?;
    takes_forms(Object::parse(envelope.get("params")?).ok()?.get("capabilities")?).then_some(CAN_ELICIT)
}

/// If a modern call brings the user's answer, passes that on, and returns the call without it.
pub(super) async fn take_answer<'a>(context: &Context, request: &Request<'a>) -> Result<Option<Request<'a>>, Refusal> {
    let Some(question) = request.params.get("requestState").and_then(|state| open(context, state)) else {
        return Ok(None);
    };
    let answers = Object::parse(request.params.borrow("inputResponses").unwrap_or("{}")).unwrap_or_default();
    Box::pin(pass_on(context, question, answers.borrow(INPUT).unwrap_or_default())).await?;
    let mut request = request.clone();
    request.params.retain(|key| !matches!(key, "requestState" | "inputResponses"));
    Ok(Some(request))
}

/// A legacy client answers with a message of its own.
pub(super) async fn take_response(context: &Context) -> Result<(), Refusal> {
    let message = Object::parse(str::from_utf8(&context.body).unwrap_or_default()).unwrap_or_default();
    match message.get("id").and_then(|id| open(context, id)) {
        Some(question) => pass_on(context, question, message.borrow("result").unwrap_or_default()).await,
        None => Ok(()),
    }
}

/// A dialog that is dismissed is a denial too: asking again would only repeat it.
async fn pass_on(context: &Context, question: Question, result: &str) -> Result<(), Refusal> {
    let Some(approved) = Object::parse(result).ok().and_then(|result| Some(result.string("action")? == "accept"))
    else {
        return Ok(());
    };
    let confirmation = consult_request::Request::Confirm(Confirmation { id: question.approval_id, approved });
    match context.gateway.engine.approvals().consult(confirmation).await {
        Err(Declined::Unavailable) => Err(Refusal::unavailable("approvals")),
        _ => Ok(()),
    }
}

fn open(context: &Context, token: &str) -> Option<Question> {
    context
        .live
        .revision
        .keys
        .open::<Question>(json::string(token)?.as_bytes())
        .filter(|question| question.of == who(context))
}

fn who(Context { caller, .. }: &Context) -> [String; 3] {
    [&caller.tenant, &caller.user, &caller.agent].map(String::clone)
}

fn takes_forms(capabilities: &str) -> bool {
    let capabilities: Value = serde_json::from_str(capabilities).unwrap_or_default();
    capabilities
        .get("elicitation")
        .and_then(Value::as_object)
        .is_some_and(|modes| modes.contains_key("form") || !modes.contains_key("url"))
}
