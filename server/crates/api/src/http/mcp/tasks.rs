//! A run as an MCP task, and its questions as the task's input requests.

use rmcp::model::{
    DetailedTask, InputRequest, InputResponses, JsonObject, Task, TaskPayload, TaskStatus,
};
use runlog_common::{error::Error, names};
use runlog_proto::v1;
use serde_json::{Value, json};

use super::{handler::Handler, tools::convert_outcome};
use crate::http::{ApiError, Rpc, error::ignore_not_pending};

const POLL_INTERVAL_MS: u64 = 1_000;
const DECLINED_ANSWER: &str = "The user declined to answer.";

/// The status is `working`, even if the run has ended: only `tasks/get` can carry a result.
pub fn build_task(run: &v1::Run) -> Task {
    let created_at = run.started_at.unwrap_or_default();
    let updated_at = run.ended_at.unwrap_or(created_at);
    let mut task =
        Task::new(&run.run_id, TaskStatus::Working, created_at.to_string(), updated_at.to_string());
    let waits = run.waiting_for.iter().map(|wait| match wait.name.as_str() {
        "" => wait.kind.clone(),
        name => format!("{} ({name})", wait.kind),
    });
    let waits = Vec::from_iter(waits).join(", ");
    task.status_message = (!waits.is_empty()).then(|| format!("waiting for: {waits}"));
    task.with_poll_interval_ms(POLL_INTERVAL_MS)
}

fn build_input_key(question: &v1::Question) -> String {
    format!("{}/{}", question.run_id, question.call_id)
}

fn build_input_request(question: &v1::Question) -> InputRequest {
    // An `enum` would exclude the other answers, which are valid too.
    let description = match question.choices.as_slice() {
        [] => "Your answer.".into(),
        choices => format!("Your answer, such as: {}", choices.join("; ")),
    };
    let schema = json!({
        "type": "object",
        "properties": {"answer": {"type": "string", "description": description}},
        "required": ["answer"],
    });
    let request = json!({
        "method": "elicitation/create",
        "params": {"mode": "form", "message": question.question, "requestedSchema": schema},
    });
    serde_json::from_value(request).expect("the request is a valid elicitation")
}

/// Converts the result of an elicitation to the text that the model receives.
fn parse_answer(response: &Value) -> Result<String, Error> {
    let content = &response["content"];
    match response["action"].as_str() {
        Some("accept") if content.is_object() => {
            Ok(content["answer"].as_str().map_or_else(|| content.to_string(), String::from))
        }
        Some("decline" | "cancel") => Ok(DECLINED_ANSWER.into()),
        _ => Err(Error::invalid(
            "inputResponses",
            "expected the action `accept` with `content`, `decline` or `cancel`",
        )),
    }
}

impl Handler {
    /// If the client `supports_forms`, pending questions make the task `input_required`.
    pub async fn read_task(
        &self,
        run_id: String,
        supports_forms: bool,
    ) -> Result<DetailedTask, ApiError> {
        let response = self.client.call_rpc(Rpc::get_run, v1::GetRunRequest { run_id }).await?;
        let run = response.run.unwrap_or_default();
        let payload = match &run.outcome {
            Some(outcome) if outcome.kind == "cancelled" => TaskPayload::Cancelled,
            Some(outcome) => {
                let result = serde_json::to_value(convert_outcome(&run.run_id, outcome));
                let result = result.and_then(serde_json::from_value::<JsonObject>);
                TaskPayload::Completed { result: result.expect("a tool's result is a JSON object") }
            }
            None if supports_forms => match self.list_questions(&run.run_id).await?.as_slice() {
                [] => TaskPayload::Working,
                questions => {
                    let requests = questions
                        .iter()
                        .map(|question| (build_input_key(question), build_input_request(question)));
                    TaskPayload::InputRequired { input_requests: requests.collect() }
                }
            },
            None => TaskPayload::Working,
        };
        Ok(DetailedTask::new(build_task(&run), payload))
    }

    /// Returns the oldest pending questions of a run and its descendants. The others follow once
    /// these are answered.
    async fn list_questions(&self, run_id: &str) -> Result<Vec<v1::Question>, ApiError> {
        // An empty id would select every run.
        names::check_run_id(run_id)?;
        let request = v1::ListQuestionsRequest { run_id: run_id.into(), ..Default::default() };
        Ok(self.client.call_rpc(Rpc::list_questions, request).await?.questions)
    }

    /// Ignores the responses to questions that are not pending, as MCP requires.
    pub async fn answer_questions(
        &self,
        run_id: &str,
        responses: &InputResponses,
    ) -> Result<(), ApiError> {
        let questions = self.list_questions(run_id).await?;
        if questions.is_empty() {
            // Reports an unknown task.
            self.client.call_rpc(Rpc::get_run, v1::GetRunRequest { run_id: run_id.into() }).await?;
        }
        for question in questions {
            if let Some(response) = responses.get(&build_input_key(&question)) {
                let (run_id, call_id, text) =
                    (question.run_id, question.call_id, parse_answer(response)?);
                let request = v1::AnswerQuestionRequest { run_id, call_id, text };
                ignore_not_pending(self.client.call_rpc(Rpc::answer_question, request).await)?;
            }
        }
        Ok(())
    }
}
