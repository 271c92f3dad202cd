//! A budget limits the whole run tree.

use std::sync::{Arc, Mutex};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use runlog_sdk::{
    Failure, ModelCall, Money, Provider, Run,
    catalog::{Budget, OutcomeKind},
    model::{Message, ModelReply, ModelResponse, ToolCall, Usage},
};
use runlog_tests::{mock_model, read_event_data, read_event_types};
use serde_json::json;

use crate::engine::{Fixture, get_error_reason, wait_for_outcome_kind};

/// Dollars per million input and output tokens, by model.
const PRICES: [(f64, f64); 4] = [(0.15, 0.6), (3.0, 15.0), (0.0, 2.5), (7.77, 0.013)];

/// The tokens and dollars that have been billed for each run.
type Charges = Arc<Mutex<Vec<(String, u64, f64)>>>;

/// Creates a provider that counts one token per three bytes and always uses its full output limit.
/// It always calls a tool, and occasionally fails after charging.
fn create_max_usage_provider(charges: Charges) -> Provider {
    Provider::new("greedy", move |call: ModelCall| {
        let prompt_tokens =
            serde_json::to_string(&(&call.messages, &call.request.tools)).unwrap().len() as u64 / 3;
        let completion_tokens =
            call.max_output_tokens.expect("every call under a budget has max_output_tokens");
        let (input_price, output_price) = PRICES[call.model.parse::<usize>().unwrap()];
        let cost =
            (prompt_tokens as f64 * input_price + completion_tokens as f64 * output_price) / 1e6;
        charges.lock().unwrap().push((
            call.context.run_id.to_string(),
            prompt_tokens + completion_tokens,
            cost,
        ));
        let is_complete = call.request.output_limit() == Some(completion_tokens);
        let response = ModelResponse {
            message: Message {
                tool_calls: vec![ToolCall::new("echo", json!({}))],
                ..Message::default()
            },
            usage: Usage { prompt_tokens, completion_tokens, ..Usage::default() },
            finish_reason: Some(if is_complete { "tool_calls" } else { "length" }.into()),
            ..Default::default()
        };
        let should_fail = call.context.attempt == 1 && call.messages.len() == 5;
        async move {
            if should_fail {
                return Err(Failure::new("TransientError", "the stream broke").retryable());
            }
            Ok(ModelReply { response, ..Default::default() })
        }
    })
}

async fn create_priced_fixture(charges: &Charges) -> Fixture {
    let models = PRICES.iter().enumerate().map(|(index, (input_price, output_price))| {
        (
            index.to_string(),
            json!({"price_in_per_mtok": input_price, "price_out_per_mtok": output_price}),
        )
    });
    let config = json!({"providers": {"greedy": {"api": "worker", "models": models.collect::<serde_json::Map<_, _>>()}}});
    Fixture::with_config(&config.to_string(), |worker| {
        worker.provider(create_max_usage_provider(charges.clone()))
    })
    .await
}

/// Starts a random run tree with random budgets, and returns each run with its budget. A run's id
/// begins with its parent's id.
async fn start_random_tree(fixture: &Fixture, seed: u64) -> Vec<(Run, Budget)> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut tree: Vec<(Run, Budget)> = Vec::new();
    for index in 0..rng.random_range(1..7) {
        let mut budget = Budget::default();
        match if index == 0 { rng.random_range(0..3) } else { rng.random_range(0..9) } {
            0 => budget.max_tokens = Some(rng.random_range(20_000..50_000)),
            1 => budget.max_cost = Money::from_dollars(rng.random_range(0.06..0.1)).ok(),
            2 => {
                (budget.max_tokens, budget.max_cost) =
                    (Some(40_000), Money::from_dollars(0.07).ok())
            }
            _ => {}
        }
        let (model, max_tokens) =
            (rng.random_range(0..PRICES.len()), rng.random_range(1_000..6_000));
        let agent = json!({"name": "greedy", "model": format!("greedy/{model}"), "tools": ["echo"], "max_turns": 1_000, "params": {"max_tokens": max_tokens}});
        let builder = fixture
            .client
            .start("")
            .definition(agent.to_string())
            .task("x".repeat(rng.random_range(0..600)))
            .budget(budget);
        let builder = match (index > 0).then(|| tree[rng.random_range(0..tree.len())].0.id()) {
            Some(parent) => builder.id(format!("{parent}{index}.")).parent(parent),
            None => builder.id(format!("{seed}.")),
        };
        // The parent's budget may already be exhausted.
        tree.extend(builder.await.ok().map(|run| (run, budget)));
    }
    tree
}

