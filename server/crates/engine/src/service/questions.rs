//! RPCs that list and answer the questions of `ask_user`.

use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_kernel::{
    Command,
    state::{log::convert_to_timestamp, pending_input::InputKind},
};
use runlog_proto::{
    catalog::{Payload, QuestionAnswered},
    limits::MAX_INLINE_BYTES,
    v1,
};

use super::pending_input::{InputFilter, WaitingCall};
use crate::{Caller, Engine};

fn build_question_message(call: WaitingCall) -> Result<v1::Question> {
    let Some(Payload::QuestionAsked(asked)) = call.payload else {
        return Err(Error::Corrupt(format!(
            "event {} of {} is not a question",
            call.input.seq, call.run
        )));
    };
    Ok(v1::Question {
        run_id: call.run.id.to_string(),
        call_id: call.call_id,
        question: asked.question,
        choices: asked.choices,
        seq: call.input.seq,
        asked_at: Some(convert_to_timestamp(call.input.requested_at)),
        expires_at: call.input.expires_at.map(convert_to_timestamp),
        agent: call.agent,
        user: call.user,
    })
}

impl Engine {
    pub async fn list_questions(
        &self,
        caller: &Caller,
        request: v1::ListQuestionsRequest,
    ) -> Result<v1::ListQuestionsResponse> {
        let filter = InputFilter {
            kind: InputKind::Question,
            run_id: &request.run_id,
            includes_descendants: true,
            page_token: &request.page_token,
        };
        let (calls, next_page_token) = self.list_waiting_calls(caller, filter).await?;
        let questions = calls.into_iter().map(build_question_message).collect::<Result<_>>()?;
        Ok(v1::ListQuestionsResponse { questions, next_page_token })
    }

    pub async fn answer_question(
        &self,
        caller: &Caller,
        request: v1::AnswerQuestionRequest,
    ) -> Result<v1::AnswerQuestionResponse> {
        let v1::AnswerQuestionRequest { run_id, call_id, text } = request;
        names::check_label("call_id", &call_id)?;
        names::check_length("text", &text, MAX_INLINE_BYTES)?;
        let run = caller.build_run_key(&run_id)?;
        let answer = QuestionAnswered { call_id, text, by: caller.get_subject() };
        self.try_execute_command(Command::AnswerQuestion { run, answer }).await?;
        Ok(v1::AnswerQuestionResponse {})
    }
}
