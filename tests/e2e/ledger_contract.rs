//! One contract, run against the in-process ledger, Redis and Redis Cluster, on a clock that the test owns.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use futures_util::future::join_all;
use ledger::*;
use testbed::{Redis, RedisCluster};

const SECOND: u64 = 1000;
const HOUR: u64 = 3600 * SECOND;
const DAY: u64 = 24 * HOUR;

pub(crate) struct Rig {
    pub(crate) ledger: Ledger,
    time: Arc<AtomicU64>,
}

impl Rig {
    pub(crate) async fn new(open: impl FnOnce(Option<Clock>) -> Ledger) -> Self {
        let time = Arc::new(AtomicU64::new(ms("2027-01-01T00:00:00Z")));
        let read = Arc::clone(&time);
        let ledger = open(Some(Arc::new(move || read.load(Ordering::SeqCst))));
        crate::support::eventually("the ledger answers", async || ledger.check().await.is_ok()).await;
        Self { ledger, time }
    }

    pub(crate) fn pass(&self, ms: u64) -> u64 {
        self.time.fetch_add(ms, Ordering::SeqCst) + ms
    }

    /// A busy machine can make Redis miss its deadline. Such a step is undone, so a new one stands in.
    pub(crate) async fn apply(&self, step: &mut Arc<Step>) -> Verdict {
        for _ in 0..20 {
            match self.ledger.apply(step).await {
                Ok(verdict) => return verdict,
                Err(_) => self.undo(step).await,
            }
            *step = self::step(step.ops.clone());
        }
        panic!("the ledger stayed unavailable")
    }

    pub(crate) async fn undo(&self, step: &Arc<Step>) {
        crate::support::eventually("the undo is done", async || self.ledger.undo(step).await.is_ok()).await;
    }

    async fn one(&self, key: Key, op: Op) -> Result<u64, Reason> {
        match self.apply(&mut step(vec![(key, op)])).await {
            Verdict::Applied(readings) => Ok(readings[0]),
            Verdict::Refused(refused) => Err(refused.reason),
            Verdict::Void => panic!("void"),
        }
    }
}

fn ms(time: &str) -> u64 {
    chrono::DateTime::parse_from_rfc3339(time).unwrap().timestamp_millis().cast_unsigned()
}

pub(crate) fn digest(text: &str) -> Digest {
    Digest::of(&[text])
}

/// Each has a tag of its own, so on a cluster a step spans slots.
pub(crate) fn new_key() -> Key {
    Key { tag: digest(&fastrand::u128(..).to_string()), name: digest("key") }
}

pub(crate) fn step(ops: Vec<(Key, Op)>) -> Arc<Step> {
    Arc::new(Step { id: new_key().tag, ops })
}

pub(crate) fn count(max: u64, amount: u64) -> Op {
    Op::Count { span: Span::Sliding(HOUR), max, amount, soft: false }
}

pub(crate) fn turn(tool: &str, arguments: &str) -> Turn {
    Turn {
        tool: digest(tool),
        call: Some(Digest::of(&[tool, arguments])),
        idle_ms: None,
        max_calls: None,
        max_tool_calls: None,
        repeats: 3,
        cycles: 2,
        remember_tools: 2,
        forbidden_after: Vec::new(),
        requires: Vec::new(),
        unless: None,
        taints: false,
        is_sensitive: false,
        scrutiny: None,
        continues: false,
    }
}

async fn contract(rig: &Rig) {
    racing_steps_never_overspend(rig).await;
    a_step_is_all_or_nothing(rig).await;
    a_retry_counts_once_and_an_undo_is_final(rig).await;
    a_window_slides_and_never_frees_early(rig).await;
    a_widened_window_keeps_what_was_spent(rig).await;
    a_rate_admits_its_burst_plus_rate_times_time(rig).await;
    loops_are_found(rig).await;
    caps_order_and_failures_hold(rig).await;
    a_stop_lasts_until_it_is_resumed(rig).await;
    periods_follow_the_calendar(rig).await;
}

