//! Formats an encoded message as JSON. Decoding it to a `DynamicMessage` first would cost more
//! than the RPC that returned it.

use std::fmt::{Display, Write as _};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, check_wire_type, decode_key, decode_varint, skip_field},
};
use prost_reflect::MessageDescriptor;
use prost_types::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

use super::layout::{Cardinality, FieldKind, FieldLayout, MessageLayout, get_layout};

#[derive(Debug, thiserror::Error)]
pub enum MalformedMessage {
    #[error(transparent)]
    Encoding(#[from] DecodeError),
    #[error("a protobuf field extends past the end of its message")]
    Truncated,
    #[error("a protobuf string is not UTF-8: {0}")]
    Text(#[from] std::str::Utf8Error),
}

type Result<T> = std::result::Result<T, MalformedMessage>;

/// The result has every field of the message, except those that have presence and are not set.
pub fn format_message(descriptor: &MessageDescriptor, encoded: &[u8]) -> Result<String> {
    JsonWriter::format(Dialect::Http, descriptor, encoded)
}

/// Like [`format_message`], but as in protobuf's JSON mapping a payload is a string and an enum
/// value has its full name. Every integer is a number.
pub fn format_protobuf_json(descriptor: &MessageDescriptor, encoded: &[u8]) -> Result<String> {
    JsonWriter::format(Dialect::Protobuf, descriptor, encoded)
}

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Http,
    Protobuf,
}

/// One occurrence of a field. Its wire type selects `number` or `bytes`. The default is the value of
/// an absent field.
#[derive(Clone, Copy, Default)]
struct WireValue<'a> {
    field_index: usize,
    number: u64,
    bytes: &'a [u8],
}

fn read_value<'a>(
    field_index: usize,
    wire_type: WireType,
    encoded: &mut &'a [u8],
) -> Result<WireValue<'a>> {
    let mut value = WireValue { field_index, ..WireValue::default() };
    match wire_type {
        WireType::Varint => value.number = decode_varint(encoded)?,
        WireType::SixtyFourBit => {
            let (bytes, rest) = encoded.split_first_chunk().ok_or(MalformedMessage::Truncated)?;
            (value.number, *encoded) = (u64::from_le_bytes(*bytes), rest);
        }
        _ => {
            let length = usize::try_from(decode_varint(encoded)?).unwrap_or(usize::MAX);
            value.bytes = encoded.split_off(..length).ok_or(MalformedMessage::Truncated)?;
        }
    }
    Ok(value)
}

/// Returns the values of the known fields, in the order of `layout.fields`.
fn read_values<'a>(layout: &MessageLayout, mut encoded: &'a [u8]) -> Result<Vec<WireValue<'a>>> {
    let mut values = Vec::with_capacity(layout.fields.len());
    while !encoded.is_empty() {
        let (number, wire_type) = decode_key(&mut encoded)?;
        let Ok(index) = layout.fields.binary_search_by_key(&number, |field| field.number) else {
            skip_field(wire_type, number, &mut encoded, DecodeContext::default())?;
            continue;
        };
        let field = &layout.fields[index];
        let item_type = field.kind.get_wire_type();
        if field.cardinality == Cardinality::List && wire_type != item_type {
            check_wire_type(WireType::LengthDelimited, wire_type)?;
            let mut packed_items = read_value(index, wire_type, &mut encoded)?.bytes;
            while !packed_items.is_empty() {
                values.push(read_value(index, item_type, &mut packed_items)?);
            }
        } else {
            check_wire_type(item_type, wire_type)?;
            values.push(read_value(index, wire_type, &mut encoded)?);
        }
    }
    values.sort_by_key(|value| value.field_index);
    Ok(values)
}

struct JsonWriter {
    dialect: Dialect,
    json: String,
}

impl JsonWriter {
    fn format(dialect: Dialect, descriptor: &MessageDescriptor, encoded: &[u8]) -> Result<String> {
        let mut writer = Self { dialect, json: String::with_capacity(encoded.len() * 3 / 2 + 256) };
        writer.write_message(get_layout(descriptor), encoded)?;
        Ok(writer.json)
    }

