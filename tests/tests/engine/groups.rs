//! Consumer groups.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::TryStreamExt;
use runlog_sdk::{Failure, Group, Worker, WorkerHandle, v1};
use runlog_tests::{read_event_data, wait_for_events, wait_until};
use serde_json::json;

use crate::engine::{Fixture, build_event, get_error_reason};

/// Starts a group member that handles each `acme.*` event by appending a `seen.it` event with the
/// same data.
async fn start_member(fixture: &Fixture) -> WorkerHandle {
    let handler = |input_event: v1::Event, _| async move {
        Ok(vec![build_event("", "seen.it", &input_event.data)])
    };
    Worker::new(fixture.client.clone())
        .group(Group::new("acme.handler", ["acme.*"], handler))
        .start()
        .await
        .unwrap()
}

async fn wait_for_backlog(fixture: &Fixture, expected_backlog: u64, expected_parked_count: u64) {
    wait_until("the backlog", async || {
        let group = fixture.client.groups().await.unwrap().remove(0);
        ((group.backlog, group.parked) == (expected_backlog, expected_parked_count)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn each_event_is_handled_once_in_order_after_all_members_were_offline() {
    let mut fixture = Fixture::new().await;
    start_member(&fixture).await.drain(Duration::from_secs(60)).await;
    let runs = [fixture.start_idle_run().await, fixture.start_idle_run().await];
    let numbers: Vec<_> = (0..30).map(|n| json!({"n": n})).collect();
    for run in &runs {
        run.append(
            numbers.iter().map(|n| build_event("", "acme.n", &n.to_string())).collect(),
            None,
        )
        .await
        .unwrap();
    }
    runs[1].cancel("handlers go on after the end").await.unwrap();
    wait_for_backlog(&fixture, 60, 0).await;
    fixture.verify_store().await;
    let _members = [start_member(&fixture).await, start_member(&fixture).await];
    wait_for_events(&runs[0], "seen.it", 5).await;
    fixture.server.restart().await;
    wait_for_backlog(&fixture, 0, 0).await;
    for run in &runs {
        assert_eq!(read_event_data(run, "seen.it").await, numbers);
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_failing_handler_is_parked_until_an_operator_retries_it() {
    let is_fixed = Arc::new(AtomicBool::new(false));
    let handler_is_fixed = is_fixed.clone();
    let handler = move |input_event: v1::Event, _| {
        let result = match (handler_is_fixed.load(SeqCst), input_event.r#type.as_str()) {
            (true, _) => Ok(vec![build_event("", "seen.it", "")]),
            (false, "acme.forge") => Ok(vec![
                build_event("", "seen.it", ""),
                build_event("", "aaa.run.completed", r#"{"kind":"success"}"#),
            ]),
            (false, _) => Err(Failure::new("Broken", "not yet")),
        };
        async { result }
    };
    let fixture = Fixture::with_config("", |worker| {
        worker.group(Group::new("flaky", ["acme.*"], handler).max_attempts(2))
    })
    .await;
    let (failing_run, forging_run) = (
        fixture.build_hanging_run().id("a").await.unwrap(),
        fixture.build_hanging_run().id("b").await.unwrap(),
    );
    failing_run
        .append(vec![build_event("", "acme.one", ""), build_event("", "acme.two", "")], None)
        .await
        .unwrap();
    forging_run.signal("acme.forge", json!({})).await.unwrap();
    wait_for_backlog(&fixture, 3, 2).await;
    let parked_runs: Vec<_> = fixture.client.parked("flaky").try_collect().await.unwrap();
    assert_eq!(parked_runs[0].error, "Broken: not yet");
    assert!(parked_runs[1].error.contains("may not append"), "{parked_runs:?}");
    assert!(read_event_data(&forging_run, "seen.it").await.is_empty());
    fixture.verify_store().await;
    is_fixed.store(true, SeqCst);
    assert_eq!(fixture.client.retry_parked("flaky", Some("a")).await.unwrap(), 1);
    wait_for_backlog(&fixture, 1, 1).await;
    assert_eq!(fixture.client.retry_parked("flaky", None).await.unwrap(), 1);
    wait_for_backlog(&fixture, 0, 0).await;
    assert_eq!(read_event_data(&failing_run, "seen.it").await.len(), 2);
    fixture.verify_store().await;
}

#[tokio::test]
async fn deleting_a_group_deletes_its_backlog() {
    let fixture = Fixture::new().await;
    start_member(&fixture).await.drain(Duration::from_secs(60)).await;
    let run = fixture.start_idle_run().await;
    run.append(vec![build_event("", "acme.old", ""), build_event("", "acme.old", "")], None)
        .await
        .unwrap();
    fixture.client.delete_group("acme.handler").await.unwrap();
    assert_eq!(get_error_reason(fixture.client.delete_group("acme.handler").await), "NOT_FOUND");
    assert_eq!(fixture.client.groups().await.unwrap(), []);
    let _member = start_member(&fixture).await;
    run.signal("acme.new", json!({"new": true})).await.unwrap();
    wait_for_backlog(&fixture, 0, 0).await;
    assert_eq!(read_event_data(&run, "seen.it").await, [json!({"new": true})]);
    fixture.verify_store().await;
}
