//! The parameters that a provider is sent with a request, and how they affect its cost.

use std::collections::BTreeMap;

use runlog_agent::{BillableFeatures, ModelSettings, TIER_OPTION_NAMES, TierOptions};
use runlog_config::Api;
use runlog_proto::model::ModelRequest;
use serde_json::Value;

use crate::step::run::Run;

/// With one of these the provider samples more than once, adds text of unknown length to the
/// prompt, or bills tokens that the output limit does not cover.
const UNBOUNDED_TOKEN_PARAMS: [&str; 10] = [
    "cached_content",
    "compaction",
    "container",
    "enable_search",
    "fallbacks",
    "mcp_servers",
    "plugins",
    "prediction",
    "search_parameters",
    "web_search_options",
];
/// With one of these the provider can bill another model, or another kind of output.
const UNBOUNDED_PRICE_PARAMS: [&str; 3] = ["audio", "models", "preset"];

/// The provider's, the model's and the request's `params`, merged in that order.
#[derive(Default)]
pub struct SentParams {
    entries: BTreeMap<String, Value>,
    pub api: Option<Api>,
}

impl Run<'_, '_> {
    /// Executors use the current configuration, so this reads it instead of the run's resolved
    /// definition.
    pub fn get_sent_params(&self, settings: &ModelSettings, request: &ModelRequest) -> SentParams {
        let provider = self.transition.host.as_read_only().get_provider(&settings.provider);
        let model_config = provider.and_then(|provider| provider.models.get(&settings.name));
        let configured_params = provider
            .map(|provider_config| &provider_config.params)
            .into_iter()
            .chain(model_config.map(|model_config_entry| &model_config_entry.params));
        let mut entries = BTreeMap::from_iter(configured_params.flat_map(Clone::clone));
        for (name, value) in &request.params {
            entries.insert(name.clone(), value.decode().unwrap_or_default());
        }
        entries.retain(|_, value| !value.is_null());
        SentParams { entries, api: provider.map(|provider| provider.api) }
    }
}

/// Whether `predicate` holds for any field of `value`, at any depth.
fn has_field(value: &Value, predicate: &impl Fn(&str, &Value) -> bool) -> bool {
    match value {
        Value::Object(fields) => {
            fields.iter().any(|(name, value)| predicate(name, value) || has_field(value, predicate))
        }
        Value::Array(items) => items.iter().any(|item| has_field(item, predicate)),
        _ => false,
    }
}

impl SentParams {
    pub fn get_output_limit(&self) -> Option<u64> {
        let names = ModelRequest::OUTPUT_LIMIT_PARAMS.iter();
        names.filter_map(|name| self.entries.get(*name)?.as_u64()).min()
    }

    pub fn get_thinking_budget(&self) -> u64 {
        let thinking = self.entries.get("thinking");
        thinking.and_then(|thinking| thinking["budget_tokens"].as_u64()).unwrap_or(0)
    }

    /// The parameters that can add tokens to the prompt, which numbers and booleans cannot.
    pub fn list_text_params(&self) -> Vec<(&String, &Value)> {
        let is_text = |value: &Value| !value.is_number() && !value.is_boolean();
        self.entries.iter().filter(|(_, value)| is_text(value)).collect()
    }

    pub fn has_output_format(&self) -> bool {
        self.entries.get("output_config").is_some_and(|config| config.get("format").is_some())
    }

    pub fn get_tier_options(&self) -> TierOptions {
        let to_text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let [service_tier, speed, inference_geo] =
            TIER_OPTION_NAMES.map(|name| self.entries.get(name).map(to_text));
        TierOptions { service_tier, speed, inference_geo }
    }

    pub fn get_billable_features(&self, may_have_audio: bool) -> BillableFeatures {
        let is_in_hours = |name: &str, value: &Value| {
            name == "ttl" && value.as_str().is_some_and(|ttl| ttl.ends_with('h'))
        };
        let has_long_cache_ttl = self.entries.values().any(|value| has_field(value, &is_in_hours));
        BillableFeatures { options: self.get_tier_options(), has_long_cache_ttl, may_have_audio }
    }

    /// Returns the name of a parameter that makes the call's cost unbounded.
    pub fn find_unbounded_param(&self, has_cost_limit: bool) -> Option<&str> {
        let is_compaction = |name: &str, value: &Value| {
            name == "type" && value.as_str().is_some_and(|kind| kind.starts_with("compact"))
        };
        let is_unbounded = |name: &str, value: &Value| match name {
            _ if *value == false || value.as_array().is_some_and(Vec::is_empty) => false,
            "context_management" => has_field(value, &is_compaction),
            "extra_body" => has_field(value, &|name, _| UNBOUNDED_TOKEN_PARAMS.contains(&name)),
            "modalities" => has_cost_limit && *value != serde_json::json!(["text"]),
            _ if UNBOUNDED_PRICE_PARAMS.contains(&name) => has_cost_limit,
            _ => UNBOUNDED_TOKEN_PARAMS.contains(&name),
        };
        let mut entries = self.entries.iter().map(|(name, value)| (name.as_str(), value));
        entries.find(|(name, value)| is_unbounded(name, value)).map(|(name, _)| name)
    }
}
