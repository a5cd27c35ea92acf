//! The model route: OpenAI's Chat Completions and Responses, and Anthropic's Messages, passed through under the policy.

mod answer;
mod asked;
mod estimate;
mod history;
mod request;
mod tools;

use std::sync::Arc;

use answer::Answer;
use axum::body::Body;
use engine::{Call, Door, Failure, Reach, Wants};
use futures_util::future::join_all;
use http::{HeaderMap, HeaderName, Method, Request, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use policy::{Kind, Provider};
use serde_json::json;
use upstream::model::Api;

use crate::{
    CONVERSATION_HEADER, Gateway, Live,
    fault::Fault,
    intake, json_response,
    pipe::{self, Pipe},
};

const COUNT: &str = "/v1/messages/count_tokens";
const LIST: &str = "/v1/models";
/// Of a client's headers. Any other could name another account of the provider, or hold the client's token.
const SENT: [&str; 7] =
    ["accept", "anthropic-version", "anthropic-beta", "openai-beta", "user-agent", "traceparent", "tracestate"];
/// Of a provider's. Its others tell of the account that all callers share.
const RETURNED: [&str; 7] =
    ["content-type", "cache-control", "request-id", "x-request-id", "retry-after", "retry-after-ms", "x-should-retry"];

impl Gateway {
    pub fn is_model_path(path: &str) -> bool {
        path == LIST || api_at(path).is_some()
    }

    pub async fn model(self: Arc<Self>, request: Request<Incoming>, address: Arc<str>) -> Response<Body> {
        let api = api_at(request.uri().path());
        let provider = api.map_or(
            if request.headers().contains_key("anthropic-version") { Provider::Anthropic } else { Provider::OpenAi },
            Api::provider,
        );
        Pipe::respond(provider, |pipe| async move {
            let ((head, body), live) = (request.into_parts(), self.live()?);
            self.exposure.check(&head).map_err(|why| Fault::new(StatusCode::FORBIDDEN, why))?;
            let caller = self.caller(&live, &head.headers, Door::Model, &address).await?;
            let conversation = intake::header(
                &head.headers,
                &[CONVERSATION_HEADER, "x-claude-code-session-id", "thread-id", "session-id"],
            );
            let call = Call {
                conversation,
                about: intake::about(&head.headers),
                ..Call::new(&caller, &address, Door::Model, "", "")
            };
            match (api, &head.method) {
                (None, &Method::GET) => pipe.whole(list(live.of(&call), &call, provider)).await,
                (Some(api), &Method::POST) => {
                    intake::require_plain(&head.headers)?;
                    let body = intake::body(body, self.max_model_request_bytes).await?;
                    let body = content::utf8(&body).map_err(|_| Fault::invalid("the request is not UTF-8"))?;
                    self.infer(api, live.of(&call), &call, (&head, body), &pipe).await?;
                }
                _ => {
                    return Err(Fault::new(
                        StatusCode::METHOD_NOT_ALLOWED,
                        "POST a request to a model, or GET /v1/models",
                    ));
                }
            }
            Ok(())
        })
        .await
    }

    async fn infer(
        &self,
        api: Api,
        live: &Arc<Live>,
        call: &Call<'_>,
        (head, body): (&Parts, &str),
        pipe: &Pipe,
    ) -> Result<(), Fault> {
        let (revision, is_count) = (&live.revision, head.uri.path() == COUNT);
        let mut request = request::Request::read(api, body)?;
        let name = [Kind::Model.prefix(), &request.model].concat();
        let model = revision.policy.tool(&name).and_then(|entry| entry.model.as_deref());
        if model.is_some_and(|model| model.provider != Some(api.provider())) {
            return Err(Fault::invalid(format!(
                "the model `{}` is not served at this path, and requests are not translated between providers",
                request.model
            )));
        }
        let earlier = match request.follows() {
            Some(id) => self
                .engine
                .recollect(revision, revision.topic(call.caller, &["response", &id]))
                .await?
                .unwrap_or_default(),
            None => answer::Stored::default(),
        };
        let (removed_tools, hosted) = tools::narrow(&mut request, &self.engine, revision, call)?;
        let mut history = history::read(&mut request, revision, &earlier)?;
        model.into_iter().for_each(|model| history.hold_to(&mut request, revision, model, false));
        let input = earlier.tokens + estimate::input(&request);
        let wants = if is_count {
            Wants::new(model, 0, Some(0), 1)
        } else {
            Wants::new(model, input, request.cap, request.choices)
        };

        let (removed, wants) = (removed_tools.join(", "), Wants { removed_tools, ..wants });
        let mut opened = pipe.opened(self.engine.open(revision, &Call { tool: &name, ..*call }, Some(wants))).await?;
        if let Some((asked, cheaper)) = model.zip(opened.entry.model.as_deref()).filter(|(a, b)| !std::ptr::eq(*a, *b))
        {
            history.hold_to(&mut request, revision, cheaper, cheaper.system == asked.system);
        }
        let (stores, wants_usage, choices) = (request.stores(), request.wants_usage(), request.choices);
        let body = request.finish(&opened, is_count).into_bytes().into();
        let (mut sent, mut own) = (chosen(&head.headers, &SENT), HeaderMap::new());
        sent.insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
        opened.parent().and_then(|parent| sent.insert("traceparent", parent.to_string().try_into().ok()?));
        let notes = [
            ("pawlgate-call-id", opened.ticket().id.to_string()),
            ("pawlgate-model", opened.name().into()),
            ("x-accel-buffering", "no".into()),
            ("pawlgate-removed-tools", removed),
        ];
        own.extend(
            notes
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?))),
        );

        let upstream = opened.entry.upstream.as_deref().unwrap_or_default();
        let path = head.uri.path_and_query().and_then(|path| path.as_str().strip_prefix("/v1")).unwrap_or_default();
        let mut answer = Answer::new(api, self, live, call, pipe, wants_usage);
        let (mut whole, mut misconfigured) = (None, None);
        let work = async {
            // The ledger hears of the conversation while the provider thinks, and before any of its tool calls is decided.
            let (response, heard) = tokio::join!(
                live.upstreams.relay(upstream, call.caller, (Method::POST, path), sent, body),
                self.hear(live, call, &history, hosted)
            );
            let (head, body) = response?.into_parts();
            heard.map_err(|refusal| Failure {
                reach: Reach::Unknown,
                detail: format!("the {} did not take the request's history", refusal.rule),
            })?;
            own.extend(chosen(&head.headers, &RETURNED));
            if head.status.is_success()
                && intake::header(&head.headers, &["content-type"])
                    .is_some_and(|kind| kind.starts_with("text/event-stream"))
            {
                pipe.begin(head.status, own).await?;
                return answer.stream(body).await;
            }
            let body = body.whole().await?;
            if head.status.is_success() {
                let body = if is_count { body } else { answer.whole(body).await? };
                whole = Some(pipe::response(head.status, own, body.into()));
                return Ok(());
            }
            let text = revision
                .masker
                .and(&live.upstreams.own_secrets(upstream, call.caller))
                .text(&String::from_utf8_lossy(&body))
                .into_owned();
            let detail = format!("HTTP {}: {text:.1000}", head.status);
            // A 401 is about Pawlgate's key, and would make the client doubt its own.
            if head.status == StatusCode::UNAUTHORIZED || head.status.is_redirection() {
                misconfigured = Some(format!(
                    "the upstream `{upstream}` answered {}; its operator must check its URL and its key",
                    head.status
                ));
            } else {
                whole = Some(pipe::response(head.status, own, text.into()));
            }
            Err(Failure { reach: upstream::reach(head.status), detail })
        };
        let ended = opened.attend(work, pipe.gone()).await;

        // Before the end of the answer, so that the client's next request meets a settled budget.
        let usage = if is_count {
            Some(api::Usage::default())
        } else {
            answer.usage(input, opened.cap().0.saturating_mul(choices), ended.is_ok())
        };
        if let Some(keys) = stores.filter(|_| ended.is_ok()) {
            answer.store(keys, usage).await;
        }
        let refusal = opened.close(ended.map(|()| engine::Status::Ok), usage).await;
        match (whole, refusal.map(Fault::from)) {
            (Some(response), _) => pipe.whole(response).await,
            (None, Some(mut fault)) if !answer.is_streaming => {
                fault.message = misconfigured.unwrap_or(fault.message);
                return Err(fault);
            }
            (None, fault) => answer.end(fault).await,
        }
        Ok(())
    }

    async fn hear(
        &self,
        live: &Live,
        call: &Call<'_>,
        history: &history::History,
        has_hosted_tools: bool,
    ) -> Result<(), engine::Refusal> {
        let revision = &live.revision;
        let results = history.results.iter().map(async |(asked, result)| {
            let about = engine::About { tool_call_id: &asked.id, ..call.about };
            let call =
                Call { tool: revision.policy.known_to_model(&asked.name), arguments: &asked.arguments, about, ..*call };
            self.engine.hear_back(revision, &call, result.clone()).await
        });
        let read = self.engine.read_along(revision, call, &history.words, history.taints || has_hosted_tools);
        tokio::join!(read, join_all(Vec::from_iter(results))).0
    }
}

fn api_at(path: &str) -> Option<Api> {
    let path = if path == COUNT { Api::Messages.path() } else { path.strip_prefix("/v1")? };
    [Api::Chat, Api::Responses, Api::Messages].into_iter().find(|api| api.path() == path)
}

fn chosen(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    headers
        .iter()
        .filter(|(name, _)| names.contains(&name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// With the fields of both providers.
fn list(Live { revision, .. }: &Live, call: &Call, provider: Provider) -> Response<Body> {
    let served =
        revision.policy.tools().iter().filter(|entry| {
            !entry.is_glob && entry.model.as_ref().is_some_and(|model| model.provider == Some(provider))
        });
    let names = served
        .filter(|entry| revision.shows(call.caller, call.address, &entry.name, entry))
        .filter_map(|entry| entry.name.strip_prefix(Kind::Model.prefix()));
    let model = |id| json!({"id": id, "object": "model", "type": "model", "display_name": id, "created": 0, "created_at": "1970-01-01T00:00:00Z", "owned_by": "pawlgate"});
    json_response(StatusCode::OK, json!({"object": "list", "data": Vec::from_iter(names.map(model)), "has_more": false, "first_id": null, "last_id": null}).to_string())
}
