//! Keeps the tree's holds up to date with a run's events.

use runlog_agent::Definition;
use runlog_common::{
    error::Result,
    kv::{Key, entry_kind::EntryKind},
};
use runlog_proto::{
    catalog::{EventRef, Payload, ToolEffect, ToolsHeld, error_type},
    ids,
};

use crate::{
    Failure,
    call::tool_calls::get_tool_work,
    state::{
        call::Call,
        holds::{CallIdentity, Hold, HoldChange, Holds, MapItem, UnresolvedCall, hash_arguments},
        keys,
        log::Envelope,
        run_record::RunRecord,
    },
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

/// Returns the map items that contain the call or child `name` of a run.
pub fn get_map_items(
    run_id: &str,
    record: &RunRecord,
    definition: &Definition,
    name: &str,
) -> Vec<MapItem> {
    // A turn's tag, `turn:N`, looks like that of a map item, but a session runs no algorithm.
    let own_item =
        definition.file.algorithm.find_map_item(name).filter(|_| record.session.is_none()).map(
            |(node, index)| MapItem { map_id: ids::stable_id("", &[run_id, node], 13), index },
        );
    record.map_items.iter().cloned().chain(own_item).collect()
}

fn is_unknown_outcome(error_type: &str) -> bool {
    [error_type::OUTCOME_UNKNOWN, error_type::TIMEOUT].contains(&error_type)
}

/// Returns the possible effect of an at-most-once call that started and ended with `failure`.
pub fn classify_failure(failure: &Failure) -> ToolEffect {
    match &*failure.error_type {
        error_type::OUTCOME_UNKNOWN | error_type::INVALID_RESULT => ToolEffect::Unknown,
        _ if failure.no_effect => ToolEffect::None,
        error_type::TIMEOUT => ToolEffect::Unknown,
        _ => ToolEffect::Possible,
    }
}

impl Run<'_, '_> {
    pub fn get_holds(&self) -> Holds {
        Holds(self.key.with_id(self.record.get_root_id(&self.key).clone()))
    }

    /// The key that exists while the call at `seq` waits for approval because of a hold on `tool`.
    pub fn build_hold_waiter_key(&self, tool: &str, seq: u64) -> Key {
        keys::extend(&self.get_holds().build_waiters_prefix(tool), (&*self.key.id, seq))
    }

    /// False for a run that has no parent or children and has caused no hold, which avoids a read.
    fn may_have_holds(&self) -> bool {
        self.record.may_have_holds
            || !self.record.ancestors.is_empty()
            || self.record.open_child_count > 0
    }

    pub fn identify_call(&mut self, call: &Call) -> Result<CallIdentity> {
        let request = self.load_tool_request(call)?;
        Ok(CallIdentity {
            map_items: get_map_items(
                &self.key.id,
                &self.record,
                &self.definition,
                &request.call_id,
            ),
            arguments_hash: hash_arguments(&request.arguments),
            tool: request.name,
        })
    }

    /// Returns the hold that applies to the at-most-once `call`, if any.
    pub fn find_hold(&mut self, call: &Call) -> Result<Option<Hold>> {
        let holds = self.get_holds();
        if self.may_have_holds() && !holds.is_empty(self.transition.buffer)? {
            let identity = self.identify_call(call)?;
            if let Some(hold) = holds.find_hold(self.transition.buffer, &identity)? {
                return Ok(Some(hold));
            }
        }
        let legacy_entry =
            self.get_entry::<()>(&EntryKind::UnknownOutcome.build_key(&get_tool_work(call)?.name))?;
        let reason = "an earlier call to this tool may have taken effect without saying so";
        Ok(legacy_entry.map(|()| Hold { reason: reason.into(), causes: Vec::new() }))
    }

    /// Makes the tools in `held_tools` require approval throughout the tree of this root run.
    pub fn hold_tools(&mut self, held_tools: ToolsHeld) -> Result<()> {
        let id = ids::derived(&format!("{}/held", self.key.id), self.record.next_seq as u32);
        self.record_event(EventOrigin::new(id, "", ENGINE_SOURCE), Payload::ToolsHeld(held_tools))
            .map(drop)
    }

    /// Returns how `event`, which is about to be folded, changes the holds.
    pub fn get_hold_change(
        &mut self,
        event: &Envelope,
        payload: &Payload,
    ) -> Result<Option<HoldChange>> {
        let effect = match payload {
            Payload::ToolCompleted(_) => return Ok(Some(HoldChange::Success)),
            Payload::ToolsHeld(held_tools) => {
                return Ok(Some(HoldChange::HoldTools(event.seq, held_tools.clone())));
            }
            Payload::ToolResolved(resolution) => {
                let cause =
                    EventRef { run_id: self.key.id.to_string(), seq: resolution.request_seq };
                return Ok(Some(HoldChange::Release(resolution.name.clone(), vec![cause])));
            }
            Payload::ApprovalGranted(_) => None,
            Payload::ToolInterrupted(_) => Some(ToolEffect::Unknown),
            // Formats before 4 logged only the error's type.
            Payload::ToolFailed(failure) if failure.effect.is_none() => {
                let call = self.find_cause_call(event)?;
                let is_step = call.is_some_and(|call| call.without_check().is_step());
                let tool = self.definition.get_tool(&failure.name);
                let is_at_least_once = tool.is_some_and(|tool| tool.settings.at_least_once);
                if is_step || is_at_least_once || !is_unknown_outcome(&failure.error.error_type) {
                    return Ok(None);
                }
                Some(ToolEffect::Unknown)
            }
            Payload::ToolFailed(failure) => failure.effect,
            _ => return Ok(None),
        };
        let call = self.find_cause_call(event)?;
        let Some(call) = call.map(Call::without_check) else { return Ok(None) };
        let work = get_tool_work(&call)?.clone();
        Ok(match effect {
            None => Some(HoldChange::Release(work.name, work.held_by)),
            Some(ToolEffect::None) => None,
            Some(ToolEffect::Possible) => Some(HoldChange::Error(self.identify_call(&call)?)),
            Some(ToolEffect::Unknown) => Some(HoldChange::UnknownOutcome(UnresolvedCall {
                request: EventRef { run_id: self.key.id.to_string(), seq: call.seq },
                call_id: work.call_id,
                correction_seq: work.correction_seq,
                identity: self.identify_call(&call)?,
                idempotency_key: call
                    .foreign_idempotency_key
                    .clone()
                    .unwrap_or_else(|| self.build_idempotency_key(&call)),
            })),
        })
    }

    /// Updates the holds for `event`, which is about to be folded.
    pub fn update_holds(&mut self, event: &Envelope, payload: &Payload) -> Result<()> {
        if matches!(payload, Payload::ChildStarted(_) | Payload::ChildCompleted(_)) {
            self.record.may_have_holds = true;
        }
        let Some(change) = self.get_hold_change(event, payload)? else { return Ok(()) };
        match &change {
            HoldChange::Release(tool, _) => {
                _ = self.remove_entry(&EntryKind::UnknownOutcome.build_key(tool))
            }
            HoldChange::Success => {}
            _ => self.record.may_have_holds = true,
        }
        if let HoldChange::UnknownOutcome(call) = &change {
            self.index_unresolved_call(call);
        }
        if !self.may_have_holds() {
            return Ok(());
        }
        self.get_holds().apply_change(self.transition.buffer, &change)
    }

    pub fn index_unresolved_call(&mut self, call: &UnresolvedCall) {
        self.record.may_have_holds = true;
        for key in self.record.list_unresolved_keys(&self.key, &call.call_id, call.request.seq) {
            self.transition.buffer.write(key, call);
        }
    }
}