async fn racing_steps_never_overspend(rig: &Rig) {
    let key = new_key();
    let verdicts = join_all((0..20).map(|_| rig.one(key, count(100, 30)))).await;
    assert_eq!(verdicts.iter().filter(|verdict| verdict.is_ok()).count(), 3);
    assert_eq!(rig.one(key, count(100, 10)).await, Ok(100));
    assert_eq!(rig.one(key, count(100, 101)).await, Err(Reason::TooLarge));
    assert_eq!(rig.one(key, Op::Count { span: Span::Sliding(HOUR), max: 100, amount: 5, soft: true }).await, Ok(105));
    assert_eq!(rig.one(new_key(), count(MAX_AMOUNT, MAX_AMOUNT)).await, Ok(MAX_AMOUNT));
}

async fn a_step_is_all_or_nothing(rig: &Rig) {
    let (talk, wide, rate, full) = (new_key(), new_key(), new_key(), new_key());
    let once = Op::Turn(Turn { max_calls: Some(1), ..turn("a", "") });
    let ops = |max| {
        vec![
            (talk, once.clone()),
            (wide, count(1, 1)),
            (rate, Op::Rate { per_ms: 1e-6, burst: 1, soft: false }),
            (full, count(max, 1)),
        ]
    };
    assert_eq!(rig.apply(&mut step(ops(0))).await, Verdict::Refused(Refused { op: 3, reason: Reason::TooLarge }));
    assert!(matches!(rig.ledger.peek(&step(ops(1))).await.unwrap(), Verdict::Applied(_)));
    assert_eq!(rig.apply(&mut step(ops(1))).await, Verdict::Applied([0, 1, 0, 1].into_iter().collect()));
    assert_eq!(rig.apply(&mut step(ops(1))).await, Verdict::Refused(Refused { op: 0, reason: Reason::Calls }));
}

async fn a_retry_counts_once_and_an_undo_is_final(rig: &Rig) {
    let key = new_key();
    let mut first = step(vec![(key, count(10, 4))]);
    assert_eq!(rig.apply(&mut first).await, rig.apply(&mut first).await);
    assert_eq!(rig.one(key, count(10, 3)).await, Ok(7));
    rig.undo(&first).await;
    rig.undo(&first).await;
    assert_eq!(rig.apply(&mut first).await, Verdict::Void);

    let mut overtaken = step(vec![(key, count(10, 1))]);
    rig.undo(&overtaken).await;
    assert_eq!(rig.apply(&mut overtaken).await, Verdict::Void);
    assert_eq!(rig.one(key, count(10, 0)).await, Ok(3));
}

async fn a_window_slides_and_never_frees_early(rig: &Rig) {
    let key = new_key();
    assert_eq!(rig.one(key, count(3, 1)).await, Ok(1));
    rig.pass(HOUR / 2);
    assert_eq!(rig.one(key, count(3, 2)).await, Ok(3));
    assert_eq!(rig.one(key, count(3, 1)).await, Err(Reason::Wait(HOUR / 2 + 1)));
    assert_eq!(rig.one(key, count(3, 2)).await, Err(Reason::Wait(HOUR + 1)));
    rig.pass(HOUR / 2);
    assert_eq!(rig.one(key, count(3, 1)).await, Err(Reason::Wait(1)));
    rig.pass(1);
    assert_eq!(rig.one(key, count(3, 1)).await, Ok(3));
    // An edit to the limit keeps what was spent.
    assert_eq!(rig.one(key, Op::Count { span: Span::Sliding(DAY), max: 9, amount: 1, soft: false }).await, Ok(4));
}

async fn a_widened_window_keeps_what_was_spent(rig: &Rig) {
    let (key, within) = (new_key(), |length| Op::Count { span: Span::Sliding(length), max: 1, amount: 1, soft: false });
    assert_eq!(rig.one(key, within(1)).await, Ok(1));
    // On Redis's own clock too, by which keys expire.
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    for pause in [HOUR, 3 * DAY] {
        rig.pass(pause);
        assert!(matches!(rig.one(key, within(30 * DAY)).await, Err(Reason::Wait(_))));
    }
}

