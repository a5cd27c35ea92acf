//! What one request leaves for a later one of the same user, at any node. It lies encrypted in the ledger.

use identity::Caller;
use ledger::{Key, Op};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Engine, Refusal, Revision, canonical, records::now_us, steps};

/// Where a note lies.
#[derive(Clone, Copy)]
pub struct Topic(pub(crate) Key);

impl Revision {
    pub fn topic(&self, caller: &Caller, parts: &[&str]) -> Topic {
        let user = [caller.tenant.as_str(), &caller.user];
        Topic(Key {
            tag: steps::user_tag(&caller.tenant, &caller.user),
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
        self.ledger.apply(&steps::fresh(topics.iter().filter_map(keep))).await.is_ok()
    }

    pub async fn recollect<T: DeserializeOwned>(
        &self,
        revision: &Revision,
        Topic(key): Topic,
    ) -> Result<Option<T>, Refusal> {
        let text = self.ledger.result(&key).await.map_err(|_| Refusal::unavailable("ledger"))?;
        let json = text.and_then(|text| revision.keys.cipher().decrypt(key.name.as_str(), &text));
        let note = json.and_then(|json| serde_json::from_slice::<(i64, T)>(&json).ok());
        Ok(note.filter(|(until_us, _)| now_us() < *until_us).map(|(_, note)| note))
    }
}
