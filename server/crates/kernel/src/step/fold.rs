//! Applies events to a run's state. All state that derives from the log is set only here, so the
//! log alone can rebuild it.

use runlog_common::{error::Result, kv::entry_kind::EntryKind};
use runlog_proto::{
    Money,
    catalog::{Ledger, Payload, ToolCompleted, ToolFailed},
    ids,
    model::Usage,
};

use super::run::Run;
use crate::state::{
    call::{Call, CallKey, MemoryWork, ModelWork, Phase, ToolWork, Work},
    index::Timer,
    log::Envelope,
    run_record::RunEnd,
};

/// Returns the amount that `payload` adds to the ledger.
pub fn get_spend(payload: &Payload) -> Ledger {
    let build_ledger = |steps, usage: &Usage, cost: Option<Money>| Ledger {
        steps,
        tokens: usage.total_tokens,
        cost: cost.unwrap_or_default(),
    };
    match payload {
        Payload::LlmCompleted(reply) => build_ledger(1, &reply.usage, reply.cost),
        Payload::LlmWithheld(reply) => build_ledger(1, &reply.usage, reply.cost),
        Payload::GuardVerdict(verdict) => build_ledger(
            (verdict.usage != Usage::default()).into(),
            &verdict.usage,
            Some(verdict.cost),
        ),
        Payload::LlmAttemptFailed(failure) => {
            build_ledger(0, &failure.usage.unwrap_or_default(), failure.cost)
        }
        Payload::ContextSummary(summary) => build_ledger(0, &summary.usage, summary.cost),
        Payload::ToolCompleted(_) | Payload::ToolFailed(_) => Ledger::STEP,
        Payload::ChildCompleted(child) => child.ledger,
        _ => Ledger::default(),
    }
}

