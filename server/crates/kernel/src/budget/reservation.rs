//! Budget limits. Before it is leased, a call reserves its worst-case spend in its run and in every
//! ancestor with a budget limit. The reservation is then replaced by the actual spend.

use std::sync::Arc;

use runlog_agent::{Definition, MaxRates};
use runlog_common::{
    cost::{self, MILLISECOND, Nanos},
    error::{Error, Result},
    kv::{Key, KeyRange},
};
use runlog_proto::{
    Money,
    catalog::{Budget, Ledger, OutcomeKind, PauseReason, Payload, Reason, RunPaused},
};

use crate::{
    Followup, MAX_WORK_UNITS,
    state::{
        call::{Call, CallKey, Phase},
        keys::{self, RunKey},
        run_record::{BudgetAccount, RunRecord},
    },
    step::run::{ENGINE_SOURCE, Run},
};

/// A shorter reply is useless, and some providers reject a lower output limit.
const MIN_OUTPUT_TOKENS: u64 = 16;
/// A transition retries waiting calls in groups, while the last of each group is admitted. A settled
/// call usually admits one, and a raised budget all of them.
const WAITER_GROUP_SIZES: [usize; 4] = [1, 1, 8, 64];
const WAITER_COST: Nanos = MILLISECOND / 10;

/// The token and rate bounds of a model call. A tool call uses the default, which reserves only one
/// step.
#[derive(Clone, Copy, Default)]
pub struct UsageBounds {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// A budget may lower `output_tokens`, but not below this.
    pub min_output_tokens: u64,
    /// Whether the user set `output_tokens`.
    pub has_explicit_output_limit: bool,
    pub rates: MaxRates,
}

/// A call's output token limit, and the id of the run whose budget lowered it, if any.
pub type OutputLimit = (u64, Option<Arc<str>>);

/// A run whose budget a call counts against.
struct BudgetOwner {
    id: Arc<str>,
    budget: Budget,
    account: BudgetAccount,
}

/// Returns the maximum spend of a lost attempt of `call`.
pub fn get_possible_spend(call: &Call) -> Ledger {
    Ledger { steps: 0, ..call.reservation }
}

impl UsageBounds {
    fn calculate_worst_case(&self, output_tokens: u64) -> Ledger {
        let cost = self.rates.calculate_cost(self.input_tokens, output_tokens);
        Ledger { steps: 1, tokens: self.input_tokens.saturating_add(output_tokens), cost }
    }

    /// Returns how many of `output_tokens` fit in `budget` after `usage`, or an error message if
    /// fewer than the minimum fit.
    fn fit_output_tokens(&self, budget: &Budget, usage: Ledger) -> Result<u64, String> {
        // A budget that can be raised does not lower the limit, which could waste a truncated reply.
        let min_tokens = match budget.pauses_when_exhausted() {
            true => self.output_tokens,
            false => self.output_tokens.min(MIN_OUTPUT_TOKENS.max(self.min_output_tokens)),
        };
        if let Some(reason) =
            find_exceeded_limit(budget, usage + self.calculate_worst_case(min_tokens))
        {
            return Err(format!("the next call could bring {reason}"));
        }
        // Rounding can make the cost-based estimate one token lower than `min_tokens`, which is
        // known to fit.
        Ok(self.count_affordable_output(budget, usage).clamp(min_tokens, self.output_tokens))
    }

    fn count_affordable_output(&self, budget: &Budget, usage: Ledger) -> u64 {
        let token_based_limit = (budget.max_tokens)
            .map(|max| max.saturating_sub(usage.tokens).saturating_sub(self.input_tokens));
        let cost_based_limit = budget.max_cost.map(|max| {
            let remaining_cost = Money { nanos: max.nanos.saturating_sub(usage.cost.nanos) };
            self.rates.count_affordable_output(remaining_cost, self.input_tokens)
        });
        [token_based_limit, cost_based_limit].into_iter().flatten().min().unwrap_or(u64::MAX)
    }
}

