//! Rate limits, the reaction to a 429, and fallback models.

use futures::TryStreamExt;
use runlog_sdk::v1;
use runlog_tests::{
    mocks::model::{Reply, build_error_response},
    read_event_data, wait_for_events, wait_until,
};
use serde_json::{Value, json};

use super::{CHAT, Fixture, build_two_turn_handler, has_tool_result, wait_for_outcome};

/// Waits until `expected_count` calls wait in the queue named `name`.
async fn wait_for_backlog(fixture: &Fixture, name: &str, expected_count: u64) {
    wait_until("the calls to be queued", async || {
        let request = v1::ListQueuesRequest::default();
        let response = fixture.server.create_client().engine().list_queues(request).await.unwrap();
        let mut queues = response.into_inner().queues.into_iter();
        queues.find(|queue| queue.name == name && queue.waiting == expected_count)
    })
    .await;
}

#[tokio::test]
async fn limit_of_a_model_or_a_tool_holds_only_its_own_calls_and_survives_a_restart() {
    let set_limits = |config: &mut Value| {
        config["providers"][CHAT]["models"]["slow"] = json!({"requests_per_min": 1});
        config["providers"][CHAT]["models"]["small"] = json!({"tokens_per_min": 10});
        config["tools"]["echo"]["requests_per_min"] = 1.into();
    };
    let mut fixture = Fixture::with_config(set_limits, |request| {
        let has_tools = request.body["tools"].is_array() && !has_tool_result(request);
        request.build_response(&if has_tools {
            Reply::call("echo", "{}")
        } else {
            Reply::text("Done.")
        })
    })
    .await;
    let agents = [
        json!({"model": "openai-chat/slow", "tools": []}),
        json!({"model": "openai-chat/small", "tools": []}),
        json!({}),
    ];
    for agent in &agents {
        fixture.run_expecting_success(CHAT, agent.clone()).await;
    }
    fixture.server.restart().await;
    for agent in &agents {
        fixture.start_run(CHAT, agent.clone(), json!({"task": "Go."})).await;
    }
    wait_for_backlog(&fixture, "echo", 1).await;
    wait_for_backlog(&fixture, CHAT, 2).await;
    fixture.run_expecting_success(CHAT, json!({"tools": []})).await;
    assert_eq!(fixture.mock.requests().len(), 6);
    let limits = fixture.server.create_client().rate_limits().await.unwrap();
    let names = Vec::from_iter(limits.iter().map(|limit| [&*limit.name, &*limit.model]));
    assert_eq!(names, [[CHAT, "slow"], [CHAT, "small"], ["echo", ""]]);
    let exhausted = Some(v1::RateUsage { limit_per_min: 1, used: 1 });
    assert_eq!([limits[0].requests, limits[2].requests], [exhausted; 2]);
    assert!(limits[1].requests.is_none() && limits[1].tokens.unwrap().used > 0, "{limits:?}");
    fixture.verify_store().await;
}

#[tokio::test]
async fn rejection_pauses_other_callers_of_the_model_and_those_with_a_fallback_use_it() {
    let fixture = Fixture::new(|request| match request.index {
        0 => {
            let mut response = build_error_response(429, "Slow down.");
            response.headers_mut().insert("retry-after", "60".parse().unwrap());
            response
        }
        _ => request.build_response(&Reply::text("Done.")),
    })
    .await;
    let first_run = fixture.start_run(CHAT, json!({}), json!({"task": "Go."})).await;
    wait_for_events(&first_run, "runlog.llm.attempt_failed", 1).await;
    fixture.start_run(CHAT, json!({}), json!({"task": "Go."})).await;
    wait_for_backlog(&fixture, CHAT, 1).await;
    fixture.run_expecting_success(CHAT, json!({"fallback_models": ["openai-chat/other"]})).await;
    let models = fixture.mock.requests().into_iter().map(|request| request.body["model"].clone());
    assert_eq!(Vec::from_iter(models), ["m", "other"]);
    let limits = fixture.server.create_client().rate_limits().await.unwrap();
    assert!(matches!(&limits[..], [limit] if limit.model == "m" && limit.throttled), "{limits:?}");
    fixture.verify_store().await;
}

#[tokio::test]
async fn fallback_of_another_provider_continues_a_tool_loop_and_is_billed_separately() {
    let reply_normally = build_two_turn_handler(Reply::call("echo", "{}"));
    let fixture = Fixture::new(move |request| {
        match request.api == runlog_tests::mocks::model::Api::OpenaiChat && has_tool_result(request)
        {
            true => build_error_response(503, "Down."),
            false => reply_normally(request),
        }
    })
    .await;
    let node_agent = json!({"name": "inner", "tools": ["echo"]});
    let agent = json!({
        "name": "outer", "algorithm": "workflow", "nodes": [{"id": "a", "agent": node_agent}],
        "model": "openai-chat/m", "fallback_models": ["anthropic/m"], "budget": {"max_cost": 1},
    });
    let client = fixture.server.create_client();
    let run = client.start("").definition(agent.to_string()).task("Go.").await.unwrap();
    assert_eq!(wait_for_outcome(&run).await.kind.to_string(), "success");
    assert_eq!(fixture.mock.rejections(), [""; 0]);
    let child_id = read_event_data(&run, "aaa.child.started").await[0]["child_run_id"].take();
    let failures =
        read_event_data(&client.run(child_id.as_str().unwrap()), "runlog.llm.attempt_failed").await;
    let fallbacks =
        Vec::from_iter(failures.iter().map(|failure| failure["fallback_model"].as_str()));
    assert_eq!(fallbacks, [None, None, Some("anthropic/m")]);
    let query = v1::ListUsageRequest { by: vec!["model".into()], ..Default::default() };
    let rows: Vec<_> = client.usage(query).try_collect().await.unwrap();
    let steps = Vec::from_iter(rows.iter().map(|row| (row.model(), row.steps)));
    assert_eq!(steps, [("", 1), ("anthropic/m", 1), ("openai-chat/m", 1)]);
    let tokens: u64 = rows.iter().map(|row| row.tokens).sum();
    assert_eq!(tokens, run.state().await.unwrap().ledger.unwrap().tokens);
    fixture.verify_store().await;
}
