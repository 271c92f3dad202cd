//! External algorithms in the SDK, and the test kit.

mod bridge;
mod crashes;
mod deploys;
mod fixture;
mod functions;
mod kit;
mod snapshots;
mod steps;
