use std::{sync::Arc, time::Duration};

use api::enforcer_service_server::SERVICE_NAME;
use axum::{Router, routing::get};
use gateway::Gateway;
use http::StatusCode;
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

const REPORT_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Health {
    gateway: Arc<Gateway>,
    reporter: HealthReporter,
}

impl Health {
    pub(crate) async fn new(gateway: Arc<Gateway>) -> Self {
        let health = Self { gateway, reporter: HealthReporter::new() };
        health.publish(false).await;
        health
    }

    pub(crate) fn unready(&self) -> Option<&'static str> {
        let Some(live) = self.gateway.active.live() else { return Some("no policy yet") };
        // A node that can serve reads must stay in its balancer.
        if !self.gateway.engine.ledger().is_up() && !live.revision.policy.reads_without_ledger {
            Some("the ledger does not answer")
        } else {
            (!self.gateway.active.has_tried_upstreams()).then_some("still trying the upstreams")
        }
    }

    pub(crate) fn routes(&self) -> Router {
        let health = self.clone();
        let ready = async move || match health.unready() {
            None => (StatusCode::OK, "ready\n".into()),
            Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        };
        Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
    }

    pub(crate) fn service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.reporter.clone()))
    }

    /// Keeps gRPC's health status equal to readiness. Never returns.
    pub(crate) async fn report(&self) {
        let mut was_ready = false;
        loop {
            tokio::time::sleep(if was_ready { REPORT_EVERY } else { REPORT_EVERY / 20 }).await;
            if self.unready().is_none() != was_ready {
                was_ready = !was_ready;
                self.publish(was_ready).await;
            }
        }
    }

    async fn publish(&self, is_ready: bool) {
        for service in ["", SERVICE_NAME] {
            self.reporter
                .set_service_status(service, if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing })
                .await;
        }
    }
}
