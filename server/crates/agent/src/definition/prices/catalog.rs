//! Prices from the `genai-prices` catalogue. That library prices a usage and does not expose its
//! rates, so they are derived from the prices of sample usages, and cached.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, UNIX_EPOCH},
};

use genai_prices::{Calculator, PriceCalculation, PriceRequest, Usage, UsageKey};
use quick_cache::sync::Cache;
use runlog_common::Millis;
use runlog_config::{Api, NO_PRICE_CATALOG, ProviderConfig};
use runlog_proto::{Money, Rates, TOKENS_PER_RATE};

use super::{Prices, Tier, TierOptions};

const SERVICE_TIERS: [&str; 3] = ["flex", "priority", "fast"];
/// These providers use catalog prices even behind a gateway whose URL is not in the catalog.
const BUILT_IN_PROVIDERS: [&str; 4] = ["openai", "anthropic", "gemini", "openrouter"];
/// Prices change by date or by time of day, always at a multiple of this.
const INTERVAL_MS: Millis = 1_800_000;
const INTERVALS_PER_DAY: u64 = 48;
const MAX_INPUT_TOKENS: u64 = 1 << 24;
const CACHE_CAPACITY: usize = 1_024;

/// A model's prices during one interval.
pub struct Entry {
    pub current: Prices,
    /// The highest prices of the next 24 hours, since a call can be delayed after its reservation.
    pub peak: Prices,
}

/// The catalogue's id of a configured provider.
pub fn find_provider_id(name: &str, config: &ProviderConfig) -> Option<&'static str> {
    let find_id = |id, url| Some(Calculator::bundled().find_provider(id, url).ok()??.id());
    match config.price_catalog.as_deref() {
        Some(NO_PRICE_CATALOG) => None,
        Some(id) => find_id(Some(id), None),
        None if matches!(config.api, Api::Scripted | Api::Worker) => None,
        None => {
            let url = config.base_url.as_deref().filter(|url| url.starts_with("https://"));
            let find_by_name =
                || BUILT_IN_PROVIDERS.contains(&name).then(|| find_id(Some(name), None))?;
            url.and_then(|url| find_id(None, Some(url))).or_else(find_by_name)
        }
    }
}

/// The context window of a model that has prices, if the catalogue states it.
pub fn find_context_window(provider_id: &str, model: &str) -> Option<u64> {
    let id = Query { provider_id, model, time: 0, service_tier: None }.calculate([])?.model_id;
    let provider = Calculator::bundled().find_provider(Some(provider_id), None).ok()??;
    provider.models().find(|model| model.id() == id)?.context_window()
}

pub fn has_prices(provider_id: &str, model: &str) -> bool {
    let rates = Query { provider_id, model, time: 0, service_tier: None }.find_token_rates(1);
    // A model that is billed by another unit, such as seconds of audio, has no token rates.
    rates.is_some_and(|rates| rates != Default::default() || model.ends_with(":free"))
}

pub fn get_entry(provider_id: &str, model: &str, now: Millis) -> Option<Arc<Entry>> {
    type Entries = Cache<(String, String, u64), Option<Arc<Entry>>>;
    static ENTRIES: LazyLock<Entries> = LazyLock::new(|| Cache::new(CACHE_CAPACITY));

    let key = (provider_id.to_owned(), model.to_owned(), now / INTERVAL_MS);
    ENTRIES.get(&key).unwrap_or_else(|| {
        let entry = build_entry(provider_id, model, key.2).map(Arc::new);
        ENTRIES.insert(key, entry.clone());
        entry
    })
}

fn build_entry(provider_id: &str, model: &str, interval: u64) -> Option<Entry> {
    let build_query = |offset| {
        let time = (interval + offset) * INTERVAL_MS;
        Query { provider_id, model, time, service_tier: None }
    };
    let current = build_query(0).build_prices()?;
    // `max_by_key` returns the last maximum, so a tie selects the current interval.
    let offsets = (0..INTERVALS_PER_DAY).rev();
    let peak = match offsets.max_by_key(|offset| build_query(*offset).find_token_rates(1))? {
        0 => current.clone(),
        offset => build_query(offset).build_prices()?,
    };
    Some(Entry { current, peak })
}

#[derive(Clone, Copy)]
struct Query<'a> {
    provider_id: &'a str,
    model: &'a str,
    time: Millis,
    service_tier: Option<&'a str>,
}

/// The rate for a million tokens at which `token_count` tokens cost `dollars`.
fn to_rate(dollars: f64, token_count: u64) -> Option<Money> {
    Money::from_dollars(dollars * TOKENS_PER_RATE as f64 / token_count as f64).ok()
}

