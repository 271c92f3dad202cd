//! Delivers tasks to workers, and receives their results.

mod backlogs;
mod candidates;
mod declarations;
mod deltas;
mod dispatcher;
mod lease;
mod mcp_servers;
mod outbox;
mod session;
mod spend_check;
mod tool_lists;
mod transcripts;
mod unary;
pub mod workers;
