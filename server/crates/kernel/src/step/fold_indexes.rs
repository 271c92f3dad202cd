//! The part of the fold that writes a run's indexes: the keys that deduplicate a retried command,
//! its kept results and its status key.

use runlog_proto::{
    catalog::{Payload, QuestionAnswered, QuestionExpired},
    guard::Finding,
    ids,
};

use super::run::Run;
use crate::state::{
    keys,
    log::Envelope,
    session::{MessageStatus, SentMessage},
};

impl Run<'_, '_> {
    pub(super) fn fold_indexes(&mut self, event: &Envelope, payload: &Payload) {
        let (buffer, key, seq) = (&mut *self.transition.buffer, &self.key, event.seq);
        if ids::is_indexed(&event.id) {
            buffer.write(key.event_id_key(&event.id), &seq);
        }
        let mut index_message = |nonce: &str, turn, status| {
            // Only the message of an erased turn has no nonce.
            if !nonce.is_empty() {
                buffer.write(key.nonce_key(nonce), &SentMessage { turn, seq, status });
            }
        };
        match payload {
            Payload::RunCompleted(_) => buffer.set(key.status_key(), Default::default()),
            Payload::RunPaused(paused) => buffer.write(key.status_key(), &paused.reason),
            Payload::RunResumed(_) => buffer.clear(key.status_key()),
            Payload::ResultKept(kept) => buffer
                .set(keys::extend(&key.kept_results_prefix(&kept.key), seq), Default::default()),
            Payload::ResultReused(reused) => {
                buffer.write(key.reuse_cursor_key(&reused.key), &reused.seq)
            }
            Payload::ApprovalGranted(decision) | Payload::ApprovalDenied(decision) => {
                buffer.write(key.approval_decision_key(&decision.call_id), &seq);
            }
            Payload::QuestionAnswered(QuestionAnswered { call_id, .. })
            | Payload::QuestionExpired(QuestionExpired { call_id }) => {
                buffer.write(key.answer_key(call_id), &seq);
            }
            Payload::SessionMessage(message) => {
                index_message(&message.nonce, message.turn, MessageStatus::Started)
            }
            Payload::SessionQueued(message) => {
                index_message(&message.nonce, 0, MessageStatus::Queued)
            }
            Payload::SessionSteered(message) => {
                index_message(&message.nonce, message.turn, MessageStatus::Steered)
            }
            Payload::SessionAnswered(message) => {
                index_message(&message.nonce, message.turn, MessageStatus::Answered)
            }
            Payload::TaskRedacted(task) => buffer.write(key.task_check_key(task.seq), &Some(seq)),
            // An error, or a later verdict on the same text, has a suffix after the hash.
            Payload::GuardVerdict(verdict) if event.id.ends_with(&verdict.hash) => {
                let finding = Finding {
                    action: verdict.action,
                    categories: verdict.categories.clone(),
                    scores: verdict.scores.clone(),
                    text: None,
                };
                buffer.write(key.verdict_key(&event.id), &finding);
            }
            Payload::ToolResolved(resolution) => {
                let call_id = &resolution.call_id;
                let unresolved_keys =
                    self.record.list_unresolved_keys(key, call_id, resolution.request_seq);
                for unresolved_key in unresolved_keys {
                    buffer.clear(unresolved_key);
                }
                buffer.write(key.resolution_key(call_id), &seq);
            }
            _ => {}
        }
    }
}
