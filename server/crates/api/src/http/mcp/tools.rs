//! An agent as a tool, and a run's outcome as a tool's result.

use std::sync::Arc;

use rmcp::model::{CallToolResult, ContentBlock, JsonObject, MetaObject, Tool};
use runlog_config::McpAgentConfig;
use runlog_proto::v1;
use serde_json::{Value, json};

const RUN_ID_META_KEY: &str = "runlog/run_id";

/// The default excludes `messages`, with which a caller could replace the system prompt.
pub fn get_input_schema(config: &McpAgentConfig) -> Value {
    config.input_schema.clone().unwrap_or_else(|| {
        json!({
            "type": "object",
            "properties": {"task": {"type": "string", "description": "What the agent should do."}},
            "required": ["task"],
            "additionalProperties": false,
        })
    })
}

pub fn build_tool(name: &str, config: &McpAgentConfig, definition: &Value) -> Tool {
    let description = config.description.as_deref().or(definition["description"].as_str());
    let description = description.map_or_else(|| format!("Runs the agent {name}."), String::from);
    let input_schema = get_input_schema(config).as_object().cloned().unwrap_or_default();
    let mut tool = Tool::new(name.to_owned(), description, Arc::new(input_schema));
    tool.output_schema = definition["output_schema"].as_object().cloned().map(Arc::new);
    tool
}

pub fn build_error_result(message: String) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(message)])
}

pub fn convert_outcome(run_id: &str, outcome: &v1::Outcome) -> CallToolResult {
    let result = match (outcome.kind.as_str(), &outcome.reason) {
        ("success", _) => convert_value(&outcome.value),
        (kind, Some(reason)) => build_error_result(format!("{kind}: {reason}")),
        (kind, None) => build_error_result(kind.into()),
    };
    let meta = JsonObject::from_iter([(RUN_ID_META_KEY.to_owned(), Value::from(run_id))]);
    result.with_meta(Some(MetaObject(meta)))
}

/// A value with `text` is an answer, whose structured form is `output`. Any other is sent whole.
fn convert_value(json: &str) -> CallToolResult {
    let value: Value = serde_json::from_str(json).unwrap_or_default();
    let (text, structured_content) = match value["text"].as_str().or(value.as_str()) {
        Some(text) => (text, value.get("output")),
        None => (json, Some(&value).filter(|value| value.is_object())),
    };
    let mut result = CallToolResult::success(vec![ContentBlock::text(text)]);
    result.structured_content = structured_content.cloned();
    result
}
