//! Parses a Responses reply, streamed or not. A stream ends with the complete response.

use runlog_proto::model::DeltaKind;
use serde_json::Value;

use crate::models::{
    deltas::OnDelta,
    fault::{Fault, FaultKind},
    fields::{read_arguments, read_array, read_count, read_text, select_fields},
    parsed_reply::{ParsedCall, ParsedReply, Segment},
    reply_parser::{ParseReply, build_parse_fault, parse_json_object},
    usage::{read_openai_billing, read_openai_usage},
};

#[derive(Default)]
pub struct ReplyParser {
    response: Value,
    /// The finished items of a stream, which some servers omit from its last event.
    items: Vec<Value>,
    /// The `output_index` and name of each call that has started.
    calls: Vec<(u64, String)>,
}

impl ParseReply for ReplyParser {
    fn parse_body(&mut self, body: &str) -> Result<(), Fault> {
        self.response = parse_json_object(body)?;
        self.response.get("output").map(drop).ok_or_else(|| build_parse_fault("it has no output"))
    }

    fn parse_event(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Fault> {
        let mut event = parse_json_object(data)?;
        match read_text(&event["type"]) {
            "response.output_text.delta" => on_delta(DeltaKind::Text, read_text(&event["delta"])),
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => {
                on_delta(DeltaKind::Reasoning, read_text(&event["delta"]));
            }
            "response.output_item.added" if event["item"]["type"] == "function_call" => {
                self.calls.push((
                    read_count(&event["output_index"]),
                    read_text(&event["item"]["name"]).into(),
                ));
            }
            "response.function_call_arguments.delta" => {
                let output_index = read_count(&event["output_index"]);
                if let Some(index) = self.calls.iter().rposition(|call| call.0 == output_index) {
                    let kind =
                        DeltaKind::Arguments { index: index as u32, name: &self.calls[index].1 };
                    on_delta(kind, read_text(&event["delta"]));
                }
            }
            "response.output_item.done" => self.items.push(event["item"].take()),
            name @ ("response.completed" | "response.incomplete" | "response.failed") => {
                let status = Value::from(name.trim_start_matches("response."));
                self.response = event["response"].take();
                if self.response.is_object() && self.response["status"].is_null() {
                    self.response["status"] = status;
                }
            }
            "error" => return Err(Fault::from_body(&event)),
            _ => {}
        }
        Ok(self.has_stopped())
    }

    fn has_stopped(&self) -> bool {
        self.response.is_object()
    }

    fn into_parsed_reply(self) -> Result<ParsedReply, Fault> {
        let response = &self.response;
        let mut usage = read_openai_usage(&response["usage"], "input_tokens", "output_tokens");
        let search_count = read_count(&response["tool_usage"]["web_search"]["num_requests"]);
        usage.web_search_requests = usage.web_search_requests.max(search_count);
        let error = Some(&response["error"]).filter(|error| !error.is_null()).map(Fault::from_body);
        if let Some(error) = error.as_ref().filter(|_| usage.completion_tokens == 0) {
            return Err(error.clone());
        }
        let output = read_array(&response["output"]);
        let items = if output.len() < self.items.len() { &self.items } else { output };
        let status = read_text(&response["status"]);
        let stop_fault = match (status, read_text(&response["incomplete_details"]["reason"])) {
            (_, reason @ "content_filter") => {
                Some(Fault::from_finish_reason(FaultKind::ContentFiltered, reason))
            }
            ("completed" | "incomplete" | "", _) => None,
            ("failed" | "cancelled", _) => {
                Some(Fault::from_finish_reason(FaultKind::Transient, status))
            }
            _ => Some(Fault::from_finish_reason(FaultKind::Unusable, status)),
        };
        let mut parts = items.iter().flat_map(|item| read_array(&item["content"]));
        let refusal =
            parts.find_map(|part| part["refusal"].as_str()).map(Fault::from_model_refusal);
        Ok(ParsedReply {
            segments: read_segments(items),
            usage,
            billing: read_openai_billing(&response["usage"], &response["service_tier"]),
            model: read_text(&response["model"]).into(),
            is_truncated: status == "incomplete",
            // llama.cpp omits this field. OpenAI always sends it, possibly as null.
            should_infer_truncation: response.get("incomplete_details").is_none(),
            state_id: response["id"].as_str().map(Into::into),
            fault: error.or(stop_fault).or(refusal),
        })
    }
}

fn read_segments(items: &[Value]) -> Vec<Segment<String, ParsedCall>> {
    // An item's id links it to the preceding reasoning, and is not needed without reasoning.
    let has_reasoning = items.iter().any(|item| item["type"] == "reasoning");
    let retained_fields: &[&str] = if has_reasoning { &["id", "phase"] } else { &["phase"] };
    let has_final_answer = items.iter().any(|item| item["phase"] == "final_answer");
    let read_segment = |item: &Value| match read_text(&item["type"]) {
        // If a message is labelled as the final answer, commentary is excluded from the text.
        "message" if has_final_answer && item["phase"] == "commentary" => {
            Segment::Verbatim(item.clone())
        }
        "message" => {
            let parts = read_array(&item["content"]).iter().map(|part| &part["text"]);
            let text = parts.chain([&item["content"]]).map(read_text).collect();
            Segment::Text { text, extra: select_fields(item, retained_fields) }
        }
        "function_call" => {
            let (id, name) = (read_text(&item["call_id"]).into(), read_text(&item["name"]).into());
            let call = ParsedCall { id, name, arguments: read_arguments(&item["arguments"]) };
            Segment::Call { call, extra: select_fields(item, retained_fields) }
        }
        _ => Segment::Verbatim(item.clone()),
    };
    items.iter().map(read_segment).collect()
}
