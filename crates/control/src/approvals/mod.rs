//! Promise 3. Requests live in the store, so any control node serves any of them; nodes only tell
//! each other which one has changed.

mod request;

use std::{sync::Arc, time::Duration};

use api::{AwaitApproval, Conclusion, Confirmation, Filing, Notice, Vote, command::Command, consult_request};
use futures_util::future::join_all;
use prost::Message;
pub(crate) use request::Request;
use tokio::{
    sync::{Mutex, Notify, broadcast},
    time::timeout,
};
use tonic::Status;

use crate::{
    Control,
    jobs::Job,
    now_us,
    store::{ApprovalRow, Wanted},
    store_failed,
};

const BEAT: Duration = Duration::from_secs(1);
/// An approved call that no enforcer has taken by then is offered again.
const RESEND_US: i64 = 3_000_000;
const ABANDONED_US: i64 = 60_000_000;

pub(crate) struct Approvals {
    /// The ids of requests that were filed or have changed.
    pub(crate) news: broadcast::Sender<String>,
    /// Held from counting a user's requests until another is filed.
    filing: Mutex<()>,
    due: Notify,
}

impl Default for Approvals {
    fn default() -> Self {
        Self { news: broadcast::Sender::new(4096), filing: Mutex::default(), due: Notify::new() }
    }
}

impl Control {
    /// Answers an enforcer of `policy`.
    pub(crate) async fn consult(
        self: &Arc<Self>,
        policy: &str,
        asked: consult_request::Request,
    ) -> Result<Option<Filing>, Status> {
        use consult_request::Request::*;
        let own = |request: &Request| if request.approval.policy == policy { Ok(()) } else { Err(no_such()) };
        let request = match asked {
            File(filing) => Some(self.file(policy, filing).await?),
            Find(binding) => self.find(policy, &binding).await?.map(|(_, it)| it).filter(|it| it.is_joinable(now_us())),
            Wait(wait) => Some(self.await_news(wait).await?),
            Take(id) => Some(self.amend(&id, |request| own(request).and_then(|()| request.take(now_us()))).await?),
            Confirm(Confirmation { id, approved }) => {
                let confirm = |request: &mut Request| {
                    own(request)?;
                    if !request.approval.waiting_for.iter().any(|who| who == "self") {
                        return Err(Status::aborted("the request does not wait for its user"));
                    }
                    let (by, reason) =
                        (format!("user:{}", request.approval.user), if approved { "" } else { "the user declined" });
                    request.vote(Vote { by, approved, reason: reason.into(), at_us: now_us() }, |who| who == "self");
                    Ok(())
                };
                Some(self.amend(&id, confirm).await.inspect(|request| self.note_vote(request))?)
            }
            Conclude(Conclusion { id, has_taken, outcome, result, refusal }) => {
                let conclude = |request: &mut Request| {
                    own(request)?;
                    if !has_taken {
                        request.take(now_us())?;
                    }
                    (request.approval.outcome, request.filing.result, request.filing.refusal) =
                        (outcome.clone(), result.clone(), refusal.clone());
                    Ok(())
                };
                Some(self.amend(&id, conclude).await?)
            }
        };
        let for_enforcer = |mut request: Request| {
            own(&request)?;
            request.approval.arguments.clear();
            request.filing.call.clear();
            Ok(request.whole())
        };
        request.map(for_enforcer).transpose()
    }

    pub(crate) async fn requests(&self, wanted: Wanted<'_>) -> Result<Vec<(ApprovalRow, Request)>, Status> {
        // What another root secret has encrypted is nobody's request here.
        Ok(self
            .store
            .approvals(wanted)
            .await
            .map_err(store_failed)?
            .into_iter()
            .filter_map(|row| self.read(row))
            .collect())
    }

    fn read(&self, mut row: ApprovalRow) -> Option<(ApprovalRow, Request)> {
        let bytes = self.root.cipher().decrypt(&row.id, &std::mem::take(&mut row.body));
        let mut filing = Filing::decode(bytes?.as_slice()).ok()?;
        let mut request = Request { approval: filing.approval.take()?, filing };
        request.age(now_us());
        Some((row, request))
    }

    pub(crate) async fn request(&self, id: &str) -> Result<(ApprovalRow, Request), Status> {
        self.requests(Wanted::Id(id)).await?.pop().ok_or_else(no_such)
    }

    /// Applies `change` to the request as it stands, however many others race, and makes that known.
    pub(crate) async fn amend(
        self: &Arc<Self>,
        id: &str,
        change: impl Fn(&mut Request) -> Result<(), Status>,
    ) -> Result<Request, Status> {
        loop {
            let (row, mut request) = self.request(id).await?;
            change(&mut request)?;
            if self.store.update_approval(&self.row(row, &request)?).await.map_err(store_failed)? {
                self.announce(id);
                return Ok(request);
            }
        }
    }

    pub(crate) fn note_vote(&self, Request { approval, .. }: &Request) {
        if let Some(Vote { by, approved, reason, .. }) = approval.votes.last() {
            let reason = if reason.is_empty() { String::new() } else { format!(": {reason}") };
            let detail = format!("{}, `{}` for `{}`{reason}", approval.id, approval.tool, approval.user);
            self.audit.note(by, if *approved { "approve" } else { "deny" }, detail, &approval.tenant);
        }
    }

    pub(crate) fn hear_of_approval(&self, id: String) {
        self.approvals.news.send(id).ok();
        self.approvals.due.notify_one();
        self.outbox.notify_one();
    }

