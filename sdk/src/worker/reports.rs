//! The queue of reports from tasks to the session. A delta wakes the session's thread only if no
//! flush is already scheduled.

use std::mem;

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    deltas::DeltaBuffer,
    execute::{Lease, TaskCompletion},
};

/// A task has at most one pending report of each kind, which bounds the queue.
pub(super) enum Report {
    /// The buffer received its first fragment at this time.
    DeltaBuffered(Lease, DeltaBuffer, Instant),
    Completed(Lease, TaskCompletion),
}

#[derive(Default)]
pub(super) struct ReportQueue {
    state: Mutex<State>,
    notifier: Notify,
}

#[derive(Default)]
struct State {
    pending_reports: Vec<Report>,
    /// Whether a flush of earlier deltas is scheduled. The session reads this queue when it is due.
    is_flush_scheduled: bool,
}

impl ReportQueue {
    pub fn push_completion(&self, lease: Lease, completion: TaskCompletion) {
        self.state.lock().pending_reports.push(Report::Completed(lease, completion));
        self.notifier.notify_one();
    }

    pub fn push_delta_buffer(&self, lease: Lease, buffer: DeltaBuffer) {
        let mut state = self.state.lock();
        state.pending_reports.push(Report::DeltaBuffered(lease, buffer, Instant::now()));
        if !mem::replace(&mut state.is_flush_scheduled, true) {
            self.notifier.notify_one();
        }
    }

    pub fn set_flush_scheduled(&self, is_flush_scheduled: bool) {
        let mut state = self.state.lock();
        state.is_flush_scheduled = is_flush_scheduled;
        if !is_flush_scheduled && !state.pending_reports.is_empty() {
            self.notifier.notify_one();
        }
    }

    pub async fn wait_for_reports(&self) {
        self.notifier.notified().await;
    }

    pub fn take_reports(&self) -> Vec<Report> {
        mem::take(&mut self.state.lock().pending_reports)
    }
}
