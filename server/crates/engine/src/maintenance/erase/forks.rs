//! Erases the forks of an erased run, since a fork starts with a copy of its source run's events.

use runlog_common::{error::Result, kv::KeyRange};
use runlog_kernel::state::{
    erasure::EraseOptions,
    keys::{self, RunKey},
    restored::format_incarnation,
    run_record::RunRecord,
};

use super::{ERASE_CONCURRENCY, EraseCounters, tree::TreePosition};
use crate::Engine;

impl Engine {
    /// `run` must already have a tombstone, which prevents new forks.
    pub(super) async fn erase_forks(
        &self,
        run: &RunKey,
        incarnation: u64,
        options: &EraseOptions,
        counters: &EraseCounters,
    ) -> Result<()> {
        let full_range = KeyRange::from_prefix(&run.forks_prefix(&format_incarnation(incarnation)));
        let mut remaining_range = full_range.clone();
        while remaining_range.begin < remaining_range.end && !options.keep_forks {
            for (key, _) in self.db.read_page(&mut remaining_range, ERASE_CONCURRENCY).await? {
                let source_record =
                    self.db.run_transaction(|buffer| RunRecord::find(buffer, run)).await?;
                // Generations strictly increase, so an imported file cannot cause a cycle here.
                let is_later_generation = |record: &RunRecord| {
                    source_record.as_ref().is_some_and(|source_record| {
                        source_record.get_fork_generation() < record.get_fork_generation()
                    })
                };
                let fork = run.with_id(keys::unpack_suffix::<String>(&full_range, &key)?);
                self.erase_runs(
                    self.load_matching_records(vec![fork], is_later_generation).await?,
                    options,
                    TreePosition::Root,
                    counters,
                )
                .await?;
            }
        }
        Ok(())
    }
}
