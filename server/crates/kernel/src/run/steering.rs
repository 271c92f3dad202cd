//! Steering: a session's queued messages join its running turn at the turn's next model request.
//!
//! A message stays in the session's queue until the transition that adds it to a request. If the
//! turn ends first, the message starts a turn like any other queued one.

use runlog_common::{
    error::{Error, Result},
    kv::entry_kind::EntryKind,
};
use runlog_proto::{
    catalog::{LlmRequested, Payload, SessionQueued, SessionSteered},
    limits::MAX_INLINE_BYTES,
    session::OnBusy,
};

use super::sessions::MAIN_TAG;
use crate::{
    Followup,
    state::{keys, log, run_record::RunRecord},
    step::run::{ENGINE_SOURCE, Run},
};

/// Further messages start a turn. Their seqs are in the session's record.
const MAX_STEERED_MESSAGES_PER_TURN: usize = 256;
/// Only a child that has inherited the turn can be steered, and such a child has few siblings.
const MAX_NOTIFIED_CHILDREN: usize = 16;

impl Run<'_, '_> {
    /// Makes this run, and the descendants that share its turn, read the session's queue before
    /// their next model request.
    pub fn notify_steering(&mut self) -> Result<()> {
        let Some(turn) = &mut self.record.turn else { return Ok(()) };
        turn.may_be_steered = true;
        for (key, _) in self.list_entries(EntryKind::Child, MAX_NOTIFIED_CHILDREN) {
            let (_, id): (u16, String) = keys::unpack(&key)?;
            self.followups.push(Followup::NotifySteering { run: self.key.with_id(id) });
        }
        Ok(())
    }

    /// Moves the session's steering messages to `llm_request`, which is about to be recorded.
    pub fn add_steered_messages(&mut self, llm_request: &mut LlmRequested) -> Result<()> {
        let is_recording =
            |followup: &Followup| matches!(followup, Followup::RecordSteering { .. });
        let turn = self.record.turn.as_ref().filter(|turn| turn.may_be_steered);
        let Some(turn) = turn.and_then(|_| self.get_session_turn()) else { return Ok(()) };
        let is_conversation = llm_request.tag == MAIN_TAG || self.has_external_algorithm();
        // Until that followup has run, the session's queue still has the messages.
        if !is_conversation || self.followups.first().is_some_and(is_recording) {
            return Ok(());
        }
        let (session_key, message_seq) =
            (self.key.with_id(&*turn.history.session_id), turn.history.next_seq);
        let session_record = RunRecord::load(self.transition.buffer, &session_key)?;
        // The run may belong to an earlier turn, whose cancellation has not reached it yet.
        let session = session_record.session.filter(|session| {
            session_record.end.is_none()
                && session.pending_message_tokens.is_some()
                && session.history.is_some_and(|(seq, _)| seq == message_seq)
        });
        let session = session.unwrap_or_default();
        let capacity = MAX_STEERED_MESSAGES_PER_TURN.saturating_sub(session.steered_seqs.len());
        let entries = session.queue.iter().filter(|entry| entry.on_busy == OnBusy::Steer);
        let (mut messages, mut total_bytes, mut has_more) = (Vec::new(), 0, false);
        for entry in entries.take(capacity) {
            let event = log::read_event(self.transition.buffer, &session_key, entry.seq)?;
            total_bytes += event.count_data_bytes(&[]);
            has_more = !messages.is_empty() && total_bytes > MAX_INLINE_BYTES;
            if has_more {
                break;
            }
            let data = event.load_data(self.transition.buffer, &session_key, &[])?;
            let SessionQueued { text, nonce, attachments, .. } = serde_json::from_str(&data)
                .map_err(|error| {
                    Error::Corrupt(format!("event {} of {session_key}: {error}", entry.seq))
                })?;
            messages.push(SessionSteered {
                turn: session.turn_count - 1,
                text,
                nonce,
                attachments,
                queued_seq: entry.seq,
                run_id: self.key.id.to_string(),
                request_seq: self.record.next_seq,
            });
        }
        self.record.turn.iter_mut().for_each(|turn| turn.may_be_steered = has_more);
        if !messages.is_empty() {
            llm_request.get_new_messages().extend(messages.iter().map(SessionSteered::to_message));
            // First, so that no other run of this transition finds them in the queue.
            self.followups.insert(0, Followup::RecordSteering { session: session_key, messages });
        }
        Ok(())
    }

    pub fn record_steering(&mut self, messages: Vec<SessionSteered>) -> Result<()> {
        for message in messages {
            let suffix = format!("turn:{}:steered:{}", message.turn, message.queued_seq);
            let origin = self.build_singleton_origin(&suffix, ENGINE_SOURCE);
            self.record_event(origin, Payload::SessionSteered(message))?;
        }
        Ok(())
    }
}
