//! Anthropic's Messages API.

mod reply;
mod request;

use http::HeaderValue;
pub use reply::ReplyParser;
pub use request::{build_body, get_max_output_tokens, must_stream};

pub const VERSION: HeaderValue = HeaderValue::from_static("2023-06-01");
