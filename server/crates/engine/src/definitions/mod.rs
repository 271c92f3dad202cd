//! Resolves agents into immutable definitions, and caches them.

pub mod cache;
pub mod resolver;
