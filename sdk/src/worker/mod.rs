//! Workers: processes that serve tools, model providers and consumer groups.
//!
//! A worker has two parts. `session` and `leases` implement the protocol, on a dedicated thread.
//! `execute` runs each task on the user's runtime, and returns results through `reports`.

mod cache;
mod deltas;
mod execute;
mod failure;
mod guard;
mod handlers;
mod history;
mod leases;
mod memory;
mod reports;
mod session;
mod tool_lists;
mod transcript;

use std::{io, sync::Arc, thread, time::Duration};

use futures::future::BoxFuture;
use tokio::{
    runtime::{self, Handle},
    sync::{oneshot, watch},
};
use tokio_util::task::TaskTracker;

use self::{
    cache::TranscriptCache,
    execute::{Executor, Handlers},
    session::Session,
};
pub use self::{
    deltas::DeltaSink,
    failure::Failure,
    guard::Guard,
    handlers::{Group, ModelCall, Provider, TaskContext, Tool, Validator},
    memory::{MemoryCall, MemoryStore},
    transcript::assemble_request,
};
pub(crate) use self::{
    execute::convert_panic, failure::RaisedError, handlers::Delivery, transcript::log_read_failure,
};
use crate::{
    Client, Code, Error, Result,
    algorithm::{self, InstanceCache},
    client::generate_random_id,
    v1,
};

/// Within the 30 seconds that Kubernetes allows by default.
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(25);
const DEFAULT_DELTA_WINDOW: Duration = Duration::from_millis(35);
const DEFAULT_CACHE_BYTES: usize = 64 << 20;
const DEFAULT_CACHED_RUNS: usize = 10_000;
/// How long a drain waits for aborted tasks to be dropped. A task that blocks its thread is never
/// dropped.
const TASK_DROP_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves tasks. The SDK handles heartbeats, reconnection, fencing and draining.
///
/// ```no_run
/// use runlog_sdk::{Client, Group, Worker};
///
/// # async fn example() -> runlog_sdk::Result<()> {
/// let audit = Group::new("acme.audit", ["aaa.run.completed"], |event, _| async move {
///     println!("{} ended: {}", event.run_id, event.data);
///     Ok(Vec::new())
/// });
/// Worker::new(Client::connect("http://127.0.0.1:7470")?).name("audit").group(audit).run().await
/// # }
/// ```
#[must_use = "a worker serves nothing until it is started"]
pub struct Worker {
    client: Client,
    hello: v1::Hello,
    handlers: Handlers,
    cache_bytes: usize,
    cached_runs: usize,
    is_replay_forced: bool,
    is_memory_limited: bool,
    has_session_thread: bool,
    delta_window: Duration,
    agents: Vec<String>,
}

impl Worker {
    pub fn new(client: Client) -> Self {
        let hello = v1::Hello {
            worker_id: generate_random_id(),
            caches_tool_lists: true,
            ..Default::default()
        };
        Self {
            // A server in this runtime stalls with it, so a thread could not keep a lease alive.
            has_session_thread: client.route.get_work_channel().is_none(),
            client,
            hello,
            handlers: Handlers::default(),
            cache_bytes: DEFAULT_CACHE_BYTES,
            cached_runs: DEFAULT_CACHED_RUNS,
            is_replay_forced: false,
            is_memory_limited: false,
            delta_window: DEFAULT_DELTA_WINDOW,
            agents: Vec::new(),
        }
    }

    /// Makes its tasks share the payload memory of the server in this process.
    #[doc(hidden)]
    pub fn limit_payload_memory(self) -> Self {
        Self { is_memory_limited: true, ..self }
    }

    /// For a runtime that runs no user code, and so never blocks. It saves each task two handoffs
    /// between threads.
    #[cfg(feature = "binding")]
    pub(crate) fn without_session_thread(self) -> Self {
        Self { has_session_thread: false, ..self }
    }

