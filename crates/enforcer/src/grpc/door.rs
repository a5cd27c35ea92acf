//! Turns gRPC requests into calls, and the engine's answers into messages.

use std::{sync::Arc, time::Duration};

use api::*;
use engine::{About, Begun, Call, Delegation, Parent, Share, Ticket, Undelegable, Unidentified};
use gateway::{CONVERSATION_HEADER, Client, Gateway, Live, Persistence};
use http::{Extensions, HeaderMap, header::AUTHORIZATION};
use identity::Caller;
use tonic::Status;
use upstream::mcp::{Request, wire};

/// One unary request, or one stream.
pub(super) struct Door {
    pub(super) gateway: Arc<Gateway>,
    metadata: HeaderMap,
    address: Arc<str>,
}

impl Door {
    pub(super) fn new(gateway: Arc<Gateway>, metadata: HeaderMap, mut extensions: Extensions) -> Self {
        Self { gateway, metadata, address: extensions.remove::<Source>().map(|source| source.0).unwrap_or_default() }
    }

    pub(super) async fn begin(&self, request: &BeginRequest, token: Option<&[u8]>) -> Result<BeginResponse, Status> {
        let (live, caller) = self.identify(token).await?;
        let call = self.to_call(&caller, &request.tool, &request.arguments, &request.conversation)?;
        let about = self.about(&request.reason, &request.tool_call_id, request.by_person, &request.traceparent);
        let call = Call { idempotency_key: self.key(&request.idempotency_key), about, ..call };
        let decision = match self.gateway.begin(&live, &call).await {
            Ok((Begun::Permitted(ticket, arguments), live)) => begin_response::Decision::Permit(Permit {
                permit: live.revision.keys.seal(&*ticket),
                call_id: ticket.id.to_string(),
                arguments: arguments.into(),
                expires_at_ms: ticket.expires_ms,
                renew_every_ms: ticket.renew_every_ms(),
                policy_version: live.revision.version,
                idempotency_key: ticket.idempotency_key().unwrap_or_default().into(),
            }),
            Ok((Begun::Repeat(kept), _)) => {
                begin_response::Decision::Result(ToolResult { json: kept.payload, is_error: kept.is_error })
            }
            Err(refusal) => begin_response::Decision::Refusal(to_message(refusal)),
        };
        Ok(BeginResponse { decision: Some(decision) })
    }

    pub(super) async fn finish(&self, request: FinishRequest) -> Result<FinishResponse, Status> {
        let (live, ticket) = self.open_permit(&request.permit).await?;
        if ticket.is_for_model() {
            return Err(Status::invalid_argument("this is the permit of a reservation; give it to Settle"));
        }
        let result = KeptResult::raw(request.result, request.is_error);
        let (engine, revision) = (&self.gateway.engine, &live.at(ticket.version).revision);
        let ended = if request.abandoned {
            Err(engine.abandon(revision, ticket).await)
        } else {
            engine.finish(revision, ticket, result).await
        };
        let outcome = match ended {
            Ok(cleaned) => finish_response::Outcome::Result(cleaned),
            Err(refusal) => finish_response::Outcome::Refusal(to_message(refusal)),
        };
        Ok(FinishResponse { outcome: Some(outcome) })
    }

    pub(super) async fn renew(&self, request: &RenewRequest) -> Result<RenewResponse, Status> {
        let (live, mut ticket) = self.open_permit(&request.permit).await?;
        if ticket.has_expired() {
            return Err(Status::failed_precondition("the permit has expired; renew it within the tool's `timeout`"));
        }
        self.gateway
            .engine
            .renew(&mut ticket)
            .await
            .map_err(|_| Status::unavailable("the ledger cannot be reached"))?;
        Ok(RenewResponse { permit: live.revision.keys.seal(&ticket), expires_at_ms: ticket.expires_ms })
    }

    pub(super) async fn call(&self, request: &CallRequest, attendant: &Persistence) -> Result<CallResponse, Status> {
        let (live, caller) = self.identify(None).await?;
        let call = self.to_call(&caller, &request.tool, &request.arguments, &request.conversation)?;
        let about = self.about(&request.reason, &request.tool_call_id, request.by_person, &request.traceparent);
        let call = Call { idempotency_key: self.key(&request.idempotency_key), about, attendant, ..call };
        let client = Client { request: &Request::default(), headers: &HeaderMap::new(), relay: &() };
        let outcome = match self.gateway.call(&live, &call, client).await {
            Ok(reply) => call_response::Outcome::Result(ToolResult { json: reply.payload, is_error: reply.is_error }),
            Err(refusal) => call_response::Outcome::Refusal(to_message(refusal)),
        };
        Ok(CallResponse { outcome: Some(outcome) })
    }

