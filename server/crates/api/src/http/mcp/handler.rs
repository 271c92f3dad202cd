//! The MCP methods that the server implements.

use std::sync::Arc;

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    handler::server::common::reject_cursor,
    model::{
        CallToolRequestParams, CallToolResponse, CancelTaskParams, GetTaskParams, GetTaskResult,
        Implementation, ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
        Tool, UpdateTaskParams,
    },
    service::RequestContext,
};
use runlog_common::error::Error;
use runlog_engine::Engine;
use runlog_proto::v1;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::tools::build_tool;
use crate::http::{ApiError, Client};

/// Handles one HTTP request.
#[derive(Clone)]
pub struct Handler {
    /// For operations that `client` is already authorized for, and that must not count against the
    /// tenant's request rate again.
    pub engine: Arc<Engine>,
    pub client: Client,
    /// Only revisions before 2026-07-28 have sessions.
    pub session_id: Option<String>,
    /// Ends the response's stream without a further message.
    pub close_token: CancellationToken,
}

impl Handler {
    /// Omits the listed agents that the caller's tenant does not have.
    async fn describe_agents(&self) -> Result<Vec<Tool>, ApiError> {
        let (caller, config) = (self.client.caller(), self.engine.config());
        self.engine.admit_request(&caller.tenant)?;
        let mut tools = Vec::new();
        for (name, agent_config) in &config.http.mcp_agents {
            let request = v1::GetAgentRequest { name: name.clone() };
            let agent = match self.engine.get_agent(caller, request).await {
                Err(Error::NotFound(_)) => continue,
                response => response?.agent.unwrap_or_default(),
            };
            let definition: Value = serde_json::from_str(&agent.definition).unwrap_or_default();
            tools.push(build_tool(name, agent_config, &definition));
        }
        Ok(tools)
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tasks().build())
            .with_server_info(Implementation::new("runlog", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        request: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        reject_cursor(request.as_ref())?;
        Ok(ListToolsResult::with_all_items(self.describe_agents().await?))
    }

    /// rmcp checks a call's headers against the `x-mcp-header` annotations of its input schema.
    fn get_tool(&self, name: &str) -> Option<Tool> {
        Some(build_tool(name, self.engine.config().http.mcp_agents.get(name)?, &Value::Null))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        self.call_agent(request, context).await
    }

    async fn get_task(
        &self,
        request: GetTaskParams,
        context: RequestContext<RoleServer>,
    ) -> Result<GetTaskResult, ErrorData> {
        let elicitation = context.client_capabilities().and_then(|client| client.elicitation);
        let supports_forms = elicitation.is_some_and(|elicitation| elicitation.supports_form());
        Ok(GetTaskResult::new(self.read_task(request.task_id, supports_forms).await?))
    }

    async fn update_task(
        &self,
        request: UpdateTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        Ok(self.answer_questions(&request.task_id, &request.input_responses).await?)
    }

    async fn cancel_task(
        &self,
        request: CancelTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        Ok(self.cancel_run(request.task_id).await?)
    }
}
