//! The fast path for simple runs: those with a short log and no blob, child, fork, provider state
//! or copy in a parent. Nothing must be erased before them, so one commit erases many of them.

use futures::{StreamExt, stream};
use runlog_common::{
    codec::split_by_bytes,
    error::{Result, try_collect_all},
    kv::KeyRange,
};
use runlog_kernel::state::{
    TransactionBuffer,
    erasure::{EraseOptions, ErasureProgress, ErasureStage},
    keys::RunKey,
    log::{self, StoredData, StoredEvent},
    restored::format_incarnation,
    run_record::RunRecord,
};

use super::{
    EraseCounters,
    page::ScrubPage,
    parent_references,
    tree::{TreePosition, advance_erasure},
};
use crate::Engine;

/// An inline event is at most 16 KiB, so these bound the transaction size and memory use.
const MAX_EVENTS: usize = 128;
const EVENTS_PER_COMMIT: usize = 384;
const COMMIT_CONCURRENCY: usize = 4;

/// A run that has a tombstone, and its record from before the tombstone was written.
type TombstonedRun<'a> = &'a (RunKey, RunRecord);

impl Engine {
    /// Returns the runs that were not erased. If a commit fails, that includes all its runs, since
    /// erasing them individually identifies the one that fails.
    pub(super) async fn erase_simple_runs<'a>(
        &self,
        mut runs: Vec<TombstonedRun<'a>>,
        options: &EraseOptions,
        position: TreePosition,
        counters: &EraseCounters,
    ) -> Vec<TombstonedRun<'a>> {
        let mut remaining_runs: Vec<_> =
            runs.extract_if(.., |run| count_events(run) > MAX_EVENTS).collect();
        let mut commits = Vec::new();
        for runs in Vec::from_iter(split_by_bytes(&runs, EVENTS_PER_COMMIT, count_events)) {
            commits.push(async move {
                self.erase_in_one_commit(runs, options, position, counters)
                    .await
                    .unwrap_or_else(|_| runs.into())
            });
        }
        remaining_runs.extend(stream::iter(commits).buffered(COMMIT_CONCURRENCY).concat().await);
        remaining_runs
    }

    async fn erase_in_one_commit<'a>(
        &self,
        runs: &[TombstonedRun<'a>],
        options: &EraseOptions,
        position: TreePosition,
        counters: &EraseCounters,
    ) -> Result<Vec<TombstonedRun<'a>>> {
        let read_transaction = self.db.run_transaction(|buffer| {
            try_collect_all(
                runs.iter().map(|run| self.read_simple_run(buffer, run, options, position)),
            )
        });
        let (simple_pages, now): (Vec<_>, _) = (read_transaction.await?, self.now());
        let erase_transaction = self.db.run_transaction(|buffer| {
            let results = runs.iter().zip(&simple_pages).map(|((run, record), simple_pages)| {
                let Some((expected_erasure, page)) = simple_pages else { return Ok(false) };
                buffer.prefetch(run.erasure_key());
                if !is_same_incarnation(buffer, run, record)? {
                    return Ok(false);
                }
                advance_erasure(buffer, run, expected_erasure, |buffer, erasure| {
                    if !erasure.options.delete {
                        log::rewrite_events(buffer, run, 0, MAX_EVENTS, &page.scrubbed_data)?;
                    }
                    erasure.event_count += page.scrubbed_data.len() as u64;
                    erasure.stage = ErasureStage::Done;
                    self.finalize_erasure(buffer, run, erasure, now)
                })
            });
            try_collect_all(results)
        });
        let (results, mut remaining_runs): (Vec<bool>, _) = (erase_transaction.await?, Vec::new());
        let mut counters = counters.lock();
        for ((run, simple_pages), is_erased) in runs.iter().zip(&simple_pages).zip(results) {
            match simple_pages.as_ref().filter(|_| is_erased) {
                Some((_, page)) => {
                    counters.runs += 1;
                    counters.events += page.scrubbed_data.len() as u64;
                }
                None => remaining_runs.push(*run),
            }
        }
        Ok(remaining_runs)
    }

    fn read_simple_run(
        &self,
        buffer: &mut TransactionBuffer,
        (run, record): TombstonedRun,
        options: &EraseOptions,
        position: TreePosition,
    ) -> Result<Option<(ErasureProgress, ScrubPage)>> {
        let erasure = buffer.read::<ErasureProgress>(&run.erasure_key())?;
        let fork_range =
            KeyRange::from_prefix(&run.forks_prefix(&format_incarnation(record.incarnation)));
        let has_forks = !options.keep_forks && !buffer.scan(&fork_range, 1).is_empty();
        let events = log::read_events(buffer, run, 0, MAX_EVENTS)?;
        let is_unchanged = is_same_incarnation(buffer, run, record)?;
        let Some(erasure) =
            erasure.filter(|erasure| is_unchanged && erasure.stage == ErasureStage::Log(0))
        else {
            return Ok(None);
        };
        let has_blob = |event: &StoredEvent| matches!(event.data, StoredData::Blob { .. });
        let has_copies = position == TreePosition::Root
            && parent_references::find_first_seq(buffer, run)?.is_some();
        if has_forks || has_copies || events.iter().any(has_blob) {
            return Ok(None);
        }
        let is_complete = |page: &ScrubPage| {
            page.is_last && page.children.is_empty() && page.state_ids.is_empty()
        };
        Ok(self
            .build_scrub_page(buffer, run, &events)?
            .filter(is_complete)
            .map(|page| (erasure, page)))
    }
}

fn count_events((_, record): &TombstonedRun) -> usize {
    record.next_seq as usize
}

/// Whether `run` still has the incarnation in `record`. A deleted run's id may have been reused.
fn is_same_incarnation(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    record: &RunRecord,
) -> Result<bool> {
    Ok(RunRecord::find(buffer, run)?
        .is_some_and(|current_record| current_record.incarnation == record.incarnation))
}
