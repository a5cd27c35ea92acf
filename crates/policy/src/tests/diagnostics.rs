use crate::Policy;

const TOOLS: &str = "tools:
  order.query: {effect: read, action: 'order:read', resource: 'order/{caller.tenant}/{args.id}', allow_params: [id]}
  order.refund: {effect: write, allow_params: [id, amount]}
";

/// The faults of a policy whose line 4 begins `rest`, as `line:column: message`.
fn faults(rest: &str) -> String {
    let faults = Policy::compile(&format!("{TOOLS}{rest}"), None).err().unwrap_or_else(|| panic!("accepted: {rest}"));
    faults
        .0
        .iter()
        .map(|fault| format!("{}:{}: {}", fault.line, fault.column, fault.message))
        .collect::<Vec<_>>()
        .join("\n")
}

#[track_caller]
fn assert_faults(cases: &[(&str, &str)], wrap: impl Fn(&str) -> String) {
    let wrong = cases
        .iter()
        .map(|(text, wanted)| (text, wanted, faults(&wrap(text))))
        .filter(|(_, wanted, found)| !found.contains(**wanted));
    assert_eq!(wrong.collect::<Vec<_>>(), []);
}

#[test]
fn a_fault_is_shown_under_its_line() {
    let source = format!("\u{feff}{TOOLS}rules:\n  - allow: {{tools: [order.query, order.refnd]}}\n");
    let rendered = Policy::compile(&source, None).err().unwrap().render("refunds.yaml", &source);
    let expected = "\
refunds.yaml:5:34: no tool named `order.refnd`; closest is `order.refund`
      - allow: {tools: [order.query, order.refnd]}
                                     ^";
    assert_eq!(rendered, expected);
}

#[test]
fn misspelt_names_point_at_their_line_and_the_nearest_name() {
    let cases = [
        ("- allow: {tols: [order.query]}", "5:11: no key named `tols`; closest is `tools`"),
        ("- allow: {effects: [wirte]}", "5:21: no choice named `wirte`; closest is `write`"),
        ("- allow: {actions: ['order:raed']}", "5:21: no action named `order:raed`; closest is `order:read`"),
        ("- allow: {when: caler.user == 'a'}", "5:17: no variable named `caler`; closest is `caller`"),
        ("- allow: {when: caller.tennant == 'a'}", "5:17: no field of `caller` named `tennant`; closest is `tenant`"),
        ("- allow: {when: args.amout > 5}", "5:17: no argument named `amout`; closest is `amount`"),
        ("- allow: {when: \"has(args.amout)\"}", "closest is `amount`"),
        ("- allow: {when: \"args['amout'] > 5\"}", "closest is `amount`"),
        (
            "- allow: {when: caller.user.startswith('a')}",
            "5:17: no function named `startswith`; closest is `startsWith`",
        ),
        ("- allow: {when: tool.effect == 'wirte'}", "closest is `write`"),
        ("- allow: {when: \"tool.name in ['order.qery']\"}", "closest is `order.query`"),
        (
            "- allow: {resources: ['order/{caller.tenent}/*']}",
            "5:23: no field of `caller` named `tenent`; closest is `tenant`",
        ),
        (
            "- allow: {}\n- {}\n- deny: {tools: [x]}",
            "6:3: a rule has exactly one of `allow`, `deny` and `approve`\n7:18: no tool named `x`",
        ),
    ];
    assert_faults(&cases, |rule| format!("rules:\n{rule}"));
}

#[test]
fn rules_that_cannot_work_are_refused() {
    let deep = format!("- allow: {{when: '{}true{}'}}", "(!".repeat(3000), ")".repeat(3000));
    let cases = [
        ("- allow:", "write `{}`"),
        ("- allow:\n    tools:\n    # - order.query", "a list must stand here"),
        ("- allow: {roles: []}", "an empty list can never match"),
        ("- allow:\n    when:", "6:"),
        ("- allow: {tools: [order.query], effects: [write]}", "can never match"),
        ("- allow: {resources: ['orders/*']}", "can never match"),
        ("- allow: {resources: ['order/*/a/b']}", "can never match"),
        ("- allow: {when: 1 > 2}", "is never true"),
        ("- allow: {when: 'args.amount >'}", "is not valid CEL"),
        ("- allow: {when: caller.user}", "must give true or false, but gives a string"),
        ("- allow: {when: caller.roles == 'admin'}", "compares a list with a string; `in` looks"),
        ("- allow: {when: caller.roles.contains('admin')}", "`in` looks"),
        ("- allow: {when: caller.delegation_depth > '1'}", "compares a number with a string"),
        ("- allow: {when: risk.score > 1}", "only to conditions that ask for approval"),
        ("- approve: {when: risk.scor > 1}", "closest is `score`"),
        ("- allow: {when: 'path_within(args.id)'}", "takes 1 argument"),
        ("- allow: {when: \"caller.user.matches('(')\"}", "not a regular expression"),
        ("- allow: {when: caller.user.matches(args.id)}", "must be a literal"),
        ("- {name: a, allow: {}}\n- {name: a, deny: {}}", "already a rule named `a`"),
        ("- deny: {roles: ['{caller.tenant}-banned']}", "only `resources` are templates"),
        ("- approve: {by: ''}", "`by` names a group"),
        (&deep, "is not valid CEL"),
    ];
    assert_faults(&cases, |rule| format!("rules:\n{rule}"));
}

