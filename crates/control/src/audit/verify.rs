//! Checks the store against its chains, the control nodes' anchors, and the runs of nodes.

use std::collections::BTreeMap;

use api::{Finding, VerifyAuditResponse};
use foldhash::{HashMap, HashSet};
use tonic::Status;

use super::{Anchors, chain::Sum, runs::RunState};
use crate::{
    Control,
    jobs::Job,
    store::{Link, Part, PartRow},
    store_failed,
};

/// In one part. Damage that is spread wider is counted with the last of these.
const MAX_STRETCHES: usize = 100;

/// The faults of one part. Neighbouring batches with the same fault make one stretch.
#[derive(Default)]
struct Stretches {
    /// With each one's number of records or batches.
    found: Vec<(Fault, i64, Finding)>,
    is_open: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Edited,
    Added,
    Removed,
    BatchesRemoved,
    LinkEdited,
    Truncated,
}

impl Control {
    pub(crate) async fn verify_records(&self, since_us: i64) -> Result<VerifyAuditResponse, Status> {
        // Anchors are read before heads, so a link that is added meanwhile cannot look as if it were gone.
        let before = self.everywhere(Job::Witness).await;
        self.everywhere(Job::Flush).await;
        let (mut report, parts) = (VerifyAuditResponse::default(), self.store.parts().await.map_err(store_failed)?);
        for row in parts.iter().filter(|row| Part(row.part).to_us() > since_us) {
            self.verify_part(row, &before.anchors, &mut report).await.map_err(store_failed)?;
        }
        let anchored = BTreeMap::from_iter(before.anchors.iter().flat_map(|anchors| &anchors.links));
        let gone = anchored
            .into_keys()
            .map(|&part| Part(part))
            .filter(|part| part.to_us() > since_us && parts.iter().all(|row| row.part != part.0));
        report.findings.extend(gone.map(|part| {
            finding("removed", "A whole day of one policy's records is gone.".into(), part.from_us(), part.to_us())
        }));

        let (horizons, states) = (self.horizons().await?, self.store.runs(&[], since_us).await.map_err(store_failed)?);
        let live: HashSet<_> = before.runs.into_iter().chain(self.everywhere(Job::Witness).await.runs).collect();
        let mut runs = Vec::new();
        for (run, state) in states {
            match self.root.open::<RunState>(state.as_bytes()).filter(|state| state.run == run) {
                Some(state) => runs.push(state),
                None => report.findings.push(finding(
                    "edited",
                    "The account of one run of a node has been edited.".into(),
                    0,
                    0,
                )),
            }
        }
        runs.sort_by_key(|state| state.last_us);
        let followed = runs.iter().map(|state| state.follows).collect();
        let kept = runs.iter().filter(|state| state.last_us >= horizons.of(&state.policy));
        report.findings.extend(kept.flat_map(|state| state.findings(&live, &followed)));
        Ok(report)
    }

