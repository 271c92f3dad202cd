//! Keeps a prompt within the input tokens that a budget has reserved for it.

use runlog_proto::{model::ModelReply, token_bound};
use runlog_sdk::ModelCall;

use super::{ModelProvider, prompt::Prompt};

impl ModelProvider {
    /// Returns a reply that requests a larger reservation, if `prompt` can exceed the reserved
    /// input tokens.
    pub(super) fn check_reservation(
        &self,
        prompt: &Prompt,
        call: &ModelCall,
    ) -> Option<ModelReply> {
        let reserved_tokens = call.max_input_tokens?;
        // Without `max_input_tokens`, the reservation is the catalog's context window, which the
        // provider enforces.
        let window_tokens = self.config.models.get(prompt.model)?.max_input_tokens?;
        let preamble = (prompt.tools, prompt.response_schema, &prompt.params.fields);
        let required_tokens = token_bound::of_text(prompt.messages)
            .saturating_add(token_bound::of_attachments(prompt.messages).min(window_tokens))
            .saturating_add(token_bound::of_json(&preamble))
            .saturating_add(token_bound::PROMPT_OVERHEAD + token_bound::TOOLS_OVERHEAD);
        let required_input_tokens = Some(required_tokens);
        (required_tokens > reserved_tokens)
            .then(|| ModelReply { required_input_tokens, ..ModelReply::default() })
    }
}
