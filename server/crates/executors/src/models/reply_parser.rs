//! The interface that the reply parser of each API implements.

use serde_json::Value;

use super::{
    deltas::OnDelta,
    fault::{Fault, FaultKind},
    parsed_reply::ParsedReply,
};

/// Parses a reply in one API's format.
pub trait ParseReply: Default {
    /// Whether `[DONE]` marks the reply as complete.
    const ENDS_WITH_DONE: bool = false;

    /// Parses an unstreamed reply.
    fn parse_body(&mut self, body: &str) -> Result<(), Fault>;
    /// Parses the data of one stream event, and returns whether it was the last event.
    fn parse_event(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Fault>;
    /// Whether the model is known to have stopped.
    fn has_stopped(&self) -> bool;
    fn into_parsed_reply(self) -> Result<ParsedReply, Fault>;
}

/// Parses a reply or an event. Fails if it reports an error.
pub fn parse_json_object(text: &str) -> Result<Value, Fault> {
    let value: Value = serde_json::from_str(text).map_err(build_parse_fault)?;
    match &value["error"] {
        Value::Null if value.is_object() => Ok(value),
        Value::Null => Err(build_parse_fault("it is not a JSON object")),
        error => Err(Fault::from_body(error)),
    }
}

pub fn build_parse_fault(cause: impl std::fmt::Display) -> Fault {
    Fault::billed(FaultKind::Transient, format!("the provider's reply is unreadable: {cause}"))
}