    async fn verify_part(
        &self,
        row: &PartRow,
        anchors: &[Anchors],
        report: &mut VerifyAuditResponse,
    ) -> sqlx::Result<()> {
        let (part, chains, mut faults) = (Part(row.part), &self.audit.chains, Stretches::default());
        let whose = if row.policy.is_empty() { "the control plane".into() } else { format!("`{}`", row.policy) };
        let Some(head) = chains.read_head(part, &row.head) else {
            let text = format!("The head of the chain of {whose} has been edited, or signed under another secret.");
            report.findings.push(finding("edited", text, part.from_us(), part.to_us()));
            return Ok(());
        };
        let (mut sums, mut scratch) = (HashMap::<i64, Sum>::default(), Vec::new());
        self.store.scan(part, |row| chains.add(sums.entry(row.batch).or_default(), &row, &mut scratch)).await?;
        report.records += sums.values().map(|sum| sum.records.cast_unsigned()).sum::<u64>();
        report.expired += u64::from(head.expired.0 > 0 && head.expired.0 == head.last.0);

        let mut previous = Link {
            number: head.expired.0,
            signature: head.expired.1.clone(),
            to_us: part.from_us(),
            ..Link::default()
        };
        let mut reached = (previous.number, previous.to_us);
        while let Some(links) = Some(self.store.links(part, previous.number).await?).filter(|links| !links.is_empty()) {
            for link in links {
                let sum = sums.remove(&link.batch).unwrap_or_default();
                let is_signed = link.signature == chains.sign(part, &link, &previous.signature)
                    && (link.number != head.last.0 || link.signature == head.last.1);
                let fault = match sum.records - link.records {
                    _ if link.number > previous.number + 1 => {
                        faults.add(
                            Some((Fault::BatchesRemoved, link.number - previous.number - 1)),
                            previous.to_us,
                            link.from_us,
                        );
                        None
                    }
                    _ if !is_signed => Some((Fault::LinkEdited, 1)),
                    // It was added after the records were read.
                    _ if link.number > head.last.0 && sum.records == 0 => None,
                    more @ 1.. => Some((Fault::Added, more)),
                    fewer @ ..0 => Some((Fault::Removed, -fewer)),
                    0 => (sum.digest() != link.digest).then_some((Fault::Edited, link.records)),
                };
                faults.add(fault, link.from_us, link.to_us);
                (report.batches, reached) = (report.batches + 1, (link.number, link.to_us));
                previous = link;
            }
        }
        let is_behind = |it: &Anchors| it.links.get(&part.0) > Some(head.writers.get(&it.writer).unwrap_or(&0));
        if reached.0 < head.last.0 || head.was_cut || anchors.iter().any(is_behind) {
            faults.add(
                Some((Fault::Truncated, 1)),
                if head.was_cut { part.from_us() } else { reached.1 },
                part.to_us(),
            );
        }
        let mut strays: Vec<_> = sums.into_values().collect();
        strays.sort_by_key(|sum| sum.from_us);
        strays.iter().for_each(|sum| faults.add(Some((Fault::Added, sum.records)), sum.from_us, sum.to_us));

        // Retention may have dropped it while it was being read.
        let is_expired = |now: &PartRow| {
            now.part == part.0 && chains.read_head(part, &now.head).is_some_and(|now| now.expired.0 > head.expired.0)
        };
        if faults.found.is_empty() || !self.store.parts().await?.iter().any(is_expired) {
            report.findings.extend(faults.describe(&whose));
        }
        Ok(())
    }
}

impl Stretches {
    fn add(&mut self, fault: Option<(Fault, i64)>, from_us: i64, to_us: i64) {
        let was_open = std::mem::replace(&mut self.is_open, fault.is_some());
        let Some((fault, count)) = fault else { return };
        let joins =
            self.found.len() >= MAX_STRETCHES || was_open && self.found.last().is_some_and(|(last, ..)| *last == fault);
        match self.found.iter_mut().rfind(|(other, ..)| joins && *other == fault) {
            Some((_, total, stretch)) => (*total, stretch.to_us) = (*total + count, stretch.to_us.max(to_us)),
            None => self.found.push((fault, count, finding("", String::new(), from_us, to_us))),
        }
    }

    fn describe(self, whose: &str) -> impl Iterator<Item = Finding> {
        self.found.into_iter().map(move |(fault, count, stretch)| {
            let (kind, text) = match fault {
                Fault::Edited => {
                    ("edited", format!("Among {count} record(s) of {whose}, at least one has been edited."))
                }
                Fault::Added => ("added", format!("{count} record(s) of {whose} are not in the chain.")),
                Fault::Removed => ("removed", format!("{count} record(s) of {whose} have been removed.")),
                Fault::BatchesRemoved => {
                    ("removed", format!("{count} batch(es) of {whose} have been removed from the chain."))
                }
                Fault::LinkEdited => ("edited", format!("{count} link(s) of the chain of {whose} have been edited.")),
                Fault::Truncated => {
                    ("truncated", format!("The chain of {whose} has been cut short, or put back to an earlier state."))
                }
            };
            Finding { kind: kind.into(), text, ..stretch }
        })
    }
}

fn finding(kind: &str, text: String, from_us: i64, to_us: i64) -> Finding {
    Finding { kind: kind.into(), text, node: String::new(), from_us, to_us }
}
