//! A deterministic simulation of a cluster: the production engine, on one thread and in virtual
//! time, with a store, a network, workers and clients whose faults are all derived from one seed.
//!
//! [`run_seed`] runs a mixed workload. [`assert_unaffected`] runs a custom [`Scenario`].

mod checks;
mod clients;
mod control;
mod conversations;
mod copies;
mod environment;
mod erasure;
mod faults;
mod guards;
mod history;
pub mod limits;
mod memory;
mod network;
mod observer;
pub mod scenario;
mod schedules;
mod servers;
mod sessions;
mod steps;
mod store;
mod tasks;
mod workers;
mod workload;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fmt,
    ops::Range,
    panic,
    rc::Rc,
    sync::{Arc, Once},
};

use anyhow::{Result, bail};
use rand::{SeedableRng, rngs::StdRng};
use runlog_config::Config;
use tokio::task::{LocalSet, spawn_local};

use self::{
    environment::{Environment, Millis},
    history::History,
    observer::Observer,
    servers::Server,
    store::Database,
    workers::Worker,
};
pub use self::{
    faults::FaultConfig,
    observer::{RecordedRun, RecordedRuns},
    scenario::Scenario,
};

/// How long after the faults stop everything must have ended. Backoffs reach a minute.
const RECOVERY_TIMEOUT_MS: Millis = 300_000;
const POLL_INTERVAL_MS: Millis = 1_000;

thread_local! {
    /// The runtime catches a task's panic, and would let the simulation pass without that task.
    static PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// The result of a simulation.
pub struct Report {
    pub seed: u64,
    /// Every run and its log, or the guarantee that was violated.
    pub result: Result<RecordedRuns>,
    /// The number of previews that watchers received.
    pub preview_count: usize,
    pub has_erasure: bool,
    /// Empty unless tracing was enabled.
    pub trace: Vec<String>,
}

/// For a seed of [`run_seed`]: the result, and after a failure the command that reproduces it.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, result, .. } = self;
        match result {
            Ok(records) => write!(f, "seed {seed} passed, with {} runs", records.len()),
            Err(error) => write!(
                f,
                "seed {seed} failed: {error:#}\n  \
                 repeat it with: cargo run --bin simulate -- --seeds {seed} --trace"
            ),
        }
    }
}

/// Runs the workload and the faults that `seed` picks.
pub fn run_seed(seed: u64, is_traced: bool) -> Report {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut scenario = limits::add_random_limits(workload::generate_mixed_scenario(rng), rng);
    let faults = FaultConfig::random(rng);
    workload::add_optional_features(&mut scenario, rng);
    run_simulation(Rc::new(scenario), faults, seed, is_traced)
}

/// Asserts that each run which `scenario` starts has the same outcome under the faults of every
/// seed in `seeds` as without faults, and that every guarantee holds. Returns the runs without
/// faults.
pub fn assert_unaffected(scenario: Scenario, seeds: Range<u64>) -> RecordedRuns {
    let scenario = Rc::new(scenario);
    let run = |faults, seed| {
        let Report { result, .. } = run_simulation(scenario.clone(), faults, seed, false);
        result.unwrap_or_else(|error| panic!("seed {seed} failed: {error:#}"))
    };
    let baseline = run(FaultConfig::default(), 0);
    for seed in seeds {
        let with_faults = run(FaultConfig::random(&mut StdRng::seed_from_u64(seed)), seed);
        for job in &scenario.jobs {
            let run_key = (job.tenant.to_owned(), job.start_request.run_id.clone());
            let (with_faults, baseline) =
                (&with_faults[&run_key].run.outcome, &baseline[&run_key].run.outcome);
            assert_eq!(
                with_faults, baseline,
                "the faults of seed {seed} changed how {run_key:?} ends"
            );
        }
    }
    baseline
}

