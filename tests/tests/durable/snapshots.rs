//! Measures the cost of an event in a long run by what the worker reads from a real server.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use runlog_sdk::{
    Client, Failure, Group, Run, Worker, WorkerHandle,
    algorithm::{Actions, Algorithm, Event},
    catalog::{Outcome, Payload},
    limits::MAX_SNAPSHOT_BYTES,
    v1,
};
use runlog_tests::{Server, TestEnvironment, wait_until, with_timeout};
use serde_json::json;
use tonic::{body::Body, codegen::http::Request, transport::Endpoint};
use tower::ServiceExt;

const AGENT: &str = "{name: tally, algorithm: external}";

/// Counts `acme.tick` events, logs the count at every tenth, and ends at `acme.end`.
struct TickCounter<const VERSION: u32>;

impl<const VERSION: u32> Algorithm for TickCounter<VERSION> {
    type State = u64;
    const VERSION: u32 = VERSION;

    fn subscriptions(&self) -> Vec<&str> {
        vec!["acme.tick", "acme.end"]
    }

    fn on_event(
        &self,
        tick_count: &mut u64,
        event: &Event,
        actions: &mut Actions,
    ) -> Result<(), Failure> {
        if matches!(&event.payload, Payload::Other { event_type, .. } if event_type == "acme.end") {
            actions.finish(Outcome::success(json!(tick_count)));
        }
        *tick_count += 1;
        if tick_count.is_multiple_of(10) {
            actions.emit("acme.counted", json!({"ticks": tick_count}));
        }
        Ok(())
    }
}

/// The `from_seq` of each `ReadEvents` that a worker has made.
type ReadOffsets = Arc<Mutex<Vec<u64>>>;

async fn start_instrumented_worker(
    server: &Server,
    algorithm: impl Algorithm,
) -> (WorkerHandle, ReadOffsets) {
    let channel = Endpoint::new(server.url.clone()).unwrap().connect_lazy();
    let read_offsets = ReadOffsets::default();
    let recorded_offsets = read_offsets.clone();
    let service = tower::service_fn(move |request: Request<Body>| {
        let (channel, recorded_offsets) = (channel.clone(), recorded_offsets.clone());
        async move {
            let (parts, mut body) = request.into_parts();
            if parts.uri.path().ends_with("/ReadEvents") {
                let frame = axum::body::to_bytes(axum::body::Body::new(body), 1024).await.unwrap();
                recorded_offsets
                    .lock()
                    .push(v1::ReadEventsRequest::decode(&frame[5..]).unwrap().from_seq);
                body = Body::new(axum::body::Body::from(frame));
            }
            channel.oneshot(Request::from_parts(parts, body)).await
        }
    });
    let worker = Worker::new(Client::from_service(service));
    (worker.group(Group::algorithm("tally", algorithm)).start().await.unwrap(), read_offsets)
}

