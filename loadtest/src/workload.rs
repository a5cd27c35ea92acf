//! The policy, and the calls that are made under it. A user names an order, and their agent then writes to it twenty
//! times, never twice the same. Each result is untrusted, so every write but the first needs the user's word for it.

use std::{
    fmt::Write as _,
    sync::atomic::{AtomicU64, Ordering},
};

use memchr::memmem;
use serde_json::{Value, json};

pub(crate) const NAME: &str = "loadtest";
pub(crate) const TOOL: &str = "loadtest.update";
pub(crate) const USERS: u64 = 200;
pub(crate) const TENANTS: u64 = 10;
/// What stands before a call's number, in any kind of request.
const MARK: &str = "case-";

/// Charged at every call, and too high to refuse one.
pub(crate) const LIMITS: &str = "  client-rate: {per: [client], rate: 1000000/s}
  user-calls: {per: [user], calls: 1000000, window: 1m}
  tenant-total: {tools: [loadtest.update], per: [tenant], sum: args.amount, max: 9000000000, window: 24h}
";

/// What differs between the policies of the scenarios.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    /// Four of them touch the tool that is called. Each of the others has a tool of its own.
    pub(crate) rules: u32,
    pub(crate) more_rules: &'a str,
    pub(crate) limits: &'a str,
    /// More sections.
    pub(crate) rest: &'a str,
}

pub(crate) const USUAL: Shape = Shape { rules: 100, more_rules: "", limits: LIMITS, rest: "" };

impl Shape<'_> {
    /// `mock` is its URL.
    pub(crate) fn policy(self, mock: &str) -> String {
        let (Self { rules, more_rules, limits, rest }, mut tools, mut others) = (self, String::new(), String::new());
        for rule in 4..rules {
            let verb = if rule % 2 == 0 { "allow" } else { "deny" };
            writeln!(tools, "  tool{rule}: {{upstream: shop, effect: write}}").ok();
            writeln!(
                others,
                "  - {verb}: {{tools: [tool{rule}], roles: [role{}], when: 'args.amount > {rule}'}}",
                rule % 7
            )
            .ok();
        }
        format!(
            r#"name: {NAME}
upstreams:
  shop: {{mcp: "{mock}/mcp"}}
  provider: {{openai: "{mock}/v1"}}
  agent: {{http: "{mock}"}}
models:
  large: {{upstream: provider}}
routes:
  - {{path: /agent, upstream: agent, max_body: 4MiB}}
tools:
  {TOOL}:
    upstream: shop
    effect: write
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
{others}{more_rules}limits:
{limits}  model-calls: {{models: [large], per: [user], calls: 1000000, window: 1m}}
  requests: {{routes: [/agent], per: [user], calls: 1000000, window: 1m}}
budgets:
  each-user: {{per: [user], tokens: 1e12, period: day}}
  fleet: {{tokens: 1e14, window: 24h}}
conversation: {{max_calls: 1000, max_refusals: 30}}
provenance: refuse
content: {{redact: [secrets, card_number, email], max_result_tokens: 1000000}}
{rest}"#
        )
    }
}

pub(crate) fn definition(name: String) -> Value {
    let text = json!({"type": "string"});
    let item = json!({"type": "object", "properties": {"sku": text, "quantity": {"type": "integer"}}, "required": ["sku", "quantity"]});
    let properties = json!({
        "order_id": text, "region": {"enum": ["eu", "us"]}, "amount": {"type": "number"}, "currency": text, "reason": text,
        "items": {"type": "array", "items": item}, "note": text, "bytes": {"type": "integer"},
    });
    json!({"name": name, "description": prose(200), "inputSchema": {"type": "object", "properties": properties}})
}

pub(crate) fn prose(bytes: usize) -> String {
    "The customer says that the parcel came late, and that one of the two lamps in it was broken. We sent another on 3 May.\n"
        .chars()
        .cycle()
        .take(bytes)
        .collect()
}

/// A JSON list of orders, of about `bytes` once it is escaped in a string.
pub(crate) fn rows(bytes: usize) -> String {
    let row = |n: usize| json!({"order_id": format!("W{}", 1_000_000 + 7919 * n), "price": n as f64 / 4.0, "status": "pending", "item": "Desk lamp"});
    Value::from_iter((0..bytes / 88).map(row)).to_string()
}

/// Numbers calls and conversations, and is unlike any earlier run's.
pub(crate) struct Numbers(AtomicU64, AtomicU64);

impl Numbers {
    pub(crate) fn new() -> Self {
        let first = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64 % 1_000_000_000_000;
        Self(first.into(), first.into())
    }

    pub(crate) fn call(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn conversation(&self) -> u64 {
        self.1.fetch_add(1, Ordering::Relaxed)
    }
}

/// For the inside of a JSON string.
pub(crate) fn note(bytes: usize) -> String {
    prose(bytes).replace('\n', "\\n")
}

pub(crate) fn message(order: u64) -> String {
    format!("Please put right my order A{order} which came late.")
}

/// From 0.5 to 199.5.
pub(crate) fn amount(number: u64) -> f64 {
    (number % 200) as f64 + 0.5
}

pub(crate) fn arguments(number: u64, order: u64, note: &str) -> String {
    format!(
        r#"{{"order_id":"A{order}","region":"eu","amount":{},"currency":"EUR","reason":"{MARK}{number}","items":[{{"sku":"lamp-{}","quantity":2}},{{"sku":"bulb-9","quantity":4}}],"note":"{note}"}}"#,
        amount(number),
        number % 97
    )
}

pub(crate) fn chat(number: u64, order: u64, note: &str) -> String {
    format!(
        r#"{{"model":"large","max_completion_tokens":500,"messages":[{{"role":"user","content":"{}"}},{{"role":"assistant","content":"{MARK}{number} {note}"}}]}}"#,
        message(order)
    )
}

pub(crate) fn number_in(request: &[u8]) -> Option<u64> {
    let rest = request.get(memmem::find(request, MARK.as_bytes())? + MARK.len()..)?;
    str::from_utf8(rest.split(|byte| !byte.is_ascii_digit()).next()?).ok()?.parse().ok()
}
