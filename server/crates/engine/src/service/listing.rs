//! Paged lists of runs and tenants.

use std::{ops::Range, sync::Arc};

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use runlog_common::{
    Millis,
    error::{Error, Result},
    kv::{Key, KeyRange, Row},
    names,
};
use runlog_kernel::state::{
    keys::{self, RunKey},
    run_record::{CHILD_LISTING, PAUSED, PAUSED_BY_BUDGET, ROOT_LISTING, RUNNING, RunRecord},
};
use runlog_proto::{
    catalog::{Labels, OutcomeKind},
    v1,
};
use serde::{Deserialize, Serialize};

use super::runs::build_run_message;
use crate::{Caller, Engine};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 500;
const TENANT_PAGE_SIZE: usize = 100;

/// The part of `range` after the page that returned `token`.
pub fn apply_page_token(range: KeyRange, token: &str) -> Result<KeyRange> {
    if token.is_empty() {
        return Ok(range);
    }
    let key = BASE64_URL_SAFE_NO_PAD
        .decode(token)
        .ok()
        .filter(|key| key.len() < 2048 && range.contains(key));
    Ok(range.with_start_after(
        &key.ok_or_else(|| Error::invalid("page_token", "not a token that this list returned"))?,
    ))
}

/// The token for the page after `rows`, or an empty string if there are fewer than `limit` rows.
pub fn build_next_page_token(rows: &[Row], limit: usize) -> String {
    rows.get(limit - 1).map(|(key, _)| BASE64_URL_SAFE_NO_PAD.encode(key)).unwrap_or_default()
}

/// The runs in some listings, each of which is a facet and a value.
#[derive(Clone, Copy)]
pub(crate) enum Listings<'a> {
    /// Each page reads the listing that is sparsest at that position, so combining a rare value
    /// with common ones does not slow the search. The caller discards the runs that are not in all.
    Intersection(&'a [(&'a str, &'a str)]),
    /// No run may be in two of them.
    Union(&'a [(&'a str, &'a str)]),
}

/// A validated `v1::RunFilter`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunFilter {
    pub status: String,
    pub agent: String,
    pub user: String,
    pub since: Option<Millis>,
    pub until: Option<Millis>,
    pub labels: Labels,
    pub error_type: String,
    pub roots_only: bool,
}

fn convert_to_millis(time: prost_types::Timestamp) -> Millis {
    time.seconds.saturating_mul(1000).saturating_add((time.nanos / 1_000_000).into()).max(0)
        as Millis
}

impl RunFilter {
    pub fn parse(filter: v1::RunFilter) -> Result<Self> {
        let v1::RunFilter { status, agent, user, since, until, labels, error_type, roots_only } =
            filter;
        if !["", RUNNING, PAUSED, PAUSED_BY_BUDGET].contains(&status.as_str()) {
            status.parse::<OutcomeKind>().map_err(|error| {
                let open_statuses = format!("`{RUNNING}`, `{PAUSED}` or `{PAUSED_BY_BUDGET}`");
                Error::invalid("status", format_args!("{error}, {open_statuses}"))
            })?;
        }
        for (field, value) in [("agent", &agent), ("user", &user), ("error_type", &error_type)] {
            names::check_label(field, value)?;
        }
        names::check_run_labels(&labels)?;
        let (since, until) = (since.map(convert_to_millis), until.map(convert_to_millis));
        Ok(Self { status, agent, user, since, until, labels, error_type, roots_only })
    }

    /// The listings that a matching run is in.
    fn list_facets(&self) -> Vec<(&'static str, String)> {
        let facets = [
            ("user", &self.user),
            ("status", &self.status),
            ("agent", &self.agent),
            ("error", &self.error_type),
        ];
        let facets = facets.into_iter().filter(|(_, value)| !value.is_empty());
        let facets = facets.map(|(facet, value)| (facet, value.clone()));
        facets.chain(RunRecord::list_label_facets(&self.labels)).collect()
    }

    fn get_start_times(&self) -> Range<Millis> {
        self.since.unwrap_or(0)..self.until.unwrap_or(Millis::MAX)
    }

    pub fn matches(&self, record: &RunRecord) -> bool {
        let run_facets = record.list_facets();
        (!self.roots_only || record.ancestors.is_empty())
            && self.get_start_times().contains(&record.started_at)
            && self.list_facets().iter().all(|facet| run_facets.contains(facet))
    }
}

impl Engine {
    pub async fn list_runs(
        &self,
        caller: &Caller,
        request: v1::ListRunsRequest,
    ) -> Result<v1::ListRunsResponse> {
        let filter = RunFilter::parse(v1::RunFilter {
            status: request.status,
            agent: request.agent,
            user: request.user,
            since: request.since,
            until: request.until,
            labels: request.labels,
            error_type: request.error_type,
            roots_only: request.roots_only,
        })?;
        let page = self.list_matching_runs(
            &caller.tenant,
            &filter,
            (request.page_size, &request.page_token),
            |key, record| Some(build_run_message(key, record)),
        );
        let (runs, next_page_token) = page.await?;
        Ok(v1::ListRunsResponse { runs, next_page_token })
    }

