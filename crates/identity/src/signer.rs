use jsonwebtoken::{
    Algorithm, EncodingKey, Header,
    errors::Result,
    jwk::{Jwk, PublicKeyUse, ThumbprintHash},
};
use serde_json::Value;

/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// An Ed25519 key, named by its thumbprint.
pub(crate) struct Signer {
    key: EncodingKey,
    pub(crate) public: Jwk,
}

impl Signer {
    pub(crate) fn from_seed(seed: &[u8; 32]) -> Result<Self> {
        let key = EncodingKey::from_ed_der(&[PKCS8_PREFIX, seed].concat());
        let mut public = Jwk::from_encoding_key(&key, Algorithm::EdDSA)?;
        public.common.key_id = Some(public.thumbprint(ThumbprintHash::SHA256)?);
        public.common.public_key_use = Some(PublicKeyUse::Signature);
        Ok(Self { key, public })
    }

    pub(crate) fn sign(&self, claims: &Value) -> Result<String> {
        let header = Header { kid: self.public.common.key_id.clone(), ..Header::new(Algorithm::EdDSA) };
        jsonwebtoken::encode(&header, claims, &self.key)
    }
}
