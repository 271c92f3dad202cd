//! Reserves a call's worst-case cost before dispatch, and settles the actual cost afterwards.

pub mod billing;
pub mod reservation;
pub mod token_bounds;
mod update;
pub mod usage;
pub mod usage_bounds;
