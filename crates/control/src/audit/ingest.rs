//! From what the spool holds to one transaction of the store.

use std::collections::{BTreeMap, BTreeSet};

use api::{Audited, Notice, Record, SpooledBatch, record::Event};
use foldhash::{HashMap, HashSet};
use prost::{Message, bytes::Bytes};

use super::{chain::Sum, runs::RunState};
use crate::{
    Control, outbox, rollouts,
    store::{Addition, Part, Row, RunUpdate},
};

/// The records of one node, each decoded and as it came.
struct Arrival {
    node: String,
    policy: String,
    records: Vec<(Record, Bytes)>,
}

/// What one transaction adds.
#[derive(Default)]
struct Fresh {
    addition: Addition,
    /// With the name of each one's policy.
    parts: BTreeMap<Part, String>,
}

impl Control {
    /// It may be given the same records again, here or at another node.
    pub(super) async fn ingest(&self, batches: Vec<Bytes>) -> sqlx::Result<()> {
        loop {
            let arrivals: Vec<_> = batches.iter().cloned().filter_map(read).collect();
            let ids =
                BTreeSet::from_iter(arrivals.iter().flat_map(|arrival| &arrival.records).map(|(record, _)| record.run));
            if ids.is_empty() {
                return Ok(());
            }
            // First, since a notice that is added twice is sent once, and a repeated record is not looked at again.
            for notice in notices(&arrivals) {
                self.raise(&notice).await?;
            }
            let states = self.store.runs(&Vec::from_iter(ids), i64::MIN).await?;
            let fresh = self.sift(arrivals, states.into_iter().collect());
            let canaries =
                BTreeSet::from_iter(fresh.addition.tallies.keys().map(|(policy, canary, _)| (policy.clone(), *canary)));
            if self.append(fresh).await? {
                for (policy, canary) in canaries {
                    self.watch_canary(&policy, canary).await;
                }
                return Ok(());
            }
        }
    }

    /// Keeps the records that are new, with each outcome in the row of its call if that is among them.
    fn sift(&self, arrivals: Vec<Arrival>, saved: HashMap<u64, String>) -> Fresh {
        let (mut fresh, mut runs, mut counts) = (Fresh::default(), BTreeMap::new(), crate::activity::Counts::default());
        let mut open_calls = HashMap::<Bytes, usize>::default();
        for Arrival { node, policy, records } in arrivals {
            let named = Audited { node: node.clone(), ..Audited::default() }.encode_to_vec();
            for (Record { event, run, serial }, bytes) in records {
                let state: &mut RunState = runs.entry(run).or_insert_with(|| {
                    let state = saved.get(&run).and_then(|state| self.root.open::<RunState>(state.as_bytes()));
                    state.filter(|state| state.run == run).unwrap_or_else(|| RunState::new(run, &node, &policy))
                });
                let (mut audited, mut milestone) = (Audited::default(), None);
                match event {
                    Some(Event::Decision(it)) => audited.decision = Some(it),
                    Some(Event::Outcome(it)) => audited.outcome = Some(it),
                    Some(Event::Entry(it)) => audited.entry = Some(it),
                    // Only a control node speaks for operators.
                    Some(Event::Change(it)) if policy.is_empty() => audited.change = Some(it),
                    Some(Event::Milestone(it)) => milestone = Some(it),
                    _ => {}
                }
                let at_us = milestone.map_or(audited.at_us(), |milestone| milestone.at_us);
                if !state.take(serial, at_us, milestone.as_ref()) || audited == Audited::default() {
                    continue;
                }
                counts.add(&audited);
                rollouts::tally(&mut fresh.addition.tallies, &policy, &audited);
                let rows = &mut fresh.addition.rows;
                let call = audited.outcome.as_ref().and_then(|outcome| open_calls.remove(&outcome.call_id));
                // One with a code keeps a row of its own, by which its call is found.
                if let Some(row) = call
                    .filter(|_| audited.outcome.as_ref().is_some_and(|it| it.code.is_empty()))
                    .and_then(|index| rows.get_mut(index))
                {
                    row.body.extend_from_slice(&bytes);
                    continue;
                }
                if let Some(decision) = &audited.decision {
                    open_calls.insert(decision.call_id.clone(), rows.len());
                }
                let mut body = Vec::with_capacity(bytes.len() + named.len() + 96);
                [&bytes, named.as_slice()].into_iter().for_each(|piece| body.extend_from_slice(piece));
                let row = Row::new(&policy, &audited, body);
                fresh.parts.entry(Part(row.part)).or_insert_with(|| policy.clone());
                rows.push(row);
            }
        }
        let update = |(run, state): (u64, RunState)| RunUpdate {
            run,
            last_us: state.last_us,
            was: saved.get(&run).cloned().unwrap_or_default(),
            state: self.root.seal(&state),
        };
        fresh.addition.activity = counts.into_steps();
        fresh.addition.runs = runs.into_iter().map(update).collect();
        fresh
    }

