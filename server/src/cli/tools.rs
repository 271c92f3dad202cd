//! `runlog tools`.

use anyhow::Result;
use futures::StreamExt;
use runlog_sdk::{Client, v1};
use serde::Serialize;

use super::output::{Output, Row, to_optional};

#[derive(Serialize)]
struct ToolRow {
    name: String,
    source: Option<String>,
    mcp_server: Option<String>,
    policy: Option<PolicyRow>,
    available: bool,
    problem: Option<String>,
}

#[derive(Serialize)]
struct PolicyRow {
    description: String,
    delivery: &'static str,
    requires_approval: bool,
    approval_condition: Option<String>,
    sequential: bool,
    timeout_s: f64,
}

impl From<v1::ToolInfo> for ToolRow {
    fn from(tool: v1::ToolInfo) -> Self {
        Self {
            name: tool.name,
            source: to_optional(tool.source),
            mcp_server: to_optional(tool.mcp_server),
            policy: tool.policy.map(|policy| PolicyRow {
                description: policy.description,
                delivery: if policy.at_least_once { "at_least_once" } else { "at_most_once" },
                requires_approval: policy.requires_approval,
                approval_condition: to_optional(policy.approval_condition),
                sequential: policy.sequential,
                timeout_s: policy.timeout_ms as f64 / 1000.0,
            }),
            available: tool.available,
            problem: to_optional(tool.problem),
        }
    }
}

impl Row for ToolRow {
    const HEADER: &[&str] = &["TOOL", "SOURCE", "POLICY", "STATUS"];

    fn format_cells(&self) -> Vec<String> {
        let source = match &self.mcp_server {
            Some(server) => format!("mcp.{server}"),
            None => self.source.clone().unwrap_or_else(|| "-".into()),
        };
        let policy = self.policy.as_ref().map_or("-".into(), |policy| {
            let condition = policy.approval_condition.as_ref();
            let approval = condition.map_or("requires_approval".into(), |condition| {
                format!("requires_approval if {condition}")
            });
            let flags = [
                (policy.requires_approval || condition.is_some(), &*approval),
                (policy.sequential, "sequential"),
            ];
            let flags = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag));
            Vec::from_iter([policy.delivery].into_iter().chain(flags)).join(", ")
        });
        let status = self.problem.clone().unwrap_or_else(|| "available".into());
        vec![self.name.clone(), source, policy, status]
    }
}

pub async fn list_tools(client: &Client, output: &mut Output) -> Result<()> {
    output.write_rows(client.tools().map(|tool| Ok(ToolRow::from(tool?)))).await
}
