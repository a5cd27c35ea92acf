use api::{Bearer, enforcer_service_client::EnforcerServiceClient};
use serde_json::{Value, json};
use testbed::Node;
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use super::Era;

pub(crate) type Grpc = EnforcerServiceClient<InterceptedService<Channel, Bearer>>;

pub(crate) fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// An MCP client that shows exactly what goes over the wire.
#[derive(Clone)]
pub(crate) struct Agent {
    client: reqwest::Client,
    pub(crate) url: String,
    pub(crate) token: String,
    era: Era,
    conversation: Option<String>,
    session: Option<String>,
}

/// The messages of one response, as they come.
pub(crate) struct Stream(reqwest::Response, String);

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) text: String,
    pub(crate) json: Value,
}

impl Agent {
    pub(crate) fn new(node: &Node, token: &str) -> Self {
        Self {
            client: http(),
            url: node.url.clone(),
            token: token.into(),
            era: Era::Legacy,
            conversation: None,
            session: None,
        }
    }

    pub(crate) fn at(&self, node: &Node) -> Self {
        Self { url: node.url.clone(), ..self.clone() }
    }

    pub(crate) fn of_era(&self, era: Era) -> Self {
        Self { era, ..self.clone() }
    }

    pub(crate) fn in_conversation(&self, id: &str) -> Self {
        Self { conversation: Some(id.into()), ..self.clone() }
    }

    pub(crate) fn grpc(&self) -> Grpc {
        EnforcerServiceClient::with_interceptor(
            Channel::from_shared(self.url.clone()).unwrap().connect_lazy(),
            Bearer::new(&self.token).unwrap(),
        )
    }

    pub(crate) fn post(&self, body: impl Into<reqwest::Body>, headers: &[(&str, &str)]) -> reqwest::RequestBuilder {
        let mut request = self.client.post(format!("{}/mcp", self.url)).body(body);
        let usual = [("content-type", "application/json"), ("accept", "application/json, text/event-stream")];
        for (name, value) in usual
            .iter()
            .chain(headers)
            .copied()
            .chain(self.conversation.as_deref().map(|id| ("x-conversation-id", id)))
            .chain(self.session.as_deref().map(|id| ("mcp-session-id", id)))
        {
            request = request.header(name, value);
        }
        if self.token.is_empty() { request } else { request.bearer_auth(&self.token) }
    }

    pub(crate) async fn send(&self, body: impl Into<reqwest::Body>, headers: &[(&str, &str)]) -> Answer {
        Answer::of(self.post(body, headers)).await
    }

    /// A request to any other path.
    pub(crate) fn to(&self, path: &str, body: impl ToString) -> reqwest::RequestBuilder {
        let request = self
            .client
            .post(format!("{}{path}", self.url))
            .bearer_auth(&self.token)
            .header("content-type", "application/json")
            .body(body.to_string());
        self.conversation.iter().fold(request, |request, id| request.header("x-conversation-id", id))
    }

    pub(crate) async fn ask(&self, path: &str, body: Value) -> Answer {
        Answer::of(self.to(path, body)).await
    }

