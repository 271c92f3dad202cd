//! Futures that Python waits for, and the runtime that polls them.

use std::{
    process,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use runlog_sdk::binding::{Queue, encode_result};
use tokio::runtime::{self, Runtime};
use tokio_util::sync::CancellationToken;

use crate::waker::Waker;

/// How soon a blocked thread notices ctrl-c.
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Starts the runtime at its first use in this process. A fork does not inherit its thread.
fn get_runtime(_: Python<'_>) -> PyResult<&'static Runtime> {
    // Locked only with the GIL held, so never during a fork.
    static RUNTIME: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);
    let mut current = RUNTIME.lock();
    if let Some((_, runtime)) = current.filter(|(pid, _)| *pid == process::id()) {
        return Ok(runtime);
    }
    // One thread keeps up with one interpreter.
    let mut builder = runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).thread_name("runlog").enable_all().build()?;
    Ok(current.insert((process::id(), Box::leak(Box::new(runtime)))).1)
}

/// Carries the results of operations to one event loop.
#[pyclass(frozen)]
pub struct Channel {
    results: Arc<Queue<(u64, String)>>,
    waker: Waker,
}

#[pymethods]
impl Channel {
    #[new]
    fn new() -> PyResult<Self> {
        let (waker, notify) = Waker::new()?;
        Ok(Self { results: Arc::new(Queue::new(notify)), waker })
    }

    fn fileno(&self) -> i32 {
        self.waker.get_descriptor()
    }

    fn take_messages(&self) -> Vec<(u64, String)> {
        self.waker.reset();
        self.results.take_items()
    }
}

/// A future that has not started. Its result is the JSON `{"value": ...}` or `{"error": ...}`.
#[pyclass(frozen)]
pub struct Operation {
    future: Mutex<Option<BoxFuture<'static, runlog_sdk::Result<String>>>>,
    cancelled: CancellationToken,
}

impl Operation {
    /// `future` gives the value as JSON text.
    pub fn new(future: impl Future<Output = runlog_sdk::Result<String>> + Send + 'static) -> Self {
        Self { future: Mutex::new(Some(future.boxed())), cancelled: CancellationToken::new() }
    }

    fn start(&self, py: Python<'_>, deliver: impl FnOnce(String) + Send + 'static) -> PyResult<()> {
        let future = self.future.lock().take();
        let future = future.ok_or_else(|| PyRuntimeError::new_err("the operation has started"))?;
        let delivery = future.map(encode_result).map(deliver);
        get_runtime(py)?.spawn(self.cancelled.clone().run_until_cancelled_owned(delivery));
        Ok(())
    }
}

#[pymethods]
impl Operation {
    /// Runs it, and blocks this thread without the GIL.
    fn wait(&self, py: Python<'_>) -> PyResult<String> {
        let _cancel_on_interrupt = self.cancelled.drop_guard_ref();
        let (sender, mut receiver) = mpsc::channel();
        self.start(py, move |result| drop(sender.send(result)))?;
        loop {
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(SIGNAL_POLL_INTERVAL)) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(PyRuntimeError::new_err("the operation was dropped"));
                }
            }
        }
    }

    /// Runs it, and sends its result to `channel` with `token`.
    fn spawn(&self, py: Python<'_>, channel: &Channel, token: u64) -> PyResult<()> {
        let queue = channel.results.clone();
        self.start(py, move |result| queue.push((token, result)))
    }

    fn cancel(&self) {
        self.cancelled.cancel();
    }
}
