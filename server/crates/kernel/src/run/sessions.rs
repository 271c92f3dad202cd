//! Sessions. A session is a run that executes no algorithm. Each turn is a child run with the
//! agent's current definition. Model requests include earlier turns by reference.

use std::sync::Arc;

use runlog_agent::{Definition, is_inline};
use runlog_common::error::{Error, ErrorReason, Result};
use runlog_proto::{
    Json,
    catalog::{ContextSummary, LlmRequested, Outcome, OutcomeKind, Payload, ToolsHeld},
    ids,
    model::{Message, Part, Resume, Role, Usage},
    session::{
        ALGO_PREFIX, History, HistorySize, OnBusy, SessionInput, SessionMessage, SessionRedefined,
        SessionReply, answer_text, turn_run_id,
    },
};
use serde::Serialize;

use super::lifecycle::NewRun;
use crate::{
    Followup, Reply,
    budget::token_bounds::calculate_token_bound,
    state::{
        log::Envelope,
        restored::format_incarnation,
        session::{MessageStatus, QueueEntry, SentMessage, Session, Turn},
        trace::Trace,
    },
    step::run::{CLIENT_SOURCE, ENGINE_SOURCE, EventOrigin, Run},
};

/// The tag of the model calls that form a turn's main conversation.
pub(super) const MAIN_TAG: &str = "main";
/// The provider's state id is stored in the run record, so its size is limited.
const MAX_STATE_ID_BYTES: usize = 256;

/// What the engine has prepared for the next turn of a session.
pub struct TurnPlan {
    /// The session's `next_seq` when the plan was made.
    pub next_seq: u64,
    pub definition: Arc<Definition>,
    pub history: HistorySize,
    /// The seqs of the messages that are about to be added to the history, and that guards may not
    /// have checked.
    pub unchecked_seqs: Vec<u64>,
    /// The tools with a call whose outcome is unknown, and for which the session has no hold.
    pub unknown_outcome_tools: Vec<String>,
    /// Why the agent cannot run. A queued message has been acknowledged, so it still gets a turn,
    /// which is cancelled with this reason.
    pub failure: Option<String>,
}

#[derive(Serialize)]
struct TurnInput<'a> {
    task: &'a str,
    #[serde(skip_serializing_if = "<[Part]>::is_empty")]
    attachments: &'a [Part],
}

impl Run<'_, '_> {
    pub(super) fn get_session(&self) -> Result<Session> {
        self.record
            .session
            .clone()
            .ok_or_else(|| Error::NotFound(format!("{} is not a session", self.key)))
    }

    /// Records `message` and starts its turn. No turn may be running.
    pub(super) fn start_turn(
        &mut self,
        mut message: SessionMessage,
        trace: Option<Box<Trace>>,
        plan: Option<&TurnPlan>,
    ) -> Result<Reply> {
        let session = self.get_session()?;
        let Some(plan) = plan.filter(|plan| plan.next_seq == self.record.next_seq) else {
            return Ok(Reply::Outdated);
        };
        message.history = Some(self.complete_history(plan)?);
        let sent_message = SentMessage {
            turn: session.turn_count,
            seq: self.record.next_seq,
            status: MessageStatus::Started,
        };
        let input =
            Json::encode(&TurnInput { task: &message.text, attachments: &message.attachments });
        let input = input.map_err(|error| Error::invalid("message", error))?;
        let key = self.key.with_id(turn_run_id(&self.key.id, sent_message.turn));
        if self.transition.buffer.get(&key.record_key()).is_some() {
            return Err(Error::Rejected(ErrorReason::RunExists, format!("{key} exists already")));
        }
        self.transition.retain_definitions(&key, &plan.definition.hash)?;
        let mut new_run =
            NewRun::new(key.clone(), plan.definition.clone(), input, session.turn_budget);
        new_run.record.tag = Some(format!("turn:{}", sent_message.turn));
        new_run.record.trace = trace;
        new_run.record.turn =
            Some(self.build_next_turn(&session, sent_message.seq, message.history));
        let origin =
            self.build_singleton_origin(&format!("turn:{}", sent_message.turn), CLIENT_SOURCE);
        let event = self.record_event(
            origin,
            Payload::SessionMessage(SessionMessage { turn: sent_message.turn, ..message }),
        )?;
        let session = self.get_session()?;
        new_run
            .record
            .turn
            .iter_mut()
            .for_each(|turn| turn.may_be_steered = session.has_queued(OnBusy::Steer));
        // Such a turn must not call anything before its followup ends it.
        new_run.is_halted = plan.failure.is_some() || session.has_queued(OnBusy::Interrupt);
        self.start_child(&event.envelope.id, new_run)?;
        if let Some(reason) = plan.failure.clone() {
            self.followups.push(Followup::Cancel { run: key, reason });
        } else if session.has_queued(OnBusy::Interrupt) {
            self.followups.push(Followup::Interrupt { run: key });
        }
        Ok(Reply::MessageSent(sent_message))
    }

