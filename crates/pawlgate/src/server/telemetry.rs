//! Where metrics and spans go. Without a flag that asks for them, none is made.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, StatusCode, header};
use opentelemetry::{
    KeyValue,
    metrics::{Meter, MeterProvider},
};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    trace::{BatchSpanProcessor, SpanProcessor},
};
use prometheus::{Registry, TextEncoder};

use crate::tls::Roots;

#[derive(clap::Args)]
#[group(id = "telemetry")]
#[command(next_help_heading = "Telemetry")]
pub(crate) struct Args {
    /// Send spans and metrics to this OTLP/gRPC collector [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// The share of traces to send, of those that begin here; a caller's own decision stands
    #[arg(long, default_value_t = 1.0, value_name = "SHARE", value_parser = share)]
    trace_sample: f64,
    /// Serve /metrics for Prometheus, to whoever sends this as a bearer token
    #[arg(long, value_name = "TOKEN", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    metrics_token: Option<String>,
}

/// One for a process, whichever nodes it holds.
#[derive(Clone, Default)]
pub(crate) struct Exporters {
    metrics: Option<SdkMeterProvider>,
    spans: Option<(Arc<dyn SpanProcessor>, f64)>,
    /// With the hash of its token, which compares in constant time.
    scraped: Option<(Registry, blake3::Hash)>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("write a number from 0 to 1")
}

impl Exporters {
    pub(super) fn start(args: &Args, roots: &Roots) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let attributes = [
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", uuid::Uuid::now_v7().to_string()),
        ];
        let name = variable("OTEL_SERVICE_NAME").unwrap_or("pawlgate".into());
        let resource = Resource::builder().with_service_name(name).with_attributes(attributes).build();
        let (mut exporters, mut metrics) =
            (Self::default(), SdkMeterProvider::builder().with_resource(resource.clone()));
        if let Some(url) = args.otlp.clone().or(variable("OTEL_EXPORTER_OTLP_ENDPOINT")) {
            // Collectors drop a client that pings as often as nodes ping each other.
            let endpoint =
                roots.endpoint(&url).context("--otlp")?.http2_keep_alive_interval(std::time::Duration::from_secs(600));
            let channel = endpoint.timeout(std::time::Duration::from_secs(10)).connect_lazy();
            let mut spans = BatchSpanProcessor::builder(
                SpanExporter::builder().with_tonic().with_channel(channel.clone()).build()?,
            )
            .build();
            spans.set_resource(&resource);
            exporters.spans = Some((Arc::new(spans), args.trace_sample));
            metrics =
                metrics.with_periodic_exporter(MetricExporter::builder().with_tonic().with_channel(channel).build()?);
        }
        if let Some(token) = &args.metrics_token {
            let registry = Registry::new();
            metrics = metrics.with_reader(
                opentelemetry_prometheus::exporter()
                    .with_registry(registry.clone())
                    .scope_info_enabled(false)
                    .build()?,
            );
            exporters.scraped = Some((registry, blake3::hash(token.trim().as_bytes())));
        }
        exporters.metrics = (exporters.spans.is_some() || exporters.scraped.is_some()).then(|| metrics.build());
        Ok(exporters)
    }

    pub(super) fn meter(&self) -> Option<Meter> {
        self.metrics.as_ref().map(|metrics| metrics.meter("pawlgate"))
    }

    pub(super) fn for_engine(&self) -> engine::Telemetry {
        engine::Telemetry::new(self.meter().as_ref(), self.spans.clone())
    }

    /// Answers a request for `/metrics`.
    pub(super) fn scrape(&self, headers: &HeaderMap) -> Response<Body> {
        let Some((registry, token)) = &self.scraped else {
            return (StatusCode::NOT_FOUND, "start the node with --metrics-token to have it serve metrics\n")
                .into_response();
        };
        if headers
            .get(header::AUTHORIZATION)
            .is_none_or(|given| blake3::hash(api::bearer_token(given.as_bytes())) != *token)
        {
            let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
            return (StatusCode::UNAUTHORIZED, challenge, "send the node's --metrics-token as a bearer token\n")
                .into_response();
        }
        let text = TextEncoder.encode_to_string(&registry.gather()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response()
    }

    /// Sends what has not been sent yet.
    pub(super) async fn flush(self) {
        let Some((spans, _)) = self.spans else { return };
        let flush = move || (spans.force_flush(), self.metrics.map(|metrics| metrics.force_flush()));
        tokio::task::spawn_blocking(flush).await.ok();
    }
}
