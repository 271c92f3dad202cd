//! A transition: the application of one command to the stored state.

pub mod command;
pub mod decision;
pub mod effect;
mod event_data;
pub mod fold;
mod fold_indexes;
pub mod host;
pub mod reduce;
pub mod run;
mod save;
pub mod span;
pub mod telemetry;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, sync::Arc};

use runlog_common::{Millis, cost, error::Result, kv::Key};
use runlog_proto::{
    catalog::{ContextSummary, EventRef, Outcome, QuestionAnswered, SessionSteered},
    model::Message,
};

use self::{
    command::{Command, Reply},
    effect::{Effect, RunCompletion},
    host::Host,
    run::Run,
};
use crate::{
    run::{lifecycle, resolutions},
    state::{TransactionBuffer, keys::RunKey, run_record::RunRecord},
};

/// The maximum number of other runs and entries that one transition processes. The rest is deferred
/// to an internal timer.
pub const MAX_WORK_UNITS: usize = 256;

pub enum ApplyResult {
    Done(Reply, Vec<Effect>),
    /// The transition has too much data for one transaction. Stage these blobs, and apply the
    /// command again.
    StageBlobs(Vec<(Key, Arc<str>)>),
}

/// Work on another run, in the same transaction. Only one run is open at a time.
pub enum Followup {
    Start(Box<lifecycle::NewRun>),
    Cancel { run: RunKey, reason: String },
    NotifyParent { child: RunKey, outcome: Outcome },
    ExhaustBudget { owner: RunKey, reason: String },
    RecordSummary { session: RunKey, cause: String, summary: ContextSummary },
    RecordTaskCheck { session: RunKey, seq: u64, redacted_task: Option<Message> },
    RecordNotice { run: RunKey, notice: EventRef },
    ReevaluateApproval { run: RunKey, seq: u64, resolution: Arc<resolutions::ResolvedCall> },
    AnswerQuestion { run: RunKey, answer: QuestionAnswered },
    Interrupt { run: RunKey },
    NotifySteering { run: RunKey },
    RecordSteering { session: RunKey, messages: Vec<SessionSteered> },
    RetryReservations { owner: RunKey, group_index: usize },
    ReleasePausedCall { run: RunKey, seq: u64 },
    RetryReservation { owner: RunKey, run: RunKey, seq: u64, next_group_index: Option<usize> },
}

/// The application of one command.
pub struct Transition<'a> {
    pub buffer: &'a mut TransactionBuffer,
    pub host: &'a mut dyn Host,
    pub now: Millis,
    pub effects: Vec<Effect>,
    pub followups: VecDeque<Followup>,
    pub work_units: usize,
    /// The number of decisions that algorithms have made.
    pub decision_count: usize,
    /// The metered cost of those decisions.
    pub decision_cost: cost::Nanos,
    /// The size of the event data that the transition has stored inline in the log.
    pub inline_bytes: usize,
    /// The blobs that it has written.
    pub new_blobs: Vec<(Key, Arc<str>)>,
    /// The awaited runs that it has ended.
    pub ended_awaited_runs: Vec<(RunKey, Outcome)>,
}

/// Applies `command`. The caller keeps the writes only after [`ApplyResult::Done`].
pub fn apply_command(
    buffer: &mut TransactionBuffer,
    host: &mut dyn Host,
    now: Millis,
    command: &Command,
) -> Result<ApplyResult> {
    let mut transition = Transition::new(buffer, host, now);
    let reply = transition.execute_command(command)?;
    while let Some(followup) = transition.followups.pop_front() {
        transition.work_units += 1;
        match transition.execute_followup(followup) {
            // Continue, to collect the other followups' cache misses in the same round trip.
            Err(_) if transition.buffer.has_missed() => {}
            result => result?,
        }
    }
    for (run, outcome) in std::mem::take(&mut transition.ended_awaited_runs) {
        // Only now does its record include the spend of its cancelled children.
        let record = RunRecord::load(transition.buffer, &run)?;
        transition.effects.push(Effect::RunEnded(run, RunCompletion { record, outcome }.into()));
    }
    Ok(match transition.take_blobs_to_stage() {
        None => ApplyResult::Done(reply, transition.effects),
        Some(blobs) => ApplyResult::StageBlobs(blobs),
    })
}

impl<'a> Transition<'a> {
    pub fn new(buffer: &'a mut TransactionBuffer, host: &'a mut dyn Host, now: Millis) -> Self {
        Self {
            buffer,
            host,
            now,
            effects: Vec::new(),
            followups: VecDeque::new(),
            work_units: 0,
            decision_count: 0,
            decision_cost: 0,
            inline_bytes: 0,
            new_blobs: Vec::new(),
            ended_awaited_runs: Vec::new(),
        }
    }

