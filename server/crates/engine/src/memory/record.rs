//! A stored memory record, and its tokenization.

use std::collections::BTreeMap;

use jiff::Timestamp;
use runlog_agent::memory_input::{MAX_TEXT_BYTES, parse_time};
use runlog_common::{
    Millis,
    error::{Error, Result},
    names,
};
use runlog_proto::{
    ids,
    memory::{MemoryEntry, MemoryItem, MemoryKind},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use unicode_normalization::UnicodeNormalization;
use unicode_segmentation::UnicodeSegmentation;

const MAX_META_BYTES: usize = 4 << 10;
const MAX_WORD_BYTES: usize = 64;

/// Times are in milliseconds since the Unix epoch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryRecord {
    pub id: String,
    pub text: String,
    kind: MemoryKind,
    meta: Map<String, Value>,
    pub created_at: i64,
    valid_at: Option<i64>,
    invalid_at: Option<i64>,
}

/// Splits `text` into lowercase, NFKC-normalized words. In a script without spaces, each character
/// is a word.
pub fn tokenize_text(text: &str) -> impl Iterator<Item = String> {
    let words = text.unicode_words().flat_map(|word| word.split(['\'', '’']));
    let normalize = |word: &str| word.nfkc().collect::<String>().to_lowercase();
    words.map(move |word| names::truncate_text(&normalize(word), MAX_WORD_BYTES))
}

impl MemoryRecord {
    pub fn new(entry: MemoryEntry, now: Millis) -> Result<Self> {
        let MemoryEntry { text, role, kind, id, time, until, mut meta } = entry;
        meta.extend(role.map(|role| ("role".into(), role.into())));
        let id = id.filter(|id| !id.is_empty()).unwrap_or_else(|| {
            let normalized_text =
                text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
            ids::stable_id("m_", &[&normalized_text], 16)
        });
        let valid_at = time.map(|time| parse_time("time", &time)).transpose()?;
        let invalid_at = until.map(|until| parse_time("until", &until)).transpose()?;
        let created_at = valid_at.unwrap_or(now as i64);
        let record = Self { id, text, kind, meta, created_at, valid_at, invalid_at };
        record.validate().map(|()| record)
    }

    pub fn validate(&self) -> Result<()> {
        names::check_length("text", &self.text, MAX_TEXT_BYTES)?;
        names::check_length("meta", &json!(self.meta).to_string(), MAX_META_BYTES)?;
        Timestamp::from_millisecond(self.created_at)
            .map_err(|error| Error::invalid("created_at", error))?;
        names::check_label("id", &self.id)
    }

    /// The number of words in `text`.
    pub fn count_words(&self) -> usize {
        tokenize_text(&self.text).count()
    }

    /// The BM25 weight of each word, before multiplication by its inverse document frequency.
    pub fn compute_weights(&self) -> BTreeMap<String, f32> {
        const K1: f32 = 1.2;
        const B: f32 = 0.75;
        /// Replaces the average length, so that one write never changes another memory's weights.
        const ASSUMED_AVERAGE_LENGTH: f32 = 16.0;
        let mut weights = BTreeMap::<_, f32>::new();
        tokenize_text(&self.text).for_each(|word| *weights.entry(word).or_default() += 1.0);
        let damping = K1 * (1.0 - B + B * weights.values().sum::<f32>() / ASSUMED_AVERAGE_LENGTH);
        weights.values_mut().for_each(|count| *count = *count * (K1 + 1.0) / (*count + damping));
        weights
    }

    pub fn matches_filters(&self, filters: &Map<String, Value>, as_of: Option<i64>) -> bool {
        let is_valid = |time| {
            self.valid_at.is_none_or(|valid_at| valid_at <= time)
                && self.invalid_at.is_none_or(|invalid_at| time < invalid_at)
        };
        let matches_filter = |(field, expected): (&String, &Value)| match field.as_str() {
            "kind" => json!(self.kind) == *expected,
            _ => self.meta.get(field) == Some(expected),
        };
        as_of.is_none_or(is_valid) && filters.iter().all(matches_filter)
    }

    pub fn into_item(self, score: f64) -> MemoryItem {
        let format_time = |millis| Some(Timestamp::from_millisecond(millis).ok()?.to_string());
        MemoryItem {
            id: self.id,
            text: self.text,
            kind: self.kind,
            score: Some(score),
            created_at: format_time(self.created_at),
            valid_at: self.valid_at.and_then(format_time),
            invalid_at: self.invalid_at.and_then(format_time),
            meta: self.meta,
        }
    }
}
