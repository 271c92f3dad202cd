//! `runlog outcomes`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use runlog_sdk::{Client, v1};
use serde::Serialize;

use super::{
    args::OutcomesArgs,
    output::{Output, Row},
    timestamps::encode_timestamp,
};

#[derive(Serialize)]
struct OutcomeRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<String>,
    runs: BTreeMap<String, u64>,
    p50_ms: Option<u64>,
    p95_ms: Option<u64>,
    p99_ms: Option<u64>,
}

impl From<v1::OutcomeRow> for OutcomeRow {
    fn from(v1::OutcomeRow { day, agent, runs, latency }: v1::OutcomeRow) -> Self {
        Self {
            day,
            agent,
            runs,
            p50_ms: latency.map(|latency| latency.p50_ms),
            p95_ms: latency.map(|latency| latency.p95_ms),
            p99_ms: latency.map(|latency| latency.p99_ms),
        }
    }
}

impl Row for OutcomeRow {
    const HEADER: &[&str] = &["P50", "P95", "P99", "RUNS"];

    fn format_cells(&self) -> Vec<String> {
        let format_duration =
            |ms| humantime::format_duration(Duration::from_millis(ms)).to_string();
        let durations = [self.p50_ms, self.p95_ms, self.p99_ms]
            .map(|duration_ms| duration_ms.map_or_else(|| "-".into(), format_duration));
        let counts =
            Vec::from_iter(self.runs.iter().map(|(kind, count)| format!("{count} {kind}")));
        let keys = self.day.iter().chain(&self.agent).cloned();
        keys.chain(durations).chain([counts.join(", ")]).collect()
    }
}

pub async fn print_outcomes(
    client: &Client,
    output: &mut Output,
    OutcomesArgs { by, since, until }: OutcomesArgs,
) -> Result<()> {
    let mut header = vec!["DAY", "AGENT"];
    header.retain(|name| by.contains(&name.to_lowercase()));
    header.extend(OutcomeRow::HEADER);
    let rows = client.outcomes(v1::ListOutcomesRequest {
        by,
        since: since.map(encode_timestamp),
        until: until.map(encode_timestamp),
        page_token: String::new(),
    });
    output.write_rows_with_header(&header, rows.map(|row| Ok(OutcomeRow::from(row?)))).await
}
