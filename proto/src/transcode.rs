//! Converts the protocol's messages to and from the JSON of the HTTP API, by their descriptors.
//!
//! It differs from protobuf's JSON mapping in three ways. A payload is a JSON value, whose text is
//! preserved. Only a `fixed64` is a string. An enum value is in lower case, without its prefix.

mod format;
mod layout;
mod parse;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub use format::{MalformedMessage, format_message, format_protobuf_json};
pub use parse::{InvalidMessage, parse_message};
use prost_reflect::{
    DescriptorPool, EnumValueDescriptor, FieldDescriptor, Kind, MessageDescriptor,
    MethodDescriptor, ServiceDescriptor,
};

/// The names of the `string` fields that contain JSON text, one a line. The generators of the
/// Python and TypeScript clients read the same file.
static JSON_FIELD_NAMES: LazyLock<Vec<&str>> =
    LazyLock::new(|| include_str!("../json_fields.txt").lines().collect());

static SERVICE: LazyLock<ServiceDescriptor> = LazyLock::new(|| {
    let pool = DescriptorPool::decode(crate::FILE_DESCRIPTOR_SET).ok();
    pool.and_then(|pool| pool.get_service_by_name("runlog.v1.Engine"))
        .expect("the descriptors are built in")
});

pub fn get_service() -> &'static ServiceDescriptor {
    &SERVICE
}

/// Finds an RPC by its name, such as `StartRun`.
pub fn find_method(name: &str) -> Option<MethodDescriptor> {
    SERVICE.methods().find(|method| method.name() == name)
}

/// Finds a message of `runlog.v1` by its name, such as `Event`.
pub fn find_message(name: &str) -> Option<MessageDescriptor> {
    SERVICE.parent_pool().get_message_by_name(&format!("runlog.v1.{name}"))
}

/// Whether `field` is a payload: JSON text in protobuf, and a JSON value in JSON.
pub fn is_json_field(field: &FieldDescriptor) -> bool {
    matches!(field.kind(), Kind::String)
        && JSON_FIELD_NAMES.contains(&field.name())
        && !field.parent_message().is_map_entry()
}

pub fn is_timestamp(message: &MessageDescriptor) -> bool {
    message.full_name() == "google.protobuf.Timestamp"
}

/// Formats `PRIORITY_HIGH` as `high`.
pub fn format_enum_value(value: &EnumValueDescriptor) -> String {
    let default_value = value.parent_enum().default_value();
    let prefix = default_value.name().strip_suffix("UNSPECIFIED").unwrap_or_default();
    value.name().strip_prefix(prefix).unwrap_or(value.name()).to_ascii_lowercase()
}
