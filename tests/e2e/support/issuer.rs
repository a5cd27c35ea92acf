//! An OIDC issuer with keys of the test's own.

use std::sync::Arc;

use aws_lc_rs::{
    digest::{SHA256, digest},
    encoding::AsDer,
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair},
};
use axum::{
    Form, Json, Router,
    http::{HeaderMap, StatusCode},
    routing::{get, post},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub(crate) struct Key {
    header: Header,
    key: EncodingKey,
}

impl Key {
    pub(crate) fn new(algorithm: Algorithm, id: &str) -> Self {
        let random = SystemRandom::new();
        let key = match algorithm {
            Algorithm::ES256 => EncodingKey::from_ec_der(
                EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &random).unwrap().as_ref(),
            ),
            Algorithm::EdDSA => EncodingKey::from_ed_der(Ed25519KeyPair::generate_pkcs8v1(&random).unwrap().as_ref()),
            Algorithm::HS256 => EncodingKey::from_secret(&[7; 32]).unwrap(),
            _ => {
                let der =
                    aws_lc_rs::rsa::KeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap().as_der().unwrap();
                let label = "PRIVATE KEY-----";
                EncodingKey::from_rsa_pem(
                    format!("-----BEGIN {label}\n{}\n-----END {label}", STANDARD.encode(der.as_ref())).as_bytes(),
                )
                .unwrap()
            }
        };
        Self { header: Header { kid: Some(id.into()), ..Header::new(algorithm) }, key }
    }

    fn public(&self) -> Value {
        let mut jwk = json!(Jwk::from_encoding_key(&self.key, self.header.alg).unwrap());
        jwk["kid"] = json!(self.header.kid);
        jwk
    }
}

#[derive(Clone)]
pub(crate) struct Issuer {
    pub(crate) url: String,
    /// `None` while it is down.
    pub(crate) keys: Arc<Mutex<Option<Vec<Value>>>>,
    pub(crate) fetches: Arc<Mutex<u32>>,
}

impl Issuer {
    pub(crate) async fn start(keys: &[&Key]) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let issuer = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            keys: Arc::default(),
            fetches: Arc::default(),
        };
        issuer.publish(keys);
        let at = |path: &str| format!("{}/{path}", issuer.url);
        let (discovery, served) = (
            json!({"issuer": issuer.url, "jwks_uri": at("keys"), "authorization_endpoint": at("authorize"), "token_endpoint": at("token")}),
            issuer.clone(),
        );
        let keys = async move || {
            *served.fetches.lock() += 1;
            served.keys.lock().as_ref().map(|keys| Json(json!({"keys": keys}))).ok_or(StatusCode::SERVICE_UNAVAILABLE)
        };
        let router = Router::new()
            .route("/.well-known/openid-configuration", get(Json(discovery)))
            .route("/keys", get(keys))
            .route("/token", post(redeem));
        tokio::spawn(axum::serve(listener, router).into_future());
        issuer
    }

    pub(crate) fn publish(&self, keys: &[&Key]) {
        *self.keys.lock() = Some(keys.iter().map(|key| key.public()).chain([json!({"kty": "future"})]).collect());
    }

    /// A good token but for `changes`, in which null takes a claim away.
    pub(crate) fn token(&self, key: &Key, changes: Value) -> String {
        let mut claims = json!({"iss": self.url, "aud": "gate", "exp": get_current_timestamp() + 600, "sub": "ann", "org": "acme", "jti": fastrand::u64(..)});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&key.header, &claims, &key.key).unwrap()
    }
}

/// A code is a challenge and a token, parted by `~`. The client is `gate`, with the secret `s3`.
async fn redeem(headers: HeaderMap, Form(form): Form<Value>) -> Result<Json<Value>, StatusCode> {
    let (challenge, token) = form["code"].as_str().unwrap().split_once('~').unwrap();
    let is_met =
        challenge == URL_SAFE_NO_PAD.encode(digest(&SHA256, form["code_verifier"].as_str().unwrap().as_bytes()));
    let is_client = headers["authorization"] == format!("Basic {}", STANDARD.encode("gate:s3"));
    (is_met && is_client).then(|| Json(json!({"id_token": token}))).ok_or(StatusCode::BAD_REQUEST)
}
