//! What a session does with a message: it starts a turn, answers a question, or is queued.

use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::{Key, KeyRange},
};
use runlog_proto::{
    catalog::{
        Payload, QuestionAnswered, SessionAnswered, SessionMessage, SessionQueued, SessionSteered,
    },
    session::{MAX_QUEUED_MESSAGES, OnBusy, turn_run_id},
};

use crate::{
    Effect, Followup, Reply, Transition, TurnPlan,
    state::{
        index::{ScheduledJob, TimerIndexEntry},
        keys::{self, RunKey},
        pending_input::{InputKind, ListingPosition, ListingScope},
        run_record::RunRecord,
        session::{MessageStatus, SentMessage, Session},
        trace::Trace,
    },
    step::run::{CLIENT_SOURCE, Run},
};

impl Transition<'_> {
    pub(crate) fn start_queued_turn(
        &mut self,
        key: &RunKey,
        job_key: &Key,
        plan: Option<&TurnPlan>,
    ) -> Result<Reply> {
        let record = RunRecord::find(self.buffer, key)?;
        let session = record
            .filter(|record| record.end.is_none() && !record.is_restored)
            .and_then(|record| record.session);
        let reply = match session.as_ref().and_then(Session::find_startable_message) {
            Some(entry) => self.with_run(key, |run| run.start_queued_turn(entry.seq, plan))?,
            None => Reply::Done,
        };
        if !matches!(reply, Reply::Outdated) {
            self.buffer.clear(job_key.clone());
        }
        Ok(reply)
    }
}

impl Run<'_, '_> {
    /// Stores `message`, unless a message with its nonce is already stored.
    pub fn send_message(
        &mut self,
        message: SessionMessage,
        on_busy: Option<OnBusy>,
        by: Option<String>,
        trace: Option<Box<Trace>>,
        plan: Option<&TurnPlan>,
    ) -> Result<Reply> {
        let (session, nonce_key) = (self.get_session()?, self.key.nonce_key(&message.nonce));
        if let Some(sent_message) = self.transition.buffer.read::<SentMessage>(&nonce_key)? {
            return self.check_same_message(sent_message, message);
        }
        self.check_open()?;
        if !session.is_busy() {
            return self.start_turn(message, trace, plan);
        }
        if on_busy != Some(OnBusy::Interrupt)
            && let Some((run, call_id)) = self.find_pending_question(&session)?
        {
            let answer = QuestionAnswered { call_id, text: message.text.clone(), by };
            return self.answer_with_message(&session, message, run, answer);
        }
        let on_busy = on_busy.map_or_else(|| self.read_agent_on_busy(&session), Ok)?;
        self.queue_message(&session, message, on_busy)
    }

    fn check_same_message(
        &mut self,
        sent_message: SentMessage,
        message: SessionMessage,
    ) -> Result<Reply> {
        let stored_content = match self.load_payload(sent_message.seq)? {
            Payload::SessionMessage(SessionMessage { text, attachments, .. })
            | Payload::SessionQueued(SessionQueued { text, attachments, .. })
            | Payload::SessionSteered(SessionSteered { text, attachments, .. }) => {
                Some((text, attachments))
            }
            Payload::SessionAnswered(answer) => Some((answer.text, Vec::new())),
            _ => None,
        };
        if stored_content == Some((message.text, message.attachments)) {
            return Ok(Reply::MessageSent(sent_message));
        }
        let error_message =
            format!("event {} has this nonce and another message", sent_message.seq);
        Err(Error::Rejected(ErrorReason::EventExists, error_message))
    }

    /// The setting in the definition of the latest turn, since each turn resolves the agent again.
    fn read_agent_on_busy(&mut self, session: &Session) -> Result<OnBusy> {
        let turn =
            self.key.with_id(turn_run_id(&self.key.id, session.turn_count.saturating_sub(1)));
        let Transition { host, buffer, .. } = &mut *self.transition;
        Ok(match RunRecord::find(buffer, &turn)?.filter(|record| !record.is_erased) {
            Some(record) => {
                host.as_read_only()
                    .load_definition(buffer, &turn.tenant, &record.definition_hash)?
                    .file
                    .on_busy
            }
            None => self.definition.file.on_busy,
        })
    }

