//! OpenAI's chat completions API, and compatible servers.

mod finish_reason;
mod reply;
mod request;

pub use reply::ReplyParser;
pub use request::build_body;
