//! The leases that a worker holds, and the pending messages for each. They outlive any stream.

use std::{collections::VecDeque, mem, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use prost::Message as _;
use runlog_proto::{limits::MAX_INLINE_BYTES, model::ReplyDelta};
use tokio::{task::AbortHandle, time::Instant};

use super::{
    deltas::DeltaBuffer,
    execute::{Executor, Lease, TaskCompletion},
    reports::Report,
    tool_lists::ToolLists,
};
use crate::v1::{self, ReceiptStatus, task_result::Outcome};

/// Deltas that are due within this time are sent early, so that many streams share messages and
/// commits.
const DELTA_COALESCE_WINDOW: Duration = Duration::from_millis(10);
/// Nothing more is added to a message of this size. With one more result it is still under the
/// message limit.
const BATCH_BYTES: usize = MAX_INLINE_BYTES;
/// At least this many acknowledged leases are retained, so that a late duplicate of a task is not
/// run.
const ACKNOWLEDGED_LEASE_CAPACITY: usize = 4096;
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);

struct LeaseState {
    /// Absent if the task was never started.
    task: Option<AbortHandle>,
    renewal_interval: Duration,
    /// Absent once the lease is revoked.
    renew_at: Option<Instant>,
    delta_buffer: Option<DeltaBuffer>,
    /// Retained for resending on a new stream. The server drops duplicates.
    deltas: Vec<ReplyDelta>,
    completion: Option<TaskCompletion>,
}

