use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use runlog_sdk::{
    Code, Failure, Json, ModelCall, Provider, TaskContext, Tool, Worker, WorkerHandle,
    model::{Message, ModelReply, Role, ToolCall},
    v1::{self, ReceiptStatus, task::Kind, task_result::Outcome},
};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tonic::Status;

use crate::mock_server::{Call, MockServer, build_event, create_mock_server, with_timeout};

type WorkStream = Call<v1::WorkRequest, v1::WorkResponse>;

impl WorkStream {
    fn send_tasks(&self, tasks: impl Into<Vec<v1::Task>>, receipts: &[(&str, ReceiptStatus)]) {
        let receipts = receipts.iter().map(|&(lease, status)| v1::Receipt {
            lease: lease.into(),
            status: status.into(),
            error: String::new(),
        });
        self.send(v1::WorkResponse {
            tasks: tasks.into(),

            receipts: receipts.collect(),
            ..Default::default()
        });
    }

    async fn receive_result(&mut self, lease: &str) -> Outcome {
        loop {
            if let [result] = &self.next_request().await.unwrap().results[..] {
                assert_eq!(result.lease, lease);
                return result.outcome.clone().unwrap();
            }
        }
    }
}

async fn accept_connection(server: &mut MockServer) -> (WorkStream, v1::Hello) {
    let mut work_stream: WorkStream = server.accept("Work").await;
    let hello = work_stream.next_request().await.unwrap().hello.unwrap();
    work_stream.send(Default::default());
    (work_stream, hello)
}

async fn start_worker(
    configure: impl FnOnce(Worker) -> Worker,
) -> (WorkerHandle, WorkStream, MockServer) {
    let (client, mut server) = create_mock_server();
    let (worker, (work_stream, _)) =
        tokio::join!(configure(Worker::new(client)).start(), accept_connection(&mut server));
    (worker.unwrap(), work_stream, server)
}

