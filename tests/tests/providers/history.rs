//! Transcripts from other models, failed turns and tools that return images.

use runlog_sdk::v1;
use runlog_tests::mocks::model::build_error_response;

use super::*;

const PNG: &str = "iVBORw0KGgo=";

/// Runs an agent on `messages`, asserts that it succeeds, and returns the last request body.
async fn send_messages(fixture: &Fixture, api: &str, fields: Value, messages: &Value) -> Value {
    let outcome =
        wait_for_outcome(&fixture.start_run(api, fields, json!({"messages": messages})).await)
            .await;
    assert_eq!(outcome.kind, OutcomeKind::Success, "{api}: {outcome:?}");
    fixture.get_last_request_body()
}

fn build_exchange(mut result: Value) -> Value {
    (result["role"], result["tool_call_id"]) = ("tool".into(), "a".into());
    json!([{"role": "user", "content": "Go."},
           {"role": "assistant", "tool_calls": [{"id": "a", "name": "echo"}]}, result])
}

fn build_image(media_type: &str, data: &str) -> Value {
    json!({"type": "image", "media_type": media_type, "data": data})
}

#[tokio::test]
async fn an_irregular_history_becomes_a_valid_request_that_loses_no_text() {
    let fixture = Fixture::new(|request| request.build_response(&Reply::text("Fine."))).await;
    let build_call = |id| json!({"id": id, "name": "withdrawn.tool", "provider_id": "theirs"});
    let opaque_state = json!({"provider": "elsewhere", "data": {"api": "anthropic", "places": []}});
    let messages = json!([
        {"role": "user", "content": "text1"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "text2"},
        {"role": "user", "content": "text3"},
        {"role": "assistant", "tool_calls": [build_call("a"), build_call("unanswered")], "opaque": opaque_state},
        {"role": "tool", "tool_call_id": "no_such_call", "content": "text4"},
        {"role": "tool", "tool_call_id": "a", "content": "text5"},
        {"role": "user", "content": "text6"},
        {"role": "assistant", "tool_calls": [build_call("a")]},
        {"role": "tool", "tool_call_id": "a", "content": "text7"},
        {"role": "assistant", "content": " \n"},
        {"role": "assistant"},
        {"role": "user", "content": "text8"},
    ]);
    for api in APIS {
        for fields in [json!({}), json!({"tools": []})] {
            let body = send_messages(&fixture, api, fields, &messages).await.to_string();
            assert!((1..=8).all(|n| body.matches(&format!("text{n}")).count() == 1), "{body}");
            assert!(!body.contains("theirs") && !body.contains(r#""text":" \n""#), "{body}");
        }
    }
    assert_eq!(fixture.mock.rejections(), [""; 0]);
}

#[tokio::test]
async fn a_failed_result_is_flagged_where_the_api_has_a_flag() {
    let fixture = Fixture::new(build_two_turn_handler(Reply::default())).await;
    for (api, is_error) in APIS.into_iter().flat_map(|api| [(api, true), (api, false)]) {
        let parts = [build_image("image/png", PNG)];
        let messages =
            build_exchange(json!({"content": "No.", "is_error": is_error, "parts": parts}));
        let body = send_messages(&fixture, api, json!({}), &messages).await.to_string();
        assert_eq!(body.contains("is_error"), is_error && api == ANTHROPIC, "{body}");
        assert!(body.contains(PNG), "{body}");
    }
    assert_eq!(fixture.mock.rejections(), [""; 0]);
}

#[tokio::test]
async fn a_tools_image_is_sent_as_an_image_or_replaced_by_a_note() {
    let add_text_model = |config: &mut Value| {
        config["providers"][CHAT]["models"]["text"] = json!({"modalities": []})
    };
    let fixture = Fixture::with_config(add_text_model, |request| {
        match request.body["model"] == "unlisted" && request.body.to_string().contains(PNG) {
            true => build_error_response(500, "Image input is not supported."),
            false => request.build_response(&Reply::text("Seen.")),
        }
    })
    .await;
    let parts = [build_image("image/png", PNG), build_image("image/gif", "AAAA")];
    let messages = build_exchange(json!({"content": "A chart.", "parts": parts}));
    for (api, pointer) in [
        (CHAT, "/messages/4/content/1/image_url/url"),
        (RESPONSES, "/input/2/output/1/image_url"),
        (ANTHROPIC, "/messages/2/content/0/content/1/source/data"),
    ] {
        let body = send_messages(&fixture, api, json!({}), &messages).await;
        assert!(body.pointer(pointer).unwrap().as_str().unwrap().ends_with(PNG), "{body}");
        assert_eq!(body.to_string().matches("was omitted").count(), 1, "{body}");
    }
    for model in ["text", "unlisted"] {
        let fields = json!({"model": format!("{CHAT}/{model}")});
        let body = send_messages(&fixture, CHAT, fields, &messages).await.to_string();
        assert!(!body.contains(PNG) && body.matches("was omitted").count() == 2, "{body}");
    }
}

#[tokio::test]
async fn a_request_is_adjusted_to_what_a_strict_server_requires() {
    let fixture = Fixture::new(|request| {
        let (body, messages) = (&request.body, request.body["messages"].to_string());
        if messages.matches(r#""role":"system""#).count() > 1 {
            build_error_response(500, "System message must be at the beginning.")
        } else if !messages.contains("skip_thought_signature_validator") {
            build_error_response(400, "Function call is missing a thought_signature.")
        } else if !messages.contains("reasoning_content") {
            build_error_response(400, "reasoning_content is missing in an assistant message.")
        } else if body.get("stream_options").is_some() {
            build_error_response(422, "Extra inputs are not permitted: stream_options")
        } else if messages.matches("tool_call_id").count() == 1 {
            request.build_response(&Reply::call("echo", "{}"))
        } else {
            request.build_response(&Reply::text("Accepted."))
        }
    })
    .await;
    let mut messages = build_exchange(json!({"content": "1"}));
    for (index, text) in [(1, "A note."), (0, "Be brief.")] {
        messages.as_array_mut().unwrap().insert(index, json!({"role": "system", "content": text}));
    }
    let body = send_messages(&fixture, CHAT, json!({"stream": true}), &messages).await;
    assert_eq!(body["messages"][1]["content"], "Go.\n\nA note.");
    assert_eq!(
        fixture.mock.requests().len(),
        4 + 2,
        "the second call must not repeat a rejected request"
    );
}

#[tokio::test]
async fn session_continues_after_a_failed_turn_and_an_empty_reply() {
    let fixture = Fixture::new(|request| match request.index % 5 {
        0 => request.build_response(&Reply::call("echo", r#"{"order": "A1"}"#)),
        1 => build_error_response(400, "The first turn fails."),
        2 => request.build_response(&Reply { is_truncated: true, ..Reply::default() }),
        3 => request.build_response(&Reply::default()),
        _ => request.build_response(&Reply::text("Here it is.")),
    })
    .await;
    let client = fixture.server.create_client();
    for api in APIS {
        let agent = json!({"name": api, "model": format!("{api}/m"), "tools": ["echo"]});
        client.put_agent(agent.to_string()).await.unwrap();
        let settings = v1::CreateSessionRequest { agent: api.into(), ..Default::default() };
        let session = client.create_session(settings).await.unwrap();
        for expected in [OutcomeKind::Failed, OutcomeKind::NoSolution, OutcomeKind::Success] {
            let turn = session.send("Find my order.").await.unwrap();
            assert_eq!(
                with_timeout("the reply", turn.reply()).await.unwrap().kind,
                expected,
                "{api}"
            );
        }
        let body = fixture.get_last_request_body().to_string();
        assert!(body.contains("A1") && body.matches("Find my order.").count() == 3, "{body}");
    }
    assert_eq!(fixture.mock.rejections(), [""; 0]);
}
