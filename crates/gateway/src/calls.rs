//! Brings a call to the engine, again after each wait, and to its fallback if it fails.

use std::sync::Arc;

use api::{Conclusion, Filing, KeptResult, consult_request};
use content::json::{self, Object};
use engine::{Begun, Call, Code, Declined, Dispatch, Door, FiledCall, Journey, Refusal};
use http::HeaderMap;
use identity::{STATEMENT_SECONDS, unix_seconds};
use upstream::mcp::{Forward, Relay, Reply, Request};

use crate::{Gateway, Live};

/// Whom a call's answer is for.
#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub request: &'a Request<'a>,
    pub headers: &'a HeaderMap,
    pub relay: &'a dyn Relay,
}

impl<'a> Client<'a> {
    fn dispatch(self, live: &'a Live) -> Forward<'a> {
        Forward { upstreams: &live.upstreams, request: self.request, headers: self.headers, relay: self.relay }
    }
}

impl Gateway {
    pub async fn call(&self, live: &Arc<Live>, call: &Call<'_>, client: Client<'_>) -> Result<Reply, Refusal> {
        let mut journey = Journey::default();
        let handoff = self.engine.handoff(&live.revision, call, &mut journey).await;
        let call = &handoff.as_ref().map_or(Call { ..*call }, |handoff| handoff.complete(call));
        let live = &self.active.ready_for(live, call).await;
        let travelled = self.travel(live, call, client, &mut journey).await;
        drop(journey);
        let refusal = match travelled {
            Ok(reply) => return Ok(reply),
            Err(refusal) => refusal,
        };
        // A write that may have taken effect must be reported as that.
        let has_failed = |tool: &&policy::Tool| match refusal.code {
            Code::UpstreamFailed => refusal.retryable || !tool.effect.writes(),
            code => code == Code::BreakerOpen,
        };
        match live
            .revision
            .policy
            .tool(call.tool)
            .filter(|_| call.continues.is_none())
            .filter(has_failed)
            .and_then(|tool| tool.fallback.as_deref())
        {
            Some(fallback) => Box::pin(self.fall_back(live, call, client, fallback)).await.ok_or(refusal),
            None => Err(refusal),
        }
    }

    /// Also gives the revision that decided.
    pub async fn begin(&self, live: &Arc<Live>, call: &Call<'_>) -> Result<(Begun, Arc<Live>), Refusal> {
        let mut journey = Journey::default();
        let handoff =
            if call.door == Door::Model { None } else { self.engine.handoff(&live.revision, call, &mut journey).await };
        let call = &handoff.as_ref().map_or(Call { ..*call }, |handoff| handoff.complete(call));
        let mut live = self.active.ready_for(live, call).await;
        if let Some(handoff) = &handoff
            && let Some(ticket) = Box::pin(self.engine.take_over(&live.revision, call, handoff)).await
        {
            return Ok((Begun::Permitted(ticket.into(), call.arguments.into()), live));
        }
        loop {
            match self.engine.begin(&live.revision, call, &mut journey).await? {
                Some(begun) => return Ok((begun, live)),
                None => live = self.latest(call)?,
            }
        }
    }

    /// Sends a call that was filed under `dispatch: on_approval`. However many nodes are told to, one takes the approval.
    pub async fn send_approved(&self, filing: Filing) {
        let (Some(live), Ok(mut filed)) = (self.active.live(), serde_json::from_str::<FiledCall>(&filing.call)) else {
            return;
        };
        // The approval stands in for a token that has run out meanwhile.
        filed.caller.expires = filed.caller.expires.max(unix_seconds() + STATEMENT_SECONDS);
        let FiledCall { caller, address, conversation, tool, arguments, idempotency_key } = &filed;
        let (conversation, idempotency_key) = (conversation.as_deref(), idempotency_key.as_deref());
        let call =
            Call { conversation, idempotency_key, ..Call::new(caller, address, Door::Approval, tool, arguments) };
        let id = filing.approval.map(|approval| approval.id).unwrap_or_default();
        let (live, mut journey) =
            (self.active.ready_for(&live, &call).await, Journey::approved(id.clone(), filing.binding));
        let client = Client { request: &Request::default(), headers: &HeaderMap::new(), relay: &() };
        let ended = self.travel(&live, &call, client, &mut journey).await;
        let mut conclusion = Conclusion { id, has_taken: journey.has_taken_approval, ..Conclusion::default() };
        match ended {
            // It stays approved, and is tried again until it expires.
            Err(refusal) if refusal.retryable && !conclusion.has_taken => return,
            Err(mut refusal) => {
                if std::mem::take(&mut refusal.retryable) {
                    refusal.message = format!(
                        "`{tool}` was approved, but failed to run, and its approval is used up; tell the user."
                    );
                    refusal.retry_after_ms = None;
                }
                conclusion.outcome = refusal.code.name().into();
                conclusion.refusal = serde_json::to_string(&refusal).unwrap_or_default();
            }
            Ok(reply) => {
                conclusion.outcome = if reply.is_error { "error" } else { "ok" }.into();
                conclusion.result = Some(engine::bounded(Forward::keep(&reply)));
            }
        }
        for _ in 0..600 {
            let told = self.engine.approvals().consult(consult_request::Request::Conclude(conclusion.clone())).await;
            if !matches!(told, Err(Declined::Unavailable)) {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }

    async fn travel<'e>(
        &'e self,
        live: &Arc<Live>,
        call: &Call<'_>,
        client: Client<'_>,
        journey: &mut Journey<'e>,
    ) -> Result<Reply, Refusal> {
        let mut latest = None;
        loop {
            let live = latest.as_ref().unwrap_or(live);
            let replied = self.engine.call(&live.revision, call, journey, &client.dispatch(live)).await?;
            match replied {
                Some(reply) => return Ok(reply),
                None => latest = Some(self.latest(call)?),
            }
        }
    }

    /// The model is told whose answer it gets, or it could take a read for its write.
    async fn fall_back(&self, live: &Arc<Live>, call: &Call<'_>, client: Client<'_>, tool: &str) -> Option<Reply> {
        let (live, client) = (
            self.active.ready_for(live, &Call { tool, ..*call }).await,
            Client { headers: &HeaderMap::new(), ..client },
        );
        let reply = self.travel(&live, &Call { tool, ..*call }, client, &mut Journey::default()).await.ok()?;
        let note = format!("`{}` is unavailable; this is the answer of `{tool}` in its place.", call.tool);
        let noted = content::with_note(
            str::from_utf8(&reply.payload).ok().filter(|_| !reply.is_error && !reply.is_incomplete)?,
            &note,
        )?;
        let mut result = Object::parse(&noted).ok()?;
        let mut meta = Object::parse(result.borrow("_meta").unwrap_or("{}")).unwrap_or_default();
        meta.set("pawlgate/fallback", json::quote(tool));
        result.set("_meta", meta.text());
        let kept =
            KeptResult { payload: result.text().into_owned().into(), is_error: false, form: api::form::RESULT.into() };
        Some(client.dispatch(&live).replay(kept))
    }

    fn latest(&self, call: &Call) -> Result<Arc<Live>, Refusal> {
        self.active.live().map(|live| Arc::clone(live.of(call))).ok_or_else(|| Refusal::unavailable("policy"))
    }
}
