//! What formatting needs from each message's descriptor, computed once.

use std::{collections::HashMap, sync::LazyLock};

use prost::encoding::WireType;
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use super::{format_enum_value, get_service, is_json_field, is_timestamp};

static LAYOUTS: LazyLock<HashMap<String, MessageLayout>> = LazyLock::new(|| {
    let messages = get_service().parent_pool().all_messages();
    messages.map(|message| (message.full_name().into(), MessageLayout::new(&message))).collect()
});

pub fn get_layout(message: &MessageDescriptor) -> &'static MessageLayout {
    &LAYOUTS[message.full_name()]
}

pub struct MessageLayout {
    /// In the order of their numbers.
    pub fields: Vec<FieldLayout>,
}

pub struct FieldLayout {
    pub number: u32,
    /// Such as `"run_id":`.
    pub key: String,
    pub cardinality: Cardinality,
    pub kind: FieldKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cardinality {
    /// An absent field has its default value.
    Implicit,
    Optional,
    List,
    Map,
}

pub enum FieldKind {
    String,
    Payload,
    Bytes,
    Bool,
    Signed,
    Unsigned,
    Fixed64,
    Double,
    Enum(Vec<EnumValueLayout>),
    Timestamp,
    /// No message of the protocol contains itself, so each field has its own copy.
    Message(MessageLayout),
}

pub struct EnumValueLayout {
    pub number: i32,
    /// Such as `PRIORITY_HIGH`.
    pub name: String,
    /// Such as `high`.
    pub short_name: String,
}

impl MessageLayout {
    fn new(message: &MessageDescriptor) -> Self {
        let mut fields = Vec::from_iter(message.fields().map(|field| FieldLayout::new(&field)));
        fields.sort_by_key(|field| field.number);
        Self { fields }
    }
}

impl FieldLayout {
    fn new(field: &FieldDescriptor) -> Self {
        let cardinality = if field.is_map() {
            Cardinality::Map
        } else if field.is_list() {
            Cardinality::List
        } else if field.supports_presence() {
            Cardinality::Optional
        } else {
            Cardinality::Implicit
        };
        let key = format!("\"{}\":", field.name());
        Self { number: field.number(), key, cardinality, kind: FieldKind::new(field) }
    }
}

impl FieldKind {
    fn new(field: &FieldDescriptor) -> Self {
        match field.kind() {
            Kind::String if is_json_field(field) => Self::Payload,
            Kind::String => Self::String,
            Kind::Bytes => Self::Bytes,
            Kind::Bool => Self::Bool,
            Kind::Int32 | Kind::Int64 => Self::Signed,
            Kind::Uint32 | Kind::Uint64 => Self::Unsigned,
            Kind::Fixed64 => Self::Fixed64,
            Kind::Double => Self::Double,
            Kind::Enum(descriptor) => {
                Self::Enum(Vec::from_iter(descriptor.values().map(|value| EnumValueLayout {
                    number: value.number(),
                    name: value.name().into(),
                    short_name: format_enum_value(&value),
                })))
            }
            Kind::Message(message) if is_timestamp(&message) => Self::Timestamp,
            Kind::Message(message) => Self::Message(MessageLayout::new(&message)),
            kind => panic!("`FieldKind` has no variant for {kind:?} of {}", field.full_name()),
        }
    }

    pub fn get_wire_type(&self) -> WireType {
        match self {
            Self::Bool | Self::Signed | Self::Unsigned | Self::Enum(_) => WireType::Varint,
            Self::Fixed64 | Self::Double => WireType::SixtyFourBit,
            _ => WireType::LengthDelimited,
        }
    }
}
