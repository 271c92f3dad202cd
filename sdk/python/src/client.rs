//! Any RPC by its name, with requests and responses in protobuf's JSON mapping.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost_reflect::MethodDescriptor;
use pyo3::{exceptions::PyValueError, prelude::*};
use runlog_sdk::{
    Items,
    binding::{self, decode_message, encode_message},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::operation::Operation;

#[pyclass(frozen)]
pub struct Client(pub runlog_sdk::Client);

fn get_method(name: &str) -> PyResult<MethodDescriptor> {
    binding::get_method(name).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pymethods]
impl Client {
    #[new]
    fn new(urls: Vec<String>, ca_pem: Option<&[u8]>, retry_timeout_ms: u64) -> PyResult<Self> {
        let client = binding::connect_client(urls, ca_pem, retry_timeout_ms);
        client.map(Self).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn with_identity(
        &self,
        token: Option<&str>,
        tenant: Option<&str>,
        user: Option<&str>,
        trace: Option<(String, String)>,
    ) -> Self {
        Self(binding::apply_identity(self.0.clone(), token, tenant, user, trace))
    }

    fn call(&self, method: &str, request: String) -> PyResult<Operation> {
        let (client, method) = (self.0.clone(), get_method(method)?);
        Ok(Operation::new(async move {
            let request = encode_message(method.input(), &request)?;
            decode_message(method.output(), &client.call_encoded(method.name(), request).await?)
        }))
    }

    fn open_stream(&self, method: &str) -> PyResult<Stream> {
        let method = get_method(method)?;
        let (sender, receiver) = mpsc::channel(1);
        let responses = match method.is_client_streaming() {
            true => self.0.upload_encoded(method.name(), ReceiverStream::new(receiver).boxed()),
            false => {
                let (client, name) = (self.0.clone(), method.name().to_owned());
                let watch = move |request| client.watch_encoded(&name, request);
                ReceiverStream::new(receiver).flat_map(watch).boxed()
            }
        };
        let responses = Arc::new(tokio::sync::Mutex::new(Responses::new(responses)));
        Ok(Stream { method, requests: Mutex::new(Some(sender)), responses })
    }
}

/// Reads ahead while a request waits to be sent, since the server may wait for its responses to be read.
struct Responses {
    stream: futures::stream::Fuse<Items<Vec<u8>>>,
    buffered: std::collections::VecDeque<runlog_sdk::Result<Vec<u8>>>,
}

impl Responses {
    fn new(stream: Items<Vec<u8>>) -> Self {
        Self { stream: stream.fuse(), buffered: Default::default() }
    }

    /// Returns when the call has ended.
    async fn buffer_all(&mut self) {
        while let Some(response) = self.stream.next().await {
            self.buffered.push_back(response);
        }
    }

    async fn receive(&mut self) -> runlog_sdk::Result<Option<Vec<u8>>> {
        match self.buffered.pop_front() {
            Some(response) => response.map(Some),
            None => self.stream.try_next().await,
        }
    }
}

/// A streaming call. All requests are sent before the first response is received.
#[pyclass(frozen)]
pub struct Stream {
    method: MethodDescriptor,
    requests: Mutex<Option<mpsc::Sender<Vec<u8>>>>,
    responses: Arc<tokio::sync::Mutex<Responses>>,
}

#[pymethods]
impl Stream {
    /// The value is `false` if the call has ended, and `receive` then says why.
    fn send(&self, request: String) -> Operation {
        let (descriptor, sender) = (self.method.input(), self.requests.lock().clone());
        let responses = self.responses.clone();
        Operation::new(async move {
            let request = encode_message(descriptor, &request)?;
            let Some(sender) = sender else { return Ok(false.to_string()) };
            let mut responses = responses.lock().await;
            let is_sent = tokio::select! {
                biased;
                sent = sender.send(request) => sent.is_ok(),
                () = responses.buffer_all() => false,
            };
            Ok(is_sent.to_string())
        })
    }

    fn end_requests(&self) {
        self.requests.lock().take();
    }

    /// The value is `null` after the last response.
    fn receive(&self) -> Operation {
        let (descriptor, responses) = (self.method.output(), self.responses.clone());
        Operation::new(async move {
            match responses.lock().await.receive().await? {
                Some(response) => decode_message(descriptor, &response),
                None => Ok("null".into()),
            }
        })
    }
}
