//! Anthropic's Messages. A call is a block, and one that is refused becomes a block of text in the same place.

use content::json::{self, Object};
use engine::Failure;
use foldhash::HashMap;
use upstream::Event;

use super::{Answer, Verdict, data, fragment, within};
use crate::model::asked::Asked;

impl Answer<'_> {
    pub(super) async fn messages_whole(&mut self, answer: &mut Object<'_>) -> Result<(), Failure> {
        self.judge_list(answer, "content", |_, sentence| Some(content::text_block(sentence))).await?;
        self.end_turn(answer);
        Ok(())
    }

    pub(super) async fn messages_event(&mut self, event: Event, mut object: Object<'_>) -> Result<(), Failure> {
        let (index, mut delta) = (object.borrow("index").unwrap_or_default(), within(&object, "delta")?);
        match object.string("type").unwrap_or_default().as_ref() {
            "message_start" => _ = self.count(&within(&object, "message")?),
            "content_block_start" if Asked::of(&within(&object, "content_block")?).is_some() => {
                self.open.push(index.into())
            }
            "content_block_delta" => {
                self.see(delta.get("text"), true);
                self.see(delta.get("thinking").or(delta.get("partial_json")), false);
            }
            "content_block_stop" => self.open.retain(|open| open != index),
            "message_delta" => {
                // A call that never ended is not passed on.
                self.release();
                (self.is_counted, self.has_finished) = (self.count(&object), true);
                self.end_turn(&mut delta);
                object.borrow("delta").into_iter().for_each(|_| object.set("delta", delta.text()));
            }
            "message_stop" => self.has_ended = true,
            _ => {}
        }
        if self.open.is_empty() && self.held.is_empty() || self.has_ended {
            self.pass(&event, &object);
            return Ok(());
        }
        self.hold(event);
        if self.open.is_empty() { self.messages_release().await } else { Ok(()) }
    }

    async fn messages_release(&mut self) -> Result<(), Failure> {
        let (events, mut pieces, mut verdicts) =
            (self.release(), HashMap::<&str, String>::default(), HashMap::default());
        for event in events.iter().map(data) {
            let event = event?;
            *pieces.entry(event.borrow("index").unwrap_or_default()).or_default() +=
                &fragment(&within(&event, "delta")?, "partial_json")?;
        }
        for event in &events {
            let mut object = data(event)?;
            let (index, mut block) = (object.borrow("index").unwrap_or_default(), within(&object, "content_block")?);
            let delta = |kind: &str, key: &str, value: &str| {
                format!(
                    r#"{{"type":"content_block_delta","index":{index},"delta":{{"type":"{kind}","{key}":{}}}}}"#,
                    json::quote(value)
                )
            };
            let Some(mut asked) = Asked::of(&block) else {
                if verdicts.get(index).is_none_or(|verdict| *verdict == Verdict::Pass) || object.get("delta").is_none()
                {
                    self.pass(event, &object);
                }
                continue;
            };
            pieces
                .remove(index)
                .filter(|pieces| !pieces.is_empty())
                .into_iter()
                .for_each(|pieces| asked.arguments = pieces);
            let verdict = self.judge(asked).await?;
            let (start, first) = match &verdict {
                Verdict::Pass => (block.text(), None),
                Verdict::Rewrite(arguments) => {
                    (
                        block.set("input", "{}"),
                        (block.text(), Some(delta("input_json_delta", "partial_json", arguments))),
                    )
                        .1
                }
                Verdict::Replace(sentence) => {
                    (content::text_block("").into(), Some(delta("text_delta", "text", sentence)))
                }
            };
            object.set("content_block", start);
            self.pass(event, &object);
            first.iter().for_each(|first| self.emit(first));
            verdicts.insert(index, verdict);
        }
        Ok(())
    }

    fn end_turn(&self, holder: &mut Object) {
        if self.has_lost_all_calls() && holder.get("stop_reason") == Some(r#""tool_use""#) {
            holder.set("stop_reason", r#""end_turn""#);
        }
    }
}
