//! Searches text that may contain JSON escapes, and reports matches as spans of the original.

use std::ops::Range;

/// JSON in a string of JSON is common. Deeper nesting than this is not decoded.
const MAX_ESCAPE_DEPTH: usize = 4;

/// Byte ranges of one text.
pub type Spans = Vec<Range<usize>>;

/// The spans that `find` returns for `text` and for each level of its escapes decoded, sorted and
/// disjoint. So `\b\d+` matches in `"card:\n4242"`, as it does for a model that reads the JSON.
pub fn find_decoded_spans(text: &str, find_spans: &dyn Fn(&str) -> Spans) -> Spans {
    find_spans_to_depth(text, find_spans, MAX_ESCAPE_DEPTH)
}

fn find_spans_to_depth(text: &str, find_spans: &dyn Fn(&str) -> Spans, depth: usize) -> Spans {
    let mut spans = find_spans(text);
    if depth > 0 && text.contains('\\') {
        let decoded_text: String = decode_escapes(text).map(|(_, character)| character).collect();
        if decoded_text.len() < text.len() {
            let decoded_spans = find_spans_to_depth(&decoded_text, find_spans, depth - 1);
            spans.extend(map_to_source(decoded_spans, decode_escapes(text), text.len()));
        }
    }
    merge_spans(spans)
}

/// Each decoded character, with its offset in `text`. An invalid escape is left as it is.
fn decode_escapes(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let rest = &text[offset..];
        let first_character = rest.chars().next()?;
        let escape = (first_character == '\\').then(|| read_escape(rest)).flatten();
        let (character, length) = escape.unwrap_or((first_character, first_character.len_utf8()));
        offset += length;
        Some((offset - length, character))
    })
}

/// The character that the escape at the start of `text` encodes, and the escape's length.
fn read_escape(text: &str) -> Option<(char, usize)> {
    let character = match text.as_bytes().get(1)? {
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        literal @ (b'"' | b'/' | b'\\') => char::from(*literal),
        b'u' => {
            let read_unit = |start: usize| {
                u16::from_str_radix(text.get(start..start + 6)?.strip_prefix("\\u")?, 16).ok()
            };
            let units = [0, 6].into_iter().map_while(read_unit);
            let character = char::decode_utf16(units).next()?.ok()?;
            return Some((character, 6 * character.len_utf16()));
        }
        _ => return None,
    };
    Some((character, 2))
}

/// Converts sorted, disjoint `spans` of a derived text to spans of its source. `characters` yields
/// the derived text, each character with its offset in the source.
pub fn map_to_source(
    spans: Spans,
    mut characters: impl Iterator<Item = (usize, char)>,
    source_length: usize,
) -> Spans {
    if spans.is_empty() {
        return spans;
    }
    let (mut current, mut derived_offset) = (characters.next(), 0);
    let mut map_offset = |offset: usize| {
        while let Some((_, character)) = current.filter(|_| derived_offset < offset) {
            derived_offset += character.len_utf8();
            current = characters.next();
        }
        current.map_or(source_length, |(source_offset, _)| source_offset)
    };
    spans.into_iter().map(|span| map_offset(span.start)..map_offset(span.end)).collect()
}

/// Sorts `spans`, and joins those that overlap.
pub fn merge_spans(mut spans: Spans) -> Spans {
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, previous| {
        let overlaps = next.start < previous.end;
        if overlaps {
            previous.end = previous.end.max(next.end);
        }
        overlaps
    });
    spans
}

/// `text` with each of the sorted, disjoint `spans` replaced.
pub fn replace_spans(text: &str, spans: &[Range<usize>], replacement: &str) -> String {
    let (mut output, mut offset) = (String::with_capacity(text.len()), 0);
    for span in spans {
        output.extend([&text[offset..span.start], replacement]);
        offset = span.end;
    }
    output + &text[offset..]
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn redact_matches(text: &str, needle: &str) -> String {
        let find_spans = |text: &str| {
            text.match_indices(needle).map(|(start, _)| start..start + needle.len()).collect()
        };
        replace_spans(text, &find_decoded_spans(text, &find_spans), "*")
    }

    #[test]
    fn finds_matches_at_each_escape_level() {
        for (text, needle, expected) in [
            (r"x a\nb y", "a\nb", "x * y"),
            (r"x a\\nb y", "a\nb", "x * y"),
            (r"C:\\temp", r"C:\temp", "*"),
            (r"\u0061\ud83d\ude00!", "a😀", "*!"),
            (r"\ud83d \u00é \q a\", "a", r"\ud83d \u00é \q *\"),
        ] {
            assert_eq!(redact_matches(text, needle), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn redacting_json_equals_redacting_its_string(text in "[xyé\n\"\u{1} ]{0,24}") {
            let redacted = redact_matches(&serde_json::json!(text).to_string(), "x\n");
            prop_assert_eq!(redacted, serde_json::json!(text.replace("x\n", "*")).to_string());
        }
    }
}
