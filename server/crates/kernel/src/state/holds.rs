//! Holds: the reasons why a run tree's at-most-once calls need approval. They are stored under the
//! tree's root, so they outlive the run that caused them.

use std::collections::BTreeSet;

use runlog_common::{
    codec::decode,
    error::Result,
    kv::{Key, KeyRange},
};
use runlog_proto::{
    Json,
    catalog::{EventRef, ToolsHeld},
    ids,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    TransactionBuffer,
    keys::{self, RunKey},
};

/// The maximum number of holds from each index range that one approval request lists, and so
/// releases.
const MAX_HOLDS_PER_APPROVAL: usize = 32;
/// A fork of a tree with this many holds has all its tools held.
const MAX_LISTED_HOLDS: usize = 1_000;

/// The second element of a hold's key.
const SUMMARY: u16 = 0;
const UNKNOWN: u16 = 1;
const UNKNOWN_BY_ITEM: u16 = 2;
const UNKNOWN_BY_ARGUMENTS: u16 = 3;
const ERROR: u16 = 4;
const HELD_TOOL: u16 = 5;
const RELEASED_TOOL: u16 = 6;
const WAITER: u16 = 7;

/// One item of a workflow's map.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MapItem {
    /// Unique in the tree.
    pub map_id: String,
    pub index: u32,
}

/// The fields that determine whether one call's hold applies to another call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallIdentity {
    pub tool: String,
    pub arguments_hash: String,
    /// The map items that the call is in, outermost first.
    pub map_items: Vec<MapItem>,
}

/// A call whose outcome is unknown. It is the value of its hold, and of its rows in the listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnresolvedCall {
    pub request: EventRef,
    pub call_id: String,
    pub identity: CallIdentity,
    pub idempotency_key: String,
    /// The seq of the `aaa.approval.granted` whose arguments replace those of the request.
    #[serde(default)]
    pub correction_seq: Option<u64>,
}

/// The effect of an event on its tree's holds.
#[derive(Clone, Debug)]
pub enum HoldChange {
    UnknownOutcome(UnresolvedCall),
    /// The tool reported an error.
    Error(CallIdentity),
    /// Any tool call succeeded.
    Success,
    /// Contains the seq of the root's event that adds the hold.
    HoldTools(u64, ToolsHeld),
    /// A user approved another call to this tool, or resolved the referenced call.
    Release(String, Vec<EventRef>),
}

/// Why a call must wait.
pub struct Hold {
    pub reason: String,
    /// The holds that an approval releases.
    pub causes: Vec<EventRef>,
}

/// Lets a tree without holds read a single key.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct HoldSummary {
    has_unknown_calls: bool,
    has_errors: bool,
    has_held_tools: bool,
}

/// Equal for arguments that differ only in the order of keys, in spacing, or as 1 does from 1.0.
pub fn hash_arguments(arguments: &Json) -> String {
    fn normalize_value(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.sort_keys();
                fields.values_mut().for_each(normalize_value);
            }
            Value::Array(items) => items.iter_mut().for_each(normalize_value),
            Value::Number(number) if number.is_f64() => {
                let float = number.as_f64().unwrap_or_default();
                if float == float as i64 as f64 {
                    *number = (float as i64).into();
                }
            }
            _ => {}
        }
    }
    let text = match arguments.decode::<Value>() {
        Ok(mut value) => {
            normalize_value(&mut value);
            value.to_string()
        }
        Err(_) => arguments.to_string(),
    };
    ids::stable_id("", &[&text], 26)
}

/// The holds of the tree with this root.
pub struct Holds(pub RunKey);

impl Holds {
    fn build_key(&self, kind: u16, suffix: impl foundationdb_tuple::TuplePack) -> Key {
        keys::extend(&self.build_prefix(kind), suffix)
    }

    fn build_prefix(&self, kind: u16) -> Key {
        keys::extend(&self.0.holds_prefix(), kind)
    }

    fn read_summary(&self, buffer: &mut TransactionBuffer) -> Result<HoldSummary> {
        buffer
            .get_hot_key(&self.build_prefix(SUMMARY))
            .map_or(Ok(HoldSummary::default()), |row| decode(&row))
    }

    fn update_summary(
        &self,
        buffer: &mut TransactionBuffer,
        update: impl FnOnce(&mut HoldSummary),
    ) -> Result<()> {
        let old_summary = self.read_summary(buffer)?;
        let mut new_summary = old_summary;
        update(&mut new_summary);
        if new_summary != old_summary {
            buffer.write(self.build_prefix(SUMMARY), &new_summary);
        }
        Ok(())
    }

