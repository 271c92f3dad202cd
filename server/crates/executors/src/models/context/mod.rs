//! The context policy, which shortens the transcript sent to the model. It never modifies the log.

pub mod estimate;
mod stored;
mod summary;
#[cfg(test)]
mod tests;
mod working_transcript;

use parking_lot::Mutex;
use runlog_config::ContextConfig;
use runlog_proto::{
    Json,
    model::{ContextSummary, Message, ModelReply},
};
use serde_json::json;
pub use stored::SummaryCache;
use summary::SummaryRequest;
use working_transcript::WorkingTranscript;

use super::prompt::Prompt;

const DEFAULT_RESERVED_OUTPUT_TOKENS: u64 = 4096;
/// The bounds on the ratio of the provider's token count to the estimate, and the weight of the
/// newest sample.
const SCALE_BOUNDS: (f64, f64) = (0.4, 3.0);
const SAMPLE_WEIGHT: f64 = 0.3;
const MAX_RESULT_BYTES: usize = 8000;

/// Shortens a transcript, and returns whether it changed.
type Strategy = fn(&mut WorkingTranscript) -> bool;

/// The size and estimate calibration of one model's context window.
pub struct ContextWindow {
    config: ContextConfig,
    /// The tokens reserved for the reply. `prompt_capacity` is the remainder.
    reserved_output_tokens: u64,
    prompt_capacity: u64,
    scale: Mutex<f64>,
    /// The size was inferred from rejected prompts, and is in estimated tokens.
    is_inferred: bool,
}

impl ContextWindow {
    pub fn new(tokens: u64, config: ContextConfig) -> Self {
        let reserved_output_tokens =
            config.reserve_output.unwrap_or(DEFAULT_RESERVED_OUTPUT_TOKENS.min(tokens / 4));
        let prompt_capacity = tokens.saturating_sub(reserved_output_tokens).max(1);
        Self {
            config,
            reserved_output_tokens,
            prompt_capacity,
            scale: Mutex::new(1.0),
            is_inferred: false,
        }
    }

    pub fn from_inferred_size(tokens: u64, config: ContextConfig) -> Self {
        Self { is_inferred: true, ..Self::new(tokens, config) }
    }

    pub fn create_policy<'a>(&'a self, prompt: Prompt<'a>) -> ContextPolicy<'a> {
        ContextPolicy {
            window: self,
            prompt,
            scale: *self.scale.lock(),
            has_overflowed: self.is_inferred,
        }
    }
}

/// The policy for one attempt.
pub struct ContextPolicy<'a> {
    window: &'a ContextWindow,
    prompt: Prompt<'a>,
    scale: f64,
    has_overflowed: bool,
}

pub enum ContextPlan {
    Unchanged,
    Shortened {
        messages: Vec<Message>,
        report: Json,
    },
    /// This attempt generates a summary, and the next attempt plans again.
    Summarize(Box<SummaryRequest>),
}

impl ContextPlan {
    /// Estimates the tokens that this plan would send for `prompt`.
    pub fn estimate_tokens(&self, prompt: &Prompt) -> u64 {
        match self {
            Self::Unchanged => estimate::estimate_prompt_tokens(prompt.messages, prompt.tools),
            Self::Shortened { messages, .. } => {
                estimate::estimate_prompt_tokens(messages, prompt.tools)
            }
            Self::Summarize(request) => request.estimate_tokens(),
        }
    }
}

impl ContextPolicy<'_> {
    /// Doubles the estimates after the provider has rejected a prompt. Returns false if it had
    /// already overflowed.
    pub fn handle_overflow(&mut self) -> bool {
        self.scale *= 2.0;
        !std::mem::replace(&mut self.has_overflowed, true)
    }

    /// Updates the scale from the provider's token count for a prompt that was estimated at
    /// `sent_tokens`.
    pub fn calibrate_scale(&self, sent_tokens: u64, reply: &ModelReply) {
        let usage = reply.response.usage;
        if usage.prompt_tokens > 0
            && !usage.estimated
            && reply.response.billing.iterations.is_empty()
            && reply.summary.is_none()
            && reply.state.as_deref() != Some("continued")
        {
            let sample = usage.prompt_tokens as f64 / sent_tokens.max(1) as f64;
            let sample = sample.clamp(SCALE_BOUNDS.0, SCALE_BOUNDS.1);
            let mut scale = self.window.scale.lock();
            *scale += SAMPLE_WEIGHT * (sample - *scale);
        }
    }

    /// Returns `fraction` of the prompt capacity, in estimated tokens.
    fn compute_token_limit(&self, fraction: f64) -> u64 {
        (self.window.prompt_capacity as f64 * fraction / self.scale) as u64
    }

    /// `summary` is the longest stored summary that matches the transcript.
    fn build_plan(&self, summary: Option<&ContextSummary>) -> ContextPlan {
        let (Prompt { messages, tools, .. }, config) = (self.prompt, self.window.config);
        let (trigger, target) =
            (self.compute_token_limit(config.trigger), self.compute_token_limit(config.target));
        let original_tokens = estimate::estimate_prompt_tokens(messages, tools);
        if summary.is_none() && original_tokens <= trigger {
            return ContextPlan::Unchanged;
        }
        let mut transcript = WorkingTranscript::new(messages, tools, summary, config.keep_recent);
        let mut applied_strategies = Vec::from_iter(summary.map(|_| "stored_summary".to_string()));
        let must_shrink = transcript.estimate_tokens() > trigger;
        let is_over_target =
            |transcript: &WorkingTranscript| must_shrink && transcript.estimate_tokens() > target;

        let strategies: [(&str, Strategy); 3] = [
            ("truncate_tool_results", |transcript| {
                transcript.truncate_old_results(MAX_RESULT_BYTES)
            }),
            ("clear_media", |transcript| transcript.clear_media()),
            ("clear_tool_results", |transcript| transcript.clear_results()),
        ];
        for (name, strategy) in strategies {
            if is_over_target(&transcript) && strategy(&mut transcript) {
                applied_strategies.push(name.into());
            }
        }
        if is_over_target(&transcript) && config.summarize {
            let request = SummaryRequest::new(self, &transcript, summary);
            // The attempt's budget reservation covers only the size of the transcript.
            if let Some(request) =
                request.filter(|request| request.estimate_tokens() <= original_tokens)
            {
                return ContextPlan::Summarize(Box::new(request));
            }
        }
        if is_over_target(&transcript)
            && let dropped_count @ 1.. = transcript.drop_oldest(target)
        {
            applied_strategies.push(format!("drop_oldest({dropped_count})"));
        }
        // The newest results are truncated only after the provider has rejected the prompt as too
        // long.
        if is_over_target(&transcript)
            && self.has_overflowed
            && transcript.truncate_recent_results(target)
        {
            applied_strategies.push("truncate_recent_results".into());
        }

        let apply_scale = |tokens: u64| (tokens as f64 * self.scale).round() as u64;
        let mut report = json!({
            "tokens_before": apply_scale(original_tokens), "tokens_after": apply_scale(transcript.estimate_tokens()), "applied": applied_strategies
        });
        if is_over_target(&transcript) {
            report["still_over_target"] = true.into();
        }
        ContextPlan::Shortened { messages: transcript.into_messages(), report: report.into() }
    }
}
