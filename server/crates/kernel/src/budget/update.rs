//! Changes to the budget of an open run.

use runlog_common::error::{Error, Result};
use runlog_proto::catalog::{Budget, BudgetChanged, PauseReason, Payload};

use super::reservation::find_exceeded_limit;
use crate::{
    state::index::InternalTimer,
    step::run::{CLIENT_SOURCE, Run},
};

/// Lowers each limit that `changes` sets to `tenant_limit`, and sets no other.
fn apply_tenant_limit(changes: Budget, tenant_limit: Budget) -> Budget {
    let limited = changes.within(tenant_limit);
    Budget {
        max_steps: changes.max_steps.and(limited.max_steps),
        max_tokens: changes.max_tokens.and(limited.max_tokens),
        max_cost: changes.max_cost.and(limited.max_cost),
        deadline_s: changes.deadline_s.and(limited.deadline_s),
        on_exhausted: changes.on_exhausted,
    }
}

/// A limit cannot be added, because the calls so far have not been reserved against it.
fn check_limits_exist(changes: &Budget, budget: &Budget) -> Result<()> {
    let limits = [
        ("max_steps", changes.max_steps.is_some() && budget.max_steps.is_none()),
        ("max_tokens", changes.max_tokens.is_some() && budget.max_tokens.is_none()),
        ("max_cost", changes.max_cost.is_some() && budget.max_cost.is_none()),
    ];
    match limits.into_iter().find(|(_, is_added)| *is_added) {
        Some((name, _)) => Err(Error::invalid(
            name,
            "the run was started without this limit, and only a deadline can be added",
        )),
        None => Ok(()),
    }
}

impl Run<'_, '_> {
    /// Replaces the limits that `changes` sets, and resumes the run if its budget has paused it.
    pub fn update_budget(&mut self, mut changes: Budget, by: Option<String>) -> Result<()> {
        self.check_open()?;
        check_limits_exist(&changes, &self.record.budget)?;
        // As at the start, the tenant's limit applies to each turn of a session instead.
        if self.record.session.is_none() {
            let limits = self.transition.host.as_read_only().get_limits(&self.key.tenant);
            changes = apply_tenant_limit(changes, limits.budget);
        }
        let (budget, account) = (changes.or(self.record.budget), self.record.account);
        if budget == self.record.budget {
            return Ok(());
        }
        if let Some(excess) = find_exceeded_limit(&changes, account.spent + account.reserved) {
            let cause = format_args!("the spend and the reservations so far bring {excess}");
            return Err(Error::invalid("budget", cause));
        }
        if let Some(deadline) = self.record.get_deadline() {
            self.clear_timer(InternalTimer::Deadline, deadline);
        }
        let payload = Payload::BudgetChanged(BudgetChanged { budget, by: by.clone() });
        self.record_control_event(payload, CLIENT_SOURCE)?;
        if let Some(deadline) = self.record.get_deadline() {
            self.set_timer(InternalTimer::Deadline, deadline);
        }
        match self.record.pause {
            Some(PauseReason::Budget) => self.resume_run(by),
            _ => self.retry_reservations(0),
        }
    }
}
