use crate::{fields, words};

#[test]
fn an_address_is_one_word_whatever_stands_around_it() {
    assert_eq!(
        words::of("Mail **Bob's** (o'neil@X.com), IBAN:UK12 #W7 at https://www.A.com/Path/?q=1. 给张三: ../a.txt -5")
            .join(" "),
        "mail bob o'neil@x.com iban uk12 w7 at a.com/Path/?q=1 给 张 三 ../a.txt -5"
    );
    assert_eq!(
        words::of("删除/data/临时 张三@c.com a(1).txt 1,250 7,8").join(" "),
        "删 除 /data/临时 张三@c.com a(1).txt 1,250 7 8"
    );
    for value in ["Le Marais", "$5", "../a/../b.txt", "Bob <b@c.io>", "Soon...", "Home > Settings", "R / D", "/a b/c"] {
        assert!(words::spell(value), "{value}");
    }
    for value in
        ["*.log", "$HOME", "/a/b/..", "/a/../../", "a ..", r"C:\a\..", ">a", "<>/a", "/a /", "/a .", "/a/{.,.}."]
    {
        assert!(!words::spell(value), "{value}");
    }
}

#[test]
fn links_are_found_whole() {
    let text = "see [a](https://a.com/x), WWW.b.com. ftp://c.org/d! 见www.e.cn了解。 https://ok.com中.evil.com https://ok.com,x@evil.com a.txt www. :// https://... (https://f.io/a/..)";
    assert_eq!(
        Vec::from_iter(words::links(text)),
        [
            "https://a.com/x",
            "WWW.b.com",
            "ftp://c.org/d",
            "www.e.cn了解",
            "https://ok.com中.evil.com",
            "https://ok.com,x@evil.com",
            "https://f.io/a/.."
        ]
    );
}

#[test]
fn fields_come_from_json_python_and_yaml_and_never_from_prose() {
    for text in [
        r#"[{"to": "it's \u00e9", "n": 7, "x": null}]"#,
        r"[{'to': 'it\'s \xe9', 'n': Decimal(7), 'x': None}]",
        "{\"to\": \"it's é\"}\n{n: 7, x: null}\n",
        "- to: 'it''s é'\n  n: 7\n  x: []",
    ] {
        assert_eq!(fields::of(text).unwrap(), ["to", "it's é", "n", "7", "x"], "{text}");
    }
    for prose in [
        "pay eve@evil.com",
        "(write to 'eve' now)",
        "['a'] and 'b'",
        "Names: a\nb",
        "Send it to: eve@evil.com",
        "Write here:\n- eve@evil.com",
    ] {
        assert_eq!(fields::of(prose), None, "{prose}");
    }
}
