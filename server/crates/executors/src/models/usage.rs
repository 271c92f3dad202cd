//! Reads token counts and billing details from each provider's field names.

use runlog_proto::{
    Money,
    model::{Billing, Iteration, Usage},
};
use serde_json::Value;

use super::fields::{read_array, read_count};

/// Reads the usage of either OpenAI API. `input` and `output` are that API's field names.
pub fn read_openai_usage(usage: &Value, input: &str, output: &str) -> Usage {
    let max_count = |values: &[&Value]| values.iter().copied().map(read_count).max().unwrap_or(0);
    let [input_details, output_details] =
        [input, output].map(|name| &usage[format!("{name}_details")]);
    let prompt_tokens = read_count(&usage[input]);
    // Gemini and xAI bill reasoning as output, but count it only in the total.
    let non_prompt_tokens = read_count(&usage["total_tokens"]).saturating_sub(prompt_tokens);
    let non_prompt_tokens = if prompt_tokens > 0 { non_prompt_tokens } else { 0 };
    let completion_tokens = read_count(&usage[output]).max(non_prompt_tokens);
    let cached_tokens = max_count(&[
        &input_details["cached_tokens"],
        // DeepSeek, Moonshot, and Mistral's two forms.
        &usage["prompt_cache_hit_tokens"],
        &usage["cached_tokens"],
        &usage["num_cached_tokens"],
        &usage["prompt_token_details"]["cached_tokens"],
    ]);
    let cached_tokens = cached_tokens.min(prompt_tokens);
    let cache_write_counts =
        [&input_details["cache_write_tokens"], &input_details["created_cache_tokens"]];
    let cache_write_tokens = max_count(&cache_write_counts).min(prompt_tokens - cached_tokens);
    let long_ttl_tokens =
        read_count(&input_details["cache_write_tokens_details"]["ttl_12h_tokens"]);
    let reasoning_tokens = max_count(&[
        &output_details["reasoning_tokens"],
        &usage["output_tokens_details"]["reasoning_tokens"],
        &usage["reasoning_tokens"],
    ]);
    let unlisted_tokens = completion_tokens - read_count(&usage[output]);
    Usage {
        prompt_tokens,
        completion_tokens,
        cached_tokens,
        cache_write_tokens,
        cache_write_long_tokens: long_ttl_tokens.min(cache_write_tokens),
        reasoning_tokens: reasoning_tokens.max(unlisted_tokens).min(completion_tokens),
        prompt_audio_tokens: read_count(&input_details["audio_tokens"]).min(prompt_tokens),
        completion_audio_tokens: read_count(&output_details["audio_tokens"]).min(completion_tokens),
        web_search_requests: max_count(&[
            &usage["server_tool_use"]["web_search_requests"],
            &usage["server_tool_use_details"]["web_search_requests"],
        ]),
        ..Usage::default()
    }
}

/// `service_tier` is the sibling field of `usage`. Mistral puts it inside `usage`.
pub fn read_openai_billing(usage: &Value, service_tier: &Value) -> Billing {
    let service_tier = read_name(service_tier).or_else(|| read_name(&usage["service_tier"]));
    Billing { service_tier, reported_cost: read_openrouter_cost(usage), ..Billing::default() }
}

fn read_openrouter_cost(usage: &Value) -> Option<Money> {
    // Without `is_byok` it is another gateway's `cost`, whose unit is not known.
    let upstream_cost = match usage["is_byok"].as_bool()? {
        true => usage["cost_details"]["upstream_inference_cost"].as_f64()?,
        false => 0.0,
    };
    Money::from_dollars(usage["cost"].as_f64()? + upstream_cost).ok()
}

pub fn read_anthropic_usage(usage: &Value) -> (Usage, Billing) {
    let top_level_usage = read_anthropic_counts(usage);
    let mut billing = Billing {
        service_tier: read_name(&usage["service_tier"]),
        speed: read_name(&usage["speed"]),
        inference_geo: read_name(&usage["inference_geo"]).filter(|geo| geo != "not_available"),
        ..Billing::default()
    };
    let entries = read_array(&usage["iterations"]);
    if matches!(entries, [entry] if entry["type"] == "message") || entries.is_empty() {
        return (top_level_usage, billing);
    }
    // The top-level usage covers only the reply itself: no compaction, advisor or declined attempt.
    let mut iterations = Vec::from_iter(entries.iter().map(|entry| Iteration {
        model: read_name(&entry["model"]),
        usage: read_anthropic_counts(entry),
    }));
    let is_reply =
        |entry: &Value| entry["type"] == "message" || entry["type"] == "fallback_message";
    match entries.iter().rposition(is_reply) {
        Some(index) => {
            // These two counts are reported for the whole reply.
            let iteration_total = sum_iterations(&iterations);
            let last_usage = &mut iterations[index].usage;
            last_usage.reasoning_tokens +=
                top_level_usage.reasoning_tokens.saturating_sub(iteration_total.reasoning_tokens);
            last_usage.web_search_requests += top_level_usage
                .web_search_requests
                .saturating_sub(iteration_total.web_search_requests);
        }
        None if top_level_usage == Usage::default() => {}
        None => iterations.push(Iteration { model: None, usage: top_level_usage }),
    }
    let total = sum_iterations(&iterations);
    billing.iterations = iterations;
    (total, billing)
}

