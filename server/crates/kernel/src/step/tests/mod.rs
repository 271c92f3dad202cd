//! Tests that apply commands to the kernel in virtual time, and compare the events that it logs.

mod algorithms;
mod approvals;
mod budgets;
mod children;
mod external;
mod fallbacks;
mod harness;
mod holds;
mod leases;
mod lifecycle;
mod limits;
mod messages;
mod outputs;
mod pauses;
mod properties;
mod questions;
mod references;
mod retries;
mod sessions;
mod timers;
