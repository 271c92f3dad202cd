//! One server: the operations that clients call, and the tasks that drive the kernel. It holds only
//! caches and connections, so any engine on a store can serve any request.

mod activity;
mod admission;
mod clock;
mod commit;
mod configured_resources;
pub mod db;
mod definitions;
mod dispatch;
mod loaded_config;
mod maintenance;
pub mod memory;
mod notifier;
mod policy;
mod previews;
mod rate_limits;
mod read_only_host;
mod scheduler;
mod schedules;
mod service;
mod supervision;
pub mod telemetry;
mod tenant_names;
mod usage;

use std::{
    collections::BTreeSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::SystemTime,
};

pub use activity::Activity;
use futures::stream::BoxStream;
pub use loaded_config::LoadedConfig;
pub use maintenance::{cloud_event, erase::ProviderStates, transfer};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use runlog_common::{
    Millis,
    error::{Error, Result},
    kv::Store,
};
use runlog_config::Config;
use runlog_kernel::{LogUpdate, RunCompletion, state::keys::RunKey};
pub use service::caller::{Caller, Credential};
pub use supervision::catch_panic;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::db::Db;

pub type ResponseStream<T> = BoxStream<'static, Result<T>>;

/// Which runs an engine executes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExecutionScope {
    All,
    /// Only the trees of the runs that clients await through this engine.
    Awaited,
}

/// The properties of the machine, which a simulation replaces.
pub struct Environment {
    /// Milliseconds since the Unix epoch.
    pub clock: Box<dyn Fn() -> Millis + Send + Sync>,
    pub rng: StdRng,
    /// The number of threads that run the engine's tasks.
    pub thread_count: usize,
}

impl Default for Environment {
    fn default() -> Self {
        let clock =
            || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64);
        let thread_count = tokio::runtime::Handle::current().metrics().num_workers();
        Self { clock: Box::new(clock), rng: StdRng::from_rng(&mut rand::rng()), thread_count }
    }
}

pub struct Engine {
    id: u64,
    current_config: watch::Sender<Arc<LoadedConfig>>,
    clock: clock::Clock,
    rng: Mutex<StdRng>,
    pub db: Arc<Db>,
    committer: commit::Committer,
    definitions: definitions::cache::Definitions,
    workers: dispatch::workers::WorkerRegistry,
    step_notifier: notifier::Notifier<LogUpdate>,
    end_notifier: notifier::Notifier<Arc<RunCompletion>>,
    previews: Arc<previews::PreviewRegistry>,
    scheduler: scheduler::Scheduler,
    eraser: maintenance::erase::Eraser,
    limiter: admission::Limiter,
    rate_limiter: rate_limits::RateLimiter,
    /// Notified when this server has added to the usage journal.
    usage_reported: tokio::sync::Notify,
    policy: policy::Policy,
    /// The roots of the trees that this engine executes. `None` means all.
    awaited_roots: Option<Mutex<BTreeSet<RunKey>>>,
    has_background_tasks: AtomicBool,
    drain_token: CancellationToken,
    stop_token: CancellationToken,
    /// The reason for an unrequested stop.
    failure: OnceLock<String>,
}

