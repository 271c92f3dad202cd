//! One run's state in a worker, and its position in the run's log.

use std::{convert::Infallible, panic::AssertUnwindSafe, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use runlog_proto::limits::MAX_SNAPSHOT_BYTES;
use tokio::time::Instant;

use super::{
    Actions, Event,
    actions::{is_final, parse_cause_seq},
    mismatch,
    replay_buffer::ReplayBuffer,
};
use crate::{Failure, Json, Run, TaskContext, catalog::Payload, v1, worker::convert_panic};

/// The estimated cost of reading an event besides its data, in bytes.
const EVENT_BYTES: u64 = 256;
/// A snapshot is due once the log after the last is this long, and as long as that snapshot. So
/// snapshots write no more than the log does, and a restart reads about twice the state.
const MIN_SNAPSHOT_GAP_BYTES: u64 = 32 * EVENT_BYTES;

pub(super) type StepFuture = BoxFuture<'static, Result<Json, Failure>>;
/// A step's value, and the function's reaction to it if that can share the value's commit.
pub(super) type StepOutput = Result<(Json, Option<v1::Reaction>), Failure>;
pub(super) type StepContinuation =
    Box<dyn FnOnce(Result<Json, Failure>) -> BoxFuture<'static, StepOutput> + Send>;

/// The code of one run: an algorithm with its state, or a durable function.
pub(super) trait StateMachine: Send {
    /// Applies `event`. Only code in a foreign runtime is ever pending. If that is still busy at
    /// `deadline`, it returns with [`Actions::request_wake`].
    fn apply_event<'a>(
        &'a mut self,
        event: Event,
        actions: &'a mut Actions,
        deadline: Option<Instant>,
    ) -> BoxFuture<'a, Result<(), Failure>>;

    /// Shows an action of the log before the replay reaches it.
    fn read_ahead(&mut self, _action: &Payload) {}

    /// Whether it holds the closure of the step that the event `request_id` requested.
    fn has_step(&self, _request_id: &str) -> bool {
        false
    }

    /// `None` unless [`Self::has_step`]. The closure is called no sooner than this, and its result
    /// is passed to the continuation.
    fn start_step(
        &mut self,
        _request_id: &str,
        _arguments: Json,
        _context: TaskContext,
        _continuation: StepContinuation,
    ) -> Option<BoxFuture<'static, StepOutput>> {
        None
    }

    /// Whether it has asked for a delivery that has not arrived.
    fn expects_delivery(&self) -> bool {
        false
    }

    fn create_snapshot(&self) -> Option<String> {
        None
    }

    /// For a new machine. False if it cannot use the snapshot.
    fn restore_snapshot(&mut self, _snapshot: &str) -> bool {
        false
    }
}

/// An instance is taken out of its slot while it is in use, so that a task that fails or is
/// stopped leaves no partial state.
pub(super) type Slot = Arc<tokio::sync::Mutex<Option<Box<CachedInstance>>>>;

pub(crate) struct InstanceCache {
    /// By incarnation.
    slots: quick_cache::sync::Cache<u64, Slot>,
    /// See [`Worker::force_replay`](crate::Worker::force_replay).
    pub(super) is_replay_forced: bool,
}

impl InstanceCache {
    pub fn new(capacity: usize, is_replay_forced: bool) -> Self {
        Self { slots: quick_cache::sync::Cache::new(capacity), is_replay_forced }
    }

    pub(super) fn get_slot(&self, incarnation: u64) -> Slot {
        let Ok(slot) =
            self.slots.get_or_insert_with(&incarnation, || Ok::<_, Infallible>(Slot::default()));
        slot
    }

    pub fn remove_slot(&self, incarnation: u64) {
        self.slots.remove(&incarnation);
    }
}

pub(crate) struct CachedInstance {
    pub(super) machine: Box<dyn StateMachine>,
    /// The events before this seq have been applied.
    pub(super) next_seq: u64,
    /// The reaction to the last of them, which may never have committed.
    last_attempt: Option<Attempt>,
    /// The cause seqs in the ids of the reactions that are not known to have committed.
    unconfirmed: Vec<u64>,
    /// The model calls, tool calls and steps that have no result yet.
    open_call_count: usize,
    buffer: ReplayBuffer,
    /// The cost of replaying from the last snapshot, and that snapshot's size.
    gap_bytes: u64,
    snapshot_bytes: u64,
}

