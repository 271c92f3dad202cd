//! Folds one run's events and previews into the parts of its turn's message.
//!
//! Model requests, which contain the system prompt, are never decoded. A call's arguments appear
//! only once the `tool_call` guards have passed them, so they are not streamed.

use std::collections::HashMap;

use runlog_proto::{
    Json,
    catalog::{LlmDelta, Payload, ToolRequested, error_type},
    ids,
    limits::MAX_INLINE_BYTES,
    v1,
};

use super::parts::{
    Approval, Part, PartIndex, Parts, TOOL_TYPE_PREFIX, TextKind, TextPart, TextState,
    ToolMetadata, ToolPart, ToolState,
};

/// The tag of the model calls that form a built-in algorithm's conversation.
const MAIN_TAG: &str = "main";

pub struct RunFold {
    pub run_id: String,
    /// Whether its model addresses the user. A supervisor's worker addresses the supervisor.
    pub has_visible_text: bool,
    algorithm: String,
    /// By request id.
    open_replies: HashMap<String, OpenReply>,
    /// By request id.
    open_calls: HashMap<String, OpenCall>,
}

/// The streamed text of a model request that has no result yet.
#[derive(Default)]
struct OpenReply {
    attempt: u32,
    texts: HashMap<TextKind, StreamedText>,
}

struct StreamedText {
    index: PartIndex,
    /// The length of the prefix that delta events contain.
    logged_length: usize,
}

pub struct OpenCall {
    pub request: ToolRequested,
    /// Unique in the chat, unlike `request.call_id`.
    pub tool_call_id: String,
    pub phase: CallPhase,
    index: Option<PartIndex>,
}

#[derive(PartialEq)]
pub enum CallPhase {
    /// It may wait for guards, a worker or an earlier call.
    Requested,
    AwaitingApproval {
        approval_id: String,
    },
    AwaitingAnswer,
    Running,
}

impl RunFold {
    pub fn new(run_id: String, has_visible_text: bool) -> Self {
        Self {
            run_id,
            has_visible_text,
            algorithm: String::new(),
            open_replies: HashMap::new(),
            open_calls: HashMap::new(),
        }
    }

    /// Whether its children address the user in its place.
    pub fn has_visible_children(&self) -> bool {
        self.has_visible_text && self.algorithm == "router"
    }

    pub fn is_streaming(&self) -> bool {
        !self.open_replies.is_empty()
    }

    pub fn list_open_calls(&self) -> impl Iterator<Item = &OpenCall> {
        self.open_calls.values()
    }

    pub fn apply_event(&mut self, parts: &mut Parts, event: &v1::Event, payload: Payload) {
        let request_id = ids::request_of(&event.id).unwrap_or_default();
        match payload {
            Payload::RunStarted(start) => self.algorithm = start.algo,
            Payload::LlmDelta(delta) => self.merge_fragment(parts, TextKind::Text, &delta, None),
            Payload::LlmReasoningDelta(delta) => {
                self.merge_fragment(parts, TextKind::Reasoning, &delta, None)
            }
            Payload::LlmAttemptFailed(failure) => self.retract_reply(parts, &failure.request),
            Payload::LlmFailed(_) => self.retract_reply(parts, request_id),
            Payload::LlmCompleted(reply) => {
                self.finish_reply(parts, request_id, &reply.tag, reply.response.message.text())
            }
            Payload::ToolRequested(mut request) => {
                request.arguments = limit_size(request.arguments);
                let tool_call_id = format!("{}/{}", self.run_id, event.seq);
                let call =
                    OpenCall { request, tool_call_id, phase: CallPhase::Requested, index: None };
                self.open_calls.insert(event.id.clone(), call);
            }
            payload => self.apply_call_event(parts, event, payload),
        }
    }

