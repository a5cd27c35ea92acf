use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use identity::{Caller, Keyring, STATEMENT_SECONDS, unix_seconds};
use policy::{Endpoint, SecretText};
use quick_cache::sync::Cache;

use crate::Secrets;

const STATEMENT: HeaderName = HeaderName::from_static("pawlgate-caller");
const CACHED_CALLERS: usize = 32_768;
/// Headers are made again after this long, which is also how a changed secret file takes effect.
const KEEP_SECONDS: u64 = STATEMENT_SECONDS / 3;

/// The headers that one upstream gets, cached for each caller's token.
pub(crate) struct Credentials {
    pub(crate) written: policy::Upstream,
    /// Its URL, with any secret in it. Empty for a command.
    pub(crate) address: String,
    is_personal: bool,
    keys: Arc<Keyring>,
    secrets: Arc<Secrets>,
    cache: Cache<[u8; 32], (u64, Arc<HeaderMap>)>,
}

impl Credentials {
    pub(crate) fn new(written: &policy::Upstream, address: String, keys: Arc<Keyring>, secrets: Arc<Secrets>) -> Self {
        Self {
            written: written.clone(),
            address,
            is_personal: written.texts().iter().any(|text| text.depends_on_caller()),
            keys,
            secrets,
            cache: Cache::new(CACHED_CALLERS),
        }
    }

    /// `path` may have a query, and so may the upstream's own URL.
    pub(crate) fn url(&self, path: &str) -> Result<Uri, engine::Failure> {
        let (base, own_query) = self.address.split_once('?').unwrap_or((&self.address, ""));
        let mark = match path.contains('?') {
            _ if own_query.is_empty() => "",
            true => "&",
            false => "?",
        };
        // Anthropic's base URL is written without the version, and OpenAI's with it.
        let base = base.trim_end_matches('/');
        let version = if matches!(self.written.endpoint, Endpoint::Model(policy::Provider::Anthropic, _))
            && !base.ends_with("/v1")
        {
            "/v1"
        } else {
            ""
        };
        [base, version, path, mark, own_query]
            .concat()
            .parse()
            .map_err(|_| engine::Failure::rejected("the request's URL is too long"))
    }

    pub(crate) fn depend_on_caller(&self) -> bool {
        self.is_personal
    }

    /// The secrets that are `caller`'s own.
    pub(crate) fn own_secrets(&self, caller: &Caller) -> Vec<String> {
        let mut values = Vec::new();
        for text in if self.is_personal { self.written.texts() } else { Vec::new() }
            .into_iter()
            .filter(|text| text.depends_on_caller())
        {
            text.resolve(Some(caller), |name| self.secrets.lookup(name).inspect(|value| values.push(value.clone())))
                .ok();
        }
        values
    }

    pub(crate) fn resolve(&self, text: &SecretText, caller: &Caller) -> Result<String, String> {
        text.resolve(Some(caller), |name| self.secrets.lookup(name))
    }

    /// Every secret that a process of `caller` is given.
    pub(crate) fn all_secrets(&self, caller: &Caller) -> Vec<String> {
        let mut values = self.own_secrets(caller);
        check(&self.written, &self.secrets, &mut values).ok();
        values
    }

    pub(crate) fn headers(&self, caller: &Caller) -> Result<Arc<HeaderMap>, String> {
        let now = unix_seconds();
        if let Some((_, headers)) = self.cache.get(&caller.fingerprint).filter(|&(until, _)| now < until) {
            return Ok(headers);
        }
        let mut headers = HeaderMap::new();
        for (name, text) in &self.written.headers {
            headers.append(name, header_value(name, self.resolve(text, caller)?)?);
        }
        // Who the users are is no business of a model's provider.
        if !matches!(self.written.endpoint, Endpoint::Model(..)) {
            let statement = self.keys.statement(caller, &self.written.name).map_err(|error| error.to_string())?;
            headers.insert(STATEMENT, header_value(&STATEMENT, statement)?);
        }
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
pub(crate) fn check(written: &policy::Upstream, secrets: &Secrets, values: &mut Vec<String>) -> Result<String, String> {
    let mut resolve =
        |text: &SecretText| text.resolve(None, |name| secrets.lookup(name).inspect(|value| values.push(value.clone())));
    let url = match &written.endpoint {
        Endpoint::Mcp(url) | Endpoint::Http(url) | Endpoint::Postgres(url) | Endpoint::Model(_, url) => resolve(url)?,
        Endpoint::Command(_) => written
            .texts()
            .into_iter()
            .filter(|text| !text.depends_on_caller())
            .try_for_each(|text| resolve(text).map(drop))
            .map(|()| String::new())?,
    };
    for (name, text) in written.headers.iter().filter(|(_, text)| !text.depends_on_caller()) {
        header_value(name, resolve(text)?)?;
    }
    let written_out = written.headers.iter().filter(|(name, _)| content::is_secret_name(name.as_str()));
    values.extend(written_out.filter_map(|(_, text)| text.plain()?.split_whitespace().last()).map(String::from));
    let is_http = url.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    if matches!(written.endpoint, Endpoint::Mcp(_) | Endpoint::Http(_) | Endpoint::Model(..)) && !is_http {
        Err("it has no `http://` or `https://` URL".into())
    } else {
        Ok(url)
    }
}