fn build_tool<F>(function: impl Fn(Json, TaskContext) -> F + Send + Sync + 'static) -> Tool
where
    F: Future<Output = Result<Json, Failure>> + Send + 'static,
{
    Tool::raw(v1::ToolDeclaration { name: "t".into(), ..Default::default() }, function)
}

fn build_task(lease: &str, event: v1::Event, kind: Kind) -> v1::Task {
    let (lease, event, kind) = (lease.into(), Some(event), Some(kind));
    v1::Task { lease, lease_ttl_ms: 100, attempt: 1, event, kind, ..Default::default() }
}

fn build_tool_task(lease: &str, arguments: Value) -> v1::Task {
    let data = json!({"call_id": "c", "name": "t", "arguments": arguments});
    let kind = Kind::Tool(v1::ToolTask { name: "t".into(), idempotency_key: "k".into() });
    build_task(lease, build_event(1, "q", "aaa.tool.requested", data), kind)
}

#[tokio::test]
async fn invalid_hello_fails_worker_start() {
    let (client, mut server) = create_mock_server();
    let worker = tokio::spawn(Worker::new(client).start());
    let work_stream: WorkStream = server.accept("Work").await;
    work_stream.fail(Status::invalid_argument("tools[0].name"));
    assert_eq!(worker.await.unwrap().unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn duplicate_task_is_executed_once() {
    let call_count = Arc::new(AtomicU32::new(0));
    let counting_tool = build_tool(move |_, _| {
        std::future::ready(Ok(json!(call_count.fetch_add(1, Ordering::SeqCst) + 1).into()))
    });
    let (_worker, mut work_stream, mut server) =
        start_worker(|worker| worker.tool(counting_tool)).await;
    let build_duplicate = || [build_tool_task("a", json!({}))];
    work_stream.send_tasks(build_duplicate(), &[]);
    assert_eq!(work_stream.receive_result("a").await, Outcome::Value("1".into()));
    work_stream.fail(Status::internal("any other error causes a reconnect"));

    let (mut work_stream, hello) = accept_connection(&mut server).await;
    assert_eq!(hello.leases, ["a"]);
    work_stream.send_tasks(build_duplicate(), &[]);
    assert_eq!(work_stream.receive_result("a").await, Outcome::Value("1".into()));
    work_stream.send_tasks(build_duplicate(), &[("a", ReceiptStatus::Accepted)]);
    work_stream.send_tasks(build_duplicate(), &[]);
    work_stream.send_tasks([build_tool_task("b", json!({}))], &[]);
    assert_eq!(work_stream.receive_result("b").await, Outcome::Value("2".into()));
}

#[test]
fn leases_are_renewed_while_a_tool_blocks_the_only_thread() {
    let build_runtime =
        || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (client, mut server) = create_mock_server();
    let barrier = Arc::new(std::sync::Barrier::new(2));
    let tool_barrier = barrier.clone();
    let blocking_tool = build_tool(move |_, _| {
        tool_barrier.wait();
        std::future::ready(Ok(Json::null()))
    });
    std::thread::spawn(move || {
        build_runtime().block_on(async {
            Worker::new(client).tool(blocking_tool).start().await?.stopped().await
        })
    });
    build_runtime().block_on(async {
        let (mut work_stream, _) = accept_connection(&mut server).await;
        work_stream.send_tasks([build_tool_task("a", json!({}))], &[]);
        for _ in 0..12 {
            while work_stream.next_request().await.unwrap().renew != ["a"] {}
            work_stream.send(Default::default());
        }
        barrier.wait();
        assert_eq!(work_stream.receive_result("a").await, Outcome::Value("null".into()));
    });
}

#[tokio::test]
async fn invalid_arguments_errors_and_panics_are_failures() {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct Arguments {
        number: String,
    }
    let divide_tool = Tool::new("t", "", |arguments: Arguments, _| async move {
        Ok(100 / arguments.number.parse::<u32>()?)
    });
    let (_worker, mut work_stream, _server) = start_worker(|worker| worker.tool(divide_tool)).await;
    for (number, error_type) in
        [(json!(1), "InvalidArguments"), (json!("x"), "ParseIntError"), (json!("0"), "Panic")]
    {
        work_stream.send_tasks([build_tool_task(error_type, json!({"number": number}))], &[]);
        let outcome = work_stream.receive_result(error_type).await;
        assert!(matches!(&outcome, Outcome::Failure(f) if f.r#type == error_type), "{outcome:?}");
    }
}

#[tokio::test]
async fn revocation_and_grace_period_expiry_drop_tasks() {
    let (start_sender, mut start_receiver) = mpsc::unbounded_channel();
    let pending_tool = build_tool(move |_, _| {
        let (drop_sender, drop_receiver) = tokio::sync::oneshot::channel::<()>();
        start_sender.send(drop_receiver).unwrap();
        async move {
            let _drop_guard = drop_sender;
            pending().await
        }
    });
    let (worker, mut work_stream, _server) = start_worker(|worker| worker.tool(pending_tool)).await;
    work_stream.send_tasks([build_tool_task("a", json!({}))], &[]);
    let drop_receiver = start_receiver.recv().await.unwrap();
    work_stream.send(v1::WorkResponse { revoked: vec!["a".into()], ..Default::default() });
    assert!(matches!(work_stream.receive_result("a").await, Outcome::Abandoned(_)));
    with_timeout(drop_receiver).await.unwrap_err();

    work_stream.send_tasks([build_tool_task("b", json!({}))], &[("a", ReceiptStatus::Stale)]);
    let drop_receiver = start_receiver.recv().await.unwrap();
    tokio::join!(worker.drain(Duration::from_millis(20)), async move {
        let last_request = loop {
            let request = work_stream.next_request().await.unwrap();
            if !request.results.is_empty() {
                break request;
            }
        };
        assert!(
            last_request.drain
                && matches!(last_request.results[0].outcome, Some(Outcome::Abandoned(_)))
        );
        work_stream.send_tasks([], &[("b", ReceiptStatus::Accepted)]);
    });
    with_timeout(drop_receiver).await.unwrap_err();
}

/// Builds request `turn` of one conversation. The content of its one new message is its own id.
fn build_request_event(turn: u64) -> v1::Event {
    let messages = json!([{"role": "user", "content": format!("q{turn}")}]);
    let conv = json!({"prev": format!("q{}", turn - 1), "delta": messages});
    let data = match turn {
        1 => json!({"request": {"messages": messages, "stream": true}}),
        _ => json!({"request": {}, "conv": conv}),
    };
    build_event(10 * turn, &format!("q{turn}"), "aaa.llm.requested", data)
}

fn build_turn_events(turn: u64) -> [v1::Event; 2] {
    let response = json!({"message": {"role": "assistant", "content": "logged"}});
    let data = json!({"tag": "", "response": response, "usage": {}, "cost": null});
    [
        build_request_event(turn),
        build_event(10 * turn + 1, &format!("q{turn}:result"), "aaa.llm.completed", data),
    ]
}

fn build_model_task(turn: u64) -> [v1::Task; 1] {
    let kind = Kind::Model(v1::ModelTask { provider: "p".into(), ..Default::default() });
    [build_task(&format!("q{turn}"), build_request_event(turn), kind)]
}

/// Builds a provider that replies with a tool call, and sends a summary of each request to the
/// returned channel.
fn build_provider() -> (Provider, mpsc::UnboundedReceiver<String>) {
    build_provider_with(|_| {})
}

fn build_provider_with(
    edit_reply: fn(&mut ModelReply),
) -> (Provider, mpsc::UnboundedReceiver<String>) {
    let (summary_sender, calls) = mpsc::unbounded_channel();
    let provider = Provider::new("p", move |call: ModelCall| {
        let describe_message = |message: &Message| {
            message
                .tool_calls
                .first()
                .map_or(message.text().into(), |tool_call| tool_call.id.clone())
        };
        let descriptions: Vec<String> = call.messages.iter().map(describe_message).collect();
        let resume = call.resume.map(|resume| format!(" {}@{}", resume.state_id, resume.covered));
        summary_sender.send(descriptions.join(" ") + &resume.unwrap_or_default()).unwrap();
        ["Hel", "lo"].iter().for_each(|text| call.deltas.push(text));
        let mut reply = ModelReply::default();
        reply.response.message = Message::new(Role::Assistant, "Hello");
        reply.response.message.tool_calls.push(ToolCall::new("t", json!({})));
        reply.response.state_id = Some("s".into());
        edit_reply(&mut reply);
        std::future::ready(Ok(reply))
    });
    (provider, calls)
}

async fn serve_log(server: &mut MockServer, from_seq: u64, events: impl Into<Vec<v1::Event>>) {
    let mut call = server.accept::<v1::ReadEventsRequest, _>("ReadEvents").await;
    assert_eq!(call.headers["runlog-tenant"], "acme");
    assert_eq!(call.next_request().await.unwrap().from_seq, from_seq);
    call.send(v1::ReadEventsResponse { events: events.into(), next_seq: 99, more: false });
}

#[tokio::test]
async fn only_accepted_replies_are_cached_and_a_miss_reads_the_minimum() {
    let (provider, mut calls) = build_provider();
    let (_worker, mut work_stream, mut server) =
        start_worker(|worker| worker.provider(provider)).await;
    let mut next_call = async || with_timeout(calls.recv()).await.unwrap();
    work_stream.send_tasks(build_model_task(1), &[]);
    assert_eq!(next_call().await, "q1");
    work_stream.receive_result("q1").await;
    work_stream.send_tasks(build_model_task(2), &[("q1", ReceiptStatus::Accepted)]);
    assert_eq!(next_call().await, "q1 call_q1_0 q2 s@2");
    work_stream.receive_result("q2").await;

    // Another worker has taken turn 3.
    work_stream.send_tasks(build_model_task(4), &[("q2", ReceiptStatus::Accepted)]);
    serve_log(&mut server, 20, [build_turn_events(2), build_turn_events(3)].concat()).await;
    assert_eq!(next_call().await, "q1 call_q1_0 q2 call_q2_0 q3 logged q4");
    work_stream.receive_result("q4").await;

    work_stream.send_tasks(build_model_task(5), &[("q4", ReceiptStatus::Stale)]);
    serve_log(&mut server, 0, (1..5).flat_map(build_turn_events).collect::<Vec<_>>()).await;
    assert_eq!(next_call().await, "q1 logged q2 logged q3 logged q4 logged q5");
}

#[tokio::test]
async fn accepted_reply_that_another_worker_may_have_replaced_is_not_cached() {
    let edits: [fn(&mut ModelReply); 2] = [
        |reply| reply.required_input_tokens = Some(1000),
        |reply| reply.response.finish_reason = Some("length".into()),
    ];
    for edit_reply in edits {
        let (provider, mut calls) = build_provider_with(edit_reply);
        let (_worker, mut work_stream, mut server) =
            start_worker(|worker| worker.provider(provider)).await;
        work_stream.send_tasks(build_model_task(1), &[]);
        assert_eq!(with_timeout(calls.recv()).await.unwrap(), "q1");
        work_stream.receive_result("q1").await;
        work_stream.send_tasks(build_model_task(2), &[("q1", ReceiptStatus::Accepted)]);
        serve_log(&mut server, 0, build_turn_events(1)).await;
        assert_eq!(with_timeout(calls.recv()).await.unwrap(), "q1 logged q2");
    }
}

#[tokio::test]
async fn missing_previous_request_is_fatal_and_a_failed_read_is_retryable() {
    let (provider, _calls) = build_provider();
    let (_worker, mut work_stream, mut server) =
        start_worker(|worker| worker.provider(provider)).await;
    work_stream.send_tasks(build_model_task(3), &[]);
    serve_log(&mut server, 0, build_turn_events(2)).await;
    let Outcome::Failure(failure) = work_stream.receive_result("q3").await else {
        panic!("expected a failure")
    };
    assert_eq!((&*failure.r#type, failure.retryable), ("FatalError", false));

    work_stream.send_tasks(build_model_task(4), &[]);
    server.accept::<v1::ReadEventsRequest, ()>("ReadEvents").await.fail(Status::data_loss(""));
    assert!(
        matches!(work_stream.receive_result("q4").await, Outcome::Failure(failure) if failure.retryable)
    );
}

#[tokio::test]
async fn deltas_precede_the_result_on_every_stream() {
    let (provider, _calls) = build_provider();
    let (_worker, mut work_stream, mut server) =
        start_worker(|worker| worker.provider(provider)).await;
    work_stream.send_tasks(build_model_task(1), &[]);
    for _ in 0..2 {
        let mut text = String::new();
        loop {
            let request = work_stream.next_request().await.unwrap();
            text.extend(request.deltas.into_iter().map(|delta| delta.text));
            if !request.results.is_empty() {
                break;
            }
        }
        assert_eq!(text, "Hello");
        drop(work_stream);
        work_stream = accept_connection(&mut server).await.0;
    }
}
