//! Tests multi-turn sessions.

use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use runlog_sdk::{
    Failure, ModelCall, Provider, Session,
    catalog::{Budget, OutcomeKind},
    model::{Message, ModelReply, ModelResponse, Role, ToolCall},
    v1,
};
use runlog_tests::{read_event_data, read_event_types, read_log, wait_for_events, with_timeout};
use serde_json::json;

use crate::engine::{
    Fixture, approvals::wait_for_approval_call_ids, get_error_reason, sleep_ms,
    wait_for_outcome_kind,
};

/// The transcripts that the model received, each message as its role's initial and its text.
type Prompts = Arc<Mutex<Vec<Vec<String>>>>;

/// Creates a provider that replies with the number of messages that it received. For `call TOOL`,
/// it streams ten words and calls the tool.
fn create_counting_provider(prompts: Prompts) -> Provider {
    Provider::new("talker", move |call: ModelCall| {
        let format_message = |message: &Message| {
            format!("{}:{}", &format!("{:?}", message.role)[..1], message.text())
        };
        prompts
            .lock()
            .unwrap()
            .push(call.messages.iter().rev().take(8).rev().map(format_message).collect());
        async move {
            let mut message = Message::new(Role::Assistant, call.messages.len().to_string());
            if let Some(tool) = call
                .messages
                .last()
                .and_then(|last_message| last_message.text().strip_prefix("call "))
            {
                for n in 0..10 {
                    call.deltas.push(&format!("w{n} "));
                    sleep_ms(40).await;
                }
                message.tool_calls.push(ToolCall::new(tool, json!({})));
            }
            Ok::<_, Failure>(ModelReply {
                response: ModelResponse { message, ..Default::default() },
                ..Default::default()
            })
        }
    })
}

fn build_session_request(id: &str) -> v1::CreateSessionRequest {
    let definition =
        "{name: talk, model: talker/m, system: S, stream: true, tools: [hang, gated, echo]}";
    v1::CreateSessionRequest {
        session_id: id.into(),
        definition: definition.into(),
        ..Default::default()
    }
}

async fn start_session() -> (Fixture, Session, Prompts) {
    let prompts = Prompts::default();
    let fixture = Fixture::with_config("", |worker| {
        worker.provider(create_counting_provider(prompts.clone()))
    })
    .await;
    let session = fixture.client.create_session(build_session_request("chat")).await.unwrap();
    (fixture, session, prompts)
}

async fn send_and_get_reply(session: &Session, text: &str) -> String {
    with_timeout("a reply", session.send(text).await.unwrap().reply()).await.unwrap().text
}

