//! Operations on whole run trees: erasure, export, import, fork, retry, bulk operations and
//! verification.

mod bulk;
pub mod cloud_event;
pub mod erase;
pub mod fork;
mod retry;
pub mod run_loader;
pub mod transfer;
pub mod upgrade;
mod verify;
