//! The configuration file, `runlog.yaml`: all settings that start a process, connect to a host or
//! contain a secret.

mod auth;
mod http_api;
mod limits;
mod mcp;
mod memory;
mod providers;
mod retention;
mod schedules;
mod tenants;
#[cfg(test)]
mod tests;
mod tools;
mod validators;
mod webhooks;

use std::{
    collections::BTreeMap,
    env, fs,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, ensure};
pub use auth::{ANY_TENANT, API_KEY_PREFIX, AuthConfig, JwtConfig, KeyConfig, Scope, TlsConfig};
pub use http_api::{HttpConfig, McpAgentConfig, TaskSupport};
pub use limits::{Limits, LimitsConfig, SpendLimits};
pub use mcp::{McpConfig, OAuthConfig};
pub use memory::{MemoryConfig, MemoryStoreKind};
pub use providers::{
    Api, ContextConfig, ModelConfig, NO_PRICE_CATALOG, OutputLimitParam, PriceTierConfig,
    ProviderConfig,
};
pub use retention::{RetentionPolicy, get_retention_period};
use runlog_proto::ids;
pub use schedules::{Overlap, ScheduleConfig};
use schemars::JsonSchema;
use serde::Deserialize;
pub use tenants::TenantReference;
pub use tools::{Delivery, ToolConfig};
pub use validators::{ValidatorConfig, ValidatorInput};
pub use webhooks::{WEBHOOK_GROUP_PREFIX, WebhookConfig, format_webhook_group};

use crate::{
    guards,
    redaction::Redactor,
    yaml::{self, checked},
};
pub use crate::{
    guards::{AllowlistConfig, GuardConfig, JudgeConfig, OnError},
    redaction::RedactionConfig,
};

const DEFAULT_FILE: &str = "runlog.yaml";

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Model providers. `openai`, `anthropic`, `gemini` and `openrouter` are built in.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub providers: BTreeMap<String, ProviderConfig>,
    /// MCP servers, whose tools agents can call.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub mcp: BTreeMap<String, McpConfig>,
    /// Commands, and policy for the tools of workers and MCP servers.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub tools: BTreeMap<String, ToolConfig>,
    /// Validators for the candidates of `generate_test_repair`.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub validators: BTreeMap<String, ValidatorConfig>,
    /// Checks on the input and output of models and tools, applied in order.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub guards: Vec<GuardConfig>,
    /// Removes secrets from all data before it is stored.
    #[serde(default, deserialize_with = "checked::deserialize_present")]
    pub redaction: Option<RedactionConfig>,
    /// The long-term memory store.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub memory: MemoryConfig,
    /// Agent files, for every tenant.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub agents: Vec<PathBuf>,
    /// Runs that start at given times.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub schedules: BTreeMap<String, ScheduleConfig>,
    /// URLs that receive events.
    #[serde(default, deserialize_with = "checked::deserialize_named_map")]
    pub webhooks: BTreeMap<String, WebhookConfig>,
    /// Authentication. Without it, the server accepts any caller and listens only on loopback.
    #[serde(default, deserialize_with = "checked::deserialize_present")]
    pub auth: Option<AuthConfig>,
    pub tls: Option<TlsConfig>,
    /// The HTTP API, the console and the MCP endpoint.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub http: HttpConfig,
    /// When ended runs are erased. Without a policy, they are kept indefinitely.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub retention: Vec<RetentionPolicy>,
    /// Usage limits for each tenant.
    #[serde(default, deserialize_with = "checked::deserialize_or_default")]
    pub limits: LimitsConfig,
    /// The directory of the configuration file, and the working directory of its commands.
    #[serde(skip)]
    pub directory: PathBuf,
    #[serde(skip)]
    pub tenant_references: Vec<TenantReference>,
    /// A hash of the file's settings. `None` without a file.
    #[serde(skip)]
    pub digest: Option<String>,
}

/// Whether the setting `key` may be null, which is true if omitting it removes no restriction.
/// `depth` is 0 for a top-level section.
fn is_nullable(key: &str, depth: usize) -> bool {
    match depth {
        0 => !["guards", "limits", "retention", "tls"].contains(&key),
        _ => {
            key.ends_with("_env")
                || ["base_url", "description", "env", "headers", "models", "params", "version"]
                    .contains(&key)
        }
    }
}

/// Reads a secret from the environment variable `variable`. If that is unset or empty, reads the
/// file that `{variable}_FILE` names, whose content can change while the server runs.
pub fn read_secret(variable: &str) -> anyhow::Result<String> {
    // A value that was read from a file often ends in a newline.
    let mut secret = env::var(variable).unwrap_or_default().trim().to_owned();
    if secret.is_empty()
        && let Some(path) = env::var_os(format!("{variable}_FILE"))
    {
        let text = fs::read_to_string(&path);
        let text = text.with_context(|| format!("{variable}_FILE: {}", path.display()))?;
        secret = text.trim().to_owned();
        ensure!(!secret.is_empty(), "{variable}_FILE: {} is empty", path.display());
    }
    ensure!(!secret.is_empty(), "{variable} is not set in the server's environment");
    Ok(secret)
}

