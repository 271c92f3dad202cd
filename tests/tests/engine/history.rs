//! Tests the history that a session turn receives from earlier turns.

use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use runlog_sdk::{
    Erase, Failure, ModelCall, Provider, Session,
    catalog::{Budget, OutcomeKind},
    model::{Message, ModelReply, ModelResponse, Role},
    v1,
};
use runlog_tests::{mock_model, read_event_data, read_log, wait_for_events, with_timeout};
use serde_json::{Value, json};

use crate::engine::Fixture;

type Transcript = Arc<Mutex<Vec<Message>>>;

/// Builds a provider that follows a script like the mock model, and records its last transcript. It
/// fails after a tool result that contains `crash`, and replies `Done.` to any other message.
fn build_recording_provider(transcript: Transcript) -> Provider {
    Provider::new("recorder", move |call: ModelCall| {
        transcript.lock().unwrap().clone_from(&call.messages);
        async move {
            let last_message = call.messages.last().unwrap();
            if last_message.role == Role::Tool && last_message.text().contains("crash") {
                return Err(Failure::new("BadRequest", "the provider refused"));
            }
            if last_message.role == Role::User && last_message.text().starts_with('[') {
                return mock_model::build_reply(&call.messages);
            }
            let response = ModelResponse {
                message: Message::new(Role::Assistant, "Done."),
                ..Default::default()
            };
            Ok(ModelReply { response, ..Default::default() })
        }
    })
}

struct SessionFixture {
    base: Fixture,
    session: Session,
    transcript: Transcript,
}

fn build_agent() -> Value {
    json!({"name": "clerk", "model": "recorder/m", "tools": ["echo", "hang", "gated"]})
}

impl SessionFixture {
    async fn start(config: &str, agent: Value) -> Self {
        let transcript = Transcript::default();
        let provider = build_recording_provider(transcript.clone());
        let base = Fixture::with_config(config, |worker| worker.provider(provider)).await;
        let settings = v1::CreateSessionRequest {
            session_id: "chat".into(),
            definition: agent.to_string(),
            ..Default::default()
        };
        let session = base.client.create_session(settings).await.unwrap();
        Self { base, session, transcript }
    }

    async fn send_message(&self, text: impl ToString) -> OutcomeKind {
        let turn = self.session.send(text.to_string()).await.unwrap();
        with_timeout("a reply", turn.reply()).await.unwrap().kind
    }

    /// Sends a new turn, and returns its transcript without its own message: one line per message.
    async fn get_history(&self) -> Vec<String> {
        assert_eq!(self.send_message("Please go on.").await, OutcomeKind::Success);
        let mut messages = self.transcript.lock().unwrap().clone();
        assert_eq!(messages.pop().unwrap().text(), "Please go on.");
        let call_ids = messages.iter().flat_map(|message| &message.tool_calls).map(|call| &call.id);
        assert!(call_ids.eq(messages.iter().flat_map(|message| &message.tool_call_id)));
        let format_message = |message: &Message| {
            let calls =
                message.tool_calls.iter().map(|call| format!("{}{}", call.name, call.arguments));
            format!("{:?}: {}{}", message.role, message.text(), String::from_iter(calls))
        };
        messages.iter().map(format_message).collect()
    }
}

