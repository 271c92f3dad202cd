//! Erases runs, users and tenants. A request is first stored as a job, and every later step is
//! bounded and idempotent, so any server that finds the job can finish it.

mod fast_path;
mod finalize;
mod forks;
mod page;
mod parent_references;
mod retention;
mod tree;

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use runlog_common::{
    Millis,
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::{Key, KeyRange},
    names,
};
use runlog_kernel::state::{
    TransactionBuffer,
    erasure::{EraseOptions, ErasureJob, ErasureTarget},
    index::ScheduledJob,
    keys::{self, RunKey},
    run_record::{RUNNING, RunRecord},
};
use runlog_proto::v1::{self, erase_owner_request::Owner};
use tokio::sync::Notify;

use crate::{Caller, Engine, memory, run_until_cancelled};

/// The interval at which failed jobs, and those whose server has stopped, are resumed.
const RESUME_INTERVAL_MS: u64 = 3_000;
/// How many runs are erased concurrently.
const ERASE_CONCURRENCY: usize = 16;
/// How many runs get their tombstones concurrently, and so share commits.
const TOMBSTONE_BATCH_SIZE: usize = 4 * ERASE_CONCURRENCY;

/// The responses that model providers have stored.
#[async_trait::async_trait]
pub trait ProviderStates: Send + Sync {
    /// Deletes `state_id` at each of `providers` that stores responses. False if none does.
    async fn delete_state(&self, providers: &[String], state_id: &str) -> Result<bool>;
}

pub struct Eraser {
    providers: Option<Box<dyn ProviderStates>>,
    /// The keys of the jobs that this server is executing.
    active_jobs: Mutex<BTreeSet<Key>>,
    jobs_pending: Notify,
}

/// Counts what one call has erased so far.
type EraseCounters = Mutex<v1::Erased>;

struct JobClaim<'a>(&'a Eraser, Key);

impl Drop for JobClaim<'_> {
    fn drop(&mut self) {
        self.0.active_jobs.lock().remove(&self.1);
    }
}

impl Eraser {
    pub fn new(providers: Option<Box<dyn ProviderStates>>) -> Self {
        Self { providers, active_jobs: Mutex::default(), jobs_pending: Notify::new() }
    }

    fn try_claim_job(&self, job: &ErasureJob) -> Option<JobClaim<'_>> {
        let is_inserted = self.active_jobs.lock().insert(job.build_key());
        is_inserted.then(|| JobClaim(self, job.build_key()))
    }
}

fn build_job(
    caller: &Caller,
    target: ErasureTarget,
    delete: bool,
    force: bool,
    reason: String,
) -> Result<ErasureJob> {
    names::check_label("reason", &reason)?;
    let reason = if reason.is_empty() { "erasure".into() } else { reason };
    let options = EraseOptions { delete, reason, keep_forks: false };
    Ok(ErasureJob { tenant: caller.tenant.clone(), target, options, force, cursor: Key::new() })
}

impl Engine {
    pub async fn erase_run(
        &self,
        caller: &Caller,
        request: v1::EraseRunRequest,
    ) -> Result<v1::EraseRunResponse> {
        let run = caller.build_run_key(&request.run_id)?;
        let record = self.db.run_transaction(|buffer| RunRecord::load(buffer, &run)).await?;
        if record.end.is_none() && !request.force {
            let message = format!("{run} is open: wait for its end, or erase it with --force");
            return Err(Error::Rejected(ErrorReason::RunOpen, message));
        }
        record.check_can_end_independently(&run)?;
        let target = ErasureTarget::Run { id: run.id, incarnation: record.incarnation };
        let job = build_job(caller, target, request.delete, request.force, request.reason)?;
        Ok(v1::EraseRunResponse { erased: Some(self.start_erasure_job(job).await?) })
    }

