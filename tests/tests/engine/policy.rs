//! Open runs are subject to the currently configured policy, and a restriction that matches no tool
//! fails closed.

use futures::TryStreamExt;
use runlog_sdk::{Run, Worker, catalog::Budget, v1};
use runlog_tests::{
    TestEnvironment, fdb, mock_model, read_event_data, wait_for_events, wait_until,
};
use serde_json::{Value, json};

use crate::engine::{
    CallLog, Fixture, approvals::wait_for_approval_call_ids, create_echo_tool, get_error_reason,
    wait_for_outcome_kind,
};

/// Starts a run that calls `tool` after [`continue_run`] approves its first call.
async fn start_waiting_run(fixture: &Fixture, tool: &str) -> Run {
    let turns = json!([[["gated", {}]], [[tool, {}]]]);
    let run = mock_model::start_run(&fixture.client, &["gated", tool], turns).await;
    wait_for_approval_call_ids(&run, 1).await;
    run
}

async fn continue_run(run: &Run) {
    run.approve(&wait_for_approval_call_ids(run, 1).await[0]).await.unwrap();
}

async fn restart_with_config(fixture: &mut Fixture, config: &str) {
    fixture.environment.write_file("runlog.yaml", config);
    fixture.server.restart().await;
}

async fn create_session(fixture: &Fixture, tools: &[&str]) -> runlog_sdk::Session {
    let settings = v1::CreateSessionRequest {
        definition: mock_model::build_agent_definition(tools),
        ..Default::default()
    };
    fixture.client.create_session(settings).await.unwrap()
}

