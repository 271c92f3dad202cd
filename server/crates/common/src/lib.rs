//! What the server crates share: errors, input validation, cost metering, record codecs and the
//! key-value interface.

pub mod bounds;
pub mod codec;
pub mod cost;
pub mod error;
pub mod hash;
pub mod kv;
pub mod names;

/// Milliseconds since the Unix epoch, by some server's clock.
pub type Millis = u64;
