//! Under which names the node is reached, by which web pages, and where a client without a token is sent for one.

use axum::body::Body;
use http::{HeaderValue, Response, StatusCode, header, request::Parts, uri::Authority};
use serde_json::json;
use url::Url;

use crate::{Gateway, json_response};

#[derive(Default)]
pub struct Exposure {
    /// As clients reach `/mcp`.
    pub url: Option<Url>,
    /// The names besides loopback and that of `url`. `None` takes any.
    pub hosts: Option<Vec<String>>,
    /// Besides those on loopback.
    pub origins: Vec<String>,
    pub has_tls: bool,
}

impl Exposure {
    pub const METADATA: &str = "/.well-known/oauth-protected-resource";

    /// A web page could otherwise reach a loopback port through a name of its own. Returns the origin of a page that may read the answer.
    pub(crate) fn check(&self, head: &Parts) -> Result<Option<HeaderValue>, &'static str> {
        let is_known = |hosts: &[String], authority: Authority| {
            let host = authority.host();
            is_loopback(host)
                || hosts
                    .iter()
                    .map(String::as_str)
                    .chain(self.url.as_ref().and_then(Url::host_str))
                    .any(|known| known.eq_ignore_ascii_case(host))
        };
        if self.hosts.as_ref().is_some_and(|hosts| !authority(head).is_some_and(|authority| is_known(hosts, authority)))
        {
            return Err("this `Host` is not served; the enforcer's --allowed-host adds one");
        }
        let Some(origin) = head.headers.get(header::ORIGIN) else { return Ok(None) };
        match origin.to_str().unwrap_or_default() {
            text if self.origins.iter().any(|known| known.trim_end_matches('/').eq_ignore_ascii_case(text)) => {
                Ok(Some(origin.clone()))
            }
            text if Url::parse(text).is_ok_and(|url| identity::is_loopback(&url)) => Ok(None),
            _ => Err("requests from web pages on other hosts are not served; the enforcer's --allowed-origin adds one"),
        }
    }

    pub(crate) fn challenge(&self, head: &Parts, has_token: bool) -> Option<HeaderValue> {
        let (url, error) = (self.resource(head)?, if has_token { r#"error="invalid_token", "# } else { "" });
        format!(
            r#"Bearer {error}resource_metadata="{}{}{}""#,
            url.origin().ascii_serialization(),
            Self::METADATA,
            url.path()
        )
        .try_into()
        .ok()
    }

    fn resource(&self, head: &Parts) -> Option<Url> {
        self.url.clone().or_else(|| {
            let authority = authority(head)?;
            format!("http{}://{authority}/mcp", if self.has_tls || !is_loopback(authority.host()) { "s" } else { "" })
                .parse()
                .ok()
        })
    }
}

impl Gateway {
    /// RFC 9728.
    pub fn resource_metadata(&self, head: &Parts) -> Response<Body> {
        let (Ok(_), Some(resource)) = (self.exposure.check(head), self.exposure.resource(head)) else {
            return json_response(StatusCode::FORBIDDEN, "{}");
        };
        let Some(live) = self.active.live() else { return json_response(StatusCode::SERVICE_UNAVAILABLE, "{}") };
        let servers = Vec::from_iter(live.revision.policy.identity.trust.issuers.iter().map(|issuer| &issuer.url));
        let metadata = json!({"resource": resource.as_str(), "resource_name": "Pawlgate", "authorization_servers": servers, "bearer_methods_supported": ["header"]});
        let mut response = json_response(StatusCode::OK, metadata.to_string());
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        response
    }
}

fn authority(head: &Parts) -> Option<Authority> {
    head.uri.authority().cloned().or_else(|| head.headers.get(header::HOST)?.as_bytes().try_into().ok())
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}
