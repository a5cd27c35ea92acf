//! Tools are listed from their pins. Prompts and resources can differ from user to user, so their upstreams are asked each time.

use std::time::Duration;

use content::json::{self, Object};
use engine::{Call, Door};
use futures_util::future::join_all;
use policy::{Kind, Tool, Upstream};
use serde_json::value::RawValue;
use upstream::mcp::{List, Request};

use super::{Context, PRIVATE, call::conversation, error::Error};
use crate::Live;

/// A slower upstream is left out.
const PATIENCE: Duration = Duration::from_secs(5);

/// All in one page, since not every client asks for a second.
pub(super) async fn list(context: &Context, request: &Request<'_>, list: List) -> Result<String, Error> {
    if request.params.string("cursor").is_some_and(|cursor| !cursor.is_empty()) {
        return Err(Error::invalid("this list has one page, and gave no such `cursor`"));
    }
    let conversation = conversation(&context.headers, request);
    let asking = Call {
        conversation: conversation.as_deref(),
        ..Call::new(&context.caller, &context.address, Door::Mcp, "", "")
    };
    let items = if list == List::TOOLS {
        tools(context, &*context.gateway.active.ready_for(&context.live, &asking).await)
    } else {
        let live = context.live.of(&asking);
        join_all(live.revision.policy.upstreams.iter().map(|upstream| offered(context, live, upstream, list, request)))
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect::<Vec<_>>()
            .join(",")
    };
    Ok(format!(
        r#"{{{}"{}":[{items}]}}"#,
        if request.is_modern { [PRIVATE, ","].concat() } else { String::new() },
        list.1
    ))
}

pub(super) fn tools(Context { gateway, caller, address, .. }: &Context, live: &Live) -> String {
    live.revision.tools_for(caller, address, |name| gateway.engine.is_halted(caller, name)).join(",")
}

/// Those that the caller may use.
pub(super) fn entries<'a>(context: &'a Context, live: &'a Live, kind: Kind) -> impl Iterator<Item = &'a Tool> {
    live.revision.policy.tools().iter().filter(move |tool| {
        tool.kind == kind && live.revision.shows(&context.caller, &context.address, &tool.name, tool)
    })
}

/// The entry of a prompt or a resource, if it is `upstream`'s and the caller may use it.
pub(super) fn entry<'a>(context: &Context, live: &'a Live, kind: Kind, name: &str, upstream: &str) -> Option<&'a Tool> {
    let (policy, full) = (&live.revision.policy, [kind.prefix(), name].concat());
    let entry = if kind == Kind::Resource { policy.resource(name) } else { policy.tool(&full) }?;
    let called = if kind == Kind::Resource { &entry.name } else { &full };
    (entry.upstream.as_deref() == Some(upstream)
        && live.revision.shows(&context.caller, &context.address, called, entry))
    .then_some(entry)
}

async fn offered(
    context: &Context,
    live: &Live,
    upstream: &Upstream,
    list: List,
    request: &Request<'_>,
) -> Option<Vec<String>> {
    let (kind, key, prefix) = match list {
        List::PROMPTS => (Kind::Prompt, "name", upstream.prefix.as_str()),
        List::RESOURCES => (Kind::Resource, "uri", ""),
        _ => (Kind::Resource, "uriTemplate", ""),
    };
    entries(context, live, kind).find(|entry| entry.upstream.as_ref() == Some(&upstream.name))?;
    let listed = tokio::time::timeout(
        PATIENCE,
        live.upstreams.get(&upstream.name)?.list(&context.caller, list, request.abilities),
    )
    .await;
    let listed = listed
        .ok()?
        .inspect_err(|failure| {
            tracing::debug!(
                "cannot list the {} of `{}`: {}",
                list.1,
                upstream.name,
                live.revision.masker.text(&failure.detail)
            )
        })
        .ok()?;
    let own = live.upstreams.own_secrets(&upstream.name, &context.caller);
    let show = |item: &RawValue| {
        let mut item = Object::parse(item.get()).ok()?;
        let name = [prefix, &item.string(key)?].concat();
        let entry = entry(context, live, kind, &name, &upstream.name)?;
        if !prefix.is_empty() {
            item.set(key, json::quote(&name));
        }
        Some(live.revision.clean_aside([entry], &own, &item.text()).unwrap_or_else(|| item.text().into_owned()))
    };
    Some(serde_json::from_str::<Vec<&RawValue>>(&listed).ok()?.into_iter().filter_map(show).collect())
}
