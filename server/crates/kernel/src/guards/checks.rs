//! Calls in the guard check state, which are leased to a guard's worker or to a judge's provider.

use runlog_agent::{ModelSettings, format_guard_queue, resolve_lease_ttl_ms};
use runlog_common::error::{Error, Result};
use runlog_config::guards::{digest_text, judge};
use runlog_proto::{
    Json,
    catalog::{Ledger, LlmAttemptFailed, LlmRequested, Payload, error_type},
    model::ModelReply,
    v1,
};

use super::{GuardEvaluation, check_request::CheckRequest, verdicts::CheckResult};
use crate::{
    Failure,
    budget::{billing::Charge, reservation, usage_bounds::is_truncated_by},
    call::{
        kind::{CallKind, LeaseOptions, Rejection, replace_payload},
        model_calls::{MAX_RETRY_AFTER_MS, build_model_error, describe_truncation},
    },
    get_spend,
    state::{
        call::{Call, CheckWork, Lease, Work},
        index::AttemptKind,
    },
    step::run::{EventOrigin, Run},
};

const MAX_ATTEMPTS: u32 = 3;

pub struct GuardCheckCall;

impl CallKind for GuardCheckCall {
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()> {
        run.admit_check(call)
    }

    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>> {
        run.get_check_lease_options(call).map(Some)
    }

    fn can_expire_in_queue(&self) -> bool {
        true
    }

    fn build_task_kind(
        &self,
        run: &mut Run,
        call: &Call,
        _: &Lease,
        event: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        let Work::Check(check) = &call.work else {
            return Err(Error::Corrupt(format!("call {} is not a check", call.id)));
        };
        run.build_check_task(call, check, event)
    }

    fn apply_value(&self, run: &mut Run, call: Call, value: &Json) -> Result<Rejection> {
        run.complete_check(call, value)
    }

    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        run.fail_check_attempt(call, failure)
    }

    fn discard_state(&self, run: &mut Run, call: &mut Call) -> Result<()> {
        run.drop_check(call)
    }
}

impl Run<'_, '_> {
    fn load_check_request(&mut self, call: &Call) -> Result<CheckRequest> {
        let check_request = self.load_evaluation(call)?.check_request;
        check_request
            .ok_or_else(|| Error::Corrupt(format!("the check of {} has no request", call.id)))
    }

    /// The model and the request of the check of `call`, if a judge makes it.
    pub fn load_judge_request(
        &mut self,
        call: &Call,
    ) -> Result<Option<(ModelSettings, LlmRequested)>> {
        let check_request = self.load_check_request(call)?;
        let guard = self.get_guard(&check_request)?;
        let Some(judge) = guard.get_judge_config() else { return Ok(None) };
        let request = judge::build_request(&guard.config.name, judge, &check_request.check);
        Ok(Some((self.get_judge_model(&check_request)?, request)))
    }

    fn admit_check(&mut self, mut call: Call) -> Result<()> {
        let Some(check_request) = self.load_evaluation(&call)?.check_request else {
            let evaluation = self.take_evaluation(&mut call)?;
            return self.advance_evaluation(call, evaluation, Ledger::default());
        };
        let config = self.get_guard(&check_request)?.config.clone();
        let Some(judge) = &config.llm_judge else {
            self.mark_ready(call);
            return Ok(());
        };
        let llm_request = judge::build_request(&config.name, judge, &check_request.check);
        let settings = self.get_judge_model(&check_request)?;
        match self.reserve_judge_budget(&mut call, &settings, &llm_request)? {
            Ok(true) => self.mark_ready(call),
            Ok(false) => {}
            Err(cause) => {
                let error = format!("{}: {cause}", error_type::MODEL_CONFIG);
                self.apply_check_result(call, Err(error).into(), Ledger::default())?;
            }
        }
        Ok(())
    }