    pub async fn erase_owner(
        &self,
        caller: &Caller,
        request: v1::EraseOwnerRequest,
    ) -> Result<v1::EraseOwnerResponse> {
        let target = match request.owner {
            Some(Owner::User(user)) => {
                names::check_user(&user).map(|()| ErasureTarget::User(user))?
            }
            Some(Owner::Tenant(tenant)) if *tenant == *caller.tenant => ErasureTarget::Tenant,
            _ => {
                let message =
                    format!("give a `user`, or the caller's `tenant`, {:?}", caller.tenant);
                return Err(Error::invalid("owner", message));
            }
        };
        let job = build_job(caller, target, request.delete, request.force, request.reason)?;
        Ok(v1::EraseOwnerResponse { erased: Some(self.start_erasure_job(job).await?) })
    }

    async fn start_erasure_job(&self, mut job: ErasureJob) -> Result<v1::Erased> {
        // The reason outlives the run, and may contain the requester's name.
        self.config()
            .redactor
            .iter()
            .for_each(|redactor| redactor.redact_text(&mut job.options.reason));
        let _claim = self.eraser.try_claim_job(&job);
        let now = self.now();
        let transaction = self.db.run_transaction(|buffer| {
            buffer.write(job.build_key(), &job);
            Ok(self.schedule_erasure_check(buffer, now))
        });
        self.scheduler.schedule_poll(transaction.await?);
        self.run_until_drain(self.run_erasure_job(job)).await
    }

    /// Rounds the due time up to `RESUME_INTERVAL_MS`, so that many jobs share one timer key.
    fn schedule_erasure_check(&self, buffer: &mut TransactionBuffer, now: Millis) -> Millis {
        let due_at = (now + 1).next_multiple_of(RESUME_INTERVAL_MS);
        self.schedule_job(buffer, due_at, &ScheduledJob::ResumeErasures);
        due_at
    }

    /// Only notifies the eraser task, since a job could block the scheduler for a long time.
    pub(crate) fn check_erasure_jobs(&self, buffer: &mut TransactionBuffer, now: Millis) {
        if !buffer.scan(&KeyRange::from_prefix(&keys::erasure_jobs_prefix()), 1).is_empty() {
            self.schedule_erasure_check(buffer, now);
            self.eraser.jobs_pending.notify_one();
        }
    }

    pub(crate) fn start_eraser(self: &Arc<Self>) {
        let engine = self.clone();
        self.spawn_critical("the eraser", async move {
            let tasks =
                futures::future::join(engine.resume_erasure_jobs(), engine.enforce_retention());
            run_until_cancelled(&engine.drain_token, tasks).await;
        });
    }

    async fn resume_erasure_jobs(&self) {
        loop {
            self.eraser.jobs_pending.notified().await;
            let mut job_range = KeyRange::from_prefix(&keys::erasure_jobs_prefix());
            while let Some((_, value)) =
                self.db.read_page(&mut job_range, 1).await.unwrap_or_default().pop()
            {
                let resume_job = async {
                    let job = decode(&value)?;
                    let Some(_claim) = self.eraser.try_claim_job(&job) else { return Ok(()) };
                    self.run_erasure_job(job).await.map(drop)
                };
                if let Err(error) = resume_job.await {
                    tracing::warn!(%error, "an erasure failed, and will be retried");
                }
            }
        }
    }

    async fn run_erasure_job(&self, mut job: ErasureJob) -> Result<v1::Erased> {
        let counters = EraseCounters::default();
        match job.target.clone() {
            ErasureTarget::Run { id, incarnation } => {
                let run = RunKey::new(job.tenant.clone(), id);
                let is_same_incarnation = |record: &RunRecord| record.incarnation == incarnation;
                let runs = self.load_matching_records(vec![run], is_same_incarnation).await?;
                self.erase_runs(runs, &job.options, tree::TreePosition::Root, &counters).await?;
            }
            ErasureTarget::User(user) => {
                self.erase_schedules(&job.tenant, Some(&user)).await?;
                self.erase_indexed_trees(&mut job, ("user", &user), &counters).await?;
            }
            ErasureTarget::Tenant => {
                self.erase_schedules(&job.tenant, None).await?;
                self.erase_indexed_trees(&mut job, ("", ""), &counters).await?;
            }
        }
        self.erase_usage(&job).await?;
        let transaction = self.db.run_transaction(|buffer| {
            buffer.clear(job.build_key());
            Ok(clear_owner_resources(buffer, &job))
        });
        if transaction.await? {
            self.definitions.definition_cache.clear();
        }
        Ok(counters.into_inner())
    }

