use std::time::Duration;

use super::{
    duration_or,
    selectors::{Selected, Selecting},
};
use crate::{
    Approvals, Ask, Diagnostics, Format, SecretText, Webhook,
    condition::Type,
    document::{self, Document},
    located::Maybe,
    rule::Selector,
};

pub(super) fn settings(written: &document::Approvals, faults: &mut Diagnostics) -> Approvals {
    let mut cap = |cap: &Maybe<u32>, usual| {
        if let Some(zero) = cap.get().filter(|cap| cap.value == 0) {
            faults.add(zero.place, "with no request allowed to be pending, nothing could ever be approved");
        }
        cap.value().unwrap_or(usual)
    };
    let max_pending_per_conversation = cap(&written.max_pending_per_conversation, 10);
    let max_pending_per_user = cap(&written.max_pending_per_user, 50);
    let mut notify = Vec::new();
    for webhook in &written.notify {
        let secret = webhook.secret.get().and_then(|secret| {
            let parsed = SecretText::parse(secret).and_then(|parsed| match webhook.format {
                Format::Slack | Format::Json => Err("`secret` is for `feishu` and `dingtalk`".into()),
                _ if parsed.plain().is_some() || parsed.depends_on_caller() => {
                    Err("write this as `${secret:name}`, with the same name for all callers".into())
                }
                _ => Ok(parsed),
            });
            faults.ok(secret.place, parsed)
        });
        let url = faults.ok(webhook.url.place, super::upstreams::url(&webhook.url));
        notify.extend(url.map(|url| Webhook { format: webhook.format, url, secret }));
    }
    let is_zero = written.hold.get().is_some_and(|hold| humantime::parse_duration(hold) == Ok(Duration::ZERO));
    Approvals {
        expire: duration_or(&written.expire, Duration::from_secs(15 * 60), faults),
        hold: if is_zero { Duration::ZERO } else { duration_or(&written.hold, Duration::from_secs(3), faults) },
        max_pending_per_conversation,
        max_pending_per_user,
        notify,
    }
}

pub(super) fn asks(document: &Document, selecting: &Selecting, faults: &mut Diagnostics) -> Vec<(Ask, Selected)> {
    let mut asks = Vec::new();
    for (index, (name, tool)) in document.tools.iter().enumerate() {
        let Some(approval) = tool.approval.get().and_then(|approval| approval.0.as_ref()) else { continue };
        if let Some(place) = approval.dispatch.place().filter(|_| tool.upstream.get().is_none()) {
            faults.add(place, "only a tool with an `upstream` can be sent by an enforcer");
        }
        let when =
            approval.when.get().and_then(|when| selecting.expression(when, when.place, Type::Bool, &[index], faults));
        let (name, by) = (format!("tools.{}.approval", name.value), group(&approval.by, faults));
        let selector = Selector { when, ..Selector::default() };
        asks.push((Ask { name, by, condition: approval.when.value(), selector }, vec![index]));
    }
    for (index, rule) in document.rules.iter().enumerate() {
        let Some(written) = rule.approve.get() else { continue };
        let Some(written) = &written.value else {
            faults.add(rule.place, "this selects nothing; write `{}` to select every call");
            continue;
        };
        let (selector, selected) = selecting.compile(&written.selectors(), rule.place, faults);
        let (name, by) = (rule.name.value().unwrap_or_else(|| format!("rules[{index}]")), group(&written.by, faults));
        asks.push((Ask { name, by, condition: written.selectors().when.value(), selector }, selected));
    }
    asks
}

fn group(by: &Maybe<String>, faults: &mut Diagnostics) -> String {
    if let Some(empty) = by.get().filter(|by| by.trim().is_empty()) {
        faults.add(empty.place, "`by` names a group of operators, or `self`; leave it out for any approver");
    }
    by.value().unwrap_or_default()
}
