//! Generates runs, and records the events that their clients observed.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, future::try_join};
use runlog_sdk::{Client, Run, v1};
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval};
use tokio_stream::wrappers::IntervalStream;

use super::{Language, Options};
use crate::{mock_model, parse_data};

/// High enough that runs keep starting while others wait for a lease to expire.
const MAX_OPEN_RUNS: usize = 500;
const TOOL_DURATION_MS: u64 = 20;

pub struct ObservedRun {
    pub run: Run,
    /// The seq and the fingerprint of each event that was acknowledged or streamed.
    pub events: Vec<(u64, u64)>,
}

pub fn fingerprint_event(event: &v1::Event) -> (u64, u64) {
    let mut hasher = DefaultHasher::new();
    event.hash(&mut hasher);
    (event.seq, hasher.finish())
}

/// Starts a run for each of `ids`, and watches it until it ends. Every fourth is a durable function.
pub async fn generate_load(
    clients: &[Client],
    options: &Options,
    ids: impl Iterator<Item = String>,
) -> Result<Vec<ObservedRun>> {
    let mut ticks = interval(Duration::from_secs(1) / options.rate.get());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let starts = IntervalStream::new(ticks).zip(futures::stream::iter(ids.enumerate()));
    let runs = starts.map(async |(_, (index, id))| {
        let [start_client, watch_client] =
            [index, index + 1].map(|client_index| &clients[client_index % clients.len()]);
        let languages = &options.workers;
        let function_language = (index % 4 == 3).then(|| languages[index / 4 % languages.len()]);
        let result = execute_run(start_client, watch_client, &id, function_language).await;
        result.with_context(|| format!("run {id}"))
    });
    runs.buffer_unordered(MAX_OPEN_RUNS).try_collect().await
}

/// Executes a run with two at-most-once calls, an at-least-once one, and a signal. They are inline
/// steps if there is a `function_language`, and otherwise tool calls between three model calls.
async fn execute_run(
    start_client: &Client,
    watch_client: &Client,
    id: &str,
    function_language: Option<Language>,
) -> Result<ObservedRun> {
    let build_call = |tool, index| json!([tool, {"label": format!("{id}/{tool}/{index}"), "sleep_ms": TOOL_DURATION_MS}]);
    let [first, second, third] =
        [build_call("once", 0), build_call("again", 1), build_call("once", 2)];
    let (definition, input) = match function_language {
        Some(language) => (
            json!({"name": language.format_function_name(), "algorithm": "external"}).to_string(),
            json!({"calls": [first, second, third]}),
        ),
        None => (
            mock_model::build_agent_definition(&["once", "again"]),
            json!({"task": json!([[first, second], [third]]).to_string()}),
        ),
    };
    let run = start_client.start("").definition(definition).id(id).input(input).await?;
    let signal = async {
        match run.signal("acme.note", json!({"run": id})).await {
            Err(error) if error.reason().as_deref() == Some("RUN_ENDED") => Ok(None),
            signal_result => signal_result,
        }
    };
    let watch = watch_client.run(id).events(0).and_then(async |event| {
        // After a call whose outcome is unknown, the next call to that tool needs approval.
        if event.r#type == "aaa.approval.requested" {
            run.approve(parse_data(&event)["call_id"].as_str().unwrap_or_default()).await?;
        }
        Ok(fingerprint_event(&event))
    });
    let (signal_result, mut events): (_, Vec<_>) = try_join(signal, watch.try_collect()).await?;
    events.extend(signal_result.as_ref().map(fingerprint_event));
    Ok(ObservedRun { run, events })
}
