//! End-to-end runs that call MCP tools and command tools.

mod effects;
mod fixture;
mod results;
mod servers;

use fixture::{CURRENT_REVISION, EARLIER_REVISION};
use runlog_sdk::{Run, catalog::OutcomeKind};
use runlog_tests::{
    Server, TestEnvironment,
    mocks::{
        mcp::{HttpMcpServer, MESSAGE_LOG_FILE},
        model::API_KEY,
    },
    process::{get_program_path, is_running, read_lines},
    read_event_data, read_log, wait_for_events, wait_until, with_timeout,
};
use serde_json::{Value, json};
const TRACEPARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

fn build_stdio_config() -> Value {
    json!({"command": [get_program_path("mock_mcp")], "env": {"SET": "1"}, "pass_env": ["PASSED"]})
}

fn build_http_config(mock: &HttpMcpServer) -> Value {
    json!({"url": mock.url(), "api_key_env": "MOCK_KEY"})
}

/// Creates an environment whose agent calls each of `tools` in sequence, and then replies with the
/// last result.
fn create_environment(mut config: Value, tools: &[&str]) -> TestEnvironment {
    let environment = TestEnvironment::create();
    let build_call = |(index, name)| json!({"turn": index + 1, "tool_calls": [{"name": name, "arguments": {"n": index}}]});
    let replies = tools.iter().enumerate().map(build_call).chain([json!({"text": "{{last}}"})]);
    environment
        .write_file("replies.yaml", json!({"replies": Value::from_iter(replies)}).to_string());
    let tools = std::collections::BTreeSet::from_iter(tools);
    let agent = json!({"name": "a", "algorithm": "tool_loop", "model": "s/m", "tools": tools});
    environment.write_file("agent.yaml", agent.to_string());
    config["agents"] = json!(["agent.yaml"]);
    config["providers"] = json!({"s": {"api": "scripted", "script": "replies.yaml"}});
    environment.write_file("runlog.yaml", config.to_string());
    environment
}

async fn start_server(environment: &TestEnvironment) -> Server {
    environment
        .start_server_with(|command| _ = command.env("MOCK_KEY", API_KEY).env("PASSED", "1"))
        .await
}

async fn start_run(server: &Server) -> Run {
    server
        .create_client()
        .with_trace(TRACEPARENT, "")
        .start("a")
        .task("Go.")
        .user("ann")
        .await
        .unwrap()
}