impl Engine {
    /// Opens the store. No lease is granted and no timer fires before
    /// [`Engine::start_background_tasks`].
    pub async fn open(
        store: Arc<dyn Store>,
        config: Arc<Config>,
        scope: ExecutionScope,
        environment: Environment,
        provider_states: Option<Box<dyn ProviderStates>>,
    ) -> Result<Arc<Self>> {
        let Environment { clock, mut rng, thread_count } = environment;
        let (committer, receivers) = commit::Committer::new(store.is_shared(), thread_count);
        let engine = Arc::new(Self {
            id: rng.next_u64(),
            definitions: definitions::cache::Definitions::new(&config),
            eraser: maintenance::erase::Eraser::new(provider_states),
            limiter: admission::Limiter::default(),
            rate_limiter: rate_limits::RateLimiter::default(),
            usage_reported: tokio::sync::Notify::new(),
            policy: policy::Policy::default(),
            current_config: watch::Sender::new(Arc::new(LoadedConfig::new(config, 0)?)),
            clock: clock::Clock::new(clock),
            rng: Mutex::new(rng),
            db: Db::new(store).into(),
            committer,
            workers: dispatch::workers::WorkerRegistry::default(),
            step_notifier: notifier::Notifier::new(),
            end_notifier: notifier::Notifier::new(),
            previews: Arc::default(),
            scheduler: scheduler::Scheduler::default(),
            awaited_roots: (scope == ExecutionScope::Awaited).then(Mutex::default),
            has_background_tasks: AtomicBool::new(false),
            drain_token: CancellationToken::new(),
            stop_token: CancellationToken::new(),
            failure: OnceLock::new(),
        });
        match engine.db.check_format().await {
            // If the cluster is unavailable, the server still starts, and reports that it is not
            // serving.
            Err(Error::Unavailable(_))
                if scope == ExecutionScope::All && engine.db.store.is_shared() => {}
            result => result?,
        }
        engine.start_commit_shards(receivers);
        let watcher = engine.clone();
        engine.spawn(async move {
            watcher.stop_with_failure(watcher.db.newer_format_error.wait().await.clone())
        });
        Ok(engine)
    }

    /// Cleans up after earlier processes, and then starts the background tasks. A server calls it
    /// again if a later stage of its start fails, which starts no second set of tasks.
    pub async fn start_background_tasks(self: &Arc<Self>) -> Result<()> {
        self.db.check_format().await?;
        self.check_tenant_references(&self.config()).await?;
        self.store_configured_resources().await?;
        self.expire_stale_leases().await?;
        self.prune_commit_ids().await?;
        self.exchange_with_peers(false).await?;
        if self.has_background_tasks.swap(true, SeqCst) {
            return Ok(());
        }
        self.start_scheduler();
        self.start_policy_poll();
        self.start_rate_limiter();
        self.start_usage_aggregator();
        if self.awaited_roots.is_none() {
            self.start_eraser();
        }
        Ok(())
    }

    /// Stops accepting work, and closes streams so that their clients reconnect to another server.
    pub fn begin_drain(&self) {
        self.drain_token.cancel();
    }

    /// Stops every task immediately, as a crash would.
    pub fn stop(&self) {
        self.drain_token.cancel();
        self.stop_token.cancel();
    }

    /// Whether requests should be sent here.
    pub fn is_serving(&self) -> bool {
        !self.drain_token.is_cancelled() && self.db.is_reachable()
    }

    pub fn now(&self) -> Millis {
        self.clock.now()
    }

    fn generate_random_u64(&self) -> u64 {
        self.rng.lock().next_u64()
    }

    /// Generates an id for an entity whose caller supplied none.
    fn generate_id(&self) -> String {
        format!("{:016x}{:08x}", self.generate_random_u64(), self.generate_random_u64() as u32)
    }

    /// Returns `id`, or a generated one if it is empty.
    fn ensure_id(&self, id: &str) -> String {
        if id.is_empty() { self.generate_id() } else { id.into() }
    }

    /// Runs `future`, and fails with `Unavailable` if the server starts draining first.
    async fn run_until_drain<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        run_until_cancelled(&self.drain_token, future)
            .await
            .unwrap_or_else(|| Err(build_shutdown_error()))
    }

    fn should_execute(&self, tenant: &str, root: &str) -> bool {
        self.awaited_roots
            .as_ref()
            .is_none_or(|roots| roots.lock().contains(&RunKey::new(tenant, root)))
    }

    fn add_awaited_root(&self, root: RunKey) {
        if self.awaited_roots.as_ref().is_some_and(|roots| roots.lock().insert(root)) {
            self.scheduler.schedule_poll(0);
            self.workers.notify_dispatchers();
        }
    }
}

fn build_shutdown_error() -> Error {
    Error::Unavailable("the server is shutting down".into())
}

/// Runs `future` until `token` is cancelled. Cancellation takes priority if both are ready.
async fn run_until_cancelled<T>(
    token: &CancellationToken,
    future: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        () = token.cancelled() => None,
        value = future => Some(value),
    }
}
