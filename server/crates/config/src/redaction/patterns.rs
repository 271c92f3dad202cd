//! Patterns that detect secrets by their format.

use regex::Regex;
use runlog_common::error::{Error, Result};

use crate::text_search::{Spans, find_decoded_spans, replace_spans};

/// In the order in which they are applied. `\b` is ASCII-only, so that a secret is also found in a
/// script that has no spaces.
pub const STANDARD_PATTERNS: [(&str, &str); 6] = [
    ("email", r"[A-Za-z0-9._%+-]+@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}"),
    ("card", r"\b[0-9]{3,}(?:[ -][0-9]{3,})*\b"),
    ("ssn", r"\b[0-8][0-9]{2}-[0-9]{2}-[0-9]{4}\b"),
    (
        "secret",
        r"\b(?:sk-[\w-]{16,}|gh[pousr]_\w{20,}|AKIA[0-9A-Z]{16}|xox[abprs]-[\w-]{10,}|AIza[\w-]{30,})",
    ),
    ("jwt", r"\beyJ[\w-]+\.[\w-]+\.[\w-]+"),
    ("bearer", r"\b(?i:bearer)\s+[\w.~+/-]{16,}=*"),
];

pub struct Pattern {
    regex: Regex,
    /// Matches a whole text that is a placeholder.
    placeholder_regex: Regex,
    placeholder: String,
    /// Selects the secrets within a regex match, which may be a false positive.
    select_secrets: fn(&str) -> Spans,
}

impl Pattern {
    /// `placeholder_pattern` matches existing placeholders, which must not be redacted again.
    pub fn new(name: &str, source: &str, placeholder_pattern: &str) -> Result<Self> {
        let compile_regex =
            |source: &str| Regex::new(source).map_err(|error| Error::invalid(name, error));
        if compile_regex(source)?.is_match("") {
            return Err(Error::invalid(name, "it matches empty text"));
        }
        Ok(Self {
            regex: compile_regex(&format!("{placeholder_pattern}|(?:{source})"))?,
            placeholder_regex: compile_regex(&format!("^{placeholder_pattern}$"))?,
            placeholder: format!("[REDACTED:{name}]"),
            select_secrets: |regex_match| Spans::from_iter(Some(0..regex_match.len())),
        })
    }

    pub fn new_standard(name: &str, source: &str, placeholder_pattern: &str) -> Result<Self> {
        let pattern = Self::new(name, &format!("(?-u){source}"), placeholder_pattern)?;
        Ok(match name {
            "card" => Self { select_secrets: select_cards, ..pattern },
            "ssn" => Self { select_secrets: select_issued_ssn, ..pattern },
            _ => pattern,
        })
    }

    /// `text` with its secrets replaced, if it has any.
    pub fn redact_text(&self, text: &str) -> Option<String> {
        let spans = find_decoded_spans(text, &|text| self.find_spans(text));
        (!spans.is_empty()).then(|| replace_spans(text, &spans, &self.placeholder))
    }

    fn find_spans(&self, text: &str) -> Spans {
        let matches = self.regex.find_iter(text);
        let candidates =
            matches.filter(|regex_match| !self.placeholder_regex.is_match(regex_match.as_str()));
        let secrets = candidates.flat_map(|regex_match| {
            let spans = (self.select_secrets)(regex_match.as_str()).into_iter();
            spans.map(move |span| regex_match.start() + span.start..regex_match.start() + span.end)
        });
        secrets.collect()
    }
}

fn select_issued_ssn(ssn: &str) -> Spans {
    let is_unissued = ssn.split('-').any(|part| ["000", "666", "00", "0000"].contains(&part));
    Spans::from_iter((!is_unissued).then_some(0..ssn.len()))
}

/// Checks every run of consecutive digit groups, since other numbers may be adjacent to a card
/// number.
fn select_cards(number: &str) -> Spans {
    /// 19 digits in 6 groups, and the separator after them.
    const MAX_CARD_BYTES: usize = 25;
    let (bytes, mut spans, mut start) = (number.as_bytes(), Spans::new(), 0);
    let is_group_end = |end: &usize| bytes.get(*end).is_none_or(|byte| !byte.is_ascii_digit());
    while start < bytes.len() {
        let ends = (start + 1..=bytes.len().min(start + MAX_CARD_BYTES)).rev();
        let card_end = ends.filter(is_group_end).find(|end| is_card(&bytes[start..*end]));
        spans.extend(card_end.map(|end| start..end));
        start = card_end.or_else(|| (start..).find(is_group_end)).unwrap_or(bytes.len()) + 1;
    }
    spans
}

fn is_card(groups: &[u8]) -> bool {
    let iter_digits = || groups.iter().filter(|byte| byte.is_ascii_digit()).map(|byte| byte - b'0');
    let to_luhn_value = |(index, digit): (usize, u8)| {
        u32::from(if index % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit })
    };
    // Card numbers start with 2 to 6, which excludes millisecond timestamps.
    (b'2'..=b'6').contains(&groups[0])
        && (13..=19).contains(&iter_digits().count())
        && iter_digits().rev().enumerate().map(to_luhn_value).sum::<u32>() % 10 == 0
}
