//! What a legacy client says only once. Its session id holds what it can be asked for, and names nothing that a node keeps.

use content::json::Object;
use http::HeaderValue;
use ledger::{Address, Digest, Ledger};
use quick_cache::sync::Cache;
use upstream::mcp::{Abilities, Request, wire};

use super::{Context, error::Error};

const LEVELS: [&str; 8] = ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"];

/// The log level that each session has set. Every node is told.
pub(crate) struct Levels(Cache<String, &'static str>);

impl Default for Levels {
    fn default() -> Self {
        Self(Cache::new(100_000))
    }
}

impl Levels {
    /// Never returns.
    pub(crate) async fn follow(&self, ledger: &Ledger) {
        let mut mailbox = ledger.mailbox(Some(levels_topic()));
        loop {
            self.take(&mailbox.next().await);
        }
    }

    fn take(&self, text: &str) -> Option<()> {
        let (session, level) = text.split_once(' ')?;
        self.0.insert(session.into(), LEVELS.into_iter().find(|known| *known == level)?);
        Some(())
    }
}

fn levels_topic() -> Digest {
    Digest::of(&["levels"])
}

/// The session id for a client whose `initialize` this is.
pub(super) fn begin(body: &[u8]) -> Option<HeaderValue> {
    memchr::memmem::find(body, br#""initialize""#)?;
    let envelope = Object::parse(str::from_utf8(body).ok()?)
        .ok()
        .filter(|it| it.string("method").as_deref() == Some("initialize"))?;
    let params = Object::parse(envelope.get("params")?).ok()?;
    format!("{:032x}-{}", fastrand::u128(..), Abilities::of(params.get("capabilities").unwrap_or("{}")).0)
        .try_into()
        .ok()
}

pub(super) fn id(context: &Context) -> Option<&str> {
    context.headers.get(wire::SESSION)?.to_str().ok()
}

pub(super) fn topic(context: &Context) -> Digest {
    context.topic(&["session", id(context).unwrap_or_default()])
}

/// Ends its stream, wherever that is.
pub(super) fn end(context: &Context) {
    context.post(Address::everywhere(topic(context)), b"");
}

pub(super) fn recall(context: &Context, request: &mut Request) {
    if request.is_modern {
        request.abilities = Abilities::of(request.meta.get(wire::META_CAPABILITIES).unwrap_or("{}"));
        request.log_level = request
            .meta
            .string(wire::META_LOG_LEVEL)
            .and_then(|level| LEVELS.into_iter().find(|known| *known == level));
    } else if let Some(id) = id(context) {
        request.abilities =
            Abilities(id.rsplit_once('-').and_then(|(_, bits)| bits.parse().ok()).unwrap_or(0) & Abilities::ALL.0);
        request.log_level = level(context);
    }
}

pub(super) fn level(context: &Context) -> Option<&'static str> {
    let levels = &context.gateway.levels.0;
    (!levels.is_empty()).then(|| levels.get(topic(context).as_str()))?
}

pub(super) fn set_level(context: &Context, level: &str) -> Result<(), Error> {
    let text = format!("{} {level}", topic(context).as_str());
    context
        .gateway
        .levels
        .take(&text)
        .ok_or_else(|| Error::invalid(format!("`level` is one of {}", LEVELS.join(", "))))?;
    context.gateway.engine.ledger().send(Address::everywhere(levels_topic()), &text);
    Ok(())
}

/// Whether the log message `notification` is of at least that level.
pub(super) fn reaches(notification: &Object, wanted: &str) -> bool {
    let own = notification.borrow("params").and_then(|params| Object::parse(params).ok()?.string("level"));
    let rank = |level: &str| LEVELS.iter().position(|known| *known == level);
    rank(&own.unwrap_or_default()).is_none_or(|own| Some(own) >= rank(wanted))
}
