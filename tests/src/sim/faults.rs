//! Fault injection. Each seed enables only some kinds of fault, so that no kind masks another's
//! effects.

use std::sync::atomic::Ordering::Relaxed;

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use super::{Simulation, environment::Millis};

/// How long faults are injected for.
pub const FAULT_PHASE_MS: Millis = 15_000;

/// The default is no faults. Each `f64` is a probability per operation.
#[derive(Clone, Debug, Default)]
pub struct FaultConfig {
    /// A read or a commit is rejected, as after a conflict or in a transaction that is too old.
    pub conflict_rate: f64,
    /// A commit's result is unknown. It has been applied, never will be, or may be later.
    pub unknown_commit_rate: f64,
    /// The store responds slowly, or a watch fires late or spuriously.
    pub delay_rate: f64,
    /// A message is late, or is lost along with its connection.
    pub network_fault_rate: f64,
    /// A model call or a group's handler fails with a retryable error.
    pub task_failure_rate: f64,
    /// The maximum skew of a server's clock, in either direction.
    pub skew_ms: Millis,
    pub enabled_faults: Vec<Fault>,
    /// One server on a store that behaves as the embedded one does, instead of three.
    pub embedded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// No server can reach the store, and afterwards every open transaction is too old.
    Outage,
    /// One server cannot reach the store.
    Partition,
    CrashServer,
    DrainServer,
    FreezeServer,
    JumpClock,
    CrashWorker,
    DrainWorker,
    FreezeWorker,
}

impl FaultConfig {
    pub fn random(rng: &mut StdRng) -> Self {
        use Fault::*;
        let mut choose_rate = |max_rate: f64| {
            *[0.0, max_rate / 5.0, max_rate].choose(rng).expect("the array is not empty")
        };
        let mut faults = Self {
            conflict_rate: choose_rate(0.15),
            unknown_commit_rate: choose_rate(0.25),
            delay_rate: choose_rate(0.05),
            network_fault_rate: choose_rate(0.05),
            task_failure_rate: choose_rate(0.3),
            skew_ms: *[0, 0, 300, 5_000].choose(rng).expect("the array is not empty"),
            enabled_faults: vec![
                Outage,
                Partition,
                CrashServer,
                DrainServer,
                FreezeServer,
                JumpClock,
            ],
            embedded: rng.random_ratio(1, 8),
        };
        faults.enabled_faults.extend([CrashWorker, DrainWorker, FreezeWorker]);
        let enable_probability = rng.random_range(0.1..0.9);
        faults.enabled_faults.retain(|_| rng.random_bool(enable_probability));
        faults
    }

    /// Whether only store faults are enabled. They must not make a worker lose a lease of several
    /// seconds.
    pub fn has_only_store_faults(&self) -> bool {
        let preserves_leases = |fault: &Fault| matches!(fault, Fault::Outage | Fault::JumpClock);
        self.network_fault_rate == 0.0
            && self.skew_ms == 0
            && self.enabled_faults.iter().all(preserves_leases)
    }
}

impl Simulation {
    pub(super) async fn run_fault_phase(&self) {
        let environment = &self.environment;
        environment.is_injecting_faults.store(true, Relaxed);
        let ends_at = environment.now() + FAULT_PHASE_MS;
        while environment.now() < ends_at {
            environment.sleep_random(1..2_500).await;
            if !environment.faults.enabled_faults.is_empty() {
                self.inject_fault(*environment.choose_random(&environment.faults.enabled_faults));
            }
        }
        environment.is_injecting_faults.store(false, Relaxed);
        // Clocks that differ by more than a lease expire every lease, so no run could end.
        self.servers.iter().for_each(|server| server.reset_clock());
        environment.log_trace(format_args!("the faults stop"));
    }

    fn inject_fault(&self, fault: Fault) {
        let environment = &self.environment;
        let (server, worker) =
            (environment.choose_random(&self.servers), environment.choose_random(&self.workers));
        // Some are shorter than any timeout, and some longer than all of them.
        let end_time = environment.now()
            + environment.random_range(1..*environment.choose_random(&[500, 4_000, 14_000]));
        let (server_process, worker_process) = (server.process.borrow(), worker.process.borrow());
        environment.log_trace(format_args!(
            "{fault:?} ({} or {}, until {end_time})",
            server.name, worker.name
        ));
        match fault {
            Fault::Outage => self.database.fail_until(end_time),
            Fault::Partition => drop(server_process.partitioned_until.fetch_max(end_time, Relaxed)),
            Fault::CrashServer => server_process.kill_token.cancel(),
            Fault::DrainServer => server_process.drain_token.cancel(),
            Fault::FreezeServer => drop(server_process.frozen_until.fetch_max(end_time, Relaxed)),
            Fault::JumpClock => server.randomize_clock_skew(environment),
            Fault::CrashWorker => worker_process.kill_token.cancel(),
            Fault::DrainWorker => worker_process.drain_token.cancel(),
            Fault::FreezeWorker => drop(worker_process.frozen_until.fetch_max(end_time, Relaxed)),
        }
    }
}
