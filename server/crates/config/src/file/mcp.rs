//! The configuration key `mcp`.

use std::collections::BTreeMap;

use anyhow::ensure;
use runlog_common::names;
use schemars::JsonSchema;
use serde::Deserialize;

use super::auth;
use crate::yaml::checked;

/// An MCP server, with either `command` or `url`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct McpConfig {
    /// A program that serves MCP over stdio, and its arguments.
    #[serde(deserialize_with = "checked::deserialize_command")]
    pub command: Option<Vec<String>>,
    /// Environment variables to set for the command.
    #[serde(deserialize_with = "checked::deserialize_env")]
    pub env: BTreeMap<String, String>,
    /// The server's environment variables that the command inherits.
    #[serde(deserialize_with = "checked::deserialize_variables")]
    pub pass_env: Vec<String>,
    /// A streamable HTTP endpoint.
    #[serde(deserialize_with = "checked::deserialize_url")]
    pub url: Option<String>,
    /// The environment variable that contains a bearer token for `url`.
    #[serde(deserialize_with = "checked::deserialize_variable")]
    pub api_key_env: Option<String>,
    #[serde(deserialize_with = "checked::deserialize_headers")]
    pub headers: BTreeMap<String, String>,
    /// Headers with secret values, each mapped to the environment variable that contains its value.
    #[serde(deserialize_with = "checked::deserialize_headers_env")]
    pub headers_env: BTreeMap<String, String>,
    /// Gets bearer tokens for `url` with the OAuth client credentials grant.
    pub oauth: Option<OAuthConfig>,
    /// A prefix for the name of each of its tools.
    pub prefix: String,
    /// Serves only these tools. The names are the MCP server's, without `prefix`.
    pub only: Option<Vec<String>>,
    /// The only tenants that may use the tools in `only`.
    pub tenants: Option<Vec<String>>,
    /// The timeout for the MCP server to start and list its tools.
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub startup_timeout_s: Option<f64>,
    /// The maximum number of concurrent calls to each of its tools, per runlog server.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub concurrency: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuthConfig {
    /// The authorization server's issuer identifier. No other server is sent the secret.
    pub issuer: String,
    pub client_id: String,
    /// The environment variable that contains the client secret.
    #[serde(deserialize_with = "checked::deserialize_required_variable")]
    pub client_secret_env: String,
    #[serde(default)]
    pub scopes: Vec<String>,
}

impl McpConfig {
    /// The name by which agents call the server's tool `remote_name`.
    pub fn get_local_name(&self, remote_name: &str) -> String {
        let is_invalid = |c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c);
        self.prefix.clone() + &remote_name.replace(is_invalid, "_")
    }

    /// Whether `only` allows the server's tool `remote_name`.
    pub fn is_tool_selected(&self, remote_name: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only.iter().any(|name| name == remote_name))
    }

    /// Whether `prefix` and `only` allow the server to provide a tool named `local_name`.
    pub fn may_provide(&self, local_name: &str) -> bool {
        match &self.only {
            Some(only) => only.iter().any(|name| self.get_local_name(name) == local_name),
            None => local_name.starts_with(&self.prefix),
        }
    }

    pub fn is_tenant_allowed(&self, tenant: &str) -> bool {
        auth::is_tenant_allowed(&self.tenants, tenant)
    }

    pub(super) fn validate_fields(&self) -> anyhow::Result<()> {
        ensure!(self.command.is_some() != self.url.is_some(), "give either `command` or `url`");
        ensure!(
            self.command.is_some() || self.env.is_empty() && self.pass_env.is_empty(),
            "`env` and `pass_env` need a `command`"
        );
        ensure!(self.tenants.is_none() || self.only.is_some(), "`tenants` needs `only`");
        let has_no_headers = self.headers.is_empty() && self.headers_env.is_empty();
        ensure!(
            self.url.is_some() || self.api_key_env.is_none() && has_no_headers,
            "`api_key_env`, `headers` and `headers_env` need a `url`"
        );
        if !self.prefix.is_empty() {
            names::check_name("prefix", &self.prefix)?;
        }
        if let Some(oauth) = &self.oauth {
            ensure!(self.url.is_some(), "`oauth` needs a `url`");
            ensure!(self.api_key_env.is_none(), "give either `oauth` or `api_key_env`");
            ensure!(url::Url::parse(&oauth.issuer).is_ok(), "`oauth.issuer` must be a URL");
        }
        Ok(())
    }
}
