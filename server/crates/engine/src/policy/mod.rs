//! The current configured policy, which applies to open runs in addition to their stored
//! definitions.

mod declarations;
mod peers;
mod sweep;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

pub use declarations::Registration;
pub use peers::MAX_SERVERS;
use runlog_agent::{ToolRules, ToolSettings, format_tool_queue, memory_tools, split_queue};
use runlog_common::{bounds::seconds_to_millis, error::Result, names};
use runlog_config::{Config, Delivery, approval::ApprovalRule};
use runlog_kernel::state::{TransactionBuffer, keys};
use runlog_tool_catalog::ToolStatus;

use crate::{Engine, LoadedConfig, run_until_cancelled};

/// How often a server reads other servers' rules, and checks for calls that have no executor.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Policy {
    declarations: Arc<declarations::Declarations>,
    peers: tokio::sync::Mutex<peers::Peers>,
    /// How many exchanges with the peers have started.
    exchange_count: AtomicU64,
}

impl Engine {
    pub(super) fn start_policy_poll(self: &Arc<Self>) {
        let engine = self.clone();
        let poll = async move {
            loop {
                if let Err(error) = engine.poll_policy().await {
                    tracing::debug!(%error, "cannot poll the other servers' policy");
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let drain_token = self.drain_token.clone();
        self.spawn_critical("the policy poll", async move {
            run_until_cancelled(&drain_token, poll).await.map_or((), drop)
        });
    }

    async fn poll_policy(&self) -> Result<()> {
        // In this order, so that the server which queued a call is among the peers.
        let unserved_queues = self.find_unserved_queues().await?;
        if self.exchange_with_peers(true).await? {
            self.reject_queued_calls(unserved_queues).await?;
        }
        Ok(())
    }

    /// Whether the configuration allows `tenant` to use what `queue` serves.
    pub(super) fn is_queue_allowed(&self, tenant: &str, queue: &str) -> bool {
        let config = self.config();
        match split_queue(queue) {
            (_, "tool", name) => config.is_tool_allowed(tenant, name),
            (_, "model", name) => config.is_provider_allowed(tenant, name),
            (_, "validator", name) => config.is_validator_allowed(tenant, name),
            (_, "guard", name) => {
                let mut matching_guards = config.guards.iter().filter(|guard| guard.name == name);
                matching_guards.all(|guard| guard.applies_to_tenant(tenant))
            }
            _ => true,
        }
    }

    /// A configured value takes precedence. Otherwise the strictest rule of the connected workers
    /// applies.
    pub(super) fn get_tool_rules(&self, tenant: &str, settings: &ToolSettings) -> ToolRules {
        let declared_rules = self.policy.declarations.get_strictest_rules(tenant, settings);
        let config = self.config();
        let Some(entry) = config.tools.get(&settings.spec.name) else { return declared_rules };
        let is_at_most_once = declared_rules.at_most_once || entry.command.is_some();
        let approval_rule = entry.requires_approval.as_ref();
        ToolRules {
            requires_approval: approval_rule
                .map_or(declared_rules.requires_approval, ApprovalRule::is_always_required),
            approval_condition: approval_rule.and_then(ApprovalRule::get_condition).cloned(),
            at_most_once: entry
                .delivery
                .map_or(is_at_most_once, |delivery| delivery == Delivery::AtMostOnce),
            approval_expiry_ms: entry.approval_expiry_s.map(seconds_to_millis),
        }
    }

    /// The reason why `tenant` may not call `tool` now, if any.
    pub(super) fn find_tool_denial_reason(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        tool: &str,
    ) -> Option<String> {
        if !self.config().is_tool_allowed(tenant, tool) {
            return Some(format!("the tenant may no longer use the tool {tool:?}"));
        }
        self.find_misspelt_entry(buffer, tenant, tool).map(|(_, message)| message)
    }

    /// Finds a restrictive entry that matches no tool and is probably a misspelling of `tool`.
    /// Returns its name and an error message.
    pub(super) fn find_misspelt_entry(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        tool: &str,
    ) -> Option<(String, String)> {
        let config = self.config();
        let similar_entries = list_similar_entries(&config, tool);
        let entry = similar_entries
            .iter()
            .find(|entry| !self.is_known_tool(&config, buffer, tenant, entry))?;
        let message = format!(
            "tools.{entry} in runlog.yaml matches no tool, and the nearest tool is {tool:?}: \
             correct the name, start the worker that serves {entry:?}, or set \
             `requires_approval` under tools.{tool}"
        );
        Some((entry.clone(), message))
    }

    fn is_known_tool(
        &self,
        config: &Config,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        name: &str,
    ) -> bool {
        let status = self.definitions.built_in_tools.read().get_status(name);
        let is_memory_tool = memory_tools::find_operation(name).is_some();
        if is_memory_tool || matches!(status, ToolStatus::Declared(_) | ToolStatus::Unusable(_)) {
            return true;
        }
        let allowed_tenants = config.tools[name].tenants.iter().flatten().map(String::as_str);
        let queue = format_tool_queue(false, name);
        let mut tenants = [tenant, ""].into_iter().chain(allowed_tenants);
        tenants.any(|tenant| buffer.get_hot_key(&keys::declaration_key(tenant, &queue)).is_some())
    }
}

fn list_similar_entries(config: &LoadedConfig, tool: &str) -> Arc<[String]> {
    if let Some(cached_entries) = config.similar_entries.get(tool) {
        return cached_entries;
    }
    let entries = &config.tools;
    let is_explicit =
        entries.get(tool).is_some_and(|tool_entry| tool_entry.requires_approval.is_some());
    let similar_entries = entries.iter().filter(|(name, entry)| {
        let is_candidate = *name != tool && entry.command.is_none() && entry.is_restrictive();
        is_candidate && !is_explicit && names::find_similar(name, [tool]).is_some()
    });
    let similar_entries: Arc<[String]> = similar_entries.map(|(name, _)| name.clone()).collect();
    config.similar_entries.insert(tool.into(), similar_entries.clone());
    similar_entries
}
