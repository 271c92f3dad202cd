//! Tools of MCP servers, served by a worker whose declarations follow the servers' tool lists.

mod connection;
mod errors;
mod http_client;
mod http_response;
mod listing;
mod oauth;
mod results;
mod server;
mod stdio;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::RwLock;
use rmcp::model::{CallToolRequestParams, JsonObject};
use runlog_config::Config;
use runlog_proto::{Json, catalog::error_type, v1};
use runlog_sdk::{
    Client, Failure, TaskContext, Tool, Worker, WorkerHandle, payload_memory::OutputMemory,
};
use runlog_tool_catalog::{CatalogState, ToolCatalog};
use server::Server;
use tokio::{sync::watch, task::JoinSet};

use crate::{TOOL_CONCURRENCY, WORKER_CAPACITY, build_call_variables};

/// Dropping it, and the future from [`McpWorker::wait_for_failure`], stops the worker and the stdio
/// servers.
pub struct McpWorker {
    handle: Arc<WorkerHandle>,
    config_sender: watch::Sender<Arc<Config>>,
    tasks: JoinSet<()>,
}

/// Routes each call to the server that currently provides its tool.
struct Router {
    catalog: Arc<ToolCatalog>,
    servers: RwLock<BTreeMap<String, Arc<Server>>>,
}

impl McpWorker {
    /// Returns `None` if no MCP server is configured. Each server is connected when `catalog` first
    /// requests its tools.
    pub async fn start(
        config: &Arc<Config>,
        catalog: &Arc<ToolCatalog>,
        client: Client,
    ) -> runlog_sdk::Result<Option<Self>> {
        if config.mcp.is_empty() {
            return Ok(None);
        }
        let worker =
            Worker::new(client).name("runlog").capacity(WORKER_CAPACITY).limit_payload_memory();
        let (handle, mut tasks) = (Arc::new(worker.start().await?), JoinSet::new());
        let router = Arc::new(Router { catalog: catalog.clone(), servers: RwLock::default() });
        let (config_sender, configs) = watch::channel(config.clone());
        let listing_tasks = router.apply_config(config);
        tasks.spawn(router.clone().follow_config(configs, listing_tasks));
        tasks.spawn(router.update_declarations(handle.clone()));
        catalog.mark_started();
        Ok(Some(Self { handle, config_sender, tasks }))
    }

    /// Switches to the servers of `config` in the background. A call in flight keeps its server.
    pub fn replace_config(&self, config: Arc<Config>) {
        self.config_sender.send_replace(config);
    }

    /// Completes with the cause when the worker or one of its background tasks fails. The returned
    /// future owns the tasks, which stop when it is dropped.
    pub fn wait_for_failure(&mut self) -> impl Future<Output = String> + use<> {
        let (handle, mut tasks) = (self.handle.clone(), std::mem::take(&mut self.tasks));
        async move {
            tokio::select! {
                Err(error) = handle.stopped() => error.to_string(),
                Some(Err(error)) = tasks.join_next() => error.to_string(),
                else => std::future::pending().await,
            }
        }
    }

    pub async fn drain(self, grace: Duration) {
        self.handle.drain(grace).await;
    }
}

impl Router {
    /// Replaces the servers. Returns the tasks that list their tools.
    fn apply_config(&self, config: &Arc<Config>) -> JoinSet<()> {
        let previous_servers = self.servers.read().clone();
        let servers = BTreeMap::from_iter(config.mcp.iter().map(|(name, server_config)| {
            let server =
                previous_servers.get(name).filter(|server| server.is_reusable(server_config));
            let create_server = || Arc::new(Server::new(name, server_config, &config.directory));
            (name.clone(), server.cloned().unwrap_or_else(create_server))
        }));
        self.servers.write().clone_from(&servers);
        self.catalog.set_servers(config);
        let follow_tool_list =
            |server| listing::follow_tool_list(server, config.clone(), self.catalog.clone());
        servers.into_values().map(follow_tool_list).collect()
    }

