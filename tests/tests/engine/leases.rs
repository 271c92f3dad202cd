//! Tests real worker processes that block, are killed, are suspended and disconnect.

use std::time::Duration;

use runlog_sdk::{Json, Run, Tool};
use runlog_tests::{
    Server, TestEnvironment, mock_model, process, read_event_data, wait_for_events, wait_until,
};
use serde_json::json;

use crate::engine::{Fixture, approvals::wait_for_approval_call_ids, build_declaration, sleep_ms};

const SHORT_LEASE_MS: u64 = 1_500;
const TOOLS: &[&str] = &["once", "again", "poison"];

/// Starts a run whose calls each record an effect, and then block until the file `go` exists.
async fn start_blocked_run(server: &Server, tools: &[&str]) -> Run {
    let calls: Vec<_> =
        tools.iter().map(|tool| json!([tool, {"label": tool, "until": "go"}])).collect();
    mock_model::start_run(&server.create_client(), TOOLS, json!([calls])).await
}

async fn wait_for_effects(environment: &TestEnvironment, count: usize) -> Vec<Vec<String>> {
    wait_until("the tools to record their effects", async || {
        Some(environment.read_effects()).filter(|recorded_effects| recorded_effects.len() >= count)
    })
    .await
}

#[tokio::test]
async fn r3_a_tool_that_blocks_its_runtime_keeps_its_lease() {
    let blocking_tool = Tool::raw(build_declaration("block"), |_, _| async {
        std::thread::sleep(Duration::from_millis(3 * SHORT_LEASE_MS));
        Ok(Json::null())
    });
    let blocking_tool =
        blocking_tool.at_least_once().lease_ttl(Duration::from_millis(SHORT_LEASE_MS));
    let fixture = Fixture::with_config("", |worker| worker.tool(blocking_tool)).await;
    let run = mock_model::start_run(&fixture.client, &["block"], json!([[["block", {}]]])).await;
    assert_eq!(mock_model::get_tool_results(&run).await, ["null"]);
    assert_eq!(read_event_data(&run, "aaa.tool.started").await.len(), 1);
}

