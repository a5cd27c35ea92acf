use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    Diagnostics, Route,
    document::{self, Content, Document},
    located::At,
};

/// The beginnings of the paths that an enforcer serves itself.
const RESERVED: [&str; 14] = [
    "/pawlgate.v1.",
    "/grpc.",
    "/mcp",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/models",
    "/oauth/token",
    "/hooks",
    "/healthz",
    "/readyz",
    "/metrics",
    "/.well-known/jwks.json",
    "/.well-known/oauth-protected-resource",
];

pub(super) fn compile(document: &Document, entry: &document::Tool, faults: &mut Diagnostics) -> Option<Box<Route>> {
    let written = entry.route.as_ref()?;
    let path = &written.path;
    if !path.starts_with('/')
        || path.contains(['?', '#'])
        || path.parse::<http::uri::PathAndQuery>().is_err()
        || crate::has_dot_segment(path)
    {
        faults.add(path.place, "a `path` begins with `/`, and has no spaces, `?`, `#` or `..`");
    } else if let Some(own) = RESERVED.into_iter().find(|own| {
        path.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || own.ends_with('.'))
    }) {
        faults.add(path.place, format!("an enforcer serves `{own}` itself"));
    }
    if document.upstreams.get(&written.upstream).is_some_and(|upstream| upstream.http.get().is_none()) {
        faults.add(written.upstream.place, "a route's upstream has `http`");
    }
    let Content { max_depth, max_result_tokens, on_oversize, redact, boundary, .. } = &entry.content;
    for place in [max_depth.place(), max_result_tokens.place(), on_oversize.place(), redact.place(), boundary.place()]
        .into_iter()
        .flatten()
    {
        faults.add(place, "a route's `content` takes only `on_injection` and `block_patterns`");
    }
    if let Some(empty) = written.allow_from.get().filter(|list| list.is_empty()) {
        faults.add(empty.place, "an empty list lets nobody in; leave the key out to let all in");
    }

    let mut networks = |list: &[At<String>]| {
        let parse = |text: &str| text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        Vec::from_iter(list.iter().filter_map(|text| {
            faults.ok(text.place, parse(text).map_err(|_| "write an address, or a network such as `10.0.0.0/8`".into()))
        }))
    };
    let (allow_from, proxies) =
        (networks(written.allow_from.get().map_or(&[], |list| list)), networks(&written.proxies));
    let max_body = written.max_body.get().and_then(|size| {
        faults.ok(
            size.place,
            size.parse::<bytesize::ByteSize>().map_err(|_| "write a size such as `64KiB` or `4MiB`".into()),
        )
    });
    let header = |name: &At<String>| match http::HeaderName::try_from(name.as_str()) {
        Ok(own)
            if own == "authorization"
                || own == "x-conversation-id"
                || own == "x-forwarded-for"
                || own.as_str().starts_with("pawlgate-") =>
        {
            Err(format!("Pawlgate sets `{own}` itself"))
        }
        other => other.map_err(|_| format!("`{}` cannot be the name of a header", name.value)),
    };
    Some(Box::new(Route {
        agent: written.agent.value().unwrap_or_else(|| written.upstream.value.clone()),
        max_body: max_body.map_or(1 << 20, |size| size.0 as usize),
        pass_headers: written.pass_headers.iter().filter_map(|name| faults.ok(name.place, header(name))).collect(),
        allow_from,
        proxies,
    }))
}
