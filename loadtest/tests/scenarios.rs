//! The harness against a debug build, which `tests/run` has made beside it.
#![expect(clippy::unwrap_used, reason = "in a test, a panic is how to fail")]

use std::process::{Command, Output};

use serde_json::Value;

fn harness(words: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_pawlgate-loadtest")).args(words.split(' ')).output().unwrap()
}

#[test]
fn a_race_admits_exactly_its_quota_and_is_reported_with_plots() {
    let page = format!("{}/race.html", env!("CARGO_TARGET_TMPDIR"));
    let output = harness(&format!("race --connections 3 --rate 30 --json --html {page}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let rows: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&rows[0]["Answer"], &rows[0]["Calls"]), (&"ok".into(), &6.into()));
    assert_eq!(std::fs::read_to_string(page).unwrap().matches("<svg").count(), 4);
}
