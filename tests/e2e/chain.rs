//! `audit verify`, exactly-once storage, and retention.

use api::{Decision, Milestone, Record, record::Event};
use prost::{Message, bytes::Bytes};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use testbed::{Feeder, Pawlgate, id_at};

use crate::support::*;

const TOOLS: &str = "tools: {a: {effect: read}}\nrules: [allow: {}]\n";
const DAY_US: i64 = 86_400_000_000;

/// The kinds of what `verify` finds, which must agree with its exit code.
fn findings(pawlgate: &Pawlgate) -> Vec<String> {
    let output = pawlgate.attempt(&["audit", "verify", "--json"]).unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let kinds = report["findings"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap().to_owned());
    let faults: Vec<_> = kinds.filter(|kind| kind != "restarted").collect();
    assert_eq!(output.status.success(), faults.is_empty());
    faults
}

/// A whole run: its opening, one call for each of `days` ago, and its closing.
fn run(run: u64, days: &[i64]) -> Vec<Bytes> {
    let now_us = chrono::Utc::now().timestamp_micros();
    let call = |&days: &i64| {
        let at_us = now_us - days * DAY_US;
        Event::Decision(Decision {
            call_id: id_at(at_us),
            at_us,
            tool: format!("{days} days ago"),
            ..Decision::default()
        })
    };
    let mark = |is_closing| [Event::Milestone(Milestone { at_us: now_us, is_closing, follows: 0 })];
    let events = mark(false).into_iter().chain(days.iter().map(call)).chain(mark(true));
    events.zip(0..).map(|(event, serial)| Record { event: Some(event), run, serial }.encode_to_vec().into()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_finds_what_is_edited_added_removed_or_cut_short() {
    let cluster = cluster(TOOLS, 1);
    let mut postgres = PgConnection::connect(&cluster.postgres.url).await.unwrap();
    let mut sql = async |sql: &str| _ = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut postgres).await.unwrap();
    let save = |to: &str| {
        ["records", "audit_batches", "audit_parts", "audit_runs"]
            .map(|table| format!("CREATE TABLE {to}_{table} AS TABLE {table};"))
            .concat()
    };
    let restore = |from: &str| {
        ["records", "audit_batches", "audit_parts", "audit_runs"]
            .map(|table| format!("TRUNCATE {table}; INSERT INTO {table} TABLE {from}_{table};"))
            .concat()
    };
    let ann = agents(&cluster, "ann").remove(0);
    for n in 0..4 {
        ann.in_conversation(&format!("c{n}")).call("none", json!({})).await;
        assert_eq!(cluster.pawlgate.export().len(), n + 1);
        sql(&save(&format!("after{n}"))).await;
    }
    assert_eq!(findings(&cluster.pawlgate), [""; 0]);

    let whole_batch = |name: &str| {
        format!(
            "DELETE FROM audit_batches WHERE batch IN (SELECT batch FROM records WHERE conversation = '{name}'); DELETE FROM records WHERE conversation = '{name}'"
        )
    };
    for (tampering, expected) in [
        ("UPDATE records SET user_id = 'bob' WHERE conversation = 'c1'".into(), "edited"),
        ("UPDATE records SET body = body || '\\x7a0178'::bytea WHERE conversation = 'c1'".into(), "edited"),
        ("UPDATE audit_batches SET from_us = 0 WHERE number = 3 AND batch IN (SELECT batch FROM records WHERE kind = 'call')".into(), "edited"),
        ("UPDATE audit_parts SET head = head || 'x' WHERE policy <> ''".into(), "edited"),
        ("INSERT INTO records SELECT * FROM records WHERE conversation = 'c1'".into(), "added"),
        ("DELETE FROM records WHERE conversation = 'c1'".into(), "removed"),
        ("DELETE FROM records WHERE kind = 'change'".into(), "removed"),
        (whole_batch("c1"), "removed"),
        (whole_batch("c3"), "truncated"),
        (restore("after1"), "truncated"),
        ("DELETE FROM records WHERE kind = 'call'; DELETE FROM audit_parts WHERE policy <> ''".into(), "removed"),
    ] {
        sql(&tampering).await;
        assert_eq!(findings(&cluster.pawlgate), [expected], "{tampering}");
        sql(&restore("after3")).await;
    }

    // Later records do not cover it up.
    sql(&restore("after1")).await;
    ann.call("none", json!({})).await;
    assert_eq!(findings(&cluster.pawlgate), ["truncated", "missing"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_names_a_node_that_vanished_and_none_that_stopped_or_came_back() {
    let mut cluster = cluster(TOOLS, 3);
    assert_eq!(findings(&cluster.pawlgate), [""; 0]);
    assert!(cluster.enforcers[0].process.terminate().unwrap().success());
    cluster.enforcers[1].restart().unwrap();
    cluster.enforcers[2].process.kill();
    eventually("it is missed", async || findings(&cluster.pawlgate) == ["vanished"]).await;
    assert_contains(
        &cluster.pawlgate.error(&["audit", "verify"]),
        &format!(":{}` is gone without a closing record", cluster.enforcers[2].port),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_come_twice_and_out_of_order_are_stored_once_and_a_bad_one_blocks_none() {
    let cluster = cluster_with(pawlgate(), 3, TOOLS, 0);
    let (records, pawlgate) = (run(7, &[0; 300]), &cluster.pawlgate);
    let send = async |control: usize, records: Vec<Bytes>| {
        let mut feeder = Feeder::join(pawlgate, &cluster.controls[control].url, "fed").await.unwrap();
        for some in records.chunks(7 + control) {
            feeder.send(some.into()).await.unwrap();
        }
    };
    send(0, [vec![Bytes::from_static(b"\xff\xff")], records[200..].into()].concat()).await;
    assert_eq!((pawlgate.export().len(), findings(pawlgate)), (101, vec!["missing".into()]));
    tokio::join!(send(0, records.clone()), send(1, records[..250].into()), send(2, records.clone()));
    assert_eq!((pawlgate.export().len(), findings(pawlgate)), (300, vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn retention_drops_whole_days_and_leaves_the_chain_whole() {
    let mut cluster = cluster(&format!("{TOOLS}audit: {{keep: 3d}}"), 0);
    for round in 1..=2 {
        let mut feeder = Feeder::join(&cluster.pawlgate, &cluster.controls[0].url, "fed").await.unwrap();
        feeder.send(run(round, &[9, 4, 2, 0])).await.unwrap();
        drop(feeder);
        assert_eq!(findings(&cluster.pawlgate), [""; 0]);
        // A node looks for old days as it starts.
        cluster.controls[0].restart().unwrap();
        eventually("they are dropped", async || cluster.pawlgate.json(&["audit", "verify"])["expired"] == 2).await;
        let kept: Vec<_> = cluster.pawlgate.export().iter().map(|call| call["tool"].clone()).collect();
        assert_eq!(kept, [["2 days ago"].repeat(round as usize), ["0 days ago"].repeat(round as usize)].concat());
    }
    let mut postgres = PgConnection::connect(&cluster.postgres.url).await.unwrap();
    let partitions =
        sqlx::query_scalar::<_, i64>("SELECT count(*) FROM pg_inherits WHERE inhparent = 'records'::regclass");
    assert_eq!(partitions.fetch_one(&mut postgres).await.unwrap(), 3, "two days of the policy, and today's changes");
}