    pub(super) async fn check(&self, request: &CheckRequest) -> Result<CheckResponse, Status> {
        let (live, caller) = self.identify(None).await?;
        let call = self.to_call(&caller, &request.tool, &request.arguments, &request.conversation)?;
        Ok(check(&self.gateway, &live, &call).await)
    }

    pub(super) async fn observe(&self, request: &ObserveRequest) -> Result<ObserveResponse, Status> {
        let (live, caller) = self.identify(None).await?;
        let call = Call {
            about: self.about("", "", false, &request.traceparent),
            ..self.to_call(&caller, "", b"", &request.conversation)?
        };
        let observed = self.gateway.engine.observe(&live.of(&call).revision, &call, &request.message).await;
        observed
            .map(|()| ObserveResponse {})
            .map_err(|refusal| Status::unavailable(format!("the {} cannot take it now", refusal.rule)))
    }

    pub(super) async fn reserve(&self, request: &ReserveRequest) -> Result<ReserveResponse, Status> {
        let ((live, caller), name) =
            (self.identify(None).await?, [policy::Kind::Model.prefix(), &request.model].concat());
        let call = Call {
            about: self.about("", "", false, &request.traceparent),
            ..self.to_call(&caller, &name, b"", &request.conversation)?
        };
        let revision = &live.of(&call).revision;
        let (model, cap) = (
            revision.policy.tool(&name).and_then(|entry| entry.model.as_deref()),
            Some(request.max_output_tokens).filter(|&cap| cap > 0),
        );
        let reserved = async {
            let opened = self
                .gateway
                .engine
                .open(revision, &call, Some(engine::Wants::new(model, request.input_tokens, cap, 1)))
                .await?;
            let (model, (max_output_tokens, _)) = (opened.name().into(), opened.cap());
            let ticket = opened.hand_over().await?;
            Ok(Reservation {
                permit: revision.keys.seal(&ticket),
                call_id: ticket.id.to_string(),
                model,
                max_output_tokens,
                expires_at_ms: ticket.expires_ms,
                renew_every_ms: ticket.renew_every_ms(),
            })
        };
        let decision = reserved.await.map_or_else(
            |refusal| reserve_response::Decision::Refusal(to_message(refusal)),
            reserve_response::Decision::Reservation,
        );
        Ok(ReserveResponse { decision: Some(decision) })
    }

    pub(super) async fn settle(&self, request: SettleRequest) -> Result<SettleResponse, Status> {
        let (live, ticket) = self.open_permit(&request.permit).await?;
        if !ticket.is_for_model() {
            return Err(Status::invalid_argument("this is the permit of a tool call; give it to Finish"));
        }
        let charged =
            self.gateway.engine.settle(&live.at(ticket.version).revision, ticket, request.usage, request.failed).await;
        Ok(SettleResponse {
            charged_tokens: charged.map_err(|_| {
                Status::failed_precondition(
                    "the reservation has expired, and stays charged in full; renew it within the model's `timeout`",
                )
            })?,
        })
    }

    pub(super) async fn delegate(&self, request: DelegateRequest) -> Result<DelegateResponse, Status> {
        let ((live, caller), conversation) =
            (self.identify(None).await?, engine::conversation_id(&request.conversation));
        let parent = Call { about: self.about("", "", false, ""), ..self.to_call(&caller, "", b"", &conversation)? };
        let share = request.budget.map(|budget| match budget {
            delegate_request::Budget::Tokens(tokens) => Share::Tokens(tokens),
            delegate_request::Budget::Percent(percent) => Share::Percent(percent),
        });
        let [scopes, tools] = [request.scopes, request.tools].map(|list| list.map(|list| list.names));
        let made = async {
            let asked = Delegation { actor: Delegation::actor_named(&request.actor)?, scopes, tools, share };
            self.gateway.engine.delegate(&live.of(&parent).revision, &parent, asked).await
        };
        let made = made.await.map_err(|why| match why {
            Undelegable::Scope(why) => Status::permission_denied(why),
            Undelegable::Invalid(why) => Status::invalid_argument(why),
            Undelegable::Unavailable => Status::unavailable("it cannot be checked or recorded right now"),
        })?;
        Ok(DelegateResponse { token: made.token, expires_at_ms: made.expires * 1000 })
    }

