//! `runlog rate-limits`.

use anyhow::Result;
use futures::stream;
use runlog_sdk::{Client, v1};
use serde::Serialize;

use super::output::{Output, Row, to_optional};

#[derive(Serialize)]
struct RateLimitRow {
    kind: String,
    name: String,
    model: Option<String>,
    tenant: Option<String>,
    requests: Option<RateUsage>,
    tokens: Option<RateUsage>,
    throttled: bool,
    paused_ms: u64,
}

#[derive(Clone, Copy, Serialize)]
struct RateUsage {
    limit_per_min: u32,
    used: u64,
}

impl From<v1::RateLimit> for RateLimitRow {
    fn from(limit: v1::RateLimit) -> Self {
        let convert_usage =
            |v1::RateUsage { limit_per_min, used }| RateUsage { limit_per_min, used };
        Self {
            kind: limit.kind,
            name: limit.name,
            model: to_optional(limit.model),
            tenant: to_optional(limit.tenant),
            requests: limit.requests.map(convert_usage),
            tokens: limit.tokens.map(convert_usage),
            throttled: limit.throttled,
            paused_ms: limit.paused_ms,
        }
    }
}

impl Row for RateLimitRow {
    const HEADER: &[&str] = &["KIND", "NAME", "REQUESTS/MIN", "TOKENS/MIN", "AFTER A 429"];

    fn format_cells(&self) -> Vec<String> {
        let name = match &self.model {
            Some(model) => format!("{}/{model}", self.name),
            None => self.name.clone(),
        };
        let [requests, tokens] = [self.requests, self.tokens].map(|usage| match usage {
            Some(RateUsage { limit_per_min, used }) => format!("{used} of {limit_per_min}"),
            None => "-".into(),
        });
        let mut throttle = match self.paused_ms {
            0 if self.throttled => "slowed".into(),
            0 => "-".into(),
            paused_ms => format!("paused for {} s", paused_ms.div_ceil(1000)),
        };
        throttle.extend(self.tenant.iter().map(|tenant| format!(" (tenant {tenant})")));
        vec![self.kind.clone(), name, requests, tokens, throttle]
    }
}

pub async fn list_rate_limits(client: &Client, output: &mut Output) -> Result<()> {
    let limits = client.rate_limits().await?.into_iter();
    output.write_rows(stream::iter(limits.map(|limit| Ok(RateLimitRow::from(limit))))).await
}
