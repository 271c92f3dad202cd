//! A map node, which makes its call for each item of a list.
//!
//! Items and results are stored in the log in pages, so the cost per item is independent of the
//! list's length. Items start one at a time: each item's start event triggers the next.

use std::collections::VecDeque;

use runlog_common::error::{Error, Result, try_collect_all};
use runlog_config::expression::Scope;
use runlog_proto::{
    Json,
    catalog::{MapItems, MapResults, Payload},
    limits::{MAX_INLINE_BYTES, MAX_PAYLOAD_BYTES},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    KeyPrefix,
    definition::{MAX_ITEMS, Node},
    emit_node_failure, format_call_name,
};
use crate::{Context, runtime::calls};

const DEFAULT_MAX_PARALLEL: usize = 8;
/// A page of items ends at either limit. A longer list uses larger pages, so that it is logged in
/// one decision.
const ITEMS_PER_PAGE: usize = 256;
const PAGE_BYTES: usize = 8 << 10;
const MAX_PAGES_BY_BYTES: usize = 512;
const RESULTS_PER_PAGE: u32 = 100;
/// These limits keep a map's progress small enough to be inline in the run record.
const MAX_PREFETCH_BYTES: usize = 400;
const ITEM_OVERHEAD_BYTES: usize = 16;

pub struct MapNode<'a> {
    pub node: &'a Node,
    pub node_index: usize,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MapTotals {
    pub item_count: u32,
    pub failed_count: u32,
    /// The total size of the results.
    pub result_bytes: usize,
}

#[derive(Default, Serialize, Deserialize)]
struct MapProgress {
    totals: MapTotals,
    /// The seq of the `MapStarted` event, if it has shared variables.
    shared_seq: Option<u64>,
    /// The seq of the page with the first item after `prefetched_items`. Pages have consecutive
    /// seqs.
    items_seq: u64,
    next_index: u32,
    open_count: usize,
    logged_page_count: u32,
    /// The next few small items as JSON, which avoids reading their page for each item.
    #[serde(default)]
    prefetched_items: VecDeque<String>,
}

