//! The kernel's host for one transaction: reserves worker slots and performs effects.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use runlog_common::{
    Millis,
    cost::{self, Nanos},
    error::{Error, Result},
};
use runlog_config::guards::{Analysis, AnalysisRequest};
use runlog_kernel::{
    ApplyResult, Effect, Host, ReadOnlyHost, SlotRequest, SlotReservation,
    state::{
        TransactionBuffer,
        call::{ClockId, hash_root_id},
        keys::RunKey,
        run_record::RunRecord,
    },
};

use super::{
    Job,
    analysis::Analyzer,
    offload::{BatchCost, SlowTree},
};
use crate::{
    Engine, dispatch::workers::Slot, rate_limits::RateTarget, read_only_host::EngineHost,
    supervision::describe_panic, telemetry,
};

/// A batch accepts no more commands once it has written this many bytes.
pub const MAX_BATCH_BYTES: usize = 512 << 10;
/// This job is applied even if the batch is full. Otherwise a command that needs many reads would be
/// displaced from every batch of a busy shard.
pub const OLDEST_JOB_INDEX: usize = 0;

/// The result of applying a command.
pub enum Outcome {
    Applied(ApplyResult),
    /// Compute these analyses outside the shard, and apply the command again.
    NeedsAnalyses(Vec<AnalysisRequest>),
    /// The command's run is in this tree, which belongs to another shard.
    WrongShard(u32),
    /// Apply the command in the slow shard.
    Offloaded(Arc<SlowTree>),
}

/// The commands of one transaction and their outcomes.
pub struct Batch {
    engine: Arc<Engine>,
    read_only_host: EngineHost<Arc<Engine>>,
    /// Keys are derived from times and random numbers. A command must get the same values on every
    /// attempt, or each attempt would have cache misses on new keys.
    now: Millis,
    clock_offset_ms: i64,
    seed: [u8; 32],
    /// The index of the command being applied, and its lazily created RNG.
    current_command: (usize, Option<StdRng>),
    /// Each command's index in the shard's jobs, and its outcome.
    pub outcomes: Vec<(usize, Result<Outcome>)>,
    /// The reserved worker slots, by slot index.
    slots: Vec<Option<Slot>>,
    analyzer: Analyzer,
    cost: BatchCost,
}

impl Batch {
    pub fn new(engine: Arc<Engine>) -> Self {
        let (now, clock_offset_ms) = engine.clock.read_with_offset();
        let seed = engine.rng.lock().random();
        let (outcomes, slots, analyzer, cost) = Default::default();
        Self {
            read_only_host: EngineHost::new(engine.clone()),
            engine,
            now,
            clock_offset_ms,
            seed,
            current_command: (0, None),
            outcomes,
            slots,
            analyzer,
            cost,
        }
    }

    pub fn is_full(&self, buffer: &TransactionBuffer) -> bool {
        buffer.accepted_bytes() >= MAX_BATCH_BYTES || self.cost.is_at_limit()
    }

    /// Applies the `jobs` at `pending_indexes`. Returns the indexes of those that need more keys
    /// fetched.
    pub fn apply_round(
        &mut self,
        buffer: &mut TransactionBuffer,
        jobs: &VecDeque<Job>,
        pending_indexes: Vec<usize>,
    ) -> Vec<usize> {
        self.analyzer = Analyzer::default();
        let mut deferred_indexes: Vec<usize> = Vec::new();
        for index in pending_indexes {
            let command = &jobs[index].command;
            // The commands of one run keep their order.
            let is_blocked = deferred_indexes.iter().any(|earlier_index| {
                jobs[*earlier_index].command.get_run_key() == command.get_run_key()
            });
            if is_blocked || (index != OLDEST_JOB_INDEX && self.is_full(buffer)) {
                deferred_indexes.push(index);
                continue;
            }
            self.current_command = (index, None);
            let initial_slot_count = self.slots.len();
            let result = buffer.try_run(|buffer| {
                let outcome = self.apply_job(buffer, &jobs[index])?;
                if !matches!(outcome, Outcome::Applied(ApplyResult::Done(..))) {
                    buffer.discard_writes();
                }
                Ok(outcome)
            });
            if !matches!(result, Some(Ok(Outcome::Applied(ApplyResult::Done(..))))) {
                self.slots.truncate(initial_slot_count);
            }
            match result {
                Some(result) => self.outcomes.push((index, result)),
                None => deferred_indexes.push(index),
            }
        }
        deferred_indexes
    }

    fn apply_job(&mut self, buffer: &mut TransactionBuffer, job: &Job) -> Result<Outcome> {
        if job.slow_tree.is_some() {
            return self.apply_command(buffer, job, Nanos::MAX).0;
        }
        let tree = match job.tree {
            Some(tree) => tree,
            None => {
                let run = job.command.get_tree_member();
                RunRecord::inspect(buffer, &run, |record| hash_root_id(record.get_root_id(&run)))?
                    .unwrap_or_else(|| hash_root_id(&run.id))
            }
        };
        let committer = &self.engine.committer;
        if committer.select_shard(tree) != committer.select_shard(job.get_assumed_tree()) {
            return Ok(Outcome::WrongShard(tree));
        }
        if let Some(slow_tree) = self.engine.committer.slow_trees.find(tree) {
            return Ok(Outcome::Offloaded(slow_tree));
        }
        if let Some(quota) = self.cost.get_quota(&job.command)
            && let (outcome, spent_nanos) = self.apply_command(buffer, job, quota)
            && spent_nanos <= quota
        {
            return outcome;
        }
        Ok(Outcome::Offloaded(self.engine.committer.slow_trees.insert(tree)))
    }

