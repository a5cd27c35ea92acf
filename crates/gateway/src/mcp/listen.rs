//! A stream that waits for news: a legacy client's GET, or `subscriptions/listen`.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use content::json::{self, Object};
use engine::{About, Call, Door};
use http::{HeaderMap, StatusCode};
use policy::Kind;
use serde::{Deserialize, Serialize};
use upstream::mcp::{Request, wire};

use super::{
    Answer, Context,
    error::Error,
    lists,
    news::{self, TOOLS_CHANGED},
    session,
};
use crate::{Client, Live};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A comment is sent after this many looks, so that nothing between takes the stream for dead.
const LOOKS_A_BEAT: u32 = 60;
const MAX_SUBSCRIPTIONS: usize = 100;
const CHANGES: [(Kind, &str); 3] = [
    (Kind::Tool, TOOLS_CHANGED),
    (Kind::Prompt, "notifications/prompts/list_changed"),
    (Kind::Resource, "notifications/resources/list_changed"),
];

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Filter {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    tools_list_changed: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    prompts_list_changed: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    resources_list_changed: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resource_subscriptions: Vec<String>,
}

struct Listener<'a> {
    context: &'a Context,
    conversation: Option<&'a str>,
    /// The request's id and filter. A legacy client hears all.
    modern: Option<(&'a str, Filter)>,
}

pub(super) async fn legacy(context: &Context) -> Result<Answer, Error> {
    let conversation = super::call::conversation(&context.headers, &Request::default());
    Listener { context, conversation: conversation.as_deref(), modern: None }.listen().await
}

pub(super) async fn modern(context: &Context, id: &str, request: &Request<'_>) -> Result<Answer, Error> {
    let filter = serde_json::from_str::<Filter>(request.params.get("notifications").unwrap_or("{}")).ok();
    let filter = filter
        .filter(|filter| filter.resource_subscriptions.len() <= MAX_SUBSCRIPTIONS && context.outlet.takes_stream());
    let filter = filter.ok_or_else(|| {
        Error::invalid(format!(
            "this needs a client that accepts a stream, and `notifications` with at most {MAX_SUBSCRIPTIONS} resources"
        ))
    })?;
    let conversation = super::call::conversation(&context.headers, request);
    Listener { context, conversation: conversation.as_deref(), modern: Some((id, filter)) }.listen().await
}

