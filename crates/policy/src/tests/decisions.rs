use identity::Caller;
use serde_json::{Value, json};

use crate::{Denied, Policy, Vars};

fn caller(claims: Value) -> Caller {
    Caller {
        user: "ann".into(),
        tenant: "acme".into(),
        agent: "bot".into(),
        roles: vec!["support".into()],
        claims,
        ..Caller::default()
    }
}

fn vars<'a>(policy: &'a Policy, caller: &'a Caller, name: &'a str, args: Option<&'a Value>) -> Vars<'a> {
    Vars {
        caller,
        client: "app",
        name,
        tool: policy.tool(name).unwrap(),
        effect: policy.tool(name).unwrap().effect,
        args,
        now_us: 1_800_000_000_000_000,
        unknown: &[],
        risk: None,
    }
}

fn decide(policy: &str, caller: &Caller, tool: &str, args: &Value) -> String {
    let policy = Policy::compile(policy, None).unwrap();
    match policy.authorize(&vars(&policy, caller, tool, Some(args))) {
        Ok(_) => "allow".into(),
        Err(Denied::NoAllow) => "none".into(),
        Err(Denied::ByRule(rule)) => format!("deny {rule}"),
        Err(Denied::Unevaluable(..)) => "fault".into(),
    }
}

#[test]
fn no_value_widens_a_resource_pattern() {
    for separator in ["/", ":"] {
        let policy = "tools: {t: {effect: read, resource: 'order|{args.region}|{caller.tenant}|{args.id}'}}
rules: [allow: {resources: ['order|{caller.claims.region}|acme|*']}]"
            .replace('|', separator);
        for (claim, tenant, region, id, expected) in [
            ("eu", "acme", "eu", "1", "allow"),
            ("eu", "acme", "eu", "a|b*", "allow"),
            ("eu|x", "acme", "eu|x", "1", "allow"),
            ("eu", "acme", "us", "1", "none"),
            ("eu", "rival", "eu|acme", "1", "none"),
            ("eu", "acme|x", "eu", "1", "none"),
            ("eu|rival", "rival", "eu", "acme|1", "none"),
            ("*", "acme", "us", "1", "none"),
            ("eu", "acme", "*", "1", "none"),
            ("eu", "*", "eu", "1", "none"),
            ("{args.region}", "acme", "us", "1", "none"),
            ("eu", "acme", "eu", "../rival/1", "fault"),
            ("eu", "acme", "eu", "", "fault"),
        ] {
            let [claim, tenant, region, id] = [claim, tenant, region, id].map(|text| text.replace('|', separator));
            let (caller, args) =
                (Caller { tenant, ..caller(json!({"region": claim})) }, json!({"region": region, "id": id}));
            assert_eq!(decide(&policy, &caller, "t", &args), expected, "{claim} {args}");
        }
        assert_eq!(decide(&policy, &caller(json!({})), "t", &json!({"region": "eu", "id": 1})), "fault");
        assert_eq!(
            decide(&policy, &caller(json!({"region": "eu"})), "t", &json!({"region": ["eu"], "id": 1})),
            "fault"
        );
    }
}

#[test]
fn a_star_spans_segments_only_at_the_end() {
    let policy = |pattern| {
        format!(
            "tools: {{t: {{effect: read, resource: 'doc/{{args.a}}/{{args.b}}'}}}}\nrules: [allow: {{resources: ['{pattern}']}}]"
        )
    };
    for (pattern, expected) in [
        ("doc/*", "allow"),
        ("*", "allow"),
        ("doc/*/*.md", "allow"),
        ("doc/*/x", "none"),
        ("doc/x*", "allow"),
        ("doc/y*", "none"),
    ] {
        assert_eq!(
            decide(&policy(pattern), &caller(json!({})), "t", &json!({"a": "x", "b": "y/z.md"})),
            expected,
            "{pattern}"
        );
    }
}

#[test]
fn deny_and_doubt_win_in_any_order() {
    let rules = ["allow: {}", "{name: large, deny: {when: args.n > 100}}", "allow: {when: args.m == 1}"];
    for rules in [rules, [rules[2], rules[1], rules[0]]] {
        let policy = format!("tools: {{t: {{effect: read}}}}\nrules: [{}]", rules.join(", "));
        for (args, expected) in [
            (json!({"n": 100, "m": 0}), "allow"),
            (json!({"n": 100.5}), "deny large"),
            (json!({"n": u64::MAX}), "deny large"),
            (json!({"n": "900", "m": 1}), "fault"),
            (json!({"n": null, "m": 1}), "fault"),
            (json!({"n": 1}), "fault"),
        ] {
            assert_eq!(decide(&policy, &caller(json!({})), "t", &args), expected, "{args}");
        }
    }
}

