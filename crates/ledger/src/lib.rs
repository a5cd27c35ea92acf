//! Atomic shared counters and facts. The ledger sees numbers and hashes, and knows nothing of policies.
//!
//! A [`Step`] is all or nothing. It carries an id, so a retry counts once, and it can be undone. An
//! undo leaves a tombstone, so a step that arrives after its own undo is void.
//!
//! The rules exist twice, in `redis/lua/` and in `local/`. A seeded test holds them to the same answers.

mod digest;
mod local;
mod mail;
mod redis;
mod slots;
mod step;
mod words;

use std::{io, path::Path, sync::Arc};

pub use digest::{Digest, Digester, Key};
pub use mail::{Address, Mailbox};
pub use slots::{Lease, NoSlot, Slot, Wanted};
pub use step::*;
pub use words::{Word, Words};

use crate::{local::Local, mail::Inbox, redis::Redis};

/// Milliseconds since the Unix epoch, for running the ledger on a time other than its own.
pub type Clock = Arc<dyn Fn() -> u64 + Send + Sync>;

/// How long a step is remembered, for retries and for its undo.
const STEP_MEMORY_MS: u64 = 60_000;
/// How long a conversation outlives its last use.
pub const KEEP_MS: u64 = DAY_MS;
pub const DAY_MS: u64 = 86_400_000;

/// The most members that are read of a roster.
const MAX_ROSTER: usize = 100_000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// It may answer later. Whatever the step may have spent is being given back.
    #[error("{0}")]
    Unavailable(String),
    /// It cannot keep the promises as it is set up.
    #[error("{0}")]
    Unsuitable(String),
}

type Answer = Result<(Verdict, Stamp), Error>;

#[derive(Clone)]
pub struct Ledger(Backend, Arc<Inbox>);

#[derive(Clone)]
enum Backend {
    Local(Arc<Local>),
    Redis(Arc<Redis>),
}

impl Ledger {
    /// A ledger in this process, journalled to `folder`, or forgetful without one.
    pub fn local(folder: Option<&Path>, clock: Option<Clock>) -> io::Result<Self> {
        let inbox = Arc::new(Inbox::default());
        Ok(Self(Backend::Local(Local::open(folder, clock, Arc::clone(&inbox))?), inbox))
    }

    /// A forgetful ledger that begins with what `earlier` holds, if that is one in this process.
    pub fn scratch(earlier: Option<&Self>, clock: Clock) -> Self {
        let inbox = Arc::new(Inbox::default());
        let earlier = if let Some(Self(Backend::Local(local), _)) = earlier { Some(&**local) } else { None };
        Self(Backend::Local(Arc::new(Local::scratch(earlier, clock, Arc::clone(&inbox)))), inbox)
    }

    /// A ledger in the Redis, Redis Cluster or sentinels' primary at `url`, on Redis's clock unless one is given.
    /// For TLS it trusts `roots`, which are in PEM, or the system's if there are none.
    /// It connects in the background, and again whenever it must. In the file `marks` it leaves what the next process
    /// needs to notice that Redis has lost writes meanwhile.
    pub fn redis(url: &str, roots: &[u8], marks: Option<&Path>, clock: Option<Clock>) -> Result<Self, Error> {
        let inbox = Arc::new(Inbox::default());
        Ok(Self(Backend::Redis(Arc::new(Redis::start(url, roots, marks, clock, Arc::clone(&inbox))?)), inbox))
    }

    /// Applies every operation of `step`, or none. Dropping the future gives back what it spent.
    pub async fn apply(&self, step: &Arc<Step>) -> Result<Verdict, Error> {
        self.apply_stamped(step, &mut Stamp::default()).await
    }

    /// What [`Self::apply`] would answer now. Only counters and turns have readings, and those are from before the step.
    pub async fn peek(&self, step: &Arc<Step>) -> Result<Verdict, Error> {
        self.judge(step, false).await.map(|(verdict, _)| verdict)
    }