struct Attempt {
    /// `None` for a step's result that was applied before its commit.
    seq: Option<u64>,
    stamp: u64,
    actions: Vec<Payload>,
}

/// How far a replay goes.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    /// To the state before the event at this seq.
    Before(u64),
    /// Until the code has requested this step.
    Step(&'a v1::Event),
}

impl Target<'_> {
    pub fn get_seq(self) -> u64 {
        match self {
            Self::Before(seq) => seq,
            Self::Step(request) => request.seq,
        }
    }
}

impl CachedInstance {
    pub(super) fn new(machine: Box<dyn StateMachine>) -> Self {
        Self {
            machine,
            next_seq: 0,
            last_attempt: None,
            unconfirmed: Vec::new(),
            open_call_count: 0,
            buffer: ReplayBuffer::default(),
            gap_bytes: 0,
            snapshot_bytes: 0,
        }
    }

    pub(super) fn restore_snapshot(&mut self, stored: &v1::ReadSnapshotResponse) {
        if self.machine.restore_snapshot(&stored.snapshot) {
            self.next_seq = stored.seq + 1;
            self.snapshot_bytes = stored.snapshot.len() as u64;
            self.buffer.skip_to(self.next_seq);
        }
    }

    /// Whether the instance is at `target` already. `stamp` is the one that the run has stored.
    pub(super) fn is_at(&mut self, target: Target, stamp: u64) -> bool {
        let is_current = self.last_attempt.as_ref().is_some_and(|last| last.stamp == stamp);
        if is_current {
            self.unconfirmed.clear();
        }
        match target {
            Target::Before(seq) => is_current && self.next_seq <= seq,
            Target::Step(request) => {
                let cause_seq = parse_cause_seq(&request.id);
                self.machine.has_step(&request.id)
                    && cause_seq.is_some_and(|cause_seq| !self.unconfirmed.contains(&cause_seq))
            }
        }
    }

    /// False after an early result, since the log may have other events before that.
    pub(super) fn can_catch_up(&self, target: Target) -> bool {
        self.next_seq <= target.get_seq()
            && self.last_attempt.as_ref().is_none_or(|last| last.seq.is_some())
    }

