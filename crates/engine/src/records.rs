use std::{io, pin::Pin};

use api::{Decision, Outcome, Record, record::Event};
use uuid::Uuid;

use crate::{Refusal, Status, case::Case};

/// Where decisions and outcomes go.
pub trait Records: Send + Sync {
    /// Takes a record, and returns the position after it. It will soon be safe without more ado.
    fn keep(&self, record: &Record) -> io::Result<u64>;

    /// Makes the records before `position` survive the end of this process.
    fn write(&self, position: u64) -> io::Result<()>;

    /// Makes them survive the end of this machine.
    fn sync(&self, position: u64) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send + '_>>;
}

pub(crate) fn now_us() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

pub(crate) fn decision(
    case: &mut Case,
    refusal: Option<&Refusal>,
    observed: bool,
    alerts: Vec<String>,
    approval_id: Option<&str>,
) -> Record {
    let (call, revision) = (case.call, case.revision);
    let masked = |text: &str| revision.masker.text(text).into_owned();
    let mut tool =
        if case.tool.is_some_and(|tool| tool.name == call.tool) { call.tool.into() } else { masked(call.tool) };
    tool.truncate(tool.floor_char_boundary(policy::MAX_TOOL_NAME));
    let decision = Decision {
        call_id: case.id.as_bytes().to_vec().into(),
        at_us: case.at_us,
        policy: revision.policy.name.clone(),
        policy_version: revision.version,
        door: call.door.name().into(),
        tenant: call.caller.tenant.clone(),
        user: call.caller.user.clone(),
        agent: call.caller.agent.clone(),
        client: call.client().into(),
        conversation: masked(&case.conversation.name.id),
        tool,
        arguments: std::mem::take(&mut case.arguments.recorded).into_owned(),
        set_args: std::mem::take(&mut case.arguments.recorded_set_args),
        code: refusal.map_or("", |refusal| refusal.code.name()).into(),
        rule: refusal.map_or(case.allowed_by, |refusal| &refusal.rule).into(),
        message: refusal.map(|refusal| masked(&refusal.message)).unwrap_or_default(),
        observed,
        alerts,
        repeats: 0,
        approval_id: approval_id.unwrap_or_default().into(),
    };
    Record { event: Some(Event::Decision(decision)) }
}

pub(crate) fn outcome(call: Uuid, began_us: i64, status: Status, detail: &str) -> Record {
    let status = match status {
        Status::Ok => "ok",
        Status::Error => "error",
        Status::Incomplete | Status::Deferred => "incomplete",
        Status::Failed => "failed",
        Status::Unknown => "unknown",
        Status::Abandoned => "abandoned",
        Status::Replayed => "replayed",
    };
    let at_us = now_us();
    let call_id = call.as_bytes().to_vec().into();
    let outcome = Outcome {
        call_id,
        at_us,
        status: status.into(),
        duration_us: (at_us - began_us).max(0),
        detail: detail.into(),
    };
    Record { event: Some(Event::Outcome(outcome)) }
}
