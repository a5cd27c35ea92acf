//! The ledger in Redis.
//!
//! Steps that arrive while earlier ones are in flight travel together, in one run of the script.
//! That costs a lone step nothing, and under load it saves most of the work on both sides.

mod address;
mod connection;
mod loss;
mod pubsub;
mod queue;
mod script;
mod sentinels;
mod witness;

use std::{
    path::Path,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use address::Address;
use connection::Link;
use futures_util::future::join_all;
use queue::Queue;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use witness::Witness;

use crate::{Answer, Clock, Error, Key, Mode, Readings, Refused, Stamp, Step, Verdict, mail::Inbox};

/// Together they leave room to answer the call within the promised 250 ms. The second begins when the first is seen to
/// have ended, so that an answer is still read if it was this process that was held up.
const PATIENCE: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(25)];

pub(crate) struct Redis {
    link: Arc<Link>,
    queue: Queue,
    tasks: [JoinHandle<()>; 3],
    outbox: mpsc::Sender<(String, String)>,
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}

impl Redis {
    pub(crate) fn start(
        url: &str,
        roots: &[u8],
        marks: Option<&Path>,
        clock: Option<Clock>,
        inbox: Arc<Inbox>,
    ) -> Result<Self, Error> {
        let witness = Witness::open(marks).map_err(|error| Error::Unsuitable(error.to_string()))?;
        let link = Arc::new(Link::new(Address::new(url, roots)?, witness, clock));
        let tasks = [
            tokio::spawn(pubsub::listen(Arc::clone(&link), inbox)),
            tokio::spawn(loss::look_forever(Arc::clone(&link))),
            tokio::spawn(sentinels::watch(Arc::clone(&link))),
        ];
        let outbox = pubsub::publisher(Arc::clone(&link));
        Ok(Self { queue: Queue::start(Arc::clone(&link)), link, tasks, outbox })
    }

    pub(crate) fn publish(&self, node: &str, message: String) {
        self.outbox.try_send((pubsub::channel(node), message)).ok();
    }

    pub(crate) fn run_later(&self, mode: Mode, step: Arc<Step>) {
        if self.link.is_known_cluster() {
            by_tag(&step).1.into_iter().for_each(|group| self.queue.run_later(mode, group));
        } else {
            self.queue.run_later(mode, step);
        }
    }

    pub(crate) async fn run(&self, mode: Mode, step: &Arc<Step>) -> Answer {
        let answer = async {
            if self.link.is_cluster().await? {
                Box::pin(self.run_by_slot(mode, step)).await
            } else {
                self.queue.run(mode, Arc::clone(step)).await
            }
        };
        patiently(pin!(answer)).await
    }

    /// A script reaches one slot, so each tag's operations run apart, and are undone unless all
    /// apply. For that moment they can refuse another step; they never let one too many through.
    async fn run_by_slot(&self, mode: Mode, step: &Step) -> Answer {
        let (places, groups) = by_tag(step);
        let mut charged =
            Charged { queue: &self.queue, groups: if mode == Mode::Apply { groups.clone() } else { Vec::new() } };
        let verdicts = join_all(groups.iter().map(|group| self.queue.run(mode, Arc::clone(group)))).await;

        let mut readings = Vec::new();
        let (mut refusals, mut stamp) = (Vec::new(), Stamp::default());
        for (indices, verdict) in places.iter().zip(verdicts) {
            let (verdict, at) = verdict?;
            stamp = stamp.max(at);
            match verdict {
                Verdict::Applied(read) => readings.extend(indices.iter().zip(read)),
                Verdict::Refused(refused) => {
                    refusals.extend(indices.get(refused.op).map(|&op| Refused { op, ..refused }))
                }
                Verdict::Void => return Ok((Verdict::Void, stamp)),
            }
        }
        let charged = std::mem::take(&mut charged.groups);
        if let Some(first) = refusals.into_iter().min_by_key(|refused| refused.op) {
            join_all(charged.into_iter().map(|group| self.queue.run(Mode::Undo, group))).await;
            return Ok((Verdict::Refused(first), stamp));
        }
        readings.sort_unstable();
        Ok((Verdict::Applied(readings.into_iter().map(|(_, reading)| reading).collect::<Readings>()), stamp))
    }

    pub(crate) async fn roster(&self, key: &Key, since_ms: u64) -> Result<Vec<String>, Error> {
        roster(&self.link, key, since_ms).await
    }

    pub(crate) async fn result(&self, key: &Key) -> Result<Option<String>, Error> {
        let mut command = redis::cmd("GET");
        command.arg([key.redis_name().as_slice(), b":r"].concat());
        patiently(pin!(query(&self.link, &command))).await
    }

    pub(crate) async fn check(&self) -> Result<(), Error> {
        loss::look(&self.link).await
    }

    pub(crate) fn has_lost_writes(&self) -> bool {
        self.link.loss.is_open()
    }

    pub(crate) async fn acknowledge_loss(&self) -> Result<(), Error> {
        loss::acknowledge(&self.link).await
    }

    pub(crate) fn is_up(&self) -> bool {
        self.link.is_up()
    }
}

async fn patiently<T>(mut answer: Pin<&mut impl Future<Output = Result<T, Error>>>) -> Result<T, Error> {
    for patience in PATIENCE {
        if let Ok(answer) = timeout(patience, &mut answer).await {
            return answer;
        }
    }
    Err(Error::Unavailable("Redis did not answer in time".into()))
}

async fn roster(link: &Link, key: &Key, since_ms: u64) -> Result<Vec<String>, Error> {
    let mut command = redis::cmd("ZREVRANGEBYSCORE");
    command.arg(key.redis_name().as_slice()).arg("+inf").arg(since_ms).arg("LIMIT").arg(0).arg(crate::MAX_ROSTER);
    query(link, &command).await
}

async fn query<T: redis::FromRedisValue>(link: &Link, command: &redis::Cmd) -> Result<T, Error> {
    link.with_connection(|mut connection| async move { command.query_async(&mut connection).await }).await
}

/// The operations of each tag as a step of their own, and where in `step` they stand.
fn by_tag(step: &Step) -> (Vec<Vec<usize>>, Vec<Arc<Step>>) {
    let mut groups: Vec<(Vec<usize>, Step)> = Vec::new();
    for (index, op) in step.ops.iter().enumerate() {
        match groups.iter_mut().find(|(_, group)| group.ops.iter().any(|(key, _)| key.tag == op.0.tag)) {
            Some((indices, group)) => {
                indices.push(index);
                group.ops.push(op.clone());
            }
            None => groups.push((vec![index], Step { id: step.id, ops: vec![op.clone()] })),
        }
    }
    groups.into_iter().map(|(indices, group)| (indices, Arc::new(group))).unzip()
}

/// Undoes the groups of a step that did not reach a verdict.
struct Charged<'a> {
    queue: &'a Queue,
    groups: Vec<Arc<Step>>,
}

impl Drop for Charged<'_> {
    fn drop(&mut self) {
        self.groups.drain(..).for_each(|group| self.queue.undo_later(group));
    }
}
