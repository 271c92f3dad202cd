//! Encodes a reply for each API, as a response body or as stream events.

use runlog_proto::ids;
use serde_json::{Value, json};

use super::{Api, Request};
use crate::mocks::get_items;

/// Its usage is always 100 tokens of prompt, 40 of them cached, and 20 of output.
#[derive(Clone, Default)]
pub struct Reply {
    pub reasoning: Option<String>,
    pub text: String,
    /// Each call's name, and the text of its arguments.
    pub calls: Vec<(String, String)>,
    pub is_truncated: bool,
}

/// Computes the signature that proves that `reasoning` was sent back unchanged.
pub fn compute_signature(reasoning: &str) -> String {
    ids::stable_id("sig_", &[reasoning], 20)
}

/// Splits `text` into the chunks in which it is streamed.
fn split_into_chunks(text: &Value) -> impl Iterator<Item = &str> {
    text.as_str().unwrap_or_default().split_inclusive([' ', ':'])
}

impl Reply {
    pub fn text(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn call(name: &str, arguments: &str) -> Self {
        Self { calls: vec![(name.into(), arguments.into())], ..Self::default() }
    }

    /// Returns `reasons[0]` for a text reply, `reasons[1]` for tool calls and `reasons[2]` for a
    /// truncated reply.
    fn select_finish_reason(&self, reasons: [&'static str; 3]) -> &'static str {
        reasons[if self.is_truncated { 2 } else { usize::from(!self.calls.is_empty()) }]
    }

    pub fn build_body(&self, request: &Request) -> Value {
        let id = |index| format!("call_mock_{}_{index}", request.index);
        let calls =
            self.calls.iter().enumerate().map(|(index, (name, text))| (id(index), name, text));
        let text = Some(&self.text).filter(|text| !text.is_empty());
        match request.api {
            Api::OpenaiChat => {
                let calls = calls.map(|(id, name, arguments)| {
                    let function = json!({"name": name, "arguments": arguments});
                    json!({"id": id, "type": "function", "function": function})
                });
                let message = json!({"role": "assistant", "content": text,
                    "reasoning_content": self.reasoning, "tool_calls": Value::from_iter(calls)});
                let reason = self.select_finish_reason(["stop", "tool_calls", "length"]);
                json!({"choices": [{"message": message, "finish_reason": reason}],
                       "usage": {"prompt_tokens": 100, "completion_tokens": 20,
                                 "prompt_tokens_details": {"cached_tokens": 40}}})
            }
            Api::OpenaiResponses => {
                let is_encrypted_content_requested =
                    get_items(&request.body["include"]) == ["reasoning.encrypted_content"];
                let reasoning = self.reasoning.iter().map(|text| {
                    json!({"type": "reasoning", "id": "rs_1",
                           "summary": [{"type": "summary_text", "text": text}],
                           "encrypted_content": is_encrypted_content_requested.then(|| compute_signature(text))})
                });
                let message = text.map(|text| {
                    json!({"type": "message", "id": "msg_1", "role": "assistant",
                           "content": [{"type": "output_text", "text": text}]})
                });
                let calls = calls.map(|(id, name, arguments)| {
                    json!({"type": "function_call", "id": format!("fc_{id}"), "call_id": id,
                           "name": name, "arguments": arguments})
                });
                let details = self.is_truncated.then(|| json!({"reason": "max_output_tokens"}));
                json!({"id": request.response_id(), "error": null, "incomplete_details": details,
                       "status": self.select_finish_reason(["completed", "completed", "incomplete"]),
                       "output": Value::from_iter(reasoning.chain(message).chain(calls)),
                       "usage": {"input_tokens": 100, "output_tokens": 20,
                                 "input_tokens_details": {"cached_tokens": 40}}})
            }
            _ => {
                let thinking = self.reasoning.iter().map(|text| {
                    json!({"type": "thinking", "thinking": text, "signature": compute_signature(text)})
                });
                let text = text.map(|text| json!({"type": "text", "text": text}));
                let calls = calls.map(|(id, name, arguments)| {
                    let input = serde_json::from_str(arguments).unwrap_or(json!({}));
                    json!({"type": "tool_use", "id": id, "name": name, "input": input})
                });
                json!({"content": Value::from_iter(thinking.chain(text).chain(calls)),
                       "stop_reason": self.select_finish_reason(["end_turn", "tool_use", "max_tokens"]),
                       "usage": {"input_tokens": 50, "cache_read_input_tokens": 40,
                                 "cache_creation_input_tokens": 10, "output_tokens": 20}})
            }
        }
    }

    pub fn build_events(&self, request: &Request) -> Vec<Value> {
        let body = self.build_body(request);
        match request.api {
            Api::OpenaiChat => build_chat_events(&body, request),
            Api::OpenaiResponses => self.build_responses_events(&body),
            _ => self.build_anthropic_events(&body),
        }
    }

    fn build_responses_events(&self, body: &Value) -> Vec<Value> {
        let mut events = vec![json!({"type": "response.created", "response": {"error": null}})];
        for (index, item) in get_items(&body["output"]).iter().enumerate() {
            events.push(json!({"type": "response.output_item.added", "output_index": index,
                               "item": {"type": item["type"], "name": item["name"]}}));
            for (name, text) in [
                ("response.reasoning_summary_text.delta", &item["summary"][0]["text"]),
                ("response.output_text.delta", &item["content"][0]["text"]),
                ("response.function_call_arguments.delta", &item["arguments"]),
            ] {
                let build_delta =
                    |chunk| json!({"type": name, "output_index": index, "delta": chunk});
                events.extend(split_into_chunks(text).map(build_delta));
            }
            events.push(json!({"type": "response.output_item.done", "item": item}));
        }
        let last_event_type = self.select_finish_reason([
            "response.completed",
            "response.completed",
            "response.incomplete",
        ]);
        events.push(json!({"type": last_event_type, "response": body}));
        events
    }

    fn build_anthropic_events(&self, body: &Value) -> Vec<Value> {
        let mut usage = body["usage"].clone();
        usage["output_tokens"] = 1.into();
        let start_event =
            json!({"type": "message_start", "message": {"content": [], "usage": usage}});
        let (mut events, mut calls) =
            (vec![start_event, json!({"type": "ping"})], self.calls.iter());
        for (index, block) in get_items(&body["content"]).iter().enumerate() {
            let (mut block, mut deltas) = (block.clone(), Vec::new());
            for name in ["text", "thinking", "signature"] {
                if let Some(text) =
                    block.get_mut(name).map(|text| std::mem::replace(text, "".into()))
                {
                    let delta_type = format!("{name}_delta");
                    deltas.extend(
                        split_into_chunks(&text)
                            .map(|chunk| json!({"type": delta_type, name: chunk})),
                    );
                }
            }
            if let Some(input) = block.get_mut("input") {
                *input = json!({});
                let text = json!(calls.next().unwrap().1);
                let build_delta =
                    |chunk| json!({"type": "input_json_delta", "partial_json": chunk});
                deltas.extend(split_into_chunks(&text).map(build_delta));
            }
            let build_delta =
                |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
            events.push(
                json!({"type": "content_block_start", "index": index, "content_block": block}),
            );
            events.extend(deltas.into_iter().map(build_delta));
            events.push(json!({"type": "content_block_stop", "index": index}));
        }
        events.push(json!({"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]},
                           "usage": {"output_tokens": body["usage"]["output_tokens"]}}));
        events.push(json!({"type": "message_stop"}));
        events
    }
}

fn build_chat_events(body: &Value, request: &Request) -> Vec<Value> {
    let (choice, mut deltas) = (&body["choices"][0], vec![json!({"role": "assistant"})]);
    for name in ["reasoning_content", "content"] {
        deltas
            .extend(split_into_chunks(&choice["message"][name]).map(|chunk| json!({name: chunk})));
    }
    for (index, call) in get_items(&choice["message"]["tool_calls"]).iter().enumerate() {
        let function = &call["function"];
        let first_delta =
            json!({"index": index, "id": call["id"], "function": {"name": function["name"]}});
        let argument_deltas = split_into_chunks(&function["arguments"]);
        let argument_deltas =
            argument_deltas.map(|chunk| json!({"index": index, "function": {"arguments": chunk}}));
        deltas.extend(
            [first_delta]
                .into_iter()
                .chain(argument_deltas)
                .map(|call| json!({"tool_calls": [call]})),
        );
    }
    let mut events =
        Vec::from_iter(deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]})));
    events.push(json!({"choices": [{"delta": {}, "finish_reason": choice["finish_reason"]}]}));
    if request.body["stream_options"]["include_usage"] == true {
        events.push(json!({"choices": [], "usage": body["usage"]}));
    }
    events.push("[DONE]".into());
    events
}
