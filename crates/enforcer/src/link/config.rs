//! Applies what the control plane sends, and words the answer.

use std::sync::Arc;

use api::{Ack, Config, PolicyText};
use gateway::{Gateway, Published, Update};
use policy::{Listing, Policy};
use tonic::Status;

#[derive(Default)]
pub(super) struct Arrival {
    pub(super) config: Config,
    pub(super) keyring: Option<String>,
}

pub(super) struct Applier {
    gateway: Arc<Gateway>,
    /// A version that compiled and could not be put in force, with the reason that was given.
    refused: Option<(Published, String)>,
}

impl Applier {
    pub(super) fn new(gateway: Arc<Gateway>) -> Self {
        Self { gateway, refused: None }
    }

    pub(super) fn has_refused(&self) -> bool {
        self.refused.is_some()
    }

    /// Returns what to tell the control plane, if there is anything new.
    pub(super) async fn apply(&mut self, arrival: Arrival) -> Result<serde_json::Result<Option<Ack>>, Status> {
        let mut taken = Self { gateway: Arc::clone(&self.gateway), refused: self.refused.take() };
        // A large policy takes a while to compile, and calls must not wait for that.
        let done = tokio::task::spawn_blocking(move || (taken.apply_now(arrival), taken)).await;
        let ack;
        (ack, *self) = done.map_err(|error| Status::internal(error.to_string()))?;
        Ok(ack)
    }

    fn apply_now(&mut self, Arrival { config, keyring }: Arrival) -> serde_json::Result<Option<Ack>> {
        let pins = config.pins.into_iter().map(|pin| Ok((pin.upstream, Arc::new(Listing::parse(pin.tools)?))));
        let keys = keyring.map(|keyring| serde_json::from_str(&keyring)).transpose()?;
        let mut update = Update { policy: None, keys, pins: pins.collect::<serde_json::Result<_>>()? };
        let in_force = self.gateway.active.live().map_or(0, |live| live.published.latest);

        let (mut ack, mut told) = (None, None);
        match (config.policy, self.refused.take()) {
            // A node never goes back, whatever a control node that lags may send.
            (Some(PolicyText { version, .. }), _) if version <= in_force => {
                ack = Some(Ack { version: in_force, nack: String::new() })
            }
            (Some(text), _) => match compile(&text) {
                Ok(published) => update.policy = Some(published),
                Err(faults) => ack = Some(Ack { version: text.version, nack: faults.to_string() }),
            },
            (None, Some((published, reason))) => (update.policy, told) = (Some(published), Some(reason)),
            (None, None) => {}
        }
        match (update.policy.clone(), self.gateway.active.update(update)) {
            (Some(Published { latest, live: (version, policy), canary }), Ok(())) => {
                let canary =
                    canary.map(|(_, percent)| format!(", and version {latest} for {percent}% of conversations"));
                tracing::info!(
                    "enforcing version {version} of the policy `{}`{}",
                    policy.name,
                    canary.unwrap_or_default()
                );
                ack = Some(Ack { version: latest, nack: String::new() });
            }
            (Some(published), Err(reason)) => {
                ack = (told.as_ref() != Some(&reason)).then(|| Ack { version: published.latest, nack: reason.clone() });
                // A node that has no policy yet can serve without the canary, and must not wait for it.
                if published.canary.is_some() && in_force < published.live.0 {
                    let policy = Some(Published { latest: published.live.0, canary: None, ..published.clone() });
                    self.gateway.active.update(Update { policy, ..Update::default() }).ok();
                }
                self.refused = Some((published, reason));
            }
            (None, Err(reason)) => tracing::error!("cannot take the new keys: {reason}"),
            (None, Ok(())) => {}
        }
        if let Some(Ack { version, nack }) = ack.as_ref().filter(|ack| !ack.nack.is_empty()) {
            tracing::error!("cannot enforce version {version} of the policy: {nack}");
        }
        Ok(ack)
    }
}

fn compile(text: &PolicyText) -> Result<Published, policy::Diagnostics> {
    let compile = |source| Policy::compile(source, None).map(Arc::new);
    let canary = (text.canary_percent > 0).then(|| compile(&text.canary_source)).transpose()?;
    let canary = canary.map(|policy| (policy, text.canary_percent));
    Ok(Published { latest: text.version, live: (text.live_version, compile(&text.source)?), canary })
}
