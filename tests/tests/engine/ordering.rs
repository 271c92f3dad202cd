//! Tool calls that must not overlap.

use runlog_sdk::{Tool, v1};
use runlog_tests::{mock_model, parse_data, read_log};
use serde_json::json;

use crate::engine::{Fixture, build_declaration, sleep_ms};

fn build_slow_tool(name: &str, order_group: &str, sequential: bool) -> Tool {
    let declaration = v1::ToolDeclaration {
        sequential,
        order_group: order_group.into(),
        ..build_declaration(name)
    };
    Tool::raw(declaration, |arguments, _| async {
        sleep_ms(20).await;
        Ok(arguments)
    })
}

/// Returns, for each call of one reply, whether it started only after all earlier calls had ended.
async fn list_exclusive_starts(fixture: &Fixture, tools: &[&str]) -> Vec<bool> {
    let calls = Vec::from_iter(tools.iter().map(|tool| json!([tool, {}])));
    let run =
        mock_model::start_run(&fixture.client, &["read", "write", "other", "echo"], json!([calls]))
            .await;
    assert_eq!(mock_model::get_tool_results(&run).await.len(), tools.len());
    let events = read_log(&run).await;
    let find_seq = |event_type: &str, index: usize| {
        let mut matching_events = events.iter().filter(|event| event.r#type == event_type);
        let suffix = format!("_{index}");
        matching_events
            .find(|event| parse_data(event)["call_id"].as_str().unwrap().ends_with(&suffix))
            .unwrap()
            .seq
    };
    let is_exclusive = |index| {
        let start_seq = find_seq("aaa.tool.started", index);
        (0..index).all(|earlier_index| find_seq("aaa.tool.completed", earlier_index) < start_seq)
    };
    (0..tools.len()).map(is_exclusive).collect()
}

#[tokio::test]
async fn e8_sequential_calls_keep_the_models_order_and_others_overlap() {
    let fixture = Fixture::with_config("tools: {echo: {sequential: true}}", |worker| {
        let worker = worker.tool(build_slow_tool("read", "files", false));
        worker
            .tool(build_slow_tool("write", "files", true))
            .tool(build_slow_tool("other", "", false))
    })
    .await;
    let tool_names = ["read", "read", "write", "write", "read", "read", "write"];
    let expected = [true, false, true, true, true, false, true];
    assert_eq!(list_exclusive_starts(&fixture, &tool_names).await, expected);
    assert_eq!(
        list_exclusive_starts(&fixture, &["write", "other", "echo"]).await,
        [true, false, false]
    );
    assert_eq!(list_exclusive_starts(&fixture, &["echo"; 40]).await, [true; 40]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_call_that_fails_or_is_denied_lets_the_next_one_start() {
    let fixture = Fixture::with_config(
        "tools: {echo: {sequential: true}, gated: {sequential: true}}",
        |worker| worker,
    )
    .await;
    let mut calls = vec![json!(["gated", {}])];
    calls.extend(vec![json!(["echo", "not an object"]); 500]);
    calls.push(json!(["echo", {"last": true}]));
    let run = mock_model::start_run(&fixture.client, &["echo", "gated"], json!([calls])).await;
    let call_id = crate::engine::approvals::wait_for_approval_call_ids(&run, 1).await.remove(0);
    assert!(fixture.get_calls().is_empty());
    run.deny(call_id, "").await.unwrap();
    assert_eq!(mock_model::get_tool_results(&run).await.pop().unwrap(), r#"{"last":true}"#);
    fixture.verify_store().await;
}
