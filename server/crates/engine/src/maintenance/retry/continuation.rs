//! Continues a run from a copy of its log, in which the calls and children to repeat are open again.
//!
//! Every copied event keeps its seq and its time, because algorithms depend on both.

use std::collections::HashSet;

use runlog_kernel::state::keys::RunKey;
use runlog_proto::{
    catalog::{ChildStarted, Payload, ToolRepeated},
    ids, v1,
};

use super::{
    new_log::NewLog,
    source::{Disposition, SourceEvent, SourceRun, remove_spend},
};
use crate::maintenance::fork::{
    ids::IdRewriter,
    prefix::{CONTROL_EVENT_TYPES, build_omission},
};

/// A child that is open in the copy, and so is retried too.
pub struct ReopenedChild {
    pub source_key: RunKey,
    pub key: RunKey,
    pub tag: Option<String>,
}

struct LogCopier<'a> {
    source: &'a SourceRun,
    log: &'a mut NewLog,
    id_rewriter: IdRewriter,
    /// The requests and children whose attempts and results are not copied, by their original ids.
    reopened_ids: HashSet<&'a str>,
    /// The events to append after the copy, with the original's ids.
    later_events: Vec<SourceEvent>,
    children: Vec<ReopenedChild>,
}

/// Copies the events after the start of `source` to `log`.
pub fn copy_log(source: &SourceRun, log: &mut NewLog) -> Vec<ReopenedChild> {
    let mut id_rewriter = IdRewriter::new(&source.key.id, &log.key.id);
    id_rewriter.assign_id(&source.events[0].event.id, log.events[0].id.clone());
    let (reopened_ids, later_events, children) = Default::default();
    let mut copier = LogCopier { source, log, id_rewriter, reopened_ids, later_events, children };
    (1..source.end_index).for_each(|index| copier.process_event(index));
    for SourceEvent { event, payload } in std::mem::take(&mut copier.later_events) {
        copier.copy_event(event, &payload);
    }
    copier.children
}

impl LogCopier<'_> {
    fn process_event(&mut self, index: usize) {
        let source = self.source;
        let source_event @ SourceEvent { event, payload } = &source.events[index];
        if self.is_omitted(source_event) {
            return self.log.push_event(build_omission(&self.log.key, event));
        }
        match (source.get_disposition(index), payload) {
            (Some(Disposition::Repeat { .. }), Payload::ChildStarted(child)) => {
                self.reopened_ids.insert(&child.child_run_id);
                return self.reopen_child(event, child);
            }
            // A memory write that was cut off is handled as in an import.
            (Some(Disposition::Repeat { .. }), Payload::MemoryRequested(_)) => {}
            (Some(Disposition::Repeat { may_have_effect }), _) => {
                self.reopened_ids.insert(&event.id);
                if may_have_effect {
                    let payload = Payload::ToolRepeated(ToolRepeated {});
                    self.append_later(&event.id, "decision:repeated", payload);
                }
            }
            (Some(Disposition::Resolved(result)), _) => {
                self.reopened_ids.insert(&event.id);
                self.append_later(&event.id, "result", *result);
            }
            // The child succeeded before its cancellation reached it.
            (Some(Disposition::Keep(result_index)), _) if result_index >= source.end_index => {
                let SourceEvent { event, payload } = &source.events[result_index];
                self.later_events
                    .push(SourceEvent { event: event.clone(), payload: payload.clone() });
            }
            // The id of this event has an attempt number, which a new attempt may use again.
            (_, Payload::AlgorithmWoken(_)) if self.reopened_ids.contains(&*event.causation_id) => {
                self.id_rewriter.assign_id(&event.id, self.log.derive_event_id());
            }
            _ => {}
        }
        self.copy_event(event.clone(), payload);
    }

    fn is_omitted(&self, source_event @ SourceEvent { event, payload }: &SourceEvent) -> bool {
        match payload {
            _ if self.source.is_final_decision(source_event) => true,
            // The holds of the whole tree are recorded again, after the copy.
            Payload::ToolsHeld(_) => true,
            Payload::ChildCompleted(child) => self.reopened_ids.contains(&*child.child_run_id),
            Payload::LlmDelta(_)
            | Payload::LlmReasoningDelta(_)
            | Payload::LlmArgumentsDelta(_)
            | Payload::LlmAttemptFailed(_)
            | Payload::LlmWithheld(_)
            | Payload::LlmCompleted(_)
            | Payload::LlmFailed(_)
            | Payload::ToolStarted(_)
            | Payload::ToolRepeated(_)
            | Payload::ToolFenced(_)
            | Payload::ToolStaleResult(_)
            | Payload::ToolResolved(_)
            | Payload::ToolFailed(_)
            | Payload::StepAttemptFailed(_)
            | Payload::ApprovalDenied(_)
            | Payload::QuestionExpired(_) => self.reopened_ids.contains(&*event.causation_id),
            _ => CONTROL_EVENT_TYPES.contains(&&*event.r#type),
        }
    }

    fn append_later(&mut self, request_id: &str, suffix: &str, payload: Payload) {
        let event = self.log.build_event(format!("{request_id}:{suffix}"), request_id, &payload);
        self.later_events.push(SourceEvent { event, payload });
    }

    fn reopen_child(&mut self, event: &v1::Event, child: &ChildStarted) {
        let tag = child.tag.as_deref().map(|tag| self.id_rewriter.rewrite_ids_in(tag));
        // A built-in algorithm derives a child's id from its tag.
        let is_derived = !self.source.definition.is_external && !event.causation_id.is_empty();
        let id_part = tag.as_deref().filter(|_| is_derived).unwrap_or(&child.child_run_id);
        let child_run_id = ids::stable_id("", &[&self.log.key.id, id_part], 26);
        self.id_rewriter.assign_id(&event.id, format!("{child_run_id}:childstarted"));
        self.children.push(ReopenedChild {
            source_key: self.source.key.with_id(&*child.child_run_id),
            key: self.log.key.with_id(&*child_run_id),
            tag: tag.clone(),
        });
        let payload = Payload::ChildStarted(ChildStarted { child_run_id, tag });
        self.copy_event(v1::Event { data: payload.encode(), ..event.clone() }, &payload);
    }

    fn copy_event(&mut self, mut event: v1::Event, payload: &Payload) {
        if let Some(payload) = remove_spend(payload) {
            event.data = payload.encode();
        }
        self.id_rewriter.rewrite_event(&mut event);
        self.log.push_event(event);
    }
}