    /// Also returns the metered cost. If that is above `quota`, the outcome is not valid.
    fn apply_command(
        &mut self,
        buffer: &mut TransactionBuffer,
        job: &Job,
        quota: Nanos,
    ) -> (Result<Outcome>, Nanos) {
        let (outcome, spent_nanos) = cost::run_with_quota(quota, || self.run_kernel(buffer, job));
        self.cost.add_command(&job.command, spent_nanos.min(quota), buffer.has_missed());
        (outcome, spent_nanos)
    }

    fn run_kernel(&mut self, buffer: &mut TransactionBuffer, job: &Job) -> Result<Outcome> {
        self.analyzer.precomputed_analyses.clone_from(&job.analyses);
        // The kernel is pure, so its panic damages nothing else. If it stopped the server, one bad
        // run would stop every server that retried its command.
        let now = self.now;
        let result = catch_unwind(AssertUnwindSafe(|| {
            runlog_kernel::apply_command(buffer, self, now, &job.command)
        }));
        if !self.analyzer.deferred_requests.is_empty() {
            return Ok(Outcome::NeedsAnalyses(std::mem::take(
                &mut self.analyzer.deferred_requests,
            )));
        }
        let result = result.map_err(|payload| {
            Error::Corrupt(format!("the kernel panicked: {}", describe_panic(&*payload)))
        });
        result?.map(Outcome::Applied)
    }

    pub fn perform_effect(&mut self, effect: Effect) {
        let workers = &self.engine.workers;
        match effect {
            Effect::PushTask { slot_index, token, task } => {
                if let Some(slot) = self.slots[slot_index].take() {
                    slot.assign_task(token, task);
                }
            }
            Effect::ResendTask { worker_id, session, token, task } => {
                if let Some(worker) = workers.find_session(&worker_id, session) {
                    worker.acquire_extra_slot().assign_task(token, task);
                }
            }
            Effect::RevokeLease { worker_id, secret } => workers.revoke_lease(&worker_id, secret),
            Effect::ReleaseAlgorithm { worker_id, incarnation } => {
                workers.report_ended_run(&worker_id, incarnation);
            }
            Effect::EvictSession { worker_id, session } => {
                if let Some(worker) = workers.find_session(&worker_id, session) {
                    worker
                        .outbox
                        .fail(Error::Unavailable("this worker has a newer connection".into()));
                }
            }
            Effect::EventsAppended(run, step) => self.engine.step_notifier.publish(&run, step),
            Effect::RunEnded(run, outcome) => self.engine.end_notifier.publish(&run, outcome),
            Effect::SchedulePoll(due_at) => self.engine.scheduler.schedule_poll(due_at),
            Effect::UpdateRate { queue, model, tenant, feedback } => {
                let target = RateTarget { queue: &queue, model: &model, tenant: &tenant };
                self.engine.apply_rate_feedback(target, feedback);
            }
            Effect::UsageReported => self.engine.usage_reported.notify_one(),
            Effect::Telemetry(event) => telemetry::record_event(event),
        }
    }
}

impl Host for Batch {
    fn as_read_only(&self) -> &dyn ReadOnlyHost {
        &self.read_only_host
    }

    fn server_id(&self) -> u64 {
        self.engine.id
    }

    fn get_clock_id(&self) -> ClockId {
        ClockId { server_id: self.engine.id, offset_ms: self.clock_offset_ms }
    }

    fn generate_random(&mut self) -> u64 {
        let (index, rng) = &mut self.current_command;
        self.seed[..8].copy_from_slice(&(*index as u64).to_le_bytes());
        rng.get_or_insert_with(|| StdRng::from_seed(self.seed)).next_u64()
    }

    fn reserve_slot(&mut self, request: &SlotRequest) -> Option<SlotReservation> {
        if self.engine.drain_token.is_cancelled()
            || !self.engine.should_execute(request.tenant, request.root)
        {
            return None;
        }
        let slot = self.engine.workers.reserve_slot(request)?;
        let reservation = slot.to_reservation(self.slots.len());
        self.slots.push(Some(slot));
        Some(reservation)
    }

    fn analyze_text(&mut self, request: AnalysisRequest) -> Option<Arc<Analysis>> {
        self.analyzer.analyze(request)
    }

    fn is_watched(&self, run: &RunKey) -> bool {
        self.engine.step_notifier.is_watched(run)
    }

    fn is_awaited(&self, run: &RunKey) -> bool {
        self.engine.end_notifier.is_watched(run)
    }

    fn is_rate_limited(&self, queue: &str, model: &str, tenant: &str) -> bool {
        let target = RateTarget { queue, model, tenant };
        self.engine.rate_limiter.is_limited(self.read_only_host.get_config(), target)
    }

    fn is_connected(&self, worker_id: &str) -> bool {
        self.engine.workers.is_connected(worker_id)
    }
}
