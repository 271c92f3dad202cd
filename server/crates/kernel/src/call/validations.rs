//! Validations: calls with no cost, which may be retried and always end in a verdict.

use runlog_agent::ValidatorSettings;
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{Payload, ValidateCompleted, Verdict},
    limits::MAX_REASON_BYTES,
    v1,
};

use super::kind::{CallKind, LeaseOptions, Rejection};
use crate::{
    Failure,
    state::{
        call::{Call, Lease, Work},
        index::AttemptKind,
    },
    step::run::{EventOrigin, Run},
};

fn get_validator_name(call: &Call) -> Result<&str> {
    match &call.work {
        Work::Validation(name) => Ok(name),
        _ => Err(Error::Corrupt(format!("call {} is not a validation", call.id))),
    }
}

pub struct ValidationCall;

impl CallKind for ValidationCall {
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()> {
        if run.get_validator_settings(&call).is_none() {
            return run.fail_validation(call, "it is not among this agent's `validators`");
        }
        run.mark_ready(call);
        Ok(())
    }

    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>> {
        run.get_validation_lease_options(call).map(Some)
    }

    fn build_task_kind(
        &self,
        _: &mut Run,
        call: &Call,
        _: &Lease,
        _: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        Ok(v1::task::Kind::Validator(v1::ValidatorTask { name: get_validator_name(call)?.into() }))
    }

    fn apply_value(&self, run: &mut Run, call: Call, value: &Json) -> Result<Rejection> {
        run.complete_validation(call, value)
    }

    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        run.fail_validation(call, &format!("{}: {}", failure.error_type, failure.message))
    }

    fn handle_lost_attempt(&self, run: &mut Run, call: Call, reason: &str) -> Result<()> {
        if run
            .get_validator_settings(&call)
            .is_some_and(|settings| call.attempt_count < settings.max_attempts)
        {
            run.mark_ready(call);
            return Ok(());
        }
        let reason =
            format!("all {} attempts were lost; the last because {reason}", call.attempt_count);
        run.fail_validation(call, &reason)
    }
}

impl Run<'_, '_> {
    fn get_validator_settings(&self, call: &Call) -> Option<&ValidatorSettings> {
        let Work::Validation(name) = &call.work else { return None };
        self.definition.resolved.validators.get(name)
    }

    fn get_validation_lease_options(&self, call: &Call) -> Result<LeaseOptions> {
        let unknown_validator_error =
            || Error::Corrupt(format!("call {} has an unknown validator", call.id));
        let settings = self.get_validator_settings(call).ok_or_else(unknown_validator_error)?;
        Ok(LeaseOptions {
            queue: settings.queue.clone(),
            ttl_ms: settings.lease_ttl_ms,
            timeout_ms: Some(settings.timeout_ms),
            attempt_kind: AttemptKind::from_attempt_count(
                call.attempt_count,
                settings.max_attempts,
            ),
        })
    }

    /// Applies a validator's verdict, or returns the reason why it is rejected.
    fn complete_validation(&mut self, mut call: Call, value: &Json) -> Result<Rejection> {
        let verdict = match Verdict::read(value) {
            Ok(verdict) => verdict,
            Err(error) => return Ok(Some(format!("not a verdict: {error}"))),
        };
        self.exit_phase(&mut call)?;
        self.record_validation_result(&call, verdict).map(|()| None)
    }

    /// `call` must have exited its phase. The event catalog has no failure event, so this records a
    /// rejection.
    fn fail_validation(&mut self, call: Call, reason: &str) -> Result<()> {
        let name = get_validator_name(&call)?;
        let feedback = format!("the validator {name:?} gave no verdict: {reason}");
        self.record_validation_result(&call, Verdict::reject(feedback))
    }

    fn record_validation_result(&mut self, call: &Call, verdict: Verdict) -> Result<()> {
        let feedback = names::truncate_text(&verdict.feedback, MAX_REASON_BYTES);
        let validate_completed = ValidateCompleted { verdict: Verdict { feedback, ..verdict } };
        self.record_event(
            EventOrigin::from_call(call, "result"),
            Payload::ValidateCompleted(validate_completed),
        )
        .map(drop)
    }
}
