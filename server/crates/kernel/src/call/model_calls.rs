//! Model calls: their bounds under a budget, their replies, and their durable retries.

use std::borrow::Cow;

use runlog_agent::{Definition, ModelSettings};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{
        ContextSummary, Ledger, LlmAttemptFailed, LlmCompleted, LlmFailed, ModelError, Payload,
        error_type,
    },
    guard::Stage,
    limits::MAX_REASON_BYTES,
    model::{ModelReply, ModelResponse, Usage},
    v1,
};

use super::kind::{CallKind, LeaseOptions, Rejection};
use crate::{
    Failure, ReadOnlyHost, Transition,
    budget::{billing::Charge, reservation, usage_bounds::is_truncated_by},
    guards::GuardSubject,
    state::{
        call::{Call, Lease, ModelWork, Work},
        index::AttemptKind,
        keys,
    },
    step::{
        fold::get_spend,
        run::{EventOrigin, Run},
    },
};

pub const MAX_RETRY_AFTER_MS: u64 = 600_000;
const OUTPUT_TRUNCATED: &str = "OutputTruncated";
/// Workers report the usage, so an estimate that is derived from it needs a bound.
const MAX_CONTEXT_TOKENS: u64 = 10_000_000;
/// An executor that returns more summaries than this without a reply is faulty.
const MAX_SUMMARIES: u32 = 100;

pub fn get_model_work(call: &mut Call) -> Result<&mut ModelWork> {
    match &mut call.work {
        Work::Model(model) => Ok(model),
        _ => Err(build_wrong_kind_error(&call.id)),
    }
}

fn build_wrong_kind_error(call_id: &str) -> Error {
    Error::Corrupt(format!("call {call_id} is not a model call"))
}

/// The settings in `definition`, or else the current ones, for `models: ["*"]`.
pub fn find_model_settings<'a>(
    definition: &'a Definition,
    host: &dyn ReadOnlyHost,
    model: &str,
) -> Result<Cow<'a, ModelSettings>> {
    match definition.resolved.models.get(model) {
        Some(settings) => Ok(Cow::Borrowed(settings)),
        None => host.resolve_model(model).map(Cow::Owned),
    }
}

pub struct ModelCall;

impl CallKind for ModelCall {
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()> {
        run.admit_model_call(call)
    }

    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>> {
        run.get_model_lease_options(get_model_work(call)?).map(Some)
    }

    fn get_denial_error_type(&self) -> &'static str {
        error_type::MODEL_CONFIG
    }

    fn build_task_kind(
        &self,
        run: &mut Run,
        call: &Call,
        _: &Lease,
        event: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        let Work::Model(work) = &call.work else { return Err(build_wrong_kind_error(&call.id)) };
        // A redacted request is sent in place of the original.
        if event.seq != call.seq {
            event.id = call.id.clone();
            event.r#type = "aaa.llm.requested".into();
        }
        let settings = run.get_model_settings(work)?;
        Ok(v1::task::Kind::Model(v1::ModelTask {
            provider: settings.provider.clone(),
            model: settings.name.clone(),
            max_output_tokens: work.output_limit,
            max_input_tokens: work.input_limit,
            provisional: run.is_reply_provisional(),
            ..Default::default()
        }))
    }

    fn apply_value(&self, run: &mut Run, call: Call, value: &Json) -> Result<Rejection> {
        run.complete_model_call(call, value)
    }

    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        run.fail_model_attempt(call, failure)
    }
}

