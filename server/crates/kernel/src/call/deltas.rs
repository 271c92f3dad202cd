//! Streamed deltas of a model reply that is still in progress.

use runlog_common::error::Result;
use runlog_proto::{
    catalog::{LlmArgumentsDelta, LlmDelta, Payload},
    model::ReplyDelta,
};

use crate::{
    Delta, ReplyPosition, ReportStatus,
    state::call::{Call, Phase, Work},
    step::run::{EventOrigin, Run},
};

impl Run<'_, '_> {
    /// Merges `deltas` into at most one event of each kind.
    pub fn record_deltas(&mut self, mut call: Call, deltas: &[Delta]) -> Result<ReportStatus> {
        let (Work::Model(work), Phase::Leased(lease)) = (&call.work, &mut call.phase) else {
            return Ok(ReportStatus::Accepted);
        };
        let mut merged_delta = ReplyDelta::default();
        for delta in deltas {
            if delta.number > lease.last_delta_number && !delta.content.is_empty() {
                lease.last_delta_number = delta.number;
                merged_delta.append(&delta.content);
            }
        }
        let (number, tag, attempt) =
            (lease.last_delta_number, work.tag.clone(), call.attempt_count);
        if !merged_delta.is_empty() {
            self.renew_lease(&mut call);
        }
        // Reasoning and arguments can contain text that a guard would remove from the reply.
        if self.is_reply_provisional() {
            return Ok(ReportStatus::Accepted);
        }
        let build_origin =
            |kind| EventOrigin::from_call(&call, &format!("attempt:{attempt}:{kind}{number}"));
        let delta = |text| LlmDelta { text, tag: tag.clone(), request: call.id.clone(), attempt };
        let ReplyDelta { text, reasoning, calls } = merged_delta;
        if !reasoning.is_empty() {
            self.record_event(build_origin('r'), Payload::LlmReasoningDelta(delta(reasoning)))?;
        }
        if !text.is_empty() {
            self.record_event(build_origin('d'), Payload::LlmDelta(delta(text)))?;
        }
        if !calls.is_empty() {
            let delta = LlmArgumentsDelta { calls, tag, request: call.id.clone(), attempt };
            self.record_event(build_origin('a'), Payload::LlmArgumentsDelta(delta))?;
        }
        Ok(ReportStatus::Logged(Box::new(ReplyPosition {
            incarnation: self.record.incarnation,
            request: call.id,
            attempt,
            next_seq: self.record.next_seq,
            last_delta_number: number,
        })))
    }
}
