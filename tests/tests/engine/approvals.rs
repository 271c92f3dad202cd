//! Tests calls that await approval, and calls that are never executed.

use futures::TryStreamExt;
use runlog_sdk::{Failure, Run, TaskContext, Tool};
use runlog_tests::{mock_model, read_event_data, wait_for_events};
use serde_json::json;

use crate::engine::{Fixture, get_error_reason};

/// Waits for `count` approval requests, and returns their call ids.
pub async fn wait_for_approval_call_ids(run: &Run, count: usize) -> Vec<String> {
    let approvals = wait_for_events(run, "aaa.approval.requested", count).await;
    approvals.iter().map(|approval| approval["call_id"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn r1_an_approval_that_arrives_twice_after_a_restart_runs_its_tool_once() {
    let mut fixture = Fixture::new().await;
    let run = mock_model::start_run(
        &fixture.client,
        &["echo", "gated"],
        json!([[["echo", {}], ["gated", {"sum": 5}]]]),
    )
    .await;
    wait_for_events(&run, "aaa.tool.completed", 1).await;
    fixture.server.restart().await;
    let pending_approvals: Vec<_> = fixture.client.approvals().try_collect().await.unwrap();
    assert_eq!(
        (pending_approvals.len(), &*pending_approvals[0].name, &*pending_approvals[0].arguments),
        (1, "gated", r#"{"sum":5}"#)
    );
    run.approve(&pending_approvals[0].call_id).await.unwrap();
    run.signal("aaa.approval.granted", json!({"call_id": pending_approvals[0].call_id}))
        .await
        .unwrap();
    assert_eq!(mock_model::get_tool_results(&run).await, ["{}", r#"{"sum":5}"#]);
    run.approve(&pending_approvals[0].call_id).await.unwrap();
    assert_eq!(fixture.get_calls(), ["echo", "gated"]);
    assert_eq!(read_event_data(&run, "aaa.approval.granted").await.len(), 1);
    fixture.verify_store().await;
}

#[tokio::test]
async fn r2_only_granted_calls_run_and_one_of_two_racing_decisions_succeeds() {
    let fixture = Fixture::new().await;
    let run = mock_model::start_run(
        &fixture.client,
        &["gated"],
        json!([[["gated", {"n": 0}], ["gated", {"n": 1}], ["gated", {"n": 2}]]]),
    )
    .await;
    let call_ids = wait_for_approval_call_ids(&run, 3).await;
    run.approve(&call_ids[2]).await.unwrap();
    run.deny(&call_ids[0], "too much").await.unwrap();
    assert_eq!(get_error_reason(run.approve(&call_ids[0]).await), "NOT_PENDING");
    assert_eq!(get_error_reason(run.approve("call_unknown").await), "NOT_PENDING");
    let (approve_result, deny_result) =
        tokio::join!(run.approve(&call_ids[1]), run.deny(&call_ids[1], "no"));
    assert_ne!(approve_result.is_ok(), deny_result.is_ok());
    let expected_second_result =
        if approve_result.is_ok() { r#"{"n":1}"# } else { "ApprovalDenied: no" };
    assert_eq!(
        mock_model::get_tool_results(&run).await,
        ["ApprovalDenied: too much", expected_second_result, r#"{"n":2}"#]
    );
    assert_eq!(fixture.get_calls().len(), 1 + usize::from(approve_result.is_ok()));
    fixture.verify_store().await;
}

#[tokio::test]
async fn cancel_removes_pending_approvals() {
    let fixture = Fixture::new().await;
    let run = mock_model::start_run(
        &fixture.client,
        &["gated"],
        json!([vec![json!(["gated", {}]); 300]]),
    )
    .await;
    let call_ids = wait_for_approval_call_ids(&run, 300).await;
    assert_eq!(fixture.client.approvals().try_collect::<Vec<_>>().await.unwrap().len(), 300);
    run.cancel("").await.unwrap();
    assert_eq!(get_error_reason(run.approve(&call_ids[299]).await), "NOT_PENDING");
    let check_no_approvals =
        async || fixture.client.approvals().try_next().await.unwrap().is_none().then_some(());
    runlog_tests::wait_until("the approvals to be removed", check_no_approvals).await;
    fixture.verify_store().await;
}

#[tokio::test]
async fn r17_a_tool_that_the_agent_does_not_list_is_unknown() {
    let fixture = Fixture::new().await;
    let run = mock_model::start_run(&fixture.client, &["hang"], json!([[["echo", {}]]])).await;
    assert!(mock_model::get_tool_results(&run).await[0].starts_with("UnknownTool"));
    assert!(fixture.get_calls().is_empty());
    fixture.verify_store().await;
}

#[tokio::test]
async fn arguments_are_validated_and_failures_are_returned_to_the_model() {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct Order {
        id: u32,
    }
    let lookup = |order: Order, _: TaskContext| async move {
        Err::<(), _>(Failure::new("NoSuchOrder", order.id.to_string()))
    };
    let fixture =
        Fixture::with_config("", |worker| worker.tool(Tool::new("lookup", "", lookup))).await;
    let run = mock_model::start_run(
        &fixture.client,
        &["lookup"],
        json!([[["lookup", {"id": "A1"}], ["lookup", {"id": 7}]]]),
    )
    .await;
    let tool_results = mock_model::get_tool_results(&run).await;
    assert!(tool_results[0].starts_with("InvalidArguments: arguments/id"), "{tool_results:?}");
    assert!(
        tool_results[1].starts_with("NoSuchOrder: 7\nThe call may have had an effect"),
        "{tool_results:?}"
    );
    assert_eq!(read_event_data(&run, "aaa.tool.started").await.len(), 1);
    fixture.verify_store().await;
}
