//! The rules that connected workers have declared for their tools. The strictest applies.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use parking_lot::RwLock;
use runlog_agent::{ToolRules, ToolSettings, format_tool_queue};
use runlog_common::error::Result;
use runlog_proto::v1;
use serde::{Deserialize, Serialize};

use crate::{Caller, Engine};

/// How many connections have declared each rule.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RuleCounts {
    requires_approval: u32,
    at_most_once: u32,
}

/// By tenant, which is empty for the shared pool, and then by queue. An approval condition has an
/// entry of its own, under [`format_condition_key`].
pub type RuleTable = BTreeMap<String, BTreeMap<String, RuleCounts>>;

#[derive(Default)]
pub struct Declarations {
    pub local_rules: RwLock<RuleTable>,
    /// The rules of the other servers.
    pub remote_rules: RwLock<Vec<Arc<RuleTable>>>,
}

/// Keeps one connection's declarations in force until it is dropped.
pub struct Registration {
    declarations: Arc<Declarations>,
    tenant: String,
    tools: Vec<(String, RuleCounts)>,
}

/// No queue's name has a `?`.
fn format_condition_key(queue: &str, condition: &str) -> String {
    format!("{queue}?{condition}")
}

/// Whether `rules` have an approval condition for the tool that is not the one in `settings`.
fn has_other_condition(rules: &BTreeMap<String, RuleCounts>, settings: &ToolSettings) -> bool {
    let later_keys = rules.range::<str, _>((Excluded(&*settings.queue), Unbounded));
    later_keys
        .map_while(|(key, _)| key.strip_prefix(&settings.queue))
        .filter_map(|suffix| suffix.strip_prefix('?'))
        .any(|condition| condition != settings.approval_condition)
}

impl Declarations {
    /// Two conditions cannot be compared, so a run whose condition has been replaced needs approval
    /// for every call.
    pub fn get_strictest_rules(&self, tenant: &str, settings: &ToolSettings) -> ToolRules {
        let (local_rules, remote_rules) = (self.local_rules.read(), self.remote_rules.read());
        let tables = remote_rules.iter().map(|table| &**table).chain([&*local_rules]);
        let mut strictest = ToolRules::default();
        for rules in tables.flat_map(|table| [tenant, ""].map(|name| table.get(name))).flatten() {
            let counts = rules.get(&settings.queue).copied().unwrap_or_default();
            strictest.requires_approval |=
                counts.requires_approval > 0 || has_other_condition(rules, settings);
            strictest.at_most_once |= counts.at_most_once > 0;
        }
        strictest
    }
}

impl Registration {
    fn update_counts(&self, combine: fn(u32, u32) -> u32) {
        let mut table = self.declarations.local_rules.write();
        let queues = table.entry(self.tenant.clone()).or_default();
        for (queue, declared_counts) in &self.tools {
            let counts = queues.entry(queue.clone()).or_default();
            counts.requires_approval =
                combine(counts.requires_approval, declared_counts.requires_approval);
            counts.at_most_once = combine(counts.at_most_once, declared_counts.at_most_once);
        }
        queues.retain(|_, counts| *counts != RuleCounts::default());
        if queues.is_empty() {
            table.remove(&self.tenant);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.update_counts(u32::saturating_sub);
    }
}

impl Engine {
    /// Returns once the worker's rules are published, and those of the other servers have been
    /// read.
    pub(crate) async fn register_tool_rules(
        &self,
        caller: &Caller,
        tools: &[v1::ToolDeclaration],
    ) -> Result<Registration> {
        // Built-in tools get their rules from the configuration.
        let tools = if caller.is_built_in { &[] } else { tools };
        let build_rule_counts = |tool: &v1::ToolDeclaration| {
            let counts = RuleCounts {
                requires_approval: tool.requires_approval.into(),
                at_most_once: (tool.delivery() != v1::Delivery::AtLeastOnce).into(),
            };
            (format_tool_queue(false, &tool.name), counts)
        };
        let conditional_tools = tools.iter().filter(|tool| !tool.approval_condition.is_empty());
        let conditions = conditional_tools.map(|tool| {
            let queue = format_tool_queue(false, &tool.name);
            let counts = RuleCounts { requires_approval: 1, at_most_once: 0 };
            (format_condition_key(&queue, &tool.approval_condition), counts)
        });
        let registration = Registration {
            declarations: self.policy.declarations.clone(),
            tenant: if caller.serves_all_tenants() { "" } else { &caller.tenant }.into(),
            tools: tools.iter().map(build_rule_counts).chain(conditions).collect(),
        };
        registration.update_counts(u32::saturating_add);
        if !tools.is_empty() {
            self.exchange_with_peers(false).await?;
        }
        Ok(registration)
    }
}
