//! Validates requests: the conditions under which OpenAI and Anthropic respond with status 400.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::{API_KEY, Api, Request, replies::compute_signature};
use crate::mocks::get_items;

pub fn has_api_key(Request { api, headers, .. }: &Request) -> bool {
    match api {
        Api::Anthropic => headers.get("x-api-key").is_some_and(|key| key == API_KEY),
        _ => headers.get("authorization").is_some_and(|key| *key == format!("Bearer {API_KEY}")),
    }
}

pub fn validate_request(request: &Request) -> Result<()> {
    let body = &request.body;
    ensure!(body["model"].is_string(), "model is required");
    ensure!(body.get("tools").is_none_or(|tools| !get_items(tools).is_empty()), "tools is empty");
    ensure!(body.get("tool_choice").is_none() || body["tools"].is_array(), "no tools to choose");
    for tool in get_items(&body["tools"]) {
        let tool = tool.get("function").unwrap_or(tool);
        validate_identifier(&tool["name"], 64)?;
        let schema = tool.get("input_schema").unwrap_or(&tool["parameters"]);
        ensure!(schema["type"] == "object", "a tool's schema must be of type object");
        let has_no_combinator =
            ["anyOf", "oneOf", "allOf"].iter().all(|key| schema.get(key).is_none());
        ensure!(
            has_no_combinator,
            "a tool's schema must not have anyOf, oneOf or allOf at the top level"
        );
    }
    match request.api {
        Api::OpenaiChat => validate_chat_request(body),
        Api::OpenaiResponses => validate_responses_request(body),
        _ => {
            ensure!(request.headers.contains_key("anthropic-version"), "no anthropic-version");
            validate_anthropic_request(body)
        }
    }
}

fn validate_identifier(value: &Value, max_length: usize) -> Result<&str> {
    let text = value.as_str().unwrap_or_default();
    let has_valid_characters = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    ensure!(
        has_valid_characters && (1..=max_length).contains(&text.len()),
        "{value} does not match the pattern"
    );
    Ok(text)
}

/// Checks that each tool call has exactly one result before the conversation continues.
#[derive(Default)]
struct CallTracker<'a> {
    seen_ids: HashSet<&'a str>,
    pending_ids: HashSet<&'a str>,
}

impl<'a> CallTracker<'a> {
    fn record_call(&mut self, id: &'a Value, name: &Value, arguments: &Value) -> Result<()> {
        let id = validate_identifier(id, 40)?;
        validate_identifier(name, 64)?;
        let parsed_arguments = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        ensure!(
            parsed_arguments.as_ref().unwrap_or(arguments).is_object(),
            "arguments are not an object"
        );
        ensure!(self.seen_ids.insert(id) && self.pending_ids.insert(id), "call ids must be unique");
        Ok(())
    }

    fn record_result(&mut self, id: &'a Value) -> Result<()> {
        ensure!(
            self.pending_ids.remove(validate_identifier(id, 40)?),
            "no call found for the result {id}"
        );
        Ok(())
    }

    fn ensure_none_pending(&self) -> Result<()> {
        ensure!(self.pending_ids.is_empty(), "calls without results: {:?}", self.pending_ids);
        Ok(())
    }
}

/// Strict mode requires `additionalProperties: false` on every object schema.
fn validate_strict_schema(schema: &Value) -> Result<()> {
    if schema["type"] == "object" {
        ensure!(schema["additionalProperties"] == false, "additionalProperties must be false");
    }
    let properties =
        schema["properties"].as_object().into_iter().flat_map(|property_map| property_map.values());
    properties.chain(schema.get("items")).try_for_each(validate_strict_schema)
}

fn validate_openai_format(format: &Value) -> Result<()> {
    if format["strict"] == true { validate_strict_schema(&format["schema"]) } else { Ok(()) }
}

