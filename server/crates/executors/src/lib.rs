//! The built-in workers, which serve the configured providers, commands, validators, webhooks and
//! MCP tools.

mod command;
mod credentials;
mod mcp;
mod models;
mod process;
mod validators;
mod webhooks;

use std::time::Duration;

use anyhow::Context;
pub use credentials::create_client_builder;
pub use mcp::McpWorker;
pub use models::ProviderStates;
use runlog_config::Config;
use runlog_sdk::{Client, TaskContext, Worker};
pub use webhooks::check_webhook_secrets;

/// High enough that the per-provider and per-tool limits are reached first.
const WORKER_CAPACITY: u32 = 65_536;
/// A running command takes two processes and four file descriptors.
const TOOL_CONCURRENCY: u32 = 64;
/// Short, since a busy server already reads its streams in batches.
const DELTA_WINDOW: Duration = Duration::from_millis(5);

/// Builds an unstarted worker for everything except the MCP servers, which use [`McpWorker`].
pub fn build_worker(config: &Config, client: Client) -> anyhow::Result<Worker> {
    let mut worker = Worker::new(client)
        .name("runlog")
        .capacity(WORKER_CAPACITY)
        .limit_payload_memory()
        .delta_window(DELTA_WINDOW);
    for (name, provider) in &config.providers {
        let provider = models::build_provider(name, provider);
        if let Some(provider) = provider.with_context(|| format!("providers.{name}"))? {
            worker = worker.provider(provider);
        }
    }
    for (name, validator) in &config.validators {
        let validator = validators::build_validator(name, validator, &config.directory)?;
        worker = validator.into_iter().fold(worker, Worker::validator);
    }
    for (name, tool) in &config.tools {
        worker = command::build_tool(name, tool, &config.directory)
            .into_iter()
            .fold(worker, Worker::tool);
    }
    for (name, webhook) in &config.webhooks {
        let group =
            webhooks::build_group(name, webhook).with_context(|| format!("webhooks.{name}"));
        worker = group?.into_iter().fold(worker, Worker::group);
    }
    Ok(worker)
}

/// Returns the environment variables of a command.
fn build_command_variables(call: &TaskContext) -> Vec<(&'static str, String)> {
    let trace = ["TRACEPARENT", "TRACESTATE"].into_iter().zip(call.trace_headers());
    build_call_variables(call)
        .into_iter()
        .chain(trace.map(|(name, (_, value))| (name, value.into())))
        .collect()
}

/// Returns the call metadata, without the trace context. A command gets it as environment
/// variables, and an MCP server in `_meta`.
fn build_call_variables(call: &TaskContext) -> [(&'static str, String); 5] {
    [
        ("RUNLOG_IDEMPOTENCY_KEY", call.idempotency_key.clone()),
        ("RUNLOG_ATTEMPT", call.attempt.to_string()),
        ("RUNLOG_RUN_ID", call.run_id.clone()),
        ("RUNLOG_TENANT", call.tenant.clone()),
        ("RUNLOG_USER", call.user.clone()),
    ]
}
