//! Rejects requests that exceed a tenant's limits. Reads nothing from the store if no limit is set.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use runlog_common::{
    error::{Error, Result},
    kv::Key,
};
use runlog_kernel::state::{
    keys::RunKey,
    run_record::RunRecord,
    spend_limits::{SpendAccount, hash_user, prune_counters},
    usage::{DAY_MS, ShardedCounter},
};
use tokio::time::Instant;

use crate::Engine;

/// The cache capacity. The least recently used tenants are evicted, which resets their burst
/// allowance.
const MAX_TENANTS: usize = 100_000;
/// A fixed delay, since the time at which a run will end is unknown.
const OPEN_RUNS_RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Limiter(Cache<Arc<str>, Arc<Mutex<RateLimitState>>>);

/// This server's rate limit state for one tenant.
#[derive(Default)]
struct RateLimitState {
    /// When the requests admitted so far would have finished at the allowed rate.
    next_allowed_at: Option<Instant>,
    /// The admitted starts that the store's count may not include yet.
    pending_start_count: u64,
    /// The current day number. Usage counters of older days have been pruned.
    last_pruned_day: u64,
}

/// Counts a start among the open runs until it has committed.
pub struct StartPermit(Arc<Mutex<RateLimitState>>);

impl Drop for StartPermit {
    fn drop(&mut self) {
        self.0.lock().pending_start_count -= 1;
    }
}

impl Default for Limiter {
    fn default() -> Self {
        Self(Cache::new(MAX_TENANTS))
    }
}

impl Limiter {
    fn get_state(&self, tenant: &Arc<str>) -> Arc<Mutex<RateLimitState>> {
        let Ok(state) =
            self.0.get_or_insert_with(tenant, || Ok::<_, std::convert::Infallible>(Arc::default()));
        state
    }
}

fn build_limit_exceeded_error(
    limit: &'static str,
    value: impl ToString,
    retry_after: Duration,
) -> Error {
    let retry_after = Duration::from_millis(retry_after.as_micros().div_ceil(1_000) as u64);
    Error::LimitExceeded { limit, value: value.to_string(), retry_after }
}

impl Engine {
    pub fn admit_request(&self, tenant: &Arc<str>) -> Result<()> {
        let config = self.config();
        let limits = config.limits.get_limits(tenant);
        let Some(rate) = limits.requests_per_s else { return Ok(()) };
        let interval = Duration::from_secs_f64(1.0 / rate);
        let burst_allowance = interval * (limits.burst.unwrap_or(rate.ceil() as u32) - 1);
        let (state, now) = (self.limiter.get_state(tenant), Instant::now());
        let mut state = state.lock();
        let next_allowed_at = state.next_allowed_at.map_or(now, |time| time.max(now));
        if next_allowed_at - now > burst_allowance {
            return Err(build_limit_exceeded_error(
                "requests_per_s",
                rate,
                next_allowed_at - now - burst_allowance,
            ));
        }
        state.next_allowed_at = Some(next_allowed_at + interval);
        Ok(())
    }

    /// Never rejects a retry of a start that has already committed.
    pub(super) async fn admit_start(&self, run: &RunKey) -> Result<Option<StartPermit>> {
        self.check_tenant_spelling(&run.tenant).await?;
        let account = SpendAccount { tenant: &run.tenant, user_hash: None };
        self.check_spend_limits(account, || run.record_key()).await?;
        let Some(limit) = self.config().limits.get_limits(&run.tenant).max_open_runs else {
            return Ok(None);
        };
        let state = self.limiter.get_state(&run.tenant);
        let earlier_start_count = {
            let mut state = state.lock();
            state.pending_start_count += 1;
            state.pending_start_count - 1
        };
        let permit = StartPermit(state);
        let transaction = self.db.run_transaction(|buffer| {
            Ok((
                buffer.get(&run.record_key()),
                ShardedCounter::from_open_runs(&run.tenant).read_total(buffer),
            ))
        });
        match transaction.await? {
            (None, open_count) if open_count + earlier_start_count >= limit => {
                Err(build_limit_exceeded_error("max_open_runs", limit, OPEN_RUNS_RETRY_AFTER))
            }
            (stored_record, _) => Ok(stored_record.is_none().then_some(permit)),
        }
    }

    /// Never rejects a retry of a message that has already committed.
    pub(super) async fn admit_message(&self, session: &RunKey, nonce: &str) -> Result<()> {
        let get_dedup_key = || session.nonce_key(nonce);
        let tenant = &session.tenant;
        self.check_spend_limits(SpendAccount { tenant, user_hash: None }, get_dedup_key).await?;
        if self.config().limits.get_limits(tenant).per_user.is_unlimited() {
            return Ok(());
        }
        let read_user = self.db.run_transaction(|buffer| {
            RunRecord::inspect(buffer, session, |record| record.user.clone())
        });
        self.check_user_limits(tenant, &read_user.await?.unwrap_or_default(), get_dedup_key).await
    }

    pub(super) async fn check_user_limits(
        &self,
        tenant: &str,
        user: &str,
        get_dedup_key: impl Fn() -> Key + Sync,
    ) -> Result<()> {
        match hash_user(user) {
            None => Ok(()),
            user_hash => {
                self.check_spend_limits(SpendAccount { tenant, user_hash }, get_dedup_key).await
            }
        }
    }

    /// Rejects new work once `account` has reached a limit, unless the key from `get_dedup_key`
    /// exists, which means that the request is a retry.
    async fn check_spend_limits(
        &self,
        account: SpendAccount<'_>,
        get_dedup_key: impl Fn() -> Key + Sync,
    ) -> Result<()> {
        let limits = *self.config().limits.get_limits(account.tenant);
        if account.select_limits(&limits).is_unlimited() {
            return Ok(());
        }
        let (now, state) = (self.now(), self.limiter.get_state(&account.tenant.into()));
        if std::mem::replace(&mut state.lock().last_pruned_day, now / DAY_MS) != now / DAY_MS {
            let prune_transaction = self.db.run_transaction(|buffer| {
                prune_counters(buffer, account.tenant, now);
                Ok(())
            });
            prune_transaction.await?;
        }
        let read_transaction = self.db.run_transaction(|buffer| {
            Ok((buffer.get(&get_dedup_key()), account.read_limits(buffer, &limits, now)))
        });
        let (None, statuses) = read_transaction.await? else { return Ok(()) };
        statuses.iter().find(|status| status.is_reached()).map_or(Ok(()), |status| {
            let retry_after = Duration::from_millis(status.remaining_ms);
            Err(build_limit_exceeded_error(status.name, status.format_limit(), retry_after))
        })
    }
}
