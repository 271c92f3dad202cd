//! The guards that apply to a run: those in its definition, and those in the current configuration.

use std::sync::Arc;

use runlog_agent::ModelSettings;
use runlog_common::error::{Error, Result};
use runlog_config::guards::Guard;
use runlog_proto::guard::Stage;

use super::check_request::{AddedGuard, CheckRequest};
use crate::step::run::Run;

impl Run<'_, '_> {
    pub(super) fn find_definition_index(&self, guard: &Guard) -> Option<usize> {
        self.definition.guards.iter().position(|definition_guard| **definition_guard == *guard)
    }

    /// The currently configured guards that are not in the run's definition, including modified
    /// guards.
    fn iter_added_guards(&self) -> impl Iterator<Item = &Arc<Guard>> {
        self.transition.host.as_read_only().get_guards().iter().filter(|guard| {
            guard.config.applies_to_tenant(&self.key.tenant)
                && self.find_definition_index(guard).is_none()
        })
    }

    pub(super) fn iter_guards(&self) -> impl Iterator<Item = &Arc<Guard>> {
        self.definition.guards.iter().chain(self.iter_added_guards())
    }

    pub fn is_guarded(&self, stage: Stage) -> bool {
        self.iter_guards().any(|guard| guard.applies_to_stage(stage))
    }

    pub fn is_enforced(&self, stage: Stage) -> bool {
        self.iter_guards().any(|guard| guard.applies_to_stage(stage) && guard.is_enforced())
    }

    /// Identifies the added guards that run at any of `stages`. It is 0 if there are none.
    pub(super) fn fingerprint_added_guards(&self, stages: &[Stage]) -> u64 {
        let added_guards = self.iter_added_guards();
        let added_guards =
            added_guards.filter(|guard| stages.iter().any(|stage| guard.applies_to_stage(*stage)));
        added_guards.fold(0, |sum, guard| sum.wrapping_add(guard.fingerprint))
    }

    /// `None` for a guard of the run's definition.
    pub(super) fn describe_if_added(&self, guard: &Guard) -> Result<Option<Box<AddedGuard>>> {
        if self.find_definition_index(guard).is_some() {
            return Ok(None);
        }
        let model = guard
            .get_judge_config()
            .map(|judge| self.transition.host.as_read_only().resolve_model(&judge.model));
        let (config, judge_model) = (guard.config.clone(), model.transpose()?);
        Ok(Some(AddedGuard { config, judge_model }.into()))
    }

    pub(super) fn get_guard(&self, check_request: &CheckRequest) -> Result<Arc<Guard>> {
        if let Some(added_guard) = &check_request.added_guard {
            return Guard::compile(&added_guard.config);
        }
        let guard = self.definition.guards.get(check_request.guard_index).cloned();
        guard.ok_or_else(|| Error::Corrupt(format!("{} waits for an unknown guard", self.key)))
    }

    /// Returns the model settings of the judge of `check_request`.
    pub(super) fn get_judge_model(&self, check_request: &CheckRequest) -> Result<ModelSettings> {
        let guard = self.get_guard(check_request)?;
        let settings = match &check_request.added_guard {
            Some(added_guard) => added_guard.judge_model.as_ref(),
            None => guard
                .get_judge_config()
                .and_then(|judge| self.definition.resolved.models.get(&judge.model)),
        };
        let name = &guard.config.name;
        settings.cloned().ok_or_else(|| Error::Corrupt(format!("the judge {name:?} has no model")))
    }
}
