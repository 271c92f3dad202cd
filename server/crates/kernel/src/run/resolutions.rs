//! Manual resolution of a call whose outcome was unknown, and the notices that report it, or an
//! approver's corrected arguments, to the model.

use std::{collections::BTreeSet, sync::Arc};

use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::KeyRange,
};
use runlog_proto::{
    Json,
    catalog::{ApprovalDecision, EventRef, LlmRequested, Payload, ToolNotice, ToolResolved},
    guard::Stage,
    ids,
    model::Message,
};

use crate::{
    Followup, MAX_WORK_UNITS, Transition,
    call::tool_calls::get_tool_work,
    state::{
        call::{CallKey, Phase},
        erasure,
        holds::{Holds, UnresolvedCall},
        keys::{self, RunKey},
        log::{self, Envelope},
        run_record::RunRecord,
    },
    step::run::{CLIENT_SOURCE, ENGINE_SOURCE, EventOrigin, Run},
};

/// The maximum number of notices pending for a run's next model request. The oldest are dropped.
const MAX_NOTICES: usize = 64;

/// The outcome that a user reports for a call.
pub struct Resolution {
    pub call_id: String,
    /// `None` if the call had no effect.
    pub result: Option<Json>,
    pub by: Option<String>,
}

/// A recorded resolution, as passed to the calls that it held.
pub struct ResolvedCall {
    call: UnresolvedCall,
    resolution: ToolResolved,
}

impl Transition<'_> {
    pub(crate) fn resolve_call(&mut self, key: &RunKey, resolution: &Resolution) -> Result<()> {
        let Some((resolved_call, seq)) =
            self.with_run(key, |run| run.record_resolution(resolution))?
        else {
            return Ok(());
        };
        let record = RunRecord::load(self.buffer, key)?;
        let root = key.with_id(record.get_root_id(key).clone());
        let holds = Holds(root.clone());
        let range =
            KeyRange::from_prefix(&holds.build_waiters_prefix(&resolved_call.call.identity.tool));
        // Calls beyond this limit continue to wait for manual approval.
        let rows = self.buffer.scan(&range, MAX_WORK_UNITS);
        let waiters = rows.iter().map(|(row, _)| keys::unpack_suffix::<(String, u64)>(&range, row));
        let waiters = waiters.collect::<Result<Vec<_>>>()?;

        let mut recipients = BTreeSet::new();
        if let Some(session) = RunRecord::load(self.buffer, &root)?.session {
            recipients.insert(root.id.clone());
            recipients.extend(session.get_active_run_id(&root.id).map(Arc::from));
        }
        let lineage = record.ancestors.iter().map(|ancestor| &ancestor.id).chain([&key.id]);
        let open_runs = lineage.filter(|id| !key.with_id((*id).clone()).has_ended(self.buffer));
        recipients.extend(open_runs.last().cloned());
        recipients.extend(waiters.iter().map(|(run_id, _)| Arc::from(&**run_id)));

        let notice = EventRef { run_id: key.id.to_string(), seq };
        for run_id in recipients {
            self.followups.push_back(Followup::RecordNotice {
                run: key.with_id(run_id),
                notice: notice.clone(),
            });
        }
        let resolved_call = Arc::new(resolved_call);
        for (run_id, seq) in waiters {
            let (run, resolved_call) = (key.with_id(run_id), resolved_call.clone());
            self.followups.push_back(Followup::ReevaluateApproval {
                run,
                seq,
                resolution: resolved_call,
            });
        }
        Ok(())
    }
}

impl Run<'_, '_> {
    /// Returns the resolved call and the new event's seq, or `None` if the same resolution is
    /// already recorded.
    fn record_resolution(
        &mut self,
        resolution: &Resolution,
    ) -> Result<Option<(ResolvedCall, u64)>> {
        self.check_not_restored()?;
        let Resolution { call_id, result, by } = resolution;
        let (has_no_effect, result) = (result.is_none(), result.clone().unwrap_or_else(Json::null));
        let index_prefix =
            keys::extend(&self.record.build_unresolved_prefix(&self.key, ""), &**call_id);
        let previous_seq = self.transition.buffer.read::<u64>(&self.key.resolution_key(call_id))?;
        let row = self.transition.buffer.scan(&KeyRange::from_prefix(&index_prefix), 1).pop();
        let Some((_, row)) = row.filter(|_| !self.record.is_erased) else {
            let state = match previous_seq.map(|seq| self.load_payload(seq)).transpose()? {
                Some(Payload::ToolResolved(previous_resolution))
                    if previous_resolution.no_effect == has_no_effect
                        && previous_resolution.result == result =>
                {
                    return Ok(None);
                }
                Some(_) => "was resolved already, with another finding",
                None => "has no unknown outcome",
            };
            let message = format!("call {call_id:?} of {} {state}", self.key);
            return Err(Error::Rejected(ErrorReason::NotPending, message));
        };
        let call: UnresolvedCall = decode(&row)?;
        let tool_resolved = ToolResolved {
            call_id: call_id.clone(),
            name: call.identity.tool.clone(),
            request_seq: call.request.seq,
            no_effect: has_no_effect,
            result,
            by: by.clone(),
        };
        let (request, _) = self.load_event(call.request.seq, 0)?;
        let origin = EventOrigin {
            source: CLIENT_SOURCE.into(),
            ..EventOrigin::from_cause(&request.id, "decision:outcome")
        };
        let seq =
            self.record_event(origin, Payload::ToolResolved(tool_resolved.clone()))?.envelope.seq;
        Ok(Some((ResolvedCall { call, resolution: tool_resolved }, seq)))
    }

