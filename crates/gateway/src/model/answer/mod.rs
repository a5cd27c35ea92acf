//! A model's answer on its way to the agent. Text passes at once. A tool call is held until it is whole and decided.

mod chat;
mod messages;
mod responses;

use std::{sync::Arc, time::Instant};

use api::Usage;
use bytes::Bytes;
use content::{
    json::{self, Object},
    tokens,
};
use engine::{About, Begun, Call, Failure, Reach};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use upstream::{Body, Event, Events, model::Api};

pub(super) use self::responses::OWN_ID;
use super::asked::Asked;
use crate::{Gateway, Live, fault::Fault, pipe::Pipe};

const MAX_REASON: usize = 2048;
/// More keys than any provider's usage has.
const MAX_COUNTS: usize = 32;
/// A model that is cut off may have been reasoning unseen. Few do that faster than this.
const TOKENS_A_SECOND: f64 = 200.0;

pub(super) struct Answer<'a> {
    api: Api,
    gateway: &'a Gateway,
    live: &'a Arc<Live>,
    call: &'a Call<'a>,
    pipe: &'a Pipe,
    wants_usage: bool,
    began: Instant,
    pub(super) is_streaming: bool,
    /// What goes to the client next.
    out: Vec<u8>,
    /// The events from the first of a tool call on, their size, and which calls are not whole yet.
    held: Vec<Event>,
    held_bytes: usize,
    open: Vec<String>,
    /// The end of its text.
    said: String,
    /// The tokens seen so far, by estimate.
    seen: u64,
    reported: Map<String, Value>,
    /// The provider's count is complete; the answer is; the stream is.
    is_counted: bool,
    has_finished: bool,
    has_ended: bool,
    /// The error that the stream itself brought.
    error: Option<String>,
    id: String,
    verdicts: Vec<(Asked, Verdict)>,
    /// About the size of those.
    judged_bytes: usize,
}

#[derive(Clone, PartialEq)]
enum Verdict {
    Pass,
    /// With these arguments.
    Rewrite(String),
    /// By this sentence.
    Replace(String),
}

/// What a request needs to know of the stored response that it follows.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Stored {
    pub(super) tokens: u64,
    pub(super) calls: Vec<Asked>,
    /// An item for each call that the agent never saw.
    pub(super) refused: Vec<String>,
}

impl<'a> Answer<'a> {
    pub(super) fn new(
        api: Api,
        gateway: &'a Gateway,
        live: &'a Arc<Live>,
        call: &'a Call<'a>,
        pipe: &'a Pipe,
        wants_usage: bool,
    ) -> Self {
        let (out, held, held_bytes, open, said, seen, reported, error, id, verdicts) = Default::default();
        let [is_streaming, is_counted, has_finished, has_ended] = [false; 4];
        Self {
            api,
            gateway,
            live,
            call,
            pipe,
            wants_usage,
            began: Instant::now(),
            is_streaming,
            out,
            held,
            held_bytes,
            open,
            said,
            seen,
            reported,
            is_counted,
            has_finished,
            has_ended,
            error,
            id,
            verdicts,
            judged_bytes: 0,
        }
    }

    /// Keeps the last event back for [`Self::end`].
    pub(super) async fn stream(&mut self, mut body: Body) -> Result<(), Failure> {
        let (mut events, max) = (Events::default(), body.room());
        self.is_streaming = true;
        body.renew(usize::MAX);
        while !self.has_ended
            && let Some(chunk) = body.chunk().await?
        {
            events.feed(&chunk);
            while let Some(event) = events.take_whole() {
                self.event(event).await?;
            }
            if events.unfinished() + self.held_bytes + self.judged_bytes > max {
                return Err(Failure::unknown(
                    "an event, or its tool calls together, are larger than --max-result-size",
                ));
            }
            self.flush().await?;
        }
        body.discard();
        match self.error.take() {
            Some(detail) => Err(Failure { reach: Reach::Faulted, detail }),
            None if self.has_ended || self.has_finished && self.open.is_empty() => Ok(()),
            None => Err(Failure::unknown("its stream ended early")),
        }
    }

