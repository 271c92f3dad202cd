//! Operations on the runs that match a filter.

use futures::{TryStreamExt, future::join_all};
use runlog_sdk::{Code, Run, v1};
use runlog_tests::wait_for_events;
use serde_json::{Value, json};

use super::{Fixture, wait_for_status};

const AGENT: &str =
    "{name: job, algorithm: workflow, nodes: [{id: a, tool: echo, args: {v: '${task}'}}]}";
const IDLE_AGENT: &str =
    "{name: idle, algorithm: fsm, initial: a, transitions: {a: {go: b}}, terminal: [b]}";

impl Fixture {
    async fn start_runs(&self, agent: &str, task: &str, count: usize) -> Vec<Run> {
        join_all((0..count).map(async |_| self.client.start(agent).task(task).await.unwrap())).await
    }

    async fn list_runs(&self, status: &str) -> Vec<v1::Run> {
        let filter = v1::ListRunsRequest { status: status.into(), ..Default::default() };
        self.client.runs(filter).try_collect().await.unwrap()
    }
}

fn build_request(action: v1::BulkAction, agent: &str) -> v1::StartBulkOperationRequest {
    let filter = Some(v1::RunFilter { agent: agent.into(), ..Default::default() });
    v1::StartBulkOperationRequest { action: action.into(), filter, ..Default::default() }
}

#[tokio::test]
async fn bulk_retry_has_a_dry_run_and_matches_each_run_once() {
    let fixture = Fixture::start().await;
    fixture.client.put_agent(AGENT).await.unwrap();
    let run_count = 105;
    for run in fixture.start_runs("job", "bad", run_count).await {
        wait_for_status(&run, "failed").await;
    }
    wait_for_status(&fixture.start_runs("job", "good", 1).await[0], "success").await;
    fixture.take_calls();
    let dry_run = fixture.run_cli(&["retry", "--agent", "job", "--dry-run", "--json"]).await;
    let dry_run: Value = serde_json::from_str(&dry_run).unwrap();
    assert_eq!(dry_run["applied_runs"], json!(run_count));
    assert_eq!(fixture.list_runs("").await.len(), run_count + 1);

    fixture.repair_worker();
    assert_eq!(fixture.run_cli(&["retry", "--agent", "job"]).await, "105 runs retried\n");
    for run in fixture.list_runs("failed").await {
        wait_for_status(&fixture.client.run(run.retried_by), "success").await;
    }
    assert_eq!(fixture.run_cli(&["retry", "--status", "failed"]).await, "0 runs retried\n");
    assert_eq!(fixture.take_calls().len(), run_count);
    assert_eq!(fixture.run_cli(&["operations", "--json"]).await.lines().count(), 3);
    fixture.verify_store().await;
}

#[tokio::test]
async fn pausing_an_agent_pauses_its_new_runs_until_it_is_resumed() {
    let fixture = Fixture::start().await;
    fixture.client.put_agent(AGENT).await.unwrap();
    assert_eq!(fixture.run_cli(&["pause", "--agent", "job"]).await, "0 runs paused\n");
    // A subscription rewrites the value that also has the paused agents.
    let subscription = v1::SubscribeRequest { types: vec!["acme.*".into()], ..Default::default() };
    let mut stream = fixture.client.engine().subscribe(subscription).await.unwrap().into_inner();
    stream.message().await.unwrap();
    assert_eq!(fixture.client.paused_agents().await.unwrap(), ["job"]);

    let runs = fixture.start_runs("job", "a", 3).await;
    wait_for_events(&runs[0], "aaa.tool.requested", 1).await;
    let state = runs[0].state().await.unwrap();
    assert_eq!((&*state.pause_reason, &*state.waiting_for[0].kind), ("operator", "resume"));
    assert_eq!((fixture.list_runs("paused").await.len(), fixture.take_calls().len()), (3, 0));
    fixture.verify_store().await;

    assert_eq!(fixture.run_cli(&["resume", "--agent", "job"]).await, "3 runs resumed\n");
    for run in runs.iter().chain(&fixture.start_runs("job", "b", 1).await) {
        wait_for_status(run, "success").await;
    }
    assert!(fixture.list_runs("paused").await.is_empty());
    fixture.verify_store().await;
}

#[tokio::test]
async fn operation_continues_after_its_server_is_killed() {
    let mut fixture = Fixture::start().await;
    fixture.client.put_agent(IDLE_AGENT).await.unwrap();
    let runs = fixture.start_runs("idle", "", 450).await;
    assert_eq!(runs[0].state().await.unwrap().waiting_for[0].kind, "signal");
    let request = build_request(v1::BulkAction::Cancel, "idle");
    let operation = fixture.client.start_bulk_operation(request).await.unwrap();
    fixture.server.restart().await;
    let state = runlog_tests::with_timeout("the operation", operation.wait()).await.unwrap();
    assert_eq!((state.failed_runs, fixture.list_runs("cancelled").await.len()), (0, runs.len()));
    fixture.verify_store().await;
}

#[tokio::test]
async fn operations_command_lists_the_newest_first() {
    let fixture = Fixture::start().await;
    for id in ["b", "a", "c"] {
        let mut request = build_request(v1::BulkAction::Cancel, "job");
        request.operation_id = id.into();
        // The wait sleeps before its first poll, so the start times differ.
        fixture.client.start_bulk_operation(request).await.unwrap().wait().await.unwrap();
    }
    let stdout = fixture.run_cli(&["operations", "--json"]).await;
    let parse_id = |line: &str| serde_json::from_str::<Value>(line).unwrap()["operation_id"].take();
    assert_eq!(Vec::from_iter(stdout.lines().map(parse_id)), ["c", "a", "b"]);
}

#[tokio::test]
async fn invalid_operations_are_rejected() {
    let fixture = Fixture::start().await;
    let mut wrong_status = build_request(v1::BulkAction::Pause, "job");
    wrong_status.filter.get_or_insert_default().status = "failed".into();
    for (request, expected) in [
        (build_request(v1::BulkAction::Cancel, ""), "at least one field"),
        (build_request(v1::BulkAction::Unspecified, "job"), "action"),
        (wrong_status, "does not apply to a run that is failed"),
    ] {
        let error = fixture.client.start_bulk_operation(request).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.to_string().contains(expected), "{error}");
    }
    for args in [&["cancel"][..], &["pause", "r", "--agent", "job"]] {
        let args = [args, &["--server", &fixture.server.url]].concat();
        let stderr = fixture.environment.run_command(&args).await.stderr;
        assert!(String::from_utf8_lossy(&stderr).contains("give either RUN, or filters"));
    }
    for flag in ["--status", "--agent", "--user"] {
        let args = ["cancel", flag, "", "--roots", "--server", &fixture.server.url];
        let stderr = fixture.environment.run_command(&args).await.stderr;
        assert!(String::from_utf8_lossy(&stderr).contains(&format!("{flag} must not be empty")));
    }
}
