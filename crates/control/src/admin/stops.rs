//! Halts, stopped conversations and breakers.

use std::time::Duration;

use api::*;
use breaker::{Cause, Standing, State};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{Session, expiry, require_short};
use crate::{jobs::Job, now_us, state::Change};

impl Session {
    pub(super) async fn add_halt(self, request: AddHaltRequest) -> Result<AddHaltResponse, Status> {
        let AddHaltRequest { scope, all, reason, ttl_seconds } = request;
        let scope = self.scope(scope, all, true)?;
        expiry(ttl_seconds).and(require_short([&reason]))?;
        // A misspelt policy would halt nothing. If it cannot be told whether there is one, the halt goes ahead.
        if !scope.policy.is_empty() && self.control.publications.latest(&scope.policy).is_empty() {
            let named = timeout(Duration::from_millis(200), self.control.policy_named(scope.policy.clone())).await;
            named.ok().and_then(Result::err).filter(|status| status.code() == Code::NotFound).map_or(Ok(()), Err)?;
        }
        let (id, at_us, by) = (uuid::Uuid::now_v7().to_string(), now_us(), self.actor.name().into());
        let expires_at_us = if ttl_seconds == 0 { 0 } else { at_us + super::micros(ttl_seconds) };
        let halt = Halt {
            id,
            scope: Some(scope.clone()),
            reason,
            by,
            at_us,
            expires_at_us,
            provisional: false,
            limited: self.actor.is_limited(),
        };
        let (halt, reach) = self.control.halt(halt).await?;
        let detail =
            if halt.reason.is_empty() { scope.describe() } else { format!("{}: {}", scope.describe(), halt.reason) };
        self.control.audit.note(self.actor.name(), "halt", detail, &scope.tenant);
        // After the halt, which must not wait for a policy to be compiled.
        let unknown_tool =
            !scope.tool.is_empty() && self.control.knows_tool(&scope.policy, &scope.tool).await == Some(false);
        Ok(AddHaltResponse { halt: Some(halt), reach: Some(reach), unknown_tool })
    }

    pub(super) async fn list_halts(self, _: ListHaltsRequest) -> Result<ListHaltsResponse, Status> {
        Ok(ListHaltsResponse { halts: self.visible_halts() })
    }

    pub(super) async fn resume(self, request: ResumeRequest) -> Result<ResumeResponse, Status> {
        let ResumeRequest { scope, all, stopped, since_us } = request;
        let scope = self.scope(scope, all, !stopped)?;
        let revives = stopped || !scope.conversation.is_empty() && scope.tool.is_empty();
        if stopped && !scope.tool.is_empty() || since_us != 0 && !revives {
            return Err(Status::invalid_argument("a time selects only stopped conversations, and a tool only halts"));
        }
        let mut response = ResumeResponse::default();
        if !stopped {
            // One that is still provisional would otherwise be committed after it was lifted.
            self.control.commit_provisional().await;
            let (lifted, reach) = self
                .control
                .change(Change::Lift { scope: scope.clone(), limited: self.actor.is_limited() }, &scope.policy)
                .await?;
            (response.lifted, response.reach) = (lifted, Some(reach));
        }
        if revives {
            match self.revive(&scope, since_us).await {
                Ok(resumed) => response.resumed = resumed,
                Err(status) if response.lifted.is_empty() => return Err(status),
                Err(status) => response.revive_error = status.message().into(),
            }
        }
        if response.lifted.len() + response.resumed.len() > 0 {
            let detail = format!(
                "{}: {} halt(s), {} conversation(s)",
                scope.describe(),
                response.lifted.len(),
                response.resumed.len()
            );
            self.control.audit.note(self.actor.name(), "resume", detail, &scope.tenant);
        }
        Ok(ResumeResponse { remaining: self.visible_halts(), ..response })
    }

    pub(super) async fn acknowledge_loss(
        self,
        request: AcknowledgeLossRequest,
    ) -> Result<AcknowledgeLossResponse, Status> {
        require_short([&request.reason])?;
        let found = self.control.everywhere(Job::AcknowledgeLoss).await;
        if found.had_loss {
            self.note("acknowledge-loss", request.reason);
        }
        match found.errors.first().map(String::as_str).or((found.searched == 0).then_some("no enforcer is connected")) {
            Some(error) => Err(Status::unavailable(format!("Redis cannot be told: {error}"))),
            None => Ok(AcknowledgeLossResponse { had_loss: found.had_loss }),
        }
    }

