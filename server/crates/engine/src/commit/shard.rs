//! Applies all pending commands in one transaction, and replies and performs their effects only
//! after it commits. Never waits to fill a batch.

use std::{collections::VecDeque, iter, ops::Range, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use runlog_common::{
    error::Error,
    kv::{Key, StoreError, Write},
};
use runlog_kernel::{ApplyResult, state::keys};
use tokio::sync::{Mutex, MutexGuard, mpsc};

use super::{
    Job, QUEUE_CAPACITY,
    batch::{Batch, MAX_BATCH_BYTES, OLDEST_JOB_INDEX, Outcome},
    fair_queue::FairQueue,
    run_cache::RunCache,
    transaction::OpenTransaction,
};
use crate::{
    Engine,
    db::{RetryState, fetch_misses, run_cpu_bound},
    telemetry::metrics,
};

const MAX_BATCH_SIZE: usize = 256;
/// The commands of one run read sequentially. Over the network, a batch of them could exceed the
/// transaction timeout on every attempt, so those that remain after this many rounds go to the next
/// batch.
const MAX_READ_ROUNDS: usize = 32;
/// How long a shard chains transactions without requesting a new read version. That request is
/// where FoundationDB throttles clients that write too much.
const MAX_CHAIN_DURATION: Duration = Duration::from_millis(100);

pub struct CommitShard {
    engine: Arc<Engine>,
    receiver: mpsc::UnboundedReceiver<Job>,
    /// The jobs that did not fit in a batch when they were received.
    backlog: FairQueue<Job>,
    /// The jobs of the current batch.
    jobs: VecDeque<Job>,
    /// Each commit writes its id to this key, which resolves a commit with an unknown result.
    commit_id_key: Key,
    /// Keys that the last transaction read and the next will probably need.
    prefetch_keys: Vec<Key>,
    /// The transaction chained from the last commit.
    next_transaction: Option<OpenTransaction>,
    run_cache: RunCache,
    is_slow: bool,
}

impl CommitShard {
    pub fn new(
        engine: Arc<Engine>,
        receiver: mpsc::UnboundedReceiver<Job>,
        commit_id_key: Key,
        is_slow: bool,
    ) -> Self {
        Self {
            engine,
            receiver,
            backlog: FairQueue::default(),
            jobs: VecDeque::new(),
            commit_id_key,
            prefetch_keys: Vec::new(),
            next_transaction: None,
            run_cache: RunCache::default(),
            is_slow,
        }
    }

    pub async fn run(mut self) {
        while self.receive_jobs().await {
            let single_run_key =
                (self.jobs.len() == 1).then(|| self.jobs[0].command.get_run_key().record_key());
            if let Err(error) = self.commit_next_batch().await {
                let error = self.engine.db.record_failure(error);
                self.fail_pending_jobs(&error);
                self.jobs.clear();
            }
            while let Some(job) = self.jobs.pop_back() {
                self.backlog.push_front(job.get_tenant(), job);
            }
            if let Some(record_key) =
                single_run_key.filter(|_| self.backlog.is_empty() && self.receiver.is_empty())
            {
                self.prefetch_next_step(record_key).await;
            }
            // The embedded store may commit on this thread, so the replies must be sent before that.
            if !self.engine.db.store.is_shared() {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Waits for jobs, and adds as many as fit to the batch. Returns false if the channel is closed.
    async fn receive_jobs(&mut self) -> bool {
        let mut new_jobs = Vec::new();
        if self.backlog.is_empty() {
            if self.receiver.recv_many(&mut new_jobs, QUEUE_CAPACITY).await == 0 {
                return false;
            }
            let new_bytes: usize = new_jobs.iter().map(|job| job.command.estimate_bytes()).sum();
            if self.jobs.len() + new_jobs.len() <= MAX_BATCH_SIZE && new_bytes <= MAX_BATCH_BYTES {
                self.jobs.extend(new_jobs);
                return true;
            }
        }
        for job in new_jobs.into_iter().chain(iter::from_fn(|| self.receiver.try_recv().ok())) {
            self.backlog.push_back(job.get_tenant(), job);
        }
        let mut new_bytes = 0;
        while self.jobs.len() < MAX_BATCH_SIZE
            && new_bytes < MAX_BATCH_BYTES
            && let Some(job) = self.backlog.pop_front()
        {
            new_bytes += job.command.estimate_bytes();
            self.jobs.push_back(job);
        }
        true
    }

    /// Prefetches the keys for a run's next step while its worker executes the task.
    async fn prefetch_next_step(&mut self, record_key: Key) {
        let Some(transaction) = &mut self.next_transaction else { return };
        self.prefetch_keys.iter().for_each(|key| transaction.buffer.prefetch(key.clone()));
        if transaction.fetch_uncached_keys(&mut self.run_cache, vec![record_key]).await.is_err() {
            self.next_transaction = None;
        }
    }

    /// Fails all pending jobs with `error`, since each would otherwise wait for its own timeout.
    fn fail_pending_jobs(&mut self, error: &Error) {
        self.jobs.iter_mut().for_each(|job| job.finish(Err(error.clone())));
        while let Some(mut job) = self.backlog.pop_front().or_else(|| self.receiver.try_recv().ok())
        {
            job.finish(Err(error.clone()));
        }
    }

    async fn commit_next_batch(&mut self) -> Result<(), StoreError> {
        let mut retries = RetryState::new();
        loop {
            // Halve a batch that conflicts repeatedly, so that one contended run cannot block the
            // others.
            let limit = (MAX_BATCH_SIZE >> retries.retry_count.saturating_sub(1).min(8))
                .min(self.jobs.len());
            let start_time = std::time::Instant::now();
            // A shard that grows its batch can be granted the commit lock while it is still
            // computing.
            let can_grow = retries.retry_count == 0 && !self.is_slow;
            match self
                .try_commit_batch(limit, can_grow)
                .await
                .inspect_err(metrics::record_store_error)
            {
                Ok(Some(batch)) => {
                    metrics::record_commit(start_time, batch.outcomes.len());
                    self.complete_batch(batch);
                    return Ok(());
                }
                Ok(None) => {}
                Err(StoreError::Conflict) if retries.wait_before_retry().await => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns `None` if the commands read a stale snapshot and wrote nothing, so that no commit
    /// could validate their reads.
    async fn try_commit_batch(
        &mut self,
        limit: usize,
        can_grow: bool,
    ) -> Result<Option<Batch>, StoreError> {
        let engine = self.engine.clone();
        engine.db.ensure_format_checked()?;
        let next_transaction = self
            .next_transaction
            .take()
            .filter(|next_transaction| next_transaction.started_at.elapsed() < MAX_CHAIN_DURATION);
        let is_chained = next_transaction.is_some();
        let mut open_transaction = match next_transaction {
            Some(next_transaction) => next_transaction,
            None => {
                let transaction = engine.db.store.begin_transaction().await?;
                OpenTransaction::begin_chain(transaction, self.commit_id_key.clone())
            }
        };
        // The embedded store's cost is by the byte and not by the key, so a tail would only add to it.
        open_transaction.buffer.always_checkpoints = !engine.db.store.is_shared();
        let mut batch = Batch::new(engine.clone());
        self.prefetch_keys.iter().for_each(|key| open_transaction.buffer.prefetch(key.clone()));
        // Another server may upgrade a shared store. The format is read with the first commands of
        // a chain of transactions, and each later one conflicts if it has changed.
        let format_key = engine.db.store.is_shared().then(keys::format_version_key);
        match &format_key {
            Some(key) if is_chained => open_transaction.transaction.add_read_conflict(key),
            Some(key) => open_transaction.buffer.prefetch(key.clone()),
            None => {}
        }
        let mut open_transaction = self.apply_jobs(open_transaction, &mut batch, 0..limit).await?;
        if let Some(key) = format_key.filter(|_| !is_chained) {
            engine.db.ensure_format_is_current(open_transaction.buffer.get(&key).as_ref())?;
        }
        let has_writes = open_transaction.buffer.accepted_bytes() > 0;
        let mut commit_guard = None;
        if let Some(commit_lock) = engine.committer.commit_lock.as_ref().filter(|_| has_writes) {
            let lock =
                self.grow_batch_until_locked(commit_lock, open_transaction, &mut batch, can_grow);
            (open_transaction, commit_guard) =
                lock.await.map(|(transaction, guard)| (transaction, Some(guard)))?;
        }
        let OpenTransaction { transaction, mut buffer, started_at, invalidation_keys, .. } =
            open_transaction;
        self.prefetch_keys = buffer.take_hot_keys();
        if !has_writes {
            return Ok((!is_chained).then_some(batch));
        }
        let written_records = buffer.take_written_records();
        let mut writes = buffer.into_writes();
        invalidation_keys.into_iter().flatten().for_each(|key| writes.add_write(key, Write::Clear));
        let commit_id = engine.generate_commit_id();
        transaction.add_read_conflict(&self.commit_id_key);
        writes.add_write(self.commit_id_key.clone(), Write::Set(commit_id.clone()));
        let commit_result = transaction.commit_and_continue(writes).await;
        drop(commit_guard);
        let next_transaction = match commit_result {
            Err(StoreError::Unknown(_)) if self.is_committed(&commit_id).await => Ok(None),
            Err(StoreError::Unknown(_)) if !self.jobs[0].is_finished() => Err(StoreError::Conflict),
            commit_result => commit_result,
        };
        self.next_transaction = next_transaction?.map(|transaction| {
            OpenTransaction::continue_chain(transaction, self.commit_id_key.clone(), started_at)
        });
        self.run_cache.apply_commit(commit_id, written_records);
        Ok(Some(batch))
    }

    /// Applies the commands that arrive until `commit_lock` is acquired, so that none waits for more
    /// syncs than it would with a single shard.
    async fn grow_batch_until_locked<'a>(
        &mut self,
        commit_lock: &'a Mutex<()>,
        mut open_transaction: OpenTransaction,
        batch: &mut Batch,
        can_grow: bool,
    ) -> Result<(OpenTransaction, MutexGuard<'a, ()>), StoreError> {
        let mut acquire_lock = pin!(commit_lock.lock());
        loop {
            let applied_count = self.jobs.len();
            let has_capacity = can_grow
                && applied_count < MAX_BATCH_SIZE
                && !batch.is_full(&open_transaction.buffer);
            tokio::select! {
                biased;
                guard = &mut acquire_lock => return Ok((open_transaction, guard)),
                true = self.receive_jobs(), if has_capacity => {
                    let new_jobs = applied_count..self.jobs.len();
                    open_transaction = self.apply_jobs(open_transaction, batch, new_jobs).await?;
                }
            }
        }
    }

    /// Applies the jobs in `job_range`, or as many as fit in `batch`.
    async fn apply_jobs(
        &mut self,
        mut open_transaction: OpenTransaction,
        batch: &mut Batch,
        job_range: Range<usize>,
    ) -> Result<OpenTransaction, StoreError> {
        let keys = self.jobs.range(job_range.clone()).flat_map(|job| {
            job.command.iter_prefetch_keys().chain(job.staged_keys.iter().cloned())
        });
        open_transaction.load_keys(&mut self.run_cache, keys.collect()).await?;
        let buffer = &mut open_transaction.buffer;
        let mut pending_indexes: Vec<usize> = job_range.collect();
        let mut round_count = 0;
        loop {
            if batch.is_full(buffer)
                || (round_count >= MAX_READ_ROUNDS && self.engine.db.store.is_shared())
            {
                pending_indexes.retain(|index| *index == OLDEST_JOB_INDEX);
            }
            if pending_indexes.is_empty() {
                return Ok(open_transaction);
            }
            round_count += 1;
            fetch_misses(&*open_transaction.transaction, buffer).await?;
            let total_bytes = pending_indexes
                .iter()
                .map(|index| self.jobs[*index].command.estimate_bytes())
                .sum::<usize>()
                + buffer.fetched_bytes();
            let total_bytes = if self.is_slow { usize::MAX } else { total_bytes };
            (pending_indexes, open_transaction.transaction) =
                buffer.read_through(open_transaction.transaction, |buffer| {
                    run_cpu_bound(total_bytes, || {
                        batch.apply_round(buffer, &self.jobs, pending_indexes)
                    })
                });
        }
    }

    /// Resolves a commit with an unknown result, retrying indefinitely: its tasks must be pushed if
    /// and only if it committed. Rewriting the commit id key prevents it from committing later.
    async fn is_committed(&mut self, commit_id: &Bytes) -> bool {
        loop {
            let transaction = self.engine.db.run_transaction(|buffer| {
                let last_commit_id = buffer.get(&self.commit_id_key).unwrap_or_default();
                buffer.set(self.commit_id_key.clone(), last_commit_id.clone());
                Ok(last_commit_id == commit_id)
            });
            match transaction.await {
                Ok(is_committed) => return is_committed,
                Err(error) => self.fail_pending_jobs(&error),
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    fn complete_batch(&mut self, mut batch: Batch) {
        let mut jobs: Vec<Option<Job>> = self.jobs.drain(..).map(Some).collect();
        for (index, outcome) in std::mem::take(&mut batch.outcomes) {
            let Some(mut job) = jobs[index].take() else { continue };
            match outcome {
                Ok(Outcome::Applied(ApplyResult::Done(reply, effects))) => {
                    effects.into_iter().for_each(|effect| batch.perform_effect(effect));
                    job.finish(Ok(reply));
                }
                Ok(Outcome::WrongShard(tree)) => {
                    job.tree = Some(tree);
                    self.engine.committer.send(job);
                }
                Ok(Outcome::Offloaded(slow_tree)) => {
                    job.slow_tree = Some(slow_tree);
                    self.engine.committer.send(job);
                }
                Ok(Outcome::NeedsAnalyses(requests)) => {
                    let engine = self.engine.clone();
                    self.engine
                        .spawn(async move { engine.analyze_and_resubmit(job, requests).await });
                }
                Ok(Outcome::Applied(ApplyResult::StageBlobs(blobs))) => {
                    let engine = self.engine.clone();
                    self.engine.spawn(async move {
                        match engine.stage_blobs(&blobs).await {
                            Ok(()) => {
                                job.staged_keys.extend(blobs.into_iter().map(|(key, _)| key));
                                engine.committer.send(job);
                            }
                            Err(error) => job.finish(Err(error)),
                        }
                    });
                }
                Err(Error::Invalid(cause)) if job.command.replace_result_with_failure(&cause) => {
                    self.jobs.push_back(job)
                }
                Err(error) => {
                    if let Error::Corrupt(_) = error {
                        tracing::error!(run = %job.command.get_run_key().id, %error);
                    }
                    job.finish(Err(error));
                }
            }
        }
        self.jobs.extend(jobs.into_iter().flatten().filter(|job| !job.is_finished()));
    }
}
