//! Errors as gRPC statuses, with `google.rpc` details for clients to branch on.

use std::{collections::HashMap, time::Duration};

use runlog_common::{
    error::{Error, ErrorReason},
    names,
};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

const DOMAIN: &str = "runlog";
const OVERLOAD_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The message is sent twice in the headers, and default clients accept only 8 KiB of headers.
const MAX_MESSAGE_BYTES: usize = 1_500;

pub fn convert_error(error: Error) -> Status {
    let (mut details, mut metadata) = (ErrorDetails::new(), HashMap::new());
    let (code, reason) = match &error {
        Error::Invalid(_) => (Code::InvalidArgument, "INVALID"),
        Error::NotFound(_) => (Code::NotFound, "NOT_FOUND"),
        Error::Unavailable(_) => (Code::Unavailable, "UNAVAILABLE"),
        Error::Corrupt(_) => (Code::DataLoss, "CORRUPT"),
        Error::Overloaded => {
            details.set_retry_info(Some(OVERLOAD_RETRY_DELAY));
            (Code::ResourceExhausted, "OVERLOADED")
        }
        Error::LimitExceeded { limit, retry_after, .. } => {
            details.set_retry_info(Some(*retry_after));
            metadata.insert("limit".into(), limit.to_string());
            (Code::ResourceExhausted, "TENANT_LIMIT")
        }
        Error::Rejected(error_reason, _) => match error_reason {
            ErrorReason::RunExists => (Code::AlreadyExists, "RUN_EXISTS"),
            ErrorReason::EventExists => (Code::AlreadyExists, "EVENT_EXISTS"),
            ErrorReason::SeqMismatch => (Code::Aborted, "SEQ_MISMATCH"),
            ErrorReason::SubscriptionExpired => (Code::OutOfRange, "SUBSCRIPTION_EXPIRED"),
            ErrorReason::RunEnded => (Code::FailedPrecondition, "RUN_ENDED"),
            ErrorReason::NotPending => (Code::FailedPrecondition, "NOT_PENDING"),
            ErrorReason::Undeclared => (Code::FailedPrecondition, "UNDECLARED"),
            ErrorReason::PayloadGone => (Code::FailedPrecondition, "PAYLOAD_GONE"),
            ErrorReason::LimitReached => (Code::FailedPrecondition, "LIMIT_REACHED"),
            ErrorReason::SessionBusy => (Code::FailedPrecondition, "SESSION_BUSY"),
            ErrorReason::Unauthenticated => (Code::Unauthenticated, "UNAUTHENTICATED"),
            ErrorReason::Denied => (Code::PermissionDenied, "DENIED"),
            ErrorReason::RunOpen => (Code::FailedPrecondition, "RUN_OPEN"),
            ErrorReason::RunPaused => (Code::FailedPrecondition, "RUN_PAUSED"),
            ErrorReason::NotForkable => (Code::FailedPrecondition, "NOT_FORKABLE"),
            ErrorReason::NotRetryable => (Code::FailedPrecondition, "NOT_RETRYABLE"),
            ErrorReason::DefinitionGone => (Code::Unavailable, "UNAVAILABLE"),
            ErrorReason::NewerFormat => (Code::FailedPrecondition, "NEWER_FORMAT"),
        },
    };
    details.set_error_info(reason, DOMAIN, metadata);
    Status::with_error_details(
        code,
        names::truncate_text(&error.to_string(), MAX_MESSAGE_BYTES),
        details,
    )
}

/// Converts an error in a client's request stream.
pub fn convert_client_error(status: Status) -> Error {
    match status.code() {
        // How tonic reports a message over the limit.
        Code::OutOfRange => Error::Invalid(status.message().into()),
        _ => Error::Unavailable(status.message().into()),
    }
}
