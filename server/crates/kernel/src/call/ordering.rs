//! Calls that must not overlap: those of sequential tools, and of their order groups.

use runlog_common::{
    error::Result,
    kv::{Key, KeyRange, entry_kind::EntryKind},
};

use super::tool_calls::get_tool_work;
use crate::{
    state::{
        call::{Call, CallKey, Phase},
        keys,
    },
    step::{reduce::MAX_OPEN_CALLS, run::Run},
};

/// The open calls of a group are listed by seq, and its sequential calls a second time.
const ALL_CALLS: u16 = 0;
const SEQUENTIAL_CALLS: u16 = 1;

struct OrderGroup {
    name: String,
    is_sequential: bool,
}

impl OrderGroup {
    fn build_prefix(&self, list: u16) -> Key {
        EntryKind::OrderGroup.build_key((&*self.name, list))
    }

    fn iter_entry_keys(&self, seq: u64) -> impl Iterator<Item = Key> {
        let lists = [ALL_CALLS].into_iter().chain(self.is_sequential.then_some(SEQUENTIAL_CALLS));
        lists.map(move |list| keys::extend(&self.build_prefix(list), seq))
    }
}

impl Run<'_, '_> {
    fn get_order_group(&self, tool: &str) -> Option<OrderGroup> {
        let settings = &self.definition.get_tool(tool)?.settings;
        let is_ordered = settings.sequential || !settings.order_group.is_empty();
        is_ordered.then(|| OrderGroup {
            name: settings.order_group.clone(),
            is_sequential: settings.sequential,
        })
    }

    pub fn add_to_order_group(&mut self, tool: &str, seq: u64) {
        let Some(order_group) = self.get_order_group(tool) else { return };
        order_group.iter_entry_keys(seq).for_each(|key| self.put_entry(key, &()));
    }

    pub fn remove_from_order_group(&mut self, tool: &str, seq: u64) {
        let Some(order_group) = self.get_order_group(tool) else { return };
        order_group.iter_entry_keys(seq).for_each(|key| _ = self.remove_entry(&key));
    }

    /// Returns the first `limit` seqs below `end_seq` in the list at `prefix`.
    fn list_ordered_seqs(&mut self, prefix: &Key, end_seq: u64, limit: usize) -> Result<Vec<u64>> {
        let list_range = KeyRange::from_prefix(prefix);
        let range =
            KeyRange { begin: list_range.begin.clone(), end: keys::extend(prefix, end_seq) };
        let rows = self.record.entries.scan(self.transition.buffer, &self.key, &range, limit);
        rows.iter().map(|(key, _)| keys::unpack_suffix(&list_range, key)).collect()
    }

    /// Whether an earlier call that `call` must not overlap is still open.
    pub fn has_predecessor(&mut self, call: &Call) -> Result<bool> {
        let Some(order_group) = self.get_order_group(&get_tool_work(call)?.name) else {
            return Ok(false);
        };
        let list = if order_group.is_sequential { ALL_CALLS } else { SEQUENTIAL_CALLS };
        Ok(!self.list_ordered_seqs(&order_group.build_prefix(list), call.seq, 1)?.is_empty())
    }

    /// Admits the calls that waited for a call to `tool`, whose result has just been recorded.
    pub fn admit_successors(&mut self, tool: &str) -> Result<()> {
        let Some(order_group) = self.get_order_group(tool) else { return Ok(()) };
        let all_calls_prefix = order_group.build_prefix(ALL_CALLS);
        let mut seqs = self.list_ordered_seqs(&all_calls_prefix, u64::MAX, 1)?;
        if order_group.is_sequential {
            let next_sequential_seq = self
                .list_ordered_seqs(&order_group.build_prefix(SEQUENTIAL_CALLS), u64::MAX, 1)?
                .pop();
            let limit = MAX_OPEN_CALLS as usize;
            seqs.extend(self.list_ordered_seqs(
                &all_calls_prefix,
                next_sequential_seq.unwrap_or(u64::MAX),
                limit,
            )?);
        }
        for seq in seqs {
            let call = self.get_call(CallKey::Request(seq))?;
            if let Some(call) = call.filter(|call| matches!(call.phase, Phase::AwaitingOrder))
                && self.is_active()
            {
                self.admit_call(call)?;
            }
        }
        Ok(())
    }
}
