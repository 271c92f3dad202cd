//! A run's lifecycle, and its relations to other runs.

mod append;
pub mod children;
mod control;
pub mod erasure;
pub mod holds;
mod interruption;
pub mod lifecycle;
mod messages;
mod pause;
pub mod resolutions;
pub mod restored;
pub mod reuse;
pub mod sessions;
mod steering;
mod timers;
