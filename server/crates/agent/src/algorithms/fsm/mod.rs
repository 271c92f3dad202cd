//! `fsm`: a state machine whose transitions are triggered by signals, call results and timeouts.

mod definition;
mod variables;

use std::{collections::VecDeque, num::NonZeroU32};

use runlog_common::{
    bounds::seconds_to_millis,
    error::{Error, Result},
};
use runlog_proto::{
    Json,
    catalog::{FsmIgnored, FsmTransitioned, Outcome, OutcomeKind, Payload, TimerSet},
    session::answer_text,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::definition::Fsm;
use self::{
    definition::{Entrance, MODEL_FAILED, RESULT_EVENT_TYPES, TIMER_FIRED},
    variables::StateHistory,
};
use crate::{Action, Algorithm, Context, EventRef, Requirements, runtime::calls};

const DEFAULT_MAX_TRANSITIONS: u32 = 10_000;
/// These two limits keep the machine's state entry small.
const MAX_PATH_LENGTH: usize = 256;
const MAX_BUFFERED_SIGNALS: usize = 256;
const TIMER_KIND: &str = "fsm.timeout";

/// The first element of an entry's key.
#[derive(Clone, Copy)]
enum KeyPrefix {
    Machine,
    /// Keyed by state index: its [`StateHistory`].
    State,
    /// Keyed by event type index: the seq of the last consumed signal.
    Signal,
}

#[derive(Default, Serialize, Deserialize)]
struct MachineState {
    state_index: usize,
    /// The most recently visited states, ending with the current one.
    path: VecDeque<usize>,
    transition_count: u32,
    /// Whether the current state's call is in progress.
    has_open_call: bool,
    /// The id of the current state's timer.
    timer_id: Option<String>,
    /// The seq and event type index of each signal that is not yet consumed or ignored.
    buffered_signals: VecDeque<(u64, usize)>,
    /// The last state in which a model or an agent replied.
    last_reply_state: Option<usize>,
}

impl Algorithm for Fsm {
    fn validate_and_init(&mut self) -> Result<()> {
        self.index_and_validate()
    }

    fn get_requirements(&self) -> Requirements<'_> {
        let mut requirements = Requirements::default();
        for (state, entry_action) in &self.on_enter {
            entry_action.call().add_requirements(format!("on_enter.{state}"), &mut requirements);
        }
        requirements
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        let type_index = self.event_types.get_index_of(event.payload.event_type());
        let call_name = calls::get_completed_call_name(event.payload);
        let is_always_handled = matches!(
            event.payload,
            Payload::RunStarted(_) | Payload::FsmTransitioned(_) | Payload::TimerFired(_)
        );
        if !is_always_handled && type_index.is_none() && call_name.is_none() {
            return Ok(());
        }
        let machine = cx.get_state(KeyPrefix::Machine as u16)?.unwrap_or_default();
        let mut interpreter = Interpreter { fsm: self, cx, machine };
        match (event.payload, call_name, type_index) {
            (Payload::RunStarted(_), ..) => interpreter
                .enter_state(&self.initial, event.seq)
                .and_then(|()| interpreter.process_signals())?,
            (Payload::FsmTransitioned(_), ..) => interpreter.process_signals()?,
            (Payload::TimerFired(timer), ..) if timer.kind == TIMER_KIND => {
                interpreter.handle_timer(event)?
            }
            (_, Some(name), _) => interpreter.handle_result(event, name)?,
            (Payload::ChildCompleted(_), ..) | (.., None) => {}
            (.., Some(event_type)) => interpreter.handle_signal(event.seq, event_type)?,
        }
        interpreter.cx.set_state(KeyPrefix::Machine as u16, &interpreter.machine);
        Ok(())
    }
}

/// Executes the state machine for one event.
struct Interpreter<'s, 'c> {
    fsm: &'s Fsm,
    cx: &'s mut Context<'c>,
    machine: MachineState,
}

