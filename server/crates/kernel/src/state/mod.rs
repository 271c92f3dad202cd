//! What is stored, and under which keys. Every type here that is `Serialize` is part of the store
//! format: add fields only at the end, with `#[serde(default)]`, and never rename a variant.
//! An older server ignores such a field, and drops it when it rewrites the record. If that would be
//! unsafe, raise [`FORMAT_VERSION`], which stops older servers.

pub mod blob;
pub mod call;
mod call_key;
pub mod compression;
mod entries;
pub mod erasure;
pub mod group;
pub mod holds;
pub mod index;
pub mod keys;
pub mod lane;
pub mod log;
mod log_tail;
pub mod paused_agents;
pub mod pending_input;
pub mod references;
pub mod restored;
pub mod run_record;
pub mod session;
pub mod spend_limits;
mod status;
#[cfg(test)]
mod tests;
pub mod trace;
mod transaction_buffer;
pub mod usage;

pub use transaction_buffer::{CacheMisses, DecodedRecord, ReadSet, TransactionBuffer};

/// The version of the key layout and the records. All data of earlier formats is valid in it, once
/// the engine has added their pending approvals to the listings.
pub const FORMAT_VERSION: u32 = 4;
