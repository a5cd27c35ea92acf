//! Input that is damaged, slow, endless, or saved in another way.

use std::time::Duration;

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

#[test]
fn each_parser_keeps_its_property_under_seeded_damage() {
    for ((name, check, sample), rounds) in fuzz::PARSERS.into_iter().zip([20_000, 5000, 300, 100, 100]) {
        for seed in 0..rounds {
            let (mut random, mut input) = (fastrand::Rng::with_seed(seed), sample.as_bytes().to_vec());
            for _ in 0..random.usize(..4) {
                let [to, from] = [(); 2].map(|()| random.usize(..=input.len()));
                let piece = if random.bool() {
                    vec![random.u8(..)]
                } else {
                    input[from..].iter().copied().take(random.usize(..12)).collect()
                };
                input.splice(to..input.len().min(to + random.usize(..3)), piece);
            }
            assert!(std::panic::catch_unwind(|| check(&input)).is_ok(), "{name}, seed {seed}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_or_endless_request_is_refused() {
    let provider = Provider::start().await;
    let solo = Solo::start_with(
        pawlgate(),
        &provider.policy("", "tools: {a: {effect: read}}\nrules: [allow: {}]"),
        &["--max-model-request-size=1MiB"],
    );
    let token = solo.pawlgate.token("ann", "");
    let answer = async |path: &str, is_endless: bool| {
        let (mut reader, mut writer) = TcpStream::connect(("127.0.0.1", solo.node.port)).await.unwrap().into_split();
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\ntransfer-encoding: chunked\r\n\r\n"
        );
        let chunk = if is_endless { format!("4000\r\n{}\r\n", " ".repeat(0x4000)) } else { "1\r\n \r\n".into() };
        let send = async {
            writer.write_all(head.as_bytes()).await.unwrap();
            while writer.write_all(chunk.as_bytes()).await.is_ok() {
                tokio::time::sleep(Duration::from_millis(if is_endless { 5 } else { 700 })).await;
            }
            std::future::pending().await
        };
        let mut answer = vec![0; 4096];
        tokio::select! {
            length = reader.read(&mut answer) => String::from_utf8_lossy(&answer[..length.unwrap()]).into_owned(),
            never = send => never,
        }
    };
    let cases = [
        ("/mcp", " 408 ", " 413 "),
        (CHAT, " 408 ", " 413 "),
        ("/hooks/claude-code", " 408 ", " 413 "),
        ("/pawlgate.v1.EnforcerService/Begin", "grpc-status: 4", "grpc-status: 11"),
    ];
    let check = async |(path, slow, endless)| {
        let answers = tokio::join!(answer(path, false), answer(path, true));
        assert_contains(&answers.0, slow);
        assert_contains(&answers.1, endless);
    };
    futures_util::future::join_all(cases.map(check)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_stops_reading_loses_its_slot_and_a_stream_that_stops_within_a_message_is_ended() {
    let upstream = Upstream::start(&["look"]).await;
    let tools = "tools: {look: {upstream: shop, effect: read, returns: trusted, timeout: 2s, poll: true}}";
    let solo =
        Solo::start(&upstream.policy(&format!("{tools}\nrules: [allow: {{}}]\nlimits: {{one: {{concurrent: 1}}}}")));
    let agent = solo.agent("ann", "");
    let _unread =
        agent.stream("tools/call", serde_json::json!({"name": "look", "arguments": {"act": "chatter"}})).await;

    let mut stream = TcpStream::connect(("127.0.0.1", solo.node.port)).await.unwrap();
    let head = "POST /pawlgate.v1.EnforcerService/Decide HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ntransfer-encoding: chunked";
    stream.write_all(format!("{head}\r\n\r\n6\r\n\0\0\0\0\x09a\r\n").as_bytes()).await.unwrap();
    tokio::time::timeout(Duration::from_secs(60), stream.read_to_end(&mut Vec::new())).await.unwrap().ok();

    let freed = async {
        while agent.code("look", serde_json::json!({})).await != "ok" {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), freed).await.unwrap();
}

#[test]
fn policies_and_scenarios_mean_the_same_however_they_are_saved() {
    let pawlgate = pawlgate();
    let policy = "tools:\t# 工具\tand a tab\n  查询: &read {effect: read, returns: trusted, poll: true}\n  other: {<<: *read, timeout: 1h30m}\n\
                  rules: [allow: {roles: [客服]}]\nlimits:\n  每分钟: {tools: [查询], per: [user], calls: 1, window: WINDOW}\n";
    let scenarios = "caller: {user: 张三, roles: [客服]}\t# 用户\nscenarios:\n  - name: 限额\n    steps:\n      - &ask {call: 查询}\n      - wait: 59s\n      \
                     - {<<: *ask, expect: quota_exceeded, rule: 每分钟}\n      - wait: 2s\n      - *ask\n      - call: other\n";
    for (window, start, end) in
        [("1m", "", "\n"), ("60s", "\u{feff}", "\r\n"), ("0h1m", "\u{feff}---\n", "  \n"), ("'1m'", "", "\r\n")]
    {
        let save = |name: &str, text: &str| {
            pawlgate.write(name, &format!("{start}{}", text.replace("WINDOW", window).replace('\n', end)))
        };
        save("p.yaml", policy);
        save("p.test.yaml", scenarios);
        assert_contains(&pawlgate.run(&["policy", "test", "p.yaml"]).unwrap(), "1 of 1");
    }
    for (from, to, cause) in
        [("WINDOW", "60", "such as"), ("  other", "\tother", "tab"), ("*read,", "*raed,", "anchor")]
    {
        pawlgate.write("p.yaml", &policy.replace(from, to).replace("WINDOW", "1m"));
        let error = pawlgate.error(&["policy", "check", "p.yaml"]);
        assert!(error.contains("p.yaml:") && error.contains(cause), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_never_stops_asking_and_a_model_that_never_stops_calling_are_cut_off() {
    let upstream = Upstream::start_at(Era::Legacy, testbed::free_port(), &["a"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    assert_eq!(solo.agent("ann", "").code("a", json!({"act": "nag"})).await, "outcome_unknown");
    assert_contains(solo.pawlgate.export()[0]["outcome"]["detail"].as_str().unwrap(), "again and again");

    let provider = Provider::start().await;
    let policy = provider.policy("", "tools: {look: {effect: read, poll: true}}\nrules: [allow: {}]");
    let solo = Solo::start_with(pawlgate(), &policy, &["--max-result-size=64KiB"]);
    let calls = Vec::from_iter((0..80).map(|n| json!(["look", {"n": n}])));
    let request = Provider::request("/v1/messages", true, 100, json!({"calls": calls}));
    solo.agent("ann", "").to("/v1/messages", request).send().await.unwrap().text().await.ok();
    eventually("it is recorded as cut off", async || {
        json!(solo.pawlgate.export()).to_string().contains("its tool calls together")
    })
    .await;
}

#[test]
fn a_client_that_sends_all_before_it_reads_is_told_why_it_was_refused() {
    use std::io::{Read, Write};

    let solo = Solo::start("tools: {}\nrules: []");
    let body = vec![b' '; 30 << 20];
    for (token, wanted) in [(solo.agent("ann", "").token, " 413 "), ("forged".into(), " 401 ")] {
        let mut stream = std::net::TcpStream::connect(("127.0.0.1", solo.node.port)).unwrap();
        let head = format!(
            "POST /mcp HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {token}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        assert_contains(&answer, wanted);
    }
}
