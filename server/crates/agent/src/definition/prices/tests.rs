use genai_prices::{Calculator, PriceRequest, UsageKey};
use runlog_proto::model::Usage;
use serde_json::{Value, json};

use super::*;
use crate::definition::ModelSettings;

/// 2027-01-08T00:00:00Z
const NOW: u64 = 1_799_366_400_000;

fn to_money(dollars: f64) -> Money {
    Money::from_dollars(dollars).unwrap()
}

fn get_prices(provider_id: &str, model: &str, configured_prices: Value) -> Prices {
    let configured_prices =
        ConfiguredPrices::from_config(&serde_json::from_value(configured_prices).unwrap());
    let entry = catalog::get_entry(provider_id, model, NOW).unwrap();
    configured_prices.unwrap_or_default().override_prices(Some(&entry.current))
}

#[test]
fn derived_rates_match_catalog_price_and_never_exceed_max_rates() {
    for provider_id in ["anthropic", "deepseek", "openai"] {
        let provider = Calculator::bundled().find_provider(Some(provider_id), None).unwrap();
        for model in provider.unwrap().models().step_by(4) {
            let Some(entry) = catalog::get_entry(provider_id, model.id(), NOW) else { continue };
            for (prompt_tokens, service_tier) in
                [(100_000, "default"), (100_001, "default"), (272_000, "flex"), (272_001, "fast")]
            {
                let counts = [
                    (UsageKey::INPUT_TOKENS, prompt_tokens as f64),
                    (UsageKey::CACHE_READ_TOKENS, 7_000.0),
                    (UsageKey::CACHE_WRITE_TOKENS, 3_000.0),
                    (UsageKey::OUTPUT_TOKENS, 500.0),
                ];
                let counts = counts.into();
                let request = PriceRequest::new(model.id(), &counts)
                    .with_provider_id(provider_id)
                    .with_timestamp(std::time::UNIX_EPOCH + std::time::Duration::from_millis(NOW))
                    .with_price_context("service_tier", service_tier);
                let expected = genai_prices::calculate(&request).unwrap().total_price;
                let usage = Usage {
                    prompt_tokens,
                    cached_tokens: 7_000,
                    cache_write_tokens: 3_000,
                    completion_tokens: 500,
                    ..Usage::default()
                };
                let options =
                    TierOptions { service_tier: Some(service_tier.into()), ..Default::default() };
                let rates = entry.current.select_rates(&options, prompt_tokens);
                let cost = rates.calculate_cost(&usage);
                assert!((cost.dollars() - expected).abs() < 1e-8, "{model:?} {service_tier}");
                let max_rates =
                    entry.peak.find_max_rates(&Default::default(), prompt_tokens).unwrap();
                assert!(cost <= max_rates.calculate_cost(prompt_tokens, 500), "{model:?}");
            }
        }
    }
}

#[test]
fn time_of_day_discount_applies_to_settlement_but_not_reservation() {
    let entry = catalog::get_entry("deepseek", "deepseek-v4-pro", NOW).unwrap();
    assert!(entry.peak.0[0].rates.output > entry.current.0[0].rates.output);
}

#[test]
fn configured_rates_scale_catalog_tiers_and_cache_rates() {
    let fast_tier = json!({"speed": "fast", "price_in_per_mtok": 6, "price_out_per_mtok": 60});
    let configured_prices =
        json!({"price_in_per_mtok": 1, "price_out_per_mtok": 10, "price_tiers": [fast_tier]});
    let prices = get_prices("anthropic", "claude-haiku-5-5", configured_prices);
    for (speed, input_tokens, expected) in [
        ("standard", 10, [1.0, 1.25, 10.0]),
        ("standard", 100_001, [5.0, 6.25, 50.0]),
        ("fast", 10, [6.0, 7.5, 60.0]),
        ("fast", 100_001, [30.0, 37.5, 300.0]),
    ] {
        let options = TierOptions { speed: Some(speed.into()), ..Default::default() };
        let rates = prices.select_rates(&options, input_tokens);
        assert_eq!([rates.input, rates.cache_write, rates.output], expected.map(to_money));
    }
}

#[test]
fn an_unknown_service_tier_is_settled_at_the_highest_known_rates() {
    let prices = get_prices("openai", "gpt-6-sol", json!({}));
    let select_rates = |name: &str| {
        prices
            .select_rates(&TierOptions { service_tier: Some(name.into()), ..Default::default() }, 9)
    };
    assert_eq!(select_rates("scale"), select_rates("priority"));
    assert_ne!(select_rates("scale"), select_rates("default"));
}

#[test]
fn loads_prices_from_format_3_definition() {
    let stored_json = json!({
        "provider": "p", "name": "m", "queue": "model/p", "lease_ttl_ms": 1, "max_attempts": 1,
        "max_input_tokens": null, "max_output_tokens": null,
        "prices": {"input": 1.0, "output": 10.0, "cached": 0.5, "cache_write": 2.0},
    });
    let settings: ModelSettings = serde_json::from_str(&stored_json.to_string()).unwrap();
    let rates = settings.get_prices(NOW).unwrap().select_rates(&TierOptions::default(), 1);
    let loaded_rates = [rates.input, rates.output, rates.cached, rates.cache_write];
    assert_eq!(loaded_rates, [1.0, 10.0, 0.5, 2.0].map(to_money));
    assert!(settings.is_priced());
}
