//! OTLP, Prometheus and logs.

use std::sync::Arc;

use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{ExportMetricsServiceRequest, ExportMetricsServiceResponse, metrics_service_server::*},
        trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse, trace_service_server::*},
    },
    common::v1::any_value::Value::StringValue,
    trace::v1::{Span, span::SpanKind},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tonic::{Request, Response, Status};

use crate::support::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

/// With all else that it is sent, as text.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<(Vec<Span>, String)>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().0.extend(
            request.into_inner().resource_spans.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans),
        );
        Ok(Response::new(Default::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Collector {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        self.0.lock().1 += &format!("{:?}", request.into_inner());
        Ok(Response::new(Default::default()))
    }
}

impl Collector {
    /// Returns its URL too. It also takes webhooks.
    async fn start() -> (Self, String) {
        let (collector, listener) = (Self::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
        let routes = tonic::service::Routes::new(TraceServiceServer::new(collector.clone()))
            .add_service(MetricsServiceServer::new(collector.clone()));
        let (url, taken) = (format!("http://{}", listener.local_addr().unwrap()), collector.clone());
        let router = routes
            .into_axum_router()
            .route("/hook", axum::routing::post(async move |body: String| taken.0.lock().1 += &body));
        tokio::spawn(axum::serve(listener, router).into_future());
        (collector, url)
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn attribute<'a>(span: &'a Span, key: &str) -> &'a str {
    match span.attributes.iter().find(|it| it.key == key).and_then(|it| it.value.as_ref()?.value.as_ref()) {
        Some(StringValue(text)) => text,
        _ => "",
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn spans_continue_the_callers_trace_and_metrics_have_bounded_labels() {
    let (upstream, (collector, url)) = (Upstream::start(&["a"]).await, Collector::start().await);
    let policy =
        upstream.policy("tools: {a: {upstream: shop, effect: read}, 'own*': {effect: read}}\nrules: [allow: {}]");
    let mut solo =
        Solo::start_with(pawlgate(), &policy, &["--otlp", &url, "--metrics-token=scrape", "--trace-sample=0"]);
    let ann = solo.agent("ann", "").in_conversation("c1");
    let parent = |flags: &str| format!("00-{TRACE}-b7ad6b7169203331-{flags}");
    let call = |tool: &str, flags| {
        json!({"jsonrpc": "2.0", "id": 5, "method": "tools/call", "params": {"name": tool, "arguments": {"act": "error"}, "_meta": {"traceparent": parent(flags)}}}).to_string()
    };
    ann.send(call("a", "01"), &[("traceparent", &format!("00-{}-{}-01", "1".repeat(32), "2".repeat(16)))]).await;
    ann.send(call("a", "00"), &[]).await;
    ann.send(call("none", "01"), &[]).await;
    let begin = api::BeginRequest {
        traceparent: parent("01"),
        tool_call_id: "call_9".into(),
        conversation: "c1".into(),
        ..crate::grpc::begin("own1", json!({}))
    };
    let Some(api::begin_response::Decision::Permit(it)) = ann.grpc().begin(begin).await.unwrap().into_inner().decision
    else {
        panic!()
    };
    ann.grpc().finish(api::FinishRequest { permit: it.permit, ..Default::default() }).await.unwrap();
    for n in 0..20 {
        ann.call(&format!("made-up-{n}"), json!({})).await;
    }

    let scrape = |token| http().get(format!("{}/metrics", solo.node.url)).bearer_auth(token).send();
    assert_eq!(scrape(ann.token.as_str()).await.unwrap().status(), 401);
    let metrics = scrape("scrape").await.unwrap().text().await.unwrap();
    for wanted in [
        r#"pawlgate_calls_total{gen_ai_tool_name="_OTHER",pawlgate_code="not_allowed",pawlgate_verdict="refuse"} 21"#,
        r#"mcp_server_operation_duration_seconds_count{error_type="tool_error",gen_ai_tool_name="a",mcp_method_name="tools/call"} 2"#,
        r#"gen_ai_execute_tool_duration_seconds_count{gen_ai_tool_name="own*"} 1"#,
        "pawlgate_enforcer_policy_version 1",
        "pawlgate_control_enforcers 1",
        "pawlgate_control_store_up 1",
        "pawlgate_enforcer_spool_limit_bytes 1073741824",
    ] {
        assert_contains(&metrics, wanted);
    }
    assert!(!metrics.contains("made-up") && !metrics.contains("ann\""));

    assert!(solo.node.process.terminate().unwrap().success());
    let (spans, pushed) = collector.0.lock().clone();
    assert_contains(&pushed, "mcp.client.operation.duration");
    let seen: Vec<_> =
        spans.iter().map(|span| (span.name.as_str(), span.kind(), attribute(span, "error.type"))).collect();
    let expected = [
        ("tools/call a", SpanKind::Server, "tool_error"),
        ("tools/call a", SpanKind::Client, "tool_error"),
        ("tools/call none", SpanKind::Server, "not_allowed"),
        ("execute_tool own1", SpanKind::Internal, ""),
    ];
    assert_eq!(seen, expected);
    assert!(spans.iter().all(|span| hex(&span.trace_id) == TRACE && attribute(span, "gen_ai.conversation.id") == "c1"));
    assert_eq!([hex(&spans[0].parent_span_id), hex(&spans[0].links[0].span_id)], ["b7ad6b7169203331", &"2".repeat(16)]);
    assert_eq!(
        (
            &spans[1].parent_span_id,
            attribute(&spans[0], "jsonrpc.request.id"),
            attribute(&spans[3], "gen_ai.tool.call.id")
        ),
        (&spans[0].span_id, "5", "call_9")
    );
    assert_eq!(
        upstream.calls()[0].json["params"]["_meta"]["traceparent"],
        format!("00-{TRACE}-{}-01", hex(&spans[1].span_id))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn secrets_that_an_upstream_echoes_reach_no_log_trace_record_or_notice() {
    let (upstream, (collector, url), mut pawlgate) =
        (Upstream::start(&["a", "b"]).await, Collector::start().await, pawlgate());
    let secrets = ["shared-credential", "anns-own-credential", "argument-credential", "header-credential"];
    let variables = [("SECRET_SHOP", secrets[0]), ("LOG", "debug"), ("LOG_FORMAT", "json")];
    pawlgate.env.extend(variables.map(|(name, value)| (format!("PAWLGATE_{name}"), value.into())));
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("own")).unwrap();
    std::fs::write(folder.path().join("own/ann"), secrets[1]).unwrap();
    let policy = upstream
        .open_policy(&format!(
            "  - approve: {{tools: [b]}}\napprovals: {{hold: 0s, notify: [{{format: json, url: '{url}/hook'}}]}}"
        ))
        .replace("/mcp\n", "/mcp\n    headers: {X-A: '${secret:shop}', X-B: 'Key ${secret:own/{caller.user}}'}\n");
    let mut solo = Solo::start_with(pawlgate, &policy, &["--otlp", &url, "--secrets", folder.path().to_str().unwrap()]);
    let ann = solo.agent("ann", "");
    ann.say(&format!("my key is {}", secrets[0])).await;
    for tool in ["a", "b"] {
        let params = json!({
            "name": tool, "arguments": {"act": "echo", "password": secrets[2], "again": secrets[2]},
            "_meta": {"pawlgate/reason": format!("log in with {}", secrets[2]), "threadId": secrets[0]},
        });
        let answer = ann
            .send(
                json!({"jsonrpc": "2.0", "id": secrets[2], "method": "tools/call", "params": params}).to_string(),
                &[("x-api-key", secrets[3])],
            )
            .await;
        assert!(
            tool == "b" || secrets.map(|secret| answer.sentence().contains(secret)) == [false, false, true, false],
            "{answer:?}"
        );
    }
    eventually("the request is announced", async || collector.0.lock().1.contains("log in with [masked]")).await;
    let exported = solo.pawlgate.run(&["audit", "export", "--events"]).unwrap();
    assert_contains(&exported, "cannot serve");
    assert!(solo.node.process.terminate().unwrap().success());

    let everything = format!("{exported}{:?}{}", collector.0.lock(), all_text(&solo.pawlgate.path("")));
    for secret in secrets.into_iter().chain([ann.token.as_str()]) {
        assert!(!everything.contains(secret), "{secret} was written down");
    }
    let log = solo.node.process.log();
    let logged: Vec<Value> =
        log.lines().filter(|line| line.starts_with('{')).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(logged.iter().any(|line| line["level"] == "INFO" && line["message"] == "connected to the control plane"));
    assert_eq!(log.lines().count() - logged.len(), 4, "all but the addresses that it prints");
}
