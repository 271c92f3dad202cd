//! One HTTP request to a provider, for any of the supported APIs.

use std::{
    pin::pin,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::header::{CONTENT_TYPE, HeaderValue, LOCATION};
use reqwest::{Client, Response, Url};
use runlog_config::{Api, OutputLimitParam, ProviderConfig};
use runlog_proto::{limits::MAX_PAYLOAD_BYTES, model::ModelResponse};
use runlog_sdk::payload_memory::reserve_output;
use sse_stream::SseByteStream;
use tokio::time::timeout;

use super::{
    anthropic,
    body::Body,
    chat,
    deltas::OnDelta,
    errors::parse_or_quote,
    fault::{Fault, FaultKind},
    parsed_reply::ParsedReply,
    prompt::Prompt,
    reply_parser::{ParseReply, build_parse_fault},
    responses,
    stream_polling::{OpenStream, poll_at_intervals},
};
use crate::credentials::{AuthScheme, Credentials, create_client_builder};

/// An unstreamed reply sends no data until it is complete. The official SDKs use the same timeout.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// Allows for the longest replies of current models, 128,000 tokens.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3600);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);
/// A stream uses a few hundred bytes per token.
const MAX_BODY_BYTES: usize = 2 * MAX_PAYLOAD_BYTES;
const ENVELOPE_BYTES_PER_LINE: usize = 128;
const MAX_ERROR_BYTES: usize = 64 << 10;
/// How much of an incomplete error body is kept. It is classified as plain text, and the rest
/// probably echoes the request, whose wording must not determine the error's kind.
const ERROR_PREFIX_BYTES: usize = 512;

pub struct Endpoint {
    config: ProviderConfig,
    /// An error here, such as a missing key, fails this provider's calls but not server startup.
    target: Result<Target, String>,
    /// Created on first use, since it loads the system's certificates.
    client: OnceLock<Result<Client, String>>,
    streaming_client: OnceLock<Result<Client, String>>,
}

struct Target {
    url: Url,
    credentials: Credentials,
}

impl Target {
    fn new(config: &ProviderConfig) -> anyhow::Result<Self> {
        let base = config.base_url.as_deref().unwrap_or_default();
        let mut url = Url::parse(base).context("the base URL is not a valid URL")?;
        let base = url.path().trim_end_matches('/');
        let (path, scheme) = match config.api {
            Api::Anthropic => {
                let base = base.trim_end_matches("/v1");
                (format!("{base}/v1/messages"), AuthScheme::Header("x-api-key"))
            }
            Api::OpenaiResponses => (format!("{base}/responses"), AuthScheme::Bearer),
            _ => (format!("{base}/chat/completions"), AuthScheme::Bearer),
        };
        url.set_path(&path);
        let key = config.api_key_env.as_deref();
        let mut credentials =
            Credentials::from_env(key, scheme, &config.headers, &config.headers_env)?;
        if config.api == Api::Anthropic {
            credentials.headers.entry("anthropic-version").or_insert(anthropic::VERSION);
        }
        Ok(Self { url, credentials })
    }

    /// OpenAI's reasoning models reject `max_tokens`, and many other servers ignore
    /// `max_completion_tokens`.
    fn get_output_limit_param(&self) -> OutputLimitParam {
        match self.url.host_str() {
            Some(host) if host.ends_with(".openai.com") || host.ends_with(".azure.com") => {
                OutputLimitParam::MaxCompletionTokens
            }
            _ => OutputLimitParam::MaxTokens,
        }
    }
}

impl Endpoint {
    pub fn new(config: &ProviderConfig) -> Self {
        let target = Target::new(config).map_err(|error| format!("{error:#}"));
        Self {
            config: config.clone(),
            target,
            client: OnceLock::new(),
            streaming_client: OnceLock::new(),
        }
    }

    pub async fn call_model(
        &self,
        prompt: &Prompt<'_>,
        on_delta: OnDelta<'_>,
    ) -> Result<ModelResponse, Fault> {
        let limit = self.config.timeout_s.map_or(REPLY_TIMEOUT, Duration::from_secs_f64);
        timeout(limit, self.request_reply(prompt, on_delta)).await.unwrap_or_else(|_| {
            let message = format!("the reply was not complete after `timeout_s` ({limit:?})");
            Err(Fault::billed(FaultKind::Transient, message))
        })
    }

    async fn request_reply(
        &self,
        prompt: &Prompt<'_>,
        on_delta: OnDelta<'_>,
    ) -> Result<ModelResponse, Fault> {
        let target = self.target.as_ref().map_err(|reason| build_config_fault(prompt, reason))?;
        let parsed_reply = match prompt.api {
            Api::Anthropic => {
                let prompt = &Prompt { is_streaming: anthropic::must_stream(prompt), ..*prompt };
                let body =
                    anthropic::build_body(prompt, self.config.prompt_caching.unwrap_or(true))?;
                self.send_request::<anthropic::ReplyParser>(target, prompt, body, on_delta).await
            }
            Api::OpenaiResponses if !responses::is_output_limit_valid(prompt) => {
                return Ok(ModelResponse {
                    finish_reason: Some("length".into()),
                    ..<_>::default()
                });
            }
            Api::OpenaiResponses => {
                let body = responses::build_body(prompt)?;
                self.send_request::<responses::ReplyParser>(target, prompt, body, on_delta).await
            }
            _ => {
                let limit_param =
                    self.config.output_limit_param.unwrap_or(target.get_output_limit_param());
                let body = chat::build_body(prompt, limit_param)?;
                self.send_request::<chat::ReplyParser>(target, prompt, body, on_delta).await
            }
        };
        let redact =
            |fault: Fault| Fault { message: target.credentials.redact(&fault.message), ..fault };
        parsed_reply.and_then(|parsed_reply| parsed_reply.into_response(prompt)).map_err(redact)
    }

    /// Deletes the stored response `state_id`. A 404 means that it is already deleted.
    pub async fn delete_response(&self, state_id: &str) -> Result<(), String> {
        let (target, client) = (self.target.as_ref()?, self.get_client()?);
        // These ids would resolve to another path, and no response has them.
        if ["", ".", ".."].contains(&state_id) {
            return Ok(());
        }
        let mut url = target.url.clone();
        url.path_segments_mut().map_err(|()| "its address has no path")?.push(state_id);
        let request = client.delete(url).headers(target.credentials.headers.clone());
        match request.timeout(DELETE_TIMEOUT).send().await.map_err(describe_error)?.status() {
            status if status.is_success() || status == http::StatusCode::NOT_FOUND => Ok(()),
            status => Err(status.to_string()),
        }
    }

    fn get_client(&self) -> Result<&Client, &String> {
        let url = &self.target.as_ref()?.url;
        self.client
            .get_or_init(|| create_client_builder(url.as_str()).build().map_err(describe_error))
            .as_ref()
    }

    fn get_streaming_client(&self) -> Result<&Client, &String> {
        let url = &self.target.as_ref()?.url;
        let build_client = || {
            poll_at_intervals(create_client_builder(url.as_str()))?.build().map_err(describe_error)
        };
        self.streaming_client.get_or_init(build_client).as_ref()
    }

    async fn send_request<R: ParseReply>(
        &self,
        target: &Target,
        prompt: &Prompt<'_>,
        body: Body,
        on_delta: OnDelta<'_>,
    ) -> Result<ParsedReply, Fault> {
        let client =
            if prompt.is_streaming { self.get_streaming_client() } else { self.get_client() };
        let client = client.map_err(|reason| build_config_fault(prompt, reason))?;
        let _open_stream = prompt.is_streaming.then(OpenStream::new);
        let default_idle_timeout =
            if prompt.is_streaming { STREAM_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        let idle_timeout =
            self.config.idle_timeout_s.map_or(default_idle_timeout, Duration::from_secs_f64);
        let mut headers = target.credentials.headers.clone();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let send_future =
            client.post(target.url.clone()).headers(headers).body(body.into_json()).send();
        let response = timeout(idle_timeout, send_future)
            .await
            .map_err(|_| build_idle_fault(idle_timeout))?
            .map_err(classify_send_error)?;

        let (status, headers) = (response.status(), response.headers().clone());
        let get_header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
        if status.is_redirection() {
            let reason = format!("`base_url` redirects to {:?}", get_header(LOCATION));
            return Err(build_config_fault(prompt, &reason));
        }
        if !status.is_success() {
            let body = read_error_body(stream_body(response, idle_timeout, MAX_BODY_BYTES)).await;
            return Err(Fault::from_status(status.as_u16(), &headers, &body));
        }

        // Some servers ignore `stream`, and some mislabel a stream.
        let media_type = get_header(CONTENT_TYPE);
        let is_stream = media_type.contains("event-stream")
            || prompt.is_streaming && !media_type.contains("json");
        let chunks =
            stream_body(response, idle_timeout, MAX_BODY_BYTES).and_then(move |chunk| async move {
                // Only an event's text is retained, and most of a typical event is its envelope.
                let line_count =
                    if is_stream { memchr::memchr_iter(b'\n', &chunk).count() } else { 0 };
                let retained_bytes =
                    chunk.len().saturating_sub(line_count * ENVELOPE_BYTES_PER_LINE);
                if retained_bytes > 0 {
                    reserve_output(retained_bytes).await;
                }
                Ok(chunk)
            });
        let has_output = AtomicBool::new(false);
        let on_delta: OnDelta = &|kind, text| {
            has_output.fetch_or(!text.is_empty(), Relaxed);
            on_delta(kind, text);
        };
        read_reply::<R>(chunks, is_stream, on_delta).await.map_err(|mut fault| {
            // The provider detects these before generation, although a stream has already returned
            // status 200.
            let is_prompt_error = matches!(
                fault.kind,
                FaultKind::ContextOverflow | FaultKind::StateNotFound | FaultKind::StaleReasoning
            );
            fault.may_be_billed &= !is_prompt_error || has_output.load(Relaxed);
            fault
        })
    }
}

async fn read_reply<R: ParseReply>(
    chunks: impl Stream<Item = Result<Bytes, Fault>>,
    is_stream: bool,
    on_delta: OnDelta<'_>,
) -> Result<ParsedReply, Fault> {
    let mut parser = R::default();
    if is_stream {
        read_events(&mut parser, chunks, on_delta).await?;
    } else {
        parser.parse_body(collect_text(chunks).await?.trim_start_matches('\u{feff}'))?;
    }
    parser.into_parsed_reply()
}

/// Streams the body. Fails after `idle_timeout` without data, or beyond `limit` bytes.
fn stream_body(
    response: Response,
    idle_timeout: Duration,
    limit: usize,
) -> impl Stream<Item = Result<Bytes, Fault>> {
    let mut size = 0;
    tokio_stream::StreamExt::timeout(response.bytes_stream(), idle_timeout).map(move |chunk| {
        let chunk = chunk.map_err(|_| build_idle_fault(idle_timeout))?;
        let chunk =
            chunk.map_err(|error| Fault::billed(FaultKind::Transient, describe_error(error)))?;
        size += chunk.len();
        if size > limit {
            return Err(Fault::billed(
                FaultKind::Fatal,
                format!("the reply is over {limit} bytes"),
            ));
        }
        Ok(chunk)
    })
}

async fn collect_text(chunks: impl Stream<Item = Result<Bytes, Fault>>) -> Result<String, Fault> {
    let chunks: Vec<Bytes> = chunks.try_collect().await?;
    Ok(String::from_utf8_lossy(&chunks.concat()).into_owned())
}

/// Returns only a prefix of a body that is interrupted or exceeds `MAX_ERROR_BYTES`.
async fn read_error_body(chunks: impl Stream<Item = Result<Bytes, Fault>>) -> String {
    let (mut chunks, mut body) = (pin!(chunks), Vec::new());
    while let Some(chunk) = chunks.next().await {
        body.extend_from_slice(chunk.as_deref().unwrap_or_default());
        if chunk.is_err() || body.len() > MAX_ERROR_BYTES {
            body.truncate(ERROR_PREFIX_BYTES);
            break;
        }
    }
    String::from_utf8_lossy(&body).into_owned()
}

/// Passes a `Fault` through the SSE parser.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
struct StreamError(Fault);

pub(super) async fn read_events<R: ParseReply>(
    parser: &mut R,
    chunks: impl Stream<Item = Result<Bytes, Fault>>,
    on_delta: OnDelta<'_>,
) -> Result<(), Fault> {
    // A server may close the stream without the blank line that ends its last event.
    let terminator = futures::stream::iter([Ok(Bytes::from_static(b"\n\n"))]);
    let mut events = pin!(SseByteStream::new(chunks.chain(terminator).map_err(StreamError)));
    let fault = loop {
        let event = match events.next().await {
            Some(Ok(event)) => event,
            Some(Err(sse_stream::Error::Body(error))) => {
                break error
                    .downcast()
                    .map_or_else(build_parse_fault, |cause: Box<StreamError>| cause.0);
            }
            Some(Err(error)) => break build_parse_fault(error),
            None => {
                break Fault::billed(FaultKind::Transient, "the stream ended before the reply did");
            }
        };
        let data = match event.data.as_deref().unwrap_or_default().trim() {
            "[DONE]" if R::ENDS_WITH_DONE => return Ok(()),
            "" | "[DONE]" => continue,
            data if event.event.as_deref() == Some("error") => {
                let error = parse_or_quote(data);
                return Err(Fault::from_body(error.get("error").unwrap_or(&error)));
            }
            data => data,
        };
        if parser.parse_event(data, on_delta)? {
            return Ok(());
        }
    };
    // Once the model has stopped, only the usage can be missing, and a retry would be billed again.
    if parser.has_stopped() { Ok(()) } else { Err(fault) }
}

fn build_config_fault(prompt: &Prompt, reason: &str) -> Fault {
    Fault::unbilled(FaultKind::Config, format!("provider `{}`: {reason}", prompt.provider))
}

fn build_idle_fault(idle_timeout: Duration) -> Fault {
    Fault::billed(FaultKind::Transient, format!("the provider was silent for {idle_timeout:?}"))
}

fn classify_send_error(error: reqwest::Error) -> Fault {
    match error {
        error if error.is_builder() => Fault::unbilled(FaultKind::Config, describe_error(error)),
        error if error.is_connect() => Fault::unbilled(FaultKind::Transient, describe_error(error)),
        error => Fault::billed(FaultKind::Transient, describe_error(error)),
    }
}

/// Formats `error` with its causes, and without the URL's query, which could contain a token.
fn describe_error(mut error: reqwest::Error) -> String {
    if let Some(url) = error.url_mut() {
        url.set_query(None);
    }
    format!("{:#}", anyhow::Error::from(error))
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, stream};

    use super::*;

    #[test]
    fn oversized_error_body_is_classified_by_its_prefix() {
        let padding = "x".repeat(MAX_ERROR_BYTES);
        for (body, expected) in [
            (format!("prompt is too long: {padding}"), FaultKind::ContextOverflow),
            (format!("{padding} prompt is too long"), FaultKind::Fatal),
        ] {
            let chunks = stream::iter([Ok(Bytes::from(body))]);
            let body = read_error_body(chunks).now_or_never().unwrap();
            assert_eq!(Fault::from_status(400, &http::HeaderMap::new(), &body).kind, expected);
        }
    }
}
