//! Agent routes: a reverse proxy in front of the agent itself. The request is read whole, since it is screened; the
//! answer streams.

use std::{borrow::Cow, sync::Arc};

use axum::body::Body;
use content::json;
use engine::{Call, Door, Failure, Status};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header, request::Parts};
use hyper::body::Incoming;
use identity::Caller;
use policy::Provider;

use crate::{CONVERSATION_HEADER, Gateway, fault::Fault, intake, pipe::Pipe};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// Those that concern one connection only.
const HOP: [&str; 11] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "host",
    "content-length",
    "expect",
    "proxy-authenticate",
];
/// The client's headers that an agent gets. Any other could be taken to say who is calling.
const HARMLESS: [&str; 22] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-type",
    "content-language",
    "content-disposition",
    "if-match",
    "if-none-match",
    "if-modified-since",
    "if-unmodified-since",
    "if-range",
    "range",
    "last-event-id",
    "origin",
    "user-agent",
    "idempotency-key",
    "traceparent",
    "tracestate",
    "x-request-id",
    "a2a-version",
    "a2a-extensions",
];

impl Gateway {
    pub fn has_route(&self, path: &str) -> bool {
        self.active.live().is_some_and(|live| live.revision.policy.route(path).is_some())
    }

    pub async fn route(self: Arc<Self>, request: Request<Incoming>, peer: Arc<str>) -> Response<Body> {
        Pipe::respond(Provider::OpenAi, |pipe| async move { self.proxy(request, &peer, &pipe).await }).await
    }

    async fn proxy(&self, request: Request<Incoming>, peer: &str, pipe: &Pipe) -> Result<(), Fault> {
        let ((head, body), live) = (request.into_parts(), self.live()?);
        let missing = || Fault::new(StatusCode::NOT_FOUND, "there is no such route");
        let (entry, route) = live
            .revision
            .policy
            .route(head.uri.path())
            .and_then(|entry| Some((entry, entry.route.as_ref()?)))
            .ok_or_else(missing)?;
        let hops = head
            .headers
            .get_all(FORWARDED_FOR)
            .into_iter()
            .flat_map(|hops| hops.to_str().unwrap_or_default().split(','));
        let Some(address) = route.source(peer, hops).map(|address| address.to_string()) else {
            let why = "the address is not among the route's `allow_from`";
            self.engine.turn_away(Door::Route, peer, why);
            return Err(Fault::new(StatusCode::FORBIDDEN, why));
        };
        // A token cannot be borrowed by a web page, but being anonymous can.
        if !head.headers.contains_key(header::AUTHORIZATION) && live.revision.policy.identity.anonymous.is_some() {
            self.exposure.check(&head).map_err(|why| Fault::new(StatusCode::FORBIDDEN, why))?;
        }
        let user = self.caller(&live, &head.headers, Door::Route, &address).await?;
        intake::require_plain(&head.headers)?;
        let body = intake::body(body, route.max_body).await?;

        let conversation =
            user.conversation.as_deref().or(intake::header(&head.headers, &[CONVERSATION_HEADER])).unwrap_or_default();
        let (conversation, client) =
            (engine::conversation_id(conversation).into_owned(), user.client.as_ref().unwrap_or(&address));
        let agent = Caller {
            agent: route.agent.clone(),
            conversation: Some(conversation.clone()),
            client: Some(client.clone()),
            ..user.heir()
        };
        let arguments = arguments(&head, &body)?;
        let call = Call {
            about: intake::about(&head.headers),
            ..Call::new(&agent, &address, Door::Route, &entry.name, &arguments)
        };
        let live = live.of(&call);
        let mut opened = pipe.opened(self.engine.open(&live.revision, &call, None)).await?;

        let (upstream, id, parent) =
            (opened.entry.upstream.as_deref().unwrap_or_default(), opened.ticket().id, opened.parent());
        let work = async {
            let token = live
                .revision
                .keys
                .mint(&agent, &id.simple().to_string())
                .map_err(|error| Failure { reach: engine::Reach::Rejected, detail: error.to_string() })?;
            let own = [
                ("authorization", format!("Bearer {token}")),
                ("pawlgate-token", token),
                (CONVERSATION_HEADER, conversation),
                ("x-forwarded-for", address.clone()),
            ];
            let own = own
                .into_iter()
                .chain(parent.map(|parent| ("traceparent", parent.to_string())))
                .filter(|(_, value)| !value.is_empty());
            let mut headers =
                passed(&head.headers, |name| HARMLESS.contains(&name.as_str()) || route.pass_headers.contains(name));
            headers.extend(HeaderMap::<HeaderValue>::from_iter(
                own.filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?))),
            ));

            let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
            let (answer, mut body) = live
                .upstreams
                .relay(upstream, &user, (head.method.clone(), path), headers, body.clone())
                .await?
                .into_parts();
            pipe.begin(answer.status, passed(&answer.headers, |_| true)).await?;
            body.renew(usize::MAX);
            while let Some(chunk) = body.chunk().await? {
                pipe.send(chunk).await?;
            }
            Ok(answer.status)
        };
        let status = opened.attend(work, pipe.gone()).await;
        let is_relayed = status.is_ok();
        let ended = status.and_then(|status| match status.as_u16() {
            429 | 500.. => Err(Failure { reach: upstream::reach(status), detail: format!("HTTP {status}") }),
            400.. => Ok(Status::Error),
            _ => Ok(Status::Ok),
        });
        opened.close(ended, None).await.filter(|_| !is_relayed).map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}

/// The request as rules, screening and the record see it, decoded as the agent will decode it.
fn arguments(head: &Parts, body: &[u8]) -> Result<String, Fault> {
    let fields = |text: &[u8]| {
        let mut fields = std::collections::BTreeMap::<_, String>::new();
        for (name, value) in url::form_urlencoded::parse(text) {
            fields
                .entry(name.into_owned())
                .and_modify(|all| all.extend(["\n", &value]))
                .or_insert_with(|| value.to_string());
        }
        serde_json::json!(fields).to_string()
    };
    let (text, _, _) = encoding_rs::UTF_8.decode(body);
    // Some parsers would read that as UTF-16 or UTF-32, whatever its type, and screening would not have seen it.
    if content::head(&text, 4).contains('\0')
        && text.trim_start_matches(['\0', ' ', '\t', '\r', '\n']).starts_with(['{', '['])
    {
        return Err(Fault::invalid("JSON must be UTF-8"));
    }
    let body: Cow<str> = match intake::header(&head.headers, &["content-type"]) {
        _ if json::is_structure(&text) => text,
        Some(kind) if kind.to_ascii_lowercase().starts_with("application/x-www-form-urlencoded") => fields(body).into(),
        _ => json::quote(&text).into(),
    };
    let path = json::quote(&percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy());
    Ok(format!(
        r#"{{"method":{},"path":{path},"query":{},"body":{body}}}"#,
        json::quote(head.method.as_str()),
        fields(head.uri.query().unwrap_or_default().as_bytes())
    ))
}

fn passed(headers: &HeaderMap, keeps: impl Fn(&HeaderName) -> bool) -> HeaderMap {
    let named = intake::header(headers, &["connection"]).unwrap_or_default();
    let is_hop = |name: &str| HOP.contains(&name) || named.split(',').any(|own| own.trim().eq_ignore_ascii_case(name));
    headers
        .iter()
        .filter(|(name, _)| !is_hop(name.as_str()) && keeps(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}
