//! One contract, run against SQLite and Postgres.

use std::sync::Arc;

use api::*;
use control::store::Store;
use futures_util::{TryStreamExt, future::join_all};

async fn contract(store: &Store) {
    versions_are_immutable_and_ordered(store).await;
    the_first_listing_is_the_pin(store).await;
    nodes_are_replaced_by_id(store).await;
    changes_are_stored_once_and_read_newest_first(store).await;
    records_are_stored_once_and_joined(store).await;
}

async fn versions_are_immutable_and_ordered(store: &Store) {
    let version = |version| Version {
        policy: "p'; --".into(),
        version,
        author: "安".into(),
        message: "m".into(),
        created_at_us: 7,
        restores: 0,
    };
    let added =
        join_all(["a", "b", "c"].map(async |source| store.add_version(&version(1), source).await.unwrap())).await;
    assert_eq!(added.iter().filter(|&&added| added).count(), 1);
    assert!(store.add_version(&version(2), "two\r\n").await.unwrap());

    assert_eq!(store.policies().await.unwrap(), ["p'; --"]);
    assert_eq!(store.history("p'; --").await.unwrap(), [version(1), version(2)]);
    assert_eq!(store.latest_after("p'; --", 1).await.unwrap(), Some((version(2), "two\r\n".into())));
    assert_eq!(
        (store.latest_after("p'; --", 2).await.unwrap(), store.version("p'; --", 3).await.unwrap()),
        (None, None)
    );

    store.save_watched_file("p", "/a", "1").await.unwrap();
    store.save_watched_file("p", "/b", "2").await.unwrap();
    assert_eq!(store.watched_files().await.unwrap(), [("p".into(), "/b".into(), "2".into())]);
}

async fn the_first_listing_is_the_pin(store: &Store) {
    store.save_listing("p", "shop", "[1]").await.unwrap();
    let revisions = store.pin_revisions("p").await.unwrap();
    store.save_listing("p", "shop", "[2]").await.unwrap();
    assert_eq!(
        store.pins("p").await.unwrap(),
        [ChangedTools { upstream: "shop".into(), pinned: "[1]".into(), listed: "[2]".into() }]
    );
    assert_eq!(store.pin_revisions("p").await.unwrap(), revisions);
    store.pin("p", "shop", "[2]").await.unwrap();
    assert_eq!(store.pins("p").await.unwrap()[0].pinned, "[2]");
    assert_ne!(store.pin_revisions("p").await.unwrap(), revisions);
    assert_eq!(store.pins("other").await.unwrap(), []);
}

async fn nodes_are_replaced_by_id(store: &Store) {
    let node = |applied_version| Node {
        id: "1".into(),
        name: "a".into(),
        applied_version,
        last_seen_us: 5,
        ..Node::default()
    };
    store.save_node(&node(1)).await.unwrap();
    store.save_node(&node(2)).await.unwrap();
    store.forget_nodes(5).await.unwrap();
    assert_eq!(store.nodes().await.unwrap(), [node(2)]);
    store.forget_nodes(6).await.unwrap();
    assert_eq!(store.nodes().await.unwrap(), []);
}

async fn changes_are_stored_once_and_read_newest_first(store: &Store) {
    let change =
        |at_us: i64| Change { id: at_us.to_string(), at_us, tenant: format!("t{}", at_us % 2), ..Change::default() };
    for _ in 0..2 {
        store.save_changes(&[1, 2, 3, 4, 5].map(change)).await.unwrap();
    }
    assert_eq!(store.changes("", 0, 2).await.unwrap(), [5, 4].map(change));
    assert_eq!(store.changes("t1", 2, 9).await.unwrap(), [5, 3].map(change));
}

async fn records_are_stored_once_and_joined(store: &Store) {
    let decision = |n: u64| {
        let id = uuid::Builder::from_unix_timestamp_millis(1_800_000_000_000 + n, &[0; 10]).into_uuid();
        let (call_id, at_us) = (id.as_bytes().to_vec().into(), (1_800_000_000_000 + n).cast_signed() * 1000);
        let (user, alerts) = (format!("u{}", n % 2), vec!["a".into(), "b".into()]);
        (
            Arc::from("node"),
            Decision { call_id, at_us, user, tool: "nul\0".into(), observed: true, alerts, ..Decision::default() },
        )
    };
    let decisions: Vec<_> = (0..1200).map(decision).collect();
    let outcome = Outcome {
        call_id: decisions[700].1.call_id.clone(),
        at_us: 9,
        status: "ok".into(),
        duration_us: 3,
        detail: "d".into(),
    };
    store.save_records(&[], &[outcome.clone(), Outcome { status: "error".into(), ..outcome.clone() }]).await.unwrap();
    store.save_records(&decisions[500..], &[]).await.unwrap();
    store.save_records(&decisions, &[]).await.unwrap();

    let calls = async |filter| store.calls(filter).try_concat().await.unwrap();
    let all = calls(ExportAuditRequest::default()).await;
    assert!(
        all.iter()
            .map(|call| &call.decision.as_ref().unwrap().call_id)
            .eq(decisions.iter().map(|(_, decision)| &decision.call_id))
    );
    let expected = Decision { tool: "nul␀".into(), ..decisions[700].1.clone() };
    assert_eq!(all[700], AuditedCall { node: "node".into(), decision: Some(expected), outcome: Some(outcome) });
    assert_eq!(all[701].outcome, None);
    let (since_us, until_us) = (decisions[10].1.at_us, decisions[20].1.at_us);
    assert_eq!(
        calls(ExportAuditRequest { user: "u0".into(), since_us, until_us, ..Default::default() }).await.len(),
        5
    );
}

#[tokio::test]
async fn in_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::sqlite(&folder.path().join("store")).await.unwrap();
    store.migrate().await.unwrap().unwrap();
    contract(&store).await;
}

#[tokio::test]
async fn in_postgres_that_several_nodes_open_at_once() {
    let postgres = crate::support::postgres();
    let store = Store::postgres(&postgres.url, &[]).unwrap();
    join_all([(); 3].map(async |()| store.migrate().await.unwrap().unwrap())).await;
    contract(&store).await;
}
