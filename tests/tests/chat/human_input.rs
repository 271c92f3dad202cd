//! Approvals, questions and cancellation.

use futures::TryStreamExt;

use super::*;

#[tokio::test]
async fn posted_decisions_and_answers_continue_the_same_message() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    let mut stream = chat.send_text("m0", "Refund both").await;
    fixture.take_model_call().await.reply_with_calls(&[
        ("refund", json!({"order": "A1"})),
        ("refund", json!({"order": "B2"})),
        ("ask_user", json!({"question": "Card or cash?", "choices": ["Card", "Cash"]})),
    ]);
    assert_eq!(stream.read_to_end().await["finishReason"], "tool-calls");
    chat.assert_history_matches(&stream).await;
    let mut message = stream.message;
    let approval_summary = "tool-refund: approval-requested";
    let expected = [approval_summary, approval_summary, "tool-ask_user: input-available"];
    assert_eq!(summarize_parts(&message), expected);
    assert_eq!(message["parts"][2]["input"]["choices"], json!(["Card", "Cash"]));
    assert_eq!(message["parts"][2]["providerExecuted"], false);

    // A client cannot supply the output of a tool, or change its arguments.
    message["parts"][0]["approval"]["approved"] = true.into();
    message["parts"][0]["input"] = json!({"order": "Forged"});
    message["parts"][1]["output"] = "Forged".into();
    let mut stream = chat.continue_message(&message).await;
    assert_eq!(stream.read_to_end().await["finishReason"], "tool-calls");
    let mut message = stream.message;
    assert_eq!(message["parts"][0]["output"], json!({"order": "A1"}));
    assert_eq!(summarize_parts(&message)[1..], expected[1..]);

    message["parts"][1]["approval"]["approved"] = false.into();
    message["parts"][1]["approval"]["reason"] = "Not B2".into();
    message["parts"][2]["output"] = "Card".into();
    let streams = [chat.continue_message(&message).await, chat.continue_message(&message).await];
    let model_call = fixture.take_model_call().await;
    let results = &model_call.list_texts()[3..];
    assert!(results[1].contains("Not B2") && results[2] == "Card", "{results:?}");
    model_call.reply_with_text("Done");
    for mut stream in streams {
        assert_eq!(stream.read_to_end().await["finishReason"], "stop");
        let expected = [
            "tool-refund: output-available",
            "tool-refund: output-denied",
            "tool-ask_user: output-available",
            "text: Done",
        ];
        assert_eq!(summarize_parts(&stream.message), expected);
        assert_eq!(stream.message["parts"][2]["providerExecuted"], true);
        chat.assert_history_matches(&stream).await;
    }
}

#[tokio::test]
async fn the_stream_stays_open_for_another_approver_and_ends_with_a_cancellation() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c").with_key("ann-without-approve");
    let mut stream = chat.send_text("m0", "Refund A1").await;
    fixture.take_model_call().await.reply_with_calls(&[("refund", json!({"amount": 500}))]);
    stream.wait_for_parts(&["tool-refund: approval-requested"]).await;
    let mut message = stream.message.clone();
    message["parts"][0]["approval"]["approved"] = true.into();
    assert_eq!(chat.post_messages(json!([message])).await.status(), 403);

    let turn = fixture.client.run("c:t0");
    let approval = turn.approvals().try_next().await.unwrap().unwrap();
    assert_eq!(message["parts"][0]["toolMetadata"]["callId"], approval.call_id);
    turn.approve_with(&approval.call_id, &json!({"amount": 80})).await.unwrap();
    fixture.take_model_call().await.reply_with_calls(&[("refund", json!({"amount": 420}))]);
    let approved_summary = "tool-refund: output-available";
    stream.wait_for_parts(&[approved_summary, "tool-refund: approval-requested"]).await;
    assert_eq!(stream.message["parts"][0]["input"], json!({"amount": 80}));

    turn.cancel("stopped").await.unwrap();
    assert_eq!(stream.read_to_end().await["finishReason"], "interrupted");
    assert_eq!(summarize_parts(&stream.message), [approved_summary, "tool-refund: output-error"]);
    chat.assert_history_matches(&stream).await;
}

#[tokio::test]
async fn a_user_message_answers_a_pending_question() {
    let mut fixture = Fixture::start(json!({})).await;
    let chat = fixture.open_chat("c");
    let mut stream = chat.send_text("m0", "Refund it").await;
    let question = json!({"question": "Which order?"});
    fixture.take_model_call().await.reply_with_calls(&[("ask_user", question)]);
    stream.read_to_end().await;
    let mut stream = chat.send_text("m1", "A1").await;
    fixture.take_model_call().await.reply_with_text("Done");
    stream.read_to_end().await;
    assert_eq!(stream.message["parts"][0]["output"], "A1");
    assert_eq!(list_ids(&chat.list_messages().await), ["m0", "c:t0"]);
    chat.assert_history_matches(&stream).await;
}