#[tokio::test]
async fn e7_history_has_tool_calls_and_results_by_reference() {
    let mut fixture = SessionFixture::start("", build_agent()).await;
    let script = r#"[[["echo",{"id":"ticket-7781"}],["echo",{}]]]"#;
    fixture.send_message(script).await;
    fixture.base.server.restart().await;
    let expected = [
        &format!("User: {script}"),
        r#"Assistant: echo{"id":"ticket-7781"}echo{}"#,
        r#"Tool: {"id":"ticket-7781"}"#,
        "Tool: {}",
        "Assistant: Done.",
    ];
    assert_eq!(fixture.get_history().await, expected);
    let stored_events = read_log(&fixture.base.client.run("chat:t1")).await;
    assert!(stored_events.iter().all(|event| !event.data.contains("7781")));
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn e6_history_has_failed_and_cancelled_turns() {
    let fixture = SessionFixture::start("", build_agent()).await;
    assert_eq!(fixture.send_message(r#"[[["echo",{"crash":1}]]]"#).await, OutcomeKind::Failed);
    let turn = fixture.session.send(r#"[[["hang",{}],["gated",{}]]]"#).await.unwrap();
    wait_for_events(&turn.run, "aaa.tool.started", 1).await;
    turn.run.cancel("too slow").await.unwrap();
    let expected = [
        r#"User: [[["echo",{"crash":1}]]]"#,
        r#"Assistant: echo{"crash":1}"#,
        r#"Tool: {"crash":1}"#,
        "Assistant: [This turn ended as failed: BadRequest: the provider refused]",
        r#"User: [[["hang",{}],["gated",{}]]]"#,
        "Assistant: hang{}gated{}",
        "Tool: OutcomeUnknown: the turn ended during the call, which may or may not have taken effect",
        "Tool: NotStarted: the turn ended before the call was made",
        "Assistant: [This turn ended as cancelled: too slow]",
    ];
    assert_eq!(fixture.get_history().await, expected);

    let call = turn.run.unresolved_calls().try_next().await.unwrap().unwrap();
    turn.run.resolve_with_result(call.call_id, "re_7").await.unwrap();
    for _ in 0..2 {
        let history = fixture.get_history().await;
        let notices = history.iter().filter(|line| line.ends_with("with this result: re_7"));
        assert_eq!(notices.count(), 1, "{history:#?}");
    }
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn history_has_the_calls_of_a_turns_descendants_until_they_are_erased() {
    let route = json!({"description": "All.", "tools": ["echo"]});
    let router = json!({"name": "triage", "algorithm": "router", "model": "recorder/m",
                        "classifier": "'all'", "routes": {"all": route}});
    let fixture = SessionFixture::start("", router).await;
    fixture.send_message(r#"[[["echo",{"id":7781}]]]"#).await;
    assert_eq!(fixture.get_history().await[2], r#"Tool: {"id":7781}"#);
    let child =
        read_event_data(&fixture.base.client.run("chat:t0"), "aaa.child.started").await.remove(0);
    fixture
        .base
        .client
        .run(child["child_run_id"].as_str().unwrap())
        .erase(Erase::default())
        .await
        .unwrap();
    assert!(fixture.get_history().await.iter().all(|line| !line.starts_with("Tool")));
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn a_turn_contributes_only_its_last_calls() {
    let fixture = SessionFixture::start("", build_agent()).await;
    fixture
        .send_message(json!([Vec::from_iter((0..300).map(|n| json!(["echo", {"n": n}])))]))
        .await;
    let history = fixture.get_history().await;
    let results = Vec::from_iter(history.iter().filter(|line| line.starts_with("Tool")));
    assert_eq!((results.len(), &**results[0]), (200, r#"Tool: {"n":100}"#));
    assert!(history[1].contains("omitted"));
}

#[tokio::test]
async fn text_that_a_guard_would_block_is_not_in_the_history() {
    let guards = "guards: [{name: words, stages: [input], denylist: [swordfish]}]";
    let fixture = SessionFixture::start(guards, build_agent()).await;
    assert_eq!(fixture.send_message("The password is swordfish.").await, OutcomeKind::Blocked);
    let history = fixture.get_history().await;
    assert!(history.len() == 2 && !history.concat().contains("swordfish"), "{history:?}");

    let turn = fixture.session.send(r#"[[["hang",{}]]]"#).await.unwrap();
    let start_data = wait_for_events(&turn.run, "aaa.tool.started", 1).await.remove(0);
    turn.run.cancel("").await.unwrap();
    turn.run
        .resolve_with_result(start_data["call_id"].as_str().unwrap(), "swordfish")
        .await
        .unwrap();
    assert!(fixture.get_history().await.pop().unwrap().ends_with("it took effect"));
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn a_turn_that_was_too_long_for_its_budget_does_not_fail_the_next() {
    let mut agent = build_agent();
    agent["budget"] = json!({"max_tokens": 20_000});
    let fixture = SessionFixture::start("", agent).await;
    assert_eq!(fixture.send_message("word ".repeat(20_000)).await, OutcomeKind::BudgetExceeded);
    assert!(fixture.get_history().await[0].ends_with("[Shortened from 100000 bytes.]"));
}

#[tokio::test]
async fn a_budget_counts_the_tool_results_of_earlier_turns() {
    let fixture = SessionFixture::start("", build_agent()).await;
    fixture.send_message(json!([[["echo", {"text": "x".repeat(10_000)}]]])).await;
    fixture.send_message("next").await;
    let history_size =
        &read_event_data(fixture.session.run(), "aaa.session.message").await[1]["history"];
    assert!(
        history_size["messages"] == 4 && history_size["tokens"].as_u64() > Some(30_000),
        "{history_size}"
    );
    let budget = Budget { max_tokens: Some(25_000), ..Budget::default() };
    let fork = fixture.base.client.run("chat:t1").fork(0).budget(budget).await.unwrap();
    assert_eq!(crate::engine::wait_for_outcome_kind(&fork).await, OutcomeKind::BudgetExceeded);
}

#[tokio::test]
async fn y2_each_turn_resolves_its_agent_again() {
    let fixture = SessionFixture::start("", build_agent()).await;
    let build_definition = |system: &str| {
        let mut agent = build_agent();
        agent["system"] = system.into();
        agent.to_string()
    };
    let client = &fixture.base.client;
    let settings = v1::CreateSessionRequest { session_id: "chat".into(), ..Default::default() };
    for system in ["Given.", "Given again."] {
        let definition = build_definition(system);
        client
            .create_session(v1::CreateSessionRequest { definition, ..settings.clone() })
            .await
            .unwrap();
        assert_eq!(fixture.get_history().await[0], format!("System: {system}"));
    }
    client.put_agent(build_definition("Stored.")).await.unwrap();
    client
        .create_session(v1::CreateSessionRequest { agent: "clerk".into(), ..settings })
        .await
        .unwrap();
    assert_eq!(fixture.get_history().await[0], "System: Stored.");
    client.put_agent(build_definition("Applied later.")).await.unwrap();
    assert_eq!(fixture.get_history().await[0], "System: Applied later.");
    fixture.base.verify_store().await;
    fixture
        .session
        .run()
        .erase(Erase { force: true, delete: true, ..Erase::default() })
        .await
        .unwrap();
    fixture.base.verify_store().await;
}