    /// Replays the log up to `target`, and compares each reaction with the logged one.
    pub(super) async fn catch_up(
        &mut self,
        target: Target<'_>,
        run: &Run,
        group: &v1::GroupDeclaration,
    ) -> Result<(), Failure> {
        self.buffer.read_log(run, group).await?;
        if let Some(Attempt { seq: Some(seq), actions, .. }) = self.last_attempt.take() {
            mismatch::check_actions(seq, &actions, &self.buffer.take_actions(seq))?;
        }
        self.unconfirmed.clear();
        self.buffer.skip_to(self.next_seq);
        self.buffer.iter_actions().for_each(|action| self.machine.read_ahead(action));
        let is_reached = |machine: &dyn StateMachine| match target {
            Target::Before(_) => false,
            Target::Step(request) => machine.has_step(&request.id),
        };
        while !is_reached(&*self.machine)
            && let Some((seq, event, logged)) = self.buffer.pop_next_before(target.get_seq())
        {
            let replayed_actions = match event {
                Some(event) => self.replay(event, logged.clone()).await?,
                None => Vec::new(),
            };
            mismatch::check_actions(seq, &replayed_actions, &logged)?;
            tokio::task::consume_budget().await;
        }
        match target {
            Target::Step(request) if !is_reached(&*self.machine) => {
                mismatch::check_actions(request.seq, &[], &[request.payload()?])
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn replay(
        &mut self,
        event: v1::Event,
        logged: Vec<Payload>,
    ) -> Result<Vec<Payload>, Failure> {
        let event = self.decode(event)?;
        Ok(self.apply(event, Some(logged), None).await?.into_payloads())
    }

    /// Reacts to a delivered event. `None` stands for one that the code does not subscribe to.
    pub(super) async fn handle(
        &mut self,
        seq: u64,
        event: Option<v1::Event>,
        run_id: &str,
    ) -> Result<v1::Handled, Failure> {
        let actions = match event {
            Some(event) => {
                let event = self.decode(event)?;
                self.apply(event, None, None).await?
            }
            None => Actions::new(seq, None),
        };
        self.next_seq = seq + 1;
        self.buffer.skip_to(seq);
        let mut handled = self.record_attempt(Some(seq), actions);
        if !self.has_finished() {
            handled.snapshot = self.take_snapshot_if_due(run_id).unwrap_or_default();
        }
        Ok(handled)
    }

    /// The stamp on which a reaction to a step's result could be based, unless another event is
    /// likely to commit first. A reaction that loses to one costs a replay.
    pub(super) fn get_stamp_if_uncontended(&self) -> Option<u64> {
        let is_uncontended = self.open_call_count == 1 && !self.machine.expects_delivery();
        self.last_attempt.as_ref().filter(|_| is_uncontended).map(|last| last.stamp)
    }

    /// Reacts to a step's result that has not committed.
    pub(super) async fn handle_early(
        &mut self,
        result: Event,
        deadline: Instant,
    ) -> Result<v1::Handled, Failure> {
        let actions = self.apply(result, None, Some(deadline)).await?;
        Ok(self.record_attempt(None, actions))
    }

    pub(super) fn has_finished(&self) -> bool {
        self.last_attempt.as_ref().is_some_and(|last| is_final(&last.actions))
    }

    fn record_attempt(&mut self, seq: Option<u64>, actions: Actions) -> v1::Handled {
        let (cause_seq, events) = (actions.get_seq(), actions.build_new_events());
        let actions = actions.into_payloads();
        let stamp = rand::random_range(1..=u64::MAX);
        self.unconfirmed.push(cause_seq);
        self.last_attempt = Some(Attempt { seq, stamp, actions });
        v1::Handled { events, stamp, snapshot: String::new() }
    }

    fn decode(&mut self, event: v1::Event) -> Result<Event, Failure> {
        let seq = event.seq;
        self.gap_bytes += (seq + 1 - self.next_seq) * EVENT_BYTES + event.data.len() as u64;
        self.next_seq = seq + 1;
        Event::decode(event).map_err(|failure| park_at(seq, failure))
    }

    /// The code is deterministic, so a failure would recur, and parks the run.
    async fn apply(
        &mut self,
        event: Event,
        logged: Option<Vec<Payload>>,
        deadline: Option<Instant>,
    ) -> Result<Actions, Failure> {
        let seq = event.seq;
        let mut actions = Actions::new(event.get_cause_seq(), logged);
        if matches!(
            event.payload,
            Payload::LlmCompleted(_)
                | Payload::LlmFailed(_)
                | Payload::ToolCompleted(_)
                | Payload::ToolFailed(_)
        ) {
            self.open_call_count = self.open_call_count.saturating_sub(1);
        }
        let applied = async { self.machine.apply_event(event, &mut actions, deadline).await };
        let applied = AssertUnwindSafe(applied).catch_unwind().await;
        applied
            .unwrap_or_else(|panic| Err(convert_panic(&*panic)))
            .and_then(|()| actions.take_failure())
            .map_err(|failure| park_at(seq, failure))?;
        self.open_call_count += actions.count_calls();
        Ok(actions)
    }

    fn take_snapshot_if_due(&mut self, run_id: &str) -> Option<String> {
        if self.gap_bytes < self.snapshot_bytes.max(MIN_SNAPSHOT_GAP_BYTES) {
            return None;
        }
        self.gap_bytes = 0;
        let snapshot = self.machine.create_snapshot()?;
        let bytes = snapshot.len();
        self.snapshot_bytes = bytes as u64;
        if bytes > MAX_SNAPSHOT_BYTES {
            let limit = MAX_SNAPSHOT_BYTES;
            tracing::warn!(run_id, bytes, limit, "a run's state is too large for a snapshot");
            return None;
        }
        Some(snapshot)
    }
}

fn park_at(seq: u64, mut failure: Failure) -> Failure {
    if failure.abandoned {
        return failure;
    }
    if failure.error_type != mismatch::LOG_MISMATCH {
        failure.message = format!("at event {seq}: {}", failure.message);
    }
    failure.park()
}
