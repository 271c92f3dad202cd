//! Processes each event: the kernel starts its work, and then applies it to the algorithm.

use std::collections::VecDeque;

use runlog_agent::{Action, EventRef, NewChild};
use runlog_common::{
    cost::{self, MILLISECOND, Nanos},
    error::{Error, Result, try_collect_all},
};
use runlog_proto::{
    catalog::{Outcome, OutcomeKind, Payload},
    ids,
};

use super::{
    decision::make_decision,
    run::{ALGORITHM_SOURCE, EventOrigin, RecordedEvent, Run},
};
use crate::{
    Transition,
    state::{
        call::CallKey,
        index::InternalTimer,
        log::{self, Envelope},
    },
};

/// These limits keep a transition within one transaction, and a run's calls within one scan.
pub const MAX_ACTIONS: usize = 1_000;
pub const MAX_OPEN_CALLS: u32 = 10_000;
const MAX_TRANSITION_EVENTS: usize = 5 * MAX_ACTIONS;
/// Calls and children that end immediately could chain indefinitely. After this many decisions, a
/// transition defers the remaining events to the next one.
const MAX_DECISIONS: usize = 128;
/// Higher, so that the children that one transition starts do not each need another transition to
/// begin.
const MAX_NEW_RUN_DECISIONS: usize = 4 * MAX_DECISIONS;
/// A transition also stops applying events once its decisions have cost this much.
const MAX_TRANSITION_COST: Nanos = 20 * MILLISECOND;
/// The cost of recording an action and starting its work.
const ACTION_COST: Nanos = 8_000;
/// A large decision counts as several.
const ACTIONS_PER_DECISION: usize = 8;
/// The size limits of one read of deferred events, and the number of decisions that it counts as.
const BATCHES_PER_READ: usize = 128;
const BYTES_PER_READ: usize = 1 << 20;
const DECISIONS_PER_READ: usize = MAX_DECISIONS / 4;

impl Transition<'_> {
    /// Defers all unapplied events to a later transition.
    pub(crate) fn defer_decisions(&mut self) {
        self.decision_count = self.decision_count.max(MAX_DECISIONS);
    }
}

impl Run<'_, '_> {
    pub fn reduce_events(&mut self) -> Result<()> {
        self.apply_pending_events()?;
        while let Some(event) = self.new_events.get(self.processed_count).cloned() {
            self.processed_count += 1;
            if self.is_active() {
                let result = self.start_event_work(&event);
                self.fail_run_if_rejected(&event.envelope.id, result)?;
            }
            if self.is_active() {
                self.record.next_unapplied_seq.get_or_insert(event.envelope.seq);
                self.apply_pending_events()?;
            }
        }
        if self.is_active() && self.record.next_unapplied_seq.is_some() {
            self.schedule_continuation();
        }
        self.advance_interruption()
    }

    fn has_decision_capacity(&self) -> bool {
        let is_new = self.new_events.first().is_some_and(|event| event.envelope.seq == 0);
        let limit = if is_new { MAX_NEW_RUN_DECISIONS } else { MAX_DECISIONS };
        let has_event_capacity = self.new_events.len() + 2 * MAX_ACTIONS <= MAX_TRANSITION_EVENTS;
        self.is_active()
            && self.transition.decision_count < limit
            && self.transition.decision_cost < MAX_TRANSITION_COST
            && has_event_capacity
    }

    /// Applies the events whose work has started to the algorithm, in order, up to the transition's
    /// limits.
    fn apply_pending_events(&mut self) -> Result<()> {
        let end_seq = self.record.next_seq - (self.new_events.len() - self.processed_count) as u64;
        let mut stored_events = VecDeque::new();
        while let Some(seq) = self.record.next_unapplied_seq.filter(|seq| *seq < end_seq) {
            if !self.has_decision_capacity() {
                break;
            }
            let new_event = self.find_new_event(seq).cloned();
            if new_event.is_none() && stored_events.is_empty() {
                stored_events = self.read_stored_events(seq)?;
            }
            self.record.next_unapplied_seq = Some(seq + 1).filter(|next_seq| *next_seq < end_seq);
            if let Some(event) = new_event {
                self.apply_event(&event.envelope, &event.payload)?;
            } else if let Some((envelope, payload)) = stored_events.pop_front() {
                self.apply_event(&envelope, &payload)?;
                self.transition.decision_count +=
                    if stored_events.is_empty() { DECISIONS_PER_READ } else { 0 };
            }
        }
        Ok(())
    }

