//! `tools/call`: starts a run, reports its progress, and cancels it.

use futures::TryStreamExt;
use rmcp::{
    ErrorData, RoleServer,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ClientCapabilities,
        CreateTaskResult, ProgressNotificationParam, RequestId,
    },
    service::RequestContext,
};
use runlog_common::{error::Error, hash::hash_text};
use runlog_config::{TaskSupport, json_schema::Schema};
use runlog_proto::v1;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    handler::Handler,
    tasks::build_task,
    tools::{build_error_result, convert_outcome, get_input_schema},
};
use crate::http::{ApiError, Rpc};

/// The label by which any server finds the run of a request that a notification cancels.
const REQUEST_LABEL: &str = "mcp_request";
const REQUEST_CANCEL_REASON: &str = "the MCP client cancelled its request";
const TASK_CANCEL_REASON: &str = "the MCP client cancelled the task";

impl Handler {
    pub async fn call_agent(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let agent = request.name.into_owned();
        let Some(config) = self.engine.config().http.mcp_agents.get(&agent).cloned() else {
            return Err(
                ApiError::from(Error::NotFound(format!("there is no tool {agent:?}"))).into()
            );
        };
        let supports_tasks =
            context.client_capabilities().is_some_and(|client| client.supports_tasks());
        if config.task_support == TaskSupport::Required && !supports_tasks {
            let capabilities = ClientCapabilities::builder().enable_tasks().build();
            return Err(ErrorData::missing_required_client_capability(capabilities));
        }
        let input = Value::Object(request.arguments.unwrap_or_default()).to_string();
        // As a result, the violation reaches the client's model, which can correct it.
        if let Some(violation) = find_violation(&get_input_schema(&config), &input) {
            return Ok(CallToolResponse::Complete(build_error_result(violation)));
        }
        let labels = self.build_request_label(&context.id).into_iter().collect();
        let request = v1::StartRunRequest { agent, input, labels, ..Default::default() };
        let response =
            self.client.call_rpc(Rpc::start_run, request).await.map_err(ApiError::from)?;
        let run = response.run.unwrap_or_default();
        if supports_tasks && config.task_support != TaskSupport::Forbidden {
            return Ok(CallToolResponse::Task(CreateTaskResult::new(build_task(&run))));
        }
        Ok(CallToolResponse::Complete(self.wait_for_result(run.run_id, &context).await?))
    }

    async fn wait_for_result(
        &self,
        run_id: String,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallToolResult, ApiError> {
        let caller = self.client.caller();
        let wait_for_end = async {
            self.report_progress(&run_id, context).await;
            self.engine
                .wait_run(caller, v1::WaitRunRequest { run_id: run_id.clone(), wait_ms: 0 })
                .await
        };
        let response = match context.ct.run_until_cancelled(wait_for_end).await {
            Some(Err(Error::Unavailable(cause))) => {
                return Err(
                    Error::Unavailable(format!("{cause}; the run {run_id:?} continues")).into()
                );
            }
            Some(response) => response?,
            None => {
                // A client without a session cancels by disconnecting.
                if self.session_id.is_none() {
                    self.engine.cancel_run(caller, build_cancel_request(run_id)).await?;
                }
                return Ok(build_error_result("the client has disconnected".into()));
            }
        };
        let outcome = response.run.and_then(|run| run.outcome).unwrap_or_default();
        // A request that a notification has cancelled gets no response.
        if self.session_id.is_some() && outcome.reason() == REQUEST_CANCEL_REASON {
            self.close_token.cancel();
        }
        Ok(convert_outcome(&run_id, &outcome))
    }

    /// Notifies the client of the run's steps until the run ends. Returns early if the client has
    /// not asked for progress or if a stream fails, since the result does not depend on it.
    async fn report_progress(
        &self,
        run_id: &str,
        context: &RequestContext<RoleServer>,
    ) -> Option<()> {
        let token = context.meta.get_progress_token()?;
        let request = v1::WatchRunRequest { run_id: run_id.into(), ..Default::default() };
        let mut responses = self.client.call_rpc(Rpc::watch_run, request).await.ok()?;
        loop {
            for event in responses.try_next().await.ok()??.events {
                if let Some(message) = describe_event(&event) {
                    let progress = ProgressNotificationParam::new(token.clone(), event.seq as f64);
                    context.peer.notify_progress(progress.with_message(message)).await.ok()?;
                }
            }
        }
    }

    fn build_request_label(&self, request_id: &RequestId) -> Option<(String, String)> {
        let request = json!([self.session_id.as_ref()?, request_id]);
        Some((REQUEST_LABEL.into(), hash_text(&request.to_string())))
    }

    /// Handles `notifications/cancelled`. A user finds only their own runs.
    pub async fn cancel_request(&self, request_id: &RequestId) -> Result<(), ApiError> {
        let Some(label) = self.build_request_label(request_id) else { return Ok(()) };
        let mut request =
            v1::ListRunsRequest { labels: [label].into(), roots_only: true, ..Default::default() };
        loop {
            let page = self.client.call_rpc(Rpc::list_runs, request.clone()).await?;
            for run in page.runs {
                self.engine
                    .cancel_run(self.client.caller(), build_cancel_request(run.run_id))
                    .await?;
            }
            if page.next_page_token.is_empty() {
                return Ok(());
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn cancel_run(&self, run_id: String) -> Result<(), ApiError> {
        let request = v1::CancelRunRequest { run_id, reason: TASK_CANCEL_REASON.into() };
        self.client.call_rpc(Rpc::cancel_run, request).await?;
        Ok(())
    }
}

fn build_cancel_request(run_id: String) -> v1::CancelRunRequest {
    v1::CancelRunRequest { run_id, reason: REQUEST_CANCEL_REASON.into() }
}

fn find_violation(schema: &Value, arguments: &str) -> Option<String> {
    let schema = Schema::compile(schema).expect("the configuration's schemas are validated");
    schema.find_violation("arguments", arguments)
}

#[derive(Deserialize)]
struct NamedCall {
    name: String,
}

/// Returns a progress message, if `event` starts the run, a call or a wait.
fn describe_event(event: &v1::Event) -> Option<String> {
    // The data of a large call is claimed, and has no name.
    let describe_tool = || match serde_json::from_str::<NamedCall>(&event.data) {
        Ok(call) => format!("the tool {}", call.name),
        Err(_) => "a tool".into(),
    };
    Some(match event.r#type.as_str() {
        "aaa.run.started" => format!("started the run {}", event.run_id),
        "aaa.llm.requested" => "calling the model".into(),
        "aaa.tool.requested" => format!("calling {}", describe_tool()),
        "aaa.approval.requested" => format!("waiting for approval to call {}", describe_tool()),
        "aaa.child.started" => "started a child run".into(),
        "aaa.child.completed" => "a child run has ended".into(),
        "runlog.question.asked" => "waiting for the answer to a question".into(),
        "runlog.run.paused" => "paused".into(),
        _ => return None,
    })
}
