//! A model's rates by tier: the upper bound for a request, and the rates that were billed.

pub mod catalog;
mod configured;
#[cfg(test)]
mod tests;

pub use configured::ConfiguredPrices;
use runlog_proto::{Money, Rates, TOKENS_PER_RATE, model::Billing};
use serde::{Deserialize, Serialize};

/// The field names of [`TierOptions`], in order. They are also request parameters and usage fields.
pub const TIER_OPTION_NAMES: [&str; 3] = ["service_tier", "speed", "inference_geo"];
/// The values with which providers request or report standard rates.
const STANDARD_VALUES: [&str; 6] =
    ["default", "standard", "standard_only", "on_demand", "global", "not_available"];
/// The provider selects the tier, as when the option is absent.
const AUTO: &str = "auto";
/// Never billed above the standard rates, so it needs no tier of its own.
const FLEX: &str = "flex";

/// The options of a request that select a tier.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TierOptions {
    pub service_tier: Option<String>,
    pub speed: Option<String>,
    pub inference_geo: Option<String>,
}

impl TierOptions {
    fn to_array(&self) -> [Option<&str>; 3] {
        [&self.service_tier, &self.speed, &self.inference_geo]
            .map(|value| value.as_deref().filter(|value| *value != AUTO))
    }

    fn count_values(&self) -> usize {
        self.to_array().into_iter().flatten().count()
    }

    /// The options that the provider reported, and the requested ones where it reported none.
    pub fn with_reported(self, billing: &Billing) -> Self {
        Self {
            service_tier: billing.service_tier.clone().or(self.service_tier),
            speed: billing.speed.clone().or(self.speed),
            inference_geo: billing.inference_geo.clone().or(self.inference_geo),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tier {
    /// An option that is `None` matches any request.
    options: TierOptions,
    /// The minimum prompt length, in tokens, for this tier.
    min_input_tokens: u64,
    rates: Rates,
}

/// The first tier has the standard rates, and applies to every request.
#[derive(Clone, Debug, PartialEq)]
pub struct Prices(Vec<Tier>);

/// The features of a request that affect its price.
#[derive(Clone, Debug, Default)]
pub struct BillableFeatures {
    pub options: TierOptions,
    pub has_long_cache_ttl: bool,
    pub may_have_audio: bool,
}

impl Prices {
    fn has_tier_for(&self, option_index: usize, value: &str) -> bool {
        value == FLEX
            || STANDARD_VALUES.contains(&value)
            || self.0.iter().any(|tier| tier.options.to_array()[option_index] == Some(value))
    }

    /// Whether the tier depends on an option that `billing` does not report.
    pub fn needs_requested_options(&self, billing: &Billing) -> bool {
        let reported_options = TierOptions::default().with_reported(billing);
        let mut pairs = self
            .0
            .iter()
            .flat_map(|tier| tier.options.to_array().into_iter().zip(reported_options.to_array()));
        pairs.any(|(condition, reported_value)| condition.is_some() && reported_value.is_none())
    }

    /// The rates of the most specific matching tier. In a tie, the last tier wins.
    pub fn select_rates(&self, options: &TierOptions, input_tokens: u64) -> Rates {
        let values = options.to_array();
        // An unknown value is billed as the most expensive known one.
        let is_unknown =
            [0, 1, 2].map(|i| values[i].is_some_and(|value| !self.has_tier_for(i, value)));
        let matching_tiers = self.0.iter().filter(|tier| {
            let conditions = tier.options.to_array();
            let is_match = |i: usize| conditions[i].is_none_or(|value| Some(value) == values[i]);
            tier.min_input_tokens <= input_tokens && (0..3).all(|i| is_unknown[i] || is_match(i))
        });
        let tier = match is_unknown.contains(&true) {
            true => matching_tiers.max_by_key(|tier| (tier.rates.output, tier.rates.input)),
            false => matching_tiers.max_by_key(|candidate| {
                (candidate.options.count_values(), candidate.min_input_tokens)
            }),
        };
        tier.unwrap_or(&self.0[0]).rates
    }

    /// The highest rates of all tiers that a prompt of up to `input_tokens` can be billed at. The
    /// error names the feature that has no price.
    pub fn find_max_rates(
        &self,
        features: &BillableFeatures,
        input_tokens: u64,
    ) -> Result<MaxRates, String> {
        let values = features.options.to_array();
        for (index, name) in TIER_OPTION_NAMES.iter().enumerate() {
            if let Some(value) = values[index].filter(|value| !self.has_tier_for(index, value)) {
                return Err(format!("`{name}: {value}`: add it to the model's price_tiers"));
            }
        }
        let standard_rates = self.0[0].rates;
        if features.has_long_cache_ttl
            && standard_rates.cache_write_long <= standard_rates.cache_write
        {
            return Err("a cache `ttl` in hours: set price_cache_write_long_per_mtok".into());
        }
        // An account's settings can select a service tier or a region, but not a speed.
        let [service_tier, speed, inference_geo] = values;
        let values = [service_tier, speed.or(Some("standard")), inference_geo];
        let mut max_rates = MaxRates::default();
        for Tier { options, min_input_tokens, rates } in &self.0 {
            let mut pairs = options.to_array().into_iter().zip(values);
            let is_excluded = pairs.any(|pair| matches!(pair, (Some(a), Some(b)) if a != b));
            if is_excluded || *min_input_tokens > input_tokens {
                continue;
            }
            let long_cache_rate = features.has_long_cache_ttl.then_some(rates.cache_write_long);
            let audio_rate = rates.audio_input.filter(|_| features.may_have_audio);
            let input_rates = [rates.input, rates.cached, rates.cache_write].into_iter();
            max_rates.input = input_rates
                .chain(long_cache_rate)
                .chain(audio_rate)
                .fold(max_rates.input, Money::max);
            max_rates.output =
                max_rates.output.max(rates.output).max(rates.reasoning.unwrap_or_default());
            max_rates.request = max_rates.request.max(rates.request.unwrap_or_default());
        }
        Ok(max_rates)
    }
}

/// The highest rates for a million tokens, and for the request itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MaxRates {
    input: Money,
    output: Money,
    request: Money,
}

impl MaxRates {
    pub fn calculate_cost(&self, input_tokens: u64, output_tokens: u64) -> Money {
        Money::from_token_counts(&[(input_tokens, self.input), (output_tokens, self.output)])
            .saturating_add(self.request)
    }

    /// The number of output tokens that `money` covers after the cost of `input_tokens`.
    pub fn count_affordable_output(&self, money: Money, input_tokens: u64) -> u64 {
        let remaining_nanos =
            money.nanos.saturating_sub(self.calculate_cost(input_tokens, 0).nanos);
        let scaled_nanos = u128::from(remaining_nanos) * u128::from(TOKENS_PER_RATE);
        let token_count = scaled_nanos.checked_div(self.output.nanos.into());
        token_count.and_then(|token_count| token_count.try_into().ok()).unwrap_or(u64::MAX)
    }
}
