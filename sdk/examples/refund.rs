//! A durable function: it gets an order's price, waits up to three days for a manager's approval if
//! the amount is large, issues the refund, and has a model write to the customer. It resumes if the
//! process is killed at any point and restarted.
//!
//! Run each command in its own terminal, once the previous one has started:
//!
//! ```sh
//! runlog serve                    # with OPENAI_API_KEY set
//! cargo run -p runlog-sdk --example refund
//! runlog run refund --id r1 --input '{"order": "A1"}'
//! runlog signal r1 shop.decided '{"approved": true}'
//! ```

use std::time::Duration;

use runlog_sdk::{Client, Failure, Group, TaskContext, Tool, Worker, algorithm::Context};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const AGENT: &str =
    "{name: refund, algorithm: external, model: openai/gpt-6.1-sol, tools: [price_of, pay_back]}";
const APPROVAL_THRESHOLD_CENTS: u64 = 10_000;
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(3 * 86_400);

#[derive(Serialize, Deserialize, JsonSchema)]
struct Claim {
    order: String,
}

#[derive(Deserialize)]
struct Decision {
    approved: bool,
}

async fn refund(cx: Context, claim: Claim) -> Result<String, Failure> {
    let cents: u64 = cx.call("price_of", &claim).await?;
    let approved = cents < APPROVAL_THRESHOLD_CENTS || {
        let decision = cx.timeout(APPROVAL_TIMEOUT, cx.signal::<Decision>("shop.decided")).await;
        decision.transpose()?.is_some_and(|decision| decision.approved)
    };
    if approved {
        cx.call::<()>("pay_back", &claim).await?;
    }
    let status = if approved { "granted" } else { "declined" };
    let reply = cx.ask(format!("Tell a customer that the refund of {} is {status}.", claim.order));
    Ok(reply.await?.text().into())
}

async fn get_price(claim: Claim, _: TaskContext) -> Result<u64, Failure> {
    match claim.order.as_str() {
        "A1" => Ok(24_900),
        "B2" => Ok(1_250),
        other => Err(Failure::new("NoSuchOrder", other)),
    }
}

async fn issue_refund(claim: Claim, call: TaskContext) -> Result<(), Failure> {
    println!("paid back {}, under the key {}", claim.order, call.idempotency_key);
    Ok(())
}

pub fn register_handlers(worker: Worker) -> Worker {
    worker
        .tool(Tool::new("price_of", "Gives an order's price in cents.", get_price).at_least_once())
        .tool(Tool::new("pay_back", "Refunds an order.", issue_refund))
        .group(Group::durable("refund", refund))
}

#[tokio::main]
async fn main() -> runlog_sdk::Result<()> {
    let url = std::env::var("RUNLOG_SERVER").unwrap_or("http://127.0.0.1:7470".into());
    let client = Client::connect(url)?;
    client.put_agent(AGENT).await?;
    register_handlers(Worker::new(client)).run().await
}
