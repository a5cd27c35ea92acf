use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use identity::{Caller, Keyring, STATEMENT_SECONDS, unix_seconds};
use policy::SecretText;
use quick_cache::sync::Cache;

use crate::Secrets;

const STATEMENT: HeaderName = HeaderName::from_static("pawlgate-caller");
const CACHED_CALLERS: usize = 32_768;
/// Headers are made again after this long, which is also how a changed secret file takes effect.
const KEEP_SECONDS: u64 = STATEMENT_SECONDS / 3;

/// The headers that one upstream gets, cached for each caller's token.
pub(crate) struct Credentials {
    pub(crate) written: policy::Upstream,
    keys: Arc<Keyring>,
    secrets: Arc<Secrets>,
    cache: Cache<[u8; 32], (u64, Arc<HeaderMap>)>,
}

impl Credentials {
    pub(crate) fn new(written: &policy::Upstream, keys: Arc<Keyring>, secrets: Arc<Secrets>) -> Self {
        Self { written: written.clone(), keys, secrets, cache: Cache::new(CACHED_CALLERS) }
    }

    pub(crate) fn depend_on_caller(&self) -> bool {
        self.written.headers.iter().any(|(_, value)| value.depends_on_caller())
    }

    /// The secrets that are `caller`'s own.
    pub(crate) fn own_secrets(&self, caller: &Caller) -> Vec<String> {
        let names = self.written.headers.iter().filter(|(_, text)| text.depends_on_caller()).map(|(name, _)| name);
        let values = names.filter_map(|name| {
            Some(self.headers(caller).ok()?.get(name)?.to_str().ok()?.split_whitespace().last()?.into())
        });
        values.collect()
    }

    pub(crate) fn headers(&self, caller: &Caller) -> Result<Arc<HeaderMap>, String> {
        let now = unix_seconds();
        if let Some((_, headers)) = self.cache.get(&caller.fingerprint).filter(|&(until, _)| now < until) {
            return Ok(headers);
        }
        let mut headers = HeaderMap::new();
        for (name, text) in &self.written.headers {
            headers.append(name, header_value(name, text.resolve(Some(caller), |name| self.secrets.lookup(name))?)?);
        }
        let statement = self.keys.statement(caller, &self.written.name).map_err(|error| error.to_string())?;
        headers.insert(STATEMENT, header_value(&STATEMENT, statement)?);
        let headers = Arc::new(headers);
        self.cache.insert(caller.fingerprint, (caller.expires.min(now + KEEP_SECONDS), Arc::clone(&headers)));
        Ok(headers)
    }
}

fn header_value(name: &HeaderName, text: String) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::try_from(text)
        .map_err(|_| format!("the secret in `{name}` holds a line break or a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Resolves all that is the same for every caller, adds the secrets to `values`, and returns the URL.
pub(crate) fn check(written: &policy::Upstream, secrets: &Secrets, values: &mut Vec<String>) -> Result<Uri, String> {
    let mut resolve =
        |text: &SecretText| text.resolve(None, |name| secrets.lookup(name).inspect(|value| values.push(value.clone())));
    let url = resolve(&written.mcp)?;
    for (name, text) in written.headers.iter().filter(|(_, text)| !text.depends_on_caller()) {
        header_value(name, resolve(text)?)?;
    }
    let written_out = written.headers.iter().filter(|(name, _)| content::is_secret_name(name.as_str()));
    values.extend(written_out.filter_map(|(_, text)| text.plain()?.split_whitespace().last()).map(String::from));
    let url = url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or_else(|| "`mcp` does not give an `http://` or `https://` URL".into())
}