    pub(super) async fn list_breakers(self, request: ListBreakersRequest) -> Result<ListBreakersResponse, Status> {
        let state = self.control.group.current();
        let policies =
            state.breakers.iter().filter(|(policy, _)| request.policy.is_empty() || **policy == request.policy);
        let all = policies
            .flat_map(|(policy, standings)| standings.iter().map(|(tool, standing)| describe(policy, tool, standing)));
        Ok(ListBreakersResponse { breakers: all.collect() })
    }

    pub(super) async fn set_breaker(self, request: SetBreakerRequest) -> Result<SetBreakerResponse, Status> {
        let SetBreakerRequest { policy, tool, open, reason, ttl_seconds } = request;
        expiry(ttl_seconds).and(require_short([&policy, &tool, &reason]))?;
        let policy = self.control.live_policy_named(policy).await?;
        let has_breaker =
            self.control.group.current().breakers.get(&policy).is_some_and(|standings| standings.contains_key(&tool));
        if tool.is_empty()
            || tool.contains('*')
            || !has_breaker && self.control.knows_tool(&policy, &tool).await == Some(false)
        {
            return Err(Status::not_found(format!("the policy `{policy}` has no tool named `{tool}`")));
        }
        let (cause, now_ms) = (Cause::Operator { by: self.actor.name().into(), reason }, crate::now_ms());
        let state = if open {
            State::Open { cause, until_ms: (ttl_seconds > 0).then_some(now_ms + ttl_seconds * 1000) }
        } else {
            State::Closed
        };
        let change =
            Change::Breaker { policy: policy.clone(), tool: tool.clone(), from_epoch: None, state: state.clone() };
        let (_, reach) = self.control.change(change, &policy).await?;
        self.note("breaker", format!("`{tool}` of `{policy}` is {state}"));
        Ok(SetBreakerResponse {
            breaker: Some(describe(&policy, &tool, &Standing { state, epoch: 0, since_ms: now_ms })),
            reach: Some(reach),
        })
    }

    /// An empty variable in a script must not come to mean everything, so that has to be said.
    fn scope(&self, scope: Option<Scope>, all: bool, must_say_all: bool) -> Result<Scope, Status> {
        let mut scope = scope.unwrap_or_default();
        require_short(scope.fields().map(|(_, value)| value))?;
        scope.conversation = engine::conversation_id(&scope.conversation).into_owned();
        let is_everything = scope == Scope { policy: scope.policy.clone(), ..Scope::default() };
        if all && !is_everything || !all && is_everything && must_say_all {
            return Err(Status::invalid_argument("give either `all`, or a tool, agent, tenant, user or conversation"));
        }
        self.actor.confine(&mut scope.tenant).map(|()| scope)
    }

    async fn revive(&self, scope: &Scope, since_us: i64) -> Result<Vec<Conversation>, Status> {
        let Scope { policy, agent, tenant, user, conversation, .. } = scope.clone();
        let filter =
            StoppedFilter { tenant, user, agent, conversation, since_ms: since_us.max(0).unsigned_abs() / 1000 };
        let found = self.control.everywhere(Job::Revive { policy, filter }).await;
        match found.errors.first() {
            Some(error) => Err(Status::unavailable(format!("stopped conversations cannot be looked for: {error}"))),
            None if found.searched == 0 => {
                Err(Status::unavailable("stopped conversations cannot be looked for: no enforcer is connected"))
            }
            None => Ok(found.resumed),
        }
    }

    /// A limited operator sees the halts of their tenants, and without their reasons those that name nobody.
    fn visible_halts(&self) -> Vec<Halt> {
        let visible = |halt: &Halt| match halt.scope.clone().unwrap_or_default() {
            scope if self.actor.sees(&scope.tenant) => Some(halt.clone()),
            Scope { tenant, user, agent, conversation, .. } => {
                ([tenant, user, agent, conversation] == [""; 4]).then(|| Halt { reason: String::new(), ..halt.clone() })
            }
        };
        self.control.views.current().halts().filter_map(visible).collect()
    }
}

fn describe(policy: &str, tool: &str, Standing { state, since_ms, .. }: &Standing) -> Breaker {
    let until_ms = if let State::Open { until_ms, .. } = state { until_ms.unwrap_or(0) } else { 0 };
    Breaker {
        policy: policy.into(),
        tool: tool.into(),
        state: state.name().into(),
        cause: state.cause().map(ToString::to_string).unwrap_or_default(),
        since_us: since_ms.cast_signed() * 1000,
        until_us: until_ms.cast_signed() * 1000,
    }
}
