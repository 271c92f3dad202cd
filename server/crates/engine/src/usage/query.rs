//! The RPC `ListUsage`.

use std::{collections::BTreeMap, ops::Range};

use prost_types::Timestamp;
use runlog_common::{
    codec::decode,
    error::{Error, Result},
    kv::{Key, KeyRange},
    names,
};
use runlog_kernel::state::{keys, spend_limits::convert_to_date, usage::DAY_MS};
use runlog_proto::{catalog::Ledger, v1};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Caller, Engine};

const GROUP_NAMES: [&str; 5] = ["tenant", "user", "day", "agent", "model"];
/// A row is at most about 1 KiB, and a page must fit in one message.
const MAX_ROWS: usize = 3_000;
const SCAN_SIZE: usize = 2_000;
const DAY_S: i64 = 86_400;

/// Returns whether `by` contains each of `key_names`.
pub fn parse_grouping<const N: usize>(by: &[String], key_names: [&str; N]) -> Result<[bool; N]> {
    if let Some(name) = by.iter().find(|name| !key_names.contains(&name.as_str())) {
        let cause = format_args!("{name:?} is not one of {}", key_names.join(", "));
        return Err(Error::invalid("by", cause));
    }
    Ok(key_names.map(|name| by.iter().any(|key| key == name)))
}

/// The UTC days that overlap `since..until`.
pub fn convert_to_days(since: Option<Timestamp>, until: Option<Timestamp>) -> Range<u64> {
    let first_day = since.map_or(0, |time| (time.seconds / DAY_S).max(0) as u64);
    let end_day = until.map_or(u64::MAX, |time| {
        let seconds = time.seconds.saturating_add((time.nanos > 0).into()).max(0) as u64;
        seconds.div_ceil(DAY_S as u64)
    });
    first_day..end_day
}

/// Returns the last group of the previous page.
pub fn parse_page_token<T: DeserializeOwned>(page_token: &str) -> Result<Option<T>> {
    let last_group = names::to_non_empty(page_token).map(serde_json::from_str).transpose();
    last_group.map_err(|_| Error::invalid("page_token", "not one that a server gave out"))
}

/// Removes the one group of `sums` beyond `max_rows`, if any, and returns the next page's token.
pub fn truncate_to_page<K: Ord + Serialize, V>(
    sums: &mut BTreeMap<K, V>,
    max_rows: usize,
) -> String {
    if sums.len() <= max_rows {
        return String::new();
    }
    sums.pop_last();
    serde_json::to_string(&sums.keys().next_back()).expect("a group always serializes")
}

/// The keys of a sum, in the order of the tables. Those that a query does not group by are empty.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Group {
    tenant: String,
    user: String,
    day: u64,
    agent: String,
    model: String,
}

struct Query {
    /// Whether it groups by each of `GROUP_NAMES`.
    grouping: [bool; 5],
    days: Range<u64>,
    /// Whether it needs the table that has users.
    has_users: bool,
    range: KeyRange,
    /// The last group of the previous page.
    last_group: Option<Group>,
}

impl Query {
    fn parse(tenant: &str, request: &v1::ListUsageRequest) -> Result<Self> {
        let mut grouping = parse_grouping(&request.by, GROUP_NAMES)?;
        names::check_label("user", &request.user)?;
        if request.all_tenants && !request.user.is_empty() {
            return Err(Error::invalid("all_tenants", "give either it or a `user`"));
        }
        grouping[0] |= request.all_tenants;
        let days = convert_to_days(request.since, request.until);
        let has_users = grouping[1] || !request.user.is_empty();
        let mut prefix = Self::get_table_prefix(has_users);
        if !request.all_tenants {
            prefix = keys::extend(&prefix, tenant);
        }
        if !request.user.is_empty() {
            prefix = keys::extend(&prefix, &request.user);
        }
        let last_group = parse_page_token(&request.page_token)?;
        let range = KeyRange::from_prefix(&prefix);
        let mut query = Self { grouping, days, has_users, range, last_group };
        if let Some(Group { tenant: last_tenant, user, .. }) = &query.last_group {
            let tenant = if request.all_tenants { last_tenant } else { tenant };
            query.range = query.range.clone().with_start(query.build_owner_prefix(tenant, user));
        }
        Ok(query)
    }