impl Listener<'_> {
    async fn listen(mut self) -> Result<Answer, Error> {
        let (context, Context { gateway, caller, live, .. }) = (self.context, self.context);
        let _place = gateway
            .engine
            .occupy(caller)
            .map_err(|refusal| Error::http(StatusCode::SERVICE_UNAVAILABLE, refusal.message))?;
        let [mut own, mut common, mut ended] =
            [context.topic(&["news"]), news::topic(live, &["news"]), session::topic(context)]
                .map(|topic| context.mailbox(Some(topic)));
        let (mut live, mut halts, mut ticks, mut looks) =
            (Arc::clone(live), gateway.engine.halts(), tokio::time::interval(LOOK_EVERY), 0u32);
        let mut shown = self.shown(&live);
        self.acknowledge().await;
        while !gateway.is_closing.load(Ordering::Relaxed)
            && identity::unix_seconds() < caller.expires
            && !gateway.engine.is_revoked(caller)
        {
            tokio::select! {
                mail = own.next() => self.pass_on(&live, &mail).unwrap_or_default(),
                mail = common.next() => self.pass_on(&live, &mail).unwrap_or_default(),
                _ = ended.next(), if self.modern.is_none() => break,
                _ = ticks.tick() => {
                    let (Some(latest), latest_halts) = (gateway.active.live(), gateway.engine.halts()) else { break };
                    looks += 1;
                    if !Arc::ptr_eq(&latest, &live) || !Arc::ptr_eq(&latest_halts, &halts) {
                        let before = std::mem::replace(&mut shown, self.shown(&latest));
                        CHANGES.into_iter().zip(before).zip(shown).filter(|((_, was), is)| was != is).for_each(|(((_, method), _), _)| self.tell(method, "{}"));
                        (live, halts) = (latest, latest_halts);
                    } else if looks.is_multiple_of(LOOKS_A_BEAT) {
                        context.outlet.beat();
                    }
                }
            }
        }
        let result = |id| {
            wire::response(
                id,
                "result",
                &format!(r#"{{"resultType":"complete","_meta":{{"{}":{id}}}}}"#, wire::META_SUBSCRIPTION),
            )
        };
        Ok((StatusCode::OK, self.modern.map(|(id, _)| result(id).into()).unwrap_or_default()))
    }

    /// Each subscription passes the pipeline, and only those that do are acknowledged.
    async fn acknowledge(&mut self) {
        let Context { gateway, caller, address, live, outlet, .. } = self.context;
        let Some((_, filter)) = &mut self.modern else { return outlet.beat() };
        let request = Request { method: "resources/subscribe", ..Request::default() };
        for uri in std::mem::take(&mut filter.resource_subscriptions) {
            let arguments = format!(r#"{{"uri":{}}}"#, json::quote(&uri));
            let Some(entry) = live.revision.policy.resource(&uri) else { continue };
            let call = Call {
                conversation: self.conversation,
                about: About { method: request.method, ..About::default() },
                ..Call::new(caller, address, Door::Mcp, &entry.name, &arguments)
            };
            if gateway
                .call(live, &call, Client { request: &request, headers: &HeaderMap::new(), relay: &() })
                .await
                .is_ok_and(|reply| !reply.is_error)
            {
                filter.resource_subscriptions.push(uri);
            }
        }
        let params = format!(r#"{{"notifications":{}}}"#, serde_json::to_string(filter).unwrap_or_default());
        self.tell("notifications/subscriptions/acknowledged", &params);
    }

    /// A hash of what the caller is shown of each kind.
    fn shown(&self, live: &Arc<Live>) -> [blake3::Hash; 3] {
        let Context { caller, address, .. } = self.context;
        let live = live.of(&Call { conversation: self.conversation, ..Call::new(caller, address, Door::Mcp, "", "") });
        CHANGES.map(|(kind, _)| {
            let entries = || {
                lists::entries(self.context, live, kind)
                    .map(|entry| format!("{} {:?}", entry.name, entry.upstream))
                    .collect()
            };
            blake3::hash(if kind == Kind::Tool { lists::tools(self.context, live) } else { entries() }.as_bytes())
        })
    }

    fn pass_on(&self, live: &Live, mail: &str) -> Option<()> {
        let text = news::unwrap(live, mail);
        let (upstream, message) = text.split_once(' ')?;
        let message = Object::parse(message).ok()?;
        let (method, params) = (message.string("method")?, message.get("params").unwrap_or("{}"));
        let uses =
            |kind| lists::entries(self.context, live, kind).any(|entry| entry.upstream.as_deref() == Some(upstream));
        match (&*method, &self.modern) {
            ("notifications/resources/updated", _) => {
                let uri = Object::parse(params).ok()?.string("uri")?;
                lists::entry(self.context, live, Kind::Resource, &uri, upstream)?;
                self.modern
                    .as_ref()
                    .is_none_or(|(_, filter)| filter.resource_subscriptions.iter().any(|wanted| *wanted == uri))
                    .then_some(())?;
                self.tell(&method, &format!(r#"{{"uri":{}}}"#, json::quote(&uri)));
            }
            ("notifications/message" | "notifications/elicitation/complete", None) if uses(Kind::Tool) => {
                session::level(self.context).is_none_or(|level| session::reaches(&message, level)).then_some(())?;
                let tools =
                    live.revision.policy.tools().iter().filter(|tool| tool.upstream.as_deref() == Some(upstream));
                let own = live.upstreams.own_secrets(upstream, &self.context.caller);
                self.tell(&method, live.revision.clean_aside(tools, &own, params).as_deref().unwrap_or(params));
            }
            _ => CHANGES
                .into_iter()
                .filter(|&(kind, own)| own == method && uses(kind))
                .for_each(|(_, method)| self.tell(method, "{}")),
        }
        None
    }

    fn tell(&self, method: &str, params: &str) {
        let mut params = Object::parse(params).unwrap_or_default();
        if let Some((id, filter)) = &self.modern {
            let wanted = [filter.tools_list_changed, filter.prompts_list_changed, filter.resources_list_changed];
            if CHANGES.into_iter().zip(wanted).any(|((_, own), is_wanted)| own == method && !is_wanted) {
                return;
            }
            params.set("_meta", format!(r#"{{"{}":{id}}}"#, wire::META_SUBSCRIPTION));
        }
        self.context.outlet.push(self.context, wire::notification(method, &params.text()).as_bytes());
    }
}
