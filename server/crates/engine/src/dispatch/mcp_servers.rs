//! Decides when the built-in worker first connects to each MCP server.

use std::{sync::Arc, time::Duration};

use runlog_agent::{format_tool_queue, split_queue};
use runlog_common::kv::KeyRange;
use runlog_kernel::state::keys;
use runlog_tool_catalog::{ToolCatalog, ToolStatus};
use tokio::time::sleep;

use crate::Engine;

const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Engine {
    pub fn tool_catalog(&self) -> &Arc<ToolCatalog> {
        &self.definitions.built_in_tools
    }

    /// A server connects to all MCP servers in the background, since any of them may have queued
    /// calls.
    pub fn connect_mcp_servers(self: &Arc<Self>) {
        match self.awaited_roots {
            None => self.tool_catalog().connect_servers(|_| true),
            Some(_) => {
                self.spawn_critical("the MCP connector", self.clone().connect_for_queued_calls())
            }
        }
    }

    /// A process that executes only some runs connects to an MCP server on demand: when a start
    /// resolves an agent that needs it, or when a resumed run has a queued call for it.
    async fn connect_for_queued_calls(self: Arc<Self>) {
        let catalog = self.tool_catalog();
        // `~` sorts after every character of a tool name.
        let [begin, end] = ["", "~"].map(|name| keys::queue_prefix(&format_tool_queue(true, name)));
        while catalog.read().has_idle_server() {
            let range = KeyRange { begin: begin.clone(), end: end.clone() };
            for backlog in self.measure_backlogs(range, None, 1).await.unwrap_or_default() {
                let (.., name) = split_queue(&backlog.queue);
                if catalog.read().get_status(name) == ToolStatus::NotListedYet {
                    catalog.connect_servers(|server| server.may_provide(name));
                }
            }
            sleep(QUEUE_POLL_INTERVAL).await;
        }
    }
}
