//! Webhooks, checked with the reference implementation of Standard Webhooks.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, StatusCode},
};
use futures::TryStreamExt;
use runlog_sdk::{Client, Code, Group, Worker, WorkerHandle};
use runlog_tests::{Server, TestEnvironment, mock_model, wait_until};
use serde_json::{Value, json};
use standardwebhooks::Webhook;
use tokio::net::TcpListener;

const SECRETS: [&str; 2] = [
    "whsec_YSBzZWNyZXQgZm9yIHRoZSB3ZWJob29rIHRlc3Q=",
    "whsec_dGhlIG5leHQgc2VjcmV0IG9mIHRoZSB3ZWJob29r",
];
const GROUP: &str = "runlog.webhook.billing";

#[derive(Default)]
struct Receiver {
    requests: Vec<(HeaderMap, Bytes)>,
    /// The statuses of the next responses, last first. After them, it responds with 200.
    statuses: Vec<StatusCode>,
}

struct Fixture {
    receiver: Arc<Mutex<Receiver>>,
    client: Client,
    _worker: WorkerHandle,
    server: Server,
    environment: TestEnvironment,
}

impl Fixture {
    async fn new(statuses: &[StatusCode]) -> Self {
        let receiver =
            Arc::new(Mutex::new(Receiver { statuses: statuses.into(), ..Default::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, shared_receiver) =
            (format!("http://{}/hook", listener.local_addr().unwrap()), receiver.clone());
        let handle_request = move |headers: HeaderMap, body: Bytes| async move {
            let mut receiver = shared_receiver.lock().unwrap();
            receiver.requests.push((headers, body));
            receiver.statuses.pop().unwrap_or(StatusCode::OK)
        };
        let router = Router::new().route("/hook", axum::routing::post(handle_request));
        tokio::spawn(axum::serve(listener, router).into_future());
        let environment = TestEnvironment::create();
        let webhook = json!({"url": url, "types": ["aaa.run.completed"], "secret_env": "HOOK", "max_attempts": 2});
        environment
            .write_file("runlog.yaml", json!({"webhooks": {"billing": webhook}}).to_string());
        environment.write_file("secret", SECRETS[0]);
        let server =
            environment.start_server_with(|command| _ = command.env("HOOK_FILE", "secret")).await;
        let client = server.create_client();
        let worker = Worker::new(client.clone()).provider(mock_model::create_provider());
        Self { receiver, client, _worker: worker.start().await.unwrap(), server, environment }
    }

    async fn complete_run(&self, id: &str) {
        let start = self.client.start("").definition(mock_model::build_agent_definition(&[]));
        start.id(id).task("[]").label("order", "A1").result().await.unwrap();
    }

    async fn wait_for_backlog(&self, expected_backlog: u64, expected_parked_count: u64) {
        wait_until("the backlog", async || {
            let group = self.client.groups().await.unwrap().remove(0);
            ((group.backlog, group.parked) == (expected_backlog, expected_parked_count))
                .then_some(())
        })
        .await;
    }

    fn take_requests(&self) -> Vec<(HeaderMap, Bytes)> {
        std::mem::take(&mut self.receiver.lock().unwrap().requests)
    }
}

fn is_signed_with(secret: &str, (headers, body): &(HeaderMap, Bytes)) -> bool {
    Webhook::new(secret).unwrap().verify(body, headers).is_ok()
}

#[tokio::test]
async fn an_event_is_signed_retried_parked_and_redelivered() {
    let fixture = Fixture::new(&[StatusCode::SERVICE_UNAVAILABLE, StatusCode::FOUND]).await;
    fixture.complete_run("first").await;
    fixture.wait_for_backlog(1, 1).await;
    let parked = fixture.client.parked(GROUP).try_next().await.unwrap().unwrap();
    assert!(parked.error.contains("503"), "{parked:?}");
    fixture.environment.get_stdout(&["groups", "retry", GROUP]).await;
    fixture.wait_for_backlog(0, 0).await;

    let requests = fixture.take_requests();
    assert_eq!(requests.len(), 3);
    let (first_id, first_body) = (&requests[0].0["webhook-id"], &requests[0].1);
    for request in &requests {
        assert_eq!(SECRETS.map(|secret| is_signed_with(secret, request)), [true, false]);
        assert_eq!((&request.0["webhook-id"], &request.1), (first_id, first_body));
    }
    let body: Value = serde_json::from_slice(first_body).unwrap();
    assert_eq!(
        [&body["type"], &body["run_id"], &body["labels"]["order"], &body["data"]["kind"]],
        ["aaa.run.completed", "first", "A1", "success"]
    );

    fixture.environment.write_file("secret", SECRETS.join(" "));
    assert!(fixture.server.reload().await.contains("reloaded"));
    fixture.complete_run("second").await;
    fixture.wait_for_backlog(0, 0).await;
    let request = fixture.take_requests().remove(0);
    assert_eq!(SECRETS.map(|secret| is_signed_with(secret, &request)), [true, true]);
    assert_ne!(request.0["webhook-id"], first_id);
    fixture.environment.verify_store(&fixture.server).await;
}

#[tokio::test]
async fn only_the_configuration_file_changes_a_webhook() {
    let fixture = Fixture::new(&[StatusCode::GONE]).await;
    fixture.complete_run("first").await;
    fixture.wait_for_backlog(1, 1).await;
    assert_eq!(fixture.take_requests().len(), 1);
    let group = Group::new(GROUP, ["*"], |_, _| async { Ok(Vec::new()) });
    let error = Worker::new(fixture.client.clone()).group(group).start().await.unwrap_err();
    assert!(error.to_string().contains("reserved"), "{error}");
    assert_eq!(fixture.client.delete_group(GROUP).await.unwrap_err().code(), Code::InvalidArgument);
    let copy = TestEnvironment::create();
    copy.write_file("export.jsonl", fixture.environment.get_stdout(&["export"]).await);
    copy.get_stdout(&["import", "export.jsonl"]).await;

    fixture.environment.write_file("secret", "whsec_c2hvcnQ=");
    let report = fixture.server.reload().await;
    assert!(
        report.contains("webhooks.billing: HOOK must be") && !report.contains("c2hvcnQ"),
        "{report}"
    );
    fixture.environment.write_file("runlog.yaml", "");
    assert!(fixture.server.reload().await.contains("reloaded"));
    fixture.complete_run("second").await;
    assert_eq!(fixture.client.groups().await.unwrap()[0].backlog, 1);
    fixture.client.delete_group(GROUP).await.unwrap();
}