impl MapProgress {
    fn take_item(&mut self, cx: &mut Context) -> Result<Json> {
        if let Some(item) = self.prefetched_items.pop_front() {
            return serde_json::from_str(&item)
                .map_err(|error| cx.build_corruption_error(&error.to_string()));
        }
        let Payload::MapItems(page) = cx.read_payload(self.items_seq)? else {
            return Err(cx.build_corruption_error("the items of a node are missing from its log"));
        };
        let consumed_count = self.next_index.saturating_sub(page.offset) as usize;
        let mut remaining_items = page.items.into_iter().skip(consumed_count).peekable();
        let item = remaining_items
            .next()
            .ok_or_else(|| cx.build_corruption_error("an item is missing from its page"))?;
        let mut prefetched_bytes = 0;
        while let Some(next_item) = remaining_items
            .next_if(|next_item| prefetched_bytes + next_item.as_str().len() < MAX_PREFETCH_BYTES)
        {
            prefetched_bytes += next_item.as_str().len() + ITEM_OVERHEAD_BYTES;
            self.prefetched_items.push_back(next_item.to_string());
        }
        self.items_seq += u64::from(remaining_items.peek().is_none());
        Ok(item)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct OpenPage {
    /// The index and completion seq of each completed item.
    completed_items: Vec<(u32, u64)>,
    failed_indexes: Vec<u32>,
    result_bytes: usize,
}

impl MapNode<'_> {
    fn build_progress_key(&self) -> (u16, usize) {
        (KeyPrefix::MapProgress as u16, self.node_index)
    }

    /// Appends the items of `list` to the log. Fails if `list` is not an array or exceeds the
    /// limits.
    pub fn emit_items(
        &self,
        cx: &mut Context,
        shared_seq: Option<u64>,
        list: Value,
    ) -> Result<(), String> {
        let Value::Array(items) = list else { return Err("it must give a list".into()) };
        let items: Vec<Json> = items.into_iter().map(Json::from).collect();
        let total_bytes: usize = items.iter().map(|item| item.as_str().len()).sum();
        if items.len() > MAX_ITEMS || total_bytes > MAX_PAYLOAD_BYTES {
            return Err(format!(
                "{} items of {total_bytes} bytes are over the limit of {MAX_ITEMS} items or {MAX_PAYLOAD_BYTES} bytes",
                items.len()
            ));
        }
        let (total, page_bytes) =
            (items.len() as u32, PAGE_BYTES.max(total_bytes / MAX_PAGES_BY_BYTES));
        let mut page_usage = (0, 0);
        let ends_page = |item: &Json| {
            page_usage = (page_usage.0 + 1, page_usage.1 + item.as_str().len());
            let is_full = page_usage.0 == ITEMS_PER_PAGE || page_usage.1 >= page_bytes;
            page_usage = if is_full { (0, 0) } else { page_usage };
            is_full
        };
        let mut offset = 0;
        for page in items.split_inclusive(ends_page).chain(items.is_empty().then_some(&[][..])) {
            let node_id = self.node.id.clone();
            cx.emit_event(Payload::MapItems(MapItems {
                node_id,
                offset,
                total,
                items: page.to_vec(),
            }));
            offset += page.len() as u32;
        }
        let totals = MapTotals { item_count: total, ..MapTotals::default() };
        cx.set_state(
            self.build_progress_key(),
            &MapProgress { totals, shared_seq, ..MapProgress::default() },
        );
        Ok(())
    }

    /// Returns the totals if the node has completed.
    pub fn handle_items_page(
        &self,
        cx: &mut Context,
        seq: u64,
        page: &MapItems,
    ) -> Result<Option<MapTotals>> {
        if page.offset > 0 {
            return Ok(None);
        }
        let progress =
            MapProgress { items_seq: seq, ..cx.require_state(self.build_progress_key())? };
        let final_totals = self.save_progress(cx, &progress);
        self.start_next_item(cx).map(|()| final_totals)
    }

    pub fn start_next_item(&self, cx: &mut Context) -> Result<()> {
        let Some(mut progress) = cx.get_state::<MapProgress>(self.build_progress_key())? else {
            return Ok(());
        };
        let is_full = progress.open_count >= self.node.max_parallel.unwrap_or(DEFAULT_MAX_PARALLEL);
        if is_full || progress.next_index == progress.totals.item_count || progress.items_seq == 0 {
            return Ok(());
        }
        let (index, item) = (progress.next_index, progress.take_item(cx)?);
        (progress.next_index, progress.open_count) = (index + 1, progress.open_count + 1);
        cx.set_state(self.build_progress_key(), &progress);
        let mut scope = match progress.shared_seq.map(|seq| cx.read_payload(seq)).transpose()? {
            Some(Payload::MapStarted(start_event)) => {
                match calls::decode_value(&start_event.shared)? {
                    Value::Object(shared_variables) => shared_variables,
                    _ => {
                        return Err(cx.build_corruption_error(
                            "the shared variables of a node are not an object",
                        ));
                    }
                }
            }
            _ => Scope::new(),
        };
        scope
            .extend([("item".into(), calls::decode_value(&item)?), ("index".into(), index.into())]);
        let name = format_call_name(self.node, Some(index));
        if let Some(error) = self.node.call().emit_request(cx, &name, &scope, Some(item))? {
            emit_node_failure(cx, self.node, Some(index), error);
        }
        Ok(())
    }

    /// `result` is `None` if the item failed.
    pub fn handle_item_completion(
        &self,
        cx: &mut Context,
        index: u32,
        seq: u64,
        result: Option<Json>,
    ) -> Result<()> {
        let (page_index, offset) = (index / RESULTS_PER_PAGE, index - index % RESULTS_PER_PAGE);
        let key = (KeyPrefix::OpenPage as u16, self.node_index, page_index);
        let mut page: OpenPage = cx.get_state(key)?.unwrap_or_default();
        let mut progress: MapProgress = cx.require_state(self.build_progress_key())?;
        let result_bytes = result.as_ref().map_or("null", Json::as_str).len() + 1;
        page.completed_items.push((index, seq));
        page.failed_indexes.extend(result.is_none().then_some(index));
        page.result_bytes += result_bytes;
        progress.totals.result_bytes += result_bytes;
        progress.totals.failed_count += u32::from(result.is_none());
        progress.open_count = progress.open_count.saturating_sub(1);
        cx.set_state(self.build_progress_key(), &progress);
        if page.completed_items.len()
            < RESULTS_PER_PAGE.min(progress.totals.item_count - offset) as usize
        {
            cx.set_state(key, &page);
        } else {
            cx.remove_state(key);
            page.completed_items.sort_unstable();
            page.failed_indexes.sort_unstable();
            let seqs: Vec<u64> = page.completed_items.iter().map(|(_, seq)| *seq).collect();
            let results = (page.result_bytes <= MAX_INLINE_BYTES)
                .then(|| self.read_results(cx, &seqs))
                .transpose()?;
            let (node_id, failed_indexes) = (self.node.id.clone(), page.failed_indexes);
            cx.emit_event(Payload::MapResults(MapResults {
                node_id,
                offset,
                seqs,
                results,
                failed: failed_indexes,
            }));
        }
        self.start_next_item(cx)
    }

    /// Returns the totals if the node has completed.
    pub fn handle_results_page(
        &self,
        cx: &mut Context,
        seq: u64,
        page: &MapResults,
    ) -> Result<Option<MapTotals>> {
        cx.set_state(
            (KeyPrefix::ResultsPage as u16, self.node_index, page.offset / RESULTS_PER_PAGE),
            &seq,
        );
        let mut progress: MapProgress = cx.require_state(self.build_progress_key())?;
        progress.logged_page_count += 1;
        Ok(self.save_progress(cx, &progress))
    }

    fn save_progress(&self, cx: &mut Context, progress: &MapProgress) -> Option<MapTotals> {
        let is_complete =
            progress.logged_page_count == progress.totals.item_count.div_ceil(RESULTS_PER_PAGE);
        if is_complete {
            cx.remove_state(self.build_progress_key())
        } else {
            cx.set_state(self.build_progress_key(), progress)
        }
        is_complete.then_some(progress.totals)
    }

    fn read_results(&self, cx: &mut Context, seqs: &[u64]) -> Result<Vec<Json>> {
        let completions = cx.read_payloads(seqs)?;
        Ok(completions
            .iter()
            .map(|completion| self.node.call().extract_result(completion).unwrap_or_default())
            .collect())
    }

    /// Reads all results of a completed node.
    pub fn read_all_results(&self, cx: &mut Context, totals: MapTotals) -> Result<Vec<Json>> {
        if totals.result_bytes > MAX_PAYLOAD_BYTES {
            let message = format!(
                "{} bytes of results are over the {MAX_PAYLOAD_BYTES} that an expression may read",
                totals.result_bytes
            );
            return Err(Error::invalid(&self.node.format_path(), message));
        }
        let pages = 0..totals.item_count.div_ceil(RESULTS_PER_PAGE);
        let seqs: Vec<u64> =
            try_collect_all(pages.map(|page| {
                cx.require_state((KeyPrefix::ResultsPage as u16, self.node_index, page))
            }))?;
        let pages = cx.read_payloads(&seqs)?;
        let results = pages.into_iter().map(|page| match page {
            Payload::MapResults(MapResults { results: Some(results), .. }) => Ok(results),
            Payload::MapResults(page) => self.read_results(cx, &page.seqs),
            _ => Err(cx.build_corruption_error("the results of a node are missing from its log")),
        });
        Ok(try_collect_all::<_, Vec<_>>(results)?.concat())
    }
}