    /// Erases the trees whose roots are in the index for `facet`. A child has its root's tenant and
    /// user.
    async fn erase_indexed_trees(
        &self,
        job: &mut ErasureJob,
        facet: (&str, &str),
        counters: &EraseCounters,
    ) -> Result<()> {
        let full_range =
            KeyRange::from_prefix(&keys::listing_prefix(&job.tenant, facet.0, facet.1));
        let mut range = full_range.clone().with_start(job.cursor.clone());
        while range.begin < range.end {
            let mut runs = Vec::new();
            for (key, _) in self.db.read_page(&mut range, 4 * TOMBSTONE_BATCH_SIZE).await? {
                let (_, id): (u64, String) = keys::unpack_suffix(&full_range, &key)?;
                runs.push(RunKey::new(job.tenant.clone(), id));
            }
            let matches_user = |record: &RunRecord| facet.1.is_empty() || record.user == facet.1;
            let mut roots = self
                .load_matching_records(runs, |record| {
                    record.ancestors.is_empty() && matches_user(record)
                })
                .await?;
            let open_count =
                roots.extract_if(.., |(_, record)| record.end.is_none() && !job.force).count();
            counters.lock().skipped_open += open_count as u64;
            self.erase_runs(roots, &job.options, tree::TreePosition::Root, counters).await?;
            job.cursor = range.begin.clone();
            let transaction = self.db.run_transaction(|buffer| {
                if buffer.get(&job.build_key()).is_some() {
                    buffer.write(job.build_key(), &*job);
                }
                Ok(())
            });
            transaction.await?;
        }
        Ok(())
    }

    /// Loads the records of the `runs` that exist and satisfy `predicate`.
    async fn load_matching_records(
        &self,
        runs: Vec<RunKey>,
        predicate: impl Fn(&RunRecord) -> bool + Sync,
    ) -> Result<Vec<(RunKey, RunRecord)>> {
        let transaction = self.db.run_transaction(|buffer| {
            let mut records = Vec::new();
            for run in &runs {
                records.extend(
                    RunRecord::find(buffer, run)?
                        .filter(&predicate)
                        .map(|record| (run.clone(), record)),
                );
            }
            Ok(records)
        });
        transaction.await
    }
}

/// Deletes the data, other than runs, of the job's user or tenant. Returns true if that included
/// definitions.
fn clear_owner_resources(buffer: &mut TransactionBuffer, job: &ErasureJob) -> bool {
    let tenant = &*job.tenant;
    let user = match &job.target {
        ErasureTarget::Run { .. } => return false,
        ErasureTarget::User(user) => Some(user.as_str()),
        ErasureTarget::Tenant => None,
    };
    buffer.clear_range(memory::build_key_range(tenant, user));
    if user.is_some() {
        return false;
    }
    let index_prefixes = [
        keys::listing_prefix(tenant, "status", RUNNING),
        keys::extend(&keys::ended_roots_prefix(false), tenant),
    ];
    let is_unused = index_prefixes
        .map(|prefix| buffer.scan(&KeyRange::from_prefix(&prefix), 1).is_empty())
        == [true; 2];
    if is_unused {
        buffer.clear_range(KeyRange::from_prefix(&keys::bulk_operations_prefix(tenant)));
        keys::tenant_resource_ranges(tenant)
            .into_iter()
            .for_each(|range| buffer.clear_range(range));
    }
    is_unused
}
