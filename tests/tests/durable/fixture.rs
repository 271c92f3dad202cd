//! A server for the agent `f`, whose workers a test starts and stops.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use parking_lot::Mutex;
use runlog_sdk::{Client, Group, Run, Worker, WorkerHandle, catalog::OutcomeKind, v1};
use runlog_tests::{Server, TestEnvironment, wait_until, with_timeout};
use serde_json::Value;

pub const AGENT: &str = "{name: f, algorithm: external, models: ['*']}";

/// What closures have done, in order.
#[derive(Clone, Default)]
pub struct Effects(Arc<Mutex<Vec<String>>>);

impl Effects {
    pub fn add(&self, effect: impl ToString) {
        self.0.lock().push(effect.to_string());
    }

    pub fn list(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}

pub struct Fixture {
    pub environment: TestEnvironment,
    pub server: Server,
    pub client: Client,
}

impl Fixture {
    pub async fn start() -> Self {
        Self::start_with_config("{}").await
    }

    pub async fn start_with_config(config: &str) -> Self {
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config);
        let server = environment.start_server().await;
        Self { client: server.create_client(), environment, server }
    }

    pub fn build_worker(&self, group: Group) -> Worker {
        Worker::new(self.client.clone()).group(group).agent(AGENT)
    }

    pub async fn start_worker(&self, group: Group) -> WorkerHandle {
        self.build_worker(group).start().await.unwrap()
    }

    /// The next task then finds no cached state.
    pub async fn replace_worker(&self, worker: WorkerHandle, group: Group) -> WorkerHandle {
        worker.drain(Duration::from_secs(60)).await;
        self.start_worker(group).await
    }

    pub async fn start_run(&self) -> Run {
        self.client.start("f").await.unwrap()
    }

    pub async fn wait_until_parked(&self) -> v1::Parked {
        wait_until("a run to be parked", async || {
            self.client.parked("aaa.algo.f").try_next().await.unwrap()
        })
        .await
    }

    pub async fn export(&self) -> String {
        self.environment.get_stdout(&["export", "--server", &self.server.url]).await
    }

    pub async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }
}

pub async fn wait_for_value(run: &Run) -> Value {
    let outcome = with_timeout("the run to end", run.result()).await.unwrap();
    assert_eq!(outcome.kind, OutcomeKind::Success, "{outcome:?}");
    outcome.value.decode().unwrap()
}

/// Waits for approval request number `count`, and returns its call id.
pub async fn wait_for_approval(run: &Run, count: usize) -> String {
    let requests = runlog_tests::wait_for_events(run, "aaa.approval.requested", count).await;
    requests[count - 1]["call_id"].as_str().unwrap().into()
}
