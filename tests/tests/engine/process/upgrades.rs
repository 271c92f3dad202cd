//! A server that shares a store with a newer version ignores unknown data, until the store's format
//! version exceeds its own.

use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use runlog_common::kv::{Row, Store};
use runlog_sdk::catalog::OutcomeKind;
use runlog_tests::{TestEnvironment, wait_for_events, with_timeout};
use serde_json::json;

use super::{Fixture, IDLE_AGENT, TIMER_INDEX_PREFIX, contains_text, read_rows, write_rows};
use crate::engine::wait_for_outcome_kind;

const NEWER_FORMAT_ERROR: &str = "the store has format 5, and this runlog reads 4: upgrade runlog";

async fn find_row(store: &dyn Store, is_match: impl Fn(&Row) -> bool) -> Row {
    read_rows(store).await.into_iter().find(is_match).expect("the row exists")
}

async fn increment_format_version(store: &dyn Store) {
    let (key, _) = find_row(store, |(key, _)| contains_text(key, "format")).await;
    write_rows(store, [(key, vec![5].into())]).await;
}

/// Finds the record of the run `id`, which has the run's shortest key.
async fn find_run_record(store: &dyn Store, id: &str) -> Row {
    let rows = read_rows(store).await.into_iter();
    let rows = rows.filter(|(key, _)| key.starts_with(b"\x15\x04") && contains_text(key, id));
    rows.min_by_key(|(key, _)| key.len()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn s5_undecodable_timer_index_entries_are_skipped_and_retained() {
    let fixture = Fixture::new("");
    // More rows than the scheduler reads at once: jobs of an unknown kind, and keys that are not
    // tuples.
    let unknown_rows: Vec<Row> = (1..=255u8)
        .flat_map(|due_time| [(due_time, &b"\x01\xa6Future\x00"[..]), (due_time, b"\x7f")])
        .map(|(due_time, job)| {
            ([TIMER_INDEX_PREFIX, &[0x15, due_time], job].concat().into(), Bytes::from("?"))
        })
        .collect();
    write_rows(&*fixture.store, unknown_rows.clone()).await;
    let node = fixture.start_node().await;
    let run = node.client().start("").definition(IDLE_AGENT).await.unwrap();
    run.set_timer("soon", Duration::from_millis(50)).await.unwrap();
    wait_for_events(&run, "aaa.timer.fired", 1).await;
    let rows = read_rows(&*fixture.store).await;
    assert!(unknown_rows.iter().all(|row| rows.contains(row)));
}

#[tokio::test(flavor = "multi_thread")]
async fn verification_skips_a_job_of_an_unknown_kind() {
    let fixture = Fixture::new("");
    let key = [TIMER_INDEX_PREFIX, b"\x15\x01\x01\xa6Future\x00"].concat();
    write_rows(&*fixture.store, [(key.into(), Bytes::from("?"))]).await;
    let node = fixture.start_node().await;
    let pages: Vec<_> = node.client().verify().await.unwrap().try_collect().await.unwrap();
    assert!(pages.iter().all(|page| page.problems.is_empty()), "{pages:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn run_with_an_unknown_field_and_an_unknown_internal_timer_continues() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    let run = node.client().start("").definition(IDLE_AGENT).id("newer").await.unwrap();
    run.set_timer("unknown", Duration::from_secs(3)).await.unwrap();

    let (key, record) = find_run_record(&*fixture.store, "newer").await;
    let mut record = record.to_vec();
    assert_eq!(record[0], 0xdc, "the record is an array with a length of 16 bits");
    record[2] += 1;
    record.extend(b"\xa3new");
    let variant_offset = record.windows(6).rposition(|bytes| bytes == b"\xa5Timer").unwrap();
    record[variant_offset..variant_offset + 6].copy_from_slice(b"\xa5Later");
    write_rows(&*fixture.store, [(key, record.into())]).await;

    run.set_timer("known", Duration::from_secs(3)).await.unwrap();
    assert_eq!(wait_for_events(&run, "aaa.timer.fired", 1).await[0]["kind"], "known");
    assert!(contains_text(&find_run_record(&*fixture.store, "newer").await.1, "Later"));
    run.signal("acme.stop", json!({})).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
}

#[tokio::test(flavor = "multi_thread")]
async fn s6_server_writes_nothing_once_the_format_version_exceeds_its_own() {
    // The cases: a step in a commit shard, a write outside the shards, and no request.
    for request in ["step", "agent", "none"] {
        let fixture = Fixture::new("");
        let node = fixture.start_node().await;
        let client = node.client().with_patience(Duration::ZERO);
        let run = client.start("").definition(IDLE_AGENT).await.unwrap();
        increment_format_version(&*fixture.store).await;
        let rows = read_rows(&*fixture.store).await;
        let error = match request {
            "step" => run.signal("acme.note", json!({})).await.err(),
            "agent" => client.put_agent(IDLE_AGENT).await.err(),
            _ => None,
        };
        assert_eq!(error.is_some_and(|error| error.is_transient()), request != "none");
        let cause = with_timeout("the server to stop", node.wait_for_failure()).await;
        assert_eq!(cause.as_deref(), Some(NEWER_FORMAT_ERROR));
        assert_eq!(read_rows(&*fixture.store).await, rows, "{request}");
    }
}

#[tokio::test]
async fn s4_s6_the_process_exits_with_the_cause_of_its_failure() {
    let Some(environment) = TestEnvironment::try_for_cluster("an upgrade beside a running server")
    else {
        return;
    };
    let mut server = environment.start_server().await;
    increment_format_version(&*environment.open_store()).await;
    assert_eq!(server.process.wait().await.code(), Some(1));
    assert!(std::fs::read_to_string(&server.log_path).unwrap().contains(NEWER_FORMAT_ERROR));
}
