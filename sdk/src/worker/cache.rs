//! Transcripts between one model call and the next.
//!
//! An entry is used once: the next turn removes it, extends it and stores it under a new key. So
//! the oldest entry is evicted first: a frequency-based policy would retain stale entries.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::transcript::Transcript;

/// Identifies the transcript that ends with the reply to `request`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TranscriptKey {
    pub incarnation: u64,
    pub tenant: String,
    pub run_id: String,
    pub request: String,
}

pub(super) struct TranscriptCache(Mutex<Segments>);

/// A reply without tool calls usually ends its conversation, so those transcripts get less
/// capacity.
struct Segments {
    with_tool_calls: LruSegment,
    without_tool_calls: LruSegment,
}

impl TranscriptCache {
    pub fn new(max_bytes: usize) -> Self {
        let create_segment = |max_bytes| LruSegment { max_bytes, ..LruSegment::default() };
        let small_segment_bytes = max_bytes / 8;
        Self(Mutex::new(Segments {
            with_tool_calls: create_segment(max_bytes - small_segment_bytes),
            without_tool_calls: create_segment(small_segment_bytes),
        }))
    }

    pub fn insert(&self, key: TranscriptKey, transcript: Transcript) {
        let Segments { with_tool_calls, without_tool_calls } = &mut *self.0.lock();
        let is_final_reply =
            transcript.messages.last().is_some_and(|message| message.tool_calls.is_empty());
        if is_final_reply { without_tool_calls } else { with_tool_calls }.insert(key, transcript);
    }

    pub fn take(&self, key: &TranscriptKey) -> Option<Transcript> {
        let Segments { with_tool_calls, without_tool_calls } = &mut *self.0.lock();
        with_tool_calls.take(key).or_else(|| without_tool_calls.take(key))
    }

    /// Returns the seq of the latest request with a cached transcript in the run of `key`.
    pub fn find_latest_seq(&self, key: &TranscriptKey) -> Option<u64> {
        let start_key = TranscriptKey { request: String::new(), ..key.clone() };
        let Segments { with_tool_calls, without_tool_calls } = &*self.0.lock();
        let find_max_seq = |segment: &LruSegment| {
            let entries = segment.entries.range::<TranscriptKey, _>(&start_key..);
            let entries =
                entries.take_while(|(entry_key, _)| entry_key.incarnation == key.incarnation);
            entries.map(|(_, (_, transcript))| transcript.seq).max()
        };
        find_max_seq(with_tool_calls).max(find_max_seq(without_tool_calls))
    }
}

#[derive(Default)]
struct LruSegment {
    entries: BTreeMap<Arc<TranscriptKey>, (u64, Transcript)>,
    keys_by_age: BTreeMap<u64, Arc<TranscriptKey>>,
    insert_count: u64,
    bytes: usize,
    max_bytes: usize,
}

impl LruSegment {
    /// Retains the newest entry even if it alone exceeds `max_bytes`. Otherwise each of its turns
    /// would read the log.
    fn insert(&mut self, key: TranscriptKey, transcript: Transcript) {
        self.take(&key);
        while self.bytes + transcript.bytes > self.max_bytes
            && let Some((_, oldest_key)) = self.keys_by_age.pop_first()
        {
            self.take(&oldest_key);
        }
        let key = Arc::new(key);
        self.insert_count += 1;
        self.bytes += transcript.bytes;
        self.keys_by_age.insert(self.insert_count, key.clone());
        self.entries.insert(key, (self.insert_count, transcript));
    }

    fn take(&mut self, key: &TranscriptKey) -> Option<Transcript> {
        let (age, transcript) = self.entries.remove(key)?;
        self.keys_by_age.remove(&age);
        self.bytes -= transcript.bytes;
        Some(transcript)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oldest_entries_are_evicted() {
        let build_key = |index: u64| TranscriptKey {
            incarnation: index,
            tenant: "t".into(),
            run_id: "r".into(),
            request: "q".into(),
        };
        let cache = TranscriptCache::new(800);
        for index in 0..5 {
            let mut transcript = Transcript::default();
            (transcript.bytes, transcript.seq) = (300, index);
            cache.insert(build_key(index), transcript);
        }
        assert_eq!(cache.find_latest_seq(&build_key(3)), Some(3));
        let cached_indexes: Vec<_> =
            (0..5).filter(|&index| cache.take(&build_key(index)).is_some()).collect();
        assert_eq!(cached_indexes, [3, 4]);
        assert_eq!(cache.0.lock().with_tool_calls.bytes, 0);
    }
}