    /// [`Self::apply`], or without `spends` [`Self::peek`], and when the ledger judged it.
    pub async fn judge(&self, step: &Arc<Step>, spends: bool) -> Result<(Verdict, Stamp), Error> {
        self.run(if spends { Mode::Apply } else { Mode::Peek }, step).await
    }

    /// [`Self::apply`], which also sets `stamp` if the ledger answers.
    pub async fn apply_stamped(&self, step: &Arc<Step>, stamp: &mut Stamp) -> Result<Verdict, Error> {
        self.run(Mode::Apply, step).await.map(|(verdict, at)| (verdict, *stamp = at).0)
    }

    /// Gives back what `step` spent, if that was within the last minute. After an error Redis is
    /// tried again in the background.
    pub async fn undo(&self, step: &Arc<Step>) -> Result<(), Error> {
        self.run(Mode::Undo, step).await.map(drop)
    }

    /// Like [`Self::undo`], without waiting.
    pub fn undo_later(&self, step: Arc<Step>) {
        self.run_later(Mode::Undo, step);
    }

    /// Applies a step that only takes note of something. Returns whether the ledger has heard; if not,
    /// Redis is tried again in the background.
    pub async fn note(&self, step: Arc<Step>) -> bool {
        self.apply(&step).await.inspect_err(|_| self.note_later(step)).is_ok()
    }

    /// Like [`Self::note`], without waiting.
    pub fn note_later(&self, step: Arc<Step>) {
        self.run_later(Mode::Apply, step);
    }

    /// What [`End::Done`] or [`Op::Keep`] kept under a key.
    pub async fn result(&self, key: &Key) -> Result<Option<String>, Error> {
        match &self.0 {
            Backend::Local(local) => Ok(local.result(key)),
            Backend::Redis(redis) => redis.result(key).await,
        }
    }

    /// The members that [`Op::Enrol`] last put on a roster at or after `since_ms`, the latest first.
    pub async fn roster(&self, key: &Key, since_ms: u64) -> Result<Vec<String>, Error> {
        match &self.0 {
            Backend::Local(local) => Ok(local.roster(key, since_ms)),
            Backend::Redis(redis) => redis.roster(key, since_ms).await,
        }
    }

    /// Tries the ledger now.
    pub async fn check(&self) -> Result<(), Error> {
        match &self.0 {
            Backend::Local(_) => Ok(()),
            Backend::Redis(redis) => redis.check().await,
        }
    }

    /// Whether the ledger answered when it was last tried.
    pub fn is_up(&self) -> bool {
        match &self.0 {
            Backend::Local(_) => true,
            Backend::Redis(redis) => redis.is_up(),
        }
    }

    /// Whether any node has seen Redis lose what it had acknowledged, since [`Self::acknowledge_loss`].
    pub fn has_lost_writes(&self) -> bool {
        matches!(&self.0, Backend::Redis(redis) if redis.has_lost_writes())
    }

    /// Returns whether there was one.
    pub async fn acknowledge_loss(&self) -> Result<bool, Error> {
        self.check().await?;
        match &self.0 {
            Backend::Redis(redis) if redis.has_lost_writes() => redis.acknowledge_loss().await.map(|()| true),
            _ => Ok(false),
        }
    }

    /// Whether other processes can count in it too.
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Backend::Redis(_))
    }

    fn run_later(&self, mode: Mode, step: Arc<Step>) {
        match &self.0 {
            Backend::Local(local) => drop(local.run(mode, &step)),
            Backend::Redis(redis) => redis.run_later(mode, step),
        }
    }

    async fn run(&self, mode: Mode, step: &Arc<Step>) -> Answer {
        match &self.0 {
            Backend::Local(local) => local.run(mode, step),
            Backend::Redis(redis) => redis.run(mode, step).await,
        }
    }
}

fn now_ms() -> u64 {
    chrono::Utc::now().timestamp_millis().unsigned_abs()
}
