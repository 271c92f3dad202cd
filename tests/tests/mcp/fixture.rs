//! A server with MCP servers, and a model that makes the calls that a test lists.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use runlog_sdk::{Client, Run, Worker, WorkerHandle, v1};
use runlog_tests::{
    Server, TestEnvironment, mock_model,
    mocks::{get_items, mcp::CLIENT_SECRET, model::API_KEY},
    process::get_program_path,
    with_timeout,
};
use serde_json::{Value, json};

pub const CURRENT_REVISION: &str = "2026-07-28";
pub const EARLIER_REVISION: &str = "2025-06-18";

/// The configuration of a stdio mock with the environment `env`.
pub fn configure_stdio(env: Value) -> Value {
    json!({"command": [get_program_path("mock_mcp")], "env": env})
}

pub struct Fixture {
    pub client: Client,
    _model_worker: WorkerHandle,
    pub server: Server,
    pub environment: TestEnvironment,
}

impl Fixture {
    pub async fn start(config: Value) -> Self {
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config.to_string());
        let variables =
            [("MOCK_KEY", API_KEY), ("SECRET", CLIENT_SECRET), ("WRONG", "wrong-secret")];
        let server = environment.start_server_with(|command| _ = command.envs(variables)).await;
        let client = server.create_client();
        let model_worker = Worker::new(client.clone())
            .provider(mock_model::create_provider())
            .start()
            .await
            .unwrap();
        Self { client, _model_worker: model_worker, server, environment }
    }

    /// Starts a run whose model plays the script `turns`, each a list of `[tool, arguments]`.
    pub async fn start_run(&self, turns: Value) -> runlog_sdk::Result<Run> {
        let calls = get_items(&turns).iter().flat_map(get_items);
        let tools = BTreeSet::from_iter(calls.filter_map(|call| call[0].as_str()));
        let agent = mock_model::build_agent_definition(&Vec::from_iter(tools));
        with_timeout("the start", self.client.start("").definition(agent).task(turns.to_string()))
            .await
    }

    /// Returns the tool result that the model receives for one call, or the error if the run cannot
    /// start.
    pub async fn call_tool(&self, tool: &str, arguments: Value) -> Result<String, String> {
        let run = self.start_run(json!([[[tool, arguments]]])).await;
        let run = run.map_err(|error| error.to_string())?;
        Ok(mock_model::get_tool_results(&run).await.remove(0))
    }

    pub async fn list_tools(&self) -> Vec<v1::ToolInfo> {
        with_timeout("the tools", self.client.tools().try_collect()).await.unwrap()
    }

    pub async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }
}

#[track_caller]
pub fn assert_rejected(outcome: Result<String, String>, expected: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.contains(expected)), "{outcome:?}");
}
