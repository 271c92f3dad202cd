//! Finds whole phrases in any case, spacing and Unicode normalization form, in linear time.

use aho_corasick::AhoCorasick;
use runlog_common::error::{Error, Result};
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

use crate::text_search::{Spans, map_to_source, merge_spans};

pub struct Denylist(AhoCorasick);

/// The characters of `text` decomposed, case-folded and with each run of white space as one space,
/// each with its offset in `text`.
fn fold_text(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut source, mut follows_space) = (text.char_indices(), false);
    // The rest of a character that folds to several, in reverse order.
    let mut pending_chars = Vec::new();
    std::iter::from_fn(move || {
        while pending_chars.is_empty() {
            let (offset, character) = source.next()?;
            let is_space = character.is_whitespace();
            match (is_space, std::mem::replace(&mut follows_space, is_space)) {
                (true, true) => {}
                (true, false) => return Some((offset, ' ')),
                _ if character.is_ascii() => return Some((offset, character.to_ascii_lowercase())),
                _ => {
                    // Through upper case, so that `ς` and `σ` become equal.
                    let folded_chars = character.to_uppercase().flat_map(char::to_lowercase).nfd();
                    pending_chars.extend(folded_chars.map(|folded_char| (offset, folded_char)));
                    pending_chars.reverse();
                }
            }
        }
        pending_chars.pop()
    })
}

fn fold_to_string(text: &str) -> String {
    fold_text(text).map(|(_, character)| character).collect()
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || is_combining_mark(character)
}

impl Denylist {
    pub fn new(phrases: &[String]) -> Result<Self> {
        if phrases.is_empty() || phrases.iter().any(|phrase| phrase.trim().is_empty()) {
            return Err(Error::invalid("denylist", "it is empty, or has a blank phrase"));
        }
        let automaton =
            AhoCorasick::new(phrases.iter().map(|phrase| fold_to_string(phrase.trim())));
        automaton.map(Self).map_err(|error| Error::invalid("denylist", error))
    }

    pub fn find_spans(&self, text: &str) -> Spans {
        let folded_text = fold_to_string(text);
        let matches =
            self.0.find_overlapping_iter(&folded_text).map(|phrase_match| phrase_match.range());
        let whole_words = matches.filter(|span| {
            !folded_text[..span.start].ends_with(is_word_character)
                && !folded_text[span.end..].starts_with(is_word_character)
        });
        map_to_source(merge_spans(whole_words.collect()), fold_text(text), text.len())
    }
}
