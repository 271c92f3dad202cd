//! OpenAI's Responses API.

mod reply;
mod request;

pub use reply::ReplyParser;
pub use request::{build_body, is_output_limit_valid};
