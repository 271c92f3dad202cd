//! Rewrites JSON into forms that every parser interprets identically.

use std::{borrow::Cow, collections::HashSet};

use serde_json::value::RawValue;

use super::{Json, find_closing_quote};
use crate::limits::MAX_JSON_DEPTH;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    UniqueKeys,
    Canonical,
}

/// Reads compact, valid JSON in one pass.
struct Rewriter<'a> {
    rest: &'a str,
    form: Form,
}

impl Json {
    /// Keeps only the last of an object's members with duplicate keys, at any depth, because
    /// parsers disagree on which one takes precedence. All other digits and escapes are preserved.
    pub fn without_duplicate_keys(&self) -> Self {
        let text = Rewriter::rewrite(self, Form::UniqueKeys);
        if text.len() == self.as_str().len() {
            return self.clone();
        }
        Self(RawValue::from_string(text).expect("removing members leaves valid JSON").into())
    }

    /// A string's text, or else JSON with sorted keys and only the escapes that it needs. No digit
    /// and no duplicate key is dropped.
    pub fn to_canonical_text(&self) -> String {
        match self.as_str().starts_with('"') {
            true => self.to_text(),
            false => Rewriter::rewrite(self, Form::Canonical),
        }
    }
}

/// Decodes a string token. A token with an unpaired surrogate keeps its escapes.
fn decode_string(token: &str) -> Cow<'_, str> {
    let decoded_text = token.contains('\\').then(|| serde_json::from_str(token).ok()).flatten();
    decoded_text.map_or(Cow::Borrowed(&token[1..token.len() - 1]), Cow::Owned)
}

impl<'a> Rewriter<'a> {
    fn rewrite(json: &'a Json, form: Form) -> String {
        let mut output = String::with_capacity(json.as_str().len());
        Self { rest: json.as_str(), form }.write_value(0, &mut output);
        output
    }

    fn take_bytes(&mut self, length: usize) -> &'a str {
        let prefix;
        (prefix, self.rest) = self.rest.split_at(length);
        prefix
    }

    fn take_string(&mut self) -> &'a str {
        self.take_bytes(find_closing_quote(self.rest.as_bytes(), 0) + 1)
    }

    /// Skips the separator before the next element. False at the end of the array or object.
    fn advance_to_element(&mut self) -> bool {
        self.rest = self.rest.strip_prefix(',').unwrap_or(self.rest);
        let is_end = self.rest.starts_with([']', '}']);
        self.take_bytes(is_end.into());
        !is_end
    }

    fn write_value(&mut self, depth: usize, output: &mut String) {
        match self.rest.as_bytes()[0] {
            // `Json::parse` rejects this depth. The recursion must also be bounded for JSON from
            // other sources.
            b'[' | b'{' if depth > MAX_JSON_DEPTH => {
                let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
                let value: &RawValue =
                    values.next().and_then(Result::ok).expect("the input is valid JSON");
                output.push_str(self.take_bytes(value.get().len()));
            }
            b'[' => {
                output.push_str(self.take_bytes(1));
                let start = output.len();
                while self.advance_to_element() {
                    output.extend((output.len() > start).then_some(','));
                    self.write_value(depth + 1, output);
                }
                output.push(']');
            }
            b'{' => self.write_object(depth, output),
            b'"' => {
                let token = self.take_string();
                self.write_scalar(token, token.contains('\\'), output);
            }
            first_byte => {
                let token =
                    self.take_bytes(self.rest.find([',', ']', '}']).unwrap_or(self.rest.len()));
                self.write_scalar(
                    token,
                    !first_byte.is_ascii_alphabetic() && token.contains(['e', 'E']),
                    output,
                );
            }
        }
    }

    /// `is_encoded` is true if `token` has an escape or an exponent.
    fn write_scalar(&self, token: &str, is_encoded: bool, output: &mut String) {
        let is_rewritten = is_encoded && self.form == Form::Canonical;
        match is_rewritten.then(|| serde_json::from_str::<serde_json::Value>(token)) {
            Some(Ok(value)) => output.push_str(&value.to_string()),
            _ => output.push_str(token),
        }
    }

    fn write_object(&mut self, depth: usize, output: &mut String) {
        output.push_str(self.take_bytes(1));
        let (start, mut members) = (output.len(), Vec::new());
        while self.advance_to_element() {
            let (member_start, key) = (output.len() - start, self.take_string());
            self.write_scalar(key, key.contains('\\'), output);
            output.push_str(self.take_bytes(1));
            self.write_value(depth + 1, output);
            members.push((decode_string(key), member_start..output.len() - start));
        }
        if self.form == Form::Canonical {
            members.sort_by(|a, b| a.0.cmp(&b.0));
        } else if members.len() > 1 {
            let mut later_keys = HashSet::with_capacity(members.len());
            members.reverse();
            members.retain(|(key, _)| later_keys.insert(key.clone()));
            members.reverse();
        }
        let members_text = output.split_off(start);
        for (index, (_, range)) in members.into_iter().enumerate() {
            output.extend((index > 0).then_some(','));
            output.push_str(&members_text[range]);
        }
        output.push('}');
    }
}
