//! The SDK's worker, driven by the event loop. Ids are `i64`, which JavaScript sees as numbers.

use napi::{Result, threadsafe_function::ThreadsafeFunctionCallMode::NonBlocking};
use napi_derive::napi;
use runlog_sdk::binding::{self, return_null};

use crate::{Callback, client::Client, convert_error, operation::Operation};

#[napi]
pub struct Worker {
    inner: binding::Worker,
}

#[napi]
impl Worker {
    /// `notify` is called when there are new commands.
    #[napi(constructor)]
    pub fn new(notify: Callback<()>) -> Self {
        let inner = binding::Worker::new(move || {
            notify.call((), NonBlocking);
        });
        Self { inner }
    }

    #[napi]
    pub fn start(&self, client: &Client, declarations: String) -> Result<Operation> {
        let started = self.inner.start(client.inner.clone(), &declarations);
        Ok(Operation::new(return_null(started.map_err(convert_error)?)))
    }

    #[napi]
    pub fn drain(&self, grace_ms: u32) -> Operation {
        Operation::new(return_null(self.inner.drain(grace_ms.into())))
    }

    #[napi]
    pub fn wait_until_stopped(&self) -> Operation {
        Operation::new(return_null(self.inner.wait_until_stopped()))
    }

    /// Returns one JSON array, since V8 parses that faster than Node-API builds objects.
    #[napi]
    pub fn take_commands(&self) -> String {
        let mut array = vec![b'['];
        for command in self.inner.take_task_commands() {
            array.extend_from_slice(command.as_bytes());
            array.push(b',');
        }
        for command in self.inner.bridge().take_commands() {
            serde_json::to_writer(&mut array, &command).expect("a command is plain data");
            array.push(b',');
        }
        array.pop_if(|byte| *byte == b',');
        array.push(b']');
        String::from_utf8(array).expect("JSON is UTF-8")
    }

    #[napi]
    pub fn finish_task(&self, task: i64, result: String) {
        self.inner.finish_task(task.cast_unsigned(), result);
    }

    #[napi]
    pub fn push_delta(&self, task: i64, text: String, is_reasoning: bool) {
        self.inner.push_delta(task.cast_unsigned(), &text, is_reasoning);
    }

    #[napi]
    pub fn request(&self, instance: i64, request: String) -> Result<i64> {
        let handle = self.inner.bridge().request(instance.cast_unsigned(), &request);
        handle.map(u64::cast_signed).map_err(convert_error)
    }

    #[napi]
    pub fn cancel_request(&self, instance: i64, handle: i64) {
        self.inner.bridge().cancel_request(instance.cast_unsigned(), handle.cast_unsigned());
    }

    #[napi]
    pub fn record(&self, instance: i64, name: String, value: String) -> Result<String> {
        self.inner.bridge().record(instance.cast_unsigned(), &name, &value).map_err(convert_error)
    }

    #[napi]
    pub fn changed(&self, instance: i64, label: String) -> Result<bool> {
        self.inner.bridge().changed(instance.cast_unsigned(), &label).map_err(convert_error)
    }

    #[napi]
    pub fn report_idle(&self, instance: i64, number: i64) {
        self.inner.bridge().report_idle(instance.cast_unsigned(), number.cast_unsigned());
    }

    #[napi]
    pub fn flush(&self) {
        self.inner.bridge().flush();
    }

    #[napi]
    pub fn finish(&self, instance: i64, result: String) -> Result<()> {
        self.inner.bridge().finish(instance.cast_unsigned(), &result).map_err(convert_error)
    }

    #[napi]
    pub fn finish_step(&self, task: i64, result: String) -> Result<()> {
        self.inner.bridge().finish_step(task.cast_unsigned(), &result).map_err(convert_error)
    }
}