async fn a_rate_admits_its_burst_plus_rate_times_time(rig: &Rig) {
    let (key, take) = (new_key(), || Op::Rate { per_ms: 1e-5, burst: 2, soft: false });
    let mut first = step(vec![(key, take())]);
    rig.apply(&mut first).await;
    assert_eq!(rig.one(key, take()).await, Ok(0));
    assert_eq!(rig.one(key, take()).await, Err(Reason::Wait(100 * SECOND)));
    assert_eq!(rig.one(key, Op::Rate { per_ms: 1e-5, burst: 2, soft: true }).await, Ok(1));
    rig.undo(&first).await;
    assert_eq!(rig.one(key, take()).await, Ok(0));
    rig.pass(100 * SECOND);
    assert_eq!((rig.one(key, take()).await.is_ok(), rig.one(key, take()).await.is_ok()), (true, false));
}

async fn loops_are_found(rig: &Rig) {
    for (calls, last) in [
        ("a a a a", Err(Reason::Repeats)),
        ("a a a b a a a", Ok(0)),
        ("a b a b", Ok(0)),
        ("a b a b a", Err(Reason::Cycles)),
        ("x a b c a b c a", Err(Reason::Cycles)),
        ("a a b c a a b c a", Err(Reason::Cycles)),
        ("a b c d e a b c d e a b c d e", Ok(0)),
    ] {
        let (key, mut answers) = (new_key(), Vec::new());
        for call in calls.split(' ') {
            answers.push(rig.one(key, Op::Turn(turn("tool", call))).await);
        }
        assert_eq!((answers.pop().unwrap(), answers.iter().all(Result::is_ok)), (last, true), "{calls}");
    }
    let key = new_key();
    for _ in 0..12 {
        assert_eq!(rig.one(key, Op::Turn(Turn { repeats: 12, ..turn("tool", "same") })).await, Ok(0));
        assert_eq!(rig.one(key, Op::Turn(Turn { call: None, ..turn("poll", "") })).await, Ok(0));
    }
    assert_eq!(rig.one(key, Op::Turn(Turn { repeats: 12, ..turn("tool", "same") })).await, Err(Reason::Repeats));
}

async fn caps_order_and_failures_hold(rig: &Rig) {
    let key = new_key();
    let call = async |turn: Turn| rig.one(key, Op::Turn(Turn { call: None, idle_ms: Some(HOUR), ..turn })).await;
    let refund = || Turn { requires: vec![digest("seen")], max_tool_calls: Some(1), ..turn("refund", "") };
    assert_eq!(call(refund()).await, Err(Reason::Missing(0)));
    call(turn("query", "")).await.unwrap();
    rig.one(key, Op::Success { tool: digest("query"), facts: vec![digest("seen")] }).await.unwrap();
    assert_eq!(call(refund()).await, Ok(0));
    assert_eq!(call(refund()).await, Err(Reason::ToolCalls));
    let forbidden_after = vec![vec![digest("query")], vec![digest("query"), digest("refund")]];
    assert_eq!(call(Turn { forbidden_after, ..turn("mail", "") }).await, Err(Reason::Sequence(1)));

    let fail =
        async || rig.one(key, Op::Failure { tool: digest("query"), max_failures: 2, cool_down_ms: 500 }).await.unwrap();
    fail().await;
    assert_eq!(call(turn("query", "")).await, Ok(1));
    rig.one(key, Op::Success { tool: digest("query"), facts: Vec::new() }).await.unwrap();
    fail().await;
    fail().await;
    assert_eq!(call(turn("query", "")).await, Err(Reason::Failing(500)));
    rig.pass(500);
    assert_eq!(call(turn("query", "")).await, Ok(0));

    // Idling renews the caps and keeps the facts; a day forgets those too.
    rig.pass(HOUR);
    assert_eq!(call(refund()).await, Ok(0));
    rig.pass(DAY);
    assert_eq!(call(refund()).await, Err(Reason::Missing(0)));
}

