//! YAML parsing. All YAML is parsed through this module.

pub mod checked;
mod nulls;

use std::borrow::Cow;

pub use nulls::check_nulls;
use serde::de::DeserializeOwned;
use serde_path_to_error::{Segment, Track};
use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter};

/// Reads one document. An error names its key, line and column. Only `true` and `false` are booleans,
/// and the parser's default budget bounds nesting and the expansion of aliases.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    // A snippet could expose a secret on an adjacent line.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let mut track = Track::new();
    let result = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        T::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
    });
    result.map_err(|error| {
        let message =
            error.render_with_formatter(&YamlMessageFormatter) + &describe_no_break_space(text);
        match track.path() {
            path if path.iter().all(|part| matches!(part, Segment::Unknown)) => message,
            // `?` stands for a key that could not be parsed.
            path => {
                format!("{}: {message}", path.to_string().trim_end_matches(".?").escape_debug())
            }
        }
    })
}

/// Text that is copied from a web page may have one as its indentation, or after a key's colon.
fn describe_no_break_space(text: &str) -> String {
    let is_affected =
        |line: &str| line.trim_start_matches(' ').starts_with('\u{a0}') || line.contains(":\u{a0}");
    text.lines().position(is_affected).map_or_else(String::new, |index| {
        format!(" (line {} has a no-break space, which YAML does not treat as a space)", index + 1)
    })
}

/// Describes expected types in YAML terms, instead of Rust's.
struct YamlMessageFormatter;

impl MessageFormatter for YamlMessageFormatter {
    fn format_message<'a>(&self, error: &'a Error) -> Cow<'a, str> {
        Cow::Borrowed(match error {
            Error::Unexpected { expected: "sequence start", .. } => "expected a list, as in [a, b]",
            Error::Unexpected { expected: "mapping start", .. } => "expected keys and values",
            Error::InvalidScalar { ty: "floating point", .. } => "expected a plain number",
            Error::InvalidScalar { ty, .. } if ty.starts_with('u') => {
                "expected a plain whole number, 0 or more"
            }
            _ => return UserMessageFormatter.format_message(error),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn bom_and_crlf_are_ignored() {
        let unix_text = "a: 1\n\nb: |\n  x\n  y\n";
        let windows_text = format!("\u{feff}{}", unix_text.replace('\n', "\r\n"));
        assert_eq!(parse::<Value>(&windows_text), Ok(json!({"a": 1, "b": "x\ny\n"})));
    }

    #[test]
    fn only_true_and_false_are_booleans() {
        assert_eq!(parse("[yes, no, on, y, true]"), Ok(json!(["yes", "no", "on", "y", true])));
    }

    #[test]
    fn error_reports_line_and_column() {
        let error = parse::<Value>("a: 1\nb: 2\na: 3\n").unwrap_err();
        assert!(error.contains("line 3, column 1"), "{error}");
    }

    #[test]
    fn error_reports_key_and_expected_type() {
        type Lists = std::collections::BTreeMap<String, Vec<u32>>;
        for (text, expected) in [
            ("a: 1", "a: expected a list"),
            ("a: [1, 5s]", "a[1]: expected a plain whole number"),
            ("a: []\n---\nb: []", "only single YAML document"),
        ] {
            let error = parse::<Lists>(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn error_names_a_no_break_space() {
        let error = parse::<Value>("a:\n  b: 1\n  c:\u{a0}2\n  d: 3\n").unwrap_err();
        assert!(!error.contains('?') && error.contains("line 3 has a no-break space"), "{error}");
    }

    #[test]
    fn aliases_and_nesting_are_bounded() {
        let format_level =
            |depth| format!("l{depth}: &l{depth} [{}]\n", format!("*l{}, ", depth - 1).repeat(9));
        let nested_aliases: String = (1..12).map(format_level).collect();
        assert!(parse::<Value>(&format!("l0: &l0 x\n{nested_aliases}")).is_err());
        assert!(parse::<Value>(&["[".repeat(10_000), "]".repeat(10_000)].concat()).is_err());
    }
}