/// Describes the first limit of `budget` that `total` exceeds.
pub(super) fn find_exceeded_limit(budget: &Budget, total: Ledger) -> Option<String> {
    fn describe_if_exceeded<T: PartialOrd + std::fmt::Display>(
        limit_name: &str,
        total: T,
        max: Option<T>,
    ) -> Option<String> {
        max.filter(|max| total > *max)
            .map(|max| format!("{limit_name} to {total}, over max_{limit_name} of {max}"))
    }
    describe_if_exceeded("steps", total.steps, budget.max_steps)
        .or_else(|| describe_if_exceeded("tokens", total.tokens, budget.max_tokens))
        .or_else(|| describe_if_exceeded("cost", total.cost, budget.max_cost))
}

/// Fails if `budget` has `max_cost` and a model of `definition` has no price, because its cost
/// could not be counted.
pub fn check_models_have_prices(definition: &Definition, budget: &Budget) -> Result<()> {
    let unpriced_model =
        definition.resolved.models.iter().find(|(_, settings)| !settings.is_priced());
    match unpriced_model.filter(|_| budget.max_cost.is_some()) {
        Some((model, _)) => Err(Error::invalid("max_cost", describe_missing_price(model))),
        None => Ok(()),
    }
}

pub fn describe_missing_price(model: &str) -> String {
    format!(
        "{model} has no price: set both price_in_per_mtok and price_out_per_mtok in runlog.yaml"
    )
}

impl Run<'_, '_> {
    fn list_budget_owners(&mut self) -> Result<Vec<BudgetOwner>> {
        let build_owner = |id: &Arc<str>, record: &RunRecord| BudgetOwner {
            id: id.clone(),
            budget: record.budget,
            account: record.account,
        };
        let limited_ancestor =
            self.record.ancestors.iter().filter(|ancestor| ancestor.has_budget_limit);
        let mut owners: Vec<Result<BudgetOwner>> = limited_ancestor
            .map(|limited_ancestor| {
                Ok(build_owner(
                    &limited_ancestor.id,
                    &RunRecord::load(
                        self.transition.buffer,
                        &self.key.with_id(limited_ancestor.id.clone()),
                    )?,
                ))
            })
            .collect();
        owners.extend(
            self.record.has_budget_limit().then(|| Ok(build_owner(&self.key.id, &self.record))),
        );
        owners.into_iter().collect()
    }

    fn update_account(
        &mut self,
        owner: &Arc<str>,
        update: impl FnOnce(&mut BudgetAccount),
    ) -> Result<()> {
        if *owner == self.key.id {
            update(&mut self.record.account);
            return Ok(());
        }
        let key = self.key.with_id(owner.clone());
        let mut record = RunRecord::load(self.transition.buffer, &key)?;
        update(&mut record.account);
        record.store(self.transition.buffer, &key);
        Ok(())
    }

    /// Returns a budget with every kind of limit that this run or an ancestor has.
    pub fn get_combined_limits(&mut self) -> Result<Budget> {
        Ok(self
            .list_budget_owners()?
            .iter()
            .fold(Budget::default(), |combined_budget, run| combined_budget.or(run.budget)))
    }

    /// Whether `bounds` fits every budget without a lower output limit, ignoring other calls'
    /// reservations.
    pub fn is_within_budgets(&mut self, bounds: &UsageBounds) -> Result<bool> {
        let is_within_budget = |run: &BudgetOwner| {
            bounds.fit_output_tokens(&run.budget, run.account.spent) == Ok(bounds.output_tokens)
        };
        Ok(self.list_budget_owners()?.iter().all(is_within_budget))
    }

    /// Returns the output tokens that one more call can reserve while leaving most of every budget
    /// for other calls and retries: a quarter of the available tokens, and less for each open call.
    pub fn calculate_output_share(&mut self, bounds: &UsageBounds) -> Result<u64> {
        let calculate_share = |BudgetOwner { budget, account, .. }: &BudgetOwner| {
            let available_tokens =
                bounds.count_affordable_output(budget, account.spent + account.reserved);
            available_tokens / account.reserved.steps.saturating_add(2).saturating_mul(2)
        };
        Ok(self.list_budget_owners()?.iter().map(calculate_share).min().unwrap_or(u64::MAX))
    }

