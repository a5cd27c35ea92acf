//! Edits a policy's text so that its comments and layout stay.

use std::str::FromStr;

use serde_json::Value;
use yaml_edit::{Document, YamlFile, YamlNode};

/// A text, and the data that it should read as. Where anchors or odd layout make the two part, [`Self::text`] fails.
pub(super) struct Draft {
    file: YamlFile,
    data: Value,
    is_json: bool,
}

impl Draft {
    pub(super) fn new(source: &str) -> Option<Self> {
        Some(Self {
            file: YamlFile::from_str(source).ok()?,
            data: policy::to_value(source).ok()?,
            is_json: source.trim_start().starts_with('{'),
        })
    }

    pub(super) fn text(&self) -> Option<String> {
        Some(self.file.to_string()).filter(|text| policy::to_value(text).is_ok_and(|data| data == self.data))
    }

    pub(super) fn get(&self, path: &[&str]) -> Option<&Value> {
        path.iter().try_fold(&self.data, |value, key| {
            if value.is_array() { value.get(key.parse::<usize>().ok()?) } else { value.get(key) }
        })
    }

    /// Sets a member of a mapping, and makes the mapping if it must.
    pub(super) fn set(&mut self, path: &[&str], value: Value) -> Option<()> {
        let (key, parent) = path.split_last()?;
        if self.get(parent).is_none() {
            return self.set(parent, Value::from_iter([(*key, value)]));
        }
        let (node, written) = (self.node(parent)?, Document::from_str(&self.write(&value)).ok()?);
        match &value {
            Value::Array(_) => node.as_mapping()?.set(*key, written.as_sequence()?),
            Value::Object(_) => node.as_mapping()?.set(*key, written.as_mapping()?),
            _ => node.as_mapping()?.set(*key, written.as_scalar()?),
        }
        self.data_at(parent)?.as_object_mut()?.insert((*key).into(), value);
        Some(())
    }

    pub(super) fn remove(&mut self, path: &[&str]) -> Option<()> {
        let (key, parent) = path.split_last()?;
        match (self.node(parent)?, self.data_at(parent)?) {
            (YamlNode::Sequence(items), Value::Array(data)) => {
                let index = key.parse().ok().filter(|&index| index < data.len())?;
                drop((items.remove(index), data.remove(index)));
            }
            (YamlNode::Mapping(members), Value::Object(data)) => drop((members.remove(*key), data.remove(*key))),
            _ => return None,
        }
        Some(())
    }

    fn node(&self, path: &[&str]) -> Option<YamlNode> {
        let root = YamlNode::Mapping(self.file.document()?.as_mapping()?);
        path.iter().try_fold(
            root,
            |node, key| if node.is_sequence() { node.get_item(key.parse().ok()?) } else { node.get(*key) },
        )
    }

    fn data_at(&mut self, path: &[&str]) -> Option<&mut Value> {
        path.iter().try_fold(&mut self.data, |value, key| {
            if value.is_array() { value.get_mut(key.parse::<usize>().ok()?) } else { value.get_mut(key) }
        })
    }

    /// In flow style, with quotes only where they are needed.
    fn write(&self, value: &Value) -> String {
        let is_plain = |text: &str| {
            !self.is_json
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
                && policy::to_value(text).is_ok_and(|read| read == text)
        };
        match value {
            Value::String(text) if is_plain(text) => text.clone(),
            Value::Array(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.write(item))).join(", "))
            }
            Value::Object(members) => {
                let members = members
                    .iter()
                    .map(|(key, value)| format!("{}: {}", self.write(&key.as_str().into()), self.write(value)));
                format!("{{{}}}", Vec::from_iter(members).join(", "))
            }
            plain => plain.to_string(),
        }
    }
}
