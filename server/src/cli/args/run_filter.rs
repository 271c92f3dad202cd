//! The flags that select runs. The doc comments are the help text.

use anyhow::{Context, Result, bail};
use clap::{Args, builder::NonEmptyStringValueParser};
use jiff::Timestamp;
use runlog_sdk::{catalog::Labels, v1};

use super::values::parse_timestamp;
use crate::cli::timestamps::encode_timestamp;

#[derive(Args, Default, PartialEq)]
pub struct RunFilterArgs {
    /// `running`, `paused`, `paused_by_budget`, or an outcome such as `success` or `failed`
    #[arg(long)]
    pub status: Option<String>,
    /// Only runs of this agent
    #[arg(long)]
    pub agent: Option<String>,
    /// Only runs of this user
    #[arg(long)]
    pub user: Option<String>,
    /// Only runs that have this label. May be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    pub labels: Vec<(String, String)>,
    /// Only runs started within a duration (2h), or since a date or time (2027-01-31,
    /// 2027-01-31T09:00Z)
    #[arg(long, value_name = "WHEN", value_parser = parse_timestamp)]
    pub since: Option<Timestamp>,
    /// Only runs started before this, in the format of --since
    #[arg(long, value_name = "WHEN", value_parser = parse_timestamp)]
    pub until: Option<Timestamp>,
    /// Only runs that failed with this error type, such as Timeout
    #[arg(long, value_name = "TYPE", value_parser = NonEmptyStringValueParser::new())]
    pub error: Option<String>,
    /// Omit children and the turns of sessions
    #[arg(long)]
    pub roots: bool,
}

impl RunFilterArgs {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn to_filter(&self) -> Result<v1::RunFilter> {
        Ok(v1::RunFilter {
            status: self.status.clone().unwrap_or_default(),
            agent: self.agent.clone().unwrap_or_default(),
            user: self.user.clone().unwrap_or_default(),
            since: self.since.map(encode_timestamp),
            until: self.until.map(encode_timestamp),
            labels: collect_labels(&self.labels)?,
            error_type: self.error.clone().unwrap_or_default(),
            roots_only: self.roots,
        })
    }
}

pub fn parse_label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

/// Fails if `pairs` give one key two values.
pub fn collect_labels(pairs: &[(String, String)]) -> Result<Labels> {
    let mut labels = Labels::new();
    for (key, value) in pairs {
        if labels.insert(key.clone(), value.clone()).is_some_and(|previous| previous != *value) {
            bail!("--label: the key {key:?} has two values, and a run can have only one");
        }
    }
    Ok(labels)
}
