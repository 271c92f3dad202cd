//! What a simulation runs: agents, the pure functions behind their calls, and client actions.

use std::{ops::Range, path::Path, sync::Arc};

use runlog_config::{Config, yaml};
use runlog_proto::{
    catalog::Verdict,
    model::{Message, ModelRequest},
    v1,
};
use serde_json::{Value, json};

use super::{environment::Millis, erasure::Erasure};

/// The provider of every model. `sim/one` has the prices below.
pub const PROVIDER: &str = "sim";
pub const NANOS_PER_INPUT_TOKEN: u64 = 1_000;
pub const NANOS_PER_OUTPUT_TOKEN: u64 = 2_000;
/// More attempts than injected faults can exhaust.
pub const UNLIMITED_ATTEMPTS: u32 = 1_000;

pub struct Scenario {
    pub config: Arc<Config>,
    /// The text of each agent's file. Every tenant has them all.
    pub agents: Vec<String>,
    /// The reply to a request, which has the whole transcript.
    pub model: Box<dyn Fn(&ModelRequest) -> Message>,
    pub tools: Vec<Tool>,
    pub validators: Vec<Validator>,
    pub groups: Vec<Group>,
    pub jobs: Vec<Job>,
    /// Whether approvals get concurrent, conflicting decisions. Otherwise they are granted.
    pub has_conflicting_approvals: bool,
    pub policy_change: Option<PolicyChange>,
    pub(super) erasure: Option<Erasure>,
}

/// What the operator changes while runs are open.
pub struct PolicyChange {
    pub after_ms: Millis,
    pub config: Arc<Config>,
    /// The new file of one of the agents.
    pub agent: String,
    /// Text that only the new file puts in a model request.
    pub marker: &'static str,
}

/// Maps the arguments to the result, or to the message of a failure.
pub type ToolFunction = Box<dyn Fn(&Value) -> Result<Value, String>>;

pub struct Tool {
    pub declaration: v1::ToolDeclaration,
    pub duration_ms: Range<Millis>,
    pub handler: ToolFunction,
}

