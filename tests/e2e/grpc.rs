use api::*;
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tonic::{Code, Response, Status, transport::Channel};

use crate::support::*;

pub(crate) fn begin(tool: &str, arguments: Value) -> BeginRequest {
    BeginRequest {
        tool: tool.into(),
        arguments: arguments.to_string().into(),
        conversation: String::new(),
        ..Default::default()
    }
}

#[track_caller]
pub(crate) fn permit(answer: Result<Response<BeginResponse>, Status>) -> Permit {
    match answer.unwrap().into_inner().decision.unwrap() {
        begin_response::Decision::Permit(permit) => permit,
        refused => panic!("{refused:?}"),
    }
}

pub(crate) async fn check(client: &mut Grpc, tool: &str, arguments: &Value) -> CheckResponse {
    let request =
        CheckRequest { tool: tool.into(), arguments: arguments.to_string().into(), conversation: String::new() };
    client.check(request).await.unwrap().into_inner()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_fixture_gets_the_same_decisions_at_every_door() {
    let upstream = Upstream::start(&["query", "refund"]).await;
    let policy = "tools:
  query: {upstream: shop, effect: read, returns: trusted}
  refund: {upstream: shop, effect: write, returns: trusted, allow_params: [id, amount], requires: [{tool: query, same: [id]}]}
rules: [allow: {}, {name: large, deny: {tools: [refund], when: args.amount > 100}}]
limits: {total: {tools: [refund], per: [user], sum: args.amount, max: 150, window: 1h}}
conversation: {max_refusals: 5}";
    let solo = Solo::start(&upstream.policy(policy));
    let fixture = [
        ("refund", json!({"id": 1, "amount": 90}), "not_allowed tools.refund.requires"),
        ("query", json!({"id": 1}), "ok"),
        ("refund", json!({"id": 1, "amount": 101}), "not_allowed large"),
        ("refund", json!({"id": 1, "amount": "90"}), "not_allowed large"),
        ("refund", json!({"id": 1, "amount": 90, "force": true}), "invalid_arguments tools.refund.allow_params"),
        ("refund", json!({"id": 1, "amount": 90}), "ok"),
        ("refund", json!({"id": 1, "amount": 61}), "quota_exceeded total"),
        ("drop", json!({}), "conversation_stopped conversation.max_refusals"),
        ("query", json!({"id": 2}), "conversation_stopped conversation"),
    ];
    let (mcp, mut call, mut guard) =
        (solo.agent("mcp", ""), solo.agent("call", "").grpc(), solo.agent("begin", "").grpc());
    let brief = |refusal: Refusal| format!("{} {}", refusal.code, refusal.rule);
    for (tool, arguments, expected) in fixture {
        let answer = mcp.call(tool, arguments.clone()).await;
        assert_eq!(
            answer.refusal()["rule"].as_str().map_or("ok".into(), |rule| format!("{} {rule}", answer.code())),
            expected
        );

        let request = CallRequest {
            tool: tool.into(),
            arguments: arguments.to_string().into(),
            conversation: String::new(),
            ..Default::default()
        };
        match call.call(request).await.unwrap().into_inner().outcome.unwrap() {
            call_response::Outcome::Result(result) => assert_eq!(
                (serde_json::from_slice::<Value>(&result.json).unwrap(), "ok"),
                (answer.json["result"].clone(), expected)
            ),
            call_response::Outcome::Refusal(refusal) => {
                assert_eq!((refusal.message.clone(), brief(refusal)), (answer.sentence().into(), expected.into()))
            }
        }

        assert_eq!(check(&mut guard, tool, &arguments).await.allowed, expected == "ok");
        match guard.begin(begin(tool, arguments)).await.unwrap().into_inner().decision.unwrap() {
            begin_response::Decision::Result(result) => panic!("{result:?}"),
            begin_response::Decision::Permit(Permit { permit, .. }) => {
                guard.finish(FinishRequest { permit, ..Default::default() }).await.unwrap();
                assert_eq!("ok", expected);
            }
            begin_response::Decision::Refusal(refusal) => assert_eq!(brief(refusal), expected),
        }
    }
    assert_eq!(upstream.calls().len(), 4);
}

const IN_AGENT: &str = "tools:
  shell: {effect: write, returns: trusted, set_args: {user: '{caller.user}'}}
  brief: {effect: write, returns: trusted, timeout: 1ms}
rules: [{name: everyone, allow: {}}]
limits: {cap: {tools: [shell], per: [user], calls: 2, window: 1h}}";

#[tokio::test(flavor = "multi_thread")]
async fn a_permit_is_checked_renewed_finished_and_expires() {
    let solo = Solo::start(IN_AGENT);
    let mut client = solo.agent("ann", "").grpc();
    for _ in 0..5 {
        let explained = check(&mut client, "shell", &json!({})).await;
        assert_eq!(
            (explained.allowed, explained.allowed_by.as_str(), explained.limits),
            (true, "everyone", vec!["cap".to_owned()])
        );
    }
    let granted = permit(client.begin(begin("shell", json!({"user": "root"}))).await);
    assert_eq!(granted.arguments, r#"{"user":"ann"}"#);
    let renewed = client.renew(RenewRequest { permit: granted.permit }).await.unwrap().into_inner();
    assert!(renewed.expires_at_ms >= granted.expires_at_ms);
    let finished = client
        .finish(FinishRequest { abandoned: false, permit: renewed.permit, result: "no".into(), is_error: true })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(finished.outcome, Some(finish_response::Outcome::Result("no".into())));
    permit(client.begin(begin("shell", json!({}))).await);

    let brief = permit(client.begin(begin("brief", json!({}))).await).permit;
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    assert_eq!(
        client.renew(RenewRequest { permit: brief.clone() }).await.unwrap_err().code(),
        Code::FailedPrecondition
    );
    let late = client.finish(FinishRequest { permit: brief, ..Default::default() }).await.unwrap().into_inner();
    assert!(
        matches!(late.outcome, Some(finish_response::Outcome::Refusal(refusal)) if refusal.code == "outcome_unknown")
    );

    let records = solo.pawlgate.export();
    assert_eq!(
        json!(records.iter().map(|record| &record["outcome"]["status"]).collect::<Vec<_>>()),
        json!(["error", null, "unknown"])
    );
    assert_eq!((&records[0]["id"], &records[0]["set_args"]), (&json!(granted.call_id), &json!({"user": "ann"})));
    assert_eq!(solo.agent("ann", "").code("shell", json!({})).await, "not_allowed");
}

#[tokio::test(flavor = "multi_thread")]
async fn one_stream_decides_for_many_users_and_outlives_a_bad_request() {
    let solo = Solo::start(IN_AGENT);
    let bob = solo.pawlgate.token("bob", "");
    let request = |id, token: &str| DecideRequest {
        id,
        token: token.into(),
        request: Some(decide_request::Request::Begin(begin("shell", json!({"n": id})))),
    };
    let requests = [
        request(0, "forged"),
        request(1, ""),
        request(2, ""),
        request(3, ""),
        request(4, &bob),
        DecideRequest { id: 5, ..Default::default() },
    ];
    let answers = solo.agent("ann", "").grpc().decide(tokio_stream::iter(requests)).await.unwrap().into_inner();
    let mut answers: Vec<_> = answers.try_collect().await.unwrap();
    answers.sort_by_key(|answer| answer.id);
    let briefs = answers.into_iter().map(|answer| match answer.response.unwrap() {
        decide_response::Response::Begin(BeginResponse {
            decision: Some(begin_response::Decision::Refusal(refusal)),
        }) => refusal.code,
        decide_response::Response::Error(error) => format!("{:?}", Code::from(error.code)),
        _ => "permit".into(),
    });
    assert_eq!(
        briefs.collect::<Vec<_>>(),
        ["Unauthenticated", "permit", "permit", "quota_exceeded", "permit", "InvalidArgument"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn health_and_reflection_need_no_token_and_the_rest_does() {
    use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };

    let solo = Solo::start(IN_AGENT);
    let channel = Channel::from_shared(solo.node.url.clone()).unwrap().connect().await.unwrap();
    let status = async || {
        HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap().into_inner().status()
    };
    eventually("it is serving", async || status().await == ServingStatus::Serving).await;

    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut services = ServerReflectionClient::new(channel.clone())
        .server_reflection_info(tokio_stream::once(list))
        .await
        .unwrap()
        .into_inner();
    assert_contains(&format!("{:?}", services.message().await.unwrap()), "pawlgate.v1.EnforcerService");

    let begun = enforcer_service_client::EnforcerServiceClient::new(channel).begin(begin("shell", json!({}))).await;
    assert_eq!(begun.unwrap_err().code(), Code::Unauthenticated);
}
