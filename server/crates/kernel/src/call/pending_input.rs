//! What approval requests and questions share: a tool call that waits for a person, with no lease.

use runlog_common::{
    Millis,
    error::{Error, ErrorReason, Result},
};
use runlog_proto::catalog::Payload;

use super::tool_calls::get_tool_work;
use crate::{
    state::{
        call::{Call, CallKey},
        pending_input::{InputKind, PendingInput},
    },
    step::run::{EventOrigin, Run},
};

impl Run<'_, '_> {
    /// Records `payload` under an id that ends with `suffix`, and lists `call` as waiting.
    pub(super) fn record_pending_input(
        &mut self,
        call: &mut Call,
        suffix: &str,
        payload: Payload,
        expiry_ms: Option<Millis>,
    ) -> Result<()> {
        let (kind, reason) = match &payload {
            Payload::ApprovalRequested(request) => (InputKind::Approval, request.reason.clone()),
            _ => (InputKind::Question, String::new()),
        };
        let requested_at = self.transition.now;
        let expires_at = expiry_ms.map(|expiry| requested_at.saturating_add(expiry));
        self.set_call_timer(call, expires_at);
        self.put_call(call.clone());
        let event = self.record_event(EventOrigin::from_call(call, suffix), payload)?;
        let tool = get_tool_work(call)?;
        let pending_input = PendingInput {
            request_seq: call.seq,
            seq: event.envelope.seq,
            byte_count: event.data.len(),
            name: tool.name.clone(),
            reason,
            requested_at,
            expires_at,
        };
        pending_input.store(self.transition.buffer, kind, (&self.key, &self.record), &tool.call_id);
        Ok(())
    }

    /// A call of a restored run is not listed, so this may find nothing.
    pub(super) fn clear_pending_input(&mut self, kind: InputKind, call_id: &str) -> Result<()> {
        let key = kind.build_key(&self.key, call_id);
        if let Some(pending_input) = self.transition.buffer.read::<PendingInput>(&key)? {
            let listing_keys = pending_input.list_listing_keys(kind, &self.key, &self.record);
            listing_keys.into_iter().chain([key]).for_each(|key| self.transition.buffer.clear(key));
        }
        Ok(())
    }

    pub(super) fn find_waiting_call(
        &mut self,
        kind: InputKind,
        call_id: &str,
    ) -> Result<Option<Call>> {
        let pending_input =
            self.transition.buffer.read::<PendingInput>(&kind.build_key(&self.key, call_id))?;
        let pending_input = pending_input.filter(|_| self.is_open());
        pending_input.map(|input| self.load_call(CallKey::Request(input.request_seq))).transpose()
    }

    /// `state` completes a sentence whose subject is the call.
    pub(super) fn build_not_pending_error(&self, call_id: &str, state: &str) -> Error {
        Error::Rejected(
            ErrorReason::NotPending,
            format!("call {call_id:?} of {} {state}", self.key),
        )
    }

    /// The state of a call that has no recorded response, and is not waiting for `subject`.
    pub(super) fn describe_unanswered_call(&self, subject: &str) -> String {
        match self.record.end {
            Some(end) => format!(
                "is not waiting for {subject}: the run ended as {}, and its open calls were cancelled",
                end.kind
            ),
            None => format!("is not waiting for {subject}"),
        }
    }
}

/// Returns ` by "name"`, or an empty string if `by` is unknown.
pub(super) fn format_responder(by: &Option<String>) -> String {
    by.as_ref().map(|name| format!(" by {name:?}")).unwrap_or_default()
}
