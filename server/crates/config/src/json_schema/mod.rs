//! JSON Schema validation whose cost is linear in the size of the instance. Nested `anyOf` and
//! `$ref` can otherwise take exponential time and memory.

mod metered;
pub mod model_output;
#[cfg(test)]
mod tests;

use std::fmt::{self, Write};

use jsonschema::{PatternOptions, ValidationError, Validator};
use metered::{MeteredJson, Node};
use runlog_common::cost::{self, MILLISECOND, Nanos};
use serde_json::Value;

/// The quota of a validation is `BASE_QUOTA`, plus `QUOTA_PER_BYTE` for each byte of the instance.
const BASE_QUOTA: Nanos = 5 * MILLISECOND;
const QUOTA_PER_BYTE: Nanos = 200;
const MAX_QUOTA: Nanos = 1_000 * MILLISECOND;
/// For one match of a pattern with a lookaround or a backreference.
const MAX_BACKTRACKS: usize = 20_000;
const MAX_REPORTED_ERRORS: usize = 5;
const MAX_ERROR_BYTES: usize = 1_000;

pub struct Schema {
    validator: Validator<MeteredJson>,
    has_backtracking: bool,
}

impl Schema {
    pub fn compile(schema: &Value) -> Result<Self, String> {
        let build_options = jsonschema::options_for::<MeteredJson>;
        if let Ok(validator) =
            build_options().with_pattern_options(PatternOptions::regex()).build(schema)
        {
            return Ok(Self { validator, has_backtracking: false });
        }
        let pattern_options = PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS);
        let validator = build_options().with_pattern_options(pattern_options).build(schema);
        Ok(Self {
            validator: validator.map_err(|error| error.to_string())?,
            has_backtracking: true,
        })
    }

    /// Describes the first few schema violations of the JSON `text`. `name` is the root of the
    /// reported paths.
    pub fn find_violation(&self, name: &str, text: &str) -> Option<String> {
        let value = match cost::decode_text(text) {
            Ok(value) => value,
            Err(error) => return Some(format!("{name}: not valid JSON: {error}")),
        };
        let quota = (BASE_QUOTA + text.len() as u64 * QUOTA_PER_BYTE).min(MAX_QUOTA);
        let node = Node::new(&value);
        let run_pass = |operation: &dyn Fn() -> Option<String>| {
            metered::run_metered(quota, self.has_backtracking, operation)
        };
        match metered::run_metered(quota, self.has_backtracking, || self.validator.is_valid(node)) {
            Some(true) => return None,
            Some(false) => {}
            None => return Some(format!("{name}: too complex to validate against the schema")),
        }
        // The library builds all errors, with those of every `anyOf` branch, before it returns one.
        let describe_all = || {
            let errors = self.validator.iter_errors(node).take(MAX_REPORTED_ERRORS);
            Some(Vec::from_iter(errors.map(|error| describe_error(name, &error))).join("; "))
        };
        let describe_first = || Some(describe_error(name, &self.validator.validate(node).err()?));
        let description = run_pass(&describe_all).or_else(|| run_pass(&describe_first)).flatten();
        Some(description.unwrap_or_else(|| format!("{name}: not valid under the schema")))
    }
}

/// A string buffer whose writes fail beyond [`MAX_ERROR_BYTES`].
#[derive(Default)]
struct BoundedText(String);

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let length = text.floor_char_boundary(MAX_ERROR_BYTES - self.0.len());
        self.0.push_str(&text[..length]);
        if length == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Quotes the invalid value only if it is short.
fn describe_error(name: &str, error: &ValidationError) -> String {
    let (path, mut text) = (error.instance_path(), BoundedText::default());
    if write!(text, "{name}{path}: {error}").is_err() {
        text.0.clear();
        _ = write!(text, "{name}{path}: {}", error.masked());
    }
    text.0
}
