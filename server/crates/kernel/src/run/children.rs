//! Run trees. A child's start and end commit together with its parent's record of them.

use runlog_agent::NewChild;
use runlog_common::{
    error::{Error, ErrorReason, Result},
    kv::entry_kind::EntryKind,
    names,
};
use runlog_proto::{
    catalog::{Budget, ChildCompleted, ChildStarted, Outcome, Payload},
    ids,
};

use super::{holds::get_map_items, lifecycle::NewRun, reuse::ChildReuse};
use crate::{
    Followup, Transition, check_models_have_prices,
    state::{
        keys::RunKey,
        run_record::{Ancestor, RunRecord},
    },
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

pub const MAX_DEPTH: usize = 16;
const MAX_OPEN_CHILDREN: u32 = 100_000;
/// A parent with more open children than this processes their completions as a batch, in a separate
/// transition. Each reduction reads the writes of the previous one, so each would otherwise need a
/// fetch round trip.
const MAX_UNBATCHED_CHILDREN: u32 = 16;

impl Run<'_, '_> {
    /// Starts a child with one of the agents in this run's resolved definition.
    pub fn start_named_child(&mut self, cause: &str, child: NewChild) -> Result<()> {
        let ChildReuse::Start(reuse) = self.reuse_child_result(cause, &child)? else {
            return Ok(());
        };
        let NewChild { run_id, agent, input, tag, deadline_s } = child;
        let hash = self.definition.resolved.agents.get(&agent).ok_or_else(|| {
            Error::invalid("child", format_args!("{agent:?} is not among this agent's `agents`"))
        })?;
        names::check_label("tag", tag.as_deref().unwrap_or_default())?;
        let definition = self.transition.host.as_read_only().load_definition(
            self.transition.buffer,
            &self.key.tenant,
            hash,
        )?;
        let mut new_run =
            NewRun::new(self.key.with_id(&*run_id), definition, input, Budget::default());
        let deadlines = [new_run.record.budget.deadline_s, deadline_s];
        new_run.record.budget.deadline_s = deadlines.into_iter().flatten().reduce(f64::min);
        (new_run.record.tag, new_run.record.reuse) = (tag, reuse);
        let is_duplicate = self.get_entry::<()>(&EntryKind::Child.build_key(&run_id))?.is_some();
        if is_duplicate || self.transition.buffer.get(&new_run.key.record_key()).is_some() {
            return Err(Error::Rejected(
                ErrorReason::RunExists,
                format!("{} exists already", new_run.key),
            ));
        }
        self.start_child(cause, new_run)
    }

    /// Does nothing to a child that has ended.
    pub fn cancel_child(&mut self, run_id: &str, reason: String) -> Result<()> {
        if self.get_entry::<()>(&EntryKind::Child.build_key(run_id))?.is_some() {
            self.followups.push(Followup::Cancel { run: self.key.with_id(run_id), reason });
        }
        Ok(())
    }

    pub fn start_child(&mut self, cause: &str, mut new_run: NewRun) -> Result<()> {
        self.check_open()?;
        let limit_error = |reason: String| Err(Error::Rejected(ErrorReason::LimitReached, reason));
        if self.record.ancestors.len() >= MAX_DEPTH {
            return limit_error(format!(
                "a run tree may be {MAX_DEPTH} children deep, and no more"
            ));
        }
        if self.record.open_child_count >= MAX_OPEN_CHILDREN {
            return limit_error(format!(
                "a run may have {MAX_OPEN_CHILDREN} open children, and no more"
            ));
        }
        if self.record.scrub_count > 0
            && self.transition.buffer.get(&self.key.erased_child_key(&new_run.key.id)).is_some()
        {
            let message = format!("{} was a child of this run before it was erased", new_run.key);
            return Err(Error::Rejected(ErrorReason::RunExists, message));
        }
        let parent =
            Ancestor { id: self.key.id.clone(), has_budget_limit: self.record.has_budget_limit() };
        new_run.record.ancestors = self.record.ancestors.iter().cloned().chain([parent]).collect();
        new_run.record.in_child_listing = true;
        (new_run.record.user, new_run.record.meta) =
            (self.record.user.clone(), self.record.meta.clone());
        new_run.record.labels.clone_from(&self.record.labels);
        new_run.record.priority = self.record.priority;
        let map_item_tag = new_run.record.tag.as_deref().filter(|_| !new_run.record.is_adopted);
        new_run.record.map_items = get_map_items(
            &self.key.id,
            &self.record,
            &self.definition,
            map_item_tag.unwrap_or_default(),
        );
        if let Some(trace) = &self.record.trace {
            new_run.record.trace =
                Some(trace.with_parent_span(self.record.derive_span_id()).into());
        }
        if self.record.session.is_some() {
            self.transition.apply_tenant_budget_limit(&mut new_run);
        }
        check_models_have_prices(&new_run.definition, &new_run.record.budget)?;
        self.propagate_turn(&mut new_run)?;
        let child_started = ChildStarted {
            child_run_id: new_run.key.id.to_string(),
            tag: new_run.record.tag.clone(),
        };
        let origin =
            EventOrigin::new(format!("{}:childstarted", new_run.key.id), cause, ENGINE_SOURCE);
        self.record_event(origin, Payload::ChildStarted(child_started))?;
        self.followups.push(Followup::Start(Box::new(new_run)));
        Ok(())
    }

    /// Whether an ancestor has ended. Its cancellation may take several transitions to reach this
    /// run.
    pub fn has_ended_ancestor(&mut self) -> bool {
        let ancestors =
            self.record.ancestors.iter().map(|ancestor| self.key.with_id(ancestor.id.clone()));
        ancestors
            .filter_map(|ancestor| self.transition.buffer.get_hot_key(&ancestor.status_key()))
            .filter(|status| status.is_empty())
            .count()
            > 0
    }
}

impl Transition<'_> {
    pub(crate) fn notify_parent(&mut self, child: &RunKey, outcome: Outcome) -> Result<()> {
        let mut record = RunRecord::load(self.buffer, child)?;
        let Some(parent) = record.ancestors.last().cloned() else { return Ok(()) };
        record.parent_completion_seq =
            Some(RunRecord::load(self.buffer, &child.with_id(parent.id.clone()))?.next_seq);
        record.clone().store(self.buffer, child);
        let RunRecord { tag, ledger, turn, is_adopted, .. } = record;
        let child_completed = ChildCompleted {
            child_run_id: child.id.to_string(),
            tag,
            outcome: outcome.clone(),
            ledger,
            adopted: is_adopted,
        };
        let start_event_id = format!("{}:childstarted", child.id);
        self.with_run(&child.with_id(parent.id), |parent| {
            let origin =
                EventOrigin::new(ids::end_of_child(&child.id), &start_event_id, ENGINE_SOURCE);
            parent.record_event(origin, Payload::ChildCompleted(child_completed))?;
            let has_unapplied_events = parent.record.next_unapplied_seq.is_some();
            if has_unapplied_events || parent.record.open_child_count > MAX_UNBATCHED_CHILDREN {
                parent.transition.defer_decisions();
            }
            parent.record_session_reply(&child.id, &outcome, turn)
        })
    }
}
