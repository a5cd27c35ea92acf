//! Seeded random steps, undos, restarts and pauses, given to both ledgers. They must agree on every
//! verdict, and what they admit must keep the promise of no overshoot.

use std::{path::Path, sync::Arc};

use fastrand::Rng;
use ledger::*;
use testbed::Redis;

use crate::ledger_contract::{Rig, digest, new_key, step, turn};

/// All times are in minutes, so that on Redis's own clock no key expires during the test.
const MINUTE: u64 = 60_000;
const WINDOW: u64 = 100 * MINUTE;
const MAX: u64 = 60;
const PER_MS: f64 = 1.0 / (4 * MINUTE) as f64;
const BURST: u64 = 5;

struct Keys {
    talk: Key,
    window: Key,
    rate: Key,
    month: Key,
    claim: Key,
    total: Key,
}

fn random_ops(rng: &mut Rng, keys: &Keys) -> Vec<(Key, Op)> {
    let pick = |rng: &mut Rng| ["a", "b", "c"][rng.usize(..3)];
    let (tool, idle_ms) = (pick(rng), Some(30 * MINUTE));
    let word = |rng: &mut Rng| ledger::Word::new(&[0; 16], &[rng.u8(..30).to_string()]);
    let note = match rng.u8(..24) {
        23 => {
            let span = Span::Total([20 * MINUTE]);
            let ops = [
                Op::Count { span, max: 40, amount: rng.u64(..9), soft: false },
                Op::Amend { span, at_ms: 1, back: rng.u64(..9), more: rng.u64(..3) },
            ];
            return vec![(keys.total, Op::Now {}), (keys.total, rng.choice(ops).unwrap())];
        }
        22 if rng.u8(..4) == 0 => Op::Untaint {},
        20.. => {
            // Now and then enough to crowd others out.
            let (mut words, by_user, filler) = (ledger::Words::default(), rng.bool(), rng.u8(..8) == 0);
            for _ in 0..if filler { 4000 } else { 3 } {
                let word = if filler { ledger::Word::new(&[1; 16], &[rng.u32(..).to_string()]) } else { word(rng) };
                words.push(word, rng.u8(..3) == 0);
                if rng.bool() {
                    words.end_run();
                }
            }
            Op::Learn { marks: 4 << rng.u8(..2), words: words.fitted(by_user).0, by_user }
        }
        0 | 1 => Op::Success { tool: digest(tool), facts: vec![digest(pick(rng))] },
        2 | 3 => Op::Failure { tool: digest(tool), max_failures: 2, cool_down_ms: 3 * MINUTE },
        4 => Op::Refusal { idle_ms, max_refusals: Some(2), stop: rng.u8(..10) == 0 },
        5 | 6 => Op::Resume { since_ms: 0 },
        7..=9 => {
            let (owner, request) = (digest(tool), digest(pick(rng)));
            let ends = [
                ledger::End::Done(String::new()),
                ledger::End::Unknown,
                ledger::End::Released,
                ledger::End::Running(MINUTE),
            ];
            let op = match rng.choice(ends).filter(|_| rng.bool()) {
                Some(end) => Op::Conclude { owner, keep_ms: 20 * MINUTE, end },
                None => {
                    Op::Claim { owner, request, lease_ms: 2 * MINUTE, keep_ms: 20 * MINUTE, over_unknown: rng.bool() }
                }
            };
            return vec![(keys.claim, op)];
        }
        _ => {
            let turn = Turn {
                call: (rng.u8(..8) > 0).then(|| digest(tool)),
                idle_ms,
                max_calls: Some(40),
                max_tool_calls: Some(15),
                repeats: 2,
                cycles: 1 + u32::from(tool == "a"),
                forbidden_after: vec![vec![digest(pick(rng)), digest(pick(rng))]],
                unless: (rng.u8(..5) == 0).then(|| digest(pick(rng))),
                requires: (rng.u8(..5) == 0).then(|| digest(pick(rng))).into_iter().collect(),
                taints: rng.u8(..30) == 0,
                is_sensitive: rng.bool(),
                continues: rng.u8(..20) == 0,
                scrutiny: Some(ledger::Scrutiny {
                    gate: [ledger::Gate::Never, ledger::Gate::IfUnvouched, ledger::Gate::Always]
                        [usize::from(rng.u8(..32).saturating_sub(29))],
                    values: (0..rng.usize(..32))
                        .map(|_| (rng.bool(), vec![(0..rng.u8(1..3)).map(|_| word(rng).as_str().to_owned()).collect()]))
                        .collect(),
                }),
                ..turn(tool, "")
            };
            return vec![
                (keys.window, Op::Count { span: Span::Sliding(WINDOW), max: MAX, amount: rng.u64(..8), soft: false }),
                (keys.rate, Op::Rate { per_ms: PER_MS, burst: BURST, soft: false }),
                (keys.month, Op::Count { span: Span::Calendar(Period::Month), max: 9, amount: 1, soft: true }),
                (keys.talk, Op::Turn(turn)),
            ];
        }
    };
    vec![(keys.talk, note)]
}

