//! A durable function in several versions, for tests to kill and deploy: `durable_worker URL VERSION`.
//!
//! It calls the `once` tool of a `test_worker`, waits for `acme.go`, and calls it again. `crashing`
//! is `first`, but aborts between two requests of one step. `broken` changes the first call, and
//! `fixed` makes that change for new runs only.
//!
//! `native-steps` and `foreign-steps` serve [`crashing_steps`] instead.

use std::{env, time::Duration};

use runlog_sdk::{Client, Failure, Group, Json, Worker, algorithm::Context};
use runlog_tests::crashing_steps;
use serde_json::json;

async fn process_order(cx: Context, version: String) -> Result<[String; 2], Failure> {
    let is_new = version == "broken" || version == "fixed" && cx.changed("reserve");
    let first_result =
        cx.call("once", json!({"label": if is_new { "reserve" } else { "charge" }})).await?;
    cx.emit("acme.waiting", json!({}));
    cx.signal::<Json>("acme.go").await?;
    let second_call = cx.call("once", json!({"label": "ship"}));
    if version == "crashing" {
        std::process::abort();
    }
    Ok([first_result, second_call.await?])
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Ok([_, url, version]) = <[_; 3]>::try_from(Vec::from_iter(env::args())) else {
        anyhow::bail!("usage: durable_worker URL VERSION");
    };
    let client = Client::connect(url)?;
    let worker = match version.strip_suffix("-steps") {
        Some(runtime) => crashing_steps::build_worker(client, runtime == "foreign"),
        None => {
            let group =
                Group::durable("order", move |cx, _: Json| process_order(cx, version.clone()));
            Worker::new(client).group(group.lease_ttl(Duration::from_secs(2)))
        }
    };
    let worker = worker.start().await?;
    println!("ready");
    Ok(worker.stopped().await?)
}
