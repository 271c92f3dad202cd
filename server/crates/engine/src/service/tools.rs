//! Lists a tenant's tools.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use runlog_agent::{format_tool_queue, memory_tools, split_queue};
use runlog_common::{error::Result, names};
use runlog_proto::v1;
use runlog_tool_catalog::{CatalogState, ToolStatus};

use super::queues::QUEUE_PAGE_SIZE;
use crate::{Caller, Engine};

/// With a full page of tools, the response stays under the message size limit.
const MAX_PROBLEM_BYTES: usize = 4 << 10;

impl Engine {
    pub async fn list_tools(
        &self,
        caller: &Caller,
        request: v1::ListToolsRequest,
    ) -> Result<v1::ListToolsResponse> {
        let (tenant, page_token) = (&*caller.tenant, request.page_token.as_str());
        names::check_label("page_token", page_token)?;
        let catalog = &self.definitions.built_in_tools;
        if page_token.is_empty() {
            self.run_until_drain(async {
                catalog.refresh_servers().await;
                Ok(())
            })
            .await?;
        }
        let queues =
            self.list_declared_queues(tenant, &format_tool_queue(false, page_token)).await?;
        let worker_tools: BTreeMap<&str, &Bytes> = queues
            .iter()
            .filter_map(|(queue, settings)| match split_queue(queue) {
                (false, "tool", name) => Some((name, settings)),
                _ => None,
            })
            .collect();

        // An entry under `tools` can name another tenant's tool, so only the operator sees those.
        let is_operator = caller.require_all_tenants().is_ok();
        let state = catalog.read();
        let provided_names =
            state.commands.keys().chain(state.list_mcp_names()).map(String::as_str);
        let provided_names =
            BTreeSet::from_iter(provided_names.chain(worker_tools.keys().copied()));
        let config = self.config();
        let entries = config.tools.keys().map(String::as_str).filter(|_| is_operator);
        let mut visible_names = BTreeSet::from_iter(provided_names.iter().copied().chain(entries));
        visible_names.retain(|name| {
            *name > page_token && (is_operator || config.is_tool_allowed(tenant, name))
        });
        let next_page_token =
            visible_names.iter().nth(QUEUE_PAGE_SIZE - 1).copied().unwrap_or_default();

        let mut tools = Vec::new();
        if page_token.is_empty() {
            let servers = list_unlisted_servers(&state);
            tools.extend(servers.filter(|row| {
                is_operator || state.servers[&row.mcp_server].config.is_tenant_allowed(tenant)
            }));
        }
        for name in visible_names.into_iter().take(QUEUE_PAGE_SIZE) {
            let mut tool = self.describe_tool(tenant, name, &state, worker_tools.get(name))?;
            if tool.source.is_empty() {
                let similar_name = names::find_similar(name, provided_names.iter().copied());
                let hint = similar_name.map(|name| format!("; the nearest is {name:?}"));
                tool.problem =
                    format!("this entry under `tools` matches no tool{}", hint.unwrap_or_default());
            } else if !config.is_tool_allowed(tenant, name) {
                tool.problem = format!("`tenants` does not include {tenant:?}");
            }
            tools.push(tool);
        }
        for tool in &mut tools {
            tool.available = tool.problem.is_empty();
            tool.problem = names::truncate_text(&tool.problem, MAX_PROBLEM_BYTES);
        }
        Ok(v1::ListToolsResponse { tools, next_page_token: next_page_token.into() })
    }

    /// The row has no `source` if nothing provides the tool `name`.
    fn describe_tool(
        &self,
        tenant: &str,
        name: &str,
        state: &CatalogState,
        worker_settings: Option<&&Bytes>,
    ) -> Result<v1::ToolInfo> {
        let mut tool = v1::ToolInfo { name: name.into(), ..Default::default() };
        let server_name = state.find_mcp_tool(name).map(|(server_name, _)| server_name);
        let (source, problem) = match (state.get_status(name), worker_settings) {
            (ToolStatus::Declared(settings), _) => {
                tool.policy = Some(self.build_tool_policy(name, &settings)?);
                match server_name {
                    Some(server_name) => ("mcp", state.servers[server_name].error.clone()),
                    None => ("command", None),
                }
            }
            (_, Some(settings)) => {
                tool.policy = Some(self.build_tool_policy(name, settings)?);
                let is_served = self.workers.is_served(&format_tool_queue(false, name), tenant);
                ("worker", (!is_served).then(|| "no worker is connected to this server".into()))
            }
            (ToolStatus::Unusable(reason), None) => ("mcp", Some(reason)),
            _ if memory_tools::find_operation(name).is_some() => ("memory", None),
            _ => ("", None),
        };
        if source == "mcp" {
            tool.mcp_server = server_name.unwrap_or_default().into();
        }
        Ok(v1::ToolInfo { source: source.into(), problem: problem.unwrap_or_default(), ..tool })
    }
}

/// One row for each MCP server that has failed and whose tool names are unknown.
fn list_unlisted_servers(state: &CatalogState) -> impl Iterator<Item = v1::ToolInfo> {
    let unlisted_servers = state.servers.iter().filter(|(_, server)| server.listing.is_none());
    unlisted_servers.filter_map(|(name, server)| {
        Some(v1::ToolInfo {
            name: format!("{}*", server.config.prefix),
            source: "mcp".into(),
            mcp_server: name.clone(),
            problem: server.error.clone()?,
            ..Default::default()
        })
    })
}