async fn a_stop_lasts_until_it_is_resumed(rig: &Rig) {
    let (key, roster) = (new_key(), new_key());
    let refuse =
        async || rig.one(key, Op::Refusal { idle_ms: Some(HOUR), max_refusals: Some(1), stop: false }).await.unwrap();
    let call = async || rig.one(key, Op::Turn(Turn { idle_ms: Some(HOUR), ..turn("a", "") })).await;
    assert_eq!([refuse().await, refuse().await], [Standing::Live as u64, Standing::JustStopped as u64]);
    let stopped_at = rig.pass(0);
    rig.one(roster, Op::Enrol { member: "它".into(), keep_ms: KEEP_MS }).await.unwrap();
    rig.pass(DAY - 1);
    assert_eq!((call().await, refuse().await), (Err(Reason::Stopped), Standing::Stopped as u64));
    rig.pass(DAY - 1);
    assert_eq!(call().await, Err(Reason::Stopped));

    assert_eq!(rig.one(key, Op::Resume { since_ms: stopped_at + 1 }).await, Ok(0));
    assert_eq!(rig.one(key, Op::Resume { since_ms: stopped_at }).await, Ok(1));
    assert_eq!((call().await, refuse().await), (Ok(0), Standing::Live as u64));
    rig.one(roster, Op::Enrol { member: "later".into(), keep_ms: KEEP_MS }).await.unwrap();
    assert_eq!(rig.ledger.roster(&roster, 0).await.unwrap(), ["later"]);
}

async fn periods_follow_the_calendar(rig: &Rig) {
    for (period, from, until) in [
        (Period::Day, "2027-06-30T23:00:00Z", "2027-07-01T00:00:00Z"),
        (Period::Month, "2027-12-01T00:00:00Z", "2028-01-01T00:00:00Z"),
        (Period::Month, "2028-02-10T12:00:00Z", "2028-03-01T00:00:00Z"),
        (Period::Month, "2028-04-30T12:00:00Z", "2028-05-01T00:00:00Z"),
        (Period::Month, "2029-02-01T00:00:00Z", "2029-03-01T00:00:00Z"),
        (Period::Month, "2100-02-27T00:00:00Z", "2100-03-01T00:00:00Z"),
    ] {
        let (key, op) = (new_key(), || Op::Count { span: Span::Calendar(period), max: 1, amount: 1, soft: false });
        rig.pass(ms(from) - rig.pass(0));
        assert_eq!(rig.one(key, op()).await, Ok(1));
        assert_eq!(rig.one(key, op()).await, Err(Reason::Wait(ms(until) - ms(from))), "{from}");
        rig.pass(ms(until) - ms(from) - 1);
        assert_eq!(rig.one(key, op()).await, Err(Reason::Wait(1)), "{from}");
        rig.pass(1);
        assert_eq!(rig.one(key, op()).await, Ok(1), "{from}");
    }
}

#[tokio::test]
async fn in_process() {
    let folder = tempfile::tempdir().unwrap();
    contract(&Rig::new(|clock| Ledger::local(Some(folder.path()), clock).unwrap()).await).await;
}

#[tokio::test]
async fn in_redis_where_every_key_expires() {
    let redis = Redis::start(&[]).unwrap();
    contract(&Rig::new(|clock| Ledger::redis(&redis.url, &[], None, clock).unwrap()).await).await;
    let keys: Vec<String> = redis.query("KEYS *").unwrap();
    assert!(keys.len() > 50);
    for key in keys {
        assert_ne!(redis.query::<i64>(&format!("PTTL {key}")).unwrap(), -1, "{key}");
    }
}

#[tokio::test]
async fn in_redis_cluster_over_all_its_nodes() {
    let cluster = RedisCluster::start().unwrap();
    contract(&Rig::new(|clock| Ledger::redis(&cluster.url, &[], None, clock).unwrap()).await).await;
    assert!(cluster.nodes.iter().all(|node| node.query::<u64>("DBSIZE").unwrap() > 0));
}

#[tokio::test]
async fn in_the_primary_that_sentinels_name() {
    let sentinel = testbed::Sentinel::start().unwrap();
    contract(&Rig::new(|clock| Ledger::redis(&sentinel.url, &[], None, clock).unwrap()).await).await;
    assert!(sentinel.primary.query::<u64>("DBSIZE").unwrap() > 0);
}

#[tokio::test]
async fn a_process_that_is_held_up_does_not_blame_redis() {
    let redis = Redis::start(&[]).unwrap();
    let rig = Rig::new(|clock| Ledger::redis(&redis.url, &[], None, clock).unwrap()).await;
    let key = Key { tag: Digest::of(&[]), name: Digest::of(&[]) };
    let hold_up = async || std::thread::sleep(std::time::Duration::from_millis(300));
    crate::support::eventually("a read is answered", async || {
        tokio::join!(biased; rig.ledger.result(&key), hold_up()).0.is_ok()
    })
    .await;
}
