//! Budgets are in the ledger, which only enforcers reach.

use api::*;
use tonic::Status;

use super::{Session, require_short};
use crate::jobs::Job;

const MAX_GRANT: u64 = 1_000_000_000_000_000;

impl Session {
    pub(super) async fn list_budgets(
        self,
        ListBudgetsRequest { policy, name, holder }: ListBudgetsRequest,
    ) -> Result<ListBudgetsResponse, Status> {
        let mut budgets = Vec::new();
        // One tenant at a time, so that other tenants' rows cannot crowd a limited operator's out.
        for tenant in self.actor.tenant_filters() {
            let holder = holder.clone().unwrap_or_default();
            if tenant.is_empty() || holder.tenant.is_empty() || holder.tenant == tenant {
                let holder = Some(Holder { tenant: holder.tenant.max(tenant.into()), ..holder });
                budgets.extend(
                    self.ask(&policy, BudgetQuery { name: name.clone(), holder, ..BudgetQuery::default() }).await?,
                );
            }
        }
        budgets.retain(|budget| budget.holder.as_ref().is_some_and(|holder| self.actor.sees(&holder.tenant)));
        Ok(ListBudgetsResponse { budgets })
    }

    pub(super) async fn grant_budget(
        self,
        GrantBudgetRequest { policy, name, holder, tokens, reason }: GrantBudgetRequest,
    ) -> Result<GrantBudgetResponse, Status> {
        let mut holder = holder.unwrap_or_default();
        self.actor.confine(&mut holder.tenant).and(require_short([&name, &reason]))?;
        if name.is_empty() || !(1..=MAX_GRANT).contains(&tokens) {
            return Err(Status::invalid_argument("a grant names a budget, and has 1 to 10^15 tokens"));
        }
        let policy = self.control.live_policy_named(policy).await?;
        let query = BudgetQuery {
            name: name.clone(),
            holder: Some(holder.clone()),
            grant: tokens,
            grant_id: uuid::Uuid::now_v7().to_string(),
        };
        let budget = self
            .ask(&policy, query)
            .await?
            .pop()
            .ok_or_else(|| Status::not_found(format!("the policy `{policy}` has no budget named `{name}`")))?;
        let detail = format!(
            "{tokens} tokens of `{name}` of `{policy}`, to {}{}{reason}",
            holder.describe(),
            if reason.is_empty() { "" } else { ": " }
        );
        self.control.audit.note(self.actor.name(), "budgets grant", detail, &holder.tenant);
        Ok(GrantBudgetResponse { budget: Some(budget) })
    }

    async fn ask(&self, policy: &str, query: BudgetQuery) -> Result<Vec<Budget>, Status> {
        let mut found = self.control.everywhere(Job::Budgets { policy: policy.into(), query }).await;
        if found.searched == 0 {
            return Err(found.errors.pop().map_or_else(
                || Status::unavailable("budgets cannot be read: no enforcer of that policy is connected"),
                Status::failed_precondition,
            ));
        }
        // Each control node has asked one of its own enforcers.
        let mut seen = foldhash::HashSet::default();
        found.budgets.retain(|it| seen.insert((it.policy.clone(), it.name.clone(), it.holder.clone())));
        Ok(found.budgets)
    }
}
