//! What a person who decides a call may read about it: its request, and its decision.

use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    names,
};
use runlog_config::Scope;
use runlog_kernel::state::{
    TransactionBuffer,
    keys::RunKey,
    log,
    pending_input::{InputKind, PendingInput},
    run_record::RunRecord,
};
use runlog_proto::{limits::MAX_INLINE_BYTES, v1};
use serde::Deserialize;

use crate::{Caller, Engine};

#[derive(Clone, Copy, PartialEq)]
enum DecisionKind {
    Approval,
    Question,
    UnknownOutcome,
}

/// The event that makes a call wait for a person.
struct DecisionRequest<'a> {
    kind: DecisionKind,
    run: &'a RunKey,
    call_id: &'a str,
    seq: u64,
}

impl DecisionKind {
    fn from_event_type(event_type: &str) -> Option<Self> {
        match event_type {
            "aaa.approval.requested" => Some(Self::Approval),
            "runlog.question.asked" => Some(Self::Question),
            "aaa.tool.requested" => Some(Self::UnknownOutcome),
            _ => None,
        }
    }
}

impl DecisionRequest<'_> {
    fn is_pending(&self, buffer: &mut TransactionBuffer, record: &RunRecord) -> Result<bool> {
        let input_kind = match self.kind {
            DecisionKind::Approval => InputKind::Approval,
            DecisionKind::Question => InputKind::Question,
            DecisionKind::UnknownOutcome => {
                let keys = record.list_unresolved_keys(self.run, self.call_id, self.seq);
                return Ok(keys.iter().any(|key| buffer.get(key).is_some()));
            }
        };
        let input = buffer.read::<PendingInput>(&input_kind.build_key(self.run, self.call_id))?;
        Ok(record.end.is_none() && input.is_some_and(|input| input.seq == self.seq))
    }

    fn find_decision_seq(&self, buffer: &mut TransactionBuffer) -> Option<u64> {
        let key = match self.kind {
            DecisionKind::Approval => self.run.approval_decision_key(self.call_id),
            DecisionKind::Question => self.run.answer_key(self.call_id),
            DecisionKind::UnknownOutcome => self.run.resolution_key(self.call_id),
        };
        // Formats 1 to 3 stored a boolean. An earlier seq belongs to an earlier request.
        decode::<u64>(&buffer.get(&key)?).ok().filter(|seq| *seq > self.seq)
    }
}

/// Fails unless `event`, whose payload is `data`, is a request that the scope `approve` can decide.
pub(super) fn check_awaits_approver(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    event: &log::Envelope,
    data: &str,
) -> Result<()> {
    #[derive(Deserialize)]
    struct CallReference {
        call_id: String,
    }

    if let Some(kind) = DecisionKind::from_event_type(&event.event_type)
        && kind != DecisionKind::Question
        && let Ok(CallReference { call_id }) = serde_json::from_str(data)
    {
        let record = RunRecord::load(buffer, run)?;
        let request = DecisionRequest { kind, run, call_id: &call_id, seq: event.seq };
        if request.is_pending(buffer, &record)? {
            return Ok(());
        }
    }
    let message = format!(
        "event {} of {run} is not waiting for a decision, so this needs the scope `read`",
        event.seq
    );
    Err(Error::Rejected(ErrorReason::Denied, message))
}

impl Engine {
    pub async fn get_decision(
        &self,
        caller: &Caller,
        request: v1::GetDecisionRequest,
    ) -> Result<v1::GetDecisionResponse> {
        let (call_id, seq) = (&*request.call_id, request.seq);
        names::check_label("call_id", call_id)?;
        let run = &caller.build_run_key(&request.run_id)?;
        let transaction = self.db.run_transaction(|buffer| {
            let record = RunRecord::load(buffer, run)?;
            if record.is_erased {
                return Err(Error::NotFound(format!("{run} has been erased")));
            }
            let build_not_found_error =
                || Error::NotFound(format!("{run} has no request for a decision at seq {seq}"));
            if seq >= record.next_seq {
                return Err(build_not_found_error());
            }
            let event_type = log::read_event(buffer, run, seq)?.envelope.event_type;
            let kind =
                DecisionKind::from_event_type(&event_type).ok_or_else(build_not_found_error)?;
            if kind == DecisionKind::Question {
                caller.require_any_scope(&[Scope::Read])?;
            }
            let decision_request = DecisionRequest { kind, run, call_id, seq };
            let decision_seq = decision_request.find_decision_seq(buffer);
            let pending = decision_request.is_pending(buffer, &record)?;
            let stored_event = decision_seq
                .filter(|_| !pending)
                .map(|decision_seq| log::read_event(buffer, run, decision_seq))
                .transpose()?;
            let mut remaining_bytes = MAX_INLINE_BYTES;
            let mut events =
                self.convert_events(buffer, (run, &record), stored_event, &mut remaining_bytes)?;
            let (event, run_status) = (events.pop(), record.get_status());
            Ok(v1::GetDecisionResponse { pending, event, run_status })
        });
        transaction.await
    }
}
