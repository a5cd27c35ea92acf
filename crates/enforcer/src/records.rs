use std::{io, pin::Pin, sync::Arc};

use api::{Record, record::Event};
use prost::Message;
use spool::{Room, Spool};

/// Records on their way to the control plane.
pub(crate) struct Spooled(pub(crate) Arc<Spool>);

impl engine::Records for Spooled {
    fn keep(&self, record: &Record) -> io::Result<u64> {
        let room = if matches!(record.event, Some(Event::Outcome(_))) {
            Room::Reserved
        } else {
            Room::Ordinary
        };
        self.0.push(room, |buffer| record.encode_raw(buffer)).map_err(io::Error::other)
    }

    fn write(&self, position: u64) -> io::Result<()> {
        self.0.write(position)
    }

    fn sync(&self, position: u64) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send + '_>> {
        Box::pin(self.0.synced(position))
    }
}
