//! Signs RS256 tokens, as a company's identity provider would.

use std::{fs, io::Write, os::unix::fs::OpenOptionsExt, path::Path};

use anyhow::{Context, Result};
use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use serde_json::{Value, json};

pub(crate) const URL: &str = "https://loadtest.invalid";
pub(crate) const AUDIENCE: &str = "loadtest";

pub(crate) struct Issuer {
    key: EncodingKey,
    pub(crate) id: String,
    pub(crate) jwks: String,
}

impl Issuer {
    /// With the key in `folder`, which is made if it is not there, beside a `jwks.json`.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let (file, label) = (folder.join("key.pem"), "PRIVATE KEY-----");
        if !file.exists() {
            let der = KeyPair::generate(KeySize::Rsa2048)?.as_der()?;
            fs::create_dir_all(folder)?;
            let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&file)?;
            writeln!(file, "-----BEGIN {label}\n{}\n-----END {label}", STANDARD.encode(der.as_ref()))?;
        }
        let pem = fs::read(&file)?;
        let key = EncodingKey::from_rsa_pem(&pem).with_context(|| format!("{} is no RSA key", file.display()))?;
        let (mut jwk, id) =
            (Jwk::from_encoding_key(&key, Algorithm::RS256)?, format!("{:.16}", blake3::hash(&pem).to_hex()));
        jwk.common.key_id = Some(id.clone());
        let jwks = json!({"keys": [jwk]}).to_string();
        fs::write(folder.join("jwks.json"), &jwks)?;
        Ok(Self { key, id, jwks })
    }

    pub(crate) fn token(&self, user: &str, tenant: &str) -> Result<String> {
        let claims: Value = json!({
            "iss": URL, "aud": AUDIENCE, "exp": get_current_timestamp() + 86_400, "sub": user, "tenant": tenant,
            "agent": "support-bot", "roles": ["support"], "region": "eu",
        });
        Ok(jsonwebtoken::encode(
            &Header { kid: Some(self.id.clone()), ..Header::new(Algorithm::RS256) },
            &claims,
            &self.key,
        )?)
    }
}
