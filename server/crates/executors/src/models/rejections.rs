//! Adjusts a request that a provider rejected because of a setting that the user did not choose.
//! Adjustments are derived from the error, since a gateway's URL does not identify the model behind
//! it.

use std::sync::LazyLock;

use regex::Regex;
use runlog_proto::model::{ModelRequest, Role};

use super::{
    adjustments::Adjustments,
    context::estimate,
    errors::contains_any,
    fault::{Fault, FaultKind},
    prompt::Prompt,
};

/// Bounds on the smallest output limit to try before shortening the prompt instead.
const MIN_OUTPUT_TOKEN_BOUNDS: (u64, u64) = (256, 4096);

/// Matches the maximum stated in an error about the output limit.
static STATED_MAXIMUM_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let before = concat!(
        r"\d > |at most |less than or equal to |<= ?|\[1, ?|maximum (?:value )?(?:is |of )",
        "|max_model_len=(?:max_total_tokens=)?"
    );
    Regex::new(&format!("(?:{before})`?([0-9]+)")).expect("the pattern is valid")
});

impl Adjustments {
    /// Returns the adjustments that may avoid `fault`, or `None` if `prompt` already has them.
    pub fn from_rejection(fault: &Fault, prompt: &Prompt) -> Option<Self> {
        if fault.may_be_billed || matches!(fault.kind, FaultKind::RateLimited | FaultKind::Auth) {
            return None;
        }
        let (mut adjustments, message) = (prompt.adjustments, fault.message.to_lowercase());
        let mentions = |phrases: &[&str]| contains_any(&message, phrases);
        let has_result_images = || {
            prompt.messages.iter().any(|prompt_message| {
                prompt_message.role == Role::Tool && !prompt_message.parts.is_empty()
            })
        };
        if fault.kind == FaultKind::ContextOverflow {
            adjustments.remaining_output_tokens = Some(halve_output_limit(&message, prompt)?);
        } else if mentions(&ModelRequest::OUTPUT_LIMIT_PARAMS) {
            let maximum: u64 = STATED_MAXIMUM_PATTERN.captures(&message)?[1].parse().ok()?;
            let is_lower = (1..prompt.get_output_limit()?).contains(&maximum);
            adjustments.max_output_tokens = Some(is_lower.then_some(maximum)?);
        } else if mentions(&["thought_signature"]) {
            adjustments.adds_thought_signatures = true;
        } else if mentions(&["reasoning_content"]) {
            adjustments.adds_reasoning_content = true;
        } else if mentions(&["stream_options"]) {
            adjustments.omits_stream_options = true;
        } else if mentions(&["system message", "role 'system'", "roles must alternate"]) {
            adjustments.sends_one_system_message = true;
        } else if mentions(&["image", "multimodal"]) && has_result_images() {
            adjustments.omits_result_images = true;
        }
        (adjustments != prompt.adjustments).then_some(adjustments)
    }
}

/// Some servers count the output limit against the window, and then quote it in the error.
fn halve_output_limit(message: &str, prompt: &Prompt) -> Option<u64> {
    let limit = prompt.get_output_limit()?;
    let mut numbers = message.split(|c: char| !c.is_ascii_digit());
    let prompt_tokens = estimate::estimate_prompt_tokens(prompt.messages, prompt.tools);
    let minimum = (prompt_tokens / 4).clamp(MIN_OUTPUT_TOKEN_BOUNDS.0, MIN_OUTPUT_TOKEN_BOUNDS.1);
    (numbers.any(|number| number.parse() == Ok(limit)) && limit / 2 >= minimum).then_some(limit / 2)
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;
    use runlog_config::Api;

    use super::*;
    use crate::models::{prompt::Params, tests::build_prompt};

    #[test]
    fn rejected_output_limit_is_lowered_only_as_the_error_indicates() {
        let params = Params { output_limit: Some(90_000), ..Params::default() };
        let prompt = build_prompt(Api::OpenaiChat, &[], &params);
        for (message, expected) in [
            ("max_tokens: 90000 > 64000, which is the maximum for this model", Some(64_000)),
            ("max_tokens is too large: 90000. It supports at most 16384 tokens", Some(16_384)),
            ("`max_completion_tokens` must be less than or equal to `32768`", Some(32_768)),
            (
                "max_tokens=90000 cannot be greater than max_model_len=max_total_tokens=4096",
                Some(4096),
            ),
            ("The valid range of max_tokens is [1, 8192]", Some(8192)),
            ("The context length is 65536, and you asked for 90000 output tokens", Some(45_000)),
            ("The context length is 65536, and the prompt has 190000 tokens", None),
            ("max_tokens must be at most 90000", None),
            ("max_tokens is not supported", None),
            ("temperature must be at most 2", None),
        ] {
            let fault = Fault::from_status(400, &HeaderMap::new(), message);
            let adjustments = Adjustments::from_rejection(&fault, &prompt);
            let limit = adjustments
                .and_then(|adjustments| Prompt { adjustments, ..prompt }.get_output_limit());
            assert_eq!(limit, expected, "{message}");
        }
    }
}
