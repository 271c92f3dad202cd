//! Removes secrets from text and JSON. Redaction is deterministic, so a retried request is still
//! detected as a duplicate.

mod config;
mod patterns;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

pub use config::RedactionConfig;
use indexmap::IndexMap;
use patterns::{Pattern, STANDARD_PATTERNS};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::Json;
use serde_json::value::RawValue;

use crate::attachment_text;

/// Every placeholder begins with one of these.
pub const PLACEHOLDER_PREFIXES: [&str; 2] = ["[REDACTED]", "[REDACTED:"];
/// The maximum number of levels of JSON embedded in JSON strings that are parsed.
const MAX_EMBEDDING_DEPTH: usize = 3;
/// Counter keys in the engine's payloads, in addition to any key that ends in `_tokens`. Their
/// values must remain numbers even if a configured pattern matches their digits.
const COUNTER_KEYS: [&str; 8] =
    ["covered", "delay_ms", "deleted", "k", "size", "turn", "upto", "web_search_requests"];
/// A longer number could be a card number, whatever its key.
const MAX_COUNTER_DIGITS: usize = 12;
const REDACTED_JSON: &str = r#""[REDACTED]""#;
const SECRET_KEYS: &str = "password passwd secret clientsecret apikey xapikey accesstoken \
    refreshtoken idtoken authtoken token authorization proxyauthorization cookie setcookie \
    privatekey sessionid otp pin";

pub struct Redactor {
    keys: HashSet<String>,
    patterns: Vec<Pattern>,
}

type Fields<'a> = IndexMap<String, &'a RawValue>;

