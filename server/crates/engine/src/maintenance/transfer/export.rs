//! Streams a tenant, or every tenant, as CloudEvents.

use std::{collections::BTreeSet, sync::Arc};

use foundationdb_tuple::Element;
use futures::{StreamExt, TryStreamExt, stream};
use quick_cache::sync::Cache;
use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
};
use runlog_config::Scope;
use runlog_kernel::state::{
    keys::{self, RunKey},
    run_record::{CHILD_LISTING, ROOT_LISTING, RunRecord},
};
use runlog_proto::{DEFAULT_TENANT, limits::MAX_INLINE_BYTES, v1};
use serde_json::json;

use super::{
    BEGIN_LINE_TYPE, END_LINE_TYPE,
    snapshot::{ExportChunk, ExportContext, TreeSnapshot},
    spawn_detached, write_line,
};
use crate::{Caller, Engine, ResponseStream};

/// How many trees are read concurrently, to hide the store's latency.
const TREE_CONCURRENCY: usize = 16;
const LISTING_PAGE_SIZE: usize = 2_000;
const DEFINITION_CACHE_SIZE: usize = 32;
const MAX_RUN_IDS: usize = 10_000;
/// A tree that an erasure modifies is read again, provided that none of it has been sent.
const MAX_ATTEMPTS: usize = 3;

/// Splits a chunk into responses of at most `MAX_INLINE_BYTES`.
fn split_into_responses(
    ExportChunk { text, run_count: runs }: ExportChunk,
) -> Vec<v1::ExportRunsResponse> {
    let (mut responses, mut remaining_text) = (Vec::new(), &*text);
    while !remaining_text.is_empty() {
        let part;
        (part, remaining_text) =
            remaining_text.split_at(remaining_text.floor_char_boundary(MAX_INLINE_BYTES));
        let runs = if remaining_text.is_empty() { runs } else { 0 };
        responses.push(v1::ExportRunsResponse { text: part.into(), runs, ..Default::default() });
    }
    responses
}

fn export_trees(
    export: Arc<ExportContext>,
    roots: ResponseStream<RunKey>,
) -> ResponseStream<ExportChunk> {
    let start_export = move |root: RunKey| {
        let export = export.clone();
        spawn_detached(async move {
            let mut attempt_count = 1;
            loop {
                let mut snapshot = TreeSnapshot::new(export.clone(), root.clone());
                match snapshot.read_next_chunk().await {
                    Err(Error::Unavailable(_)) if attempt_count < MAX_ATTEMPTS => {
                        attempt_count += 1
                    }
                    first_chunk => return Ok((first_chunk?, snapshot)),
                }
            }
        })
    };
    let read_next_chunk = |mut snapshot: TreeSnapshot| async move {
        Ok(snapshot.read_next_chunk().await?.map(|chunk| (chunk, snapshot)))
    };
    let started_exports = roots.map_ok(start_export).try_buffered(TREE_CONCURRENCY);
    let chunks = started_exports.map_ok(move |(first_chunk, snapshot)| {
        stream::iter(first_chunk).map(Ok).chain(stream::try_unfold(snapshot, read_next_chunk))
    });
    chunks.try_flatten().boxed()
}

impl Engine {
    pub async fn export_runs(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::ExportRunsRequest,
    ) -> Result<ResponseStream<v1::ExportRunsResponse>> {
        if request.all_tenants && !request.run_ids.is_empty() {
            return Err(Error::invalid("all_tenants", "give either it or `run_ids`"));
        }
        let logs_only = !caller.has_scope(Scope::Admin);
        let definitions = Cache::new(DEFINITION_CACHE_SIZE);
        let export = Arc::new(ExportContext { engine: self.clone(), logs_only, definitions });
        let mut first_response = v1::ExportRunsResponse { logs_only, ..Default::default() };
        let chunks = if request.run_ids.is_empty() {
            let callers = match request.all_tenants {
                true => self.list_tenant_callers(caller).await?,
                false => vec![caller.clone()],
            };
            for caller in &callers {
                let count = self
                    .stream_run_keys(caller)
                    .try_fold(0, |count, _| async move { Ok(count + 1) });
                first_response.expected_runs += count.await?;
            }
            let export_tenant = move |caller: Caller| {
                let engine = &export.engine;
                let resources = engine.export_tenant_resources(&caller, logs_only);
                let resources = resources.map_ok(|text| ExportChunk { text, run_count: 0 });
                resources.chain(export_trees(export.clone(), engine.stream_run_keys(&caller)))
            };
            stream::iter(callers).flat_map(export_tenant).boxed()
        } else {
            let roots = self.find_roots(caller, &request.run_ids).await?;
            export_trees(export, stream::iter(roots).map(Ok).boxed())
        };
        let build_marker = |line_type| {
            let mut text = String::new();
            let result = write_line(&mut text, &caller.tenant, line_type, line_type, &json!({}));
            stream::iter([result.map(|()| ExportChunk { text, run_count: 0 })])
        };
        let chunks = build_marker(BEGIN_LINE_TYPE).chain(chunks).chain(build_marker(END_LINE_TYPE));
        let later_responses =
            chunks.map_ok(|chunk| stream::iter(split_into_responses(chunk)).map(Ok)).try_flatten();
        Ok(stream::iter([Ok(first_response)]).chain(later_responses).boxed())
    }

