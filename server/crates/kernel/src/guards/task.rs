//! A run's task reaches a model again through session history and write-back, which guards do not
//! check. It is therefore checked with the run's first model request, even if that omits it, and
//! only the form that passed is reused.

use runlog_agent::get_task_message;
use runlog_common::error::Result;
use runlog_proto::{
    catalog::Payload,
    guard::{self, Stage, TaskRedacted},
    model::{Message, Role},
    session::parse_steered_name,
};

use crate::{
    Followup,
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

/// The placeholder in a session's history for a message that was never part of a model request.
const UNCHECKED_PLACEHOLDER: &str = "[a message that the guards have not checked]";

impl Run<'_, '_> {
    /// `None` if the task at `seq` is unchecked. Otherwise the seq of its redaction event, if it
    /// has one.
    fn read_task_check(&mut self, seq: u64) -> Result<Option<Option<u64>>> {
        self.transition.buffer.read(&self.key.task_check_key(seq))
    }

    /// Returns the task if it will be reused and is unchecked.
    pub(super) fn find_unchecked_task(&mut self) -> Result<Option<Message>> {
        let is_reused = self.record.turn.is_some() || self.definition.file.write_back;
        if !is_reused || !self.is_enforced(Stage::Input) || self.read_task_check(0)?.is_some() {
            return Ok(None);
        }
        let Payload::RunStarted(run_started) = self.load_payload(0)? else { return Ok(None) };
        Ok(Some(get_task_message(&run_started.input)))
    }

    /// Whether this run is a session's turn, and the history would have a placeholder for its
    /// message if it ended now.
    pub fn has_unchecked_message(&mut self) -> Result<bool> {
        let history = self.record.turn.as_ref().map(|turn| &turn.history);
        let Some(history) = history.filter(|_| self.record.is_turn()) else {
            return Ok(false);
        };
        // A child that has inherited the turn may have checked the message.
        let check_key = self.key.with_id(&*history.session_id).task_check_key(history.next_seq);
        Ok(self.find_unchecked_task()?.is_some()
            && self.transition.buffer.get(&check_key).is_none())
    }

    pub(super) fn finish_task_check(&mut self, redacted_task: Option<Message>) -> Result<()> {
        if let Some(turn) = self.get_session_turn() {
            self.followups.push(Followup::RecordTaskCheck {
                session: self.key.with_id(&*turn.history.session_id),
                seq: turn.history.next_seq,
                redacted_task: redacted_task.clone(),
            });
        }
        self.record_task_check(0, redacted_task)
    }

    /// If `message` has joined a turn, passes its checked form to the session, for its history.
    pub(super) fn finish_steered_check(&mut self, message: &Message, is_redacted: bool) {
        if let Some(seq) = message.name.as_deref().and_then(parse_steered_name)
            && let Some(turn) = self.get_session_turn()
        {
            self.followups.push(Followup::RecordTaskCheck {
                session: self.key.with_id(&*turn.history.session_id),
                seq,
                redacted_task: is_redacted.then(|| message.clone()),
            });
        }
    }

    /// Records that the start or session message at `seq` has passed the guards, unless that is
    /// recorded already.
    pub fn record_task_check(&mut self, seq: u64, redacted_task: Option<Message>) -> Result<()> {
        if self.read_task_check(seq)?.is_some() {
            return Ok(());
        }
        let Some(Message { content, parts, .. }) = redacted_task else {
            self.transition.buffer.write(self.key.task_check_key(seq), &None::<u64>);
            return Ok(());
        };
        let origin =
            EventOrigin::new(guard::task_redacted_id(&self.key.id, seq), "", ENGINE_SOURCE);
        let task =
            TaskRedacted { seq, text: content.unwrap_or_default(), attachments: Some(parts) };
        self.record_event(origin, Payload::TaskRedacted(task)).map(drop)
    }

    /// Replaces the session message at `seq` with a placeholder if it is unchecked. Called before
    /// it is added to the history.
    pub fn redact_unchecked_message(&mut self, seq: u64) -> Result<()> {
        match self.is_enforced(Stage::Input) {
            true => {
                self.record_task_check(seq, Some(Message::new(Role::User, UNCHECKED_PLACEHOLDER)))
            }
            false => Ok(()),
        }
    }

    /// Returns the form of the task that may be sent to a model, if there is one.
    pub fn get_reusable_task(&mut self) -> Result<Option<String>> {
        match if self.is_enforced(Stage::Input) { self.read_task_check(0)? } else { Some(None) } {
            None => Ok(None),
            Some(None) => self.read_task().map(Some),
            Some(Some(seq)) => Ok(match self.load_payload(seq)? {
                Payload::TaskRedacted(redacted_task) => Some(redacted_task.text),
                _ => None,
            }),
        }
    }
}
