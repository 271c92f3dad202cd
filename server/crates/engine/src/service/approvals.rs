//! RPCs that list and resolve approval requests.

use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_kernel::{
    Command, Reply,
    state::{log::convert_to_timestamp, pending_input::InputKind},
};
use runlog_proto::{
    Json,
    catalog::{ApprovalDecision, Payload},
    limits::MAX_INLINE_BYTES,
    v1,
};

use super::{
    input,
    pending_input::{InputFilter, WaitingCall},
};
use crate::{Caller, Engine};

fn build_approval_message(call: WaitingCall) -> v1::Approval {
    v1::Approval {
        run_id: call.run.id.to_string(),
        call_id: call.call_id,
        name: call.input.name,
        arguments: match call.payload {
            Some(Payload::ApprovalRequested(request)) => request.arguments.to_string(),
            _ => String::new(),
        },
        seq: call.input.seq,
        requested_at: Some(convert_to_timestamp(call.input.requested_at)),
        reason: call.input.reason,
        agent: call.agent,
        user: call.user,
        expires_at: call.input.expires_at.map(convert_to_timestamp),
    }
}

fn parse_corrected_arguments(request: &v1::ResolveApprovalRequest) -> Result<Option<Json>> {
    let Some(text) = names::to_non_empty(&request.arguments) else { return Ok(None) };
    if !request.granted {
        return Err(Error::invalid("arguments", "only an approval can correct them, not a denial"));
    }
    names::check_length("arguments", text, MAX_INLINE_BYTES)?;
    Ok(Some(input::parse_object("arguments", text)?.without_duplicate_keys()))
}

impl Engine {
    pub async fn list_approvals(
        &self,
        caller: &Caller,
        request: v1::ListApprovalsRequest,
    ) -> Result<v1::ListApprovalsResponse> {
        let filter = InputFilter {
            kind: InputKind::Approval,
            run_id: &request.run_id,
            includes_descendants: request.include_descendants,
            page_token: &request.page_token,
        };
        let (calls, next_page_token) = self.list_waiting_calls(caller, filter).await?;
        let approvals = calls.into_iter().map(build_approval_message).collect();
        Ok(v1::ListApprovalsResponse { approvals, next_page_token })
    }

    pub async fn resolve_approval(
        &self,
        caller: &Caller,
        request: v1::ResolveApprovalRequest,
    ) -> Result<v1::ResolveApprovalResponse> {
        names::check_label("call_id", &request.call_id)?;
        let (run, by) = (caller.build_run_key(&request.run_id)?, caller.get_subject());
        let decision = ApprovalDecision {
            reason: input::parse_reason(&request.reason)?,
            arguments: parse_corrected_arguments(&request)?,
            call_id: request.call_id,
            by: by.clone(),
            expired: false,
        };
        let command = Command::DecideApproval { run, is_granted: request.granted, decision };
        let (already_decided, by) = match self.try_execute_command(command).await? {
            Reply::AlreadyDecided { by } => (true, by),
            _ => (false, by),
        };
        Ok(v1::ResolveApprovalResponse { already_decided, decided_by: by.unwrap_or_default() })
    }
}