    /// Records the redactions and holds that the earlier turns need, and returns the history's
    /// size.
    fn complete_history(&mut self, plan: &TurnPlan) -> Result<HistorySize> {
        /// An upper bound on the tokens of the placeholder for an unchecked message.
        const PLACEHOLDER_TOKENS: u64 = 64;
        plan.unchecked_seqs.iter().try_for_each(|seq| self.redact_unchecked_message(*seq))?;
        if !plan.unknown_outcome_tools.is_empty() {
            let reason = "a call to this tool in an earlier turn may have taken effect".into();
            self.hold_tools(ToolsHeld { tools: Some(plan.unknown_outcome_tools.clone()), reason })?;
        }
        let placeholder_tokens = PLACEHOLDER_TOKENS * plan.unchecked_seqs.len() as u64;
        Ok(HistorySize {
            tokens: plan.history.tokens.saturating_add(placeholder_tokens),
            ..plan.history
        })
    }

    /// Makes later turns use `file`, or the stored agent if it is `None`. Returns false if nothing
    /// changed.
    pub fn redefine_session(&mut self, file: Option<&Json>) -> Result<bool> {
        let current_file =
            match self.get_session()?.agent_seq.map(|seq| self.load_payload(seq)).transpose()? {
                Some(Payload::SessionRedefined(agent)) => agent.file,
                _ => {
                    is_inline(&self.definition.hash).then(|| self.definition.resolved.file.clone())
                }
            };
        if current_file.as_ref() == file || !self.is_open() {
            return Ok(false);
        }
        self.check_not_restored()?;
        let id = ids::derived(&format!("{}/agent", self.key.id), self.record.next_seq as u32);
        let payload = Payload::SessionRedefined(SessionRedefined { file: file.cloned() });
        self.record_event(EventOrigin::new(id, "", CLIENT_SOURCE), payload).map(|_| true)
    }

    /// Builds the conversation state for the turn whose message is at `seq`.
    pub fn build_next_turn(&self, session: &Session, seq: u64, size: Option<HistorySize>) -> Turn {
        // For a session of formats 1 to 3, the provider's state lacks the failed turns.
        let state_id =
            session.state_id.clone().filter(|_| size.is_some() == session.history.is_some());
        Turn {
            history: History {
                session_id: self.key.id.to_string(),
                // It changes when a turn is erased, which invalidates workers' cached copies.
                incarnation: format_incarnation(
                    self.record.incarnation ^ u64::from(self.record.scrub_count),
                ),
                next_seq: seq,
                messages: session.message_count,
                summary_seq: session.summary_seq,
                full_messages: size.map_or(0, |size| size.messages),
            },
            token_bound: size.map_or(session.token_bound, |size| size.tokens),
            resume: state_id.map(|state_id| Resume { state_id, covered: session.message_count }),
            state_id: None,
            may_be_steered: false,
        }
    }

    /// Returns the turn, or `None` for a fork of a turn, which must not modify the session.
    pub fn get_session_turn(&self) -> Option<&Turn> {
        let is_ancestor =
            |id: &str| self.record.ancestors.iter().any(|ancestor| *ancestor.id == *id);
        self.record.turn.as_ref().filter(|turn| is_ancestor(&turn.history.session_id))
    }

    /// Records the reply, if the child that has ended is this session's turn.
    pub fn record_session_reply(
        &mut self,
        child: &str,
        outcome: &Outcome,
        turn: Option<Turn>,
    ) -> Result<()> {
        let Some(session) = &self.record.session else { return Ok(()) };
        if session.get_active_run_id(&self.key.id).as_deref() != Some(child) {
            return Ok(());
        }
        let (turn_number, steered_seqs) = (session.turn_count - 1, session.steered_seqs.clone());
        for seq in turn.iter().map(|turn| turn.history.next_seq).chain(steered_seqs) {
            self.redact_unchecked_message(seq)?;
        }
        let reply = SessionReply {
            turn: turn_number,
            text: if outcome.value == Json::null() {
                String::new()
            } else {
                answer_text(&outcome.value)
            },
            kind: outcome.kind,
            reason: outcome.reason.clone(),
            run_id: child.into(),
            state_id: turn.and_then(|turn| turn.state_id),
        };
        let cause = ids::end_of_child(child);
        let origin = EventOrigin {
            cause: &cause,
            ..self.build_singleton_origin(&format!("reply:{}", reply.turn), ENGINE_SOURCE)
        };
        self.record_event(origin, Payload::SessionReply(reply))?;
        self.schedule_queued_turn();
        Ok(())
    }

    pub fn close_session(&mut self, reason: &str) -> Result<()> {
        let value = serde_json::json!({"turns": self.get_session()?.turn_count});
        self.end_run(
            Outcome { reason: Some(reason.into()), ..Outcome::success(value) },
            "",
            CLIENT_SOURCE,
        )
    }