/// Waits for the run to succeed, and returns the result or the error of each call.
async fn wait_for_results(run: &Run) -> Vec<Value> {
    assert_eq!(with_timeout("the run", run.result()).await.unwrap().kind, OutcomeKind::Success);
    let log = read_log(run).await;
    let end_events = log
        .iter()
        .filter(|event| ["aaa.tool.completed", "aaa.tool.failed"].contains(&&*event.r#type));
    end_events
        .map(runlog_tests::parse_data)
        .map(|payload| payload.get("result").unwrap_or(&payload["error"]).clone())
        .collect()
}

fn read_message_log(environment: &TestEnvironment) -> Vec<Value> {
    read_lines(&environment.resolve_path(MESSAGE_LOG_FILE))
        .iter()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

fn filter_calls(messages: &[Value], tool: &str) -> Vec<Value> {
    messages.iter().filter(|message| message["params"]["name"] == tool).cloned().collect()
}

#[tokio::test]
async fn a_call_has_its_meta_and_none_of_the_servers_secrets() {
    let environment = create_environment(json!({"mcp": {"m": build_stdio_config()}}), &["inspect"]);
    let server = start_server(&environment).await;
    let run = start_run(&server).await;
    let call_details = &wait_for_results(&run).await[0];
    assert_eq!(call_details["arguments"], json!({"n": 0}));
    let key = &read_event_data(&run, "aaa.tool.started").await[0]["idempotency_key"];
    let meta = ["IDEMPOTENCY_KEY", "ATTEMPT", "RUN_ID", "TENANT", "USER"];
    let meta = meta.map(|name| &call_details["meta"][format!("RUNLOG_{name}")]);
    assert_eq!(json!(meta), json!([key, "1", run.id(), "default", "ann"]));
    assert_eq!(call_details["meta"]["traceparent"], TRACEPARENT);
    let has_variable =
        |name: &str| call_details["variables"].as_array().unwrap().contains(&name.into());
    assert_eq!(["PATH", "SET", "PASSED", "MOCK_KEY"].map(has_variable), [true, true, true, false]);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn p10_error_is_returned_to_the_model_and_an_exited_server_is_restarted() {
    let environment = create_environment(
        json!({"mcp": {"m": build_stdio_config()}}),
        &["inspect", "quit", "inspect", "fail"],
    );
    let server = start_server(&environment).await;
    let run = start_run(&server).await;
    let results = wait_for_results(&run).await;
    assert!(results[2]["pid"].is_u64() && results[2]["pid"] != results[0]["pid"], "{results:?}");
    assert_eq!(results[3], json!({"type": "ToolError", "message": "No such order."}));
    assert!(run.result().await.unwrap().value.as_str().contains("No such order."));
    assert_eq!(filter_calls(&read_message_log(&environment), "inspect").len(), 2);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn call_that_crashes_its_server_is_retried_only_if_read_only() {
    let environment = create_environment(
        json!({"mcp": {"m": build_stdio_config()}}),
        &["crash", "crash_reading"],
    );
    let server = start_server(&environment).await;
    let results = wait_for_results(&start_run(&server).await).await;
    assert_eq!(results[0]["type"], "OutcomeUnknown");
    assert!(results[0]["message"].as_str().unwrap().contains("out of memory"), "{results:?}");
    assert_eq!(filter_calls(&read_message_log(&environment), "crash").len(), 1);
    assert_eq!(results[1]["meta"]["RUNLOG_ATTEMPT"], "2");
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn a_cancel_reaches_the_mcp_server() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let current_revision_config =
        fixture::configure_stdio(json!({"MOCK_REVISION": CURRENT_REVISION}));
    for transport in [build_stdio_config(), current_revision_config, build_http_config(&mock)] {
        let environment = create_environment(json!({"mcp": {"m": transport}}), &["hang"]);
        let server = start_server(&environment).await;
        let run = start_run(&server).await;
        let get_messages = || [read_message_log(&environment), mock.messages()].concat();
        let call =
            wait_until("the call", async || filter_calls(&get_messages(), "hang").pop()).await;
        run.cancel("enough").await.unwrap();
        let is_cancel = |message: &Value| message["params"]["requestId"] == call["id"];
        wait_until("the cancel", async || get_messages().into_iter().find(is_cancel)).await;
    }
}

#[tokio::test]
async fn http_session_loss_and_connection_reset_are_handled() {
    let mock = HttpMcpServer::start(EARLIER_REVISION).await;
    let environment = create_environment(
        json!({"mcp": {"m": build_http_config(&mock)}}),
        &["inspect", "fail", "crash", "write"],
    );
    let server = start_server(&environment).await;
    let find_last_list_request =
        async || mock.messages().into_iter().find(|message| message["params"]["cursor"] == "2");
    wait_until("the tool list", find_last_list_request).await;
    mock.invalidate_session();
    let results = wait_for_results(&start_run(&server).await).await;
    assert_eq!(results[0]["meta"]["RUNLOG_USER"], "ann");
    assert_eq!([&results[1]["type"], &results[2]["type"]], ["ToolError", "OutcomeUnknown"]);
    assert!(results[3].is_string());
    assert_eq!(filter_calls(&mock.messages(), "crash").len(), 1);
}

#[tokio::test]
async fn commands_and_mcp_servers_exit_when_the_server_is_killed() {
    // The wrapper keeps running after its standard input closes, like a misbehaving server.
    let wrapper = ["sh", "-c", "echo $$ >>pids; \"$0\"; sleep 600"].map(Value::from);
    let wrapper =
        Value::from_iter(wrapper.into_iter().chain([json!(get_program_path("mock_mcp"))]));
    let slow_tool = json!({"command": ["sh", "-c", "sleep 600 & echo $! >>pids; wait"]});
    let environment = create_environment(
        json!({"mcp": {"m": {"command": wrapper}}, "tools": {"slow": slow_tool}}),
        &["slow"],
    );
    let mut server = start_server(&environment).await;
    wait_for_events(&start_run(&server).await, "aaa.tool.started", 1).await;
    let pids =
        async || Some(read_lines(&environment.resolve_path("pids"))).filter(|pids| pids.len() == 2);
    let pids = wait_until("both processes to start", pids).await;
    assert!(pids.iter().all(|pid| is_running(pid)));
    server.process.kill().await;
    wait_until("both processes to exit", async || {
        pids.iter().all(|pid| !is_running(pid)).then_some(())
    })
    .await;
}
