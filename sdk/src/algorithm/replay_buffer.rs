//! The part of a run's log that has been read and not yet replayed.

use std::collections::{BTreeMap, VecDeque};

use futures::TryStreamExt;

use super::actions::parse_cause_seq;
use crate::{
    Failure, Run,
    catalog::{Payload, ToolCompleted},
    ids, v1,
    worker::log_read_failure,
};

/// An event's actions are logged after any events that arrived in the meantime, so a replay reads
/// to the end of the log. Buffering the read-ahead means that a worker reads no event twice.
#[derive(Default)]
pub(super) struct ReplayBuffer {
    next_seq: u64,
    /// The events that the group subscribes to.
    events: VecDeque<v1::Event>,
    /// Keyed by the seq of the event that caused them.
    actions: BTreeMap<u64, Vec<Payload>>,
    /// The seqs of the last early result's request, which its actions' ids have, and of that result.
    early_seqs: Option<(u64, u64)>,
}

pub(super) fn is_subscribed_to(group: &v1::GroupDeclaration, event: &v1::Event) -> bool {
    group.types.iter().any(|pattern| ids::matches(pattern, &event.r#type))
        || group.signals && !ids::is_engine_type(&event.r#type) && event.source != group.name
}

impl ReplayBuffer {
    pub async fn read_log(
        &mut self,
        run: &Run,
        group: &v1::GroupDeclaration,
    ) -> Result<(), Failure> {
        let mut log = run.history(self.next_seq);
        while let Some(event) = log.try_next().await.map_err(log_read_failure)? {
            self.next_seq = event.seq + 1;
            if event.r#type == "aaa.tool.completed"
                && let Payload::ToolCompleted(ToolCompleted { early: Some(early), .. }) =
                    event.payload()?
            {
                self.early_seqs = Some((early.request_seq, event.seq));
            }
            if event.source == group.name
                && event.r#type != "runlog.algorithm.woken"
                && let Some(id_seq) = parse_cause_seq(&event.id)
            {
                let cause_seq = match self.early_seqs {
                    Some((request_seq, result_seq)) if request_seq == id_seq => result_seq,
                    _ => id_seq,
                };
                self.actions.entry(cause_seq).or_default().push(event.payload()?);
            }
            if is_subscribed_to(group, &event) {
                self.events.push_back(event);
            }
        }
        Ok(())
    }

    /// Discards the events before `seq`, and their actions.
    pub fn skip_to(&mut self, seq: u64) {
        self.next_seq = self.next_seq.max(seq);
        while self.events.pop_front_if(|event| event.seq < seq).is_some() {}
        self.actions = self.actions.split_off(&seq);
    }

    /// Removes and returns the lowest seq before `end_seq` that has an event or actions, with that
    /// event and those actions.
    pub fn pop_next_before(
        &mut self,
        end_seq: u64,
    ) -> Option<(u64, Option<v1::Event>, Vec<Payload>)> {
        let seqs = [self.events.front().map(|event| &event.seq), self.actions.keys().next()];
        let seq = *seqs.into_iter().flatten().min().filter(|seq| **seq < end_seq)?;
        Some((seq, self.events.pop_front_if(|event| event.seq == seq), self.take_actions(seq)))
    }

    pub fn iter_actions(&self) -> impl Iterator<Item = &Payload> {
        self.actions.values().flatten()
    }

    pub fn take_actions(&mut self, seq: u64) -> Vec<Payload> {
        self.actions.remove(&seq).unwrap_or_default()
    }
}
