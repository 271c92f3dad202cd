//! Tests a worker that uses only unary RPCs.

use runlog_sdk::v1::{self, ReceiptStatus, task_result::Outcome};
use runlog_tests::{mock_model, read_event_data, wait_until};
use serde_json::json;

use crate::engine::{Fixture, build_declaration};

async fn acquire_task(fixture: &Fixture, worker_id: &str, lease_ttl_ms: u64) -> Option<v1::Task> {
    let tool = v1::ToolDeclaration {
        lease_ttl_ms,
        delivery: v1::Delivery::AtLeastOnce.into(),
        ..build_declaration("poll")
    };
    let hello = v1::Hello { worker_id: worker_id.into(), tools: vec![tool], ..Default::default() };
    let request = v1::AcquireTaskRequest { hello: Some(hello), wait_ms: 200 };
    fixture.client.engine().acquire_task(request).await.unwrap().into_inner().task
}

async fn complete_task(fixture: &Fixture, task: &v1::Task, value: &str) -> ReceiptStatus {
    let result =
        v1::TaskResult { lease: task.lease.clone(), outcome: Some(Outcome::Value(value.into())) };
    let response = fixture
        .client
        .engine()
        .complete_task(v1::CompleteTaskRequest { result: Some(result) })
        .await;
    response.unwrap().into_inner().receipt.unwrap().status()
}

async fn is_revoked(fixture: &Fixture, task: &v1::Task) -> bool {
    let request = v1::RenewLeaseRequest { lease: task.lease.clone() };
    fixture.client.engine().renew_lease(request).await.unwrap().into_inner().revoked
}

#[tokio::test]
async fn a_repeated_call_gets_the_same_task_and_a_repeated_result_counts_once() {
    let fixture = Fixture::new().await;
    assert_eq!(acquire_task(&fixture, "w0", 60_000).await, None);
    let run =
        mock_model::start_run(&fixture.client, &["poll"], json!([[["poll", {}], ["poll", {}]]]))
            .await;
    let first_task =
        wait_until("a task", async || acquire_task(&fixture, "w1", 60_000).await).await;
    assert_eq!(acquire_task(&fixture, "w1", 60_000).await.as_ref(), Some(&first_task));
    let second_task =
        wait_until("a task", async || acquire_task(&fixture, "w2", 60_000).await).await;
    assert!(!is_revoked(&fixture, &first_task).await);
    for _ in 0..2 {
        assert_eq!(complete_task(&fixture, &first_task, "1").await, ReceiptStatus::Accepted);
    }
    assert_eq!(
        complete_task(&fixture, &second_task, "{\"mean\":NaN}").await,
        ReceiptStatus::Refused
    );
    let tool_results = mock_model::get_tool_results(&run).await;
    assert!(
        tool_results[0] == "1"
            && tool_results[1].starts_with("InvalidResult: result: invalid JSON"),
        "{tool_results:?}"
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn revoked_lease_cannot_be_renewed_and_its_result_is_stale() {
    let fixture = Fixture::new().await;
    acquire_task(&fixture, "w0", 60_000).await;
    let run = mock_model::start_run(&fixture.client, &["poll"], json!([[["poll", {}]]])).await;
    let task = wait_until("a task", async || acquire_task(&fixture, "w1", 60_000).await).await;
    run.cancel("").await.unwrap();
    assert!(is_revoked(&fixture, &task).await);
    assert_eq!(complete_task(&fixture, &task, "1").await, ReceiptStatus::Stale);
    assert_eq!(read_event_data(&run, "aaa.tool.stale_result").await[0]["worker"], "w1");
    fixture.verify_store().await;
}
