//! Tests how a provider's reply is recorded in the log.

use runlog_tests::{
    mocks::{get_items, model::build_stream_response},
    process::read_lines,
    read_event_data, wait_for_events,
};

use super::*;

#[tokio::test]
async fn every_api_calls_a_tool_answers_and_is_priced() {
    let fixture =
        Fixture::new(build_two_turn_handler(Reply::call("echo", r#"{"word": "héllo"}"#))).await;
    for (api, stream) in list_api_variants() {
        let run = fixture.run_expecting_success(api, json!({"stream": stream})).await;
        assert_eq!(
            read_event_data(&run, "aaa.tool.completed").await[0]["result"],
            json!({"word": "héllo"})
        );
        let replies = read_event_data(&run, "aaa.llm.completed").await;
        let (response, usage) = (&replies[1]["response"], &replies[1]["usage"]);
        assert_eq!(response["message"]["content"], "All done now.");
        assert_eq!(response["finish_reason"], "stop");
        let counts = ["prompt_tokens", "cached_tokens", "total_tokens"].map(|name| &usage[name]);
        assert_eq!(counts, [100, 40, 120], "{api}");
        // Only the Anthropic mock writes to the cache: 10 tokens, at one dollar more per million.
        assert_eq!(replies[1]["cost"], if api == ANTHROPIC { 0.00029 } else { 0.00028 });

        let deltas = read_event_data(&run, "aaa.llm.delta").await;
        let text: String = deltas.iter().filter_map(|delta| delta["text"].as_str()).collect();
        assert_eq!(text, if stream { "All done now." } else { "" }, "{api}");
    }
    fixture.verify_store().await;
}

fn build_chunk(delta: Value) -> Value {
    json!({"choices": [{"delta": delta}]})
}

#[tokio::test]
async fn p1_two_streamed_calls_stay_separate_with_any_ids_and_indexes() {
    let fixture = Fixture::new(|request| {
        if has_tool_result(request) {
            return request.build_response(&Reply::text("Done."));
        }
        let calls = ["echo", "other"].into_iter().zip(get_items(&request.body["labels"]));
        let chunks = calls.flat_map(|(name, labels)| {
            let (mut first_fragment, mut second_fragment) =
                (labels.clone(), json!({"index": labels["index"]}));
            first_fragment["function"] = json!({"name": name, "arguments": "{\"by\":"});
            second_fragment["function"] = json!({"arguments": format!("{name:?}}}")});
            [first_fragment, second_fragment]
                .map(|fragment| build_chunk(json!({"tool_calls": [fragment]})))
        });
        build_stream_response(chunks.chain(["[DONE]".into()]).collect())
    })
    .await;
    for labels in [
        json!([{"id": "a"}, {"id": "b"}]),
        json!([{"id": "a", "index": 0}, {"id": "b", "index": 0}]),
        json!([{}, {}]),
    ] {
        let run = fixture
            .run_expecting_success(CHAT, json!({"stream": true, "params": {"labels": labels}}))
            .await;
        let calls = read_event_data(&run, "aaa.tool.requested").await;
        let calls =
            Value::from_iter(calls.iter().map(|call| json!([call["name"], call["arguments"]])));
        assert_eq!(
            calls,
            json!([["echo", {"by": "echo"}], ["other", {"by": "other"}]]),
            "{labels}"
        );
    }
}

#[tokio::test]
async fn p4_usage_is_counted_once_and_estimated_if_missing() {
    let fixture = Fixture::new(|request| {
        let usage = json!({"prompt_tokens": 7, "completion_tokens": 3});
        let (usage_position, text_chunk) =
            (&request.body["usage_in"], build_chunk(json!({"content": "Hello there."})));
        let get_usage_for =
            |name: &str| (*usage_position == name || usage_position == "both").then_some(&usage);
        let finish_chunk =
            json!({"choices": [{"finish_reason": "stop"}], "usage": get_usage_for("finish")});
        build_stream_response(vec![
            text_chunk,
            finish_chunk,
            json!({"choices": [], "usage": get_usage_for("last")}),
            "[DONE]".into(),
        ])
    })
    .await;
    for usage_position in ["last", "finish", "both", "none"] {
        let run = fixture
            .run_expecting_success(
                CHAT,
                json!({"stream": true, "params": {"usage_in": usage_position}}),
            )
            .await;
        let usage = &read_event_data(&run, "aaa.llm.completed").await[0]["usage"];
        let ledger = run.state().await.unwrap().ledger.unwrap();
        assert_eq!(usage["estimated"] == true, usage_position == "none");
        if usage_position == "none" {
            assert!(usage["completion_tokens"] == 4 && ledger.tokens > 4 && ledger.cost > 0.0);
        } else {
            assert_eq!((ledger.tokens, ledger.cost), (10, 0.000037), "{usage_position}");
        }
    }
}

#[tokio::test]
async fn p6_truncated_call_is_not_executed_and_the_model_receives_an_error() {
    let truncated_reply = Reply { is_truncated: true, ..Reply::call("echo", r#"{"body":"Dear"#) };
    let fixture = Fixture::new(build_two_turn_handler(truncated_reply)).await;
    for (api, stream) in list_api_variants() {
        let run = fixture.run_expecting_success(api, json!({"stream": stream})).await;
        let reply = &read_event_data(&run, "aaa.llm.completed").await[0]["response"];
        assert_eq!(reply["finish_reason"], "length");
        assert!(reply["message"]["tool_calls"][0]["raw_arguments"].is_string());
        assert!(fixture.get_last_request_body().to_string().contains("InvalidArguments"), "{api}");
    }
    assert_eq!(read_lines(&fixture.environment.resolve_path("echoed")), [""; 0]);
    assert_eq!(fixture.mock.rejections(), [""; 0]);
}

#[tokio::test]
async fn p7_reasoning_survives_a_restart_and_goes_only_to_its_provider() {
    const REASONING: &str = "First: look it up.\n Then say \"so\".";
    let first_reply = Reply { reasoning: Some(REASONING.into()), ..Reply::call("gated", "{}") };
    let duplicate_providers = |config: &mut Value| {
        for api in APIS {
            config["providers"][format!("other-{api}")] = config["providers"][api].clone();
        }
    };
    let mut fixture =
        Fixture::with_config(duplicate_providers, build_two_turn_handler(first_reply)).await;
    let mut pending_runs = Vec::new();
    for (api, stream) in list_api_variants() {
        let run = fixture.start_run(api, json!({"stream": stream}), json!({"task": "Go."})).await;
        let call = wait_for_events(&run, "aaa.approval.requested", 1).await.remove(0);
        pending_runs.push((api, run, call["call_id"].as_str().unwrap().to_owned()));
    }
    fixture.server.restart().await;

    let is_reasoning_sent =
        || fixture.get_last_request_body().to_string().contains(&json!(REASONING).to_string());
    for (api, run, call_id) in pending_runs {
        run.approve(&call_id).await.unwrap();
        assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success);
        assert!(is_reasoning_sent(), "{api}");

        let reply =
            read_event_data(&run, "aaa.llm.completed").await[0]["response"]["message"].take();
        let messages = json!([{"role": "user", "content": "Go."}, reply,
                              {"role": "tool", "tool_call_id": call_id, "content": "{}"}]);
        let other_provider_run = fixture
            .start_run(&format!("other-{api}"), json!({}), json!({"messages": messages}))
            .await;
        assert_eq!(wait_for_outcome(&other_provider_run).await.kind, OutcomeKind::Success);
        assert!(!is_reasoning_sent(), "{api}");
    }
    // The mock checks signatures, and that each reasoning item precedes the item that it belongs
    // to.
    assert_eq!(fixture.mock.rejections(), [""; 0]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_scripted_model_retries_streams_and_obeys_its_limit() {
    let directory = tempfile::tempdir().unwrap();
    let script = directory.path().join("replies.yaml");
    let replies = "replies:
      - {turn: 1, until_attempt: 1, error: {type: RateLimited, message: Busy.}}
      - {turn: 1, tool_calls: [{name: echo, arguments: {n: 1}}], usage: {completion_tokens: 1}}
      - {after: tool, contains: '1', text: 'It said {{last}}', usage: {completion_tokens: 10}}";
    std::fs::write(&script, replies).unwrap();
    let add_scripted_provider = |config: &mut Value| {
        config["providers"]["s"] = json!({"api": "scripted", "script": script})
    };
    let fixture =
        Fixture::with_config(add_scripted_provider, build_two_turn_handler(Reply::default())).await;

    let (run, complete_outcome) = fixture.run_to_completion("s", json!({"stream": true})).await;
    assert_eq!(complete_outcome.value.decode::<Value>().unwrap()["text"], r#"It said {"n":1}"#);
    assert_eq!(
        read_event_data(&run, "runlog.llm.attempt_failed").await[0]["error"]["type"],
        "RateLimited"
    );
    assert!(!read_event_data(&run, "aaa.llm.delta").await.is_empty());
    let (_, truncated_outcome) =
        fixture.run_to_completion("s", json!({"params": {"max_tokens": 5}})).await;
    assert_eq!(truncated_outcome.kind, OutcomeKind::NoSolution);
    assert_eq!(truncated_outcome.value.decode::<Value>().unwrap()["text"], "It said");
}
