//! A whole cluster under mixed load, while its parts are killed, frozen, parted and slowed. docs/testing.md says how to
//! run more seeds, or a soak.

mod check;
mod load;
mod world;

use std::time::{Duration, Instant};

use check::History;
use load::Load;
use world::{Fault, Harm, Harmed, Part, World};

use crate::support::*;

/// Each in its turn, and every third together with the next.
async fn suffer(seed: u64, faults: impl IntoIterator<Item = Fault>) -> History {
    let (mut world, mut random) = (World::start().await, fastrand::Rng::with_seed(seed));
    let (load, mut faults) = (Load::start(&world, seed), faults.into_iter());
    tokio::time::sleep(Duration::from_secs(2)).await;
    while let Some(first) = faults.next() {
        let (mut harmed, mut pair) =
            (Vec::new(), [Some(first), (random.u8(..3) == 0).then(|| faults.next()).flatten()]);
        // On a link that both touch, slowing must not undo a partition.
        pair.sort_by_key(|fault| !matches!(fault, Some(Fault::Of(_, Harm::Slow))));
        for fault in pair.into_iter().flatten() {
            eprintln!("seed {seed}, {:.1?}: {fault:?}", world.began.elapsed());
            harmed.push(world.harm(fault, &mut random));
        }
        tokio::time::sleep(Duration::from_millis(random.u64(500..3500))).await;
        if harmed.iter().any(Harmed::fills_spool) && harmed.len() == 1 {
            let since = Instant::now();
            eventually("the spool is full", async || load.has_refused_since(since, "audit")).await;
        }
        harmed.into_iter().for_each(|harmed| world.heal(harmed));
        tokio::time::sleep(Duration::from_millis(random.u64(..1000))).await;
    }
    let history = load.finish(&mut world).await;
    let broken = check::broken(&history);
    assert!(broken.is_empty(), "seed {seed} breaks promises: {:#?}\n{}", &broken[..broken.len().min(10)], world.logs());
    eprintln!("seed {seed}: {}", history.summary());
    history
}

#[tokio::test(flavor = "multi_thread")]
async fn the_promises_hold_and_the_checker_sees_each_one_broken() {
    let each_part = Part::ALL.into_iter().zip(Harm::ALL.into_iter().cycle()).map(|(part, harm)| Fault::Of(part, harm));
    let others = [Fault::Of(Part::Redis, Harm::Part), Fault::FullSpool, Fault::Skew, Fault::RestartAll];
    let history = suffer(0, each_part.chain(others)).await;
    for (promise, planted) in check::planted(&history) {
        assert!(
            check::broken(&planted).iter().any(|(broken, _)| *broken == promise),
            "promise {promise} is not checked"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes half a minute a seed"]
async fn many_seeds() {
    let seeds = std::env::var("SEEDS").unwrap_or("1-40".into());
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    for seed in first.parse().unwrap()..=last.parse().unwrap() {
        suffer(seed, Fault::stream(seed).take(10)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes twenty minutes"]
async fn soak() {
    let end = Instant::now() + Duration::from_secs(20 * 60);
    suffer(1000, Fault::stream(1000).take_while(|_| Instant::now() < end)).await;
}