#[test]
fn conditions_see_the_whole_call() {
    let args = json!({"n": 1, "to": ["a@x.io", "b@x.io"], "deep": {"k": true}, "path": "/srv/docs/./a/../b"});
    for when in [
        "args.n + 1 == 2 && args.deep.k && args['deep']['k'] && !has(args.none) && size(args) == 4",
        r"args.to.all(to, to.matches('@x\\.io$')) && args.to.exists(args, args.startsWith('b'))",
        "'support' in caller.roles && caller.client == 'app' && caller.claims.org.plan.upperAscii() == 'PRO' && has(caller.agent)",
        "tool.name == 'git_log' && tool.effect == 'fetch' && tool.upstream == '' && now.getFullYear() == 2027",
        "path_within(args.path, '/srv/docs/') && path_within('a/b', '.') && path_within('/srv', '/srv')",
        r"!['/srv/docs/../x', '/srv/docs2', 'srv/docs/a', '/srv/docs/..\\x', '/srv/docs\\x'].exists(p, path_within(p, '/srv/docs'))
          && !path_within('../a', '.') && !path_within('/a', '.') && has(args.n)",
    ] {
        let policy = json!({"tools": {"git_*": {"effect": "fetch"}}, "rules": [{"allow": {"when": when}}]}).to_string();
        assert_eq!(decide(&policy, &caller(json!({"org": {"plan": "pro"}})), "git_log", &args), "allow", "{when}");
    }
    let costly = "tools: {t: {effect: read}}\nrules: [allow: {when: 'args.all.all(a, args.all.all(b, a == b))'}]";
    assert_eq!(decide(costly, &caller(json!({})), "t", &json!({"all": vec![0; 2000]})), "fault");
}

#[test]
fn selectors_pick_tools_by_name_glob_effect_action_and_caller() {
    let policy = "tools:
  '*': {effect: write}
  'git_*': {effect: read, action: 'git:read'}
  git_push: {effect: irreversible, action: 'git:write'}
rules:
  - allow: {actions: ['git:*'], roles: [other, support], agents: ['b*']}
  - allow: {tools: ['*_mail'], effects: [write]}
  - allow: {scopes: [admin]}
  - {name: d, deny: {tools: [git_blame]}}
  - {name: e, deny: {effects: [irreversible]}}";
    for (tool, expected) in
        [("git_log", "allow"), ("git_blame", "deny d"), ("git_push", "deny e"), ("send_mail", "allow"), ("rm", "none")]
    {
        assert_eq!(decide(policy, &caller(json!({})), tool, &json!({})), expected, "{tool}");
    }
    assert_eq!(decide(policy, &Caller { agent: "x".into(), ..caller(json!({})) }, "git_log", &json!({})), "none");
    assert_eq!(
        decide(policy, &Caller { scopes: vec!["admin".into()], ..caller(json!({})) }, "rm", &json!({})),
        "allow"
    );
}

#[test]
fn a_tool_is_shown_if_some_arguments_could_be_allowed() {
    for (rules, shown) in [
        ("allow: {when: args.n < 5}", true),
        ("allow: {when: now.getHours() == 3}", true),
        ("allow: {when: \"args.n < 5 && 'lead' in caller.roles\"}", false),
        ("allow: {roles: [lead]}", false),
        ("allow: {resources: ['doc/acme/*']}", true),
        ("allow: {resources: ['doc/rival/*']}", false),
        ("allow: {}, deny: {when: args.n > 5}", true),
        ("allow: {}, deny: {resources: ['doc/acme/secret']}", true),
        ("allow: {}, deny: {when: caller.user == 'ann'}", false),
        ("allow: {}, deny: {when: caller.claims.missing}", false),
    ] {
        let text =
            format!("tools: {{t: {{effect: read, resource: 'doc/{{caller.tenant}}/{{args.n}}'}}}}\nrules: [{rules}]");
        let policy = Policy::compile(&text, None).unwrap();
        assert_eq!(policy.may_show(&vars(&policy, &caller(json!({})), "t", None)), shown, "{rules}");
    }
}

#[test]
fn no_other_spelling_of_a_value_slips_past_a_deny() {
    let policy = "tools: {t: {effect: read, resource: 'x/{args.id}'}}\nrules: [allow: {}, {name: d, deny: {resources: [x/7, x/0, 'x/secret*']}}]";
    for (id, expected) in [
        (json!(7.0), "deny d"),
        (json!("7"), "deny d"),
        (json!(-0.0), "deny d"),
        (json!("./secret"), "fault"),
        (json!(7.5), "allow"),
    ] {
        assert_eq!(decide(policy, &caller(json!({})), "t", &json!({"id": id})), expected, "{id}");
    }
}

#[test]
fn a_respelt_uri_does_not_get_round_its_own_entry() {
    let source = "upstreams: {w: {mcp: 'http://w'}}\ntools: {}\nrules: []\nresources: {'w://pub/*': {upstream: w}, 'w://pub/secret': {upstream: w}}";
    let policy = crate::Policy::compile(source, None).unwrap();
    for uri in ["%73ecret", "secret#x", "secret?", "/secret", "secret/", "SECRET", "a/../secret"] {
        assert!(policy.resource(&format!("w://pub/{uri}")).is_none(), "{uri}");
    }
    assert!(["w://pub/a%20b?c", "w://pub/", "w://pub/secret"].iter().all(|uri| policy.resource(uri).is_some()));
}
