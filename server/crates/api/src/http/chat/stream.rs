//! Sends a turn as a UI message stream.

use axum::response::{
    IntoResponse, Response,
    sse::{Event, KeepAlive, Sse},
};
use futures::{StreamExt, TryFutureExt, TryStreamExt, future, stream};
use runlog_proto::catalog::OutcomeKind;
use tonic::{Code, Status};

use super::{
    parts::{Chunk, MessageMetadata},
    turn::Turn,
};
use crate::http::sse::{KEEP_ALIVE_INTERVAL, NO_BUFFERING_HEADER};

const HEADERS: [(&str, &str); 2] = [("x-vercel-ai-ui-message-stream", "v1"), NO_BUFFERING_HEADER];

/// Sends the message from its start, until the turn ends or waits for the user.
pub fn build_response(
    turn: impl Future<Output = Result<Turn, Status>> + Send + 'static,
) -> Response {
    let batches = turn.map_ok(|turn| {
        let start_chunk = Chunk::Start { message_id: turn.get_run_id() }.to_json();
        stream::once(future::ok(vec![start_chunk]))
            .chain(stream::try_unfold(Some(turn), wait_for_chunks))
    });
    let events = batches
        .try_flatten_stream()
        .or_else(|status| future::ready(convert_failure(status)))
        .chain(stream::once(future::ok(vec!["[DONE]".to_owned()])))
        .map_ok(|chunks| stream::iter(chunks).map(build_event))
        .try_flatten()
        .boxed();
    let sse = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE_INTERVAL));
    (HEADERS, sse).into_response()
}

fn build_event(chunk: String) -> Result<Event, Status> {
    Ok(Event::default().data(chunk))
}

/// Returns the next chunks, and the turn unless they are the last.
async fn wait_for_chunks(
    turn: Option<Turn>,
) -> Result<Option<(Vec<String>, Option<Turn>)>, Status> {
    let Some(mut turn) = turn else { return Ok(None) };
    loop {
        let mut chunks = turn.parts.take_chunks();
        if let Some(metadata) = &turn.metadata {
            chunks.push(Chunk::MessageMetadata { message_metadata: metadata }.to_json());
            chunks.push(format_final_chunk(metadata));
            return Ok(Some((chunks, None)));
        }
        if turn.is_waiting_for_user() {
            chunks.push(Chunk::Finish { finish_reason: "tool-calls" }.to_json());
            return Ok(Some((chunks, None)));
        }
        if !chunks.is_empty() {
            return Ok(Some((chunks, Some(turn))));
        }
        turn.apply_next_update().await?;
    }
}

fn format_final_chunk(MessageMetadata { outcome, error_type }: &MessageMetadata) -> String {
    match outcome {
        OutcomeKind::Success => Chunk::Finish { finish_reason: "stop" }.to_json(),
        OutcomeKind::Cancelled => Chunk::Finish { finish_reason: "interrupted" }.to_json(),
        _ => {
            let suffix = error_type.as_ref().map(|name| format!(": {name}")).unwrap_or_default();
            Chunk::Error { error_text: &format!("the turn ended as {outcome}{suffix}") }.to_json()
        }
    }
}

/// A transient failure aborts the response, which `useChat` reports as a disconnection.
fn convert_failure(status: Status) -> Result<Vec<String>, Status> {
    match status.code() {
        Code::Unavailable | Code::ResourceExhausted => Err(status),
        _ => Ok(vec![Chunk::Error { error_text: status.message() }.to_json()]),
    }
}
