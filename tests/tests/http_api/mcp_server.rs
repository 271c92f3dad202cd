//! Tests agents as the tools of `/mcp`.

use runlog_tests::{Server, TestEnvironment, mock_model, wait_until};
use serde_json::{Value, json};

use super::{
    Fixture, GATED_TASK, SseReader, build_post, fetch_status,
    mcp_client::{
        SESSION_REVISION, build_mcp_request, build_message, build_session_call,
        build_session_cancel, build_task_request, fetch_response, fetch_result,
    },
    send_request,
};

const QUESTION_TASK: &str = r#"[[["ask_user", {"question": "Which?", "choices": ["A", "B"]}]]]"#;

fn build_config() -> Value {
    let input_schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
    json!({"http": {"mcp_agents": {
        "pseudo": {},
        "typed": {"description": "Lists nothing.", "task_support": "forbidden"},
        "flow": {"input_schema": input_schema},
        "absent": {"task_support": "required"},
    }}})
}

fn build_call(name: &str, task: &str) -> Value {
    json!({"name": name, "arguments": {"task": task}})
}

async fn start_task(server: &Server, task: &str) -> Value {
    let result =
        fetch_result(build_task_request(server, "tools/call", build_call("pseudo", task))).await;
    assert_eq!((&result["resultType"], &result["status"]), (&json!("task"), &json!("working")));
    result["taskId"].clone()
}

async fn wait_for_status(server: &Server, task_id: &Value, status: &str) -> Value {
    wait_until(status, async || {
        let task =
            fetch_result(build_task_request(server, "tasks/get", json!({"taskId": task_id}))).await;
        (task["status"] == status).then_some(task)
    })
    .await
}

async fn initialize_session(server: &Server) -> String {
    let params = json!({"protocolVersion": SESSION_REVISION, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    let message = json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params});
    let response = send_request(build_message(server, SESSION_REVISION, &message)).await;
    response.headers()["mcp-session-id"].to_str().unwrap().into()
}

#[tokio::test]
async fn listed_agents_are_tools_with_schemas_and_results() {
    let fixture = Fixture::new(build_config()).await;
    let server = &fixture.server;
    for agent in [
        json!({"name": "typed", "model": mock_model::MODEL, "output_schema": {"type": "array"}}),
        json!({"name": "unlisted", "model": mock_model::MODEL}),
        json!({"name": "flow", "algorithm": "workflow", "nodes": [{"id": "a", "tool": "echo", "args": {"n": "${input.n}"}}]}),
    ] {
        fixture.client.put_agent(agent.to_string()).await.unwrap();
    }
    let build_request =
        |method: &str, params: Value| build_mcp_request(server, json!({}), method, params);
    let tools = fetch_result(build_request("tools/list", json!({}))).await["tools"].take();
    let list_field = |field: &str| {
        Value::from_iter(tools.as_array().unwrap().iter().map(|tool| tool[field].clone()))
    };
    assert_eq!(list_field("name"), json!(["flow", "pseudo", "typed"]));
    assert_eq!(
        list_field("description"),
        json!(["Runs the agent flow.", "Plays a script.", "Lists nothing."])
    );
    assert_eq!(list_field("outputSchema"), json!([null, null, {"type": "array"}]));
    assert_eq!(tools[1]["inputSchema"]["required"], json!(["task"]));

    let result =
        fetch_result(build_task_request(server, "tools/call", build_call("typed", "[]"))).await;
    assert_eq!(result["content"], json!([{"type": "text", "text": "[]"}]));
    assert_eq!((&result["structuredContent"], &result["isError"]), (&json!([]), &json!(false)));
    let run = fixture.call_rpc("GetRun", json!({"run_id": result["_meta"]["runlog/run_id"]})).await;
    assert_eq!(run["run"]["agent"], "typed");
    let result =
        fetch_result(build_request("tools/call", json!({"name": "flow", "arguments": {"n": 3}})))
            .await;
    assert_eq!(result["structuredContent"], json!({"a": {"n": 3}}));

    for (params, expected_text) in [
        (build_call("pseudo", "not a script"), "failed: "),
        (json!({"name": "pseudo"}), "\"task\" is a required property"),
        (json!({"name": "pseudo", "arguments": {"task": "[]", "messages": []}}), "messages"),
        (json!({"name": "flow", "arguments": {"n": "3"}}), "arguments/n"),
    ] {
        let result = fetch_result(build_request("tools/call", params)).await;
        assert_eq!(result["isError"], true);
        assert!(result["content"][0]["text"].as_str().unwrap().contains(expected_text), "{result}");
    }
    let build_raw_message = |body: String| {
        let request =
            build_post(server, "mcp").header("accept", "application/json, text/event-stream");
        request.header("content-type", "application/json").body(body)
    };
    for (request, expected_code) in [
        (build_request("tools/call", build_call("unlisted", "[]")), -32602),
        (build_request("tools/call", build_call("absent", "[]")), -32021),
        (build_task_request(server, "tools/call", build_call("absent", "[]")), -32602),
        (build_task_request(server, "tasks/get", json!({"taskId": "none"})), -32602),
        (
            build_task_request(
                server,
                "tasks/update",
                json!({"taskId": "none", "inputResponses": {}}),
            ),
            -32602,
        ),
        (build_request("prompts/list", json!({})), -32601),
        (build_raw_message("{".into()), -32700),
        (build_raw_message("[".repeat(50_000)), -32700),
    ] {
        let response = fetch_response(request).await;
        assert_eq!(response["error"]["code"], expected_code, "{response}");
    }
    assert_eq!(fetch_status(build_raw_message(format!("[{}0]", "0,".repeat(100_001)))).await, 413);
    let runs = fixture.call_rpc("ListRuns", json!({})).await;
    assert_eq!(runs["runs"].as_array().unwrap().len(), 3, "a rejected call starts no run");
}