impl Run<'_, '_> {
    /// An event that concerns a request or a timer has that event as its cause.
    pub fn fold_event(&mut self, event: &Envelope, payload: &Payload) -> Result<()> {
        self.record.next_seq = event.seq + 1;
        self.record.ledger = self.record.ledger + get_spend(payload);
        self.fold_session(event, payload);
        self.fold_notices(event, payload);
        self.fold_indexes(event, payload);
        match payload {
            Payload::RunStarted(start) => self.record.labels.clone_from(&start.labels),
            Payload::RunCompleted(outcome) => {
                self.record.pause = None;
                self.record.error_type = outcome.find_error_type().map(String::from);
                self.record.end =
                    Some(RunEnd { kind: outcome.kind, seq: event.seq, ended_at: event.time });
            }
            Payload::RunPaused(paused) => self.record.pause = Some(paused.reason),
            Payload::RunResumed(_) => self.record.pause = None,
            Payload::RunRetried(retried) => self.record.retried_by = Some(retried.run_id.clone()),
            Payload::BudgetChanged(changed) => self.record.budget = changed.budget,
            Payload::MapResults(page) => self.record.failed_item_count += page.failed.len() as u64,
            Payload::ToolRepeated(_) => self.update_call(event, |call| call.is_repeat = true)?,
            Payload::ResultReused(_) => {
                self.update_call(event, |call| call.is_reuse_checked = true)?
            }
            Payload::RunInterrupted(_) => self.record.interruption = Some(Default::default()),
            Payload::LlmRequested(request) => {
                // An interrupted run records no other model request.
                if let Some(interruption) = &mut self.record.interruption {
                    interruption.message_check_seq = Some(event.seq);
                }
                let model =
                    request.request.model.as_ref().or(self.definition.resolved.model.as_ref());
                let (tag, model) = (request.tag.clone(), model.cloned().unwrap_or_default());
                let model = self.select_initial_model(model, event.time);
                self.open_call(event, Work::Model(ModelWork { tag, model, ..Default::default() }));
            }
            Payload::ToolRequested(request) => {
                let (call_id, name) = (request.call_id.clone(), request.name.clone());
                self.add_to_order_group(&name, event.seq);
                let work = ToolWork {
                    call_id,
                    name,
                    is_approved: false,
                    held_by: Vec::new(),
                    step: request.step,
                    unstarted_count: 0,
                    correction_seq: None,
                    answer_seq: None,
                };
                self.open_call(event, Work::Tool(work));
            }
            Payload::ValidateRequested(request) => {
                self.open_call(event, Work::Validation(request.validator.clone()));
            }
            Payload::MemoryRequested(request) => {
                let (op, tag, is_write_back) = (request.op, request.tag.clone(), !self.is_open());
                self.open_call(event, Work::Memory(MemoryWork { op, tag, is_write_back }));
            }
            Payload::ToolStarted(tool_started) => {
                self.update_call(event, |call| call.attempt_count = tool_started.attempt)?;
            }
            Payload::StepAttemptFailed(failure) => self.update_call(event, |call| {
                if let Work::Tool(tool) = &mut call.work {
                    tool.unstarted_count += u32::from(failure.retry_in_ms.is_none());
                }
            })?,
            Payload::ApprovalRequested(request) => {
                self.update_call(event, |call| {
                    call.phase = Phase::AwaitingApproval;
                    if let Work::Tool(tool) = &mut call.work {
                        tool.is_approved = false;
                        tool.held_by.clone_from(&request.held_by);
                    }
                })?;
            }
            Payload::ApprovalGranted(decision) => self.update_call(event, |call| {
                call.phase = Phase::Ready;
                if let Work::Tool(tool) = &mut call.work {
                    tool.is_approved = true;
                    if decision.arguments.is_some() {
                        tool.correction_seq = Some(event.seq);
                    }
                }
            })?,
            Payload::QuestionAsked(_) => {
                self.update_call(event, |call| call.phase = Phase::AwaitingAnswer)?
            }
            Payload::QuestionAnswered(_) | Payload::QuestionExpired(_) => {
                self.update_call(event, |call| {
                    call.phase = Phase::Ready;
                    if let Work::Tool(tool) = &mut call.work {
                        tool.answer_seq = Some(event.seq);
                    }
                })?
            }
            Payload::LlmAttemptFailed(failure) => {
                // A fork may have an agent with other models.
                let resolved = &self.definition.resolved;
                let fallback_model = failure.fallback_model.as_ref().filter(|model| {
                    resolved.fallback_models.contains(model)
                        || resolved.model.as_ref() == Some(model)
                });
                if let Some(model) = fallback_model {
                    self.record.fallback = Some((model.clone(), event.time));
                }
                self.update_call(event, |call| {
                    if let Work::Model(work) = &mut call.work {
                        work.failure_count += 1;
                        fallback_model.into_iter().for_each(|model| work.switch_model(model));
                    }
                })?
            }
            Payload::ToolCompleted(ToolCompleted { name, .. })
            | Payload::ToolFailed(ToolFailed { name, .. }) => {
                self.close_call(event);
                event.cause_seq.into_iter().for_each(|seq| self.remove_from_order_group(name, seq));
            }
            Payload::LlmCompleted(_)
            | Payload::LlmFailed(_)
            | Payload::MemoryCompleted(_)
            | Payload::MemoryFailed(_)
            | Payload::ValidateCompleted(_) => {
                self.close_call(event);
            }
            Payload::TimerSet(timer_set) => {
                let (id, kind, due_at) = (
                    event.id.clone(),
                    timer_set.kind.clone(),
                    event.time.saturating_add(timer_set.delay_ms),
                );
                self.put_entry(
                    EntryKind::Timer.build_key(event.seq),
                    &Timer { id, seq: event.seq, kind, due_at },
                );
            }
            Payload::TimerFired(_) => {
                event.cause_seq.map(|seq| self.remove_entry(&EntryKind::Timer.build_key(seq)));
            }
            Payload::ChildStarted(child) => {
                self.record.open_child_count += 1;
                self.put_entry(EntryKind::Child.build_key(&child.child_run_id), &());
            }
            Payload::ChildCompleted(child) => {
                self.record.open_child_count = self.record.open_child_count.saturating_sub(1);
                self.remove_entry(&EntryKind::Child.build_key(&child.child_run_id));
            }
            _ => {}
        }
        Ok(())
    }

    fn open_call(&mut self, request: &Envelope, work: Work) {
        self.record.open_call_count += u32::from(self.is_open());
        let key = CallKey::Request(request.seq);
        self.put_call(Call::new(key, request.seq, request.id.clone(), work));
    }

    /// Returns the open call whose request is the cause of `event`.
    pub fn find_cause_call(&mut self, event: &Envelope) -> Result<Option<Call>> {
        event.cause_seq.map_or(Ok(None), |seq| self.get_call(CallKey::Request(seq)))
    }

    fn update_call(&mut self, event: &Envelope, update: impl FnOnce(&mut Call)) -> Result<()> {
        if let Some(mut call) = self.find_cause_call(event)? {
            update(&mut call);
            self.put_call(call);
        }
        Ok(())
    }

    fn close_call(&mut self, result: &Envelope) {
        debug_assert_eq!(ids::request_of(&result.id), Some(&*result.cause));
        let was_counted = self.is_open();
        self.record.open_call_count =
            self.record.open_call_count.saturating_sub(was_counted.into());
        result.cause_seq.into_iter().for_each(|seq| self.remove_call(CallKey::Request(seq)));
    }
}
