use std::fmt;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use smallvec::SmallVec;

/// 96 bits of a hash, as 16 characters that are safe in a Redis key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 16]);

impl Digest {
    pub fn of(parts: &[&str]) -> Self {
        let mut digester = Digester::default();
        parts.iter().for_each(|part| digester.part(part.as_bytes()));
        digester.finish()
    }

    /// 48 of its bits.
    pub fn short(&self) -> u64 {
        self.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        let mut text = [0; 16];
        let written = URL_SAFE_NO_PAD.encode_slice(hash.as_bytes().split_at(12).0, &mut text);
        debug_assert_eq!(written.ok(), Some(text.len()));
        Self(text)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.as_bytes().try_into().map(Self).map_err(D::Error::custom)
    }
}

/// Hashes a list of parts so that no other list gives the same bytes.
#[derive(Default)]
pub struct Digester(SmallVec<[u8; 128]>);

impl Digester {
    #[inline]
    pub fn part(&mut self, part: &[u8]) {
        match u8::try_from(part.len()) {
            Ok(len) if len < u8::MAX => self.0.push(len),
            _ => {
                self.0.push(u8::MAX);
                self.0.extend_from_slice(&(part.len() as u64).to_le_bytes());
            }
        }
        self.0.extend_from_slice(part);
    }

    pub fn finish(&self) -> Digest {
        blake3::hash(&self.0).into()
    }

    /// An evenly spread number.
    pub fn number(&self) -> u64 {
        blake3::hash(&self.0).as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    /// A digest that only holders of `key` can match against a guess.
    pub fn finish_keyed(&self, key: &[u8; 32]) -> Digest {
        blake3::keyed_hash(key, &self.0).into()
    }
}

/// Names a counter, a conversation or a roster. Keys with one `tag` share a Redis Cluster slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub tag: Digest,
    pub name: Digest,
}

impl Key {
    /// `pg1:{tag}name`. The digit is the format of the values.
    pub(crate) fn redis_name(&self) -> SmallVec<[u8; 40]> {
        let mut name = SmallVec::new();
        for part in [b"pg1:{".as_slice(), &self.tag.0, b"}", &self.name.0] {
            name.extend_from_slice(part);
        }
        name
    }
}

pub(crate) fn unique() -> Digest {
    Digest::of(&[uuid::Uuid::now_v7().simple().encode_lower(&mut [0; 32])])
}
