//! One contract, run against SQLite and Postgres.

use api::*;
use control::store::{Addition, Link, Part, Row, RunUpdate, Store};
use futures_util::{TryStreamExt, future::join_all};
use prost::Message;

async fn contract(store: &Store) {
    versions_are_immutable_and_ordered(store).await;
    the_first_listing_is_the_pin(store).await;
    nodes_are_replaced_by_id(store).await;
    records_are_joined_found_and_dropped_by_the_day(store).await;
}

async fn versions_are_immutable_and_ordered(store: &Store) {
    let version = |version| Version {
        policy: "p'; --".into(),
        version,
        author: "安".into(),
        message: "m".into(),
        created_at_us: 7,
        ..Version::default()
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

async fn records_are_joined_found_and_dropped_by_the_day(store: &Store) {
    // A minute apart, over two days.
    let at_us = |n: i64| 1_799_971_200_000_000 + n * 60_000_000;
    let call = |n: i64| {
        let call_id = testbed::id_at(at_us(n));
        let trace_id = if n % 500 == 7 { vec![9; 16] } else { Vec::new() }.into();
        let (user, conversation, tool) = (format!("u{}", n % 2), format!("c{}", n % 100), "nul\0".into());
        let decision = Decision { call_id, at_us: at_us(n), user, conversation, tool, trace_id, ..Decision::default() };
        Audited { decision: Some(decision), node: "node".into(), ..Audited::default() }
    };
    let mut calls: Vec<_> = (0..2000).map(call).collect();
    let ended = |status: &str, at_us| {
        let call_id = calls[700].decision.clone().unwrap().call_id;
        Audited {
            outcome: Some(Outcome { call_id, at_us, status: status.into(), ..Outcome::default() }),
            ..Audited::default()
        }
    };
    let (first, again) = (ended("ok", 1), ended("error", 2));
    let parts = [0, 1999].map(|n| Part::of("p", at_us(n)));
    for part in parts {
        store.open_part(part, "p", "head").await.unwrap();
    }
    let rows =
        [&again, &first].into_iter().chain(&calls).map(|event| Row::new("p", event, event.encode_to_vec())).collect();
    let addition = Addition {
        rows,
        runs: vec![RunUpdate { run: u64::MAX, last_us: 5, was: String::new(), state: "1".into() }],
        ..Addition::default()
    };
    let extend = |_, head: &str| (Link { number: 1, ..Link::default() }, format!("{head}+"));
    assert!(store.append(&addition, &parts, extend).await.unwrap());
    assert!(!store.append(&addition, &parts, extend).await.unwrap(), "the run has changed since");
    assert_eq!(store.runs(&[u64::MAX], 5).await.unwrap(), [(u64::MAX, "1".into())]);

    let found = async |filter| -> Vec<Audited> { store.search(filter, false).try_concat().await.unwrap() };
    let any = ExportAuditRequest::default;
    calls[700].outcome = first.outcome;
    assert!(found(any()).await == calls);
    assert!(
        found(ExportAuditRequest { newest_first: true, limit: 600, ..any() })
            .await
            .iter()
            .eq(calls.iter().rev().take(600))
    );
    for (filter, count) in [
        (ExportAuditRequest { user: "u0".into(), since_us: at_us(10), until_us: at_us(20), ..any() }, 5),
        (ExportAuditRequest { conversation: "c3".into(), tool: "nul\0".into(), policy: "p".into(), ..any() }, 20),
        (ExportAuditRequest { trace: "09".repeat(16), ..any() }, 4),
        (ExportAuditRequest { policy: "q".into(), ..any() }, 0),
        (ExportAuditRequest { verdict: "refuse".into(), ..any() }, 0),
    ] {
        assert_eq!(found(filter.clone()).await.len(), count, "{filter:?}");
    }

    store.drop_part(parts[0], |head| format!("{head}gone")).await.unwrap();
    assert!(found(any()).await == calls[1440..]);
    let mut scanned = 0;
    for part in parts {
        store.scan(part, |_| scanned += 1).await.unwrap();
    }
    let heads: Vec<_> = store.parts().await.unwrap().into_iter().map(|row| (row.is_present, row.head)).collect();
    assert_eq!((scanned, heads), (560, vec![(false, "head+gone".into()), (true, "head+".into())]));
    assert_eq!([store.links(parts[0], 0).await.unwrap().len(), store.links(parts[1], 0).await.unwrap().len()], [0, 1]);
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
