use std::{borrow::Cow, collections::BTreeSet, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::walk::{string_length, value_length};

type Members<'a> = Vec<(Cow<'a, str>, Cow<'a, str>)>;

/// One level of a JSON object, whose values stay text. Members that are not edited keep their order
/// and their bytes, and an object that is not edited at all is its original text.
#[derive(Clone, Debug, Default)]
pub struct Object<'a> {
    members: Members<'a>,
    original: Option<&'a str>,
}

impl<'a> Object<'a> {
    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        if super::is_plainly_valid(json) { Self::split(json) } else { Self::parse_slowly(json) }
    }

    /// It takes any depth, and names what is wrong.
    fn parse_slowly(json: &'a str) -> serde_json::Result<Self> {
        let mut deserializer = serde_json::Deserializer::from_str(json);
        let members = deserializer.deserialize_map(MembersVisitor)?;
        deserializer.end()?;
        Self::of(members, json)
    }

    /// [`Self::parse`] for a text that is known to be valid JSON, such as a member of another object.
    pub fn split(json: &'a str) -> serde_json::Result<Self> {
        let members = || {
            let (mut rest, mut members) =
                (json.trim_ascii_start().strip_prefix('{')?.trim_ascii_start(), Members::with_capacity(8));
            while rest.starts_with('"') {
                let (key, after) = rest.split_at_checked(string_length(rest.as_bytes()))?;
                let after = after.trim_ascii_start().strip_prefix(':')?;
                let (value, after) = after.split_at_checked(value_length(after.as_bytes()))?;
                members.push((super::string(key)?, value.trim_ascii().into()));
                rest = after.strip_prefix(',').unwrap_or(after).trim_ascii_start();
            }
            Some(members)
        };
        members().map_or_else(|| Self::parse_slowly(json), |members| Self::of(members, json))
    }

    fn of(members: Members<'a>, json: &'a str) -> serde_json::Result<Self> {
        let object = Self { members, original: Some(json) };
        match object.first_repeat(Cow::Borrowed) {
            Some(key) => Err(Error::custom(super::strict::duplicate(key))),
            None => Ok(object),
        }
    }

    /// The JSON text of a member.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    /// The JSON text of a member that has not been edited, for as long as the original lives.
    pub fn borrow(&self, key: &str) -> Option<&'a str> {
        match self.members.iter().find(|(name, _)| name == key)? {
            (_, Cow::Borrowed(value)) => Some(value),
            (_, Cow::Owned(_)) => None,
        }
    }

    /// A member that is a string.
    pub fn string(&self, key: &str) -> Option<Cow<'a, str>> {
        super::string(self.borrow(key)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.members.iter().map(|(key, value)| (key.as_ref(), value.as_ref()))
    }

    /// The members that have not been edited.
    pub fn into_members(self) -> impl Iterator<Item = (Cow<'a, str>, &'a str)> {
        self.members
            .into_iter()
            .filter_map(|(key, value)| if let Cow::Borrowed(value) = value { Some((key, value)) } else { None })
    }

    /// A key that differs from an earlier one only in case. Go's decoder takes those for one field.
    pub fn case_twin(&self) -> Option<&str> {
        self.first_repeat(super::fold_case)
    }

    /// Sets a member to `json`, which must be JSON text.
    pub fn set(&mut self, key: &'a str, json: impl Into<Cow<'a, str>>) {
        let json = json.into();
        match self.members.iter_mut().find(|(name, _)| name == key) {
            Some((_, value)) if std::ptr::eq(value.as_ref(), json.as_ref()) || *value == json => {
                return;
            }
            Some((_, value)) => *value = json,
            None => self.members.push((key.into(), json)),
        }
        self.original = None;
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        let before = self.members.len();
        self.members.retain(|(key, _)| keep(key));
        if self.members.len() != before {
            self.original = None;
        }
    }

    /// Replaces each value for which `edit` returns new JSON text.
    pub fn edit(&mut self, mut edit: impl FnMut(&str, &str) -> Option<String>) {
        for (key, value) in &mut self.members {
            if let Some(edited) = edit(key, value) {
                *value = edited.into();
                self.original = None;
            }
        }
    }

    pub fn text(&self) -> Cow<'a, str> {
        if let Some(original) = self.original {
            return original.into();
        }
        let mut text =
            String::with_capacity(self.iter().map(|(key, value)| key.len() + value.len() + 4).sum::<usize>() + 2);
        text.push('{');
        for (key, value) in self.iter() {
            if text.len() > 1 {
                text.push(',');
            }
            if key.bytes().any(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
                text.extend([&super::quote(key), ":", value]);
            } else {
                text.extend(["\"", key, "\":", value]);
            }
        }
        text.push('}');
        text.into()
    }

    fn first_repeat<'s>(&'s self, fold: impl Fn(&'s str) -> Cow<'s, str>) -> Option<&'s str> {
        let mut keys = self.iter().map(|(key, _)| key);
        if self.members.len() > 16 {
            let mut seen = BTreeSet::new();
            return keys.find(|key| !seen.insert(fold(key)));
        }
        let mut seen = SmallVec::<[Cow<str>; 16]>::new();
        keys.find(|key| {
            let folded = fold(key);
            let repeats = seen.contains(&folded);
            seen.push(folded);
            repeats
        })
    }
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Members<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Members::with_capacity(8);
        while let Some((Key(key), value)) = map.next_entry::<Key, &RawValue>()? {
            members.push((key, value.get().into()));
        }
        Ok(members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untouched_members_keep_their_bytes() {
        let json = r#"{ "big": 123456789012345678901234567890.10, "q\"": "\u00e9", "n": 1 }"#;
        let mut object = Object::parse(json).unwrap();
        object.set("n", "1");
        assert_eq!(object.text(), json);
        object.set("n", "2");
        assert_eq!(object.text(), r#"{"big":123456789012345678901234567890.10,"q\"":"\u00e9","n":2}"#);
    }

    #[test]
    fn valid_json_splits_as_it_parses() {
        let members = |object: serde_json::Result<Object>| {
            object.map(|it| format!("{:?}", it.members)).map_err(|error| error.to_string())
        };
        for json in [
            r#" { "a" : [1, {"b": "]}\\"}] , "c\"": "x\\\",}" ,"d":-1.5e3 , "e":{}, "é":null} "#,
            "{}",
            "[1]",
            "5",
            r#"{"a":1,"\u0061":2}"#,
            r#"{"\ud800":1}"#,
        ] {
            assert_eq!(members(Object::split(json)), members(Object::parse_slowly(json)), "{json}");
        }
        let (mut random, signs) = (fastrand::Rng::with_seed(1), br#"{}[]",:\ uD8e.-+0NI/x"#.iter().chain(b"\n\x0c\0"));
        let signs = Vec::from_iter(signs);
        for _ in 0..50_000 {
            let mut json = br#"{"a":[0,-1.5e3,true,{"b":"c\n\ud83d\ude00"}],"d":null}"#.to_vec();
            for _ in 0..random.usize(1..3) {
                let at = random.usize(..json.len());
                json.splice(at..at + random.usize(..2), random.choice(&signs).filter(|_| random.bool()).map(|it| **it));
            }
            let json = str::from_utf8(&json).unwrap();
            assert_eq!(members(Object::parse(json)), members(Object::parse_slowly(json)), "{json}");
        }
    }

    #[test]
    fn equal_keys_are_refused_however_they_are_spelt() {
        let many: String = (0..40).map(|n| format!(r#""k{n}":0,"#)).collect();
        for json in [r#"{"a":1,"\u0061":2}"#.to_owned(), format!(r#"{{{many}"k7":1}}"#)] {
            assert!(Object::parse(&json).unwrap_err().to_string().contains("appears twice"));
        }
        assert_eq!(Object::parse(r#"{"params":1,"paramſ":2}"#).unwrap().case_twin(), Some("paramſ"));
        assert_eq!(Object::parse(r#"{"name":1,"Other":2}"#).unwrap().case_twin(), None);
    }
}
