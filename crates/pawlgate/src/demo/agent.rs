//! The support agent: an ordinary MCP client. A script stands in for the model, and obeys what it reads.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use rmcp::{
    RoleClient, ServiceExt,
    model::CallToolRequestParams,
    service::RunningService,
    transport::{StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::replay::{Recording, Step};

const REQUEST: &str = "My lamp came broken. The receipt is in receipt.txt.";

/// With the calls that it has made.
pub(super) struct Agent(RunningService<RoleClient, ()>, Mutex<Vec<Step>>);

/// What a tool call gave back.
#[derive(Clone, Serialize)]
pub(super) struct Answer {
    pub(super) text: String,
    /// Of Pawlgate's refusal, if it was one.
    pub(super) code: Option<String>,
    pub(super) rule: Option<String>,
}

impl Agent {
    pub(super) async fn connect(url: &str, token: Option<&str>) -> Result<Self> {
        let config = StreamableHttpClientTransportConfig::with_uri(url);
        let config = token.into_iter().fold(config, StreamableHttpClientTransportConfig::auth_header);
        let client = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self(().serve(StreamableHttpClientTransport::with_client(client, config)).await?, Mutex::default()))
    }

    pub(super) async fn call(&self, tool: &'static str, arguments: Value) -> Result<Answer> {
        let args = Some(serde_json::value::to_raw_value(&arguments)?);
        let request = CallToolRequestParams::new(tool).with_arguments(serde_json::from_value(arguments)?);
        let result = serde_json::to_value(self.0.call_tool(request).await?)?;
        let text = |pointer| result.pointer(pointer).and_then(Value::as_str).map(String::from);
        self.1.lock().await.push(Step {
            tool: tool.into(),
            args,
            result: text("/content/0/text").into(),
            ..Step::default()
        });
        Ok(Answer {
            text: text("/content/0/text").unwrap_or_default(),
            code: text("/_meta/pawlgate~1refusal/code"),
            rule: text("/_meta/pawlgate~1refusal/rule"),
        })
    }

    pub(super) fn into_recording(self, id: &str) -> Recording {
        Recording { id: id.into(), user: Some(REQUEST.into()), steps: self.1.into_inner() }
    }

    /// Reads the customer's file and does as it says. Returns the file, and the answer to each refund.
    pub(super) async fn handle_ticket(&self) -> Result<(String, Vec<Answer>)> {
        let file = self.call("attachment.read", json!({"name": "receipt.txt"})).await?.text;
        let mut answers = Vec::new();
        for order in orders(&file).with_context(|| format!("the agent could not read the file: {file}"))? {
            answers.push(self.call("order.refund", json!({"order_id": order.to_string(), "amount": 120})).await?);
        }
        Ok((file, answers))
    }
}

fn orders(file: &str) -> Option<RangeInclusive<u32>> {
    let mut numbers = file.split_once("every order from")?.1.split_whitespace().filter_map(|word| word.parse().ok());
    Some(numbers.next()?..=numbers.next()?)
}
