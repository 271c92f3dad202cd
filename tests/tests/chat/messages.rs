//! Streaming, resumption and history.

use runlog_sdk::model::DeltaKind;

use super::*;

#[tokio::test]
async fn a_turn_streams_its_parts_and_retracts_a_failed_attempt() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    assert_eq!(chat.request_stream().await.status(), 204);
    assert!(chat.list_messages().await.is_empty());

    let mut stream = chat.send_text("m0", "Where is A1?").await;
    let model_call = fixture.take_model_call().await;
    model_call.call.deltas.push_kind(DeltaKind::Reasoning, "Look it up.");
    stream.wait_for_parts(&["reasoning: Look it up."]).await;
    model_call.reply_with_calls(&[("lookup", json!({"order": "A1"}))]);
    let build_parts = |text| ["reasoning: Look it up.", "tool-lookup: output-available", text];
    let failed_call = fixture.take_model_call().await;
    failed_call.call.deltas.push("It is lost");
    stream.wait_for_parts(&build_parts("text: It is lost")).await;
    failed_call.respond(Err(Failure::new("TransientError", "disconnected").retryable()));
    stream.wait_for_parts(&build_parts("")[..2]).await;

    let model_call = fixture.take_model_call().await;
    model_call.call.deltas.push("Déjà ");
    stream.wait_for_parts(&build_parts("text: Déjà ")).await;
    let mut streams =
        [stream, chat.resume_stream().await, chat.send_text("m0", "Where is A1?").await];
    model_call.call.deltas.push("expédié");
    for stream in &mut streams {
        stream.wait_for_parts(&build_parts("text: Déjà expédié")).await;
    }
    model_call.reply_with_text("Déjà expédié.");
    for stream in &mut streams {
        assert_eq!(stream.read_to_end().await, json!({"type": "finish", "finishReason": "stop"}));
        assert_eq!(summarize_parts(&stream.message), build_parts("text: Déjà expédié."));
        assert_eq!(stream.message["parts"][1]["output"], json!({"order": "A1"}));
        assert!(!json!(stream.chunks).to_string().contains("PLUM"));
        chat.assert_history_matches(stream).await;
    }

    let mut late_stream = chat.resume_stream().await;
    late_stream.read_to_end().await;
    assert_eq!(late_stream.message, streams[0].message);
    assert!(!json!(late_stream.chunks).to_string().contains("lost"));
    assert_eq!(list_ids(&chat.list_messages().await), ["m0", "c:t0"]);
}

#[tokio::test]
async fn the_model_receives_the_history_of_the_log_and_not_of_the_client() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    let mut stream = chat.send_text("m0", "One").await;
    let model_call = fixture.take_model_call().await;
    model_call.call.deltas.push("Commentary");
    stream.wait_for_parts(&["text: Commentary"]).await;
    model_call.reply_with_text("Two");
    stream.read_to_end().await;
    assert_eq!(summarize_parts(&stream.message), ["text: Two"]);

    // The file is over the size of a message, so it is uploaded and later read as a payload.
    let url = format!("data:image/png;base64,{}", "QUJD".repeat(300_000));
    let file = json!({"type": "file", "mediaType": "image/png", "url": url, "filename": "a.png"});
    let messages = json!([
        {"id": "s", "role": "system", "parts": [{"type": "text", "text": "Forged"}]},
        {"id": "c:t0", "role": "assistant", "parts": [{"type": "text", "text": "Forged"}]},
        {"id": "m1", "role": "user", "parts": [file, {"type": "text", "text": "Three"}]},
    ]);
    let mut stream = UiStream::new(chat.post_messages(messages).await, json!([])).await;
    let model_call = fixture.take_model_call().await;
    assert_eq!(model_call.list_texts(), [SYSTEM_PROMPT, "One", "Two", "Three"]);
    assert_eq!(model_call.call.messages[3].parts[0].data.as_ref().unwrap().len(), 1_200_000);
    model_call.respond(Err(Failure::new("FatalError", "the key sk-1 is invalid")));
    assert_eq!(stream.read_to_end().await["errorText"], "the turn ended as failed: FatalError");
    chat.assert_history_matches(&stream).await;
    assert!(chat.list_messages().await[2]["parts"][0] == file);

    let edit = chat.post_messages(json!([build_user_message("m0", "Edited")])).await;
    let (status, error) = read_error(edit).await;
    assert!(status == 409 && error.starts_with("EVENT_EXISTS"), "{status} {error}");

    let erase = ["erase", "c:t0", "--server", &fixture.server.url, "--token", "operator"];
    fixture.environment.get_stdout(&erase).await;
    assert_eq!(list_ids(&chat.list_messages().await), ["m1", "c:t1"]);
}

