//! Tests streams that disconnect, are idle or are not read.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use runlog_sdk::{Client, Worker, catalog::Payload, v1};
use runlog_tests::{mock_model, read_log, wait_until, with_timeout};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::engine::{CallLog, Fixture, build_declaration, build_event, create_echo_tool, sleep_ms};

#[tokio::test]
async fn r13_disconnected_reader_receives_the_remaining_events_once_and_in_order() {
    let mut fixture = Fixture::new().await;
    let run = mock_model::start_run(
        &fixture.client,
        &["echo", "gated"],
        json!([[["echo", {}], ["gated", {}]]]),
    )
    .await;
    runlog_tests::wait_for_events(&run, "aaa.tool.completed", 1).await;
    let mut events = run.events(7);
    assert_eq!(events.try_next().await.unwrap().unwrap().seq, 7);
    fixture.server.restart().await;
    run.approve(&crate::engine::approvals::wait_for_approval_call_ids(&run, 1).await[0])
        .await
        .unwrap();
    mock_model::get_tool_results(&run).await;
    let remaining_events: Vec<_> =
        with_timeout("the remaining events", events.try_collect()).await.unwrap();
    assert_eq!(remaining_events, read_log(&run).await[8..]);
    assert!(run.events(1_000).try_next().await.unwrap().is_none());
}

