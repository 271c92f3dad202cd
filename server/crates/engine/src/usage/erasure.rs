//! Erases usage. A user's spend moves to the sums without a user, so that the totals still match the
//! providers' bills.

use std::collections::BTreeMap;

use runlog_common::{codec::decode, error::Result, kv::KeyRange};
use runlog_kernel::state::{
    TransactionBuffer,
    erasure::{ErasureJob, ErasureTarget},
    keys,
    spend_limits::{SpendAccount, hash_user},
};

use super::{PAGE_SIZE, add_to_sums};
use crate::Engine;

/// Removes the name of `user` from one page of sums. Returns whether there may be more.
fn anonymize_page(buffer: &mut TransactionBuffer, tenant: &str, user: &str) -> Result<bool> {
    let prefix = keys::extend(&keys::user_usage_prefix(), tenant);
    let range = KeyRange::from_prefix(&keys::extend(&prefix, user));
    let (rows, mut amounts) = (buffer.scan(&range, PAGE_SIZE), BTreeMap::new());
    for (key, value) in &rows {
        let (day, agent, model): (u64, String, String) = keys::unpack_suffix(&range, key)?;
        amounts.insert(keys::extend(&prefix, ("", day, agent, model)), decode(value)?);
        buffer.clear(key.clone());
    }
    add_to_sums(buffer, amounts).map(|()| rows.len() == PAGE_SIZE)
}

impl Engine {
    /// Completes `job`, whose runs have been erased.
    pub(crate) async fn erase_usage(&self, job: &ErasureJob) -> Result<()> {
        let tenant = &*job.tenant;
        self.aggregate_usage().await?;
        match &job.target {
            ErasureTarget::Run { .. } => {}
            ErasureTarget::User(user) => {
                let (account, now) =
                    (SpendAccount { tenant, user_hash: hash_user(user) }, self.now());
                let erase_page = |buffer: &mut TransactionBuffer| {
                    account.clear_counters(buffer, now);
                    anonymize_page(buffer, tenant, user)
                };
                while self.db.run_transaction(&erase_page).await? {}
            }
            ErasureTarget::Tenant => {
                let transaction = self.db.run_transaction(|buffer| {
                    for prefix in [
                        keys::extend(&keys::tenant_usage_prefix(), tenant),
                        keys::extend(&keys::user_usage_prefix(), tenant),
                        keys::outcomes_prefix(tenant),
                        keys::user_spend_prefix(tenant),
                        keys::erased_run_users_prefix(tenant),
                    ] {
                        buffer.clear_range(KeyRange::from_prefix(&prefix));
                    }
                    Ok(())
                });
                transaction.await?;
            }
        }
        self.anonymize_users_without_runs(tenant).await
    }

    /// Removes the names of the users whose last run has been erased.
    async fn anonymize_users_without_runs(&self, tenant: &str) -> Result<()> {
        let mut range = KeyRange::from_prefix(&keys::erased_run_users_prefix(tenant));
        while range.begin < range.end {
            let rows = self.db.read_page(&mut range, PAGE_SIZE).await?;
            // The runs of a concurrent erasure may have added to the journal.
            self.aggregate_usage().await?;
            for (key, _) in rows {
                let user: String = keys::unpack_suffix(&range, &key)?;
                let runs = KeyRange::from_prefix(&keys::listing_prefix(tenant, "user", &user));
                let erase_page = |buffer: &mut TransactionBuffer| {
                    let has_more =
                        buffer.scan(&runs, 1).is_empty() && anonymize_page(buffer, tenant, &user)?;
                    if !has_more {
                        buffer.clear(key.clone());
                    }
                    Ok(has_more)
                };
                while self.db.run_transaction(&erase_page).await? {}
            }
        }
        Ok(())
    }
}
