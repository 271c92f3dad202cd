//! The example clients on stock gRPC stubs against a real server, once `examples/check-languages`
//! has prepared them.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    sync::Arc,
};

use futures::TryStreamExt;
use runlog_sdk::{Failure, Group, Json, Tool, Worker, WorkerHandle, algorithm::Context, v1};
use runlog_tests::{
    Server, TestEnvironment,
    process::{Process, read_lines},
    read_log, report_skip, wait_until, with_timeout,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{process::Command, sync::Barrier};

const AGENT: &str = "{name: counter, algorithm: external, tools: [count_words]}";
const TYPESCRIPT_CLIENT: &str = "typescript/stubs/dist/client.js";

fn get_example_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").join(path)
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    text: String,
}

async fn run_counter(cx: Context, input: Json) -> Result<Value, Failure> {
    Ok(json!({"words": cx.call::<usize>("count_words", input).await?}))
}

/// A server, and a worker like `examples/python/worker.py`.
struct Fixture {
    environment: TestEnvironment,
    server: Server,
    /// The tool waits at it twice, so that a test can act during the call.
    barrier: Arc<Barrier>,
    _worker: WorkerHandle,
}

impl Fixture {
    async fn new(test_name: &str) -> Option<Self> {
        // `examples/check-languages` writes this file last.
        if !get_example_path(TYPESCRIPT_CLIENT).exists() {
            report_skip(test_name, "examples/check-languages has not been run");
            return None;
        }
        let environment = TestEnvironment::create();
        let server = environment.start_server().await;
        let barrier = Arc::new(Barrier::new(2));
        let tool_barrier = barrier.clone();
        let tool = Tool::new("count_words", "", move |arguments: Arguments, _| {
            let barrier = tool_barrier.clone();
            async move {
                barrier.wait().await;
                barrier.wait().await;
                Ok(arguments.text.split_whitespace().count())
            }
        });
        let worker = Worker::new(server.create_client()).tool(tool);
        let worker = worker.group(Group::durable("counter", run_counter)).start().await.unwrap();
        Some(Self { environment, server, barrier, _worker: worker })
    }

    /// Runs a client, and restarts the server while it follows its run.
    async fn run_client(&mut self, command: &mut Command) -> Output {
        let path = self.environment.resolve_path("stderr");
        let client =
            Process::spawn(command.stdout(Stdio::piped()).stderr(File::create(&path).unwrap()));
        wait_until("the client to print an event", async || read_lines(&path).pop()).await;
        with_timeout("the tool to be called", self.barrier.wait()).await;
        self.server.restart().await;
        self.barrier.wait().await;
        with_timeout("the client", client.0.wait_with_output()).await.unwrap()
    }

    /// Asserts that a client has printed the log and the outcome of the only run.
    async fn check_output(&self, output: Output, word_count: u32) {
        let stderr = std::fs::read_to_string(self.environment.resolve_path("stderr")).unwrap();
        assert!(output.status.success(), "{stderr}");
        let value: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(value, json!({"words": word_count}));
        let client = self.server.create_client();
        let run = client.runs(v1::ListRunsRequest::default()).try_next().await.unwrap().unwrap();
        let expected = read_log(&client.run(run.run_id))
            .await
            .into_iter()
            .map(|event| format!("{} {}\n", event.seq, event.r#type));
        assert_eq!(stderr, expected.collect::<String>());
        self.environment.verify_store(&self.server).await;
    }
}

#[tokio::test]
async fn the_python_client_follows_a_run_across_a_restart() {
    let Some(mut fixture) = Fixture::new("the Python client").await else { return };
    let mut python = Command::new(get_example_path("python/.venv/bin/python"));
    python.arg(get_example_path("python/stubs/client.py")).env("no_proxy", "127.0.0.1");
    python.args([fixture.server.url.trim_start_matches("http://"), "één two three"]);
    let output = fixture.run_client(python.env("GRPC_VERBOSITY", "ERROR")).await;
    fixture.check_output(output, 3).await;
}

#[tokio::test]
async fn the_typescript_client_follows_a_run_across_a_restart() {
    let Some(mut fixture) = Fixture::new("the TypeScript client").await else { return };
    fixture.server.create_client().put_agent(AGENT).await.unwrap();
    let mut node = Command::new("node");
    node.arg(get_example_path(TYPESCRIPT_CLIENT));
    node.args([&fixture.server.url, "counter", r#"{"text": "one two"}"#]);
    let output = fixture.run_client(&mut node).await;
    fixture.check_output(output, 2).await;
}
