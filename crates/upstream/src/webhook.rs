//! Notices in the formats of chat bots, and as signed JSON.

use std::{sync::Arc, time::Duration};

use api::Notice;
use aws_lc_rs::{digest, hmac};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderValue, Method, header};
use identity::{Keyring, unix_seconds};
use policy::{Format, SecretText};
use serde_json::{Value, json};
use url::Url;

use crate::{Secrets, http::Http};

const TIMEOUT: Duration = Duration::from_secs(5);
/// In characters, of each text that a caller chose.
const LONGEST_QUOTE: usize = 500;

pub(crate) struct Endpoint {
    pub(crate) id: String,
    format: Format,
    url: Url,
    secret: Option<String>,
}

pub(crate) struct Webhook {
    pub(crate) endpoint: Endpoint,
    pub(crate) keys: Arc<Keyring>,
    pub(crate) http: Http,
}

/// Adds the secrets that it finds to `values`.
pub(crate) fn resolve(
    written: &policy::Webhook,
    secrets: &Secrets,
    values: &mut Vec<String>,
) -> Result<Endpoint, String> {
    let mut resolve = |text: &SecretText| {
        let found = text.resolve(None, |name| secrets.lookup(name).inspect(|value| values.push(value.clone())));
        found.map_err(|error| format!("`approvals.notify`: {error}"))
    };
    let url = Url::parse(&resolve(&written.url)?).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("`approvals.notify`: `url` does not give an `http://` or `https://` URL")?;
    let id = format!("{:.32}", blake3::hash(format!("{:?} {url}", written.format).as_bytes()).to_hex());
    Ok(Endpoint { id, format: written.format, url, secret: written.secret.as_ref().map(resolve).transpose()? })
}

impl Webhook {
    /// Returns its id once it has the notice.
    pub(crate) async fn send(&self, notice: &Notice) -> Result<String, String> {
        let sent =
            tokio::time::timeout(TIMEOUT, self.post(notice)).await.unwrap_or_else(|_| Err("no answer in time".into()));
        sent.map(|()| self.endpoint.id.clone())
            .map_err(|error| format!("the {:?} webhook: {error}", self.endpoint.format))
    }

    async fn post(&self, notice: &Notice) -> Result<(), String> {
        let Endpoint { format, url, secret, .. } = &self.endpoint;
        let (mut url, mut headers, text, now) = (url.clone(), HeaderMap::new(), words(notice), unix_seconds());
        let sign = |key: &str, text: &str| {
            STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), text.as_bytes()))
        };
        let body = match (format, secret) {
            (Format::Slack, _) => json!({"text": text.replace('&', "&amp;"), "mrkdwn": false, "unfurl_links": false}),
            (Format::Feishu, None) => json!({"msg_type": "text", "content": {"text": text}}),
            (Format::Feishu, Some(secret)) => {
                let sign = sign(&format!("{now}\n{secret}"), "");
                json!({"msg_type": "text", "content": {"text": text}, "timestamp": now.to_string(), "sign": sign})
            }
            (Format::Dingtalk, _) => {
                if let Some(secret) = secret {
                    let time = (now * 1000).to_string();
                    url.query_pairs_mut()
                        .append_pair("timestamp", &time)
                        .append_pair("sign", &sign(secret, &format!("{time}\n{secret}")));
                }
                json!({"msgtype": "text", "text": {"content": text}})
            }
            (Format::Json, _) => {
                let Notice { id, policy, kind, at_us, text, approval, link, .. } = notice;
                json!({"id": id, "policy": policy, "kind": kind, "at_us": at_us, "text": text, "approval": approval, "link": link})
            }
        };
        let body = body.to_string();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if *format == Format::Json {
            let hash: String = digest::digest(&digest::SHA256, body.as_bytes())
                .as_ref()
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect();
            let signature = self.keys.vouch(&hash).map_err(|error| error.to_string())?;
            headers.extend(
                signature.try_into().map(|value| (header::HeaderName::from_static("pawlgate-signature"), value)),
            );
        }
        let url = url.as_str().parse().map_err(|_| "its URL cannot be used")?;
        let response =
            self.http.send(Method::POST, &url, headers, body.into()).await.map_err(|failure| failure.detail)?;
        let (status, body) = (response.status(), response.into_body().whole().await.unwrap_or_default());
        // These two answer 200 to what they refuse.
        let field = match format {
            Format::Feishu => "/code",
            Format::Dingtalk => "/errcode",
            Format::Slack | Format::Json => "",
        };
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        match answer.pointer(field).and_then(Value::as_i64).filter(|&code| !field.is_empty() && code != 0) {
            _ if !status.is_success() => Err(format!("HTTP {status}")),
            Some(code) => Err(format!("its error {code}")),
            None => Ok(()),
        }
    }
}

fn words(notice: &Notice) -> String {
    let Some(approval) = &notice.approval else {
        return format!("Pawlgate alert: {}\nPolicy: {}\n{}", inert(&notice.text), inert(&notice.policy), notice.link);
    };
    let lines = [
        ("Pawlgate approval needed", &approval.tool),
        ("User", &format!("{} of {}", approval.user, approval.tenant)),
        ("Agent", &approval.agent),
        ("Arguments", &approval.arguments),
        ("The model's reason", &approval.reason),
        ("Why", &approval.why.join("; ")),
        ("Waiting for", &approval.waiting_for.join(", ")),
    ];
    let lines = lines.into_iter().filter(|(_, text)| !text.is_empty());
    let lines: String = lines.map(|(label, text)| format!("{label}: {}\n", inert(text))).collect();
    format!("{lines}pawlgate approvals show {}\n{}", approval.id, notice.link)
}

/// Chat services find mentions and links even in plain text, so look-alikes stand in for what makes them.
fn inert(text: &str) -> String {
    let following = text.chars().skip(1).chain([' ']);
    let swapped = text.chars().zip(following).map(|pair| match pair {
        ('<', _) => '＜',
        ('>', _) => '＞',
        ('@', _) => '＠',
        (':', '/') => '：',
        (']', '(') => '］',
        ('*', _) => '∗',
        ('.', next) if next.is_alphabetic() => '․',
        ('\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}', _) => ' ',
        (char, _) if char.is_control() => ' ',
        (char, _) => char,
    });
    let cut = if text.chars().nth(LONGEST_QUOTE).is_some() {
        "… (cut: read the whole request before you decide)"
    } else {
        ""
    };
    swapped.take(LONGEST_QUOTE).chain(cut.chars()).collect()
}
