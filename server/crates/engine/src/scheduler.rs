//! Executes scheduled jobs when they are due, and detects outages, after which leases get a grace
//! period.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::join_all;
use quick_cache::sync::Cache;
use runlog_common::{
    Millis,
    codec::{decode, decode_exact},
    error::{Error, Result},
    kv::Key,
};
use runlog_kernel::{
    Command,
    state::{
        TransactionBuffer,
        index::{ScheduledJob, TimerIndexEntry},
        keys,
    },
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::{Engine, commit::staging, maintenance::run_loader, run_until_cancelled};

const PAGE_SIZE: usize = 256;
/// How often a shared store is polled for other servers' jobs.
const POLL_INTERVAL_MS: u64 = 500;
/// Another server's job is taken over after this delay plus a jitter of up to the same length, so
/// that the remaining servers do not all take it at once.
const TAKEOVER_DELAY_MS: u64 = 400;
const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// A delay of this length in the server or the store counts as an outage.
const STALL_THRESHOLD: Duration = Duration::from_secs(2);
const RETRY_DELAY_MS: u64 = 500;
/// A job that this server cannot process is skipped for this long, and stays in the store. A newer
/// server may support it.
const SKIP_DURATION_MS: u64 = 10_000;
const MAX_SKIPPED_KEYS: usize = 65_536;
/// How often an idle server checks whether another has upgraded a shared store.
const FORMAT_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Scheduler {
    /// When the next poll is due.
    next_poll_at: AtomicU64,
    poll_rescheduled: Notify,
    /// The keys of the jobs that have failed, and when to retry each.
    skipped_jobs: Cache<Key, Millis>,
}

impl Default for Scheduler {
    fn default() -> Self {
        let (next_poll_at, poll_rescheduled) = Default::default();
        Self { next_poll_at, poll_rescheduled, skipped_jobs: Cache::new(MAX_SKIPPED_KEYS) }
    }
}

impl Scheduler {
    /// Schedules a poll no later than `due_at`.
    pub fn schedule_poll(&self, due_at: Millis) {
        if due_at < self.next_poll_at.fetch_min(due_at, SeqCst) {
            self.poll_rescheduled.notify_one();
        }
    }

    /// Skips the job at `key` until `retry_at`, and logs its first failure.
    fn skip_job(&self, key: &Key, error: &Error, retry_at: Millis) {
        if self.skipped_jobs.get(key).is_none() {
            tracing::error!(?key, %error, "a scheduled job cannot be processed, and is skipped");
        }
        self.skipped_jobs.insert(Key::copy_from_slice(key), retry_at);
        self.schedule_poll(retry_at);
    }
}

impl Engine {
    /// Makes the scheduler read the clock now.
    pub fn poll_timers(&self) {
        self.scheduler.schedule_poll(0);
    }

    /// Stores a timer index entry for a `job` that belongs to no run tree.
    pub(super) fn schedule_job(
        &self,
        buffer: &mut TransactionBuffer,
        due_at: Millis,
        job: &ScheduledJob,
    ) {
        buffer.write(
            keys::timer_index_key(due_at, job),
            &TimerIndexEntry { server_id: self.id, root: None },
        );
    }

    pub(super) fn start_scheduler(self: &Arc<Self>) {
        let engine = self.clone();
        self.spawn_critical("the scheduler", async move {
            run_until_cancelled(&engine.drain_token, engine.run_scheduler()).await;
        });
    }

    async fn run_scheduler(self: &Arc<Self>) {
        let (mut was_interrupted, mut format_read_at) = (true, Instant::now());
        loop {
            if was_interrupted || !self.db.is_reachable() {
                if self.record_outage_end().await.is_err() {
                    sleep(Duration::from_millis(RETRY_DELAY_MS)).await;
                    continue;
                }
                self.db.set_reachable();
            }
            let (now, start_time) = (self.now(), Instant::now());
            let next_poll_at = self.scheduler.next_poll_at.load(SeqCst);
            if next_poll_at <= now {
                self.scheduler.next_poll_at.store(Millis::MAX, SeqCst);
                let next_poll_at = self.poll_due_jobs(now).await.unwrap_or(now + RETRY_DELAY_MS);
                if self.db.store.is_shared() && format_read_at.elapsed() > FORMAT_POLL_INTERVAL {
                    format_read_at = Instant::now();
                    if let Ok(stored_version) = self.db.get(&keys::format_version_key()).await {
                        drop(self.db.ensure_format_is_current(stored_version.as_ref()));
                    }
                }
                let periodic_poll_at =
                    if self.db.store.is_shared() { now + POLL_INTERVAL_MS } else { Millis::MAX };
                self.scheduler.next_poll_at.fetch_min(next_poll_at.min(periodic_poll_at), SeqCst);
                was_interrupted = start_time.elapsed() > STALL_THRESHOLD;
                continue;
            }
            // While any job is scheduled, the tick lets a suspended process detect that it was
            // suspended.
            let should_tick = next_poll_at != Millis::MAX;
            tokio::select! {
                biased;
                () = self.db.store_failure.notified() => {}
                () = self.scheduler.poll_rescheduled.notified() => {}
                () = sleep(TICK_INTERVAL.min(Duration::from_millis(next_poll_at - now))), if should_tick => {}
            }
            was_interrupted =
                should_tick && start_time.elapsed() > TICK_INTERVAL + STALL_THRESHOLD / 2;
        }
    }

    /// Records the end time of an outage, which any server reads before it expires a lease.
    async fn record_outage_end(&self) -> Result<()> {
        let transaction = self.db.run_transaction(|buffer| {
            buffer.write(keys::outage_end_key(), &self.now());
            Ok(())
        });
        transaction.await
    }

    /// Executes one page of the jobs that are due at `now`. Returns the time of the next poll.
    async fn poll_due_jobs(self: &Arc<Self>, now: Millis) -> Result<Millis> {
        let (mut range, mut next_poll_at, mut due_jobs) =
            (keys::timer_index_range(), Millis::MAX, Vec::new());
        // Most polls find that the first job is not due yet.
        let mut limit = 4;
        'scan: while range.begin < range.end {
            for (key, value) in
                self.db.read_page(&mut range, std::mem::replace(&mut limit, PAGE_SIZE)).await?
            {
                if let Some(retry_at) =
                    self.scheduler.skipped_jobs.get(&key).filter(|time| *time > now)
                {
                    next_poll_at = next_poll_at.min(retry_at);
                    continue;
                }
                let parse_result = keys::unpack_suffix::<(Millis, Vec<u8>)>(&range, &key);
                if let Ok((due_at, _)) = parse_result
                    && due_at > now
                {
                    next_poll_at = next_poll_at.min(due_at);
                    break 'scan;
                }
                let decode_result = parse_result
                    .and_then(|(due_at, job)| Ok((due_at, decode_exact::<ScheduledJob>(&job)?)));
                let (due_at, scheduled_job) = match decode_result {
                    Ok(job) => job,
                    Err(error) => {
                        self.scheduler.skip_job(&key, &error, now + SKIP_DURATION_MS);
                        continue;
                    }
                };
                // The value only selects the server and shard that should execute the job.
                let entry: TimerIndexEntry = decode(&value).unwrap_or_default();
                if let (
                    ScheduledJob::FireRunTimers(run) | ScheduledJob::StartQueuedTurn(run),
                    Some(root),
                ) = (&scheduled_job, &entry.root)
                    && !self.should_execute(&run.tenant, root)
                {
                    continue;
                }
                // A process that serves one command would not execute a scheduled run.
                if self.awaited_roots.is_some()
                    && matches!(scheduled_job, ScheduledJob::FireSchedule(_))
                {
                    continue;
                }
                if due_jobs.len() == PAGE_SIZE {
                    next_poll_at = next_poll_at.min(due_at);
                    break 'scan;
                }
                match due_at.saturating_add(self.compute_takeover_delay(&key, &entry)) {
                    takeover_at if takeover_at <= now => due_jobs.push(self.execute_or_skip_job(
                        key,
                        scheduled_job,
                        entry,
                        due_at,
                        now,
                    )),
                    takeover_at => next_poll_at = next_poll_at.min(takeover_at),
                }
            }
        }
        let has_failed = join_all(due_jobs).await.iter().any(Result::is_err);
        Ok(if has_failed { now + RETRY_DELAY_MS } else { next_poll_at })
    }

    fn compute_takeover_delay(&self, key: &Key, entry: &TimerIndexEntry) -> Millis {
        if entry.server_id == self.id || !self.db.store.is_shared() {
            return 0;
        }
        let mut hasher = DefaultHasher::new();
        (self.id, key).hash(&mut hasher);
        TAKEOVER_DELAY_MS + hasher.finish() % TAKEOVER_DELAY_MS
    }

    /// A job that fails on corrupt data is skipped, so that it does not fill every page.
    async fn execute_or_skip_job(
        self: &Arc<Self>,
        key: Key,
        job: ScheduledJob,
        entry: TimerIndexEntry,
        due_at: Millis,
        now: Millis,
    ) -> Result<()> {
        match self.execute_job(&key, job, entry, due_at, now).await {
            Err(error @ (Error::Corrupt(_) | Error::Invalid(_))) => {
                self.scheduler.skip_job(&key, &error, now + SKIP_DURATION_MS);
                Ok(())
            }
            result => result,
        }
    }

    /// Executes a job that starts a run. Resolving its agent can wait for an MCP server, which must
    /// not delay other jobs. Polls skip the job meanwhile.
    fn spawn_start_job<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        key: &Key,
        now: Millis,
        create_task: impl FnOnce(Arc<Self>, Key) -> F,
    ) {
        let (engine, key) = (self.clone(), Key::copy_from_slice(key));
        let task = create_task(engine.clone(), key.clone());
        self.scheduler.skipped_jobs.insert(key.clone(), now + SKIP_DURATION_MS);
        self.spawn(async move {
            let result = task.await;
            let (scheduler, now) = (&engine.scheduler, engine.now());
            scheduler.skipped_jobs.remove(&key);
            match result {
                // The turn may have ended at once, and scheduled a job with the same key.
                Ok(()) => scheduler.schedule_poll(now),
                Err(error @ (Error::Corrupt(_) | Error::Invalid(_))) => {
                    scheduler.skip_job(&key, &error, now + SKIP_DURATION_MS)
                }
                Err(_) => {
                    scheduler.skipped_jobs.insert(key, now + RETRY_DELAY_MS);
                    scheduler.schedule_poll(now + RETRY_DELAY_MS);
                }
            }
        });
    }

    async fn execute_job(
        self: &Arc<Self>,
        key: &Key,
        job: ScheduledJob,
        entry: TimerIndexEntry,
        due_at: Millis,
        now: Millis,
    ) -> Result<()> {
        match &job {
            ScheduledJob::FireRunTimers(run) => {
                return self
                    .execute_command(Command::FireTimers {
                        run: run.clone(),
                        root: entry.root,
                        due_at,
                        as_of: now,
                    })
                    .await
                    .map(drop);
            }
            ScheduledJob::StartQueuedTurn(session) => {
                let session = session.clone();
                self.spawn_start_job(key, now, |engine, key| async move {
                    engine.start_queued_turn(&session, &key).await
                });
                return Ok(());
            }
            ScheduledJob::FireSchedule(schedule) => {
                let schedule = schedule.clone();
                self.spawn_start_job(key, now, |engine, key| async move {
                    engine.fire_schedule(&schedule, &key).await
                });
                return Ok(());
            }
            ScheduledJob::CheckBulkOperation { tenant, id } => {
                return self.check_bulk_operation(tenant, id, key).await;
            }
            ScheduledJob::DropGroup(group) if !self.drop_delivery_page(group).await? => {
                self.scheduler.schedule_poll(now);
                return Ok(());
            }
            _ => {}
        }
        let transaction = self.db.run_transaction(|buffer| {
            if buffer.get(key).is_none() {
                return Ok(());
            }
            buffer.clear(key.clone());
            match &job {
                ScheduledJob::DeleteStagedBlob(blob_key) => {
                    staging::delete_unreferenced_blob(buffer, blob_key)
                }
                ScheduledJob::ExpireSubscription(subscription) => {
                    self.expire_subscription(buffer, subscription, now)
                }
                ScheduledJob::DropGroup(group) => {
                    buffer.clear_range(group.key_range());
                    Ok(())
                }
                ScheduledJob::CheckBulkOperation { .. } => Ok(()),
                ScheduledJob::ResumeErasures => {
                    self.check_erasure_jobs(buffer, now);
                    Ok(())
                }
                ScheduledJob::CleanUpImport { run, import_token } => {
                    run_loader::clean_up_import(buffer, run, *import_token)
                }
                ScheduledJob::FireSchedule(_)
                | ScheduledJob::FireRunTimers(_)
                | ScheduledJob::StartQueuedTurn(_) => Ok(()),
            }
        });
        transaction.await?;
        self.scheduler.schedule_poll(now);
        Ok(())
    }
}
