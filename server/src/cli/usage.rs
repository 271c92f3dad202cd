//! `runlog usage`.

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use runlog_sdk::{Client, Code, v1};
use serde::Serialize;

use super::{
    args::{GlobalArgs, UsageArgs},
    output::{Output, Row},
    spend::Spend,
    timestamps::encode_timestamp,
};

#[derive(Serialize)]
struct UsageRow {
    /// The keys that the query groups by.
    #[serde(flatten)]
    keys: serde_json::Map<String, serde_json::Value>,
    #[serde(flatten)]
    spend: Spend,
    #[serde(skip)]
    key_cells: Vec<String>,
}

impl UsageRow {
    fn new(row: &v1::UsageRow, key_names: &[String]) -> Self {
        let get_key = |name: &str| match name {
            "tenant" => row.tenant(),
            "user" => row.user(),
            "agent" => row.agent(),
            "model" => row.model(),
            _ => row.day(),
        };
        let keys =
            key_names.iter().map(|name| (name, Some(get_key(name)).filter(|key| !key.is_empty())));
        Self {
            key_cells: keys.clone().map(|(_, key)| key.unwrap_or("-").into()).collect(),
            keys: keys.map(|(name, key)| (name.clone(), key.into())).collect(),
            spend: Spend { steps: row.steps, tokens: row.tokens, cost: row.cost },
        }
    }
}

impl Row for UsageRow {
    const HEADER: &[&str] = &["STEPS", "TOKENS", "COST"];

    fn format_cells(&self) -> Vec<String> {
        let Spend { steps, tokens, cost } = self.spend;
        let amounts = [steps.to_string(), tokens.to_string(), format!("${cost:.4}")];
        self.key_cells.iter().cloned().chain(amounts).collect()
    }
}

pub async fn print_usage(
    client: &Client,
    output: &mut Output,
    globals: &GlobalArgs,
    UsageArgs { by, since, until, user }: UsageArgs,
) -> Result<()> {
    let all_tenants =
        by.iter().any(|name| name == "tenant") && globals.tenant.is_none() && user.is_none();
    let rows = client.usage(v1::ListUsageRequest {
        by: by.clone(),
        since: since.map(encode_timestamp),
        until: until.map(encode_timestamp),
        user: user.unwrap_or_default(),
        all_tenants,
        page_token: String::new(),
    });
    let rows = rows.map_ok(|row| UsageRow::new(&row, &by)).map(|row| match row {
        Err(error) if all_tenants && error.code() == Code::PermissionDenied => {
            Err(error).context("cannot read the usage of every tenant; for one, give --tenant")
        }
        row => Ok(row?),
    });
    let key_names = by.iter().map(|name| name.to_uppercase());
    let header = Vec::from_iter(key_names.chain(UsageRow::HEADER.iter().map(ToString::to_string)));
    output.write_rows_with_header(&header, rows).await
}