#[tokio::test]
async fn y2_new_approval_rule_applies_to_open_runs_and_sessions() {
    let mut fixture = Fixture::new().await;
    let (run, session) =
        (start_waiting_run(&fixture, "echo").await, create_session(&fixture, &["echo"]).await);
    restart_with_config(&mut fixture, "tools: {echo: {requires_approval: true}}").await;
    continue_run(&run).await;
    wait_for_approval_call_ids(&run, 2).await;
    wait_for_approval_call_ids(&session.send(r#"[[["echo", {}]]]"#).await.unwrap().run, 1).await;
    assert_eq!(fixture.get_calls(), ["gated"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn removed_approval_rule_still_applies_to_runs_that_started_with_it() {
    let mut fixture =
        Fixture::with_config("tools: {echo: {requires_approval: true}}", |worker| worker).await;
    let run = start_waiting_run(&fixture, "echo").await;
    restart_with_config(&mut fixture, "tools: {echo: {requires_approval: false}}").await;
    continue_run(&run).await;
    wait_for_approval_call_ids(&run, 2).await;
    assert_eq!(fixture.get_calls(), ["gated"]);
}

#[tokio::test]
async fn new_tenant_rule_applies_to_open_runs() {
    let mut fixture = Fixture::new().await;
    let (first_run, second_run) =
        (start_waiting_run(&fixture, "echo").await, start_waiting_run(&fixture, "echo").await);
    restart_with_config(&mut fixture, "tools: {echo: {tenants: [acme]}}").await;
    continue_run(&first_run).await;
    assert!(
        mock_model::get_tool_results(&first_run).await[0]
            .starts_with("UnknownTool: the tenant may no longer")
    );
    restart_with_config(&mut fixture, "providers: {pseudo: {api: worker, tenants: [acme]}}").await;
    continue_run(&second_run).await;
    let error = wait_for_events(&second_run, "aaa.llm.failed", 1).await.remove(0)["error"].take();
    assert_eq!((&error["type"], fixture.get_calls().len()), (&json!("LLMConfigError"), 2));
    fixture.verify_store().await;
}

#[tokio::test]
async fn y2_a_call_to_a_tool_that_was_removed_fails() {
    let mut fixture =
        Fixture::with_config("tools: {export: {command: [cat]}}", |worker| worker).await;
    let run = start_waiting_run(&fixture, "export").await;
    let session = create_session(&fixture, &["export", "echo"]).await;
    restart_with_config(&mut fixture, "").await;
    continue_run(&run).await;
    assert_eq!(
        mock_model::get_tool_results(&run).await,
        [r#"UnknownTool: the server no longer has the tool "export""#]
    );
    let turn = session.send(r#"[[["export", {}]]]"#).await.unwrap().run;
    assert!(mock_model::get_tool_results(&turn).await[0].starts_with("UnknownTool"));
    let offered_tools =
        read_event_data(&turn, "aaa.llm.requested").await.remove(0)["request"]["tools"].take();
    assert_eq!(offered_tools.as_array().unwrap().len(), 1);
    fixture.verify_store().await;
}

#[tokio::test]
async fn y1_restriction_that_matches_no_tool_blocks_the_most_similar_tool() {
    let calls = CallLog::default();
    let mut fixture =
        Fixture::with_config("", |worker| worker.tool(create_echo_tool("drop-table", &calls)))
            .await;
    let open_run = start_waiting_run(&fixture, "drop-table").await;
    for rule in ["requires_approval: true", "tenants: [acme]"] {
        restart_with_config(&mut fixture, &format!("tools: {{drop_table: {{{rule}}}}}")).await;
        let builder = fixture
            .client
            .start("")
            .definition(mock_model::build_agent_definition(&["drop-table"]))
            .task("[]");
        let error = builder.await.unwrap_err().to_string();
        assert!(error.contains("tools.drop_table") && error.contains("\"drop-table\""), "{error}");
    }
    continue_run(&open_run).await;
    assert!(mock_model::get_tool_results(&open_run).await[0].contains("tools.drop_table"));
    assert!(calls.lock().unwrap().is_empty());

    // Other tools are unaffected, and so is this one once a tool matches the entry exactly.
    let turns = json!([[["echo", {}]]]);
    assert_eq!(
        mock_model::get_tool_results(
            &mock_model::start_run(&fixture.client, &["echo"], turns).await
        )
        .await,
        ["{}"]
    );
    let worker = Worker::new(fixture.client.clone()).tool(create_echo_tool("drop_table", &calls));
    let _worker = worker.start().await.unwrap();
    wait_for_outcome_kind(
        &mock_model::start_run(&fixture.client, &["drop-table"], json!([[["drop-table", {}]]]))
            .await,
    )
    .await;
    assert_eq!(*calls.lock().unwrap(), ["drop-table"]);
}

#[tokio::test]
async fn y1_restriction_on_a_supervisor_delegation_tool_is_rejected() {
    let fixture =
        Fixture::with_config("tools: {delegate_clerk: {requires_approval: true}}", |worker| worker)
            .await;
    let agent = json!({"name": "lead", "algorithm": "supervisor", "model": mock_model::MODEL,
                       "workers": {"clerk": {"description": "Helps."}}});
    let error =
        fixture.client.start("").definition(agent.to_string()).task("[]").await.unwrap_err();
    assert!(error.to_string().contains("tools.delegate_clerk"), "{error}");
}

/// On a cluster, the two workers connect to different servers.
#[tokio::test]
async fn y3_strictest_declaration_among_connected_workers_applies() {
    let (environment, calls) = (TestEnvironment::create(), CallLog::default());
    let first_server = environment.start_server().await;
    let second_server = if fdb::get_cluster_file().is_some() {
        Some(environment.start_server().await)
    } else {
        None
    };
    let client = second_server.as_ref().unwrap_or(&first_server).create_client();
    let strict_worker = Worker::new(first_server.create_client())
        .tool(create_echo_tool("refund", &calls).requires_approval());
    let strict_worker = strict_worker.start().await.unwrap();
    let lenient_worker = Worker::new(client.clone())
        .provider(mock_model::create_provider())
        .tool(create_echo_tool("refund", &calls));
    let _lenient_worker = lenient_worker.start().await.unwrap();
    let start_run =
        async || mock_model::start_run(&client, &["refund"], json!([[["refund", {}]]])).await;
    wait_for_approval_call_ids(&start_run().await, 1).await;
    assert!(calls.lock().unwrap().is_empty());

    strict_worker.drain(runlog_tests::TIMEOUT).await;
    wait_until("a call that needs no approval", async || {
        let run = start_run().await;
        let types = ["aaa.approval.requested", "aaa.tool.started"];
        let first_event =
            wait_until("a dispatch", async || run.read(0, &types).try_next().await.unwrap());
        (first_event.await.r#type == types[1]).then_some(())
    })
    .await;
    environment.verify_store(&first_server).await;
}

#[tokio::test]
async fn y5_approval_with_an_unsupported_field_is_rejected() {
    let fixture = Fixture::new().await;
    let run = start_waiting_run(&fixture, "echo").await;
    let call_id = wait_for_approval_call_ids(&run, 1).await.remove(0);
    for (event_type, field, value) in [
        ("aaa.approval.denied", "arguments", json!({"amount": 120})),
        ("aaa.approval.granted", "by", json!("ann")),
    ] {
        let signal = run.signal(event_type, json!({"call_id": call_id, field: value}));
        assert!(signal.await.unwrap_err().to_string().contains(&format!("not {field:?}")));
    }
    assert!(fixture.get_calls().is_empty());
}

#[tokio::test]
async fn y5_start_with_different_settings_for_an_existing_run_is_rejected() {
    let fixture = Fixture::new().await;
    let limit_steps = |steps| Budget { max_steps: Some(steps), ..Budget::default() };
    let build_start = || fixture.build_hanging_run().id("same");
    build_start().budget(limit_steps(5)).meta(json!({"team": "blue"})).await.unwrap();
    build_start().await.unwrap();
    build_start().budget(limit_steps(5)).model(mock_model::MODEL).await.unwrap();
    let meta: Value = json!({"team": "red"});
    for conflicting_start in [
        build_start().budget(limit_steps(6)),
        build_start().model("pseudo/two"),
        build_start().meta(meta),
    ] {
        assert_eq!(get_error_reason(conflicting_start.await), "RUN_EXISTS");
    }
}

#[tokio::test]
async fn y5_input_with_both_a_task_and_messages_is_rejected() {
    let fixture = Fixture::new().await;
    let input = json!({"task": "[]", "messages": [{"role": "user", "content": "[]"}]});
    let builder =
        fixture.client.start("").definition(mock_model::build_agent_definition(&[])).input(input);
    assert_eq!(get_error_reason(builder.await), "INVALID");
}
