//! Hands the tasks of tools and providers to the runtime, and waits for their results.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::oneshot;

use super::Queue;
use crate::{DeltaSink, Failure, Json, TaskContext, worker::RaisedError};

pub struct Tasks {
    pub commands: Arc<Queue<String>>,
    running: Mutex<HashMap<u64, RunningTask>>,
    next_id: AtomicU64,
}

struct RunningTask {
    result: oneshot::Sender<String>,
    deltas: DeltaSink,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "run_task")]
struct RunTask<'a, I> {
    task: u64,
    handler: usize,
    input: I,
    run_id: &'a str,
    tenant: &'a str,
    user: &'a str,
    meta: &'a Json,
    attempt: u32,
    idempotency_key: &'a str,
    #[serde(flatten)]
    trace: HashMap<&'static str, &'a str>,
}

#[derive(Deserialize)]
struct TaskResult {
    #[serde(default)]
    value: Json,
    error: Option<RaisedError>,
}

/// The SDK stops a task by dropping its future, which holds this.
struct CancelOnDrop<'a>(&'a Tasks, u64);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Self(tasks, id) = *self;
        if tasks.running.lock().remove(&id).is_some() {
            tasks.commands.push(json!({"type": "cancel_task", "task": id}).to_string());
        }
    }
}

impl Tasks {
    pub fn new(commands: Arc<Queue<String>>) -> Self {
        Self { commands, running: Mutex::default(), next_id: AtomicU64::new(0) }
    }

    /// Has the runtime call its handler with the index `handler`.
    pub async fn run_task(
        self: Arc<Self>,
        handler: usize,
        input: impl Serialize,
        context: TaskContext,
        deltas: DeltaSink,
    ) -> Result<Json, Failure> {
        let id = self.next_id.fetch_add(1, Relaxed);
        let command = serde_json::to_string(&RunTask {
            task: id,
            handler,
            input,
            run_id: &context.run_id,
            tenant: &context.tenant,
            user: &context.user,
            meta: &context.meta,
            attempt: context.attempt,
            idempotency_key: &context.idempotency_key,
            trace: context.trace_headers().collect(),
        })?;
        let (sender, receiver) = oneshot::channel();
        self.running.lock().insert(id, RunningTask { result: sender, deltas });
        let _cancel = CancelOnDrop(&self, id);
        self.commands.push(command);
        let result: TaskResult = serde_json::from_str(&receiver.await?)
            .map_err(|error| Failure::abandoned(format!("the result is unusable: {error}")))?;
        let Some(mut failure) = result.error.map(Failure::from) else { return Ok(result.value) };
        // A tool or a provider must not park its run.
        failure.park = false;
        Err(failure)
    }

    /// The result of a task that has been cancelled is ignored.
    pub fn finish_task(&self, id: u64, result: String) {
        let task = self.running.lock().remove(&id);
        if let Some(task) = task {
            drop(task.result.send(result));
        }
    }

    pub fn get_delta_sink(&self, id: u64) -> DeltaSink {
        self.running.lock().get(&id).map(|task| task.deltas.clone()).unwrap_or_default()
    }
}
