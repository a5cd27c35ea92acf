//! Calls the script in `lua/`.

use std::sync::LazyLock;

use redis::{Script, ServerErrorKind};
use serde::{Serialize, Serializer};

use super::{
    connection::Link,
    witness::{MARK_MS, Mark},
};
use crate::{
    Digest, Error, KEEP_MS, Key, MAX_FACTS, MAX_TOOLS, MAX_WORDS, Mode, STEP_MEMORY_MS, Stamp, Step, Verdict,
    slots::{LEASE_MS, WAITER_MS},
};

const SOURCE: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/counters.lua"),
    include_str!("lua/words.lua"),
    include_str!("lua/conversations.lua"),
    include_str!("lua/claims.lua"),
    include_str!("lua/slots.lua"),
    include_str!("lua/run.lua")
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Runs `steps` in order. On a cluster they must all have one tag.
pub(super) async fn run(link: &Link, steps: &[(Mode, &Step)]) -> Result<Vec<(Verdict, Stamp)>, Error> {
    let tag = steps.first().map_or_else(|| Digest::of(&[]), |(_, step)| tag_of(step));
    let verdicts = evaluate(link, steps, || link.witness.mark(tag, link.is_known_cluster())).await?;
    verdicts.ok_or_else(|| Error::Unavailable("Redis has lost writes".into()))
}

pub(super) async fn look_at(link: &Link, mark: Mark) -> Result<(), Error> {
    evaluate(link, &[], || mark).await.map(drop)
}

/// `None` if the mark shows a loss, and no step has run. It is asked for anew at each try.
async fn evaluate(
    link: &Link,
    steps: &[(Mode, &Step)],
    mark: impl Fn() -> Mark,
) -> Result<Option<Vec<(Verdict, Stamp)>>, Error> {
    // A step that is held up for longer might outlast the tombstone of its undo.
    let deadline = link.estimate_time().map(|now| now + STEP_MEMORY_MS / 2);
    let constants = (
        link.own_time(),
        deadline,
        STEP_MEMORY_MS,
        KEEP_MS,
        MAX_TOOLS,
        MAX_FACTS,
        LEASE_MS,
        WAITER_MS,
        MAX_WORDS.map(|words| words * crate::words::ROOM),
        MARK_MS,
    );
    let bodies: Vec<_> = steps.iter().map(|&(mode, step)| (mode, Ops(step))).collect();
    let mut request = Vec::with_capacity(64 + 192 * steps.len());
    rmp_serde::encode::write(&mut request, &(constants, bodies)).map_err(garbled)?;

    let command = |verb: &str, script: &str, mark: Mark| {
        let keys = 1 + steps.iter().map(|(_, step)| 1 + step.ops.len()).sum::<usize>();
        let mut command = redis::Cmd::with_capacity(keys + 4, keys * 40 + request.len() + 64);
        command.arg(verb).arg(script).arg(keys);
        for (_, step) in steps {
            for key in
                std::iter::once(&Key { tag: tag_of(step), name: step.id }).chain(step.ops.iter().map(|(key, _)| key))
            {
                command.arg(key.redis_name().as_slice());
            }
        }
        command.arg(mark.key.redis_name().as_slice()).arg(request.as_slice()).arg(mark.heard());
        command
    };
    let mark = &mark;
    let (reply, mark): (Vec<u8>, _) = link
        .with_connection(|mut connection| async move {
            let mark = mark();
            let reply = match command("EVALSHA", SCRIPT.get_hash(), mark).query_async(&mut connection).await {
                // EVAL loads the script on the one node that lacks it, and runs it.
                Err(error) if error.kind() == ServerErrorKind::NoScript.into() => {
                    command("EVAL", SOURCE, mark).query_async(&mut connection).await
                }
                reply => reply,
            };
            reply.map(|reply| (reply, mark))
        })
        .await?;

    let (now_us, count, verdicts): (u64, u64, Vec<Verdict>) = rmp_serde::from_slice(&reply).map_err(garbled)?;
    if link.witness.hear(mark, count, link.is_known_cluster()) {
        link.loss.notice();
        return Ok(None);
    }
    link.ran_script(now_us / 1000);
    // A step takes more than a microsecond, so the next script's stamps come after these.
    Ok(Some(verdicts.into_iter().zip((now_us..).map(|order| Stamp { order, ms: now_us / 1000 })).collect()))
}

fn tag_of(step: &Step) -> Digest {
    step.ops.first().map_or_else(|| Digest::of(&[]), |(key, _)| key.tag)
}

fn garbled(error: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("the ledger script and its caller disagree: {error}"))
}

/// A step's operations without their keys, which travel as the script's `KEYS`.
struct Ops<'a>(&'a Step);

impl Serialize for Ops<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.ops.iter().map(|(_, op)| op))
    }
}