impl Run<'_, '_> {
    pub fn get_model_settings(&self, work: &ModelWork) -> Result<Cow<'_, ModelSettings>> {
        find_model_settings(&self.definition, self.transition.host.as_read_only(), &work.model)
    }

    /// Returns the reason why the run may not call `model`, if it may not.
    pub fn find_model_error(&mut self, model: &str) -> Option<String> {
        if self.definition.resolved.models.contains_key(model) {
            return None;
        }
        if !self.definition.file.algorithm.get_requirements().allows_any_model {
            return Some(format!("{model:?} is not one of this agent's models"));
        }
        let ModelSettings { provider, queue, .. } =
            match self.transition.host.as_read_only().resolve_model(model) {
                Ok(settings) => settings,
                Err(error) => return Some(error.to_string()),
            };
        let Transition { host, buffer, .. } = &mut *self.transition;
        let is_known = host.as_read_only().get_provider(&provider).is_some()
            || [&*self.key.tenant, ""]
                .iter()
                .any(|tenant| buffer.get(&keys::declaration_key(tenant, &queue)).is_some());
        let hint = "add it under `providers` in runlog.yaml, or start a worker that serves it";
        (!is_known).then(|| format!("there is no provider {provider:?}: {hint}"))
    }

    fn get_model_lease_options(&self, work: &ModelWork) -> Result<LeaseOptions> {
        let settings = self.get_model_settings(work)?;
        Ok(LeaseOptions {
            queue: settings.queue.clone(),
            ttl_ms: settings.lease_ttl_ms,
            timeout_ms: None,
            attempt_kind: AttemptKind::First,
        })
    }

    fn admit_model_call(&mut self, mut call: Call) -> Result<()> {
        // It is never dispatched, so it needs neither a model nor a reservation.
        if self.is_message_check(&call) {
            self.mark_ready(call);
            return Ok(());
        }
        let bounds = match self.calculate_usage_bounds(&mut call)? {
            Ok(bounds) => bounds,
            Err(message) => {
                return self
                    .fail_model_call(call, &Failure::new(error_type::MODEL_CONFIG, message));
            }
        };
        if let Some((output_limit, limiting_run_id)) = self.reserve_budget(&mut call, bounds)? {
            let work = get_model_work(&mut call)?;
            work.output_retry.is_allowed =
                output_limit > 0 && !bounds.has_explicit_output_limit && limiting_run_id.is_none();
            (work.output_limit, work.limiting_run_id) = (output_limit, limiting_run_id);
            self.mark_ready(call);
        }
        Ok(())
    }

    /// Applies a model reply, or returns the reason why it is rejected.
    fn complete_model_call(&mut self, mut call: Call, value: &Json) -> Result<Rejection> {
        let ModelReply { mut response, context, state, summary, required_input_tokens } =
            match value.decode() {
                Ok(reply) => reply,
                Err(error) => return Ok(Some(format!("not a model reply: {error}"))),
            };
        if let Some(required_tokens) = required_input_tokens {
            return self.raise_input_reservation(call, required_tokens);
        }
        if summary.is_some() && call.attempt_count > MAX_SUMMARIES {
            return Ok(Some(format!(
                "{MAX_SUMMARIES} summaries have not made the conversation fit"
            )));
        }
        self.exit_phase(&mut call)?;
        let work = get_model_work(&mut call)?.clone();
        let usage = response.usage.totalled();
        let Charge { cost, rates } = self.charge_model_call(&call, &work, &response)?;
        self.observe_reply(&call, &work.model, &response, usage, cost);
        let is_truncated =
            work.output_retry.is_allowed && is_truncated_by(work.output_limit, &response);
        let steps = u64::from(summary.is_none() && !is_truncated);
        let spend = Ledger { steps, tokens: usage.total_tokens, cost: cost.unwrap_or_default() };
        let definition = self.definition.clone();
        let settings =
            find_model_settings(&definition, self.transition.host.as_read_only(), &work.model)?;
        self.count_model_spend(&mut call, &settings, spend);
        if let Some(summary) = summary {
            let origin = EventOrigin::from_call(&call, &format!("summary:{}", call.attempt_count));
            let (upto, prefix_hash, text) = (summary.upto, summary.prefix_hash, summary.text);
            let summary = ContextSummary { upto, prefix_hash, text, usage, cost, rates };
            let event = self.record_event(origin, Payload::ContextSummary(summary.clone()))?;
            self.share_summary(&work.tag, &event.envelope, &summary);
            return self.settle_and_readmit(call, get_spend(&event.payload), 0).map(|()| None);
        }
        if is_truncated {
            get_model_work(&mut call)?.output_retry.truncated_at = work.output_limit;
            self.record_unused_state(&call, response.state_id)?;
            let attempt_failure =
                describe_truncation(&call, work.output_limit, usage, Charge { cost, rates });
            let origin =
                EventOrigin::from_call(&call, &format!("attempt:{}:failed", call.attempt_count));
            let attempt_failure = LlmAttemptFailed { tag: work.tag, ..attempt_failure };
            let event = self.record_event(origin, Payload::LlmAttemptFailed(attempt_failure))?;
            return self.settle_and_readmit(call, get_spend(&event.payload), 0).map(|()| None);
        }
        (response.usage, response.cost) = (usage, cost);
        response.normalize_message(&call.id);
        let state_id = response.state_id.clone();
        let llm_completed =
            LlmCompleted { tag: work.tag, response, usage, cost, rates, context, state_id, state };
        self.record.last_reply_tokens = usage.total_tokens.min(MAX_CONTEXT_TOKENS);
        match self.is_guarded(Stage::Output) {
            true => {
                self.evaluate_guards(call, GuardSubject::Output(Box::new(llm_completed)), spend)?
            }
            false => self.record_model_reply(call, llm_completed, spend)?,
        }
        Ok(None)
    }

    fn charge_model_call(
        &mut self,
        call: &Call,
        work: &ModelWork,
        response: &ModelResponse,
    ) -> Result<Charge> {
        let definition = self.definition.clone();
        let settings =
            find_model_settings(&definition, self.transition.host.as_read_only(), &work.model)?;
        self.calculate_charge(&settings, response, |run| Ok(run.load_sent_request(call)?.request))
    }

    /// Readmits a call whose prompt was not sent, reserving `required_tokens`, or returns the
    /// reason why that is rejected.
    fn raise_input_reservation(
        &mut self,
        mut call: Call,
        required_tokens: u64,
    ) -> Result<Rejection> {
        let work = get_model_work(&mut call)?;
        if !(1..required_tokens).contains(&work.input_limit) {
            return Ok(Some(
                "required_input_tokens is not above the task's max_input_tokens".into(),
            ));
        }
        work.required_input_tokens = required_tokens;
        let settings = self.get_model_settings(work)?.into_owned();
        self.count_model_spend(&mut call, &settings, Ledger::default());
        self.exit_phase(&mut call)?;
        self.settle_and_readmit(call, Ledger::default(), 0).map(|()| None)
    }

    /// Logs `reply` for `call`, which must have exited its phase, and settles its reservation with
    /// `spend`.
    pub fn record_model_reply(
        &mut self,
        mut call: Call,
        reply: LlmCompleted,
        spend: Ledger,
    ) -> Result<()> {
        let work = std::mem::take(get_model_work(&mut call)?);
        self.store_conversation_length(&call.id, &work, &reply.response, reply.context.is_some());
        let limiting_run_id =
            work.limiting_run_id.filter(|_| is_truncated_by(work.output_limit, &reply.response));
        self.record_event(EventOrigin::from_call(&call, "result"), Payload::LlmCompleted(reply))?;
        self.settle_reservation(&mut call, spend)?;
        if let Some(owner) = limiting_run_id {
            let reason =
                format!("a reply was cut short at the {} tokens that were left", work.output_limit);
            self.exhaust_budget_of(&owner, reason)?;
        }
        Ok(())
    }

    /// `call` must have exited its phase.
    fn fail_model_attempt(&mut self, mut call: Call, failure: &Failure) -> Result<()> {
        let work = get_model_work(&mut call)?;
        work.failure_count += 1;
        let work = work.clone();
        let settings = self.get_model_settings(&work)?.into_owned();
        let can_retry = failure.retryable && work.count_model_failures() < settings.max_attempts;
        let fallback_model = self.select_fallback_model(&work, failure, can_retry);
        let usage = failure.billed_response.as_ref().map(|response| response.usage.totalled());
        let Charge { cost, rates } = match &failure.billed_response {
            Some(response) => self.charge_model_call(&call, &work, response)?,
            None => Charge::default(),
        };
        let billed_spend = usage.map(|usage| Ledger {
            steps: 0,
            tokens: usage.total_tokens,
            cost: cost.unwrap_or_default(),
        });
        self.count_model_failure(&mut call, &settings, failure, billed_spend);
        let possible_spend = match failure.unbilled || usage.is_some() {
            true => Ledger::default(),
            false => reservation::get_possible_spend(&call),
        };
        let mut spend = possible_spend;
        // A first attempt that was lost in a crash does not indicate a provider failure, so it
        // needs no backoff.
        let is_first_crash =
            failure.error_type == error_type::EXECUTION_ABANDONED && work.failure_count == 1;
        let backoff_ms =
            if is_first_crash { 0 } else { self.calculate_backoff_ms(work.count_model_failures()) };
        let retry_in_ms = match &fallback_model {
            Some(model) => {
                get_model_work(&mut call)?.switch_model(model);
                Some(0)
            }
            None => {
                can_retry.then(|| backoff_ms.max(failure.retry_after_ms.min(MAX_RETRY_AFTER_MS)))
            }
        };
        if retry_in_ms.is_some() || usage.is_some() || possible_spend != Ledger::default() {
            let (request, attempt, error) =
                (call.id.clone(), call.attempt_count, build_model_error(failure));
            let attempt_failure = LlmAttemptFailed {
                tag: work.tag,
                request,
                attempt,
                error,
                retry_in_ms,
                possible_spend,
                usage,
                cost,
                rates,
                fallback_model,
            };
            let origin = EventOrigin::from_call(&call, &format!("attempt:{attempt}:failed"));
            let event = self.record_event(origin, Payload::LlmAttemptFailed(attempt_failure))?;
            spend = spend + get_spend(&event.payload);
        }
        match retry_in_ms {
            Some(wait_ms) => self.settle_and_readmit(call, spend, wait_ms),
            None => {
                self.fail_model_call(call.clone(), failure)?;
                self.settle_reservation(&mut call, spend)
            }
        }
    }

    pub fn settle_and_readmit(
        &mut self,
        mut call: Call,
        spend: Ledger,
        wait_ms: u64,
    ) -> Result<()> {
        // Settling may end the run, and the stored call must then have no reservation.
        self.put_call(Call { reservation: Ledger::default(), ..call.clone() });
        self.settle_reservation(&mut call, spend)?;
        match wait_ms {
            _ if !self.is_active() => {}
            0 => self.admit_call(call)?,
            _ => self.schedule_retry(call, wait_ms),
        }
        Ok(())
    }

    pub fn fail_model_call(&mut self, mut call: Call, failure: &Failure) -> Result<()> {
        let attempt_failure = LlmFailed {
            tag: get_model_work(&mut call)?.tag.clone(),
            error: build_model_error(failure),
        };
        self.record_event(
            EventOrigin::from_call(&call, "result"),
            Payload::LlmFailed(attempt_failure),
        )
        .map(drop)
    }
}

/// Builds the event for an attempt whose truncated reply is discarded, and requested again with a
/// higher `output_limit`.
pub fn describe_truncation(
    call: &Call,
    output_limit: u64,
    usage: Usage,
    Charge { cost, rates }: Charge,
) -> LlmAttemptFailed {
    let message = format!("the reply needs more than the {output_limit} tokens that were reserved");
    LlmAttemptFailed {
        tag: String::new(),
        request: call.id.clone(),
        attempt: call.attempt_count,
        error: ModelError { error_type: OUTPUT_TRUNCATED.into(), message, retryable: true },
        retry_in_ms: Some(0),
        possible_spend: Ledger::default(),
        usage: Some(usage),
        cost,
        rates,
        fallback_model: None,
    }
}

pub fn build_model_error(failure: &Failure) -> ModelError {
    ModelError {
        error_type: failure.error_type.clone(),
        message: names::truncate_text(&failure.message, MAX_REASON_BYTES),
        retryable: failure.retryable,
    }
}
