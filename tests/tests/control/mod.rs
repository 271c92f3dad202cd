//! Pausing, budget changes, retries and bulk operations, with real server processes.

mod bulk;
mod retries;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;
use runlog_sdk::{Client, Failure, Json, ModelCall, Provider, Run, Tool, Worker, WorkerHandle, v1};
use runlog_tests::{Server, TestEnvironment, mock_model, with_timeout};
use serde_json::Value;

/// What the worker has executed, and whether calls that mention `bad` fail.
#[derive(Default)]
struct WorkerState {
    calls: Mutex<Vec<String>>,
    is_repaired: AtomicBool,
}

impl WorkerState {
    fn execute_call(&self, description: String, is_faulty: bool) -> Result<(), Failure> {
        if is_faulty && !self.is_repaired.load(SeqCst) {
            return Err(Failure::new("WrongKey", "the key is wrong").unbilled());
        }
        self.calls.lock().push(description);
        Ok(())
    }
}

struct Fixture {
    environment: TestEnvironment,
    server: Server,
    client: Client,
    state: Arc<WorkerState>,
    _worker: WorkerHandle,
}

impl Fixture {
    /// The at-most-once tools `echo` and `pay` return their argument `v`. If it contains `bad`,
    /// `echo` fails without an effect and `pay` with a possible one. The mock model fails if its last
    /// message is a tool result that contains `wrong`.
    async fn start() -> Self {
        let environment = TestEnvironment::create();
        let server = environment.start_server().await;
        let (client, state) = (server.create_client(), Arc::new(WorkerState::default()));
        let create_tool = |name: &'static str| {
            let (declaration, state) =
                (v1::ToolDeclaration { name: name.into(), ..Default::default() }, state.clone());
            Tool::raw(declaration, move |arguments: Json, _| {
                let state = state.clone();
                async move {
                    let value = arguments.decode::<Value>()?["v"].take();
                    let text = value.to_string().replace(['"', '\\'], "");
                    match state.execute_call(format!("{name} {text}"), text.contains("bad")) {
                        Err(failure) if name == "echo" => Err(failure.no_effect()),
                        result => result.map(|()| Json::from(value)),
                    }
                }
            })
        };
        let model_state = state.clone();
        let provider = Provider::new("pseudo", move |call: ModelCall| {
            let last_message = call.messages.last().unwrap();
            let is_faulty = last_message.tool_call_id.is_some() && last_message.text() == "wrong";
            let result = model_state.execute_call("model".into(), is_faulty);
            std::future::ready(result.and_then(|()| mock_model::build_reply(&call.messages)))
        });
        let worker = Worker::new(client.clone()).provider(provider);
        let worker = worker.tool(create_tool("echo")).tool(create_tool("pay"));
        Self { environment, server, client, state, _worker: worker.start().await.unwrap() }
    }

    fn repair_worker(&self) {
        self.state.is_repaired.store(true, SeqCst);
    }

    /// Returns the calls that have succeeded since the last use, sorted.
    fn take_calls(&self) -> Vec<String> {
        let mut calls = std::mem::take(&mut *self.state.calls.lock());
        calls.sort();
        calls
    }

    async fn start_run(&self, definition: &str, input: Value) -> Run {
        self.client.start("").definition(definition).input(input).await.unwrap()
    }

    async fn run_cli(&self, args: &[&str]) -> String {
        self.environment.get_stdout(&[args, &["--server", &self.server.url]].concat()).await
    }

    async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }
}

/// Waits for `run` to end with `expected_status`.
async fn wait_for_status(run: &Run, expected_status: &str) -> v1::Run {
    let state = with_timeout("the run to end", run.wait()).await.unwrap();
    assert_eq!(state.status, expected_status, "{:?}", state.outcome);
    state
}

fn parse_value(run: &v1::Run) -> Value {
    serde_json::from_str(&run.outcome.as_ref().unwrap().value).unwrap()
}
