//! The SDK's worker, driven by an event loop.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;

use super::{Queue, logging::forward_logs, protobuf_json::parse_message, tasks::Tasks};
use crate::{
    Client, DeltaSink, Error, Group, Json, ModelCall, Provider, Result, Tool, WorkerHandle,
    algorithm::Bridge,
    model::{DeltaKind, ModelRequest},
};

/// What a worker serves. A `handler` is an index into a list that the runtime keeps.
#[derive(Deserialize)]
struct Declarations {
    name: String,
    capacity: u32,
    cached_runs: usize,
    transcript_cache_bytes: Option<usize>,
    force_replay: bool,
    lease_ttl_ms: u64,
    /// Agent definitions, children first.
    agents: Vec<Json>,
    functions: Vec<String>,
    tools: Vec<ToolHandler>,
    providers: Vec<ProviderHandler>,
}

#[derive(Deserialize)]
struct ToolHandler {
    handler: usize,
    declaration: Json,
}

#[derive(Deserialize)]
struct ProviderHandler {
    handler: usize,
    name: String,
}

#[derive(Serialize)]
struct ProviderInput {
    request: ModelRequest,
    max_output_tokens: Option<u64>,
}

fn build_tool(tasks: Arc<Tasks>, tool: &ToolHandler) -> Result<Tool> {
    let declaration = parse_message("ToolDeclaration", tool.declaration.as_str())?;
    let handler = tool.handler;
    Ok(Tool::raw(declaration, move |arguments, context| {
        tasks.clone().run_task(handler, arguments, context, DeltaSink::default())
    }))
}

fn build_provider(tasks: Arc<Tasks>, provider: ProviderHandler) -> Provider {
    let ProviderHandler { handler, name } = provider;
    Provider::new(name.clone(), move |call: ModelCall| {
        // A request for the agent's default model names none.
        let model = Some(format!("{name}/{}", call.model));
        let request = ModelRequest { model, messages: call.messages.to_vec(), ..call.request };
        let input = ProviderInput { request, max_output_tokens: call.max_output_tokens };
        let reply = tasks.clone().run_task(handler, input, call.context, call.deltas);
        async move { Ok(reply.await?.decode()?) }
    })
}

/// Serves the tools, providers and durable functions of a foreign runtime.
pub struct Worker {
    tasks: Arc<Tasks>,
    bridge: Bridge,
    handle: Arc<SetOnce<WorkerHandle>>,
}

impl Worker {
    /// `notify` is called when this or its bridge has new commands, from any thread. It must not
    /// block. This installs the process's `tracing` subscriber.
    pub fn new(notify: impl Fn() + Send + Sync + 'static) -> Self {
        let commands = Arc::new(Queue::new(notify));
        forward_logs(&commands);
        let tasks = Arc::new(Tasks::new(commands.clone()));
        let bridge = Bridge::new(move || commands.notify_reader());
        Self { tasks, bridge, handle: Arc::default() }
    }

    pub fn bridge(&self) -> &Bridge {
        &self.bridge
    }

    /// The future completes once the server has stored the JSON `declarations`.
    pub fn start(
        &self,
        client: Client,
        declarations: &str,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        let declarations: Declarations =
            serde_json::from_str(declarations).map_err(Error::invalid_argument)?;
        let mut worker = crate::Worker::new(client)
            .without_session_thread()
            .name(declarations.name)
            .capacity(declarations.capacity)
            .cached_runs(declarations.cached_runs)
            .force_replay(declarations.force_replay);
        if let Some(bytes) = declarations.transcript_cache_bytes {
            worker = worker.transcript_cache_bytes(bytes);
        }
        for tool in &declarations.tools {
            worker = worker.tool(build_tool(self.tasks.clone(), tool)?);
        }
        for provider in declarations.providers {
            worker = worker.provider(build_provider(self.tasks.clone(), provider));
        }
        let lease_ttl = Duration::from_millis(declarations.lease_ttl_ms);
        for name in &declarations.functions {
            worker = worker.group(Group::foreign(name, &self.bridge).lease_ttl(lease_ttl));
        }
        for definition in &declarations.agents {
            worker = worker.agent(definition.as_str());
        }
        let handle = self.handle.clone();
        Ok(Box::pin(async move {
            drop(handle.set(worker.start().await?));
            Ok(())
        }))
    }

    pub fn drain(&self, grace_ms: u64) -> BoxFuture<'static, Result<()>> {
        let handle = self.handle.clone();
        Box::pin(async move {
            if let Some(handle) = handle.get() {
                handle.drain(Duration::from_millis(grace_ms)).await;
            }
            Ok(())
        })
    }

    /// Fails if a server refuses the worker.
    pub fn wait_until_stopped(&self) -> BoxFuture<'static, Result<()>> {
        let handle = self.handle.clone();
        async move { handle.wait().await.stopped().await }.boxed()
    }

    /// Each is the JSON of a `run_task`, `cancel_task` or `log` command.
    pub fn take_task_commands(&self) -> Vec<String> {
        self.tasks.commands.take_items()
    }

    /// `result` is the JSON `{"value": ...}` or `{"error": ...}`.
    pub fn finish_task(&self, task: u64, result: String) {
        self.tasks.finish_task(task, result);
    }

    /// Streams a fragment of a provider's reply.
    pub fn push_delta(&self, task: u64, text: &str, is_reasoning: bool) {
        let kind = if is_reasoning { DeltaKind::Reasoning } else { DeltaKind::Text };
        self.tasks.get_delta_sink(task).push_kind(kind, text);
    }
}
