//! A first guess at what each tool does.

use policy::Definition;
use serde_json::Value;

use super::plain;

const LONGEST_NAME: usize = 64;
const READS: [&str; 14] = [
    "get", "list", "read", "search", "find", "show", "describe", "view", "lookup", "status", "log", "diff", "count",
    "echo",
];
const CHANGES: [&str; 14] =
    ["set", "create", "update", "add", "write", "send", "post", "put", "run", "execute", "mark", "edit", "and", "or"];
const ENDS: [&str; 8] = ["delete", "remove", "drop", "destroy", "purge", "refund", "transfer", "pay"];
const LINKS: [&str; 3] = ["url", "uri", "link"];
/// The last words of the names of arguments that say to whom or to what.
const TARGETS: [&str; 21] = [
    "to",
    "cc",
    "bcc",
    "recipient",
    "email",
    "address",
    "user",
    "username",
    "owner",
    "channel",
    "account",
    "iban",
    "id",
    "path",
    "file",
    "filename",
    "destination",
    "repo",
    "branch",
    "url",
    "host",
];

/// Its line under `tools`, and whether it writes.
pub(super) fn entry(definition: &Definition, upstream: &str, prefix: &str) -> (String, bool) {
    let json: Value = serde_json::from_str(&definition.json).unwrap_or_default();
    let hint = |name: &str| json.pointer(&format!("/annotations/{name}Hint")).and_then(Value::as_bool);
    let (own, arguments) = (words(&definition.name), Vec::from_iter(definition.properties().into_iter().flatten()));
    let says = |verbs: &[&str]| own.iter().any(|word| verbs.contains(&word.as_str()));
    let ending_in = |kinds: &[&str]| {
        let is_one = |word: &String| {
            kinds.contains(&word.as_str()) || word.strip_suffix('s').is_some_and(|word| kinds.contains(&word))
        };
        Vec::from_iter(
            arguments
                .iter()
                .filter(|name| !name.contains(['.', '[']) && words(name).last().is_some_and(is_one))
                .map(|name| plain(name)),
        )
    };
    let is_read =
        hint("readOnly").unwrap_or_else(|| (says(&READS) || says(&["fetch"])) && !says(&CHANGES) && !says(&ENDS));
    let (effect, targets) = match ending_in(&LINKS) {
        links if is_read && !links.is_empty() && hint("openWorld") != Some(false) => ("fetch", links),
        _ if is_read => ("read", Vec::new()),
        _ if hint("destructive").unwrap_or_else(|| says(&ENDS)) => ("irreversible", ending_in(&TARGETS)),
        _ => ("write", ending_in(&TARGETS)),
    };
    // A `*` would make a glob of it, and a colon a resource.
    let full = [prefix, &definition.name].concat();
    let mut name = full.replace(['*', ':'], "_");
    if name.chars().count() > LONGEST_NAME {
        name = format!("{name:.55}_{:.8}", blake3::hash(name.as_bytes()).to_hex());
    }
    let keys = [
        Some(format!("upstream: {}", plain(upstream))),
        (name != full).then(|| format!("upstream_name: {}", plain(&definition.name))),
        Some(format!("effect: {effect}")),
        (!targets.is_empty()).then(|| format!("targets: [{}]", targets.join(", "))),
    ];
    let note = if hint("readOnly").is_none() { "   # guessed from its name" } else { "" };
    (format!("  {}: {{{}}}{note}\n", plain(&name), Vec::from_iter(keys.into_iter().flatten()).join(", ")), !is_read)
}

fn words(name: &str) -> Vec<String> {
    let parted = String::from_iter(name.chars().zip(" ".chars().chain(name.chars())).flat_map(|(char, last)| {
        (char.is_uppercase() && last.is_lowercase()).then_some(' ').into_iter().chain([char])
    }));
    parted
        .to_lowercase()
        .split(|char: char| !char.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

/// Tasks are not served, so such a tool could never be called.
pub(super) fn needs_task(definition: &Definition) -> bool {
    serde_json::from_str::<Value>(&definition.json)
        .is_ok_and(|json| json.pointer("/execution/taskSupport").is_some_and(|it| it == "required"))
}
