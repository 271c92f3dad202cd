//! Tests provider failures, and which of them are retried.

use runlog_tests::{
    mocks::model::{
        Api, StreamEnd, build_error_response, build_stream_response, build_stream_response_with_end,
    },
    read_event_data, read_log, wait_for_events,
};

use super::*;

const ATTEMPT_FAILED: &str = "runlog.llm.attempt_failed";

/// Builds the events of a streamed reply up to its last word, without the closing events.
fn build_partial_stream(request: &Request, text: &str) -> Vec<Value> {
    let mut events = Reply::text(text).build_events(request);
    let last_word = text.rsplit(' ').next().unwrap();
    events.truncate(
        1 + events.iter().position(|event| event.to_string().contains(last_word)).unwrap(),
    );
    events
}

#[tokio::test]
async fn p2_deltas_of_a_failed_attempt_are_distinguished_from_the_retry() {
    let fixture = Fixture::new(|request| match request.index % 2 {
        0 => build_stream_response_with_end(
            build_partial_stream(request, "one two three four five"),
            StreamEnd::Reset,
        ),
        _ => request.build_response(&Reply::text("Something else.")),
    })
    .await;
    for api in APIS {
        let run = fixture.run_expecting_success(api, json!({"stream": true})).await;
        let log = read_log(&run).await;
        let request = &log.iter().find(|event| event.r#type == "aaa.llm.requested").unwrap().id;
        let deltas = read_event_data(&run, "aaa.llm.delta").await;
        assert!(deltas.iter().all(|delta| delta["request"] == *request));
        let join_text = |attempt: u32| -> String {
            let attempt_deltas = deltas.iter().filter(|delta| delta["attempt"] == attempt);
            attempt_deltas.filter_map(|delta| delta["text"].as_str()).collect()
        };
        assert_eq!(
            [join_text(1), join_text(2)],
            ["one two three four five", "Something else."],
            "{api}"
        );
        assert_eq!(
            read_event_data(&run, ATTEMPT_FAILED).await[0]["error"]["type"],
            "TransientError"
        );
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn p5_error_inside_a_stream_is_classified_by_its_body() {
    let set_two_attempts = |config: &mut Value| {
        APIS.iter().for_each(|api| config["providers"][api]["max_attempts"] = 2.into());
    };
    let fixture = Fixture::with_config(set_two_attempts, |request| {
        let (mut stream_events, error) =
            (build_partial_stream(request, "one two"), &request.body["error"]);
        stream_events.extend(match request.api {
            Api::OpenaiChat => vec![json!({"error": error}), "[DONE]".into()],
            Api::Anthropic => vec![json!({"type": "error", "error": error})],
            _ => vec![json!({"type": "response.failed", "response": {"error": error}})],
        });
        build_stream_response(stream_events)
    })
    .await;
    for api in APIS {
        for (name, expected_type, attempt_count) in
            [("overloaded_error", "TransientError", 2), ("invalid_request_error", "FatalError", 1)]
        {
            let earlier_count = fixture.mock.requests().len();
            let params = json!({"error": {"type": name, "message": "It broke."}});
            let (run, reason) =
                fixture.run_expecting_failure(api, json!({"stream": true, "params": params})).await;
            assert_eq!(reason, format!("{expected_type}: It broke."));
            assert_eq!(fixture.mock.requests().len() - earlier_count, attempt_count);
            assert!(read_event_data(&run, "aaa.llm.completed").await.is_empty());
        }
    }
}

#[tokio::test]
async fn p8_retry_after_is_respected_up_to_a_maximum() {
    let fixture = Fixture::new(|request| {
        let mut response = build_error_response(429, "Slow down.");
        let retry_after = request.body["wait"].as_str().unwrap();
        response.headers_mut().insert("retry-after", retry_after.parse().unwrap());
        response
    })
    .await;
    let (task, max_delay_ms) = (json!({"task": "Go."}), 600_000);
    for (retry_after, expected_ms) in [
        ("2", 2000..=2000),
        ("1.5", 1500..=1500),
        ("Fri, 01 Jan 2100 00:00:00 GMT", max_delay_ms..=max_delay_ms),
        ("soon", 0..=1499),
        ("1e99", max_delay_ms..=max_delay_ms),
    ] {
        // A 429 pauses its model, so each case has its own.
        let model = format!("{CHAT}/m{}", fixture.mock.requests().len());
        let fields = json!({"model": model, "params": {"wait": retry_after}});
        let run = fixture.start_run(CHAT, fields, task.clone()).await;
        let failure = wait_for_events(&run, ATTEMPT_FAILED, 1).await.remove(0);
        assert_eq!(failure["error"]["type"], "RateLimited");
        assert!(
            expected_ms.contains(&failure["retry_in_ms"].as_u64().unwrap()),
            "{retry_after}: {failure}"
        );
        run.cancel("seen").await.unwrap();
    }
}

#[tokio::test]
async fn idle_stream_times_out_and_records_possible_spend() {
    let set_idle_timeout =
        |config: &mut Value| config["providers"][CHAT]["idle_timeout_s"] = 1.into();
    let fixture = Fixture::with_config(set_idle_timeout, |request| match request.index {
        0 => build_error_response(503, "Down."),
        1 => build_stream_response_with_end(
            build_partial_stream(request, "one two"),
            StreamEnd::Hang,
        ),
        _ => request.build_response(&Reply::text("Back.")),
    })
    .await;
    let run = fixture
        .run_expecting_success(CHAT, json!({"stream": true, "budget": {"max_cost": 1}}))
        .await;
    let failures = read_event_data(&run, ATTEMPT_FAILED).await;
    assert_eq!(failures[0]["possible_spend"]["tokens"], 0);
    assert_eq!(failures[1]["error"]["message"], "the provider was silent for 1s");
    assert_ne!(failures[1]["possible_spend"]["tokens"], 0);
}

#[tokio::test]
async fn api_key_is_not_logged_or_sent_to_a_redirect_target() {
    let redirect_target = MockModel::start(build_two_turn_handler(Reply::text("Thanks."))).await;
    let location = format!("{}/messages", redirect_target.base_url());
    let unset_api_key =
        |config: &mut Value| config["providers"][RESPONSES]["api_key_env"] = "UNSET".into();
    let fixture = Fixture::with_config(unset_api_key, move |request| {
        let status = if request.headers.contains_key("x-api-key") { 307 } else { 401 };
        let mut response = build_error_response(status, &format!("{API_KEY} is not a key."));
        response.headers_mut().insert("location", location.parse().unwrap());
        response
    })
    .await;
    for (api, expected) in [
        (CHAT, "AuthError: HTTP 401: [redacted] is not a key."),
        (RESPONSES, "LLMConfigError: provider `openai-responses`: UNSET is not set"),
        (ANTHROPIC, "LLMConfigError: provider `anthropic`: `base_url` redirects"),
    ] {
        let (run, reason) = fixture.run_expecting_failure(api, json!({})).await;
        assert!(reason.starts_with(expected), "{reason}");
        assert!(read_log(&run).await.iter().all(|event| !event.data.contains(API_KEY)));
    }
    assert!(!std::fs::read_to_string(&fixture.server.log_path).unwrap().contains(API_KEY));
    assert_eq!(fixture.mock.requests().len(), 2, "no request must be retried");
    assert!(redirect_target.requests().is_empty() && redirect_target.rejections().is_empty());
}

#[tokio::test]
async fn reasoning_that_the_provider_rejects_is_omitted() {
    let handler = build_two_turn_handler(Reply {
        reasoning: Some("Hm.".into()),
        ..Reply::call("echo", "{}")
    });
    let fixture = Fixture::new(move |request| match request.body.to_string().contains("Hm.") {
        true => build_error_response(400, "Invalid `signature` in `thinking` block."),
        false => handler(request),
    })
    .await;
    fixture.run_expecting_success(ANTHROPIC, json!({})).await;
    assert_eq!(fixture.mock.requests().len(), 3);
}
