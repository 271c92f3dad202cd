use proptest::{collection::vec, prelude::*};
use prost::Message;
use prost_reflect::{DynamicMessage, ReflectMessage, SerializeOptions};
use serde_json::{Value, json};

use super::*;
use crate::v1;

fn parse_named(name: &str, json: &str) -> Result<DynamicMessage, InvalidMessage> {
    parse_message(&find_message(name).unwrap(), json)
}

fn format_dynamic(message: &DynamicMessage) -> String {
    format_message(&message.descriptor(), &message.encode_to_vec()).unwrap()
}

fn round_trip(name: &str, json: &Value) -> Value {
    serde_json::from_str(&format_dynamic(&parse_named(name, &json.to_string()).unwrap())).unwrap()
}

#[test]
fn payload_keeps_its_digits_and_escapes() {
    let payload = r#"{"n":12345678901234567890.10,"s":"\ud800"}"#;
    let message = parse_named("StartRunRequest", &format!(r#"{{"input": {payload} }}"#)).unwrap();
    assert_eq!(message.transcode_to::<v1::StartRunRequest>().unwrap().input, payload);
    assert!(format_dynamic(&message).contains(&format!(r#""input":{payload},"#)));
}

#[test]
fn each_kind_of_field_round_trips() {
    let run = json!({
        "labels": {"a": "1", "value": "not JSON"}, "priority": "high", "paused": true,
        "started_at": "2027-01-02T03:04:05.006Z", "next_seq": 7, "meta": {"k": [1]},
        "budget": {"max_steps": 0, "max_cost": 0.5, "on_exhausted": "pause"},
        "waiting_for": [{"kind": "timer", "name": "", "count": 2}],
    });
    let handled = json!({"stamp": u64::MAX.to_string()});
    let chunk = json!({"chunk": "/+8A"});
    for (name, expected) in [("Run", run), ("Handled", handled), ("ReadPayloadResponse", chunk)] {
        let actual = round_trip(name, &expected);
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&actual[field], value, "{name}.{field}");
        }
    }
}

#[test]
fn every_default_message_round_trips() {
    let messages = get_service().parent_pool().all_messages();
    for descriptor in messages.filter(|message| message.package_name() == "runlog.v1") {
        let json = format_message(&descriptor, &[]).unwrap();
        assert_eq!(format_dynamic(&parse_message(&descriptor, &json).unwrap()), json);
        if descriptor.is_map_entry() {
            assert_eq!(descriptor.map_entry_key_field().kind(), Kind::String);
        }
    }
}

/// Sets a subset of the fields, to values that are derived from `numbers`.
fn build_message(
    descriptor: MessageDescriptor,
    numbers: &mut dyn Iterator<Item = u64>,
) -> DynamicMessage {
    use prost_reflect::{MapKey, Value};
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        for _ in 0..numbers.next().unwrap() % 3 {
            let number = numbers.next().unwrap();
            let text = format!("{number}\"\n\u{0}é😀,");
            let value = match field.kind() {
                Kind::String => Value::String(text.clone()),
                Kind::Bytes => Value::Bytes(text.clone().into()),
                Kind::Bool => Value::Bool(number.is_multiple_of(2)),
                Kind::Double => Value::F64(number as f64 / 1e9),
                Kind::Int32 => Value::I32((number % 1_000_000_000) as i32),
                Kind::Int64 => Value::I64((number >> 32) as i64),
                Kind::Uint32 => Value::U32(number as u32),
                Kind::Enum(_) => Value::EnumNumber((number % 3) as i32),
                Kind::Message(descriptor) => Value::Message(build_message(descriptor, numbers)),
                _ => Value::U64(number),
            };
            match (message.get_field_mut(&field), value) {
                (Value::Map(entries), Value::Message(entry)) => {
                    let value = entry.get_field_by_number(2).unwrap().into_owned();
                    entries.insert(MapKey::String(text), value);
                }
                (Value::List(items), value) => items.push(value),
                (field_value, value) => *field_value = value,
            }
        }
    }
    message
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::with_cases(8)
    })]

    #[test]
    fn every_message_is_formatted_as_by_prost_reflect(numbers in vec(any::<u64>(), 997)) {
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .stringify_64_bit_integers(false)
            .skip_default_fields(false);
        let mut numbers = numbers.into_iter().cycle();
        let messages = get_service().parent_pool().all_messages();
        for descriptor in messages.filter(|message| message.package_name() == "runlog.v1") {
            let message = build_message(descriptor.clone(), &mut numbers);
            let expected = message.serialize_with_options(serde_json::value::Serializer, &options);
            let json = format_protobuf_json(&descriptor, &message.encode_to_vec()).unwrap();
            prop_assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected.unwrap());
        }
    }
}

#[test]
fn fields_and_enum_values_of_a_newer_server_are_tolerated() {
    // `kind` is 9, field 15 is unknown, and `request` follows them.
    let encoded = b"\x18\x09\x7a\x02ab\x0a\x01r";
    let json = format_message(&find_message("Preview").unwrap(), encoded).unwrap();
    assert!(json.starts_with(r#"{"request":"r","attempt":0,"kind":"9","#), "{json}");
}

#[test]
fn malformed_encoding_is_an_error() {
    for (encoded, expected) in [
        (&b"\x0a\x05ab"[..], "past the end"),
        (b"\x0a\x01\xff", "not UTF-8"),
        (b"\x08\x01", "invalid wire type"),
        (b"\x28\xff", "invalid varint"),
    ] {
        let error = format_message(&find_message("Event").unwrap(), encoded).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn null_is_unset_except_for_a_payload_in_a_oneof() {
    let request = parse_named("StartRunRequest", r#"{"input":null,"budget":null}"#).unwrap();
    assert_eq!(request.transcode_to(), Ok(v1::StartRunRequest::default()));
    let call = round_trip("ResolveCallRequest", &json!({"result": null, "no_effect": null}));
    assert_eq!(call, json!({"run_id": "", "call_id": "", "result": null}));
}

#[test]
fn error_names_the_field_and_the_expected_value() {
    for (name, json, expected) in [
        ("GetRunRequest", "[]", "GetRunRequest: not a JSON object"),
        ("GetRunRequest", "{} x", "trailing characters"),
        ("GetRunRequest", r#"{"runId":"a"}"#, r#"unknown field "runId", expected [run_id]"#),
        ("GetRunRequest", r#"{"run_id":"a","run_id":"b"}"#, r#"duplicate field "run_id""#),
        ("GetRunRequest", r#"{"run_id":"\ud800"}"#, ".run_id: expected a Unicode string"),
        (
            "StartRunRequest",
            r#"{"budget":{"max_steps":-1}}"#,
            ".budget.max_steps: expected an unsigned",
        ),
        ("StartRunRequest", r#"{"priority":"urgent"}"#, r#"one of ["unspecified", "high""#),
        (
            "StartRunRequest",
            r#"{"labels":{"a":1}}"#,
            r#".labels["a"]: expected a Unicode string, found 1"#,
        ),
        ("AppendRequest", r#"{"events":[{},3]}"#, "AppendRequest.events[1]: expected an object"),
        ("ListRunsRequest", r#"{"since":"today"}"#, ".since: expected an RFC 3339 time"),
        (
            "ResolveCallRequest",
            r#"{"result":1,"no_effect":true}"#,
            r#"set "result" or "no_effect""#,
        ),
    ] {
        let message = parse_named(name, json).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
