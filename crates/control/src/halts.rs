//! The emergency stop. A halt is in force on this node's own enforcers before it is committed, and
//! stays so, through a restart too, for as long as it cannot be.

use std::time::Duration;

use api::{Halt, Reach};
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::{Control, jobs::Job, state::Change};

/// The name under which provisional halts are on disk.
pub(crate) const PROVISIONAL: &str = "provisional halts";
const RETRY: Duration = Duration::from_millis(250);

impl Control {
    /// Returns the halt, which says whether it is still provisional.
    pub(crate) async fn halt(&self, mut halt: Halt) -> Result<(Halt, Reach), Status> {
        let policy = halt.scope.clone().unwrap_or_default().policy;
        self.views.add_provisional(halt.clone());
        match self.change(Change::Halt(halt.clone()), &policy).await {
            Ok((_, reach)) => Ok((halt, reach)),
            Err(status) if status.code() == Code::Unavailable => {
                self.save_provisional().await;
                let mut reach = self.do_job(Job::AwaitGuards { policy, index: 0 }).await.reach;
                let others = self.group.members().into_iter().filter(|member| member.id != self.group.own.id);
                (halt.provisional, reach.unreachable) = (true, others.map(|member| member.url).collect());
                Ok((halt, reach))
            }
            Err(status) => {
                self.views.remove_provisional(&halt.id);
                Err(status)
            }
        }
    }

    /// Never returns.
    pub(crate) async fn commit_provisional_forever(&self) {
        let mut saved = self.views.current().provisional;
        loop {
            sleep(RETRY).await;
            let provisional = self.views.current().provisional;
            if provisional != saved {
                saved = self.save_provisional().await;
            }
            self.commit_provisional().await;
        }
    }

    pub(crate) async fn commit_provisional(&self) {
        for halt in self.views.current().provisional.into_iter().filter(|_| self.views.has_quorum()) {
            self.commit(Change::Halt(halt)).await.ok();
        }
    }

    async fn save_provisional(&self) -> Vec<Halt> {
        let provisional = self.views.current().provisional;
        if let Err(error) = self.group.disk.set(PROVISIONAL, &provisional).await {
            tracing::error!(%error, "a provisional halt will not outlast a restart");
        }
        provisional
    }
}
