//! Replies and errors that are retried, repaired or final.

use axum::{Json, http::StatusCode, response::IntoResponse};
use runlog_tests::{
    mocks::model::{Api, build_error_response, build_stream_response},
    read_event_data,
};

use super::*;

const ATTEMPT_FAILED: &str = "runlog.llm.attempt_failed";

#[tokio::test]
async fn partial_reply_with_an_unknown_finish_reason_is_retried_and_its_usage_counts() {
    let fixture = Fixture::new(|request| {
        if request.index % 2 == 1 {
            return request.build_response(&Reply::text("The whole answer."));
        }
        let mut body = Reply::text("The who").build_body(request);
        let pointer = match request.api {
            Api::OpenaiChat => "/choices/0/finish_reason",
            Api::OpenaiResponses => "/status",
            _ => "/stop_reason",
        };
        *body.pointer_mut(pointer).unwrap() = "a_future_reason".into();
        Json(body).into_response()
    })
    .await;
    for api in APIS {
        let (run, outcome) = fixture.run_to_completion(api, json!({})).await;
        assert_eq!(outcome.value.decode::<Value>().unwrap()["text"], "The whole answer.", "{api}");
        let failure = read_event_data(&run, ATTEMPT_FAILED).await.remove(0);
        assert_eq!(failure["error"]["message"], "the provider stopped the reply: a_future_reason");
        let ledger = run.state().await.unwrap().ledger.unwrap();
        assert_eq!((ledger.tokens, ledger.steps), (240, 1), "{api}");
        assert_eq!(ledger.cost, 2.0 * failure["cost"].as_f64().unwrap());
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn an_empty_reply_is_retried_at_the_cost_of_its_usage_alone() {
    let fixture = Fixture::new(|request| {
        let empty_reply = Reply { reasoning: Some("Hm.".into()), ..Reply::text("\n") };
        request.build_response(&if request.index % 2 == 0 {
            empty_reply
        } else {
            Reply::text("Hello.")
        })
    })
    .await;
    for (api, stream) in list_api_variants() {
        // The first attempt reserves all of this budget.
        let run = fixture
            .run_expecting_success(api, json!({"stream": stream, "budget": {"max_tokens": 3000}}))
            .await;
        assert_eq!(read_event_data(&run, "aaa.llm.completed").await.len(), 1);
        let failure = read_event_data(&run, ATTEMPT_FAILED).await.remove(0);
        assert_eq!(
            [&failure["usage"]["total_tokens"], &failure["possible_spend"]["tokens"]],
            [120, 0]
        );
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn unusable_reply_is_attempted_five_times() {
    let fixture = Fixture::new(|request| request.build_response(&Reply::default())).await;
    let (run, reason) = fixture.run_expecting_failure(CHAT, json!({})).await;
    assert!(reason.starts_with("FatalError: 5 replies were unusable"), "{reason}");
    assert_eq!(fixture.mock.requests().len(), 5);
    assert_eq!(run.state().await.unwrap().ledger.unwrap().tokens, 5 * 120);
}

#[tokio::test]
async fn a_malformed_call_that_the_provider_reports_as_400_is_retried() {
    let fixture = Fixture::new(|request| match request.index {
        0 => {
            let error = json!({"type": "invalid_request_error", "code": "tool_use_failed", "message": "Bad call."});
            (StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response()
        }
        _ => request.build_response(&Reply::text("Done.")),
    })
    .await;
    let run = fixture.run_expecting_success(CHAT, json!({})).await;
    assert_eq!(read_event_data(&run, ATTEMPT_FAILED).await.len(), 1);
}

#[tokio::test]
async fn a_permanent_error_gets_one_attempt() {
    let fixture = Fixture::new(|request| match request.api {
        Api::OpenaiResponses => {
            let error = json!({"code": "failed_to_download_image", "message": "No such picture."});
            build_stream_response(vec![
                json!({"type": "response.failed", "response": {"error": error}}),
            ])
        }
        _ => build_error_response(429, "You have reached your monthly spend limit."),
    })
    .await;
    for (api, expected) in [
        (RESPONSES, "FatalError: No such picture."),
        (ANTHROPIC, "FatalError: HTTP 429: You have reached your monthly spend limit."),
    ] {
        assert_eq!(fixture.run_expecting_failure(api, json!({"stream": true})).await.1, expected);
    }
    assert_eq!(fixture.mock.requests().len(), 2);
}

#[tokio::test]
async fn an_overflow_is_recovered_from_without_max_input_tokens() {
    const WINDOW_BYTES: usize = 20_000;
    let add_long_result =
        |config: &mut Value| config["tools"]["echo"] = json!({"command": ["seq", "20000"]});
    let fixture = Fixture::with_config(add_long_result, |request| {
        let body = request.body.to_string();
        match request.api {
            _ if body.len() <= WINDOW_BYTES && body.contains("Again.") => {
                request.build_response(&Reply::text("Done."))
            }
            _ if body.len() <= WINDOW_BYTES => {
                let text = if has_tool_result(request) { "Again." } else { "" };
                request.build_response(&Reply { text: text.into(), ..Reply::call("echo", "{}") })
            }
            Api::OpenaiResponses => build_stream_response(vec![
                json!({"type": "error", "code": "context_length_exceeded", "message": "No."}),
            ]),
            _ => build_error_response(400, "The input length is over the model's limit."),
        }
    })
    .await;
    for api in APIS {
        let earlier_count = fixture.mock.requests().len();
        let run = fixture.run_expecting_success(api, json!({"stream": true})).await;
        let replies = read_event_data(&run, "aaa.llm.completed").await;
        assert_eq!(replies[2]["context"]["applied"], json!(["truncate_recent_results"]), "{api}");
        assert_eq!(read_event_data(&run, ATTEMPT_FAILED).await.len(), 0);
        // The third call starts with the window size that the second one discovered.
        let requests = fixture.mock.requests().split_off(earlier_count);
        assert_eq!(
            requests
                .iter()
                .filter(|sent_request| sent_request.body.to_string().contains("Again."))
                .count(),
            1
        );
    }

    let earlier_count = fixture.mock.requests().len();
    let run =
        fixture.start_run(CHAT, json!({}), json!({"task": "word ".repeat(WINDOW_BYTES)})).await;
    assert!(wait_for_outcome(&run).await.reason.unwrap().starts_with("ContextOverflow"));
    assert_eq!(fixture.mock.requests().len() - earlier_count, 1, "a task cannot be shortened");
}

#[tokio::test]
async fn anthropic_request_uses_the_largest_max_tokens_that_the_model_accepts() {
    let handler = build_two_turn_handler(Reply::call("echo", "{}"));
    let fixture = Fixture::new(move |request| match request.body["max_tokens"].as_u64().unwrap() {
        ..=32_000 => handler(request),
        limit => build_error_response(
            400,
            &format!("max_tokens: {limit} > 32000, the maximum for this model"),
        ),
    })
    .await;
    let run = fixture.run_expecting_success(ANTHROPIC, json!({})).await;
    let requests = fixture.mock.requests();
    let limits = Vec::from_iter(requests.iter().map(|request| &request.body["max_tokens"]));
    assert_eq!(limits, [128_000, 32_000, 32_000]);
    // A long reply is streamed from the provider, but is logged according to the agent's `stream`
    // setting.
    assert!(requests.iter().all(Request::is_streamed));
    assert_eq!(read_event_data(&run, "aaa.llm.delta").await.len(), 0);
}
