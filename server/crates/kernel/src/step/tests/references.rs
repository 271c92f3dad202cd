//! A model request is stored with references, and is read as if it had none.

use runlog_common::kv::KeyRange;
use runlog_proto::{Json, catalog::Payload};
use serde_json::{Value, json};

use super::harness::{Harness, ROOT_ID, build_run_key};
use crate::{
    Report,
    state::{keys, log},
};

const PROMPT: &str = "Answer in the \"house\" style, and never promise a refund to anybody.";

fn start_agent() -> Harness {
    let mut harness = Harness::new();
    harness.start_run(&json!({"system": PROMPT, "tools": ["read"]}).to_string()).assert_ok();
    harness
}

/// Returns the data of the latest model request, and the number of its bytes that are stored.
fn read_last_request(harness: &Harness) -> (String, usize) {
    let (root, key) = (harness.get_root(), build_run_key(ROOT_ID));
    let is_request = |(_, payload): &(_, Payload)| matches!(payload, Payload::LlmRequested(_));
    let seq = root.events.iter().rposition(is_request).unwrap() as u64;
    let fragments = &harness.host.get_definition(&root.record.definition_hash).resolved.fragments;
    let event = harness.store.read(|buffer| log::read_event(buffer, &key, seq));
    let data = harness.store.read(|buffer| event.load_data(buffer, &key, fragments));
    assert_eq!(event.count_data_bytes(fragments), data.len());
    let log::StoredData::Inline(stored_text) = event.data else { return (data, usize::MAX) };
    (data, stored_text.len())
}

fn count_run_bytes(harness: &Harness) -> usize {
    let rows = harness.store.scan(&KeyRange::from_prefix(&keys::runs_prefix()), usize::MAX);
    rows.iter().map(|(_, value)| value.len()).sum()
}

#[test]
fn tools_and_prompt_are_rendered_as_the_catalog_encodes_them() {
    let mut harness = start_agent();
    let (data, stored_bytes) = read_last_request(&harness);
    let payload = Payload::decode("aaa.llm.requested", &data).unwrap();
    assert_eq!(data, payload.encode());
    assert_eq!(data, harness.take_task("model").get_request());
    let request = &json!(payload)["request"];
    assert_eq!(request["messages"][0]["content"], PROMPT);
    assert_eq!(request["tools"][0]["name"], "read");
    let referenced_bytes = json!(PROMPT).to_string().len() + request["tools"].to_string().len();
    assert_eq!(stored_bytes, data.len() - referenced_bytes);
}

#[test]
fn large_results_are_stored_once() {
    let text = "x".repeat(100_000);
    let results = [
        (format!(r#""{text}""#), text.clone()),
        (format!(r#""\u00e9\n{text}""#), format!("é\n{text}")),
        (format!(r#"{{"a\\":"\"{text}"}}"#), format!(r#"{{"a\\":"\"{text}"}}"#)),
        // A string with an unpaired surrogate is shown as its JSON.
        (format!(r#""\ud800{text}""#), format!(r#""\ud800{text}""#)),
    ];
    for has_free_slot in [true, false] {
        let mut harness = start_agent();
        harness.reply_with_calls(&["read"; 4]).assert_ok();
        harness.host.has_free_slot = has_free_slot;
        for (json, _) in &results {
            let task = harness.take_task("read");
            harness.send_report(&task, Report::Value(Json::parse(json).unwrap())).assert_ok();
        }
        harness.dispatch_queued_calls().assert_ok();
        let (data, stored_bytes) = read_last_request(&harness);
        assert!(stored_bytes < 1_000 && count_run_bytes(&harness) < 410_000);
        assert!(data == harness.take_task("model").get_request());
        let request: Value = serde_json::from_str(&data).unwrap();
        for (index, (_, expected_content)) in results.iter().enumerate() {
            assert!(request["conv"]["delta"][index]["content"] == **expected_content, "{index}");
        }
    }
}

#[test]
fn a_message_that_differs_from_its_result_is_stored_whole() {
    let mut harness = start_agent();
    harness.reply_with_calls(&["read"]).assert_ok();
    let text = "x".repeat(100_000);
    harness.complete_task("read", json!({"runlog_text": text})).assert_ok();
    assert!(harness.get_last_event("llm.requested")["conv"]["delta"][0]["content"] == text);
}
