//! Gathers steps into batches, and sees to it that a step whose verdict reached nobody is undone.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::sleep,
};

use super::{connection::Link, script};
use crate::{Answer, Error, Mode, STEP_MEMORY_MS, Step, Verdict};

/// Bounds how long one script keeps Redis from its other clients.
const MAX_BATCH: usize = 128;
/// With two, Redis has the next batch at hand when it ends one. More would only make them smaller.
const IN_FLIGHT: usize = 2;
/// Past this many waiting steps, more are refused at once.
const MAX_WAITING: usize = 65_536;
const UNDO_RETRY: Duration = Duration::from_millis(100);

struct Job {
    mode: Mode,
    step: Arc<Step>,
    made: Instant,
    answer: Option<oneshot::Sender<Answer>>,
}

#[derive(Clone)]
pub(super) struct Queue(mpsc::Sender<Job>);

impl Queue {
    pub(super) fn start(link: Arc<Link>) -> Self {
        let (sender, jobs) = mpsc::channel(MAX_WAITING);
        tokio::spawn(drive(link, jobs, sender.downgrade()));
        Self(sender)
    }

    pub(super) async fn run(&self, mode: Mode, step: Arc<Step>) -> Answer {
        let (sender, answer) = oneshot::channel();
        let job = Job { mode, step: Arc::clone(&step), made: Instant::now(), answer: Some(sender) };
        self.0.try_send(job).map_err(|_| Error::Unavailable("too many steps are waiting for Redis".into()))?;
        let mut waiting = Waiting { queue: self, spends: (mode == Mode::Apply).then_some(step), answer };
        (&mut waiting.answer).await.unwrap_or_else(|_| Err(Error::Unavailable("the ledger is shutting down".into())))
    }

    pub(super) fn undo_later(&self, step: Arc<Step>) {
        if step.ops.iter().any(|(_, op)| op.spends()) {
            self.run_later(Mode::Undo, step);
        }
    }

    pub(super) fn run_later(&self, mode: Mode, step: Arc<Step>) {
        self.0.try_send(Job { mode, step, made: Instant::now(), answer: None }).ok();
    }
}

/// Covers the caller that goes away after its verdict was sent and before it was read.
struct Waiting<'a> {
    queue: &'a Queue,
    spends: Option<Arc<Step>>,
    answer: oneshot::Receiver<Answer>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.answer.close();
        if let (Ok(Ok((Verdict::Applied(_), _))), Some(step)) = (self.answer.try_recv(), self.spends.take()) {
            self.queue.undo_later(step);
        }
    }
}

async fn drive(link: Arc<Link>, mut jobs: mpsc::Receiver<Job>, again: mpsc::WeakSender<Job>) {
    let lanes = Arc::new(Semaphore::new(IN_FLIGHT));
    while let Ok(lane) = Arc::clone(&lanes).acquire_owned().await {
        let mut batch = Vec::new();
        if jobs.recv_many(&mut batch, MAX_BATCH).await == 0 {
            return;
        }
        let Some(queue) = again.upgrade().map(Queue) else { return };
        let link = Arc::clone(&link);
        tokio::spawn(async move {
            send(&link, batch, &queue).await;
            drop(lane);
        });
    }
}

async fn send(link: &Link, mut batch: Vec<Job>, queue: &Queue) {
    let is_cluster = match link.connect().await {
        Ok(is_cluster) => is_cluster,
        Err(error) => {
            return batch.into_iter().for_each(|job| job.end(Err(error.clone()), false, queue));
        }
    };
    batch.retain(Job::is_wanted);
    for job in batch.extract_if(.., |job| job.decides() && !link.loss.trusts(job.made)) {
        job.end(Err(Error::Unavailable("Redis may have lost writes".into())), false, queue);
    }
    if !is_cluster && !batch.is_empty() {
        return send_to_slot(link, batch, queue).await;
    }
    let mut by_tag = HashMap::<_, Vec<Job>>::default();
    for job in batch {
        by_tag.entry(job.step.ops.first().map(|(key, _)| key.tag)).or_default().push(job);
    }
    join_all(by_tag.into_values().map(|batch| send_to_slot(link, batch, queue))).await;
}

async fn send_to_slot(link: &Link, batch: Vec<Job>, queue: &Queue) {
    let steps: Vec<_> = batch.iter().map(|job| (job.mode, &*job.step)).collect();
    match script::run(link, &steps).await {
        Ok(verdicts) => batch.into_iter().zip(verdicts).for_each(|(job, verdict)| job.end(Ok(verdict), true, queue)),
        Err(error) => batch.into_iter().for_each(|job| job.end(Err(error.clone()), true, queue)),
    }
}

impl Job {
    /// Whether a call would run on its word.
    fn decides(&self) -> bool {
        self.mode != Mode::Undo && self.answer.is_some() && self.step.ops.iter().any(|(_, op)| op.spends())
    }

    /// A step that only takes note of something goes ahead even if its caller has left.
    fn is_wanted(&self) -> bool {
        let awaited = self.answer.as_ref().is_some_and(|answer| !answer.is_closed());
        awaited || self.mode == Mode::Undo || !self.step.ops.iter().any(|(_, op)| op.spends())
    }

    fn end(mut self, answer: Answer, was_sent: bool, queue: &Queue) {
        let (failed, applied) = (answer.is_err(), matches!(answer, Ok((Verdict::Applied(_), _))));
        let insists = self.mode == Mode::Undo || self.answer.is_none();
        let heard = self.answer.take().is_some_and(|caller| caller.send(answer).is_ok());
        match self.mode {
            Mode::Apply if !insists && (failed && was_sent || applied && !heard) => queue.undo_later(self.step),
            _ if insists && failed && self.made.elapsed() < Duration::from_millis(2 * STEP_MEMORY_MS) => {
                let queue = queue.clone();
                tokio::spawn(async move {
                    sleep(UNDO_RETRY).await;
                    queue.0.send(self).await.ok();
                });
            }
            _ => {}
        }
    }
}
