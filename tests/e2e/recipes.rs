//! Tools that need no server of their own.

use std::sync::Arc;

use axum::{Router, extract::Request, http::StatusCode, response::IntoResponse};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn an_http_tool_escapes_its_values_and_follows_no_redirect() {
    let received = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&received);
    let api = async move |request: Request| {
        let (head, body) = request.into_parts();
        let body = String::from_utf8(axum::body::to_bytes(body, 1 << 20).await.unwrap().into()).unwrap();
        seen.lock().push(format!("{} {} {} {body}", head.method, head.uri, head.headers["x-key"].to_str().unwrap()));
        match head.uri.path().rsplit('/').next().unwrap() {
            "moved" => (StatusCode::FOUND, [("location", "/v1/elsewhere")]).into_response(),
            "gone" => (StatusCode::NOT_FOUND, "no such note").into_response(),
            "latin" => ([("content-type", "text/plain; charset=ISO-8859-1")], b"M\xfcller").into_response(),
            _ => "saved".into_response(),
        }
    };
    let solo = Solo::start(&format!(
        "upstreams:
  crm: {{http: '{}/v1/', headers: {{X-Key: k}}}}
tools:
  note.save:
    upstream: crm
    effect: write
    returns: trusted
    description: Save a note.
    request: {{method: PUT, path: '/users/{{caller.user}}/{{args.id}}', query: {{tag: '{{args.tags}}'}}, body: {{text: '{{args.text}}', clear: null, in: {{tags: '{{args.tags}}', env: '{{args.env}}'}}}}}}
    params: {{env: {{default: prod}}, id: {{type: string}}, text: {{type: string}}, tags: {{type: array, default: null}}}}
rules: [allow: {{}}, deny: {{when: \"args.env == 'prod' && has(args.text) && args.text == 'test'\"}}]",
        serve(Router::new().fallback(api)).await
    ));
    let agent = solo.agent("a/nn", "");
    let tool = agent.tools().await.remove(0);
    assert_eq!(
        json!([tool["description"], tool["inputSchema"]["required"], tool["inputSchema"]["properties"]["tags"]]),
        json!(["Save a note.", ["id", "text"], {"type": "array"}])
    );
    assert!(!tool.to_string().contains("users"));
    assert_eq!(
        agent
            .call("note.save", json!({"id": "a/b?c#d 你", "text": "\"}{args.id}", "tags": ["x&y=1", 2]}))
            .await
            .sentence(),
        "saved"
    );
    for (id, expected) in
        [("moved", "HTTP 302 Found. Redirects are not followed."), ("gone", "HTTP 404 Not Found\nno such note")]
    {
        let answer = agent.call("note.save", json!({"id": id, "text": ""})).await;
        assert_eq!((answer.code(), answer.sentence()), ("error", expected));
    }
    for arguments in [
        json!({"id": "../admin", "text": ""}),
        json!({"id": "", "text": ""}),
        json!({"id": "a"}),
        json!({"id": "a", "text": "", "url": "x"}),
    ] {
        assert_eq!(agent.code("note.save", arguments).await, "invalid_arguments");
    }
    assert_eq!(agent.code("note.save", json!({"id": "a", "text": "test"})).await, "not_allowed");
    assert_eq!(agent.call("note.save", json!({"id": "latin", "text": ""})).await.sentence(), "Müller");
    assert_eq!(received.lock().len(), 4);
    assert_eq!(
        received.lock()[..2],
        [
            r#"PUT /v1/users/a%2Fnn/a%2Fb%3Fc%23d%20%E4%BD%A0?tag=x%26y%3D1&tag=2 k {"clear":null,"in":{"env":"prod","tags":["x&y=1",2]},"text":"\"}{args.id}"}"#,
            r#"PUT /v1/users/a%2Fnn/moved k {"clear":null,"in":{"env":"prod"},"text":""}"#,
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_sql_tool_binds_its_values_and_a_read_cannot_write_or_run_away() {
    let (database, mut pawlgate) = (postgres(), pawlgate());
    let pool = sqlx::PgPool::connect(&database.url).await.unwrap();
    let tables = "CREATE TABLE events (tenant text, id int PRIMARY KEY, at date, note text); CREATE SEQUENCE counter;
        INSERT INTO events SELECT CASE WHEN n = 9 THEN 'rival' ELSE 'acme' END, n, '2027-01-02', 'a' FROM generate_series(1, 9) n";
    sqlx::raw_sql(tables).execute(&pool).await.unwrap();
    pawlgate.env.push(("PAWLGATE_SECRET_DB".into(), database.url.clone()));
    let policy = "upstreams:
  db: {postgres: '${secret:db}'}
tools:
  find:
    upstream: db
    effect: read
    returns: trusted
    sql: select id, at, ':x.y;'::text as text from events where tenant = :caller.tenant and id = any(:args.ids) and at >= :args.since and (:args.note is null or note = :args.note) and id <> all(coalesce(:args.but, '{2}'::int[])) order by id; 
    params: {ids: {type: array}, note: {default: null}, but: {default: null}, since: {type: string, default: '2000-01-01'}}
    max_rows: 2
  add: {upstream: db, effect: write, returns: trusted, sql: 'insert into events values (:caller.tenant, :args.id, null, :args.note)', params: {id: {}, note: {}}}
  sneak: {upstream: db, effect: read, returns: trusted, sql: select nextval('counter')}
  slow: {upstream: db, effect: read, returns: trusted, sql: select pg_sleep(60), timeout: 3s}
rules: [allow: {}]";
    let solo = Solo::start_with(pawlgate, policy, &[]);
    let agent = solo.agent("ann", "");
    assert!(!Value::from(agent.tools().await).to_string().contains("select"));
    let data = async |tool, arguments| agent.call(tool, arguments).await.json["result"]["structuredContent"].take();
    assert_eq!(
        data("find", json!({"ids": [1, 2, 9]})).await,
        json!({"rows": [{"id": 1, "at": "2027-01-02", "text": ":x.y;"}]})
    );
    assert_contains(data("find", json!({"ids": [1, 3, 4]})).await["truncated"].as_str().unwrap(), "first 2 rows");
    let note = "'); DROP TABLE events; --";
    assert_eq!(data("add", json!({"id": 10, "note": note})).await, json!({"rows_affected": 1}));
    assert_eq!(
        sqlx::query_scalar::<_, String>("SELECT note FROM events WHERE id = 10").fetch_one(&pool).await.unwrap(),
        note
    );
    for (tool, arguments, code, text) in [
        ("add", json!({"id": 10, "note": null}), "error", "nothing was changed"),
        ("find", json!({"ids": [1], "since": "x' or true"}), "error", "invalid input syntax for type date"),
        ("sneak", json!({}), "upstream_failed", "do not retry"),
        ("slow", json!({}), "error", "too long"),
    ] {
        let answer = agent.call(tool, arguments).await;
        assert!(answer.code() == code && answer.sentence().contains(text), "{answer:?}");
    }
    assert!(!sqlx::query_scalar::<_, bool>("SELECT is_called FROM counter").fetch_one(&pool).await.unwrap());
}