impl LeaseState {
    fn abort_task(&self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

enum PendingMessage {
    /// An index into the lease's deltas.
    Delta(usize),
    Result,
}

pub(super) struct Leases {
    executor: Arc<Executor>,
    states: HashMap<Lease, LeaseState>,
    /// Two generations of acknowledged leases. The older is discarded when the newer is full.
    acknowledged_leases: [HashSet<Lease>; 2],
    pending_renewals: HashSet<Lease>,
    pending_messages: VecDeque<(Lease, PendingMessage)>,
    flush_deadlines: VecDeque<(Instant, Lease)>,
    next_renewal: Option<Instant>,
    is_abandoning: bool,
    tool_lists: ToolLists,
}

impl Leases {
    pub fn new(executor: Arc<Executor>) -> Self {
        Self {
            executor,
            states: HashMap::default(),
            acknowledged_leases: Default::default(),
            pending_renewals: HashSet::default(),
            pending_messages: VecDeque::new(),
            flush_deadlines: VecDeque::new(),
            next_renewal: None,
            is_abandoning: false,
            tool_lists: ToolLists::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub fn has_pending_messages(&self) -> bool {
        !self.pending_messages.is_empty() || !self.pending_renewals.is_empty()
    }

    /// Queues every message without a receipt for a new stream, and returns the leases for its
    /// hello.
    pub fn reset_for_new_stream(&mut self) -> Vec<String> {
        self.pending_messages.clear();
        for (lease, state) in &self.states {
            if state.renew_at.is_some() {
                self.pending_renewals.insert(lease.clone());
            }
            let deltas = (0..state.deltas.len()).map(PendingMessage::Delta);
            let pending = deltas.chain(state.completion.as_ref().map(|_| PendingMessage::Result));
            self.pending_messages.extend(pending.map(|pending| (lease.clone(), pending)));
        }
        self.states.keys().map(ToString::to_string).collect()
    }

    pub fn handle_response(&mut self, response: v1::WorkResponse, now: Instant) {
        // Receipts are handled first, so that a task finds the preceding reply in the cache. A
        // duplicate of an acknowledged task is still ignored, since its lease is retained.
        for receipt in &response.receipts {
            self.handle_receipt(receipt);
        }
        let revoked_leases: HashSet<&str> = response.revoked.iter().map(String::as_str).collect();
        for task in response.tasks {
            let is_revoked = revoked_leases.contains(task.lease.as_str());
            self.accept_task(task, is_revoked, now);
        }
        for lease in revoked_leases {
            // The task reports when it is dropped, or with its real result if it finishes first.
            if let Some(state) = self.states.get_mut(lease) {
                state.renew_at = None;
                state.abort_task();
            }
        }
        if !response.ended_runs.is_empty() {
            self.executor.drop_instances(response.ended_runs);
        }
    }

    fn handle_receipt(&mut self, receipt: &v1::Receipt) {
        let Some((lease, state)) = self.states.remove_entry(receipt.lease.as_str()) else { return };
        match (receipt.status(), state.completion) {
            (
                ReceiptStatus::Accepted,
                Some(TaskCompletion { transcript: Some(transcript), .. }),
            ) => {
                self.executor.transcripts.insert(transcript.0, transcript.1);
            }
            (ReceiptStatus::Refused, _) => tracing::warn!(receipt.error, "a result was refused"),
            _ => {}
        }
        if self.acknowledged_leases[0].len() >= ACKNOWLEDGED_LEASE_CAPACITY {
            self.acknowledged_leases.swap(0, 1);
            self.acknowledged_leases[0].clear();
        }
        self.acknowledged_leases[0].insert(lease);
    }

    fn accept_task(&mut self, mut task: v1::Task, is_revoked: bool, now: Instant) {
        let lease = Lease::from(mem::take(&mut task.lease));
        let tools = self.tool_lists.resolve_list(&mut task);
        if self.states.contains_key(&lease)
            || self.acknowledged_leases.iter().any(|set| set.contains(&lease))
        {
            return;
        }
        // A quarter of the TTL, so that a default lease outlasts the idle timeout that detects a
        // frozen server.
        let renewal_interval = Duration::from_millis(task.lease_ttl_ms / 4);
        let renewal_interval = renewal_interval.clamp(MIN_RENEWAL_INTERVAL, MAX_RENEWAL_INTERVAL);
        let renew_at = Some(now + renewal_interval);
        self.next_renewal = min_deadline(self.next_renewal, renew_at);
        let should_run = !is_revoked && !self.is_abandoning;
        let task = should_run.then(|| self.executor.spawn_task(lease.clone(), task, tools));
        let state = LeaseState {
            task,
            renewal_interval,
            renew_at,
            delta_buffer: None,
            deltas: vec![],
            completion: None,
        };
        self.states.insert(lease.clone(), state);
        if !should_run {
            self.complete_task(lease, Outcome::Abandoned("the task was not started".into()).into());
        }
    }

    pub fn process_reports(&mut self) {
        let window = self.executor.delta_window;
        for report in self.executor.reports.take_reports() {
            match report {
                Report::DeltaBuffered(lease, buffer, buffered_at) => {
                    if let Some(state) =
                        self.states.get_mut(&lease).filter(|state| state.completion.is_none())
                    {
                        state.delta_buffer = Some(buffer);
                        self.flush_deadlines.push_back((buffered_at + window, lease));
                    }
                }
                Report::Completed(lease, completion) => self.complete_task(lease, completion),
            }
        }
        self.executor.reports.set_flush_scheduled(!self.flush_deadlines.is_empty());
    }

    fn complete_task(&mut self, lease: Lease, completion: TaskCompletion) {
        self.flush_deltas(&lease);
        if let Some(state) = self.states.get_mut(&lease).filter(|state| state.completion.is_none())
        {
            state.completion = Some(completion);
            self.pending_messages.push_back((lease, PendingMessage::Result));
        }
    }

    fn flush_deltas(&mut self, lease: &Lease) {
        if let Some(state) = self.states.get_mut(lease)
            && let Some(buffer) = state.delta_buffer.take()
        {
            self.pending_messages
                .push_back((lease.clone(), PendingMessage::Delta(state.deltas.len())));
            state.deltas.push(buffer.take());
        }
    }

    /// Aborts every running task, and starts no new ones.
    pub fn abandon_all(&mut self) {
        self.is_abandoning = true;
        for lease in self.states.keys().cloned().collect::<Vec<_>>() {
            self.states[&lease].abort_task();
            self.complete_task(lease, Outcome::Abandoned("the worker shut down".into()).into());
        }
    }

    /// Returns the next time at which [`Self::handle_deadlines`] has work to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        min_deadline(self.next_renewal, self.flush_deadlines.front().map(|(deadline, _)| *deadline))
    }

    pub fn handle_deadlines(&mut self, now: Instant) {
        let flush_cutoff = now + DELTA_COALESCE_WINDOW;
        while let Some((_, lease)) =
            self.flush_deadlines.pop_front_if(|(deadline, _)| *deadline <= flush_cutoff)
        {
            self.flush_deltas(&lease);
        }
        self.process_reports();
        if self.next_renewal.take_if(|deadline| *deadline <= now).is_none() {
            return;
        }
        // Renewals that are nearly due are sent early, so that they share messages and this scan is
        // rare.
        for (lease, state) in &mut self.states {
            if state.renew_at.is_some_and(|deadline| deadline <= now + state.renewal_interval / 4) {
                state.renew_at = Some(now + state.renewal_interval);
                self.pending_renewals.insert(lease.clone());
            }
            self.next_renewal = min_deadline(self.next_renewal, state.renew_at);
        }
    }

    /// Builds a request from as many pending messages as fit.
    pub fn build_next_request(&mut self) -> v1::WorkRequest {
        let renew = self.pending_renewals.drain().map(|lease| String::from(&*lease)).collect();
        let mut request = v1::WorkRequest { renew, ..Default::default() };
        let mut bytes = request.encoded_len();
        while bytes < BATCH_BYTES
            && let Some((lease, pending)) = self.pending_messages.pop_front()
        {
            let Some(state) = self.states.get(&lease) else { continue };
            let lease = String::from(&*lease);
            bytes += lease.len();
            match pending {
                PendingMessage::Delta(index) => {
                    let delta = state.deltas[index].clone();
                    bytes += delta.count_bytes();
                    request.deltas.push(delta.into_wire(lease, index as u32 + 1));
                }
                PendingMessage::Result => {
                    let outcome =
                        state.completion.as_ref().map(|completion| completion.outcome.clone());
                    let result = v1::TaskResult { lease, outcome };
                    bytes += result.encoded_len();
                    request.results.push(result);
                }
            }
        }
        request
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.states.values().for_each(LeaseState::abort_task);
    }
}

fn min_deadline(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
