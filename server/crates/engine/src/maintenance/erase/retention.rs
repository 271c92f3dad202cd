//! Erases the trees whose retention period has expired, using an index by end time.

use std::time::Duration;

use runlog_common::{Millis, error::Result, kv::KeyRange};
use runlog_config::get_retention_period;
use runlog_kernel::state::{
    erasure::EraseOptions,
    keys::{self, RunKey},
    run_record::RunRecord,
};

use super::{EraseCounters, TOMBSTONE_BATCH_SIZE, tree::TreePosition};
use crate::Engine;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) async fn enforce_retention(&self) {
        let mut configs = self.current_config.subscribe();
        loop {
            let config = configs.borrow_and_update().clone();
            let Some(min_age) = config.retention.iter().map(|policy| policy.older_than).min()
            else {
                configs.changed().await.expect("the engine owns the sender");
                continue;
            };
            // Delete first, since deleted runs need no scrub.
            for (is_scrubbed, delete) in [(true, true), (false, true), (false, false)] {
                if let Err(error) = self.erase_expired_trees(is_scrubbed, delete).await {
                    tracing::warn!(%error, "retention failed, and will be retried");
                }
            }
            tokio::time::sleep((min_age / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        }
    }

    /// Reads only the expired index entries, plus one entry per tenant.
    async fn erase_expired_trees(&self, is_scrubbed: bool, delete: bool) -> Result<()> {
        let (index_prefix, options) = (
            keys::ended_roots_prefix(is_scrubbed),
            EraseOptions { delete, reason: "retention".into(), keep_forks: true },
        );
        let (full_range, mut result) = (KeyRange::from_prefix(&index_prefix), Ok(()));
        let mut remaining_range = full_range.clone();
        while let Some((first_key, _)) = self.db.read_page(&mut remaining_range, 1).await?.pop() {
            let (tenant, _, _): (String, Millis, String) =
                keys::unpack_suffix(&full_range, &first_key)?;
            let prefix = keys::extend(&index_prefix, &tenant);
            remaining_range = remaining_range.with_start(KeyRange::from_prefix(&prefix).end);
            let Some(max_age) = get_retention_period(&self.config().retention, &tenant, delete)
            else {
                continue;
            };
            if let Err(error) = self.check_tenant_spelling(&tenant).await {
                result = Err(error);
                continue;
            }
            let cutoff =
                self.now().saturating_sub(max_age.as_millis().try_into().unwrap_or(Millis::MAX));
            let mut expired_range =
                KeyRange { begin: first_key, end: keys::extend(&prefix, cutoff) };
            while expired_range.begin < expired_range.end {
                let mut runs = Vec::new();
                for (key, _) in self.db.read_page(&mut expired_range, TOMBSTONE_BATCH_SIZE).await? {
                    let (_, _, id): (String, Millis, String) =
                        keys::unpack_suffix(&full_range, &key)?;
                    runs.push(RunKey::new(&*tenant, id));
                }
                let is_expired =
                    |record: &RunRecord| record.end.is_some_and(|end| end.ended_at < cutoff);
                let roots = self.load_matching_records(runs, is_expired).await?;
                result = result.and(
                    self.erase_runs(roots, &options, TreePosition::Root, &EraseCounters::default())
                        .await,
                );
            }
        }
        result
    }
}
