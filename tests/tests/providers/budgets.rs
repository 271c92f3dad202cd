//! Tests budgets against each API's billing: prices, tiers, parameters, and long prompts and
//! replies.

use axum::{Json, response::IntoResponse};
use runlog_sdk::{catalog::OutcomeKind, model::ModelRequest, v1};
use runlog_tests::{
    mocks::model::{Api, Reply, Request},
    read_event_data,
};
use serde_json::{Value, json};

use crate::providers::{
    ANTHROPIC, APIS, CHAT, Fixture, RESPONSES, build_two_turn_handler, wait_for_outcome,
};

const HAIKU: &str = "anthropic/claude-haiku-5-5";

fn get_output_limit(request: &Request) -> Option<u64> {
    ModelRequest::OUTPUT_LIMIT_PARAMS.iter().find_map(|name| request.body[name].as_u64())
}

/// Builds a response body with the given token counts and the additional usage fields in `details`.
fn build_body_with_usage(
    request: &Request,
    reply: &Reply,
    [input_tokens, output_tokens]: [u64; 2],
    details: Value,
) -> Value {
    let mut body = reply.build_body(request);
    body["usage"] = match request.api {
        Api::OpenaiChat => {
            json!({"prompt_tokens": input_tokens, "completion_tokens": output_tokens})
        }
        _ => json!({"input_tokens": input_tokens, "output_tokens": output_tokens}),
    };
    body["usage"].as_object_mut().unwrap().extend(details.as_object().cloned().unwrap_or_default());
    body
}

/// Starts a fixture whose mock reports the usage in the agent's `params.metadata`.
async fn start_usage_reporting_fixture(configure: impl FnOnce(&mut Value)) -> Fixture {
    Fixture::with_config(configure, |request| {
        let metadata = &request.body["metadata"];
        let tokens = [metadata["input"].as_u64().unwrap_or(10), 1_000];
        let mut body =
            build_body_with_usage(request, &Reply::text("Hi."), tokens, metadata["usage"].clone());
        body["service_tier"] = metadata["service_tier"].clone();
        Json(body).into_response()
    })
    .await
}

async fn get_ledger(run: &runlog_sdk::Run) -> v1::Ledger {
    run.state().await.unwrap().ledger.unwrap()
}

async fn assert_exhausted_without_request(
    fixture: &Fixture,
    provider: &str,
    fields: Value,
    task: &str,
) {
    let request_count = fixture.mock.requests().len();
    let run = fixture.start_run(provider, fields.clone(), json!({"task": task})).await;
    assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::BudgetExceeded, "{fields}");
    assert_eq!(fixture.mock.requests().len(), request_count, "{fields}");
}

#[tokio::test]
async fn b1_max_cost_is_rejected_unless_input_and_output_have_prices() {
    let models = json!({
        "input": {"price_in_per_mtok": 1}, "output": {"price_out_per_mtok": 1},
        "cache": {"price_cached_in_per_mtok": 1},
        "free": {"price_in_per_mtok": 0, "price_out_per_mtok": 0},
    });
    let fixture =
        start_usage_reporting_fixture(|config| config["providers"][CHAT]["models"] = models).await;
    for name in ["input", "output", "cache", "unlisted"] {
        let agent =
            json!({"name": "a", "model": format!("{CHAT}/{name}"), "budget": {"max_cost": 0.001}});
        let builder =
            fixture.server.create_client().start("").definition(agent.to_string()).task("Go.");
        let error = builder.await.err().unwrap().to_string();
        assert!(error.contains(&format!("{name} has no price: set both")), "{error}");
    }
    assert!(fixture.mock.requests().is_empty());
    fixture
        .run_expecting_success(
            CHAT,
            json!({"model": format!("{CHAT}/free"), "budget": {"max_cost": 0}}),
        )
        .await;
}

