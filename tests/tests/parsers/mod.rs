//! Seeded property tests of the parsers. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen them.

mod expressions;
mod files;
mod imports;
mod records;
mod text;

use std::env;

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use serde_json::{Value, json};

fn build_config(case_count: u32) -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..Default::default() };
    if env::var_os("PROPTEST_CASES").is_none() {
        config.cases = case_count;
    }
    if env::var_os("PROPTEST_RNG_SEED").is_none() {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Concatenates up to `max_count` of `tokens`.
fn generate_token_text(
    tokens: &'static [&'static str],
    max_count: usize,
) -> impl Strategy<Value = String> {
    vec(prop::sample::select(tokens), 0..=max_count).prop_map(|tokens| tokens.concat())
}

/// Values of each JSON type, and at the limits of the numeric types.
fn generate_boundary_value() -> impl Strategy<Value = Value> {
    let values = json!([
        null, true, 0, 1, -1, 0.5, 1e308, 1e-9, u32::MAX, u64::MAX, i64::MIN, "", " ", "é", "a/b",
        "${", "\u{0}", "x".repeat(300), "9999-12-31T23:59:59Z", "0000-01-01T00:00:00Z", [], [null],
        [[]], {}, {"": null},
    ]);
    prop::sample::select(values.as_array().unwrap().clone())
}

fn list_pointers(value: &Value, pointer: &str, pointers: &mut Vec<String>) {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => (0..).map(|index: usize| index.to_string()).zip(items).collect(),
        Value::Object(fields) => {
            let escape_key = |key: &str| key.replace('~', "~0").replace('/', "~1");
            fields.iter().map(|(key, field)| (escape_key(key), field)).collect()
        }
        _ => Vec::new(),
    };
    for (segment, child) in children {
        let child_pointer = format!("{pointer}/{segment}");
        list_pointers(child, &child_pointer, pointers);
        pointers.push(child_pointer);
    }
}

/// Replaces the value at any depth of `document` that `index` selects. Returns its JSON pointer.
fn replace_nested_value(document: &mut Value, index: Index, replacement: Value) -> String {
    let mut pointers = Vec::new();
    list_pointers(document, "", &mut pointers);
    let pointer = pointers.swap_remove(index.index(pointers.len()));
    *document.pointer_mut(&pointer).unwrap() = replacement;
    pointer
}

/// Each edit is an offset, the number of bytes to remove there, and the bytes to insert.
type ByteEdits = Vec<(Index, usize, Vec<u8>)>;

fn generate_byte_edits() -> impl Strategy<Value = ByteEdits> {
    let punctuation = prop::sample::select(&b"\"'\\{}[]:,-#&*!|> \t\r\n09"[..]);
    vec((any::<Index>(), 0..8_usize, vec(prop_oneof![punctuation, any::<u8>()], 0..3)), 1..4)
}

fn apply_byte_edits(bytes: &[u8], edits: ByteEdits) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for (index, removed_count, inserted_bytes) in edits {
        let start = index.index(bytes.len() + 1);
        bytes.splice(start..bytes.len().min(start + removed_count), inserted_bytes);
    }
    bytes
}
