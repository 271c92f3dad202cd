//! Stored records, lease tokens and the lines of an export.

use std::{collections::BTreeMap, io::BufReader};

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
};
use runlog_common::codec::{decode, encode};
use runlog_engine::cloud_event::{CloudEvent, read_lines};
use runlog_kernel::state::{
    call::{CallKey, LeaseToken},
    keys::RunKey,
    run_record::RunRecord,
};
use runlog_proto::v1;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{apply_byte_edits, build_config, generate_byte_edits};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Item {
    name: String,
    amount: Option<i64>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    items: BTreeMap<u32, Item>,
}

fn generate_event() -> impl Strategy<Value = v1::Event> {
    let texts = prop::array::uniform4("(?s).{0,6}");
    (texts, any::<u64>(), 0..4_000_000_000_i64, 0..1_000_000_000_i32).prop_map(
        |([id, r#type, causation_id, text], seq, seconds, nanos)| v1::Event {
            id,
            r#type,
            causation_id,
            seq,
            time: Some(prost_types::Timestamp { seconds, nanos }),
            data: json!({"text": text}).to_string(),
            run_id: "run".into(),
            tenant: "acme".into(),
            source: "client".into(),
            ..Default::default()
        },
    )
}

fn format_lines(events: &[v1::Event]) -> String {
    let mut text = String::new();
    events.iter().for_each(|event| CloudEvent::from_event(event).unwrap().write_line(&mut text));
    text
}

fn parse_lines(bytes: &[u8], chunk_bytes: usize) -> Result<Vec<v1::Event>, String> {
    let lines = read_lines(BufReader::with_capacity(chunk_bytes, bytes));
    lines.map(|line| line.map(|line| line.event).map_err(|error| error.to_string())).collect()
}

proptest! {
    #![proptest_config(build_config(128))]

    #[test]
    fn appended_fields_are_ignored_at_any_depth(
        items in btree_map(any::<u32>(), any::<(String, Option<i64>, Vec<u16>)>(), 0..3),
        extra_field: (f64, Option<String>),
    ) {
        let bytes = encode(&(&items, extra_field));
        let items = items.into_iter().map(|(key, (name, amount, _))| (key, Item { name, amount }));
        prop_assert_eq!(decode::<Record>(&bytes).unwrap(), Record { items: items.collect() });
    }

    #[test]
    fn damaged_record_is_rejected_or_can_be_stored_again(edits in generate_byte_edits()) {
        let bytes = apply_byte_edits(&encode(&RunRecord::default()), edits);
        if let Ok(record) = decode::<RunRecord>(&bytes) {
            let bytes = encode(&record);
            prop_assert_eq!(encode(&decode::<RunRecord>(&bytes).unwrap()), bytes);
        }
    }

    #[test]
    fn damaged_lease_token_is_rejected_or_round_trips(
        (id, incarnation, seq, secret) in any::<(String, u64, u64, u64)>(),
        edits in generate_byte_edits(),
    ) {
        let (run, call) = (RunKey::new("acme", id), CallKey::Request(seq));
        let token = LeaseToken { run, incarnation, tree_hash: 1, call, secret };
        prop_assert_eq!(&LeaseToken::parse(&token.to_text()).unwrap(), &token);
        let bytes = apply_byte_edits(token.to_text().as_bytes(), edits);
        if let Ok(token) = LeaseToken::parse(&String::from_utf8_lossy(&bytes)) {
            prop_assert_eq!(LeaseToken::parse(&token.to_text()).unwrap(), token);
        }
    }

    #[test]
    fn events_round_trip_with_any_line_ending_and_chunk_size(
        events in vec(generate_event(), 0..4),
        separator in prop::sample::select(&["\n", "\r\n", " \n\n", "\n\u{feff}"][..]),
        chunk_bytes in 1..400_usize,
    ) {
        let text = format_lines(&events).replace('\n', separator);
        prop_assert_eq!(parse_lines(text.as_bytes(), chunk_bytes), Ok(events));
    }

    #[test]
    fn damaged_line_has_the_same_result_at_any_chunk_size(
        events in vec(generate_event(), 1..3),
        edits in generate_byte_edits(),
        chunk_bytes in 1..400_usize,
    ) {
        let bytes = apply_byte_edits(format_lines(&events).as_bytes(), edits);
        let result = parse_lines(&bytes, chunk_bytes);
        prop_assert!(result.as_ref().err().is_none_or(|message| message.starts_with("line ")));
        prop_assert_eq!(result, parse_lines(&bytes, 1 << 16));
    }
}
