//! The SDK's worker, driven by an event loop.

use pyo3::{
    exceptions::{PyValueError, asyncio::CancelledError},
    prelude::*,
};
use runlog_sdk::{Code, binding};

use crate::{
    client::Client,
    commands::{convert_command, convert_json_command},
    operation::Operation,
    waker::Waker,
};

#[pyclass(frozen)]
pub struct Worker {
    inner: binding::Worker,
    waker: Waker,
}

/// An instance that has been stopped cancels the code that still calls it.
fn convert_error(error: runlog_sdk::Error) -> PyErr {
    match error.code() {
        Code::NotFound => CancelledError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

#[pymethods]
impl Worker {
    #[new]
    fn new() -> PyResult<Self> {
        let (waker, notify) = Waker::new()?;
        Ok(Self { inner: binding::Worker::new(notify), waker })
    }

    fn start(&self, client: &Client, declarations: &str) -> PyResult<Operation> {
        let started = self.inner.start(client.0.clone(), declarations).map_err(convert_error)?;
        Ok(Operation::new(binding::return_null(started)))
    }

    fn drain(&self, grace_ms: u64) -> Operation {
        Operation::new(binding::return_null(self.inner.drain(grace_ms)))
    }

    fn wait_until_stopped(&self) -> Operation {
        Operation::new(binding::return_null(self.inner.wait_until_stopped()))
    }

    fn fileno(&self) -> i32 {
        self.waker.get_descriptor()
    }

    fn take_commands<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.waker.reset();
        let task_commands = self.inner.take_task_commands().into_iter();
        let bridge_commands = self.inner.bridge().take_commands().into_iter();
        task_commands
            .map(|json| convert_json_command(py, json))
            .chain(bridge_commands.map(|command| convert_command(py, command)))
            .collect()
    }

    fn finish_task(&self, task: u64, result: String) {
        self.inner.finish_task(task, result);
    }

    fn push_delta(&self, task: u64, text: &str, is_reasoning: bool) {
        self.inner.push_delta(task, text, is_reasoning);
    }

    fn request(&self, instance: u64, request: &str) -> PyResult<u64> {
        self.inner.bridge().request(instance, request).map_err(convert_error)
    }

    fn cancel_request(&self, instance: u64, handle: u64) {
        self.inner.bridge().cancel_request(instance, handle);
    }

    fn record(&self, instance: u64, name: &str, value: &str) -> PyResult<String> {
        self.inner.bridge().record(instance, name, value).map_err(convert_error)
    }

    fn changed(&self, instance: u64, label: &str) -> PyResult<bool> {
        self.inner.bridge().changed(instance, label).map_err(convert_error)
    }

    fn report_idle(&self, instance: u64, number: u64) {
        self.inner.bridge().report_idle(instance, number);
    }

    fn flush(&self) {
        self.inner.bridge().flush();
    }

    fn finish(&self, instance: u64, result: &str) -> PyResult<()> {
        self.inner.bridge().finish(instance, result).map_err(convert_error)
    }

    fn abandon(&self, instance: u64) {
        self.inner.bridge().abandon(instance);
    }

    fn finish_step(&self, task: u64, result: &str) -> PyResult<()> {
        self.inner.bridge().finish_step(task, result).map_err(convert_error)
    }
}