    pub fn apply_preview(&mut self, parts: &mut Parts, preview: v1::Preview) {
        let kind = match preview.kind() {
            v1::PreviewKind::Text => TextKind::Text,
            v1::PreviewKind::Reasoning => TextKind::Reasoning,
            _ => return,
        };
        let v1::Preview { request, attempt, offset, text, .. } = preview;
        let fragment = LlmDelta { text, tag: String::new(), request, attempt };
        self.merge_fragment(parts, kind, &fragment, Some(offset as usize));
    }

    /// Ends the parts that will get no result, because the run has ended.
    pub fn close_parts(&mut self, parts: &mut Parts) {
        for text in self.open_replies.drain().flat_map(|(_, reply)| reply.texts.into_values()) {
            parts.finish_text(text.index, None);
        }
        for index in self.open_calls.drain().filter_map(|(_, call)| call.index) {
            parts.update_tool(index, |part| {
                part.state = ToolState::OutputError;
                part.error_text = Some("the run ended before the call had a result".into());
                part.approval.take_if(|approval| approval.approved != Some(true));
                part.provider_executed = true;
            });
            parts.invalidate_client_copy();
        }
    }

    /// The replies of `react` are its thoughts and actions. Its answer is only in the outcome.
    fn push_text(&self, parts: &mut Parts, kind: TextKind) -> PartIndex {
        let kind = if self.algorithm == "react" { TextKind::Reasoning } else { kind };
        parts.push(Part::Text(TextPart { kind, text: String::new(), state: TextState::Streaming }))
    }

    /// `preview_offset` is `None` for a delta event.
    fn merge_fragment(
        &mut self,
        parts: &mut Parts,
        kind: TextKind,
        fragment: &LlmDelta,
        preview_offset: Option<usize>,
    ) {
        if !self.has_visible_text {
            return;
        }
        let LlmDelta { text, request, attempt, .. } = fragment;
        if self.open_replies.get(request).is_some_and(|reply| reply.attempt != *attempt) {
            self.retract_reply(parts, request);
        }
        let mut reply = self.open_replies.remove(request).unwrap_or_default();
        reply.attempt = *attempt;
        let streamed_text = reply.texts.entry(kind).or_insert_with(|| StreamedText {
            index: self.push_text(parts, kind),
            logged_length: 0,
        });
        let start = streamed_text.logged_length + preview_offset.unwrap_or(0);
        parts.merge_text(streamed_text.index, start, text);
        if preview_offset.is_none() {
            streamed_text.logged_length += text.len();
        }
        self.open_replies.insert(request.clone(), reply);
    }

    fn retract_reply(&mut self, parts: &mut Parts, request_id: &str) {
        let reply = self.open_replies.remove(request_id).unwrap_or_default();
        reply.texts.values().for_each(|text| parts.remove(text.index));
    }

    /// A reply that neither streams nor belongs to the conversation is internal, as a plan is.
    fn finish_reply(&mut self, parts: &mut Parts, request_id: &str, tag: &str, final_text: &str) {
        let reply = self.open_replies.remove(request_id);
        if !self.has_visible_text || (reply.is_none() && tag != MAIN_TAG) {
            return;
        }
        let texts = reply.unwrap_or_default().texts;
        if let Some(reasoning) = texts.get(&TextKind::Reasoning) {
            parts.finish_text(reasoning.index, None);
        }
        let index = texts.get(&TextKind::Text).map(|text| text.index);
        if !final_text.is_empty() {
            let index = index.unwrap_or_else(|| self.push_text(parts, TextKind::Text));
            parts.finish_text(index, Some(final_text));
        } else if let Some(index) = index {
            parts.remove(index);
        }
    }

