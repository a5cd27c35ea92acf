//! The functions that conditions can call: CEL's standard ones, its string extension, and ours.

use std::sync::{Arc, LazyLock};

use cel::{
    Env, ExecutionError, RuntimeOptions,
    common::{
        types::{CelBool, CelString, STRING_TYPE},
        value::CowVal,
    },
};
use quick_cache::sync::Cache;
use regex::Regex;

/// Steps of `all`, `exists`, `map` and the like in one evaluation.
const MAX_ITERATIONS: u64 = 100_000;

/// To suggest from. Whether a function exists is asked of [`ENV`].
pub(super) const NAMES: &[&str] = &[
    "all",
    "bool",
    "bytes",
    "charAt",
    "contains",
    "double",
    "duration",
    "endsWith",
    "exists",
    "exists_one",
    "filter",
    "getDate",
    "getDayOfMonth",
    "getDayOfWeek",
    "getDayOfYear",
    "getFullYear",
    "getHours",
    "getMinutes",
    "getMonth",
    "getSeconds",
    "has",
    "indexOf",
    "int",
    "join",
    "lastIndexOf",
    "lowerAscii",
    "map",
    "matches",
    "path_within",
    "replace",
    "size",
    "split",
    "startsWith",
    "string",
    "substring",
    "timestamp",
    "trim",
    "type",
    "uint",
    "upperAscii",
];

#[expect(clippy::expect_used, reason = "the declarations are constants, and every test of a condition makes them")]
pub(super) static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    env.add_extension(cel::extensions::strings)
        .and_then(|()| env.add_overload("path_within", "path_within", vec![STRING_TYPE, STRING_TYPE], path_within))
        .and_then(|()| env.add_overload("matches", "matches", vec![STRING_TYPE, STRING_TYPE], matches))
        .and_then(|()| env.add_member_overload("matches", "string_matches", STRING_TYPE, vec![STRING_TYPE], matches))
        .expect("distinct declarations");
    Arc::new(env)
});

/// The library's `matches` compiles its pattern at every call. Patterns are literals, so these are few.
pub(super) fn regex(pattern: &str) -> Result<Arc<Regex>, regex::Error> {
    static COMPILED: LazyLock<Cache<String, Arc<Regex>>> = LazyLock::new(|| Cache::new(16_384));
    COMPILED.get_or_insert_with(pattern, || Regex::new(pattern).map(Arc::new))
}

fn matches<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    of_two_strings(&args, |text, pattern| Some(regex(pattern).ok()?.is_match(text)))
}

fn path_within<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    of_two_strings(&args, |path, folder| {
        // Where a backslash parts folders `..\` escapes, and where it does not `docs\x` is outside `docs`.
        let within = |separators: &[char]| {
            let (inner, outer) = (normalise(path, separators), normalise(folder, separators));
            inner.strip_prefix(outer.as_slice()).is_some_and(|rest| !matches!(rest.first(), Some(&(".." | "/"))))
        };
        Some(!folder.is_empty() && !path.contains('\0') && within(&['/']) && within(&['/', '\\']))
    })
}

/// The parts of `path`, with `/` first if it is absolute, and `..` only at the start of a relative one.
fn normalise<'a>(path: &'a str, separators: &[char]) -> Vec<&'a str> {
    let mut parts = if path.starts_with(separators) { vec!["/"] } else { Vec::new() };
    for part in path.split(separators) {
        match (part, parts.last()) {
            ("" | ".", _) | ("..", Some(&"/")) => {}
            ("..", Some(&last)) if last != ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts
}

fn of_two_strings<'b, 'v>(
    args: &[CowVal<'b, 'v>],
    test: impl Fn(&str, &str) -> Option<bool>,
) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let text = |index: usize| Some(args.get(index)?.downcast_ref::<CelString>()?.inner());
    let result = text(0).zip(text(1)).and_then(|(first, second)| test(first, second));
    result.map(|result| CowVal::owned(CelBool::from(result))).ok_or(ExecutionError::MissingArgumentOrTarget)
}
