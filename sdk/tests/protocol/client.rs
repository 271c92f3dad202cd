use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use runlog_sdk::{Client, Code, limits::MAX_INLINE_BYTES, v1};
use serde_json::json;
use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use crate::mock_server::{Call, MockServer, build_event, create_mock_server};

fn build_error_status(code: Code, reason: &str) -> Status {
    Status::with_error_details(code, "refused", ErrorDetails::with_error_info(reason, "runlog", []))
}

async fn accept_start_call(
    server: &mut MockServer,
) -> Call<v1::StartRunRequest, v1::StartRunResponse> {
    server.accept("StartRun").await
}

#[tokio::test]
async fn start_is_retried_with_the_same_id_until_a_permanent_error() {
    let (client, mut server) = create_mock_server();
    let start = client.for_tenant("acme").with_token("t0k").start("a").task("hi");
    let start = tokio::spawn(start.into_future());
    let mut requests = Vec::new();
    let run_exists_status = build_error_status(Code::AlreadyExists, "RUN_EXISTS");
    for status in [Status::unavailable(""), Status::resource_exhausted(""), run_exists_status] {
        let mut call = accept_start_call(&mut server).await;
        assert_eq!(call.headers["runlog-tenant"], "acme");
        assert_eq!(call.headers["authorization"], "Bearer t0k");
        requests.push(call.next_request().await.unwrap());
        call.fail(status);
    }
    assert!(
        !requests[0].run_id.is_empty() && requests.iter().all(|request| *request == requests[0])
    );
    let error = start.await.unwrap().unwrap_err();
    assert_eq!((error.code(), error.reason()), (Code::AlreadyExists, Some("RUN_EXISTS".into())));
}