#[tokio::test]
async fn waiting_call_has_progress_and_keep_alives_and_a_disconnect_cancels_it() {
    let fixture = Fixture::new(build_config()).await;
    let open_call = async |params: Value| {
        SseReader::open(build_mcp_request(&fixture.server, json!({}), "tools/call", params)).await
    };
    let mut params = build_call("pseudo", GATED_TASK);
    params["_meta"]["progressToken"] = "token".into();
    let mut reader = open_call(params).await;
    fixture.grant_approval().await;
    let mut messages =
        Vec::from_iter(reader.read_to_end().await.into_iter().filter_map(|event| event.data));
    assert_eq!(messages.pop().unwrap()["result"]["content"][0]["text"], r#"["{}"]"#);
    let notifications = Vec::from_iter(messages.iter().map(|message| &message["params"]));
    assert!(notifications.iter().all(|params| params["progressToken"] == "token"));
    assert!(notifications.is_sorted_by(|a, b| a["progress"].as_f64() < b["progress"].as_f64()));
    assert_eq!(
        Value::from_iter(notifications[1..].iter().map(|params| params["message"].clone())),
        json!([
            "calling the model",
            "calling the tool gated",
            "waiting for approval to call the tool gated",
            "calling the model"
        ])
    );

    // Without a progress token, the stream starts with a keep-alive.
    let mut reader = open_call(build_call("pseudo", GATED_TASK)).await;
    assert_eq!(reader.read_event().await.unwrap().data, None);
    fixture.grant_approval().await;
    let response = reader.read_to_end().await.pop().unwrap().data.unwrap();
    assert_eq!(response["result"]["isError"], false);

    let reader = open_call(build_call("pseudo", GATED_TASK)).await;
    let run_id = fixture.wait_for_approval().await["run_id"].take();
    drop(reader);
    assert_eq!(
        fixture.call_rpc("WaitRun", json!({"run_id": run_id})).await["run"]["status"],
        "cancelled"
    );
}

/// Starts a call in a session on `fixture.server`, and cancels it through `other_server`.
async fn check_session_cancellation(fixture: &Fixture, other_server: &Server) {
    let session_id = initialize_session(other_server).await;
    let result = fetch_result(build_session_call(&fixture.server, &session_id, "[]")).await;
    assert_eq!(result["content"][0]["text"], "[]");
    let mut reader =
        SseReader::open(build_session_call(&fixture.server, &session_id, GATED_TASK)).await;
    let run_request = json!({"run_id": fixture.wait_for_approval().await["run_id"]});
    let other_session_id = initialize_session(other_server).await;
    for (session_id, expected_status) in [(other_session_id, "running"), (session_id, "cancelled")]
    {
        assert_eq!(fetch_status(build_session_cancel(other_server, &session_id)).await, 202);
        assert_eq!(
            fixture.call_rpc("GetRun", run_request.clone()).await["run"]["status"],
            expected_status
        );
    }
    assert_eq!(reader.read_to_end().await, [], "a cancelled request has no response");
}

/// Answers the question of a task that has `QUESTION_TASK`.
async fn check_question(server: &Server, task_id: &Value, response: Value, expected_text: &str) {
    let task = wait_for_status(server, task_id, "input_required").await;
    let (key, request) = task["inputRequests"].as_object().unwrap().iter().next().unwrap();
    assert_eq!(
        (&request["method"], &request["params"]["message"]),
        (&json!("elicitation/create"), &json!("Which?"))
    );
    let build_update = |response: Value| {
        let params = json!({"taskId": task_id, "inputResponses": {key: response, "unknown": {}}});
        build_task_request(server, "tasks/update", params)
    };
    assert_eq!(
        fetch_response(build_update(json!({"action": "accept"}))).await["error"]["code"],
        -32602
    );
    fetch_result(build_update(response)).await;
    let task = wait_for_status(server, task_id, "completed").await;
    assert!(
        task["result"]["content"][0]["text"].as_str().unwrap().contains(expected_text),
        "{task}"
    );
}

#[tokio::test]
async fn task_survives_a_crash_and_takes_answers_and_cancellation() {
    let mut fixture = Fixture::new(build_config()).await;
    let task_ids = [
        start_task(&fixture.server, QUESTION_TASK).await,
        start_task(&fixture.server, QUESTION_TASK).await,
    ];
    for task_id in &task_ids {
        wait_for_status(&fixture.server, task_id, "input_required").await;
    }
    fixture.server.restart().await;
    let server = &fixture.server;
    let without_forms = json!({"extensions": {"io.modelcontextprotocol/tasks": {}}});
    let task = fetch_result(build_mcp_request(
        server,
        without_forms,
        "tasks/get",
        json!({"taskId": task_ids[0]}),
    ))
    .await;
    assert_eq!(task["status"], "working");
    assert!(task["statusMessage"].as_str().unwrap().contains("answer"), "{task}");
    check_question(
        server,
        &task_ids[0],
        json!({"action": "accept", "content": {"answer": "Blue"}}),
        "Blue",
    )
    .await;
    check_question(server, &task_ids[1], json!({"action": "decline"}), "declined").await;

    check_session_cancellation(&fixture, server).await;
    let task_id = start_task(server, GATED_TASK).await;
    fetch_result(build_task_request(server, "tasks/cancel", json!({"taskId": task_id}))).await;
    assert_eq!(wait_for_status(server, &task_id, "cancelled").await.get("result"), None);
}

#[tokio::test]
async fn any_server_of_a_cluster_handles_any_message() {
    let Some(environment) = TestEnvironment::try_for_cluster("MCP on two servers") else { return };
    environment.write_file("runlog.yaml", build_config().to_string());
    let fixture = Fixture::start(environment).await;
    let other_server = fixture.environment.start_server().await;
    let task_id = start_task(&fixture.server, QUESTION_TASK).await;
    check_question(&other_server, &task_id, json!({"action": "decline"}), "declined").await;
    check_session_cancellation(&fixture, &other_server).await;
}
