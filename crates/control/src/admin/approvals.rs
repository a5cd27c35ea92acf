use std::time::Duration;

use api::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{sync::broadcast::error::RecvError, time::timeout};
use tonic::Status;

use super::{Session, Streamed, require_short};
use crate::{
    approvals::{Request, no_such},
    jobs::Job,
    now_us,
    store::Wanted,
    store_failed,
};

const DEFAULT_LISTED: u32 = 1000;
/// How many events of its conversation come with a request.
const CONVERSATION: usize = 50;
const MAX_LISTED: u32 = 10_000;

impl Session {
    pub(super) async fn list_approvals(self, request: ListApprovalsRequest) -> Result<ListApprovalsResponse, Status> {
        let limit = if request.limit == 0 { DEFAULT_LISTED } else { request.limit.min(MAX_LISTED) };
        Ok(ListApprovalsResponse { approvals: self.latest(!request.all, limit).await? })
    }

    pub(super) async fn get_approval(self, request: GetApprovalRequest) -> Result<GetApprovalResponse, Status> {
        let mut approval = self.control.request(&request.id).await?.1.approval;
        if !self.actor.sees(&approval.tenant) {
            return Err(no_such());
        }
        // An approver must not be kept waiting by a node that lags.
        timeout(Duration::from_millis(500), self.control.everywhere(Job::Flush)).await.ok();
        let whose = [&approval.tenant, &approval.user, &approval.agent, &approval.conversation].map(String::as_str);
        let filter = ExportAuditRequest {
            policy: approval.policy.clone(),
            until_us: approval.expires_at_us,
            newest_first: true,
            limit: 10 * CONVERSATION as u64,
            ..ExportAuditRequest::of_conversation(whose)
        };
        let found: Vec<_> = self.control.store.search(filter, false).try_concat().await.map_err(store_failed)?;
        approval.unvouched.iter_mut().for_each(|unvouched| trace(unvouched, &found));
        let is_other =
            |event: &Audited| event.decision.as_ref().is_none_or(|decision| decision.approval_id != approval.id);
        let mut conversation: Vec<_> = found.into_iter().filter(is_other).take(CONVERSATION).collect();
        conversation.iter_mut().flat_map(|event| &mut event.outcome).for_each(|outcome| outcome.result.clear());
        conversation.reverse();
        Ok(GetApprovalResponse { approval: Some(approval), conversation })
    }

    pub(super) async fn decide_approval(
        self,
        request: DecideApprovalRequest,
    ) -> Result<DecideApprovalResponse, Status> {
        require_short([&request.reason])?;
        let decided = self.control.amend(&request.id, |held| self.vote(held, &request)).await?;
        self.control.note_vote(&decided);
        Ok(DecideApprovalResponse { approval: Some(decided.approval) })
    }

    pub(super) async fn watch_approvals(
        self,
        _: WatchApprovalsRequest,
    ) -> Result<Streamed<WatchApprovalsResponse>, Status> {
        let news = self.control.approvals.news.subscribe();
        let pending = stream::iter(self.latest(true, MAX_LISTED).await?.into_iter().map(Ok));
        // It ends, so that the operator's token is checked again.
        let ends = tokio::time::sleep(Duration::from_secs(600));
        let changes = stream::try_unfold((self, news), |(session, mut news)| async move {
            loop {
                let approval = match news.recv().await {
                    Ok(id) => session.control.request(&id).await?.1.summary(),
                    Err(RecvError::Lagged(_)) => {
                        return Err(Status::aborted("the watch has fallen behind; start it again"));
                    }
                    Err(RecvError::Closed) => return Ok(None),
                };
                if session.actor.sees(&approval.tenant) {
                    return Ok(Some((approval, (session, news))));
                }
            }
        });
        Ok(pending
            .chain(changes.take_until(ends))
            .map_ok(|approval| WatchApprovalsResponse { approval: Some(approval) })
            .boxed())
    }

    async fn latest(&self, only_pending: bool, limit: u32) -> Result<Vec<Approval>, Status> {
        let mut approvals = Vec::new();
        for tenant in self.actor.tenant_filters() {
            let found = self.control.requests(Wanted::Latest { tenant, only_pending, limit }).await?;
            approvals
                .extend(found.iter().filter(|(_, it)| !only_pending || it.is_pending()).map(|(_, it)| it.summary()));
        }
        approvals.sort_by(|a, b| a.id.cmp(&b.id));
        approvals.drain(..approvals.len().saturating_sub(limit as usize));
        Ok(approvals)
    }

    fn vote(&self, request: &mut Request, decision: &DecideApprovalRequest) -> Result<(), Status> {
        let (Operator { name, roles, groups, issuer, subject, .. }, approval) = (&self.actor.0, &request.approval);
        let is_own = !subject.is_empty() && (issuer, subject) == (&approval.issuer, &approval.subject);
        let has = |role: &str| roles.iter().any(|own| own == role);
        let speaks_for = |who: &str| match who {
            "self" => is_own,
            _ => {
                !is_own
                    && (has("admin") || has("approver") && (who == "any" || groups.iter().any(|group| group == who)))
            }
        };
        if !self.actor.sees(&approval.tenant) {
            return Err(no_such());
        } else if !request.is_pending() {
            return Err(Status::failed_precondition(format!(
                "the request is no longer pending: it is {}",
                approval.state
            )));
        } else if !approval.waiting_for.iter().any(|who| speaks_for(who)) {
            let words = |who: &String| match who.as_str() {
                "self" => "the user who asked".into(),
                "any" => "an approver or admin".into(),
                group => format!("an approver of the group `{group}`, or an admin"),
            };
            let wanted = approval.waiting_for.iter().map(words).collect::<Vec<_>>().join("; ");
            let why =
                if is_own { "nobody decides their own request".into() } else { format!("`{name}` cannot decide this") };
            return Err(Status::permission_denied(format!("{why}; it waits for {wanted}")));
        }
        let vote =
            Vote { by: name.clone(), approved: decision.approve, reason: decision.reason.clone(), at_us: now_us() };
        request.vote(vote, speaks_for);
        Ok(())
    }
}

/// Finds the first result that holds the value, whatever its case or scheme. `events` are newest first.
fn trace(unvouched: &mut Unvouched, events: &[Audited]) {
    let Some(wanted) = content::words::canonical(&unvouched.value).map(|word| word.to_lowercase()) else { return };
    let holds = |result: &str| {
        let result = result.to_lowercase().replace("\\n", " ").replace("\\/", "/");
        let is_edge = |char: Option<char>| char.is_none_or(|char| !char.is_ascii_alphanumeric());
        result.match_indices(&wanted).any(|(at, _)| {
            is_edge(result.split_at(at).0.chars().next_back())
                && is_edge(result.split_at(at + wanted.len()).1.chars().next())
        })
    };
    let first = events.iter().rev().find(|event| event.outcome.as_ref().is_some_and(|outcome| holds(&outcome.result)));
    if let Some(decision) = first.and_then(|event| event.decision.as_ref()) {
        unvouched.first_call_id = api::id(&decision.call_id).to_string();
        unvouched.first_tool.clone_from(&decision.tool);
    }
}
