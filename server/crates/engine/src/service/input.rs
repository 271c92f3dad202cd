//! Validates input from clients and workers, and converts it to the kernel's types.

use std::collections::BTreeSet;

use runlog_common::{
    bounds::check_budget,
    error::{Error, Result},
    names,
};
use runlog_kernel::{EventDraft, Failure, HandlerResult, Reaction, Report};
use runlog_proto::{
    Json,
    catalog::{Budget, Outcome, Payload, ToolRequested},
    ids,
    limits::{MAX_OUTCOME_BYTES, MAX_REASON_BYTES},
    v1::{self, task_result},
};
use serde_json::{Map, Value};

use crate::{Engine, db::run_cpu_bound};

const MAX_DRAFTS: usize = 1_000;
const MAX_META_BYTES: usize = 4 << 10;
const MAX_PATTERNS: usize = 32;
/// A century.
const MAX_DELAY_MS: u64 = 100 * 365 * 86_400_000;

pub fn parse_object(field: &str, text: &str) -> Result<Json> {
    run_cpu_bound(text.len(), || Json::parse_object(text))
        .map_err(|error| Error::invalid(field, error))
}

pub fn parse_budget(budget: Option<v1::Budget>) -> Result<Budget> {
    let budget = Budget::try_from(budget.unwrap_or_default())
        .map_err(|error| Error::invalid("budget.max_cost", error))?;
    check_budget(&budget).map(|()| budget)
}

pub fn parse_reason(text: &str) -> Result<Option<String>> {
    names::check_length("reason", text, MAX_REASON_BYTES)?;
    Ok((!text.is_empty()).then(|| text.into()))
}

pub fn parse_cancel_reason(text: &str) -> Result<String> {
    Ok(parse_reason(text)?.unwrap_or_else(|| "cancelled by a client".into()))
}

pub fn check_patterns(patterns: &[String]) -> Result<()> {
    if patterns.is_empty() || patterns.len() > MAX_PATTERNS {
        return Err(Error::invalid(
            "types",
            format_args!("give from 1 to {MAX_PATTERNS} patterns"),
        ));
    }
    patterns.iter().try_for_each(|pattern| names::check_pattern(pattern))
}

/// Validates a run's `meta` in `text`, and adds `user` to it.
pub fn build_meta(text: &str, user: &str) -> Result<String> {
    names::check_length("meta", text, MAX_META_BYTES)?;
    names::check_label("user", user)?;
    if text.is_empty() && user.is_empty() {
        return Ok(String::new());
    }
    let mut meta: Map<String, Value> =
        parse_object("meta", text)?.decode().map_err(|error| Error::invalid("meta", error))?;
    if let Some((key, _)) =
        meta.iter().find(|(_, value)| value.is_object() || value.is_array() || value.is_null())
    {
        return Err(Error::invalid(
            "meta",
            format_args!("{key:?} is not a string, a number or a boolean"),
        ));
    }
    if meta.get("user").is_some_and(|meta_user| meta_user != user) {
        return Err(Error::invalid("meta", "give the user in the field `user`"));
    }
    if !user.is_empty() {
        meta.insert("user".into(), user.into());
    }
    Ok(Value::Object(meta).to_string())
}

/// Validates an outcome from a client.
pub fn parse_outcome(outcome: Option<v1::Outcome>) -> Result<Outcome> {
    let outcome = outcome.unwrap_or_default();
    names::check_length("outcome", &outcome.value, MAX_OUTCOME_BYTES)?;
    parse_reason(outcome.reason.as_deref().unwrap_or_default())?;
    let outcome = Outcome::try_from(outcome).map_err(|error| Error::invalid("outcome", error))?;
    if outcome.kind.is_engines() {
        return Err(Error::invalid(
            "outcome",
            format_args!("only the engine ends a run as {}", outcome.kind),
        ));
    }
    Ok(outcome)
}

/// Applies the checks that are the same for every sender. The caller must check the event type.
pub fn build_draft(id: String, cause: String, mut payload: Payload) -> Result<EventDraft> {
    names::check_label("id", &id)?;
    names::check_label("causation_id", &cause)?;
    if ids::is_engine_id(&id) {
        return Err(Error::invalid(
            "id",
            format_args!("{id:?} has a form that is reserved for the engine"),
        ));
    }
    if let Payload::TimerSet(timer) = &payload {
        names::check_name("kind", &timer.kind)?;
        if timer.kind == "deadline" || timer.delay_ms > MAX_DELAY_MS {
            return Err(Error::invalid(
                "timer",
                "its kind may not be `deadline`, or its delay over 100 years",
            ));
        }
    }
    if let Payload::ToolRequested(ToolRequested { arguments, .. }) = &mut payload {
        *arguments = run_cpu_bound(arguments.as_str().len(), || arguments.without_duplicate_keys());
    }
    Ok(EventDraft { id, cause, payload })
}

/// The ids of the uploads that `events` use.
pub fn list_upload_ids(events: &[v1::NewEvent]) -> Vec<String> {
    events.iter().map(|event| event.payload_id.clone()).filter(|id| !id.is_empty()).collect()
}

