//! A mock server that passes each call to the test.

use std::{convert::Infallible, time::Duration};

use runlog_sdk::{Client, v1};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming, body::Body, server::Grpc};
use tonic_prost::ProstCodec;
use tower::service_fn;

type IncomingCall = (http::Request<Body>, oneshot::Sender<http::Response<Body>>);

pub struct MockServer(mpsc::UnboundedReceiver<IncomingCall>);

pub fn create_mock_server() -> (Client, MockServer) {
    let (call_sender, call_receiver) = mpsc::unbounded_channel();
    let service = service_fn(move |request| {
        let (response_sender, response) = oneshot::channel();
        call_sender.send((request, response_sender)).ok();
        async { Ok::<_, Infallible>(response.await.unwrap_or(Status::unavailable("").into_http())) }
    });
    (Client::from_service(service), MockServer(call_receiver))
}

/// Fails a test that would otherwise hang.
pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("timed out after 60 s")
}

/// One call of any kind. Dropping it ends the call with OK.
pub struct Call<In, Out> {
    pub headers: http::HeaderMap,
    requests: Streaming<In>,
    responses: mpsc::UnboundedSender<Result<Out, Status>>,
}

impl MockServer {
    /// Takes the next call, which must be to `method`.
    pub async fn accept<In, Out>(&mut self, method: &str) -> Call<In, Out>
    where
        In: prost::Message + Default + 'static,
        Out: prost::Message + 'static,
    {
        let (request, response_sender) = with_timeout(self.0.recv()).await.unwrap();
        assert_eq!(request.uri().path(), format!("/runlog.v1.Engine/{method}"));
        let headers = request.headers().clone();
        let mut call = None;
        let handler = service_fn(|request: Request<Streaming<In>>| {
            let (responses, response_receiver) = mpsc::unbounded_channel();
            call =
                Some(Call { headers: headers.clone(), requests: request.into_inner(), responses });
            std::future::ready(Ok(Response::new(UnboundedReceiverStream::new(response_receiver))))
        });
        response_sender
            .send(Grpc::new(ProstCodec::default()).streaming(handler, request).await)
            .ok();
        call.unwrap()
    }
}

impl<In, Out> Call<In, Out> {
    pub async fn next_request(&mut self) -> Option<In> {
        with_timeout(self.requests.message()).await.unwrap()
    }

    pub fn send(&self, response: Out) {
        self.responses.send(Ok(response)).ok();
    }

    pub fn fail(self, status: Status) {
        self.responses.send(Err(status)).ok();
    }
}

pub fn build_event(seq: u64, id: &str, event_type: &str, data: serde_json::Value) -> v1::Event {
    let (id, r#type, data) = (id.into(), event_type.into(), data.to_string());
    v1::Event {
        seq,
        id,
        r#type,
        data,
        run_id: "r".into(),
        tenant: "acme".into(),
        ..Default::default()
    }
}
