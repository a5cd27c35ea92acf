//! Encrypts what waits in Redis or in the store.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::{Engine, engine::general_purpose::STANDARD};

pub struct Cipher(pub(crate) [u8; 32]);

impl Cipher {
    /// Gives Base64, which decrypts only under the same `place`.
    pub fn encrypt(&self, place: &str, mut bytes: Vec<u8>) -> Option<String> {
        let mut nonce = [0; NONCE_LEN];
        aws_lc_rs::rand::fill(&mut nonce).ok()?;
        self.key(place)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes)
            .ok()?;
        bytes.extend(nonce);
        Some(STANDARD.encode(bytes))
    }

    pub fn decrypt(&self, place: &str, text: &str) -> Option<Vec<u8>> {
        let mut bytes = STANDARD.decode(text).ok()?;
        let (sealed, nonce) = bytes.split_last_chunk_mut()?;
        let length =
            self.key(place)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?.len();
        bytes.truncate(length);
        Some(bytes)
    }

    /// Each place has its own, so random nonces are far from meeting.
    fn key(&self, place: &str) -> Option<LessSafeKey> {
        UnboundKey::new(&AES_256_GCM, blake3::keyed_hash(&self.0, place.as_bytes()).as_bytes())
            .ok()
            .map(LessSafeKey::new)
    }
}
