//! Futures that JavaScript waits for, and the runtime that polls them.

use std::sync::{Arc, LazyLock};

use futures::{FutureExt, future::BoxFuture};
use napi::threadsafe_function::ThreadsafeFunctionCallMode::NonBlocking;
use napi_derive::napi;
use runlog_sdk::binding::encode_result;
use tokio::{
    runtime::{self, Runtime},
    task::AbortHandle,
};

use crate::Callback;

/// One thread keeps up with one event loop.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("runlog").enable_all();
    builder.build().expect("the runtime's thread can be started")
});

/// Carries the results of operations to one event loop.
#[napi]
pub struct Channel {
    deliver: Arc<Callback<String>>,
}

#[napi]
impl Channel {
    /// `deliver` is called with the JSON `[token, result]`.
    #[napi(constructor)]
    pub fn new(deliver: Callback<String>) -> Self {
        Self { deliver: Arc::new(deliver) }
    }
}

/// A future whose result is the JSON `{"value": ...}` or `{"error": ...}`.
#[napi]
pub struct Operation {
    future: Option<BoxFuture<'static, runlog_sdk::Result<String>>>,
    task: Option<AbortHandle>,
}

impl Operation {
    /// `future` gives the value as JSON text.
    pub fn new(future: impl Future<Output = runlog_sdk::Result<String>> + Send + 'static) -> Self {
        Self { future: Some(future.boxed()), task: None }
    }
}

#[napi]
impl Operation {
    /// Runs it, and sends its result to `channel` with `token`.
    #[napi]
    pub fn spawn(&mut self, channel: &Channel, token: i64) {
        let Some(future) = self.future.take() else { return };
        let deliver = channel.deliver.clone();
        let task = RUNTIME.spawn(async move {
            let result = encode_result(future.await);
            deliver.call(format!("[{token},{result}]"), NonBlocking);
        });
        self.task = Some(task.abort_handle());
    }

    #[napi]
    pub fn cancel(&self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}
