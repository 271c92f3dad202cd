//! How a run starts and ends.

use std::sync::Arc;

use runlog_agent::{Definition, check_single_form};
use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::entry_kind::EntryKind,
    names,
};
use runlog_proto::{
    Json,
    catalog::{Budget, Outcome, OutcomeKind, Payload, Priority, Reason, RunStarted},
    limits::{MAX_OUTCOME_BYTES, MAX_REASON_BYTES},
    session::{ALGO_PREFIX, SessionInput},
};
use serde_json::Map;

use crate::{
    Effect, Followup, MAX_WORK_UNITS, Reply, StartCommand, Transition, check_models_have_prices,
    state::{
        call::{Call, CallKey},
        index::{InternalTimer, Timer},
        keys::{self, RunKey},
        run_record::RunRecord,
        session::Session,
    },
    step::run::{CLIENT_SOURCE, ENGINE_SOURCE, EventOrigin, Run},
};

/// A run that is about to be created.
pub struct NewRun {
    pub key: RunKey,
    /// Contains only the inherited and the explicitly set fields.
    pub record: RunRecord,
    pub definition: Arc<Definition>,
    pub input: Json,
    /// A followup ends it at once, so its algorithm is not started.
    pub is_halted: bool,
    /// Replaces the inherited priority.
    pub priority: Option<Priority>,
}

impl NewRun {
    pub fn new(key: RunKey, definition: Arc<Definition>, input: Json, budget: Budget) -> Self {
        let record = RunRecord {
            agent: definition.file.name.clone(),
            definition_hash: definition.hash.clone(),
            budget: budget.or(definition.file.budget),
            ..RunRecord::default()
        };
        Self { key, record, definition, input, is_halted: false, priority: None }
    }
}

/// Applies the size limits to `outcome` before it is recorded.
pub fn limit_outcome_size(outcome: Outcome) -> Outcome {
    if let Err(error) = names::check_length("outcome", outcome.value.as_str(), MAX_OUTCOME_BYTES) {
        return Outcome::because(OutcomeKind::Failed, error.to_string());
    }
    let reason = outcome.reason.map(|reason| names::truncate_text(&reason, MAX_REASON_BYTES));
    Outcome { reason, ..outcome }
}

fn parse_meta(meta: &str) -> Map<String, serde_json::Value> {
    serde_json::from_str(meta).unwrap_or_default()
}

/// A child inherits its parent's `user`, `meta` and `labels`, so `start` must not set others.
fn check_inherited_fields(start: &StartCommand, parent: &RunRecord) -> Result<()> {
    if let Some((key, _)) =
        start.labels.iter().find(|(key, value)| parent.labels.get(*key) != Some(value))
    {
        let message = format!("a child has its parent's labels, and {key:?} differs");
        return Err(Error::invalid("parent_run_id", message));
    }
    let inherited_meta = parse_meta(&parent.meta);
    // `meta` also contains the user.
    match parse_meta(&start.meta)
        .iter()
        .find(|(key, value)| inherited_meta.get(*key) != Some(value))
    {
        Some((key, _)) => Err(Error::invalid(
            "parent_run_id",
            format_args!("a child has its parent's user and meta, and {key:?} differs"),
        )),
        None => Ok(()),
    }
}

