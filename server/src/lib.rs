//! A durable runtime for LLM agents. See `docs/architecture.md` for an overview.

pub mod cli;
mod coalescing_io;
mod listener;
pub mod node;
pub mod replay;
pub mod testkit;
