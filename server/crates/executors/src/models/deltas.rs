//! The callback through which a reply is streamed.

use runlog_proto::model::DeltaKind;

/// Receives each fragment of a reply as it arrives. A fragment may be empty.
pub type OnDelta<'a> = &'a (dyn Fn(DeltaKind, &str) + Sync);