impl Transition<'_> {
    pub(crate) fn start_run(&mut self, start: &StartCommand) -> Result<Reply> {
        if let Some(record) = RunRecord::find(self.buffer, &start.run)? {
            if record.import_token.is_some() {
                let message = format!("{} is being imported or forked", start.run);
                return Err(Error::Rejected(ErrorReason::RunExists, message));
            }
            let mut run = self.open_run(start.run.clone(), record.clone())?;
            run.check_same_start(start)?;
            if start.is_session && run.redefine_session(start.inline_file.as_ref())? {
                run.save()?;
            }
            return Ok(Reply::Started {
                record: Box::new(record),
                is_created: false,
                is_leased: false,
            });
        }
        if !start.read_set.is_current(self.buffer) {
            return Ok(Reply::Outdated);
        }
        if let Some(claim_key) = &start.claim_key {
            if self.buffer.get(claim_key).is_none() {
                let message = format!("the start of {} has been withdrawn", start.run);
                return Err(Error::Rejected(ErrorReason::NotPending, message));
            }
            self.buffer.clear(claim_key.clone());
        }
        // All other algorithms interpret the fields of their input.
        if !["workflow", "fsm", "external"].contains(&&*start.definition.file.algorithm_name) {
            check_single_form(&start.input)?;
        }
        self.retain_definitions(&start.run, &start.definition.hash)?;
        let mut new_run = NewRun::new(
            start.run.clone(),
            start.definition.clone(),
            start.input.clone(),
            start.budget,
        );
        new_run.record.tag.clone_from(&start.tag);
        new_run.priority = start.priority;
        new_run.record.labels.clone_from(&start.labels);
        new_run.record.trace.clone_from(&start.trace);
        if start.is_session {
            // The agent's budget applies to each turn, not to the session.
            (new_run.record.budget, new_run.record.session) =
                (start.budget, Some(Session::default()));
        }
        if let Some(parent) = &start.parent {
            new_run.record.is_adopted = true;
            self.with_run(&start.run.with_id(parent.clone()), |parent| {
                check_inherited_fields(start, &parent.record)?;
                parent.start_child("", new_run)
            })?;
            // The child is the parent's first followup, and the reply needs it.
            self.followups.pop_front().map(|start| self.execute_followup(start)).transpose()?;
        } else {
            (new_run.record.user, new_run.record.meta) = (start.user.clone(), start.meta.clone());
            self.apply_tenant_budget_limit(&mut new_run);
            check_models_have_prices(&new_run.definition, &new_run.record.budget)?;
            self.create_run(new_run)?;
        }
        let record = RunRecord::inspect(self.buffer, &start.run, RunRecord::clone)?;
        let record = Box::new(record.ok_or_else(|| RunRecord::build_not_found_error(&start.run))?);
        let is_leased = self.effects.iter().any(|effect| matches!(effect, Effect::PushTask { token, .. } if matches!(token.call, CallKey::Request(_))));
        Ok(Reply::Started { record, is_created: true, is_leased })
    }

    pub(crate) fn create_run(&mut self, new_run: NewRun) -> Result<()> {
        let NewRun { key, mut record, definition, input, is_halted, priority } = new_run;
        record.priority = priority.unwrap_or(record.priority);
        (record.incarnation, record.started_at) = (self.host.generate_random(), self.now);
        let prefix = if record.session.is_some() { ALGO_PREFIX } else { "" };
        let run_started = RunStarted {
            algo: [prefix, &definition.file.algorithm_name].concat(),
            input,
            parent: record.ancestors.last().map(|parent| parent.id.to_string()),
            run_tag: record.tag.clone(),
            budget: record.budget,
            agent: record.agent.clone(),
            definition: record.definition_hash.clone(),
            forked_from: None,
            retry: None,
            reuse: record.reuse.as_deref().cloned(),
            priority: record.priority,
            labels: record.labels.clone(),
        };
        let mut run = self.open_run_with_definition(key, record, definition);
        run.is_halted = is_halted;
        run.record_event(
            run.build_singleton_origin("started", ENGINE_SOURCE),
            Payload::RunStarted(run_started),
        )?;
        run.update_listings(&[]);
        run.pause_if_agent_is_paused()?;
        run.observe_start();
        if let Some(deadline) = run.record.get_deadline() {
            run.set_timer(InternalTimer::Deadline, deadline);
        }
        run.save()
    }
}