fn validate_chat_request(body: &Value) -> Result<()> {
    ensure!(body.get("stream_options").is_none() || body["stream"] == true, "not streaming");
    validate_openai_format(&body["response_format"]["json_schema"])?;
    let mut calls = CallTracker::default();
    let mut previous_role = &Value::Null;
    for message in get_items(&body["messages"]) {
        // Mistral and the chat templates of many open models require this.
        let follows_input = previous_role == "user" || previous_role == "tool";
        ensure!(message["role"] != "user" || !follows_input, "user cannot follow {previous_role}");
        previous_role = &message["role"];
        ensure!(message["role"] != "assistant" || message["content"] != "", "content is empty");
        ensure!(message["role"] != "tool" || message["content"].is_string(), "a result is text");
        let tool_calls = message.get("tool_calls").map(get_items);
        ensure!(tool_calls.is_none_or(|tool_calls| !tool_calls.is_empty()), "tool_calls is empty");
        ensure!(tool_calls.is_some() || !message["content"].is_null(), "content is required");
        match message["role"].as_str() {
            Some("tool") => calls.record_result(&message["tool_call_id"])?,
            _ => calls.ensure_none_pending()?,
        }
        for call in tool_calls.unwrap_or_default() {
            calls.record_call(
                &call["id"],
                &call["function"]["name"],
                &call["function"]["arguments"],
            )?;
        }
    }
    calls.ensure_none_pending()
}

fn validate_responses_request(body: &Value) -> Result<()> {
    ensure!(body["max_output_tokens"].as_u64().is_none_or(|n| n >= 16), "below the minimum");
    ensure!(body.get("max_tokens").is_none(), "unknown parameter max_tokens");
    validate_openai_format(&body["text"]["format"])?;
    let (input, mut calls) = (get_items(&body["input"]), CallTracker::default());
    for (n, item) in input.iter().enumerate() {
        match item["type"].as_str() {
            Some("function_call") => {
                calls.record_call(&item["call_id"], &item["name"], &item["arguments"])?
            }
            Some("function_call_output") if body["previous_response_id"].is_string() => {
                let id = validate_identifier(&item["call_id"], 40)?;
                ensure!(id.starts_with("call_mock"), "no call found for the result {id}");
            }
            Some("function_call_output") => calls.record_result(&item["call_id"])?,
            Some("reasoning") => {
                let reasoning = item["summary"][0]["text"].as_str().unwrap_or_default();
                ensure!(
                    item["encrypted_content"] == compute_signature(reasoning),
                    "item not found"
                );
                let next_item = input.get(n + 1).and_then(|next_item| next_item.get("id"));
                ensure!(next_item.is_some(), "reasoning was provided without its following item");
            }
            _ => {}
        }
    }
    calls.ensure_none_pending()
}

fn validate_anthropic_request(body: &Value) -> Result<()> {
    let Some(max_tokens) = body["max_tokens"].as_u64() else { bail!("max_tokens is required") };
    let thinking_budget = body["thinking"]["budget_tokens"].as_u64();
    ensure!(
        thinking_budget.is_none_or(|budget| (1024..max_tokens).contains(&budget)),
        "bad budget_tokens"
    );
    ensure!(body.to_string().matches("cache_control").count() <= 4, "too many cache marks");
    validate_strict_schema(&body["output_config"]["format"]["schema"])?;
    let mut calls = CallTracker::default();
    for (index, message) in get_items(&body["messages"]).iter().enumerate() {
        ensure!(message["role"] == ["user", "assistant"][index % 2], "roles must alternate");
        ensure!(!get_items(&message["content"]).is_empty(), "content must not be empty");
        for block in get_items(&message["content"]) {
            let get_text = |name: &str| block[name].as_str().unwrap_or_default();
            match get_text("type") {
                "tool_use" => calls.record_call(&block["id"], &block["name"], &block["input"])?,
                "tool_result" => {
                    let is_text =
                        get_items(&block["content"]).iter().all(|part| part["type"] == "text");
                    ensure!(is_text || block["is_error"] != true, "an error must be all text");
                    calls.record_result(&block["tool_use_id"])?
                }
                "thinking" => ensure!(
                    get_text("signature") == compute_signature(get_text("thinking")),
                    "Invalid `signature` in `thinking` block"
                ),
                "text" => ensure!(!get_text("text").trim().is_empty(), "text must not be blank"),
                _ => {}
            }
            if index % 2 == 0 && get_text("type") != "tool_result" {
                calls.ensure_none_pending()?;
            }
        }
    }
    calls.ensure_none_pending()
}