    /// Expires and deletes requests, and has approved calls sent. Never returns.
    pub(crate) async fn tend_approvals_forever(self: &Arc<Self>) {
        loop {
            timeout(BEAT, self.approvals.due.notified()).await.ok();
            let mut due = Vec::new();
            for row in self.store.approvals(Wanted::Due(now_us())).await.unwrap_or_default() {
                match self.read(row.clone()) {
                    Some(read) => due.push(read),
                    // Left by an earlier root secret, unless this node has the wrong one: then another tends it in time.
                    None if row.due_us + ABANDONED_US < now_us() => _ = self.store.delete_approval(&row.id).await,
                    None => {}
                }
            }
            let (to_send, others): (Vec<_>, Vec<_>) = due.into_iter().partition(|(_, request)| request.is_to_be_sent());
            for few in to_send.chunks(8) {
                join_all(few.iter().map(|(row, request)| self.have_sent(row, request))).await;
            }
            for (row, request) in others {
                if request.due_us(now_us()) <= now_us() {
                    self.store.delete_approval(&row.id).await.ok();
                } else {
                    self.amend(&row.id, |_| Ok(())).await.ok();
                }
            }
        }
    }

    async fn have_sent(&self, row: &ApprovalRow, request: &Request) -> Option<()> {
        let policy = self.fleet.policies().take(&request.approval.policy)?;
        let row = ApprovalRow { due_us: now_us() + RESEND_US, ..self.row(row.clone(), request).ok()? };
        if self.store.update_approval(&row).await.ok()? {
            self.fleet.command_each_policy(&policy, &Command::Dispatch(request.whole()), 3 * BEAT).await;
        }
        Some(())
    }

    async fn find(&self, policy: &str, binding: &str) -> Result<Option<(ApprovalRow, Request)>, Status> {
        Ok(self.requests(Wanted::Binding(&format!("{policy} {binding}"))).await?.pop())
    }

    async fn file(self: &Arc<Self>, policy: &str, mut filing: Filing) -> Result<Request, Status> {
        let (approval, mut turn) = (filing.approval.take().unwrap_or_default(), None);
        loop {
            let earlier = match self.find(policy, &filing.binding).await? {
                Some((_, request)) if request.is_joinable(now_us()) => return Ok(request),
                // Looked at again with the lock held, since its last holder may have filed this very request.
                _ if turn.is_none() => {
                    turn = Some(self.approvals.filing.lock().await);
                    continue;
                }
                earlier => earlier,
            };
            let whose = [policy, &approval.tenant, &approval.user, &filing.conversation_key];
            let (of_user, in_conversation) =
                self.store.pending_approvals(whose, now_us()).await.map_err(store_failed)?;
            if of_user >= filing.max_pending_per_user.into()
                || in_conversation >= filing.max_pending_per_conversation.into()
            {
                return Err(Status::resource_exhausted("too many requests are pending"));
            }
            let mut request = Request { approval: approval.clone(), filing: filing.clone() };
            let (id, at_us, expire_us) = (uuid::Uuid::now_v7().to_string(), now_us(), request.expire_us());
            request.approval = api::Approval {
                id: id.clone(),
                state: "pending".into(),
                policy: policy.into(),
                at_us,
                expires_at_us: at_us + expire_us,
                ..request.approval
            };
            if let Some((row, _)) = earlier.as_ref().filter(|(row, _)| row.state == "used") {
                request
                    .approval
                    .why
                    .insert(0, format!("This very call was sent before, under the approval {}", row.id));
                request.approval.repeats.clone_from(&row.id);
            }
            let generation = earlier.map_or(0, |(row, _)| row.generation + 1);
            let row = self.row(ApprovalRow { id: id.clone(), generation, ..ApprovalRow::default() }, &request)?;
            let notice = Notice {
                id,
                policy: policy.into(),
                kind: "approval".into(),
                at_us,
                approval: Some(request.summary()),
                ..Notice::default()
            };
            let (binding, notice) = (format!("{policy} {}", filing.binding), crate::outbox::pack(&self.root, &notice));
            if self.store.add_approval(&row, &binding, whose, &notice).await.map_err(store_failed)? {
                self.announce(&row.id);
                return Ok(request);
            }
            // Lost to another node, whose row the next look finds. One that cannot be read is not ours to replace.
            self.find(policy, &filing.binding).await?.ok_or_else(no_such)?;
        }
    }

    async fn await_news(&self, AwaitApproval { id, wait_ms }: AwaitApproval) -> Result<Request, Status> {
        let mut news = self.approvals.news.subscribe();
        let (_, request) = self.request(&id).await?;
        let heard = async { while news.recv().await.is_ok_and(|changed| changed != id) {} };
        if request.is_awaited() && timeout(BEAT.min(Duration::from_millis(wait_ms)), heard).await.is_ok() {
            return Ok(self.request(&id).await?.1);
        }
        Ok(request)
    }

    fn row(&self, row: ApprovalRow, request: &Request) -> Result<ApprovalRow, Status> {
        let body = self.root.cipher().encrypt(&row.id, request.whole().encode_to_vec());
        let body = body.ok_or_else(|| Status::internal("the request cannot be encrypted"))?;
        Ok(ApprovalRow { state: request.approval.state.clone(), due_us: request.due_us(now_us()), body, ..row })
    }

    fn announce(self: &Arc<Self>, id: &str) {
        let (control, job) = (Arc::clone(self), Job::Announce(id.into()));
        tokio::spawn(async move { control.everywhere(job).await });
    }
}

pub(crate) fn no_such() -> Status {
    Status::not_found("there is no such request; `pawlgate approvals list` shows the pending ones")
}
