use std::borrow::Cow;

use content::{
    Masker,
    json::{self, Object},
};
use ledger::Digest;
use policy::{Definition, Policy, Tool};
use serde_json::{Map, Value};

use crate::{Code, Refusal, refusal::Cause};

pub(crate) struct Arguments<'a> {
    /// As the tool will see them.
    pub(crate) value: Value,
    /// The caller's own bytes, unless `set_args` changed them.
    pub(crate) sent: Cow<'a, str>,
    /// As received, masked.
    pub(crate) masked: Cow<'a, str>,
    /// What `set_args` filled in, masked.
    pub(crate) masked_set_args: String,
    /// The values that are secrets by their names.
    pub(crate) secrets: Vec<String>,
    /// Arguments that are there only because `set_args` put them there.
    added: Vec<&'a str>,
    unreadable: Option<String>,
    /// What [`crate::canonical::call`] gives, if that is known.
    pub(crate) digest: Option<Digest>,
}

/// Arguments that were read to look for a handoff, with their digest.
pub(crate) struct Parsed(Value, Digest);

impl<'a> Arguments<'a> {
    pub(crate) fn read(text: &'a str, max_depth: usize, masker: Option<&Masker>) -> Self {
        Self::of(text, json::parse(text, max_depth), masker)
    }

    pub(crate) fn into_parsed(self, digest: Digest) -> Option<Parsed> {
        self.unreadable.is_none().then_some(Parsed(self.value, digest))
    }

    pub(crate) fn from_parsed(text: &'a str, Parsed(value, digest): Parsed, masker: &Masker) -> Self {
        Self { digest: Some(digest), ..Self::of(text, Ok(value), Some(masker)) }
    }

    fn of(text: &'a str, parsed: serde_json::Result<Value>, masker: Option<&Masker>) -> Self {
        let mut secrets = Vec::new();
        let masked = match (&parsed, masker) {
            (Ok(value), Some(masker)) => match masker.json(text, value) {
                Cow::Owned(_) => {
                    content::find_secrets(value, &mut secrets);
                    masker.and(&secrets).json(text, value)
                }
                untouched => untouched,
            },
            (Ok(_), None) => text.into(),
            // Text that does not parse cannot be searched for secrets by their names.
            (Err(_), _) => json::quote(&format!("[{} unreadable bytes]", text.len())).into(),
        };
        let (value, unreadable) = match parsed {
            Ok(value) if value.is_object() => (value, None),
            Ok(_) => (Value::Null, Some("they are not an object".into())),
            Err(error) => (Value::Null, Some(error.to_string())),
        };
        Self {
            value,
            sent: text.into(),
            masked,
            masked_set_args: String::new(),
            secrets,
            added: Vec::new(),
            unreadable,
            digest: None,
        }
    }

    pub(crate) fn require_readable(&self) -> Result<(), Refusal> {
        let refusal = |error| {
            Refusal::invalid("json", &format!("the JSON cannot be used: {error}")).because_of(Cause::Circumstance)
        };
        self.unreadable.as_ref().map_or(Ok(()), |error| Err(refusal(error)))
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
        self.digest = None;
        let set = Value::Object(set);
        content::find_secrets(&set, &mut self.secrets);
        (self.sent, self.masked_set_args) =
            (sent.into(), masker.and(&self.secrets).json(&set.to_string(), &set).into_owned());
    }

    /// Stage 3. A replay has no `definition`, and without `is_live` leaves alone what only that could tell.
    pub(crate) fn validate(
        &self,
        policy: &Policy,
        tool: &Tool,
        definition: Option<&Definition>,
        is_live: bool,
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
        if is_live && let Some(twin) = self.case_twin(policy, tool, definition) {
            return Err(Refusal::invalid(
                "json",
                &format!("`{twin:.100}` differs from another argument's name only in case"),
            )
            .because_of(Cause::Circumstance));
        }
        if let Some(max) = tool.max_depth.filter(|&max| json::depth(&self.value) > max) {
            return Err(Refusal::invalid("content.max_depth", &format!("they are nested more than {max} levels deep")));
        }
        match definition.map(|definition| definition.check(&self.value)) {
            Some(Ok(Err(fault))) => return Err(Refusal::invalid("schema", &fault).because_of(Cause::Circumstance)),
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
