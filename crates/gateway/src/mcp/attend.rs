//! What passes between an MCP client and its call while that is under way: progress, questions and cancellation.
//!
//! A question travels with a sealed token that says where its answer must go, so the answer can come to any node.

use std::{
    sync::OnceLock,
    task::{self, Poll},
};

use api::{Confirmation, consult_request};
use bytes::Bytes;
use content::json::{self, Object};
use engine::{Attendant, Confirming, Declined, Refusal};
use futures_util::future::BoxFuture;
use identity::Sealed;
use ledger::{Address, Mailbox};
use parking_lot::Mutex;
use policy::Tool;
use serde::{Deserialize, Serialize};
use serde_json::json;
use upstream::mcp::{Relay, Request, wire};

use super::{Context, news, rounds, session};
use crate::Persistence;

const INPUT: &str = "pawlgate-approval";

#[derive(Serialize, Deserialize)]
struct Question {
    about: About,
    of: [String; 3],
}

#[derive(Serialize, Deserialize)]
enum About {
    /// `by: self`.
    Approval(String),
    /// A server's own, whose call waits at this mailbox.
    Call(Address),
}

impl Sealed for Question {
    const KIND: &str = "question";
}

pub(super) struct Attending<'a> {
    context: &'a Context,
    id: &'a str,
    request: &'a Request<'a>,
    entry: Option<&'a Tool>,
    persistence: &'a Persistence,
    /// Makes what ties a later request to this call.
    binding: &'a (dyn Fn() -> String + Sync),
    /// A modern client can be asked one thing at a time.
    asking: tokio::sync::Mutex<()>,
    /// Where a legacy client's cancellation arrives.
    cancellation: Mutex<Option<Mailbox>>,
    pub(super) is_cancelled: OnceLock<()>,
    /// The result with which to ask a modern client's user for approval.
    pub(super) input_required: OnceLock<String>,
}

impl<'a> Attending<'a> {
    pub(super) fn new(
        context: &'a Context,
        id: &'a str,
        request: &'a Request<'a>,
        entry: Option<&'a Tool>,
        persistence: &'a Persistence,
        binding: &'a (dyn Fn() -> String + Sync),
    ) -> Self {
        let cancellation = Mutex::new(
            cancellation(context, id).filter(|_| !request.is_modern).map(|topic| context.mailbox(Some(topic))),
        );
        let (asking, is_cancelled, input_required) = Default::default();
        Self { context, id, request, entry, persistence, binding, asking, cancellation, is_cancelled, input_required }
    }

    fn push(&self, message: &str) {
        self.context.outlet.push(self.context, message.as_bytes());
    }

    /// Only progress says which call it belongs to. Anything else may come of another tool of the same server.
    fn clean(&self, json: &str, is_its_own: bool) -> Option<String> {
        let (crate::Live { revision, upstreams, .. }, upstream) = (&*self.context.live, self.entry?.upstream.as_ref()?);
        let others = revision
            .policy
            .tools()
            .iter()
            .take_while(|_| !is_its_own)
            .filter(|tool| tool.upstream.as_ref() == Some(upstream));
        revision.clean_aside(
            self.entry.into_iter().chain(others),
            &upstreams.own_secrets(upstream, &self.context.caller),
            json,
        )
    }

    /// JSON text.
    fn token(&self, about: About) -> String {
        json::quote(&self.context.live.revision.keys.seal(&Question { about, of: self.context.who() }))
    }
}

impl Attendant for Attending<'_> {
    fn waiting(&self, seconds: u64) {
        if let Some(token) = self.request.meta.get("progressToken") {
            // It stays small, since the tool's own progress may follow and must be greater.
            let params = format!(
                r#"{{"progressToken":{token},"progress":{},"message":"Waiting for approval"}}"#,
                seconds as f64 / 1e6
            );
            self.push(&wire::notification("notifications/progress", &params));
        }
    }

    fn confirm(&self, approval_id: &str, question: &str) -> Confirming {
        let (token, method) = (self.token(About::Approval(approval_id.into())), "elicitation/create");
        let params = json!({"message": question, "requestedSchema": {"type": "object", "properties": {}}});
        match self.request.abilities.takes_forms() {
            true if self.request.is_modern => {
                let requests = json!({INPUT: {"method": method, "params": params}});
                self.input_required.get_or_init(|| {
                    format!(r#"{{"resultType":"input_required","inputRequests":{requests},"requestState":{token}}}"#)
                });
                Confirming::WithTheAnswer
            }
            true if self.context.outlet.takes_stream() => {
                (self.push(&wire::request(&token, method, &params.to_string())), Confirming::Asked).1
            }
            _ => Confirming::Unable,
        }
    }

    fn see_through(&self) {
        self.persistence.see_through();
    }

    /// A modern client cancels by leaving.
    fn poll_cancelled(&self, context: &mut task::Context) -> Poll<()> {
        let has_left =
            self.request.is_modern && self.persistence.has_lost_its_client() && !self.context.outlet.has_ended();
        if has_left || self.cancellation.lock().as_mut().is_some_and(|mailbox| mailbox.poll(context).is_ready()) {
            self.is_cancelled.get_or_init(|| ());
        }
        self.is_cancelled.get().map_or(Poll::Pending, |()| Poll::Ready(()))
    }
}

