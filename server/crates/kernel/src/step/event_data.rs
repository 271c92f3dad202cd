//! Encodes the data of new events. A model request gets references in place of its definition's
//! tools and prompts, and of the large tool results that it repeats.

use std::sync::Arc;

use memchr::{memchr, memchr2_iter, memmem};
use runlog_agent::Definition;
use runlog_common::error::{Error, Result};
use runlog_proto::{
    catalog::{LlmRequested, Payload},
    model::{Conv, Message, ModelRequest, ToolSpec},
};
use serde::Serialize;

use super::run::{RecordedEvent, Run};
use crate::state::{
    log::{self, Envelope},
    references::{
        LargeResult, Reference, References, RenderedData, Renderer, count_referenced_bytes,
    },
};

/// A shorter result is repeated in the request: it is stored inline, where compression finds it.
const MIN_REFERENCED_RESULT_BYTES: usize = 16 << 10;
/// Enough for a typical event without its result and its messages.
const INITIAL_CAPACITY: usize = 1024;

impl Run<'_, '_> {
    /// Lets the model requests of this transition reference the event at `seq`, if it has a large
    /// result.
    pub fn index_large_result(&mut self, seq: u64, payload: &Payload) {
        if let Payload::ToolCompleted(completion) = payload
            && completion.result.as_str().len() >= MIN_REFERENCED_RESULT_BYTES
        {
            let (call_id, value) = (completion.call_id.clone(), completion.result.clone());
            self.large_results.push(LargeResult { seq, call_id, value });
        }
    }

    pub fn encode_event(&mut self, envelope: Envelope, payload: Payload) -> RecordedEvent {
        self.index_large_result(envelope.seq, &payload);
        let (data, references) = self.encode_payload(&payload);
        RecordedEvent { envelope, payload, data, references }
    }

    /// Gives an imported `event` references, unless they would change the text of its data.
    pub fn add_references(&mut self, event: &mut RecordedEvent) {
        self.index_large_result(event.envelope.seq, &event.payload);
        if matches!(event.payload, Payload::LlmRequested(_) | Payload::LlmRedacted(_)) {
            let (data, references) = self.encode_payload(&event.payload);
            let rendered_data = self.build_renderer(None).render(&data, &references);
            if rendered_data.is_some_and(|rendered_data| rendered_data.text == *event.data) {
                (event.data, event.references) = (data, references);
            }
        }
    }

    fn encode_payload(&self, payload: &Payload) -> (Arc<str>, References) {
        let mut writer = DataWriter {
            json: Vec::with_capacity(INITIAL_CAPACITY + count_result_bytes(payload)),
            references: References::new(),
            definition: &self.definition,
            results: &self.large_results,
        };
        match payload {
            Payload::LlmRequested(request) | Payload::LlmRedacted(request) => {
                writer.write_request(request);
            }
            _ => writer.write_value("", payload),
        }
        let text = str::from_utf8(&writer.json).expect("serialized JSON is valid UTF-8");
        (text.into(), writer.references)
    }

    fn build_renderer(&self, omitted_fragment: Option<usize>) -> Renderer<'_> {
        let (fragments, results) = (&self.definition.resolved.fragments, &self.large_results);
        Renderer { fragments, results, omitted_fragment }
    }

    /// The event at `seq`, with its data unless that is longer than `limit`. The data lacks the
    /// fragment at `omitted_fragment`.
    pub fn render_event(
        &mut self,
        seq: u64,
        limit: usize,
        omitted_fragment: Option<usize>,
    ) -> Result<(Envelope, Option<RenderedData>)> {
        let fragments = &self.definition.resolved.fragments;
        if let Some(event) = self.find_new_event(seq) {
            let RecordedEvent { envelope, data, references, .. } = &**event;
            let is_within_limit =
                data.len() + count_referenced_bytes(references, fragments) <= limit;
            let data = is_within_limit.then(|| {
                let data = self.build_renderer(omitted_fragment).render(data, references);
                data.ok_or_else(|| Error::Corrupt(format!("event {seq} of {}", self.key)))
            });
            return Ok((envelope.clone(), data.transpose()?));
        }
        let event = log::read_event(self.transition.buffer, &self.key, seq)?;
        let is_within_limit = event.count_data_bytes(fragments) <= limit;
        let data = is_within_limit.then(|| {
            event.render_data(self.transition.buffer, &self.key, fragments, omitted_fragment)
        });
        Ok((event.envelope, data.transpose()?))
    }
}

fn count_result_bytes(payload: &Payload) -> usize {
    match payload {
        Payload::ToolCompleted(completion) => completion.result.as_str().len(),
        _ => 0,
    }
}

/// Writes the JSON that `Payload::encode` returns, without the referenced values.
struct DataWriter<'a> {
    json: Vec<u8>,
    references: References,
    definition: &'a Definition,
    results: &'a [LargeResult],
}

