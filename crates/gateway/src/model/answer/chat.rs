//! Chat Completions. A choice's calls come in pieces, by their index, and are whole when it finishes.

use content::json::{self, Object};
use engine::Failure;
use foldhash::HashMap;
use upstream::Event;

use super::{Answer, Verdict, data, fragment, parse, within};
use crate::model::asked::{Asked, nested};

/// A call, as far as its pieces have come.
#[derive(Default)]
struct Pieces {
    choice: String,
    asked: Asked,
    is_custom: bool,
    verdict: Option<Verdict>,
    /// Among those of its choice that the agent gets.
    index: usize,
    has_begun: bool,
}

impl Answer<'_> {
    pub(super) async fn chat_whole(&mut self, answer: &mut Object<'_>) -> Result<(), Failure> {
        let mut choices = Vec::new();
        for json in json::items(answer.borrow("choices").unwrap_or_default()) {
            let (mut choice, mut sentences) = (parse(json)?, Vec::new());
            let mut message = within(&choice, "message")?;
            self.said.clear();
            self.see(message.get("content"), true);
            self.see(message.get("reasoning_content"), false);
            self.judge_list(&mut message, "tool_calls", |_, sentence| (sentences.push(sentence.to_owned()), None).1)
                .await?;
            if !sentences.is_empty() {
                let own = message.string("content").filter(|text| !text.is_empty()).map(String::from);
                message.set("content", json::quote(&Vec::from_iter(own.into_iter().chain(sentences)).join("\n\n")));
                if message.get("tool_calls") == Some("[]") {
                    message.retain(|key| key != "tool_calls");
                    stop(&mut choice);
                }
            }
            choice.set("message", message.text());
            choices.push(choice.text());
        }
        if self.verdicts.iter().any(|(_, verdict)| *verdict != Verdict::Pass) {
            answer.set("choices", json::list(choices));
        }
        Ok(())
    }

    pub(super) async fn chat_event(&mut self, event: Event, chunk: &Object<'_>) -> Result<(), Failure> {
        let (choices, mut is_held) = (json::items(chunk.get("choices").unwrap_or_default()), false);
        for choice in &choices {
            let choice = parse(choice)?;
            let (delta, index) = (within(&choice, "delta")?, choice.get("index").unwrap_or("0"));
            self.see(delta.get("content"), true);
            self.see(delta.get("reasoning_content").or(delta.get("reasoning")), false);
            if !json::items(delta.get("tool_calls").unwrap_or_default()).is_empty() {
                self.open.retain(|open| open != index);
                self.open.push(index.into());
                (is_held, self.seen) = (true, self.seen + 1);
            }
            if choice.string("finish_reason").is_some_and(|reason| !reason.is_empty()) {
                is_held |= self.open.extract_if(.., |open| open == index).count() > 0;
                self.has_finished = true;
            }
        }
        // Some servers count as they go.
        let has_usage = self.count(chunk);
        self.is_counted |= has_usage && (self.has_finished || choices.is_empty());
        if is_held {
            self.hold(event);
            if self.open.is_empty() {
                self.chat_release().await?;
            }
        // A client that has not asked for that chunk would look for its first choice.
        } else if self.wants_usage || !has_usage || !choices.is_empty() {
            self.out.extend_from_slice(&event.whole);
        }
        Ok(())
    }

    pub(super) async fn chat_release(&mut self) -> Result<(), Failure> {
        let (events, mut calls, mut places) = (self.release(), Vec::<Pieces>::new(), HashMap::default());
        for event in &events {
            edit(data(event)?, |choice, piece, place| {
                let at =
                    *places.entry([choice.get("index").unwrap_or("0"), place].map(String::from)).or_insert(calls.len());
                calls.resize_with(calls.len().max(at + 1), || Pieces {
                    choice: choice.get("index").unwrap_or("0").into(),
                    ..Pieces::default()
                });
                calls.get_mut(at).map_or(Ok(()), |call| call.add(&piece)).map(|()| Some(piece))
            })?;
        }
        let (mut kept, mut sentences) = (HashMap::<String, usize>::default(), HashMap::<String, String>::default());
        for call in &mut calls {
            let arguments = if call.is_custom {
                format!(r#"{{"input":{}}}"#, json::quote(&call.asked.arguments))
            } else {
                call.asked.arguments.clone()
            };
            match call.verdict.insert(self.judge(Asked { arguments, ..call.asked.clone() }.or_empty()).await?) {
                Verdict::Replace(sentence) => {
                    let all = sentences.entry(call.choice.clone()).or_default();
                    all.extend([if all.is_empty() && self.said.is_empty() { "" } else { "\n\n" }, sentence]);
                }
                _ => call.index = *kept.entry(call.choice.clone()).and_modify(|index| *index += 1).or_default(),
            }
        }
        if calls.iter().all(|call| call.verdict == Some(Verdict::Pass)) {
            events.iter().for_each(|event| self.out.extend_from_slice(&event.whole));
            return Ok(());
        }

        for event in &events {
            let mut chunk = edit(data(event)?, |choice, piece, place| {
                let call = places
                    .get(&[choice.get("index").unwrap_or("0"), place].map(String::from))
                    .and_then(|&at| calls.get_mut(at));
                Ok(call.and_then(|call| call.rewrite(piece)))
            })?;
            let mut choices = Vec::new();
            for choice in json::items(chunk.get("choices").unwrap_or_default()) {
                let mut choice = parse(choice)?;
                let (index, mut delta) = (choice.borrow("index").unwrap_or("0"), within(&choice, "delta")?);
                if let Some(sentence) = sentences.remove(index) {
                    delta.set(
                        "content",
                        json::quote(&(delta.string("content").unwrap_or_default().into_owned() + &sentence)),
                    );
                    choice.set("delta", delta.text());
                }
                if !kept.contains_key(index) {
                    stop(&mut choice);
                }
                choices.push(choice.text().into_owned());
            }
            chunk.set("choices", json::list(choices));
            self.emit(&chunk.text());
        }
        Ok(())
    }
}

