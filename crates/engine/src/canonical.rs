//! Hashes of JSON values that ignore how they were written: key order, spaces, escapes, `1.0` for `1`.

use content::json::Object;
use ledger::{Digest, Digester};
use serde_json::Value;

use crate::arguments::Arguments;

/// From here on a double may stand for several integers.
const EXACT_DOUBLES: f64 = (1u64 << 53) as f64;

/// A tool with all of its arguments.
pub(crate) fn call(key: &[u8; 32], tool: &str, arguments: &Arguments) -> Digest {
    let names = arguments.value.as_object().into_iter().flat_map(|members| members.keys());
    arguments.digest.unwrap_or_else(|| digest(key, "call", tool, arguments, names))
}

/// That a tool succeeded with these values of the arguments in `same`.
pub(crate) fn fact(key: &[u8; 32], tool: &str, arguments: &Arguments, same: &[String]) -> Digest {
    digest(key, "succeeded", tool, arguments, same.iter())
}

/// The idempotency key that the arguments in `names` make. To a tool, `7` and `"7"` are one order.
pub(crate) fn key(key: &[u8; 32], tool: &str, arguments: &Arguments, names: &[String]) -> Digest {
    let mut digester = Digester::default();
    for name in names {
        let text = match arguments.value.get(name) {
            Some(Value::String(text)) => text.clone(),
            Some(Value::Number(number)) if !number.is_f64() => number.to_string(),
            Some(value) if let Some(double) = value.as_f64().filter(|double| double.abs() < EXACT_DOUBLES) => {
                (double + 0.0).to_string()
            }
            _ => digest(key, "key", tool, arguments, std::iter::once(name)).as_str().into(),
        };
        digester.part(text.as_bytes());
    }
    digester.finish_keyed(key)
}

/// Texts that only holders of `key` can match against a guess.
pub(crate) fn keyed(key: &[u8; 32], parts: &[&str]) -> Digest {
    let mut digester = Digester::default();
    parts.iter().for_each(|part| digester.part(part.as_bytes()));
    digester.finish_keyed(key)
}

fn digest<'a>(
    key: &[u8; 32],
    kind: &str,
    tool: &str,
    arguments: &Arguments,
    names: impl Iterator<Item = &'a String>,
) -> Digest {
    let mut digester = Digester::default();
    digester.part(kind.as_bytes());
    digester.part(tool.as_bytes());
    let mut written = None;
    for name in names {
        digester.part(name.as_bytes());
        if !add(&mut digester, arguments.value.get(name).unwrap_or(&Value::Null)) {
            // Two long ids must not pass for one, so their digits count.
            let written = written.get_or_insert_with(|| {
                let object = Object::parse(&arguments.sent).unwrap_or_default();
                object
                    .iter()
                    .map(|(name, json)| (name.to_owned(), json.to_owned()))
                    .collect::<foldhash::HashMap<_, _>>()
            });
            digester.part(written.get(name).map_or("", String::as_str).as_bytes());
        }
    }
    digester.finish_keyed(key)
}

/// Returns false if `value` holds a number that parsing may have rounded.
fn add(digester: &mut Digester, value: &Value) -> bool {
    let mut tagged = |tag: &[u8], bytes: &[u8]| [tag, bytes].into_iter().for_each(|part| digester.part(part));
    match value {
        Value::Null => tagged(b"0", b""),
        Value::Bool(value) => tagged(b"b", &[u8::from(*value)]),
        Value::String(text) => tagged(b"s", text.as_bytes()),
        Value::Number(number) => match (number.as_i128(), number.as_f64().unwrap_or_default()) {
            (Some(int), _) => tagged(b"i", &int.to_le_bytes()),
            (None, double) if double.abs() >= EXACT_DOUBLES => return false,
            (None, double) if double.fract() == 0.0 => tagged(b"i", &(double as i128).to_le_bytes()),
            (None, double) => tagged(b"d", &double.to_le_bytes()),
        },
        Value::Array(items) => {
            tagged(b"a", &(items.len() as u32).to_le_bytes());
            return items.iter().all(|item| add(digester, item));
        }
        Value::Object(members) => {
            tagged(b"o", &(members.len() as u32).to_le_bytes());
            return members.iter().all(|(name, value)| {
                digester.part(name.as_bytes());
                add(digester, value)
            });
        }
    }
    true
}
