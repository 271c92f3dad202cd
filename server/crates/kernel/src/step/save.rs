//! Converts a transition's changes to a run into writes.

use std::{mem, sync::Arc};

use runlog_common::{
    cost::{self, Nanos},
    error::Result,
    hash::hash_text,
    kv::Key,
};
use runlog_proto::{catalog::DELTA_TYPES, limits::MAX_INLINE_BYTES};

use super::run::{RecordedEvent, Run};
use crate::{
    Effect, LogUpdate, Transition, get_spend,
    state::{
        blob::{self, Blob, BlobState},
        erasure::build_scrubbed_data,
        keys::RunChange,
        log::{self, StoredData, StoredEvent},
    },
};

/// Longer event data is stored as a blob.
const MAX_INLINE_EVENT_BYTES: usize = 16 << 10;
/// After a transition has stored this many bytes inline, all but its smallest events are stored as
/// blobs.
const MAX_INLINE_TRANSITION_BYTES: usize = 512 << 10;
const ALWAYS_INLINE_BYTES: usize = 512;
/// If a transition's new blobs exceed this size, they are staged in earlier transactions. A result
/// that fits in one message is not.
const MAX_UNSTAGED_BYTES: usize = MAX_INLINE_BYTES + MAX_INLINE_EVENT_BYTES;
/// To hash, compress and write one byte of a blob.
const BLOB_BYTE_NANOS: Nanos = 5;

impl Run<'_, '_> {
    /// Processes all of the transition's events, dispatches the ready calls, and writes the run.
    pub fn save(mut self) -> Result<()> {
        self.reduce_events()?;
        while self.processed_count < self.new_events.len() || !self.ready_calls.is_empty() {
            self.reduce_events()?;
            for key in mem::take(&mut self.ready_calls) {
                self.dispatch_call(key)?;
            }
        }
        if !self.is_open() {
            self.prune_idle_workers(0);
        }
        self.update_global_count();
        self.update_timer_index()?;
        self.report_usage_if_due();
        let new_events = mem::take(&mut self.new_events);
        let first_seq = self.record.next_seq - new_events.len() as u64;
        debug_assert!(
            new_events.iter().map(|event| event.envelope.seq).eq(first_seq..self.record.next_seq),
            "the new events of {} do not have consecutive seqs",
            self.key
        );
        let stored_events = new_events.iter().map(|event| self.build_stored_event(event));
        let stored_events = stored_events.collect::<Result<Vec<_>>>()?;
        log::append_to_tail(self.transition.buffer, &self.key, &mut self.record, &stored_events);
        self.notify_watchers(&stored_events);
        self.flush_record();
        // A command that changed nothing must not notify the run's watchers or other servers.
        if !stored_events.is_empty()
            || self.transition.buffer.get(&self.key.record_key()) != Some(self.record.encode())
        {
            self.notify_servers();
            self.record.store(self.transition.buffer, &self.key);
        }
        // Depth first, so that a run's descendants end before its parent is notified.
        for followup in self.followups.into_iter().rev() {
            self.transition.followups.push_front(followup);
        }
        Ok(())
    }

    /// Increments the notification keys that other servers watch instead of the run's own keys, if
    /// they set the run's flags.
    fn notify_servers(&mut self) {
        if self.record.should_notify_transitions {
            self.transition.buffer.add(self.key.notification_key(RunChange::Transition), 1);
        }
        if self.record.should_notify_end && self.record.end.is_some() {
            self.transition.buffer.add(self.key.notification_key(RunChange::End), 1);
        }
    }

    /// A run without watchers has the effect too, since one may subscribe before the commit.
    fn notify_watchers(&mut self, stored_events: &[StoredEvent]) {
        if stored_events.is_empty() {
            return;
        }
        let delta = match stored_events {
            [StoredEvent { envelope, data: StoredData::Inline(data), .. }]
                if DELTA_TYPES.contains(&&*envelope.event_type)
                    && self.transition.host.is_watched(&self.key) =>
            {
                Some(envelope.clone().into_event(&self.key, &self.record, Some(data.to_string())))
            }
            _ => None,
        };
        let (incarnation, next_seq) = (self.record.incarnation, self.record.next_seq);
        let log_update = LogUpdate { incarnation, next_seq, delta: delta.map(Box::new) };
        self.transition.effects.push(Effect::EventsAppended(self.key.clone(), log_update));
    }

    pub(crate) fn build_stored_event(&mut self, event: &RecordedEvent) -> Result<StoredEvent> {
        let (text, references) = match self.record.is_erased {
            true => {
                (build_scrubbed_data(Some(&event.payload), get_spend(&event.payload)), Vec::new())
            }
            false => (event.data.clone(), event.references.clone()),
        };
        let limit = match self.transition.inline_bytes {
            ..MAX_INLINE_TRANSITION_BYTES => MAX_INLINE_EVENT_BYTES,
            _ => ALWAYS_INLINE_BYTES,
        };
        let data = if text.len() <= limit {
            self.transition.inline_bytes += text.len();
            StoredData::Inline(text)
        } else {
            cost::charge_cost(text.len() as Nanos * BLOB_BYTE_NANOS)?;
            let (hash, byte_count) = (hash_text(&text), text.len());
            self.transition.reference_blob(self.key.blob_key(&hash), text)?;
            StoredData::Blob { hash, byte_count }
        };
        Ok(StoredEvent::new(event.envelope.clone(), data, references))
    }
}

impl Transition<'_> {
    pub(crate) fn reference_blob(&mut self, key: Key, text: Arc<str>) -> Result<()> {
        // Fetching `key` would require executing the transition again, and writing a blob twice is
        // harmless.
        let stored_blob =
            if self.buffer.has_fetched(&key) { self.buffer.read(&key)? } else { None };
        match stored_blob {
            Some(Blob { state: BlobState::Referenced, .. }) => {}
            Some(Blob { state: BlobState::Staged, byte_count }) => {
                self.buffer.write(key, &Blob { byte_count, state: BlobState::Referenced });
            }
            Some(Blob { state: BlobState::Partial(_), .. }) | None => {
                blob::write_shared(self.buffer, key.clone(), text.clone());
                self.new_blobs.push((key, text));
            }
        }
        Ok(())
    }

    /// Returns the new blobs if they are too large for the transition's own transaction.
    pub(crate) fn take_blobs_to_stage(&mut self) -> Option<Vec<(Key, Arc<str>)>> {
        let mut blobs = mem::take(&mut self.new_blobs);
        blobs.sort_by(|a, b| a.0.cmp(&b.0));
        blobs.dedup_by(|a, b| a.0 == b.0);
        let total_bytes: usize = blobs.iter().map(|(_, text)| text.len()).sum();
        (total_bytes > MAX_UNSTAGED_BYTES).then_some(blobs)
    }
}