impl Pieces {
    fn add(&mut self, piece: &Object) -> Result<(), Failure> {
        let (key, inner) = nested(piece).unwrap_or(("function", Object::default()));
        self.is_custom |= key == "custom";
        // Some servers repeat these in every piece.
        for (whole, part) in
            [(&mut self.asked.id, fragment(piece, "id")?), (&mut self.asked.name, fragment(&inner, "name")?)]
        {
            whole.extend((*whole != part).then_some(part));
        }
        self.asked.arguments += &fragment(&inner, if self.is_custom { "input" } else { "arguments" })?;
        Ok(())
    }

    fn rewrite<'a>(&mut self, mut piece: Object<'a>) -> Option<Object<'a>> {
        piece.set("index", self.index.to_string());
        match self.verdict.as_ref()? {
            Verdict::Pass => Some(piece),
            Verdict::Rewrite(arguments) if !std::mem::replace(&mut self.has_begun, true) => {
                let (key, field, value) = match Object::parse(arguments).unwrap_or_default().get("input") {
                    Some(input) if self.is_custom => ("custom", "input", input.into()),
                    _ => ("function", "arguments", json::quote(arguments)),
                };
                piece.set(key, format!(r#"{{"name":{},"{field}":{value}}}"#, json::quote(&self.asked.name)));
                Some(piece)
            }
            _ => None,
        }
    }
}

/// Puts what `change` makes of each piece of a call in its place. It is given the choice, the piece and its index.
fn edit<'a>(
    mut chunk: Object<'a>,
    mut change: impl FnMut(&Object, Object<'a>, &str) -> Result<Option<Object<'a>>, Failure>,
) -> Result<Object<'a>, Failure> {
    let mut choices = Vec::new();
    for choice in json::items(chunk.borrow("choices").unwrap_or_default()) {
        let (mut choice, mut pieces) = (parse(choice)?, Vec::new());
        let mut delta = within(&choice, "delta")?;
        for piece in json::items(delta.borrow("tool_calls").unwrap_or_default()) {
            // A server that gives no index sends each call whole.
            let piece = parse(piece)?;
            let place = piece.borrow("index").or(piece.borrow("id")).unwrap_or_default();
            pieces.extend(change(&choice, piece, place)?.map(|piece| piece.text()));
        }
        if pieces.is_empty() {
            delta.retain(|key| key != "tool_calls")
        } else {
            delta.set("tool_calls", json::list(pieces))
        }
        choice.set("delta", delta.text().into_owned());
        choices.push(choice.text());
    }
    chunk.set("choices", json::list(choices));
    Ok(chunk)
}

fn stop(choice: &mut Object) {
    if choice.get("finish_reason") == Some(r#""tool_calls""#) {
        choice.set("finish_reason", r#""stop""#);
    }
}