    fn execute_command(&mut self, command: &Command) -> Result<Reply> {
        match command {
            Command::Start(start) => self.start_run(start),
            Command::Cancel { run, reason } => {
                self.update_run(run, |run| run.cancel_run(reason, run::CLIENT_SOURCE))
            }
            Command::Complete { run, outcome } => {
                self.update_run(run, |run| run.complete_run(outcome))
            }
            Command::Append { run, drafts, expected_seq } => self
                .with_run(run, |run| run.append_events(drafts, *expected_seq))
                .map(Reply::Events),
            Command::DecideApproval { run, is_granted, decision } => {
                self.with_run(run, |run| run.decide_approval(*is_granted, decision))
            }
            Command::AnswerQuestion { run, answer } => {
                self.update_run(run, |run| run.answer_question(answer.clone()))
            }
            Command::ResolveCall { run, resolution } => {
                self.resolve_call(run, resolution).map(|()| Reply::Done)
            }
            Command::SendMessage { run, message, on_busy, by, trace, plan } => {
                self.with_run(run, |run| {
                    run.send_message(
                        message.clone(),
                        *on_busy,
                        by.clone(),
                        trace.clone(),
                        plan.as_deref(),
                    )
                })
            }
            Command::StartQueuedTurn { run, job_key, plan } => {
                self.start_queued_turn(run, job_key, plan.as_deref())
            }
            Command::CloseSession { run, reason } => {
                self.update_run(run, |run| run.close_session(reason))
            }
            Command::Report { token, report } => {
                self.handle_report(token, report).map(Reply::Status)
            }
            Command::GrantLease { queued_call, key, admission } => {
                self.grant_queued(queued_call, key, admission)
            }
            Command::RejectCall { queued_call, key, reason } => {
                self.reject_queued(queued_call, key, reason)
            }
            Command::ResendTasks { run, worker_id, session, held_secrets } => self
                .update_run_if_exists(run, |run| {
                    run.resend_tasks(worker_id, *session, held_secrets)
                }),
            Command::ExpireWorkerLeases { run, worker_id } => {
                self.update_run_if_exists(run, |run| run.expire_worker_leases(worker_id))
            }
            Command::FireTimers { run, due_at, as_of, .. } => {
                self.fire_due_timers(run, *due_at, *as_of)
            }
            Command::BeginErasure { run, incarnation, options } => {
                self.begin_erasure(run, *incarnation, options)
            }
            Command::ResumeRestored { run, held_tools } => {
                self.resume_restored_run(run, held_tools.as_ref())
            }
            Command::Control { run, action, by } => {
                self.with_run(run, |run| run.apply_control_action(action, by.clone()))
            }
            Command::RetryParked { run, group } => {
                self.update_run_if_exists(run, |run| run.retry_parked_delivery(*group))
            }
            Command::DropDeliveries { run, group } => {
                self.update_run_if_exists(run, |run| run.drop_deliveries(*group))
            }
        }
    }

    pub fn execute_followup(&mut self, followup: Followup) -> Result<()> {
        match followup {
            Followup::Start(new_run) => self.create_run(*new_run),
            // An earlier child may end the parent before this child, which the parent also started,
            // is created.
            Followup::Cancel { run, reason } if self.is_pending_creation(&run) => {
                self.followups.push_back(Followup::Cancel { run, reason });
                Ok(())
            }
            Followup::Cancel { run, reason } => {
                self.with_run(&run, |run| run.cancel_run(&reason, run::ENGINE_SOURCE))
            }
            Followup::NotifyParent { child, outcome } => self.notify_parent(&child, outcome),
            Followup::ExhaustBudget { owner, reason } => {
                self.with_run(&owner, |run| run.exhaust_budget(reason))
            }
            Followup::RecordSummary { session, cause, summary } => {
                self.with_run(&session, |run| run.record_summary(&cause, summary))
            }
            Followup::RecordTaskCheck { session, seq, redacted_task } => {
                self.with_run(&session, |run| run.record_task_check(seq, redacted_task))
            }
            Followup::RecordNotice { run, notice } => {
                self.with_run(&run, |run| run.record_notice(notice))
            }
            Followup::ReevaluateApproval { run, seq, resolution } => {
                self.with_run(&run, |run| run.reevaluate_approval(seq, &resolution))
            }
            Followup::AnswerQuestion { run, answer } => {
                self.with_run(&run, |run| run.answer_question(answer))
            }
            Followup::Interrupt { run } => self.with_run(&run, |run| run.interrupt_run()),
            Followup::NotifySteering { run } => self.with_run(&run, |run| run.notify_steering()),
            Followup::RecordSteering { session, messages } => {
                self.with_run(&session, |run| run.record_steering(messages))
            }
            Followup::ReleasePausedCall { run, seq } => {
                self.update_run_if_exists(&run, |run| run.release_paused_call(seq)).map(drop)
            }
            Followup::RetryReservations { owner, group_index } => {
                self.with_run(&owner, |run| run.retry_reservations(group_index))
            }
            Followup::RetryReservation { owner, run, seq, next_group_index } => {
                self.with_run(&run, |run| run.retry_reservation(owner, seq, next_group_index))
            }
        }
    }

    fn is_pending_creation(&self, run: &RunKey) -> bool {
        self.followups
            .iter()
            .any(|followup| matches!(followup, Followup::Start(new_run) if new_run.key == *run))
    }

    pub fn update_run(
        &mut self,
        key: &RunKey,
        update: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<Reply> {
        self.with_run(key, update).map(|()| Reply::Done)
    }

    /// Updates a run, unless it has been deleted since the command was created.
    pub fn update_run_if_exists(
        &mut self,
        key: &RunKey,
        update: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<Reply> {
        match self.buffer.get(&key.record_key()) {
            Some(_) => self.update_run(key, update),
            None => Ok(Reply::Done),
        }
    }
}
