//! End-to-end runs against mock providers. The `p` prefixes number cases that other runtimes
//! handled incorrectly.

mod budgets;
mod context;
mod deltas;
mod failures;
mod history;
mod limits;
mod recovery;
mod replies;
mod requests;
mod transport;

use axum::response::Response;
use runlog_sdk::{
    Run,
    catalog::{Outcome, OutcomeKind},
};
use runlog_tests::{
    Server, TestEnvironment,
    mocks::model::{API_KEY, MockModel, Reply, Request},
    with_timeout,
};
use serde_json::{Value, json};

/// A server with one provider per API, named after the API, and one mock that serves them all.
struct Fixture {
    mock: MockModel,
    server: Server,
    environment: TestEnvironment,
}

impl Fixture {
    async fn new(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self::with_config(|_| {}, handler).await
    }

    /// `configure` can modify the contents of `runlog.yaml`.
    async fn with_config(
        configure: impl FnOnce(&mut Value),
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let (mock, environment) = (MockModel::start(handler).await, TestEnvironment::create());
        let provider = |api| {
            let model = json!({"price_in_per_mtok": 1, "price_cached_in_per_mtok": 0.5,
                               "price_cache_write_per_mtok": 2, "price_out_per_mtok": 10});
            let provider = json!({"api": api, "base_url": mock.base_url(),
                                  "api_key_env": "MOCK_KEY", "models": {"m": model}});
            (api, provider)
        };
        let mut config = json!({
            "providers": Value::from_iter(APIS.map(provider)),
            "tools": {"echo": {"command": ["tee", "-a", "echoed"]},
                      "gated": {"command": ["cat"], "requires_approval": true}},
        });
        configure(&mut config);
        environment.write_file("runlog.yaml", config.to_string());
        let server =
            environment.start_server_with(|command| _ = command.env("MOCK_KEY", API_KEY)).await;
        Self { mock, server, environment }
    }

    /// Starts a `tool_loop` on the model `m` of `provider`, with the `fields` of an agent file.
    async fn start_run(&self, provider: &str, fields: Value, input: Value) -> Run {
        let name = format!("agent{}", rand::random::<u32>());
        let mut agent = json!({"name": name, "algorithm": "tool_loop", "system": "Be brief.",
                               "model": format!("{provider}/m"), "tools": ["echo", "gated"]});
        agent.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap());
        let client = self.server.create_client();
        client.put_agent(agent.to_string()).await.unwrap();
        client.start(name).input(input).await.unwrap()
    }

    async fn run_to_completion(&self, provider: &str, fields: Value) -> (Run, Outcome) {
        let run = self.start_run(provider, fields, json!({"task": "Go."})).await;
        let outcome = wait_for_outcome(&run).await;
        (run, outcome)
    }

    /// Runs an agent, and asserts that it succeeds.
    async fn run_expecting_success(&self, provider: &str, fields: Value) -> Run {
        let (run, outcome) = self.run_to_completion(provider, fields).await;
        assert_eq!(outcome.kind, OutcomeKind::Success, "{provider}: {outcome:?}");
        run
    }

    /// Runs an agent, asserts that it fails, and returns the run and the failure reason.
    async fn run_expecting_failure(&self, provider: &str, fields: Value) -> (Run, String) {
        let (run, outcome) = self.run_to_completion(provider, fields).await;
        assert_eq!(outcome.kind, OutcomeKind::Failed, "{provider}: {outcome:?}");
        (run, outcome.reason.unwrap())
    }

    fn get_last_request_body(&self) -> Value {
        self.mock.requests().pop().unwrap().body
    }

    async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }
}

const APIS: [&str; 3] = [CHAT, RESPONSES, ANTHROPIC];
const CHAT: &str = "openai-chat";
const RESPONSES: &str = "openai-responses";
const ANTHROPIC: &str = "anthropic";

/// Lists each API, with and without streaming.
fn list_api_variants() -> impl Iterator<Item = (&'static str, bool)> {
    APIS.into_iter().flat_map(|api| [(api, false), (api, true)])
}

async fn wait_for_outcome(run: &Run) -> Outcome {
    with_timeout("the run to end", run.result()).await.unwrap()
}

fn has_tool_result(request: &Request) -> bool {
    let body = request.body.to_string();
    ["tool_call_id", "function_call_output", "tool_result"].iter().any(|key| body.contains(key))
}

/// Builds a mock handler that replies with `first_reply`, and with a final text once the request
/// has a tool result.
fn build_two_turn_handler(first_reply: Reply) -> impl Fn(&Request) -> Response + Send + Sync {
    let final_reply = Reply::text("All done now.");
    move |request| {
        request.build_response(if has_tool_result(request) { &final_reply } else { &first_reply })
    }
}