    /// As a legacy client that can be asked questions.
    pub(crate) async fn initialized(&self) -> Self {
        let response = self
            .build("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {"elicitation": {}}}))
            .send()
            .await
            .unwrap();
        Self { session: Some(response.headers()["mcp-session-id"].to_str().unwrap().into()), ..self.clone() }
    }

    pub(crate) fn build(&self, method: &str, mut params: Value) -> reqwest::RequestBuilder {
        let name = params["name"].as_str().or(params["uri"].as_str()).unwrap_or_default().to_owned();
        let mut headers = Vec::new();
        if self.era == Era::Modern {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
            params["_meta"]
                .as_object_mut()
                .unwrap()
                .entry("io.modelcontextprotocol/clientCapabilities")
                .or_insert(json!({}));
            headers = vec![("mcp-protocol-version", "2026-07-28"), ("mcp-method", method), ("mcp-name", &name)];
        }
        self.post(json!({"jsonrpc": "2.0", "id": "mine", "method": method, "params": params}).to_string(), &headers)
    }

    pub(crate) async fn request(&self, method: &str, params: Value) -> Answer {
        Answer::of(self.build(method, params)).await
    }

    pub(crate) async fn stream(&self, method: &str, params: Value) -> Stream {
        Stream(self.build(method, params).send().await.unwrap(), String::new())
    }

    /// A legacy client's GET.
    pub(crate) async fn listen(&self) -> Stream {
        let mut request = self.post("", &[]).build().unwrap();
        *request.method_mut() = reqwest::Method::GET;
        Stream(self.client.execute(request).await.unwrap(), String::new())
    }

    pub(crate) async fn call(&self, tool: &str, arguments: Value) -> Answer {
        self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
    }

    /// The [`Answer::code`] of a call.
    pub(crate) async fn code(&self, tool: &str, arguments: Value) -> String {
        self.call(tool, arguments).await.code().into()
    }

    /// Like [`Self::code`], for tests that load the machine so much that Redis may miss its deadline.
    pub(crate) async fn code_with_retries(&self, tool: &str, arguments: Value) -> String {
        for _ in 0..100 {
            match self.code(tool, arguments.clone()).await {
                code if code == "unavailable" => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
                code => return code,
            }
        }
        panic!("the ledger stayed unavailable")
    }

    /// What `Check` says of a call without arguments: the refusal's code, `ok`, or the gRPC error's name.
    pub(crate) async fn check(&self, tool: &str) -> String {
        let request = api::CheckRequest {
            tool: tool.into(),
            conversation: self.conversation.clone().unwrap_or_default(),
            ..Default::default()
        };
        match self.grpc().check(request).await.map(tonic::Response::into_inner) {
            Ok(checked) => checked.refusal.map_or("ok".into(), |refusal| refusal.code),
            Err(status) => format!("{:?}", status.code()),
        }
    }

    /// Waits until [`Self::check`] says `expected`.
    pub(crate) async fn sees(&self, tool: &str, expected: &str) {
        super::eventually(&format!("{} says {expected} of {tool}", self.url), async || {
            self.check(tool).await == expected
        })
        .await;
    }

    /// Passes on what the user said.
    pub(crate) async fn say(&self, message: &str) {
        let conversation = self.conversation.clone().unwrap_or_default();
        self.grpc()
            .observe(api::ObserveRequest { message: message.into(), conversation, ..Default::default() })
            .await
            .unwrap();
    }

    pub(crate) async fn tools(&self) -> Vec<Value> {
        self.request("tools/list", json!({})).await.json["result"]["tools"].as_array().unwrap().clone()
    }

    pub(crate) async fn tool_names(&self) -> Vec<String> {
        self.tools().await.iter().map(|tool| tool["name"].as_str().unwrap().into()).collect()
    }
}

impl Stream {
    /// Null at its end.
    pub(crate) async fn next(&mut self) -> Value {
        loop {
            if let Some((event, rest)) = self.1.clone().split_once("\n\n") {
                self.1 = rest.into();
                let Some((_, data)) = event.split_once("data: ") else { continue };
                return serde_json::from_str(data).unwrap();
            }
            match tokio::time::timeout(std::time::Duration::from_secs(60), self.0.chunk()).await.unwrap().unwrap() {
                Some(chunk) => self.1 += str::from_utf8(&chunk).unwrap(),
                None => return serde_json::from_str(&std::mem::take(&mut self.1)).unwrap_or_default(),
            }
        }
    }
}

impl Answer {
    pub(crate) async fn of(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, text) = (response.status().as_u16(), response.text().await.unwrap());
        Self { status, json: serde_json::from_str(&text).unwrap_or_default(), text }
    }

    /// The refusal's code, `error` for the tool's own error, or `ok`.
    #[track_caller]
    pub(crate) fn code(&self) -> &str {
        assert!(self.status == 200 && self.json["result"].is_object(), "{self:?}");
        self.refusal()["code"].as_str().unwrap_or(if self.json["result"]["isError"] == true { "error" } else { "ok" })
    }

    /// Of a request to a model or an agent: the refusal's code, or else the status.
    pub(crate) fn verdict(&self) -> String {
        self.json["error"]["pawlgate/refusal"]["code"].as_str().map_or(self.status.to_string(), String::from)
    }

    pub(crate) fn refusal(&self) -> &Value {
        &self.json["result"]["_meta"]["pawlgate/refusal"]
    }

    pub(crate) fn sentence(&self) -> &str {
        self.json["result"]["content"][0]["text"].as_str().unwrap()
    }
}
