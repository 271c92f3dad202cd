//! A run of the tree that is retried, and which of its calls and children are repeated.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use runlog_agent::Definition;
use runlog_common::error::{Error, Result};
use runlog_kernel::{
    ALGORITHM_SOURCE,
    state::{keys::RunKey, run_record::RunRecord},
};
use runlog_proto::{
    catalog::{Ledger, OutcomeKind, Payload, ToolCompleted, ToolEffect, ToolResolved},
    ids::{self, ALGORITHM_PREFIX},
    v1,
};

use super::build_not_retryable_error;
use crate::{Engine, maintenance::fork::prefix::decode_payload};

pub struct SourceEvent {
    pub event: v1::Event,
    pub payload: Payload,
}

/// What a retry does about a request, or about a child's start.
pub enum Disposition {
    /// It keeps the result at this index of the log.
    Keep(usize),
    /// It uses the result that a person has recorded for a call whose outcome was unknown.
    Resolved(Box<Payload>),
    Repeat {
        /// It is a tool call that may have had an effect.
        may_have_effect: bool,
    },
}

pub struct SourceRun {
    pub key: RunKey,
    pub record: RunRecord,
    pub definition: Arc<Definition>,
    pub events: Vec<SourceEvent>,
    /// The index of the first event that ended the run.
    pub end_index: usize,
    /// The id of the event on which the algorithm decided to end the run.
    final_cause: Option<String>,
    /// The last event on which it decided anything else. No decision depends on a later one.
    last_cause_index: usize,
    /// The index of each result, by request id or by child run id.
    result_indexes: HashMap<String, usize>,
    /// By request id.
    resolutions: HashMap<String, ToolResolved>,
    /// The ids of the tool requests that have started, in this run or in one that it retries.
    started_ids: HashSet<String>,
}

/// Returns `payload` without its spend, which belongs to the original run, and without provider
/// state, which is deleted with that run. `None` if it has neither.
pub fn remove_spend(payload: &Payload) -> Option<Payload> {
    let mut payload = match payload {
        Payload::LlmCompleted(_)
        | Payload::LlmWithheld(_)
        | Payload::LlmAttemptFailed(_)
        | Payload::GuardVerdict(_)
        | Payload::ContextSummary(_)
        | Payload::ChildCompleted(_) => payload.clone(),
        _ => return None,
    };
    match &mut payload {
        // `response.usage` remains, because it measures the conversation.
        Payload::LlmCompleted(reply) => {
            (reply.usage, reply.cost, reply.rates) = Default::default();
            (reply.state_id, reply.response.state_id, reply.response.cost) = Default::default();
        }
        Payload::LlmWithheld(reply) => (reply.usage, reply.cost, reply.rates) = Default::default(),
        Payload::LlmAttemptFailed(failure) => {
            (failure.usage, failure.cost, failure.rates, failure.possible_spend) =
                Default::default()
        }
        Payload::GuardVerdict(verdict) => {
            (verdict.usage, verdict.cost, verdict.rates) = Default::default()
        }
        Payload::ContextSummary(summary) => {
            (summary.usage, summary.cost, summary.rates) = Default::default()
        }
        Payload::ChildCompleted(child) => child.ledger = Ledger::default(),
        _ => {}
    }
    Some(payload)
}

impl Engine {
    pub(super) async fn load_source_run(&self, key: RunKey) -> Result<SourceRun> {
        let transaction = self.db.run_transaction(|buffer| {
            let record = RunRecord::load(buffer, &key)?;
            if record.is_erased || record.scrub_count > 0 {
                return Err(build_not_retryable_error(format!(
                    "{key} or its child has been erased"
                )));
            }
            Ok((self.definitions.load(buffer, &key.tenant, &record.definition_hash)?, record))
        });
        let (definition, record) = transaction.await?;
        if record.session.is_some() {
            return Err(build_not_retryable_error(format!("{key} is a session")));
        }
        if record.end.is_none() || record.open_call_count + record.open_child_count > 0 {
            return Err(Error::Unavailable(format!("{key} is still being cancelled")));
        }
        let mut events = Vec::new();
        while (events.len() as u64) < record.next_seq {
            for event in self.read_full_events(&key, &record, events.len() as u64).await? {
                events.push(SourceEvent { payload: decode_payload(&event)?, event });
            }
        }
        Ok(SourceRun::new(key, record, definition, events))
    }
}

impl SourceRun {
    fn new(
        key: RunKey,
        record: RunRecord,
        definition: Arc<Definition>,
        events: Vec<SourceEvent>,
    ) -> Self {
        let (result_indexes, resolutions, started_ids) = Default::default();
        let mut source = Self {
            key,
            record,
            definition,
            end_index: events.len(),
            events,
            final_cause: None,
            last_cause_index: 0,
            result_indexes,
            resolutions,
            started_ids,
        };
        source.index_events();
        source.last_cause_index = source.find_last_cause_index();
        source
    }

