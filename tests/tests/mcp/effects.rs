//! Tests which failures leave a call's outcome unknown, and the order of calls.

use futures::TryStreamExt;
use runlog_tests::{
    mock_model,
    mocks::mcp::{HttpMcpServer, INTERVALS_FILE},
    process::{get_program_path, read_lines},
    read_event_data, wait_until,
};
use serde_json::{Value, json};

use crate::mcp::{
    build_http_config, filter_calls,
    fixture::{CURRENT_REVISION, EARLIER_REVISION, Fixture, configure_stdio},
    read_message_log,
};

fn build_error(code: i32, message: &str) -> Value {
    json!({"error": {"code": code, "message": message}})
}

/// The model calls `respond` twice with `arguments`. Returns the type of the first failure, and
/// whether the second call waits for approval.
async fn repeat_call(fixture: &Fixture, arguments: &Value) -> (Value, bool) {
    let turn = json!([["respond", arguments]]);
    let run = fixture.start_run(json!([turn, turn])).await.unwrap();
    let is_held = wait_until("the repeat to wait or end", async || {
        let is_held = run.approvals().try_next().await.unwrap().is_some();
        (is_held || !read_event_data(&run, "aaa.run.completed").await.is_empty()).then_some(is_held)
    })
    .await;
    (read_event_data(&run, "aaa.tool.failed").await[0]["error"]["type"].clone(), is_held)
}

#[tokio::test]
async fn e3_a_server_that_restarts_during_a_call_leaves_its_outcome_unknown() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let fixture = Fixture::start(json!({"mcp": {"m": build_http_config(&mock)}})).await;
    let outcome = repeat_call(&fixture, &json!({"restart": true})).await;
    assert_eq!(outcome, (json!("OutcomeUnknown"), true));
    assert_eq!(filter_calls(&mock.messages(), "respond").len(), 1);
    assert_eq!(fixture.call_tool("write", json!({})).await.unwrap(), "Done.");
    fixture.verify_store().await;
}

#[tokio::test]
async fn e3_non_rejection_error_or_invalid_result_holds_the_repeat() {
    let mock = HttpMcpServer::start(CURRENT_REVISION).await;
    let common_cases = [
        build_error(-32603, "Internal error"),
        build_error(-32000, "the browser session crashed"),
        build_error(-32001, "Request timed out"),
        build_error(500, "application error"),
        build_error(-32602, "Invalid tools/call result: content is required"),
        json!({"result": {"content": "not a list"}}),
        json!({"result": {"resultType": "input_required"}}),
        json!({"in_two_rounds": true, "error": {"code": -32602, "message": "state expired"}}),
    ];
    let http_cases = [200, 408, 500, 502, 504].map(|status| json!({"http_status": status}));
    let stdio_config = configure_stdio(json!({"MOCK_REVISION": CURRENT_REVISION}));
    for (config, cases) in [
        (stdio_config, common_cases.to_vec()),
        (build_http_config(&mock), [&common_cases[..], &http_cases].concat()),
    ] {
        let fixture = Fixture::start(json!({"mcp": {"m": config}})).await;
        for arguments in cases {
            let outcome = repeat_call(&fixture, &arguments).await;
            assert_eq!(outcome, (json!("OutcomeUnknown"), true), "{arguments}");
            let calls = filter_calls(
                &[read_message_log(&fixture.environment), mock.messages()].concat(),
                "respond",
            );
            let first_rounds = calls.iter().map(|call| &call["params"]).filter(|params| {
                params["arguments"] == arguments && params["requestState"].is_null()
            });
            assert_eq!(first_rounds.count(), 1, "{arguments}");
        }
        fixture.verify_store().await;
    }
}

#[tokio::test]
async fn e3_a_rejected_call_had_no_effect_and_its_repeat_needs_no_approval() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let fixture = Fixture::start(json!({"mcp": {"m": build_http_config(&mock)}})).await;
    let errors = [-32700, -32600, -32601, -32602].map(|code| build_error(code, "refused"));
    let statuses = [400, 403, 413, 429].map(|status| json!({"http_status": status}));
    let session_error = build_error(-32000, "Bad Request: No valid session ID provided");
    for arguments in errors.iter().chain(&statuses).chain([&session_error]) {
        let outcome = repeat_call(&fixture, arguments).await;
        assert_eq!(outcome, (json!("McpError"), false), "{arguments}");
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn e3_a_call_to_a_server_that_cannot_start_had_no_effect() {
    let program = get_program_path("mock_mcp");
    let command = json!(["sh", "-c", "test ! -e broken && exec \"$0\"", program]);
    let fixture = Fixture::start(json!({"mcp": {"m": {"command": command}}})).await;
    fixture.call_tool("inspect", json!({})).await.unwrap();
    fixture.environment.write_file("broken", "");
    fixture.call_tool("quit", json!({})).await.unwrap();
    assert_eq!(repeat_call(&fixture, &json!({})).await, (json!("McpError"), false));
}

#[tokio::test]
async fn e3_is_error_is_the_error_of_the_tool_and_holds_an_equal_repeat() {
    let fixture = Fixture::start(json!({"mcp": {"m": configure_stdio(json!({}))}})).await;
    let arguments = json!({"result": {"content": [], "isError": true}});
    assert_eq!(repeat_call(&fixture, &arguments).await, (json!("ToolError"), true));
}

#[tokio::test]
async fn e8_calls_to_one_server_keep_their_order_and_only_reads_overlap() {
    let fixture = Fixture::start(json!({"mcp": {"m": configure_stdio(json!({}))}})).await;
    let tools = ["write", "write", "read", "read", "write", "write"];
    let calls = tools.iter().enumerate().map(|(n, tool)| json!([tool, {"n": n}]));
    mock_model::get_tool_results(
        &fixture.start_run(json!([Value::from_iter(calls)])).await.unwrap(),
    )
    .await;
    let mut intervals = read_lines(&fixture.environment.resolve_path(INTERVALS_FILE));
    intervals[4..6].sort();
    intervals[6..8].sort();
    let expected =
        "begin 0,end 0,begin 1,end 1,begin 2,begin 3,end 2,end 3,begin 4,end 4,begin 5,end 5";
    assert_eq!(intervals.join(","), expected);
    fixture.verify_store().await;
}

#[tokio::test]
async fn e8_a_call_does_not_wait_for_a_call_to_another_server() {
    let mut other_server = configure_stdio(json!({}));
    other_server["prefix"] = "other_".into();
    let config = json!({"mcp": {"m": configure_stdio(json!({})), "other": other_server}});
    let fixture = Fixture::start(config).await;
    let run = fixture.start_run(json!([[["hang", {}], ["other_write", {"n": 0}]]])).await.unwrap();
    let completions = runlog_tests::wait_for_events(&run, "aaa.tool.completed", 1).await;
    assert_eq!(completions[0]["name"], "other_write");
}
