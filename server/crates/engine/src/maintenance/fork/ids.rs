//! Rewrites a fork's event ids to those that the engine would have derived in the fork.

use std::collections::HashMap;

use runlog_kernel::{ALGORITHM_SOURCE, MAX_ACTIONS};
use runlog_proto::{ids, v1};

pub struct IdRewriter {
    source_run_id: String,
    fork_run_id: String,
    /// Maps each changed id to its new value.
    new_ids: HashMap<String, String>,
    /// The causation id of the last algorithm action, and the next ordinal.
    next_ordinal: (String, u32),
    /// The prefix and length of every derived id.
    id_format: (String, usize),
}

impl IdRewriter {
    pub fn new(source_run_id: &str, fork_run_id: &str) -> Self {
        let sample_id = ids::derived("", 0);
        let prefix = sample_id.split_inclusive('_').next().unwrap_or_default().to_owned();
        let (new_ids, next_ordinal) = Default::default();
        Self {
            source_run_id: source_run_id.into(),
            fork_run_id: fork_run_id.into(),
            new_ids,
            next_ordinal,
            id_format: (prefix, sample_id.len()),
        }
    }

    /// Makes `new_id` the id of the event `old_id`, which has not been rewritten yet.
    pub fn assign_id(&mut self, old_id: &str, new_id: String) {
        self.new_ids.insert(old_id.into(), new_id);
    }

    /// Must be called for events in log order, since ids derive from earlier ids.
    pub fn rewrite_event(&mut self, event: &mut v1::Event) {
        let cause = self.new_ids.get(&event.causation_id).unwrap_or(&event.causation_id).clone();
        if let Some(id) = self.derive_new_id(event, &cause) {
            self.new_ids.insert(std::mem::replace(&mut event.id, id.clone()), id);
        }
        (event.causation_id, event.run_id) = (cause, self.fork_run_id.clone());
        if ids::is_engine_type(&event.r#type) {
            event.data = self.rewrite_ids_in(&event.data);
        }
    }

    fn derive_new_id(&mut self, event: &v1::Event, cause: &str) -> Option<String> {
        if let Some(assigned_id) = self.new_ids.get(&event.id) {
            return Some(assigned_id.clone());
        }
        if !ids::is_engine_id(&event.id) {
            return None;
        }
        let suffix_after =
            |old_id: &str| event.id.strip_prefix(old_id).filter(|suffix| suffix.starts_with(':'));
        if let Some(suffix) = suffix_after(&event.causation_id) {
            return Some([cause, suffix].concat());
        }
        if let Some(suffix) = suffix_after(&self.source_run_id) {
            return Some([&self.fork_run_id, suffix].concat());
        }
        let first_ordinal =
            if self.next_ordinal.0 == event.causation_id { self.next_ordinal.1 } else { 0 };
        let mut ordinals =
            (first_ordinal..MAX_ACTIONS as u32).take_while(|_| event.source == ALGORITHM_SOURCE);
        Some(
            match ordinals
                .find(|candidate| ids::derived(&event.causation_id, *candidate) == event.id)
            {
                Some(ordinal) => {
                    self.next_ordinal = (event.causation_id.clone(), ordinal + 1);
                    ids::derived(cause, ordinal)
                }
                None => ids::derived(&format!("{}/{}", self.fork_run_id, event.id), 0),
            },
        )
    }

    /// Payloads contain request ids both as whole values, as in `conv.prev`, and inside tool call
    /// ids.
    pub fn rewrite_ids_in(&self, data: &str) -> String {
        let (prefix, length) = &self.id_format;
        let (mut text, mut copied_bytes) = (String::with_capacity(data.len()), 0);
        for (offset, _) in data.match_indices(prefix) {
            // An imported id may contain the prefix twice, so matches can overlap.
            if offset >= copied_bytes
                && let Some(new_id) =
                    data.get(offset..offset + length).and_then(|old_id| self.new_ids.get(old_id))
            {
                text.extend([&data[copied_bytes..offset], new_id]);
                copied_bytes = offset + length;
            }
        }
        text + &data[copied_bytes..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_of_two_overlapping_ids_is_rewritten() {
        let mut rewriter = IdRewriter::new("source", "fork");
        rewriter.assign_id("rl_rl_0123456789ABC", "first".into());
        rewriter.assign_id("rl_0123456789ABCDEF", "second".into());
        assert_eq!(rewriter.rewrite_ids_in("rl_rl_0123456789ABCDEF"), "firstDEF");
    }
}
