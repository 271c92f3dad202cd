//! Redacts input on entry. Every command is redacted before the kernel applies it, and every upload
//! before it is staged, so later code never has unredacted data to store.

use runlog_common::error::{Error, Result};
use runlog_config::redaction::Redactor;
use runlog_kernel::{Command, EventDraft, Report};
use runlog_proto::{Json, catalog::Payload, ids};

use crate::{Engine, db::run_cpu_bound};

/// The fields by which an algorithm matches results to its requests. They are not redacted.
const IDENTIFIER_FIELDS: &[&str] = &["call_id", "name", "tag", "kind", "agent", "validator"];
/// Redacting a byte costs up to this many times as much as parsing it.
const COST_FACTOR: usize = 64;

impl Engine {
    pub(crate) fn apply_redaction(&self, command: &mut Command) -> Result<()> {
        let config = self.config();
        let Some(redactor) = &config.redactor else { return Ok(()) };
        run_cpu_bound(COST_FACTOR * command.estimate_bytes(), || redact_command(redactor, command))
    }

    pub(crate) fn redact_upload(&self, mut text: String) -> String {
        let config = self.config();
        let Some(redactor) = &config.redactor else { return text };
        run_cpu_bound(COST_FACTOR * text.len(), || match Json::parse(&text) {
            Ok(json) => redactor.redact_json(&json, &[]),
            Err(_) => {
                redactor.redact_text(&mut text);
                text
            }
        })
    }
}

fn build_redaction_error(error: impl std::fmt::Display) -> Error {
    Error::invalid("once it is redacted", error)
}

fn redact_json(redactor: &Redactor, json: &mut Json) -> Result<()> {
    *json = Json::parse(&redactor.redact_json(json, &[])).map_err(build_redaction_error)?;
    Ok(())
}

fn redact_drafts(redactor: &Redactor, drafts: &mut [EventDraft]) -> Result<()> {
    for EventDraft { payload, .. } in drafts {
        let preserved_fields =
            if ids::is_engine_type(payload.event_type()) { IDENTIFIER_FIELDS } else { &[] };
        let data = redactor
            .redact_json(&Json::encode(payload).map_err(build_redaction_error)?, preserved_fields);
        *payload = Payload::decode(payload.event_type(), &data).map_err(build_redaction_error)?;
    }
    Ok(())
}

/// Every variant is listed, so that a new one cannot be overlooked.
fn redact_command(redactor: &Redactor, command: &mut Command) -> Result<()> {
    match command {
        Command::Start(start) => {
            redact_json(redactor, &mut start.input)?;
            start.labels.values_mut().for_each(|value| redactor.redact_text(value));
            if !start.meta.is_empty() {
                start.meta = redactor.redact_json(
                    &Json::parse(&start.meta).map_err(build_redaction_error)?,
                    &["user"],
                );
            }
        }
        Command::Cancel { reason, .. } | Command::CloseSession { reason, .. } => {
            redactor.redact_text(reason)
        }
        Command::DecideApproval { decision, .. } => {
            decision.reason.iter_mut().for_each(|reason| redactor.redact_text(reason));
            decision
                .arguments
                .iter_mut()
                .try_for_each(|arguments| redact_json(redactor, arguments))?
        }
        Command::AnswerQuestion { answer, .. } => redactor.redact_text(&mut answer.text),
        Command::ResolveCall { resolution, .. } => {
            resolution.result.iter_mut().try_for_each(|result| redact_json(redactor, result))?
        }
        Command::Complete { outcome, .. } => {
            outcome.reason.iter_mut().for_each(|reason| redactor.redact_text(reason));
            redact_json(redactor, &mut outcome.value)?;
        }
        Command::Append { drafts, .. } => redact_drafts(redactor, drafts)?,
        Command::SendMessage { message, .. } => {
            let json = redactor
                .redact_json(&Json::encode(message).map_err(build_redaction_error)?, &["nonce"]);
            *message = serde_json::from_str(&json).map_err(build_redaction_error)?;
        }
        Command::Report { report, .. } => {
            // An invalid result fails its attempt, so that the worker does not resend it
            // indefinitely.
            if let Err(error) = redact_report(redactor, report) {
                *report = Report::Invalid(error.to_string());
            }
        }
        Command::GrantLease { .. }
        | Command::RejectCall { .. }
        | Command::StartQueuedTurn { .. }
        | Command::ResendTasks { .. }
        | Command::ExpireWorkerLeases { .. }
        | Command::FireTimers { .. }
        | Command::BeginErasure { .. }
        | Command::Control { .. }
        | Command::ResumeRestored { .. }
        | Command::RetryParked { .. }
        | Command::DropDeliveries { .. } => {}
    }
    Ok(())
}

fn redact_report(redactor: &Redactor, report: &mut Report) -> Result<()> {
    match report {
        // A secret may span two deltas, and the first would be stored before it was detected.
        Report::Deltas(_) => *report = Report::Renew,
        Report::Value(value) => redact_json(redactor, value)?,
        Report::StepValue(value, _) => {
            // The reaction is to the original value.
            redact_json(redactor, value)?;
            *report = Report::Value(value.clone());
        }
        Report::Handled(handled) => {
            // Redaction could corrupt the snapshot, and the algorithm can replay the log instead.
            handled.snapshot.clear();
            redact_drafts(redactor, &mut handled.drafts)?;
        }
        Report::Failure(failure) => {
            redactor.redact_text(&mut failure.error_type);
            redactor.redact_text(&mut failure.message);
            failure.traceback.iter_mut().for_each(|traceback| redactor.redact_text(traceback));
            failure.details.iter_mut().try_for_each(|details| redact_json(redactor, details))?;
        }
        Report::Abandoned(reason) | Report::Invalid(reason) => redactor.redact_text(reason),
        Report::Renew | Report::Check => {}
    }
    Ok(())
}
