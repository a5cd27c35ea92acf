//! Requests that a door relays itself, to a model or to an agent. They pass the same stages as a tool call, and their
//! answers stream past the engine.

use std::time::Duration;

use api::Usage;
use policy::{Kind, Tool};

use crate::{
    Call, Engine, Failure, Journey, Reach, Refusal, Revision, Status, Ticket, Wants, admission::Spent, case::Case,
    dispatch, journey::Cleared, permit::Permit,
};

/// Well within the time for which a reservation counts as in flight.
pub(crate) const RENEW_EVERY: Duration = Duration::from_secs(3);

/// A request that may be sent. Dropping it leaves it charged in full.
pub struct Opened<'e> {
    permit: Permit<'e>,
    journey: Journey<'e>,
    revision: &'e Revision,
    /// Its entry, which is another's if it has been downgraded.
    pub entry: &'e Tool,
}

impl Engine {
    /// Decides a request to a route, or with `wants`, to a model.
    pub async fn open<'e>(
        &'e self,
        revision: &'e Revision,
        call: &Call<'_>,
        mut wants: Option<Wants>,
    ) -> Result<Opened<'e>, Refusal> {
        let (mut journey, mut name) = (Journey::default(), call.tool.to_owned());
        loop {
            let arguments = wants.as_ref().and_then(|wants| serde_json::to_string(wants).ok());
            let call = Call { tool: &name, arguments: arguments.as_deref().unwrap_or(call.arguments), ..*call };
            let (mut case, entry) =
                (Case::open(revision, &call, self.max_json_depth, None), revision.policy.tool(&name));
            let unlisted = case.tool.is_none().then(|| Refusal::no_such_tool(&name));
            match (self.decide(&mut case, &mut journey, unlisted.as_ref()).await?, entry) {
                (Cleared::Go((mut permit, spent)), Some(entry)) => {
                    spent.into_iter().for_each(Spent::keep);
                    permit.send_off(Vec::new());
                    return Ok(Opened { permit, journey, revision, entry });
                }
                (Cleared::Again, _) => {}
                _ => return Err(Refusal::no_such_tool(&name)),
            }
            if let Some((cheaper, wants)) = journey.funding.downgrade_to.take().zip(wants.as_mut()) {
                wants.instead_of = Some(std::mem::replace(&mut name, cheaper));
            }
        }
    }

    /// Ends a model request that was handed over, here or at another node. Returns what it is charged.
    pub async fn settle(
        &self,
        revision: &Revision,
        ticket: Ticket,
        usage: Option<Usage>,
        has_failed: bool,
    ) -> Result<u64, Refusal> {
        if ticket.has_expired() {
            return Err(self.end_late(revision, ticket).await);
        }
        let mut permit = Permit::new(self, ticket);
        permit.usage = usage;
        let charged = permit.charge(Status::Ok).map_or(0, |(_, cost)| cost);
        if has_failed {
            permit.usage = permit.charge(Status::Ok).map(|(usage, _)| usage);
            permit
                .fail(
                    &Failure { reach: Reach::Faulted, detail: "the agent says that the provider failed".into() },
                    revision,
                )
                .await;
        } else {
            permit.conclude(Status::Ok).await;
        }
        Ok(charged)
    }
}

impl Opened<'_> {
    pub fn ticket(&self) -> &Ticket {
        self.permit.ticket()
    }

    /// The context to give the upstream, if spans are exported.
    pub fn parent(&self) -> Option<crate::Parent> {
        self.ticket().watched.as_ref()?.outgoing()
    }

    /// The model's name, without `model:`.
    pub fn name(&self) -> &str {
        self.ticket().tool.strip_prefix(Kind::Model.prefix()).unwrap_or_default()
    }

    /// The provider's name for it.
    pub fn upstream_name(&self) -> &str {
        self.entry.upstream_name(&self.ticket().tool)
    }

    /// The most output for each choice, and whether the provider must be told even if the request named none.
    pub fn cap(&self) -> (u64, bool) {
        self.ticket().reservation().map_or((0, false), |it| (it.demand.cap, it.is_capped))
    }

    /// Does `work` within the entry's `timeout`, unless the client is `gone` first.
    pub async fn attend<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
        gone: impl Future<Output = ()>,
    ) -> Result<T, Failure> {
        let timeout = self.entry.timeout;
        let renew = async {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                self.permit.renew_reservation().await;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            () = gone => Err(Failure::cancelled()),
            _ = tokio::time::timeout(timeout, renew) => Err(dispatch::timed_out(timeout)),
        }
    }

    /// Without `usage`, a model request that may have run is charged in full. Returns what to say of a failure.
    pub async fn close(mut self, ended: Result<Status, Failure>, usage: Option<Usage>) -> Option<Refusal> {
        self.permit.usage = usage;
        self.journey.slots.clear();
        match ended {
            Ok(status) => (self.permit.conclude(status).await, None).1,
            Err(failure) => Some(self.permit.fail(&failure, self.revision).await),
        }
    }

    /// Leaves it to the caller to send the request, and to settle it.
    pub async fn hand_over(mut self) -> Result<Ticket, Refusal> {
        self.permit.hand_over(std::mem::take(&mut self.journey.slots)).await
    }
}