    pub fn reserve_step(&mut self, mut call: Call) -> Result<Option<Call>> {
        Ok(self.reserve_budget(&mut call, UsageBounds::default())?.map(|_| call))
    }

    /// Reserves the worst case of `bounds` for `call`. Returns `None` if the call must wait for
    /// other calls, or a budget is exhausted.
    pub fn reserve_budget(
        &mut self,
        call: &mut Call,
        bounds: UsageBounds,
    ) -> Result<Option<OutputLimit>> {
        debug_assert!(
            call.reservation == Ledger::default() || self.transition.buffer.has_missed(),
            "call {} already has a reservation",
            call.id
        );
        let owners = self.list_budget_owners()?;
        let mut output_limit = (bounds.output_tokens, None);
        for run in &owners {
            match bounds.fit_output_tokens(&run.budget, run.account.spent) {
                Ok(output_tokens) if output_tokens < output_limit.0 => {
                    output_limit = (output_tokens, Some(run.id.clone()))
                }
                Ok(_) => {}
                Err(reason) => {
                    return self.exhaust_budget_for_call(call, &run.id, reason).map(|()| None);
                }
            }
        }
        // The call fits by itself. If other calls' reservations leave too little, it waits, because
        // they may spend less than they reserved.
        let worst_case = bounds.calculate_worst_case(output_limit.0);
        let lacks_capacity = |run: &&BudgetOwner| {
            find_exceeded_limit(&run.budget, run.account.spent + run.account.reserved + worst_case)
                .is_some()
        };
        if let Some(run) = owners.iter().find(lacks_capacity) {
            return self.add_budget_waiter(call, &run.id).map(|()| None);
        }
        for run in &owners {
            self.update_account(&run.id, |account| {
                account.reserved = account.reserved + worst_case
            })?;
            call.reservation = worst_case;
        }
        Ok(Some(output_limit))
    }

    /// Replaces the reservation of `call` with `spend`.
    pub fn settle_reservation(&mut self, call: &mut Call, spend: Ledger) -> Result<()> {
        let reservation = std::mem::take(&mut call.reservation);
        for BudgetOwner { id, budget, mut account } in self.list_budget_owners()? {
            debug_assert!(
                reservation - account.reserved == Ledger::default()
                    || self.transition.buffer.has_missed(),
                "call {} releases more than run {id:?} has reserved",
                call.id
            );
            (account.reserved, account.spent) =
                (account.reserved - reservation, account.spent + spend);
            self.update_account(&id, |stored_account| *stored_account = account)?;
            if let Some(exceeded_limit) = find_exceeded_limit(&budget, account.spent) {
                self.exhaust_budget_of(
                    &id,
                    format!("a provider went past its limits and brought {exceeded_limit}"),
                )?;
            } else if account.waiter_count > 0 {
                let owner = self.key.with_id(id);
                self.followups.push(Followup::RetryReservations { owner, group_index: 0 });
            }
        }
        Ok(())
    }

    fn pauses_when_exhausted(&mut self, owner: &Arc<str>) -> Result<bool> {
        if *owner == self.key.id {
            return Ok(self.record.budget.pauses_when_exhausted());
        }
        let owner = self.key.with_id(owner.clone());
        Ok(RunRecord::load(self.transition.buffer, &owner)?.budget.pauses_when_exhausted())
    }

    /// Ends or pauses `owner`, whose budget cannot cover `call`. The call must have no reservation.
    /// It is admitted again when a paused owner is resumed.
    pub fn exhaust_budget_for_call(
        &mut self,
        call: &Call,
        owner: &Arc<str>,
        reason: String,
    ) -> Result<()> {
        let should_pause = self.pauses_when_exhausted(owner)?;
        match should_pause {
            true => self.add_budget_waiter(call, owner)?,
            false => self.put_call(Call { phase: Phase::Ready, ..call.clone() }),
        }
        self.stop_owner(owner, should_pause, reason)
    }

    pub fn exhaust_budget_of(&mut self, owner: &Arc<str>, reason: String) -> Result<()> {
        let should_pause = self.pauses_when_exhausted(owner)?;
        self.stop_owner(owner, should_pause, reason)
    }

