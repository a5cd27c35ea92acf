//! Models' APIs: where they are, and how they report usage.

use api::Usage;
use policy::Provider;
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
}

impl Api {
    pub fn provider(self) -> Provider {
        if self == Self::Messages { Provider::Anthropic } else { Provider::OpenAi }
    }

    /// Under `/v1`.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Responses => "/responses",
            Self::Messages => "/messages",
        }
    }

    /// `None` unless it tells the input.
    pub fn usage(self, reported: &Map<String, Value>) -> Option<Usage> {
        let number = |value: &Value| value.as_u64().or(value.as_f64().map(|number| number.ceil() as u64));
        let count = |key: &str| reported.get(key).and_then(number);
        let (input, output, details) = match self {
            Self::Chat => (count("prompt_tokens")?, count("completion_tokens"), "prompt_tokens_details"),
            _ => (count("input_tokens")?, count("output_tokens"), "input_tokens_details"),
        };
        if self != Self::Messages {
            let cached_input =
                reported.get(details).and_then(|it| number(it.get("cached_tokens")?)).unwrap_or_default().min(input);
            // Some compatible servers count reasoning only in the total.
            let output = output.max(count("total_tokens").map(|total| total.saturating_sub(input))).unwrap_or_default();
            return Some(Usage { input: input - cached_input, cached_input, output, estimated: false });
        }
        let rounds = reported.get("iterations").and_then(Value::as_array).into_iter().flatten();
        let compactions = rounds
            .filter(|round| round.get("type").is_some_and(|kind| kind == "compaction"))
            .filter_map(|round| self.usage(round.as_object()?));
        let own = Usage {
            input: input.saturating_add(count("cache_creation_input_tokens").unwrap_or_default()),
            cached_input: count("cache_read_input_tokens").unwrap_or_default(),
            output: output.unwrap_or_default(),
            estimated: false,
        };
        Some(compactions.fold(own, |all, it| Usage {
            input: all.input.saturating_add(it.input),
            cached_input: all.cached_input.saturating_add(it.cached_input),
            output: all.output.saturating_add(it.output),
            ..all
        }))
    }
}
