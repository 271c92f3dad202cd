//! Exchanges a server's rate limit state with the store.

use std::{mem, sync::Arc, time::Duration};

use futures::future::join_all;
use runlog_common::{
    Millis,
    codec::decode,
    error::Result,
    kv::{Key, KeyRange},
};
use runlog_kernel::state::keys;
use tokio::time::{Instant, sleep};

use super::{
    LimitId,
    allowance::{Allowance, Amount, RECOVERY_DURATION_MS, Rates},
};
use crate::Engine;

/// The interval at which a server stores settled tokens, and looks for those of other servers while
/// it waits for a block.
const SYNC_INTERVAL: Duration = Duration::from_millis(250);
/// The state of an allowance that has been unused for this long is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
pub const PAGE_SIZE: usize = 1_000;

impl LimitId {
    fn build_key(&self, prefix: &Key) -> Key {
        keys::extend(prefix, (&self.queue, &self.model, &self.tenant))
    }
}

impl Engine {
    /// Returns the time of the allowances' clock, which is at least `stored_time`. It runs with the
    /// monotonic clock and follows the server that is furthest ahead, so a server's wall clock can add
    /// one burst at most, and never stops the refill.
    pub(super) fn read_rate_clock(&self, stored_time: Millis) -> Millis {
        let mut anchor = self.rate_limiter.clock_anchor.lock();
        let (time, instant) = *anchor.get_or_insert_with(|| (self.now(), Instant::now()));
        let now = time + instant.elapsed().as_millis() as Millis;
        if stored_time > now {
            *anchor = Some((stored_time, Instant::now()));
        }
        now.max(stored_time)
    }

    /// Stores the settled tokens and the 429s of `id`, and leases a block if there is a `shortfall`.
    /// A commit that is repeated or lost misstates the allowance once, by one block or settlement.
    pub(super) async fn sync_limit(
        &self,
        id: &LimitId,
        rates: Rates,
        shortfall: Amount,
    ) -> Result<()> {
        let (returned_tokens, pause_ms) = self.rate_limiter.update_limit(id, |limit| {
            (mem::take(&mut limit.unsettled_tokens), limit.unstored_pause_ms.take())
        });
        let (key, throttle_key) = (
            id.build_key(&keys::rate_allowances_prefix()),
            id.build_key(&keys::throttles_prefix()),
        );
        let transaction = self.db.run_transaction(|buffer| {
            let mut allowance = buffer.read(&key)?.unwrap_or_else(Allowance::new);
            let previous_throttle = allowance.throttle;
            allowance.refill(rates, self.read_rate_clock(allowance.updated_at), returned_tokens);
            pause_ms.into_iter().for_each(|pause_ms| allowance.start_pause(rates, pause_ms));
            let lease = allowance.lease_block(rates, shortfall);
            let has_throttle_changed = allowance.throttle != previous_throttle;
            match allowance.throttle {
                _ if !has_throttle_changed => {}
                Some(throttle) => {
                    buffer.write(throttle_key.clone(), &throttle.resume_at);
                    buffer.add(keys::throttle_notification_key(), 1);
                }
                None => buffer.clear(throttle_key.clone()),
            }
            let has_leased = lease.is_ok_and(|block| block != Amount::default());
            if rates == Rates::default() && allowance.throttle.is_none() {
                buffer.clear(key.clone());
            } else if has_leased || has_throttle_changed || returned_tokens != 0.0 {
                buffer.write(key.clone(), &allowance);
            }
            Ok((allowance, lease))
        });
        let (Allowance { updated_at, throttle, .. }, lease) = transaction.await?;
        let now = Instant::now();
        self.rate_limiter.update_limit(id, |limit| {
            limit.last_synced_at = Some(now);
            limit.throttle_version =
                throttle.map(|throttle| throttle.resume_at).or(limit.unstored_pause_ms.map(|_| 0));
            limit.is_outage = throttle.is_some_and(|throttle| throttle.is_outage(updated_at));
            limit.paused_until = throttle.map(|throttle| {
                now + Duration::from_millis(throttle.resume_at.saturating_sub(updated_at))
            });
            limit.next_lease_at =
                lease.err().map(|wait_ms| now + Duration::from_millis(wait_ms).min(SYNC_INTERVAL));
            let block = lease.unwrap_or_default();
            limit.balance.requests += block.requests;
            limit.balance.tokens += block.tokens;
        });
        Ok(())
    }

    pub(crate) fn start_rate_limiter(self: &Arc<Self>) {
        let engine = self.clone();
        self.spawn_critical("the rate limiter", async move {
            loop {
                engine.rate_limiter.sync_requested.notified().await;
                engine.store_rate_feedback().await;
                sleep(SYNC_INTERVAL).await;
            }
        });
        let engine = self.clone();
        self.spawn_critical("the throttle watcher", async move {
            loop {
                let has_failed = engine.watch_throttles().await.is_err();
                sleep(if has_failed { 4 * SYNC_INTERVAL } else { SYNC_INTERVAL / 5 }).await;
            }
        });
    }

    async fn store_rate_feedback(&self) {
        let mut changed_ids = Vec::new();
        self.rate_limiter.limits.lock().retain(|id, limit| {
            let has_changed = limit.unsettled_tokens != 0.0 || limit.unstored_pause_ms.is_some();
            changed_ids.extend(has_changed.then(|| id.clone()));
            has_changed || limit.last_synced_at.is_none_or(|time| time.elapsed() < IDLE_TIMEOUT)
        });
        let config = self.config();
        let syncs = changed_ids
            .iter()
            .map(|id| self.sync_limit(id, id.get_rates(&config), Amount::default()));
        // Feedback that cannot be stored is dropped. The provider repeats a 429 that still applies.
        join_all(syncs).await;
    }

    /// Makes the calls to the throttled models wait in their queues, and returns when the throttles
    /// may have changed.
    async fn watch_throttles(&self) -> Result<()> {
        let notification_key = keys::throttle_notification_key();
        let version = self.db.get(&notification_key).await?;
        let full_range = KeyRange::from_prefix(&keys::throttles_prefix());
        let mut range = full_range.clone();
        while version.is_some() && range.begin < range.end {
            for (key, value) in self.db.read_page(&mut range, PAGE_SIZE).await? {
                let (queue, model, tenant) = keys::unpack_suffix(&full_range, &key)?;
                let (id, resume_at) = (LimitId { queue, model, tenant }, decode::<Millis>(&value)?);
                if resume_at + RECOVERY_DURATION_MS <= self.read_rate_clock(0) {
                    // No call has removed the expired throttle.
                    self.sync_limit(&id, id.get_rates(&self.config()), Amount::default()).await?;
                    continue;
                }
                self.rate_limiter.update_limit(&id, |limit| {
                    if limit.throttle_version.replace(resume_at) != Some(resume_at) {
                        (limit.balance.requests, limit.next_lease_at) = (0.0, None);
                        limit.last_synced_at = Some(Instant::now());
                    }
                });
            }
        }
        self.db.store.wait_for_change(&notification_key, version.as_ref()).await;
        Ok(())
    }
}