impl DataWriter<'_> {
    fn write_text(&mut self, text: &str) {
        self.json.extend_from_slice(text.as_bytes());
    }

    fn write_value(&mut self, prefix: &str, value: &impl Serialize) {
        self.write_text(prefix);
        serde_json::to_writer(&mut self.json, value).expect("payload serialization is infallible");
    }

    /// Every field is listed, so that a new one cannot be overlooked.
    fn write_request(&mut self, LlmRequested { request, tag, conv }: &LlmRequested) {
        let ModelRequest {
            model,
            messages,
            tools,
            response_schema,
            params,
            stream,
            resume,
            history,
        } = request;
        self.write_value(r#"{"request":{"model":"#, model);
        self.write_messages(r#","messages":"#, messages);
        self.write_tools(r#","tools":"#, tools);
        self.write_value(r#","response_schema":"#, response_schema);
        self.write_value(r#","params":"#, params);
        self.write_value(r#","stream":"#, stream);
        self.write_value(r#","resume":"#, resume);
        if let Some(history) = history {
            self.write_value(r#","history":"#, history);
        }
        self.write_value(r#"},"tag":"#, tag);
        if let Some(Conv { prev, delta, same_schemas, replaces_system }) = conv {
            self.write_value(r#","conv":{"prev":"#, prev);
            self.write_messages(r#","delta":"#, delta);
            if *same_schemas {
                self.write_text(r#","same_schemas":true"#);
            }
            if *replaces_system {
                self.write_text(r#","replaces_system":true"#);
            }
            self.write_text("}");
        }
        self.write_text("}");
    }

    fn write_tools(&mut self, prefix: &str, tools: &Arc<[ToolSpec]>) {
        let Definition { tool_specs, tools_fragment_index, .. } = self.definition;
        match *tools_fragment_index {
            Some(index) if Arc::ptr_eq(tools, tool_specs) || tools == tool_specs => {
                self.write_text(prefix);
                self.references.push((self.json.len(), Reference::Fragment(index)));
            }
            _ => self.write_value(prefix, tools),
        }
    }

    fn write_messages(&mut self, prefix: &str, messages: &[Message]) {
        self.write_text(prefix);
        self.write_text("[");
        for (index, message) in messages.iter().enumerate() {
            let separator = if index == 0 { "" } else { "," };
            let Some(reference) = self.find_content_reference(message) else {
                self.write_value(separator, message);
                continue;
            };
            let start = self.json.len();
            self.write_value(separator, &clone_without_content(message));
            // Only the role precedes the content.
            let null_offset = memmem::find(&self.json[start..], b"null");
            let offset = start + null_offset.expect("the content is null");
            self.json.drain(offset..offset + "null".len());
            self.references.push((offset, reference));
        }
        self.write_text("]");
    }

    fn find_content_reference(&self, message: &Message) -> Option<Reference> {
        let content = message.content.as_deref()?;
        let Some(call_id) = &message.tool_call_id else {
            let fragment_index = self.definition.prompt_fragment_indexes.get(content);
            return fragment_index.copied().map(Reference::Fragment);
        };
        let LargeResult { seq, value, .. } =
            self.results.iter().rfind(|result| result.call_id == *call_id)?;
        let (seq, json) = (*seq, value.as_str());
        if content == json {
            // Compact JSON has no other character that needs an escape.
            let escape_count = memchr2_iter(b'"', b'\\', json.as_bytes()).count();
            let byte_count = json.len() + escape_count + 2;
            return Some(Reference::ToolResult { seq, byte_count, is_string: false });
        }
        let quoted_text = json.strip_prefix('"')?.strip_suffix('"')?;
        let is_equal = match memchr(b'\\', quoted_text.as_bytes()) {
            None => quoted_text == content,
            Some(_) => value.decode::<String>().is_ok_and(|text| text == content),
        };
        is_equal.then_some(Reference::ToolResult { seq, byte_count: json.len(), is_string: true })
    }
}

fn clone_without_content(message: &Message) -> Message {
    Message {
        role: message.role,
        content: None,
        tool_calls: message.tool_calls.clone(),
        tool_call_id: message.tool_call_id.clone(),
        name: message.name.clone(),
        parts: message.parts.clone(),
        opaque: message.opaque.clone(),
        is_error: message.is_error,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_without_references_is_written_as_the_catalog_encodes_it() {
        let messages = json!([{"role": "system", "content": "a"}, {"role": "user"}]);
        let history = json!({"session_id": "s", "incarnation": "1", "next_seq": 2, "messages": 3});
        let request = json!({
            "model": "p/m", "messages": messages, "tools": [{"name": "t"}], "response_schema": {},
            "params": {"seed": 1}, "stream": true, "resume": {"state_id": "r", "covered": 1},
            "history": history,
        });
        let conv =
            json!({"prev": "q", "delta": messages, "same_schemas": true, "replaces_system": true});
        let definition = &Definition::new_placeholder("unknown").unwrap();
        for data in [json!({"request": {}}), json!({"request": request, "tag": "t", "conv": conv})]
        {
            let request: LlmRequested = serde_json::from_str(&data.to_string()).unwrap();
            let (json, references) = Default::default();
            let mut writer = DataWriter { json, references, definition, results: &[] };
            writer.write_request(&request);
            assert_eq!(str::from_utf8(&writer.json), Ok(&*Payload::LlmRequested(request).encode()));
        }
    }
}
