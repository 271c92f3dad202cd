//! Tests several servers on one FoundationDB, and the shutdown of a single server.

use futures::TryStreamExt;
use runlog_sdk::{Client, catalog::OutcomeKind};
use runlog_tests::{
    TestEnvironment, mock_model, process, read_log, wait_for_events, wait_until, with_timeout,
};
use serde_json::json;

use crate::engine::wait_for_outcome_kind;

const TOOLS: &[&str] = &["once"];

#[tokio::test]
async fn run_is_started_executed_and_watched_through_three_servers() {
    let Some(environment) = TestEnvironment::try_for_cluster("three servers") else { return };
    let (server_a, server_b, server_c) = (
        environment.start_server().await,
        environment.start_server().await,
        environment.start_server().await,
    );
    let _worker = environment.start_worker(&server_b.url, "worker", 600_000).await;
    let run = mock_model::start_run(
        &server_a.create_client(),
        TOOLS,
        json!(vec![json!([["once", {"label": "x"}]]); 5]),
    )
    .await;
    let watched_events: Vec<_> =
        with_timeout("the run", server_c.create_client().run(run.id()).events(0).try_collect())
            .await
            .unwrap();
    assert_eq!(watched_events, read_log(&run).await);
    assert_eq!(
        (wait_for_outcome_kind(&run).await, environment.read_effects().len()),
        (OutcomeKind::Success, 5)
    );

    // The lease is so long that only the worker's notification key can stop this call.
    let run = mock_model::start_run(
        &server_a.create_client(),
        TOOLS,
        json!([[["once", {"label": "y", "until": "never"}]]]),
    )
    .await;
    wait_for_events(&run, "aaa.tool.started", 1).await;
    server_c.create_client().run(run.id()).cancel("").await.unwrap();
    wait_for_events(&run, "aaa.tool.fenced", 1).await;
    environment.verify_store(&server_c).await;
}

#[tokio::test]
async fn workers_clients_and_timers_fail_over_from_a_killed_or_suspended_server() {
    let Some(environment) = TestEnvironment::try_for_cluster("failover") else { return };
    let (mut server_a, server_b, server_c) = (
        environment.start_server().await,
        environment.start_server().await,
        environment.start_server().await,
    );
    let urls = [&*server_a.url, &*server_b.url, &*server_c.url].join(",");
    let (client, _worker) = (
        Client::connect_any(urls.split(',')).unwrap(),
        environment.start_worker(&urls, "worker", 15_000).await,
    );
    let build_call = |label| json!([["once", {"label": label, "until": label}]]);
    let run =
        mock_model::start_run(&client, TOOLS, json!([build_call("first"), build_call("second")]))
            .await;
    run.set_timer("on-the-dead-server", std::time::Duration::from_secs(1)).await.unwrap();
    wait_for_events(&run, "aaa.tool.started", 1).await;
    server_a.process.kill().await;
    wait_for_events(&run, "aaa.timer.fired", 1).await;
    environment.write_file("first", "");
    wait_for_events(&run, "aaa.tool.started", 2).await;
    server_b.process.suspend();
    environment.write_file("second", "");
    assert_eq!(mock_model::get_tool_results(&run).await, ["did second"]);
    assert_eq!(environment.read_effects().len(), 2);
    environment.verify_store(&server_c).await;
}

#[tokio::test]
async fn sigterm_drains_the_in_flight_call_and_starts_no_other() {
    let environment = TestEnvironment::create();
    environment.write_file(
        "slow.sh",
        "echo started >> started\nwhile [ ! -e go ]; do sleep 0.05; done\necho done\n",
    );
    environment.write_file("runlog.yaml", "tools: {slow: {command: [sh, slow.sh]}}");
    let mut server = environment.start_server().await;
    assert!(server.is_serving().await);
    let _model_worker = environment.start_worker(&server.url, "model", 15_000).await;
    let run = mock_model::start_run(
        &server.create_client(),
        &["slow"],
        json!([[["slow", {}]], [["slow", {}]]]),
    )
    .await;
    let start_log_path = environment.resolve_path("started");
    wait_until("the call", async || process::read_lines(&start_log_path).pop()).await;
    server.process.terminate();
    wait_until("the drain", async || (!server.is_serving().await).then_some(())).await;
    environment.write_file("go", "");
    assert!(server.process.wait().await.success());
    assert_eq!(process::read_lines(&start_log_path).len(), 1);
    server.restart().await;
    assert_eq!(mock_model::get_tool_results(&run).await, ["done"]);
    assert_eq!(runlog_tests::read_event_data(&run, "aaa.tool.completed").await.len(), 2);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn backlog_of_one_tenant_does_not_delay_another_tenant() {
    let environment = TestEnvironment::create();
    environment.write_file(
        "work.sh",
        "while [ ! -e go ]; do sleep 0.05; done\necho $RUNLOG_TENANT >> served\n",
    );
    environment.write_file(
        "script.yaml",
        "replies: [{turn: 1, tool_calls: [{name: work}]}, {text: done}]",
    );
    environment.write_file(
        "runlog.yaml",
        "providers: {s: {api: scripted, script: script.yaml}}\ntools: {work: {command: [sh, work.sh], concurrency: 1}}",
    );
    let server = environment.start_server().await;
    let mut runs = Vec::new();
    for tenant in ["busy"; 30].into_iter().chain(["quiet"]) {
        let builder = server
            .create_client()
            .for_tenant(tenant)
            .start("")
            .definition("{name: a, model: s/m, tools: [work]}");
        runs.push(builder.await.unwrap());
        wait_for_events(&runs[runs.len() - 1], "aaa.tool.requested", 1).await;
    }
    environment.write_file("go", "");
    for run in &runs {
        assert_eq!(wait_for_outcome_kind(run).await, OutcomeKind::Success);
    }
    let served_tenants = process::read_lines(&environment.resolve_path("served"));
    assert!(served_tenants[..3].contains(&"quiet".to_owned()), "{served_tenants:?}");
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn a_server_lists_the_workers_of_the_whole_cluster() {
    let Some(environment) = TestEnvironment::try_for_cluster("worker list") else { return };
    let (server_a, server_b) = (environment.start_server().await, environment.start_server().await);
    let _local_worker = environment.start_worker(&server_a.url, "local", 600_000).await;
    let remote_worker = environment.start_worker(&server_b.url, "remote", 600_000).await;
    let client = server_a.create_client();
    let wait_for_workers = async |expected_count: usize| {
        wait_until("the worker list", async || {
            let request = runlog_sdk::v1::ListWorkersRequest::default();
            let mut response = client.engine().list_workers(request).await.unwrap().into_inner();
            response.workers.retain(|worker| !worker.shared);
            (response.workers.len() == expected_count && !response.partial)
                .then_some(response.workers)
        })
        .await
    };
    let workers = wait_for_workers(2).await;
    assert_ne!(workers[0].server_id, workers[1].server_id);
    drop(remote_worker);
    assert_eq!(wait_for_workers(1).await[0].name, "local");
}