    pub fn record_notice(&mut self, EventRef { run_id, seq }: EventRef) -> Result<()> {
        if !self.is_open() {
            return Ok(());
        }
        let id = ids::derived(&format!("{}/notice", self.key.id), self.record.next_seq as u32);
        let is_guarded = self.is_enforced(Stage::Input) || self.is_enforced(Stage::ToolResult);
        let notice =
            ToolNotice { run_id, seq, omits_result: self.record.session.is_some() && is_guarded };
        self.record_event(EventOrigin::new(id, "", ENGINE_SOURCE), Payload::ToolNotice(notice))
            .map(drop)
    }

    /// Decides the approval request of the call at `seq`, if `resolved_call` determines the
    /// decision.
    pub fn reevaluate_approval(&mut self, seq: u64, resolved_call: &ResolvedCall) -> Result<()> {
        let call = self.get_call(CallKey::Request(seq))?;
        let Some(call) =
            call.filter(|call| self.is_open() && matches!(call.phase, Phase::AwaitingApproval))
        else {
            return Ok(());
        };
        let work = get_tool_work(&call)?;
        if !work.held_by.contains(&resolved_call.call.request) {
            return Ok(());
        }
        let (call_id, by) = (work.call_id.clone(), resolved_call.resolution.by.clone());
        let is_repeat =
            self.identify_call(&call)?.arguments_hash == resolved_call.call.identity.arguments_hash;
        if is_repeat && !resolved_call.resolution.no_effect {
            let reason = "the call was not made, because an earlier call with the same arguments \
                          is now known to have taken effect";
            let decision =
                ApprovalDecision { call_id, by, reason: Some(reason.into()), ..Default::default() };
            return self.record_decision(call, false, decision, ENGINE_SOURCE);
        }
        if self.find_approval_reason(&call)?.is_some() {
            return Ok(());
        }
        let reason = Some("the call that held it was resolved".into());
        self.record_decision(
            call,
            true,
            ApprovalDecision { call_id, by, reason, ..Default::default() },
            ENGINE_SOURCE,
        )
    }

    /// The part of [`Run::fold_event`] that concerns notices. A session's are in its history instead.
    pub fn fold_notices(&mut self, event: &Envelope, payload: &Payload) {
        let notice = match payload {
            Payload::ToolNotice(notice) if self.record.session.is_none() => {
                EventRef { run_id: notice.run_id.clone(), seq: notice.seq }
            }
            // The result has the correction too, but user code may show the model only its value.
            Payload::ApprovalGranted(decision)
                if decision.arguments.is_some() && self.has_external_algorithm() =>
            {
                EventRef { run_id: self.key.id.to_string(), seq: event.seq }
            }
            Payload::LlmRequested(_) => return self.record.notices.clear(),
            _ => return,
        };
        let excess_count = (self.record.notices.len() + 1).saturating_sub(MAX_NOTICES);
        self.record.notices.drain(..excess_count);
        self.record.notices.push(notice);
    }

    /// Appends the pending notices to `llm_request` as messages.
    pub fn add_notices(&mut self, llm_request: &mut LlmRequested) -> Result<()> {
        for notice in self.record.notices.clone() {
            llm_request.get_new_messages().extend(self.read_notice(&notice)?);
        }
        Ok(())
    }

    /// Returns `None` if the run of `notice` has been erased.
    fn read_notice(&mut self, notice: &EventRef) -> Result<Option<Message>> {
        if *notice.run_id == *self.key.id {
            return self.load_payload(notice.seq).map(convert_to_notice);
        }
        let run = self.key.with_id(&*notice.run_id);
        let record = RunRecord::find(self.transition.buffer, &run)?;
        let root = self.record.get_root_id(&self.key);
        // A fork copies notices from a tree that it does not belong to.
        if record.is_none_or(|record| record.is_erased || record.get_root_id(&run) != root) {
            return Ok(None);
        }
        let event = log::read_event(self.transition.buffer, &run, notice.seq)?;
        let data = event.load_data(self.transition.buffer, &run, &[])?;
        Ok(erasure::decode_payload(&event.envelope.event_type, &data)
            .ok()
            .and_then(convert_to_notice))
    }
}

fn convert_to_notice(payload: Payload) -> Option<Message> {
    match payload {
        Payload::ToolResolved(resolution) => Some(resolution.to_message(false)),
        Payload::ApprovalGranted(decision) => decision.to_message(),
        _ => None,
    }
}
