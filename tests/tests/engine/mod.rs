//! Tests the engine through its client and worker APIs, with real server processes. The suite is
//! the same on both stores. A test name that begins with a case number refers to a bug reported
//! elsewhere.

mod approvals;
mod bad_input;
mod budgets;
mod catalog;
mod children;
mod cluster;
mod external;
mod groups;
mod guards;
mod history;
mod holds;
mod ignored_input;
mod isolation;
mod labels;
mod leases;
mod lifecycle;
mod listings;
mod log;
mod memory;
mod ordering;
mod payloads;
mod policy;
mod previews;
mod process;
mod readme;
mod redaction;
mod reflection;
mod reload;
mod retries;
mod schedules;
mod sessions;
mod streams;
mod telemetry;
mod tool_lists;
mod transcripts;
mod unary;
mod webhooks;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use runlog_sdk::{
    Client, Failure, Json, Run, Tool, Worker, WorkerHandle, catalog::OutcomeKind, v1,
};
use runlog_tests::{Server, TestEnvironment, mock_model, with_timeout};
use serde_json::json;

/// A server process, with a worker in the test's own process.
struct Fixture {
    environment: TestEnvironment,
    server: Server,
    client: Client,
    calls: CallLog,
    _worker: WorkerHandle,
}

/// The names of the tools that have been called, in order.
type CallLog = Arc<Mutex<Vec<String>>>;

fn build_declaration(name: &str) -> v1::ToolDeclaration {
    v1::ToolDeclaration { name: name.into(), ..Default::default() }
}

/// Creates a tool that returns its arguments.
fn create_echo_tool(name: &'static str, calls: &CallLog) -> Tool {
    let calls = calls.clone();
    Tool::raw(build_declaration(name), move |arguments, _| {
        calls.lock().unwrap().push(name.into());
        async { Ok(arguments) }
    })
}

/// Creates a tool that never returns.
fn create_hanging_tool(name: &str) -> Tool {
    Tool::raw(build_declaration(name), |_, _| std::future::pending::<Result<Json, Failure>>())
}

impl Fixture {
    async fn new() -> Self {
        Self::with_config("", |worker| worker).await
    }

    /// The worker serves the mock model, `echo`, `hang`, and `gated`, which requires approval.
    async fn with_config(config: &str, configure_worker: impl FnOnce(Worker) -> Worker) -> Self {
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config);
        let server = environment.start_server().await;
        let (client, calls) = (server.create_client(), CallLog::default());
        let worker =
            Worker::new(client.clone()).capacity(2_000).provider(mock_model::create_provider());
        let worker =
            worker.tool(create_echo_tool("echo", &calls)).tool(create_hanging_tool("hang"));
        let worker =
            configure_worker(worker.tool(create_echo_tool("gated", &calls).requires_approval()));
        Self { environment, server, client, calls, _worker: worker.start().await.unwrap() }
    }

    fn get_calls(&self) -> Vec<String> {
        self.calls.lock().unwrap().clone()
    }

    /// Builds the start of a run that stays open, since its only call never returns.
    fn build_hanging_run(&self) -> runlog_sdk::StartRun {
        self.client
            .start("")
            .definition(mock_model::build_agent_definition(&["hang"]))
            .task(json!([[["hang", {}]]]).to_string())
    }

    /// Starts a run that stays open, and waits until it logs no more events.
    async fn start_idle_run(&self) -> Run {
        let run = self.build_hanging_run().await.unwrap();
        runlog_tests::wait_for_events(&run, "aaa.tool.started", 1).await;
        run
    }

    async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }
}

async fn wait_for_outcome_kind(run: &Run) -> OutcomeKind {
    with_timeout("the run to end", run.result()).await.unwrap().kind
}

fn get_error_reason<T>(result: runlog_sdk::Result<T>) -> String {
    result.err().and_then(|error| error.reason()).expect("the call must fail with an error reason")
}

fn build_event(id: &str, event_type: &str, data: &str) -> v1::NewEvent {
    v1::NewEvent {
        id: id.into(),
        r#type: event_type.into(),
        data: data.into(),
        ..Default::default()
    }
}

async fn sleep_ms(duration_ms: u64) {
    tokio::time::sleep(Duration::from_millis(duration_ms)).await;
}
