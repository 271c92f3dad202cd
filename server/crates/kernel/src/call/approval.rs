//! Tool calls that wait for human approval.

use runlog_common::{
    codec::decode,
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{ApprovalDecision, ApprovalRequested, Ledger, Payload, error_type},
};

use super::{pending_input::format_responder, tool_calls::get_tool_work};
use crate::{
    Failure, Reply,
    state::{
        call::{Call, ToolWork},
        holds::hash_arguments,
        pending_input::InputKind,
    },
    step::run::{CLIENT_SOURCE, ENGINE_SOURCE, EventOrigin, Run},
};

/// How much of the winning decision's reason or arguments an error message quotes.
const MAX_QUOTED_BYTES: usize = 512;

/// A decision in the log.
struct RecordedDecision {
    is_granted: bool,
    decision: ApprovalDecision,
    /// `None` for a decision of formats 1 to 3, of which only `is_granted` is known.
    request_seq: Option<u64>,
}

impl RecordedDecision {
    /// Completes a sentence whose subject is the call.
    fn describe_state(&self) -> String {
        let ApprovalDecision { by, reason, arguments, expired, .. } = &self.decision;
        if *expired {
            return "expired before it was decided".into();
        }
        let quote = |text: &str| names::truncate_text(text, MAX_QUOTED_BYTES);
        let detail = match (arguments, reason) {
            (Some(arguments), _) => format!(", with the arguments {}", quote(arguments.as_str())),
            (None, Some(reason)) => format!(": {}", quote(reason)),
            (None, None) => String::new(),
        };
        let verb = if self.is_granted { "approved" } else { "denied" };
        format!("was {verb} already{}{detail}", format_responder(by))
    }
}

impl Run<'_, '_> {
    pub fn request_approval(&mut self, call: &mut Call, reason: &str) -> Result<()> {
        self.exit_phase(call)?;
        let call_id = &get_tool_work(call)?.call_id;
        let (approval_key, decision_key) =
            (self.key.approval_key(call_id), self.key.approval_decision_key(call_id));
        // A decision identifies its call by `call_id`, so a delayed duplicate must not match
        // another call.
        if [self.transition.buffer.get(&approval_key), self.transition.buffer.get(&decision_key)]
            != [None, None]
        {
            let message = format!("the call id {call_id:?} has been put up for approval before");
            return self.fail_tool_call(
                call.clone(),
                &Failure::new(error_type::INVALID_ARGUMENTS, message),
            );
        }
        self.record_approval_request(call, reason, "approval")
    }

    /// Records an approval request whose id ends with `suffix`, and adds it to the approval
    /// indexes.
    pub fn record_approval_request(
        &mut self,
        call: &mut Call,
        reason: &str,
        suffix: &str,
    ) -> Result<()> {
        let request = self.load_tool_request(call)?;
        let hold = self.is_at_most_once(call).then(|| self.find_hold(call)).transpose()?;
        let held_by = hold.flatten().map(|hold| hold.causes).unwrap_or_default();
        if !held_by.is_empty() {
            self.transition
                .buffer
                .set(self.build_hold_waiter_key(&request.name, call.seq), Default::default());
        }
        let approval_request = ApprovalRequested {
            call_id: request.call_id,
            name: request.name,
            arguments: request.arguments,
            reason: reason.into(),
            held_by,
        };
        let expiry_ms = self.get_tool_rules(call).approval_expiry_ms;
        self.record_pending_input(
            call,
            suffix,
            Payload::ApprovalRequested(approval_request),
            expiry_ms,
        )
    }

    /// Removes the tool call at `seq` from the approval indexes.
    pub fn clear_approval_request(&mut self, tool: &ToolWork, seq: u64) -> Result<()> {
        if !tool.held_by.is_empty() {
            self.transition.buffer.clear(self.build_hold_waiter_key(&tool.name, seq));
        }
        self.clear_pending_input(InputKind::Approval, &tool.call_id)
    }

    pub fn decide_approval(
        &mut self,
        is_granted: bool,
        decision: &ApprovalDecision,
    ) -> Result<Reply> {
        self.check_not_restored()?;
        let call_id = &decision.call_id;
        self.transition.buffer.prefetch(self.key.approval_decision_key(call_id));
        if let Some(call) = self.find_waiting_call(InputKind::Approval, call_id)? {
            let arguments = self.validate_correction(&call, decision.arguments.as_ref())?;
            let decision = ApprovalDecision { arguments, ..decision.clone() };
            return self
                .record_decision(call, is_granted, decision, CLIENT_SOURCE)
                .map(|()| Reply::Done);
        }
        let state = match self.read_decision(call_id)? {
            Some(recorded) if self.is_same_decision(&recorded, is_granted, decision)? => {
                return Ok(Reply::AlreadyDecided { by: recorded.decision.by });
            }
            Some(recorded) => recorded.describe_state(),
            None => self.describe_unanswered_call("approval"),
        };
        Err(self.build_not_pending_error(call_id, &state))
    }

