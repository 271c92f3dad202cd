//! Responses that are server-sent events.

use std::{convert::Infallible, task::Poll, time::Duration};

use axum::{
    body::Body,
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tonic::Status;

use super::ApiError;

/// Longer than the interval of the RPCs' own keep-alives, so that a stream does not have both.
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// Disables response buffering in nginx.
pub const NO_BUFFERING_HEADER: (&str, &str) = ("x-accel-buffering", "no");
/// A chunk of the body ends with the event that reaches this size.
const MAX_CHUNK_BYTES: usize = 64 * 1024;

fn build_sse_response(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let keep_alive = KeepAlive::new().interval(KEEP_ALIVE_INTERVAL);
    let events = Sse::new(events.boxed().map(Ok::<_, Infallible>)).keep_alive(keep_alive);
    ([NO_BUFFERING_HEADER], events).into_response().map(join_ready_chunks)
}

/// Each chunk has a cost for the server and the client, and `Sse` makes one for each event.
fn join_ready_chunks(body: Body) -> Body {
    let mut chunks = body.into_data_stream().fuse();
    Body::from_stream(stream::poll_fn(move |context| {
        let mut joined = Vec::new();
        while joined.len() < MAX_CHUNK_BYTES {
            match chunks.poll_next_unpin(context) {
                Poll::Ready(Some(Ok(chunk))) => joined.extend_from_slice(&chunk),
                Poll::Ready(Some(Err(error))) => return Poll::Ready(Some(Err(error))),
                _ if !joined.is_empty() => break,
                Poll::Ready(None) => return Poll::Ready(None),
                Poll::Pending => return Poll::Pending,
            }
        }
        Poll::Ready(Some(Ok(joined)))
    }))
}

fn build_error_event(status: Status) -> Event {
    Event::default().event("error").data(ApiError::from(status).to_json().to_string())
}

/// Streams the events of each of an RPC's `responses`, and then the event `end` or `error`.
pub fn build_rpc_response<T: Send + 'static>(
    responses: impl Stream<Item = Result<T, Status>> + Send + Unpin + 'static,
    convert_response: fn(T) -> Vec<Event>,
) -> Response {
    let batches = stream::unfold(Some(responses), move |responses| async move {
        let mut responses = responses?;
        Some(match responses.try_next().await {
            Ok(Some(response)) => (convert_response(response), Some(responses)),
            // `EventSource` does not dispatch an event without data.
            Ok(None) => (vec![Event::default().event("end").data("{}")], None),
            Err(status) => (vec![build_error_event(status)], None),
        })
    });
    build_sse_response(batches.flat_map(stream::iter))
}
