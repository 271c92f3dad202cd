//! A call's part in rate limits and spend limits. Their state is shared by many runs, so no
//! transition reads it: a call that is under one is queued, and a dispatcher admits it.

use std::sync::Arc;

use runlog_agent::ModelSettings;
use runlog_common::error::Result;
use runlog_proto::{
    catalog::{Ledger, LlmRequested, Priority, error_type},
    token_bound,
};

use crate::{
    Admission, Effect, Failure, RateFeedback,
    state::{
        call::{Call, SpendReservation, TokenReservation, Work, hash_root_id},
        index::ModelDemand,
        lane::Lane,
        run_record::RunRecord,
        spend_limits::{SpendAccount, hash_user},
    },
    step::run::Run,
};

const BYTES_PER_TOKEN: u64 = 4;
/// The reply length that is reserved against spend limits, if the request has no output limit.
const DEFAULT_OUTPUT_TOKENS: u64 = 4_096;
const MIN_DEFERRAL_MS: u64 = 500;

impl Run<'_, '_> {
    /// The model that `call` is sent to, without its provider.
    fn find_model_name(&mut self, call: &Call) -> Result<Option<String>> {
        Ok(match &call.work {
            Work::Model(work) => work.model.split_once('/').map(|(_, name)| name.into()),
            Work::Check(_) => self.load_judge_request(call)?.map(|(settings, _)| settings.name),
            _ => None,
        })
    }

    /// Whether `call` needs an [`Admission`].
    pub(super) fn is_under_limit(&mut self, call: &Call, queue: &str) -> Result<bool> {
        let model = self.find_model_name(call)?;
        let (host, tenant) = (&*self.transition.host, &*self.key.tenant);
        Ok((model.is_some() && host.as_read_only().get_limits(tenant).has_spend_limit())
            || host.is_rate_limited(queue, model.as_deref().unwrap_or_default(), tenant))
    }

    pub(super) fn select_lane(&mut self, call: &Call) -> Result<Lane> {
        let (priority, has_fallback) = match &call.work {
            // A check times out in the queue, and its call has had its turn already.
            Work::Check(_) => (Priority::High, false),
            Work::Model(work) => (self.record.priority, self.find_fallback_model(work).is_some()),
            _ => (self.record.priority, false),
        };
        Ok(Lane { priority, model: self.find_model_name(call)?.unwrap_or_default(), has_fallback })
    }

    /// Returns `None` if `call` is not sent to a model.
    pub(super) fn estimate_demand(&mut self, call: &Call) -> Result<Option<ModelDemand>> {
        let (settings, judge_request) = match &call.work {
            Work::Model(work) => (self.get_model_settings(work)?.into_owned(), None),
            Work::Check(_) => match self.load_judge_request(call)? {
                Some((settings, request)) => (settings, Some(request)),
                None => return Ok(None),
            },
            _ => return Ok(None),
        };
        let mut demand =
            ModelDemand { user_hash: hash_user(&self.record.user), ..ModelDemand::default() };
        let host = self.transition.host.as_read_only();
        let provider = host.get_provider(&settings.provider);
        if !provider.is_some_and(|provider| provider.has_token_rate(&settings.name))
            && !host.get_limits(&self.key.tenant).has_spend_limit()
        {
            return Ok(Some(demand));
        }
        let llm_request = judge_request.map_or_else(|| self.load_sent_request(call), Ok)?;
        demand.input_tokens = self.estimate_input_tokens(&llm_request);
        let params = self.get_sent_params(&settings, &llm_request.request);
        let output_limits = [params.get_output_limit(), settings.max_output_tokens];
        let output_tokens =
            output_limits.into_iter().flatten().min().unwrap_or(DEFAULT_OUTPUT_TOKENS);
        let rates = settings.get_peak_prices(self.transition.now).and_then(|prices| {
            prices.find_max_rates(&params.get_billable_features(false), demand.input_tokens).ok()
        });
        demand.spend = Ledger {
            steps: 0,
            tokens: demand.input_tokens.saturating_add(output_tokens),
            cost: rates.unwrap_or_default().calculate_cost(demand.input_tokens, output_tokens),
        };
        Ok(Some(demand))
    }

    /// A typical count, unlike a budget's upper bound, which would leave most of a rate unused.
    fn estimate_input_tokens(&self, LlmRequested { request, conv, .. }: &LlmRequested) -> u64 {
        if let Some(conv) = conv {
            let new_tokens = token_bound::of_text(&conv.delta) / BYTES_PER_TOKEN;
            return self.record.last_reply_tokens.saturating_add(new_tokens);
        }
        let turn = self.record.turn.as_ref().filter(|_| request.history.is_some());
        let history_bytes = turn.map(|turn| turn.token_bound).filter(|bound| *bound < u64::MAX);
        let request_bytes = token_bound::of_text(&request.messages)
            .saturating_add(token_bound::of_json(&(&request.tools, &request.response_schema)));
        history_bytes.unwrap_or(0).saturating_add(request_bytes) / BYTES_PER_TOKEN
    }

