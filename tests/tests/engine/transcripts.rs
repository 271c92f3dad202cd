//! Tests a model worker that reads each transcript from the server instead of assembling it with an
//! SDK.

use runlog_sdk::{
    Code, Error,
    catalog::OutcomeKind,
    model::ModelRequest,
    v1::{self, task_result::Outcome},
};
use runlog_tests::{mock_model, wait_until, with_timeout};
use serde_json::{Value, json};

use crate::engine::{Fixture, build_declaration, wait_for_outcome_kind};

const PROVIDER_CONFIG: &str = "providers: {raw: {api: worker, lease_ttl_s: 3600}}\n";
const CARD: &str = "4242424242424242";

/// Also declares the provider `raw` and the tool `manual`.
async fn poll_task(fixture: &Fixture) -> Option<v1::Task> {
    let hello = v1::Hello {
        worker_id: rand::random::<u64>().to_string(),
        providers: vec![v1::ProviderDeclaration { name: "raw".into(), capacity: 0 }],
        tools: vec![build_declaration("manual")],
        ..Default::default()
    };
    let request = v1::AcquireTaskRequest { hello: Some(hello), wait_ms: 100 };
    fixture.client.engine().acquire_task(request).await.unwrap().into_inner().task
}

async fn start_fixture(config: &str) -> Fixture {
    let fixture = Fixture::with_config(&[PROVIDER_CONFIG, config].concat(), |worker| worker).await;
    poll_task(&fixture).await;
    fixture
}

async fn acquire_task(fixture: &Fixture) -> v1::Task {
    wait_until("a task", async || poll_task(fixture).await).await
}

async fn read_transcript(fixture: &Fixture, task: &v1::Task) -> Result<ModelRequest, Error> {
    let request = v1::ReadTranscriptRequest { lease: task.lease.clone() };
    let mut responses = fixture.client.engine().read_transcript(request).await?.into_inner();
    let mut json = Vec::new();
    while let Some(response) = responses.message().await? {
        json.extend(response.chunk);
    }
    Ok(serde_json::from_slice(&json).unwrap())
}

/// Completes the next model task with `message`. Returns the task and its model request.
async fn complete_model_task(fixture: &Fixture, mut message: Value) -> (v1::Task, ModelRequest) {
    let task = acquire_task(fixture).await;
    let request = read_transcript(fixture, &task).await.unwrap();
    message["role"] = "assistant".into();
    let outcome = Outcome::Value(json!({"response": {"message": message}}).to_string());
    let result = Some(v1::TaskResult { lease: task.lease.clone(), outcome: Some(outcome) });
    fixture.client.engine().complete_task(v1::CompleteTaskRequest { result }).await.unwrap();
    (task, request)
}

fn build_call(number: u32) -> Value {
    json!({"tool_calls": [{"name": "echo", "arguments": {"n": number}}]})
}

fn describe_messages(request: &ModelRequest) -> Vec<String> {
    let lines = request.messages.iter().map(|message| {
        let calls =
            message.tool_calls.iter().map(|call| format!("{}{}", call.name, call.arguments));
        format!("{:?}: {}{}", message.role, message.text(), String::from_iter(calls))
    });
    lines.collect()
}