    async fn find_roots(&self, caller: &Caller, ids: &[String]) -> Result<Vec<RunKey>> {
        if ids.len() > MAX_RUN_IDS {
            let message = format!("{} is over the limit of {MAX_RUN_IDS}", ids.len());
            return Err(Error::invalid("run_ids", message));
        }
        let (mut roots, mut unique_roots) = (Vec::new(), BTreeSet::new());
        for id in ids {
            self.check_run_access(caller, id).await?;
            let run = caller.build_run_key(id)?;
            let record = self.db.run_transaction(|buffer| RunRecord::load(buffer, &run)).await?;
            let root = run.with_id(record.get_root_id(&run).clone());
            roots.extend(unique_roots.insert(root.clone()).then_some(root));
        }
        Ok(roots)
    }

    /// The runs that `caller` can access. The roots among them are ordered newest first.
    fn stream_run_keys(self: &Arc<Self>, caller: &Caller) -> ResponseStream<RunKey> {
        let tenant = &caller.tenant;
        match caller.user.as_deref() {
            Some(user) => self.stream_listing(tenant, ("user", user)),
            None => self
                .stream_listing(tenant, ROOT_LISTING)
                .chain(self.stream_listing(tenant, CHILD_LISTING))
                .boxed(),
        }
    }

    fn stream_listing(
        self: &Arc<Self>,
        tenant: &Arc<str>,
        (facet, value): (&str, &str),
    ) -> ResponseStream<RunKey> {
        let range = KeyRange::from_prefix(&keys::listing_prefix(tenant, facet, value));
        let initial_state = (self.clone(), tenant.clone(), range.clone(), range);
        let pages = stream::try_unfold(
            initial_state,
            |(engine, tenant, full_range, mut remaining_range)| async move {
                if remaining_range.begin >= remaining_range.end {
                    return Ok::<_, Error>(None);
                }
                let mut runs = Vec::new();
                for (key, _) in engine.db.read_page(&mut remaining_range, LISTING_PAGE_SIZE).await?
                {
                    let (_, id): (u64, String) = keys::unpack_suffix(&full_range, &key)?;
                    runs.push(Ok(RunKey::new(tenant.clone(), id)));
                }
                Ok(Some((stream::iter(runs), (engine, tenant, full_range, remaining_range))))
            },
        );
        pages.try_flatten().boxed()
    }

    /// Returns a copy of `caller` for each tenant that has data.
    pub(super) async fn list_tenant_callers(&self, caller: &Caller) -> Result<Vec<Caller>> {
        let mut tenants = BTreeSet::from([DEFAULT_TENANT.to_owned()]);
        for full_range in keys::exported_ranges() {
            let mut remaining_range = full_range.clone();
            while let Some((key, _)) = self.db.read_page(&mut remaining_range, 1).await?.pop() {
                let elements: Vec<Element> = keys::unpack(&key)?;
                let [kind, Element::String(tenant), ..] = elements.as_slice() else {
                    return Err(Error::Corrupt(format!("{elements:?} names no tenant")));
                };
                remaining_range =
                    full_range.clone().with_start(keys::prefix_range((kind, &**tenant)).end);
                tenants.insert(tenant.to_string());
            }
        }
        Ok(tenants
            .into_iter()
            .map(|tenant| Caller { tenant: tenant.into(), ..caller.clone() })
            .collect())
    }
}
