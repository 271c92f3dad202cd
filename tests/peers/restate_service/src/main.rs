//! The agent loop as a service of Restate's Rust SDK. It mirrors workload.py.

use std::{fmt::Write, time::Instant};

use restate_sdk::prelude::*;
use shake::{Shake128, digest::ExtendableOutput};

const KEY_CHARS: usize = 16;
const RESULT_BYTES: usize = 400;

#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    run_id: String,
    turns: usize,
}

fn call_tool(key: &str) -> String {
    let mut digest = [0; RESULT_BYTES / 2];
    Shake128::digest_xof(key, &mut digest);
    hex::encode(digest)
}

struct Agent;

#[service(name = "agent")]
impl Agent {
    /// Returns the answer, then the microseconds from the start of each step to that of the next.
    #[handler]
    async fn run(&self, ctx: Context<'_>, request: Json<Request>) -> HandlerResult<String> {
        let Request { run_id: mut last, turns } = request.into_inner();
        let mut start_times = Vec::new();
        for turn in 0..=turns {
            start_times.push(Instant::now());
            last = ctx.run(|| async move { Ok(last[..KEY_CHARS].to_owned()) }).await?;
            if turn < turns {
                start_times.push(Instant::now());
                last = ctx.run(|| async move { Ok(call_tool(&last)) }).await?;
            }
        }
        for [start, next] in start_times.array_windows() {
            write!(last, " {}", next.duration_since(*start).as_micros())?;
        }
        Ok(last)
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().skip(1).collect::<Vec<_>>().join(":").parse()?;
    let socket = tokio::net::TcpSocket::new_v4()?;
    // Accepted connections inherit it. The SDK does not set it, which costs about 20 ms a step.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    HttpServer::new(Endpoint::builder().bind(Agent).build()).serve(socket.listen(1024)?).await;
    Ok(())
}
