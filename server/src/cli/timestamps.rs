//! Conversions of the protocol's timestamps.

use jiff::Timestamp;

pub fn encode_timestamp(time: Timestamp) -> prost_types::Timestamp {
    // Before 1970, `subsec_nanosecond` is negative.
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
        .normalized()
}

pub fn decode_timestamp(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

/// Formats `time` in RFC 3339, with milliseconds.
pub fn format_timestamp(time: Option<prost_types::Timestamp>) -> Option<String> {
    decode_timestamp(time).map(|time| format!("{time:.3}"))
}