#[test]
fn limits_that_cannot_work_are_refused() {
    let cases = [
        ("{calls: 5}", "needs either a sliding `window` or a calendar `period`"),
        ("{calls: 5, window: 1m, period: day}", "and not both"),
        ("{calls: 5, rate: 1/s}", "exactly one of"),
        ("{calls: 1.5, window: 1m}", "a whole number"),
        ("{calls: -1, window: 1m}", "a whole number"),
        ("{calls: 5, window: 60}", "is not a duration"),
        ("{calls: 5, window: 1M}", "is not a duration"),
        ("{calls: 5, window: 0s}", "between a millisecond"),
        ("{calls: 5, window: 1m, burst: 2}", "no meaning in a limit with `calls`"),
        ("{rate: 50}", "is not a rate"),
        ("{rate: 5/fortnight}", "is not a rate"),
        ("{sum: args.amount, window: 1m}", "needs `max`"),
        ("{sum: args.amount, max: 1e12, window: 1m}", "9 billion"),
        ("{sum: args.amont, max: 1, window: 1m}", "closest is `amount`"),
        ("{calls: 5, window: 1m, per: [users]}", "closest is `user`"),
        ("{calls: 5, window: 1m, warn_at: 80}", "such as `0.8`"),
    ];
    assert_faults(&cases, |limit| format!("rules: []\nlimits:\n  cap: {limit}"));
}

#[test]
fn other_settings_that_cannot_work_are_refused() {
    let cases = [
        ("  a: {}", "4:6: `effect` is required here"),
        ("  order.query: {effect: read}", "4:3: duplicate"),
        ("  a: {effect: read, upstream: shp}\nupstreams: {shop: {mcp: 'http://x'}}", "closest is `shop`"),
        (
            "  a: {effect: read, params: {n: {maximun: 5}}}",
            "no JSON Schema keyword named `maximun`; closest is `maximum`",
        ),
        ("  a: {effect: read, params: {n: {type: numbr}}}", "not valid JSON Schema"),
        ("  a: {effect: read, allow_params: [id], params: {idd: {}}}", "closest is `id`"),
        ("  a: {effect: read, set_args: {t: {caller.tenant}}}", "put it in quotes"),
        ("  a: {effect: read, set_args: {t: '${secret:x}'}}", "only in `upstreams`"),
        ("  a: {effect: read, resource: '{args.a}{args.b}'}", "need `/` or other punctuation"),
        ("  a: {effect: read, requires: [order.qery]}", "closest is `order.query`"),
        ("  a: {effect: read, requires: [{tool: order.query, same: [idd]}]}", "closest is `id`"),
        ("  a: {effect: read, requires: [a]}", "requires itself"),
        ("  a: {effect: read, requires: [b]}\n  b: {effect: read, requires: [a]}", "through others"),
        ("  a: {effect: read, max_calls_per_conversation: '3'}", "a whole number"),
        ("  a: {effect: read, poll: no}", "4:27:"),
        ("conversation: {forbid_sequences: [[order.query]]}", "2 to 32 tools"),
        ("conversation: {loops: {repeats: 0}}", "between 1 and 1000"),
        ("upstreams: {u: {mcp: 'localhost:9/mcp'}}", "is not an `http://`"),
        ("upstreams: {u: {mcp: 'http://x', headers: {A: '${env:X}'}}}", "only `${secret:name}`"),
        ("upstreams: {u: {mcp: 'http://x', headers: {A: '${secret:{args.x}}'}}}", "a secret's name is"),
        ("identity: {issuers: [{url: 'http://id.example', audience: a}]}", "`https://`"),
        ("identity: {issuers: [{url: 'https://id.example'}]}", "`audience` is required"),
        ("breaker: {failure_rate: 20}", "such as `0.2`"),
        ("  a: {effect: read, breaker: {cooldown: 1m}}", "closest is `cool_down`"),
        ("name: a/b", "the name of a policy"),
    ];
    assert_faults(&cases, |rest| format!("{rest}\nrules: []"));
}

#[test]
fn an_alias_bomb_is_refused() {
    let layers: String = (0..12).map(|n| format!("l{}: &l{0} [{}], ", n + 1, format!("*l{n},").repeat(9))).collect();
    let bomb = format!("  a: {{effect: read, set_args: {{l0: &l0 x, {layers}}}}}\nrules: []");
    assert!(!faults(&bomb).is_empty());
}