impl Query<'_> {
    fn calculate(
        &self,
        counts: impl IntoIterator<Item = (UsageKey, u64)>,
    ) -> Option<PriceCalculation> {
        let usage = Usage::from_iter(counts.into_iter().map(|(key, count)| (key, count as f64)));
        let mut request = PriceRequest::new(self.model, &usage)
            .with_provider_id(self.provider_id)
            .with_timestamp(UNIX_EPOCH + Duration::from_millis(self.time));
        if let Some(service_tier) = self.service_tier {
            request = request.with_price_context("service_tier", service_tier);
        }
        genai_prices::calculate(&request).ok()
    }

    /// The input and output rates if every token also counts toward the usage keys in `kinds`.
    fn find_rates_for_kinds(
        &self,
        input_tokens: u64,
        kinds: &[UsageKey],
    ) -> Option<(Money, Money)> {
        let totals = [UsageKey::INPUT_TOKENS, UsageKey::OUTPUT_TOKENS];
        let price =
            self.calculate(totals.iter().chain(kinds).map(|key| (key.clone(), input_tokens)))?;
        to_rate(price.input_price, input_tokens).zip(to_rate(price.output_price, input_tokens))
    }

    fn find_token_rates(&self, input_tokens: u64) -> Option<(Money, Money)> {
        self.find_rates_for_kinds(input_tokens, &[])
    }

    fn find_rates(&self, input_tokens: u64) -> Option<Rates> {
        let find_rate_pair = |kinds: &[UsageKey]| self.find_rates_for_kinds(input_tokens, kinds);
        let (input, output) = find_rate_pair(&[])?;
        let (audio_input, audio_output) =
            find_rate_pair(&[UsageKey::INPUT_AUDIO_TOKENS, UsageKey::OUTPUT_AUDIO_TOKENS])?;
        let (cached_rate, reasoning) =
            find_rate_pair(&[UsageKey::CACHE_READ_TOKENS, UsageKey::OUTPUT_REASONING_TOKENS])?;
        let request_price = self.calculate([])?.total_price;
        let web_search = self.calculate([(UsageKey::WEB_SEARCHES, 1)])?.total_price - request_price;
        let to_fee = |dollars| Money::from_dollars(dollars).ok().filter(|fee| fee.nanos > 0);
        Some(Rates {
            input,
            cached: cached_rate,
            cache_write: find_rate_pair(&[UsageKey::CACHE_WRITE_TOKENS])?.0,
            cache_write_long: find_rate_pair(&[
                UsageKey::CACHE_WRITE_TOKENS,
                UsageKey::CACHE_WRITE_1H_TOKENS,
            ])?
            .0,
            output,
            audio_input: Some(audio_input).filter(|rate| *rate != input),
            audio_output: Some(audio_output).filter(|rate| *rate != output),
            reasoning: Some(reasoning).filter(|rate| *rate != output),
            web_search: to_fee(web_search),
            request: to_fee(request_price),
        })
    }

    /// Finds by bisection the smallest token count above `input_tokens` that has different rates.
    fn find_next_threshold(&self, input_tokens: u64) -> Option<u64> {
        let rates = self.find_token_rates(input_tokens);
        let (mut lower_bound, mut upper_bound) = (input_tokens, MAX_INPUT_TOKENS);
        if self.find_token_rates(upper_bound) == rates {
            return None;
        }
        while upper_bound - lower_bound > 1 {
            let middle = lower_bound.midpoint(upper_bound);
            match self.find_token_rates(middle) == rates {
                true => lower_bound = middle,
                false => upper_bound = middle,
            }
        }
        Some(upper_bound)
    }

    fn build_prices(&self) -> Option<Prices> {
        let standard_rates = self.find_token_rates(1)?;
        let variants = SERVICE_TIERS.map(|name| Self { service_tier: Some(name), ..*self });
        // The library returns the standard rates for an unknown service tier.
        let known_variants =
            variants.into_iter().filter(|query| query.find_token_rates(1) != Some(standard_rates));
        let mut tiers = Vec::new();
        for query in [*self].into_iter().chain(known_variants) {
            let service_tier = query.service_tier.map(String::from);
            let options = TierOptions { service_tier, ..TierOptions::default() };
            let find_next = |threshold: &u64| query.find_next_threshold((*threshold).max(1));
            for min_input_tokens in std::iter::successors(Some(0), find_next) {
                let rates = query.find_rates(min_input_tokens.max(1))?;
                tiers.push(Tier { options: options.clone(), min_input_tokens, rates });
            }
        }
        Some(Prices(tiers))
    }
}
