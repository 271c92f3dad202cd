//! Any RPC by its name, with messages in the JSON of the HTTP API.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use napi::Result;
use napi_derive::napi;
use prost::Message;
use prost_reflect::MethodDescriptor;
use runlog_proto::transcode;
use runlog_sdk::{
    Items,
    binding::{self, get_method},
};
use tokio::sync::Mutex;
use tonic::Status;

use crate::{convert_error, operation::Operation};

fn encode_request(method: &MethodDescriptor, json: &str) -> runlog_sdk::Result<Vec<u8>> {
    let request = transcode::parse_message(&method.input(), json)
        .map_err(|error| Status::invalid_argument(error.to_string()))?;
    Ok(request.encode_to_vec())
}

fn decode_response(method: &MethodDescriptor, encoded: &[u8]) -> runlog_sdk::Result<String> {
    transcode::format_message(&method.output(), encoded)
        .map_err(|error| Status::internal(error.to_string()).into())
}

#[napi]
pub struct Client {
    pub(crate) inner: runlog_sdk::Client,
}

#[napi]
impl Client {
    #[napi(constructor)]
    pub fn new(urls: Vec<String>, ca_pem: Option<String>, retry_timeout_ms: u32) -> Result<Self> {
        let ca_pem = ca_pem.as_deref().map(str::as_bytes);
        let inner = binding::connect_client(urls, ca_pem, retry_timeout_ms.into());
        Ok(Self { inner: inner.map_err(convert_error)? })
    }

    #[napi]
    pub fn with_identity(
        &self,
        token: Option<String>,
        tenant: Option<String>,
        user: Option<String>,
        traceparent: Option<String>,
        tracestate: Option<String>,
    ) -> Client {
        let trace = traceparent.map(|traceparent| (traceparent, tracestate.unwrap_or_default()));
        let (token, tenant, user) = (token.as_deref(), tenant.as_deref(), user.as_deref());
        Self { inner: binding::apply_identity(self.inner.clone(), token, tenant, user, trace) }
    }

    #[napi]
    pub fn call(&self, method: String, request: String) -> Operation {
        let client = self.inner.clone();
        Operation::new(async move {
            let method = get_method(&method)?;
            let request = encode_request(&method, &request)?;
            decode_response(&method, &client.call_encoded(method.name(), request).await?)
        })
    }

    /// There is one request, unless `method` is client-streaming.
    #[napi]
    pub fn open_stream(&self, method: String, requests: Vec<String>) -> Stream {
        let client = self.inner.clone();
        let open = async move {
            let method = get_method(&method)?;
            let mut requests = requests
                .iter()
                .map(|request| encode_request(&method, request))
                .collect::<runlog_sdk::Result<Vec<_>>>()?;
            let responses = match method.is_client_streaming() {
                true => client.upload_encoded(method.name(), stream::iter(requests).boxed()),
                false => client.watch_encoded(method.name(), requests.pop().unwrap_or_default()),
            };
            let decode =
                move |response: runlog_sdk::Result<Vec<u8>>| decode_response(&method, &response?);
            Ok::<_, runlog_sdk::Error>(responses.map(decode))
        };
        let responses = stream::once(open).try_flatten().boxed();
        Stream { responses: Some(Arc::new(Mutex::new(responses))) }
    }
}

#[napi]
pub struct Stream {
    responses: Option<Arc<Mutex<Items<String>>>>,
}

#[napi]
impl Stream {
    /// The value is `null` after the last response.
    #[napi]
    pub fn receive(&self) -> Operation {
        let responses = self.responses.clone();
        Operation::new(async move {
            let response = match responses {
                Some(responses) => responses.lock().await.try_next().await?,
                None => None,
            };
            Ok(response.unwrap_or_else(|| "null".into()))
        })
    }

    /// Ends the call without waiting for the garbage collector.
    #[napi]
    pub fn close(&mut self) {
        self.responses = None;
    }
}
