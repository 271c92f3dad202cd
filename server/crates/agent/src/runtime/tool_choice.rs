//! The parameter `tool_choice`, in the form of any API.

use serde_json::{Value, json};

pub enum ToolChoice<'a> {
    Auto,
    None,
    Required,
    Tool(&'a str),
}

/// Returns `None` for a provider-specific form.
pub fn parse_choice(value: &Value) -> Option<ToolChoice<'_>> {
    Some(match value.as_str().or(value["type"].as_str())? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" | "any" => ToolChoice::Required,
        "function" | "tool" => {
            ToolChoice::Tool(value.get("function").unwrap_or(value)["name"].as_str()?)
        }
        _ => return None,
    })
}

/// Allows the model to answer without a tool call. A choice that forces no call is unchanged.
pub fn relax_tool_choice(value: &mut Value) {
    if let Some(ToolChoice::Required | ToolChoice::Tool(_)) = parse_choice(value) {
        *value = match value.get("disable_parallel_tool_use") {
            Some(flag) => json!({"type": "auto", "disable_parallel_tool_use": flag}),
            None => "auto".into(),
        };
    }
    for pointer in ["/mode", "/allowed_tools/mode"] {
        if let Some(mode) = value.pointer_mut(pointer) {
            *mode = "auto".into();
        }
    }
}
