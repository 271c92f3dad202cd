//! Upper bounds on a prompt's token count, calculated before it is sent.

use runlog_common::error::{Error, Result};
use runlog_config::Api;
use runlog_proto::{
    catalog::{LlmCompleted, LlmRequested, Payload},
    ids,
    model::{Message, ModelResponse},
    token_bound::{self as bound, PROMPT_OVERHEAD, TOOLS_OVERHEAD},
};

use crate::{
    call::{model_calls::get_model_work, params::SentParams},
    state::call::{Call, ModelWork},
    step::run::Run,
};

/// An upper bound on the tokens of `messages`, or `u64::MAX` if they contain a file or audio.
pub fn calculate_token_bound(messages: &[Message]) -> u64 {
    bound::of_text(messages).saturating_add(bound::of_attachments(messages))
}

/// Returns the token bound and the hash of the parts of a request other than its messages.
fn measure_preamble(
    LlmRequested { request, .. }: &LlmRequested,
    params: &SentParams,
) -> (u64, String) {
    let mut text =
        serde_json::to_string(&(&request.tools, &request.response_schema)).unwrap_or_default();
    text.extend(params.list_text_params().iter().flat_map(serde_json::to_string));
    let has_schema = request.response_schema.is_some() || params.has_output_format();
    let overhead_count = u64::from(!request.tools.is_empty())
        + u64::from(has_schema && params.api == Some(Api::Anthropic));
    let hash = ids::stable_id("", &[request.model.as_deref().unwrap_or_default(), &text], 13);
    (text.len() as u64 + overhead_count * TOOLS_OVERHEAD + PROMPT_OVERHEAD, hash)
}

/// An upper bound on the prompt tokens of a request that does not continue a conversation.
pub fn calculate_prompt_bound(llm_request: &LlmRequested, params: &SentParams) -> u64 {
    calculate_token_bound(&llm_request.request.messages)
        .saturating_add(measure_preamble(llm_request, params).0)
}

/// The token count of a conversation after a reply.
#[derive(serde::Serialize, serde::Deserialize)]
struct ConversationLength {
    /// An upper bound on the tokens of its messages, for any model.
    token_bound: u64,
    /// The provider's token count, and the hash of the preamble that it includes.
    reported_tokens: Option<(u64, String)>,
    /// An upper bound on the tokens of the last request's tools and response schema.
    #[serde(default)]
    schema_token_bound: Option<u64>,
}

impl Run<'_, '_> {
    /// Returns the request of `call`, after any redaction by guards.
    pub fn load_sent_request(&mut self, call: &Call) -> Result<LlmRequested> {
        match self.load_payload(call.get_sent_seq())? {
            Payload::LlmRequested(llm_request) | Payload::LlmRedacted(llm_request) => {
                Ok(llm_request)
            }
            _ => Err(Error::Corrupt(format!("event {} is not a model request", call.seq))),
        }
    }

    /// Returns an upper bound on the prompt tokens, and stores the message bound and the preamble
    /// hash in `work`.
    pub fn measure_prompt(
        &mut self,
        work: &mut ModelWork,
        llm_request: &LlmRequested,
        params: &SentParams,
    ) -> Result<u64> {
        let (previous, new_tokens) = match &llm_request.conv {
            Some(conv) => {
                let previous = self
                    .transition
                    .buffer
                    .read::<ConversationLength>(&self.key.conversation_length_key(&conv.prev))?;
                (
                    previous.unwrap_or(ConversationLength {
                        token_bound: u64::MAX,
                        reported_tokens: None,
                        schema_token_bound: None,
                    }),
                    calculate_token_bound(&conv.delta),
                )
            }
            None => (
                ConversationLength {
                    token_bound: self.record.turn.as_ref().map_or(0, |turn| turn.token_bound),
                    reported_tokens: None,
                    schema_token_bound: None,
                },
                calculate_token_bound(&llm_request.request.messages),
            ),
        };
        let (mut preamble_tokens, mut hash) = measure_preamble(llm_request, params);
        // Another model's token count does not bound this model's.
        if self.definition.resolved.fallback_models.contains(&work.model) {
            hash.push_str(&work.model);
        }
        if llm_request.conv.as_ref().is_some_and(|conv| conv.same_schemas) {
            work.schema_token_bound = previous.schema_token_bound.unwrap_or(u64::MAX);
            preamble_tokens = preamble_tokens.saturating_add(work.schema_token_bound);
        } else {
            // The next request may be for an API with a higher overhead for a response schema.
            work.schema_token_bound = preamble_tokens + TOOLS_OVERHEAD;
        }
        work.message_token_bound = previous.token_bound.saturating_add(new_tokens);
        let input_tokens = match previous.reported_tokens.filter(|(_, previous)| *previous == hash)
        {
            Some((reported_tokens, _)) => reported_tokens.saturating_add(new_tokens),
            None => work.message_token_bound.saturating_add(preamble_tokens),
        };
        work.preamble_hash = hash;
        Ok(input_tokens)
    }

    /// Like [`Run::store_conversation_length`], for a reply in a log that is being restored.
    pub fn restore_conversation_length(
        &mut self,
        mut call: Call,
        reply: &LlmCompleted,
    ) -> Result<()> {
        let llm_request = self.load_sent_request(&call)?;
        let mut work = ModelWork { output_limit: u64::MAX, ..get_model_work(&mut call)?.clone() };
        let params = self
            .get_model_settings(&work)
            .map(|settings| self.get_sent_params(&settings, &llm_request.request))
            .unwrap_or_default();
        self.measure_prompt(&mut work, &llm_request, &params)?;
        self.store_conversation_length(&call.id, &work, &reply.response, reply.context.is_some());
        Ok(())
    }

    /// Stores the conversation's length, so that its next request does not need to read the
    /// transcript.
    pub fn store_conversation_length(
        &mut self,
        request_id: &str,
        work: &ModelWork,
        response: &ModelResponse,
        was_shortened: bool,
    ) {
        if work.output_limit == 0 {
            return;
        }
        let usage = response.usage;
        // Reasoning in provider state or opaque data is added to the next prompt, and its length is
        // unknown.
        let has_hidden_reasoning = response.message.opaque.is_some() || response.state_id.is_some();
        let hidden_tokens = if has_hidden_reasoning { usage.completion_tokens } else { 0 };
        let reply_tokens = bound::of_json(&response.message).saturating_add(hidden_tokens);
        let is_exact = !usage.estimated && usage.prompt_tokens > 0 && !was_shortened;
        let reported_tokens = is_exact.then(|| {
            (usage.prompt_tokens.saturating_add(reply_tokens), work.preamble_hash.clone())
        });
        let length = ConversationLength {
            token_bound: work.message_token_bound.saturating_add(reply_tokens),
            reported_tokens,
            schema_token_bound: Some(work.schema_token_bound),
        };
        self.transition.buffer.write(self.key.conversation_length_key(request_id), &length);
    }
}
