//! JSON stored as text, which preserves every digit and escape sequence.

mod normalize;

use std::{
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::value::RawValue;

use crate::limits::{MAX_JSON_DEPTH, MAX_PAYLOAD_BYTES};

/// A valid JSON value on one line, without white space between its tokens. Cheap to clone.
#[derive(Clone, Serialize)]
pub struct Json(
    /// Moving the text out of its box would copy it.
    Arc<Box<RawValue>>,
);

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("invalid JSON: {0}")]
    Invalid(#[from] serde_json::Error),
    #[error("{0} bytes of JSON is over the limit of {MAX_PAYLOAD_BYTES}")]
    TooLarge(usize),
    #[error("JSON nested {0} levels deep is over the limit of {MAX_JSON_DEPTH}")]
    TooDeep(usize),
    #[error("not a JSON object")]
    NotAnObject,
}

impl Json {
    /// Parses untrusted JSON, and enforces `MAX_PAYLOAD_BYTES` and `MAX_JSON_DEPTH`.
    pub fn parse(text: &str) -> Result<Self, JsonError> {
        check_size(text)?;
        Self::from_untrusted(Cow::Borrowed(serde_json::from_str(text)?))
    }

    /// As [`Json::parse`], without a copy of `text` if that is compact.
    pub fn parse_owned(text: String) -> Result<Self, JsonError> {
        check_size(&text)?;
        Self::from_untrusted(Cow::Owned(RawValue::from_string(text)?))
    }

    fn from_untrusted(raw: Cow<RawValue>) -> Result<Self, JsonError> {
        match Self::strip_whitespace(raw)? {
            (_, depth) if depth > MAX_JSON_DEPTH => Err(JsonError::TooDeep(depth)),
            (json, _) => Ok(json),
        }
    }

    /// As [`Json::parse`], but requires an object. Empty `text` is parsed as the empty object.
    pub fn parse_object(text: &str) -> Result<Self, JsonError> {
        let json = if text.is_empty() { Self::empty_object() } else { Self::parse(text)? };
        if json.is_object() { Ok(json) } else { Err(JsonError::NotAnObject) }
    }

    /// Fails only if `value` cannot be represented as JSON, such as a map whose keys are lists.
    pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Self, JsonError> {
        Ok(Self::strip_whitespace(Cow::Owned(serde_json::value::to_raw_value(value)?))?.0)
    }

    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T, serde_json::Error> {
        serde_json::from_str(self.as_str())
    }

    pub fn null() -> Self {
        Self(RawValue::NULL.to_owned().into())
    }

    pub fn empty_object() -> Self {
        serde_json::json!({}).into()
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn is_object(&self) -> bool {
        self.as_str().starts_with('{')
    }

    /// Returns a string value unquoted, and any other value as JSON.
    pub fn to_text(&self) -> String {
        let string = self.as_str().starts_with('"').then(|| self.decode().ok());
        string.flatten().unwrap_or_else(|| self.as_str().to_owned())
    }

    /// Removes the white space between tokens. Also returns the maximum nesting depth.
    fn strip_whitespace(raw: Cow<RawValue>) -> Result<(Self, usize), serde_json::Error> {
        let text = raw.get();
        let (mut output, mut copy_start) = (String::new(), 0);
        let (mut depth, mut max_depth) = (0, 0);
        let mut offset = 0;
        while let Some(byte) = text.as_bytes().get(offset) {
            match byte {
                b'"' => offset = find_closing_quote(text.as_bytes(), offset),
                b'{' | b'[' => {
                    depth += 1;
                    max_depth = max_depth.max(depth);
                }
                b'}' | b']' => depth -= 1,
                b' ' | b'\t' | b'\n' | b'\r' => {
                    output.push_str(&text[copy_start..offset]);
                    copy_start = offset + 1;
                }
                _ => {}
            }
            offset += 1;
        }
        let raw = match copy_start {
            0 => raw.into_owned(),
            _ => RawValue::from_string(output + &text[copy_start..])?,
        };
        Ok((Self(raw.into()), max_depth))
    }
}

fn check_size(text: &str) -> Result<(), JsonError> {
    if text.len() > MAX_PAYLOAD_BYTES { Err(JsonError::TooLarge(text.len())) } else { Ok(()) }
}

/// Returns the offset of the first unescaped quote after the opening quote at `start`.
fn find_closing_quote(json: &[u8], start: usize) -> usize {
    let count_backslashes =
        |offset| json[..offset].iter().rev().take_while(|byte| **byte == b'\\').count();
    let mut quote_offsets = memchr::memchr_iter(b'"', &json[start + 1..])
        .map(|relative_offset| start + 1 + relative_offset);
    quote_offsets.find(|offset| count_backslashes(*offset) % 2 == 0).unwrap_or(json.len())
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self::strip_whitespace(Cow::Owned(raw)).map_err(D::Error::custom)?.0)
    }
}

