//! Finds where an open run's algorithm resumes, by replaying the log and comparing the algorithm's
//! decisions with the logged events.

use std::collections::{HashMap, HashSet};

use runlog_agent::{Action, Definition};
use runlog_common::error::{Error, ErrorReason, Result};
use runlog_proto::catalog::{LlmRequested, Payload};

use super::SourceLog;
use crate::{
    ALGORITHM_SOURCE,
    replay::{LoggedEvent, Replayer},
    state::group::ALGORITHM_PREFIX,
    step::run::RecordedEvent,
};

#[derive(Default)]
pub struct ResumePoint {
    /// The seq of the first event whose resulting actions are not in the log.
    pub next_unapplied_seq: Option<u64>,
    /// For an external algorithm instead: its group, and the seq of the first event to deliver.
    pub next_delivery: Option<(String, u64)>,
    /// The log's model requests by id, as the algorithm generates them now.
    pub requests: HashMap<String, LlmRequested>,
}

/// Whether `logged_payload` is equivalent to `decided_payload`. Their prompt text may differ,
/// because a fork may change it.
fn is_equivalent(logged_payload: &Payload, decided_payload: &Payload) -> bool {
    match (logged_payload, decided_payload) {
        (Payload::LlmRequested(logged_data), Payload::LlmRequested(decided_data)) => {
            logged_data.tag == decided_data.tag
                && logged_data.conv.is_some() == decided_data.conv.is_some()
        }
        (Payload::TaskStarted(logged_data), Payload::TaskStarted(decided_data)) => {
            logged_data.step_id == decided_data.step_id
        }
        _ => logged_payload == decided_payload,
    }
}

fn convert_event(RecordedEvent { envelope, payload, data, .. }: &RecordedEvent) -> LoggedEvent<'_> {
    LoggedEvent {
        seq: envelope.seq,
        id: &envelope.id,
        cause: &envelope.cause,
        source: &envelope.source,
        payload,
        data_bytes: data.len(),
    }
}

fn build_not_forkable_error(message: String) -> Error {
    Error::Rejected(ErrorReason::NotForkable, message)
}

pub fn build_partial_decision_error(seq: u64) -> Error {
    build_not_forkable_error(format!(
        "the log stops in the middle of what was decided on the event at seq {seq}"
    ))
}

fn build_divergence_error(seq: u64) -> Error {
    build_not_forkable_error(format!(
        "the definition decides otherwise than the log on the event at seq {seq}"
    ))
}

impl SourceLog {
    pub fn find_resume_point(&self, definition: &Definition, is_turn: bool) -> Result<ResumePoint> {
        if definition.is_external {
            return self.find_external_resume_point(definition);
        }
        let events: Vec<_> = self.events.iter().map(convert_event).collect();
        let mut replayer = Replayer::new(definition, &self.key.id, is_turn, &events);
        let child_tags = self.iter_payloads().filter_map(|payload| match payload {
            Payload::ChildStarted(child) => child.tag.as_ref(),
            _ => None,
        });
        let child_tags: HashSet<_> = child_tags.collect();
        let mut resume_point = ResumePoint::default();
        let mut unmatched_decisions = Vec::new();
        for event in &events {
            let logged_decisions = replayer.take_logged_decisions(event);
            let mut logged_decisions: HashMap<_, _> =
                logged_decisions.into_iter().map(|decision| (decision.id, decision)).collect();
            let mut has_logged_action = false;
            let mut has_new_action = false;
            for action in replayer.apply_event(event)? {
                let is_logged = match action {
                    Action::Emit { id, payload }
                        if let Some(decision) = logged_decisions.remove(&*id) =>
                    {
                        if !is_equivalent(decision.payload, &payload) {
                            return Err(build_divergence_error(event.seq));
                        }
                        if let Payload::LlmRequested(llm_request) = *payload {
                            resume_point.requests.insert(id, llm_request);
                        }
                        true
                    }
                    Action::StartChild(child) => {
                        child.tag.is_some_and(|tag| child_tags.contains(&tag))
                    }
                    Action::Emit { .. } | Action::Finish(_) => false,
                    Action::CancelChild { .. } => continue,
                };
                has_logged_action |= is_logged;
                has_new_action |= !is_logged;
            }
            unmatched_decisions.extend(logged_decisions.into_values());
            if has_new_action && has_logged_action {
                return Err(build_partial_decision_error(event.seq));
            }
            if has_new_action {
                resume_point.next_unapplied_seq = Some(event.seq);
                break;
            }
        }
        unmatched_decisions.extend(replayer.list_pending_decisions());
        // The log may have children that the definition does not start.
        let unmatched_cause_seqs = unmatched_decisions
            .iter()
            .filter(|decision| decision.source == ALGORITHM_SOURCE)
            .filter_map(|decision| self.find_seq(decision.cause));
        match unmatched_cause_seqs.min() {
            Some(seq) => {
                Err(build_divergence_error(resume_point.next_unapplied_seq.unwrap_or(seq).min(seq)))
            }
            None => Ok(resume_point),
        }
    }

    /// An event for which the worker returned no events is redelivered, which is harmless.
    fn find_external_resume_point(&self, definition: &Definition) -> Result<ResumePoint> {
        let group = [ALGORITHM_PREFIX, &definition.file.name].concat();
        let iter_envelopes = || self.events.iter().map(|event| &event.envelope);
        let algorithm_events = iter_envelopes().filter(|event| event.source == group);
        let last_handled_seq =
            algorithm_events.filter_map(|event| self.find_seq(&event.cause)).max();
        let count_events = |event_type| {
            iter_envelopes()
                .filter(|envelope| envelope.event_type == event_type && !envelope.cause.is_empty())
                .count()
        };
        if count_events("runlog.child.requested") > count_events("aaa.child.started") {
            return Err(build_partial_decision_error(last_handled_seq.unwrap_or_default()));
        }
        let next_delivery = Some((group, last_handled_seq.map_or(0, |seq| seq + 1)));
        Ok(ResumePoint { next_delivery, ..ResumePoint::default() })
    }
}