/// Forwards one direction of a connection, and times out after 2 s without an HTTP/2 DATA frame.
async fn forward_frames(
    mut reader: impl AsyncReadExt + Unpin,
    mut writer: impl AsyncWriteExt + Unpin,
    preface_length: usize,
) -> std::io::Result<()> {
    let mut bytes = vec![0; preface_length];
    reader.read_exact(&mut bytes).await?;
    let mut deadline = tokio::time::Instant::now() + Duration::from_secs(2);
    loop {
        writer.write_all(&bytes).await?;
        bytes = vec![0; 9];
        tokio::time::timeout_at(deadline, reader.read_exact(&mut bytes)).await??;
        bytes.resize(9 + u32::from_be_bytes([0, bytes[0], bytes[1], bytes[2]]) as usize, 0);
        reader.read_exact(&mut bytes[9..]).await?;
        if bytes[3] == 0 {
            deadline = tokio::time::Instant::now() + Duration::from_secs(2);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn r14_idle_worker_stays_connected_through_a_proxy_with_an_idle_timeout() {
    let fixture = Fixture::new().await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, server_address) = (
        format!("http://{}", proxy.local_addr().unwrap()),
        fixture.server.url["http://".len()..].to_owned(),
    );
    // The proxy accepts only one connection, so a worker whose connection is reset cannot
    // reconnect.
    tokio::spawn(async move {
        let (downstream, upstream) = (
            proxy.accept().await?.0.into_split(),
            TcpStream::connect(server_address).await?.into_split(),
        );
        tokio::try_join!(
            forward_frames(downstream.0, upstream.1, 24),
            forward_frames(upstream.0, downstream.1, 0)
        )
    });
    let _worker = Worker::new(Client::connect(url).unwrap())
        .tool(create_echo_tool("far", &CallLog::default()))
        .start()
        .await
        .unwrap();
    sleep_ms(5_000).await;
    let run = mock_model::start_run(&fixture.client, &["far"], json!([[["far", {}]]])).await;
    assert_eq!(mock_model::get_tool_results(&run).await, ["{}"]);

    let idle_run = fixture.start_idle_run().await;
    let request =
        v1::WatchRunRequest { run_id: idle_run.id().into(), from_seq: 100, previews: false };
    let mut watch = fixture.client.engine().watch_run(request).await.unwrap().into_inner();
    assert_eq!(
        with_timeout("a keep-alive", watch.message()).await.unwrap(),
        Some(v1::WatchRunResponse::default())
    );
}

#[cfg(target_os = "linux")]
fn get_resident_mib(fixture: &Fixture) -> usize {
    let statm =
        std::fs::read_to_string(format!("/proc/{}/statm", fixture.server.process.0.id().unwrap()));
    let page_count: usize = statm.unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    (page_count * rustix::param::page_size()) >> 20
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn r19_stalled_readers_use_little_server_memory() {
    let fixture = Fixture::new().await;
    let run = fixture.start_idle_run().await;
    // All events share one blob, so the store has 1 MB and each reader has 200 MB pending.
    let data = json!({"text": "x".repeat(1_000_000)}).to_string();
    for n in 0..200 {
        let append_request = v1::AppendRequest {
            run_id: run.id().into(),
            events: vec![build_event(&format!("e{n}"), "acme.big", &data)],
            expected_seq: None,
        };
        fixture.client.engine().append(append_request).await.unwrap();
    }
    let initial_mib = get_resident_mib(&fixture);
    let mut stalled_streams = Vec::new();
    for _ in 0..4 {
        let request = v1::WatchRunRequest { run_id: run.id().into(), from_seq: 0, previews: false };
        stalled_streams
            .push(fixture.server.create_client().engine().watch_run(request).await.unwrap());
    }
    for _ in 0..5 {
        mock_model::get_tool_results(
            &mock_model::start_run(&fixture.client, &["echo"], json!([[["echo", {}]]])).await,
        )
        .await;
        sleep_ms(400).await;
    }
    let growth_mib = get_resident_mib(&fixture).saturating_sub(initial_mib);
    assert!(growth_mib < 150, "the server grew by {growth_mib} MiB for 800 MB of unread events");
}

#[tokio::test(flavor = "multi_thread")]
async fn r19_stalled_worker_delays_only_its_leased_tasks() {
    let fixture = Fixture::new().await;
    let tool = v1::ToolDeclaration {
        lease_ttl_ms: 1_000,
        delivery: v1::Delivery::AtLeastOnce.into(),
        ..build_declaration("shared")
    };
    let hello = v1::Hello {
        worker_id: "deaf".into(),
        capacity: 3,
        tools: vec![tool.clone()],
        ..Default::default()
    };
    let keep_alives =
        futures::stream::repeat(()).then(|()| sleep_ms(200)).map(|()| v1::WorkRequest::default());
    let requests =
        futures::stream::iter([v1::WorkRequest { hello: Some(hello), ..Default::default() }])
            .chain(keep_alives);
    let _unread_responses = fixture.server.create_client().engine().work(requests).await.unwrap();
    let run = mock_model::start_run(
        &fixture.client,
        &["shared"],
        json!([vec![json!(["shared", {}]); 30]]),
    )
    .await;
    runlog_tests::wait_for_events(&run, "aaa.tool.started", 3).await;
    let healthy_worker = Worker::new(fixture.client.clone())
        .tool(runlog_sdk::Tool::raw(tool, |arguments, _| async { Ok(arguments) }));
    let _healthy_worker = healthy_worker.start().await.unwrap();
    assert_eq!(mock_model::get_tool_results(&run).await, ["{}"; 30]);
    let attempts = runlog_tests::read_event_data(&run, "aaa.tool.started").await;
    assert_eq!(attempts.iter().filter(|attempt| attempt["worker"] == "deaf").count(), 3);
}

#[tokio::test]
async fn a_subscription_resumes_across_runs_and_restarts() {
    let mut fixture = Fixture::new().await;
    let (first_run, second_run) = (fixture.start_idle_run().await, fixture.start_idle_run().await);
    first_run.signal("acme.before", json!({})).await.unwrap();
    let mut events = fixture.client.subscribe(["acme.*"]).await.unwrap();
    first_run.signal("acme.first", json!({})).await.unwrap();
    first_run.signal("other.type", json!({})).await.unwrap();
    assert_eq!(events.try_next().await.unwrap().unwrap().r#type, "acme.first");
    fixture.server.restart().await;
    second_run.signal("acme.second", json!({})).await.unwrap();
    first_run.signal("acme.third", json!({})).await.unwrap();
    let remaining_events =
        events.take(2).map_ok(|event| (event.run_id, event.r#type)).try_collect::<Vec<_>>();
    let expected = [
        (second_run.id().into(), "acme.second".into()),
        (first_run.id().into(), "acme.third".into()),
    ];
    assert_eq!(with_timeout("the remaining events", remaining_events).await.unwrap(), expected);
}

#[tokio::test]
async fn expired_subscription_returns_out_of_range() {
    let fixture = Fixture::new().await;
    let request =
        v1::SubscribeRequest { types: vec!["*".into()], ttl_ms: 1_000, cursor: String::new() };
    let first_response =
        fixture.client.engine().subscribe(request).await.unwrap().into_inner().message().await;
    let resume_request = v1::SubscribeRequest {
        cursor: first_response.unwrap().unwrap().cursor,
        ..Default::default()
    };
    let expiry_status = wait_until("the expiry", async || {
        // Each resumption that succeeds renews it.
        sleep_ms(2_500).await;
        fixture.client.engine().subscribe(resume_request.clone()).await.err()
    });
    assert_eq!(expiry_status.await.code(), runlog_sdk::Code::OutOfRange);
}

#[tokio::test]
async fn burst_of_deltas_is_coalesced_and_delivered_once_and_in_order() {
    const DELTA_COUNT: u32 = 3_000;
    let fixture = Fixture::new().await;
    let providers = vec![v1::ProviderDeclaration { name: "flood".into(), capacity: 0 }];
    let hello = Some(v1::Hello { worker_id: "flood".into(), providers, ..Default::default() });
    let (requests, request_stream) = tokio::sync::mpsc::unbounded_channel();
    requests.send(v1::WorkRequest { hello, ..Default::default() }).unwrap();
    let keep_alives = futures::stream::repeat(()).then(|()| sleep_ms(200)).map(|()| <_>::default());
    let request_stream =
        futures::stream::select(UnboundedReceiverStream::new(request_stream), keep_alives);
    let mut responses = fixture.client.engine().work(request_stream).await.unwrap().into_inner();
    let agent = "{name: a, model: flood/m, stream: true}";
    let run = fixture.client.start("").definition(agent).task("Count.").await.unwrap();
    let lease = loop {
        if let Some(task) = responses.message().await.unwrap().unwrap().tasks.pop() {
            break task.lease;
        }
    };
    let send_deltas = |numbers: std::ops::RangeInclusive<u32>, results| {
        let delta = |number| v1::Delta {
            lease: lease.clone(),
            number,
            text: format!("{number} "),
            ..Default::default()
        };
        let deltas = numbers.map(delta).collect();
        requests.send(v1::WorkRequest { deltas, results, ..Default::default() }).unwrap();
    };
    let build_expected_text =
        |last_number| String::from_iter((1..=last_number).map(|number| format!("{number} ")));
    let (mut events, mut text, mut seqs) = (run.events(0), String::new(), Vec::new());
    let mut watch_until = async |expected: Option<String>| {
        while Some(&text) != expected.as_ref() {
            let Some(event) = with_timeout("an event", events.try_next()).await.unwrap() else {
                break;
            };
            seqs.push(event.seq);
            if let Payload::LlmDelta(delta) = event.payload().unwrap() {
                text += &delta.text;
            }
        }
    };
    // Deltas that are sent one at a time reach the watcher from the commit, without a log read.
    for number in 1..=5 {
        send_deltas(number..=number, vec![]);
        watch_until(Some(build_expected_text(number))).await;
    }
    send_deltas(1..=DELTA_COUNT / 2, vec![]);
    watch_until(Some(build_expected_text(DELTA_COUNT / 2))).await;
    // All deltas are sent again, as after a reconnection. The buffered ones must be committed
    // before the result.
    let reply = json!({"response": {"message": {"role": "assistant", "content": "done"}}});
    let outcome = Some(v1::task_result::Outcome::Value(reply.to_string()));
    send_deltas(1..=DELTA_COUNT, vec![v1::TaskResult { lease: lease.clone(), outcome }]);
    watch_until(None).await;
    assert_eq!(text, build_expected_text(DELTA_COUNT));
    assert_eq!(seqs, Vec::from_iter(read_log(&run).await.iter().map(|event| event.seq)));
    assert!(seqs.len() < DELTA_COUNT as usize);
    fixture.verify_store().await;
}
