//! Worker reports, checked against the fence in the transaction that applies them.

use runlog_common::error::{Error, Result};
use runlog_proto::{
    Json,
    catalog::{Payload, ToolError, ToolFenced, ToolStaleResult, error_type},
};

use super::get_call_kind;
use crate::{
    Failure, Report, ReportStatus, Transition,
    state::{
        call::{Call, LeaseToken, RevokedLease},
        run_record::RunRecord,
    },
    step::run::{EventOrigin, Run},
};

impl Transition<'_> {
    pub(crate) fn handle_report(
        &mut self,
        token: &LeaseToken,
        report: &Report,
    ) -> Result<ReportStatus> {
        let record = RunRecord::find(self.buffer, &token.run)?;
        let Some(record) =
            record.filter(|record| record.incarnation == token.incarnation && !record.is_erased)
        else {
            return Ok(ReportStatus::Stale);
        };
        let mut run = self.open_run(token.run.clone(), record)?;
        let status = run.handle_report(token, report)?;
        run.save()?;
        Ok(status)
    }
}

impl Run<'_, '_> {
    fn handle_report(&mut self, token: &LeaseToken, report: &Report) -> Result<ReportStatus> {
        let call = self.get_call(token.call)?;
        // The fence. A lease is valid until a commit revokes it, regardless of any clock.
        match call.filter(|call| call.get_lease().is_some_and(|lease| lease.secret == token.secret))
        {
            Some(call) if self.is_open() || call.can_outlive_run() => {
                self.apply_report(call, report)
            }
            Some(call) => {
                self.drop_call(call)?;
                self.remove_call(token.call);
                self.handle_late_report(token.secret, report)
            }
            None => self.handle_late_report(token.secret, report),
        }
    }

    fn apply_report(&mut self, mut call: Call, report: &Report) -> Result<ReportStatus> {
        let key = call.key;
        let kind = get_call_kind(&call);
        let rejection_reason = match report {
            Report::Check => None,
            Report::Renew => {
                self.renew_lease(&mut call);
                None
            }
            Report::Deltas(deltas) => return self.record_deltas(call, deltas),
            Report::Abandoned(reason) => {
                self.handle_lost_attempt(call, reason, false).map(|()| None)?
            }
            Report::Failure(failure) => kind.apply_failure(self, call, failure).map(|()| None)?,
            Report::Value(value) => kind.apply_value(self, call, value)?,
            Report::StepValue(value, reaction) => {
                kind.apply_step_value(self, call, value, reaction)?
            }
            Report::Handled(handler_result) => {
                kind.apply_handler_result(self, call, handler_result)?
            }
            Report::Invalid(error) => Some(error.clone()),
        };
        let Some(error) = rejection_reason else { return Ok(ReportStatus::Accepted) };
        // A rejected report has not changed its call.
        let call = self.load_call(key)?;
        self.fail_attempt(call, &Failure::new(error_type::INVALID_RESULT, &error))?;
        Ok(ReportStatus::Rejected(error))
    }

    pub fn fail_attempt(&mut self, mut call: Call, failure: &Failure) -> Result<()> {
        self.exit_phase(&mut call)?;
        self.observe_failure(&call, &failure.error_type);
        get_call_kind(&call).handle_failed_attempt(self, call, failure)
    }

    /// Handles a report for a lease that has ended. If it was not revoked, its own result ended it.
    fn handle_late_report(&mut self, secret: u64, report: &Report) -> Result<ReportStatus> {
        let error = |error_type: &str, message: &str| {
            let error = ToolError::new(error_type, message);
            Json::encode(&error).map_err(|error| Error::Invalid(error.to_string()))
        };
        let result = match report {
            Report::Renew | Report::Check | Report::Deltas(_) => return Ok(ReportStatus::Stale),
            Report::Value(value) | Report::StepValue(value, _) => {
                Some(("completed", value.clone()))
            }
            Report::Failure(failure) => {
                Some(("failed", error(&failure.error_type, &failure.message)?))
            }
            Report::Invalid(message) => {
                Some(("failed", error(error_type::INVALID_RESULT, message)?))
            }
            Report::Abandoned(_) | Report::Handled(_) => None,
        };
        let key = self.key.revoked_lease_key(secret);
        let Some(mut revoked_lease) = self.transition.buffer.read::<RevokedLease>(&key)? else {
            return Ok(ReportStatus::Accepted);
        };
        let Some(call_id) = revoked_lease.call_id.clone() else { return Ok(ReportStatus::Stale) };
        let (attempt, worker) = (revoked_lease.attempt, revoked_lease.worker_name.to_string());
        let (is_recorded, suffix, payload) = match result {
            Some((outcome, data)) => {
                let (outcome, superseded_by) =
                    (outcome.into(), revoked_lease.is_superseded.then_some(attempt + 1));
                let stale_result =
                    ToolStaleResult { call_id, attempt, superseded_by, worker, outcome, data };
                (
                    &mut revoked_lease.is_stale_result_recorded,
                    "stale",
                    Payload::ToolStaleResult(stale_result),
                )
            }
            None => {
                let tool_fenced =
                    ToolFenced { call_id, attempt, worker, reason: revoked_lease.reason.clone() };
                (&mut revoked_lease.is_fence_recorded, "fenced", Payload::ToolFenced(tool_fenced))
            }
        };
        if !std::mem::replace(is_recorded, true) {
            self.record_event(
                EventOrigin::from_cause(
                    &revoked_lease.request_id,
                    &format!("attempt:{attempt}:{suffix}"),
                ),
                payload,
            )?;
            self.transition.buffer.write(key, &revoked_lease);
        }
        Ok(ReportStatus::Stale)
    }
}