    /// Reads one or more events of earlier transitions, starting at `seq`.
    fn read_stored_events(&mut self, seq: u64) -> Result<VecDeque<(Envelope, Payload)>> {
        let (fragments, mut byte_count) = (&self.definition.resolved.fragments, 0);
        let mut events =
            log::read_events(self.transition.buffer, &self.key, seq, BATCHES_PER_READ)?;
        let overflow_index = events.iter().position(|event| {
            byte_count += event.count_data_bytes(fragments);
            byte_count > BYTES_PER_READ
        });
        events.truncate(overflow_index.map_or(usize::MAX, |index| index + 1));
        if events.first().is_none_or(|event| event.envelope.seq != seq) {
            return Err(Error::Corrupt(format!("{} lacks event {seq}", self.key)));
        }
        let decoded_events = events
            .into_iter()
            .map(|event| self.decode_stored_payload(&event).map(|data| (event.envelope, data)));
        try_collect_all(decoded_events)
    }

    fn apply_event(
        &mut self,
        Envelope { seq, id, .. }: &Envelope,
        payload: &Payload,
    ) -> Result<()> {
        let actions = self.run_algorithm(&EventRef { seq: *seq, id, payload });
        let result = actions.and_then(|actions| self.execute_actions(id, actions));
        self.fail_run_if_rejected(id, result)
    }

    fn fail_run_if_rejected(&mut self, cause: &str, result: Result<()>) -> Result<()> {
        match result {
            Err(Error::Invalid(reason) | Error::Rejected(_, reason)) => {
                self.end_run(Outcome::because(OutcomeKind::Failed, reason), cause, ALGORITHM_SOURCE)
            }
            result => result,
        }
    }

    pub fn is_active(&self) -> bool {
        self.is_open() && !self.is_halted
    }

    fn start_event_work(&mut self, event: &RecordedEvent) -> Result<()> {
        let seq = event.envelope.seq;
        match &event.payload {
            Payload::LlmRequested(_)
            | Payload::ToolRequested(_)
            | Payload::MemoryRequested(_)
            | Payload::ValidateRequested(_) => {
                let call = self.load_call(CallKey::Request(seq))?;
                self.admit_call(call)
            }
            Payload::ToolCompleted(tool_completed) => self.admit_successors(&tool_completed.name),
            Payload::ToolFailed(tool_failed) => self.admit_successors(&tool_failed.name),
            Payload::TimerSet(timer_set) => {
                self.set_timer(
                    InternalTimer::Timer(seq),
                    event.envelope.time.saturating_add(timer_set.delay_ms),
                );
                Ok(())
            }
            Payload::ChildRequested(child) => {
                let run_id = ids::stable_id("", &[&self.key.id, &event.envelope.id], 26);
                let (input, tag) = (child.input.clone(), child.tag.clone());
                let child =
                    NewChild { run_id, agent: child.agent.clone(), input, tag, deadline_s: None };
                self.start_named_child(&event.envelope.id, child)
            }
            _ => Ok(()),
        }
    }

    pub fn run_algorithm(&mut self, event: &EventRef) -> Result<Vec<Action>> {
        if self.record.session.is_some() || self.record.interruption.is_some() {
            return Ok(Vec::new());
        }
        let (definition, run_id) = (self.definition.clone(), self.key.id.clone());
        let is_turn = self.record.turn.is_some();
        let (actions, cost) = make_decision(&definition, &run_id, is_turn, self, event);
        self.transition.decision_cost = self.transition.decision_cost.saturating_add(cost);
        actions
    }

    fn execute_actions(&mut self, cause: &str, actions: Vec<Action>) -> Result<()> {
        self.check_action_capacity(actions.len())?;
        cost::charge_cost(actions.len() as u64 * ACTION_COST)?;
        self.transition.decision_count += actions.len().div_ceil(ACTIONS_PER_DECISION);
        for action in actions {
            match action {
                _ if !self.is_open() => break,
                Action::Emit { id, payload } => {
                    self.record_event(EventOrigin::new(id, cause, ALGORITHM_SOURCE), *payload)?;
                }
                Action::StartChild(child) => self.start_named_child(cause, child)?,
                Action::CancelChild { run_id, reason } => self.cancel_child(&run_id, reason)?,
                Action::Finish(outcome) => self.end_run(outcome, cause, ALGORITHM_SOURCE)?,
            }
        }
        Ok(())
    }

    /// Fails if `action_count` more actions would exceed a limit of this transition or run.
    pub fn check_action_capacity(&self, action_count: usize) -> Result<()> {
        let limits = [
            ("calls and events in one decision", action_count, MAX_ACTIONS),
            ("events in one step", self.new_events.len() + action_count, MAX_TRANSITION_EVENTS),
            (
                "open calls",
                self.record.open_call_count as usize + action_count,
                MAX_OPEN_CALLS as usize,
            ),
        ];
        match limits.into_iter().find(|(_, count, limit)| action_count > 0 && count > limit) {
            Some((description, count, limit)) => {
                Err(Error::Invalid(format!("{count} {description} is over the limit of {limit}")))
            }
            None => Ok(()),
        }
    }
}