    /// The run and the call id of the running turn's oldest question, unless the turn is about to end.
    fn find_pending_question(&mut self, session: &Session) -> Result<Option<(RunKey, String)>> {
        let turn_id = session.get_active_run_id(&self.key.id);
        let Some(turn_id) = turn_id.filter(|_| !session.has_queued(OnBusy::Interrupt)) else {
            return Ok(None);
        };
        let prefix =
            InputKind::Question.build_listing_prefix(&self.key.tenant, ListingScope::Run(&turn_id));
        let range = KeyRange::from_prefix(&prefix);
        let Some((key, call_id)) = self.transition.buffer.scan(&range, 1).pop() else {
            return Ok(None);
        };
        let (_, run_id, _): ListingPosition = keys::unpack_suffix(&range, &key)?;
        let run = self.key.with_id(run_id);
        // A run's end can take several transitions to remove its questions.
        if run.has_ended(self.transition.buffer) {
            return Ok(None);
        }
        Ok(Some((run, decode(&call_id)?)))
    }

    fn answer_with_message(
        &mut self,
        session: &Session,
        message: SessionMessage,
        run: RunKey,
        answer: QuestionAnswered,
    ) -> Result<Reply> {
        if !message.attachments.is_empty() {
            let cause = "this message would answer a question, and an answer can have only text";
            return Err(Error::invalid("attachments", cause));
        }
        let (turn, seq) = (session.turn_count - 1, self.record.next_seq);
        let SessionMessage { text, nonce, .. } = message;
        let (run_id, call_id) = (run.id.to_string(), answer.call_id.clone());
        let origin =
            self.build_singleton_origin(&format!("turn:{turn}:answered:{seq}"), CLIENT_SOURCE);
        let payload =
            Payload::SessionAnswered(SessionAnswered { turn, text, nonce, run_id, call_id });
        self.record_event(origin, payload)?;
        self.followups.push(Followup::AnswerQuestion { run, answer });
        Ok(Reply::MessageSent(SentMessage { turn, seq, status: MessageStatus::Answered }))
    }

    fn queue_message(
        &mut self,
        session: &Session,
        message: SessionMessage,
        on_busy: OnBusy,
    ) -> Result<Reply> {
        let active_run_id = session.get_active_run_id(&self.key.id);
        let busy_message = match (&active_run_id, on_busy) {
            (Some(run_id), OnBusy::Reject) => Some(format!(
                "the last turn has no reply yet: wait for run {run_id:?}, cancel it, or set `on_busy`"
            )),
            (None, OnBusy::Reject) => {
                Some("an earlier message is queued: wait for its reply, or set `on_busy`".into())
            }
            _ => (session.queue.len() >= MAX_QUEUED_MESSAGES)
                .then(|| format!("{MAX_QUEUED_MESSAGES} messages are queued, which is the limit")),
        };
        if let Some(busy_message) = busy_message {
            return Err(Error::Rejected(ErrorReason::SessionBusy, busy_message));
        }
        let (seq, SessionMessage { text, nonce, attachments, .. }) =
            (self.record.next_seq, message);
        let origin = self.build_singleton_origin(&format!("turn:queued:{seq}"), CLIENT_SOURCE);
        self.record_event(
            origin,
            Payload::SessionQueued(SessionQueued { text, nonce, attachments, on_busy }),
        )?;
        match (active_run_id.map(|id| self.key.with_id(id)), on_busy) {
            (Some(run), OnBusy::Interrupt) => self.followups.push(Followup::Interrupt { run }),
            (Some(run), OnBusy::Steer) => self.followups.push(Followup::NotifySteering { run }),
            _ => {}
        }
        Ok(Reply::MessageSent(SentMessage { turn: 0, seq, status: MessageStatus::Queued }))
    }

    /// Schedules the job that starts the next turn, if a message waits for one. Only the engine can
    /// resolve the turn's agent and measure its history.
    pub fn schedule_queued_turn(&mut self) {
        let session = self.record.session.as_ref().filter(|_| self.is_open());
        if session.and_then(Session::find_startable_message).is_some() {
            let Transition { host, buffer, effects, now, .. } = &mut *self.transition;
            let job_key =
                keys::timer_index_key(*now, &ScheduledJob::StartQueuedTurn(self.key.clone()));
            let root = Some(self.key.id.clone());
            buffer.write(job_key, &TimerIndexEntry { server_id: host.server_id(), root });
            effects.push(Effect::SchedulePoll(*now));
        }
    }

    fn start_queued_turn(&mut self, seq: u64, plan: Option<&TurnPlan>) -> Result<Reply> {
        let Payload::SessionQueued(SessionQueued { text, nonce, attachments, .. }) =
            self.load_payload(seq)?
        else {
            return Err(Error::Corrupt(format!(
                "event {seq} of {} is not a queued message",
                self.key
            )));
        };
        let message = SessionMessage {
            turn: 0,
            text,
            nonce,
            attachments,
            history: None,
            queued_seq: Some(seq),
        };
        self.start_turn(message, None, plan)
    }
}