    /// Sets `request.history` for each conversation that a turn opens, overwriting any value that
    /// the caller set.
    pub fn add_history(&self, LlmRequested { request, conv, tag }: &mut LlmRequested) {
        let turn = self
            .record
            .turn
            .as_ref()
            .filter(|turn| conv.is_none() && turn.count_history_messages() > 0);
        request.history = turn.map(|turn| turn.history.clone());
        if let Some(turn) = turn.filter(|_| tag == MAIN_TAG) {
            request.resume.clone_from(&turn.resume);
        }
    }

    /// A child that receives a turn's input unchanged, as from a router, inherits the turn.
    pub fn propagate_turn(&mut self, new_run: &mut NewRun) -> Result<()> {
        if self.record.turn.is_some()
            && matches!(self.load_payload(0)?, Payload::RunStarted(run_started) if run_started.input == new_run.input)
        {
            new_run.record.turn.clone_from(&self.record.turn);
        }
        Ok(())
    }

    /// Copies a summary of earlier turns to the session, for later turns. Its cost is counted only
    /// in this run.
    pub fn share_summary(&mut self, tag: &str, event: &Envelope, summary: &ContextSummary) {
        // One more for the system prompt.
        let covers_history =
            |turn: &&Turn| tag == MAIN_TAG && summary.upto <= turn.count_history_messages() + 1;
        if let Some(turn) = self.get_session_turn().filter(covers_history) {
            self.followups.push(Followup::RecordSummary {
                session: self.key.with_id(&*turn.history.session_id),
                cause: event.id.clone(),
                summary: ContextSummary {
                    usage: Usage::default(),
                    cost: None,
                    rates: Vec::new(),
                    ..summary.clone()
                },
            });
        }
    }

    pub fn record_summary(&mut self, cause: &str, summary: ContextSummary) -> Result<()> {
        let origin = EventOrigin {
            cause,
            ..self
                .build_singleton_origin(&format!("summary:{}", self.record.next_seq), ENGINE_SOURCE)
        };
        self.record_event(origin, Payload::SessionSummary(summary)).map(drop)
    }

    /// The part of [`Run::fold_event`] that concerns sessions.
    pub fn fold_session(&mut self, event: &Envelope, payload: &Payload) {
        match (payload, &mut self.record.session, &mut self.record.turn) {
            (Payload::RunStarted(run_started), session, _)
                if run_started.algo.starts_with(ALGO_PREFIX) =>
            {
                let SessionInput { title, turn_budget, model, .. } =
                    run_started.input.decode().unwrap_or_default();
                *session = Some(Session { title, turn_budget, model, ..Session::default() });
            }
            (Payload::SessionMessage(message), Some(session), _) => {
                session.turn_count += 1;
                session.queue.retain(|entry| Some(entry.seq) != message.queued_seq);
                session.steered_seqs.clear();
                session.history = message.history.map(|size| (event.seq, size)).or(session.history);
                session.pending_message_tokens =
                    Some(calculate_token_bound(&[message.clone().into()]));
            }
            (Payload::SessionQueued(message), Some(session), _) => {
                session.queue.push(QueueEntry { seq: event.seq, on_busy: message.on_busy });
            }
            (Payload::SessionSteered(message), Some(session), _) => {
                session.queue.retain(|entry| entry.seq != message.queued_seq);
                session.steered_seqs.push(message.queued_seq);
            }
            (Payload::TaskRedacted(redacted_task), Some(session), _) => {
                let redacted_tokens =
                    calculate_token_bound(&[Message::new(Role::User, &redacted_task.text)]);
                session.pending_message_tokens = session
                    .pending_message_tokens
                    .map(|message_tokens| message_tokens.max(redacted_tokens));
            }
            (Payload::SessionReply(reply), Some(session), _) => {
                if let (Some(message_tokens), OutcomeKind::Success) =
                    (session.pending_message_tokens.take(), reply.kind)
                {
                    let reply_tokens =
                        calculate_token_bound(&[Message::new(Role::Assistant, &reply.text)]);
                    session.token_bound = session
                        .token_bound
                        .saturating_add(message_tokens)
                        .saturating_add(reply_tokens);
                    session.message_count += 2;
                    session.state_id.clone_from(&reply.state_id);
                } else if session.history.is_some() {
                    session.state_id = None;
                }
            }
            // The provider's state lacks the notice.
            (Payload::ToolNotice(_), Some(session), _) => session.state_id = None,
            (Payload::SessionRedefined(_), Some(session), _) => session.agent_seq = Some(event.seq),
            (Payload::SessionSummary(_), Some(session), _) => session.summary_seq = Some(event.seq),
            (Payload::LlmCompleted(reply), _, Some(turn)) if reply.tag == MAIN_TAG => {
                turn.state_id = reply.state_id.clone().filter(|id| id.len() <= MAX_STATE_ID_BYTES);
            }
            _ => {}
        }
    }
}
