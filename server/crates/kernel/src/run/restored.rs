//! A run that was restored from a log is paused: it has the state derived from its log, and no
//! scheduled work. Resuming it starts the calls, timers and deliveries that are open in the log.

use runlog_agent::UNKNOWN_DEFINITION;
use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result, try_collect_all},
    kv::entry_kind::EntryKind,
};
use runlog_proto::catalog::{Payload, ToolsHeld};

use crate::{
    Reply, Transition,
    call::tool_calls::{build_unknown_outcome_failure, get_tool_work},
    state::{
        call::{Call, CallKey, Phase, Work},
        index::{InternalTimer, Timer},
        keys::RunKey,
        log,
        restored::PauseState,
        run_record::RunRecord,
    },
    step::run::Run,
};

/// A scan limit above the number of entries or log batches of any run.
pub const UNLIMITED_SCAN: usize = 10_000_000;
const INTERRUPTED_REASON: &str = "the log that this run was made from ends during the attempt";

impl Transition<'_> {
    pub(crate) fn resume_restored_run(
        &mut self,
        key: &RunKey,
        held_tools: Option<&ToolsHeld>,
    ) -> Result<Reply> {
        let Some(record) = RunRecord::find(self.buffer, key)?.filter(|record| record.is_restored)
        else {
            return Ok(Reply::Done);
        };
        self.with_run(key, |run| run.resume_restored_work(held_tools))?;
        Ok(if record.end.is_none() { Reply::Resumed } else { Reply::Done })
    }
}

impl Run<'_, '_> {
    pub fn check_not_restored(&self) -> Result<()> {
        if self.record.is_restored && self.is_open() {
            let message = format!("{} is paused: import it again with --resume", self.key);
            return Err(Error::Rejected(ErrorReason::RunPaused, message));
        }
        Ok(())
    }

    fn resume_restored_work(&mut self, held_tools: Option<&ToolsHeld>) -> Result<()> {
        let pause: PauseState =
            self.transition.buffer.read(&self.key.pause_key())?.unwrap_or_default();
        self.transition.buffer.clear(self.key.pause_key());
        self.record.is_restored = false;
        if self.is_open() {
            self.check_resumable()?;
            let run_started: Payload = self.load_payload(0)?;
            self.count_usage(&run_started);
            self.restore_timers()?;
            self.schedule_queued_turn();
            // The log does not record whether its session has messages for it.
            self.record.turn.iter_mut().for_each(|turn| turn.may_be_steered = true);
        } else if self.record.open_child_count > 0 {
            self.schedule_continuation();
        }
        self.restore_deliveries(&pause)?;
        self.pause_if_agent_is_paused()?;
        if let Some(held_tools) =
            held_tools.filter(|_| self.is_open() && self.record.ancestors.is_empty())
        {
            self.hold_tools(held_tools.clone())?;
        }
        let calls = self.list_entries(EntryKind::Request, UNLIMITED_SCAN);
        try_collect_all(
            calls.iter().map(|(_, call)| self.resume_call(decode::<Call>(call)?.key, &pause)),
        )
    }

    fn check_resumable(&mut self) -> Result<()> {
        let reason = if self.record.definition_hash == UNKNOWN_DEFINITION {
            "the file lacks its definition, and no agent here resolves to the same. Export it with \
             --whole, or fork it"
        } else if self.has_external_algorithm() && self.find_algorithm_group()?.is_none() {
            "start the worker that runs its algorithm, and try again"
        } else {
            return Ok(());
        };
        Err(Error::Rejected(ErrorReason::RunPaused, format!("{} stays paused: {reason}", self.key)))
    }

    fn restore_timers(&mut self) -> Result<()> {
        if let Some(deadline) = self.record.get_deadline() {
            self.set_timer(InternalTimer::Deadline, deadline);
        }
        for (_, timer) in self.list_entries(EntryKind::Timer, UNLIMITED_SCAN) {
            let Timer { seq, due_at, .. } = decode(&timer)?;
            self.set_timer(InternalTimer::Timer(seq), due_at);
        }
        Ok(())
    }

    fn restore_deliveries(&mut self, pause: &PauseState) -> Result<()> {
        for group in self.load_groups()?.iter() {
            let Some(first_seq) = pause.deliveries.get(&group.name) else { continue };
            // A group that already has a later event to deliver, such as a cancellation, cannot be
            // rewound.
            if self.get_call(CallKey::Delivery(group.id))?.is_none() {
                let events = log::read_events(
                    self.transition.buffer,
                    &self.key,
                    *first_seq,
                    UNLIMITED_SCAN,
                )?;
                for event in events.iter().filter(|event| group.matches_event(&event.envelope)) {
                    self.route_to_group(group, &event.envelope)?;
                }
            }
        }
        Ok(())
    }

    fn resume_call(&mut self, key: CallKey, pause: &PauseState) -> Result<()> {
        let should_resume = |call: &Call, is_active| is_active || call.can_outlive_run();
        let Some(call) = self.get_call(key)?.filter(|call| should_resume(call, self.is_active()))
        else {
            return Ok(());
        };
        match (&call.work, pause.interrupted_seqs.binary_search(&call.seq).is_ok()) {
            (Work::Tool(_), true) if pause.has_foreign_idempotency_keys => {
                self.fail_tool_call(call, &build_unknown_outcome_failure(INTERRUPTED_REASON))
            }
            (Work::Tool(_), true) if !self.can_retry_tool_call(&call) => {
                self.handle_lost_tool_attempt(call, INTERRUPTED_REASON)
            }
            (Work::Tool(_), _) => self.resume_tool_call(call),
            (_, true) => self.handle_lost_attempt(call, INTERRUPTED_REASON, false),
            (_, false) => self.admit_call(call),
        }
    }

    /// An approval in the log applied to the original run, which may have used it since, so it is
    /// requested again.
    fn resume_tool_call(&mut self, call: Call) -> Result<()> {
        let needed_approval =
            get_tool_work(&call)?.is_approved || matches!(call.phase, Phase::AwaitingApproval);
        let needs_new_approval = needed_approval && self.get_tool_settings(&call).is_some();
        self.admit_call(Call { needs_new_approval, ..call })
    }

    /// A call awaits approval with a reservation, because either decision spends a step.
    pub fn repeat_approval_request(&mut self, call: Call) -> Result<()> {
        let Some(mut call) = self.reserve_step(call)? else { return Ok(()) };
        call.needs_new_approval = false;
        let reason = "this call needed approval before its run was forked, imported or retried";
        let seq = self.record.next_seq;
        let key = self.key.repeated_approval_key(&get_tool_work(&call)?.call_id);
        self.transition.buffer.write(key, &seq);
        self.record_approval_request(&mut call, reason, &format!("approval:{seq}"))
    }
}
