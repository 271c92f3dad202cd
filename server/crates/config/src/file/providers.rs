//! The configuration key `providers`.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use runlog_proto::{Money, model::PartKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::yaml::checked;

/// A provider that is available without configuration.
pub(super) struct BuiltInProvider {
    pub name: &'static str,
    api: Api,
    key_variable: &'static str,
    url_variable: &'static str,
    url: &'static str,
}

pub const NO_PRICE_CATALOG: &str = "none";
const OPENAI_HOST: &str = "api.openai.com";

pub(super) const BUILT_IN_PROVIDERS: [BuiltInProvider; 4] = [
    BuiltInProvider {
        name: "openai",
        api: Api::OpenaiChat,
        key_variable: "OPENAI_API_KEY",
        url_variable: "OPENAI_BASE_URL",
        url: "https://api.openai.com/v1",
    },
    BuiltInProvider {
        name: "anthropic",
        api: Api::Anthropic,
        key_variable: "ANTHROPIC_API_KEY",
        url_variable: "ANTHROPIC_BASE_URL",
        url: "https://api.anthropic.com",
    },
    BuiltInProvider {
        name: "gemini",
        api: Api::OpenaiChat,
        key_variable: "GEMINI_API_KEY",
        url_variable: "GEMINI_BASE_URL",
        url: "https://generativelanguage.googleapis.com/v1beta/openai",
    },
    BuiltInProvider {
        name: "openrouter",
        api: Api::OpenaiChat,
        key_variable: "OPENROUTER_API_KEY",
        url_variable: "OPENROUTER_BASE_URL",
        url: "https://openrouter.ai/api/v1",
    },
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    /// Chat completions, which most gateways and local servers also support.
    #[default]
    OpenaiChat,
    OpenaiResponses,
    Anthropic,
    /// Replies from a file.
    Scripted,
    /// A remote worker serves the models. The entry gives their prices and limits.
    Worker,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderConfig {
    /// The configured API, or else the built-in provider's.
    #[serde(skip)]
    pub api: Api,
    /// Required, except for `openai`, `anthropic`, `gemini` and `openrouter`.
    #[serde(rename = "api")]
    stated_api: Option<Api>,
    #[serde(deserialize_with = "checked::deserialize_url")]
    pub base_url: Option<String>,
    /// The environment variable that contains the API key.
    #[serde(deserialize_with = "checked::deserialize_variable")]
    pub api_key_env: Option<String>,
    #[serde(deserialize_with = "checked::deserialize_headers")]
    pub headers: BTreeMap<String, String>,
    /// Headers with secret values, each mapped to the environment variable that contains its value.
    #[serde(deserialize_with = "checked::deserialize_headers_env")]
    pub headers_env: BTreeMap<String, String>,
    /// For `scripted`: the file of replies.
    pub script: Option<PathBuf>,
    /// Sent with every request, unless the model's or the agent's `params` override them.
    pub params: Map<String, Value>,
    /// For `openai-responses`: store conversations at the provider, and send only new messages.
    pub store: bool,
    /// For `anthropic`: mark prompts for caching. On by default.
    pub prompt_caching: Option<bool>,
    /// For `openai-chat`: the name of the request parameter that limits the reply's length.
    pub output_limit_param: Option<OutputLimitParam>,
    /// The maximum number of concurrent calls per server.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub concurrency: Option<u32>,
    /// The request rate limit for all of its models together, shared by all servers.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub requests_per_min: Option<u32>,
    /// The same for prompt and completion tokens.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub tokens_per_min: Option<u32>,
    /// An attempt fails if the provider sends no data for this many seconds.
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub idle_timeout_s: Option<f64>,
    /// A request fails when its reply is not complete after this long. The default is an hour.
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub timeout_s: Option<f64>,
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub max_attempts: Option<u32>,
    #[serde(deserialize_with = "checked::deserialize_lease_seconds")]
    pub lease_ttl_s: Option<f64>,
    pub context: ContextConfig,
    /// The only tenants that may use it.
    pub tenants: Option<Vec<String>>,
    /// The provider's id in the `genai-prices` catalogue, or `none`. By default `base_url` selects it.
    pub price_catalog: Option<String>,
    /// Prices and limits. A model need not be listed to be used.
    pub models: BTreeMap<String, ModelConfig>,
}

impl ProviderConfig {
    pub(super) fn normalize_and_validate(
        &mut self,
        name: &str,
        directory: &Path,
    ) -> anyhow::Result<()> {
        let built_in_provider =
            BUILT_IN_PROVIDERS.iter().find(|built_in_provider| built_in_provider.name == name);
        self.api = self
            .stated_api
            .or(built_in_provider.map(|built_in_provider| built_in_provider.api))
            .context(
                "`api` is missing: openai-chat, openai-responses, anthropic, scripted or worker",
            )?;
        let uses_http = !matches!(self.api, Api::Scripted | Api::Worker);
        // The default API key is sent only to the default URL.
        if let Some(built_in_provider) =
            built_in_provider.filter(|_| uses_http && self.base_url.is_none())
        {
            let url = env::var(built_in_provider.url_variable).ok().filter(|url| !url.is_empty());
            self.base_url = Some(url.unwrap_or_else(|| built_in_provider.url.into()));
            self.api_key_env.get_or_insert_with(|| built_in_provider.key_variable.into());
        }
        // OpenAI's current models support tools only in the Responses API, which few other servers
        // implement.
        if self.stated_api.is_none() && name == "openai" && self.has_openai_host() {
            self.api = Api::OpenaiResponses;
        }
        self.script = self.script.take().map(|script| directory.join(script));

        let is_scripted = self.api == Api::Scripted;
        ensure!(self.base_url.is_some() || !uses_http, "`base_url` is missing");
        ensure!(self.script.is_some() || !is_scripted, "`script`, the file of replies, is missing");
        for (key, is_set, is_applicable) in [
            ("base_url", self.base_url.is_some(), uses_http),
            ("api_key_env", self.api_key_env.is_some(), uses_http),
            ("timeout_s", self.timeout_s.is_some(), uses_http),
            ("script", self.script.is_some(), is_scripted),
            ("store", self.store, self.api == Api::OpenaiResponses),
            ("prompt_caching", self.prompt_caching.is_some(), self.api == Api::Anthropic),
            ("output_limit_param", self.output_limit_param.is_some(), self.api == Api::OpenaiChat),
        ] {
            ensure!(is_applicable || !is_set, "`{key}` does not apply to this `api`");
        }
        let ContextConfig { trigger, target, .. } = self.context;
        ensure!(
            0.0 < target && target < trigger && trigger <= 1.0,
            "`context` needs 0 < target < trigger <= 1"
        );
        self.check_prices()
    }

    /// Whether the provider or its model `name` has `tokens_per_min`.
    pub fn has_token_rate(&self, name: &str) -> bool {
        self.tokens_per_min.is_some()
            || self.models.get(name).is_some_and(|model| model.tokens_per_min.is_some())
    }

    fn check_prices(&self) -> anyhow::Result<()> {
        if let Some(id) = self.price_catalog.as_deref().filter(|id| *id != NO_PRICE_CATALOG) {
            let providers = genai_prices::Calculator::bundled().providers();
            let ids = Vec::from_iter(providers.map(|provider| provider.id()));
            ensure!(
                ids.contains(&id),
                "`price_catalog` must be none or one of: {}",
                ids.join(", ")
            );
        }
        for (name, model) in &self.models {
            for tier in &model.price_tiers {
                let options = [&tier.service_tier, &tier.speed, &tier.inference_geo];
                ensure!(
                    tier.above_input_tokens.is_some() || options.into_iter().any(Option::is_some),
                    "models.{name}.price_tiers: a tier needs `above_input_tokens`, `service_tier`, \
                     `speed` or `inference_geo`"
                );
            }
        }
        Ok(())
    }

    /// Includes the regional hosts, such as `eu.api.openai.com`.
    fn has_openai_host(&self) -> bool {
        let url = self.base_url.as_deref().and_then(|url| url::Url::parse(url).ok());
        let prefix = url.as_ref().and_then(|url| url.host_str()?.strip_suffix(OPENAI_HOST));
        prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputLimitParam {
    MaxTokens,
    MaxCompletionTokens,
}

/// Prices are in dollars for a million tokens, and override the catalogue's.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    pub price_in_per_mtok: Option<Money>,
    pub price_out_per_mtok: Option<Money>,
    pub price_cached_in_per_mtok: Option<Money>,
    pub price_cache_write_per_mtok: Option<Money>,
    /// For a cache entry whose `ttl` is in hours.
    pub price_cache_write_long_per_mtok: Option<Money>,
    /// Other prices for long prompts or for options of a request.
    pub price_tiers: Vec<PriceTierConfig>,
    /// The model's context window. Setting it enables the context policy.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub max_input_tokens: Option<u64>,
    /// The maximum reply length to request.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub max_output_tokens: Option<u64>,
    /// The request rate limit for this model, shared by all servers. The provider's also applies.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub requests_per_min: Option<u32>,
    /// The same for prompt and completion tokens.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub tokens_per_min: Option<u32>,
    /// The kinds of attachment that the model accepts.
    pub modalities: Option<Vec<PartKind>>,
    /// Sent with every request, unless the agent's `params` override them.
    pub params: Map<String, Value>,
}

/// Prices for the requests that meet all of the tier's conditions.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriceTierConfig {
    /// The prices apply to all tokens of a request whose prompt is longer than this.
    pub above_input_tokens: Option<u64>,
    pub service_tier: Option<String>,
    pub speed: Option<String>,
    pub inference_geo: Option<String>,
    pub price_in_per_mtok: Money,
    pub price_out_per_mtok: Money,
    pub price_cached_in_per_mtok: Option<Money>,
    pub price_cache_write_per_mtok: Option<Money>,
    pub price_cache_write_long_per_mtok: Option<Money>,
}

/// How a transcript is compacted to fit a model's context window.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ContextConfig {
    /// Tokens reserved for the reply. The default is 4096, or a quarter of a smaller window.
    pub reserve_output: Option<u64>,
    /// Compaction starts when the prompt exceeds this fraction of the available tokens.
    pub trigger: f64,
    /// Compaction stops at this fraction.
    pub target: f64,
    /// The number of most recent messages that are never compacted. A call and its results count as
    /// one.
    pub keep_recent: usize,
    /// Have the model summarise old messages, rather than drop them.
    pub summarize: bool,
}

impl Default for ContextConfig {
    fn default() -> Self {
        Self { reserve_output: None, trigger: 0.85, target: 0.6, keep_recent: 3, summarize: true }
    }
}