    /// How long a fragment of a streaming reply may wait for later ones, to be sent with them. The
    /// default is 35 ms. A shorter window costs the server more.
    pub fn delta_window(self, window: Duration) -> Self {
        Self { delta_window: window.min(runlog_proto::limits::KEEP_ALIVE), ..self }
    }

    /// A display name, which is logged with each tool attempt. Workers may share one.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.hello.name = name.into();
        self
    }

    /// The maximum number of concurrent tasks. The default is 256.
    pub fn capacity(mut self, max_tasks: u32) -> Self {
        self.hello.capacity = max_tasks;
        self
    }

    /// The size of the cache for transcripts between model calls. The default is 64 MiB.
    pub fn transcript_cache_bytes(mut self, bytes: usize) -> Self {
        self.cache_bytes = bytes;
        self
    }

    /// How many runs of its [algorithms](crate::algorithm) to cache between events. The default is
    /// 10,000. With 0, each event is preceded by a replay.
    pub fn cached_runs(mut self, run_count: usize) -> Self {
        self.cached_runs = run_count;
        self
    }

    /// Replays a run before each of its events, so that a test finds code that is not
    /// deterministic. Unlike `cached_runs(0)`, it keeps the instance until that event, so a
    /// [foreign](Group::foreign) function can still make a request after it has reported idle.
    pub fn force_replay(self, is_replay_forced: bool) -> Self {
        Self { is_replay_forced, ..self }
    }

    pub fn tool(mut self, Tool { declaration, handler }: Tool) -> Self {
        self.handlers.tools.get_mut().insert(declaration.name.clone(), handler);
        self.hello.tools.push(declaration);
        self
    }

    pub fn provider(mut self, Provider { declaration, handler }: Provider) -> Self {
        self.handlers.providers.insert(declaration.name.clone(), handler);
        self.hello.providers.push(declaration);
        self
    }

    pub fn validator(mut self, Validator { declaration, handler }: Validator) -> Self {
        self.handlers.validators.insert(declaration.name.clone(), handler);
        self.hello.validators.push(declaration);
        self
    }

    pub fn guard(mut self, Guard { declaration, handler }: Guard) -> Self {
        self.handlers.guards.insert(declaration.name.clone(), handler);
        self.hello.guards.push(declaration);
        self
    }

    pub fn memory(mut self, MemoryStore { declaration, handler }: MemoryStore) -> Self {
        (self.hello.memory, self.handlers.memory) = (Some(declaration), Some(handler));
        self
    }

    pub fn group(mut self, Group { declaration, handler, code }: Group) -> Self {
        self.handlers.algorithms.extend(code);
        self.handlers.groups.insert(declaration.name.clone(), handler);
        self.hello.groups.push(declaration);
        self
    }

    /// The durable functions and algorithms among its groups, for a replay.
    pub fn algorithms(&self) -> &[algorithm::Code] {
        &self.handlers.algorithms
    }

    /// An agent's definition, as YAML or JSON, which [`start`](Self::start) stores. Give an agent
    /// after those that it names. The client's token needs the scope `define`.
    pub fn agent(mut self, definition: impl Into<String>) -> Self {
        self.agents.push(definition.into());
        self
    }

    /// Connects, and returns once the server has stored the declarations. Tasks run on the caller's
    /// runtime. From then on the worker reconnects without a retry timeout.
    pub fn start(self) -> BoxFuture<'static, Result<WorkerHandle>> {
        // Otherwise each crate that awaits it would compile the whole worker again.
        Box::pin(self.start_session())
    }

    async fn start_session(self) -> Result<WorkerHandle> {
        let Self {
            client,
            hello,
            handlers,
            cache_bytes,
            cached_runs,
            is_replay_forced,
            is_memory_limited,
            has_session_thread,
            delta_window,
            agents,
        } = self;
        let declaration_count = hello.tools.len() + hello.providers.len() + hello.groups.len();
        if declaration_count
            != handlers.tools.read().len() + handlers.providers.len() + handlers.groups.len()
            || hello.validators.len() != handlers.validators.len()
            || hello.guards.len() != handlers.guards.len()
        {
            return Err(Error::invalid_argument(
                "two tools, providers, validators, guards or groups of the worker share a name",
            ));
        }
        let (ready_sender, ready_receiver) = oneshot::channel();
        let (grace_sender, drain_receiver) = watch::channel(None);
        let (result_sender, result_receiver) = watch::channel(None);
        let (tools, new_tools) = watch::channel(Vec::new());
        let handle =
            WorkerHandle { grace_sender, result_receiver, tools, tasks: TaskTracker::new() };
        let executor = Arc::new(Executor {
            client: client.clone(),
            handlers,
            transcripts: TranscriptCache::new(cache_bytes),
            instance_cache: Arc::new(InstanceCache::new(cached_runs, is_replay_forced)),
            runtime: Handle::current(),
            tasks: handle.tasks.clone(),
            reports: Default::default(),
            is_memory_limited,
            delta_window,
        });
        let session = Session::new(
            client.with_separate_connection(),
            hello,
            executor,
            ready_sender,
            new_tools,
        );
        let run_session = session.run(drain_receiver);
        if has_session_thread {
            let run_thread = move || {
                let runtime = runtime::Builder::new_current_thread().enable_all().build();
                let outcome = runtime
                    .map_err(convert_start_error)
                    .and_then(|runtime| runtime.block_on(run_session));
                result_sender.send_replace(Some(outcome));
            };
            thread::Builder::new()
                .name("runlog-worker".into())
                .spawn(run_thread)
                .map_err(convert_start_error)?;
        } else {
            tokio::spawn(async move { result_sender.send_replace(Some(run_session.await)) });
        }
        if ready_receiver.await.is_err() {
            handle.stopped().await?;
        }
        // After the declarations, since an agent may name this worker's validators.
        for definition in agents {
            client.put_agent(definition).await?;
        }
        Ok(handle)
    }

    /// Serves until SIGTERM or ctrl-c, and then drains for up to 25 seconds.
    pub async fn run(self) -> Result<()> {
        let worker = self.start().await?;
        let signal = shutdown_signal().map_err(convert_start_error)?;
        tokio::select! {
            () = signal => worker.drain(DEFAULT_GRACE_PERIOD).await,
            _ = worker.stopped() => {}
        }
        worker.stopped().await
    }
}

