//! Checks the store: each run against its own log, and each index against the runs.

mod indexes;
mod references;
mod replay;
mod scrubbed;

use std::sync::Arc;

use futures::{StreamExt, future::join, stream};
use runlog_common::{
    error::{Error, Result},
    kv::{KeyRange, StoreError},
};
use runlog_kernel::state::keys::{self, RunKey};
use runlog_proto::v1;

use crate::{Caller, Engine, ResponseStream};

/// How many runs are checked between two responses.
const RUNS_PER_RESPONSE: usize = 128;
/// How many keys are read at a time to enumerate the runs.
const KEY_PAGE_SIZE: usize = 64;
/// Concurrency hides the store's latency. Each run's whole log is held in memory.
const RUN_CONCURRENCY: usize = 16;
const MAX_PROBLEMS_PER_RUN: usize = 10;

struct Verification {
    engine: Arc<Engine>,
    /// The runs to check next. `remaining_range` has the keys of those not enumerated yet.
    pending_runs: Vec<RunKey>,
    remaining_range: KeyRange,
    /// The unchecked range of each index.
    indexes: Vec<(indexes::Index, KeyRange)>,
    run_count: u64,
    event_count: u64,
}

fn build_problem(run: &RunKey, description: String) -> v1::Problem {
    v1::Problem { tenant: run.tenant.to_string(), run_id: run.id.to_string(), description }
}

impl Engine {
    pub async fn verify(
        self: &Arc<Self>,
        _: &Caller,
        _: v1::VerifyRequest,
    ) -> Result<ResponseStream<v1::VerifyResponse>> {
        self.db.store.verify_files().await.map_err(|error| match error {
            // Not `Unavailable`, which a client would retry.
            StoreError::Corrupt { .. } => Error::Corrupt(error.to_string()),
            error => error.into(),
        })?;
        let verification = Verification {
            engine: self.clone(),
            pending_runs: Vec::new(),
            remaining_range: KeyRange::from_prefix(&keys::runs_prefix()),
            indexes: indexes::list_indexes(),
            run_count: 0,
            event_count: 0,
        };
        let responses = stream::try_unfold(verification, |mut verification| async move {
            let Some(problems) = verification.check_next_batch().await? else { return Ok(None) };
            let Verification { run_count: runs, event_count: events, .. } = verification;
            Ok(Some((v1::VerifyResponse { runs, events, problems }, verification)))
        });
        Ok(responses.boxed())
    }

    /// Returns the first runs that have keys in `remaining_range`, and advances the range past
    /// them.
    pub(crate) async fn find_runs(&self, remaining_range: &mut KeyRange) -> Result<Vec<RunKey>> {
        let mut runs: Vec<RunKey> = Vec::new();
        while runs.len() < RUNS_PER_RESPONSE && remaining_range.begin < remaining_range.end {
            for (key, _) in self.db.read_page(remaining_range, KEY_PAGE_SIZE).await? {
                runs.push(RunKey::from_store_key(&key)?);
            }
            runs.dedup();
            if let Some(last_run) = runs.last() {
                *remaining_range = remaining_range.clone().with_start(last_run.key_range().end);
            }
        }
        Ok(runs)
    }

    /// Returns the event count of `run`, and its problems.
    async fn verify_run(self: &Arc<Self>, run: &RunKey) -> Result<Option<(u64, Vec<String>)>> {
        let result = async {
            // Without a run record, the keys are blobs staged for a start that never committed.
            let Some(mut snapshot) = self
                .db
                .run_transaction(|buffer| references::RunSnapshot::read(buffer, run))
                .await?
            else {
                return Ok(None);
            };
            let mut problems = std::mem::take(&mut snapshot.problems);
            problems.extend(self.check_log(run, &snapshot).await?);
            Ok(Some((snapshot.record.next_seq, problems)))
        };
        match result.await {
            Err(error @ Error::Unavailable(_)) => Err(error),
            Err(error) => Ok(Some((0, vec![error.to_string()]))),
            result => result,
        }
    }
}

impl Verification {
    /// Checks the next batch of runs or index entries. Returns `None` when everything has been
    /// checked.
    async fn check_next_batch(&mut self) -> Result<Option<Vec<v1::Problem>>> {
        if self.pending_runs.is_empty() && self.remaining_range.begin >= self.remaining_range.end {
            let Some((index, mut range)) = self.indexes.pop() else { return Ok(None) };
            let problems = self.engine.verify_index(index, &mut range).await?;
            self.indexes.extend((range.begin < range.end).then_some((index, range)));
            return Ok(Some(problems));
        }
        let mut problems = Vec::new();
        let engine = &self.engine;
        let check_run = |run: RunKey| async move { (engine.verify_run(&run).await, run) };
        let checks = stream::iter(std::mem::take(&mut self.pending_runs)).map(check_run);
        let checks = checks.buffered(RUN_CONCURRENCY).collect::<Vec<_>>();
        let (checks, next_runs) = join(checks, engine.find_runs(&mut self.remaining_range)).await;
        self.pending_runs = next_runs?;
        for (result, run) in checks {
            if let Some((event_count, run_problems)) = result? {
                (self.run_count, self.event_count) =
                    (self.run_count + 1, self.event_count + event_count);
                problems.extend(
                    run_problems
                        .into_iter()
                        .take(MAX_PROBLEMS_PER_RUN)
                        .map(|text| build_problem(&run, text)),
                );
            }
        }
        Ok(Some(problems))
    }
}