    /// Returns `arguments` if they differ from those of `call`. Fails if its tool rejects them.
    fn validate_correction(
        &mut self,
        call: &Call,
        arguments: Option<&Json>,
    ) -> Result<Option<Json>> {
        let Some(arguments) = arguments else { return Ok(None) };
        let request = self.load_tool_request(call)?;
        let tool = self.definition.get_tool(&request.name).filter(|_| !call.is_step());
        if let Some(message) = tool.and_then(|tool| tool.find_argument_error(arguments)) {
            return Err(Error::Invalid(message));
        }
        let is_changed = hash_arguments(arguments) != hash_arguments(&request.arguments);
        Ok(is_changed.then(|| arguments.clone()))
    }

    pub(super) fn load_corrected_arguments(&mut self, call: &Call) -> Result<Option<Json>> {
        let Some(seq) = get_tool_work(call)?.correction_seq else { return Ok(None) };
        match self.load_payload(seq)? {
            Payload::ApprovalGranted(decision) => Ok(decision.arguments),
            _ => Err(Error::Corrupt(format!("event {seq} is not an approval"))),
        }
    }

    /// Returns the decision on the latest approval request of `call_id`.
    fn read_decision(&mut self, call_id: &str) -> Result<Option<RecordedDecision>> {
        let repeat_seq =
            self.transition.buffer.read::<u64>(&self.key.repeated_approval_key(call_id))?;
        let value = self.transition.buffer.get(&self.key.approval_decision_key(call_id));
        let Some(value) = value.filter(|_| !self.record.is_erased) else { return Ok(None) };
        if let Ok(is_granted) = decode(&value) {
            let decision = ApprovalDecision::default();
            return Ok(Some(RecordedDecision { is_granted, decision, request_seq: None }));
        }
        let seq: u64 = decode(&value)?;
        if repeat_seq.is_some_and(|repeat_seq| seq < repeat_seq) {
            return Ok(None);
        }
        let (is_granted, decision) = match self.load_payload(seq)? {
            Payload::ApprovalGranted(decision) => (true, decision),
            Payload::ApprovalDenied(decision) => (false, decision),
            _ => return Err(Error::Corrupt(format!("event {seq} is not a decision"))),
        };
        let request_seq = self.load_event(seq, 0)?.0.cause_seq;
        Ok(Some(RecordedDecision { is_granted, decision, request_seq }))
    }

    fn is_same_decision(
        &mut self,
        recorded: &RecordedDecision,
        is_granted: bool,
        decision: &ApprovalDecision,
    ) -> Result<bool> {
        if recorded.is_granted != is_granted || recorded.decision.expired {
            return Ok(false);
        }
        let mut approved_arguments = recorded.decision.arguments.clone();
        // Arguments that equal those of the request are not recorded.
        if let (None, Some(_), Some(seq)) =
            (&approved_arguments, &decision.arguments, recorded.request_seq)
            && let Payload::ToolRequested(request) = self.load_payload(seq)?
        {
            approved_arguments = Some(request.arguments);
        }
        Ok(approved_arguments.as_ref().map(hash_arguments)
            == decision.arguments.as_ref().map(hash_arguments))
    }

    pub fn expire_approval(&mut self, call: Call) -> Result<()> {
        let decision = ApprovalDecision {
            call_id: get_tool_work(&call)?.call_id.clone(),
            reason: Some("nobody answered in time".into()),
            expired: true,
            ..ApprovalDecision::default()
        };
        self.record_decision(call, false, decision, ENGINE_SOURCE)
    }

    pub fn record_decision(
        &mut self,
        mut call: Call,
        is_granted: bool,
        decision: ApprovalDecision,
        source: &'static str,
    ) -> Result<()> {
        self.exit_phase(&mut call)?;
        self.put_call(call.clone());
        let key = self.key.approval_decision_key(&decision.call_id);
        let suffix = match self.transition.buffer.get(&key) {
            Some(_) => format!("decision:{}", self.record.next_seq),
            None => "decision".into(),
        };
        let origin =
            EventOrigin { source: source.into(), ..EventOrigin::from_call(&call, &suffix) };
        if is_granted {
            self.record_event(origin, Payload::ApprovalGranted(decision))?;
            let mut call = self.load_call(call.key)?;
            if get_tool_work(&call)?.correction_seq.is_some() {
                // The guards have checked only the original arguments.
                call.guard_result = None;
            }
            // A restored call requests approval before its own run's guards and schema check it.
            return self.settle_and_readmit(call, Ledger::default(), 0);
        }
        let mut message =
            decision.reason.clone().unwrap_or_else(|| "the call was not approved".into());
        if self.is_at_most_once(&call)
            && let Some(hold) = self.find_hold(&call)?
        {
            message = format!("{message}\nIt needed approval because {}.", hold.reason);
        }
        self.record_event(origin, Payload::ApprovalDenied(decision))?;
        self.fail_denied_call(call, message)
    }

    /// The failure spends a step, so it may have to wait for the budget.
    pub fn fail_denied_call(&mut self, call: Call, message: String) -> Result<()> {
        let mut call = Call { denial_message: Some(message.clone()), ..call };
        // A call has no reservation if no budget applied to it, or if format 3 stored it at a resume.
        if call.reservation == Ledger::default() {
            let Some(reserved_call) = self.reserve_step(call)? else { return Ok(()) };
            call = reserved_call;
        }
        self.fail_tool_call(call, &Failure::new(error_type::APPROVAL_DENIED, message))
    }
}