fn convert_start_error(error: io::Error) -> Error {
    Error::new(Code::Internal, format!("cannot start the worker: {error}"))
}

/// A running worker. Dropping this handle drains the worker with no grace period.
#[derive(Debug)]
#[must_use = "the worker stops when its handle is dropped"]
pub struct WorkerHandle {
    grace_sender: watch::Sender<Option<Duration>>,
    result_receiver: watch::Receiver<Option<Result<()>>>,
    tools: watch::Sender<Vec<Tool>>,
    tasks: TaskTracker,
}

impl WorkerHandle {
    /// Replaces the worker's tools. It reconnects to declare them, and its running tasks continue.
    /// If the server rejects the declarations, the worker [stops](Self::stopped).
    pub fn set_tools(&self, tools: impl IntoIterator<Item = Tool>) {
        self.tools.send_replace(tools.into_iter().collect());
    }

    /// Stops accepting tasks, and returns once the results of the running ones are submitted. Tasks
    /// that still run after `grace_period` are dropped and reported as abandoned. A second call
    /// can shorten the period.
    pub async fn drain(&self, grace_period: Duration) {
        self.grace_sender.send_replace(Some(grace_period));
        self.stopped().await.ok();
        self.tasks.close();
        tokio::time::timeout(TASK_DROP_TIMEOUT, self.tasks.wait()).await.ok();
    }

    /// Waits until the worker has drained, or a server has rejected its declarations.
    pub async fn stopped(&self) -> Result<()> {
        let outcome = self
            .result_receiver
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|result| result.clone());
        outcome.unwrap_or_else(|| Err(Error::new(Code::Internal, "the worker's session panicked")))
    }
}

/// Registers handlers for SIGTERM and ctrl-c, and returns a future that completes at the first
/// signal.
pub fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) =
        (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_close()?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