pub fn run_simulation(
    scenario: Rc<Scenario>,
    faults: FaultConfig,
    seed: u64,
    is_traced: bool,
) -> Report {
    static INSTALL_PANIC_HOOK: Once = Once::new();
    INSTALL_PANIC_HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PANIC.set(Some(info.to_string()));
            previous_hook(info);
        }));
    });
    PANIC.take();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime =
        runtime.enable_time().start_paused(true).build().expect("the runtime can be built");
    LocalSet::new().block_on(&runtime, async {
        let environment =
            Arc::new(Environment::new(StdRng::seed_from_u64(!seed), faults, is_traced));
        environment.log_trace(format_args!("{:?}", environment.faults));
        let (mut preview_count, has_erasure) = (0, scenario.erasure.is_some());
        let result = async {
            let sim = Rc::new(Simulation::new(environment.clone(), scenario)?);
            let records = sim.clone().run().await?;
            preview_count = sim.history.borrow().count_previews();
            Ok(records)
        };
        let result = result.await;
        Report { seed, result, preview_count, has_erasure, trace: environment.take_trace() }
    })
}

struct Simulation {
    environment: Arc<Environment>,
    scenario: Rc<Scenario>,
    /// The configuration that the next server starts with.
    config: RefCell<Arc<Config>>,
    database: Arc<Database>,
    observer: Observer,
    servers: Vec<Server>,
    workers: Vec<Worker>,
    history: RefCell<History>,
    unfinished_job_count: Cell<usize>,
}

impl Simulation {
    fn new(environment: Arc<Environment>, scenario: Rc<Scenario>) -> Result<Self> {
        let database = Database::new(environment.clone());
        let servers = if environment.faults.embedded { 1 } else { 3 };
        let create_worker = |tenant, index| Worker {
            name: format!("{tenant}{index}"),
            tenant,
            process: RefCell::default(),
        };
        let workers = scenario
            .list_tenants()
            .into_iter()
            .flat_map(|tenant| [create_worker(tenant, 0), create_worker(tenant, 1)]);
        Ok(Self {
            observer: Observer::new(&environment, &database, scenario.config.clone())?,
            servers: (0..servers).map(|index| Server::new(&environment, index)).collect(),
            workers: workers.collect(),
            history: RefCell::default(),
            config: scenario.config.clone().into(),
            unfinished_job_count: scenario.jobs.len().into(),
            environment,
            scenario,
            database,
        })
    }

    /// Spawns `task`. Its failure fails the simulation.
    fn spawn_task(self: &Rc<Self>, task: impl AsyncFnOnce(Rc<Self>) -> Result<()> + 'static) {
        let sim = self.clone();
        spawn_local(async move {
            if let Err(error) = task(sim.clone()).await {
                sim.environment.record_violation(format_args!("{error:#}"));
            }
        });
    }

    async fn run(self: Rc<Self>) -> Result<RecordedRuns> {
        self.set_up().await?;
        self.spawn_task(async |sim| {
            sim.run_fault_phase().await;
            Ok(())
        });
        self.spawn_task(async |sim| match &sim.scenario.policy_change {
            Some(change) => sim.change_policy(change).await,
            None => Ok(()),
        });
        for index in 0..self.scenario.jobs.len() {
            self.spawn_task(async move |sim| {
                sim.run_job(&sim.scenario.jobs[index]).await?;
                sim.unfinished_job_count.update(|jobs| jobs - 1);
                Ok(())
            });
        }
        if let Some(erasure) = self.scenario.erasure {
            self.unfinished_job_count.update(|jobs| jobs + 1);
            self.spawn_task(async move |sim| {
                sim.run_erasure(erasure).await?;
                sim.unfinished_job_count.update(|jobs| jobs - 1);
                Ok(())
            });
        }
        // A step is atomic, so the store is consistent at any instant.
        self.environment.sleep_random(0..faults::FAULT_PHASE_MS / 2).await;
        self.observer.verify_store()?;

        self.wait_until(|| self.find_unfinished_work()).await?;
        let tenants = self.scenario.list_tenants();
        let last_records = Cell::default();
        self.wait_until(|| {
            let records = self.observer.read_records(&tenants)?;
            let blocker =
                self.find_unread_events(&records).or_else(|| memory::find_pending_write(&records));
            last_records.set(records);
            Ok(blocker)
        })
        .await?;
        let records = last_records.take();
        self.check_guarantees(&records)?;
        self.check_limits(&records).await?;
        Ok(records)
    }