    pub fn is_empty(&self, buffer: &mut TransactionBuffer) -> Result<bool> {
        Ok(self.read_summary(buffer)? == HoldSummary::default())
    }

    fn list_index_keys(
        &self,
        UnresolvedCall { request, identity, .. }: &UnresolvedCall,
    ) -> [Key; 3] {
        let request = (&*request.run_id, request.seq);
        let mut item_key = self.build_key(UNKNOWN_BY_ITEM, &*identity.tool);
        for item in &identity.map_items {
            item_key = keys::extend(&item_key, (&*item.map_id, item.index));
        }
        let arguments = (&*identity.tool, &*identity.arguments_hash);
        [
            self.build_key(UNKNOWN, request),
            // No map has an empty id.
            keys::extend(&item_key, ("", request)),
            keys::extend(&self.build_key(UNKNOWN_BY_ARGUMENTS, arguments), request),
        ]
    }

    pub fn apply_change(&self, buffer: &mut TransactionBuffer, change: &HoldChange) -> Result<()> {
        match change {
            HoldChange::UnknownOutcome(call) => {
                self.list_index_keys(call).into_iter().for_each(|key| buffer.write(key, call));
                self.update_summary(buffer, |summary| summary.has_unknown_calls = true)
            }
            HoldChange::Error(call) => {
                buffer.write(self.build_key(ERROR, (&*call.tool, &*call.arguments_hash)), &());
                self.update_summary(buffer, |summary| summary.has_errors = true)
            }
            HoldChange::Success => {
                if self.read_summary(buffer)?.has_errors {
                    buffer.clear_range(KeyRange::from_prefix(&self.build_prefix(ERROR)));
                }
                self.update_summary(buffer, |summary| summary.has_errors = false)
            }
            HoldChange::HoldTools(seq, held_tools) => {
                // No tool has an empty name, so that name represents all tools.
                for tool in held_tools.tools.as_deref().unwrap_or(&[String::new()]) {
                    buffer.write(self.build_key(HELD_TOOL, &**tool), &(seq, &held_tools.reason));
                }
                self.update_summary(buffer, |summary| summary.has_held_tools = true)
            }
            HoldChange::Release(tool, causes) => {
                causes.iter().try_for_each(|cause| self.release_hold(buffer, tool, cause))
            }
        }
    }

    fn release_hold(
        &self,
        buffer: &mut TransactionBuffer,
        tool: &str,
        cause: &EventRef,
    ) -> Result<()> {
        if let Some(call) = buffer.read(&self.build_key(UNKNOWN, (&*cause.run_id, cause.seq)))? {
            self.list_index_keys(&call).into_iter().for_each(|key| buffer.clear(key));
        }
        let tool_hold = self.find_held_tool(buffer, tool)?;
        if tool_hold.is_some_and(|(seq, _)| *cause.run_id == *self.0.id && cause.seq == seq) {
            buffer.write(self.build_key(RELEASED_TOOL, tool), &cause.seq);
        }
        Ok(())
    }

    /// The seq and the reason of the latest `runlog.tools.held` that still holds `tool`.
    fn find_held_tool(
        &self,
        buffer: &mut TransactionBuffer,
        tool: &str,
    ) -> Result<Option<(u64, String)>> {
        let tool_hold = buffer.read::<(u64, String)>(&self.build_key(HELD_TOOL, tool))?;
        let all_tools_hold = buffer.read::<(u64, String)>(&self.build_key(HELD_TOOL, ""))?;
        let released_seq = buffer.read::<u64>(&self.build_key(RELEASED_TOOL, tool))?;
        Ok(tool_hold.max(all_tools_hold).filter(|(seq, _)| Some(*seq) > released_seq))
    }

