//! Tests the requests that providers receive.

use runlog_sdk::v1::NewEvent;
use runlog_tests::{read_event_data, wait_for_events};

use super::*;

#[tokio::test]
async fn p3_long_call_ids_with_colons_get_short_stable_wire_ids() {
    let fixture = Fixture::new(build_two_turn_handler(Reply::default())).await;
    let ids = [0, 1].map(|n| format!("call_tenant:{}:turn:7_{n}", "x".repeat(60)));
    let calls = ids.each_ref().map(|id| json!({"id": id, "name": "odd.name"}));
    let results =
        ids.each_ref().map(|id| json!({"role": "tool", "tool_call_id": id, "content": "1"}));
    let input = json!({"messages": [{"role": "user", "content": "Go."},
                                    {"role": "assistant", "tool_calls": calls}, results[0], results[1]]});
    for api in APIS {
        let mut bodies = Vec::new();
        for _ in 0..2 {
            let outcome =
                wait_for_outcome(&fixture.start_run(api, json!({}), input.clone()).await).await;
            assert_eq!(outcome.kind, OutcomeKind::Success, "{api}: {outcome:?}");
            bodies.push(fixture.get_last_request_body());
        }
        assert_eq!(bodies[0], bodies[1]);
    }
}

#[tokio::test]
async fn params_cannot_raise_the_budget_output_limit() {
    let fixture = Fixture::new(build_two_turn_handler(Reply::text("Hi."))).await;
    let params = json!({"max_completion_tokens": 90_000, "n": 4, "temperature": 0.5});
    for (api, name) in APIS.into_iter().zip(["max_tokens", "max_output_tokens", "max_tokens"]) {
        fixture
            .run_expecting_success(api, json!({"params": params, "budget": {"max_tokens": 3000}}))
            .await;
        let body = fixture.get_last_request_body();
        assert!((1..3000).contains(&body[name].as_u64().unwrap()), "{body}");
        let sent_params = ["max_completion_tokens", "n", "temperature"].map(|name| &body[name]);
        assert_eq!(json!(sent_params), json!([null, null, 0.5]));
    }
}

#[tokio::test]
async fn provider_state_is_opt_in_and_falls_back_when_it_is_lost() {
    let add_storing_provider = |config: &mut Value| {
        config["providers"]["storing"] = config["providers"][RESPONSES].clone();
        config["providers"]["storing"]["store"] = true.into();
    };
    let fixture = Fixture::with_config(add_storing_provider, |request| {
        request.build_response(&match request.index {
            0 | 2 | 4 => Reply::call("echo", "{}"),
            3 => Reply::call("gated", "{}"),
            _ => Reply::text("Done."),
        })
    })
    .await;
    let read_states = async |run| {
        let replies = read_event_data(run, "aaa.llm.completed").await;
        Value::from_iter(replies.iter().map(|reply| json!([reply["state"], reply["state_id"]])))
    };
    let stateless_run = fixture.run_expecting_success(RESPONSES, json!({})).await;
    assert_eq!(read_states(&stateless_run).await, json!([[null, null], [null, null]]));
    assert_eq!(fixture.get_last_request_body()["store"], false);

    let run = fixture.start_run("storing", json!({}), json!({"task": "Go."})).await;
    let call = wait_for_events(&run, "aaa.approval.requested", 1).await.remove(0);
    let continuation_body = fixture.get_last_request_body();
    let result =
        json!({"type": "function_call_output", "call_id": "call_mock_2_0", "output": "{}"});
    assert_eq!(
        (&continuation_body["input"], &continuation_body["instructions"]),
        (&json!([result]), &json!("Be brief."))
    );
    fixture.mock.expire_responses();
    run.approve(call["call_id"].as_str().unwrap()).await.unwrap();
    assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success);
    let expected = json!([
        ["fresh", "resp_2"],
        ["continued", "resp_3"],
        ["fallback", "resp_4"],
        ["continued", "resp_5"]
    ]);
    assert_eq!(read_states(&run).await, expected);
}

#[tokio::test]
async fn anthropic_prompts_are_marked_for_caching() {
    let fixture = Fixture::new(build_two_turn_handler(Reply::call("echo", "{}"))).await;
    fixture.run_expecting_success(ANTHROPIC, json!({})).await;
    let body = fixture.get_last_request_body();
    for block in [&body["system"][0], &body["messages"][2]["content"][0]] {
        assert_eq!(block["cache_control"], json!({"type": "ephemeral"}));
    }
}