#[tokio::test]
async fn turns_receive_the_history_of_earlier_turns() {
    let (fixture, session, prompts) = start_session().await;
    assert_eq!(
        [
            send_and_get_reply(&session, "call echo").await,
            send_and_get_reply(&session, "again").await
        ],
        ["4", "6"]
    );
    assert_eq!(prompts.lock().unwrap()[2], ["S:S", "U:call echo", "A:", "T:{}", "A:4", "U:again"]);
    let turn_event_types = "session.message child.started child.completed session.reply";
    assert_eq!(
        read_event_types(session.run()).await.join(" "),
        format!("run.started {turn_event_types} {turn_event_types}")
    );
    assert_eq!(read_log(session.run()).await[8].id, "chat:reply:1");
    session.close().await.unwrap();
    assert_eq!(session.run().result().await.unwrap().value.as_str(), r#"{"turns":2}"#);
    assert_eq!(get_error_reason(session.send("late").await), "RUN_ENDED");
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_nonce_makes_a_repeated_send_one_turn() {
    let (fixture, session, prompts) = start_session().await;
    let sends = futures::future::try_join_all((0..5).map(|_| session.send_with("hi", &[], "n1")));
    assert!(sends.await.unwrap().iter().all(|turn| turn.number == 0));
    fixture.client.run("chat:t0").wait().await.unwrap();
    send_and_get_reply(&session, "next").await;
    assert_eq!(get_error_reason(session.send_with("other", &[], "n1").await), "EVENT_EXISTS");

    let repeated_request = v1::SendMessageRequest {
        session_id: "chat".into(),
        text: "hi".into(),
        nonce: "n1".into(),
        from_seq: 2,
        ..Default::default()
    };
    let responses: Vec<_> = fixture
        .client
        .engine()
        .send_message(repeated_request)
        .await
        .unwrap()
        .into_inner()
        .try_collect()
        .await
        .unwrap();
    let streamed_types: Vec<_> = responses
        .iter()
        .flat_map(|response| &response.events)
        .map(|event| &*event.r#type)
        .collect();
    assert_eq!(streamed_types, ["aaa.llm.completed", "aaa.run.completed"]);
    assert_eq!(responses.last().unwrap().reply.as_ref().unwrap().id, "chat:reply:0");
    assert_eq!(prompts.lock().unwrap().len(), 2);
    fixture.verify_store().await;
}

#[tokio::test]
async fn r11_an_interrupted_turn_keeps_its_text_and_leaves_the_conversation_valid() {
    let (fixture, session, prompts) = start_session().await;
    send_and_get_reply(&session, "first").await;
    let hanging_turn = session.send("call hang").await.unwrap();
    wait_for_events(&hanging_turn.run, "aaa.tool.started", 1).await;
    assert_eq!(get_error_reason(session.send("too soon").await), "SESSION_BUSY");
    session.interrupt().await.unwrap();
    assert_eq!(hanging_turn.reply().await.unwrap().kind, OutcomeKind::Cancelled);
    let deltas = read_event_data(&hanging_turn.run, "aaa.llm.delta").await;
    let partial_text: String = deltas.iter().filter_map(|delta| delta["text"].as_str()).collect();
    assert_eq!(partial_text, "w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 ");

    let gated_turn = session.send("call gated").await.unwrap();
    wait_for_approval_call_ids(&gated_turn.run, 1).await;
    session.interrupt().await.unwrap();
    send_and_get_reply(&session, "second").await;
    let roles = prompts.lock().unwrap().pop().unwrap().into_iter().map(|line| line[..1].to_owned());
    assert_eq!(String::from_iter(roles), "ATAUATAU");
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_sessions_budget_covers_all_its_turns_and_each_turn_has_its_own() {
    let (fixture, ..) = start_session().await;
    let build_step_budget =
        |max_steps| Some(Budget { max_steps: Some(max_steps), ..Budget::default() }.into());
    let request = v1::CreateSessionRequest {
        budget: build_step_budget(4),
        turn_budget: build_step_budget(2),
        ..build_session_request("capped")
    };
    let session = fixture.client.create_session(request).await.unwrap();
    let mut kinds = Vec::new();
    for text in ["call echo", "one", "two", "three"] {
        kinds.push(session.send(text).await.unwrap().reply().await.unwrap().kind.to_string());
    }
    assert_eq!(kinds, ["budget_exceeded", "success", "success", "cancelled"]);
    assert_eq!(wait_for_outcome_kind(session.run()).await, OutcomeKind::BudgetExceeded);
    fixture.verify_store().await;
}

#[tokio::test]
async fn sessions_are_listed_by_user_and_open_ones_by_default() {
    let (fixture, ..) = start_session().await;
    for id in ["a", "b"] {
        sleep_ms(3).await;
        fixture
            .client
            .create_session(v1::CreateSessionRequest {
                user: "ann".into(),
                ..build_session_request(id)
            })
            .await
            .unwrap();
    }
    fixture.client.session("a").close().await.unwrap();
    let run = fixture.start_idle_run().await;
    assert_eq!(get_error_reason(fixture.client.session(run.id()).send("hi").await), "NOT_FOUND");
    for (user, include_closed, expected) in
        [("", false, "b chat"), ("ann", false, "b"), ("ann", true, "b a")]
    {
        let sessions = fixture.client.sessions(v1::ListSessionsRequest {
            user: user.into(),
            include_closed,
            ..Default::default()
        });
        let ids: Vec<_> =
            sessions.map_ok(|session| session.run.unwrap().run_id).try_collect().await.unwrap();
        assert_eq!(ids.join(" "), expected);
    }
    fixture.verify_store().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn thousand_turns_survive_a_restart_and_have_constant_log_size() {
    let (mut fixture, session, _) = start_session().await;
    for turn in 0..1_000 {
        if turn == 500 {
            fixture.server.restart().await;
        }
        assert_eq!(send_and_get_reply(&session, "more").await, (2 * turn + 2).to_string());
    }
    let count_log_bytes = async |turn: &str| {
        read_log(&fixture.client.run(turn))
            .await
            .iter()
            .map(|event| event.data.len())
            .sum::<usize>()
    };
    assert!(count_log_bytes("chat:t999").await < count_log_bytes("chat:t1").await + 20);
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_summary_of_old_turns_is_written_once_and_used_by_later_ones() {
    let environment = runlog_tests::TestEnvironment::create();
    environment.write_file("replies.yaml", format!("replies: [{{text: {}}}]", "word ".repeat(60)));
    environment.write_file("runlog.yaml", "providers: {s: {api: scripted, script: replies.yaml, models: {m: {max_input_tokens: 8000}}}}");
    let server = environment.start_server().await;
    let settings = v1::CreateSessionRequest {
        definition: "{name: a, model: s/m, system: S}".into(),
        ..Default::default()
    };
    let session = server.create_client().create_session(settings).await.unwrap();
    for _ in 0..40 {
        assert!(send_and_get_reply(&session, &"question ".repeat(60)).await.starts_with("word"));
    }
    let summary_count = read_event_data(session.run(), "aaa.session.summary").await.len();
    assert!((1..10).contains(&summary_count), "{summary_count} summaries in 40 turns");
    let last_completions = read_event_data(
        &server.create_client().run(format!("{}:t39", session.id())),
        "aaa.llm.completed",
    )
    .await;
    assert_eq!(last_completions[0]["context"]["applied"][0], "stored_summary");
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn chat_continues_a_session_from_one_command_to_the_next() {
    let environment = runlog_tests::TestEnvironment::create();
    environment.write_file(
        "replies.yaml",
        "replies: [{turn: 1, text: one}, {turn: 2, text: two}, {text: 'then {{last}}'}]",
    );
    environment.write_file("runlog.yaml", "providers: {s: {api: scripted, script: replies.yaml}}");
    environment.write_file("a.yaml", "{name: a, model: s/m}");
    assert_eq!(
        environment.get_stdout(&["chat", "a.yaml", "hello", "--session", "s"]).await,
        "one\n"
    );
    let input_file =
        std::fs::File::open(environment.write_file("lines", "\u{feff}b\r\n\r\nc\r\n")).unwrap();
    let output = environment
        .build_command(&["chat", "a.yaml", "--session", "s"])
        .stdin(input_file)
        .output()
        .await
        .unwrap();
    assert_eq!(
        (output.status.code(), &*String::from_utf8_lossy(&output.stdout)),
        (Some(0), "two\nthen c\n")
    );
}