impl From<serde_json::Value> for Json {
    fn from(value: serde_json::Value) -> Self {
        Self(
            serde_json::value::to_raw_value(&value)
                .expect("serializing a Value is infallible")
                .into(),
        )
    }
}

impl Default for Json {
    fn default() -> Self {
        Self::null()
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Json {}

impl Hash for Json {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::Value;

    use super::*;

    #[test]
    fn parse_preserves_digits_and_escapes() {
        let text = "{ \"n\": 12345678901234567890.10,\r\n \"s\": \"a\\u0000 \\\" b\\\\\" }";
        let expected = r#"{"n":12345678901234567890.10,"s":"a\u0000 \" b\\"}"#;
        assert_eq!(Json::parse(text).unwrap().as_str(), expected);
    }

    #[test]
    fn invalid_input_is_rejected_with_its_cause() {
        let build_nested_arrays = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Json::parse(&build_nested_arrays(MAX_JSON_DEPTH)).is_ok());
        assert!(matches!(
            Json::parse(&build_nested_arrays(100_000)),
            Err(JsonError::TooDeep(100_000))
        ));
        assert!(Json::parse(r#"{"mean":NaN}"#).unwrap_err().to_string().contains("column 9"));
        assert!(matches!(Json::parse_object("[]"), Err(JsonError::NotAnObject)));
    }

    #[test]
    fn last_duplicate_key_is_retained() {
        for (text, expected) in [
            (r#"{"id":"B2","n":1.50,"\u0069d":"A1"}"#, r#"{"n":1.50,"\u0069d":"A1"}"#),
            (r#"[{"a":{"b":1,"b":[]}},{"a":{}}]"#, r#"[{"a":{"b":[]}},{"a":{}}]"#),
        ] {
            assert_eq!(Json::parse(text).unwrap().without_duplicate_keys().as_str(), expected);
        }
        let deep_json: Json =
            serde_json::from_str(&("[".repeat(99_999) + &"]".repeat(99_999))).unwrap();
        assert_eq!(deep_json.without_duplicate_keys(), deep_json);
    }

    #[test]
    fn canonical_text_keeps_every_digit_and_member() {
        let json = r#"{"z":123456789012345678901234,"a":"\u0041","a":4.2e1,"t":true,"s":"\ud800"}"#;
        let expected = r#"{"a":"A","a":42.0,"s":"\ud800","t":true,"z":123456789012345678901234}"#;
        assert_eq!(Json::parse(json).unwrap().to_canonical_text(), expected);
    }

    fn generate_values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<i64>().prop_map(Value::from),
            r#"[ a"\\\n{\]é]{0,8}"#.prop_map(Value::from)
        ];
        leaf.prop_recursive(4, 32, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((".{0,4}", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn pretty_json_parses_to_compact_json(value in generate_values()) {
            let json = Json::parse(&format!("{value:#}")).unwrap();
            prop_assert_eq!(json.as_str(), value.to_string());
        }

        #[test]
        fn normalization_agrees_with_serde_json(value in generate_values()) {
            let mut value = Value::from([value]);
            let json = Json::from(value.clone());
            prop_assert_eq!(&json.without_duplicate_keys(), &json);
            value.sort_all_objects();
            prop_assert_eq!(json.to_canonical_text(), value.to_string());
        }
    }
}