    /// Records what an attempt that is about to start holds of its limits.
    pub(super) fn reserve_limits(
        &mut self,
        call: &mut Call,
        ModelDemand { input_tokens, spend, user_hash }: ModelDemand,
        admission: &Admission,
    ) -> Option<SpendReservation> {
        call.token_reservation = match *admission {
            Admission::Granted { reserved_tokens: total_tokens @ 1.. } => {
                Some(TokenReservation { input_tokens, total_tokens })
            }
            _ => None,
        };
        let limits = self.transition.host.as_read_only().get_limits(&self.key.tenant);
        let reservation = limits.has_spend_limit().then_some(SpendReservation {
            spend,
            reserved_at: self.transition.now,
            includes_user: user_hash.is_some() && !limits.per_user.is_unlimited(),
        })?;
        self.update_spend_reservation(reservation, 1);
        Some(reservation)
    }

    /// `sign` is 1 to add `reservation`, and -1 to release it.
    pub(super) fn update_spend_reservation(&mut self, reservation: SpendReservation, sign: i64) {
        let user_hash = hash_user(&self.record.user).filter(|_| reservation.includes_user);
        let shard = (reservation.reserved_at, hash_root_id(&self.key.id));
        for account in SpendAccount::iter_for_run(&self.key.tenant, user_hash) {
            account.update_reservation(self.transition.buffer, shard, reservation.spend, sign);
        }
    }

    /// Takes `call` out of its queue for a moment, where it would block other users' calls.
    pub(super) fn defer_call(&mut self, mut call: Call) -> Result<()> {
        self.exit_phase(&mut call)?;
        let wait_ms = MIN_DEFERRAL_MS + self.transition.host.generate_random() % 1_000;
        self.settle_and_readmit(call, Ledger::default(), wait_ms)
    }

    /// Treats a spend limit as the budget of the call's tree. A session stays open, since it can
    /// continue in the next period.
    pub(super) fn stop_at_spend_limit(&mut self, mut call: Call, reason: &str) -> Result<()> {
        self.exit_phase(&mut call)?;
        self.put_call(Call { reservation: Ledger::default(), ..call.clone() });
        self.settle_reservation(&mut call, Ledger::default())?;
        if !self.is_active() {
            return Ok(());
        }
        let owner = self.find_tree_or_turn_id()?;
        self.exhaust_budget_for_call(&call, &owner, reason.into())
    }

    /// The id of the outermost run, among this one and its ancestors, that is not a session.
    fn find_tree_or_turn_id(&mut self) -> Result<Arc<str>> {
        let Some(root) = self.record.ancestors.first() else { return Ok(self.key.id.clone()) };
        let root = self.key.with_id(root.id.clone());
        let is_session =
            RunRecord::inspect(self.transition.buffer, &root, |record| record.session.is_some())?;
        let owner = self.record.ancestors.get(usize::from(is_session == Some(true)));
        Ok(owner.map_or(&self.key.id, |owner| &owner.id).clone())
    }

    /// Counts `spend`, which the provider has reported for the attempt of `call` that has ended.
    pub fn count_model_spend(&mut self, call: &mut Call, settings: &ModelSettings, spend: Ledger) {
        self.add_usage(&[&*settings.provider, &settings.name].join("/"), spend);
        if let Some(reservation) = call.token_reservation.take() {
            let feedback = RateFeedback::Settled { reservation, used_tokens: spend.tokens };
            self.send_rate_feedback(settings, feedback);
        }
    }

    /// `spend` is present if the provider has reported usage for the failed attempt. An attempt that
    /// may have been billed without a report keeps its tokens.
    pub fn count_model_failure(
        &mut self,
        call: &mut Call,
        settings: &ModelSettings,
        failure: &Failure,
        spend: Option<Ledger>,
    ) {
        match spend.or(failure.unbilled.then(Ledger::default)) {
            Some(spend) => self.count_model_spend(call, settings, spend),
            None => call.token_reservation = None,
        }
        if failure.retryable && failure.error_type == error_type::RATE_LIMITED {
            let feedback = RateFeedback::Rejected { retry_after_ms: failure.retry_after_ms };
            self.send_rate_feedback(settings, feedback);
        }
    }

    fn send_rate_feedback(&mut self, settings: &ModelSettings, feedback: RateFeedback) {
        self.transition.effects.push(Effect::UpdateRate {
            queue: settings.queue.clone(),
            model: settings.name.clone(),
            tenant: self.key.tenant.clone(),
            feedback,
        });
    }
}
