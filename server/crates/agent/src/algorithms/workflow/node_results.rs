//! The location of each completed node's result.
//!
//! Non-map nodes share paged entries. One entry per node would displace open calls from the run
//! record, so every later transition would need more keys and more read round trips.

use runlog_common::error::Result;
use serde::{Deserialize, Serialize};

use super::{KeyPrefix, map::MapTotals};
use crate::Context;

/// The number of seqs that fit in one inline entry of the run record.
const NODES_PER_PAGE: usize = 128;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum NodeCompletion {
    /// Completed by the event at this seq.
    #[serde(rename = "At")]
    Event(u64),
    Map(MapTotals),
}

fn build_page_key(node_index: usize) -> (u16, usize) {
    (KeyPrefix::CompletionSeqs as u16, node_index / NODES_PER_PAGE)
}

impl NodeCompletion {
    pub fn save(self, cx: &mut Context, node_index: usize) -> Result<()> {
        let Self::Event(seq) = self else {
            cx.set_state((KeyPrefix::Completion as u16, node_index), &self);
            return Ok(());
        };
        let mut page: Vec<Option<u64>> =
            cx.get_state(build_page_key(node_index))?.unwrap_or_default();
        page.resize(page.len().max(node_index % NODES_PER_PAGE + 1), None);
        page[node_index % NODES_PER_PAGE] = Some(seq);
        cx.set_state(build_page_key(node_index), &page);
        Ok(())
    }

    pub fn load(cx: &mut Context, node_index: usize) -> Result<Self> {
        let page: Vec<Option<u64>> = cx.get_state(build_page_key(node_index))?.unwrap_or_default();
        match page.get(node_index % NODES_PER_PAGE) {
            Some(Some(seq)) => Ok(Self::Event(*seq)),
            _ => cx.require_state((KeyPrefix::Completion as u16, node_index)),
        }
    }
}
