//! The workers that execute the configured providers, commands, validators, webhooks and MCP tools.

use std::{
    mem,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::{OptionFuture, join_all};
use parking_lot::Mutex;
use runlog_api::grpc::{self, Authentication};
use runlog_common::error::{Error, Result};
use runlog_config::Config;
use runlog_engine::{Engine, memory};
use runlog_executors::{McpWorker, ProviderStates};
use runlog_sdk::{Client, WorkerHandle};
use tokio::{sync::OnceCell, time::sleep};

pub const RETRY_DELAY: Duration = Duration::from_secs(2);
/// A worker that a reload has replaced finishes its calls, each of which has its own timeout.
const REPLACED_WORKER_GRACE: Duration = Duration::from_secs(365 * 86_400);

/// Clones share the providers.
#[derive(Clone)]
pub struct HttpProviderStates(Arc<Mutex<Arc<ProviderStates>>>);

impl HttpProviderStates {
    pub fn new(config: &Config) -> Self {
        Self(Arc::new(Mutex::new(ProviderStates::new(config).into())))
    }
}

#[tonic::async_trait]
impl runlog_engine::ProviderStates for HttpProviderStates {
    async fn delete_state(&self, providers: &[String], state_id: &str) -> Result<bool> {
        let states = self.0.lock().clone();
        states.delete_response(providers, state_id).await
    }
}

#[derive(Default)]
struct Handles {
    current: Option<Arc<WorkerHandle>>,
    /// The workers of earlier configurations that still have calls in flight.
    replaced: Vec<Weak<WorkerHandle>>,
    mcp: Option<McpWorker>,
}

/// They are started on first use.
pub struct BuiltInWorkers {
    engine: Arc<Engine>,
    provider_states: HttpProviderStates,
    /// The runtime of the workers' tasks, regardless of which thread starts them.
    runtime: tokio::runtime::Handle,
    start_once: OnceCell<()>,
    handles: Mutex<Handles>,
}

fn convert_start_error(error: runlog_sdk::Error) -> Error {
    match error.is_transient() {
        true => Error::Unavailable(error.to_string()),
        false => Error::Invalid(error.to_string()),
    }
}

impl BuiltInWorkers {
    pub fn new(engine: Arc<Engine>, provider_states: HttpProviderStates) -> Self {
        let (start_once, handles) = Default::default();
        let runtime = tokio::runtime::Handle::current();
        Self { engine, provider_states, runtime, start_once, handles }
    }

    /// Starts the workers in a separate task, since the caller may be cancelled partway.
    pub async fn ensure_started(self: Arc<Self>) -> Result<()> {
        if self.start_once.initialized() {
            return Ok(());
        }
        let runtime = self.runtime.clone();
        let start_task = runtime.spawn(async move {
            self.start_once.get_or_try_init(|| self.start_workers()).await.copied()
        });
        start_task.await.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string())))
    }

    pub async fn retry_until_started(self: Arc<Self>) {
        while let Err(error) = self.clone().ensure_started().await {
            if !matches!(error, Error::Unavailable(_)) {
                return self.engine.stop_with_failure(error.to_string());
            }
            tracing::error!(%error, "cannot serve yet");
            sleep(RETRY_DELAY).await;
        }
    }

    async fn start_workers(&self) -> Result<()> {
        self.engine.start_background_tasks().await?;
        let config = self.engine.config().file().clone();
        let worker = self.start_worker(&config).await?;
        self.start_mcp_worker(&config).await?;
        self.set_current_worker(worker);
        self.engine.connect_mcp_servers();
        Ok(())
    }

    fn create_client(&self) -> Client {
        let engine = self.engine.clone();
        let service = grpc::Service::new(engine.clone(), None, Authentication::BuiltIn);
        Client::from_service(service).with_work_channel(Arc::new(move |requests| {
            grpc::open_built_in_stream(engine.clone(), requests)
        }))
    }

    async fn start_worker(&self, config: &Config) -> Result<Arc<WorkerHandle>> {
        let worker = runlog_executors::build_worker(config, self.create_client());
        let worker = worker.map_err(|error| Error::Invalid(format!("{error:#}")))?;
        let engine = self.engine.clone();
        let worker = worker.memory(memory::create_store(engine.db.clone(), move || engine.now()));
        worker.start().await.map(Arc::new).map_err(convert_start_error)
    }

    /// Does nothing if `config` has no MCP server.
    async fn start_mcp_worker(&self, config: &Arc<Config>) -> Result<()> {
        let worker = McpWorker::start(config, self.engine.tool_catalog(), self.create_client());
        if let Some(mut worker) = worker.await.map_err(convert_start_error)? {
            let (failure, engine) = (worker.wait_for_failure(), self.engine.clone());
            self.engine.spawn_critical("the MCP worker", async move {
                engine.stop_with_failure(format!("the MCP worker stopped: {}", failure.await));
            });
            self.handles.lock().mcp = Some(worker);
        }
        Ok(())
    }

    fn set_current_worker(&self, worker: Arc<WorkerHandle>) {
        let previous_worker = self.handles.lock().current.replace(worker.clone());
        previous_worker.into_iter().for_each(|worker| self.drain_in_background(worker));
        let engine = self.engine.clone();
        self.engine.spawn_critical("the built-in worker", async move {
            if let Err(error) = worker.stopped().await {
                engine.stop_with_failure(format!("the built-in worker stopped: {error}"));
            }
        });
    }

    fn drain_in_background(&self, worker: Arc<WorkerHandle>) {
        let replaced_workers = &mut self.handles.lock().replaced;
        replaced_workers.retain(|worker| worker.strong_count() > 0);
        replaced_workers.push(Arc::downgrade(&worker));
        self.engine.spawn_critical("a replaced worker", async move {
            worker.drain(REPLACED_WORKER_GRACE).await
        });
    }

    /// Starts the workers of `config` before it stops the previous ones, so that every queue stays
    /// served.
    pub async fn replace_config(self: &Arc<Self>, config: Arc<Config>) -> Result<()> {
        self.clone().ensure_started().await?;
        let loaded_config = self.engine.load_config(config.clone()).await?;
        let catalog = self.engine.tool_catalog();
        let previous_commands = catalog.add_commands(&config);
        let restore_commands = |_: &Error| catalog.set_commands(previous_commands.clone());
        let worker = self.start_worker(&config).await.inspect_err(restore_commands)?;
        if self.handles.lock().mcp.is_none() {
            self.start_mcp_worker(&config).await.inspect_err(|error| {
                self.drain_in_background(worker.clone());
                restore_commands(error);
            })?;
        }
        self.engine.replace_config(loaded_config);
        catalog.retain_commands(&config);
        *self.provider_states.0.lock() = ProviderStates::new(&config).into();
        self.set_current_worker(worker);
        self.handles.lock().mcp.iter().for_each(|worker| worker.replace_config(config.clone()));
        Ok(())
    }

    /// Waits up to `grace` for calls in flight, and stops the workers.
    pub async fn drain(&self, grace: Duration) {
        let Handles { current, replaced, mcp } = mem::take(&mut *self.handles.lock());
        let workers = replaced.iter().filter_map(Weak::upgrade).chain(current);
        let drains = Vec::from_iter(workers.map(|worker| async move { worker.drain(grace).await }));
        tokio::join!(join_all(drains), OptionFuture::from(mcp.map(|worker| worker.drain(grace))));
    }

    pub fn stop(&self) {
        *self.handles.lock() = Handles::default();
    }
}