#[tokio::test]
async fn attachments_are_encoded_for_each_api_or_fail_the_call() {
    const PNG: &str = "iVBORw0KGgo=";
    let fixture = Fixture::new(build_two_turn_handler(Reply::text("Seen."))).await;
    let image = json!({"type": "image", "media_type": "image/png", "data": PNG});
    let file = json!({"type": "file", "media_type": "application/pdf", "data": "JVBERg==",
                      "name": "/home/ann/bill.pdf"});
    let url = format!("data:image/png;base64,{PNG}");
    for (api, part, pointer, expected) in [
        (CHAT, &image, "/messages/1/content/1/image_url/url", url.as_str()),
        (RESPONSES, &image, "/input/0/content/1/image_url", &url),
        (RESPONSES, &file, "/input/0/content/1/filename", "bill.pdf"),
        (ANTHROPIC, &image, "/messages/0/content/1/source/data", PNG),
        (ANTHROPIC, &file, "/messages/0/content/1/type", "document"),
    ] {
        let run = fixture
            .start_run(api, json!({}), json!({"task": "Look.", "attachments": [part]}))
            .await;
        assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success);
        assert_eq!(fixture.get_last_request_body().pointer(pointer).unwrap(), expected);
    }
    let run =
        fixture.start_run(CHAT, json!({}), json!({"task": "Look.", "attachments": [file]})).await;
    assert!(wait_for_outcome(&run).await.reason.unwrap().starts_with("UnsupportedModality"));
    assert_eq!(fixture.mock.requests().len(), 5);
}

#[tokio::test]
async fn response_schema_is_encoded_for_each_api() {
    let fixture = Fixture::new(build_two_turn_handler(Reply::text(r#"{"n":1}"#))).await;
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}},
                        "required": ["n"], "additionalProperties": false});
    let client = fixture.server.create_client();
    for (api, pointer) in [
        (CHAT, "/response_format/json_schema/schema"),
        (RESPONSES, "/text/format/schema"),
        (ANTHROPIC, "/output_config/format/schema"),
    ] {
        let model = format!("{api}/m");
        let request = json!({"model": model, "response_schema": schema,
                             "messages": [{"role": "user", "content": "Count."}]});
        let data = json!({"request": request, "tag": "t"}).to_string();
        let request_event =
            NewEvent { r#type: "aaa.llm.requested".into(), data, ..Default::default() };
        let handler = move |_, _| std::future::ready(Ok(vec![request_event.clone()]));
        let group = runlog_sdk::Group::new(format!("aaa.algo.{api}"), ["aaa.run.started"], handler);
        let _worker = runlog_sdk::Worker::new(client.clone()).group(group).start().await.unwrap();
        let agent = json!({"name": api, "algorithm": "external", "model": model});
        client.put_agent(agent.to_string()).await.unwrap();
        let run = client.start(api).await.unwrap();
        let reply = wait_for_events(&run, "aaa.llm.completed", 1).await.remove(0);
        assert_eq!(reply["response"]["message"]["content"], r#"{"n":1}"#);
        assert_eq!(fixture.get_last_request_body().pointer(pointer), Some(&schema));
    }
}

#[tokio::test]
async fn a_forced_tool_choice_applies_to_the_first_reply() {
    let force_in_config = |config: &mut Value| {
        for api in APIS {
            config["providers"][api]["models"]["forced"] =
                json!({"params": {"tool_choice": "required"}});
        }
    };
    let fixture = Fixture::with_config(force_in_config, |request| {
        let is_forced = !request.body["tool_choice"].to_string().contains("auto");
        request.build_response(&if is_forced {
            Reply::call("echo", "{}")
        } else {
            Reply::text("Done.")
        })
    })
    .await;
    for api in APIS {
        let named_choice = json!({"type": "function", "function": {"name": "echo"}});
        for fields in [
            json!({"params": {"tool_choice": "required"}}),
            json!({"params": {"tool_choice": named_choice}}),
            json!({"model": format!("{api}/forced")}),
        ] {
            let run = fixture.run_expecting_success(api, fields).await;
            assert_eq!(read_event_data(&run, "aaa.tool.completed").await.len(), 1, "{api}");
        }
    }
}

#[tokio::test]
async fn a_schema_with_a_top_level_any_of_is_flattened_and_still_enforced() {
    let set_schema = |config: &mut Value| {
        let build_branch =
            |name: &str| json!({"properties": {name: {"type": "string"}}, "required": [name]});
        config["tools"]["echo"]["parameters"] =
            json!({"type": "object", "anyOf": [build_branch("id"), build_branch("name")]});
    };
    let calls = [r#"{"name":"a"}"#, "{}"].map(|arguments| ("echo".into(), arguments.into()));
    let fixture = Fixture::with_config(
        set_schema,
        build_two_turn_handler(Reply { calls: calls.into(), ..Reply::default() }),
    )
    .await;
    for api in APIS {
        let run = fixture.run_expecting_success(api, json!({})).await;
        assert_eq!(
            read_event_data(&run, "aaa.tool.completed").await[0]["result"],
            json!({"name": "a"})
        );
        assert_eq!(
            read_event_data(&run, "aaa.tool.failed").await[0]["error"]["type"],
            "InvalidArguments"
        );
    }
    assert_eq!(fixture.mock.rejections(), [""; 0]);
}
