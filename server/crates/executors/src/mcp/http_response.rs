//! Reads the HTTP response to a tool call within the payload memory limit. Its errors are those of
//! rmcp's own client, which rmcp's transport and `errors` act on.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStream, TryStreamExt};
use http::{
    StatusCode,
    header::{CONTENT_TYPE, WWW_AUTHENTICATE},
};
use reqwest::Response;
use rmcp::{
    model::{JsonRpcMessage, ServerJsonRpcMessage},
    transport::{
        common::{
            client_side_sse::BoxedSseResponse,
            http_header::{EVENT_STREAM_MIME_TYPE, HEADER_SESSION_ID, JSON_MIME_TYPE},
        },
        streamable_http_client::{
            AuthRequiredError, HttpStatusError, InsufficientScopeError, SseError,
            StreamableHttpError, StreamableHttpPostResponse as PostResponse,
        },
    },
};
use runlog_proto::limits::MAX_PAYLOAD_BYTES;
use runlog_sdk::payload_memory::OutputMemory;
use sse_stream::SseByteStream;

/// How much of a body that is not a JSON-RPC message an error quotes.
const MAX_QUOTED_BYTES: usize = 64 << 10;

pub type HttpError = StreamableHttpError<reqwest::Error>;
/// rmcp does not export this type, which is from an earlier version of `sse_stream`.
type Event = <BoxedSseResponse as TryStream>::Ok;

pub async fn read_response(
    response: Response,
    has_session: bool,
    memory: OutputMemory,
) -> Result<PostResponse, HttpError> {
    let get_header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
    let (status, session_id) = (response.status(), get_header(HEADER_SESSION_ID));
    let content_type = get_header(CONTENT_TYPE.as_str());
    let media_type = content_type.as_deref().and_then(|value| value.split(';').next());
    let has_type = |name| media_type.is_some_and(|value| value.trim().eq_ignore_ascii_case(name));
    let (is_json, is_stream) = (has_type(JSON_MIME_TYPE), has_type(EVENT_STREAM_MIME_TYPE));
    match (status.as_u16(), get_header(WWW_AUTHENTICATE.as_str())) {
        (202 | 204, _) => Ok(PostResponse::Accepted),
        (200..300, _) if is_stream => {
            Ok(PostResponse::Sse(read_events(response, memory), session_id))
        }
        (200..300, _) if is_json => {
            let body = read_body(response, MAX_PAYLOAD_BYTES + 1, memory).await?;
            Ok(PostResponse::Json(serde_json::from_slice(&body)?, session_id))
        }
        (200..300, _) => Err(HttpError::UnexpectedContentType(content_type)),
        (401, Some(challenge)) => Err(HttpError::AuthRequired(AuthRequiredError::new(challenge))),
        (403, Some(challenge)) => {
            Err(HttpError::InsufficientScope(InsufficientScopeError::new(challenge, None)))
        }
        (404, _) if has_session => Err(HttpError::SessionExpired),
        (code, _) if code == 429 || (status.is_server_error() && !is_json) => {
            Err(HttpStatusError::new(code, None).into())
        }
        (code, _) => {
            let may_be_message = is_json && !matches!(code, 401 | 403);
            let max_bytes = if may_be_message { MAX_PAYLOAD_BYTES } else { MAX_QUOTED_BYTES };
            let body = read_body(response, max_bytes, memory).await.unwrap_or_default();
            match serde_json::from_slice::<ServerJsonRpcMessage>(&body) {
                Ok(error @ JsonRpcMessage::Error(_)) if may_be_message => {
                    Ok(PostResponse::Json(error, session_id))
                }
                _ => Err(build_status_error(status, &body)),
            }
        }
    }
}

fn build_status_error(status: StatusCode, body: &[u8]) -> HttpError {
    let text = String::from_utf8_lossy(&body[..body.len().min(MAX_QUOTED_BYTES)]);
    HttpError::UnexpectedServerResponse(format!("HTTP {status}: {text}").into())
}

/// Streams the body. `message_bytes` counts the bytes of the current message, which are reserved.
fn stream_body(
    response: Response,
    message_bytes: Arc<AtomicUsize>,
    memory: OutputMemory,
) -> impl Stream<Item = Result<Bytes, HttpError>> {
    response.bytes_stream().map_err(HttpError::Client).and_then(move |chunk| {
        let size = message_bytes.fetch_add(chunk.len(), Relaxed) + chunk.len();
        let memory = memory.clone();
        async move {
            if size > MAX_PAYLOAD_BYTES {
                return Err(HttpError::ResponseBodyTooLarge { max_size: MAX_PAYLOAD_BYTES });
            }
            memory.grow_to(size).await;
            Ok(chunk)
        }
    })
}

