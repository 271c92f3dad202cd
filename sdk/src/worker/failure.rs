//! The error type of tasks.

use std::{any::type_name, fmt, time::Duration};

use runlog_proto::{
    limits::MAX_REASON_BYTES,
    model::{Message, ModelResponse},
};
use serde::Deserialize;

use crate::{
    Json, catalog::ToolError, error::iter_error_chain, run::to_millis, v1, v1::task_result::Outcome,
};

/// The reason why a task has no result. `?` converts any error, and uses the name of its type as
/// `error_type`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// A short name, such as `RateLimited`.
    pub error_type: String,
    pub message: String,
    pub retryable: bool,
    pub retry_after: Option<Duration>,
    pub unbilled: bool,
    pub abandoned: bool,
    pub park: bool,
    pub no_effect: bool,
    /// Set by [`Self::billed`].
    billed_response: Option<Box<str>>,
    /// Boxed, since few failures have any, and every `Result` has the size of this struct.
    diagnostics: Option<Box<Diagnostics>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Diagnostics {
    traceback: Option<String>,
    details: Option<Json>,
}

/// An exception, as another language's runtime reports it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RaisedError {
    #[serde(rename = "type")]
    error_type: String,
    message: String,
    traceback: Option<String>,
    details: Option<Json>,
    retryable: bool,
    no_effect: bool,
    park: bool,
}

impl From<RaisedError> for Failure {
    fn from(error: RaisedError) -> Self {
        let mut failure = Self::new(error.error_type, error.message);
        failure.retryable = error.retryable;
        failure.no_effect = error.no_effect;
        failure.park = error.park;
        if let Some(traceback) = error.traceback {
            failure = failure.with_traceback(traceback);
        }
        error.details.into_iter().fold(failure, Self::with_details)
    }
}

fn truncate_text(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_REASON_BYTES)].into()
}

/// Keeps both ends, since languages differ in which has the innermost frame.
fn shorten_traceback(traceback: String) -> String {
    const GAP: &str = "\n...\n";
    if traceback.len() <= MAX_REASON_BYTES {
        return traceback;
    }
    let half = (MAX_REASON_BYTES - GAP.len()) / 2;
    let head = &traceback[..traceback.floor_char_boundary(half)];
    [head, GAP, &traceback[traceback.ceil_char_boundary(traceback.len() - half)..]].concat()
}

impl Failure {
    /// A non-retryable failure. A tool's failure is sent to the model.
    pub fn new(error_type: impl Into<String>, message: impl Into<String>) -> Self {
        Self { error_type: error_type.into(), message: message.into(), ..Self::default() }
    }

    /// The attempt was stopped with an unknown outcome, as if the worker had crashed.
    pub fn abandoned(reason: impl Into<String>) -> Self {
        Self { abandoned: true, ..Self::new("Abandoned", reason) }
    }

    /// For a model call, a guard, a memory operation or an at-least-once step: another attempt
    /// could succeed.
    pub fn retryable(self) -> Self {
        Self { retryable: true, ..self }
    }

    /// For a model call: another attempt could succeed after at least `delay`.
    pub fn retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay), ..self.retryable() }
    }

    /// For a model call: the provider is known to have charged nothing.
    pub fn unbilled(self) -> Self {
        Self { unbilled: true, ..self }
    }

    /// For a model call: the reply was unusable, and the provider reported the `usage` and
    /// `billing` of `response`. They determine the attempt's cost, which otherwise is its whole
    /// reservation.
    pub fn billed(self, response: ModelResponse) -> Self {
        let response = ModelResponse { message: Message::default(), ..response };
        let billed_response = serde_json::to_string(&response).ok().map(Into::into);
        Self { billed_response, unbilled: false, ..self }
    }

    /// For a tool: the call is known to have had no effect, so repeating it needs no approval.
    pub fn no_effect(self) -> Self {
        Self { no_effect: true, ..self }
    }

    /// For a group's handler or a durable function: park the event immediately, without retries.
    pub fn park(self) -> Self {
        Self { park: true, ..self }
    }

    /// For a tool or a step: it is logged with the error, and shown to no model. At most 8 KiB is kept.
    pub fn with_traceback(mut self, traceback: impl Into<String>) -> Self {
        self.diagnostics.get_or_insert_default().traceback =
            Some(shorten_traceback(traceback.into()));
        self
    }

    /// As [`Self::with_traceback`], for data. It is dropped if it is over 8 KiB.
    pub fn with_details(mut self, details: Json) -> Self {
        let is_within_limit = details.as_str().len() <= MAX_REASON_BYTES;
        self.diagnostics.get_or_insert_default().details = is_within_limit.then_some(details);
        self
    }

    pub fn traceback(&self) -> Option<&str> {
        self.diagnostics.as_ref()?.traceback.as_deref()
    }

    pub fn details(&self) -> Option<&Json> {
        self.diagnostics.as_ref()?.details.as_ref()
    }

    pub(crate) fn from_error(error: ToolError) -> Self {
        let ToolError { error_type, message, traceback, details } = error;
        let has_diagnostics = traceback.is_some() || details.is_some();
        let diagnostics = has_diagnostics.then(|| Diagnostics { traceback, details }.into());
        Self { diagnostics, ..Self::new(error_type, message) }
    }

    pub(crate) fn to_error(&self) -> ToolError {
        ToolError {
            error_type: truncate_text(&self.error_type),
            message: truncate_text(&self.message),
            traceback: self.traceback().map(Into::into),
            details: self.details().cloned(),
        }
    }

    pub(super) fn into_outcome(self) -> Outcome {
        let error = self.to_error();
        if self.abandoned {
            return Outcome::Abandoned(error.message);
        }
        Outcome::Failure(v1::Failure {
            r#type: error.error_type,
            message: error.message,
            retryable: self.retryable,
            retry_after_ms: self.retry_after.map_or(0, to_millis),
            unbilled: self.unbilled,
            park: self.park,
            no_effect: self.no_effect,
            billed_response: self.billed_response.unwrap_or_default().into(),
            traceback: error.traceback.unwrap_or_default(),
            details: error.details.map(|details| details.to_string()).unwrap_or_default(),
        })
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let path = type_name::<E>().split('<').next().unwrap_or_default();
        let causes: Vec<_> = iter_error_chain(&error).map(ToString::to_string).collect();
        Self::new(path.rsplit("::").next().unwrap_or_default(), causes.join(": "))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.error_type, self.message)
    }
}
