//! Tells a test kit whether it may move the clock, and how far.

use runlog_common::{
    Millis,
    codec::{decode, decode_exact},
    error::Result,
    kv::entry_kind::EntryKind,
};
use runlog_kernel::{
    UNLIMITED_SCAN,
    state::{
        TransactionBuffer,
        call::Call,
        index::{InternalTimer, ScheduledJob},
        keys::{self, RunKey},
        run_record::RunRecord,
    },
};

use crate::Engine;

/// The state of all runs in one snapshot of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A call is queued or leased, or a job is due.
    Busy,
    /// No run progresses before a client's request or its next timer.
    Idle { next_timer_at: Option<Millis> },
}

impl Engine {
    /// Reads every run that has a timer, so it is for small stores only. A connection's list of
    /// leases cannot replace this: it drops a lease before the result has committed.
    pub async fn read_activity(&self) -> Result<Activity> {
        self.db.run_transaction(|buffer| read_activity(buffer, self.now())).await
    }
}

fn read_activity(buffer: &mut TransactionBuffer, now: Millis) -> Result<Activity> {
    let mut is_busy = !buffer.scan(&keys::queues_range(), 1).is_empty();
    let (range, mut due_times) = (keys::timer_index_range(), Vec::new());
    for (key, _) in buffer.scan(&range, UNLIMITED_SCAN) {
        let (due_at, job) = keys::unpack_suffix::<(Millis, Vec<u8>)>(&range, &key)?;
        is_busy |= due_at <= now;
        // Each lease has a timer, so its run is in the index.
        if let ScheduledJob::FireRunTimers(run) = decode_exact(&job)?
            && let Some(record) = RunRecord::find(buffer, &run)?
        {
            is_busy |= has_lease(buffer, &run, &record)?;
            // The index entry is earlier than the first timer if one has been cleared.
            let timers = EntryKind::InternalTimer.to_key_range();
            for (_, timer) in record.entries.scan(buffer, &run, &timers, 1) {
                due_times.push(decode::<(Millis, InternalTimer)>(&timer)?.0);
            }
        }
    }
    let next_timer_at = due_times.into_iter().min();
    Ok(if is_busy { Activity::Busy } else { Activity::Idle { next_timer_at } })
}

fn has_lease(buffer: &mut TransactionBuffer, run: &RunKey, record: &RunRecord) -> Result<bool> {
    for kind in [EntryKind::Request, EntryKind::Delivery] {
        for (_, call) in record.entries.scan(buffer, run, &kind.to_key_range(), UNLIMITED_SCAN) {
            if decode::<Call>(&call)?.get_lease().is_some() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
