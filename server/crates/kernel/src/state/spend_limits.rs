//! The counters behind the daily and monthly spend limits of a tenant and of its users.
//!
//! Transitions only add to them. They are read outside the commit shards, where a concurrent
//! addition causes no conflict.

use jiff::{Timestamp, civil::Date, tz::TimeZone};
use runlog_common::{
    Millis,
    kv::{Key, KeyRange},
};
use runlog_config::{Limits, SpendLimits};
use runlog_proto::{Money, catalog::Ledger};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    TransactionBuffer, keys,
    usage::{DAY_MS, ShardedCounter},
};

/// Workers report the amounts, so they are clamped to prevent overflow of the sum.
const MAX_AMOUNT: u64 = 1 << 44;
const USER_SHARD_COUNT: u32 = 8;

/// Identifies a user in counters and queues, which then do not retain the name.
pub fn hash_user(user: &str) -> Option<u64> {
    (!user.is_empty()).then(|| xxh3_64(user.as_bytes()))
}

/// The UTC date of `time`.
pub fn convert_to_date(time: Millis) -> Date {
    let timestamp = i64::try_from(time).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
    TimeZone::UTC.to_datetime(timestamp.unwrap_or(Timestamp::MAX)).date()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Period {
    Day,
    Month,
}

impl Period {
    fn get_number(self, time: Millis) -> u64 {
        match self {
            Self::Day => time / DAY_MS,
            Self::Month => {
                let date = convert_to_date(time);
                date.year() as u64 * 12 + date.month() as u64
            }
        }
    }

    fn get_remaining_ms(self, time: Millis) -> Millis {
        let date = convert_to_date(time);
        let later_day_count = match self {
            Self::Day => 0,
            Self::Month => (date.days_in_month() - date.day()) as u64,
        };
        (later_day_count + 1) * DAY_MS - time % DAY_MS
    }
}

/// The numbers are part of the keys.
#[derive(Clone, Copy)]
enum CounterKind {
    Tokens = 0,
    Cost = 1,
    ReservedTokens = 2,
    ReservedCost = 3,
}

/// A tenant, or one of its users.
#[derive(Clone, Copy)]
pub struct SpendAccount<'a> {
    pub tenant: &'a str,
    /// From [`hash_user`].
    pub user_hash: Option<u64>,
}

/// One limit of an account, in tokens or nano-dollars, and how much of it is used.
#[derive(Clone, Debug)]
pub struct LimitStatus {
    /// The name of the setting.
    pub name: &'static str,
    is_cost: bool,
    limit: u64,
    spent: u64,
    /// The estimated spend of the calls in flight.
    reserved: u64,
    /// The time until its period ends.
    pub remaining_ms: Millis,
}

impl LimitStatus {
    pub fn is_reached(&self) -> bool {
        self.spent >= self.limit
    }

    /// Whether the calls in flight may use all that is left.
    pub fn is_fully_reserved(&self) -> bool {
        self.spent.saturating_add(self.reserved) >= self.limit
    }

    pub fn add_reservation(&mut self, spend: Ledger) {
        let amount = if self.is_cost { spend.cost.nanos } else { spend.tokens };
        self.reserved = self.reserved.saturating_add(amount);
    }

    pub fn format_limit(&self) -> String {
        if self.is_cost { Money { nanos: self.limit }.to_string() } else { self.limit.to_string() }
    }
}

impl<'a> SpendAccount<'a> {
    /// The accounts that a run of `tenant` and the user with `user_hash` spends from.
    pub fn iter_for_run(tenant: &'a str, user_hash: Option<u64>) -> impl Iterator<Item = Self> {
        [None]
            .into_iter()
            .chain(user_hash.map(Some))
            .map(move |user_hash| Self { tenant, user_hash })
    }

    pub fn select_limits(self, limits: &Limits) -> SpendLimits {
        if self.user_hash.is_some() { limits.per_user } else { limits.get_spend_limits() }
    }

    /// Prefix, followed by the number of the period.
    fn build_period_prefix(self, period: Period) -> Key {
        match (self.user_hash, period) {
            (Some(_), _) => {
                keys::extend(&keys::user_spend_prefix(self.tenant), period == Period::Month)
            }
            (None, Period::Day) => keys::usage_prefix(self.tenant),
            (None, Period::Month) => keys::monthly_spend_prefix(self.tenant),
        }
    }

    /// Prefix, followed by kind and shard.
    fn build_prefix(self, period: Period, number: u64) -> Key {
        let prefix = keys::extend(&self.build_period_prefix(period), number);
        match self.user_hash {
            Some(hash) => keys::extend(&prefix, hash),
            None => prefix,
        }
    }

    fn get_counter(self, period: Period, time: Millis, kind: CounterKind) -> ShardedCounter {
        let prefix = keys::extend(&self.build_prefix(period, period.get_number(time)), kind as u16);
        let shard_count =
            self.user_hash.map_or(ShardedCounter::MAX_SHARD_COUNT, |_| USER_SHARD_COUNT);
        ShardedCounter { prefix, shard_count }
    }

