//! Calls the script in `lua/`.

use std::sync::LazyLock;

use redis::{Script, ServerErrorKind};
use serde::{Serialize, Serializer};

use super::connection::Link;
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
    );
    let bodies: Vec<_> = steps.iter().map(|&(mode, step)| (mode, Ops(step))).collect();
    let mut request = Vec::with_capacity(64 + 192 * steps.len());
    rmp_serde::encode::write(&mut request, &(constants, bodies)).map_err(garbled)?;

    let command = |verb: &str, script: &str| {
        let keys = steps.iter().map(|(_, step)| 1 + step.ops.len()).sum::<usize>();
        let mut command = redis::Cmd::with_capacity(keys + 4, keys * 40 + request.len() + 64);
        command.arg(verb).arg(script).arg(keys);
        for (_, step) in steps {
            let tag = step.ops.first().map_or_else(|| Digest::of(&[]), |(key, _)| key.tag);
            for key in std::iter::once(&Key { tag, name: step.id }).chain(step.ops.iter().map(|(key, _)| key)) {
                command.arg(key.redis_name().as_slice());
            }
        }
        command.arg(request.as_slice());
        command
    };
    let reply: Vec<u8> = link
        .with_connection(|mut connection| async move {
            match command("EVALSHA", SCRIPT.get_hash()).query_async(&mut connection).await {
                // EVAL loads the script on the one node that lacks it, and runs it.
                Err(error) if error.kind() == ServerErrorKind::NoScript.into() => {
                    command("EVAL", SOURCE).query_async(&mut connection).await
                }
                reply => reply,
            }
        })
        .await?;
    let (now_us, verdicts): (u64, Vec<Verdict>) = rmp_serde::from_slice(&reply).map_err(garbled)?;
    link.saw_time(now_us / 1000);
    // A step takes more than a microsecond, so the next script's stamps come after these.
    Ok(verdicts.into_iter().zip((now_us..).map(|order| Stamp { order, ms: now_us / 1000 })).collect())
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