impl<'s> Interpreter<'s, '_> {
    fn get_state_name(&self) -> &'s str {
        &self.fsm.states[self.machine.state_index]
    }

    fn get_entry_action(&self) -> Option<&'s Entrance> {
        self.fsm.on_enter.get(self.get_state_name())
    }

    /// Unique for each state entry, so that a result that arrives after a transition is detected as
    /// stale.
    fn format_call_name(&self) -> String {
        format!("{}:{}", self.get_state_name(), self.machine.transition_count)
    }

    fn ignore_event(&mut self, event_type: &str) {
        if self.fsm.event_types.contains(event_type) {
            let payload =
                FsmIgnored { state: self.get_state_name().into(), event: event_type.into() };
            self.cx.emit_event(Payload::FsmIgnored(payload));
        }
    }

    fn handle_timer(&mut self, event: &EventRef) -> Result<()> {
        let is_current = self.machine.timer_id.as_deref() == event.id.strip_suffix(":fired");
        let timeout = self.fsm.timeouts.get(self.get_state_name()).filter(|_| is_current);
        timeout.map_or(Ok(()), |timeout| self.apply_transition(&timeout.to, TIMER_FIRED, event.seq))
    }

    fn handle_result(&mut self, event: &EventRef, name: &str) -> Result<()> {
        let Some(entry_action) =
            self.get_entry_action().filter(|_| name == self.format_call_name())
        else {
            self.ignore_event(event.payload.event_type());
            return Ok(());
        };
        let (call, state) = (entry_action.call(), self.machine.state_index);
        let result = call.extract_result(event.payload);
        self.machine.has_open_call = false;
        StateHistory::update(self.cx, state, |history| history.result_seq = Some(event.seq))?;
        if result.is_ok() && call.tool.is_none() {
            self.machine.last_reply_state = Some(state);
        }
        let is_invalid_reply = result.is_err() && call.prompt.is_some();
        let event_type = if is_invalid_reply { MODEL_FAILED } else { event.payload.event_type() };
        match (self.find_target(event_type, event.seq)?, result) {
            (Some(target), _) => return self.apply_transition(target, event_type, event.seq),
            (None, Err(failure)) => {
                self.cx.finish_run(calls::prefix_failure(
                    &format!("state {}", self.get_state_name()),
                    failure,
                ));
                return Ok(());
            }
            (None, Ok(_)) if self.is_terminal() => {}
            (None, Ok(_)) => self.ignore_event(event_type),
        }
        self.process_signals()
    }

    fn handle_signal(&mut self, seq: u64, type_index: usize) -> Result<()> {
        self.machine.buffered_signals.push_back((seq, type_index));
        self.process_signals()?;
        if self.machine.buffered_signals.len() > MAX_BUFFERED_SIGNALS {
            self.machine.buffered_signals.pop_back();
            self.ignore_event(&self.fsm.event_types[type_index]);
        }
        Ok(())
    }

    fn is_terminal(&self) -> bool {
        self.fsm.terminal.iter().any(|state| state == self.get_state_name())
    }

    /// Tries the buffered signals in order until one triggers a transition. Unmatched signals are
    /// dropped only in a state that waits for signals and has no open call, so early signals are
    /// not lost.
    fn process_signals(&mut self) -> Result<()> {
        if self.is_terminal() {
            return if self.machine.has_open_call { Ok(()) } else { self.finish_with_success() };
        }
        let mut event_types = self
            .fsm
            .transitions
            .get(self.get_state_name())
            .into_iter()
            .flat_map(|targets| targets.keys());
        let accepts_signals =
            event_types.any(|event_type| !RESULT_EVENT_TYPES.contains(&event_type.as_str()));
        if !accepts_signals && !self.machine.has_open_call && self.machine.timer_id.is_none() {
            return Err(Error::Invalid(format!(
                "nothing more can move the state {:?}",
                self.get_state_name()
            )));
        }
        let mut buffer_index = 0;
        while let Some(&(seq, type_index)) = self.machine.buffered_signals.get(buffer_index) {
            let event_type = &self.fsm.event_types[type_index];
            if let Some(target) = self.find_target(event_type, seq)? {
                self.machine.buffered_signals.remove(buffer_index);
                self.cx.set_state((KeyPrefix::Signal as u16, type_index), &seq);
                return self.apply_transition(target, event_type, seq);
            }
            if self.machine.has_open_call || !accepts_signals || self.fsm.keep.contains(event_type)
            {
                buffer_index += 1;
            } else {
                self.machine.buffered_signals.remove(buffer_index);
                self.ignore_event(event_type);
            }
        }
        Ok(())
    }

    fn find_target(&mut self, event_type: &str, cause_seq: u64) -> Result<Option<&'s str>> {
        let (fsm, state) = (self.fsm, self.get_state_name());
        let target = fsm.transitions.get(state).and_then(|targets| targets.get(event_type));
        for branch in target.into_iter().flat_map(|target| &target.0) {
            let Some(when) = &branch.when else { return Ok(Some(&branch.to)) };
            let condition_result =
                when.evaluate_bool(&fsm.build_scope(self.cx, when.references(), cause_seq)?);
            if condition_result.map_err(|error| {
                Error::invalid(&format!("transitions.{state}.{event_type}"), error)
            })? {
                return Ok(Some(&branch.to));
            }
        }
        Ok(None)
    }

    /// The new state processes signals when the `FsmTransitioned` event is applied, which keeps
    /// each decision small.
    fn apply_transition(&mut self, to: &str, event_type: &str, cause_seq: u64) -> Result<()> {
        let (from, max_transitions) = (
            self.get_state_name(),
            self.fsm.max_transitions.map_or(DEFAULT_MAX_TRANSITIONS, NonZeroU32::get),
        );
        if self.machine.transition_count == max_transitions {
            let reason = format!(
                "the machine was still in the state {from:?} at max_transitions ({max_transitions})"
            );
            self.cx.finish_run(Outcome::because(OutcomeKind::NoSolution, reason));
            return Ok(());
        }
        if self.machine.has_open_call
            && self
                .get_entry_action()
                .is_some_and(|entry_action| entry_action.call().agent.is_some())
        {
            let (run_id, reason) = (
                self.cx.derive_child_id(&self.format_call_name()),
                format!("its parent left the state {from:?}"),
            );
            self.cx.push_action(Action::CancelChild { run_id, reason });
        }
        self.machine.transition_count += 1;
        self.cx.emit_event(Payload::FsmTransitioned(FsmTransitioned {
            from: from.into(),
            to: to.into(),
            on: event_type.into(),
        }));
        self.enter_state(to, cause_seq)
    }

    fn enter_state(&mut self, state: &str, cause_seq: u64) -> Result<()> {
        let state_index = self.fsm.states.get_index_of(state);
        let machine = &mut self.machine;
        machine.state_index = state_index.ok_or_else(|| {
            self.cx.build_corruption_error("a state is missing from its definition")
        })?;
        (machine.has_open_call, machine.timer_id) = (false, None);
        machine.path.push_back(machine.state_index);
        if machine.path.len() > MAX_PATH_LENGTH {
            machine.path.pop_front();
        }
        StateHistory::update(self.cx, machine.state_index, |history| history.visit_count += 1)?;
        if let Some(timeout) = self.fsm.timeouts.get(state) {
            machine.timer_id = Some(self.cx.peek_event_id());
            let delay_ms = seconds_to_millis(timeout.after_s);
            self.cx.emit_event(Payload::TimerSet(TimerSet { kind: TIMER_KIND.into(), delay_ms }));
        }
        let Some(entry_action) = self.get_entry_action() else { return Ok(()) };
        let scope = self.fsm.build_scope(self.cx, &entry_action.get_references(), cause_seq)?;
        let to_entry_error = |error: String| Error::invalid(&format!("on_enter.{state}"), error);
        let Some(event_type) = entry_action.emit.clone() else {
            self.machine.has_open_call = true;
            let name = self.format_call_name();
            return entry_action
                .call()
                .emit_request(self.cx, &name, &scope, None)?
                .map(to_entry_error)
                .map_or(Ok(()), Err);
        };
        let data = entry_action
            .data
            .as_ref()
            .map(|data| data.render_value(&scope))
            .transpose()
            .map_err(to_entry_error)?;
        let data = Some(data.map_or_else(Json::empty_object, Json::from)).filter(Json::is_object);
        let data = data.ok_or_else(|| to_entry_error("`data` must give an object".into()))?;
        self.cx.emit_event(Payload::Other { event_type, data });
        Ok(())
    }

    fn finish_with_success(&mut self) -> Result<()> {
        let value = if let Some(output) = &self.fsm.output {
            let scope = self.fsm.build_scope(self.cx, output.references(), 0)?;
            output.render_value(&scope).map_err(|error| Error::invalid("output", error))?
        } else {
            let last_reply = self
                .machine
                .last_reply_state
                .map(|state| self.fsm.read_state_result(self.cx, state))
                .transpose()?;
            let text = last_reply.flatten().map_or_else(
                || self.get_state_name().into(),
                |last_reply| answer_text(&last_reply),
            );
            let path: Vec<_> =
                self.machine.path.iter().map(|state| &self.fsm.states[*state]).collect();
            json!({"state": self.get_state_name(), "path": path, "text": text})
        };
        self.cx.finish_run(Outcome::success(value));
        Ok(())
    }
}
