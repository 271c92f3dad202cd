//! Pausing. A paused run and its descendants start no attempt, and everything else continues.
//!
//! A pause writes only the run's status key, which a descendant reads before each dispatch. A call
//! that finds it paused waits in an index under that run, and a resume releases those calls.

use std::sync::Arc;

use runlog_common::{
    error::{Error, ErrorReason, Result},
    kv::{Key, KeyRange},
};
use runlog_proto::catalog::{PauseReason, Payload, RunPaused, RunResumed};

use crate::{
    Followup, MAX_WORK_UNITS,
    state::{
        call::{Call, CallKey, Phase},
        keys, paused_agents,
    },
    step::run::{CLIENT_SOURCE, ENGINE_SOURCE, Run},
};

const RELEASED_CALLS_PER_TRANSITION: usize = MAX_WORK_UNITS / 4;

impl Run<'_, '_> {
    /// An operator's pause replaces a budget's, so that raising the budget does not end it.
    pub fn pause_run(&mut self, pause: RunPaused, source: &'static str) -> Result<()> {
        let is_paused = self
            .record
            .pause
            .is_some_and(|reason| reason == pause.reason || reason == PauseReason::Operator);
        if is_paused || !self.is_open() {
            return Ok(());
        }
        self.record_control_event(Payload::RunPaused(pause), source)
    }

    /// For a run that has just been started or restored.
    pub fn pause_if_agent_is_paused(&mut self) -> Result<()> {
        let agent = &self.record.agent;
        if !paused_agents::load_names(self.transition.buffer, &self.key.tenant)?.contains(agent) {
            return Ok(());
        }
        let message = Some(format!("the agent {agent:?} is paused"));
        self.pause_run(
            RunPaused { reason: PauseReason::Operator, message, by: None },
            ENGINE_SOURCE,
        )
    }

    pub fn check_can_resume(&mut self) -> Result<()> {
        self.check_not_restored()?;
        match self.record.find_pause(self.transition.buffer, &self.key)? {
            Some((owner, _)) if self.is_open() && self.record.pause.is_none() => {
                let message = format!("{} is paused by its ancestor: resume {owner:?}", self.key);
                Err(Error::Rejected(ErrorReason::RunPaused, message))
            }
            _ => Ok(()),
        }
    }

    /// Does nothing unless the run itself is paused. A budget that is still exhausted pauses it
    /// again.
    pub fn resume_run(&mut self, by: Option<String>) -> Result<()> {
        if self.record.pause.is_none() {
            return Ok(());
        }
        self.record_control_event(Payload::RunResumed(RunResumed { by }), CLIENT_SOURCE)?;
        self.record.is_resuming = true;
        self.continue_waiting_calls()
    }

    /// Continues the calls that wait for this run's budget or resumption, as far as one transition
    /// can.
    pub fn continue_waiting_calls(&mut self) -> Result<()> {
        self.retry_reservations(0)?;
        if !self.record.is_resuming || self.record.pause.is_some() {
            return Ok(());
        }
        let range = KeyRange::from_prefix(&self.key.paused_calls_prefix());
        let rows = self.transition.buffer.scan(&range, RELEASED_CALLS_PER_TRANSITION + 1);
        self.record.is_resuming = rows.len() > RELEASED_CALLS_PER_TRANSITION;
        if self.record.is_resuming {
            self.schedule_continuation();
        }
        for (key, _) in rows.into_iter().take(RELEASED_CALLS_PER_TRANSITION) {
            let (id, seq): (String, u64) = keys::unpack_suffix(&range, &key)?;
            self.transition.buffer.clear(key);
            self.followups.push(Followup::ReleasePausedCall { run: self.key.with_id(id), seq });
        }
        Ok(())
    }

    pub fn release_paused_call(&mut self, seq: u64) -> Result<()> {
        let call = self.get_call(CallKey::Request(seq))?;
        if let Some(mut call) = call.filter(|call| matches!(call.phase, Phase::Paused(_))) {
            self.exit_phase(&mut call)?;
            self.mark_ready(call);
        }
        Ok(())
    }

    /// Makes `call` wait if its run or an ancestor is paused. Returns whether it did. The call keeps
    /// its reservation.
    pub fn pause_call_if_needed(&mut self, call: &mut Call) -> Result<bool> {
        if call.can_outlive_run() {
            return Ok(false);
        }
        let Some((owner, _)) = self.record.find_pause(self.transition.buffer, &self.key)? else {
            return Ok(false);
        };
        self.exit_phase(call)?;
        self.transition
            .buffer
            .set(self.build_paused_call_key(&owner, call.seq), Default::default());
        self.put_call(Call { phase: Phase::Paused(owner), ..call.clone() });
        Ok(true)
    }

    pub fn build_paused_call_key(&self, owner: &Arc<str>, seq: u64) -> Key {
        keys::extend(&self.key.with_id(owner.clone()).paused_calls_prefix(), (&*self.key.id, seq))
    }
}
