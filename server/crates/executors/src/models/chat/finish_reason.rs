//! The finish reasons of servers that implement chat completions.

use crate::models::fault::FaultKind;

#[derive(Clone, Copy, PartialEq)]
pub enum FinishReason {
    Normal,
    ToolCalls,
    Length,
    Failed(FaultKind),
}

/// Returns `None` for an unknown `reason`.
pub fn classify_finish_reason(reason: &str) -> Option<FinishReason> {
    Some(match reason.to_lowercase().as_str() {
        // Snowflake and some local servers send no reason for an unstreamed reply.
        "" | "stop" | "end_turn" | "stop_sequence" | "eos" | "eos_token" => FinishReason::Normal,
        "tool_calls" | "tool_use" | "function_call" => FinishReason::ToolCalls,
        "length" | "max_tokens" | "model_length" | "model_context_window_exceeded" => {
            FinishReason::Length
        }
        "content_filter" | "safety" | "sensitive" | "recitation" | "prohibited_content"
        | "refusal" => FinishReason::Failed(FaultKind::ContentFiltered),
        "error" | "abort" | "network_error" | "insufficient_system_resource" => {
            FinishReason::Failed(FaultKind::Transient)
        }
        "malformed_function_call" => FinishReason::Failed(FaultKind::Unusable),
        // Gemini adds the category.
        other if other.starts_with("content_filter") => {
            FinishReason::Failed(FaultKind::ContentFiltered)
        }
        _ => return None,
    })
}