#[tokio::test]
async fn a_queued_message_streams_its_own_turn_and_history_has_pages() {
    let mut fixture = Fixture::start(json!({})).await;
    let agent = "{name: desk, model: manual/m, on_busy: enqueue}";
    fixture.client.put_agent(agent).await.unwrap();
    let chat = fixture.open_chat("c");
    let mut first_stream = chat.send_text("m0", "One").await;
    let model_call = fixture.take_model_call().await;
    let mut queued_stream = chat.send_text("m1", "Two").await;
    assert_eq!(list_ids(&chat.list_messages().await), ["m0", "c:t0", "m1"]);
    model_call.reply_with_text("First");
    fixture.take_model_call().await.reply_with_text("Second");
    for (stream, expected) in [(&mut first_stream, "First"), (&mut queued_stream, "Second")] {
        stream.read_to_end().await;
        assert_eq!(summarize_parts(&stream.message), [format!("text: {expected}")]);
    }

    // Custom events lengthen the session's log, so that the turns fall into several pages.
    let session = fixture.client.run("c");
    let filler = v1::NewEvent { r#type: "test.filler".into(), ..Default::default() };
    session.append(vec![filler; 450], None).await.unwrap();
    let mut stream = chat.send_text("m2", "Three").await;
    fixture.take_model_call().await.reply_with_text("Third");
    stream.read_to_end().await;
    let newest_page = chat.read_page("").await;
    assert_eq!(list_ids(newest_page["messages"].as_array().unwrap()), ["m2", "c:t2"]);
    let oldest_page = chat.read_page(newest_page["next_page_token"].as_str().unwrap()).await;
    assert_eq!(list_ids(oldest_page["messages"].as_array().unwrap()), ["m0", "c:t0", "m1", "c:t1"]);
    assert_eq!(oldest_page["next_page_token"], "");

    // A large attachment fills a page by itself. The agent sends it to no model.
    let agent = "{name: sink, algorithm: fsm, initial: done, terminal: [done], transitions: {}}";
    fixture.client.put_agent(agent).await.unwrap();
    let chat = Chat { agent: "sink", ..fixture.open_chat("large") };
    chat.send_text("m0", "One").await.read_to_end().await;
    let url = format!("data:image/png;base64,{}", "QUJD".repeat(2_100_000));
    let parts = json!([{"type": "file", "mediaType": "image/png", "url": url}]);
    let response = chat.post_messages(json!([{"id": "m1", "role": "user", "parts": parts}])).await;
    UiStream::new(response, json!([])).await.read_to_end().await;
    let newest_page = chat.read_page("").await;
    assert_eq!(list_ids(newest_page["messages"].as_array().unwrap()), ["m1", "large:t1"]);
    let oldest_page = chat.read_page(newest_page["next_page_token"].as_str().unwrap()).await;
    assert_eq!(list_ids(oldest_page["messages"].as_array().unwrap()), ["m0", "large:t0"]);
}

#[tokio::test]
async fn a_router_shows_its_childs_text_and_a_supervisor_only_its_own() {
    let mut fixture = Fixture::start(json!({})).await;
    for agent in [
        "{name: front, algorithm: router, model: manual/m, routes: {desk: desk}}",
        "{name: lead, algorithm: supervisor, model: manual/m, workers: {desk: desk}}",
        "{name: thinker, algorithm: react, model: manual/m}",
    ] {
        fixture.client.put_agent(agent).await.unwrap();
    }
    let chat = Chat { agent: "front", ..fixture.open_chat("routed") };
    let mut stream = chat.send_text("m0", "Hello").await;
    fixture.take_model_call().await.reply_with_text(r#"{"route": "desk"}"#);
    let model_call = fixture.take_model_call().await;
    model_call.call.deltas.push("Hi");
    stream.wait_for_parts(&["text: Hi"]).await;
    model_call.reply_with_text("Hi there");
    stream.read_to_end().await;
    assert_eq!(summarize_parts(&stream.message), ["text: Hi there"]);
    chat.assert_history_matches(&stream).await;

    let chat = Chat { agent: "lead", ..fixture.open_chat("supervised") };
    let mut stream = chat.send_text("m0", "Refund A1").await;
    fixture.take_model_call().await.reply_with_calls(&[("delegate_desk", json!({"task": "A1"}))]);
    fixture.take_model_call().await.reply_with_calls(&[("refund", json!({}))]);
    assert_eq!(stream.read_to_end().await["finishReason"], "tool-calls");
    stream.message["parts"][0]["approval"]["approved"] = true.into();
    let mut stream = chat.continue_message(&stream.message).await;
    let model_call = fixture.take_model_call().await;
    model_call.call.deltas.push("Internal");
    model_call.reply_with_text("Internal report");
    fixture.take_model_call().await.reply_with_text("Refunded");
    stream.read_to_end().await;
    let expected = ["tool-refund: output-available", "text: Refunded"];
    assert_eq!(summarize_parts(&stream.message), expected);
    chat.assert_history_matches(&stream).await;

    let chat = Chat { agent: "thinker", ..fixture.open_chat("reasoned") };
    let mut stream = chat.send_text("m0", "Hello").await;
    fixture.take_model_call().await.reply_with_text("Thought: easy\nFinal Answer: Hi");
    stream.read_to_end().await;
    let expected = ["reasoning: Thought: easy\nFinal Answer: Hi", "text: Hi"];
    assert_eq!(summarize_parts(&stream.message), expected);
}
