//! Who can reach a chat, what it withholds, and invalid requests.

use futures::TryStreamExt;
use runlog_sdk::{Code, model::DeltaKind};

use super::*;

#[tokio::test]
async fn only_its_user_can_reach_a_chat() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    let mut stream = chat.send_text("m0", "Refund A1").await;
    fixture.take_model_call().await.reply_with_calls(&[("refund", json!({}))]);
    stream.read_to_end().await;
    let mut approval = stream.message.clone();
    approval["parts"][0]["approval"]["approved"] = true.into();

    // The statuses of a new message, an approval, the stream and the history.
    for (key, expected_statuses) in [
        ("invalid", [401, 401, 401, 401]),
        ("ann-without-read", [403, 403, 403, 403]),
        ("ann-without-run", [403, 403, 200, 200]),
        ("bob", [409, 404, 204, 200]),
        ("other-tenant", [404, 404, 204, 200]),
    ] {
        let chat = chat.with_key(key);
        let responses = [
            chat.post_messages(json!([build_user_message("m1", "Hello")])).await,
            chat.post_messages(json!([approval])).await,
            chat.request_stream().await,
            chat.send_request("/c", None).await,
        ];
        let statuses = responses.map(|response| response.status().as_u16());
        assert_eq!(statuses, expected_statuses, "{key}");
    }
    for key in ["bob", "other-tenant"] {
        assert!(chat.with_key(key).list_messages().await.is_empty());
    }
    let own_chat = fixture.open_chat("bobs").with_key("bob");
    assert_eq!(own_chat.post_messages(json!([approval])).await.status(), 400);
    assert_eq!(Chat { agent: "other", ..chat.clone() }.request_stream().await.status(), 404);
    chat.assert_history_matches(&stream).await;
}

#[tokio::test]
async fn an_end_user_can_cancel_a_turn_but_cannot_read_its_log() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    let mut stream = chat.send_text("m0", "Hello").await;
    let _model_call = fixture.take_model_call().await;

    let (user_run, operator_run) =
        (fixture.client.with_token("ann").run("c:t0"), fixture.client.run("c:t0"));
    assert!(format!("{:?}", runlog_tests::read_log(&operator_run).await).contains("PLUM"));
    let error = user_run.history(0).try_next().await.unwrap_err();
    assert_eq!(error.reason().as_deref(), Some("DENIED"));
    // `approve` allows `ReadPayload`, but only for a pending request.
    for seq in 0..operator_run.state().await.unwrap().next_seq {
        let request = v1::ReadPayloadRequest { run_id: "c:t0".into(), seq };
        let result = fixture.client.with_token("ann").engine().read_payload(request).await;
        assert_eq!(result.unwrap_err().code(), Code::PermissionDenied, "seq {seq}");
    }

    // The last request repeats the one before it.
    for (message_id, expected_status) in [("c", 400), ("c:t1", 404), ("c:t0", 204), ("c:t0", 204)] {
        let response = chat.send_request("/c/cancel", Some(json!({"messageId": message_id}))).await;
        assert_eq!(response.status(), expected_status, "{message_id}");
    }
    assert_eq!(stream.read_to_end().await["finishReason"], "interrupted");
}

#[tokio::test]
async fn an_admitted_request_completes_under_a_low_request_rate() {
    let limits = json!({"default": {"requests_per_s": 4, "burst": 1}});
    let mut fixture = Fixture::start(json!({"limits": limits})).await;
    let chat = fixture.open_chat("c");
    let response = runlog_tests::wait_until("the request to be admitted", async || {
        let response = chat.post_messages(json!([build_user_message("m0", "Hello")])).await;
        (response.status() != 429).then_some(response)
    });
    let mut stream = UiStream::new(response.await, json!([])).await;
    fixture.take_model_call().await.reply_with_text("Hi");
    assert_eq!(stream.read_to_end().await["finishReason"], "stop");
    assert_eq!(summarize_parts(&stream.message), ["text: Hi"]);
}

#[tokio::test]
async fn invalid_requests_are_rejected_with_their_cause() {
    let fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    let build_messages = |role, part| json!([{"id": "m", "role": role, "parts": [part]}]);
    let text = json!({"type": "text", "text": "Hello"});
    let file = json!({"type": "file", "mediaType": "text/plain", "url": "data:text/plain,a"});
    for (messages, expected_cause) in [
        (json!([]), "at least one message"),
        (json!([{"role": "user"}]), "missing field"),
        (json!([build_user_message("", "Hello")]), "must not be empty"),
        (json!([build_user_message("m", " ")]), "no text and no file"),
        (json!([build_user_message("m", &"x".repeat(1_100_000))]), "the limit is 1048576"),
        (build_messages("system", text.clone()), "is \"system\""),
        (build_messages("assistant", text), "not an assistant message"),
        (build_messages("user", json!({"type": "data-cart"})), "data-cart"),
        (build_messages("user", file), "base64"),
    ] {
        let (status, error) = read_error(chat.post_messages(messages).await).await;
        assert!(status == 400 && error.contains(expected_cause), "{status} {error}");
    }
    let (status, error) = read_error(chat.send_request("/c?page_token=x", None).await).await;
    assert!(status == 400 && error.contains("page_token"), "{status} {error}");
    assert_eq!(chat.request_stream().await.status(), 204);
}

#[tokio::test]
async fn a_chat_omits_what_guards_and_redaction_withhold() {
    let guard = json!({"name": "codes", "regex": {"code": "CODE-\\d+"}, "action": "redact"});
    for (config, secret) in
        [(json!({"guards": [guard]}), "CODE-17"), (json!({"redaction": {}}), "ann@example.com")]
    {
        let mut fixture = Fixture::start(config).await;
        let chat = fixture.open_chat("c");
        let mut stream = chat.send_text("m0", &format!("Use {secret}")).await;
        let model_call = fixture.take_model_call().await;
        let arguments = json!({"value": secret});
        model_call.call.deltas.push_kind(DeltaKind::Reasoning, secret);
        let kind = DeltaKind::Arguments { index: 0, name: "lookup" };
        model_call.call.deltas.push_kind(kind, &arguments.to_string());
        let question = json!({"question": "Which?"});
        model_call.reply_with_calls(&[("lookup", arguments), ("ask_user", question)]);
        stream.read_to_end().await;
        let parts = stream.message["parts"].as_array_mut().unwrap();
        let question = parts.iter_mut().find(|part| part["type"] == "tool-ask_user").unwrap();
        question["output"] = secret.into();
        let mut next_stream = chat.continue_message(&stream.message).await;
        let model_call = fixture.take_model_call().await;
        model_call.call.deltas.push(secret);
        model_call.reply_with_text(&format!("It is {secret}"));
        next_stream.read_to_end().await;

        let output = json!([stream.chunks, next_stream.chunks, chat.list_messages().await]);
        let output = output.to_string();
        assert!(!output.contains(secret) && !output.contains("PLUM"), "{output}");
        for expected in ["Use [REDACTED", "It is [REDACTED", "Blocked: "] {
            assert!(output.contains(expected), "{output}");
        }
    }
}