    pub(super) async fn whole(&mut self, body: Bytes) -> Result<Bytes, Failure> {
        let text = content::utf8(&body).map_err(|_| Failure::unknown("its answer is not UTF-8"))?;
        let mut answer = parse(text)?;
        self.is_counted = self.count(&answer);
        self.has_finished = true;
        match self.api {
            Api::Chat => self.chat_whole(&mut answer).await?,
            Api::Responses => self.responses_whole(&mut answer).await?,
            Api::Messages => self.messages_whole(&mut answer).await?,
        }
        Ok(if let std::borrow::Cow::Owned(edited) = answer.text() { edited.into() } else { body.clone() })
    }

    /// `None` if nothing is known: then the engine charges nothing or all, by how the request failed.
    pub(super) fn usage(&self, input: u64, cap: u64, is_whole: bool) -> Option<Usage> {
        let reported = self.api.usage(&self.reported);
        if self.is_counted || !self.is_streaming && !self.has_finished {
            return reported;
        }
        let unseen = if is_whole { 0 } else { (self.began.elapsed().as_secs_f64() * TOKENS_A_SECOND) as u64 };
        let known = reported.unwrap_or(Usage { input, ..Usage::default() });
        Some(Usage { output: tokens::high(self.seen).max(unseen).min(cap).max(known.output), estimated: true, ..known })
    }

    /// `conversation` is the provider's.
    pub(super) async fn store(&self, conversation: Option<String>, usage: Option<Usage>) {
        let (revision, Usage { input, cached_input, output, .. }) = (&self.live.revision, usage.unwrap_or_default());
        let mut stored = Stored {
            tokens: input.saturating_add(cached_input).saturating_add(output).min(u32::MAX.into()),
            ..Stored::default()
        };
        for (asked, verdict) in &self.verdicts {
            match verdict {
                Verdict::Pass => stored.calls.push(asked.clone()),
                Verdict::Rewrite(arguments) => {
                    stored.calls.push(Asked { arguments: arguments.clone(), ..asked.clone() })
                }
                Verdict::Replace(sentence) => stored.refused.push(asked.output(sentence)),
            }
        }
        let topics = Vec::from_iter(
            [&self.id].into_iter().chain(&conversation).map(|id| revision.topic(self.call.caller, &["response", id])),
        );
        self.gateway.engine.remember(revision, &topics, &stored, ledger::KEEP_MS).await;
    }

    /// Ends a stream, with an error that SDKs raise unless the provider has sent its own.
    pub(super) async fn end(mut self, fault: Option<Fault>) {
        if let Some(fault) = fault.filter(|_| !self.has_ended) {
            let mut error = fault.json(self.api.provider());
            error.as_object_mut().filter(|_| self.api == Api::Responses).into_iter().for_each(|it| {
                it.extend([("type".into(), "error".into()), ("message".into(), fault.message.clone().into())])
            });
            self.emit(&error.to_string());
        }
        self.has_ended = false;
        self.flush().await.ok();
    }

    async fn event(&mut self, event: Event) -> Result<(), Failure> {
        let data = event.data.clone();
        let text = str::from_utf8(data.trim_ascii()).map_err(|_| Failure::unknown("an event is not UTF-8"))?;
        if !text.starts_with('{') {
            if text == "[DONE]" && self.api == Api::Chat {
                self.chat_release().await?;
                self.has_ended = true;
            }
            self.out.extend_from_slice(&event.whole);
            return Ok(());
        }
        let object = parse(text)?;
        if object.get("error").is_some_and(|error| error != "null")
            || matches!(object.string("type").as_deref(), Some("error" | "response.failed"))
        {
            (self.error, self.has_ended) = (Some(format!("its stream brought an error: {text:.1000}")), true);
            (self.held, self.open) = Default::default();
        }
        match self.api {
            Api::Chat => self.chat_event(event, &object).await,
            Api::Responses => self.responses_event(event, object).await,
            Api::Messages => self.messages_event(event, object).await,
        }
    }

