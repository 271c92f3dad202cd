//! The limits that the client and the server share.

use std::time::Duration;

/// The default maximum message size of a gRPC client.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// JSON longer than this is transferred with `ReadPayload` or `WritePayload`.
pub const MAX_INLINE_BYTES: usize = 1 << 20;
/// The maximum size of an input, a result or an event's data.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 20;
/// An outcome is never sent as a claim check, so it must fit in a message.
pub const MAX_OUTCOME_BYTES: usize = MAX_INLINE_BYTES;
/// The maximum size of an external algorithm's state, which must fit in a transaction with its
/// events.
pub const MAX_SNAPSHOT_BYTES: usize = 512 << 10;
/// Less than the 128 levels that common parsers accept, to allow for an envelope.
pub const MAX_JSON_DEPTH: usize = 100;
/// The maximum size of a failure's message or a reason.
pub const MAX_REASON_BYTES: usize = 8 << 10;

/// How often each end of an idle stream sends an empty message. Proxies do not forward HTTP/2
/// pings.
pub const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// A stream that receives no message for this long is treated as broken.
pub const MAX_SILENCE: Duration = Duration::from_secs(5);
