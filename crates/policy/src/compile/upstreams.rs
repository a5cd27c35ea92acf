use std::time::Duration;

use http::{HeaderName, HeaderValue};
use url::Url;

use crate::{
    Command, Diagnostics, Endpoint, Provider, Sandbox, SecretText, Upstream,
    document::{self, Named, Names},
    located::{At, Maybe},
};

/// Headers that the transport depends on.
const RESERVED: [&str; 6] =
    ["accept-encoding", "connection", "content-length", "idempotency-key", "pawlgate-caller", "transfer-encoding"];

pub(super) fn compile(written: &Named<document::Upstream>, faults: &mut Diagnostics) -> Vec<Upstream> {
    written.iter().filter_map(|(name, upstream)| compile_one(name, upstream, faults)).collect()
}

fn compile_one(name: &At<String>, written: &document::Upstream, faults: &mut Diagnostics) -> Option<Upstream> {
    super::check_name(name, "upstream", faults);
    let document::Upstream { mcp, http, postgres, openai, anthropic, .. } = written;
    if [mcp, http, postgres, openai, anthropic]
        .iter()
        .filter_map(|url| url.place())
        .chain(written.command.place())
        .count()
        != 1
    {
        faults.add(
            name.place,
            "an upstream has exactly one of `mcp`, `command`, `http`, `postgres`, `openai` and `anthropic`",
        );
        return None;
    }
    let mut web = |text: &Maybe<String>| text.get().and_then(|text| faults.ok(text.place, url(text)));
    let model = web(openai)
        .map(|url| Endpoint::Model(Provider::OpenAi, url))
        .or(web(anthropic).map(|url| Endpoint::Model(Provider::Anthropic, url)));
    let endpoint = web(mcp).map(Endpoint::Mcp).or(web(http).map(Endpoint::Http)).or(model);
    let endpoint =
        endpoint.or_else(|| written.command.get().map(|words| Endpoint::Command(command(words, written, faults))));
    let endpoint = endpoint
        .or_else(|| postgres.get().and_then(|url| faults.ok(url.place, database(url))).map(Endpoint::Postgres))?;
    let (is_command, is_mcp) = (matches!(endpoint, Endpoint::Command(_)), matches!(endpoint, Endpoint::Mcp(_)));
    let for_commands = [
        written.env.place(),
        written.cwd.place(),
        written.sandbox.place(),
        written.max_processes.place(),
        written.idle.place(),
    ];
    for (fits, places, kinds) in [
        (is_command, for_commands.as_slice(), "`command`"),
        (is_command || is_mcp, &[written.prefix.place(), written.pin.place()], "`mcp` or `command`"),
        (
            is_mcp || matches!(endpoint, Endpoint::Http(_) | Endpoint::Model(..)),
            &[written.headers.place()],
            "`mcp`, `http`, `openai` or `anthropic`",
        ),
    ] {
        places
            .iter()
            .flatten()
            .filter(|_| !fits)
            .for_each(|&place| faults.add(place, format!("this is for an upstream that has {kinds}")));
    }
    written.prefix.get().into_iter().for_each(|prefix| super::check_name(prefix, "prefix", faults));
    let headers = written.headers.get().into_iter().flat_map(|headers| headers.iter());
    let headers = headers.filter_map(|(name, value)| {
        faults
            .ok(name.place, header_name(name, written.http.get().is_some()))
            .zip(faults.ok(value.place, header_value(value)))
    });
    Some(Upstream {
        name: name.value.clone(),
        endpoint,
        headers: headers.collect(),
        prefix: written.prefix.value().unwrap_or_default(),
        is_pinned: written.pin.value().unwrap_or(true),
    })
}

fn command(words: &At<Names>, written: &document::Upstream, faults: &mut Diagnostics) -> Command {
    if words.is_empty() {
        faults.add(words.place, "name the program, then its arguments, such as `[uvx, mcp-server-git]`");
    }
    if let Some(zero) = written.max_processes.get().filter(|max| max.value == 0) {
        faults.add(zero.place, "`max_processes` is at least 1");
    }
    let sandbox = written.sandbox.get().map_or(Some(Sandbox::default()), |sandbox| match &sandbox.0 {
        named if named.name.as_deref() == Some("none") => None,
        named if named.name.is_some() => {
            faults.ok(sandbox.place, Err("write `none`, or `{read, write, network}`".into()))
        }
        it => Some(Sandbox {
            read: it.read.iter().map(Into::into).collect(),
            write: it.write.iter().map(Into::into).collect(),
            network: it.network,
        }),
    });
    let mut text = |text: &At<String>| faults.ok(text.place, SecretText::parse(text));
    Command {
        words: words.iter().filter_map(&mut text).collect(),
        env: written
            .env
            .get()
            .into_iter()
            .flat_map(|env| env.iter())
            .filter_map(|(name, value)| Some((name.value.clone(), text(value)?)))
            .collect(),
        cwd: written.cwd.value().map(Into::into),
        sandbox,
        max_processes: written.max_processes.value().unwrap_or(32) as usize,
        idle: super::duration_or(&written.idle, Duration::from_secs(600), faults),
    }
}

fn database(text: &str) -> Result<SecretText, String> {
    let url = SecretText::parse(text)?;
    match url.plain().map(Url::parse) {
        _ if url.depends_on_caller() => {
            Err("a database's URL is the same for all callers; bind `:caller.user` in the `sql`".into())
        }
        Some(Ok(plain)) if plain.password().is_some() => {
            Err("a policy is stored and shown; write the URL, or its password, as `${secret:name}`".into())
        }
        Some(Ok(plain)) if matches!(plain.scheme(), "postgres" | "postgresql") => Ok(url),
        Some(_) => Err("this is not a `postgres://` URL".into()),
        None => Ok(url),
    }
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

fn header_name(name: &str, has_own_types: bool) -> Result<HeaderName, String> {
    match HeaderName::try_from(name) {
        Ok(own)
            if RESERVED.contains(&own.as_str())
                || own.as_str().starts_with("mcp-")
                || !has_own_types && (own == "accept" || own == "content-type") =>
        {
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
