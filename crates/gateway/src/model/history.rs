//! The messages of a request: whose words each holds, and what the model is shown of them. Every change depends only on
//! the messages up to the one that is changed, so each turn begins as the last did and prompt caches hit.

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use api::KeptResult;
use content::json::{self, Object};
use engine::Revision;
use foldhash::{HashMap, HashSet};
use policy::{Mode, Model, Returns};
use upstream::model::Api;

use super::{
    answer::Stored,
    asked::Asked,
    estimate,
    request::{Request, object},
};
use crate::fault::Fault;

/// Of one turn's results, so many are matched with their calls.
const MAX_RESULTS: usize = 256;

#[derive(Default)]
pub(super) struct History {
    /// The user's own messages.
    pub(super) words: Vec<String>,
    /// Those since the model's last message, of tools that run inside the agent.
    pub(super) results: Vec<(Arc<Asked>, KeptResult)>,
    pub(super) taints: bool,
    /// Of each message that the request has now.
    roles: Vec<Role>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    System,
    User,
    Model,
    Results,
}

struct Reader<'a> {
    revision: &'a Revision,
    calls: HashMap<String, Arc<Asked>>,
    history: History,
}

pub(super) fn read(request: &mut Request, revision: &Revision, earlier: &Stored) -> Result<History, Fault> {
    let (Request { api, body, .. }, calls) =
        (request, earlier.calls.iter().map(|asked| (asked.id.clone(), Arc::new(asked.clone()))).collect());
    let (key, mut reader) = (key(*api), Reader { revision, calls, history: History::default() });
    let json = body.borrow(key).unwrap_or("[]");
    let only = json.starts_with('"').then(|| format!(r#"{{"role":"user","content":{json}}}"#));
    let items = only.as_deref().map_or_else(|| json::items(json), |only| vec![only]);
    // The provider has kept those calls, and takes no further input until they are answered. So they always stay.
    let refused = earlier.refused.iter().map(|json| Ok((Role::System, Cow::Owned(json.clone()))));
    let messages = refused.chain(items.iter().map(|item| reader.message(item))).collect::<Result<Vec<_>, _>>()?;
    if messages.iter().any(|(_, json)| matches!(json, Cow::Owned(_))) {
        body.set(key, json::list(messages.iter().map(|(_, json)| json)));
    }
    Ok(History { roles: messages.iter().map(|&(role, _)| role).collect(), ..reader.history })
}

fn key(api: Api) -> &'static str {
    if api == Api::Responses { "input" } else { "messages" }
}

impl History {
    /// Applies the `history` and the `system` of `model`, unless that instruction `is_pinned` already.
    pub(super) fn hold_to(&mut self, request: &mut Request, revision: &Revision, model: &Model, is_pinned: bool) {
        let (Request { api, body, .. }, system) = (request, model.system.as_deref().filter(|_| !is_pinned));
        let is_limited = revision.policy.mode != Mode::Observe
            && model.max_history_messages.min(model.max_history_tokens) < u64::MAX;
        let first = system
            .filter(|_| *api == Api::Chat)
            .map(|system| format!(r#"{{"role":"system","content":{}}}"#, json::quote(system)));
        if is_limited || first.is_some() {
            let items = json::items(body.get(key(*api)).unwrap_or_default());
            let mut messages = Vec::from_iter(first.as_deref().map(|json| (Role::System, json)));
            messages.extend(self.roles.iter().copied().zip(items.iter().copied()));
            if is_limited {
                shorten(&mut messages, model);
            }
            if first.is_some() || messages.len() < items.len() {
                let (roles, kept): (_, Vec<_>) = messages.into_iter().unzip();
                self.roles = roles;
                body.set(key(*api), json::list(kept));
            }
        }
        if let Some(system) = system.filter(|_| *api != Api::Chat) {
            pin(body, if *api == Api::Responses { "instructions" } else { "system" }, system);
        }
    }
}

impl Reader<'_> {
    fn message<'j>(&mut self, json: &'j str) -> Result<(Role, Cow<'j, str>), Fault> {
        let mut message = object(json, "a message")?;
        let kind = message.string("type").unwrap_or_default();
        let role = match message.string("role").as_deref() {
            Some("system" | "developer") => Role::System,
            Some("user") => self.user(&mut message)?,
            Some("tool" | "function") => self.result(&mut message, "tool_call_id", "content"),
            _ if kind.ends_with("_output") => self.result(&mut message, "call_id", "output"),
            _ => {
                self.history.results.clear();
                let parts = ["tool_calls", "content"]
                    .into_iter()
                    .flat_map(|key| json::items(message.borrow(key).unwrap_or_default()));
                for part in parts.filter_map(|part| Object::parse(part).ok()).chain([message.clone()]) {
                    let (kind, asked) = (part.string("type").unwrap_or_default(), Asked::of(&part));
                    // What a tool of the provider's brought.
                    self.history.taints |= asked.is_none()
                        && (kind.ends_with("_tool_result") || kind.ends_with("_call"))
                        && !kind.starts_with("tool_search");
                    self.calls.extend(asked.map(|asked| (asked.id.clone(), Arc::new(asked))));
                }
                if message.string("id").is_some_and(|id| id.starts_with(super::answer::OWN_ID)) {
                    message.retain(|key| key != "id");
                }
                Role::Model
            }
        };
        Ok((role, message.text()))
    }

    fn user(&mut self, message: &mut Object) -> Result<Role, Fault> {
        let (content, mut role) = (message.borrow("content").unwrap_or_default(), Role::User);
        let (mut texts, mut blocks) = (Vec::from_iter(json::string(content)), Vec::new());
        for block in json::items(content) {
            let mut block = object(block, "a part of a message")?;
            match block.string("type").as_deref() {
                Some("text" | "input_text") => texts.extend(block.string("text")),
                Some("tool_result") => role = self.result(&mut block, "tool_use_id", "content"),
                // Anybody may have written an attachment.
                _ => self.history.taints = true,
            }
            blocks.push(block.text());
        }
        if blocks.iter().any(|block| matches!(block, Cow::Owned(_))) {
            message.set("content", json::list(blocks));
        }
        // Agents put their own notes in a user's turn, and some put results there as text.
        let is_users =
            |text: &&str| !text.trim_start().starts_with("<system-reminder>") && !text.contains("[end of untrusted ");
        let words = Vec::from_iter(texts.iter().map(AsRef::as_ref).filter(is_users)).join("\n");
        self.history.words.extend((!words.is_empty()).then_some(words));
        Ok(role)
    }

    fn result<'j>(&mut self, holder: &mut Object<'j>, id_key: &str, key: &'j str) -> Role {
        let (policy, asked) = (&self.revision.policy, holder.string(id_key).and_then(|id| self.calls.get(id.as_ref())));
        let name = policy.known_to_model(asked.map_or("an unknown tool", |asked| &asked.name));
        let (entry, mut whole) = (policy.tool(name).filter(|_| asked.is_some()), String::new());
        self.history.taints |= entry.is_none_or(|entry| entry.returns != Returns::Trusted);
        let own = asked
            .filter(|_| entry.is_none_or(|entry| entry.upstream.is_none()) && self.history.results.len() < MAX_RESULTS)
            .filter(|asked| self.history.results.iter().all(|(other, _)| !Arc::ptr_eq(asked, other)));

        let mut clean = self.revision.history_cleaner(entry, name);
        let json = holder.borrow(key).unwrap_or_default();
        let documents = HashSet::from_iter(json::items(json).into_iter().filter_map(plain_document).map(str::as_ptr));
        let cleaned = json::walk(json, |scalar| {
            let text = (is_read(&scalar) || documents.contains(&scalar.json.as_ptr())).then(|| scalar.text())?;
            if own.is_some() {
                whole.extend([if whole.is_empty() { "" } else { "\n" }, &text]);
            }
            clean(&text, is_label(&scalar)).map(|cleaned| json::quote(&cleaned))
        });
        let result = KeptResult::raw(whole, holder.get("is_error") == Some("true"));
        self.history.results.extend(own.map(|asked| (Arc::clone(asked), result)));
        cleaned.into_iter().for_each(|cleaned| holder.set(key, cleaned));
        Role::Results
    }
}

