//! A request to a model, read in place. What no rule touches keeps its bytes.

use std::borrow::Cow;

use content::json::{self, Object};
use engine::Opened;
use policy::CapField;
use upstream::model::Api;

use crate::fault::Fault;

/// `n_predict` is llama.cpp's, where it goes before the others.
const CAPS: [&str; 4] = ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"];
/// Anthropic takes no smaller budget for thinking.
const LEAST_THINKING: u64 = 1024;

pub(super) struct Request<'a> {
    pub(super) api: Api,
    pub(super) body: Object<'a>,
    pub(super) model: Cow<'a, str>,
    pub(super) cap: Option<u64>,
    pub(super) choices: u64,
}

/// One level of the request. Servers that ignore the case of keys would read another request than the policy did.
pub(super) fn object<'a>(json: &'a str, what: &str) -> Result<Object<'a>, Fault> {
    let object = Object::parse(json)
        .map_err(|error| Fault::invalid(format!("{what} cannot be used: {:.200}", error.to_string())))?;
    match object.case_twin() {
        Some(twin) => {
            Err(Fault::invalid(format!("in {what}, the key `{twin:.100}` differs from another only in case")))
        }
        None => Ok(object),
    }
}

impl<'a> Request<'a> {
    pub(super) fn read(api: Api, text: &'a str) -> Result<Self, Fault> {
        let body = object(text, "the request")?;
        let given = |key: &str| body.borrow(key).filter(|&value| value != "null");
        if let Some((key, _)) = body.iter().find(|(key, _)| json::fold_case(key) != *key) {
            return Err(Fault::invalid(format!("write the key `{key:.100}` in lower case")));
        } else if given("functions").is_some() {
            return Err(Fault::invalid("`functions` is not served; use `tools`"));
        } else if given("background") == Some("true") {
            return Err(Fault::invalid(
                "`background` is not served, since its tokens and tool calls could not be checked",
            ));
        }
        let count = |key: &str| {
            let parse = |text: &str| {
                text.parse::<f64>().ok().filter(|count| *count >= 1.0 && count.fract() == 0.0).map(|count| count as u64)
            };
            given(key)
                .map(|text| {
                    parse(text).ok_or_else(|| Fault::invalid(format!("`{key}` must be a whole number, 1 or more")))
                })
                .transpose()
        };
        let cap = CAPS.into_iter().try_fold(None, |most, key| count(key).map(|cap| cap.max(most)))?;
        let choices = count("n")?.max(count("best_of")?).unwrap_or(1);
        let model = body.string("model").ok_or_else(|| Fault::invalid("`model` must be a string"))?;
        Ok(Self { api, body, model, cap, choices })
    }

    /// The id of what the provider will put before this request's own input.
    pub(super) fn follows(&self) -> Option<Cow<'a, str>> {
        self.body.string("previous_response_id").filter(|_| self.api == Api::Responses).or_else(|| self.conversation())
    }

    /// If a later request can follow this one: the id of the provider's conversation, if it has one.
    pub(super) fn stores(&self) -> Option<Option<String>> {
        (self.api == Api::Responses && self.body.get("store") != Some("false"))
            .then(|| self.conversation().map(String::from))
    }

    pub(super) fn wants_usage(&self) -> bool {
        self.options().get("include_usage") == Some("true")
    }

    /// What to send.
    pub(super) fn finish(mut self, opened: &Opened, is_count: bool) -> String {
        if self.model != opened.upstream_name() {
            self.body.set("model", json::quote(opened.upstream_name()));
        }
        if self.api == Api::Chat && self.body.get("stream").is_some_and(|stream| stream != "false" && stream != "null")
        {
            let mut options = self.options();
            options.set("include_usage", "true");
            self.body.set("stream_options", options.text());
        }
        if let (cap, true) = opened.cap()
            && !is_count
        {
            self.hold_to(cap, opened.entry.model.as_ref().map(|model| model.cap_field).unwrap_or_default());
        }
        self.body.text().into_owned()
    }

    fn hold_to(&mut self, cap: u64, field: CapField) {
        let own: &[&str] = match self.api {
            Api::Chat if field == CapField::MaxTokens => &["max_tokens"],
            Api::Chat => &["max_completion_tokens", "max_tokens"],
            Api::Responses => &["max_output_tokens"],
            Api::Messages => &["max_tokens"],
        };
        self.body.edit(|key, value| {
            (CAPS.contains(&key) && value.parse::<f64>().is_ok_and(|own| own > cap as f64)).then(|| cap.to_string())
        });
        if let Some(key) =
            own.first().filter(|_| own.iter().all(|key| self.body.get(key).is_none_or(|value| value == "null")))
        {
            self.body.set(key, cap.to_string());
        }
        // Anthropic refuses a request that could spend all of its output on thinking.
        if let Some(mut thinking) = self
            .body
            .borrow("thinking")
            .and_then(|json| Object::parse(json).ok())
            .filter(|_| self.cap.is_some_and(|own| own > cap))
            && thinking
                .get("budget_tokens")
                .and_then(|tokens| tokens.parse::<u64>().ok())
                .is_some_and(|tokens| tokens >= cap)
        {
            thinking.set("budget_tokens", (cap / 2).to_string());
            self.body.set(
                "thinking",
                if cap / 2 >= LEAST_THINKING { thinking.text() } else { r#"{"type":"disabled"}"#.into() },
            );
        }
    }

    fn conversation(&self) -> Option<Cow<'a, str>> {
        let json = self.body.borrow("conversation").filter(|_| self.api == Api::Responses)?;
        json::string(json).or_else(|| Object::parse(json).ok()?.string("id"))
    }

    fn options(&self) -> Object<'a> {
        self.body.borrow("stream_options").and_then(|json| Object::parse(json).ok()).unwrap_or_default()
    }
}