#[tokio::test]
async fn encoded_trigger_is_retried_with_the_same_run_id() {
    let (client, mut server) = create_mock_server();
    let trigger =
        tokio::spawn(async move { client.call_encoded("TriggerSchedule", Vec::new()).await });
    let mut run_ids = Vec::new();
    for status in [Status::unavailable(""), Status::not_found("")] {
        let mut call = server
            .accept::<v1::TriggerScheduleRequest, v1::TriggerScheduleResponse>("TriggerSchedule")
            .await;
        run_ids.push(call.next_request().await.unwrap().run_id);
        call.fail(status);
    }
    assert!(!run_ids[0].is_empty() && run_ids[0] == run_ids[1], "{run_ids:?}");
    assert_eq!(trigger.await.unwrap().unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn encoded_delete_succeeds_if_its_retry_finds_no_run() {
    let (client, mut server) = create_mock_server();
    let request = v1::EraseRunRequest { run_id: "r".into(), delete: true, ..Default::default() };
    let request = prost::Message::encode_to_vec(&request);
    let erase = tokio::spawn(async move { client.call_encoded("EraseRun", request).await });
    for status in [Status::unavailable(""), Status::not_found("")] {
        server.accept::<v1::EraseRunRequest, v1::EraseRunResponse>("EraseRun").await.fail(status);
    }
    let expected = v1::EraseRunResponse { erased: Some(v1::Erased::default()) };
    assert_eq!(erase.await.unwrap().unwrap(), prost::Message::encode_to_vec(&expected));
}

#[tokio::test]
async fn retry_delay_longer_than_the_retry_timeout_fails_the_call() {
    let (client, mut server) = create_mock_server();
    let start = tokio::spawn(client.with_patience(Duration::from_secs(5)).start("a").into_future());
    let retry_info = ErrorDetails::with_retry_info(Some(Duration::from_secs(30)));
    accept_start_call(&mut server).await.fail(Status::with_error_details(
        Code::ResourceExhausted,
        "",
        retry_info,
    ));
    assert_eq!(start.await.unwrap().unwrap_err().code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn large_input_is_uploaded_again_when_its_payload_expires() {
    let (client, mut server) = create_mock_server();
    let input = json!({"task": "é".repeat(MAX_INLINE_BYTES)});
    let start = tokio::spawn(client.start("a").input(&input).into_future());
    for payload_id in ["first", "second"] {
        let mut upload = server.accept::<v1::WritePayloadRequest, _>("WritePayload").await;
        let mut bytes = Vec::new();
        while let Some(request) = upload.next_request().await {
            bytes.extend(request.chunk);
        }
        assert!(bytes == input.to_string().into_bytes());
        upload.send(v1::WritePayloadResponse { payload_id: payload_id.into() });
        drop(upload);

        let mut call = accept_start_call(&mut server).await;
        let request = call.next_request().await.unwrap();
        assert_eq!((&*request.input, &*request.payload_id), ("", payload_id));
        match payload_id {
            "first" => call.fail(build_error_status(Code::FailedPrecondition, "PAYLOAD_GONE")),
            _ => call.send(Default::default()),
        }
    }
    start.await.unwrap().unwrap();
}

#[tokio::test]
async fn watch_resumes_after_the_last_received_event() {
    let (client, mut server) = create_mock_server();
    let seqs = tokio::spawn(client.run("r").events(7).map_ok(|e| e.seq).try_collect::<Vec<_>>());
    for (from_seq, sent_seqs) in [(7, 7..8), (8, 8..8), (8, 8..10)] {
        let mut call = server.accept::<v1::WatchRunRequest, _>("WatchRun").await;
        assert_eq!(call.next_request().await.unwrap().from_seq, from_seq);
        let events =
            sent_seqs.clone().map(|seq| build_event(seq, "e", "acme.x", json!({}))).collect();
        call.send(v1::WatchRunResponse { events, previews: vec![] });
        if sent_seqs.end < 10 {
            call.fail(Status::unavailable(""));
        }
    }
    assert_eq!(seqs.await.unwrap().unwrap(), [7, 8, 9]);
}

#[tokio::test]
async fn subscription_resumes_at_its_cursor_and_reports_expiry() {
    let (client, mut server) = create_mock_server();
    let items =
        async move { client.subscribe(["acme.*"]).await.unwrap().collect::<Vec<_>>().await };
    let items = tokio::spawn(items);
    let call = server.accept::<v1::SubscribeRequest, _>("Subscribe").await;
    call.send(v1::SubscribeResponse { events: vec![], cursor: "c0".into() });
    let events = vec![build_event(3, "e", "acme.x", json!({}))];
    call.send(v1::SubscribeResponse { events, cursor: "c1".into() });
    drop(call);

    let mut call = server.accept::<v1::SubscribeRequest, v1::SubscribeResponse>("Subscribe").await;
    assert_eq!(call.next_request().await.unwrap().cursor, "c1");
    call.fail(build_error_status(Code::OutOfRange, "SUBSCRIPTION_EXPIRED"));
    let [Ok(first_event), Err(error)] = &items.await.unwrap()[..] else {
        panic!("expected one event and then an error")
    };
    assert_eq!((first_event.seq, error.reason()), (3, Some("SUBSCRIPTION_EXPIRED".into())));
}

#[test]
fn invalid_url_is_rejected_immediately() {
    for url in ["", "http://", "ftp://127.0.0.1", "a b"] {
        assert_eq!(Client::connect(url).unwrap_err().code(), Code::InvalidArgument, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn watch_is_reopened_after_the_idle_timeout() {
    let (client, mut server) = create_mock_server();
    let events = tokio::spawn(client.run("r").events(0).try_collect::<Vec<_>>());
    let _idle_call = server.accept::<v1::WatchRunRequest, v1::WatchRunResponse>("WatchRun").await;
    let second_call = server.accept::<v1::WatchRunRequest, _>("WatchRun").await;
    second_call.send(v1::WatchRunResponse {
        events: vec![build_event(0, "e", "acme.x", json!({}))],
        previews: vec![],
    });
    drop(second_call);
    assert_eq!(events.await.unwrap().unwrap().len(), 1);
}
