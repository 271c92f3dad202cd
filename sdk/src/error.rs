//! The error type of calls to a server.

use std::{error::Error as StdError, iter, time::Duration};

use tonic::{Code, Status};
use tonic_types::StatusExt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. Branch on [`code`](Self::code) and [`reason`](Self::reason), never on the text.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message())]
pub struct Error(Status);

impl Error {
    pub(crate) fn new(code: Code, message: impl ToString) -> Self {
        Self(Status::new(code, message.to_string()))
    }

    pub(crate) fn invalid_argument(message: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// The server's response violates the protocol.
    pub(crate) fn malformed_response(cause: impl std::fmt::Display) -> Self {
        Self::new(Code::Internal, format!("the server's response is malformed: {cause}"))
    }

    /// The gRPC code. A connection that failed or broke is [`Code::Unavailable`].
    pub fn code(&self) -> Code {
        self.0.code()
    }

    /// The reason in the server's `ErrorInfo`, such as `RUN_EXISTS`.
    pub fn reason(&self) -> Option<String> {
        self.0.get_details_error_info().map(|info| info.reason)
    }

    /// The status, with all its details.
    pub fn status(&self) -> &Status {
        &self.0
    }

    /// Whether the same call could succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.code(), Code::Unavailable | Code::ResourceExhausted)
    }

    pub(crate) fn get_retry_delay(&self) -> Option<Duration> {
        self.0.get_details_retry_info()?.retry_delay
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // tonic reports a broken connection with one of several codes. Only a client-side status
        // has a source, and the server never returns `Unknown` or `Cancelled`.
        let root_cause = iter_error_chain(&status).skip(1).last().map(ToString::to_string);
        let is_disconnected = matches!(status.code(), Code::Unknown | Code::Cancelled);
        match root_cause.or_else(|| is_disconnected.then(|| status.message().to_owned())) {
            Some(cause) => {
                Self::new(Code::Unavailable, format!("cannot reach the server: {cause}"))
            }
            None => Self(status),
        }
    }
}

/// Iterates over `error` and its chain of sources.
pub(crate) fn iter_error_chain(error: &dyn StdError) -> impl Iterator<Item = &dyn StdError> {
    iter::successors(Some(error), |&error| error.source().map(|source| source as _))
}
