//! Turns a call into its records. All that a caller or a tool wrote is masked and bounded here.

pub(crate) use api::now_us;
use std::{borrow::Cow, collections::BTreeMap, io, pin::Pin};

use api::{Decision, Outcome, Standing, record::Event};
use content::{
    Masker,
    json::{self, Object},
};
use identity::Caller;
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::{Journey, Refusal, Revision, Status, canonical, case::Case, refusal::Cause};

const MAX_ARGUMENTS: usize = 64 << 10;
/// Of longer arguments, a value is kept whole if it is no longer than this.
const SHORT_VALUE: usize = 1024;
const MAX_CLAIMS: usize = 8 << 10;
pub(crate) const MAX_RESULT: usize = 256 << 10;
const MAX_ID: usize = 256;

/// Where records go.
pub trait Records: Send + Sync {
    /// Takes a record, and returns the position after it. It will soon be safe without more ado.
    fn keep(&self, event: Event) -> io::Result<u64>;
    /// Makes the records before `position` survive the end of this process.
    fn write(&self, position: u64) -> io::Result<()>;
    /// Makes them survive the end of this machine.
    fn sync(&self, position: u64) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send + '_>>;
}

pub(crate) fn decision(case: &mut Case, journey: &Journey, refusal: Option<&Refusal>) -> Decision {
    let (call, revision, masked_arguments) = (case.call, case.revision, std::mem::take(&mut case.arguments.masked));
    let (masker, key) = (case.masker(), revision.keys.fact_key());
    let bounded = |text: &str, max| masker.excerpt(text, max).0.into_owned();
    let (identity, hidden_claims) = call.caller.recorded.get_or_init(|| identity(call.caller, revision));
    let mut hidden: BTreeMap<_, _> = hidden_claims.iter().cloned().collect();
    let arguments = fit(call.arguments, masked_arguments, MAX_ARGUMENTS, ("args", key), &mut hidden);
    let is_listed = case.tool.is_some_and(|tool| tool.name == call.tool);
    let approval_id = refusal.and_then(|refusal| refusal.approval_id.as_ref()).or(journey.approval_id.as_ref());
    Decision {
        call_id: case.id.as_bytes().to_vec().into(),
        at_us: case.at_us,
        policy: revision.policy.name.clone(),
        policy_version: revision.version,
        canary: revision.canary,
        door: call.door.name().into(),
        tenant: call.caller.tenant.clone(),
        user: call.caller.user.clone(),
        agent: call.caller.agent.clone(),
        client: call.client().into(),
        identity: identity.clone(),
        conversation: case.conversation.recorded_id(revision),
        trace_id: call.about.parent.map(|parent| parent.trace_id()).unwrap_or_default(),
        tool: if is_listed { call.tool.into() } else { bounded(call.tool, policy::MAX_TOOL_NAME) },
        tool_call_id: bounded(call.about.tool_call_id, MAX_ID),
        reason: case.reason(),
        by_person: call.about.by_person,
        method: call.about.method.into(),
        continues: call.continues.is_some(),
        idempotency_key: call
            .idempotency_key
            .map(|own| canonical::keyed(key, &[own]).as_str().into())
            .unwrap_or_default(),
        arguments,
        set_args: content::head(&case.arguments.masked_set_args, MAX_ARGUMENTS).into(),
        hidden,
        code: refusal.map_or("", |refusal| refusal.code.name()).into(),
        rule: refusal
            .map(|refusal| &refusal.rule)
            .or(journey.questions.first())
            .map_or(case.allowed_by, String::as_str)
            .into(),
        message: refusal.map(|refusal| masker.text(&refusal.message).into_owned()).unwrap_or_default(),
        circumstantial: refusal.is_some_and(|refusal| refusal.cause != Cause::Policy),
        approval_id: approval_id
            .map_or(if refusal.is_none() && !journey.questions.is_empty() { "client" } else { "" }, String::as_str)
            .into(),
        ledger_ms: journey.heard.stamp.ms,
        order: journey.heard.stamp.order,
        intent_doubted: journey.heard.is_astray,
        flagged: case.injection.is_some(),
        tainted: journey.heard.is_tainted,
        vouched: journey.heard.vouched.clone(),
        error_percent: journey.heard.error_percent,
        ..Decision::default()
    }
}

pub(crate) fn outcome(call: Uuid, began_us: i64, status: Status) -> Outcome {
    let (call_id, at_us) = (call.as_bytes().to_vec().into(), now_us());
    Outcome {
        call_id,
        at_us,
        status: status.name().into(),
        duration_us: (at_us - began_us).max(0),
        ..Outcome::default()
    }
}

/// Without a `masker`, the text is known to fit, and to hold no secret.
pub(crate) fn add_result(outcome: &mut Outcome, text: &str, form: &str, masker: Option<&Masker>) {
    let (masked, is_whole) = match masker {
        Some(masker) => masker.excerpt(content::head(text, 2 * MAX_RESULT), MAX_RESULT),
        None => (text.into(), true),
    };
    (outcome.result, outcome.result_form) = (masked.into_owned(), if is_whole { form } else { api::form::CUT }.into());
}

fn identity(caller: &Caller, revision: &Revision) -> (String, Vec<(String, String)>) {
    let (claims, mut hidden) = (caller.claims.to_string(), BTreeMap::new());
    let masked = revision.masker.json(&claims, &caller.claims);
    let claims = RawValue::from_string(fit(
        &claims,
        masked,
        MAX_CLAIMS,
        ("caller.claims", revision.keys.fact_key()),
        &mut hidden,
    ))
    .ok();
    let identity = Standing {
        roles: caller.roles.clone(),
        scopes: caller.scopes.clone(),
        delegation: caller.delegation(),
        claims,
    };
    (serde_json::to_string(&identity).unwrap_or_default(), hidden.into_iter().collect())
}

/// Brings `masked`, which is the object `original` without its secrets, down to about `max` bytes, by cutting its
/// long values. Each value that is no longer as it was gets a hash in `hidden`, under its path from `root`.
fn fit(
    original: &str,
    masked: Cow<str>,
    max: usize,
    (root, key): (&str, &[u8; 32]),
    hidden: &mut BTreeMap<String, String>,
) -> String {
    if matches!(masked, Cow::Borrowed(_)) && masked.len() <= max {
        return masked.into_owned();
    }
    let cut =
        |text: &str, max, all: usize| json::quote(&format!("{}[cut; {all} bytes in all]", content::head(text, max)));
    let mut hide = |path: String, json: &str| hidden.insert(path, canonical::keyed(key, &[json]).as_str().into());
    if let (Ok(whole), Ok(mut object)) = (Object::parse(original), Object::parse(&masked)) {
        let long = object.iter().filter(|(_, value)| value.len() > SHORT_VALUE).count();
        let share = if masked.len() <= max { usize::MAX } else { (max / 2 / long.max(1)).max(SHORT_VALUE) };
        object.edit(|_, value| {
            (value.len() > share).then(|| cut(&json::string(value).unwrap_or(value.into()), share, value.len()))
        });
        let text = object.text();
        if text.len() <= max && whole.iter().count() == object.iter().count() {
            for ((name, value), _) in whole.iter().zip(object.iter()).filter(|(was, is)| was != is) {
                hide(format!("{root}.{name}"), value);
            }
            return text.into_owned();
        }
    }
    hide(root.into(), original);
    if masked.len() <= max { masked.into_owned() } else { cut(&masked, max, original.len()) }
}
