//! Background tasks. If a critical task panics the server stops, so that it is replaced instead of
//! reporting itself healthy and failing requests.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc};

use futures::{FutureExt, future::BoxFuture};

use crate::{Engine, run_until_cancelled};

pub fn describe_panic(payload: &(dyn Any + Send)) -> &str {
    let owned_message = payload.downcast_ref::<String>().map(String::as_str);
    owned_message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Runs `task`, and returns the message of its panic if it has one.
pub async fn catch_panic<T>(task: impl Future<Output = T>) -> Result<T, String> {
    let result = AssertUnwindSafe(task).catch_unwind().await;
    result.map_err(|payload| describe_panic(&*payload).to_owned())
}

impl Engine {
    /// Runs a task whose failure affects only the request or the connection that it serves.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(task.boxed());
    }

    /// Not generic, so that Tokio's task code is compiled once and not for each caller.
    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        let stop_token = self.stop_token.clone();
        tokio::spawn(async move { run_until_cancelled(&stop_token, task).await });
    }

    /// Runs a task that the server cannot work without. Its panic stops the server.
    pub fn spawn_critical(
        self: &Arc<Self>,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let engine = self.clone();
        self.spawn(async move {
            if let Err(message) = catch_panic(task).await {
                engine.stop_with_failure(format!("{name} panicked: {message}"));
            }
        });
    }

    /// Stops the server because of `cause`, unless it has been stopped already.
    pub fn stop_with_failure(&self, cause: String) {
        if !self.stop_token.is_cancelled() && self.failure.set(cause).is_ok() {
            self.stop();
        }
    }

    /// Waits until the server stops. Returns the cause if that was a failure.
    pub async fn wait_until_stopped(&self) -> Option<String> {
        self.stop_token.cancelled().await;
        self.failure.get().cloned()
    }
}
