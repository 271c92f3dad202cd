//! Rebuilds a tree's holds from the hold changes in its logs.

use runlog_common::{Millis, error::Result};

use super::RestoredRun;
use crate::state::{
    TransactionBuffer,
    holds::{HoldChange, Holds},
};

/// Adds the holds to the rows of `root`. Each run's `changes` are in the order of its log.
pub fn restore_holds(root: &mut RestoredRun, mut changes: Vec<(Millis, HoldChange)>) -> Result<()> {
    // A release identifies its holds, so it can be sorted after them regardless of clock skew.
    changes.sort_by_key(|(time, change)| (matches!(change, HoldChange::Release(..)), *time));
    let holds = Holds(root.key.clone());
    let ((), rows) = TransactionBuffer::run_on_empty_store(|buffer| {
        changes.iter().try_for_each(|(_, change)| holds.apply_change(buffer, change))
    })?;
    root.record.may_have_holds |= !rows.is_empty();
    root.rows.extend(rows);
    Ok(())
}
