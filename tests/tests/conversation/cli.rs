//! The commands, without a terminal.

use std::process::Stdio;

use runlog_tests::with_timeout;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::{AGENT, CONFIG, Fixture, wait_for_approval, wait_for_question};

#[tokio::test]
async fn commands_list_answer_and_correct() {
    let mut fixture = Fixture::start(CONFIG).await;
    let session = fixture.create_session(AGENT).await;
    session.send("Hello.").await.unwrap();
    let arguments = json!({"question": "Which?", "choices": ["A1", "B2"]});
    fixture.take_model_call().await.reply_with_call("ask_user", arguments);
    let call_id = wait_for_question(session.run()).await.call_id;
    assert!(fixture.get_stdout(&["questions"]).await.contains("Which? [A1 | B2]"));
    let row: Value =
        serde_json::from_str(&fixture.get_stdout(&["questions", "s", "--json"]).await).unwrap();
    assert_eq!([&row["run_id"], &row["call_id"], &row["question"]], ["s:t0", &*call_id, "Which?"]);
    fixture.get_stdout(&["answer", "s:t0", &call_id, "B2"]).await;

    fixture.take_model_call().await.reply_with_call("refund", json!({"amount": 500}));
    let call_id = wait_for_approval(session.run()).await.call_id;
    let row: Value =
        serde_json::from_str(&fixture.get_stdout(&["approvals", "s", "--json"]).await).unwrap();
    assert_eq!([&row["agent"], &row["user"]], ["desk", "ann"]);
    for (arguments, is_success, expected) in [
        ("", false, "--arguments"),
        (r#"{"amount": "80"}"#, false, "arguments/amount"),
        (r#"{"amount": 80}"#, true, ""),
        (r#"{"amount": 80}"#, true, "approved already"),
        (r#"{"amount": 90}"#, false, r#"with the arguments {"amount":80}"#),
    ] {
        let args = [
            "approve",
            "s:t0",
            &call_id,
            "--arguments",
            arguments,
            "--server",
            &fixture.server.url,
        ];
        let output = fixture.environment.run_command(&args).await;
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.success() == is_success && stderr.contains(expected),
            "{arguments}: {stderr}"
        );
    }
    assert_eq!(fixture.take_refund_call().await.request, json!({"amount": 80}));
    assert!(
        fixture
            .get_stdout(&["tools"])
            .await
            .contains("requires_approval if arguments.amount > 100")
    );
}

#[tokio::test]
async fn next_line_of_a_piped_chat_answers_a_question() {
    let mut fixture = Fixture::start(CONFIG).await;
    fixture.client.put_agent(AGENT).await.unwrap();
    let mut command =
        fixture.environment.build_command(&["chat", "desk", "--server", &fixture.server.url]);
    let mut chat = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    chat.stdin.take().unwrap().write_all(b"Hello.\r\n\r\nA1\r\nThanks.\r\n").await.unwrap();
    fixture.take_model_call().await.reply_with_call("ask_user", json!({"question": "Which?"}));
    fixture.take_model_call().await.reply_with_text("Done.");
    let model_call = fixture.take_model_call().await;
    assert_eq!(model_call.list_texts(), ["Hello.", "A1", "Done.", "Thanks."]);
    model_call.reply_with_text("Bye.");
    let output = with_timeout("the chat to end", chat.wait_with_output()).await.unwrap();
    assert_eq!((output.status.success(), &*output.stdout), (true, &b"Done.\nBye.\n"[..]));
}
