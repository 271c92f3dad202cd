//! Money: stored as integer nanodollars, and serialized in JSON as a decimal number of dollars.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::model::Usage;

const NANOS_PER_DOLLAR: f64 = 1e9;
/// The number of tokens that a token rate is for.
pub const TOKENS_PER_RATE: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money {
    pub nanos: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is not an amount between 0 and a billion dollars")]
pub struct InvalidMoney(f64);

impl Money {
    pub fn from_dollars(dollars: f64) -> Result<Self, InvalidMoney> {
        if !(0.0..=1e9).contains(&dollars) {
            return Err(InvalidMoney(dollars));
        }
        Ok(Self { nanos: (dollars * NANOS_PER_DOLLAR).round() as u64 })
    }

    pub fn dollars(self) -> f64 {
        self.nanos as f64 / NANOS_PER_DOLLAR
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "${}", self.dollars())
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_f64(self.dollars())
        } else {
            serializer.serialize_u64(self.nanos)
        }
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            Self::from_dollars(f64::deserialize(deserializer)?).map_err(D::Error::custom)
        } else {
            Ok(Self { nanos: u64::deserialize(deserializer)? })
        }
    }
}

impl schemars::JsonSchema for Money {
    fn schema_name() -> Cow<'static, str> {
        "Dollars".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "number", "minimum": 0})
    }
}

/// The rates at which one model call is billed. Token rates are for a million tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rates {
    pub input: Money,
    pub cached: Money,
    pub cache_write: Money,
    /// For a cache entry with extended retention.
    pub cache_write_long: Money,
    pub output: Money,
    /// Absent if equal to `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_input: Option<Money>,
    /// Absent if equal to `output`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_output: Option<Money>,
    /// Absent if equal to `output`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<Money>,
    /// For one search by the provider.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub web_search: Option<Money>,
    /// For the request itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Money>,
}

impl Money {
    /// The total of `(token_count, rate for a million tokens)` pairs. It is rounded up, so that many
    /// small calls cannot stay under a limit.
    pub fn from_token_counts(items: &[(u64, Self)]) -> Self {
        let costs = items.iter().map(|(count, rate)| u128::from(*count) * u128::from(rate.nanos));
        let total = costs.fold(0, u128::saturating_add);
        Self { nanos: total.div_ceil(TOKENS_PER_RATE.into()).try_into().unwrap_or(u64::MAX) }
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_add(other.nanos) }
    }
}

impl Rates {
    pub fn calculate_cost(&self, usage: &Usage) -> Money {
        let cache_tokens = usage.cached_tokens.saturating_add(usage.cache_write_tokens);
        let uncached_tokens = usage.prompt_tokens.saturating_sub(cache_tokens);
        let audio_input_tokens = usage.prompt_audio_tokens.min(uncached_tokens);
        let long_write_tokens = usage.cache_write_long_tokens.min(usage.cache_write_tokens);
        // Some providers count reasoning only in `total_tokens`, and bill it as output.
        let output =
            usage.completion_tokens.max(usage.total_tokens.saturating_sub(usage.prompt_tokens));
        let reasoning = usage.reasoning_tokens.min(output);
        let audio_output = usage.completion_audio_tokens.min(output - reasoning);
        let token_cost = Money::from_token_counts(&[
            (uncached_tokens - audio_input_tokens, self.input),
            (audio_input_tokens, self.audio_input.unwrap_or(self.input)),
            (usage.cached_tokens, self.cached),
            (usage.cache_write_tokens - long_write_tokens, self.cache_write),
            (long_write_tokens, self.cache_write_long),
            (output - reasoning - audio_output, self.output),
            (reasoning, self.reasoning.unwrap_or(self.output)),
            (audio_output, self.audio_output.unwrap_or(self.output)),
        ]);
        let search_rate = self.web_search.unwrap_or_default().nanos;
        let search_cost = Money { nanos: search_rate.saturating_mul(usage.web_search_requests) };
        token_cost.saturating_add(search_cost).saturating_add(self.request.unwrap_or_default())
    }
}
