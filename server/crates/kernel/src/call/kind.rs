//! The interface between the lifecycle that all calls share and the rules of each kind of call.

use runlog_common::error::Result;
use runlog_proto::{
    Json,
    catalog::{Payload, error_type},
    v1,
};

use crate::{
    Failure, HandlerResult, Reaction,
    state::{
        call::{Call, Lease},
        index::AttemptKind,
    },
    step::run::Run,
};

/// The queue and lease settings of one attempt.
pub struct LeaseOptions {
    pub queue: String,
    pub ttl_ms: u64,
    pub timeout_ms: Option<u64>,
    pub attempt_kind: AttemptKind,
}

/// The reason why a worker's result is rejected, or `None` if it was applied. A rejected result
/// must leave its call unchanged.
pub type Rejection = Option<String>;

/// The rules of one kind of call. The methods are in the order of a call's lifecycle.
pub trait CallKind {
    /// Validates `call` and reserves its budget. It then becomes ready, waits or fails.
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()>;

    /// Returns the lease options of the next attempt, or `None` if `call` is no longer ready.
    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>>;

    /// The error type of a call that the current policy forbids, or that has no executor.
    fn get_denial_error_type(&self) -> &'static str {
        error_type::FATAL
    }

    /// Whether the attempt's timeout also limits its wait in a queue.
    fn can_expire_in_queue(&self) -> bool {
        false
    }

    /// Logs the start of an attempt, if it may have a side effect.
    fn record_attempt_start(&self, _run: &mut Run, _call: &Call, _lease: &Lease) -> Result<()> {
        Ok(())
    }

    /// Returns the kind of the worker's task. `event` is the logged event that the task carries,
    /// and may be modified.
    fn build_task_kind(
        &self,
        run: &mut Run,
        call: &Call,
        lease: &Lease,
        event: &mut v1::Event,
    ) -> Result<v1::task::Kind>;

    fn apply_value(&self, run: &mut Run, call: Call, value: &Json) -> Result<Rejection>;

    fn apply_step_value(
        &self,
        _run: &mut Run,
        _call: Call,
        _value: &Json,
        _reaction: &Reaction,
    ) -> Result<Rejection> {
        Ok(Some(NOT_A_STEP_MESSAGE.into()))
    }

    fn apply_handler_result(
        &self,
        _run: &mut Run,
        _call: Call,
        _handler_result: &HandlerResult,
    ) -> Result<Rejection> {
        Ok(Some("a call's task is answered with a `value`".into()))
    }

    /// Applies a failure that the worker has reported.
    fn apply_failure(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        run.fail_attempt(call, failure)
    }

    /// Retries or fails `call`, which has exited its phase.
    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()>;

    /// Whether a lost attempt is recorded as superseded by the next one.
    fn is_loss_superseded(&self, _run: &Run, _call: &Call) -> bool {
        true
    }

    /// Retries or fails `call`, which has exited its phase, after an attempt with an unknown outcome.
    fn handle_lost_attempt(&self, run: &mut Run, call: Call, reason: &str) -> Result<()> {
        let failure = Failure::new(error_type::EXECUTION_ABANDONED, reason);
        self.handle_failed_attempt(run, call, &Failure { retryable: true, ..failure })
    }

    /// The call id under which a report for a revoked lease is logged. `None` drops the report.
    fn get_late_report_id(&self, _call: &Call) -> Option<String> {
        None
    }

    fn resume_after_backoff(&self, run: &mut Run, call: Call) -> Result<()> {
        run.admit_call(call)
    }

    /// Deletes what `call` has stored outside its entry, because its run has ended.
    fn discard_state(&self, _run: &mut Run, _call: &mut Call) -> Result<()> {
        Ok(())
    }
}

pub const NOT_A_STEP_MESSAGE: &str = "only a step's task is answered with `step`";

/// Replaces the type and data of `event` with `payload`, which is not in the log.
pub fn replace_payload(event: &mut v1::Event, payload: &Payload) {
    event.r#type = payload.event_type().into();
    event.data = payload.encode();
    event.claimed = false;
}
