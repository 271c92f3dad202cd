//! Decodes a record that a later version has appended fields to, at any depth. `rmp_serde` rejects an
//! array that is longer than its struct.

use rmpv::Value;
use serde::{
    de::{
        DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor,
        value::{Error, MapAccessDeserializer, MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

pub fn decode_ignoring_extra_fields<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, Error> {
    T::deserialize(TolerantDeserializer(
        &rmpv::decode::read_value(&mut bytes).map_err(Error::custom)?,
    ))
}

#[derive(Clone, Copy)]
struct TolerantDeserializer<'a>(&'a Value);

impl IntoDeserializer<'_> for TolerantDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn wrap_entry(
    (key, value): &(Value, Value),
) -> (TolerantDeserializer<'_>, TolerantDeserializer<'_>) {
    (TolerantDeserializer(key), TolerantDeserializer(value))
}

impl<'de> Deserializer<'de> for TolerantDeserializer<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Nil => visitor.visit_unit(),
            Value::Boolean(value) => visitor.visit_bool(*value),
            Value::Integer(value) if let Some(value) = value.as_u64() => visitor.visit_u64(value),
            Value::Integer(value) if let Some(value) = value.as_i64() => visitor.visit_i64(value),
            Value::F32(value) => visitor.visit_f32(*value),
            Value::F64(value) => visitor.visit_f64(*value),
            Value::String(text) if let Some(text) = text.as_str() => visitor.visit_str(text),
            Value::Binary(bytes) => visitor.visit_bytes(bytes),
            // Without `SeqDeserializer::end`, elements that the visitor leaves are no error.
            Value::Array(items) => {
                visitor.visit_seq(SeqDeserializer::new(items.iter().map(TolerantDeserializer)))
            }
            Value::Map(entries) => {
                visitor.visit_map(MapDeserializer::new(entries.iter().map(wrap_entry)))
            }
            _ => Err(Error::custom("a MessagePack value of a type that no record has")),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_nil() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    /// A record is always an array, so its large `visit_map` is not compiled for this deserializer.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        _fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Value::Array(items) = self.0 else {
            return Err(Error::custom(format_args!("expected an array for {name}")));
        };
        visitor.visit_seq(SeqDeserializer::new(items.iter().map(TolerantDeserializer)))
    }

    /// A unit variant is its name, and any other is a map from its name to its fields.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::String(name) if let Some(name) = name.as_str() => {
                visitor.visit_enum(name.into_deserializer())
            }
            Value::Map(entries) => {
                let entries = MapDeserializer::new(entries.iter().map(wrap_entry));
                visitor.visit_enum(MapAccessDeserializer::new(entries))
            }
            _ => Err(Error::custom("expected an enum variant")),
        }
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map identifier ignored_any
    }
}
