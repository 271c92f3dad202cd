//! Calls to the tool `ask_user`, whose result is a person's answer.

use runlog_common::{
    bounds::seconds_to_millis,
    error::{Error, Result},
};
use runlog_proto::{
    Json,
    catalog::{
        ASK_USER_TOOL, Ledger, Payload, Question, QuestionAnswered, QuestionAsked, QuestionExpired,
        error_type,
    },
    guard::Stage,
};
use serde_json::Value;

use super::{pending_input::format_responder, tool_calls::get_tool_work};
use crate::{
    Failure,
    guards::GuardSubject,
    state::{
        call::{Call, Work},
        pending_input::InputKind,
    },
    step::run::{CLIENT_SOURCE, EventOrigin, Run},
};

impl Run<'_, '_> {
    pub fn is_question(&self, call: &Call) -> bool {
        self.definition.file.ask_user.is_some()
            && matches!(&call.work, Work::Tool(tool) if tool.step.is_none() && tool.name == ASK_USER_TOOL)
    }

    /// Makes the ready `call` wait for its answer. A restored run may have the answer already.
    pub(super) fn ask_question(&mut self, call: &mut Call) -> Result<()> {
        self.exit_phase(call)?;
        let tool = get_tool_work(call)?;
        if let Some(seq) = tool.answer_seq {
            return self.finish_question(call.clone(), seq);
        }
        let call_id = tool.call_id.clone();
        // An answer identifies its call by `call_id`, so a delayed duplicate must not match another
        // call.
        let keys = [self.key.question_key(&call_id), self.key.answer_key(&call_id)];
        if keys.map(|key| self.transition.buffer.get(&key)) != [None, None] {
            let message = format!("an earlier question has the call id {call_id:?}");
            return self.fail_tool_call(
                call.clone(),
                &Failure::new(error_type::INVALID_ARGUMENTS, message),
            );
        }
        let Question { question, choices, expiry_s } =
            self.load_tool_request(call)?.arguments.decode().map_err(|error| {
                Error::Corrupt(format!("the validated arguments of {}: {error}", call.id))
            })?;
        let agent_expiry_s =
            self.definition.file.ask_user.as_ref().and_then(|settings| settings.expiry_s);
        let expiry_ms =
            [expiry_s, agent_expiry_s].into_iter().flatten().map(seconds_to_millis).min();
        // A run that is restored asks again, so the id includes the seq.
        let suffix = format!("approval:question:{}", self.record.next_seq);
        let payload =
            Payload::QuestionAsked(QuestionAsked { call_id, question, choices, expiry_ms });
        self.record_pending_input(call, &suffix, payload, expiry_ms)
    }

    pub fn answer_question(&mut self, answer: QuestionAnswered) -> Result<()> {
        self.check_not_restored()?;
        let answer_seq =
            self.transition.buffer.read::<u64>(&self.key.answer_key(&answer.call_id))?;
        if let Some(call) = self.find_waiting_call(InputKind::Question, &answer.call_id)? {
            return self.close_question(call, Payload::QuestionAnswered(answer));
        }
        let answer_seq = answer_seq.filter(|_| !self.record.is_erased);
        let state = match answer_seq.map(|seq| self.load_payload(seq)).transpose()? {
            Some(Payload::QuestionAnswered(recorded)) if recorded.text == answer.text => {
                return Ok(());
            }
            Some(Payload::QuestionAnswered(recorded)) => {
                format!("was answered already{}", format_responder(&recorded.by))
            }
            Some(_) => "expired before it was answered".into(),
            None => self.describe_unanswered_call("an answer"),
        };
        Err(self.build_not_pending_error(&answer.call_id, &state))
    }

    pub(super) fn expire_question(&mut self, call: Call) -> Result<()> {
        let call_id = get_tool_work(&call)?.call_id.clone();
        self.close_question(call, Payload::QuestionExpired(QuestionExpired { call_id }))
    }

    /// Records `payload`, the answer or the expiry, and the call's result.
    fn close_question(&mut self, mut call: Call, payload: Payload) -> Result<()> {
        self.exit_phase(&mut call)?;
        self.put_call(call.clone());
        let mut origin = EventOrigin::from_call(&call, "decision:answer");
        if matches!(payload, Payload::QuestionAnswered(_)) {
            origin.source = CLIENT_SOURCE.into();
        }
        let seq = self.record_event(origin, payload)?.envelope.seq;
        let call = self.load_call(call.key)?;
        self.finish_question(call, seq)
    }

    fn finish_question(&mut self, call: Call, answer_seq: u64) -> Result<()> {
        let Payload::QuestionAnswered(answer) = self.load_payload(answer_seq)? else {
            let failure =
                Failure::new(error_type::QUESTION_EXPIRED, "the user did not answer in time");
            return self.fail_tool_call(call, &failure);
        };
        let result = Json::from(Value::from(answer.text));
        match self.is_guarded(Stage::Input) || self.is_guarded(Stage::ToolResult) {
            true => self.evaluate_guards(call, GuardSubject::ToolResult(result), Ledger::STEP),
            false => self.record_tool_success(call, result, Ledger::STEP),
        }
    }
}
