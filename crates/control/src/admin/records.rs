use api::*;
use futures_util::{StreamExt, TryStreamExt};
use tonic::Status;

use super::{Pages, Session};
use crate::{jobs::Job, store_failed};

const LISTED_ALERTS: i64 = 100;
const DEFAULT_CHANGES: u32 = 1000;
const MAX_CHANGES: u32 = 100_000;

impl Session {
    pub(super) async fn export_audit(self, mut filter: ExportAuditRequest) -> Result<Pages, Status> {
        if !filter.tenant.is_empty() || self.actor.0.tenants.len() == 1 {
            self.actor.confine(&mut filter.tenant)?;
        }
        if !matches!(filter.verdict.as_str(), "" | "allow" | "refuse") {
            return Err(Status::invalid_argument("`verdict` is `allow` or `refuse`"));
        }
        if !filter.trace.is_empty() && filter.trace.parse::<uuid::Uuid>().is_err() {
            return Err(Status::invalid_argument("the id of a trace, or of a call, has 32 hexadecimal digits"));
        }
        filter.conversation = engine::conversation_id(&filter.conversation).into();
        self.control.everywhere(Job::Flush).await;
        // For an operator of several tenants, the limit is on what they see.
        let mut left = if filter.limit == 0 { usize::MAX } else { filter.limit as usize };
        filter.limit = if self.actor.is_limited() && filter.tenant.is_empty() { 0 } else { filter.limit };
        let mut last = None;
        if filter.among > 0 {
            let found = self
                .control
                .store
                .time_behind(filter.among, if filter.until_us == 0 { i64::MAX } else { filter.until_us })
                .await;
            if let Some(looked_back_to_us) = found.map_err(store_failed)?.filter(|&time| time > filter.since_us) {
                (filter.since_us, last) =
                    (looked_back_to_us, Some(Ok(ExportAuditResponse { events: Vec::new(), looked_back_to_us })));
            }
        }
        let pages = self.control.store.search(filter, false).scan((), move |(), page| {
            let is_wanted = left > 0;
            let page = page.map_err(store_failed).map(|mut events| {
                events.retain(|event| self.actor.sees(event.whose()[0]));
                events.truncate(left);
                left -= events.len();
                ExportAuditResponse { events, looked_back_to_us: 0 }
            });
            std::future::ready(is_wanted.then_some(page))
        });
        Ok(pages.chain(futures_util::stream::iter(last)).boxed())
    }

    pub(super) async fn get_activity(self, request: GetActivityRequest) -> Result<GetActivityResponse, Status> {
        self.control.activity(&request.range, self.actor.tenant_filters().collect()).await
    }

    pub(super) async fn list_alerts(self, _: ListAlertsRequest) -> Result<ListAlertsResponse, Status> {
        let rows = self.control.store.alerts(LISTED_ALERTS).await.map_err(store_failed)?;
        Ok(ListAlertsResponse {
            alerts: rows.iter().filter_map(|(id, body)| crate::outbox::unpack(&self.control.root, id, body)).collect(),
        })
    }

    pub(super) async fn verify_audit(self, request: VerifyAuditRequest) -> Result<VerifyAuditResponse, Status> {
        self.control.verify_records(request.since_us).await
    }

    pub(super) async fn list_changes(self, request: ListChangesRequest) -> Result<ListChangesResponse, Status> {
        self.control.everywhere(Job::Flush).await;
        let limit = if request.limit == 0 { DEFAULT_CHANGES } else { request.limit.min(MAX_CHANGES) };
        let mut changes = Vec::new();
        for tenant in self.actor.tenant_filters() {
            let (tenant, since_us) = (tenant.into(), request.since_us);
            let filter = ExportAuditRequest {
                tenant,
                since_us,
                changes: true,
                newest_first: true,
                limit: limit.into(),
                ..Default::default()
            };
            let found: Vec<_> = self.control.store.search(filter, true).try_concat().await.map_err(store_failed)?;
            changes.extend(found.into_iter().filter_map(|event| event.change));
        }
        changes.sort_by(|a, b| (a.at_us, &a.id).cmp(&(b.at_us, &b.id)));
        changes.drain(..changes.len().saturating_sub(limit as usize));
        Ok(ListChangesResponse { changes })
    }
}