    fn apply_call_event(&mut self, parts: &mut Parts, event: &v1::Event, payload: Payload) {
        let Some(call) = self.open_calls.get_mut(&event.causation_id) else { return };
        let is_granted = matches!(payload, Payload::ApprovalGranted(_));
        match payload {
            Payload::ToolStarted(_) => {
                call.phase = CallPhase::Running;
                call.show_arguments(parts, &self.run_id);
            }
            Payload::ApprovalRequested(request) => {
                // A call can need approval twice, and a decision must not apply to the second.
                let id = format!("{}/{}", self.run_id, event.seq);
                call.phase = CallPhase::AwaitingApproval { approval_id: id.clone() };
                let index = call.show_arguments(parts, &self.run_id);
                parts.update_tool(index, |part| {
                    let request_reason = request.reason;
                    part.approval =
                        Some(Approval { id, request_reason, approved: None, reason: None });
                    part.state = ToolState::ApprovalRequested;
                });
            }
            Payload::ApprovalGranted(decision) | Payload::ApprovalDenied(decision) => {
                call.phase = CallPhase::Running;
                if let Some(arguments) = decision.arguments {
                    call.request.arguments = arguments;
                }
                let index = call.get_or_push_part(parts, &self.run_id);
                parts.update_tool(index, |part| {
                    if let Some(approval) = &mut part.approval {
                        (approval.approved, approval.reason) = (Some(is_granted), decision.reason);
                        part.state = ToolState::ApprovalResponded;
                    }
                });
            }
            Payload::QuestionAsked(_) => {
                call.phase = CallPhase::AwaitingAnswer;
                let index = call.show_arguments(parts, &self.run_id);
                parts.update_tool(index, |part| {
                    (part.state, part.provider_executed) = (ToolState::InputAvailable, false);
                });
            }
            // The answer is taken from the result, which the guards have checked.
            Payload::QuestionAnswered(_) => {
                call.phase = CallPhase::Running;
                let index = call.get_or_push_part(parts, &self.run_id);
                parts.update_tool(index, |part| part.provider_executed = true);
            }
            Payload::ToolCompleted(completion) => {
                let index = call.show_arguments(parts, &self.run_id);
                parts.update_tool(index, |part| {
                    part.output = Some(limit_size(completion.result));
                    (part.state, part.provider_executed) = (ToolState::OutputAvailable, true);
                });
                self.open_calls.remove(&event.causation_id);
            }
            Payload::ToolFailed(failure) => {
                let (index, error) = (call.get_or_push_part(parts, &self.run_id), failure.error);
                parts.update_tool(index, |part| {
                    part.provider_executed = true;
                    if error.error_type == error_type::APPROVAL_DENIED && part.approval.is_some() {
                        part.state = ToolState::OutputDenied;
                    } else {
                        part.state = ToolState::OutputError;
                        part.error_text = Some(format!("{}: {}", error.error_type, error.message));
                    }
                });
                self.open_calls.remove(&event.causation_id);
            }
            _ => {}
        }
    }
}

impl OpenCall {
    /// A new part has an empty input.
    fn get_or_push_part(&mut self, parts: &mut Parts, run_id: &str) -> PartIndex {
        *self.index.get_or_insert_with(|| {
            parts.push(Part::Tool(Box::new(ToolPart {
                part_type: format!("{TOOL_TYPE_PREFIX}{}", self.request.name),
                tool_call_id: self.tool_call_id.clone(),
                tool_metadata: ToolMetadata {
                    run_id: run_id.into(),
                    call_id: self.request.call_id.clone(),
                },
                state: ToolState::InputAvailable,
                input: Json::empty_object(),
                output: None,
                error_text: None,
                approval: None,
                provider_executed: true,
            })))
        })
    }

    fn show_arguments(&mut self, parts: &mut Parts, run_id: &str) -> PartIndex {
        let index = self.get_or_push_part(parts, run_id);
        parts.update_tool(index, |part| part.input = self.request.arguments.clone());
        index
    }
}

/// `useChat` keeps every value in memory, and by default posts it back with each message.
fn limit_size(value: Json) -> Json {
    match value.as_str().len() > MAX_INLINE_BYTES {
        true => serde_json::json!({"$claim": true}).into(),
        false => value,
    }
}