impl Relay for Attending<'_> {
    fn notify(&self, message: Bytes) {
        let Some((text, parsed)) =
            str::from_utf8(&message).ok().and_then(|text| Some((text, Object::parse(text).ok()?)))
        else {
            return;
        };
        let is_wanted = match parsed.string("method").as_deref() {
            Some("notifications/progress" | "notifications/elicitation/complete") => true,
            Some("notifications/message") => {
                self.request.log_level.map_or(!self.request.is_modern, |level| session::reaches(&parsed, level))
            }
            _ => false,
        };
        if is_wanted && parsed.get("id").is_none() {
            self.push(
                self.clean(text, parsed.string("method").is_some_and(|it| it == "notifications/progress"))
                    .as_deref()
                    .unwrap_or(text),
            );
        }
    }

    fn ask<'a>(&'a self, method: &'a str, params: &'a str) -> BoxFuture<'a, Option<Result<String, String>>> {
        Box::pin(async move {
            let (context, cleaned) = (self.context, self.clean(params, false));
            let params = cleaned.as_deref().unwrap_or(params);
            if self.request.is_modern {
                let _turn = self.asking.lock().await;
                self.see_through();
                return rounds::ask(context, self.id, (self.binding)(), method, params).await;
            }
            let mut mailbox = context.outlet.takes_stream().then(|| context.mailbox(None))?;
            self.push(&wire::request(&self.token(About::Call(mailbox.address)), method, params));
            let response = news::unwrap(&context.live, &mailbox.next().await);
            let response = Object::parse(&response).ok()?;
            response.get("result").map(|result| Ok(result.into())).or_else(|| Some(Err(response.get("error")?.into())))
        })
    }
}

/// If a modern call brings the user's answer to an approval, passes that on, and takes it out of the call.
pub(super) async fn take_answer(context: &Context, request: &mut Request<'_>) -> Result<(), Refusal> {
    if let Some(About::Approval(id)) = request.params.get("requestState").and_then(|state| open(context, state)) {
        let answers = Object::parse(request.params.borrow("inputResponses").unwrap_or("{}")).unwrap_or_default();
        Box::pin(pass_on(context, id, answers.borrow(INPUT).unwrap_or_default())).await?;
        request.params.retain(|key| !matches!(key, "requestState" | "inputResponses"));
    }
    Ok(())
}

/// Takes a legacy client's response or notification.
pub(super) async fn take_message(context: &Context, body: &[u8]) -> Result<(), Refusal> {
    let message = Object::parse(str::from_utf8(body).unwrap_or_default()).unwrap_or_default();
    match message.get("id").and_then(|id| open(context, id)) {
        Some(About::Approval(id)) => return pass_on(context, id, message.borrow("result").unwrap_or_default()).await,
        Some(About::Call(address)) => context.post(address, body),
        None if message.string("method").as_deref() == Some("notifications/cancelled") => {
            let topic = message
                .borrow("params")
                .and_then(|params| cancellation(context, Object::parse(params).ok()?.get("requestId")?));
            topic.into_iter().for_each(|topic| context.post(Address::everywhere(topic), b""));
        }
        None => {}
    }
    Ok(())
}

/// Without a session, nothing tells the ids of one client from those of the user's others.
fn cancellation(context: &Context, id: &str) -> Option<ledger::Digest> {
    Some(context.topic(&["cancel", session::id(context)?, id]))
}

/// A dialog that is dismissed is a denial too: asking again would only repeat it.
async fn pass_on(context: &Context, id: String, result: &str) -> Result<(), Refusal> {
    let Some(approved) = Object::parse(result).ok().and_then(|result| Some(result.string("action")? == "accept"))
    else {
        return Ok(());
    };
    let confirmation = consult_request::Request::Confirm(Confirmation { id, approved });
    match context.gateway.engine.approvals().consult(confirmation).await {
        Err(Declined::Unavailable) => Err(Refusal::unavailable("approvals")),
        _ => Ok(()),
    }
}

fn open(context: &Context, token: &str) -> Option<About> {
    context
        .live
        .revision
        .keys
        .open::<Question>(json::string(token)?.as_bytes())
        .filter(|question| question.of == context.who())
        .map(|question| question.about)
}
