//! What a model call reserves under a budget: its input limit, its output limit and its rates.

use runlog_agent::{ModelSettings, split_queue};
use runlog_common::error::Result;
use runlog_proto::{catalog::LlmRequested, model::ModelResponse};

use super::{
    reservation::{self, UsageBounds},
    token_bounds::calculate_prompt_bound,
};
use crate::{
    call::{
        model_calls::{find_model_settings, get_model_work},
        params::SentParams,
    },
    state::call::{Call, OutputRetry, Work},
    step::run::Run,
};

/// Every call under a budget has an output limit. If the user set none, the first attempt has one
/// in this range. All models accept its lower bound.
const MIN_INITIAL_OUTPUT_TOKENS: u64 = 4_096;
const MAX_INITIAL_OUTPUT_TOKENS: u64 = 128_000;
/// A reply that such a limit truncates is requested again, with this many times the limit.
const OUTPUT_GROWTH_FACTOR: u64 = 8;
/// A prompt that the context policy has shortened usually has fewer bytes than this for each token
/// of `max_input_tokens`.
const BYTES_PER_CONTEXT_TOKEN: u64 = 4;

/// Whether `output_limit` truncated `response`, rather than a lower limit of the model.
pub fn is_truncated_by(output_limit: u64, response: &ModelResponse) -> bool {
    let usage = response.usage.totalled();
    // Providers do not count every token that they generate.
    let is_near_limit =
        usage.total_tokens - usage.prompt_tokens >= output_limit - output_limit / 10;
    response.is_cut_short()
        && (is_near_limit || usage.estimated || output_limit <= MIN_INITIAL_OUTPUT_TOKENS)
}

/// One attempt at a model call.
struct ModelAttempt<'a> {
    settings: &'a ModelSettings,
    params: &'a SentParams,
    input_tokens: u64,
    may_have_audio: bool,
    output_retry: OutputRetry,
}

impl Run<'_, '_> {
    /// Whether this run or an ancestor limits tokens or cost.
    fn is_spend_limited(&mut self) -> Result<bool> {
        let limits = self.get_combined_limits()?;
        Ok(limits.max_tokens.is_some() || limits.max_cost.is_some())
    }

    /// Returns the worst-case usage of `call`, or the reason why it cannot be made.
    pub fn calculate_usage_bounds(
        &mut self,
        call: &mut Call,
    ) -> Result<Result<UsageBounds, String>> {
        let (definition, model) = (self.definition.clone(), get_model_work(call)?.model.clone());
        if let Some(reason) = self.find_model_error(&model) {
            return Ok(Err(reason));
        }
        if !self.is_spend_limited()? {
            return Ok(Ok(UsageBounds::default()));
        }
        let settings =
            &*find_model_settings(&definition, self.transition.host.as_read_only(), &model)?;
        let llm_request = self.load_sent_request(call)?;
        let params = self.get_sent_params(settings, &llm_request.request);
        let work = get_model_work(call)?;
        let prompt_token_bound = self.measure_prompt(work, &llm_request, &params)?;
        let (may_have_audio, output_retry) =
            (work.message_token_bound == u64::MAX, work.output_retry);
        let mut build_bounds = |input_tokens| {
            let params = &params;
            let attempt =
                ModelAttempt { settings, params, input_tokens, may_have_audio, output_retry };
            let bounds = self.build_usage_bounds(&attempt)?;
            let is_within_budgets =
                bounds.as_ref().map_or(Ok(true), |bounds| self.is_within_budgets(bounds))?;
            Result::<_>::Ok((bounds, is_within_budgets))
        };
        let Some([preferred_tokens, min_tokens]) =
            list_input_limits(settings, prompt_token_bound, work.required_input_tokens)
        else {
            return Ok(Err(format!(
                "the prompt has a file, audio or an unknown `conv.prev`, so under a budget {model} needs max_input_tokens"
            )));
        };
        let bounds = match build_bounds(preferred_tokens)? {
            (_, false) if min_tokens < preferred_tokens => build_bounds(min_tokens)?.0,
            (bounds, _) => bounds,
        };
        Ok(bounds.inspect(|bounds| {
            work.input_limit =
                if bounds.input_tokens < prompt_token_bound { bounds.input_tokens } else { 0 };
        }))
    }

