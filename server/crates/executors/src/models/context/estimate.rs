//! Estimates a prompt's token count without the model's tokenizer.

use runlog_proto::model::{Message, PartKind, ToolSpec};

/// Bytes rather than characters, since scripts with longer characters also take more tokens.
pub const BYTES_PER_TOKEN: f64 = 3.5;
const MESSAGE_TOKENS: u64 = 4;
const CALL_TOKENS: u64 = 8;

pub fn estimate_text_tokens(byte_count: usize) -> u64 {
    (byte_count as f64 / BYTES_PER_TOKEN).ceil() as u64
}

pub fn estimate_message_tokens(message: &Message) -> u64 {
    let calls = message.tool_calls.iter();
    let call_bytes: usize = calls.map(|call| call.name.len() + call.arguments.as_str().len()).sum();
    let opaque_bytes = message.opaque.as_ref().map_or(0, |opaque| opaque.data.as_str().len());
    let parts = message.parts.iter().map(|part| match part.kind {
        PartKind::Image => 800,
        PartKind::Audio => 1500,
        PartKind::File => 2000,
    });
    MESSAGE_TOKENS
        + estimate_text_tokens(message.text().len() + call_bytes + opaque_bytes)
        + CALL_TOKENS * message.tool_calls.len() as u64
        + parts.sum::<u64>()
}

pub fn estimate_transcript_tokens(messages: &[Message]) -> u64 {
    messages.iter().map(estimate_message_tokens).sum()
}

pub fn estimate_prompt_tokens(transcript: &[Message], tools: &[ToolSpec]) -> u64 {
    let tool = |tool: &ToolSpec| {
        let bytes = tool.name.len() + tool.description.len() + tool.parameters.as_str().len();
        CALL_TOKENS + estimate_text_tokens(bytes)
    };
    estimate_transcript_tokens(transcript) + tools.iter().map(tool).sum::<u64>()
}
