//! Tests portability across versions and stores: old data, exports, imports and forks.

mod files;
mod fork;
mod holds;
mod migration;
mod released;
mod replay;
mod scale;

use std::sync::Arc;

use parking_lot::Mutex;
use runlog_sdk::{Client, Failure, Json, Run, Tool, Worker, WorkerHandle, v1};
use runlog_tests::{Server, TestEnvironment, mock_model, with_timeout};
use serde_json::{Value, json};

pub use self::released::unpack_archive;

const TOOLS: &[&str] = &["echo", "gated", "hang", "repeatable", "bulk"];

/// A server, and a worker with the mock model and `TOOLS`.
struct Fixture {
    environment: TestEnvironment,
    server: Server,
    client: Client,
    /// The name and the idempotency key of each call, in order.
    calls: Arc<Mutex<Vec<(String, String)>>>,
    _worker: WorkerHandle,
}

impl Fixture {
    async fn new() -> Self {
        Self::with_environment(TestEnvironment::create(), |worker| worker).await
    }

    /// `hang` and `repeatable` never return, `bulk` returns `n` bytes, and the other tools return
    /// their arguments.
    async fn with_environment(
        environment: TestEnvironment,
        configure_worker: impl FnOnce(Worker) -> Worker,
    ) -> Self {
        let server = environment.start_server().await;
        let (client, calls) = (server.create_client(), Arc::<Mutex<Vec<_>>>::default());
        let build_tool = |name: &'static str| {
            let (declaration, calls) =
                (v1::ToolDeclaration { name: name.into(), ..Default::default() }, calls.clone());
            Tool::raw(declaration, move |arguments: Json, context| {
                calls.lock().push((name.to_owned(), context.idempotency_key));
                async move {
                    match name {
                        "hang" | "repeatable" => std::future::pending().await,
                        "bulk" => {
                            let byte_count = arguments.decode::<Value>()?["n"].as_u64().unwrap();
                            Ok(json!("é".repeat(byte_count as usize / 2)).into())
                        }
                        _ => Ok::<_, Failure>(arguments),
                    }
                }
            })
        };
        let worker = Worker::new(client.clone())
            .provider(mock_model::create_provider())
            .tool(build_tool("echo"));
        let worker = worker.tool(build_tool("gated").requires_approval()).tool(build_tool("hang"));
        let worker = configure_worker(
            worker.tool(build_tool("repeatable").at_least_once()).tool(build_tool("bulk")),
        );
        Self { environment, server, client, calls, _worker: worker.start().await.unwrap() }
    }

    fn build_start(&self, id: &str, turns: Value) -> runlog_sdk::StartRun {
        self.client
            .start("")
            .definition(mock_model::build_agent_definition(TOOLS))
            .id(id)
            .task(turns.to_string())
    }

    fn get_called_tools(&self) -> Vec<String> {
        self.calls.lock().iter().map(|(name, _)| name.clone()).collect()
    }

    async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }

    async fn export_store(&self) -> String {
        self.environment.get_stdout(&["export", "--server", &self.server.url]).await
    }

    async fn import_text(&self, text: &str, flags: &[&str]) -> ImportResult {
        run_import(&self.environment, text, &[flags, &["--server", &self.server.url]].concat())
            .await
    }
}

#[derive(Debug)]
struct ImportResult {
    is_ok: bool,
    /// The totals that are not 0.
    totals: Value,
    stderr: String,
}

async fn run_import(environment: &TestEnvironment, text: &str, flags: &[&str]) -> ImportResult {
    environment.write_file("import.jsonl", text);
    let output =
        environment.run_command(&[&["import", "import.jsonl", "--json"], flags].concat()).await;
    let mut totals =
        parse_json_lines(str::from_utf8(&output.stdout).unwrap()).pop().unwrap_or(json!({}));
    totals.as_object_mut().unwrap().retain(|_, count| count != 0);
    ImportResult {
        is_ok: output.status.success(),
        totals,
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

impl ImportResult {
    #[track_caller]
    fn assert_totals(&self, expected_totals: Value) {
        assert!(
            self.totals == expected_totals && self.is_ok == expected_totals["problems"].is_null(),
            "{self:?}"
        );
    }
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Parses the run events of `export`, sorted by run id.
fn parse_run_events(export: &str) -> Vec<Value> {
    let mut events = parse_json_lines(export);
    events.retain(|line| line.get("runid").is_some());
    events.sort_by_key(|event| event["runid"].to_string());
    events
}

/// Waits for the run to end. Returns its text, or else its final state, or else its outcome kind.
async fn wait_for_result_text(run: &Run) -> String {
    let outcome = with_timeout("the run to end", run.result()).await.unwrap();
    let value: Value = outcome.value.decode().unwrap();
    let text = value["text"].as_str().filter(|text| !text.is_empty());
    text.or(value["state"].as_str()).map_or_else(|| outcome.kind.to_string(), String::from)
}

fn get_error_reason<T>(result: runlog_sdk::Result<T>) -> String {
    result.err().and_then(|error| error.reason()).expect("the call must fail with an error reason")
}
