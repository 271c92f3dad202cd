//! Appends external events, deduplicated by id.

use runlog_common::error::{Error, ErrorReason, Result, try_collect_all};
use runlog_proto::{catalog::Payload, ids, limits::MAX_INLINE_BYTES, v1};

use crate::{
    EventDraft,
    call::external::check_action_ids,
    step::run::{CLIENT_SOURCE, EventOrigin, Run},
};

impl Run<'_, '_> {
    pub fn append_events(
        &mut self,
        drafts: &[EventDraft],
        expected_seq: Option<u64>,
    ) -> Result<Vec<v1::Event>> {
        check_action_ids(drafts, None)?;
        let stored_seqs = self.find_stored_seqs(drafts)?;
        if stored_seqs.contains(&None) {
            self.check_open()?;
            if let Some(expected) = expected_seq.filter(|seq| *seq != self.record.next_seq) {
                let message = format!(
                    "the next seq of {} is {}, not {expected}",
                    self.key, self.record.next_seq
                );
                return Err(Error::Rejected(ErrorReason::SeqMismatch, message));
            }
        }
        let mut remaining_bytes = MAX_INLINE_BYTES;
        let mut events = Vec::new();
        for (draft, stored_seq) in drafts.iter().zip(stored_seqs) {
            let seq = match stored_seq {
                Some(seq) => seq,
                None => {
                    let origin = EventOrigin::new(draft.id.clone(), &draft.cause, CLIENT_SOURCE);
                    self.record_event(origin, draft.payload.clone())?.envelope.seq
                }
            };
            let (envelope, data) = self.load_event(seq, remaining_bytes)?;
            remaining_bytes -= data.as_ref().map_or(0, String::len);
            events.push(envelope.into_event(&self.key, &self.record, data));
        }
        Ok(events)
    }

    /// Returns the seq of each draft that is already stored. Writes nothing.
    pub fn find_stored_seqs(&mut self, drafts: &[EventDraft]) -> Result<Vec<Option<u64>>> {
        try_collect_all(drafts.iter().map(|draft| self.find_stored_seq(draft)))
    }

    fn find_stored_seq(&mut self, draft: &EventDraft) -> Result<Option<u64>> {
        if draft.id.is_empty() || !ids::is_indexed(&draft.id) {
            return Ok(None);
        }
        let Some(seq) = self.transition.buffer.read(&self.key.event_id_key(&draft.id))? else {
            return Ok(None);
        };
        let stored_payload: Payload = self.load_payload(seq)?;
        if stored_payload != draft.payload {
            let message = format!(
                "{} has an event {:?} with other content, at seq {seq}",
                self.key, draft.id
            );
            return Err(Error::Rejected(ErrorReason::EventExists, message));
        }
        Ok(Some(seq))
    }
}
