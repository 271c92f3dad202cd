//! Tests that the retry of a failed model call survives a server restart.

use std::time::Duration;

use runlog_sdk::{Failure, ModelCall, Provider, Run, catalog::OutcomeKind, model::ModelReply};
use runlog_tests::{mock_model, read_event_data, wait_for_events};
use serde_json::json;

use crate::engine::{Fixture, wait_for_outcome_kind};

/// Fails the first attempt with a rate limit.
async fn handle_flaky_call(call: ModelCall) -> Result<ModelReply, Failure> {
    call.deltas.push(&format!("attempt {}", call.context.attempt));
    match call.context.attempt {
        1 => Err(Failure::new("RateLimited", "slow down")
            .retry_after(Duration::from_secs(2))
            .unbilled()),
        _ => mock_model::build_reply(&call.messages),
    }
}

async fn create_fixture() -> Fixture {
    let config = "providers: {flaky: {api: worker, max_attempts: 2}}";
    Fixture::with_config(config, |worker| {
        worker.provider(Provider::new("flaky", handle_flaky_call))
    })
    .await
}

async fn start_run(fixture: &Fixture, model: &str) -> Run {
    fixture
        .client
        .start("")
        .definition("{name: a, stream: true}")
        .model(model)
        .task("[]")
        .await
        .unwrap()
}

#[tokio::test]
async fn retry_respects_retry_after_across_a_restart_and_logs_the_error() {
    let mut fixture = create_fixture().await;
    let run = start_run(&fixture, "flaky/busy").await;
    let failure = wait_for_events(&run, "runlog.llm.attempt_failed", 1).await.remove(0);
    assert_eq!(
        (&failure["error"]["type"], &failure["retry_in_ms"]),
        (&json!("RateLimited"), &json!(2_000))
    );
    fixture.server.restart().await;
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    let last_delta = read_event_data(&run, "aaa.llm.delta").await.pop().unwrap();
    assert_eq!(
        last_delta,
        json!({"text": "attempt 2", "tag": "main", "request": failure["request"], "attempt": 2})
    );
    fixture.verify_store().await;
}