fn sum_iterations(iterations: &[Iteration]) -> Usage {
    iterations.iter().map(|iteration| iteration.usage).fold(Usage::default(), Usage::saturating_add)
}

fn read_anthropic_counts(usage: &Value) -> Usage {
    let cached_tokens = read_count(&usage["cache_read_input_tokens"]);
    let cache_write_tokens = read_count(&usage["cache_creation_input_tokens"]);
    let long_ttl_tokens = read_count(&usage["cache_creation"]["ephemeral_1h_input_tokens"]);
    // `input_tokens` excludes cache reads and cache writes.
    let uncached_tokens = read_count(&usage["input_tokens"]);
    let usage = Usage {
        prompt_tokens: uncached_tokens
            .saturating_add(cached_tokens)
            .saturating_add(cache_write_tokens),
        completion_tokens: read_count(&usage["output_tokens"]),
        cached_tokens,
        cache_write_tokens,
        cache_write_long_tokens: long_ttl_tokens.min(cache_write_tokens),
        reasoning_tokens: read_count(&usage["output_tokens_details"]["thinking_tokens"]),
        web_search_requests: read_count(&usage["server_tool_use"]["web_search_requests"]),
        ..Usage::default()
    };
    usage.totalled()
}

fn read_name(value: &Value) -> Option<String> {
    value.as_str().filter(|name| !name.is_empty()).map(Into::into)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_chat_usage(mut usage: Value) -> Usage {
        (usage["prompt_tokens"], usage["completion_tokens"]) = (10.into(), 2.into());
        read_openai_usage(&usage, "prompt_tokens", "completion_tokens")
    }

    #[test]
    fn cached_tokens_are_read_from_each_provider_field() {
        for usage in [
            json!({"prompt_tokens_details": {"cached_tokens": 4}}),
            json!({"prompt_token_details": {"cached_tokens": 4}}),
            json!({"prompt_cache_hit_tokens": 4}),
            json!({"num_cached_tokens": 4, "prompt_tokens_details": null}),
            json!({"cached_tokens": 4}),
        ] {
            assert_eq!(read_chat_usage(usage.clone()).cached_tokens, 4, "{usage}");
        }
    }

    #[test]
    fn reasoning_counted_only_in_total_is_added_to_output() {
        let usage = read_chat_usage(json!({"total_tokens": 50}));
        assert_eq!((usage.completion_tokens, usage.reasoning_tokens), (40, 38));
    }

    #[test]
    fn openrouter_cost_includes_byok_upstream_cost() {
        let details = json!({"upstream_inference_cost": 0.5});
        for (is_byok, expected) in
            [(json!(false), Some(0.25)), (json!(true), Some(0.75)), (json!(null), None)]
        {
            let usage = json!({"cost": 0.25, "is_byok": is_byok, "cost_details": details});
            assert_eq!(read_openrouter_cost(&usage).map(Money::dollars), expected);
        }
    }

    #[test]
    fn every_anthropic_iteration_counts_once() {
        let build_entry =
            |kind, input: u64| json!({"type": kind, "input_tokens": input, "output_tokens": 5});
        let mut advisor = build_entry("advisor_message", 700);
        advisor["model"] = "large".into();
        for (entries, expected_tokens, expected_count) in [
            (json!([build_entry("message", 30)]), 35, 0),
            (json!([build_entry("compaction", 9000), build_entry("message", 30)]), 9040, 2),
            (json!([build_entry("compaction", 9000)]), 9040, 2),
            (json!([advisor, build_entry("message", 30)]), 740, 2),
        ] {
            let usage = json!({"input_tokens": 30, "output_tokens": 5, "iterations": entries,
                               "output_tokens_details": {"thinking_tokens": 3}});
            let (total, billing) = read_anthropic_usage(&usage);
            assert_eq!(
                (total.total_tokens, total.reasoning_tokens),
                (expected_tokens, 3),
                "{usage}"
            );
            assert_eq!(billing.iterations.len(), expected_count);
            let model = billing.iterations.first().and_then(|iteration| iteration.model.as_deref());
            assert_eq!(model, entries[0]["model"].as_str());
        }
    }
}