    /// Returns false if another node has meanwhile stored records of the same runs.
    async fn append(&self, Fresh { mut addition, parts }: Fresh) -> sqlx::Result<bool> {
        let (chains, batch) = (&self.audit.chains, fastrand::i64(..));
        for (&part, policy) in &parts {
            if !chains.open.lock().contains(&part) {
                self.store.open_part(part, policy, &chains.first_head(part)).await?;
                chains.open.lock().insert(part);
            }
        }
        let (mut sums, mut scratch, mut anchors) = (BTreeMap::<Part, Sum>::new(), Vec::new(), Vec::new());
        for row in &mut addition.rows {
            row.batch = batch;
            chains.add(sums.entry(Part(row.part)).or_default(), row, &mut scratch);
        }
        let extend = |part: Part, head: &str| {
            let (link, head, own) = chains.extend(part, head, batch, &sums.get(&part).copied().unwrap_or_default());
            anchors.push((part.0, own));
            (link, head)
        };
        let is_added = self.store.append(&addition, &Vec::from_iter(parts.into_keys()), extend).await?;
        if is_added {
            chains.anchor(|links| links.extend(anchors));
        }
        Ok(is_added)
    }
}

/// A record that cannot be read is passed over, and leaves a gap in its run.
fn read(batch: Bytes) -> Option<Arrival> {
    let SpooledBatch { node, policy, records } = SpooledBatch::decode(batch)
        .inspect_err(|error| tracing::error!(%error, "passed over a batch that cannot be read"))
        .ok()?;
    let decode = |bytes: Bytes| {
        let record = Record::decode(bytes.clone())
            .inspect_err(|_| tracing::error!(node = node.as_str(), "passed over a record that cannot be read"));
        Some((record.ok()?, bytes))
    };
    Some(Arrival { records: records.into_iter().filter_map(decode).collect(), node, policy })
}

fn notices(arrivals: &[Arrival]) -> Vec<Notice> {
    let (mut notices, mut seen) = (Vec::new(), HashSet::default());
    for Arrival { policy, records, .. } in arrivals {
        for (record, _) in records {
            match &record.event {
                Some(Event::Decision(decision)) => {
                    notices.extend(outbox::alerts_of(policy, decision, &decision.alerts))
                }
                Some(Event::Outcome(outcome)) => notices.extend(outcome.alerts.iter().map(|what| {
                    let call = api::id(&outcome.call_id);
                    outbox::alert(policy, what, format!("{what} (see `pawlgate audit show {call}`)"), outcome.at_us)
                })),
                Some(Event::Notice(notice)) if policy.is_empty() => notices.push(notice.clone()),
                // An enforcer can raise an alert only under its own policy.
                Some(Event::Notice(it)) => notices.push(outbox::alert(policy, &it.text, it.text.clone(), it.at_us)),
                _ => {}
            }
        }
    }
    notices.retain(|notice| seen.insert(notice.id.clone()));
    notices
}