#[tokio::test]
async fn a_transcript_has_the_history_and_the_conversation_in_redacted_form() {
    let guards =
        r"guards: [{name: cards, stages: [input], regex: {card: '\d{16}'}, action: redact}]";
    let fixture = start_fixture(guards).await;
    let agent = json!({"name": "a", "model": "raw/m", "system": "Be brief.", "tools": ["echo"]});
    let settings = v1::CreateSessionRequest { definition: agent.to_string(), ..Default::default() };
    let session = fixture.client.create_session(settings).await.unwrap();
    let mut requests = Vec::new();
    for (number, verb) in [(1, "Charge"), (2, "Refund")] {
        let turn = session.send(format!("{verb} {CARD}.")).await.unwrap();
        for message in [build_call(number), json!({"content": "Done."})] {
            requests.push(complete_model_task(&fixture, message).await.1);
        }
        assert_eq!(
            with_timeout("the reply", turn.reply()).await.unwrap().kind,
            OutcomeKind::Success
        );
    }
    let expected = [
        "System: Be brief.",
        "User: Charge [REDACTED].",
        r#"Assistant: echo{"n":1}"#,
        r#"Tool: {"n":1}"#,
        "Assistant: Done.",
        "User: Refund [REDACTED].",
        r#"Assistant: echo{"n":2}"#,
        r#"Tool: {"n":2}"#,
    ];
    for (request, length) in requests.iter().zip([2, 4, 6, 8]) {
        assert_eq!(describe_messages(request), expected[..length]);
        assert!(request.tools[0].name == "echo" && request.history.is_none());
        assert!(!json!(request).to_string().contains(CARD));
    }
    let messages = &requests[3].messages;
    for index in [2, 6] {
        assert_eq!(
            messages[index + 1].tool_call_id,
            Some(messages[index].tool_calls[0].id.clone())
        );
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_transcript_may_exceed_the_message_size_limit() {
    let fixture = start_fixture("").await;
    let agent = json!({"name": "a", "model": "raw/m", "tools": ["echo"]});
    let text = "é".repeat(2_500_000);
    let run = fixture.client.start("").definition(agent.to_string()).task(&text).await.unwrap();
    let (task, first_request) = complete_model_task(&fixture, build_call(1)).await;
    let (_, second_request) = complete_model_task(&fixture, json!({"content": "Done."})).await;
    assert!(task.event.unwrap().claimed);
    assert!(first_request.messages[0].text() == text && second_request.messages[0].text() == text);
    assert_eq!(
        describe_messages(&second_request)[1..],
        [r#"Assistant: echo{"n":1}"#, r#"Tool: {"n":1}"#]
    );
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
}

#[tokio::test]
async fn the_request_of_a_judge_is_available_though_it_is_not_logged() {
    let judge = "{model: raw/judge, policies: {abuse: Insults the customer.}}";
    let fixture = start_fixture(&format!("guards: [{{name: tone, llm_judge: {judge}}}]")).await;
    fixture
        .client
        .start("")
        .definition(mock_model::build_agent_definition(&[]))
        .task("Hello there.")
        .await
        .unwrap();
    let request = read_transcript(&fixture, &acquire_task(&fixture).await).await.unwrap();
    let text = describe_messages(&request).concat();
    assert!(text.contains("Insults the customer.") && text.contains("Hello there."), "{text}");
}

#[tokio::test]
async fn only_the_current_lease_of_a_model_call_gives_a_transcript() {
    let fixture = start_fixture("").await;
    let get_code =
        async |task: &v1::Task| read_transcript(&fixture, task).await.unwrap_err().code();
    let agent = json!({"name": "a", "model": "raw/m", "tools": ["manual"]}).to_string();
    fixture.client.start("").definition(&agent).task("Go.").await.unwrap();
    let (completed_task, _) =
        complete_model_task(&fixture, json!({"tool_calls": [{"name": "manual"}]})).await;
    assert_eq!(get_code(&completed_task).await, Code::NotFound);
    assert_eq!(get_code(&acquire_task(&fixture).await).await, Code::InvalidArgument);
    assert_eq!(get_code(&v1::Task::default()).await, Code::InvalidArgument);

    let run = fixture.client.start("").definition(&agent).task("Go.").await.unwrap();
    let abandoned_task = acquire_task(&fixture).await;
    let outcome = Some(Outcome::Abandoned("stopped".into()));
    let result = Some(v1::TaskResult { lease: abandoned_task.lease.clone(), outcome });
    fixture.client.engine().complete_task(v1::CompleteTaskRequest { result }).await.unwrap();
    let retried_task = acquire_task(&fixture).await;
    assert_eq!(get_code(&abandoned_task).await, Code::NotFound);
    assert_eq!(
        describe_messages(&read_transcript(&fixture, &retried_task).await.unwrap()),
        ["User: Go."]
    );
    run.cancel("enough").await.unwrap();
    assert_eq!(get_code(&retried_task).await, Code::NotFound);
}