/// Reads the body until it ends, or until at least `max_bytes` have been read.
async fn read_body(
    response: Response,
    max_bytes: usize,
    memory: OutputMemory,
) -> Result<Vec<u8>, HttpError> {
    let (mut chunks, mut body) = (pin!(stream_body(response, Arc::default(), memory)), Vec::new());
    while body.len() < max_bytes
        && let Some(chunk) = chunks.try_next().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

fn read_events(response: Response, memory: OutputMemory) -> BoxedSseResponse {
    let message_bytes = Arc::new(AtomicUsize::new(0));
    let events = SseByteStream::new(stream_body(response, message_bytes.clone(), memory));
    let converted_events = events.map(move |result| {
        message_bytes.store(0, Relaxed);
        result.map(convert_event).map_err(|error| SseError::Body(error.into()))
    });
    converted_events.boxed()
}

/// A struct expression cannot name [`Event`], which is a projection.
fn convert_event(sse_stream::Sse { event, data, id, retry }: sse_stream::Sse) -> Event {
    let mut output: Event = Default::default();
    (output.event, output.data, output.id, output.retry) = (event, data, id, retry);
    output
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, stream};
    use runlog_proto::limits::MAX_INLINE_BYTES;
    use runlog_sdk::payload_memory::{LIMIT_BYTES, Reservation, Stage, run_with_limit};

    use super::*;

    const RESULT: &str = r#"{"jsonrpc": "2.0", "id": 1, "result": {"content": []}}"#;

    /// Reads `RESULT` after `padding_mib` MiB of spaces. `chunk_count` counts the chunks read.
    async fn read_padded_result(
        content_type: &str,
        padding_mib: usize,
        chunk_count: Arc<AtomicUsize>,
    ) -> Result<(), String> {
        let prefix = if content_type == JSON_MIME_TYPE { " " } else { "data:" };
        let padding = vec![Bytes::from(vec![b' '; 1 << 20]); padding_mib];
        let chunks = [vec![prefix.into()], padding, vec![format!("{RESULT}\n\n").into()]].concat();
        let body = reqwest::Body::wrap_stream(stream::iter(chunks).map(move |chunk| {
            chunk_count.fetch_add(1, Relaxed);
            std::io::Result::Ok(chunk)
        }));
        let response = http::Response::builder().header(CONTENT_TYPE, content_type).body(body);
        let memory = OutputMemory::from_current_task();
        match read_response(response.unwrap().into(), false, memory).await {
            Ok(PostResponse::Json(message, _)) => {
                assert!(matches!(message, JsonRpcMessage::Response(_)));
            }
            Ok(PostResponse::Sse(mut events, _)) => {
                let event = events.next().await.unwrap().map_err(|error| error.to_string())?;
                assert_eq!(event.data.unwrap().trim_ascii(), RESULT);
            }
            result => return Err(result.unwrap_err().to_string()),
        }
        Ok(())
    }

    #[tokio::test]
    async fn large_response_is_read_only_as_memory_becomes_available() {
        for content_type in [JSON_MIME_TYPE, EVENT_STREAM_MIME_TYPE] {
            // The first takes the whole pool, and the second the exemption.
            let mut reservations = [(); 2].map(|()| Reservation::new(Stage::TaskOutput));
            for reservation in &mut reservations {
                assert!(reservation.try_grow(LIMIT_BYTES + MAX_INLINE_BYTES));
            }
            let chunk_count = Arc::new(AtomicUsize::new(0));
            let task = read_padded_result(content_type, 3, chunk_count.clone());
            let mut task = pin!(run_with_limit(task));
            assert_eq!(task.as_mut().now_or_never(), None);
            assert_eq!(chunk_count.load(Relaxed), 2);
            drop(reservations);
            assert_eq!(task.await, Ok(()));
        }
    }

    #[tokio::test]
    async fn message_over_the_payload_limit_is_an_error() {
        for content_type in [JSON_MIME_TYPE, EVENT_STREAM_MIME_TYPE] {
            let result = read_padded_result(content_type, 64, Arc::default()).await;
            assert!(result.unwrap_err().contains("maximum size of 67108864 bytes"));
        }
    }
}
