//! Tests multi-tenancy: authorization, limits and erasure.

mod authorization;
mod browsers;
mod credentials;
mod decisions;
mod erasure;
mod http_gateway;
mod limits;
mod names;
mod residual_data;
mod route_access;
mod rpc_access;
mod transfer;
mod usage;

use runlog_sdk::{Client, Run, Tool, Worker, WorkerHandle, v1};
use runlog_tests::{Server, TestEnvironment, mock_model, wait_for_events};
use serde_json::{Map, Value, json};

/// A server with API keys. Each key's secret is its name.
struct Fixture {
    environment: TestEnvironment,
    server: Server,
}

/// Builds the configuration entry of a key whose secret is `name`.
fn build_key_entry(name: &str, tenant: &str, user: &str, scopes: &str) -> (String, Value) {
    use sha2::Digest;
    let hash: String =
        sha2::Sha256::digest(name).iter().map(|byte| format!("{byte:02x}")).collect();
    let scopes = Vec::from_iter(scopes.split(' '));
    let mut key = json!({"sha256": hash, "tenant": tenant, "scopes": scopes});
    if !user.is_empty() {
        key["user"] = user.into();
    }
    (name.into(), key)
}

const TENANT_SCOPES: &str = "run read approve work define admin delegate chat";

impl Fixture {
    async fn new(mut config: Value) -> Self {
        let mut keys = Map::from_iter([
            build_key_entry("root", "*", "", TENANT_SCOPES),
            build_key_entry("pool", "*", "", "pool"),
            build_key_entry("acme", "acme", "", TENANT_SCOPES),
            build_key_entry("globex", "globex", "", TENANT_SCOPES),
            build_key_entry("ann", "acme", "ann", "run read approve"),
            build_key_entry("bob", "acme", "bob", "run read approve"),
            build_key_entry("bob-chat", "acme", "bob", "chat"),
        ]);
        keys.extend(
            TENANT_SCOPES.split(' ').map(|scope| build_key_entry(scope, "acme", "", scope)),
        );
        config["auth"]["keys"] = keys.into();
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config.to_string());
        Self { server: environment.start_server().await, environment }
    }

    fn create_client(&self, key: &str) -> Client {
        self.server.create_client().with_token(key)
    }

    async fn verify_store(&self) {
        self.environment
            .get_stdout(&["verify", "--server", &self.server.url, "--token", "root"])
            .await;
    }
}

fn build_declaration(name: &str) -> v1::ToolDeclaration {
    v1::ToolDeclaration { name: name.into(), ..Default::default() }
}

/// Builds a worker that serves the mock model, `echo`, and `gated`, which requires approval.
fn build_worker(client: &Client) -> Worker {
    let build_echo_tool =
        |name| Tool::raw(build_declaration(name), |arguments, _| async { Ok(arguments) });
    let worker = Worker::new(client.clone()).provider(mock_model::create_provider());
    worker.tool(build_echo_tool("echo")).tool(build_echo_tool("gated").requires_approval())
}

/// Starts the worker of [`build_worker`], and stores the agent `pseudo`.
async fn start_worker_and_put_agent(client: &Client) -> WorkerHandle {
    let worker = build_worker(client).start().await.unwrap();
    client.put_agent(mock_model::build_agent_definition(&["echo", "gated"])).await.unwrap();
    worker
}

/// Starts a run that waits for approval, and returns it with the id of its call.
async fn start_gated_run(client: &Client, id: &str) -> (Run, String) {
    let run = client.start("pseudo").id(id).task(r#"[[["gated", {}]]]"#).await.unwrap();
    let approvals = wait_for_events(&run, "aaa.approval.requested", 1).await;
    (run, approvals[0]["call_id"].as_str().unwrap().into())
}

fn get_error_reason<T>(result: runlog_sdk::Result<T>) -> String {
    result.err().and_then(|error| error.reason()).expect("the call must fail with an error reason")
}