    fn get_check_lease_options(&mut self, call: &Call) -> Result<LeaseOptions> {
        let check_request = self.load_check_request(call)?;
        let guard = self.get_guard(&check_request)?;
        let (queue, ttl_ms) = match guard
            .get_judge_config()
            .map(|_| self.get_judge_model(&check_request))
            .transpose()?
        {
            Some(model) => (model.queue.clone(), model.lease_ttl_ms),
            None => (format_guard_queue(&guard.config.name), resolve_lease_ttl_ms(0)),
        };
        let attempt_kind = AttemptKind::from_attempt_count(call.attempt_count, MAX_ATTEMPTS);
        Ok(LeaseOptions { queue, ttl_ms, timeout_ms: Some(guard.get_timeout_ms()), attempt_kind })
    }

    /// Returns the task kind, and replaces the request in `event` with the check.
    fn build_check_task(
        &mut self,
        call: &Call,
        work: &CheckWork,
        event: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        let check_request = self.load_check_request(call)?;
        let guard = self.get_guard(&check_request)?;
        let name = guard.config.name.clone();
        let (_, hash) = self.build_verdict_id(
            &guard,
            &check_request.check,
            &digest_text(&check_request.check.text),
        );
        event.id = format!("{}:guard:{name}:{hash}", call.id);
        let Some(judge) = guard.get_judge_config() else {
            let data = serde_json::json!(check_request.check).into();
            replace_payload(
                event,
                &Payload::Other { event_type: "runlog.guard.check".into(), data },
            );
            return Ok(v1::task::Kind::Guard(v1::GuardTask { name }));
        };
        let settings = self.get_judge_model(&check_request)?;
        let task = v1::ModelTask {
            provider: settings.provider.clone(),
            model: settings.name.clone(),
            max_output_tokens: work.output_limit,
            provisional: true,
            ..Default::default()
        };
        let request =
            Payload::LlmRequested(judge::build_request(&name, judge, &check_request.check));
        replace_payload(event, &request);
        Ok(v1::task::Kind::Model(task))
    }

    /// Applies a worker's finding or a judge's reply, or returns the reason why it is rejected.
    fn complete_check(&mut self, mut call: Call, value: &Json) -> Result<Rejection> {
        let check_request = self.load_check_request(&call)?;
        let guard = self.get_guard(&check_request)?;
        let Some(judge) = guard.get_judge_config().cloned() else {
            let finding = match guard.parse_worker_result(value) {
                Ok(finding) => finding,
                Err(rejection_reason) => return Ok(Some(rejection_reason)),
            };
            self.exit_phase(&mut call)?;
            return self
                .apply_check_result(call, Ok(finding).into(), Ledger::default())
                .map(|()| None);
        };
        let Ok(ModelReply { response, .. }) = value.decode() else {
            return Ok(Some("not a model reply".into()));
        };
        let (name, finding) =
            (guard.config.name.clone(), judge::parse_reply(&judge, guard.get_action(), &response));
        self.exit_phase(&mut call)?;
        let read_request =
            |_: &mut Self| Ok(judge::build_request(&name, &judge, &check_request.check).request);
        let settings = self.get_judge_model(&check_request)?;
        let charge = self.calculate_charge(&settings, &response, read_request)?;
        let (usage, cost) = (response.usage.totalled(), charge.cost.unwrap_or_default());
        self.observe_reply(&call, &judge.model, &response, usage, Some(cost));
        self.record_unused_state(&call, response.state_id.clone())?;
        let is_truncated = matches!(&call.work, Work::Check(check)
            if check.output_retry.is_allowed && is_truncated_by(check.output_limit, &response));
        let steps = u64::from(!is_truncated && usage != Default::default());
        let spend = Ledger { steps, tokens: usage.total_tokens, cost };
        self.count_model_spend(&mut call, &settings, spend);
        if is_truncated && let Work::Check(check) = &mut call.work {
            let output_limit = check.output_limit;
            check.output_retry.truncated_at = output_limit;
            let attempt_failure = describe_truncation(&call, output_limit, usage, charge);
            let spend = self.record_check_failure(&call, &name, attempt_failure)?;
            return self.settle_and_readmit(call, spend, 0).map(|()| None);
        }
        let check_result = CheckResult { finding, usage, cost, rates: charge.rates };
        self.apply_check_result(call, check_result, Ledger::default()).map(|()| None)
    }

