//! What this node tells its enforcers: the committed state, the halts that it could not commit, and
//! whether it is in touch with a quorum.

use std::{collections::BTreeMap, sync::Arc};

use api::{Guards, Halt, RevokedTokens};
use identity::{Root, Sealed};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tonic::Status;

use crate::{now_us, peers::encode, state::State};

#[derive(Clone)]
pub(crate) struct View {
    serial: u64,
    pub(crate) state: Arc<State>,
    pub(crate) provisional: Vec<Halt>,
    has_quorum: bool,
}

/// A provisional halt that an enforcer can carry to its next control node, and cannot make up.
#[derive(Serialize, Deserialize)]
pub(crate) struct CarriedHalt(pub(crate) Halt);

impl Sealed for CarriedHalt {
    const KIND: &str = "halt";
}

pub(crate) struct Views(watch::Sender<View>);

impl Views {
    pub(crate) fn new(state: Arc<State>, provisional: Vec<Halt>) -> Self {
        let views = Self(watch::Sender::new(View { serial: 0, state, provisional: Vec::new(), has_quorum: false }));
        views.change(|view| view.provisional = provisional);
        views
    }

    pub(crate) fn follow(&self) -> watch::Receiver<View> {
        self.0.subscribe()
    }

    pub(crate) fn current(&self) -> View {
        self.0.borrow().clone()
    }

    pub(crate) fn has_quorum(&self) -> bool {
        self.0.borrow().has_quorum
    }

    /// Waits until the state has come as far as `index`, and returns the serial of that view or a later one.
    pub(crate) async fn serial_at(&self, index: u64) -> u64 {
        self.follow().wait_for(|view| view.state.index >= index).await.map_or(u64::MAX, |view| view.serial)
    }

    pub(crate) fn set_state(&self, state: Arc<State>) {
        self.change(|view| view.state = state);
    }

    pub(crate) fn set_quorum(&self, has_quorum: bool) {
        if has_quorum != self.has_quorum() {
            self.change(|view| view.has_quorum = has_quorum);
        }
    }

    pub(crate) fn add_provisional(&self, halt: Halt) {
        self.change(|view| {
            view.provisional.retain(|held| held.id != halt.id);
            view.provisional.push(Halt { provisional: true, ..halt });
        });
    }

    pub(crate) fn remove_provisional(&self, id: &str) {
        self.change(|view| view.provisional.retain(|held| held.id != id));
    }

    /// A halt stops being provisional in the same view in which it is committed, so it is never absent.
    fn change(&self, change: impl FnOnce(&mut View)) {
        self.0.send_modify(|view| {
            change(view);
            view.provisional.retain(|halt| lasts(halt) && !view.state.halt_ids.contains(&halt.id));
            view.serial += 1;
        });
    }
}

fn lasts(halt: &Halt) -> bool {
    halt.expires_at_us == 0 || now_us() < halt.expires_at_us
}

impl View {
    pub(crate) fn halts(&self) -> impl Iterator<Item = &Halt> {
        self.state.halts.iter().chain(&self.provisional).filter(|halt| lasts(halt))
    }

    /// The message for an enforcer of `policy` that has already been sent `revoked`.
    pub(crate) fn guards(
        &self,
        root: &Root,
        policy: &str,
        revoked: Option<&Arc<BTreeMap<String, u64>>>,
    ) -> Result<Guards, Status> {
        let state = &self.state;
        let applies =
            |halt: &&Halt| halt.scope.as_ref().is_none_or(|scope| scope.policy.is_empty() || scope.policy == policy);
        let keyring =
            root.keyring(policy, &state.key_versions(policy)).map_err(|error| Status::internal(error.to_string()))?;
        let text = |json: Vec<u8>| String::from_utf8(json).unwrap_or_default();
        let is_sent = revoked.is_some_and(|sent| Arc::ptr_eq(sent, &state.revoked_tokens));
        Ok(Guards {
            serial: self.serial,
            group: state.group,
            index: state.index,
            has_quorum: self.has_quorum,
            keyring: text(encode(&keyring)?),
            halts: self.halts().filter(applies).cloned().collect(),
            provisional_halts: self
                .provisional
                .iter()
                .filter(applies)
                .map(|halt| root.seal(&CarriedHalt(halt.clone())))
                .collect(),
            breakers: text(encode(state.breakers.get(policy).unwrap_or(&BTreeMap::new()))?),
            revoked: (!is_sent).then(|| RevokedTokens { fingerprints: state.revoked_tokens.keys().cloned().collect() }),
        })
    }
}