#[tokio::test]
async fn r4_only_at_least_once_calls_are_retried_after_a_worker_is_killed() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let mut first_worker = environment.start_worker(&server.url, "first", SHORT_LEASE_MS).await;
    let run = start_blocked_run(&server, &["once", "again"]).await;
    wait_for_effects(&environment, 2).await;
    first_worker.kill().await;
    environment.write_file("go", "");
    let _second_worker = environment.start_worker(&server.url, "second", SHORT_LEASE_MS).await;
    let tool_results = mock_model::get_tool_results(&run).await;
    assert!(tool_results[0].starts_with("OutcomeUnknown"), "{tool_results:?}");
    assert_eq!(tool_results[1], "did again");
    let mut sorted_effects = environment.read_effects();
    sorted_effects.sort();
    let summaries: Vec<_> =
        sorted_effects.iter().map(|line| format!("{} {} {}", line[0], line[1], line[3])).collect();
    assert_eq!(summaries, ["again 1 first", "again 2 second", "once 1 first"]);
    assert!(
        sorted_effects[0][2] == sorted_effects[1][2]
            && sorted_effects[1][2] != sorted_effects[2][2],
        "idempotency keys: {sorted_effects:?}"
    );
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn r4_suspended_worker_is_fenced_and_its_stale_result_is_only_logged() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let suspended_worker = environment.start_worker(&server.url, "frozen", SHORT_LEASE_MS).await;
    let calls = json!([[["again", {"label": "ends", "until": "go"}], ["once", {"label": "goes-on", "until": "never"}]]]);
    let run = mock_model::start_run(&server.create_client(), TOOLS, calls).await;
    wait_for_effects(&environment, 2).await;
    suspended_worker.suspend();
    environment.write_file("go", "");
    let _second_worker = environment.start_worker(&server.url, "second", SHORT_LEASE_MS).await;
    assert_eq!(mock_model::get_tool_results(&run).await[0], "did ends");
    suspended_worker.resume();
    // After it resumes, the first task may finish before or after its worker receives the
    // revocation.
    let late_reports = wait_until("both late reports", async || {
        let late_reports = [
            read_event_data(&run, "aaa.tool.fenced").await,
            read_event_data(&run, "aaa.tool.stale_result").await,
        ]
        .concat();
        (late_reports.len() == 2).then_some(late_reports)
    });
    assert!(
        late_reports
            .await
            .iter()
            .all(|report| report["worker"] == "frozen" && report["attempt"] == 1)
    );
    assert_eq!(read_event_data(&run, "aaa.tool.completed").await.len(), 1);
    assert_eq!(
        read_event_data(&run, "aaa.tool.failed").await[0]["error"]["type"],
        "OutcomeUnknown"
    );
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn r5_outage_longer_than_a_lease_consumes_no_attempt() {
    let environment = TestEnvironment::create();
    let mut server = environment.start_server().await;
    let _worker = environment.start_worker(&server.url, "worker", SHORT_LEASE_MS).await;
    let (kill_case, suspend_case) = (
        start_blocked_run(&server, &["once"]).await,
        json!([[["once", {"label": "b", "until": "later"}]]]),
    );
    wait_for_effects(&environment, 1).await;
    server.process.kill().await;
    sleep_ms(2 * SHORT_LEASE_MS).await;
    environment.write_file("go", "");
    server.restart().await;
    assert_eq!(mock_model::get_tool_results(&kill_case).await, ["did once"]);

    let suspend_case = mock_model::start_run(&server.create_client(), TOOLS, suspend_case).await;
    wait_for_effects(&environment, 2).await;
    server.process.suspend();
    sleep_ms(3 * SHORT_LEASE_MS).await;
    server.process.resume();
    environment.write_file("later", "");
    assert_eq!(mock_model::get_tool_results(&suspend_case).await, ["did b"]);
    assert_eq!(environment.read_effects().len(), 2);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn r6_a_draining_worker_finishes_its_call_and_takes_no_other() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let mut old_worker = environment.start_worker(&server.url, "same", 15_000).await;
    let blocked_run = start_blocked_run(&server, &["once"]).await;
    wait_for_effects(&environment, 1).await;
    old_worker.terminate();
    // The same worker serves the model, so a run that makes no progress shows that the worker is
    // draining.
    let queued_run = wait_until("the worker to drain", async || {
        let run = mock_model::start_run(&server.create_client(), TOOLS, json!([])).await;
        sleep_ms(1_000).await;
        (run.state().await.unwrap().next_seq == 2).then_some(run)
    });
    let queued_run = queued_run.await;
    let _new_worker = environment.start_worker(&server.url, "same", 15_000).await;
    mock_model::get_tool_results(&queued_run).await;
    environment.write_file("go", "");
    assert_eq!(mock_model::get_tool_results(&blocked_run).await, ["did once"]);
    assert!(old_worker.wait().await.success());
    assert_eq!(environment.read_effects().len(), 1);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn r7_call_that_kills_its_worker_is_abandoned_and_concurrent_calls_finish() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let mut worker = environment.start_worker(&server.url, "worker", SHORT_LEASE_MS).await;
    let build_slow_call = |n| json!(["again", {"label": format!("slow{n}"), "sleep_ms": 700}]);
    let calls = json!([[build_slow_call(0), ["poison", {"label": "poison", "sleep_ms": 200}], build_slow_call(1), build_slow_call(2)]]);
    let run = mock_model::start_run(&server.create_client(), TOOLS, calls).await;
    let restart_loop = async {
        loop {
            worker.wait().await;
            worker = environment.start_worker(&server.url, "worker", SHORT_LEASE_MS).await;
        }
    };
    let tool_results = tokio::select! { tool_results = mock_model::get_tool_results(&run) => tool_results, unreachable_value = restart_loop => unreachable_value };
    assert!(tool_results[1].starts_with("ExecutionAbandoned"), "{tool_results:?}");
    assert_eq!(
        [&tool_results[0], &tool_results[2], &tool_results[3]],
        ["did slow0", "did slow1", "did slow2"]
    );
    assert_eq!(environment.read_effects().iter().filter(|line| line[0] == "poison").count(), 3);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn r18_after_an_unknown_outcome_the_tool_needs_approval() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let mut first_worker = environment.start_worker(&server.url, "first", SHORT_LEASE_MS).await;
    let refund_turn = json!([["once", {"label": "refund", "until": "go"}]]);
    let run =
        mock_model::start_run(&server.create_client(), TOOLS, json!([refund_turn, refund_turn]))
            .await;
    wait_for_effects(&environment, 1).await;
    first_worker.kill().await;
    environment.write_file("go", "");
    let _second_worker = environment.start_worker(&server.url, "second", SHORT_LEASE_MS).await;
    let call_id = wait_for_approval_call_ids(&run, 1).await.remove(0);
    assert_eq!(environment.read_effects().len(), 1);
    run.approve(call_id).await.unwrap();
    assert_eq!(mock_model::get_tool_results(&run).await, ["did refund"]);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn command_timeout_kills_its_children_and_its_environment_has_no_secret() {
    let test_environment = TestEnvironment::create();
    test_environment.write_file("slow.sh", "env > env\nsleep 600 & echo $! > pid\nwait\n");
    test_environment
        .write_file("runlog.yaml", "tools: {slow: {command: [sh, slow.sh], timeout_s: 3}}");
    let server = test_environment
        .start_server_with(|command| _ = command.env("PAYMENTS_KEY", "s3cret"))
        .await;
    let _model_worker = test_environment.start_worker(&server.url, "model", 15_000).await;
    let run =
        mock_model::start_run(&server.create_client(), &["slow"], json!([[["slow", {}]]])).await;
    assert!(mock_model::get_tool_results(&run).await[0].starts_with("Timeout"));
    let pid = process::read_lines(&test_environment.resolve_path("pid")).remove(0);
    wait_until("the child process to exit", async || (!process::is_running(&pid)).then_some(()))
        .await;
    let environment = process::read_lines(&test_environment.resolve_path("env"));
    assert!(environment.contains(&format!("RUNLOG_RUN_ID={}", run.id())));
    assert!(!environment.concat().contains("s3cret"));
    test_environment.verify_store(&server).await;
}

#[tokio::test]
async fn calls_are_queued_while_their_worker_is_offline_and_respect_its_capacity() {
    let fixture = Fixture::new().await;
    let semaphore = std::sync::Arc::new(tokio::sync::Semaphore::new(2));
    let build_worker = || {
        let semaphore = semaphore.clone();
        let tool = Tool::raw(build_declaration("narrow"), move |_, _| {
            let permit = semaphore.clone().try_acquire_owned();
            async move {
                sleep_ms(5).await;
                Ok(json!(permit.is_ok()).into())
            }
        });
        runlog_sdk::Worker::new(fixture.client.clone()).capacity(2).tool(tool)
    };
    build_worker().start().await.unwrap().drain(Duration::from_secs(60)).await;
    let run = mock_model::start_run(
        &fixture.client,
        &["narrow"],
        json!([vec![json!(["narrow", {}]); 40]]),
    )
    .await;
    wait_for_events(&run, "aaa.tool.requested", 40).await;
    assert!(read_event_data(&run, "aaa.tool.started").await.is_empty());
    fixture.verify_store().await;
    let _restarted_worker = build_worker().start().await.unwrap();
    assert_eq!(mock_model::get_tool_results(&run).await, ["true"; 40]);
    fixture.verify_store().await;
}
