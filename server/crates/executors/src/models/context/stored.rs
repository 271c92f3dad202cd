//! Finds the summary in a run's log that matches a transcript.

use std::sync::Arc;

use futures::TryStreamExt;
use quick_cache::sync::Cache;
use runlog_proto::{
    model::{ContextSummary, Message},
    session::History,
};
use runlog_sdk::{Failure, ModelCall};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{ContextPlan, ContextPolicy};

const SUMMARY_EVENT: &str = "aaa.context.summary";
/// The number of concurrent long conversations to cache. Each entry is a few kilobytes.
const CACHE_CAPACITY: usize = 4096;

/// The summary lookup of each recent request. The next turn inherits it, and need not read the log
/// or hash again.
pub struct SummaryCache(Cache<(u64, String, String), SummaryLookup>);

#[derive(Clone, Default)]
struct SummaryLookup {
    summary: Option<Arc<ContextSummary>>,
    /// The log before this seq has no summary that covers more of the conversation.
    next_seq: u64,
    /// The request's last attempt wrote a summary, which may be in the log by now.
    is_stale: bool,
}

impl Default for SummaryCache {
    fn default() -> Self {
        Self(Cache::new(CACHE_CAPACITY))
    }
}

impl SummaryCache {
    /// Reads the log only if the transcript is too long and the log could have a newer summary.
    pub async fn build_plan(
        &self,
        policy: &ContextPolicy<'_>,
        call: &ModelCall,
    ) -> Result<ContextPlan, Failure> {
        let build_key = |id: &String| (call.incarnation, call.context.run_id.clone(), id.clone());
        let take_previous_lookup =
            || Some(self.0.remove(&build_key(call.previous_request_id.as_ref()?))?.1);
        let cached_lookup = self.0.get(&build_key(&call.request_id)).or_else(take_previous_lookup);
        let is_current = cached_lookup.as_ref().is_some_and(|lookup| !lookup.is_stale);
        let mut lookup = cached_lookup.unwrap_or_default();
        let mut plan = policy.build_plan(lookup.summary.as_deref());
        match plan {
            ContextPlan::Unchanged if !lookup.is_stale => return Ok(plan),
            ContextPlan::Shortened { .. } if is_current => {}
            _ => {
                lookup.refresh_from_log(call).await?;
                plan = policy.build_plan(lookup.summary.as_deref());
            }
        }
        lookup.is_stale = matches!(plan, ContextPlan::Summarize(_));
        self.0.insert(build_key(&call.request_id), lookup);
        Ok(plan)
    }
}

impl SummaryLookup {
    async fn refresh_from_log(&mut self, call: &ModelCall) -> Result<(), Failure> {
        let to_failure = |error: runlog_sdk::Error| {
            Failure::new("LogUnreadable", error.to_string()).retryable().unbilled()
        };
        let run = call.context.client.run(&call.context.run_id);
        let mut events: Vec<_> =
            run.read(self.next_seq, &[SUMMARY_EVENT]).try_collect().await.map_err(to_failure)?;
        self.next_seq = events.last().map_or(self.next_seq, |event| event.seq + 1);
        if let Some(History { session_id, summary_seq: Some(seq), .. }) = &call.request.history {
            let mut session_summaries =
                call.context.client.run(session_id).read(*seq, &["aaa.session.summary"]);
            events.extend(session_summaries.try_next().await.map_err(to_failure)?);
        }
        let stored_summaries =
            events.iter().filter_map(|event| serde_json::from_str(&event.data).ok());
        let covered_count = self.summary.as_ref().map_or(0, |summary| summary.upto);
        let longer_summaries = stored_summaries
            .filter(|summary: &ContextSummary| summary.upto > covered_count)
            .collect();
        if let Some(summary) = find_longest_matching_summary(longer_summaries, &call.messages) {
            self.summary = Some(Arc::new(summary));
        }
        Ok(())
    }
}

pub fn find_longest_matching_summary(
    mut summaries: Vec<ContextSummary>,
    transcript: &[Message],
) -> Option<ContextSummary> {
    summaries.sort_by_key(|summary| summary.upto);
    let mut hasher = PrefixHasher::new(transcript);
    summaries.retain(|summary| {
        summary.upto < transcript.len() && hasher.hash_prefix(summary.upto) == summary.prefix_hash
    });
    summaries.pop()
}

/// Hashes increasingly long prefixes of a transcript, processing each message once.
pub struct PrefixHasher<'a> {
    transcript: &'a [Message],
    hashed_count: usize,
    state: Sha256,
}

impl<'a> PrefixHasher<'a> {
    pub fn new(transcript: &'a [Message]) -> Self {
        Self { transcript, hashed_count: 0, state: Sha256::new_with_prefix("[") }
    }

    /// Returns 32 hex digits of the SHA-256 of the first `message_count` messages, as a JSON array
    /// with sorted keys, no spaces and only ASCII.
    pub fn hash_prefix(&mut self, message_count: usize) -> String {
        for message in &self.transcript[self.hashed_count..message_count] {
            self.state.update(if self.hashed_count > 0 { "," } else { "" });
            self.state.update(to_canonical_json(message));
            self.hashed_count += 1;
        }
        let digest = self.state.clone().chain_update("]").finalize();
        digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

fn to_canonical_json(message: &Message) -> String {
    let mut value = serde_json::to_value(message).unwrap_or_else(|_| json!(format!("{message:?}")));
    value.sort_all_objects();
    let mut ascii = String::new();
    for c in value.to_string().chars() {
        if c.is_ascii() {
            ascii.push(c);
        } else {
            ascii.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    ascii
}
