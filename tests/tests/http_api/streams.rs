//! Tests the responses that are server-sent events.

use runlog_tests::{parse_data, read_log};
use serde_json::{Value, json};

use super::{Fixture, GATED_TASK, SseEvent, SseReader, build_get, build_rpc, fetch_status};

/// Reads events up to the next keep-alive comment.
async fn read_until_idle(reader: &mut SseReader) -> Vec<SseEvent> {
    let mut events = Vec::new();
    while let Some(event) = reader.read_event().await.filter(|event| event.data.is_some()) {
        events.push(event);
    }
    events
}

#[tokio::test]
async fn event_stream_resumes_after_the_last_event_id() {
    let fixture = Fixture::new(json!({})).await;
    let server = &fixture.server;
    let run = fixture.client.start("pseudo").id("r").task(GATED_TASK).await.unwrap();
    fixture.wait_for_approval().await;
    let mut watch_reader =
        SseReader::open(build_rpc(server, "WatchRun", &json!({"run_id": "r"}))).await;
    let mut reader = SseReader::open(build_get(server, "v1/runs/r/events")).await;
    let mut events = read_until_idle(&mut reader).await;
    let build_resume_request = |last_event: &SseEvent| {
        let request = build_get(server, "v1/runs/r/events?from_seq=0&previews=true");
        request.header("last-event-id", last_event.id.as_ref().unwrap())
    };
    let mut reader = SseReader::open(build_resume_request(events.last().unwrap())).await;
    fixture.grant_approval().await;
    events.extend(reader.read_to_end().await);

    assert_eq!(events.pop().unwrap().name.as_deref(), Some("end"));
    let log = read_log(&run).await;
    assert_eq!(events.len(), log.len());
    for (event, expected) in events.iter().zip(&log) {
        assert_eq!((&event.name, &event.id), (&None, &Some(expected.seq.to_string())));
        assert_eq!(event.data.as_ref().unwrap()["data"], parse_data(expected));
    }
    assert_eq!(fetch_status(build_resume_request(events.last().unwrap())).await, 204);
    let events = Vec::from_iter(events.into_iter().filter_map(|event| event.data));
    let mut reader = SseReader::open(build_get(server, "v1/runs/r/events?from_seq=2")).await;
    assert_eq!(reader.read_messages().await, events[2..]);
    let pages = watch_reader.read_messages().await;
    let watched_events = pages.iter().flat_map(|page| page["events"].as_array().unwrap());
    assert_eq!(watched_events.cloned().collect::<Vec<Value>>(), events);
}

#[tokio::test]
async fn shutdown_ends_a_stream_with_an_error_event() {
    let fixture = Fixture::new(json!({})).await;
    fixture.client.start("pseudo").id("r").task(GATED_TASK).await.unwrap();
    let mut reader = SseReader::open(build_get(&fixture.server, "v1/runs/r/events")).await;
    fixture.server.process.terminate();
    let last_event = reader.read_to_end().await.pop().unwrap();
    assert_eq!(last_event.name.as_deref(), Some("error"));
    let error = last_event.data.unwrap()["error"].take();
    assert_eq!((&error["code"], &error["status"]), (&json!("UNAVAILABLE"), &json!(503)));
}
