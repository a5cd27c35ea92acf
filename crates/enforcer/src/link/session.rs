//! One stream to one control node. Its parts run side by side, so that a halt never waits for a
//! policy to compile.

use std::{convert::Infallible, sync::Arc, time::Duration};

use api::{SyncResponse, sync_request::Message as Up, sync_response::Message as Down};
use tokio::{sync::mpsc, time::timeout};
use tonic::{Status, Streaming};

use super::{
    Link, Outbox, commands,
    config::{Applier, Arrival},
    send,
};

/// A policy that could not be applied is tried again this often: a missing secret may have come.
const RETRY_POLICY: Duration = Duration::from_secs(2);

pub(super) struct Session<'a> {
    pub(super) link: &'a Link,
    pub(super) outbox: Outbox,
}

/// Something to apply, and the serial of the guards that are in force once it is.
type Queued = (Arrival, Option<u64>);

impl Session<'_> {
    pub(super) async fn follow(self, inbox: Streaming<SyncResponse>) -> Result<Infallible, Status> {
        let (queue, queued) = mpsc::unbounded_channel();
        tokio::select! {
            ended = self.receive(inbox, queue) => ended,
            ended = self.apply(queued) => ended,
            ended = self.report_listings() => ended,
            ended = self.link.shipper.ship(&self.outbox) => ended,
        }
    }

    async fn receive(
        &self,
        mut inbox: Streaming<SyncResponse>,
        queue: mpsc::UnboundedSender<Queued>,
    ) -> Result<Infallible, Status> {
        let (Link { gateway, guarding, shipper, desk, .. }, mut keys) = (self.link, String::new());
        loop {
            match inbox.message().await?.ok_or_else(|| Status::unavailable("it ended the stream"))?.message {
                Some(Down::Guards(guards)) => {
                    // Without a quorum there is no news but provisional halts, and those are always taken.
                    let (serial, is_taken) =
                        (guards.serial, !guards.has_quorum || (guards.group, guards.index) >= guarding.position());
                    match guarding.apply(guards, &self.outbox).map_err(unreadable)?.filter(|sent| *sent != keys) {
                        Some(new) => {
                            keys.clone_from(&new);
                            queue.send((Arrival { keyring: Some(new), ..Arrival::default() }, Some(serial))).ok();
                        }
                        None if is_taken => send(&self.outbox, Up::GuardsApplied(serial)).await?,
                        None => {}
                    }
                }
                Some(Down::Config(config)) => _ = queue.send((Arrival { config, keyring: None }, None)),
                Some(Down::RecordsStored(position)) => shipper.acknowledge(position),
                Some(Down::Command(command)) => {
                    commands::obey(command, Arc::clone(gateway), Arc::clone(shipper), self.outbox.clone())
                }
                Some(Down::Credential(renewed)) => desk.credential.replace(&renewed),
                None => {}
            }
        }
    }

    async fn apply(&self, mut queued: mpsc::UnboundedReceiver<Queued>) -> Result<Infallible, Status> {
        let mut applier = Applier::new(Arc::clone(&self.link.gateway));
        loop {
            let (arrival, serial) = match timeout(RETRY_POLICY, queued.recv()).await {
                Ok(Some(queued)) => queued,
                _ if applier.has_refused() => Queued::default(),
                _ => continue,
            };
            let ack = applier.apply(arrival).await?.map_err(unreadable)?;
            for message in ack.map(Up::Ack).into_iter().chain(serial.map(Up::GuardsApplied)) {
                send(&self.outbox, message).await?;
            }
        }
    }

    async fn report_listings(&self) -> Result<Infallible, Status> {
        let (mut listings, mut sent) = (self.link.gateway.active.listings(), policy::Catalog::new());
        loop {
            let mut current = listings.borrow_and_update().clone();
            current.retain(|upstream, _| self.link.gateway.active.is_pinned(upstream));
            for (upstream, listing) in
                current.iter().filter(|(name, new)| sent.get(*name).is_none_or(|sent| !Arc::ptr_eq(sent, new)))
            {
                send(
                    &self.outbox,
                    Up::Listing(api::Listing { upstream: upstream.clone(), tools: listing.json.clone() }),
                )
                .await?;
            }
            sent = current;
            listings.changed().await.map_err(|_| Status::cancelled("the node is stopping"))?;
        }
    }
}

fn unreadable(error: serde_json::Error) -> Status {
    Status::internal(format!("what it sent cannot be read: {error}"))
}
