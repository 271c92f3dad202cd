//! The guarantees, checked once every run has ended. Their numbers are those of docs/guarantees.md.

mod attempts;
mod budgets;
mod control;
mod copies;
mod holds;
mod logs;
mod messages;
mod policy;
mod previews;
mod readers;

use anyhow::{Context, Result};
pub use readers::filter_subscribed_events;
use runlog_proto::{ids, v1};

use super::{
    Simulation,
    observer::{RecordedRun, RecordedRuns},
};

impl RecordedRun {
    pub fn find_event(&self, id: &str) -> Option<&v1::Event> {
        self.log.iter().find(|event| event.id == id)
    }

    pub fn filter_by_type<'a>(
        &'a self,
        event_type: &'a str,
    ) -> impl Iterator<Item = &'a v1::Event> {
        self.log.iter().filter(move |event| event.r#type == event_type)
    }

    pub fn is_copied(&self, event: &v1::Event) -> bool {
        event.seq < self.copied_count
    }

    /// Returns the events that were not copied from another run.
    pub fn filter_new_events(&self) -> impl Iterator<Item = &v1::Event> {
        self.log[self.copied_count as usize..].iter()
    }

    /// Whether `event` is a result that a restarted retry has taken from its original.
    pub fn is_reused(&self, event: &v1::Event) -> bool {
        ids::request_of(&event.id).is_some_and(|request_id| {
            let previous_event = &self.log[event.seq as usize - 1];
            previous_event.r#type == "runlog.result.reused"
                && previous_event.causation_id == request_id
        })
    }
}

/// Iterates over `record` and its ancestors.
fn iter_lineage<'a>(
    records: &'a RecordedRuns,
    record: &'a RecordedRun,
) -> impl Iterator<Item = &'a RecordedRun> {
    std::iter::successors(Some(record), |RecordedRun { run, .. }| {
        records.get(&(run.tenant.clone(), run.parent_run_id.clone()))
    })
}

fn find_root<'a>(records: &'a RecordedRuns, record: &'a RecordedRun) -> &'a RecordedRun {
    iter_lineage(records, record).last().unwrap_or(record)
}

impl Simulation {
    pub(super) fn check_guarantees(&self, records: &RecordedRuns) -> Result<()> {
        for event in records.values().flat_map(|record| &record.log) {
            let v1::Event { run_id, seq, r#type, id, data, .. } = event;
            self.environment.log_trace(format_args!("{run_id} {seq} {type} {id} {data:.400}"));
        }
        let history = self.history.borrow();
        readers::check_client_observations(&history, records)?;
        control::check_pauses(&history, records)?;
        holds::check_holds(self, &history, records)?;
        messages::check_messages(&history, records)?;
        copies::check_copied_logs(&history, records)?;
        attempts::check_keys_are_unique(&history)?;
        self.check_erasure()?;
        for (run_key, record) in records {
            let check = || {
                logs::check_log(record, records)?;
                attempts::check_attempts(self, &history, records, record)?;
                policy::check_policy(self, &history, record)?;
                super::steps::check_reactions(record)?;
                messages::check_interruption(record)?;
                self.check_memory(record)?;
                if !self.scenario.config.guards.is_empty() {
                    super::guards::check_guarded_log(record)?;
                }
                budgets::check_budget(&history, record, records)
            };
            check().with_context(|| format!("{}/{}", run_key.0, run_key.1))?;
        }
        self.observer.verify_store()
    }
}
