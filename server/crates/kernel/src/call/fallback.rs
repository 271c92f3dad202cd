//! Fallback models: when another model takes over a call, and for how long.

use runlog_common::{Millis, error::Result};
use runlog_proto::catalog::error_type;

use crate::{
    Failure,
    state::call::{Call, ModelWork, Work},
    step::run::Run,
};

/// A model gets this many attempts before its fallback takes over.
const ATTEMPTS_PER_MODEL: u32 = 3;
/// A call does not wait for a provider that asks for a longer delay, if it has a fallback.
pub const MAX_WAIT_BEFORE_FALLBACK_MS: Millis = 5_000;
/// For this long, a run's later requests start with the model that took over. A tool loop then does
/// not repeat the failed attempts at every step.
const FALLBACK_DURATION_MS: Millis = 300_000;
/// A refusal is not a fault of the provider.
const CONTENT_FILTERED: &str = "ContentFiltered";

impl ModelWork {
    /// Continues the call with `model`, without what was derived from the previous model's limits.
    pub fn switch_model(&mut self, model: &str) {
        *self = Self {
            tag: std::mem::take(&mut self.tag),
            model: model.into(),
            failure_count: self.failure_count,
            earlier_failure_count: self.failure_count,
            fallback_count: self.fallback_count + 1,
            ..Self::default()
        };
    }

    pub fn count_model_failures(&self) -> u32 {
        self.failure_count - self.earlier_failure_count
    }
}

impl Run<'_, '_> {
    pub(super) fn find_fallback_model(&self, work: &ModelWork) -> Option<&String> {
        self.definition.resolved.find_fallback_model(&work.model, work.fallback_count)
    }

    /// Returns the model that takes over after `failure`, which `work` has counted. `can_retry` is
    /// whether the same model could be tried again.
    pub(super) fn select_fallback_model(
        &self,
        work: &ModelWork,
        failure: &Failure,
        can_retry: bool,
    ) -> Option<String> {
        let is_due = !can_retry
            || work.count_model_failures() >= ATTEMPTS_PER_MODEL
            || failure.retry_after_ms > MAX_WAIT_BEFORE_FALLBACK_MS;
        let should_switch = is_due && failure.error_type != CONTENT_FILTERED;
        self.find_fallback_model(work).filter(|_| should_switch).cloned()
    }

    /// Passes a queued call to its fallback model, without sending it.
    pub(super) fn skip_unavailable_model(&mut self, mut call: Call) -> Result<()> {
        if !matches!(&call.work, Work::Model(work) if self.find_fallback_model(work).is_some()) {
            return self.defer_call(call);
        }
        call.attempt_count += 1;
        let message = "not sent, because the provider is rejecting calls to this model";
        let failure = Failure::new(error_type::RATE_LIMITED, message);
        self.fail_attempt(call, &Failure { unbilled: true, ..failure })
    }

    /// Returns the model that a request for `model`, made at `time`, starts with.
    pub fn select_initial_model(&self, model: String, time: Millis) -> String {
        match &self.record.fallback {
            Some((fallback_model, since))
                if self.definition.resolved.model.as_ref() == Some(&model)
                    && time < since.saturating_add(FALLBACK_DURATION_MS) =>
            {
                fallback_model.clone()
            }
            _ => model,
        }
    }
}