#[tokio::test(flavor = "multi_thread")]
async fn tree_usage_never_exceeds_its_limit_or_stops_far_below_it() {
    let charges = Charges::default();
    let fixture = create_priced_fixture(&charges).await;
    let trees =
        futures::future::join_all((0..30).map(|seed| start_random_tree(&fixture, seed))).await;
    assert!(trees.iter().any(|tree| tree.len() > 3));
    for tree in &trees {
        assert_eq!(
            wait_for_outcome_kind(&tree[0].0).await,
            OutcomeKind::BudgetExceeded,
            "seed {}",
            tree[0].0.id()
        );
    }
    for (run, budget) in trees.iter().flatten() {
        let (id, is_exhausted) =
            (run.id(), wait_for_outcome_kind(run).await == OutcomeKind::BudgetExceeded);
        let subtree_charges = charges
            .lock()
            .unwrap()
            .iter()
            .filter(|charge| charge.0.starts_with(id))
            .cloned()
            .collect::<Vec<_>>();
        let (tokens, cost) = subtree_charges
            .iter()
            .fold((0, 0.0), |sum, charge| (sum.0 + charge.1, sum.1 + charge.2));
        let usage_ratios = [
            budget.max_tokens.map(|max| tokens as f64 / max as f64),
            budget.max_cost.map(|max| cost / max.dollars()),
        ];
        let usage_ratio = usage_ratios.into_iter().flatten().fold(0.0, f64::max);
        assert!(usage_ratio <= 1.0, "run {id} was billed {usage_ratio} of {budget:?}");
        assert!(
            !is_exhausted || usage_ratio > 0.5,
            "run {id} was stopped at {usage_ratio} of {budget:?}"
        );
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn steps_are_reserved_before_execution() {
    let fixture = Fixture::new().await;
    let start_run = |max_steps| {
        let run = fixture
            .client
            .start("")
            .definition(mock_model::build_agent_definition(&["echo"]))
            .task(json!([vec![json!(["echo", {}]); 5]]).to_string());
        run.budget(Budget { max_steps: Some(max_steps), ..Budget::default() })
    };
    let run = start_run(4).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::BudgetExceeded);
    assert_eq!(
        (fixture.get_calls().len(), run.state().await.unwrap().ledger.unwrap().steps),
        (3, 4)
    );
    assert!(
        read_event_types(&run).await.ends_with(&["budget.exceeded".into(), "run.completed".into()])
    );
    assert_eq!(wait_for_outcome_kind(&start_run(7).await.unwrap()).await, OutcomeKind::Success);
    fixture.verify_store().await;
}

#[tokio::test]
async fn max_cost_requires_a_price_for_every_model_in_the_tree() {
    let charges = Charges::default();
    let fixture = create_priced_fixture(&charges).await;
    let budget = Budget { max_cost: Money::from_dollars(1.0).ok(), ..Budget::default() };
    let result = fixture.build_hanging_run().budget(budget).await;
    assert!(
        result.as_ref().is_err_and(|error| error.to_string().contains("pseudo/one has no price"))
    );
    assert_eq!(get_error_reason(result), "INVALID");

    let idle_group =
        runlog_sdk::Group::new("aaa.algo.waits", ["none"], |_, _| async { Ok(Vec::new()) });
    let _worker =
        runlog_sdk::Worker::new(fixture.client.clone()).group(idle_group).start().await.unwrap();
    let parent = fixture
        .client
        .start("")
        .definition("{name: waits, algorithm: external}")
        .budget(budget)
        .await
        .unwrap();
    let child = fixture.build_hanging_run().parent(parent.id()).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&child).await, OutcomeKind::Failed);
    assert_eq!(
        read_event_data(&child, "aaa.llm.failed").await[0]["error"]["type"],
        "LLMConfigError"
    );
    fixture.verify_store().await;
}