    /// Logs a judge's failed attempt, and returns what it adds to the ledger.
    fn record_check_failure(
        &mut self,
        call: &Call,
        guard_name: &str,
        attempt_failure: LlmAttemptFailed,
    ) -> Result<Ledger> {
        let suffix = format!("guard:{guard_name}:failed:{}", self.record.next_seq);
        let (tag, request) =
            (judge::format_tag(guard_name), format!("{}:guard:{guard_name}", call.id));
        let attempt_failure =
            Payload::LlmAttemptFailed(LlmAttemptFailed { tag, request, ..attempt_failure });
        Ok(get_spend(
            &self
                .record_event(EventOrigin::from_cause(&call.id, &suffix), attempt_failure)?
                .payload,
        ))
    }

    /// `call` must have exited its phase.
    fn fail_check_attempt(&mut self, mut call: Call, failure: &Failure) -> Result<()> {
        let check_request = self.load_check_request(&call)?;
        let name = self.get_guard(&check_request)?.config.name.clone();
        let should_retry = failure.retryable && call.attempt_count < MAX_ATTEMPTS;
        let retry_in_ms = should_retry.then(|| {
            self.calculate_backoff_ms(call.attempt_count)
                .max(failure.retry_after_ms.min(MAX_RETRY_AFTER_MS))
        });
        let usage = failure.billed_response.as_ref().map(|response| response.usage.totalled());
        let mut charge = Charge::default();
        if let Some(response) = &failure.billed_response
            && let Some(judge) = self.get_guard(&check_request)?.get_judge_config().cloned()
        {
            let request = judge::build_request(&name, &judge, &check_request.check).request;
            let settings = self.get_judge_model(&check_request)?;
            charge = self.calculate_charge(&settings, response, |_| Ok(request))?;
        }
        if let Some((settings, _)) = self.load_judge_request(&call)? {
            let cost = charge.cost.unwrap_or_default();
            let spend = usage.map(|usage| Ledger { steps: 0, tokens: usage.total_tokens, cost });
            self.count_model_failure(&mut call, &settings, failure, spend);
        }
        let possible_spend = match failure.unbilled || usage.is_some() {
            true => Ledger::default(),
            false => reservation::get_possible_spend(&call),
        };
        let mut spend = possible_spend;
        if usage.is_some() || possible_spend != Ledger::default() {
            let attempt_failure = LlmAttemptFailed {
                tag: String::new(),
                request: String::new(),
                attempt: call.attempt_count,
                error: build_model_error(failure),
                retry_in_ms,
                possible_spend,
                usage,
                cost: charge.cost,
                rates: charge.rates,
                fallback_model: None,
            };
            spend = spend + self.record_check_failure(&call, &name, attempt_failure)?;
        }
        match retry_in_ms {
            Some(wait_ms) => self.settle_and_readmit(call, spend, wait_ms),
            None => {
                let error = format!("{}: {}", failure.error_type, failure.message);
                self.apply_check_result(call, Err(error).into(), spend)
            }
        }
    }

    /// Unlike other calls, a check times out in the queue, which counts as a guard error.
    pub fn expire_check(&mut self, call: Call) -> Result<()> {
        let failure = Failure::new(error_type::TIMEOUT, "no worker took the check in time");
        self.fail_attempt(call, &Failure { unbilled: true, ..failure })
    }

    /// `lost_spend` is the possible spend of the check that `check_result` does not include.
    fn apply_check_result(
        &mut self,
        mut call: Call,
        check_result: CheckResult,
        lost_spend: Ledger,
    ) -> Result<()> {
        let check_request = self.load_check_request(&call)?;
        let mut evaluation =
            GuardEvaluation { check_request: None, ..self.take_evaluation(&mut call)? };
        let (guard, findings) = (self.get_guard(&check_request)?, &mut evaluation.findings);
        let check_and_digest = (&check_request.check, &digest_text(&check_request.check.text));
        let spend = self.record_verdict(&call, &guard, check_and_digest, check_result, findings)?;
        if check_request.added_guard.is_some() {
            evaluation.add_completed_guard(&guard)?;
        }
        self.advance_evaluation(call, evaluation, spend + lost_spend)
    }
}
