//! Makes the request that a server gets out of the one that the client sent.

use std::borrow::Cow;

use bytes::Bytes;
use content::json::{self, Object};
use engine::Target;
use http::HeaderMap;
use policy::Kind;

use super::{Era, Forward, Request, Way, wire};

const TASKS: &str = "io.modelcontextprotocol/tasks";

impl Forward<'_> {
    pub(super) fn build(
        &self,
        target: &Target,
        way: Way,
        headers: &mut HeaderMap,
        input: &[(&'static str, String)],
    ) -> Bytes {
        let Request { envelope, params, meta, is_modern, abilities, log_level, .. } = self.request;
        let (mut envelope, mut params, mut edited) = (envelope.clone(), params.clone(), meta.clone());
        let kind = target.vars.map_or(Kind::Tool, |vars| vars.tool.kind);
        let method = match (self.request.method, kind) {
            ("", Kind::Tool | Kind::Model | Kind::Route) => "tools/call",
            ("", Kind::Prompt) => "prompts/get",
            ("", Kind::Resource) => "resources/read",
            (method, _) => method,
        };
        let uri = target.values.get("uri").and_then(|uri| uri.as_str()).filter(|_| kind == Kind::Resource);
        match (method, uri) {
            ("completion/complete", Some(_)) => {}
            ("completion/complete", None) => {
                params.set("ref", format!(r#"{{"type":"ref/prompt","name":{}}}"#, json::quote(target.name)))
            }
            (_, Some(uri)) => params.set("uri", json::quote(uri)),
            (_, None) => {
                if params.string("name").as_deref() != Some(target.name) {
                    params.set("name", json::quote(target.name));
                }
                if params.get("arguments").is_some() || target.arguments != "{}" {
                    params.set("arguments", target.arguments);
                }
            }
        }
        input.iter().for_each(|(key, json)| params.set(key, json.as_str()));
        // A task would bring its result by a way that is not policed.
        params.retain(|key| key != "task");
        if *is_modern != (way.era == Era::Modern) {
            edited.retain(|key| !key.starts_with(wire::META_PREFIX));
            if way.era == Era::Modern {
                edited.set(wire::META_VERSION, json::quote(wire::MODERN));
                edited.set(wire::META_CAPABILITIES, abilities.json());
                log_level.iter().for_each(|level| edited.set(wire::META_LOG_LEVEL, json::quote(level)));
            }
        } else if let Some(capabilities) = meta.get(wire::META_CAPABILITIES).and_then(without_tasks) {
            edited.set(wire::META_CAPABILITIES, capabilities);
        }
        target.parent.into_iter().for_each(|parent| edited.set("traceparent", format!(r#""{parent}""#)));
        if let (true, Some(id), Some(_)) = (way.is_pipe, way.id, meta.get("progressToken")) {
            edited.set("progressToken", id.to_owned());
        }
        if let Cow::Owned(edited) = edited.text()
            && (edited != "{}" || params.get("_meta").is_some())
        {
            params.set("_meta", edited);
        }
        if way.era == Era::Modern {
            self.set_headers(target, method, uri.unwrap_or(target.name), headers);
        }
        wire::set_call_headers(headers, target);
        if envelope.get("method").is_none() {
            return wire::request(way.id.unwrap_or("0"), method, &params.text()).into();
        }
        way.id.into_iter().for_each(|id| envelope.set("id", id.to_owned()));
        envelope.set("params", params.text());
        envelope.text().into_owned().into()
    }

    /// Mirrored arguments are made from what is sent, so that a header cannot tell the server otherwise.
    fn set_headers(&self, target: &Target, method: &'static str, name: &str, headers: &mut HeaderMap) {
        wire::set_modern_headers(headers, method);
        headers.extend(wire::named_by(method).and_then(|_| Some((wire::NAME, wire::encode_header(name)?))));
        let params = self.headers.iter().filter(|(name, _)| name.as_str().starts_with(wire::PARAM_PREFIX));
        headers.extend(params.map(|(name, value)| (name.clone(), value.clone())));
        for (name, value) in
            target.definition.into_iter().flat_map(|definition| wire::mirrored(definition, target.values, |_| true))
        {
            headers.remove(&name);
            headers.extend(value.and_then(|value| Some((name, wire::encode_header(&value)?))));
        }
    }
}

/// `None` if they name no tasks.
fn without_tasks(capabilities: &str) -> Option<String> {
    let mut capabilities = Object::split(capabilities).ok()?;
    let mut extensions =
        Object::parse(capabilities.borrow("extensions")?).ok().filter(|extensions| extensions.get(TASKS).is_some())?;
    extensions.retain(|name| name != TASKS);
    capabilities.set("extensions", extensions.text());
    Some(capabilities.text().into_owned())
}