async fn local(folder: &Path, now: Option<u64>) -> Rig {
    // The thread that syncs the journal may hold on to the previous ledger for a moment.
    let rig = Rig::new(|clock| {
        testbed::wait_for("the journal", || Ok(Ledger::local(Some(folder), clock.clone()).ok())).unwrap()
    })
    .await;
    rig.pass(now.map_or(0, |now| now - rig.pass(0)));
    rig
}

#[tokio::test]
async fn both_ledgers_agree_and_never_overshoot() {
    let server = Redis::start(&[]).unwrap();
    let mut refusals = std::collections::HashSet::new();
    for seed in 0..6 {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
        let (mut own, redis) = (
            local(folder.path(), None).await,
            Rig::new(|clock| Ledger::redis(&server.url, &[], None, clock).unwrap()).await,
        );
        let keys = Keys {
            talk: new_key(),
            window: new_key(),
            rate: new_key(),
            month: new_key(),
            claim: new_key(),
            total: new_key(),
        };
        let mut admitted: Vec<(u64, u64)> = Vec::new();
        for index in 0..900 {
            let pause = if rng.u8(..60) == 0 { 40 * MINUTE } else { rng.u64(..4) * rng.u64(..MINUTE) };
            let (now, _) = (own.pass(pause), redis.pass(pause));
            if rng.u8(..150) == 0 {
                drop(own);
                own = local(folder.path(), Some(now)).await;
            }
            let mut step = step(random_ops(&mut rng, &keys));
            assert_eq!(
                own.ledger.peek(&step).await.unwrap(),
                redis.ledger.peek(&step).await.unwrap(),
                "seed {seed}, step {index}"
            );
            let verdict = redis.apply(&mut step).await;
            assert_eq!(own.apply(&mut Arc::clone(&step)).await, verdict, "seed {seed}, step {index}: {step:?}");
            match (verdict, &step.ops[0].1) {
                (Verdict::Refused(refused), _) => _ = refusals.insert(std::mem::discriminant(&refused.reason)),
                (_, &Op::Count { amount, .. }) if rng.u8(..6) > 0 => admitted.push((now, amount)),
                _ => {
                    let delay = rng.u64(..MINUTE / 2);
                    for rig in [&own, &redis] {
                        rig.pass(delay);
                        rig.undo(&step).await;
                    }
                }
            }
        }

        assert!(admitted.len() > 80, "seed {seed} admitted only {}", admitted.len());
        for (first, &(from, _)) in admitted.iter().enumerate() {
            let within = admitted[first..].iter().take_while(|&&(at, _)| at <= from + WINDOW);
            assert!(within.map(|&(_, amount)| amount).sum::<u64>() <= MAX, "seed {seed}: the window from {from}");
            for (calls, &(at, _)) in (1..).zip(&admitted[first..]) {
                assert!(
                    f64::from(calls) <= BURST as f64 + (at - from) as f64 * PER_MS + 1e-6,
                    "seed {seed}: the rate from {from}"
                );
            }
        }
    }
    assert!(refusals.len() >= 7, "the steps met only {} kinds of refusal", refusals.len());
}

#[tokio::test]
async fn a_long_journal_is_compacted_and_loses_nothing() {
    let (folder, key) = (tempfile::tempdir().unwrap(), new_key());
    let rig = local(folder.path(), None).await;
    let snapshot_bytes = || folder.path().join("snapshot").metadata().unwrap().len();
    let (empty, mut spent) = (snapshot_bytes(), 0);
    while snapshot_bytes() == empty {
        let ops = vec![
            (key, crate::ledger_contract::count(MAX_AMOUNT, 1)),
            (key, Op::Enrol { member: "x".repeat(4096), keep_ms: KEEP_MS }),
        ];
        rig.apply(&mut step(ops)).await;
        spent += 1;
    }
    drop(rig);
    let verdict = local(folder.path(), None)
        .await
        .apply(&mut step(vec![(key, crate::ledger_contract::count(MAX_AMOUNT, 0))]))
        .await;
    assert_eq!(verdict, Verdict::Applied([spent].into_iter().collect()));
}