/// A validator's name, and the function that returns its verdict on a candidate.
pub type Validator = (&'static str, fn(&str) -> Verdict);

pub struct Group {
    pub declaration: v1::GroupDeclaration,
    /// Receives the run's events of the group's types, ending with the one to handle.
    pub handler: fn(&[v1::Event]) -> Vec<v1::NewEvent>,
}

/// A run that a client starts and watches.
#[derive(Clone)]
pub struct Job {
    pub tenant: &'static str,
    pub after_ms: Millis,
    pub start_request: v1::StartRunRequest,
    /// The client's further actions, each with its delay after the start.
    pub actions: Vec<(Millis, ClientAction)>,
    /// If there are any, the run is a session. Each has the time after which its turn is cancelled.
    pub messages: Vec<(String, Option<Millis>)>,
    /// If there are any, the run is a session whose client does not wait for replies.
    pub concurrent_messages: Vec<ConcurrentMessage>,
}

#[derive(Clone)]
pub struct ConcurrentMessage {
    /// From the creation of the session.
    pub after_ms: Millis,
    pub text: String,
    pub on_busy: v1::OnBusy,
}

#[derive(Clone)]
pub enum ClientAction {
    Append(Vec<v1::NewEvent>),
    Signal(v1::NewEvent),
    Timer {
        id: String,
        delay_ms: Millis,
    },
    Cancel,
    /// Pauses the run, and resumes it after `duration_ms`.
    Pause {
        duration_ms: Millis,
    },
    /// Doubles the run's limits whenever its budget pauses it, until it ends.
    RaiseBudget,
    /// Retries the run and each of its retries, until one has nothing to retry.
    Retry {
        is_bulk: bool,
    },
    /// Retries the run once, unless it finishes.
    RetryOnce,
    Fork,
    /// Exports the run's tree, and resumes it in another tenant.
    Import {
        source_stopped: bool,
    },
    /// Starts a child of the run.
    StartChild(Box<v1::StartRunRequest>),
}

impl Job {
    pub fn new(tenant: &'static str, after_ms: Millis, start_request: v1::StartRunRequest) -> Self {
        let (actions, messages, concurrent_messages) = Default::default();
        Self { tenant, after_ms, start_request, actions, messages, concurrent_messages }
    }

    pub fn is_session(&self) -> bool {
        !self.messages.is_empty() || !self.concurrent_messages.is_empty()
    }
}

impl Tool {
    /// An at-least-once tool, with enough attempts that no fault changes its result.
    pub fn new(name: &str, handler: impl Fn(&Value) -> Result<Value, String> + 'static) -> Self {
        let declaration = v1::ToolDeclaration {
            name: name.into(),
            delivery: v1::Delivery::AtLeastOnce.into(),
            lease_ttl_ms: 2_000,
            max_attempts: UNLIMITED_ATTEMPTS,
            ..Default::default()
        };
        Self { declaration, duration_ms: 1..3_000, handler: Box::new(handler) }
    }
}

impl Scenario {
    /// One run, with the id `main`, of the first of `agents`. They use the model `sim/one`.
    pub fn new(
        agents: &[&str],
        model: impl Fn(&ModelRequest) -> Message + 'static,
        input: Value,
    ) -> Self {
        let first_agent: Value = yaml::parse(agents[0]).expect("an agent's file is YAML");
        let start = build_start_request(
            "main",
            first_agent["name"].as_str().expect("an agent has a name"),
            &input,
        );
        Self {
            config: build_config(json!({})),
            agents: agents.iter().map(ToString::to_string).collect(),
            model: Box::new(model),
            tools: Vec::new(),
            validators: Vec::new(),
            groups: Vec::new(),
            jobs: vec![Job::new("default", 0, start)],
            has_conflicting_approvals: false,
            policy_change: None,
            erasure: None,
        }
    }

    pub fn with_tool(
        mut self,
        name: &str,
        handler: impl Fn(&Value) -> Result<Value, String> + 'static,
    ) -> Self {
        self.tools.push(Tool::new(name, handler));
        self
    }

    /// Makes the client of the first run perform `action` at `after_ms` after the start.
    pub fn with_action(mut self, after_ms: Millis, action: ClientAction) -> Self {
        self.jobs[0].actions.push((after_ms, action));
        self
    }

    /// Calls `update` with the configuration before and after a policy change, and with `file`.
    pub(super) fn update_configs(&mut self, file: Value, update: impl Fn(&mut Config, &Config)) {
        let file = Config::parse(&file.to_string(), Path::new(".")).expect("the file is valid");
        let changed_config = self.policy_change.as_mut().map(|change| &mut change.config);
        for config in changed_config.into_iter().chain([&mut self.config]) {
            update(Arc::make_mut(config), &file);
        }
    }

    pub fn list_tenants(&self) -> Vec<&'static str> {
        let tenants: std::collections::BTreeSet<_> =
            self.jobs.iter().map(|job| job.tenant).collect();
        tenants.into_iter().collect()
    }

    pub fn find_tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.declaration.name == name)
    }
}

pub fn build_start_request(run_id: &str, agent: &str, input: &Value) -> v1::StartRunRequest {
    let (run_id, agent, input) = (run_id.into(), agent.into(), input.to_string());
    v1::StartRunRequest { run_id, agent, input, ..Default::default() }
}

pub fn build_event(id: &str, event_type: &str, data: Value) -> v1::NewEvent {
    let (id, r#type, data) = (id.into(), event_type.into(), data.to_string());
    v1::NewEvent { id, r#type, data, ..Default::default() }
}

/// Builds a configuration from the keys of `file` and the simulated provider.
pub fn build_config(mut file: Value) -> Arc<Config> {
    let prices = json!({
        "price_in_per_mtok": NANOS_PER_INPUT_TOKEN / 1_000,
        "price_out_per_mtok": NANOS_PER_OUTPUT_TOKEN / 1_000,
    });
    file["providers"][PROVIDER] = json!({"api": "worker", "lease_ttl_s": 3, "max_attempts": UNLIMITED_ATTEMPTS, "models": {"one": prices}});
    Arc::new(Config::parse(&file.to_string(), Path::new(".")).expect("the file is valid"))
}
