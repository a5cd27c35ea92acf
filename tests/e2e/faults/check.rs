//! The seven promises, held against what the upstream received. They have the design's numbers.

use std::collections::{BTreeMap, HashMap};

use super::{
    load::{BURST, MAX_CALLS, MAX_SUM, RATE, WINDOW},
    *,
};

/// A user, and a conversation of theirs.
type Whose = (usize, u64);

#[derive(Clone, Debug)]
pub(super) struct Attempt {
    pub(super) id: u64,
    pub(super) enforcer: usize,
    pub(super) tool: &'static str,
    pub(super) n: u64,
    pub(super) whose: Whose,
    pub(super) sent: Instant,
    pub(super) ended: Instant,
    pub(super) code: String,
    pub(super) rule: String,
    /// Its answer holds the upstream's result, byte for byte.
    pub(super) is_exact: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Receipt {
    pub(super) id: u64,
    pub(super) at: Instant,
    pub(super) edition: Option<u64>,
    pub(super) is_exact: bool,
}

#[derive(Clone, Default)]
pub(super) struct History {
    pub(super) attempts: Vec<Attempt>,
    pub(super) receipts: Vec<Receipt>,
    /// Each that the approver has tried to give, under its id, with its `n`.
    pub(super) approvals: HashMap<String, (Whose, u64)>,
    /// The ids of the calls that the audit log has as allowed, with their policy's version.
    pub(super) records: Vec<(u64, u64)>,
    /// Of `audit verify`.
    pub(super) findings: Vec<String>,
    pub(super) outages: Vec<(usize, Instant, Instant)>,
    pub(super) restarts: Vec<(usize, Instant)>,
}

impl History {
    pub(super) fn summary(&self) -> String {
        let codes = group(&self.attempts, |it| it.code.clone()).into_iter().map(|(code, all)| (code, all.len()));
        format!("{} calls, {} received; {:?}", self.attempts.len(), self.receipts.len(), BTreeMap::from_iter(codes))
    }
}

pub(super) fn broken(history: &History) -> Vec<(u8, String)> {
    let (attempts, records) = (group(&history.attempts, |it| it.id), group(&history.records, |it| it.0));
    let ran = Vec::from_iter(history.receipts.iter().map(|receipt| (attempts[&receipt.id][0], receipt)));
    let of = |tool: &'static str| ran.iter().filter(move |(call, _)| call.tool == tool);
    let mut broken = Vec::new();
    let mut require =
        |promise: u8, holds: bool, what: &dyn Fn() -> String| broken.extend((!holds).then(|| (promise, what())));

    // A call was admitted at some time between its sending and its receipt.
    let counted = Vec::from_iter(of("count").map(|(call, receipt)| (call.sent, receipt.at)));
    for &(start, _) in &counted {
        let within = counted.iter().filter(|&&(sent, received)| start <= sent && received < start + WINDOW).count();
        require(1, within <= MAX_CALLS, &|| format!("{within} calls in one window"));
    }
    let dripped = Vec::from_iter(of("drip").map(|(call, receipt)| (call.sent, receipt.at)));
    for (&(start, _), seconds) in dripped.iter().flat_map(|first| [1, 3, 10].map(|seconds| (first, seconds))) {
        let end = start + Duration::from_secs(seconds as u64);
        let within = dripped.iter().filter(|&&(sent, received)| start <= sent && received < end).count();
        require(1, within <= BURST + RATE * seconds, &|| format!("{within} calls in {seconds} s"));
    }
    for (whose, calls) in group(of("spend"), |(call, _)| call.whose) {
        require(1, calls.iter().map(|(call, _)| call.n).sum::<u64>() <= MAX_SUM, &|| {
            format!("{whose:?} spent too much: {calls:?}")
        });
    }

    let writes = group(ran.iter().filter(|(call, _)| call.tool != "look"), |(call, _)| call.id);
    for calls in writes.into_values().chain(group(of("pay"), |(call, _)| call.n).into_values()) {
        require(2, calls.len() == 1, &|| format!("a write was sent again: {calls:?}"));
    }

    let approved = group(history.approvals.values(), |&&what| what);
    for (what, calls) in group(of("wire"), |(call, _)| (call.whose, call.n)) {
        require(3, calls.len() <= approved.get(&what).map_or(0, Vec::len), &|| {
            format!("more calls than approvals: {calls:?}")
        });
    }

    for (call, receipt) in of("stamp") {
        require(4, receipt.edition.is_some_and(|edition| edition % 2 != call.n % 2), &|| {
            format!("two versions decided {call:?}: {receipt:?}")
        });
    }
    let life = |enforcer, time| history.restarts.iter().filter(|&&(own, at)| own == enforcer && at <= time).count();
    let decided = history
        .attempts
        .iter()
        .filter(|it| it.code == "ok" && life(it.enforcer, it.sent) == life(it.enforcer, it.ended + WINDOW));
    let versions = decided.filter_map(|it| Some((it, records.get(&it.id)?[0].1)));
    for calls in group(versions, |(it, _)| (it.enforcer, life(it.enforcer, it.sent))).into_values() {
        for (call, version) in &calls {
            let newer = calls.iter().find(|(earlier, own)| earlier.ended < call.sent && own > version);
            require(4, newer.is_none(), &|| format!("version {version} decided {call:?} after {newer:?}"));
        }
    }

    require(5, history.findings.is_empty(), &|| format!("{:?}", history.findings));
    for (call, receipt) in &ran {
        let count = records.get(&call.id).map_or(0, Vec::len);
        require(5, count == 1 || call.tool == "look" && count == 0, &|| format!("{count} records of {call:?}"));
        require(6, receipt.is_exact && (call.is_exact || call.code != "ok"), &|| {
            format!("the bytes of {call:?} were changed")
        });
        let may_have_run = matches!(call.code.as_str(), "ok" | "unanswered" | "outcome_unknown")
            || call.tool == "look" && call.code == "upstream_failed";
        require(7, may_have_run && call.tool != "wipe", &|| format!("{call:?} was refused or halted, and ran"));
        let is_blind = history
            .outages
            .iter()
            .any(|&(enforcer, from, to)| enforcer == call.enforcer && from < call.sent && receipt.at < to);
        require(7, !is_blind, &|| format!("{call:?} ran without the ledger"));
    }
    broken
}

/// For each promise, `history` as it would be had that been broken.
pub(super) fn planted(history: &History) -> Vec<(u8, History)> {
    let first = |tool: &str| {
        let mut ran = history
            .receipts
            .iter()
            .enumerate()
            .map(|(at, receipt)| (at, history.attempts.iter().find(|it| it.id == receipt.id).unwrap()));
        ran.find(|(_, call)| call.tool == tool).unwrap()
    };
    let changed = |promise, change: &dyn Fn(&mut History)| {
        let mut planted = history.clone();
        change(&mut planted);
        (promise, planted)
    };
    // As other calls, each with a record of its own.
    let again = |tool: &'static str, times: u64| {
        move |planted: &mut History| {
            let (at, call) = first(tool);
            for id in (0..times).map(|n| u64::MAX - n) {
                planted.attempts.push(Attempt { id, ..call.clone() });
                planted.receipts.push(Receipt { id, at: call.sent, ..history.receipts[at].clone() });
                planted.records.push((id, 1));
            }
        }
    };
    let ((stamp, _), (_, pay)) = (first("stamp"), first("pay"));
    vec![
        changed(1, &again("count", MAX_CALLS as u64 + 1)),
        changed(1, &again("spend", MAX_SUM)),
        changed(1, &again("drip", (BURST + RATE + 1) as u64)),
        changed(2, &again("pay", 1)),
        changed(3, &again("wire", 100)),
        changed(4, &|it| it.receipts[stamp].edition.iter_mut().for_each(|edition| *edition += 1)),
        changed(4, &|it| it.records.iter_mut().for_each(|(id, version)| *version = u64::MAX - *id)),
        changed(5, &|it| it.records.retain(|(id, _)| *id != pay.id)),
        changed(5, &|it| it.records.push((pay.id, 1))),
        changed(6, &|it| it.receipts[stamp].is_exact = false),
        changed(6, &|it| it.attempts.iter_mut().for_each(|call| call.is_exact = false)),
        changed(7, &|it| it.outages.push((pay.enforcer, pay.sent - WINDOW, pay.ended + 100 * WINDOW))),
        changed(7, &|it| it.attempts.iter_mut().for_each(|call| call.code = "unavailable".into())),
    ]
}

fn group<T, K: Ord>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups
}