pub fn list_result_upload_ids(outcome: Option<&task_result::Outcome>) -> Vec<String> {
    match outcome {
        Some(task_result::Outcome::PayloadId(id)) => vec![id.clone()],
        Some(task_result::Outcome::Handled(handled)) => list_upload_ids(&handled.events),
        Some(task_result::Outcome::Step(v1::StepResult {
            reaction: Some(v1::Reaction { handled: Some(handled), .. }),
            ..
        })) => list_upload_ids(&handled.events),
        _ => Vec::new(),
    }
}

fn parse_result_value(text: String) -> Result<Json> {
    run_cpu_bound(text.len(), || Json::parse_owned(text))
        .map_err(|error| Error::invalid("result", error))
}

impl Engine {
    pub(crate) async fn parse_drafts(
        &self,
        tenant: &str,
        events: Vec<v1::NewEvent>,
    ) -> Result<Vec<EventDraft>> {
        if events.len() > MAX_DRAFTS {
            return Err(Error::invalid(
                "events",
                format_args!("{} is over the limit of {MAX_DRAFTS}", events.len()),
            ));
        }
        let (mut drafts, mut ids) = (Vec::new(), BTreeSet::new());
        for (index, event) in events.into_iter().enumerate() {
            let data = self.resolve_payload(tenant, event.data, &event.payload_id).await?;
            let parse_event = || {
                names::check_name("type", &event.r#type)?;
                if !event.id.is_empty() && !ids.insert(event.id.clone()) {
                    return Err(Error::invalid("id", format_args!("{:?} occurs twice", event.id)));
                }
                let payload = Payload::decode(&event.r#type, parse_object("data", &data)?.as_str());
                build_draft(
                    event.id,
                    event.causation_id,
                    payload.map_err(|error| Error::invalid("data", error))?,
                )
            };
            drafts.push(
                parse_event().map_err(|error| Error::invalid(&format!("event {index}"), error))?,
            );
        }
        Ok(drafts)
    }

    async fn parse_handled(&self, tenant: &str, handled: v1::Handled) -> Result<HandlerResult> {
        let drafts = self.parse_drafts(tenant, handled.events).await?;
        Ok(HandlerResult { drafts, state_token: handled.stamp, snapshot: handled.snapshot })
    }

    async fn parse_step_result(&self, tenant: &str, result: v1::StepResult) -> Result<Report> {
        let value = parse_result_value(result.value)?;
        let Some(v1::Reaction { previous_stamp, time_ms, handled: Some(handled) }) =
            result.reaction
        else {
            return Ok(Report::Value(value));
        };
        match self.parse_handled(tenant, handled).await {
            Ok(handler_result) => {
                let reaction =
                    Reaction { previous_state_token: previous_stamp, time_ms, handler_result };
                Ok(Report::StepValue(value, reaction))
            }
            // An invalid reaction must not lose the value. The result's delivery reports the error.
            Err(Error::Invalid(_) | Error::Rejected(..)) => Ok(Report::Value(value)),
            Err(error) => Err(error),
        }
    }

    /// An invalid result fails its attempt, so that the worker does not resend it indefinitely.
    pub(crate) async fn parse_task_result(
        &self,
        tenant: &str,
        outcome: Option<task_result::Outcome>,
    ) -> Result<Report> {
        let parse_value = |text: String| parse_result_value(text).map(Report::Value);
        let report = match outcome {
            Some(task_result::Outcome::Value(text)) => parse_value(text),
            Some(task_result::Outcome::PayloadId(id)) => {
                self.resolve_payload(tenant, String::new(), &id).await.and_then(parse_value)
            }
            Some(task_result::Outcome::Handled(handled)) => {
                self.parse_handled(tenant, handled).await.map(Report::Handled)
            }
            Some(task_result::Outcome::Step(result)) => {
                self.parse_step_result(tenant, result).await
            }
            Some(task_result::Outcome::Failure(failure)) => Ok(Report::Failure(Failure {
                error_type: if failure.r#type.is_empty() {
                    "Error".into()
                } else {
                    names::truncate_text(&failure.r#type, 128)
                },
                message: names::truncate_text(&failure.message, MAX_REASON_BYTES),
                retryable: failure.retryable,
                retry_after_ms: failure.retry_after_ms,
                unbilled: failure.unbilled,
                // If it cannot be parsed, the attempt is charged its full reservation.
                billed_response: serde_json::from_str(&failure.billed_response).ok(),
                park: failure.park,
                no_effect: failure.no_effect,
                traceback: (!failure.traceback.is_empty())
                    .then(|| names::truncate_text(&failure.traceback, MAX_REASON_BYTES)),
                details: (1..=MAX_REASON_BYTES)
                    .contains(&failure.details.len())
                    .then(|| Json::parse(&failure.details).ok())
                    .flatten(),
            })),
            Some(task_result::Outcome::Abandoned(reason)) => {
                Ok(Report::Abandoned(names::truncate_text(&reason, 1024)))
            }
            None => Err(Error::invalid("result", "it has no outcome")),
        };
        match report {
            // An upload is deleted once its result has committed, and a duplicate result needs only
            // a receipt.
            Err(Error::Invalid(error) | Error::Rejected(_, error)) => Ok(Report::Invalid(error)),
            report => report,
        }
    }
}