    /// Takes any `usage` of `holder`, over what was reported before. Returns whether there is a count.
    fn count(&mut self, holder: &Object) -> bool {
        let Some(Ok(usage)) = holder.get("usage").map(serde_json::from_str::<Map<String, Value>>) else { return false };
        if self.reported.len() > MAX_COUNTS {
            self.reported.clear();
        }
        self.reported.extend(usage.into_iter().filter(|(_, value)| !value.is_null()));
        self.api.usage(&self.reported).is_some()
    }

    /// Takes note of its output. `json` is a string, and `is_text` if the user would read it.
    fn see(&mut self, json: Option<&str>, is_text: bool) {
        let Some(text) = json.and_then(json::string) else { return };
        self.seen += tokens::estimate(text.as_bytes());
        if is_text {
            self.said.push_str(&text);
            if self.said.len() > 2 * MAX_REASON {
                self.said.drain(..self.said.ceil_char_boundary(self.said.len() - MAX_REASON));
            }
        }
    }

    fn hold(&mut self, event: Event) {
        // A copy, or each would keep the whole chunk that it came in.
        self.held_bytes += 2 * event.whole.len();
        self.held
            .push(Event { whole: Bytes::copy_from_slice(&event.whole), data: Bytes::copy_from_slice(&event.data) });
    }

    fn release(&mut self) -> Vec<Event> {
        (self.held_bytes, self.open) = Default::default();
        std::mem::take(&mut self.held)
    }

    /// Passes `event` on, as `edited` has it.
    fn pass(&mut self, event: &Event, edited: &Object) {
        match edited.text() {
            std::borrow::Cow::Borrowed(_) => self.out.extend_from_slice(&event.whole),
            edited => self.emit(&edited),
        }
    }

    fn emit(&mut self, json: &str) {
        let kind = Object::parse(json).ok().and_then(|event| event.string("type")).filter(|_| self.api != Api::Chat);
        let kind = kind.map(|kind| format!("event: {}\n", kind.escape_default())).unwrap_or_default();
        self.out.extend_from_slice(format!("{kind}data: {}\n\n", json.replace(['\n', '\r'], " ")).as_bytes());
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        if self.out.is_empty() || self.has_ended {
            Ok(())
        } else {
            self.pipe.send(std::mem::take(&mut self.out).into()).await
        }
    }

    async fn judge(&mut self, asked: Asked) -> Result<Verdict, Failure> {
        if self.is_streaming {
            self.flush().await?;
        }
        let (Self { gateway, live, .. }, revision) = (&*self, &self.live.revision);
        let (tool, reason) = (
            revision.policy.known_to_model(&asked.name),
            self.said.split_at(self.said.ceil_char_boundary(self.said.len().saturating_sub(MAX_REASON))).1,
        );
        let call = Call {
            tool,
            arguments: &asked.arguments,
            about: About { reason: reason.trim(), tool_call_id: &asked.id, ..self.call.about },
            ..*self.call
        };
        // A tool with an upstream is decided at the door that sends it there.
        let begun = match revision.policy.tool(tool) {
            Some(entry) if entry.upstream.is_some() && entry.kind == policy::Kind::Tool => None,
            _ => Some(Box::pin(gateway.begin(live, &call)).await.map(|(begun, _)| begun)),
        };
        let verdict = match begun {
            None => (gateway.engine.announce(revision, &call, None).await, Verdict::Pass).1,
            Some(Ok(Begun::Permitted(ticket, arguments))) => {
                gateway.engine.announce(revision, &Call { arguments: &arguments, ..call }, Some(*ticket)).await;
                if arguments == asked.arguments { Verdict::Pass } else { Verdict::Rewrite(arguments) }
            }
            Some(Ok(Begun::Repeat(kept))) => Verdict::Replace(format!(
                "`{tool}` has run before with these arguments, and is not run again. Its result was: {}",
                String::from_utf8_lossy(&kept.payload)
            )),
            Some(Err(refusal)) => Verdict::Replace(refusal.message),
        };
        self.judged_bytes += asked.id.len() + asked.name.len() + asked.arguments.len() + 1024;
        self.verdicts.push((asked, verdict.clone()));
        Ok(verdict)
    }

