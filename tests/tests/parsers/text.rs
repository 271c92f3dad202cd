//! Redaction, the JSON in a model's reply, type patterns and cron expressions.

use std::sync::LazyLock;

use proptest::{collection::vec, prelude::*, sample::select};
use runlog_config::{
    json_schema::model_output::extract_object, recurrence::Recurrence, redaction::Redactor, yaml,
};
use runlog_proto::{Json, ids};
use serde_json::{Value, json};

use super::{build_config, generate_token_text};

const JSON_TOKENS: &[&str] = &[
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\\",
    "\\u00e9",
    ":",
    ",",
    "```",
    "\n",
    " ",
    "é",
    "1",
    "[REDACTED]",
];
const SECRETS: &[&str] = &["ann@example.org", "4111111111111111", "078-05-1120", "eyJa.b-c.d_e"];
const CRON_FIELDS: &[&str] =
    &["*", "*", "*", "*", "1", "2", "*/7", "1-5", "2,6", "0", "31", "L", "5#5", "*/0", "?", "é"];
const TIME_ZONES: &[&str] = &["UTC", "Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"];

static REDACTOR: LazyLock<Redactor> =
    LazyLock::new(|| Redactor::new(&yaml::parse("{}").unwrap()).unwrap());

/// The definition of a pattern, by backtracking.
fn matches_by_backtracking(pattern: &[u8], text: &[u8]) -> bool {
    match pattern {
        [] => text.is_empty(),
        [b'*', rest @ ..] => {
            (0..=text.len()).any(|start| matches_by_backtracking(rest, &text[start..]))
        }
        [byte, rest @ ..] => {
            text.first() == Some(byte) && matches_by_backtracking(rest, &text[1..])
        }
    }
}

proptest! {
    #![proptest_config(build_config(128))]

    #[test]
    fn redacted_json_is_valid_and_has_no_secret(
        secret in select(SECRETS),
        prefix in generate_token_text(JSON_TOKENS, 4),
        suffix in generate_token_text(JSON_TOKENS, 4),
        wrappers in vec(0..4_u8, 0..4),
    ) {
        let text = format!("{prefix} ; {secret} ; {suffix}");
        let inner_value = json!({"note": text, "Api-Key": "hunter2"});
        let value = wrappers.iter().fold(inner_value, |value, wrapper| match wrapper {
            0 => json!([1.5, value]),
            1 => json!({&*text: value}),
            2 => json!({"nested": value, "count": u64::MAX}),
            _ => value.to_string().into(),
        });
        let redacted_text = REDACTOR.redact_json(&Json::from(value), &[]);
        prop_assert!(!redacted_text.contains(secret), "{redacted_text}");
        prop_assert!(!redacted_text.contains("hunter2"), "{redacted_text}");
        let redacted_json = Json::parse(&redacted_text).unwrap();
        prop_assert_eq!(REDACTOR.redact_json(&redacted_json, &[]), redacted_text);
    }

    #[test]
    fn object_is_extracted_from_prose_or_a_fence(
        text in generate_token_text(JSON_TOKENS, 8),
        (prefix, suffix) in select(&[("", ""), ("```json\n", "\n```"), ("Sure: ", " OK?"), ("é\r\n```\r\n", "\r\n```")][..]),
    ) {
        let value = json!({"text": text, "nested": {&*text: []}});
        let json = extract_object(&format!("{prefix}{value:#}{suffix}")).unwrap();
        prop_assert_eq!(json.decode::<Value>().unwrap(), value);
    }

    #[test]
    fn only_an_object_is_extracted(text in generate_token_text(JSON_TOKENS, 8)) {
        if let Ok(json) = extract_object(&text) {
            prop_assert!(json.decode::<Value>().unwrap().is_object());
        }
    }

    #[test]
    fn type_pattern_matches_as_defined(pattern in "[aé.*]{0,5}", event_type in "[aé.]{0,5}") {
        let expected = matches_by_backtracking(pattern.as_bytes(), event_type.as_bytes());
        prop_assert_eq!(ids::matches(&pattern, &event_type), expected);
    }

    #[test]
    fn next_tick_is_later_and_is_the_latest_at_its_own_time(
        fields in vec(select(CRON_FIELDS), 5),
        zone in select(TIME_ZONES),
        time in 1_700_000_000_000..1_900_000_000_000_u64,
    ) {
        if let Ok(recurrence) = Recurrence::from_cron(&fields.join(" "), Some(zone))
            && let Some(tick) = recurrence.find_next_tick(time)
        {
            prop_assert!(tick > time);
            prop_assert_eq!(recurrence.find_latest_tick(0, tick), tick);
            prop_assert!(recurrence.find_latest_tick(0, tick - 1) <= time);
        }
    }
}
