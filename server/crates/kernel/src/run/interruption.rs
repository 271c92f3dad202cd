//! Interruption: a cancellation that waits for the at-most-once calls in flight.
//!
//! An interrupted run makes no decision and starts no call. It interrupts its children, and is
//! cancelled once they and its own calls with a side effect have ended.
//!
//! A session's history has only messages that have passed the enforcing input guards. So a turn
//! also completes its input checks, and starts one if its message is still unchecked.

use runlog_common::{
    codec::decode,
    error::Result,
    kv::{Key, Row, entry_kind::EntryKind},
};
use runlog_proto::{
    catalog::{LlmRequested, Payload, RunInterrupted},
    guard::Stage,
    memory::MemoryOp,
};

use crate::{
    Followup, MAX_WORK_UNITS,
    state::{
        call::{Call, CallKey, Phase, Work},
        keys,
        run_record::Interruption,
    },
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

const CANCEL_REASON: &str = "a new message interrupted the turn";
/// The id of `runlog.run.interrupted`, after the run's id.
const EVENT_ID_SUFFIX: &str = "cancel:interrupted";
/// The tag of the model request with which guards check the message of an interrupted turn.
const MESSAGE_CHECK_TAG: &str = "runlog.message_check";
const CALLS_PER_SCAN: usize = 256;

impl Run<'_, '_> {
    pub fn interrupt_run(&mut self) -> Result<()> {
        if !self.is_open() || self.record.interruption.is_some() {
            return Ok(());
        }
        let origin = self.build_singleton_origin(EVENT_ID_SUFFIX, ENGINE_SOURCE);
        self.record_event(origin, Payload::RunInterrupted(RunInterrupted {})).map(drop)
    }

    /// Whether `call` must not be dispatched, because its run has been interrupted.
    pub fn is_stopped_by_interruption(&self, call: &Call) -> bool {
        self.record.interruption.is_some()
            && matches!(call.key, CallKey::Request(_))
            && !self.must_finish_call(call)
    }

    /// Whether `call` is the request that [`Run::request_message_check`] recorded.
    pub fn is_message_check(&self, call: &Call) -> bool {
        let progress = self.record.interruption.as_ref();
        progress.is_some_and(|progress| progress.message_check_seq == Some(call.seq))
    }

    /// Whether the cancellation waits for `call`.
    fn must_finish_call(&self, call: &Call) -> bool {
        self.has_effect_in_flight(call) || self.is_turn_input_check(call)
    }

    /// Whether guards are checking a model request that may have messages of the session.
    fn is_turn_input_check(&self, call: &Call) -> bool {
        let Work::Check(check) = &call.work else { return false };
        matches!(check.original_work, Work::Model(_))
            && check.original_attempt_count == 0
            // It may wait for a reservation that only the cancellation releases.
            && !matches!(call.phase, Phase::AwaitingBudget(_))
            && self.get_session_turn().is_some()
            && self.is_enforced(Stage::Input)
    }

    /// Whether dropping `call` would leave the outcome of a side effect unknown.
    fn has_effect_in_flight(&self, call: &Call) -> bool {
        match &call.work {
            Work::Tool(_) => call.get_lease().is_some() && self.is_at_most_once(call),
            Work::Memory(work) => call.get_lease().is_some() && work.op != MemoryOp::Recall,
            // Guards are checking the result.
            Work::Check(_) => {
                let checked_call = call.clone().without_check();
                checked_call.count_started_attempts() > 0 && self.is_at_most_once(&checked_call)
            }
            _ => false,
        }
    }

    /// Continues the run's interruption, if it has one, and cancels the run when that is safe.
    pub fn advance_interruption(&mut self) -> Result<()> {
        let is_running = self.is_open() && !self.record.is_restored;
        let Some(mut progress) = self.record.interruption.clone().filter(|_| is_running) else {
            return Ok(());
        };
        self.interrupt_children(&mut progress)?;
        let has_unfinished_call = self.find_unfinished_call(&mut progress)?;
        let is_check_requested = progress.message_check_seq.is_some();
        self.record.interruption = Some(progress);
        if has_unfinished_call || self.record.open_child_count > 0 {
            return Ok(());
        }
        if !is_check_requested && self.has_unchecked_message()? {
            self.request_message_check()?;
            // This admits the request, and then calls this function again.
            return self.reduce_events();
        }
        self.cancel_run(CANCEL_REASON, ENGINE_SOURCE)
    }

    /// Records a model request that is never sent. It needs no messages, because guards check an
    /// unchecked task with any request.
    fn request_message_check(&mut self) -> Result<()> {
        let cause = self.build_singleton_origin(EVENT_ID_SUFFIX, ENGINE_SOURCE).id;
        let llm_request =
            LlmRequested { request: Default::default(), tag: MESSAGE_CHECK_TAG.into(), conv: None };
        let origin = EventOrigin::from_cause(&cause, "guard:message");
        self.record_event(origin, Payload::LlmRequested(llm_request)).map(drop)
    }

    fn list_entries_after(
        &mut self,
        kind: EntryKind,
        last_key: &Option<Key>,
        limit: usize,
    ) -> Vec<Row> {
        let range =
            last_key.iter().fold(kind.to_key_range(), |range, key| range.with_start_after(key));
        self.flush_record();
        self.record.entries.scan(self.transition.buffer, &self.key, &range, limit)
    }

    /// Interrupts as many children as fit in this transition, and schedules a continuation for the
    /// rest.
    fn interrupt_children(&mut self, progress: &mut Interruption) -> Result<()> {
        let capacity = MAX_WORK_UNITS.saturating_sub(self.transition.work_units);
        let children =
            self.list_entries_after(EntryKind::Child, &progress.last_child_key, capacity + 1);
        if children.len() > capacity {
            self.schedule_continuation();
        }
        for (key, _) in children.into_iter().take(capacity) {
            let (_, id): (u16, String) = keys::unpack(&key)?;
            self.transition.work_units += 1;
            self.followups.push(Followup::Interrupt { run: self.key.with_id(id) });
            progress.last_child_key = Some(key);
        }
        Ok(())
    }

    /// Whether the cancellation waits for any call. No call that a scan has passed can start any
    /// more, so each scan continues at the call where the last one stopped.
    fn find_unfinished_call(&mut self, progress: &mut Interruption) -> Result<bool> {
        loop {
            let calls = self.list_entries_after(
                EntryKind::Request,
                &progress.last_call_key,
                CALLS_PER_SCAN,
            );
            let is_last_page = calls.len() < CALLS_PER_SCAN;
            for (key, value) in calls {
                if self.must_finish_call(&decode(&value)?) {
                    return Ok(true);
                }
                progress.last_call_key = Some(key);
            }
            if is_last_page {
                return Ok(false);
            }
        }
    }
}
