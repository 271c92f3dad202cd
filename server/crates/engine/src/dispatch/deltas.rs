//! Buffers one worker's deltas, which watchers read as previews, and commits each lease's deltas
//! together at an interval.

use std::{
    collections::{HashMap, VecDeque},
    future, mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_kernel::{Command, Delta, Reply, Report, ReportStatus, state::call::LeaseToken};
use runlog_proto::{limits::MAX_INLINE_BYTES, model::ReplyDelta, v1};
use tokio::time::{Instant, sleep, sleep_until};

use super::{lease::parse_lease, workers::Worker};
use crate::{
    Caller, Engine,
    previews::{PreviewWriter, estimate_delta_bytes},
};

/// Commits are submitted in rounds, so that many leases share a transaction.
const ROUND_INTERVAL: Duration = Duration::from_millis(50);
/// The leases that a round visits in addition to its share of all leases.
const ROUND_EXTRA_LEASES: usize = 16;
/// A server that cannot reach the store does not learn of a revocation. So a lease's deltas are
/// previewed only for this long after the kernel last found it valid.
const VALIDATION_TTL: Duration = Duration::from_secs(3);
/// While a worker has more uncommitted bytes, its requests are not read.
const MAX_PENDING_BYTES: usize = 16 << 20;

pub struct DeltaQueue {
    shared: Arc<Shared>,
    caller: Caller,
    replies: HashMap<String, ReplyEntry>,
    /// Each lease of `replies` with the time of its next visit, and some leases that have ended.
    visit_order: VecDeque<(Instant, String)>,
    next_round_at: Instant,
}

struct Shared {
    engine: Arc<Engine>,
    worker: Arc<Worker>,
    pending_bytes: AtomicUsize,
}

struct ReplyEntry {
    reply: Arc<StreamingReply>,
    last_delta_at: Instant,
}

/// One lease's reply, which its commits in flight share.
struct StreamingReply {
    shared: Arc<Shared>,
    token: LeaseToken,
    buffer: PreviewWriter,
    state: Mutex<CommitState>,
}

#[derive(Default)]
struct CommitState {
    in_flight_count: usize,
    /// When the lease was granted, or its last completed commit was submitted.
    validated_at: Option<Instant>,
}

impl DeltaQueue {
    pub fn new(engine: Arc<Engine>, caller: Caller, worker: Arc<Worker>) -> Self {
        Self {
            shared: Arc::new(Shared { engine, worker, pending_bytes: AtomicUsize::new(0) }),
            caller,
            replies: HashMap::new(),
            visit_order: VecDeque::new(),
            next_round_at: Instant::now(),
        }
    }

    pub async fn push_deltas(&mut self, deltas: Vec<v1::Delta>) -> Result<()> {
        for (lease, delta) in deltas.into_iter().map(read_delta) {
            if !delta.content.is_empty() {
                self.push_delta(lease, delta).await?;
            }
        }
        while self.shared.pending_bytes.load(Relaxed) > MAX_PENDING_BYTES {
            for (_, lease) in &self.visit_order {
                if let Some(entry) = self.replies.get(lease) {
                    entry.reply.commit_unless_in_flight().await;
                }
            }
            sleep(ROUND_INTERVAL).await;
        }
        Ok(())
    }

    async fn push_delta(&mut self, lease: String, delta: Delta) -> Result<()> {
        let now = Instant::now();
        let entry = match self.replies.get_mut(&lease) {
            Some(entry) => entry,
            None => {
                let token = parse_lease(&self.caller, &lease)?;
                // Only the worker's own leases get a buffer, which bounds their number.
                if !self.shared.worker.holds_lease(&token) || token.to_text() != lease {
                    let command = Command::Report { token, report: Report::Deltas(vec![delta]) };
                    self.shared.engine.submit_command(command, Box::new(drop)).await;
                    return Ok(());
                }
                let reply = StreamingReply::new(&self.shared, token);
                // At the front, so that watchers without previews get the first text early too.
                self.visit_order.push_front((now, lease.clone()));
                let entry = ReplyEntry { reply: reply.into(), last_delta_at: now };
                self.replies.entry(lease).or_insert(entry)
            }
        };
        entry.last_delta_at = now;
        let reply = &entry.reply;
        let validated_at = reply.state.lock().validated_at;
        let is_validated = validated_at.is_some_and(|time| now < time + VALIDATION_TTL);
        if !is_validated || !self.shared.worker.holds_lease(&reply.token) {
            reply.buffer.clear_position();
        }
        // Counted first, since a commit may remove the delta as soon as it is pushed.
        let byte_count = estimate_delta_bytes(&delta);
        self.shared.pending_bytes.fetch_add(byte_count, Relaxed);
        if !reply.buffer.push_delta(delta) {
            self.shared.pending_bytes.fetch_sub(byte_count, Relaxed);
        } else if !is_validated {
            reply.commit_unless_in_flight().await;
        }
        Ok(())
    }

    /// Submits the remaining deltas of `lease`, which must precede its result.
    pub async fn finish_lease(&mut self, lease: &str) {
        if !self.replies.is_empty()
            && let Some(entry) = self.replies.remove(lease)
        {
            entry.reply.commit_deltas().await;
        }
    }

    /// Waits until [`Self::commit_due_deltas`] has work to do.
    pub async fn wait_until_due(&self) {
        match self.visit_order.front() {
            Some((due_at, _)) => sleep_until(self.next_round_at.max(*due_at)).await,
            None => future::pending().await,
        }
    }

    /// Runs one round. It visits a bounded share of the leases, so that replies that began together
    /// do not commit together and delay everything else.
    pub async fn commit_due_deltas(&mut self) {
        let (now, interval) = (Instant::now(), self.shared.engine.previews.get_commit_interval());
        let share = ROUND_INTERVAL.div_duration_f64(interval) * self.visit_order.len() as f64;
        self.next_round_at = now + ROUND_INTERVAL;
        for _ in 0..share as usize + ROUND_EXTRA_LEASES {
            let due_visit = self.visit_order.pop_front_if(|(due_at, _)| *due_at <= now);
            let Some((_, lease)) = due_visit else { break };
            let Some(entry) = self.replies.get(&lease) else { continue };
            // A lease may end without a result on this connection.
            if entry.last_delta_at + VALIDATION_TTL < now && entry.reply.buffer.count_bytes() == 0 {
                self.replies.remove(&lease);
                continue;
            }
            entry.reply.commit_unless_in_flight().await;
            self.visit_order.push_back((now + interval, lease));
        }
    }
}

/// The leases outlive the connection, so their buffered deltas are still committed.
impl Drop for DeltaQueue {
    fn drop(&mut self) {
        let entries = self.visit_order.iter().filter_map(|(_, lease)| self.replies.remove(lease));
        let replies = Vec::from_iter(entries.map(|entry| entry.reply));
        if !replies.is_empty() && tokio::runtime::Handle::try_current().is_ok() {
            self.shared.engine.spawn(async move {
                for reply in replies {
                    reply.commit_deltas().await;
                }
            });
        }
    }
}

impl StreamingReply {
    fn new(shared: &Arc<Shared>, token: LeaseToken) -> Self {
        let (buffer, mut state) =
            (shared.engine.previews.create_writer(&token.run), CommitState::default());
        if let Some((position, granted_at)) = shared.worker.take_reply_start(token.secret) {
            buffer.advance(0, Some(position));
            state.validated_at = Some(granted_at);
        }
        Self { shared: shared.clone(), token, buffer, state: state.into() }
    }

    async fn commit_unless_in_flight(self: &Arc<Self>) {
        if self.state.lock().in_flight_count == 0 {
            self.commit_deltas().await;
        }
    }

    /// Submits every uncommitted delta. The kernel skips those that it has logged.
    async fn commit_deltas(self: &Arc<Self>) {
        let mut remaining_deltas = self.buffer.clone_deltas().into_iter().peekable();
        while let Some(first_delta) = remaining_deltas.next() {
            // The merged deltas must fit in one event.
            let mut byte_count = estimate_delta_bytes(&first_delta);
            let mut deltas = vec![first_delta];
            while let Some(delta) = remaining_deltas.next_if(|delta| {
                byte_count += estimate_delta_bytes(delta);
                byte_count <= MAX_INLINE_BYTES
            }) {
                deltas.push(delta);
            }
            let (reply, submitted_at) = (self.clone(), Instant::now());
            let last_number = deltas[deltas.len() - 1].number;
            let callback = move |result| reply.finish_commit(result, last_number, submitted_at);
            let command =
                Command::Report { token: self.token.clone(), report: Report::Deltas(deltas) };
            self.state.lock().in_flight_count += 1;
            self.shared.engine.submit_command(command, Box::new(callback)).await;
        }
    }

    /// Handles the `result` of a commit of the deltas up to `last_number`.
    fn finish_commit(&self, result: Result<Reply>, last_number: u32, submitted_at: Instant) {
        let Shared { worker, pending_bytes, .. } = &*self.shared;
        let (removed_number, position) = match result {
            Ok(Reply::Status(ReportStatus::Logged(position))) => {
                let number = position.last_delta_number;
                (number, worker.holds_lease(&self.token).then_some(*position))
            }
            Ok(Reply::Status(ReportStatus::Stale)) => {
                worker.revoke_lease(self.token.secret);
                (u32::MAX, None)
            }
            // The next round submits the deltas again.
            Err(Error::Unavailable(_) | Error::Overloaded) => (0, None),
            // The deltas were withheld, or cannot be logged.
            _ => (last_number, None),
        };
        pending_bytes.fetch_sub(self.buffer.advance(removed_number, position), Relaxed);
        let mut state = self.state.lock();
        state.in_flight_count -= 1;
        state.validated_at = Some(submitted_at);
    }
}

impl Drop for StreamingReply {
    fn drop(&mut self) {
        self.shared.pending_bytes.fetch_sub(self.buffer.count_bytes(), Relaxed);
    }
}

/// Returns the lease and its delta, with each kind of content limited to `MAX_INLINE_BYTES`.
fn read_delta(mut delta: v1::Delta) -> (String, Delta) {
    let (lease, number) = (mem::take(&mut delta.lease), delta.number);
    let ReplyDelta { text, reasoning, calls } = delta.into();
    let mut content = ReplyDelta { calls, ..ReplyDelta::default() };
    if content.count_bytes() > MAX_INLINE_BYTES {
        content.calls.clear();
    }
    [content.text, content.reasoning] = [text, reasoning].map(|text| {
        if text.len() > MAX_INLINE_BYTES {
            names::truncate_text(&text, MAX_INLINE_BYTES)
        } else {
            text
        }
    });
    (lease, Delta { number, content })
}