    fn get_table_prefix(has_users: bool) -> Key {
        if has_users { keys::user_usage_prefix() } else { keys::tenant_usage_prefix() }
    }

    /// Prefix, followed by day: the sums of a tenant, or of one of its users.
    fn build_owner_prefix(&self, tenant: &str, user: &str) -> Key {
        let prefix = keys::extend(&Self::get_table_prefix(self.has_users), tenant);
        if self.has_users { keys::extend(&prefix, user) } else { prefix }
    }

    fn parse_key(&self, key: &[u8]) -> Result<Group> {
        if self.has_users {
            let (_, tenant, user, day, agent, model): (u16, _, _, _, _, _) = keys::unpack(key)?;
            return Ok(Group { tenant, user, day, agent, model });
        }
        let (_, tenant, day, agent, model): (u16, _, _, _, _) = keys::unpack(key)?;
        Ok(Group { tenant, user: String::new(), day, agent, model })
    }

    /// Where the scan continues after the sum of `row`, if that is outside `days`.
    fn find_skip_key(&self, row: &Group) -> Option<Key> {
        let build_prefix = || self.build_owner_prefix(&row.tenant, &row.user);
        match row.day {
            day if day >= self.days.end => Some(KeyRange::from_prefix(&build_prefix()).end),
            day if day < self.days.start => Some(keys::extend(&build_prefix(), self.days.start)),
            _ => None,
        }
    }

    fn select_group(&self, Group { tenant, user, day, agent, model }: Group) -> Group {
        let [by_tenant, by_user, by_day, by_agent, by_model] = self.grouping;
        let select = |is_used: bool, text: String| if is_used { text } else { String::new() };
        Group {
            tenant: select(by_tenant, tenant),
            user: select(by_user, user),
            day: if by_day { day } else { 0 },
            agent: select(by_agent, agent),
            model: select(by_model, model),
        }
    }

    fn build_row(&self, group: Group, spend: Ledger) -> v1::UsageRow {
        let [by_tenant, by_user, by_day, by_agent, by_model] = self.grouping;
        v1::UsageRow {
            tenant: by_tenant.then_some(group.tenant),
            user: by_user.then_some(group.user),
            agent: by_agent.then_some(group.agent),
            model: by_model.then_some(group.model),
            day: by_day.then(|| convert_to_date(group.day * DAY_MS).to_string()),
            steps: spend.steps,
            tokens: spend.tokens,
            cost: spend.cost.dollars(),
        }
    }
}

impl Engine {
    pub async fn list_usage(
        &self,
        caller: &Caller,
        request: v1::ListUsageRequest,
    ) -> Result<v1::ListUsageResponse> {
        let query = Query::parse(&caller.tenant, &request)?;
        self.aggregate_usage().await?;
        // It keeps one group more than a page, which shows that another page follows.
        let (mut sums, mut range) = (BTreeMap::<Group, Ledger>::new(), query.range.clone());
        'scan: while range.begin < range.end {
            for (key, value) in self.db.read_page(&mut range, SCAN_SIZE).await? {
                let row = query.parse_key(&key)?;
                if let Some(skip_key) = query.find_skip_key(&row) {
                    range = range.with_start(skip_key);
                    continue;
                }
                let group = query.select_group(row);
                if query.last_group.as_ref().is_some_and(|last_group| group <= *last_group) {
                    continue;
                }
                // The scan is in the order of tenant and user, so the earlier groups are complete.
                let is_past_page = |(last_group, _): (&Group, _)| {
                    (&last_group.tenant, &last_group.user) < (&group.tenant, &group.user)
                };
                if sums.len() > MAX_ROWS && sums.last_key_value().is_some_and(is_past_page) {
                    break 'scan;
                }
                let sum = sums.entry(group).or_default();
                *sum = *sum + decode::<Ledger>(&value)?;
                if sums.len() > MAX_ROWS + 1 {
                    sums.pop_last();
                }
            }
        }
        let next_page_token = truncate_to_page(&mut sums, MAX_ROWS);
        let rows = sums.into_iter().map(|(group, spend)| query.build_row(group, spend)).collect();
        Ok(v1::ListUsageResponse { rows, next_page_token })
    }
}
