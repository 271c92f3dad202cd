//! Tests when a worker may use the state that it has cached for a run.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use runlog_sdk::{
    Failure, Group, Worker, WorkerHandle,
    algorithm::{Actions, Algorithm, Event},
    v1::{self, task_result::Outcome},
};
use serde_json::json;

use crate::mock_server::{Call, MockServer, build_event, create_mock_server};

const GROUP: &str = "aaa.algo.dice";

/// Records the next counter value (1, 2, 3 and so on) at each attempt, and logs the run's values so
/// far.
struct CounterAlgorithm(AtomicU64);

impl Algorithm for CounterAlgorithm {
    type State = Vec<u64>;

    fn subscriptions(&self) -> Vec<&str> {
        vec!["acme.roll"]
    }

    fn on_event(
        &self,
        values: &mut Vec<u64>,
        _: &Event,
        actions: &mut Actions,
    ) -> Result<(), Failure> {
        values.push(actions.record(|| self.0.fetch_add(1, SeqCst)));
        actions.emit("acme.draws", json!({"draws": values}));
        Ok(())
    }
}

struct Fixture {
    server: MockServer,
    work_stream: Call<v1::WorkRequest, v1::WorkResponse>,
    _worker: WorkerHandle,
}

fn build_roll_event(seq: u64) -> v1::Event {
    build_event(seq, &format!("roll{seq}"), "acme.roll", json!({}))
}

/// Builds the `acme.roll` event at `seq` and its actions, from a worker whose state became
/// `values`.
fn build_handled_roll_events(seq: u64, values: &[u64]) -> [v1::Event; 3] {
    let build_action = |index, event_type, data| v1::Event {
        source: GROUP.into(),
        ..build_event(seq + 1 + index, &format!("do-{seq}-{index}"), event_type, data)
    };
    let recorded_event = build_action(0, "durable.recorded", json!({"value": values.last()}));
    [build_roll_event(seq), recorded_event, build_action(1, "acme.draws", json!({"draws": values}))]
}

impl Fixture {
    /// Starts a worker that has recorded 1 for the event at seq 0. Also returns its state token.
    async fn new() -> (Self, u64) {
        let (client, mut server) = create_mock_server();
        let worker =
            Worker::new(client).group(Group::algorithm("dice", CounterAlgorithm(1.into())));
        let (worker, work_stream) = tokio::join!(worker.start(), async {
            let work_stream = server.accept("Work").await;
            work_stream.send(v1::WorkResponse::default());
            work_stream
        });
        let mut fixture = Self { server, work_stream, _worker: worker.unwrap() };
        fixture.deliver_event(0, 0);
        let (state_token, values) = fixture.receive_result().await;
        assert_eq!(values, r#"{"draws":[1]}"#);
        (fixture, state_token)
    }

    fn deliver_event(&self, seq: u64, state_token: u64) {
        let group = v1::GroupTask { name: GROUP.into(), stamp: state_token, snapshot_seq: None };
        let task = v1::Task {
            lease: rand::random::<u64>().to_string(),
            lease_ttl_ms: 60_000,
            event: Some(build_roll_event(seq)),
            kind: Some(v1::task::Kind::Group(group)),
            ..Default::default()
        };
        self.work_stream.send(v1::WorkResponse { tasks: vec![task], ..Default::default() });
    }

    /// Serves the worker's next `ReadEvents` call, which must begin at `from_seq`.
    async fn serve_read(&mut self, from_seq: u64, log: &[v1::Event]) {
        let mut call: Call<v1::ReadEventsRequest, _> = self.server.accept("ReadEvents").await;
        assert_eq!(call.next_request().await.unwrap().from_seq, from_seq);
        let events = log[from_seq as usize..].to_vec();
        call.send(v1::ReadEventsResponse { events, next_seq: log.len() as u64, more: false });
    }

    /// Returns the state token and the last event's data from the worker's next result.
    async fn receive_result(&mut self) -> (u64, String) {
        loop {
            self.work_stream.send(v1::WorkResponse::default());
            match self
                .work_stream
                .next_request()
                .await
                .unwrap()
                .results
                .pop()
                .and_then(|result| result.outcome)
            {
                Some(Outcome::Handled(mut handled)) => {
                    return (handled.stamp, handled.events.pop().unwrap().data);
                }
                other => assert_eq!(other, None),
            }
        }
    }
}

#[tokio::test]
async fn cached_state_with_the_committed_token_is_used_without_a_read() {
    let (mut fixture, state_token) = Fixture::new().await;
    fixture.deliver_event(3, state_token);
    assert_eq!(fixture.receive_result().await.1, r#"{"draws":[1,2]}"#);
}

#[tokio::test]
async fn a_repeated_delivery_starts_from_the_state_before_it() {
    let (mut fixture, _) = Fixture::new().await;
    fixture.deliver_event(0, 0);
    assert_eq!(fixture.receive_result().await.1, r#"{"draws":[2]}"#);
}

#[tokio::test]
async fn member_reads_only_events_after_its_cached_state() {
    let (mut fixture, state_token) = Fixture::new().await;
    fixture.deliver_event(6, !state_token);
    fixture
        .serve_read(
            0,
            &[build_handled_roll_events(0, &[1]), build_handled_roll_events(3, &[1, 50])].concat(),
        )
        .await;
    let (state_token, values) = fixture.receive_result().await;
    assert_eq!(values, r#"{"draws":[1,50,2]}"#);

    let steps = [(0, &[1][..]), (3, &[1, 50]), (6, &[1, 50, 2]), (9, &[1, 50, 2, 60])];
    fixture.deliver_event(12, !state_token);
    fixture
        .serve_read(6, &steps.map(|(seq, values)| build_handled_roll_events(seq, values)).concat())
        .await;
    assert_eq!(fixture.receive_result().await.1, r#"{"draws":[1,50,2,60,3]}"#);
}

#[tokio::test]
async fn cached_state_of_an_uncommitted_attempt_is_discarded() {
    let (mut fixture, state_token) = Fixture::new().await;
    fixture.deliver_event(3, !state_token);
    for _ in 0..2 {
        fixture.serve_read(0, &build_handled_roll_events(0, &[50])).await;
    }
    assert_eq!(fixture.receive_result().await.1, r#"{"draws":[50,2]}"#);
}
