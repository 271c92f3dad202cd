//! Request errors, classified by how a caller can respond.

use crate::kv::StoreError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The request is well formed, but the current state does not allow it.
    #[error("{1}")]
    Rejected(ErrorReason, String),
    #[error("the server has too many requests waiting: try again shortly")]
    Overloaded,
    /// `limit` is the name of the setting.
    #[error(
        "the tenant has reached its limit `{limit}` of {value}: try again in {}",
        humantime::format_duration(*retry_after)
    )]
    LimitExceeded { limit: &'static str, value: String, retry_after: std::time::Duration },
    /// The request may or may not have taken effect.
    #[error("{0}")]
    Unavailable(String),
    #[error("stored data is damaged: {0}")]
    Corrupt(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorReason {
    RunExists,
    RunEnded,
    EventExists,
    SeqMismatch,
    NotPending,
    Undeclared,
    PayloadGone,
    LimitReached,
    SubscriptionExpired,
    SessionBusy,
    NewerFormat,
    Unauthenticated,
    Denied,
    RunOpen,
    DefinitionGone,
    RunPaused,
    NotForkable,
    NotRetryable,
}

impl Error {
    /// An invalid-input error for `field`, a field name or path.
    pub fn invalid(field: &str, cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{field}: {cause}"))
    }
}

/// Evaluates all of `results` before returning the first error. A cache miss appears as an error,
/// so this lets one fetch round collect every missing key.
pub fn try_collect_all<T, C: FromIterator<T>>(
    results: impl Iterator<Item = Result<T>>,
) -> Result<C> {
    results.collect::<Vec<_>>().into_iter().collect()
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::TooLarge { .. } => Self::Invalid(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}
