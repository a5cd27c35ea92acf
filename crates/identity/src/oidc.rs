//! Asking an OIDC issuer: where its endpoints are, and for the token of a person who has logged in there.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use reqwest::{Client, RequestBuilder};
use serde::{Deserialize, de::DeserializeOwned};
use url::{Url, form_urlencoded};

use crate::{Issuer, is_loopback, is_trustworthy_url};

const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DOCUMENT: usize = 1 << 20;

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Deserialize)]
pub(crate) struct Discovery {
    issuer: String,
    pub(crate) jwks_uri: String,
    authorization_endpoint: Option<String>,
    token_endpoint: Option<String>,
}

/// The authorization code flow with PKCE. The client's id is the issuer's `audience`.
pub struct CodeFlow {
    pub issuer: Issuer,
    pub client_secret: Option<String>,
    pub scopes: String,
    pub extra_roots: Vec<u8>,
}

impl Issuer {
    pub(crate) async fn discover(&self, extra_roots: &[u8]) -> Result<Discovery, Failure> {
        let url = format!("{}/.well-known/openid-configuration", self.url.trim_end_matches('/'));
        let found: Discovery = fetch_json(&url, extra_roots, |client, url| client.get(url)).await?;
        if self.is(&found.issuer) {
            Ok(found)
        } else {
            Err(format!("its discovery document is for {}", found.issuer).into())
        }
    }
}

impl CodeFlow {
    /// Returns where to send the browser, and the secret that it must bring back.
    pub async fn begin(&self, redirect_uri: &str) -> Result<(Url, String), Failure> {
        let endpoint = self
            .issuer
            .discover(&self.extra_roots)
            .await?
            .authorization_endpoint
            .ok_or("it has no `authorization_endpoint`")?;
        let mut secret = [0; 32];
        aws_lc_rs::rand::fill(&mut secret).map_err(|_| "the system gives no random numbers")?;
        let secret = URL_SAFE_NO_PAD.encode(secret);
        let query = [
            ("response_type", "code"),
            ("client_id", &self.issuer.audience),
            ("redirect_uri", redirect_uri),
            ("scope", &self.scopes),
            ("state", &state(&secret)),
            ("nonce", &state(&secret)),
            ("code_challenge", &URL_SAFE_NO_PAD.encode(digest(&SHA256, secret.as_bytes()))),
            ("code_challenge_method", "S256"),
        ];
        Ok((Url::parse_with_params(&endpoint, query)?, secret))
    }

    /// Returns the ID token, whose signature is still to be checked.
    pub async fn finish(
        &self,
        redirect_uri: &str,
        secret: &str,
        (code, given_state): (&str, &str),
    ) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Tokens {
            id_token: String,
        }
        if secret.is_empty() || given_state != state(secret) {
            return Err("this login was not begun in this browser, or took too long".into());
        }
        let endpoint =
            self.issuer.discover(&self.extra_roots).await?.token_endpoint.ok_or("it has no `token_endpoint`")?;
        let id = self.issuer.audience.as_str();
        let fields = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", redirect_uri),
            ("client_id", id),
            ("code_verifier", secret),
        ];
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let post = |client: Client, url| {
            let request = client.post(url).header("content-type", "application/x-www-form-urlencoded").body(form);
            let encoded = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
            self.client_secret
                .iter()
                .fold(request, |request, secret| request.basic_auth(encoded(id), Some(encoded(secret))))
        };
        let Tokens { id_token } = fetch_json(&endpoint, &self.extra_roots, post).await?;
        let nonce = crate::Unverified::read(id_token.as_bytes()).and_then(|token| token.caller.names("nonce"));
        if nonce == Some(vec![state(secret)]) { Ok(id_token) } else { Err("its token is for another login".into()) }
    }
}

fn state(secret: &str) -> String {
    blake3::hash(secret.as_bytes()).to_string()
}

pub(crate) async fn fetch_json<T: DeserializeOwned>(
    url: &str,
    extra_roots: &[u8],
    request: impl FnOnce(Client, Url) -> RequestBuilder,
) -> Result<T, Failure> {
    let url = Url::parse(url)?;
    if !is_trustworthy_url(&url) {
        return Err(format!("{url} is not HTTPS").into());
    }
    let builder = Client::builder().timeout(FETCH_TIMEOUT).https_only(url.scheme() == "https");
    let builder = if is_loopback(&url) { builder.no_proxy() } else { builder };
    let roots = reqwest::Certificate::from_pem_bundle(extra_roots)?;
    let builder = if url.scheme() == "https" { builder.tls_certs_merge(roots) } else { builder.tls_certs_only([]) };
    let (mut response, mut body) = (request(builder.build()?, url).send().await?, Vec::new());
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > MAX_DOCUMENT {
            return Err("its answer is larger than 1 MiB".into());
        }
    }
    if !response.status().is_success() {
        return Err(format!(
            "{} answers {}: {:.200}",
            response.url(),
            response.status(),
            String::from_utf8_lossy(&body)
        )
        .into());
    }
    Ok(serde_json::from_slice(&body)?)
}
