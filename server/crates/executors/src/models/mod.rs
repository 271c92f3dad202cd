//! Model providers: each call is one attempt. The kernel handles retries, cost and budgets.

mod adjustments;
mod anthropic;
mod attachments;
mod body;
mod chat;
mod context;
mod deltas;
mod endpoint;
mod errors;
mod fault;
mod fields;
mod parsed_reply;
mod prompt;
mod provider_states;
mod rejections;
mod reply_parser;
#[cfg(test)]
mod reply_properties;
mod reservation;
mod responses;
mod schema;
mod scripted;
mod stream_polling;
#[cfg(test)]
mod tests;
mod think_tags;
mod tool_choice;
mod tool_names;
mod tool_schema;
mod traits_cache;
mod transcript;
mod usage;

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use adjustments::Adjustments;
use body::PartCache;
use context::{ContextPlan, ContextWindow, SummaryCache};
use endpoint::Endpoint;
use fault::{Fault, FaultKind};
use parking_lot::Mutex;
use prompt::{Continuation, Params, Prompt, decode_json};
pub use provider_states::ProviderStates;
use runlog_agent::tool_choice::relax_tool_choice;
use runlog_config::{Api, ModelConfig, ProviderConfig};
use runlog_proto::model::{DeltaKind, ModelReply, ModelResponse, PartKind, Role};
use runlog_sdk::{Failure, ModelCall, Provider, TaskContext};
use scripted::Script;
use think_tags::StreamSplitter;
use traits_cache::ModelTraitsCache;

use self::{deltas::OnDelta, tool_names::to_wire_name};

const HTTP_CONCURRENCY: u32 = 256;
/// A scripted provider uses no connections, so its limit can be higher.
const SCRIPTED_CONCURRENCY: u32 = 16_384;
/// No model has a smaller window, so a prompt that is still rejected cannot be shortened to fit.
const MIN_WINDOW_TOKENS: u64 = 256;

enum Backend {
    Http(Box<Endpoint>),
    Scripted(Script),
}

struct ModelProvider {
    name: String,
    config: ProviderConfig,
    backend: Backend,
    /// The context windows of the models that have `max_input_tokens`.
    windows: HashMap<String, ContextWindow>,
    summary_cache: SummaryCache,
    traits_cache: ModelTraitsCache,
    part_cache: PartCache,
}

/// Returns `None` for a provider that a remote worker serves.
pub fn build_provider(name: &str, config: &ProviderConfig) -> anyhow::Result<Option<Provider>> {
    let (backend, concurrency) = match &config.script {
        _ if config.api == Api::Worker => return Ok(None),
        Some(path) => (Backend::Scripted(Script::load(path)?), SCRIPTED_CONCURRENCY),
        None => (Backend::Http(Box::new(Endpoint::new(config))), HTTP_CONCURRENCY),
    };
    let windows = config.models.iter().filter_map(|(name, model)| {
        Some((name.clone(), ContextWindow::new(model.max_input_tokens?, config.context)))
    });
    let model_provider = Arc::new(ModelProvider {
        name: name.into(),
        config: config.clone(),
        backend,
        windows: windows.collect(),
        summary_cache: SummaryCache::default(),
        traits_cache: ModelTraitsCache::default(),
        part_cache: PartCache::default(),
    });
    let provider = Provider::new(name, move |call| model_provider.clone().run_attempt(call));
    Ok(Some(provider.capacity(config.concurrency.unwrap_or(concurrency))))
}

impl ModelProvider {
    async fn run_attempt(self: Arc<Self>, call: ModelCall) -> Result<ModelReply, Failure> {
        let model = self.config.models.get(&call.model);
        let params = self.build_params(&call, model)?;
        let TaskContext { tenant, run_id, .. } = &call.context;
        let prompt = Prompt {
            provider: &self.name,
            api: self.config.api,
            model: &call.model,
            messages: &call.messages,
            tools: &call.request.tools,
            response_schema: call.request.response_schema.as_ref(),
            params: &params,
            is_streaming: call.request.stream,
            should_store: self.config.store,
            continuation: None,
            includes_opaque: true,
            modalities: self.get_modalities(model),
            adjustments: self.traits_cache.get_traits(&call).adjustments,
            tool_cache: self.part_cache.select_scope(tenant),
            message_cache: self.part_cache.select_scope((tenant, run_id, call.incarnation)),
        };
        let reply = match self.windows.get(&call.model) {
            Some(window) => self.call_with_known_window(window, prompt, &call).await?,
            None => self.call_with_unknown_window(prompt, &call).await?,
        };
        Ok(reply.map_err(|fault| self.traits_cache.limit_unusable_replies(fault, &call))?)
    }

