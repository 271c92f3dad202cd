//! Converts between protobuf's JSON mapping and its binary encoding.

use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, MethodDescriptor};
use runlog_proto::transcode::{find_message, find_method, format_protobuf_json};
use tonic::Status;

use crate::{Error, Result};

/// Returns the descriptor of the RPC `name`, such as `GetRun`.
pub fn get_method(name: &str) -> Result<MethodDescriptor> {
    find_method(name).ok_or_else(|| Error::invalid_argument(format!("there is no RPC {name:?}")))
}

pub fn encode_message(descriptor: MessageDescriptor, json: &str) -> Result<Vec<u8>> {
    let name = descriptor.name().to_owned();
    let mut deserializer = serde_json::Deserializer::from_str(json);
    let message = DynamicMessage::deserialize(descriptor, &mut deserializer)
        .map_err(|error| Status::invalid_argument(format!("invalid {name}: {error}")))?;
    Ok(message.encode_to_vec())
}

pub fn decode_message(descriptor: MessageDescriptor, encoded: &[u8]) -> Result<String> {
    format_protobuf_json(&descriptor, encoded)
        .map_err(|error| Status::internal(error.to_string()).into())
}

/// Parses `json` as the message `runlog.v1.<name>`, whose generated type is `T`.
pub(super) fn parse_message<T: Message + Default>(name: &str, json: &str) -> Result<T> {
    let encoded = encode_message(find_message(name).expect("the message is built in"), json)?;
    Ok(T::decode(encoded.as_slice()).expect("`T` is the type of the message"))
}
