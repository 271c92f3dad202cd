//! A durable function across crashes and deploys of real worker processes.

use std::process::Stdio;

use futures::TryStreamExt;
use runlog_sdk::{Run, v1};
use runlog_tests::{
    Server, TestEnvironment, process::Process, read_log, wait_for_events, wait_until, with_timeout,
};
use serde_json::json;
use tokio::io::AsyncReadExt;

const GROUP: &str = "aaa.algo.order";

struct Fixture {
    environment: TestEnvironment,
    server: Server,
    _tool_worker: Process,
}

impl Fixture {
    async fn start(version: &str) -> (Self, Process) {
        let environment = TestEnvironment::create();
        let server = environment.start_server().await;
        let _tool_worker = environment.start_worker(&server.url, "tools", 60_000).await;
        let (client, fixture) =
            (server.create_client(), Self { environment, server, _tool_worker });
        let worker = fixture.deploy_worker(version).await;
        client.put_agent("{name: order, algorithm: external, tools: [once]}").await.unwrap();
        (fixture, worker)
    }

    /// Starts a worker, and waits until it has joined the group.
    async fn deploy_worker(&self, version: &str) -> Process {
        let mut command = self.environment.build_program_command("durable_worker");
        let mut worker =
            Process::spawn(command.args([&self.server.url, version]).stdout(Stdio::piped()));
        with_timeout("the worker to start", worker.0.stdout.as_mut().unwrap().read_u8())
            .await
            .unwrap();
        worker
    }

    /// Starts a run, and waits until it has made its first call and awaits its signal.
    async fn start_waiting_run(&self) -> Run {
        let run = self.server.create_client().start("order").await.unwrap();
        wait_for_events(&run, "acme.waiting", 1).await;
        run
    }

    async fn wait_for_parked_runs(&self, count: usize) -> Vec<v1::Parked> {
        wait_until("the number of parked runs", async || {
            let parked_runs: Vec<_> =
                self.server.create_client().parked(GROUP).try_collect().await.unwrap();
            (parked_runs.len() == count).then_some(parked_runs)
        })
        .await
    }

    fn read_effects(&self) -> Vec<String> {
        self.environment.read_effects().into_iter().map(|mut words| words.remove(0)).collect()
    }
}

async fn send_go_signal(run: &Run) {
    run.signal("acme.go", json!({})).await.unwrap();
}

async fn wait_for_value(run: &Run) -> Vec<String> {
    with_timeout("the run to end", run.result()).await.unwrap().value.decode().unwrap()
}

#[tokio::test]
async fn a_function_resumes_after_its_worker_and_the_server_are_killed() {
    let (mut fixture, mut worker) = Fixture::start("first").await;
    let run = fixture.start_waiting_run().await;
    worker.kill().await;
    fixture.server.restart().await;
    send_go_signal(&run).await;
    let _worker = fixture.deploy_worker("first").await;
    assert_eq!(wait_for_value(&run).await, ["did charge", "did ship"]);
    assert_eq!(fixture.read_effects(), ["charge", "ship"]);
    fixture.environment.verify_store(&fixture.server).await;
}

#[tokio::test]
async fn step_interrupted_by_a_crash_requests_nothing() {
    let (fixture, mut worker) = Fixture::start("crashing").await;
    let run = fixture.start_waiting_run().await;
    send_go_signal(&run).await;
    assert!(!worker.wait().await.success());
    assert_eq!(read_log(&run).await.pop().unwrap().r#type, "acme.go");
    let _worker = fixture.deploy_worker("first").await;
    assert_eq!(wait_for_value(&run).await, ["did charge", "did ship"]);
    assert_eq!(fixture.read_effects(), ["charge", "ship"]);
    fixture.environment.verify_store(&fixture.server).await;
}

#[tokio::test]
async fn changed_code_parks_a_run_and_a_deploy_resumes_it() {
    let (fixture, mut worker) = Fixture::start("first").await;
    let old_run = fixture.start_waiting_run().await;
    worker.kill().await;
    let mut worker = fixture.deploy_worker("broken").await;
    send_go_signal(&old_run).await;
    let original_log = read_log(&old_run).await;

    let v1::Parked { run_id, error, .. } = fixture.wait_for_parked_runs(1).await.remove(0);
    assert_eq!(run_id, old_run.id());
    let (recorded_part, requested_part) = error.split_once("but the code gives").unwrap();
    assert!(
        recorded_part.starts_with("LogMismatch") && recorded_part.contains("charge"),
        "{error}"
    );
    assert!(requested_part.contains("reserve"), "{error}");
    let unaffected_run = fixture.start_waiting_run().await;
    send_go_signal(&unaffected_run).await;
    assert_eq!(wait_for_value(&unaffected_run).await, ["did reserve", "did ship"]);
    assert_eq!(read_log(&old_run).await, original_log);

    worker.kill().await;
    fixture.wait_for_parked_runs(0).await;
    let mut worker = fixture.deploy_worker("fixed").await;
    assert_eq!(wait_for_value(&old_run).await, ["did charge", "did ship"]);
    let new_run = fixture.start_waiting_run().await;
    worker.kill().await;
    let _worker = fixture.deploy_worker("fixed").await;
    send_go_signal(&new_run).await;
    assert_eq!(wait_for_value(&new_run).await, ["did reserve", "did ship"]);
    fixture.environment.verify_store(&fixture.server).await;
}

#[tokio::test]
async fn a_rolling_deploy_resumes_every_parked_run() {
    let (fixture, mut worker) = Fixture::start("first").await;
    let runs = futures::future::join_all((0..8).map(|_| fixture.start_waiting_run())).await;
    worker.kill().await;
    let mut broken_worker = fixture.deploy_worker("broken").await;
    futures::future::join_all(runs.iter().map(send_go_signal)).await;
    fixture.wait_for_parked_runs(runs.len()).await;

    // While both workers are connected, the broken one may receive a retried run and park it again.
    let _fixed_worker = fixture.deploy_worker("fixed").await;
    wait_until("each run to end or be parked again", async || {
        let group = fixture.server.create_client().groups().await.unwrap().remove(0);
        (group.backlog == group.parked).then_some(())
    })
    .await;
    broken_worker.kill().await;
    for run in &runs {
        assert_eq!(wait_for_value(run).await, ["did charge", "did ship"]);
    }
    fixture.environment.verify_store(&fixture.server).await;
}
