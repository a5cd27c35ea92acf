use http::{HeaderName, HeaderValue};
use url::Url;

use crate::{Diagnostics, SecretText, Upstream, document, document::Named};

/// Headers that the transport depends on.
const RESERVED: [&str; 8] = [
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "idempotency-key",
    "pawlgate-caller",
    "transfer-encoding",
];

pub(super) fn compile(written: &Named<document::Upstream>, faults: &mut Diagnostics) -> Vec<Upstream> {
    let mut upstreams = Vec::new();
    for (name, upstream) in written {
        super::check_name(name, "upstream", faults);
        let headers = upstream.headers.iter().filter_map(|(name, value)| {
            faults.ok(name.place, header_name(name)).zip(faults.ok(value.place, header_value(value)))
        });
        let headers = headers.collect();
        upstreams.extend(faults.ok(upstream.mcp.place, url(&upstream.mcp)).map(|mcp| Upstream {
            name: name.value.clone(),
            mcp,
            headers,
        }));
    }
    upstreams
}

pub(super) fn url(text: &str) -> Result<SecretText, String> {
    let url = SecretText::parse(text)?;
    if url.depends_on_caller() {
        return Err("an upstream's URL is the same for all callers; put a caller's secret in a header".into());
    }
    match url.plain().map(Url::parse) {
        Some(Ok(plain)) if !plain.username().is_empty() => {
            Err("put credentials in `headers`, as `${secret:name}`, not in the URL".into())
        }
        Some(Ok(plain)) if matches!(plain.scheme(), "http" | "https") => Ok(url),
        Some(_) => Err(format!("`{text}` is not an `http://` or `https://` URL")),
        None => Ok(url),
    }
}

fn header_name(name: &str) -> Result<HeaderName, String> {
    match HeaderName::try_from(name) {
        Ok(own) if RESERVED.contains(&own.as_str()) || own.as_str().starts_with("mcp-") => {
            Err(format!("Pawlgate sets `{name}` itself"))
        }
        Ok(name) => Ok(name),
        Err(_) => Err(format!("`{name}` cannot be the name of a header")),
    }
}

fn header_value(text: &str) -> Result<SecretText, String> {
    HeaderValue::try_from(text).map_err(|_| "a header cannot hold line breaks or control characters")?;
    let value = SecretText::parse(text)?;
    if value.plain().is_some_and(|plain| plain.contains("{caller.") || plain.contains("{args.")) {
        return Err("a header is not a template; the upstream learns who is calling from `Pawlgate-Caller`".into());
    }
    Ok(value)
}
