//! Tools that are one HTTP request.

use base64::{Engine, engine::general_purpose::STANDARD};
use encoding_rs::Encoding;
use engine::{Failure, Reach, Target};
use http::{HeaderMap, HeaderValue, Method, header};
use serde_json::{Value, json};

use crate::{credentials::Credentials, http::Http, mcp::wire};

pub(crate) struct Api(pub(crate) Http);

impl Api {
    /// Returns an MCP result.
    pub(crate) async fn call(
        &self,
        credentials: &Credentials,
        target: &Target<'_>,
        (method, path): (&Method, &str),
        body: Option<Value>,
    ) -> Result<Value, Failure> {
        let url = credentials.url(path)?;
        let mut headers = HeaderMap::clone(&*credentials.headers(target.caller).map_err(Failure::rejected)?);
        headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("application/json, */*;q=0.5"));
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static("pawlgate"));
        if body.is_some() {
            headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }
        wire::set_call_headers(&mut headers, target);
        let (head, body) = self
            .0
            .send(method.clone(), &url, headers, body.map(|body| body.to_string().into()).unwrap_or_default())
            .await?
            .into_parts();
        let failed = |reach| Err(Failure { reach, detail: format!("HTTP {}", head.status) });
        let kind = head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let charset = kind.split(';').find_map(|part| {
            Encoding::for_label(part.trim().to_lowercase().strip_prefix("charset=")?.trim_matches('"').as_bytes())
        });
        let body = body.whole().await?;
        let decode = |body| charset.unwrap_or(encoding_rs::UTF_8).decode(body);
        let block = match (head.status.as_u16(), &*body) {
            (429 | 500.., _) => return failed(crate::reach(head.status)),
            // That is about Pawlgate's credentials, and not the model's business.
            (401 | 407, _) => return failed(Reach::Rejected),
            (300..=399, _) => {
                json!({"type": "text", "text": format!("HTTP {}. Redirects are not followed.", head.status)})
            }
            (..300, body) if kind.starts_with("image/") => {
                json!({"type": "image", "mimeType": kind, "data": STANDARD.encode(body)})
            }
            (..300, body) if !body.is_empty() => match decode(body) {
                (text, _, false) => json!({"type": "text", "text": text}),
                _ => {
                    json!({"type": "resource", "resource": {"uri": "pawlgate:result", "mimeType": kind, "blob": STANDARD.encode(body)}})
                }
            },
            (_, body) => {
                json!({"type": "text", "text": format!("HTTP {}\n{}", head.status, decode(body).0).trim_end()})
            }
        };
        Ok(json!({"content": [block], "isError": !head.status.is_success()}))
    }
}

impl crate::Upstreams {
    /// Sends a request to an agent or a model, with the upstream's own headers in place of any of the same names.
    pub async fn relay(
        &self,
        upstream: &str,
        caller: &identity::Caller,
        (method, path): (Method, &str),
        mut headers: HeaderMap,
        body: bytes::Bytes,
    ) -> Result<http::Response<crate::Body>, Failure> {
        let Some((credentials, crate::Service::Api(api))) = self.services.get(upstream) else {
            return Err(Failure::rejected("the policy has no such upstream"));
        };
        headers.extend(HeaderMap::clone(&*credentials.headers(caller).map_err(Failure::rejected)?));
        api.0.send(method, &credentials.url(path)?, headers, body).await
    }
}
