//! Features of an external algorithm that other consumer groups lack: state that commits with its
//! acknowledgements, and access to its agent's tool declarations.

use std::{borrow::Cow, ops::Deref, sync::Arc};

use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{
    catalog::{Payload, ToolCompleted, ToolRequested},
    ids,
    limits::MAX_SNAPSHOT_BYTES,
    model::ToolSpec,
    v1,
};

use crate::{
    Effect, EventDraft, HandlerResult,
    state::{
        blob,
        call::Call,
        group::{ALGORITHM_PREFIX, Group},
    },
    step::run::Run,
};

/// One of a run's loaded groups. It neither borrows the run nor copies the group's patterns.
pub struct GroupRef {
    groups: Arc<[Group]>,
    index: usize,
}

impl Deref for GroupRef {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.groups[self.index]
    }
}

pub fn check_snapshot(group: &Group, handler_result: &HandlerResult) -> Result<()> {
    if group.get_algorithm_agent().is_none() && !handler_result.snapshot.is_empty() {
        return Err(Error::invalid("snapshot", "only an algorithm's group may store one"));
    }
    names::check_length("snapshot", &handler_result.snapshot, MAX_SNAPSHOT_BYTES)
}

/// Action ids have no index key. They are unique because each is valid at only one position: its
/// index among the events that acknowledge the delivery of `cause_seq`.
pub fn check_action_ids(drafts: &[EventDraft], cause_seq: Option<u64>) -> Result<()> {
    for (index, draft) in drafts.iter().enumerate() {
        if let Some(position) = ids::parse_action_id(&draft.id)
            && !(Some(position) == cause_seq.map(|seq| (seq, index)) && draft.cause.is_empty())
        {
            return Err(Error::invalid(
                "id",
                format_args!(
                    "{:?} has the form `do-SEQ-INDEX`, which is reserved for the event at INDEX, \
                     without a `causation_id`, that an algorithm returns for the event at SEQ",
                    draft.id
                ),
            ));
        }
    }
    Ok(())
}

impl Run<'_, '_> {
    /// The seq that the action ids in `drafts` may contain, if they answer the event at
    /// `delivered_seq`. The seq of a step's request is reserved for the step's early result.
    pub fn find_action_cause_seq(
        &mut self,
        delivered_seq: u64,
        drafts: &[EventDraft],
    ) -> Result<Option<u64>> {
        let Some((seq, _)) = drafts.iter().find_map(|draft| ids::parse_action_id(&draft.id)) else {
            return Ok(None);
        };
        // This avoids reading a payload, which may be large.
        if seq == delivered_seq && self.load_event(seq, 0)?.0.event_type != "aaa.tool.requested" {
            return Ok(Some(seq));
        }
        Ok(match self.load_payload(delivered_seq)? {
            Payload::ToolRequested(ToolRequested { step: Some(_), .. }) => None,
            Payload::ToolCompleted(ToolCompleted { early: Some(early), .. }) => {
                Some(early.request_seq)
            }
            _ => Some(delivered_seq),
        })
    }

    pub fn build_group_task(&self, group: &str) -> v1::GroupTask {
        let mut task = v1::GroupTask { name: group.into(), ..Default::default() };
        if group.starts_with(ALGORITHM_PREFIX) {
            (task.stamp, task.snapshot_seq) = (self.record.state_token, self.record.snapshot_seq);
        }
        task
    }

    pub fn find_algorithm_group(&mut self) -> Result<Option<GroupRef>> {
        let groups = self.load_groups()?;
        let index = groups.iter().position(|group| self.is_algorithm_group(group));
        Ok(index.map(|index| GroupRef { groups, index }))
    }

    /// Sends the algorithm's next tasks to the worker that holds `call`, so that it needs no replay.
    pub fn prefer_lease_holder(&mut self, call: &Call) {
        if let Some(lease) = call.get_lease() {
            self.record.algorithm_worker = Some(lease.worker_id.clone());
        }
    }

    /// For a run that has ended.
    pub fn release_algorithm_worker(&mut self) {
        if let Some(worker_id) = self.record.algorithm_worker.take() {
            let incarnation = self.record.incarnation;
            self.transition.effects.push(Effect::ReleaseAlgorithm { worker_id, incarnation });
        }
    }

    /// Stores the algorithm's state after the event at `seq`.
    pub fn save_algorithm_state(&mut self, seq: u64, handler_result: &HandlerResult) {
        self.record.state_token = handler_result.state_token;
        if !handler_result.snapshot.is_empty() {
            self.drop_snapshot();
            blob::write(self.transition.buffer, self.key.snapshot_key(), &handler_result.snapshot);
            self.record.snapshot_seq = Some(seq);
        }
    }

    pub fn drop_snapshot(&mut self) {
        if self.record.snapshot_seq.take().is_some() {
            blob::remove(self.transition.buffer, self.key.snapshot_key());
        }
    }

    /// Fills in the specs of the tools that a model request lists by name only.
    pub fn resolve_tool_specs<'d>(&self, draft: &'d EventDraft) -> Cow<'d, EventDraft> {
        let Payload::LlmRequested(llm_request) = &draft.payload else {
            return Cow::Borrowed(draft);
        };
        let resolve_spec = |spec: &ToolSpec| {
            let declared_tool =
                self.definition.get_tool(&spec.name).filter(|_| spec.is_name_alone());
            declared_tool.map_or(spec, |tool| &tool.settings.spec).clone()
        };
        let mut llm_request = llm_request.clone();
        llm_request.request.tools = llm_request.request.tools.iter().map(resolve_spec).collect();
        let (id, cause) = (draft.id.clone(), draft.cause.clone());
        Cow::Owned(EventDraft { id, cause, payload: Payload::LlmRequested(llm_request) })
    }
}
