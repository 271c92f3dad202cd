//! Tests conversations that exceed their model's context window.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::{Json, response::IntoResponse};
use runlog_tests::{mocks::model::build_error_response, read_event_data, wait_for_events};

use super::*;

const WINDOW_TOKENS: usize = 3000;
const TURN_COUNT: usize = 24;
const GATED_TURN: usize = TURN_COUNT * 2 / 3;

fn is_summary_request(request: &Request) -> bool {
    request.body.to_string().contains("Messages to summarize")
}

/// Builds a mock handler that counts one token per four bytes, and rejects requests over
/// `WINDOW_TOKENS`. It makes two calls per turn, and one late call requires approval.
fn build_long_conversation_handler() -> impl Fn(&Request) -> Response + Send + Sync {
    let turn_counter = AtomicUsize::new(0);
    move |request| {
        let token_count = request.body.to_string().len() / 4;
        if token_count > WINDOW_TOKENS {
            return build_error_response(
                400,
                "This model's maximum context length is 3000 tokens.",
            );
        }
        let reply = match is_summary_request(request) {
            true => Reply::text("So far, much was echoed."),
            false => match turn_counter.fetch_add(1, SeqCst) {
                TURN_COUNT => Reply::text("Done."),
                turn => {
                    let second_tool = if turn == GATED_TURN { "gated" } else { "echo" };
                    let arguments = json!({"words": "word ".repeat(30)}).to_string();
                    let calls = ["echo", second_tool].map(|name| (name.into(), arguments.clone()));
                    Reply { calls: calls.into(), ..Reply::text(&"Thinking aloud. ".repeat(15)) }
                }
            },
        };
        let mut body = reply.build_body(request);
        body["usage"] = json!({"prompt_tokens": token_count, "completion_tokens": 20,
                               "input_tokens": token_count, "output_tokens": 20});
        Json(body).into_response()
    }
}

async fn start_long_run(api: &str, summarize: bool) -> (Fixture, Run) {
    let set_window = |config: &mut Value| {
        config["providers"][api]["models"]["m"]["max_input_tokens"] = WINDOW_TOKENS.into();
        config["providers"][api]["context"] = json!({"summarize": summarize});
    };
    let fixture = Fixture::with_config(set_window, build_long_conversation_handler()).await;
    let fields = json!({"max_turns": 100, "budget": {"max_tokens": 1_000_000}});
    let run = fixture.start_run(api, fields, json!({"task": "Go."})).await;
    (fixture, run)
}

async fn wait_for_approval_call_id(run: &Run) -> String {
    wait_for_events(run, "aaa.approval.requested", 1).await[0]["call_id"].as_str().unwrap().into()
}

#[tokio::test]
async fn p9_trimmed_history_is_accepted_by_each_api() {
    for api in APIS {
        let (fixture, run) = start_long_run(api, false).await;
        run.approve(wait_for_approval_call_id(&run).await).await.unwrap();
        assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success);
        let last_completion = read_event_data(&run, "aaa.llm.completed").await.pop().unwrap();
        assert!(
            last_completion["context"]["applied"].to_string().contains("drop_oldest"),
            "{last_completion}"
        );
        assert_eq!(fixture.mock.rejections(), [""; 0]);
        assert!(!fixture.mock.requests().iter().any(is_summary_request));
    }
}

#[tokio::test]
async fn summaries_are_logged_charged_and_reused_after_a_restart() {
    let (mut fixture, run) = start_long_run(CHAT, true).await;
    let call_id = wait_for_approval_call_id(&run).await;
    assert!(!read_event_data(&run, "aaa.context.summary").await.is_empty());
    // A kill during the turn's other call would hold its tool.
    wait_for_events(&run, "aaa.tool.completed", 2 * GATED_TURN + 1).await;
    fixture.server.restart().await;
    run.approve(call_id).await.unwrap();
    assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success);

    let summaries = read_event_data(&run, "aaa.context.summary").await;
    assert!(summaries.is_sorted_by(|a, b| a["upto"].as_u64() < b["upto"].as_u64()));
    let requests = fixture.mock.requests();
    assert_eq!(
        requests.iter().filter(|request| is_summary_request(request)).count(),
        summaries.len()
    );
    assert_eq!(requests.len(), TURN_COUNT + 1 + summaries.len());
    let billed_tokens: usize =
        requests.iter().map(|sent_request| sent_request.body.to_string().len() / 4 + 20).sum();
    let ledger = run.state().await.unwrap().ledger.unwrap();
    assert_eq!((ledger.tokens, ledger.steps), (billed_tokens as u64, 3 * TURN_COUNT as u64 + 1));

    let sent_messages = &fixture.get_last_request_body()["messages"];
    assert_eq!([&sent_messages[0]["content"], &sent_messages[1]["content"]], ["Be brief.", "Go."]);
    assert!(sent_messages[2]["content"].as_str().unwrap().ends_with("So far, much was echoed."));
    fixture.verify_store().await;
}

#[tokio::test]
async fn prompt_rejected_as_too_long_is_truncated_once() {
    let set_window = |config: &mut Value| {
        config["providers"][CHAT]["models"]["m"]["max_input_tokens"] = WINDOW_TOKENS.into();
        config["tools"]["echo"] = json!({"command": ["seq", "100000"]});
    };
    let handler = build_two_turn_handler(Reply::call("echo", "{}"));
    let fixture = Fixture::with_config(set_window, move |request| {
        let is_within_limit =
            request.body.to_string().len() as u64 <= request.body["room"].as_u64().unwrap();
        if is_within_limit {
            handler(request)
        } else {
            build_error_response(400, "prompt is too long")
        }
    })
    .await;
    let run = fixture.run_expecting_success(CHAT, json!({"params": {"room": 10_000}})).await;
    let context = &read_event_data(&run, "aaa.llm.completed").await[1]["context"];
    assert_eq!(context["applied"], json!(["truncate_recent_results"]));
    assert!(
        read_event_data(&run, "aaa.tool.completed").await[0]["result"].to_string().len() > 500_000
    );

    let (_, reason) = fixture.run_expecting_failure(CHAT, json!({"params": {"room": 10}})).await;
    assert!(reason.starts_with("ContextOverflow"), "{reason}");
    assert_eq!(fixture.mock.requests().len(), 3 + 2);
}

#[tokio::test]
async fn a_rejected_summary_request_is_adjusted() {
    let set_window = |config: &mut Value| {
        config["providers"][CHAT]["models"]["m"]["max_input_tokens"] = WINDOW_TOKENS.into();
    };
    let fixture = Fixture::with_config(set_window, |request| {
        if request.body.get("stream_options").is_some() {
            build_error_response(422, "Extra inputs are not permitted: stream_options")
        } else {
            request.build_response(&Reply::text("Accepted."))
        }
    })
    .await;
    let roles = ["user", "assistant"].into_iter().cycle().take(9);
    let messages = roles.map(|role| json!({"role": role, "content": "word ".repeat(200)}));
    let input = json!({"messages": Value::from_iter(messages)});
    let run = fixture.start_run(CHAT, json!({"stream": true}), input).await;
    assert_eq!(wait_for_outcome(&run).await.kind, OutcomeKind::Success);

    let requests = fixture.mock.requests();
    assert!(is_summary_request(&requests[0]));
    assert!(requests[1..].iter().all(|request| request.body.get("stream_options").is_none()));
}
