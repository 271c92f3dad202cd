//! The context in which an algorithm runs, and the building blocks that algorithms share.

pub mod calls;
pub mod chat;
pub mod context;
pub mod conversation;
pub mod graph;
pub mod nested;
pub mod output;
pub mod recall;
pub mod refine;
pub mod replies;
pub mod tool_choice;