#[tokio::test]
async fn b2_parameters_are_reserved_wherever_they_are_set() {
    let schema = json!({"type": "object", "description": "word ".repeat(2_000)});
    let params = json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}});
    let fixture = start_usage_reporting_fixture(|config| {
        config["providers"][CHAT]["models"]["large"] = json!({"params": params});
        config["providers"][RESPONSES]["params"] = json!({"text": {"format": schema}});
    })
    .await;
    let budget = json!({"max_tokens": 2_000});
    for (provider, fields) in [
        (CHAT, json!({"budget": budget, "params": params})),
        (CHAT, json!({"budget": budget, "model": format!("{CHAT}/large")})),
        (RESPONSES, json!({"budget": budget})),
        (ANTHROPIC, json!({"budget": budget, "params": {"output_config": {"format": schema}}})),
    ] {
        assert_exhausted_without_request(&fixture, provider, fields, "Go.").await;
    }
    let fields_without_format = json!({"model": format!("{CHAT}/large"), "budget": budget, "params": {"response_format": null}});
    fixture.run_expecting_success(CHAT, fields_without_format).await;
    fixture.verify_store().await;
}

#[tokio::test]
async fn b3_a_prompt_above_its_reservation_is_never_sent() {
    let configure = |config: &mut Value| {
        config["tools"]["echo"] = json!({"command": ["sh", "-c", "yes word | head -c 400000"]});
        for api in APIS {
            config["providers"][api]["models"]["m"]["max_input_tokens"] = 32_000.into();
        }
    };
    let fixture =
        Fixture::with_config(configure, build_two_turn_handler(Reply::call("echo", "{}"))).await;
    for api in APIS {
        let request_count = fixture.mock.requests().len();
        let (_, outcome) =
            fixture.run_to_completion(api, json!({"budget": {"max_tokens": 50_000}})).await;
        assert_eq!(outcome.kind, OutcomeKind::BudgetExceeded, "{api}");
        assert_eq!(fixture.mock.requests().len(), request_count + 1, "{api}");
    }
    let task = "word ".repeat(80_000);
    assert_exhausted_without_request(&fixture, CHAT, json!({"budget": {"max_cost": 0.2}}), &task)
        .await;

    // With a budget that covers the prompt, the request is the same as without a budget.
    let body_lengths = [json!({}), json!({"max_tokens": 5_000_000})].map(async |budget| {
        fixture.run_expecting_success(CHAT, json!({"budget": budget})).await;
        fixture.get_last_request_body()["messages"].to_string().len()
    });
    let [unlimited_length, limited_length] = body_lengths;
    assert_eq!(unlimited_length.await, limited_length.await);
    fixture.verify_store().await;
}

fn use_catalog(config: &mut Value) {
    config["providers"][ANTHROPIC]["price_catalog"] = "anthropic".into();
    config["providers"][CHAT]["price_catalog"] = "openai".into();
    config["providers"][CHAT]["models"]["tiered"] = json!({
        "price_in_per_mtok": 1, "price_out_per_mtok": 10,
        "price_tiers": [
            {"above_input_tokens": 5_000, "price_in_per_mtok": 5, "price_out_per_mtok": 50},
            {"speed": "fast", "price_in_per_mtok": 2, "price_out_per_mtok": 20},
        ],
    });
}