    fn about<'a>(&'a self, reason: &'a str, tool_call_id: &'a str, by_person: bool, traceparent: &str) -> About<'a> {
        let metadata = |name: &str| self.metadata.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let parent = Parent::parse(traceparent).or_else(|| Parent::parse(metadata("traceparent")));
        About { reason, tool_call_id, by_person, parent, trace_state: metadata("tracestate"), ..About::default() }
    }

    fn key<'a>(&'a self, in_request: &'a str) -> Option<&'a str> {
        let in_metadata = self.metadata.get(wire::IDEMPOTENCY_KEY).and_then(|key| str::from_utf8(key.as_bytes()).ok());
        std::iter::once(in_request).chain(in_metadata).find(|key| !key.is_empty())
    }

    fn live(&self) -> Result<Arc<Live>, Status> {
        self.gateway.active.live().ok_or_else(|| Status::unavailable("this enforcer has no policy yet"))
    }

    async fn open_permit(&self, permit: &str) -> Result<(Arc<Live>, Ticket), Status> {
        let open = || self.live().map(|live| live.revision.keys.open(permit.as_bytes()).map(|ticket| (live, ticket)));
        if let Some(opened) = open()? {
            return Ok(opened);
        }
        // Another node may have had new keys a moment before this one.
        tokio::time::sleep(Duration::from_millis(200)).await;
        open()?.ok_or_else(|| Status::unauthenticated("this is not a permit of this policy"))
    }

    /// Verified for every request, so that a stream does not outlive its token.
    async fn identify(&self, token: Option<&[u8]>) -> Result<(Arc<Live>, Arc<Caller>), Status> {
        let live = self.live()?;
        let token = token.or_else(|| self.metadata.get(AUTHORIZATION).map(|value| bearer_token(value.as_bytes())));
        let caller =
            self.gateway.engine.identify(&live.revision, token, engine::Door::Grpc, &self.address).await.map_err(
                |unidentified| match unidentified {
                    Unidentified::NoToken => Status::unauthenticated(
                        "send an agent token as `authorization: Bearer …`; `pawlgate token` makes one",
                    ),
                    Unidentified::Invalid(reason) => Status::unauthenticated(reason),
                    Unidentified::Unavailable(reason) => Status::unavailable(reason),
                },
            )?;
        Ok((live, caller))
    }

    fn to_call<'a>(
        &'a self,
        caller: &'a Caller,
        tool: &'a str,
        arguments: &'a [u8],
        conversation: &'a str,
    ) -> Result<Call<'a>, Status> {
        let arguments =
            str::from_utf8(arguments).map_err(|_| Status::invalid_argument("`arguments` must be JSON in UTF-8"))?;
        let in_metadata =
            self.metadata.get(CONVERSATION_HEADER).and_then(|value| str::from_utf8(value.as_bytes()).ok());
        let conversation = in_metadata.into_iter().chain([conversation]).find(|id| !id.is_empty());
        let arguments = if arguments.is_empty() { "{}" } else { arguments };
        Ok(Call { conversation, ..Call::new(caller, &self.address, engine::Door::Grpc, tool, arguments) })
    }
}

pub(crate) async fn check(gateway: &Gateway, live: &Arc<Live>, call: &Call<'_>) -> CheckResponse {
    let live = gateway.active.ready_for(live, call).await;
    let engine::Explanation { allowed, refusal, allowed_by, limits } = gateway.engine.check(&live.revision, call).await;
    CheckResponse {
        allowed,
        refusal: refusal.map(to_message),
        allowed_by,
        limits,
        policy_version: live.revision.version,
    }
}

fn to_message(refusal: engine::Refusal) -> Refusal {
    let engine::Refusal { code, rule, message, retryable, retry_after_ms, approval_id, .. } = refusal;
    Refusal {
        code: code.name().into(),
        message,
        rule,
        retryable,
        retry_after_ms,
        approval_id: approval_id.unwrap_or_default(),
    }
}