    /// Returns one page of the runs that match `filter`, filtered and mapped by `map_run`, and the
    /// next page token.
    pub(crate) async fn list_matching_runs<T: Send>(
        &self,
        tenant: &Arc<str>,
        filter: &RunFilter,
        page: (u32, &str),
        map_run: impl Fn(&RunKey, &RunRecord) -> Option<T> + Sync,
    ) -> Result<(Vec<T>, String)> {
        let facets = filter.list_facets();
        let mut facets = Vec::from_iter(facets.iter().map(|(facet, value)| (*facet, &**value)));
        facets.extend(filter.roots_only.then_some(ROOT_LISTING));
        let listings = match facets.is_empty() {
            true => Listings::Union(&[ROOT_LISTING, CHILD_LISTING]),
            false => Listings::Intersection(&facets),
        };
        let map_matching_run = |key: &RunKey, record: &RunRecord| {
            filter.matches(record).then(|| map_run(key, record)).flatten()
        };
        self.list_runs_by_facets(tenant, listings, filter.get_start_times(), page, map_matching_run)
            .await
    }

    /// Returns one page of the runs in `listings`, filtered and mapped by `map_run`, and the next
    /// page token.
    pub(crate) async fn list_runs_by_facets<T: Send>(
        &self,
        tenant: &Arc<str>,
        listings: Listings<'_>,
        start_times: Range<Millis>,
        (page_size, page_token): (u32, &str),
        map_run: impl Fn(&RunKey, &RunRecord) -> Option<T> + Sync,
    ) -> Result<(Vec<T>, String)> {
        let (Listings::Intersection(facets) | Listings::Union(facets)) = listings;
        let build_prefix =
            |(facet, value): &(&str, &str)| keys::listing_prefix(tenant, facet, value);
        let prefixes: Vec<_> = facets.iter().map(build_prefix).collect();
        // All indexes have the same order, so positions are represented as keys of the first index.
        let (first_prefix, full_range) = (&prefixes[0], KeyRange::from_prefix(&prefixes[0]));
        let replace_prefix = |key: &Key, old_prefix: &Key, new_prefix: &Key| {
            Key::from([&new_prefix[..], &key[old_prefix.len()..]].concat())
        };
        let mut range = apply_page_token(full_range.clone(), page_token)?;
        // The newest run is first, so the end of `start_times` bounds the beginning of `range`.
        let [begin, end] = [start_times.end, start_times.start]
            .map(|time| KeyRange::from_prefix(&keys::extend(first_prefix, u64::MAX - time)).end);
        range.begin = range.begin.max(begin);
        range.end = end.max(range.begin.clone());
        let limit =
            if page_size == 0 { DEFAULT_PAGE_SIZE } else { MAX_PAGE_SIZE.min(page_size as usize) };
        let transaction = self.db.run_transaction(|buffer| {
            let pages = prefixes.iter().map(|prefix| {
                let [begin, end] =
                    [&range.begin, &range.end].map(|key| replace_prefix(key, first_prefix, prefix));
                let rows = buffer.scan(&KeyRange { begin, end }, limit).into_iter();
                Vec::from_iter(
                    rows.map(|(key, value)| (replace_prefix(&key, prefix, first_prefix), value)),
                )
            });
            let rows = match listings {
                Listings::Intersection(_) => pages
                    .max_by_key(|rows| range.get_scanned_range(rows, limit).end)
                    .unwrap_or_default(),
                Listings::Union(_) => {
                    let mut rows = Vec::from_iter(pages.flatten());
                    rows.sort();
                    rows.truncate(limit);
                    rows
                }
            };
            let mut items = Vec::new();
            for (key, _) in &rows {
                let (_, id): (u64, String) = keys::unpack_suffix(&full_range, key)?;
                let key = RunKey::new(tenant.clone(), id);
                items.extend(
                    RunRecord::find(buffer, &key)?.and_then(|record| map_run(&key, &record)),
                );
            }
            Ok((items, build_next_page_token(&rows, limit)))
        });
        transaction.await
    }

    pub async fn list_tenants(
        &self,
        _: &Caller,
        request: v1::ListTenantsRequest,
    ) -> Result<v1::ListTenantsResponse> {
        names::check_label("page_token", &request.page_token)?;
        let tenants = self.list_tenants_with_runs(&request.page_token, TENANT_PAGE_SIZE).await?;
        let next_page_token = tenants.get(TENANT_PAGE_SIZE - 1).cloned().unwrap_or_default();
        Ok(v1::ListTenantsResponse { tenants, next_page_token })
    }

    /// The first `limit` tenants after `previous_tenant` that have a run.
    pub(crate) async fn list_tenants_with_runs(
        &self,
        previous_tenant: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        let (prefix, mut tenants) = (keys::runs_prefix(), Vec::<String>::new());
        while tenants.len() < limit {
            let last_tenant = tenants.last().map_or(previous_tenant, String::as_str);
            let start_key = KeyRange::from_prefix(&keys::extend(&prefix, last_tenant)).end;
            let mut range = KeyRange::from_prefix(&prefix).with_start(start_key);
            let Some((key, _)) = self.db.read_page(&mut range, 1).await?.pop() else { break };
            tenants.push(RunKey::from_store_key(&key)?.tenant.to_string());
        }
        Ok(tenants)
    }
}
