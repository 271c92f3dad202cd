//! A client that applies a UI message stream by the rules of the AI SDK. The browser tests use the
//! real one.

use std::collections::HashMap;

use runlog_tests::with_timeout;
use serde_json::{Value, json};

pub struct UiStream {
    response: reqwest::Response,
    buffer: Vec<u8>,
    /// The index of each open text or reasoning part, by its id.
    open_texts: HashMap<String, usize>,
    pub message: Value,
    pub chunks: Vec<Value>,
}

impl UiStream {
    /// `parts` are those that the client has already.
    pub async fn new(response: reqwest::Response, parts: Value) -> Self {
        if response.status() != 200 {
            panic!("{}: {}", response.status(), response.text().await.unwrap());
        }
        assert_eq!(response.headers()["x-vercel-ai-ui-message-stream"], "v1");
        let message = json!({"role": "assistant", "parts": parts});
        Self { response, buffer: Vec::new(), open_texts: HashMap::new(), message, chunks: vec![] }
    }

    /// Reads until the message's summary equals `expected`.
    pub async fn wait_for_parts(&mut self, expected: &[&str]) {
        while summarize_parts(&self.message) != expected {
            assert!(self.read_chunk().await, "the stream ended with {:#}", self.message);
        }
    }

    /// Reads the rest of the stream, and returns its last chunk.
    pub async fn read_to_end(&mut self) -> Value {
        while self.read_chunk().await {}
        self.chunks.last().unwrap().clone()
    }

    /// Returns false at the end of the stream.
    async fn read_chunk(&mut self) -> bool {
        loop {
            let Some(line_end) = self.buffer.iter().position(|byte| *byte == b'\n') else {
                let bytes = with_timeout("a chunk", self.response.chunk()).await.unwrap();
                self.buffer.extend(bytes.expect("the stream must end with [DONE]"));
                continue;
            };
            let line = String::from_utf8(self.buffer.drain(..=line_end).collect()).unwrap();
            match line.trim_end().strip_prefix("data: ") {
                Some("[DONE]") => return false,
                Some(data) => {
                    let chunk: Value = serde_json::from_str(data).unwrap();
                    self.apply_chunk(&chunk);
                    self.chunks.push(chunk);
                    return true;
                }
                None => {}
            }
        }
    }

    fn apply_chunk(&mut self, chunk: &Value) {
        let (chunk_type, message) = (chunk["type"].as_str().unwrap(), &mut self.message);
        let id = chunk["id"].as_str().unwrap_or_default();
        match chunk_type {
            "start" => message["id"] = chunk["messageId"].clone(),
            "message-metadata" => message["metadata"] = chunk["messageMetadata"].clone(),
            "finish" | "error" => {}
            "reset-step" => (message["parts"], self.open_texts) = (json!([]), HashMap::new()),
            "text-start" | "reasoning-start" => {
                let parts = message["parts"].as_array_mut().unwrap();
                self.open_texts.insert(id.into(), parts.len());
                let part_type = chunk_type.trim_end_matches("-start");
                parts.push(json!({"type": part_type, "text": "", "state": "streaming"}));
            }
            "text-delta" | "reasoning-delta" => {
                let text = &mut message["parts"][self.open_texts[id]]["text"];
                *text = [text.as_str().unwrap(), chunk["delta"].as_str().unwrap()].concat().into();
            }
            "text-end" | "reasoning-end" => {
                message["parts"][self.open_texts.remove(id).unwrap()]["state"] = "done".into()
            }
            _ => apply_tool_chunk(message["parts"].as_array_mut().unwrap(), chunk_type, chunk),
        }
    }
}

fn apply_tool_chunk(parts: &mut Vec<Value>, chunk_type: &str, chunk: &Value) {
    let index = parts.iter().position(|part| match chunk.get("toolCallId") {
        Some(id) => part["toolCallId"] == *id,
        None => part["approval"]["id"] == chunk["approvalId"],
    });
    let index = index.unwrap_or_else(|| {
        assert_eq!(chunk_type, "tool-input-available", "{chunk} has no part");
        parts.push(json!({"type": format!("tool-{}", chunk["toolName"].as_str().unwrap())}));
        parts.len() - 1
    });
    let part = &mut parts[index];
    let copy_fields = |target: &mut Value, names: &[&str]| {
        for name in names.iter().filter(|name| chunk.get(**name).is_some()) {
            target[*name] = chunk[*name].clone();
        }
    };
    copy_fields(part, &["toolCallId", "toolMetadata", "input", "output", "errorText"]);
    copy_fields(part, &["providerExecuted"]);
    let state = match chunk_type {
        "tool-approval-request" => {
            part["approval"] = json!({"id": chunk["approvalId"], "requestReason": chunk["reason"]});
            "approval-requested"
        }
        "tool-approval-response" => {
            copy_fields(&mut part["approval"], &["approved", "reason"]);
            "approval-responded"
        }
        _ => chunk_type.strip_prefix("tool-").unwrap(),
    };
    part["state"] = state.into();
}

/// One line for each part: `TYPE: TEXT`, or for a tool `TYPE: STATE`.
pub fn summarize_parts(message: &Value) -> Vec<String> {
    let parts = message["parts"].as_array().unwrap().iter();
    Vec::from_iter(parts.map(|part| {
        let detail = part["text"].as_str().or(part["state"].as_str()).unwrap_or_default();
        format!("{}: {detail}", part["type"].as_str().unwrap())
    }))
}