impl Default for Config {
    fn default() -> Self {
        let mut config: Self = yaml::parse("{}").expect("every key has a default");
        config.normalize_and_validate(".".into()).expect("the built-in providers are valid");
        config
    }
}

impl Config {
    /// Without a path, reads `./runlog.yaml` if it exists.
    pub fn load(path: Option<&Path>) -> anyhow::Result<Self> {
        let default_path = Path::new(DEFAULT_FILE);
        let Some(path) = path.or(default_path.exists().then_some(default_path)) else {
            return Ok(Self::default());
        };
        let read_config = || {
            let text = fs::read_to_string(path)?;
            Self::parse(&text, path::absolute(path)?.parent().context("not a file")?)
        };
        read_config().with_context(|| path.display().to_string())
    }

    /// Relative paths and commands resolve against `directory`.
    pub fn parse(text: &str, directory: &Path) -> anyhow::Result<Self> {
        // Report errors from the typed parse first, since its messages are more specific.
        let document =
            yaml::parse::<Option<serde_json::Value>>(text).map(Option::unwrap_or_default);
        if let Ok(document) = &document {
            yaml::check_nulls(document, is_nullable).map_err(anyhow::Error::msg)?;
        }
        let parsed_config: Option<Self> = yaml::parse(text).map_err(anyhow::Error::msg)?;
        let mut config = parsed_config.unwrap_or_default();
        let settings = document.map_err(anyhow::Error::msg)?.to_string();
        config.digest = Some(ids::stable_id("", &[&settings], 26));
        config.normalize_and_validate(path::absolute(Path::new(".").join(directory))?)?;
        Ok(config)
    }

    /// Applies defaults, resolves paths, and validates constraints across keys.
    fn normalize_and_validate(&mut self, directory: PathBuf) -> anyhow::Result<()> {
        for built_in_provider in &providers::BUILT_IN_PROVIDERS {
            self.providers.entry(built_in_provider.name.into()).or_default();
        }
        for (name, provider) in &mut self.providers {
            provider
                .normalize_and_validate(name, &directory)
                .with_context(|| format!("providers.{name}"))?;
        }
        for (name, server) in &self.mcp {
            server.validate_fields().with_context(|| format!("mcp.{name}"))?;
        }
        for (name, tool) in &self.tools {
            tool.validate_fields().with_context(|| format!("tools.{name}"))?;
        }
        for (name, validator) in &self.validators {
            validator.validate_fields().with_context(|| format!("validators.{name}"))?;
        }
        for (name, schedule) in &self.schedules {
            schedule.validate_fields(name).with_context(|| format!("schedules.{name}"))?;
        }
        for (name, webhook) in &self.webhooks {
            webhook.validate_fields(name).with_context(|| format!("webhooks.{name}"))?;
        }
        guards::compile_guards(&self.guards)?;
        self.guards.iter().try_for_each(GuardConfig::check_tool_names)?;
        self.redaction.as_ref().map(Redactor::new).transpose().context("redaction")?;
        for agent in &mut self.agents {
            *agent = directory.join(&agent);
        }
        if let Some(auth) = &mut self.auth {
            auth.normalize_and_validate(&directory).context("auth")?;
        }
        if let Some(TlsConfig { cert, key }) = &mut self.tls {
            (*cert, *key) = (directory.join(&cert), directory.join(&key));
        }
        self.http.validate_fields().context("http")?;
        self.limits.normalize_and_validate().context("limits")?;
        self.tenant_references = self.collect_tenant_references();
        self.directory = directory;
        Ok(())
    }

    pub fn is_provider_allowed(&self, tenant: &str, name: &str) -> bool {
        self.providers
            .get(name)
            .is_none_or(|provider| auth::is_tenant_allowed(&provider.tenants, tenant))
    }

    pub fn is_validator_allowed(&self, tenant: &str, name: &str) -> bool {
        self.validators
            .get(name)
            .is_none_or(|validator| auth::is_tenant_allowed(&validator.tenants, tenant))
    }

    pub fn is_tool_allowed(&self, tenant: &str, name: &str) -> bool {
        let provides_tool = |server: &&McpConfig| server.may_provide(name);
        let allowlists = self.mcp.values().filter(provides_tool).map(|server| &server.tenants);
        let mut allowlists = allowlists.chain(self.tools.get(name).map(|tool| &tool.tenants));
        allowlists.all(|tenants| auth::is_tenant_allowed(tenants, tenant))
    }
}