/// Whether a model reads this part of a result as text.
fn is_read(scalar: &json::Scalar) -> bool {
    let is_text = |key: &Cow<str>| matches!(key.as_ref(), "text" | "stdout" | "stderr" | "content" | "context");
    scalar.is_string() && !scalar.is_key && (scalar.path.last().is_none_or(is_text) || is_label(scalar))
}

/// The `data` of a block, where that is text and not Base64.
fn plain_document(block: &str) -> Option<&str> {
    let source = Object::parse(Object::parse(block).ok()?.borrow("source")?).ok()?;
    source
        .borrow("data")
        .filter(|data| data.starts_with('"') && source.string("type").is_some_and(|kind| kind == "text"))
}

/// Providers repeat these in citations.
fn is_label(scalar: &json::Scalar) -> bool {
    scalar.path.last().is_some_and(|key| key == "title" || key == "source")
}

/// Whenever a limit is passed, the history is cut to half of it, so that it stays the same for many turns. A call and its
/// result go together. The instructions stay, and so does the user's last message before the cut.
fn shorten(messages: &mut Vec<(Role, &str)>, model: &Model) {
    let limits = [model.max_history_messages, model.max_history_tokens];
    let (mut starts, mut cut, mut total, mut last) = (VecDeque::new(), (0, [0; 2]), [0u64; 2], Role::System);
    for (index, (role, json)) in messages.iter().enumerate().filter(|(_, (role, _))| *role != Role::System) {
        if *role == Role::User || *role == Role::Model && last != Role::Model {
            starts.push_back((index, total));
        }
        (total, last) = ([total[0] + 1, total[1] + estimate::of(json)], *role);
        let is_over = |before: [u64; 2], share: u64| {
            total.iter().zip(before).zip(limits).any(|((total, before), limit)| total - before > limit / share)
        };
        if is_over(cut.1, 1) {
            while let Some(start) = starts.pop_front_if(|_| is_over(cut.1, 2)) {
                cut = start;
            }
        }
    }
    let asked = messages.iter().take(cut.0 + 1).rposition(|(role, _)| *role == Role::User);
    let mut places = 0..;
    messages.retain(|(role, _)| {
        places.next().is_some_and(|place| place >= cut.0 || *role == Role::System || Some(place) == asked)
    });
}

fn pin<'a>(body: &mut Object<'a>, key: &'a str, system: &str) {
    let pinned = match body.borrow(key) {
        Some(blocks) if blocks.starts_with('[') => {
            json::list([content::text_block(system).as_str()].into_iter().chain(json::items(blocks)))
        }
        own => json::quote(&own.and_then(json::string).map_or(system.into(), |own| format!("{system}\n\n{own}"))),
    };
    body.set(key, pinned);
}
