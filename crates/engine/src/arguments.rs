use std::borrow::Cow;

use content::{
    Masker,
    json::{self, Object},
};
use policy::{Definition, Policy, Tool};
use serde_json::{Map, Value};

use crate::{Code, Refusal};

/// Longer arguments are recorded as a string of their first this many bytes.
const MAX_RECORDED: usize = 64 << 10;

pub(crate) struct Arguments<'a> {
    /// As the tool will see them.
    pub(crate) value: Value,
    /// The caller's own bytes, unless `set_args` changed them.
    pub(crate) sent: Cow<'a, str>,
    /// As received, masked.
    pub(crate) recorded: Cow<'a, str>,
    /// What `set_args` filled in, masked.
    pub(crate) recorded_set_args: String,
    /// Arguments that are there only because `set_args` put them there.
    added: Vec<&'a str>,
    unreadable: Option<String>,
}

impl<'a> Arguments<'a> {
    pub(crate) fn read(text: &'a str, max_depth: usize, masker: &Masker) -> Self {
        let parsed = json::parse(text, max_depth).map_err(|error| error.to_string());
        let recorded = match &parsed {
            Ok(value) => masker.json(text, value),
            // Text that does not parse cannot be searched for secrets by their names.
            Err(_) => json::quote(&format!("[{} unreadable bytes]", text.len())).into(),
        };
        let recorded = match recorded.get(..recorded.floor_char_boundary(MAX_RECORDED)) {
            Some(head) if head.len() < recorded.len() => {
                json::quote(&format!("{head}[cut; {} bytes in all]", text.len())).into()
            }
            _ => recorded,
        };
        let (value, unreadable) = match parsed {
            Ok(value) if value.is_object() => (value, None),
            Ok(_) => (Value::Null, Some("they are not an object".into())),
            Err(error) => (Value::Null, Some(error)),
        };
        Self { value, sent: text.into(), recorded, recorded_set_args: String::new(), added: Vec::new(), unreadable }
    }

    pub(crate) fn require_readable(&self) -> Result<(), Refusal> {
        self.unreadable
            .as_ref()
            .map_or(Ok(()), |error| Err(Refusal::invalid("json", &format!("the JSON cannot be used: {error}"))))
    }

    /// Applies `set_args`. What the caller sent under the same names is replaced.
    pub(crate) fn fill(&mut self, filled: Vec<(&'a str, Value)>, masker: &Masker) {
        let Some(members) = self.value.as_object_mut().filter(|_| !filled.is_empty()) else {
            return;
        };
        let Ok(mut object) = Object::parse(&self.sent) else { return };
        let mut set = Map::new();
        for (name, value) in filled {
            object.set(name, value.to_string());
            set.insert(name.into(), value.clone());
            if members.insert(name.into(), value).is_none() {
                self.added.push(name);
            }
        }
        let sent = object.text().into_owned();
        drop(object);
        let set = Value::Object(set);
        (self.sent, self.recorded_set_args) = (sent.into(), masker.json(&set.to_string(), &set).into_owned());
    }

    /// Stage 3.
    pub(crate) fn validate(
        &self,
        policy: &Policy,
        tool: &Tool,
        definition: Option<&Definition>,
    ) -> Result<(), Refusal> {
        let setting = |key: &str| format!("tools.{}.{key}", tool.name);
        let names = || self.value.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        if let Some(allowed) = tool.allow_params()
            && let Some(extra) =
                names().find(|name| !allowed.iter().any(|allowed| allowed == name) && !self.added.contains(name))
        {
            let others = if allowed.is_empty() { "none is".into() } else { format!("only `{}`", allowed.join("`, `")) };
            return Err(Refusal::invalid(setting("allow_params"), &format!("`{extra:.100}` is not allowed, {others}")));
        }
        // Go's decoder would take `Amount` for `amount`, which a rule on `args.amount` never saw.
        if let Some(twin) = self.case_twin(policy, tool, definition) {
            return Err(Refusal::invalid(
                "json",
                &format!("`{twin:.100}` differs from another argument's name only in case"),
            ));
        }
        if let Some(max) = tool.max_depth.filter(|&max| json::depth(&self.value) > max) {
            return Err(Refusal::invalid("content.max_depth", &format!("they are nested more than {max} levels deep")));
        }
        match definition.map(|definition| definition.check(&self.value)) {
            Some(Ok(Err(fault))) => return Err(Refusal::invalid("schema", &fault)),
            Some(Err(fault)) => {
                let message =
                    format!("The tool's own schema cannot be used ({fault:.200}); do not retry, and tell the user.");
                return Err(Refusal::new(Code::UpstreamFailed, "schema", message));
            }
            _ => {}
        }
        tool.check_params(&self.value).map_err(|fault| Refusal::invalid(setting("params"), &fault))
    }

    /// An argument that the schema does not declare, and that differs only in case from another
    /// that is sent, declared or read by the policy.
    fn case_twin(&self, policy: &Policy, tool: &Tool, definition: Option<&Definition>) -> Option<&str> {
        let sent = self.value.as_object()?.keys().map(String::as_str);
        let mut undeclared =
            sent.clone().filter(|name| !definition.is_some_and(|definition| definition.declares(name))).peekable();
        undeclared.peek()?;
        // Each folded name with its one spelling, or with none if it has several.
        let mut spellings = foldhash::HashMap::<_, Option<&str>>::default();
        for name in sent
            .chain(definition.and_then(Definition::properties).into_iter().flatten())
            .chain(policy.arguments_read(tool))
        {
            spellings
                .entry(json::fold_case(name))
                .and_modify(|held| *held = held.filter(|&held| held == name))
                .or_insert(Some(name));
        }
        undeclared.find(|name| spellings.get(&json::fold_case(name)) == Some(&None))
    }
}
