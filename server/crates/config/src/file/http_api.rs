//! The configuration key `http`.

use std::collections::BTreeMap;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::yaml::checked;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpConfig {
    /// The origins of the web pages that may call the server, such as `https://app.example.com`.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub allowed_origins: Vec<String>,
    /// Whether the web console is served. The default is true.
    pub console: Option<bool>,
    /// The agents that `/mcp` offers as tools, by name.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub mcp_agents: BTreeMap<String, McpAgentConfig>,
}

/// An agent as an MCP tool.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct McpAgentConfig {
    /// The default is the agent's `description`.
    pub description: Option<String>,
    /// A JSON Schema for the tool's arguments, which are the run's input. The default requires a
    /// string `task`, and allows nothing else.
    #[serde(default, deserialize_with = "checked::deserialize_schema")]
    pub input_schema: Option<Value>,
    /// Whether a call is an MCP task. The default is `optional`.
    #[serde(default)]
    pub task_support: TaskSupport,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TaskSupport {
    /// A call is a task if the client supports tasks.
    #[default]
    Optional,
    /// A client that does not support tasks is refused.
    Required,
    /// Every call waits for the outcome.
    Forbidden,
}

impl HttpConfig {
    pub fn is_console_enabled(&self) -> bool {
        self.console.unwrap_or(true)
    }

    pub(super) fn validate_fields(&self) -> anyhow::Result<()> {
        for origin in &self.allowed_origins {
            let Some(expected) = normalize_origin(origin) else {
                anyhow::bail!(
                    "allowed_origins: {origin:?} is not an origin, such as \"https://app.example.com\""
                );
            };
            ensure!(*origin == expected, "allowed_origins: write {origin:?} as {expected:?}");
        }
        for (name, agent) in &self.mcp_agents {
            ensure!(
                agent.input_schema.as_ref().is_none_or(|schema| schema["type"] == "object"),
                "mcp_agents.{name}.input_schema: `type` must be `object`"
            );
        }
        Ok(())
    }
}

/// Returns the `Origin` header that a browser sends for a page at `url`.
fn normalize_origin(url: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    let host = url.host_str().filter(|host| !host.contains('*'))?;
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{}://{host}{port}", url.scheme()))
}
