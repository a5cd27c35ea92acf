//! What one request leaves for a later one of the same user, at any node. It lies encrypted in the ledger.

use std::sync::Arc;

use identity::Caller;
use ledger::{Digest, Key, Op, Step};
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{Engine, Revision, canonical, conversation::step_id, records::now_us};

/// Where a note lies.
#[derive(Clone, Copy)]
pub struct Topic(pub(crate) Key);

impl Revision {
    pub fn topic(&self, caller: &Caller, parts: &[&str]) -> Topic {
        let user = [caller.tenant.as_str(), &caller.user];
        Topic(Key {
            tag: Digest::of(&user),
            name: canonical::keyed(self.keys.fact_key(), &[&["note"], user.as_slice(), parts].concat()),
        })
    }
}

impl Engine {
    /// Returns whether the ledger has heard.
    pub async fn remember(
        &self,
        revision: &Revision,
        topics: &[Topic],
        note: &(impl Serialize + Sync),
        keep_ms: u64,
    ) -> bool {
        let (cipher, json) = (
            revision.keys.cipher(),
            serde_json::to_vec(&(now_us() + keep_ms.cast_signed() * 1000, note)).unwrap_or_default(),
        );
        let keep = |&Topic(key): &Topic| {
            Some((key, Op::Keep { text: cipher.encrypt(key.name.as_str(), json.clone())?, keep_ms }))
        };
        self.ledger
            .apply(&Arc::new(Step {
                id: step_id(Uuid::now_v7(), "note"),
                ops: topics.iter().filter_map(keep).collect(),
            }))
            .await
            .is_ok()
    }

    /// `None` also if the ledger does not answer.
    pub async fn recollect<T: DeserializeOwned>(&self, revision: &Revision, Topic(key): Topic) -> Option<T> {
        let json = revision.keys.cipher().decrypt(key.name.as_str(), &self.ledger.result(&key).await.ok()??)?;
        serde_json::from_slice::<(i64, T)>(&json)
            .ok()
            .filter(|(until_us, _)| now_us() < *until_us)
            .map(|(_, note)| note)
    }
}