    /// Decides the calls among the `key` of `holder`, and puts what `replace` makes of a sentence in the place of each that is refused.
    async fn judge_list<'j>(
        &mut self,
        holder: &mut Object<'j>,
        key: &'j str,
        mut replace: impl FnMut(&Asked, &str) -> Option<String>,
    ) -> Result<(), Failure> {
        let (mut items, mut has_changed) = (Vec::new(), false);
        // The end of a stream repeats its calls. Their ids need not differ.
        let mut streamed = if self.is_streaming { self.verdicts.clone() } else { Vec::new() };
        for json in json::items(holder.borrow(key).unwrap_or_default()) {
            let item = parse(json)?;
            let Some(asked) = Asked::of(&item) else {
                let parts = json::items(item.get("content").unwrap_or_default())
                    .into_iter()
                    .filter_map(|part| Object::parse(part).ok());
                for part in parts.chain([item.clone()]) {
                    self.see(
                        part.get("text").filter(|_| !self.is_streaming),
                        item.string("type").is_some_and(|kind| kind != "reasoning"),
                    );
                }
                items.push(json.into());
                continue;
            };
            self.seen += if self.is_streaming { 0 } else { tokens::estimate(asked.arguments.as_bytes()) };
            let verdict = match streamed.iter().position(|(known, _)| known.is_same_call(&asked)) {
                Some(index) => streamed.remove(index).1,
                None => self.judge(asked.clone()).await?,
            };
            has_changed |= verdict != Verdict::Pass;
            items.extend(match verdict {
                Verdict::Pass => Some(json.into()),
                Verdict::Rewrite(arguments) => Some(Asked::rewrite(&item, &arguments)),
                Verdict::Replace(sentence) => replace(&asked, &sentence),
            });
        }
        if has_changed {
            holder.set(key, json::list(items));
        }
        Ok(())
    }

    /// Whether calls were asked for, and the agent gets none.
    fn has_lost_all_calls(&self) -> bool {
        !self.verdicts.is_empty() && self.verdicts.iter().all(|(_, verdict)| matches!(verdict, Verdict::Replace(_)))
    }
}

fn parse(json: &str) -> Result<Object<'_>, Failure> {
    Object::parse(json)
        .map_err(|error| Failure::unknown(format!("its answer cannot be read: {:.200}", error.to_string())))
}

/// A member that is an object. Any other counts as an empty one.
fn within<'a>(holder: &Object<'a>, key: &str) -> Result<Object<'a>, Failure> {
    holder.borrow(key).filter(|json| json.starts_with('{')).map_or(Ok(Object::default()), parse)
}

/// A piece of a call. The agent must not get one that was left out of the decision.
fn fragment<'a>(holder: &Object<'a>, key: &str) -> Result<std::borrow::Cow<'a, str>, Failure> {
    match holder.borrow(key) {
        None | Some("null") => Ok("".into()),
        Some(json) if !json.starts_with('"') => Ok(json.into()),
        Some(json) => json::string(json).ok_or_else(|| Failure::unknown("a piece of a tool call is not text")),
    }
}

fn data(event: &Event) -> Result<Object<'_>, Failure> {
    parse(str::from_utf8(&event.data).unwrap_or_default())
}
