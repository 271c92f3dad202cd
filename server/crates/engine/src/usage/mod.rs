//! Spend by tenant, user, agent, model and day. Runs append to a journal, which causes no conflict,
//! and any server moves its entries into two tables of sums: one with the user, and one without.
//! The journal also has the outcomes of runs, which move into a third table.

mod erasure;
mod outcomes;
mod query;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use runlog_common::{
    codec::decode,
    error::Result,
    kv::{Key, KeyRange},
};
use runlog_kernel::state::{
    TransactionBuffer, keys,
    usage::{UsageEntry, UsageItem},
};
use runlog_proto::catalog::Ledger;
use tokio::time::sleep;

use self::outcomes::OutcomeSum;
use crate::{Engine, run_until_cancelled};

/// Entries are collected for this long, so that each sum is written once for many runs.
const AGGREGATION_DELAY: Duration = Duration::from_secs(1);
const PAGE_SIZE: usize = 500;

pub fn add_to_sum(buffer: &mut TransactionBuffer, key: Key, amount: Ledger) -> Result<()> {
    let sum = buffer.read::<Ledger>(&key)?.unwrap_or_default() + amount;
    buffer.write(key, &sum);
    Ok(())
}

fn add_to_sums(buffer: &mut TransactionBuffer, amounts: BTreeMap<Key, Ledger>) -> Result<()> {
    amounts.into_iter().try_for_each(|(key, amount)| add_to_sum(buffer, key, amount))
}

/// Moves the entries in `range` into the sums. A repeat finds none of them.
fn aggregate_entries(buffer: &mut TransactionBuffer, range: &KeyRange) -> Result<()> {
    let (tenant_prefix, user_prefix) = (keys::tenant_usage_prefix(), keys::user_usage_prefix());
    let mut amounts = BTreeMap::<Key, Ledger>::new();
    let mut outcome_sums = BTreeMap::<Key, OutcomeSum>::new();
    let rows = buffer.scan(range, PAGE_SIZE);
    for (_, value) in &rows {
        let UsageEntry { tenant, user, agent, items, outcome } = decode(value)?;
        if let Some(outcome) = outcome {
            let key = keys::extend(&keys::outcomes_prefix(&tenant), (outcome.day, &agent));
            outcome_sums.entry(key).or_default().add_outcome(outcome);
        }
        for UsageItem { day, model, spend } in items {
            for key in [
                keys::extend(&tenant_prefix, (&*tenant, day, &agent, &model)),
                keys::extend(&user_prefix, (&*tenant, &user, day, &agent, &model)),
            ] {
                let amount = amounts.entry(key).or_default();
                *amount = *amount + spend;
            }
        }
    }
    rows.into_iter().for_each(|(key, _)| buffer.clear(key));
    for (key, mut sum) in outcome_sums {
        sum.add_sum(buffer.read(&key)?.unwrap_or_default());
        buffer.write(key, &sum);
    }
    add_to_sums(buffer, amounts)
}

impl Engine {
    pub(crate) fn start_usage_aggregator(self: &Arc<Self>) {
        let engine = self.clone();
        self.spawn_critical("the usage aggregator", async move {
            let aggregation_loop = async {
                loop {
                    sleep(AGGREGATION_DELAY).await;
                    if engine.aggregate_usage().await.is_ok() {
                        engine.usage_reported.notified().await;
                    }
                }
            };
            run_until_cancelled(&engine.drain_token, aggregation_loop).await;
        });
    }

    /// Moves every entry that was committed before this call into the sums.
    pub(crate) async fn aggregate_usage(&self) -> Result<()> {
        let mut remaining_range = KeyRange::from_prefix(&keys::usage_journal_prefix());
        loop {
            // A transaction that read to the end of the journal would conflict with each new entry.
            let rows = self.db.read_page(&mut remaining_range, PAGE_SIZE).await?;
            let Some(((first_key, _), (last_key, _))) = rows.first().zip(rows.last()) else {
                return Ok(());
            };
            let range =
                KeyRange { begin: first_key.clone(), end: KeyRange::from_key(last_key).end };
            self.db.run_transaction(|buffer| aggregate_entries(buffer, &range)).await?;
            if rows.len() < PAGE_SIZE {
                return Ok(());
            }
        }
    }
}