    async fn follow_config(
        self: Arc<Self>,
        mut configs: watch::Receiver<Arc<Config>>,
        mut listing_tasks: JoinSet<()>,
    ) {
        loop {
            tokio::select! {
                Ok(()) = configs.changed() => {}
                Some(Err(error)) = listing_tasks.join_next() => panic!("a tool listing failed: {error}"),
                else => return,
            }
            // First, since they require their servers to be in the catalog.
            listing_tasks.shutdown().await;
            let config = configs.borrow_and_update().clone();
            listing_tasks = self.apply_config(&config);
            self.catalog.request_all_listings();
        }
    }

    async fn update_declarations(self: Arc<Self>, worker: Arc<WorkerHandle>) {
        let (mut changes, mut declared_capacities) = (self.catalog.subscribe(), BTreeMap::new());
        loop {
            let capacities = self.get_capacities(&changes.borrow_and_update());
            if capacities != declared_capacities {
                worker.set_tools(
                    capacities.iter().map(|(name, capacity)| self.build_tool(name, *capacity)),
                );
                declared_capacities = capacities;
            }
            changes.changed().await.expect("the router owns the catalog");
        }
    }

    /// The usable tools, each with its concurrency.
    fn get_capacities(&self, state: &CatalogState) -> BTreeMap<String, u32> {
        let get_capacity = |name: &String| {
            let (server_name, tool) = state.find_mcp_tool(name)?;
            let concurrency = state.servers[server_name].config.concurrency;
            tool.is_ok().then(|| (name.clone(), concurrency.unwrap_or(TOOL_CONCURRENCY)))
        };
        state.list_mcp_names().filter_map(get_capacity).collect()
    }

    /// The declaration only subscribes to the tool's queue. Runs read the tool's settings from the
    /// catalog.
    fn build_tool(self: &Arc<Self>, name: &str, capacity: u32) -> Tool {
        let declaration = v1::ToolDeclaration { name: name.into(), capacity, ..Default::default() };
        let (router, name) = (self.clone(), Arc::<str>::from(name));
        Tool::raw(declaration, move |arguments, context| {
            let (router, name) = (router.clone(), name.clone());
            async move { router.call_tool(&name, &arguments, &context).await }
        })
    }

    async fn call_tool(
        &self,
        name: &str,
        arguments: &Json,
        context: &TaskContext,
    ) -> Result<Json, Failure> {
        let route = self.catalog.read().find_mcp_tool(name).and_then(|(server_name, tool)| {
            let server = self.servers.read().get(server_name)?.clone();
            Some(tool.map(|tool| (server, tool)))
        });
        let route = route.unwrap_or_else(|| Err("its MCP server no longer lists it".into()));
        let (server, tool) = route.map_err(|reason| {
            let message = format!("the tool {name:?} cannot be called: {reason}");
            Failure::new(error_type::UNKNOWN_TOOL, message).no_effect()
        })?;
        let request = build_request(tool.remote_name, arguments, context)?;
        let result = results::convert_result(server.call_tool(request).await?)?;
        OutputMemory::from_current_task().grow_to(result.as_str().len()).await;
        Ok(result)
    }
}

fn build_request(
    name: String,
    arguments: &Json,
    context: &TaskContext,
) -> Result<CallToolRequestParams, Failure> {
    let mut request = CallToolRequestParams::new(name);
    request.arguments = Some(arguments.decode().map_err(|error| {
        Failure::new(error_type::INVALID_ARGUMENTS, error.to_string()).no_effect()
    })?);
    let trace = context.trace_headers().map(|(name, value)| (name, value.to_owned()));
    let meta = build_call_variables(context)
        .into_iter()
        .chain(trace)
        .map(|(name, value)| (name.into(), value.into()));
    request.meta = Some(JsonObject::from_iter(meta).into());
    Ok(request)
}
