//! RPCs that list a tenant's workers and queues, with their backlogs.

use std::collections::BTreeMap;

use bytes::Bytes;
use runlog_agent::{ToolSettings, format_group_queue, format_tool_queue, split_queue};
use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_kernel::state::{group::Group, keys};
use runlog_proto::v1;
use runlog_tool_catalog::ToolStatus;

use crate::{Caller, Engine};

pub(crate) const QUEUE_PAGE_SIZE: usize = 200;
/// A worker may serve 1,000 queues, and a page must fit in one message.
const WORKER_PAGE_SIZE: usize = 25;
const MAX_REPORTED_DEPTH: usize = 1_000;
const MAX_DESCRIPTION_BYTES: usize = 500;

impl Engine {
    pub async fn list_workers(
        &self,
        caller: &Caller,
        request: v1::ListWorkersRequest,
    ) -> Result<v1::ListWorkersResponse> {
        let tenant_workers = self.list_tenant_workers(&caller.tenant).await?;
        let mut connected_workers = tenant_workers.by_id.into_iter();
        let page = connected_workers
            .by_ref()
            .filter(|(id, _)| *id > request.page_token)
            .take(WORKER_PAGE_SIZE);
        let (mut workers, mut last_id) = (Vec::new(), None);
        for (id, mut worker) in page {
            worker.queues.retain(|queue| self.is_queue_allowed(&caller.tenant, queue));
            for queue in &mut worker.queues {
                let (built_in, kind, name) = split_queue(queue);
                worker.built_in |= built_in;
                *queue = format!("{kind}/{name}");
            }
            workers.push(worker);
            last_id = Some(id);
        }
        let next_page_token =
            last_id.filter(|_| connected_workers.next().is_some()).unwrap_or_default();
        Ok(v1::ListWorkersResponse { workers, next_page_token, partial: tenant_workers.is_partial })
    }

    pub async fn list_queues(
        &self,
        caller: &Caller,
        request: v1::ListQueuesRequest,
    ) -> Result<v1::ListQueuesResponse> {
        let (tenant, page_token) = (&*caller.tenant, &request.page_token);
        names::check_label("page_token", page_token)?;
        let declarations = self.list_declared_queues(tenant, page_token).await?;
        let mut queues: BTreeMap<_, _> =
            declarations.keys().map(|queue| (queue.clone(), v1::Queue::default())).collect();
        let workers = self.list_tenant_workers(tenant).await?.by_id.into_values();
        for queue in workers.flat_map(|worker| worker.queues) {
            queues.entry(queue).or_default().workers += 1;
        }
        queues.retain(|queue, _| queue > page_token && self.is_queue_allowed(tenant, queue));
        let get_queue_end_key = |queue: &str| KeyRange::from_prefix(&keys::queue_prefix(queue)).end;
        let mut page_range = keys::queues_range().with_start(get_queue_end_key(page_token));
        if let Some(last_queue) = queues.keys().nth(QUEUE_PAGE_SIZE - 1) {
            page_range.end = get_queue_end_key(last_queue);
        }
        for backlog in self.measure_backlogs(page_range, Some(tenant), MAX_REPORTED_DEPTH).await? {
            let queue = queues.entry(backlog.queue).or_default();
            queue.waiting = backlog.depth.min(MAX_REPORTED_DEPTH) as u64;
            queue.oldest_wait_ms = backlog.age.as_millis() as u64;
        }
        let page = Vec::from_iter(queues.into_iter().take(QUEUE_PAGE_SIZE));
        let next_page_token =
            page.get(QUEUE_PAGE_SIZE - 1).map(|(id, _)| id.clone()).unwrap_or_default();
        let queues = page.into_iter().map(|(id, counts)| {
            let (built_in, kind, name) = split_queue(&id);
            let tool = declarations.get(&id).filter(|_| kind == "tool");
            let tool =
                tool.map(|declaration| self.build_tool_policy(name, declaration)).transpose()?;
            Ok(v1::Queue { kind: kind.into(), name: name.into(), built_in, tool, ..counts })
        });
        Ok(v1::ListQueuesResponse { queues: queues.collect::<Result<_>>()?, next_page_token })
    }

    /// The queues declared for `tenant`, including at least one page of those after `page_token`.
    pub(crate) async fn list_declared_queues(
        &self,
        tenant: &str,
        page_token: &str,
    ) -> Result<BTreeMap<String, Bytes>> {
        let mut declarations = BTreeMap::new();
        // The tenant's own declaration replaces the pool's.
        for owner in ["", tenant] {
            let mut range = KeyRange::from_prefix(&keys::declarations_prefix(owner))
                .with_start_after(&keys::declaration_key(owner, page_token));
            let mut allowed_count = 0;
            while allowed_count < QUEUE_PAGE_SIZE && range.begin < range.end {
                for (key, declaration) in self.db.read_page(&mut range, QUEUE_PAGE_SIZE).await? {
                    let queue: String = keys::unpack_suffix(&range, &key)?;
                    allowed_count += usize::from(self.is_queue_allowed(tenant, &queue));
                    declarations.insert(queue, declaration);
                }
            }
        }
        let groups = self.db.run_transaction(|buffer| Group::load_all(buffer, tenant)).await?;
        let groups = groups.iter().filter(|group| !group.is_subscription());
        declarations.extend(groups.map(|group| (format_group_queue(&group.name), Bytes::new())));
        let catalog = self.definitions.built_in_tools.read();
        for name in catalog.commands.keys().chain(catalog.list_mcp_names()) {
            if let ToolStatus::Declared(settings) = catalog.get_status(name) {
                declarations.insert(format_tool_queue(true, name), settings);
            }
        }
        Ok(declarations)
    }

    pub(crate) fn build_tool_policy(
        &self,
        name: &str,
        declaration: &[u8],
    ) -> Result<v1::ToolPolicy> {
        let settings: ToolSettings = serde_json::from_slice(declaration)
            .map_err(|error| Error::Corrupt(format!("tool {name}: {error}")))?;
        let settings = settings.with_overrides(self.config().tools.get(name));
        Ok(v1::ToolPolicy {
            description: names::truncate_text(&settings.spec.description, MAX_DESCRIPTION_BYTES),
            at_least_once: settings.at_least_once,
            requires_approval: settings.requires_approval,
            timeout_ms: settings.timeout_ms,
            sequential: settings.sequential,
            approval_condition: settings.approval_condition,
        })
    }
}