/// Appends `count` tick events, and waits until the group has handled them.
async fn send_ticks(client: &Client, run: &Run, count: usize) {
    let tick = v1::NewEvent { r#type: "acme.tick".into(), ..Default::default() };
    run.append(vec![tick; count], None).await.unwrap();
    wait_until("an empty backlog", async || {
        (client.groups().await.unwrap()[0].backlog == 0).then_some(())
    })
    .await;
}

async fn read_snapshot(client: &Client, run: &Run) -> v1::ReadSnapshotResponse {
    let request = v1::ReadSnapshotRequest { run_id: run.id().into() };
    client.engine().read_snapshot(request).await.unwrap().into_inner()
}

#[tokio::test]
async fn late_events_read_no_more_of_the_log_than_early_ones() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let client = server.create_client();
    let (mut worker, mut read_offsets) = start_instrumented_worker(&server, TickCounter::<1>).await;
    let run = client.start("").definition(AGENT).await.unwrap();
    for tick_count in [20, 500] {
        send_ticks(&client, &run, 1).await;
        read_offsets.lock().clear();
        send_ticks(&client, &run, tick_count).await;
        assert_eq!(*read_offsets.lock(), [0; 0], "a cached run reads nothing");

        // The actions for a backlog are logged after the backlog, so the last events are sent one
        // at a time.
        for _ in 0..40 {
            send_ticks(&client, &run, 1).await;
        }
        worker.drain(Duration::ZERO).await;
        (worker, read_offsets) = start_instrumented_worker(&server, TickCounter::<1>).await;
        send_ticks(&client, &run, 1).await;
        let log_length = run.state().await.unwrap().next_seq;
        let from_seq = read_offsets.lock().iter().copied().min().unwrap_or(log_length);
        assert!(log_length - from_seq <= 35, "a restart read from {from_seq} of {log_length}");
    }

    worker.drain(Duration::ZERO).await;
    let (_worker, read_offsets) = start_instrumented_worker(&server, TickCounter::<2>).await;
    send_ticks(&client, &run, 1).await;
    assert_eq!(read_offsets.lock()[0], 0, "a new version folds the whole log");
    assert_eq!(read_snapshot(&client, &run).await.snapshot, "[2,605]");

    run.signal("acme.end", json!({})).await.unwrap();
    assert_eq!(with_timeout("the run to end", run.result()).await.unwrap().value.as_str(), "605");
    assert_eq!(read_snapshot(&client, &run).await, v1::ReadSnapshotResponse::default());
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn snapshot_commits_atomically_with_its_acknowledgement() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let client = server.create_client();
    let (name, types) = ("aaa.algo.tally".into(), vec!["*".into()]);
    let groups = vec![v1::GroupDeclaration { name, types, ..Default::default() }];
    let acquire_task = async |wait_ms| {
        let worker_id = rand::random::<u64>().to_string();
        let hello = Some(v1::Hello { worker_id, groups: groups.clone(), ..Default::default() });
        let request = v1::AcquireTaskRequest { hello, wait_ms };
        client.engine().acquire_task(request).await.unwrap().into_inner().task
    };
    acquire_task(1).await;
    let run = client.start("").definition(AGENT).await.unwrap();
    for _ in 0..2 {
        run.signal("acme.tick", json!({})).await.unwrap();
    }
    let (max_size_snapshot, oversized_snapshot) =
        ("x".repeat(MAX_SNAPSHOT_BYTES), "x".repeat(MAX_SNAPSHOT_BYTES + 1));
    let (accepted_status, refused_status) =
        (v1::ReceiptStatus::Accepted, v1::ReceiptStatus::Refused);
    for (expected_position, stamp, state, expected_status, expected_snapshot) in [
        ((0, None), 7, max_size_snapshot.as_str(), accepted_status, max_size_snapshot.as_str()),
        ((7, Some(0)), 8, &oversized_snapshot, refused_status, &max_size_snapshot),
        ((7, Some(0)), 9, "small", accepted_status, "small"),
        ((9, Some(1)), 10, "", accepted_status, "small"),
    ] {
        let task = acquire_task(60_000).await.unwrap();
        let Some(v1::task::Kind::Group(group)) = task.kind else { panic!("expected a group task") };
        assert_eq!((group.stamp, group.snapshot_seq), expected_position);
        let handled = v1::Handled { events: Vec::new(), stamp, snapshot: state.into() };
        let outcome = Some(v1::task_result::Outcome::Handled(handled));
        let result = Some(v1::TaskResult { lease: task.lease, outcome });
        let response = client.engine().complete_task(v1::CompleteTaskRequest { result }).await;
        assert_eq!(response.unwrap().into_inner().receipt.unwrap().status(), expected_status);
        assert!(
            read_snapshot(&client, &run).await.snapshot == expected_snapshot,
            "after stamp {stamp}"
        );
    }
    run.cancel("").await.unwrap();
    assert_eq!(read_snapshot(&client, &run).await.snapshot, "");
}
