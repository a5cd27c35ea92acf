//! `policy test`.

use std::{fs, path::Path};

use crate::support::*;

#[test]
fn the_examples_pass_their_scenarios() {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/examples")).unwrap();
    let policies = files
        .filter_map(|entry| Some(entry.unwrap().path().to_str()?.strip_suffix(".test.yaml")?.to_owned() + ".yaml"));
    let passed: Vec<_> =
        policies.map(|policy| pawlgate().json(&["policy", "test", &policy])["passed"].as_u64().unwrap()).collect();
    assert!(passed.iter().sum::<u64>() >= 4, "{passed:?}");
}

#[test]
fn a_failure_names_its_line_in_the_exit_code_and_in_junit() {
    let pawlgate = pawlgate();
    pawlgate.write("p.yaml", "tools: {a: {effect: read}}\nrules: [allow: {when: now.getHours() < 18}]\nlimits: {cap: {calls: 2, window: 1h}}");
    assert_contains(&pawlgate.error(&["policy", "test", "p.yaml"]), "write them in p.test.yaml");
    pawlgate.write(
        "p.test.yaml",
        "\u{feff}scenarios:\r
  - name: time passes\r
    steps:\r
      - {call: a, args: {n: '{n}'}, times: 2}\r
      - {call: a, expect: refuse, rule: cap}\r
      - wait: 1h2m\r
      - {call: a}\r
  - {name: 夜里, at: '2027-01-04T23:00:00Z', steps: [{call: a, expect: not_allowed}]}\r
  - name: a <wrong> & one\r
    steps:\r
      - {call: a, args: {n: '{n}'}, times: 3}\r
",
    );
    let text = pawlgate.error(&["policy", "test", "p.yaml", "--junit", "out.xml"]);
    assert_contains(&text, "p.test.yaml:11: call 3 of 3 to `a`: expected allow, but got quota_exceeded by `cap`.");
    assert_contains(&text, "2 of 3 scenario(s) passed.");
    let junit = fs::read_to_string(pawlgate.path("out.xml")).unwrap();
    for wanted in [r#"tests="3""#, r#"failures="1""#, "a &lt;wrong&gt; &amp; one", "<failure message="] {
        assert_contains(&junit, wanted);
    }
    for (steps, wanted) in [
        (
            "[{call: a, expect: quota_exceded}]",
            "p.test.yaml:1:49: no verdict or code named `quota_exceded`; closest is `quota_exceeded`",
        ),
        ("[{call: a, expct: allow}]", "closest is `expect`"),
        ("[{call: aa, expect: refuse}]", "no tool named `aa`; closest is `a`"),
        ("[{wait: 1s}]", "has no `call`"),
    ] {
        pawlgate.write("p.test.yaml", &format!("scenarios: [{{name: n, steps: {steps}}}]"));
        assert_contains(&pawlgate.error(&["policy", "test", "p.yaml"]), wanted);
    }
}
