//! Why a model call failed, and whether a retry could succeed.

use std::time::Duration;

use runlog_proto::{catalog::error_type, model::ModelResponse};
use runlog_sdk::Failure;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum FaultKind {
    RateLimited,
    #[serde(rename = "TransientError")]
    Transient,
    #[serde(rename = "AuthError")]
    Auth,
    ContentFiltered,
    ContextOverflow,
    #[serde(rename = "FatalError")]
    Fatal,
    /// The reply cannot be used. A retry may succeed, but each one is billed, so their number is
    /// limited.
    #[serde(skip)]
    Unusable,
    #[serde(skip)]
    StateNotFound,
    /// The provider no longer accepts reasoning that it returned earlier.
    #[serde(skip)]
    StaleReasoning,
    #[serde(skip)]
    UnsupportedModality,
    #[serde(skip)]
    Config,
}

impl FaultKind {
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::RateLimited | Self::Transient | Self::Unusable)
    }

    fn get_error_type(self) -> &'static str {
        match self {
            Self::RateLimited => "RateLimited",
            Self::Transient | Self::Unusable => "TransientError",
            Self::Auth => "AuthError",
            Self::ContentFiltered => "ContentFiltered",
            Self::ContextOverflow => "ContextOverflow",
            Self::Fatal | Self::StaleReasoning => error_type::FATAL,
            Self::StateNotFound => "StateNotFound",
            Self::UnsupportedModality => "UnsupportedModality",
            Self::Config => error_type::MODEL_CONFIG,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    pub retry_after: Option<Duration>,
    pub may_be_billed: bool,
    /// The rejected reply, if the provider reported its usage.
    pub billed_response: Option<Box<ModelResponse>>,
}

impl Fault {
    /// A fault that occurred before the provider started processing.
    pub fn unbilled(kind: FaultKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message, retry_after: None, may_be_billed: false, billed_response: None }
    }

    pub fn billed(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { may_be_billed: true, ..Self::unbilled(kind, message) }
    }

    /// The provider ended the reply with the finish reason `reason`.
    pub fn from_finish_reason(kind: FaultKind, reason: &str) -> Self {
        Self::billed(kind, format!("the provider stopped the reply: {reason}"))
    }

    /// The model declined to answer, with `refusal_text`.
    pub fn from_model_refusal(refusal_text: &str) -> Self {
        Self::billed(FaultKind::ContentFiltered, format!("the model declined: {refusal_text}"))
    }

    /// Whether the provider rejected the request with `kind` and without billing it, so that
    /// another request can use the same reservation.
    pub fn is_rejection(&self, kind: FaultKind) -> bool {
        self.kind == kind && !self.may_be_billed
    }

    /// Attaches `response` only if its usage was reported, since an estimate does not bound the
    /// billed amount.
    pub fn with_response(self, response: ModelResponse) -> Self {
        Self { billed_response: (!response.usage.estimated).then(|| response.into()), ..self }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let mut failure = Self::new(fault.kind.get_error_type(), fault.message);
        failure.retryable = fault.kind.is_retryable();
        failure.retry_after = fault.retry_after.filter(|_| failure.retryable);
        failure.unbilled = !fault.may_be_billed;
        match fault.billed_response {
            Some(response) => failure.billed(*response),
            None => failure,
        }
    }
}