    /// Returns the unresolved calls that hold `call`: all calls to its tool, except those with
    /// different arguments in another item of the same map.
    fn find_unresolved_calls(
        &self,
        buffer: &mut TransactionBuffer,
        call: &CallIdentity,
    ) -> Result<Vec<UnresolvedCall>> {
        let arguments = (&*call.tool, &*call.arguments_hash);
        let mut ranges =
            vec![KeyRange::from_prefix(&self.build_key(UNKNOWN_BY_ARGUMENTS, arguments))];
        let mut prefix = self.build_key(UNKNOWN_BY_ITEM, &*call.tool);
        for item in &call.map_items {
            let level_range = KeyRange::from_prefix(&prefix);
            let map_range = KeyRange::from_prefix(&keys::extend(&prefix, &*item.map_id));
            ranges.push(KeyRange { begin: level_range.begin, end: map_range.begin });
            ranges.push(KeyRange { begin: map_range.end, end: level_range.end });
            prefix = keys::extend(&prefix, (&*item.map_id, item.index));
        }
        ranges.push(KeyRange::from_prefix(&prefix));
        let mut calls: Vec<UnresolvedCall> = Vec::new();
        for (_, row) in ranges.iter().flat_map(|range| buffer.scan(range, MAX_HOLDS_PER_APPROVAL)) {
            let unresolved_call: UnresolvedCall = decode(&row)?;
            if calls.iter().all(|other| other.request != unresolved_call.request) {
                calls.push(unresolved_call);
            }
        }
        Ok(calls)
    }

    pub fn find_hold(
        &self,
        buffer: &mut TransactionBuffer,
        call: &CallIdentity,
    ) -> Result<Option<Hold>> {
        let summary = self.read_summary(buffer)?;
        let (mut reasons, mut causes) = (Vec::new(), Vec::new());
        if summary.has_unknown_calls {
            let unresolved_calls = self.find_unresolved_calls(buffer, call)?;
            reasons.extend(unresolved_calls.first().map(|first_call| {
                format!(
                    "an earlier call to this tool may have taken effect without saying so: \
                     call {} of run {}",
                    first_call.call_id, first_call.request.run_id
                )
            }));
            causes.extend(
                unresolved_calls.into_iter().map(|unresolved_call| unresolved_call.request),
            );
        }
        if summary.has_held_tools
            && let Some((seq, reason)) = self.find_held_tool(buffer, &call.tool)?
        {
            reasons.push(reason);
            causes.push(EventRef { run_id: self.0.id.to_string(), seq });
        }
        if summary.has_errors
            && buffer.get(&self.build_key(ERROR, (&*call.tool, &*call.arguments_hash))).is_some()
        {
            reasons.push(
                "an earlier call with the same arguments failed, and may have had an effect".into(),
            );
        }
        Ok(reasons.into_iter().next().map(|reason| Hold { reason, causes }))
    }

    /// Lists the tools that have a hold other than a reported error, ignoring the root's own calls
    /// at `excluded_seqs`. `None` means all tools.
    pub fn list_held_tools(
        &self,
        buffer: &mut TransactionBuffer,
        excluded_seqs: &[u64],
    ) -> Result<Option<Vec<String>>> {
        let mut tools = BTreeSet::new();
        let held_range = KeyRange::from_prefix(&self.build_prefix(HELD_TOOL));
        for (key, _) in buffer.scan(&held_range, MAX_LISTED_HOLDS) {
            let tool: String = keys::unpack_suffix(&held_range, &key)?;
            tools.extend(self.find_held_tool(buffer, &tool)?.map(|_| tool));
        }
        let rows =
            buffer.scan(&KeyRange::from_prefix(&self.build_prefix(UNKNOWN)), MAX_LISTED_HOLDS);
        for (_, row) in &rows {
            let UnresolvedCall { request, identity, .. } = decode(row)?;
            if *request.run_id != *self.0.id || !excluded_seqs.contains(&request.seq) {
                tools.insert(identity.tool);
            }
        }
        let holds_all_tools = tools.contains("") || rows.len() == MAX_LISTED_HOLDS;
        Ok((!holds_all_tools).then(|| tools.into_iter().collect()))
    }

    /// The seqs of the root's own calls whose outcome is unknown.
    pub fn list_root_calls(&self, buffer: &mut TransactionBuffer) -> Result<Vec<u64>> {
        let range = KeyRange::from_prefix(&self.build_key(UNKNOWN, &*self.0.id));
        buffer
            .scan(&range, MAX_LISTED_HOLDS)
            .iter()
            .map(|(key, _)| keys::unpack_suffix(&range, key))
            .collect()
    }

    /// The prefix, followed by run and seq, of the calls to `tool` that wait for approval because
    /// of a hold.
    pub fn build_waiters_prefix(&self, tool: &str) -> Key {
        self.build_key(WAITER, tool)
    }
}
