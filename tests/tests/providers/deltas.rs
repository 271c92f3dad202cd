//! Reasoning and tool argument deltas must never be treated as reply text.

use runlog_sdk::Previews;
use runlog_tests::{mocks::get_items, read_event_data, read_log};

use super::*;

const TEXT_DELTA: &str = "aaa.llm.delta";
const REASONING_DELTA: &str = "runlog.llm.reasoning_delta";
const ARGUMENTS_DELTA: &str = "runlog.llm.arguments_delta";

async fn join_deltas(run: &Run, event_type: &str) -> String {
    read_event_data(run, event_type)
        .await
        .iter()
        .filter_map(|delta| delta["text"].as_str())
        .collect()
}

fn build_reply_with_reasoning_and_calls() -> Reply {
    let calls = [("echo", r#"{"to": "ann@example.com"}"#), ("odd.name", r#"{"n": 2}"#)];
    Reply {
        reasoning: Some("Write to ann@example.com first.".into()),
        calls: calls.map(|(name, arguments)| (name.into(), arguments.into())).into(),
        ..Reply::text("One moment. ")
    }
}

#[tokio::test]
async fn reasoning_and_arguments_stream_under_their_own_types() {
    let reply = build_reply_with_reasoning_and_calls();
    let fixture = Fixture::new(build_two_turn_handler(reply.clone())).await;
    for api in APIS {
        let run = fixture.run_expecting_success(api, json!({"stream": true})).await;
        assert_eq!(join_deltas(&run, TEXT_DELTA).await, "One moment. All done now.", "{api}");
        assert_eq!(Some(join_deltas(&run, REASONING_DELTA).await), reply.reasoning, "{api}");
        let mut calls = vec![(String::new(), String::new()); 2];
        for call in read_event_data(&run, ARGUMENTS_DELTA)
            .await
            .iter()
            .flat_map(|delta| get_items(&delta["calls"]))
        {
            let (name, arguments) = &mut calls[call["index"].as_u64().unwrap() as usize];
            *name = call["name"].as_str().unwrap().into();
            *arguments += call["text"].as_str().unwrap();
        }
        assert_eq!(calls, reply.calls, "{api}");

        let (mut previews, events) = (Previews::default(), read_log(&run).await);
        let changes = events.iter().filter_map(|event| previews.apply(event));
        assert_eq!(
            changes.map(|change| change.added).collect::<String>(),
            "One moment. All done now."
        );
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn an_output_guard_or_redaction_suppresses_every_kind_of_delta() {
    let guards = json!([{"name": "words", "denylist": ["forbidden"], "stages": ["output"]}]);
    for (key, value) in [("guards", guards), ("redaction", json!({}))] {
        let configure = |config: &mut Value| config[key] = value;
        let fixture = Fixture::with_config(
            configure,
            build_two_turn_handler(build_reply_with_reasoning_and_calls()),
        )
        .await;
        let (run, _) = fixture.run_to_completion(CHAT, json!({"stream": true})).await;
        assert!(!read_event_data(&run, "aaa.llm.completed").await.is_empty());
        for event_type in [TEXT_DELTA, REASONING_DELTA, ARGUMENTS_DELTA] {
            assert_eq!(read_event_data(&run, event_type).await.len(), 0, "{key}: {event_type}");
        }
    }
}

#[tokio::test]
async fn inline_reasoning_is_separated_from_the_answer() {
    const INLINE_REASONING: &str = r#"They expect {"n": ...} here."#;
    let fixture = Fixture::new(|request| {
        let text = format!(r#"<think>{INLINE_REASONING}</think> {{"n": 3}}"#);
        let reply =
            if has_tool_result(request) { Reply::default() } else { Reply::call("echo", "{}") };
        request.build_response(&Reply { text, ..reply })
    })
    .await;
    for (api, stream) in list_api_variants() {
        let (run, outcome) = fixture.run_to_completion(api, json!({"stream": stream})).await;
        assert_eq!(outcome.value.decode::<Value>().unwrap()["text"], r#"{"n": 3}"#, "{api}");
        assert!(
            fixture.get_last_request_body().to_string().contains("<think>They expect"),
            "the inline reasoning must be sent back to the provider"
        );
        if stream {
            assert_eq!(join_deltas(&run, TEXT_DELTA).await, r#"{"n": 3}"#.repeat(2), "{api}");
            assert_eq!(
                join_deltas(&run, REASONING_DELTA).await,
                INLINE_REASONING.repeat(2),
                "{api}"
            );
        }
    }
}