    /// Adds `spend` to the periods for which the account has a limit.
    pub fn add_spend(
        self,
        buffer: &mut TransactionBuffer,
        limits: &Limits,
        (now, run_hash): (Millis, u32),
        spend: Ledger,
    ) {
        let limits = self.select_limits(limits);
        for (period, is_limited) in [
            (Period::Day, limits.daily_tokens.is_some() || limits.daily_cost.is_some()),
            (Period::Month, limits.monthly_tokens.is_some() || limits.monthly_cost.is_some()),
        ] {
            let amounts =
                [(CounterKind::Tokens, spend.tokens), (CounterKind::Cost, spend.cost.nanos)];
            for (kind, amount) in amounts.into_iter().filter(|_| is_limited) {
                let counter = self.get_counter(period, now, kind);
                counter.add_amount(buffer, run_hash, amount.min(MAX_AMOUNT) as i64);
            }
        }
    }

    /// Adds `spend` times `sign`, which is 1 or -1, to the reservations of the day of `reserved_at`.
    pub fn update_reservation(
        self,
        buffer: &mut TransactionBuffer,
        (reserved_at, run_hash): (Millis, u32),
        spend: Ledger,
        sign: i64,
    ) {
        for (kind, amount) in [
            (CounterKind::ReservedTokens, spend.tokens),
            (CounterKind::ReservedCost, spend.cost.nanos),
        ] {
            let counter = self.get_counter(Period::Day, reserved_at, kind);
            counter.add_amount(buffer, run_hash, sign * amount.min(MAX_AMOUNT) as i64);
        }
    }

    /// Reads the status of each limit that the account has. Monthly limits come first, since they
    /// last longer.
    pub fn read_limits(
        self,
        buffer: &mut TransactionBuffer,
        limits: &Limits,
        now: Millis,
    ) -> Vec<LimitStatus> {
        let SpendLimits { daily_tokens, daily_cost, monthly_tokens, monthly_cost } =
            self.select_limits(limits);
        let to_nanos = |cost: Option<Money>| cost.map(|cost| cost.nanos);
        let settings = [
            ("per_user.monthly_tokens", Period::Month, false, monthly_tokens),
            ("per_user.monthly_cost", Period::Month, true, to_nanos(monthly_cost)),
            ("per_user.daily_tokens", Period::Day, false, daily_tokens),
            ("per_user.daily_cost", Period::Day, true, to_nanos(daily_cost)),
        ];
        let mut statuses = Vec::new();
        for (name, period, is_cost, limit) in settings {
            let Some(limit) = limit else { continue };
            let (spent_kind, reserved_kind) = match is_cost {
                true => (CounterKind::Cost, CounterKind::ReservedCost),
                false => (CounterKind::Tokens, CounterKind::ReservedTokens),
            };
            statuses.push(LimitStatus {
                name: self.user_hash.map_or(name.trim_start_matches("per_user."), |_| name),
                is_cost,
                limit,
                spent: self.get_counter(period, now, spent_kind).read_total(buffer),
                reserved: self.get_counter(Period::Day, now, reserved_kind).read_total(buffer),
                remaining_ms: period.get_remaining_ms(now),
            });
        }
        statuses
    }

    /// Deletes the account's counters of the current and the previous periods.
    pub fn clear_counters(self, buffer: &mut TransactionBuffer, now: Millis) {
        for period in [Period::Day, Period::Month] {
            for number in [period.get_number(now).saturating_sub(1), period.get_number(now)] {
                buffer.clear_range(KeyRange::from_prefix(&self.build_prefix(period, number)));
            }
        }
    }
}

/// Deletes the old counters of `tenant` and its users. Those of the previous period are kept for
/// servers whose clocks are behind.
pub fn prune_counters(buffer: &mut TransactionBuffer, tenant: &str, now: Millis) {
    for account in SpendAccount::iter_for_run(tenant, Some(0)) {
        for period in [Period::Day, Period::Month] {
            let begin = account.build_period_prefix(period);
            let end = keys::extend(&begin, period.get_number(now).saturating_sub(1));
            buffer.clear_range(KeyRange { begin, end });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn month_ends_at_utc_midnight_of_its_last_day() {
        let parse_time = |text: &str| text.parse::<Timestamp>().unwrap().as_millisecond() as u64;
        let (february, march) = (parse_time("2028-02-28T12:00Z"), parse_time("2028-03-01T00:00Z"));
        assert_eq!(february + Period::Month.get_remaining_ms(february), march);
        assert_eq!(Period::Month.get_number(february), Period::Month.get_number(march - 1));
        assert_eq!(Period::Month.get_number(february) + 1, Period::Month.get_number(march));
        assert_eq!(Period::Day.get_remaining_ms(february), DAY_MS / 2);
    }
}
