//! The runlog protocol: the generated gRPC stubs, and the JSON payloads that they carry.

pub mod catalog;
mod control;
mod decisions;
mod effects;
pub mod guard;
pub mod history;
mod history_reference;
pub mod ids;
mod json;
pub mod limits;
pub mod memory;
pub mod model;
mod money;
mod outcome;
mod payloads;
mod priority;
mod questions;
pub mod session;
mod steps;
pub mod token_bound;
mod tool_error;
pub mod tool_result;
#[cfg(feature = "transcode")]
pub mod transcode;
mod wire;

pub use json::{Json, JsonError};
pub use money::{InvalidMoney, Money, Rates, TOKENS_PER_RATE};
pub use wire::InvalidOutcome;

/// The package `runlog.v1`.
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/runlog.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/unary_requests.rs"));
}

/// The request of a unary RPC.
pub trait UnaryRequest: prost::Message {
    /// The RPC's HTTP/2 path.
    const PATH: &str;
    type Response: prost::Message + Default;
}

/// The encoded descriptors of [`v1`], for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The metadata key that names a request's tenant.
pub const TENANT_KEY: &str = "runlog-tenant";
/// The metadata key that restricts a request to one user's runs.
pub const USER_KEY: &str = "runlog-user";
/// The metadata keys of the W3C trace context.
pub const TRACEPARENT_KEY: &str = "traceparent";
pub const TRACESTATE_KEY: &str = "tracestate";
/// The tenant of a request that specifies none.
pub const DEFAULT_TENANT: &str = "default";
