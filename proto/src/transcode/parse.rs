//! Parses JSON as a message.

use std::{collections::HashMap, fmt};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};
use prost_types::Timestamp;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{format_enum_value, is_json_field, is_timestamp};

const MAX_QUOTED_BYTES: usize = 60;

#[derive(Debug, thiserror::Error)]
#[error("{path}: {cause}")]
pub struct InvalidMessage {
    /// Such as `StartRunRequest.budget.max_cost`.
    path: String,
    cause: String,
}

type Result<T> = std::result::Result<T, InvalidMessage>;

impl InvalidMessage {
    fn new(cause: String) -> Self {
        Self { path: String::new(), cause }
    }

    fn from_mismatch(expected: &str, json: &RawValue) -> Self {
        Self::new(format!("expected {expected}, found {}", truncate_text(json.get())))
    }

    fn prepend_path(mut self, segment: impl fmt::Display) -> Self {
        self.path = format!("{segment}{}", self.path);
        self
    }
}

fn truncate_text(text: &str) -> String {
    let length = text.floor_char_boundary(MAX_QUOTED_BYTES);
    format!("{}{}", &text[..length], if length < text.len() { "..." } else { "" })
}

/// The members of an object in their order, with any duplicates.
struct Members<'a>(Vec<(String, &'a RawValue)>);

struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Members<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut object: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some(member) = object.next_entry()? {
            members.push(member);
        }
        Ok(Members(members))
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor)
    }
}

/// Rejects unknown and duplicate fields. A payload is copied as text, so its nesting is not limited
/// here and uses no stack.
pub fn parse_message(descriptor: &MessageDescriptor, json: &str) -> Result<DynamicMessage> {
    serde_json::from_str(json)
        .map_err(|error| InvalidMessage::new(format!("not a JSON object: {error}")))
        .and_then(|members| build_message(descriptor, members))
        .map_err(|error| error.prepend_path(descriptor.name()))
}

fn build_message(descriptor: &MessageDescriptor, members: Members<'_>) -> Result<DynamicMessage> {
    let mut message = DynamicMessage::new(descriptor.clone());
    let mut field_numbers = Vec::new();
    for (name, json) in members.0 {
        let Some(field) = descriptor.get_field_by_name(&name) else {
            let names = Vec::from_iter(descriptor.fields().map(|field| field.name().to_owned()));
            let (name, names) = (truncate_text(&name), names.join(", "));
            return Err(InvalidMessage::new(format!("unknown field {name:?}, expected [{names}]")));
        };
        if field_numbers.contains(&field.number()) {
            return Err(InvalidMessage::new(format!("duplicate field {name:?}")));
        }
        field_numbers.push(field.number());
        // In a oneof, a payload of null differs from an absent one.
        if json.get() == "null" && !(is_json_field(&field) && field.supports_presence()) {
            continue;
        }
        if let Some(oneof) = field.containing_oneof()
            && let Some(other) = oneof.fields().find(|other| message.has_field(other))
        {
            return Err(InvalidMessage::new(format!(
                "set {:?} or {name:?}, not both",
                other.name()
            )));
        }
        let value = parse_field(&field, json);
        message
            .set_field(&field, value.map_err(|error| error.prepend_path(format_args!(".{name}")))?);
    }
    Ok(message)
}

fn parse_field(field: &FieldDescriptor, json: &RawValue) -> Result<Value> {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            let (value_field, mut entries) = (entry.map_entry_value_field(), HashMap::new());
            for (key, json) in parse_as::<Members>("an object", json)?.0 {
                let value = parse_item(&value_field, json).map_err(|error| {
                    error.prepend_path(format_args!("[{:?}]", truncate_text(&key)))
                })?;
                entries.insert(MapKey::String(key), value);
            }
            Ok(Value::Map(entries))
        }
        _ if field.is_list() => {
            let items = parse_as::<Vec<&RawValue>>("an array", json)?.into_iter().enumerate();
            let values = items.map(|(index, json)| {
                parse_item(field, json)
                    .map_err(|error| error.prepend_path(format_args!("[{index}]")))
            });
            values.collect::<Result<_>>().map(Value::List)
        }
        _ => parse_item(field, json),
    }
}

/// Parses the value of a singular field, or one item of a repeated field.
fn parse_item(field: &FieldDescriptor, json: &RawValue) -> Result<Value> {
    Ok(match field.kind() {
        Kind::String if is_json_field(field) => Value::String(json.get().into()),
        Kind::String => Value::String(parse_as("a Unicode string", json)?),
        Kind::Bool => Value::Bool(parse_as("true or false", json)?),
        Kind::Double => Value::F64(parse_as("a number", json)?),
        Kind::Float => Value::F32(parse_as("a number", json)?),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => {
            Value::I32(parse_as("a 32-bit integer", json)?)
        }
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => {
            Value::I64(parse_as("a 64-bit integer", json)?)
        }
        Kind::Uint32 | Kind::Fixed32 => Value::U32(parse_as("an unsigned 32-bit integer", json)?),
        Kind::Uint64 => Value::U64(parse_as("an unsigned 64-bit integer", json)?),
        Kind::Fixed64 => {
            Value::U64(parse_string("a string of decimal digits", json, |text| text.parse().ok())?)
        }
        Kind::Bytes => {
            let bytes = parse_string("base64", json, |text| BASE64_STANDARD.decode(text).ok())?;
            Value::Bytes(bytes.into())
        }
        Kind::Enum(descriptor) => {
            let names = Vec::from_iter(descriptor.values().map(|value| format_enum_value(&value)));
            let value = parse_string(&format!("one of {names:?}"), json, |text| {
                descriptor.values().find(|value| format_enum_value(value) == text)
            })?;
            Value::EnumNumber(value.number())
        }
        Kind::Message(descriptor) if is_timestamp(&descriptor) => {
            let timestamp: Timestamp =
                parse_string("an RFC 3339 time", json, |text| text.parse().ok())?;
            let mut message = DynamicMessage::new(descriptor);
            message.transcode_from(&timestamp).expect("the descriptor is that of `Timestamp`");
            Value::Message(message)
        }
        Kind::Message(descriptor) => {
            Value::Message(build_message(&descriptor, parse_as("an object", json)?)?)
        }
    })
}

fn parse_as<'a, T: Deserialize<'a>>(expected: &str, json: &'a RawValue) -> Result<T> {
    serde_json::from_str(json.get()).map_err(|_| InvalidMessage::from_mismatch(expected, json))
}

fn parse_string<T>(
    expected: &str,
    json: &RawValue,
    parse_text: impl FnOnce(&str) -> Option<T>,
) -> Result<T> {
    parse_text(&parse_as::<String>(expected, json)?)
        .ok_or_else(|| InvalidMessage::from_mismatch(expected, json))
}
