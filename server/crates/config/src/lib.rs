//! The configuration file, and the evaluators that it configures: expressions, JSON Schemas, guards
//! and redaction. Nothing here depends on a run.

pub mod approval;
pub mod attachment_text;
pub mod expression;
mod file;
pub mod guards;
pub mod json_schema;
pub mod recurrence;
pub mod redaction;
mod text_search;
pub mod yaml;

pub use file::*;
