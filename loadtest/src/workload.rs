//! The policy, and the calls that are made under it: a write by many users, never the same twice.

use std::{
    fmt::Write as _,
    io::Write as _,
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::Result;
use serde_json::{Value, json};
use testbed::Pawlgate;

pub(crate) const VERSION: &str = "2026-07-28";
pub(crate) const TOOL: &str = "order.update";
const USERS: u64 = 200;
const TENANTS: u64 = 10;
/// A conversation ends after about this many calls.
const CONVERSATION_CALLS: u64 = 20;

/// Four of the rules touch the tool that is called. The limits are charged at every call, and too high to refuse one.
pub(crate) fn policy(upstream_port: u16, rules: u32) -> String {
    let mut tools = String::new();
    let mut others = String::new();
    for rule in 4..rules {
        let (tool, verb) = (rule / 2, if rule % 2 == 0 { "allow" } else { "deny" });
        if rule % 2 == 0 {
            writeln!(tools, "  tool{tool}: {{upstream: shop, effect: write}}").ok();
        }
        writeln!(
            others,
            "  - {verb}: {{tools: [tool{tool}], roles: [role{}], when: 'args.amount > {rule}'}}",
            rule % 7
        )
        .ok();
    }
    format!(
        r#"upstreams:
  shop: {{mcp: "http://127.0.0.1:{upstream_port}/mcp"}}
tools:
  {TOOL}:
    upstream: shop
    effect: write
    returns: trusted
    targets: [order_id]
    action: order:update
    resource: order/{{args.region}}/{{caller.tenant}}/{{args.order_id}}
    allow_params: [order_id, region, amount, currency, reason, items, note]
    params:
      amount: {{type: number, exclusiveMinimum: 0, maximum: 5000}}
{tools}rules:
  - allow: {{actions: ["order:*"], resources: ["order/{{caller.claims.region}}/{{caller.tenant}}/*"], roles: [support]}}
  - deny: {{tools: [{TOOL}], when: 'args.amount > 1000 && !("lead" in caller.roles)'}}
  - deny: {{tools: [{TOOL}], when: 'args.currency != "EUR"'}}
  - deny: {{effects: [write, irreversible], when: caller.delegation_depth > 0}}
{others}limits:
  client-rate: {{per: [client], rate: 1000000/s}}
  user-calls: {{per: [user], calls: 1000000, window: 1m}}
  tenant-total: {{tools: [{TOOL}], per: [tenant], sum: args.amount, max: 9000000000, window: 24h}}
conversation:
  max_calls: 1000
  max_refusals: 10
"#
    )
}

pub(crate) fn definition() -> Value {
    let text = json!({"type": "string"});
    let item = json!({"type": "object", "properties": {"sku": text, "quantity": {"type": "integer"}}, "required": ["sku", "quantity"]});
    let properties = json!({
        "order_id": text, "region": {"enum": ["eu", "us"]}, "amount": {"type": "number"}, "currency": text, "reason": text,
        "items": {"type": "array", "items": item}, "note": text,
    });
    json!({"name": TOOL, "inputSchema": {"type": "object", "properties": properties, "required": ["order_id", "region", "amount"]}})
}

pub(crate) fn prose(bytes: usize) -> String {
    "The customer says that the parcel came late, and that one of the two lamps in it was broken. "
        .chars()
        .cycle()
        .take(bytes)
        .collect()
}

pub(crate) struct Workload {
    tokens: Vec<String>,
    note: String,
    sent: AtomicU64,
}

impl Workload {
    pub(crate) fn new(pawlgate: &Pawlgate, request_bytes: usize) -> Result<Self> {
        let token = |user: u64| {
            let (name, tenant) = (format!("--user=user{user}"), format!("--tenant=tenant{}", user % TENANTS));
            pawlgate.run(&[
                "token",
                &name,
                &tenant,
                "--agent=support-bot",
                "--role=support",
                "--claim=region=eu",
                "--ttl=24h",
            ])
        };
        let note = prose(request_bytes.saturating_sub(body(100_000, "").len()));
        Ok(Self { tokens: (0..USERS).map(token).collect::<Result<_>>()?, note, sent: AtomicU64::new(0) })
    }

    pub(crate) fn next_request(&self, request: &mut Vec<u8>) -> Result<()> {
        let number = self.sent.fetch_add(1, Ordering::Relaxed);
        let (token, body) =
            (self.tokens.get((number % USERS) as usize).map_or("", String::as_str), body(number, &self.note));
        request.clear();
        Ok(write!(
            request,
            "POST /mcp HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {token}\r\ncontent-type: application/json\r\n\
             accept: application/json, text/event-stream\r\nmcp-protocol-version: {VERSION}\r\nmcp-method: tools/call\r\n\
             mcp-name: {TOOL}\r\nx-conversation-id: c{}\r\ncontent-length: {}\r\n\r\n{body}",
            number / (USERS * CONVERSATION_CALLS),
            body.len()
        )?)
    }
}

fn body(number: u64, note: &str) -> String {
    format!(
        r#"{{"jsonrpc":"2.0","id":{number},"method":"tools/call","params":{{"name":"{TOOL}","arguments":{},"_meta":{{"io.modelcontextprotocol/protocolVersion":"{VERSION}","io.modelcontextprotocol/clientCapabilities":{{}},"io.modelcontextprotocol/clientInfo":{{"name":"loadtest","version":"1"}}}}}}}}"#,
        arguments(number, note)
    )
}

pub(crate) fn arguments(number: u64, note: &str) -> String {
    format!(
        r#"{{"order_id":"A{number}","region":"eu","amount":{}.5,"currency":"EUR","reason":"damaged","items":[{{"sku":"lamp-{}","quantity":2}},{{"sku":"bulb-9","quantity":4}}],"note":"{note}"}}"#,
        number % 200,
        number % 97
    )
}
