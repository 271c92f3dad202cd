//! Rate limits, priorities, spend limits and usage in the simulation.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use rand::{RngExt, rngs::StdRng};
use runlog_config::Config;
use runlog_kernel::get_spend;
use runlog_proto::{
    Money,
    catalog::Ledger,
    v1::{self, task::Kind},
};
use serde_json::{Value, json};

use super::{
    Simulation,
    clients::rpc,
    erasure,
    observer::{RecordedRuns, create_caller},
    scenario::{Job, PROVIDER, Scenario, build_start_request},
};
use crate::mock_model;

pub const REQUESTS_PER_MIN: u32 = 300;
const BATCH_SIZE: usize = 50;
const CHAT_COUNT: u64 = 6;
/// The tenant whose one run would spend several times its limit.
pub const CAPPED_TENANT: &str = "capped";
pub const DAILY_TOKENS: u64 = 1_000;

fn update_config(scenario: &mut Scenario, requests_per_min: u32, limits: Value) {
    let config = Arc::make_mut(&mut scenario.config);
    let provider = config.providers.get_mut(PROVIDER).expect("every scenario has the provider");
    (provider.requests_per_min, provider.tokens_per_min) = (Some(requests_per_min), Some(600_000));
    let file = json!({"limits": limits}).to_string();
    config.limits = Config::parse(&file, ".".as_ref()).expect("the limits are valid").limits;
}

/// Gives the runs priorities, and in some seeds makes every model call pass rate and spend limits.
pub(super) fn add_random_limits(mut scenario: Scenario, rng: &mut StdRng) -> Scenario {
    scenario.jobs.iter_mut().for_each(|job| job.start_request.priority = rng.random_range(0..4));
    if scenario.policy_change.is_none() && rng.random_bool(0.5) {
        // It is never reached, so the runs end as they would without it.
        let limits = json!({"default": {"monthly_cost": 1_000}});
        update_config(&mut scenario, rng.random_range(120..1_200), limits);
    }
    scenario
}

/// A batch that saturates the provider's rate limit, runs of high priority that start during it, and
/// a tenant that reaches its spend limit.
pub fn build_saturated_scenario() -> Scenario {
    let agent = "{name: loop, model: sim/one, tools: [echo], params: {max_tokens: 100}}";
    let nodes = (0..8).map(|index| json!({"id": format!("n{index}"), "agent": "loop"}));
    let fan_out = json!({"name": "fan", "algorithm": "workflow", "nodes": Value::from_iter(nodes)});
    let model = |request: &runlog_proto::model::ModelRequest| {
        mock_model::build_reply(&request.messages)
            .map(|reply| reply.response.message)
            .unwrap_or_default()
    };
    let mut scenario = Scenario::new(&[agent, &fan_out.to_string()], model, json!({}))
        .with_tool("echo", |arguments| Ok(arguments.clone()));
    let template = scenario.jobs.remove(0);
    let build_job = |run_id: String, priority: v1::Priority, after_ms| {
        let mut start_request = build_start_request(&run_id, "loop", &json!({"task": "[]"}));
        start_request.set_priority(priority);
        Job { start_request, after_ms, ..template.clone() }
    };
    let batch =
        (0..BATCH_SIZE).map(|index| build_job(format!("item{index}"), v1::Priority::Low, 0));
    let chats = (0..CHAT_COUNT)
        .map(|index| build_job(format!("chat{index}"), v1::Priority::High, 2_000 + 1_700 * index));
    let task = json!({"task": Value::from(vec![json!([["echo", {}]]); 6]).to_string()});
    let start_request = build_start_request("main", "fan", &task);
    let capped_job = Job { tenant: CAPPED_TENANT, start_request, ..template.clone() };
    scenario.jobs = batch.chain(chats).chain([capped_job]).collect();
    let limits = json!({"tenants": {CAPPED_TENANT: {"daily_tokens": DAILY_TOKENS}}});
    update_config(&mut scenario, REQUESTS_PER_MIN, limits);
    scenario
}

impl Simulation {
    pub(super) async fn check_limits(&self, records: &RecordedRuns) -> Result<()> {
        self.check_request_rate()?;
        for tenant in self.scenario.list_tenants() {
            let mut expected = BTreeMap::<_, Ledger>::new();
            for record in records.values().filter(|record| record.run.tenant == tenant) {
                // The source of a copied or reused result has paid for it.
                for event in record.filter_new_events().filter(|event| !record.is_reused(event)) {
                    let spend = get_spend(&event.payload()?);
                    if spend != Ledger::default() && event.r#type != "aaa.child.completed" {
                        let total = expected.entry(record.run.agent.clone()).or_default();
                        *total = *total + spend;
                    }
                }
            }
            let request = v1::ListUsageRequest { by: vec!["agent".into()], ..Default::default() };
            let mut usage = BTreeMap::new();
            for row in rpc!(self, tenant, list_usage, request)?.rows {
                let v1::UsageRow { agent, steps, tokens, cost, .. } = row;
                let ledger = Ledger { steps, tokens, cost: Money::from_dollars(cost)? };
                usage.insert(agent.unwrap_or_default(), ledger);
            }
            usage.remove(erasure::NAME);
            ensure!(
                usage == expected,
                "{tenant} has the usage {usage:?}, and its logs {expected:?}"
            );
        }
        Ok(())
    }

    /// The time that `tokens_per_min` requires for the tokens that the provider has billed. One prompt
    /// with a staged tool result takes almost a minute of it.
    pub(super) fn calculate_token_wait_ms(&self) -> u64 {
        let history = self.history.borrow();
        let usages = history.attempts.iter().map(|attempt| &attempt.billed_usage);
        let tokens: u64 = usages.map(|usage| usage.prompt_tokens + usage.completion_tokens).sum();
        let limit = self.scenario.config.providers[PROVIDER].tokens_per_min;
        limit.map_or(0, |limit| tokens * 60_000 / u64::from(limit))
    }

    /// Faults delay tasks and deliver them together, so this bounds the requests since the start.
    fn check_request_rate(&self) -> Result<()> {
        let Some(limit) = self.scenario.config.providers[PROVIDER].requests_per_min else {
            return Ok(());
        };
        // The burst, and the time that the fastest clock can add.
        let extra_ms = 1_000 + 2 * self.environment.faults.skew_ms;
        let mut leases = BTreeSet::new();
        let history = self.history.borrow();
        for attempt in &history.attempts {
            if let Some(Kind::Model(_)) = attempt.task.kind {
                leases.insert(&attempt.task.lease);
                let (count, time) = (leases.len() as u64, attempt.started_at);
                ensure!(
                    count <= 1 + (time + extra_ms) * u64::from(limit) / 60_000,
                    "{count} requests in {time} ms are over the limit of {limit} a minute"
                );
            }
        }
        Ok(())
    }
}
