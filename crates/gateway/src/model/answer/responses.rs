//! OpenAI's Responses. A call is an item, and one that is refused becomes a message in the same place.

use content::json::{self, Object};
use engine::Failure;
use foldhash::HashMap;
use serde_json::{Value, json};
use upstream::Event;

use super::{Answer, Verdict, data, within};
use crate::model::asked::Asked;

const ADDED: &str = "response.output_item.added";
const DONE: &str = "response.output_item.done";

impl Answer<'_> {
    pub(super) async fn responses_whole(&mut self, response: &mut Object<'_>) -> Result<(), Failure> {
        self.id = response.string("id").unwrap_or_default().into();
        self.judge_list(response, "output", |asked, sentence| Some(message(asked, Some(sentence)).to_string())).await
    }

    pub(super) async fn responses_event(&mut self, event: Event, mut object: Object<'_>) -> Result<(), Failure> {
        let (kind, index) =
            (object.string("type").unwrap_or_default(), object.borrow("output_index").unwrap_or_default());
        let is_call = matches!(kind.as_ref(), ADDED | DONE) && Asked::of(&within(&object, "item")?).is_some();
        self.see(object.get("delta"), kind == "response.output_text.delta");
        match kind.as_ref() {
            ADDED if is_call => self.open.push(index.into()),
            DONE => self.open.retain(|open| open != index),
            "response.completed" | "response.incomplete" | "response.failed" => {
                let mut response = within(&object, "response")?;
                self.is_counted = self.count(&response);
                self.responses_release().await?;
                self.responses_whole(&mut response).await?;
                object.set("response", response.text());
                self.has_ended = true;
            }
            _ => {}
        }
        if self.open.is_empty() && self.held.is_empty() && !is_call {
            self.pass(&event, &object);
            return Ok(());
        }
        self.hold(event);
        if self.open.is_empty() { self.responses_release().await } else { Ok(()) }
    }

    async fn responses_release(&mut self) -> Result<(), Failure> {
        let (unfinished, events, mut calls) = (self.open.clone(), self.release(), HashMap::default());
        for event in events.iter().map(data) {
            let event = event?;
            if let Some(asked) =
                Asked::of(&within(&event, "item")?).filter(|_| event.string("type").as_deref() == Some(DONE))
            {
                calls.insert(
                    event.borrow("output_index").unwrap_or_default(),
                    (self.judge(asked.clone()).await?, asked),
                );
            }
        }
        let mut has_arguments = Vec::new();
        for event in &events {
            let mut object = data(event)?;
            let (kind, index) =
                (object.string("type").unwrap_or_default(), object.borrow("output_index").unwrap_or_default());
            match calls.get(index) {
                None if unfinished.iter().any(|open| open == index) => continue,
                None | Some((Verdict::Pass, _)) => {}
                Some((Verdict::Rewrite(arguments), _)) => match kind.as_ref() {
                    ADDED => object.set(
                        "item",
                        within(&object, "item").map(|mut item| {
                            (item.edit(|key, _| (key == "arguments").then(|| r#""""#.into())), item.text()).1
                        })?,
                    ),
                    DONE => object.set("item", Asked::rewrite(&within(&object, "item")?, arguments)),
                    "response.function_call_arguments.done" => object.set("arguments", json::quote(arguments)),
                    "response.function_call_arguments.delta" if !has_arguments.contains(&index) => {
                        (has_arguments.push(index), object.set("delta", json::quote(arguments))).1
                    }
                    _ => continue,
                },
                Some((Verdict::Replace(sentence), asked)) => {
                    if kind == DONE {
                        self.say(&object, asked, sentence);
                    }
                    continue;
                }
            }
            self.pass(event, &object);
        }
        Ok(())
    }

    /// The events of a message, in the place of the call that `done` ends.
    fn say(&mut self, done: &Object, asked: &Asked, sentence: &str) {
        let own = [
            ("output_item.added", json!({"item": message(asked, None)})),
            ("content_part.added", json!({"part": part("")})),
            ("output_text.delta", json!({"delta": sentence, "logprobs": []})),
            ("output_text.done", json!({"text": sentence, "logprobs": []})),
            ("content_part.done", json!({"part": part(sentence)})),
            ("output_item.done", json!({"item": message(asked, Some(sentence))})),
        ];
        for (kind, own) in own {
            let own = own.to_string();
            let mut event = Object::parse(&own).unwrap_or_default();
            event.set("type", format!(r#""response.{kind}""#));
            ["output_index", "sequence_number"]
                .into_iter()
                .for_each(|key| event.set(key, done.get(key).unwrap_or("0")));
            if !kind.starts_with("output_item") {
                event.set("item_id", json::quote(&id(asked)));
                event.set("content_index", "0");
            }
            self.emit(&event.text());
        }
    }
}

/// The provider has no item under it, so it must be taken out when the message comes back.
pub(in crate::model) const OWN_ID: &str = "msg_pawlgate_";

fn id(asked: &Asked) -> String {
    format!("{OWN_ID}{:.24}", blake3::hash(asked.id.as_bytes()).to_hex())
}

fn message(asked: &Asked, sentence: Option<&str>) -> Value {
    let status = if sentence.is_some() { "completed" } else { "in_progress" };
    json!({"id": id(asked), "type": "message", "role": "assistant", "status": status, "content": Vec::from_iter(sentence.map(part))})
}

fn part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}