    fn stop_owner(&mut self, owner: &Arc<str>, should_pause: bool, reason: String) -> Result<()> {
        if *owner == self.key.id {
            return self.exhaust_budget(reason);
        }
        self.is_halted |= !should_pause;
        self.followups
            .push(Followup::ExhaustBudget { owner: self.key.with_id(owner.clone()), reason });
        Ok(())
    }

    pub fn exhaust_budget(&mut self, reason: String) -> Result<()> {
        if self.record.budget.pauses_when_exhausted() {
            let pause = RunPaused { reason: PauseReason::Budget, message: Some(reason), by: None };
            return self.pause_run(pause, ENGINE_SOURCE);
        }
        let payload = Payload::BudgetExceeded(Reason { reason: Some(reason.clone()) });
        self.force_end(
            self.build_singleton_origin("budget", ENGINE_SOURCE),
            payload,
            OutcomeKind::BudgetExceeded,
            &reason,
        )
    }

    fn build_budget_waiter_key(&self, owner: &Arc<str>, seq: u64) -> Key {
        keys::extend(&self.key.with_id(owner.clone()).budget_waiters_prefix(), (&*self.key.id, seq))
    }

    fn add_budget_waiter(&mut self, call: &Call, owner: &Arc<str>) -> Result<()> {
        self.transition
            .buffer
            .set(self.build_budget_waiter_key(owner, call.seq), Default::default());
        self.put_call(Call { phase: Phase::AwaitingBudget(owner.clone()), ..call.clone() });
        self.update_account(owner, |account| account.waiter_count += 1)
    }

    pub fn remove_budget_waiter(&mut self, owner: &Arc<str>, seq: u64) -> Result<()> {
        self.transition.buffer.clear(self.build_budget_waiter_key(owner, seq));
        self.update_account(owner, |account| {
            account.waiter_count = account.waiter_count.saturating_sub(1)
        })
    }

    /// Retries the reservations of the first calls that wait for this run's budget. `group_index`
    /// counts the groups that were retried before them.
    pub fn retry_reservations(&mut self, group_index: usize) -> Result<()> {
        if !self.is_open() || self.record.account.waiter_count == 0 {
            return Ok(());
        }
        // Each group needs its own fetch round trips, so it counts as many work units.
        self.transition.work_units += MAX_WORK_UNITS / 8;
        let group_size = WAITER_GROUP_SIZES.get(group_index);
        let Some(group_size) = group_size.filter(|_| self.transition.work_units <= MAX_WORK_UNITS)
        else {
            self.schedule_continuation();
            return Ok(());
        };
        let waiter_range = KeyRange::from_prefix(&self.key.budget_waiters_prefix());
        let rows = self.transition.buffer.scan(&waiter_range, *group_size);
        cost::charge_cost(rows.len() as Nanos * WAITER_COST)?;
        for (index, (key, _)) in rows.iter().enumerate() {
            let (id, seq): (String, u64) = keys::unpack_suffix(&waiter_range, key)?;
            self.followups.push(Followup::RetryReservation {
                owner: self.key.clone(),
                run: self.key.with_id(id),
                seq,
                next_group_index: (index + 1 == rows.len()).then_some(group_index + 1),
            });
        }
        Ok(())
    }

    pub fn retry_reservation(
        &mut self,
        owner: RunKey,
        seq: u64,
        next_group_index: Option<usize>,
    ) -> Result<()> {
        let key = CallKey::Request(seq);
        let is_awaiting_budget =
            |call: &Call| matches!(&call.phase, Phase::AwaitingBudget(id) if *id == owner.id);
        if let Some(mut call) = self.get_call(key)?.filter(is_awaiting_budget) {
            self.exit_phase(&mut call)?;
            self.put_call(call.clone());
            if self.is_open() {
                self.admit_call(call)?;
            }
        }
        // If the call waits again, another call has a reservation, and settling that retries this
        // one.
        if let Some(group_index) = next_group_index
            && !self.get_call(key)?.as_ref().is_some_and(is_awaiting_budget)
        {
            self.followups.push(Followup::RetryReservations { owner, group_index });
        }
        Ok(())
    }
}