    /// Starts the cluster, and waits until agents, tools, groups and subscriptions are stored.
    async fn set_up(self: &Rc<Self>) -> Result<()> {
        for index in 0..self.servers.len() {
            self.spawn_task(async move |sim| {
                sim.supervise_server(&sim.servers[index]).await;
                Ok(())
            });
        }
        for index in 0..self.workers.len() {
            self.spawn_task(async move |sim| sim.supervise_worker(&sim.workers[index]).await);
        }
        let tenants = self.scenario.list_tenants();
        for &tenant in &tenants {
            self.put_agents(tenant).await?;
            self.spawn_task(async move |sim| sim.consume_subscription(tenant).await);
            self.spawn_task(async move |sim| sim.retry_parked(tenant).await);
        }
        let readiness = self.wait_until(|| {
            let History { subscription_events, connected_intervals, .. } = &*self.history.borrow();
            let is_ready = subscription_events.len() == tenants.len()
                && connected_intervals.len() == self.workers.len();
            Ok((!is_ready).then(|| "a worker or a subscriber has not connected".into()))
        });
        readiness.await
    }

    /// Waits until `blocker` returns `None`. Fails on a violation, a panic or the recovery timeout.
    async fn wait_until(&self, blocker: impl Fn() -> Result<Option<String>>) -> Result<()> {
        loop {
            if let Some(violation) = PANIC.take().or_else(|| self.environment.get_violation()) {
                bail!(violation);
            }
            match blocker()? {
                None => return Ok(()),
                Some(blocker) if self.has_recovery_timed_out() => {
                    self.observer.verify_store()?;
                    bail!("long after the faults stopped, {blocker}");
                }
                Some(_) => {
                    self.environment.sleep_until(self.environment.now() + POLL_INTERVAL_MS).await
                }
            }
        }
    }

    fn has_recovery_timed_out(&self) -> bool {
        let overdue_ms =
            self.environment.now().saturating_sub(faults::FAULT_PHASE_MS + RECOVERY_TIMEOUT_MS);
        overdue_ms > 0 && overdue_ms > self.calculate_token_wait_ms()
    }

    fn find_unfinished_work(&self) -> Result<Option<String>> {
        for tenant in self.scenario.list_tenants() {
            if let Some(run) = self.observer.list_runs(tenant, "running")?.pop() {
                return Ok(Some(format!("{tenant}/{} has not ended", run.run_id)));
            }
            if let Some(group) =
                self.observer.list_groups(tenant)?.iter().find(|group| group.backlog > 0)
            {
                return Ok(Some(format!("{tenant} has a backlog: {group:?}")));
            }
        }
        if self.unfinished_job_count.get() > 0 {
            return Ok(Some("a client still waits".into()));
        }
        Ok(self.find_unfired_tick()?.or_else(|| self.find_erased_user()))
    }

    fn find_unread_events(&self, records: &RecordedRuns) -> Option<String> {
        let history = self.history.borrow();
        let read_events = history.subscription_events.values().flatten();
        let read_positions: BTreeSet<_> =
            read_events.map(|event| (&event.tenant, &event.run_id, event.seq)).collect();
        records
            .values()
            .filter_map(|record| checks::filter_subscribed_events(record).last())
            .find(|event| !read_positions.contains(&(&event.tenant, &event.run_id, event.seq)))
            .map(|event| format!("the subscriber of {} lacks {}", event.tenant, event.id))
    }
}
