//! The commands in the docs. Their policies are compiled by a test of the `policy` crate.

use std::{fs, process::Command};

use testbed::{Redis, free_port};

use crate::support::*;

/// These would serve, or reach a host that the docs have made up, so they are only parsed.
const ONLY_PARSED: [&str; 7] = ["run", "control", "enforcer", "connect", "init", "demo", "cluster"];

fn blocks(text: &str, language: &str) -> Vec<String> {
    text.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().replace("\\\n", " "))
        .collect()
}

fn bash(pawlgate: &testbed::Pawlgate, script: &str) -> std::process::Output {
    let own = pawlgate.command(&[]);
    let path = format!(
        "{}:{}",
        std::path::Path::new(own.get_program()).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    Command::new("bash").args(["-c", script]).current_dir(pawlgate.path("")).env("PATH", path).output().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_command_is_understood_and_those_that_name_nothing_made_up_work() {
    let (upstream, readme) = (
        Upstream::start(&["order.query", "order.refund"]).await,
        fs::read_to_string(in_repository("README.md")).unwrap(),
    );
    let solo = Solo::start(&blocks(&readme, "yaml")[0].replace("9001", &upstream.port.to_string()));
    assert_eq!(solo.agent("ann", "--role support").code("order.query", serde_json::json!({})).await, "ok");

    let mut pages = Vec::from_iter(fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().path()));
    pages.sort();
    let texts = pages
        .iter()
        .filter(|page| page.extension().is_some_and(|it| it == "md"))
        .map(|page| fs::read_to_string(page).unwrap());
    let lines = Vec::from_iter(
        texts
            .chain([readme])
            .flat_map(|text| blocks(&text, "sh"))
            .flat_map(|block| Vec::from_iter(block.lines().map(String::from))),
    );
    let commands = Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix("pawlgate ")));
    let mut worked = 0;
    for command in &commands {
        let words = [" #", " |", " >", " &", " -- "]
            .iter()
            .fold(*command, |words, end| words.split(end).next().unwrap())
            .replace('…', "")
            .replace("\"$", "\"x$");
        let is_parsed =
            ONLY_PARSED.iter().any(|name| words.starts_with(name)) || words.contains("://") || words.contains('$');
        let output = bash(&solo.pawlgate, &format!("pawlgate {words}{}", if is_parsed { " --help" } else { "" }));
        // 1 is for a file or an id that is not there, and 2 for a command that is not understood.
        assert!(
            matches!(output.status.code(), Some(0 | 1 | 3)),
            "pawlgate {command}\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
        worked += usize::from(output.status.success());
    }
    assert!(worked > commands.len() * 2 / 3, "{worked} of {} worked", commands.len());
}

#[test]
fn the_page_on_clusters_makes_one() {
    let (pawlgate, postgres, redis) = (pawlgate(), postgres(), Redis::start(&[]).unwrap());
    pawlgate.write("policy.yaml", "tools: {a: {effect: read}}\nrules: [allow: {}]");
    let blocks = blocks(&fs::read_to_string(in_repository("docs/cluster.md")).unwrap(), "sh");
    let script = ["createdb", "PAWLGATE_JOIN_TOKEN"]
        .map(|word| blocks.iter().find(|block| block.contains(word)).unwrap().as_str())
        .concat();
    let script = ["7400", "7401", "7410", "7411", "7421"]
        .into_iter()
        .fold(script, |script, port| script.replace(port, &format!("$P{port}")));
    let script = script
        .replace("createdb pawlgate", "")
        .replace("postgres://localhost/pawlgate", &postgres.url)
        .replace("redis://localhost", &redis.url);
    let ports =
        String::from_iter(["7400", "7401", "7410", "7411", "7421"].map(|port| format!("P{port}={} ", free_port())));
    // A person is slower than a script, so each command is given time to come true.
    let patient = r#"pawlgate() { case $1 in control | enforcer) command pawlgate "$@" ;; *) for _ in {1..100}; do command pawlgate "$@" && return; sleep 0.3; done; false ;; esac; }"#;
    let last =
        "for _ in {1..200}; do [[ $(pawlgate nodes list | grep -c ' live ') == 2 ]] && exit; sleep 0.3; done; false";
    let output = bash(
        &pawlgate,
        &format!(
            "set -em; trap 'for job in $(jobs -p); do kill -- -$job; done' EXIT; {ports}\n{patient}\n{script}{last}"
        ),
    );
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn bash_completes_commands() {
    let script = r#"source <(pawlgate completions bash); COMP_WORDS=(pawlgate appro) COMP_CWORD=1; _pawlgate pawlgate appro pawlgate; echo "${COMPREPLY[@]}""#;
    assert_eq!(String::from_utf8_lossy(&bash(&pawlgate(), script).stdout).trim(), "approvals");
}