    fn get_modalities<'a>(&self, model: Option<&'a ModelConfig>) -> &'a [PartKind] {
        model.and_then(|model| model.modalities.as_deref()).unwrap_or(match self.config.api {
            Api::OpenaiChat => &[PartKind::Image],
            Api::Scripted => &[PartKind::Image, PartKind::Audio, PartKind::File],
            _ => &[PartKind::Image, PartKind::File],
        })
    }

    fn build_params(&self, call: &ModelCall, model: Option<&ModelConfig>) -> Result<Params, Fault> {
        let configured_params = self
            .config
            .params
            .iter()
            .chain(model.into_iter().flat_map(|model_config| &model_config.params));
        let mut entries =
            Vec::from_iter(configured_params.map(|(name, value)| (name.clone(), value.clone())));
        // A configured `tool_choice` that forced a call in every reply would never let the model
        // answer.
        if call.messages.last().is_some_and(|message| message.role == Role::Tool) {
            let choices =
                entries.iter_mut().filter(|(name, _)| name == tool_choice::TOOL_CHOICE_PARAM);
            choices.for_each(|(_, choice)| relax_tool_choice(choice));
        }
        for (name, value) in &call.request.params {
            entries.push((name.clone(), decode_json(value)?));
        }
        Params::from_entries(
            entries,
            [call.max_output_tokens, model.and_then(|model_config| model_config.max_output_tokens)],
        )
    }

    /// The outer error is from reading the log, and the inner error from the provider.
    async fn call_with_known_window(
        &self,
        window: &ContextWindow,
        prompt: Prompt<'_>,
        call: &ModelCall,
    ) -> Result<Result<ModelReply, Fault>, Failure> {
        let mut policy = window.create_policy(prompt);
        loop {
            let plan = self.summary_cache.build_plan(&policy, call).await?;
            let sent_tokens = plan.estimate_tokens(&prompt);
            match self.execute_plan(plan, prompt, call).await {
                Err(fault)
                    if fault.is_rejection(FaultKind::ContextOverflow)
                        && policy.handle_overflow() => {}
                reply => {
                    return Ok(reply.inspect(|reply| policy.calibrate_scale(sent_tokens, reply)));
                }
            }
        }
    }

    /// Assumes a smaller window after each overflow, until the provider accepts the prompt.
    async fn call_with_unknown_window(
        &self,
        prompt: Prompt<'_>,
        call: &ModelCall,
    ) -> Result<Result<ModelReply, Fault>, Failure> {
        let mut window_tokens = self.traits_cache.get_traits(call).window_tokens;
        let (mut last_rejection, mut rejected_tokens) = (None, u64::MAX);
        loop {
            let window = window_tokens
                .map(|tokens| ContextWindow::from_inferred_size(tokens, self.config.context));
            let plan = match &window {
                Some(window) => {
                    self.summary_cache.build_plan(&window.create_policy(prompt), call).await?
                }
                None => ContextPlan::Unchanged,
            };
            let planned_tokens = plan.estimate_tokens(&prompt);
            // A prompt that is not shorter would be rejected again.
            let fault = match last_rejection.filter(|_| planned_tokens >= rejected_tokens) {
                Some(fault) => fault,
                None => match self.execute_plan(plan, prompt, call).await {
                    Err(fault) if fault.is_rejection(FaultKind::ContextOverflow) => fault,
                    reply => {
                        if reply.is_ok() && window_tokens.is_some() {
                            self.traits_cache
                                .update_traits(call, |traits| traits.window_tokens = window_tokens);
                        }
                        return Ok(reply);
                    }
                },
            };
            rejected_tokens = rejected_tokens.min(planned_tokens);
            let next_window_tokens = window_tokens.map_or(rejected_tokens, |tokens| tokens / 2);
            if next_window_tokens < MIN_WINDOW_TOKENS {
                return Ok(Err(fault));
            }
            (last_rejection, window_tokens) = (Some(fault), Some(next_window_tokens));
        }
    }

    async fn execute_plan(
        &self,
        plan: ContextPlan,
        prompt: Prompt<'_>,
        call: &ModelCall,
    ) -> Result<ModelReply, Fault> {
        match plan {
            ContextPlan::Unchanged => {
                self.request_with_adjustments(self.apply_continuation(prompt, call), call).await
            }
            ContextPlan::Shortened { messages, report } => {
                let reply = self
                    .request_with_adjustments(Prompt { messages: &messages, ..prompt }, call)
                    .await?;
                Ok(ModelReply { context: Some(report), ..reply })
            }
            ContextPlan::Summarize(request) => {
                let summary_prompt = request.build_prompt(prompt);
                if let Some(reply) = self.check_reservation(&summary_prompt, call) {
                    return Ok(reply);
                }
                let response = self.request_summary(summary_prompt, call).await?;
                Ok(request.into_reply(prompt.messages, response))
            }
        }
    }

    /// Returns `prompt` as a continuation, if this provider has stored a prefix of its transcript.
    fn apply_continuation<'a>(&self, prompt: Prompt<'a>, call: &'a ModelCall) -> Prompt<'a> {
        let continuation =
            call.resume.as_ref().filter(|_| prompt.should_store).and_then(|resume| {
                let mut stored_messages =
                    prompt.messages.iter().enumerate().filter(|entry| entry.1.role != Role::System);
                let (index, last_message) = stored_messages.nth(resume.covered.checked_sub(1)?)?;
                let is_same_provider =
                    last_message.opaque.as_ref().is_none_or(|opaque| opaque.provider == self.name);
                // The provider may not have stored a truncated call, and would reject its result.
                let is_complete =
                    last_message.tool_calls.iter().all(|call| call.raw_arguments.is_none());
                let continuation =
                    Continuation { state_id: &resume.state_id, start_index: index + 1 };
                (is_same_provider && is_complete && index + 1 < prompt.messages.len())
                    .then_some(continuation)
            });
        Prompt { continuation, ..prompt }
    }

    /// Requests a reply, and retries after an unbilled rejection that an adjusted request can
    /// avoid.
    async fn request_with_adjustments(
        &self,
        mut prompt: Prompt<'_>,
        call: &ModelCall,
    ) -> Result<ModelReply, Fault> {
        if let Some(reply) = self.check_reservation(&prompt, call) {
            return Ok(reply);
        }
        let mut state = if prompt.continuation.is_some() { "continued" } else { "fresh" };
        let response = loop {
            match self.call_with_deltas(&prompt, call).await {
                Err(fault)
                    if fault.is_rejection(FaultKind::StateNotFound) && state == "continued" =>
                {
                    (prompt.continuation, state) = (None, "fallback");
                }
                // A signature can cover all preceding messages, which the context policy modifies.
                Err(fault)
                    if fault.is_rejection(FaultKind::StaleReasoning) && prompt.includes_opaque =>
                {
                    prompt.includes_opaque = false;
                }
                Err(fault) => {
                    prompt.adjustments =
                        Adjustments::from_rejection(&fault, &prompt).ok_or(fault)?;
                }
                Ok(response) => break response,
            }
        };
        self.save_adjustments(&prompt, call);
        if transcript::is_empty_reply(&response.message) && !response.is_cut_short() {
            let fault =
                Fault::billed(FaultKind::Unusable, "the reply has no text and no tool call");
            return Err(fault.with_response(response));
        }
        let state = response.state_id.is_some().then(|| state.into());
        Ok(ModelReply { response, state, ..ModelReply::default() })
    }

    /// A summary can be a run's first request, so it too may need adjustments.
    async fn request_summary(
        &self,
        mut prompt: Prompt<'_>,
        call: &ModelCall,
    ) -> Result<ModelResponse, Fault> {
        let response = loop {
            let fault = match self.call_backend(&prompt, call, &|_, _| {}).await {
                Ok(response) => break response,
                Err(fault) => fault,
            };
            prompt.adjustments = Adjustments::from_rejection(&fault, &prompt).ok_or(fault)?;
        };
        self.save_adjustments(&prompt, call);
        Ok(response)
    }

    /// Caches the adjustments of an accepted `prompt` for the run's later calls.
    fn save_adjustments(&self, prompt: &Prompt, call: &ModelCall) {
        let adjustments = prompt.adjustments.into_persistent();
        if adjustments != Adjustments::default() {
            self.traits_cache.update_traits(call, |traits| traits.adjustments = adjustments);
        }
    }

    /// Streams the reply, separating inline reasoning and restoring the tools' original names.
    async fn call_with_deltas(
        &self,
        prompt: &Prompt<'_>,
        call: &ModelCall,
    ) -> Result<ModelResponse, Fault> {
        if !prompt.is_streaming {
            return self.call_backend(prompt, call, &|_, _| {}).await;
        }
        let original_names =
            prompt.tools.iter().filter_map(|tool| match to_wire_name(&tool.name) {
                Cow::Owned(wire_name) => Some((wire_name, tool.name.as_str())),
                Cow::Borrowed(_) => None,
            });
        let original_names: HashMap<String, &str> = original_names.collect();
        let splitter = Mutex::new(StreamSplitter::default());
        let push_delta: OnDelta = &|kind, text| call.deltas.push_kind(kind, text);
        let on_delta: OnDelta = &|kind, text| match kind {
            DeltaKind::Text => splitter.lock().push(text, push_delta),
            DeltaKind::Reasoning => push_delta(kind, text),
            DeltaKind::Arguments { index, name } => {
                let name = original_names.get(name).copied().unwrap_or(name);
                push_delta(DeltaKind::Arguments { index, name }, text);
            }
        };
        let response = self.call_backend(prompt, call, on_delta).await?;
        splitter.into_inner().flush(push_delta);
        Ok(response)
    }

    async fn call_backend(
        &self,
        prompt: &Prompt<'_>,
        call: &ModelCall,
        on_delta: OnDelta<'_>,
    ) -> Result<ModelResponse, Fault> {
        attachments::check_attachments(prompt.messages, prompt.modalities)?;
        match &self.backend {
            Backend::Http(endpoint) => Box::pin(endpoint.call_model(prompt, on_delta)).await,
            Backend::Scripted(script) => {
                script.generate_response(prompt, call.context.attempt, on_delta).await
            }
        }
    }
}
