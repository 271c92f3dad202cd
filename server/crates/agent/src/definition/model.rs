//! The queue, limits and prices of a model.

use std::sync::Arc;

use runlog_common::{Millis, bounds::seconds_to_millis, error::Result, names};
use runlog_config::{Api, ProviderConfig};
use serde::{Deserialize, Serialize};

use super::{
    prices::{ConfiguredPrices, Prices, catalog},
    settings::{format_model_queue, resolve_lease_ttl_ms},
};

/// With backoff, this many attempts cover an outage of about 15 minutes.
const DEFAULT_MODEL_ATTEMPTS: u32 = 25;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSettings {
    pub provider: String,
    /// The model name without the provider prefix.
    pub name: String,
    pub queue: String,
    prices: Option<ConfiguredPrices>,
    /// The provider's id in the price catalog, if the catalog lists the model. The rates are not
    /// stored in the definition, since they depend on the time of the call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    price_catalog: Option<String>,
    /// From the price catalog. The provider rejects a longer prompt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_window: Option<u64>,
    pub max_input_tokens: Option<u64>,
    pub max_output_tokens: Option<u64>,
    pub lease_ttl_ms: u64,
    pub max_attempts: u32,
}

impl ModelSettings {
    /// If `config` is `None` or has `api: worker`, a worker serves the provider.
    pub fn new(model: &str, config: Option<&ProviderConfig>) -> Result<Self> {
        let (provider, name) = names::split_model(model)?;
        let is_built_in = config.is_some_and(|config| !matches!(config.api, Api::Worker));
        let model_config = config.and_then(|config| config.models.get(name));
        let price_catalog = config.and_then(|config| catalog::find_provider_id(provider, config));
        let price_catalog = price_catalog.filter(|id| catalog::has_prices(id, name));
        let mut prices = model_config.and_then(ConfiguredPrices::from_config);
        if price_catalog.is_none() && config.is_some_and(|config| config.api == Api::Anthropic) {
            prices.iter_mut().for_each(ConfiguredPrices::set_anthropic_defaults);
        }
        if price_catalog.is_none() {
            prices.iter_mut().for_each(ConfiguredPrices::set_cache_defaults);
        }
        Ok(Self {
            provider: provider.into(),
            name: name.into(),
            queue: format_model_queue(is_built_in, provider),
            prices,
            price_catalog: price_catalog.map(String::from),
            context_window: price_catalog.and_then(|id| catalog::find_context_window(id, name)),
            max_input_tokens: model_config.and_then(|model_config| model_config.max_input_tokens),
            max_output_tokens: model_config.and_then(|model_config| model_config.max_output_tokens),
            lease_ttl_ms: resolve_lease_ttl_ms(
                config
                    .and_then(|provider_config| provider_config.lease_ttl_s)
                    .map_or(0, seconds_to_millis),
            ),
            max_attempts: config
                .and_then(|provider_config| provider_config.max_attempts)
                .unwrap_or(DEFAULT_MODEL_ATTEMPTS),
        })
    }

    /// Whether both input and output have a price, which `max_cost` requires.
    pub fn is_priced(&self) -> bool {
        self.price_catalog.is_some()
            || self.prices.as_ref().is_some_and(ConfiguredPrices::is_complete)
    }

    pub fn get_prices(&self, now: Millis) -> Option<Prices> {
        let entry = self.get_catalog_entry(&self.name, now);
        self.override_prices(entry.as_ref().map(|entry| &entry.current))
    }

    /// The highest prices that can apply to a call which is reserved at `now`.
    pub fn get_peak_prices(&self, now: Millis) -> Option<Prices> {
        let entry = self.get_catalog_entry(&self.name, now);
        let is_complete = self.prices.as_ref().is_some_and(ConfiguredPrices::is_complete);
        let prices = self.override_prices(entry.as_ref().map(|entry| &entry.peak));
        prices.filter(|_| is_complete || entry.is_some())
    }

    /// The catalog prices of the model `name` of the same provider.
    pub fn get_sibling_prices(&self, name: &str, now: Millis) -> Option<Prices> {
        self.get_catalog_entry(name, now).map(|entry| entry.current.clone())
    }

    fn get_catalog_entry(&self, name: &str, now: Millis) -> Option<Arc<catalog::Entry>> {
        catalog::get_entry(self.price_catalog.as_ref()?, name, now)
    }

    fn override_prices(&self, catalog_prices: Option<&Prices>) -> Option<Prices> {
        match &self.prices {
            Some(configured_prices) => Some(configured_prices.override_prices(catalog_prices)),
            None => catalog_prices.cloned(),
        }
    }
}
