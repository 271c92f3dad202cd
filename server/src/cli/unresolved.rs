//! `runlog unresolved` and `runlog resolve`.

use anyhow::Result;
use futures::StreamExt;
use runlog_sdk::{Client, Json, v1};
use serde::Serialize;

use super::output::{Output, Row};

#[derive(Serialize)]
struct UnresolvedRow {
    run_id: String,
    call_id: String,
    name: String,
    arguments: Json,
    idempotency_key: String,
}

impl Row for UnresolvedRow {
    const HEADER: &[&str] = &["RUN", "CALL_ID", "TOOL", "IDEMPOTENCY_KEY", "ARGUMENTS"];

    fn format_cells(&self) -> Vec<String> {
        let Self { run_id, call_id, name, idempotency_key, arguments } = self;
        [run_id, call_id, name, idempotency_key, &arguments.to_string()].map(String::clone).into()
    }
}

pub async fn list_unresolved_calls(
    client: &Client,
    output: &mut Output,
    run: Option<String>,
) -> Result<()> {
    let calls = match run {
        Some(run_id) => client.run(run_id).unresolved_calls(),
        None => client.unresolved_calls(),
    };
    let rows = calls.map(|call| {
        let v1::UnresolvedCall { run_id, call_id, name, arguments, idempotency_key, .. } = call?;
        let arguments = serde_json::from_str(&arguments)?;
        Ok(UnresolvedRow { run_id, call_id, name, arguments, idempotency_key })
    });
    output.write_rows(rows).await
}

/// Without a `result`, the call had no effect.
pub async fn resolve_call(
    client: &Client,
    run_id: String,
    call_id: String,
    result: Option<Json>,
) -> Result<()> {
    let run = client.run(run_id);
    match result {
        Some(result) => run.resolve_with_result(call_id, result).await?,
        None => run.resolve_with_no_effect(call_id).await?,
    }
    Ok(())
}
