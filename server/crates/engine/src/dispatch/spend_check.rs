//! Checks queued model calls against the spend limits of their tenants and users.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use runlog_common::error::Result;
use runlog_kernel::state::{
    index::QueuedCall,
    spend_limits::{LimitStatus, SpendAccount},
};

use super::candidates::Candidates;
use crate::Engine;

/// A tenant, and the hash of a user unless it is the tenant's own account.
type AccountId = (Arc<str>, Option<u64>);

pub enum SpendVerdict {
    Allowed,
    /// Calls in flight may use all that is left of one of the tenant's limits.
    TenantReserved,
    /// The same for one of the user's limits.
    UserReserved,
    Exhausted {
        reason: String,
    },
}

/// The limits that apply to the calls of one poll.
#[derive(Default)]
pub struct SpendCheck(BTreeMap<AccountId, Vec<LimitStatus>>);

/// Yields nothing for a call that is not sent to a model.
fn iter_account_ids(call: &QueuedCall) -> impl Iterator<Item = AccountId> {
    let accounts =
        call.demand.into_iter().flat_map(|demand| SpendAccount::iter_for_run("", demand.user_hash));
    accounts.map(|account| (call.run.tenant.clone(), account.user_hash))
}

impl SpendCheck {
    pub fn check_call(&self, call: &QueuedCall) -> SpendVerdict {
        let mut verdict = SpendVerdict::Allowed;
        for id in iter_account_ids(call) {
            for status in self.0.get(&id).into_iter().flatten() {
                if status.is_reached() {
                    let (name, limit) = (status.name, status.format_limit());
                    let reason = format!("the spend limit `{name}` of {limit} has been reached");
                    return SpendVerdict::Exhausted { reason };
                }
                if status.is_fully_reserved() && matches!(verdict, SpendVerdict::Allowed) {
                    verdict =
                        id.1.map_or(SpendVerdict::TenantReserved, |_| SpendVerdict::UserReserved);
                }
            }
        }
        verdict
    }

    /// Counts `call` as in flight for the rest of the poll.
    pub fn reserve_call(&mut self, call: &QueuedCall) {
        let spend = call.demand.unwrap_or_default().spend;
        for id in iter_account_ids(call) {
            self.0
                .get_mut(&id)
                .into_iter()
                .flatten()
                .for_each(|status| status.add_reservation(spend));
        }
    }
}

impl Engine {
    /// Reads nothing if no tenant of `candidates` has a spend limit.
    pub(super) async fn read_spend_limits(&self, candidates: &Candidates) -> Result<SpendCheck> {
        let (config, now) = (self.config(), self.now());
        let tenants = candidates.by_tenant.iter();
        let ids: BTreeSet<_> = tenants
            .filter(|calls| config.limits.get_limits(&calls.tenant).has_spend_limit())
            .flat_map(|calls| &calls.lanes)
            .flat_map(|lane| &lane.calls)
            .flat_map(|candidate| iter_account_ids(&candidate.call))
            .collect();
        if ids.is_empty() {
            return Ok(SpendCheck::default());
        }
        let transaction = self.db.run_transaction(|buffer| {
            let statuses = ids.iter().map(|(tenant, user_hash)| {
                let account = SpendAccount { tenant, user_hash: *user_hash };
                let statuses = account.read_limits(buffer, config.limits.get_limits(tenant), now);
                ((tenant.clone(), *user_hash), statuses)
            });
            Ok(SpendCheck(statuses.collect()))
        });
        transaction.await
    }
}
