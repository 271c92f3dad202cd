//! Parsers for durations, amounts and timestamps in command-line arguments.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use runlog_config::Scope;
use runlog_sdk::Money;

/// A number without a unit is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

pub fn parse_dollars(text: &str) -> Result<Money> {
    Ok(Money::from_dollars(text.trim_start_matches('$').parse()?)?)
}

/// A time without an offset uses the system time zone.
pub fn parse_timestamp(text: &str) -> Result<Timestamp> {
    let parse_relative =
        || Timestamp::now().checked_sub(humantime::parse_duration(text).ok()?).ok();
    let parse_local = || text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok();
    let timestamp =
        text.parse().ok().or_else(|| Some(parse_local()?.timestamp())).or_else(parse_relative);
    timestamp.context("expected a duration such as 2h, a date, or a time such as 2027-01-31T09:00Z")
}

/// Accepts the scopes of the configuration file's schema, with their descriptions as help.
pub fn create_scope_parser() -> impl TypedValueParser<Value = Scope> {
    let schema = schemars::schema_for!(Scope).to_value();
    let values = schema["oneOf"].as_array().into_iter().flatten().map(|variant| {
        let get_text = |field: &str| variant[field].as_str().unwrap_or_default().to_owned();
        PossibleValue::new(get_text("const")).help(get_text("description"))
    });
    PossibleValuesParser::new(values).try_map(|name| serde_json::from_value::<Scope>(name.into()))
}

/// Unlike `Json::parse_object`, rejects empty text, which an unset shell variable produces.
pub fn parse_arguments(text: &str) -> Result<runlog_sdk::Json, String> {
    let json = runlog_sdk::Json::parse(text).map_err(|error| error.to_string())?;
    if json.is_object() { Ok(json) } else { Err("not a JSON object".into()) }
}

pub fn create_priority_parser() -> impl TypedValueParser<Value = runlog_sdk::catalog::Priority> {
    PossibleValuesParser::new(["high", "normal", "low"]).try_map(|name| name.parse())
}

/// Like [`parse_timestamp`], but a date or a time without an offset is in UTC.
pub fn parse_utc_timestamp(text: &str) -> Result<Timestamp> {
    let parse_utc = || text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::UTC).ok();
    let timestamp = text.parse().ok().or_else(|| Some(parse_utc()?.timestamp()));
    timestamp.map_or_else(|| parse_timestamp(text), Ok)
}
