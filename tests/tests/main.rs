//! The end-to-end tests, in one binary so that they are linked once.
//!
//! `outages` is separate because it stops the process's FoundationDB server, and `simulation`
//! because it would starve the servers of these tests of CPU.

mod algorithms;
mod chaos;
mod chat;
mod cli;
mod console;
mod control;
mod conversation;
mod durable;
mod engine;
mod fleet;
mod http_api;
mod languages;
mod live;
mod mcp;
mod parsers;
mod portability;
mod providers;
mod store;
mod tenancy;