    /// Reserves budget for a judge's check. The inner result is false if the call waits or the
    /// budget is exhausted, and an error if the call cannot be made.
    pub fn reserve_judge_budget(
        &mut self,
        call: &mut Call,
        settings: &ModelSettings,
        llm_request: &LlmRequested,
    ) -> Result<Result<bool, String>> {
        let mut bounds = UsageBounds::default();
        if let Work::Check(check) = &call.work
            && self.is_spend_limited()?
        {
            let params = &self.get_sent_params(settings, &llm_request.request);
            let (input_tokens, output_retry) =
                (calculate_prompt_bound(llm_request, params), check.output_retry);
            let attempt = ModelAttempt {
                settings,
                params,
                input_tokens,
                may_have_audio: false,
                output_retry,
            };
            match self.build_usage_bounds(&attempt)? {
                Ok(judge_bounds) => bounds = judge_bounds,
                Err(cause) => return Ok(Err(cause)),
            }
        }
        let Some((output_limit, _)) = self.reserve_budget(call, bounds)? else {
            return Ok(Ok(false));
        };
        if let Work::Check(check) = &mut call.work {
            check.output_limit = output_limit;
            check.output_retry.is_allowed = output_limit > 0 && !bounds.has_explicit_output_limit;
        }
        Ok(Ok(true))
    }

    /// Only for a run with a token or cost limit.
    fn build_usage_bounds(
        &mut self,
        attempt: &ModelAttempt,
    ) -> Result<Result<UsageBounds, String>> {
        let ModelAttempt { settings, params, input_tokens, may_have_audio, output_retry } =
            *attempt;
        let has_cost_limit = self.get_combined_limits()?.max_cost.is_some();
        if let Some(name) = params.find_unbounded_param(has_cost_limit) {
            return Ok(Err(format!("a budget cannot bound what `params.{name}` costs: remove it")));
        }
        let model = format_args!("{}/{}", settings.provider, settings.name);
        let prices = settings
            .get_peak_prices(self.transition.now)
            .ok_or_else(|| reservation::describe_missing_price(&model.to_string()));
        let rates = prices.and_then(|prices| {
            let features = params.get_billable_features(may_have_audio);
            let rates = prices.find_max_rates(&features, input_tokens);
            rates.map_err(|feature| format!("{model} has no price for {feature}"))
        });
        let rates = match rates {
            Err(cause) if has_cost_limit => {
                return Ok(Err(format!("the run is under max_cost, and {cause}")));
            }
            rates => rates.unwrap_or_default(),
        };
        let mut bounds = UsageBounds { input_tokens, rates, ..UsageBounds::default() };
        let explicit_limit =
            [params.get_output_limit(), settings.max_output_tokens].into_iter().flatten().min();
        let context_window =
            settings.max_input_tokens.or(settings.context_window).unwrap_or(u64::MAX);
        bounds.has_explicit_output_limit = explicit_limit.is_some();
        bounds.output_tokens = match (explicit_limit, output_retry.truncated_at) {
            (Some(explicit_limit), _) => explicit_limit.max(1),
            (None, 0) => {
                let output_share = self.calculate_output_share(&bounds)?;
                let min_tokens =
                    MIN_INITIAL_OUTPUT_TOKENS.saturating_add(params.get_thinking_budget());
                output_share.min(MAX_INITIAL_OUTPUT_TOKENS).min(context_window / 4).max(min_tokens)
            }
            (None, truncated_at) => {
                bounds.min_output_tokens = truncated_at.saturating_add(1);
                truncated_at.saturating_mul(OUTPUT_GROWTH_FACTOR)
            }
        };
        Ok(Ok(bounds))
    }
}

/// Returns the preferred and the minimum input tokens to reserve for a prompt of at most
/// `token_bound` tokens. `None` if the prompt is unbounded.
///
/// A limit below `token_bound` is safe because the built-in executor does not send a longer prompt,
/// and reports `required_tokens` instead. External workers need not do that, and their prompts are
/// not shortened.
fn list_input_limits(
    settings: &ModelSettings,
    token_bound: u64,
    required_tokens: u64,
) -> Option<[u64; 2]> {
    let (is_built_in, ..) = split_queue(&settings.queue);
    let limits = match settings.max_input_tokens {
        _ if required_tokens > 0 => [required_tokens; 2],
        Some(context_window) if is_built_in => {
            [context_window.saturating_mul(BYTES_PER_CONTEXT_TOKEN), context_window]
        }
        _ if token_bound < u64::MAX => [token_bound; 2],
        context_window => [context_window.or(settings.context_window)?; 2],
    };
    Some(limits.map(|limit| limit.min(token_bound)))
}
