//! The tools `remember`, `recall` and `forget`. A call to one is leased to the memory store.

use runlog_proto::{
    Json,
    memory::{MemoryAnswer, MemoryEntry, MemoryItem, MemoryOp, MemoryRequested},
    v1,
};
use serde_json::{Value, json};

use super::memory_input::MAX_TEXT_BYTES;

/// The tool's name, description and parameter name.
fn describe_tool(op: MemoryOp) -> [&'static str; 3] {
    match op {
        MemoryOp::Recall => [
            "recall",
            "Searches what was remembered in earlier conversations, by keywords.",
            "query",
        ],
        MemoryOp::Remember => {
            ["remember", "Keeps one fact, stated in full, for later conversations.", "text"]
        }
        MemoryOp::Forget => {
            ["forget", "Deletes a memory, by the id that `recall` gave.", "memory_id"]
        }
    }
}

pub fn build_declaration(op: MemoryOp) -> v1::ToolDeclaration {
    let [name, description, parameter] = describe_tool(op);
    let parameters = json!({
        "type": "object",
        "properties": {parameter: {"type": "string", "maxLength": MAX_TEXT_BYTES}},
        "required": [parameter],
        "additionalProperties": false,
    });
    v1::ToolDeclaration {
        name: name.into(),
        description: description.into(),
        parameters: parameters.to_string(),
        ..Default::default()
    }
}

/// The operation of the memory tool named `tool`.
pub fn find_operation(tool: &str) -> Option<MemoryOp> {
    let ops = [MemoryOp::Recall, MemoryOp::Remember, MemoryOp::Forget];
    ops.into_iter().find(|op| describe_tool(*op)[0] == tool)
}

/// Converts a tool call's `arguments` to a store request.
pub fn build_request(op: MemoryOp, arguments: &Json) -> MemoryRequested {
    let arguments: Value = arguments.decode().unwrap_or_default();
    let argument = arguments[describe_tool(op)[2]].as_str().unwrap_or_default();
    match op {
        MemoryOp::Recall => MemoryRequested::recall(argument),
        MemoryOp::Remember => MemoryRequested::remember(vec![MemoryEntry::fact(argument)]),
        MemoryOp::Forget => MemoryRequested::forget(vec![argument.into()]),
    }
}

/// Converts the store's `answer` to the tool result that the model receives.
pub fn build_tool_result(answer: MemoryAnswer) -> Json {
    let summarize_item = |item: MemoryItem| {
        let fields = [
            ("id", Some(item.id)),
            ("memory", Some(item.text)),
            ("since", item.valid_at),
            ("until", item.invalid_at),
        ];
        Value::from_iter(fields.into_iter().filter_map(|(name, value)| Some((name, value?))))
    };
    Json::from(match answer {
        MemoryAnswer::Recalled { items } => items.into_iter().map(summarize_item).collect(),
        MemoryAnswer::Remembered { ids, pending, .. } => {
            json!({"saved": pending || !ids.is_empty(), "ids": ids})
        }
        MemoryAnswer::Forgotten { deleted } => json!({"deleted": deleted}),
    })
}
