//! Standard output carries a command's data and nothing else.

use std::io::{self, Write};

use chrono::{DateTime, SecondsFormat};
use comfy_table::{Table, presets};
use serde_json::Value;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    pub(crate) fn print(self, json: &Value, text: impl AsRef<str>) -> io::Result<()> {
        match text.as_ref().trim_end() {
            _ if self.json => writeln!(io::stdout(), "{json}"),
            "" => Ok(()),
            text => writeln!(io::stdout(), "{}", visible(text, &['\n', '\t'])),
        }
    }

    /// Prints `rows`, which are JSON objects; as a table, only their members that `columns` name.
    pub(crate) fn table(self, rows: Vec<Value>, columns: &[&str], if_empty: &str) -> io::Result<()> {
        if rows.is_empty() && !self.json {
            eprintln!("{if_empty}");
        }
        let mut table = Table::new();
        table
            .load_preset(presets::NOTHING)
            .set_header(columns.iter().map(|column| column.to_uppercase().replace('_', " ")));
        for row in &rows {
            table.add_row(columns.iter().map(|&column| match row.get(column) {
                Some(Value::String(text)) => visible(text, &[]),
                Some(Value::Array(items)) if !items.is_empty() => {
                    visible(&items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(","), &[])
                }
                None | Some(Value::Null | Value::Array(_)) => "-".into(),
                Some(other) => visible(&other.to_string(), &[]),
            }));
        }
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        let text = if rows.is_empty() { String::new() } else { table.trim_fmt() };
        self.print(&rows.into(), text)
    }
}

/// Text from users and servers must not steer the terminal.
pub(crate) fn visible(text: &str, allowed: &[char]) -> String {
    let steers = |char: char| char.is_control() || matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(
            |char| {
                if steers(char) && !allowed.contains(&char) { char.escape_default().to_string() } else { char.into() }
            },
        )
        .collect()
}

pub(crate) fn timestamp(micros: i64, precision: SecondsFormat) -> String {
    DateTime::from_timestamp_micros(micros).unwrap_or_default().to_rfc3339_opts(precision, true)
}

/// In the API an empty text or a zero time means none.
pub(crate) fn some<T: AsRef<str>>(text: T) -> Option<T> {
    (!text.as_ref().is_empty()).then_some(text)
}

pub(crate) fn some_time(micros: i64) -> Option<String> {
    (micros != 0).then(|| timestamp(micros, SecondsFormat::Secs))
}

pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// An error with its causes, without gRPC's wrapping and without saying anything twice.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut text = String::new();
    for cause in error.chain() {
        let cause =
            cause.downcast_ref::<tonic::Status>().map_or_else(|| cause.to_string(), |status| status.message().into());
        if !text.contains(&cause) {
            text.extend([if text.is_empty() { "" } else { ": " }, &cause]);
        }
    }
    visible(&text, &['\n'])
}
