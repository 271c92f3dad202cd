//! The operations that clients call, independent of the transport.

pub mod agents;
pub mod approvals;
pub mod caller;
mod changes;
mod control;
mod decisions;
mod events;
pub mod groups;
pub mod input;
pub mod listing;
mod pending_input;
mod questions;
mod queued_turns;
mod queues;
mod runs;
pub mod sessions;
mod subscriptions;
pub mod tools;
pub mod turns;
mod unresolved;
mod waits;
pub mod watch;
