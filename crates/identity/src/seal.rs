//! Tokens that only Pawlgate reads: `pawl_<kind>_<body>.<MAC>`. The body is readable, not secret.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Serialize, de::DeserializeOwned};

/// A value that can travel as a sealed token.
pub trait Sealed: Serialize + DeserializeOwned {
    /// Lower-case letters. The MAC covers it.
    const KIND: &str;
}

pub(crate) fn seal<T: Sealed>(value: &T, key: &[u8; 32]) -> String {
    let mut token = format!("pawl_{}_", T::KIND);
    URL_SAFE_NO_PAD.encode_string(serde_json::to_vec(value).unwrap_or_default(), &mut token);
    let mac = blake3::keyed_hash(key, token.as_bytes());
    token.push('.');
    URL_SAFE_NO_PAD.encode_string(mac.as_bytes(), &mut token);
    token
}

pub(crate) fn open<T: Sealed>(token: &[u8], key: &[u8; 32]) -> Option<T> {
    let (signed, mac) = str::from_utf8(token).ok()?.rsplit_once('.')?;
    let body = signed.strip_prefix("pawl_")?.strip_prefix(T::KIND)?.strip_prefix('_')?;
    // `Hash` compares in constant time.
    if blake3::keyed_hash(key, signed.as_bytes()) != *URL_SAFE_NO_PAD.decode(mac).ok()?.as_slice() {
        return None;
    }
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(body).ok()?).ok()
}
