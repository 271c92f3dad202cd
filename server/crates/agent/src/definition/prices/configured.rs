//! The prices configured in `runlog.yaml`, and how they override the catalog prices.

use runlog_config::{ModelConfig, PriceTierConfig};
use runlog_proto::{Money, Rates};
use serde::{Deserialize, Serialize};

use super::{Prices, Tier, TierOptions};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct ConfiguredRates {
    input: Option<Money>,
    output: Option<Money>,
    cached: Option<Money>,
    cache_write: Option<Money>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cache_write_long: Option<Money>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ConfiguredTier {
    options: TierOptions,
    min_input_tokens: u64,
    rates: ConfiguredRates,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfiguredPrices {
    #[serde(flatten)]
    standard: ConfiguredRates,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tiers: Vec<ConfiguredTier>,
}

/// `rate * to / from`, rounded up. If `from` is zero, returns the greater of `rate` and `to`.
fn scale_rate(rate: Money, from: Money, to: Money) -> Money {
    if from.nanos == 0 {
        return rate.max(to);
    }
    let nanos = (u128::from(rate.nanos) * u128::from(to.nanos)).div_ceil(from.nanos.into());
    Money { nanos: nanos.try_into().unwrap_or(u64::MAX) }
}

/// Scales each rate in `rates` by the ratio of the same rate in `to` and `from`.
fn scale_rates(rates: &Rates, from: &Rates, to: &Rates) -> Rates {
    let scale =
        |get_rate: fn(&Rates) -> Money| scale_rate(get_rate(rates), get_rate(from), get_rate(to));
    let scale_output = |rate| scale_rate(rate, from.output, to.output);
    Rates {
        input: scale(|rates| rates.input),
        cached: scale(|rates| rates.cached),
        cache_write: scale(|rates| rates.cache_write),
        cache_write_long: scale(|rates| rates.cache_write_long),
        output: scale(|rates| rates.output),
        audio_input: rates.audio_input.map(|rate| scale_rate(rate, from.input, to.input)),
        audio_output: rates.audio_output.map(scale_output),
        reasoning: rates.reasoning.map(scale_output),
        ..*rates
    }
}

impl ConfiguredRates {
    /// An unconfigured rate keeps the ratio to the input or output rate that it has in `reference`.
    fn override_rates(&self, reference: &Rates) -> Rates {
        let input = self.input.unwrap_or(reference.input);
        let scale = |rate| scale_rate(rate, reference.input, input);
        let cache_write = self.cache_write.unwrap_or(scale(reference.cache_write));
        let default_long_rate = scale(reference.cache_write_long).max(cache_write);
        let configured_rates = Rates {
            input,
            output: self.output.unwrap_or(reference.output),
            cached: self.cached.unwrap_or(scale(reference.cached)),
            cache_write,
            cache_write_long: self.cache_write_long.unwrap_or(default_long_rate),
            ..*reference
        };
        scale_rates(reference, reference, &configured_rates)
    }
}

impl From<&PriceTierConfig> for ConfiguredTier {
    fn from(config: &PriceTierConfig) -> Self {
        Self {
            options: TierOptions {
                service_tier: config.service_tier.clone(),
                speed: config.speed.clone(),
                inference_geo: config.inference_geo.clone(),
            },
            min_input_tokens: config.above_input_tokens.map_or(0, |count| count.saturating_add(1)),
            rates: ConfiguredRates {
                input: Some(config.price_in_per_mtok),
                output: Some(config.price_out_per_mtok),
                cached: config.price_cached_in_per_mtok,
                cache_write: config.price_cache_write_per_mtok,
                cache_write_long: config.price_cache_write_long_per_mtok,
            },
        }
    }
}

impl ConfiguredPrices {
    /// `None` if `config` sets no price.
    pub fn from_config(config: &ModelConfig) -> Option<Self> {
        let prices = Self {
            standard: ConfiguredRates {
                input: config.price_in_per_mtok,
                output: config.price_out_per_mtok,
                cached: config.price_cached_in_per_mtok,
                cache_write: config.price_cache_write_per_mtok,
                cache_write_long: config.price_cache_write_long_per_mtok,
            },
            tiers: config.price_tiers.iter().map(ConfiguredTier::from).collect(),
        };
        (prices != Self::default()).then_some(prices)
    }

    /// Anthropic's API bills cache writes at 1.25 times the input rate, and at twice for an hour.
    pub fn set_anthropic_defaults(&mut self) {
        let Some(input) = self.standard.input else { return };
        let scale = |percent| scale_rate(input, Money { nanos: 100 }, Money { nanos: percent });
        self.standard.cache_write.get_or_insert(scale(125));
        self.standard.cache_write_long.get_or_insert(scale(200));
    }

    /// Without a catalog entry, cache rates default to the input rate. They are stored explicitly,
    /// so that the definition's hash matches the one in exports of formats 1 to 3.
    pub fn set_cache_defaults(&mut self) {
        let ConfiguredRates { input, cached, cache_write, .. } = &mut self.standard;
        *cached = cached.or(*input);
        *cache_write = cache_write.or(*input);
    }

    /// Whether both the input and output rates are set, so that the catalog is not needed.
    pub fn is_complete(&self) -> bool {
        self.standard.input.is_some() && self.standard.output.is_some()
    }

    pub fn override_prices(&self, catalog: Option<&Prices>) -> Prices {
        let zero_tiers = [Tier {
            options: TierOptions::default(),
            min_input_tokens: 0,
            rates: Rates::default(),
        }];
        let catalog_tiers = catalog.map_or(&zero_tiers[..], |prices| &prices.0);
        let standard_rates = self.standard.override_rates(&catalog_tiers[0].rates);
        let scaled_tiers = catalog_tiers.iter().map(|tier| Tier {
            rates: scale_rates(&tier.rates, &catalog_tiers[0].rates, &standard_rates),
            ..tier.clone()
        });
        let configured_tiers = Vec::from_iter(self.tiers.iter().map(|tier| Tier {
            options: tier.options.clone(),
            min_input_tokens: tier.min_input_tokens,
            rates: tier.rates.override_rates(&standard_rates),
        }));
        let mut tiers = Vec::from_iter(scaled_tiers);
        // A long prompt scales the rates of a configured option by the same ratio as the standard
        // rates.
        let is_long = |tier: &&Tier| tier.options.count_values() == 0 && tier.min_input_tokens > 0;
        let long_tiers =
            Vec::from_iter(tiers.iter().chain(&configured_tiers).filter(is_long).cloned());
        for tier in configured_tiers.iter().filter(|tier| tier.min_input_tokens == 0) {
            tiers.extend(long_tiers.iter().map(|long_tier| Tier {
                options: tier.options.clone(),
                min_input_tokens: long_tier.min_input_tokens,
                rates: scale_rates(&long_tier.rates, &standard_rates, &tier.rates),
            }));
        }
        tiers.extend(configured_tiers);
        Prices(tiers)
    }
}
