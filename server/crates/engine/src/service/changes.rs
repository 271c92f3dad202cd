//! Waits until a run changes.
//!
//! FoundationDB's client before 7.4.11 leaks memory for every distinct key that it has watched. So
//! on a shared store a server does not watch a run's keys. It sets a flag in the run record, and
//! watches one of a fixed set of notification keys, which the steps of a flagged run increment.

use std::time::Duration;

use bytes::Bytes;
use runlog_kernel::state::{
    keys::{RunChange, RunKey},
    run_record::RunRecord,
};
use tokio::time::sleep;

use crate::Engine;

/// A run that changes within this time needs no flag, whose write would conflict with its steps.
const FLAG_DELAY: Duration = Duration::from_millis(20);

impl Engine {
    /// Returns when `change` may have happened. `last_value` is the encoded run record for
    /// [`RunChange::Transition`], and the value of the status key for [`RunChange::End`].
    pub(crate) async fn wait_for_change(
        &self,
        run: &RunKey,
        change: RunChange,
        last_value: Option<&Bytes>,
    ) {
        let store = &self.db.store;
        let key = match change {
            RunChange::Transition => run.record_key(),
            RunChange::End => run.status_key(),
        };
        if !store.is_shared() {
            return store.wait_for_change(&key, last_value).await;
        }
        let wait_for_notification = async {
            sleep(FLAG_DELAY).await;
            let notification_key = run.notification_key(change);
            let set_flag = self.db.run_transaction(|buffer| {
                let (stored_value, counter) = (buffer.get(&key), buffer.get(&notification_key));
                let record =
                    RunRecord::find(buffer, run)?.filter(|_| stored_value.as_ref() == last_value);
                let Some(mut record) = record else { return Ok(None) };
                let flag = match change {
                    RunChange::Transition => &mut record.should_notify_transitions,
                    RunChange::End => &mut record.should_notify_end,
                };
                if !std::mem::replace(flag, true) {
                    record.store(buffer, run);
                }
                Ok(Some(counter))
            });
            // After an error the caller reads again, and gets the error itself if it persists.
            if let Ok(Some(counter)) = set_flag.await {
                store.wait_for_change(&notification_key, counter.as_ref()).await;
            }
        };
        tokio::select! {
            biased;
            () = store.wait_for_local_write(&key) => {}
            () = wait_for_notification => {}
        }
    }
}
