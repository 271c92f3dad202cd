//! The provider of the streams. It shares the cores with the server, so one thread writes each
//! token directly to its socket, with no task or timer for each stream.

use std::{
    io::{self, Write as _},
    net::TcpStream,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::{IDLE_MARGIN, Schedule};

const RESPONSE_HEAD: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\
    transfer-encoding: chunked\r\nconnection: close\r\n\r\n";
const EVENT_PREFIX: &str = r#"data: {"id":"chatcmpl-bench","object":"chat.completion.chunk","created":0,"model":"m","choices":[{"index":0,"delta":{"content":""#;
const EVENT_SUFFIX: &str = " \"},\"finish_reason\":null}]}\n\n";
const FINAL_EVENTS: &str = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n";
/// The shortest sleep, which is the resolution of tokio's timers.
const MIN_SLEEP: Duration = Duration::from_millis(1);

/// Accepts one chat completion request for each stream, and then writes their replies.
pub async fn serve_streams(listener: TcpListener, schedule: Arc<Schedule>) -> Result<()> {
    let mut sockets = Vec::new();
    for _ in 0..schedule.stream_count {
        sockets.push(accept_request(&listener).await?);
    }
    sockets.sort_by_key(|(stream, _)| *stream);
    let sockets = Vec::from_iter(sockets.into_iter().map(|(_, socket)| socket));
    schedule.start_barrier.wait().await;
    let result = tokio::task::spawn_blocking(move || write_replies(&sockets, &schedule)).await?;
    result.context("the provider cannot write a token")
}

/// Returns the stream's index, which is the request's task, and its blocking socket.
async fn accept_request(listener: &TcpListener) -> Result<(u32, TcpStream)> {
    let mut socket = BufReader::new(listener.accept().await?.0);
    let (mut line, mut body_length) = (String::new(), 0);
    while line != "\r\n" {
        line.clear();
        ensure!(socket.read_line(&mut line).await? > 0, "a model request is incomplete");
        if let Some(length) = line.strip_prefix("content-length:") {
            body_length = length.trim().parse()?;
        }
    }
    let mut body = vec![0; body_length];
    socket.read_exact(&mut body).await?;
    let body: Value = serde_json::from_slice(&body)?;
    let task = body["messages"][0]["content"].as_str().context("a model request has no task")?;
    socket.write_all(RESPONSE_HEAD.as_bytes()).await?;
    let socket = socket.into_inner().into_std()?;
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    Ok((task.parse()?, socket))
}

/// Writes each token when it is due. Tokens of one stream that are overdue together share a write.
fn write_replies(sockets: &[TcpStream], schedule: &Schedule) -> io::Result<()> {
    let (mut next_tokens, mut events, mut chunk) = (vec![0; sockets.len()], Vec::new(), Vec::new());
    while next_tokens.iter().any(|token| *token < schedule.token_count) {
        for ((stream, socket), token) in (0..).zip(sockets).zip(&mut next_tokens) {
            if *token == schedule.token_count {
                continue;
            }
            let now = wait_until(schedule.compute_due_time(stream, *token));
            events.clear();
            while *token < schedule.token_count && schedule.compute_due_time(stream, *token) <= now
            {
                write!(events, "{EVENT_PREFIX}{token}{EVENT_SUFFIX}")?;
                *token += 1;
            }
            write_chunk(socket, &events, &mut chunk)?;
        }
    }
    wait_until(schedule.compute_due_time(0, schedule.token_count) + IDLE_MARGIN);
    sockets.iter().try_for_each(|socket| write_chunk(socket, FINAL_EVENTS.as_bytes(), &mut chunk))
}

/// Blocks until `deadline`, and returns the current time.
fn wait_until(deadline: Instant) -> Instant {
    let now = Instant::now();
    if deadline <= now {
        return now;
    }
    thread::sleep((deadline - now).max(MIN_SLEEP));
    Instant::now()
}

/// Writes `data` as one HTTP chunk, in one system call. `buffer` is scratch space.
fn write_chunk(mut socket: &TcpStream, data: &[u8], buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.clear();
    write!(buffer, "{:x}\r\n", data.len())?;
    buffer.extend(data);
    buffer.extend(b"\r\n");
    socket.write_all(buffer)
}