#[tokio::test]
async fn b4_a_reply_is_settled_at_the_rates_that_applied() {
    let fixture = start_usage_reporting_fixture(use_catalog).await;
    let (catalog_model, tiered_model) = (&*format!("{CHAT}/gpt-6-sol"), &*format!("{CHAT}/tiered"));
    let long_ttl_usage = json!({"cache_creation_input_tokens": 1_000,
                            "cache_creation": {"ephemeral_1h_input_tokens": 1_000}});
    // Each reply has 1,000 output tokens. The last two columns are the output rate and the cost.
    for (model, mut params, metadata, output_rate, cost) in [
        (HAIKU, json!({}), json!({"input": 100_000}), 0.5, 0.0105),
        (HAIKU, json!({}), json!({"input": 200_000}), 2.5, 0.1025),
        (
            HAIKU,
            json!({}),
            json!({"input": 0, "usage": {"cache_creation_input_tokens": 1_000}}),
            0.5,
            0.000_625,
        ),
        (HAIKU, json!({}), json!({"input": 0, "usage": long_ttl_usage}), 0.5, 0.0007),
        (catalog_model, json!({"service_tier": "priority"}), json!({"input": 1_000}), 20.0, 0.024),
        (
            catalog_model,
            json!({"service_tier": "priority"}),
            json!({"input": 1_000, "service_tier": "default"}),
            10.0,
            0.012,
        ),
        (catalog_model, json!({}), json!({"input": 300_000, "service_tier": "flex"}), 7.5, 0.6075),
        (tiered_model, json!({}), json!({"input": 6_000}), 50.0, 0.08),
        (tiered_model, json!({"speed": "fast"}), json!({"input": 6_000}), 100.0, 0.16),
    ] {
        params["metadata"] = metadata;
        let fields = json!({"model": model, "params": params, "budget": {"max_cost": 100}});
        let run = fixture.run_expecting_success(CHAT, fields.clone()).await;
        let reply = read_event_data(&run, "aaa.llm.completed").await.remove(0);
        assert_eq!(
            (&reply["rates"][0]["output"], &reply["cost"]),
            (&json!(output_rate), &json!(cost)),
            "{fields}"
        );
        assert_eq!(get_ledger(&run).await.cost, cost);
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn b4_a_call_reserves_the_highest_rates_that_can_apply() {
    let fixture = start_usage_reporting_fixture(use_catalog).await;
    let sol = &*format!("{CHAT}/gpt-6-sol");
    let long_ttl = json!({"cache_control": {"type": "ephemeral", "ttl": "1h"}});
    // The last column is the input price per million tokens at which the prompt must be reserved.
    for (model, params, prompt_bytes, input_rate) in [
        (HAIKU, json!({}), 90_000, 0.125),
        (HAIKU, json!({}), 110_000, 0.625),
        (HAIKU, long_ttl, 90_000, 0.2),
        (sol, json!({"service_tier": "default"}), 90_000, 2.5),
        (sol, json!({"service_tier": "priority"}), 90_000, 5.0),
        (sol, json!({}), 90_000, 5.0),
    ] {
        let (task, cost) = ("x".repeat(prompt_bytes), prompt_bytes as f64 * input_rate / 1e6);
        let build_fields = |max_cost: f64| json!({"model": model, "params": params, "budget": {"max_cost": max_cost}});
        assert_exhausted_without_request(&fixture, CHAT, build_fields(cost), &task).await;
        let run = fixture.start_run(CHAT, build_fields(cost * 1.1), json!({"task": task})).await;
        assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success, "{model} {params}");
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn b4_parameter_with_unbounded_cost_is_rejected() {
    let fixture = start_usage_reporting_fixture(|_| {}).await;
    for (provider, name, value) in [
        (ANTHROPIC, "speed", json!("fast")),
        (ANTHROPIC, "inference_geo", json!("us")),
        (ANTHROPIC, "context_management", json!({"edits": [{"type": "compact_20260112"}]})),
        (ANTHROPIC, "mcp_servers", json!([{"name": "s"}])),
        (CHAT, "service_tier", json!("priority")),
        (CHAT, "web_search_options", json!({})),
        (CHAT, "models", json!(["other"])),
        (CHAT, "modalities", json!(["text", "audio"])),
    ] {
        let fields = json!({"params": {name: value}, "budget": {"max_cost": 100}});
        let (_, reason) = fixture.run_expecting_failure(provider, fields).await;
        assert!(reason.contains(name), "{reason}");
    }
    assert!(fixture.mock.requests().is_empty());
    fixture.run_expecting_success(CHAT, json!({"params": {"web_search_options": {}}})).await;
    fixture
        .run_expecting_success(
            ANTHROPIC,
            json!({"params": {"speed": "fast"}, "budget": {"max_tokens": 99_999}}),
        )
        .await;
    fixture.verify_store().await;
}

#[tokio::test]
async fn b5_every_iteration_counts_at_its_own_rates() {
    let fixture = start_usage_reporting_fixture(use_catalog).await;
    let iterations = json!([
        {"type": "compaction", "input_tokens": 200_000, "output_tokens": 2_000},
        {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": 1_000, "output_tokens": 0},
        {"type": "message", "input_tokens": 10, "output_tokens": 1_000},
    ]);
    let params = json!({"metadata": {"usage": {"iterations": iterations}}});
    let run =
        fixture.run_expecting_success(ANTHROPIC, json!({"model": HAIKU, "params": params})).await;
    let ledger = get_ledger(&run).await;
    assert_eq!((ledger.tokens, ledger.cost), (204_010, 0.110_501));
    let fields = json!({"model": HAIKU, "params": params, "budget": {"max_tokens": 100_000}});
    assert_eq!(
        fixture.run_to_completion(ANTHROPIC, fields).await.1.kind,
        OutcomeKind::BudgetExceeded
    );
    fixture.verify_store().await;
}

/// Starts a fixture whose mock needs `output_tokens` for a reply, which is also a valid judge
/// verdict.
async fn start_long_reply_fixture(
    output_tokens: u64,
    configure: impl FnOnce(&mut Value),
) -> Fixture {
    Fixture::with_config(configure, move |request| {
        let generated_tokens =
            get_output_limit(request).map_or(output_tokens, |limit| limit.min(output_tokens));
        let is_truncated = generated_tokens < output_tokens;
        let text = if is_truncated { "{" } else { r#"{"violation": false}"# };
        let reply = Reply { is_truncated, ..Reply::text(text) };
        Json(build_body_with_usage(request, &reply, [10, generated_tokens], json!({})))
            .into_response()
    })
    .await
}

#[tokio::test]
async fn b6_a_large_budget_truncates_neither_a_reply_nor_a_verdict() {
    let judge = json!({"name": "judge", "stages": ["output"],
                       "llm_judge": {"model": format!("{CHAT}/m"), "policies": {"rude": "No insults."}}});
    let fixture =
        start_long_reply_fixture(20_000, |config| config["guards"] = json!([judge])).await;
    for api in APIS {
        for budget in [json!({}), json!({"max_cost": 100}), json!({"max_tokens": 1_000_000})] {
            let run = fixture.run_expecting_success(api, json!({"budget": budget})).await;
            assert_eq!(get_ledger(&run).await.tokens, 2 * 20_010, "{api} {budget}");
        }
    }
    // Here the first limit of each call is too low.
    let run = fixture.run_expecting_success(CHAT, json!({"budget": {"max_tokens": 75_000}})).await;
    let failures = read_event_data(&run, "runlog.llm.attempt_failed").await;
    assert_eq!(
        Vec::from_iter(failures.iter().map(|failure| &failure["error"]["type"])),
        ["OutputTruncated"; 2]
    );
    let discarded_tokens: u64 =
        failures.iter().map(|failure| failure["usage"]["total_tokens"].as_u64().unwrap()).sum();
    assert_eq!(get_ledger(&run).await.tokens, 2 * 20_010 + discarded_tokens);
    fixture.verify_store().await;
}

#[tokio::test]
async fn b6_only_an_exhausted_budget_or_a_stated_limit_truncates_a_reply() {
    let fixture = start_long_reply_fixture(200_000, |config| {
        config["providers"][RESPONSES]["params"] = json!({"max_output_tokens": 150_000});
    })
    .await;
    let budget = json!({"budget": {"max_cost": 100}});
    let run = fixture.run_expecting_success(CHAT, budget.clone()).await;
    assert_eq!(
        read_event_data(&run, "aaa.llm.completed").await[0]["usage"]["completion_tokens"],
        200_000
    );

    let (run, _) = fixture.run_to_completion(RESPONSES, budget).await;
    assert_eq!(get_ledger(&run).await.tokens, 150_010);

    let (run, outcome) =
        fixture.run_to_completion(CHAT, json!({"budget": {"max_tokens": 100_000}})).await;
    assert_eq!(outcome.kind, OutcomeKind::BudgetExceeded);
    assert!((90_000..=100_000).contains(&get_ledger(&run).await.tokens));
    fixture.verify_store().await;
}
