//! Compares runlog's logs with a log that the reference library wrote for the same scenarios.

use std::collections::{BTreeMap, BTreeSet};

use runlog_tests::{parse_data, read_log};
use serde_json::Value;

use crate::algorithms::{case::Case, fixture::Fixture};

const REFERENCE_LOG_VARIABLE: &str = "RUNLOG_REFERENCE_LOG";
/// Fields whose contents depend on the scenario, and are not compared.
const OPAQUE_FIELDS: [&str; 7] =
    ["response_schema", "input", "arguments", "result", "parameters", "results", "task"];

/// Adds the field paths of `value` to `field_paths`. A nested null counts as an absent field.
fn collect_field_paths(value: &Value, prefix: &str, field_paths: &mut BTreeSet<String>) {
    for item in value.as_array().into_iter().flatten() {
        collect_field_paths(item, prefix, field_paths);
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let path = format!("{prefix}.{name}");
        if !OPAQUE_FIELDS.contains(&name.as_str()) {
            collect_field_paths(field, &path, field_paths);
        }
        if prefix.is_empty() || !field.is_null() {
            field_paths.insert(path);
        }
    }
}

/// Maps each event type in `events` to its field paths.
fn collect_fields_by_type(
    events: impl Iterator<Item = (String, Value)>,
) -> BTreeMap<String, BTreeSet<String>> {
    let mut fields_by_type = BTreeMap::new();
    events.for_each(|(event_type, data)| {
        collect_field_paths(&data, "", fields_by_type.entry(event_type).or_default())
    });
    fields_by_type
}

#[tokio::test]
#[ignore = "needs the reference log"]
async fn logs_match_reference_event_types_and_fields() {
    let path = std::env::var_os(REFERENCE_LOG_VARIABLE).expect(REFERENCE_LOG_VARIABLE);
    let text = std::fs::read_to_string(path).unwrap();
    let events: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (fixture, mut failures, mut compared_count) = (Fixture::new().await, Vec::new(), 0);
    for case in Case::load_all() {
        let Some(id) = &case.reference_run_id else { continue };
        let run = case.run_and_check(&fixture).await.unwrap().unwrap();
        let mut actual = collect_fields_by_type(
            read_log(&run).await.iter().map(|event| (event.r#type.clone(), parse_data(event))),
        );
        // The reference does not record a call that is interrupted by the end of its run.
        actual.remove("runlog.tool.interrupted");
        let expected = events.iter().filter(|event| event["runid"] == **id);
        let expected = collect_fields_by_type(
            expected.map(|event| (event["type"].as_str().unwrap().into(), event["data"].clone())),
        );
        if !actual.keys().eq(expected.keys()) {
            failures.push(format!(
                "{id}: actual event types {:?}, expected {:?}",
                actual.keys(),
                expected.keys()
            ));
        }
        for (event_type, fields) in &actual {
            let missing =
                expected.get(event_type).into_iter().flat_map(|expected| expected - fields);
            failures
                .extend(missing.map(|path| format!("{id}: {event_type} lacks the field {path}")));
        }
        compared_count += 1;
    }
    assert!(failures.is_empty() && compared_count > 0, "{failures:#?}");
}
