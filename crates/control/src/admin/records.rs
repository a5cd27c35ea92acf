use api::*;
use futures_util::StreamExt;
use tonic::Status;

use super::{Pages, Session};
use crate::{cluster::Job, store_failed};

const DEFAULT_CHANGES: u32 = 1000;
const MAX_CHANGES: u32 = 100_000;

impl Session {
    pub(super) async fn export_audit(self, mut filter: ExportAuditRequest) -> Result<Pages, Status> {
        if !filter.tenant.is_empty() || self.actor.0.tenants.len() == 1 {
            self.actor.confine(&mut filter.tenant)?;
        }
        self.control.everywhere(Job::Flush).await;
        let pages = self.control.store.calls(filter).map(move |page| {
            let mut calls = page.map_err(store_failed)?;
            calls.retain(|call| call.decision.as_ref().is_some_and(|decision| self.actor.sees(&decision.tenant)));
            Ok(ExportAuditResponse { calls })
        });
        Ok(pages.boxed())
    }

    pub(super) async fn list_changes(self, request: ListChangesRequest) -> Result<ListChangesResponse, Status> {
        self.control.everywhere(Job::Flush).await;
        let limit = if request.limit == 0 { DEFAULT_CHANGES } else { request.limit.min(MAX_CHANGES) };
        let mut changes = Vec::new();
        for tenant in self.actor.tenant_filters() {
            changes.extend(self.control.store.changes(tenant, request.since_us, limit).await.map_err(store_failed)?);
        }
        changes.sort_by(|a, b| (a.at_us, &a.id).cmp(&(b.at_us, &b.id)));
        changes.drain(..changes.len().saturating_sub(limit as usize));
        Ok(ListChangesResponse { changes })
    }
}