fn normalize_key(key: &str) -> String {
    key.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn quote_json(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn is_schema(value: &RawValue) -> bool {
    let keywords = ["type", "$ref", "enum", "anyOf", "oneOf", "allOf"];
    let fields = serde_json::from_str::<Fields>(value.get());
    fields.is_ok_and(|fields| keywords.iter().any(|keyword| fields.contains_key(*keyword)))
}

impl Redactor {
    pub fn new(config: &RedactionConfig) -> Result<Self> {
        let disabled_names: Vec<_> = config.except.iter().map(|name| normalize_key(name)).collect();
        let list_standard_names =
            || SECRET_KEYS.split(' ').chain(STANDARD_PATTERNS.map(|(name, _)| name));
        if let Some(name) = disabled_names
            .iter()
            .find(|name| list_standard_names().all(|standard_name| standard_name != *name))
        {
            let hint = names::format_suggestion(name, list_standard_names());
            let cause = format!("{name:?} is not a standard key or pattern{hint}");
            return Err(Error::invalid("except", cause));
        }
        let is_enabled =
            |name: &str| disabled_names.iter().all(|disabled_name| disabled_name != name);
        let names = STANDARD_PATTERNS
            .iter()
            .map(|(name, _)| *name)
            .chain(config.patterns.keys().map(String::as_str));
        let placeholder_pattern = format!(
            r"\[REDACTED(?::(?:{}))?\]",
            Vec::from_iter(names.map(regex::escape)).join("|")
        );
        let patterns = STANDARD_PATTERNS.iter().filter(|(name, _)| is_enabled(name));
        let patterns = patterns
            .map(|(name, source)| Pattern::new_standard(name, source, &placeholder_pattern));
        let custom_patterns = config
            .patterns
            .iter()
            .map(|(name, source)| Pattern::new(name, source, &placeholder_pattern));
        let keys = SECRET_KEYS.split(' ').filter(|key| is_enabled(key));
        Ok(Self {
            keys: keys.chain(config.keys.iter().map(String::as_str)).map(normalize_key).collect(),
            patterns: patterns.chain(custom_patterns).collect::<Result<_>>()?,
        })
    }

    pub fn redact_text(&self, text: &mut String) {
        self.redact_string(text, 0);
    }

    /// `embedding_depth` is the number of JSON strings that enclose `text`.
    fn redact_string(&self, text: &mut String, embedding_depth: usize) {
        // A tool often returns JSON as a string, and its keys mark secrets there too.
        if embedding_depth < MAX_EMBEDDING_DEPTH
            && text.trim_start().starts_with(['{', '[', '"'])
            && let Ok(json) = Json::parse(text)
        {
            let mut writer = JsonWriter::new(self, embedding_depth + 1);
            writer.write_value(json.as_str(), "", &[]);
            if writer.has_redacted {
                *text = writer.output;
            }
        }
        for pattern in &self.patterns {
            if let Some(redacted_text) = pattern.redact_text(text) {
                *text = redacted_text;
            }
        }
    }

    /// Redacts `json`, except for the top-level fields in `exempt_keys`. Unredacted numbers keep
    /// their full precision.
    pub fn redact_json(&self, json: &Json, exempt_keys: &[&str]) -> String {
        let mut writer = JsonWriter::new(self, 0);
        writer.write_value(json.as_str(), "", exempt_keys);
        writer.output
    }
}

/// Writes the redacted form of one JSON value.
struct JsonWriter<'a> {
    redactor: &'a Redactor,
    embedding_depth: usize,
    output: String,
    has_redacted: bool,
}

impl<'a> JsonWriter<'a> {
    fn new(redactor: &'a Redactor, embedding_depth: usize) -> Self {
        Self { redactor, embedding_depth, output: String::new(), has_redacted: false }
    }

    /// The redacted form of `text`, if that differs.
    fn redact_text(&mut self, text: &str) -> Option<String> {
        let mut redacted_text = text.to_owned();
        self.redactor.redact_string(&mut redacted_text, self.embedding_depth);
        self.has_redacted |= redacted_text != text;
        (redacted_text != text).then_some(redacted_text)
    }

    fn write_placeholder(&mut self, json: &str) {
        self.has_redacted |= json != REDACTED_JSON;
        self.output += REDACTED_JSON;
    }

    /// Writes `json`, the value of `parent_key`. A value that cannot be parsed, such as a string
    /// with an unpaired surrogate, cannot be checked and is redacted.
    fn write_value(&mut self, json: &str, parent_key: &str, exempt_keys: &[&str]) {
        let result = match json.as_bytes().first() {
            Some(b'{') => serde_json::from_str(json)
                .map(|fields| self.write_object(&fields, parent_key, exempt_keys)),
            Some(b'[') => serde_json::from_str(json).map(|items: Vec<&RawValue>| {
                self.output.push('[');
                for (index, item) in items.iter().enumerate() {
                    self.output.extend((index > 0).then_some(','));
                    self.write_value(item.get(), "", &[]);
                }
                self.output.push(']');
            }),
            Some(b'"') => serde_json::from_str(json).map(|text: String| {
                let text = self.redact_text(&text).unwrap_or(text);
                self.output += &quote_json(&text);
            }),
            _ => return self.write_number_or_literal(json, parent_key),
        };
        if result.is_err() {
            self.write_placeholder(json);
        }
    }

    fn write_number_or_literal(&mut self, json: &str, parent_key: &str) {
        let is_counter = json.len() <= MAX_COUNTER_DIGITS
            && (parent_key.ends_with("_tokens") || COUNTER_KEYS.contains(&parent_key));
        // The digits of a fraction, such as a score, often pass the Luhn check by chance.
        let digits = match json.parse::<f64>() {
            _ if is_counter => None,
            Ok(_) if !json.contains(['.', 'e', 'E']) => Some(json.to_owned()),
            Ok(number) if number.fract() == 0.0 => Some(number.to_string()),
            _ => None,
        };
        match digits.and_then(|digits| self.redact_text(&digits)) {
            Some(redacted_text) => self.output += &quote_json(&redacted_text),
            None => self.output += json,
        }
    }

    fn write_object(&mut self, fields: &Fields, parent_key: &str, exempt_keys: &[&str]) {
        let media_type = fields.get("media_type").filter(|_| fields.contains_key("type"));
        let start = self.output.len();
        self.output.push('{');
        for (index, (key, value)) in fields.iter().enumerate() {
            // The index suffix keeps redacted keys unique.
            let name = self.redact_text(key).map(|name| format!("{name}#{index}"));
            let name = quote_json(name.as_ref().unwrap_or(key));
            self.output.extend([if index > 0 { "," } else { "" }, &name, ":"]);
            let is_secret = self.redactor.keys.contains(&normalize_key(key))
                && !["null", "true", "false"].contains(&value.get())
                && !(parent_key == "properties" && is_schema(value));
            if exempt_keys.contains(&key.as_str()) {
                self.output += value.get();
            } else if let Some(media_type) =
                media_type.filter(|_| key == "data" && is_base64(value))
            {
                self.write_attachment(media_type, value);
            } else if is_secret {
                self.write_placeholder(value.get());
            } else {
                self.write_value(value.get(), key, &[]);
            }
        }
        self.output.push('}');
        // A provider rejects its opaque reasoning data if it has been modified.
        if parent_key == "opaque"
            && fields.contains_key("provider")
            && self.output[start..].contains("[REDACTED")
        {
            self.output.replace_range(start.., "null");
        }
    }

    /// Redacts a text attachment. The base64 of any other attachment is copied unchanged.
    fn write_attachment(&mut self, media_type: &RawValue, data: &RawValue) {
        let [media_type, base64] = [media_type, data]
            .map(|json| serde_json::from_str::<String>(json.get()).unwrap_or_default());
        let text = attachment_text::decode_text(&media_type, &base64);
        match text.and_then(|text| self.redact_text(&text)) {
            Some(redacted_text) => {
                self.output += &quote_json(&attachment_text::encode_text(&redacted_text))
            }
            None => self.output += data.get(),
        }
    }
}

fn is_base64(value: &RawValue) -> bool {
    value.get().starts_with('"')
        && value
            .get()
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || br#"+/=\""#.contains(&byte))
}