impl Run<'_, '_> {
    fn check_same_start(&mut self, start: &StartCommand) -> Result<()> {
        if self.record.is_erased {
            let message = format!("{} has been erased, and its id is still taken", self.key);
            return Err(Error::Rejected(ErrorReason::RunExists, message));
        }
        let Payload::RunStarted(run_started) = self.load_payload(0)? else {
            return Err(Error::Corrupt(format!("{} does not begin with its start", self.key)));
        };
        let Some(differences) = self.list_start_differences(start, &run_started) else {
            return Err(Error::Corrupt(format!("the start of {} cannot be read", self.key)));
        };
        match differences.into_iter().find(|(_, is_different)| *is_different) {
            Some((setting_name, _)) => Err(Error::Rejected(
                ErrorReason::RunExists,
                format!("{} exists already, with another {setting_name}", self.key),
            )),
            None => Ok(()),
        }
    }

    /// Returns each setting's name, and whether its value in `start` differs from the run's. A
    /// setting that `start` omits does not differ.
    fn list_start_differences(
        &self,
        start: &StartCommand,
        run_started: &RunStarted,
    ) -> Option<[(&'static str, bool); 11]> {
        let record = &self.record;
        let has_different_input = match &record.session {
            Some(session) if start.is_session => {
                let SessionInput { title, turn_budget, .. } = start.input.decode().ok()?;
                !title.is_empty() && title != session.title
                    || turn_budget.or(session.turn_budget) != session.turn_budget
            }
            _ => run_started.input != start.input,
        };
        let budget = start.budget.or(run_started.budget);
        let tenant_limit = self.transition.host.as_read_only().get_limits(&self.key.tenant).budget;
        let has_different_budget = budget != run_started.budget
            && budget.within(tenant_limit) != run_started.budget.within(tenant_limit);
        let meta = parse_meta(&record.meta);
        let has_different_meta =
            parse_meta(&start.meta).iter().any(|(name, value)| meta.get(name) != Some(value));
        let is_root = start.parent.is_none();
        Some([
            ("agent", record.agent != start.definition.file.name),
            ("kind", record.session.is_some() != start.is_session),
            ("input", has_different_input),
            ("parent", run_started.parent.as_deref() != start.parent.as_deref()),
            ("user", is_root && record.user != start.user),
            ("budget", has_different_budget),
            ("model", start.model.is_some() && start.model != self.definition.resolved.model),
            ("meta", is_root && has_different_meta),
            (
                "label",
                start.labels.iter().any(|(key, value)| record.labels.get(key) != Some(value)),
            ),
            ("priority", start.priority.is_some_and(|priority| priority != record.priority)),
            ("tag", start.tag.is_some() && start.tag != record.tag),
        ])
    }

    /// Updates the listing indexes from `old_facets` to the run's current facets.
    pub fn update_listings(&mut self, old_facets: &[(&str, String)]) {
        let new_facets = self.record.list_facets();
        let build_key = |(facet, value): &(&str, String)| {
            self.key.listing_key(facet, value, self.record.started_at)
        };
        old_facets
            .iter()
            .filter(|facet| !new_facets.contains(facet))
            .for_each(|removed_facet| self.transition.buffer.clear(build_key(removed_facet)));
        for added_facet in new_facets.iter().filter(|facet| !old_facets.contains(facet)) {
            self.transition.buffer.set(build_key(added_facet), Default::default());
        }
    }

    pub fn check_open(&self) -> Result<()> {
        let ended_error = |kind| {
            Error::Rejected(ErrorReason::RunEnded, format!("{} has ended: {kind}", self.key))
        };
        self.record.end.map_or_else(|| self.check_not_restored(), |end| Err(ended_error(end.kind)))
    }

    pub fn complete_run(&mut self, outcome: &Outcome) -> Result<()> {
        self.record.check_can_end_independently(&self.key)?;
        let end = self.record.end;
        match end {
            None => self.end_run(outcome.clone(), "", CLIENT_SOURCE),
            Some(end) if self.load_payload(end.seq)? == Payload::RunCompleted(outcome.clone()) => {
                Ok(())
            }
            Some(_) => self.check_open(),
        }
    }

    pub fn cancel_run(&mut self, reason: &str, source: &'static str) -> Result<()> {
        if source == CLIENT_SOURCE {
            self.record.check_can_end_independently(&self.key)?;
        }
        let payload = Payload::RunCancel(Reason { reason: Some(reason.into()) });
        self.force_end(
            self.build_singleton_origin("cancel", source),
            payload,
            OutcomeKind::Cancelled,
            reason,
        )
    }

    /// Records `cause_payload` and ends the run, unless it has ended already.
    pub fn force_end(
        &mut self,
        origin: EventOrigin,
        cause_payload: Payload,
        kind: OutcomeKind,
        reason: &str,
    ) -> Result<()> {
        if !self.is_open() {
            return Ok(());
        }
        let cause = self.record_event(origin, cause_payload)?;
        self.end_run(Outcome::because(kind, reason), &cause.envelope.id, ENGINE_SOURCE)
    }

    /// Completes the run, unless it has ended already, and stops its calls, timers and children.
    pub fn end_run(&mut self, outcome: Outcome, cause: &str, source: &'static str) -> Result<()> {
        if !self.is_open() {
            return Ok(());
        }
        let outcome = limit_outcome_size(outcome);
        let (origin, old_facets) = (
            EventOrigin { cause, ..self.build_singleton_origin("completed", source) },
            self.record.list_facets(),
        );
        self.record_event(origin, Payload::RunCompleted(outcome.clone()))?;
        self.update_listings(&old_facets);
        self.observe_end(outcome.kind);
        if !self.record.is_erased && self.transition.host.is_awaited(&self.key) {
            self.transition.ended_awaited_runs.push((self.key.clone(), outcome.clone()));
        }
        if let Some(deadline) = self.record.get_deadline() {
            self.clear_timer(InternalTimer::Deadline, deadline);
        }
        self.drop_algorithm_deliveries()?;
        self.clean_up_entries()?;
        self.write_back_memory(&outcome)?;
        if self.record.ancestors.is_empty() {
            self.transition
                .buffer
                .set(self.key.ended_root_key(false, self.transition.now), Default::default());
        } else {
            self.followups.push(Followup::NotifyParent { child: self.key.clone(), outcome });
        }
        Ok(())
    }

    /// Cleans up as many entries of an ended run as fit in this transition, and schedules a
    /// continuation for the rest.
    pub fn clean_up_entries(&mut self) -> Result<()> {
        self.is_timer_index_stale = true;
        let mut remaining_capacity = MAX_WORK_UNITS.saturating_sub(self.transition.work_units);
        for kind in [
            EntryKind::Request,
            EntryKind::Timer,
            EntryKind::UnknownOutcome,
            EntryKind::OrderGroup,
            EntryKind::Algorithm,
            EntryKind::Child,
        ] {
            let entries = self.list_entries(kind, remaining_capacity + 1);
            if entries.len() > remaining_capacity {
                self.schedule_continuation();
            }
            for (key, value) in entries.into_iter().take(remaining_capacity) {
                (remaining_capacity, self.transition.work_units) =
                    (remaining_capacity - 1, self.transition.work_units + 1);
                match kind {
                    EntryKind::Request => match decode::<Call>(&value)? {
                        call if call.can_outlive_run() => continue,
                        call => self.drop_call(call)?,
                    },
                    // A child's entry is removed when its completion is recorded.
                    EntryKind::Child => {
                        let (_, id): (u16, String) = keys::unpack(&key)?;
                        let reason = format!("its parent {:?} ended", self.key.id);
                        self.followups.push(Followup::Cancel { run: self.key.with_id(id), reason });
                        continue;
                    }
                    EntryKind::Timer => {
                        let timer: Timer = decode(&value)?;
                        self.clear_timer(InternalTimer::Timer(timer.seq), timer.due_at);
                    }
                    _ => {}
                }
                self.remove_entry(&key);
            }
        }
        Ok(())
    }
}