    fn write_scalar(&mut self, value: &(impl Serialize + ?Sized)) {
        // `to_writer` would produce bytes, and validating those as UTF-8 costs more than a copy.
        self.json += &serde_json::to_string(value).expect("a scalar is valid JSON");
    }

    /// `text` must need no escapes.
    fn write_quoted(&mut self, text: impl Display) {
        write!(self.json, "\"{text}\"").expect("a write to a `String` cannot fail");
    }

    /// Ends an object or an array, each of whose items is followed by a comma.
    fn write_closing_bracket(&mut self, bracket: char) {
        if self.json.ends_with(',') {
            self.json.pop();
        }
        self.json.push(bracket);
    }

    fn write_message(&mut self, layout: &MessageLayout, encoded: &[u8]) -> Result<()> {
        let values = read_values(layout, encoded)?;
        let mut remaining_values = values.as_slice();
        self.json.push('{');
        for (index, field) in layout.fields.iter().enumerate() {
            let count = remaining_values.iter().take_while(|v| v.field_index == index).count();
            let field_values;
            (field_values, remaining_values) = remaining_values.split_at(count);
            if count > 0 || field.cardinality != Cardinality::Optional {
                self.json += &field.key;
                self.write_field(field, field_values)?;
                self.json.push(',');
            }
        }
        self.write_closing_bracket('}');
        Ok(())
    }

    fn write_field(&mut self, field: &FieldLayout, values: &[WireValue<'_>]) -> Result<()> {
        match (field.cardinality, &field.kind) {
            (Cardinality::Map, FieldKind::Message(entry)) => self.write_map(entry, values),
            (Cardinality::List, kind) => {
                self.json.push('[');
                for value in values {
                    self.write_value(kind, *value)?;
                    self.json.push(',');
                }
                self.write_closing_bracket(']');
                Ok(())
            }
            (_, kind) => self.write_value(kind, values.last().copied().unwrap_or_default()),
        }
    }

    /// An entry's fields are its key, which is a string, and its value.
    fn write_map(&mut self, entry: &MessageLayout, entries: &[WireValue<'_>]) -> Result<()> {
        self.json.push('{');
        for encoded_entry in entries {
            let mut pair = [WireValue::default(); 2];
            for value in read_values(entry, encoded_entry.bytes)? {
                pair[value.field_index] = value;
            }
            self.write_value(&FieldKind::String, pair[0])?;
            self.json.push(':');
            self.write_value(&entry.fields[1].kind, pair[1])?;
            self.json.push(',');
        }
        self.write_closing_bracket('}');
        Ok(())
    }

    fn write_value(&mut self, kind: &FieldKind, value: WireValue<'_>) -> Result<()> {
        let (WireValue { number, bytes, .. }, is_http) = (value, self.dialect == Dialect::Http);
        match kind {
            FieldKind::Payload if is_http => {
                // An empty payload is null. The filter saves the allocation of a parse error.
                let text = Some(str::from_utf8(bytes)?).filter(|text| !text.is_empty());
                let payload = text.and_then(|text| serde_json::from_str::<&RawValue>(text).ok());
                self.json += payload.map_or("null", RawValue::get);
            }
            FieldKind::String | FieldKind::Payload => self.write_scalar(str::from_utf8(bytes)?),
            FieldKind::Bytes => self.write_quoted(BASE64_STANDARD.encode(bytes)),
            FieldKind::Bool => self.write_scalar(&(number != 0)),
            FieldKind::Signed => self.write_scalar(&(number as i64)),
            // These are random, so a JavaScript number cannot represent them.
            FieldKind::Fixed64 if is_http => self.write_quoted(number),
            FieldKind::Unsigned | FieldKind::Fixed64 => self.write_scalar(&number),
            FieldKind::Double => self.write_scalar(&f64::from_bits(number)),
            FieldKind::Enum(values) => {
                match values.iter().find(|value| value.number == number as i32) {
                    Some(value) if is_http => self.write_quoted(&value.short_name),
                    Some(value) => self.write_quoted(&value.name),
                    // A newer server has sent it.
                    None => self.write_quoted(number as i32),
                }
            }
            FieldKind::Timestamp => self.write_quoted(Timestamp::decode(bytes)?),
            FieldKind::Message(layout) => self.write_message(layout, bytes)?,
        }
        Ok(())
    }
}
