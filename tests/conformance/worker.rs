//! The Rust worker of the conformance suite: `conformance_worker URL VERSION`.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::Write,
    path::Path,
    time::Duration,
};

use runlog_sdk::{
    Client, Failure, Group, Json, Tool, Worker,
    algorithm::{Context, Step},
    shutdown_signal,
};
use rustix::process::{Signal, getpid, kill_process};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

const LEASE_TTL: Duration = Duration::from_secs(2);
const AGENTS: [&str; 5] = [
    "{name: invoice, algorithm: external}",
    "{name: pipeline, algorithm: external, model: test/model, tools: [notify], agents: [invoice]}",
    "{name: order, algorithm: external}",
    "{name: block, algorithm: external}",
    "{name: enlarge, algorithm: external, tools: [measure]}",
];

#[derive(Deserialize, JsonSchema)]
struct NoArguments {}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Text {
    text: String,
}

#[derive(Deserialize)]
struct BlockInput {
    seconds: u64,
}

fn crash_if_asked(point: &str) {
    if fs::remove_file(format!("crash-{point}")).is_ok() {
        kill_process(getpid(), Signal::KILL).expect("a process can signal itself");
    }
}

async fn perform_effect(name: &str) -> Result<String, Failure> {
    File::options().append(true).open("effects")?.write_all(format!("{name}\n").as_bytes())?;
    crash_if_asked(name);
    while Path::new(&format!("hold-{name}")).exists() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok("done".into())
}

async fn run_step(cx: &Context, name: &'static str) -> String {
    let step = if name == "label" { Step::new(name).at_least_once() } else { Step::new(name) };
    cx.step(step, move |_| perform_effect(name)).await.unwrap_or_else(|failure| failure.error_type)
}

async fn invoice(cx: Context, _: Json) -> Result<String, Failure> {
    Ok(run_step(&cx, "bill").await)
}

async fn pipeline(cx: Context, _: Json) -> Result<BTreeMap<&'static str, String>, Failure> {
    let mut results = BTreeMap::from([("reserve", run_step(&cx, "reserve").await)]);
    crash_if_asked("after-reserve");
    results.insert("ask", cx.ask("Continue?").await?.text().into());
    crash_if_asked("after-ask");
    let (pack, label) = futures::join!(run_step(&cx, "pack"), run_step(&cx, "label"));
    results.extend([("pack", pack), ("label", label)]);
    crash_if_asked("after-pack");
    let notified = cx.call("notify", json!({})).await;
    results.insert("notify", notified.unwrap_or_else(|failure| failure.error_type));
    crash_if_asked("after-notify");
    cx.sleep(Duration::from_millis(10)).await;
    crash_if_asked("after-sleep");
    results.insert("bill", cx.child("invoice", json!({})).await?);
    crash_if_asked("after-bill");
    results.insert("ship", run_step(&cx, "ship").await);
    crash_if_asked("after-ship");
    Ok(results)
}

async fn order(cx: Context, version: String) -> Result<[String; 2], Failure> {
    let is_new = version == "changed" || version == "guarded" && cx.changed("reserve");
    let first = run_step(&cx, if is_new { "reserve" } else { "charge" }).await;
    cx.emit("acme.waiting", json!({}));
    cx.signal::<Json>("acme.go").await?;
    Ok([first, run_step(&cx, "ship").await])
}

async fn block(cx: Context, input: BlockInput) -> Result<String, Failure> {
    cx.step("block", async move |_| {
        std::thread::sleep(Duration::from_secs(input.seconds));
        Ok("done".into())
    })
    .await
}

async fn enlarge(cx: Context, input: Text) -> Result<usize, Failure> {
    let doubled: String = cx.step("double", async move |_| Ok(input.text.repeat(2))).await?;
    cx.emit("acme.waiting", json!({}));
    let suffix: Text = cx.signal("acme.go").await?;
    cx.call("measure", Text { text: doubled + &suffix.text }).await
}

// One thread, so that `block` blocks the whole runtime.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Ok([_, url, version]) = <[_; 3]>::try_from(Vec::from_iter(env::args())) else {
        anyhow::bail!("usage: conformance_worker URL VERSION");
    };
    let notify = Tool::new("notify", "", |_: NoArguments, _| perform_effect("notify"));
    let measure = Tool::new("measure", "", async |input: Text, _| Ok(input.text.chars().count()));
    let groups = [
        Group::durable("invoice", invoice),
        Group::durable("pipeline", pipeline),
        Group::durable("order", move |cx, _: Json| order(cx, version.clone())),
        Group::durable("block", block),
        Group::durable("enlarge", enlarge),
    ];
    let mut worker = Worker::new(Client::connect(url)?).tool(notify.lease_ttl(LEASE_TTL));
    worker = worker.tool(measure);
    for (group, definition) in groups.into_iter().zip(AGENTS) {
        worker = worker.group(group.lease_ttl(LEASE_TTL)).agent(definition);
    }
    let shutdown = shutdown_signal()?;
    let worker = worker.start().await?;
    println!("ready");
    shutdown.await;
    worker.drain(Duration::from_secs(25)).await;
    Ok(())
}
