use serde_json::{Value, json};

/// What a client can be asked for, in few enough forms that sessions can be shared.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Abilities(pub u8);

const POINTERS: [&str; 5] = ["/elicitation/form", "/elicitation/url", "/sampling", "/sampling/tools", "/roots"];

impl Abilities {
    pub const ALL: Self = Self(0b11111);

    /// `capabilities` is JSON text.
    pub fn of(capabilities: &str) -> Self {
        if capabilities == "{}" {
            return Self::default();
        }
        let declared: Value = serde_json::from_str(capabilities).unwrap_or_default();
        let has = |pointer| declared.pointer(pointer).is_some_and(Value::is_object);
        let bits = (0..).zip(POINTERS).fold(0, |bits, (place, pointer)| bits | u8::from(has(pointer)) << place);
        // With no mode named, elicitation means forms.
        Self(bits | u8::from(has("/elicitation") && !has("/elicitation/url")))
    }

    pub fn takes_forms(self) -> bool {
        self.0 & 1 != 0
    }

    pub(super) fn take(self, method: &str) -> bool {
        0 != self.0
            & match method {
                "elicitation/create" => 0b11,
                "sampling/createMessage" => 0b100,
                "roots/list" => 0b10000,
                _ => 0,
            }
    }

    pub(super) fn json(self) -> String {
        let mut capabilities = json!({});
        for (_, pointer) in (0..).zip(POINTERS).filter(|(place, _)| self.0 >> place & 1 != 0) {
            pointer.split('/').skip(1).try_fold(&mut capabilities, |within, key| {
                Some(within.as_object_mut()?.entry(key).or_insert(json!({})))
            });
        }
        capabilities.to_string()
    }
}
