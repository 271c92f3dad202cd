//! Top-k search. Each word's postings are read by descending weight, until no unread memory could
//! enter the top k.

use std::collections::{BTreeSet, HashSet};

use runlog_agent::memory_input::{MAX_RECALL_COUNT, MAX_TEXT_BYTES, check_filters, parse_time};
use runlog_common::{bounds::check_count, error::Result, kv::KeyRange, names};
use runlog_kernel::state::TransactionBuffer;
use runlog_proto::memory::{DEFAULT_RECALLED, MemoryItem, MemoryRequested};

use super::{
    index::Scope,
    record::{MemoryRecord, tokenize_text},
};
use crate::db::Db;

/// Only this many of a query's rarest words are used.
const MAX_QUERY_TERMS: usize = 32;
const INITIAL_PAGE_SIZE: usize = 8;
const MAX_PAGE_SIZE: usize = 256;
/// A query of only common words could read everything to resolve near ties. The search stops once
/// it has `k` items and has examined this many memories.
const MAX_EXAMINED_RECORDS: usize = 2_000;

/// A word of the query.
struct Term {
    word: String,
    idf: f64,
    unread_range: KeyRange,
    /// An upper bound on this term's score for any memory in `unread_range`.
    max_score: f64,
    page_size: usize,
}

pub async fn search_memories(
    db: &Db,
    scope: &Scope,
    request: &MemoryRequested,
) -> Result<Vec<MemoryItem>> {
    let k = request.k.unwrap_or(DEFAULT_RECALLED);
    check_count("k", k, MAX_RECALL_COUNT)?;
    check_filters("filters", &request.filters)?;
    let as_of = request.as_of.as_deref().map(|time| parse_time("as_of", time)).transpose()?;
    let query = names::truncate_text(request.query.as_deref().unwrap_or_default(), MAX_TEXT_BYTES);
    let words: BTreeSet<String> = tokenize_text(&query).collect();
    let mut terms = db.run_transaction(|buffer| load_terms(buffer, scope, &words)).await?;
    let (mut top_matches, mut seen_ids) = (Vec::<(f64, MemoryRecord)>::new(), HashSet::new());
    loop {
        let max_unread_score: f64 = terms.iter().map(|term| term.max_score).sum();
        let is_final = |(lowest_score, _): &(f64, _)| {
            *lowest_score >= max_unread_score || seen_ids.len() >= MAX_EXAMINED_RECORDS
        };
        let is_complete = top_matches.get(k - 1).is_some_and(is_final);
        let active_terms = terms.iter_mut().filter(|term| term.max_score > 0.0 && !is_complete);
        let Some(term) = active_terms.max_by(|a, b| a.max_score.total_cmp(&b.max_score)) else {
            return Ok(top_matches
                .into_iter()
                .map(|(score, record)| record.into_item(score))
                .collect());
        };
        for record in term.read_page(db, scope, &seen_ids).await? {
            if seen_ids.insert(record.id.clone()) && record.matches_filters(&request.filters, as_of)
            {
                top_matches.push((compute_score(&terms, &record), record));
            }
        }
        top_matches.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.created_at.cmp(&a.1.created_at)));
        top_matches.truncate(k);
    }
}

fn load_terms(
    buffer: &mut TransactionBuffer,
    scope: &Scope,
    words: &BTreeSet<String>,
) -> Result<Vec<Term>> {
    let memory_count = scope.read_count(buffer, None)? as f64;
    let mut word_counts = Vec::new();
    for word in words {
        word_counts.push((scope.read_count(buffer, Some(word))?, word));
    }
    if buffer.has_missed() {
        return Ok(Vec::new());
    }
    word_counts.retain(|(count, _)| *count > 0);
    word_counts.sort_unstable();
    let build_term = |(count, word): (u64, &String)| {
        let idf = ((memory_count - count as f64 + 0.5) / (count as f64 + 0.5)).ln_1p();
        let unread_range = scope.build_posting_range(word);
        let first_posting = buffer
            .scan(&unread_range, 1)
            .pop()
            .map(|(key, _)| Scope::parse_posting(&unread_range, &key));
        let max_score = first_posting
            .transpose()?
            .map_or(0.0, |first_posting| idf * f64::from(first_posting.weight));
        Ok(Term { word: word.clone(), idf, unread_range, max_score, page_size: INITIAL_PAGE_SIZE })
    };
    word_counts.into_iter().take(MAX_QUERY_TERMS).map(build_term).collect()
}

fn compute_score(terms: &[Term], record: &MemoryRecord) -> f64 {
    let weights = record.compute_weights();
    terms.iter().filter_map(|term| Some(term.idf * f64::from(*weights.get(&term.word)?))).sum()
}

impl Term {
    /// Reads the term's next page of memories, skipping `seen_ids`.
    async fn read_page(
        &mut self,
        db: &Db,
        scope: &Scope,
        seen_ids: &HashSet<String>,
    ) -> Result<Vec<MemoryRecord>> {
        let transaction = db.run_transaction(|buffer| {
            let (rows, mut records, mut weight) =
                (buffer.scan(&self.unread_range, self.page_size), vec![], 0.0);
            for (key, _) in &rows {
                let posting = Scope::parse_posting(&self.unread_range, key)?;
                if !seen_ids.contains(&posting.id) {
                    records.extend(scope.read_record(buffer, &posting.id)?);
                }
                weight = posting.weight;
            }
            let weight = if rows.len() < self.page_size { 0.0 } else { weight };
            Ok((records, weight, self.unread_range.get_scanned_range(&rows, self.page_size).end))
        });
        let (records, weight, next_key) = transaction.await?;
        (self.unread_range.begin, self.max_score) = (next_key, self.idf * f64::from(weight));
        self.page_size = (2 * self.page_size).min(MAX_PAGE_SIZE);
        Ok(records)
    }
}
