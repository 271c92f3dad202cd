//! Parsing of model replies and child outcomes.

use runlog_config::json_schema::model_output::extract_object;
use runlog_proto::{
    Json,
    catalog::{LlmCompleted, Outcome, OutcomeKind},
};
use serde::de::DeserializeOwned;

pub const TRUNCATED_MESSAGE: &str = "the reply was cut short by a limit on its length";

/// The text of `reply`, or an error if it was truncated.
pub fn get_complete_text(reply: &LlmCompleted) -> Result<&str, String> {
    match reply.response.is_cut_short() {
        true => Err(TRUNCATED_MESSAGE.into()),
        false => Ok(reply.response.message.text()),
    }
}

/// Parses `reply` as structured output.
pub fn parse_structured<T: DeserializeOwned>(reply: &LlmCompleted) -> Result<T, String> {
    extract_object(get_complete_text(reply)?)?.decode().map_err(|error| error.to_string())
}

/// The value of a successful `outcome`, or a description of the failure.
pub fn get_outcome_value(outcome: &Outcome) -> Result<&Json, String> {
    match (outcome.kind, &outcome.reason) {
        (OutcomeKind::Success, _) => Ok(&outcome.value),
        (kind, Some(reason)) => Err(format!("ended {kind}: {reason}")),
        (kind, None) => Err(format!("ended {kind}")),
    }
}