    fn index_events(&mut self) {
        let deadline_id = format!("{}:deadline", self.key.id);
        for (index, SourceEvent { event, payload }) in self.events.iter().enumerate() {
            let mut is_end = event.id == deadline_id;
            match payload {
                Payload::RunCompleted(_) => {
                    is_end = true;
                    self.final_cause =
                        (event.source == ALGORITHM_SOURCE).then(|| event.causation_id.clone());
                }
                Payload::RunCancel(_) | Payload::BudgetExceeded(_) | Payload::RunInterrupted(_) => {
                    is_end = true
                }
                Payload::ChildCompleted(child) => {
                    self.result_indexes.insert(child.child_run_id.clone(), index);
                }
                Payload::ToolResolved(resolution) => {
                    self.resolutions.insert(event.causation_id.clone(), resolution.clone());
                }
                Payload::ToolStarted(_) | Payload::ToolRepeated(_) => {
                    self.started_ids.insert(event.causation_id.clone());
                }
                _ => self
                    .result_indexes
                    .extend(ids::request_of(&event.id).map(|id| (id.to_owned(), index))),
            }
            if is_end {
                self.end_index = self.end_index.min(index);
            }
        }
    }

    fn find_last_cause_index(&self) -> usize {
        let events = &self.events[..self.end_index];
        let decisions =
            events.iter().filter(|event| self.is_decision(event) && !self.is_final_decision(event));
        let cause_ids: HashSet<_> = decisions.map(|source| &source.event.causation_id).collect();
        events.iter().rposition(|source| cause_ids.contains(&source.event.id)).unwrap_or(0)
    }

    fn is_decision(&self, SourceEvent { event, payload }: &SourceEvent) -> bool {
        match payload {
            Payload::ChildStarted(_) => {
                !self.definition.is_external && !event.causation_id.is_empty()
            }
            _ => event.source == ALGORITHM_SOURCE || event.source.starts_with(ALGORITHM_PREFIX),
        }
    }

    /// Whether `event` is part of the decision that ended the run, and so has started nothing.
    pub fn is_final_decision(&self, event: &SourceEvent) -> bool {
        self.is_decision(event) && self.final_cause.as_ref() == Some(&event.event.causation_id)
    }

    fn is_failure(&self, SourceEvent { event, payload }: &SourceEvent) -> bool {
        let algorithm = &self.definition.file.algorithm;
        let is_final_cause = self.final_cause.as_ref() == Some(&event.id);
        match payload {
            Payload::LlmFailed(_) | Payload::ToolFailed(_) => true,
            Payload::LlmCompleted(reply) => {
                let has_no_solution =
                    self.record.end.is_some_and(|end| end.kind == OutcomeKind::NoSolution);
                reply.response.is_cut_short()
                    || algorithm.is_invalid_reply(payload)
                    || is_final_cause && has_no_solution && !self.definition.is_external
            }
            Payload::ChildCompleted(child) => match child.outcome.kind {
                OutcomeKind::Success => false,
                // A state machine cancels the child of a state that it leaves.
                OutcomeKind::Cancelled => {
                    is_final_cause || algorithm.is_dataflow() || event.seq >= self.end_index as u64
                }
                _ => true,
            },
            _ => false,
        }
    }

    /// Whether the retry must start from the beginning and reuse results, instead of continuing
    /// this log.
    pub fn needs_restart(&self) -> bool {
        let has_continued_after_failure = self.definition.file.algorithm.is_dataflow()
            && self.events[..=self.last_cause_index].iter().any(|event| self.is_failure(event));
        has_continued_after_failure || self.record.reuse.is_some()
    }

    /// Returns `None` unless the event at `index` is a request or a child's start that took effect.
    pub fn get_disposition(&self, index: usize) -> Option<Disposition> {
        let source @ SourceEvent { event, payload } = &self.events[index];
        let id = match payload {
            _ if index >= self.end_index || self.is_final_decision(source) => return None,
            Payload::ChildStarted(child) => &child.child_run_id,
            Payload::LlmRequested(_)
            | Payload::ToolRequested(_)
            | Payload::MemoryRequested(_)
            | Payload::ValidateRequested(_) => &event.id,
            _ => return None,
        };
        let result_index = self.result_indexes.get(id).copied();
        let is_kept = |index: &usize| {
            let has_dependents =
                *index <= self.last_cause_index && !self.definition.file.algorithm.is_dataflow();
            has_dependents || !self.is_failure(&self.events[*index])
        };
        if let Some(index) = result_index.filter(is_kept) {
            return Some(Disposition::Keep(index));
        }
        let has_no_effect = match (self.resolutions.get(id), result_index) {
            (Some(resolution), _) if !resolution.no_effect => {
                return Some(Disposition::Resolved(Box::new(convert_resolution(resolution))));
            }
            (Some(_), _) => true,
            (None, Some(index)) => matches!(
                &self.events[index].payload,
                Payload::ToolFailed(failure) if failure.effect == Some(ToolEffect::None)
            ),
            (None, None) => false,
        };
        Some(Disposition::Repeat {
            may_have_effect: self.started_ids.contains(id) && !has_no_effect,
        })
    }

    pub fn count_data_bytes(&self) -> usize {
        self.events.iter().map(|source| source.event.data.len()).sum()
    }
}

fn convert_resolution(resolution: &ToolResolved) -> Payload {
    Payload::ToolCompleted(ToolCompleted {
        call_id: resolution.call_id.clone(),
        name: resolution.name.clone(),
        result: resolution.result.clone(),
        early: None,
        corrected_arguments: None,
    })
}
