//! Limits and checks on the input of memory operations.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use runlog_common::error::{Error, Result};
use runlog_proto::memory::MemoryKind;
use serde::Deserialize;
use serde_json::{Map, Value};

/// These limits keep a memory's index entries within one transaction.
pub const MAX_TEXT_BYTES: usize = 8 << 10;

pub const MAX_RECALL_COUNT: usize = 100;

/// Parses an ISO 8601 time or date. A value without an offset is in UTC.
pub fn parse_time(field: &str, text: &str) -> Result<i64> {
    let parse_as_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    let time = text.parse::<Timestamp>().or_else(parse_as_utc);
    let invalid_time_error =
        |_| Error::invalid(field, "expected a time such as 2026-01-31T12:00:00Z, or a date");
    time.map(Timestamp::as_millisecond).map_err(invalid_time_error)
}

/// Rejects an unknown `kind` in `filters`.
pub fn check_filters(field: &str, filters: &Map<String, Value>) -> Result<()> {
    let kind = filters.get("kind").map(MemoryKind::deserialize).transpose();
    kind.map(drop).map_err(|error| Error::invalid(&format!("{field}.kind"), error))
}
