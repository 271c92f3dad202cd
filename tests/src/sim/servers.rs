//! The servers: production engines that are killed, drained and restarted.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use runlog_common::error::Result;
use runlog_engine::{Engine, ExecutionScope};

use super::{
    Simulation,
    environment::{Environment, Millis, ProcessState},
};

/// The time of an unskewed clock when the simulation begins.
pub const EPOCH: Millis = 1_800_000_000_000;
const DRAIN_GRACE_MS: Millis = 3_000;

/// A server, which is restarted as a new process after each stop.
#[derive(Default)]
pub struct Server {
    pub name: String,
    pub process: RefCell<Arc<ProcessState>>,
    /// Set while the server is listening.
    pub engine: RefCell<Option<Arc<Engine>>>,
    /// The time of its clock when the simulation began, including its skew.
    epoch: Arc<AtomicU64>,
}

impl Server {
    pub fn new(environment: &Environment, index: usize) -> Self {
        let server = Self { name: format!("server {index}"), ..Self::default() };
        server.randomize_clock_skew(environment);
        server
    }

    pub fn reset_clock(&self) {
        self.epoch.store(EPOCH, Relaxed);
    }

    pub fn randomize_clock_skew(&self, environment: &Environment) {
        let skew = environment.faults.skew_ms;
        self.epoch.store(environment.random_range(EPOCH - skew..EPOCH + skew + 1), Relaxed);
    }
}

impl Simulation {
    pub(super) async fn supervise_server(&self, server: &Server) {
        loop {
            let process = server.process.borrow().clone();
            let mut opened_engine = None;
            let result = process
                .run_operation(
                    &self.environment,
                    self.run_server(server, &process, &mut opened_engine),
                )
                .await;
            self.environment.log_trace(format_args!("{} stops: {result:?}", server.name));
            process.kill_token.cancel();
            server.engine.take();
            opened_engine.inspect(|engine| engine.stop());
            self.environment
                .sleep_random(1..*self.environment.choose_random(&[100, 3_000, 12_000]))
                .await;
            let partitioned_until = process.partitioned_until.load(Relaxed).into();
            server
                .process
                .replace(Arc::new(ProcessState { partitioned_until, ..ProcessState::default() }));
        }
    }

    async fn run_server(
        &self,
        server: &Server,
        process: &Arc<ProcessState>,
        opened_engine: &mut Option<Arc<Engine>>,
    ) -> Result<()> {
        let (environment, epoch) = (self.environment.clone(), server.epoch.clone());
        let clock = Box::new(move || epoch.load(Relaxed) + environment.now());
        let engine_environment = runlog_engine::Environment {
            clock,
            rng: self.environment.create_rng(),
            thread_count: 2,
        };
        let store = self.database.connect(Some(process.clone()));
        let config = self.config.borrow().clone();
        let open_future =
            Engine::open(store, config, ExecutionScope::All, engine_environment, None);
        let engine = opened_engine.insert(open_future.await?);
        engine.start_background_tasks().await?;
        server.engine.replace(Some(engine.clone()));
        self.environment.log_trace(format_args!("{} listens", server.name));

        process.drain_token.cancelled().await;
        engine.begin_drain();
        let deadline = self.environment.now() + DRAIN_GRACE_MS;
        while engine.has_workers() && self.environment.now() < deadline {
            self.environment.sleep_random(50..100).await;
        }
        Ok(())
    }
}
