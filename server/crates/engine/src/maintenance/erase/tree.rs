//! Erases a run after its descendants. A reference is erased after its target, so an interrupted
//! erasure can find everything again.

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use runlog_common::error::Result;
use runlog_kernel::{
    Command, Reply,
    state::{
        TransactionBuffer,
        erasure::{EraseOptions, ErasureProgress, ErasureStage},
        keys::RunKey,
        log,
        run_record::RunRecord,
    },
};

use super::{
    ERASE_CONCURRENCY, EraseCounters, TOMBSTONE_BATCH_SIZE, page::MAX_PAGE_BATCHES,
    parent_references,
};
use crate::Engine;

/// A run's position in the tree that is being erased.
#[derive(Clone, Copy, PartialEq)]
pub enum TreePosition {
    /// The run's parent, if any, is not erased.
    Root,
    Child,
    /// Erased one at a time, so that concurrency does not multiply with depth.
    DeepDescendant,
}

/// Applies `step` if the stored erasure state equals `expected_erasure`. Returns whether it did.
pub fn advance_erasure(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    expected_erasure: &ErasureProgress,
    step: impl FnOnce(&mut TransactionBuffer, &mut ErasureProgress) -> Result<()>,
) -> Result<bool> {
    let Some(mut erasure) = buffer
        .read(&run.erasure_key())?
        .filter(|stored_erasure: &ErasureProgress| stored_erasure == expected_erasure)
    else {
        return Ok(false);
    };
    step(buffer, &mut erasure)?;
    if !(erasure.stage == ErasureStage::Done && erasure.options.delete) {
        buffer.write(run.erasure_key(), &erasure);
    }
    Ok(true)
}

impl Engine {
    /// A failure of one run does not block the others.
    pub(super) fn erase_runs<'a>(
        &'a self,
        runs: Vec<(RunKey, RunRecord)>,
        options: &'a EraseOptions,
        position: TreePosition,
        counters: &'a EraseCounters,
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            let mut overall_result = Ok(());
            let is_deep = position == TreePosition::DeepDescendant;
            for runs in runs.chunks(if is_deep { 1 } else { TOMBSTONE_BATCH_SIZE }) {
                let (mut tombstone_writes, mut tombstoned_runs) = (Vec::new(), Vec::new());
                for (run, record) in runs {
                    tombstone_writes.push(self.write_tombstone(run, record.incarnation, options));
                }
                for (run, result) in runs.iter().zip(join_all(tombstone_writes).await) {
                    tombstoned_runs.extend(result.is_ok().then_some(run));
                    overall_result = overall_result.and(result);
                }
                let remaining_runs =
                    self.erase_simple_runs(tombstoned_runs, options, position, counters).await;
                for runs in remaining_runs.chunks(ERASE_CONCURRENCY) {
                    let mut erasures = Vec::new();
                    for (run, RunRecord { incarnation, .. }) in runs {
                        let erasure =
                            self.erase_tree(run, *incarnation, options, position, counters);
                        erasures.push(erasure);
                    }
                    overall_result =
                        overall_result.and(join_all(erasures).await.into_iter().collect());
                }
            }
            overall_result
        }
        .boxed()
    }

    async fn write_tombstone(
        &self,
        run: &RunKey,
        incarnation: u64,
        options: &EraseOptions,
    ) -> Result<()> {
        let build_command =
            || Command::BeginErasure { run: run.clone(), incarnation, options: options.clone() };
        while let Reply::HasMore = self.execute_command(build_command()).await? {}
        Ok(())
    }

    /// `run` must already have a tombstone.
    async fn erase_tree(
        &self,
        run: &RunKey,
        incarnation: u64,
        options: &EraseOptions,
        position: TreePosition,
        counters: &EraseCounters,
    ) -> Result<()> {
        self.erase_forks(run, incarnation, options, counters).await?;
        while let Some(erasure) = self
            .db
            .run_transaction(|buffer| buffer.read::<ErasureProgress>(&run.erasure_key()))
            .await?
        {
            match erasure.stage {
                ErasureStage::Log(seq) => {
                    self.scrub_page(run, &erasure, seq, position, counters).await?
                }
                ErasureStage::Parent(seq) => {
                    let scrub = |buffer: &mut TransactionBuffer, erasure: &mut ErasureProgress| {
                        erasure.stage = parent_references::scrub_page(buffer, run, seq)?
                            .map_or(ErasureStage::Finalize, ErasureStage::Parent);
                        Ok(())
                    };
                    self.db
                        .run_transaction(|buffer| advance_erasure(buffer, run, &erasure, scrub))
                        .await?;
                }
                ErasureStage::Finalize => {
                    let now = self.now();
                    let finalize =
                        |buffer: &mut TransactionBuffer, erasure: &mut ErasureProgress| {
                            erasure.stage = ErasureStage::Done;
                            self.finalize_erasure(buffer, run, erasure, now)
                        };
                    let is_finalized = self
                        .db
                        .run_transaction(|buffer| advance_erasure(buffer, run, &erasure, finalize))
                        .await?;
                    counters.lock().runs += u64::from(is_finalized);
                }
                ErasureStage::Done => break,
            }
        }
        Ok(())
    }

    async fn scrub_page(
        &self,
        run: &RunKey,
        expected_erasure: &ErasureProgress,
        seq: u64,
        position: TreePosition,
        counters: &EraseCounters,
    ) -> Result<()> {
        let transaction = self.db.run_transaction(|buffer| {
            let events = log::read_events(buffer, run, seq, MAX_PAGE_BATCHES)?;
            self.build_scrub_page(buffer, run, &events)
        });
        let Some(mut page) = transaction.await? else { return Ok(()) };
        // A deleted child's id may have been reused by another run.
        let is_child =
            |record: &RunRecord| record.ancestors.last().is_some_and(|parent| parent.id == run.id);
        let children =
            self.load_matching_records(std::mem::take(&mut page.children), is_child).await?;
        let child_position = if position == TreePosition::Root {
            TreePosition::Child
        } else {
            TreePosition::DeepDescendant
        };
        self.erase_runs(children, &expected_erasure.options, child_position, counters).await?;
        let mut deleted_state_count = 0;
        for id in &page.state_ids {
            let Some(states) = &self.eraser.providers else { break };
            deleted_state_count += u64::from(states.delete_state(&page.providers, id).await?);
        }
        let scrub = |buffer: &mut TransactionBuffer, erasure: &mut ErasureProgress| {
            log::rewrite_events(buffer, run, seq, MAX_PAGE_BATCHES, &page.scrubbed_data)?;
            erasure.event_count += page.scrubbed_data.len() as u64;
            erasure.blob_count += page.blob_count;
            erasure.provider_state_count += deleted_state_count;
            erasure.stage = match page.is_last {
                false => ErasureStage::Log(page.next_seq),
                true if position != TreePosition::Root => ErasureStage::Finalize,
                true => parent_references::find_first_seq(buffer, run)?
                    .map_or(ErasureStage::Finalize, ErasureStage::Parent),
            };
            Ok(())
        };
        if self
            .db
            .run_transaction(|buffer| advance_erasure(buffer, run, expected_erasure, scrub))
            .await?
        {
            let mut counters = counters.lock();
            counters.events += page.scrubbed_data.len() as u64;
            counters.blobs += page.blob_count;
            counters.provider_state += deleted_state_count;
            counters.provider_state_left += page.state_ids.len() as u64 - deleted_state_count;
        }
        Ok(())
    }
}
