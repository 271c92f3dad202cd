//! The `tool_choice` parameter, whose format differs between APIs.

use runlog_agent::tool_choice::{ToolChoice, parse_choice};
use runlog_config::Api;
use serde_json::json;

use super::{
    fields::{Object, set_nested_field},
    tool_names::to_wire_name,
};

pub const TOOL_CHOICE_PARAM: &str = "tool_choice";

/// Rewrites `tool_choice` and `parallel_tool_calls` in the form of `api`.
pub fn translate_tool_choice(body: &mut Object, api: Api) {
    let original_choice = body.get(TOOL_CHOICE_PARAM).cloned().unwrap_or_default();
    let is_anthropic = api == Api::Anthropic;
    if let Some(choice) = parse_choice(&original_choice) {
        let mode = |name: &str| if is_anthropic { json!({"type": name}) } else { name.into() };
        let value = match (choice, api) {
            (ToolChoice::Auto, _) => mode("auto"),
            (ToolChoice::None, _) => mode("none"),
            (ToolChoice::Required, _) => mode(if is_anthropic { "any" } else { "required" }),
            (ToolChoice::Tool(name), Api::Anthropic) => {
                json!({"type": "tool", "name": to_wire_name(name)})
            }
            (ToolChoice::Tool(name), Api::OpenaiResponses) => {
                json!({"type": "function", "name": to_wire_name(name)})
            }
            (ToolChoice::Tool(name), _) => {
                json!({"type": "function", "function": {"name": to_wire_name(name)}})
            }
        };
        body.insert(TOOL_CHOICE_PARAM.into(), value);
        if original_choice["disable_parallel_tool_use"] == true {
            body.insert("parallel_tool_calls".into(), false.into());
        }
    }
    if is_anthropic
        && body.shift_remove("parallel_tool_calls").is_some_and(|flag| flag == false)
        && body.entry(TOOL_CHOICE_PARAM).or_insert(json!({"type": "auto"}))["type"] != "none"
    {
        set_nested_field(body, TOOL_CHOICE_PARAM, "disable_parallel_tool_use", true.into());
    }
}

#[cfg(test)]
mod tests {
    use runlog_agent::tool_choice::relax_tool_choice;
    use serde_json::Value;

    use super::*;

    fn translate_body(body: Value, api: Api) -> Value {
        let mut body = serde_json::from_value(body).unwrap();
        translate_tool_choice(&mut body, api);
        body.into()
    }

    #[test]
    fn each_api_format_translates_to_the_others() {
        let apis = [Api::OpenaiChat, Api::OpenaiResponses, Api::Anthropic];
        let named_tool_forms = [
            json!({"type": "function", "function": {"name": "t"}}),
            json!({"type": "function", "name": "t"}),
            json!({"type": "tool", "name": "t"}),
        ];
        for forms in
            [named_tool_forms, [json!("required"), json!("required"), json!({"type": "any"})]]
        {
            for original_choice in &forms {
                let translated_forms = apis.map(|api| {
                    translate_body(json!({TOOL_CHOICE_PARAM: original_choice}), api)
                        [TOOL_CHOICE_PARAM]
                        .take()
                });
                assert_eq!(translated_forms, forms);
            }
        }
    }

    #[test]
    fn relaxing_preserves_other_restrictions() {
        let mut single_call_choice = json!({"type": "any", "disable_parallel_tool_use": true});
        relax_tool_choice(&mut single_call_choice);
        let expected =
            json!({TOOL_CHOICE_PARAM: {"type": "auto", "disable_parallel_tool_use": true}});
        assert_eq!(
            translate_body(json!({TOOL_CHOICE_PARAM: single_call_choice}), Api::Anthropic),
            expected
        );
        assert_eq!(translate_body(json!({"parallel_tool_calls": false}), Api::Anthropic), expected);

        let mut allowed_tools_choice =
            json!({"type": "allowed_tools", "mode": "required", "tools": []});
        relax_tool_choice(&mut allowed_tools_choice);
        assert_eq!(
            allowed_tools_choice,
            json!({"type": "allowed_tools", "mode": "auto", "tools": []})
        );
        let mut none_choice = json!("none");
        relax_tool_choice(&mut none_choice);
        assert_eq!(none_choice, "none");
    }
}
