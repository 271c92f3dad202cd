//! The texts that each stage checks, and the effect of a combined verdict at each stage.

use std::collections::{BTreeMap, BTreeSet};

use runlog_agent::memory_input::MAX_TEXT_BYTES;
use runlog_common::{error::Result, hash::hash_text, kv::Key, names};
use runlog_config::guards::{Content, Subject};
use runlog_proto::{
    Json,
    catalog::{Ledger, LlmCompleted, Payload, ToolCompleted, error_type},
    guard::{self, Action, LlmWithheld, Stage, StateUnused},
    model::Message,
    tool_result::{ATTACHMENTS_FIELD, TEXT_FIELD, build_tool_message},
};
use serde_json::{Value, json};

use super::{
    GuardEvaluation, GuardSubject,
    item::EvaluationItem,
    messages::{list_new_messages, write_field},
    verdicts::CombinedVerdict,
};
use crate::{
    Failure,
    call::tool_calls::get_tool_work,
    state::call::{Call, GuardResult},
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

/// The message that a model receives for `result`.
fn build_result_message(result: &Json) -> Message {
    let (call_id, name) = Default::default();
    let tool_completed = ToolCompleted {
        call_id,
        name,
        result: result.clone(),
        early: None,
        corrected_arguments: None,
    };
    build_tool_message(&Payload::ToolCompleted(tool_completed)).unwrap_or_default()
}

/// The message for `result` if it has images, whose base64 is not text to check.
fn find_message_with_images(result: &Json) -> Option<Message> {
    let may_have_images = result.as_str().contains(ATTACHMENTS_FIELD);
    may_have_images
        .then(|| build_result_message(result))
        .filter(|tool_message| !tool_message.parts.is_empty())
}

/// The part of the message for `failure` that its tool wrote.
fn format_failure(failure: &Failure) -> String {
    format!("{}: {}", failure.error_type, failure.message)
}

/// Returns `failure` with `text`, the redacted form of [`format_failure`]. An error type that is a
/// single word is preserved, because it determines whether the call may be retried.
fn rewrite_failure(failure: Failure, text: &str) -> Failure {
    let message = text.strip_prefix(&format!("{}: ", failure.error_type));
    let should_keep_type = message.is_some() || failure.error_type.chars().all(char::is_alphabetic);
    let error_type = if should_keep_type { failure.error_type.clone() } else { "ToolError".into() };
    Failure { error_type, message: message.unwrap_or(text).into(), ..failure }
}

impl Run<'_, '_> {
    pub(super) fn list_items(
        &mut self,
        call: &Call,
        guard_subject: &GuardSubject,
    ) -> Result<Vec<EvaluationItem>> {
        let mut has_media = false;
        let content = match guard_subject {
            GuardSubject::Input => return self.list_request_items(call),
            GuardSubject::Output(reply) => Content::Text(reply.response.message.text().into()),
            GuardSubject::MemoryQuery => Content::Text(self.read_memory_query(call)?),
            GuardSubject::ToolCall => Content::Json(self.load_tool_request(call)?.arguments),
            GuardSubject::ToolResult(answer) if self.is_question(call) => {
                // A person wrote it, so it is checked like a message.
                let content = Content::Text(answer.to_text());
                let subject = Subject { stage: Stage::Input, content, tool: None, has_media };
                let item = EvaluationItem::new(subject);
                return Ok(vec![EvaluationItem { removal_label: Some("answer"), ..item }]);
            }
            GuardSubject::ToolResult(result)
                if let Some(message) = find_message_with_images(result) =>
            {
                has_media = true;
                Content::Text(message.content.unwrap_or_default())
            }
            GuardSubject::ToolResult(result) => Content::Json(result.clone()),
            GuardSubject::ToolFailure(failure) => Content::Text(format_failure(failure)),
        };
        if content == Content::Text(String::new()) {
            return Ok(Vec::new());
        }
        let stage = guard_subject.list_stages()[0];
        let tool = get_tool_work(call).ok().map(|tool| tool.name.clone());
        let removal_label = (stage == Stage::ToolResult).then_some("result");
        Ok(vec![EvaluationItem {
            removal_label,
            ..EvaluationItem::new(Subject { stage, content, tool, has_media })
        }])
    }

    fn build_checked_result_key(&self, text: &str) -> Key {
        let fingerprint = self.fingerprint_added_guards(&[Stage::ToolResult]);
        self.key.verdict_key(&format!("result:{fingerprint:x}:{}", hash_text(text)))
    }

    /// Whether `text` is a tool result that has passed the guards in this run.
    pub(super) fn is_checked_result(&mut self, text: &str) -> bool {
        self.is_guarded(Stage::ToolResult)
            && self.transition.buffer.get(&self.build_checked_result_key(text)).is_some()
    }

    fn record_checked_result(&mut self, text: &str) {
        self.transition.buffer.write(self.build_checked_result_key(text), &());
    }

    /// Applies a finished evaluation to `call`. `verdict` is that of the last text that was
    /// checked.
    pub(super) fn finish_evaluation(
        &mut self,
        mut call: Call,
        GuardEvaluation {
            subject: guard_subject,
            mut redacted_texts,
            added_guards_fingerprint,
            ..
        }: GuardEvaluation,
        items: &[EvaluationItem],
        verdict: &CombinedVerdict,
        spend: Ledger,
    ) -> Result<()> {
        let describe_block = |subject_name| {
            verdict.format_with_categories(&format!("a guard stopped the {subject_name}"))
        };
        let guard_result = match (guard_subject, verdict.action) {
            (GuardSubject::Input, Action::Block) => {
                return self.block_model_call(call, describe_block("input"), spend);
            }
            (GuardSubject::Input, _) => {
                match self.apply_input_redactions(&call, items, &redacted_texts)? {
                    Some(guard_result) => guard_result,
                    None => return self.block_model_call(call, describe_block("input"), spend),
                }
            }
            (GuardSubject::MemoryQuery, Action::Block) => {
                let failure = Failure::new(error_type::GUARDRAIL_BLOCKED, describe_block("query"));
                self.fail_memory_call(&call, &failure)?;
                return self.settle_reservation(&mut call, spend);
            }
            (GuardSubject::MemoryQuery, _) => {
                // The query is stored in the call record, and a store reads at most
                // `MAX_TEXT_BYTES` of it.
                let query = redacted_texts
                    .remove(&0)
                    .map(|text| names::truncate_text(&text, MAX_TEXT_BYTES));
                query.map_or(GuardResult::Passed, GuardResult::RedactedQuery)
            }
            (GuardSubject::Output(reply), Action::Block) => {
                self.record_withheld_reply(&call, &reply)?;
                return self.block_model_call(call, describe_block("reply"), spend);
            }
            (GuardSubject::Output(mut reply), _) => {
                if let Some(text) = redacted_texts.remove(&0) {
                    reply.response.message.content = Some(text);
                    // The provider's state and the opaque data contain the unredacted text.
                    self.record_unused_state(&call, reply.state_id.take())?;
                    (reply.response.state_id, reply.response.message.opaque) = (None, None);
                }
                return self.record_model_reply(call, *reply, spend);
            }
            (GuardSubject::ToolCall, Action::Block) => GuardResult::Blocked(describe_block("call")),
            (GuardSubject::ToolCall, _) => self.get_tool_guard_result(&call, verdict)?,
            (GuardSubject::ToolResult(result), _) => {
                let result = match (redacted_texts.remove(&0), find_message_with_images(&result)) {
                    (None, _) => result,
                    (Some(text), Some(message)) if !verdict.is_note => {
                        json!({TEXT_FIELD: text, ATTACHMENTS_FIELD: message.parts}).into()
                    }
                    (Some(text), _) => Value::from(text).into(),
                };
                self.record_checked_result(build_result_message(&result).text());
                return self.record_tool_success(call, result, spend);
            }
            (GuardSubject::ToolFailure(failure), _) => {
                let failure = match redacted_texts.remove(&0) {
                    Some(text) => rewrite_failure(*failure, &text),
                    None => *failure,
                };
                let first_event = self.new_events.len();
                self.record_tool_failure(call, &failure, spend)?;
                let mut events = self.new_events[first_event..].iter();
                if let Some(message) = events.find_map(|event| build_tool_message(&event.payload)) {
                    self.record_checked_result(message.text());
                }
                return Ok(());
            }
        };
        (call.guard_result, call.added_guards_fingerprint) =
            (Some(guard_result), added_guards_fingerprint);
        call.needs_guard_check = false;
        self.settle_and_readmit(call, spend, 0)
    }

    fn get_tool_guard_result(
        &mut self,
        call: &Call,
        verdict: &CombinedVerdict,
    ) -> Result<GuardResult> {
        let arguments = self.load_tool_request(call)?.arguments;
        Ok(match self.find_placeholder(&arguments) {
            Some(placeholder) => GuardResult::Blocked(format!(
                "the arguments contain {placeholder}, a placeholder for a value that the operator's \
                 policy removes; the call was not made"
            )),
            None if verdict.action == Action::Approve => {
                GuardResult::Escalated(verdict.format_with_categories("a guard asks for approval"))
            }
            None => GuardResult::Passed,
        })
    }

    /// Logs the redacted request, if it differs from the original. A request has only one redacted
    /// form, so this returns `None` if a guard that was added later redacts more of it.
    fn apply_input_redactions(
        &mut self,
        call: &Call,
        items: &[EvaluationItem],
        redacted_texts: &BTreeMap<usize, String>,
    ) -> Result<Option<GuardResult>> {
        let previous_result = call.guard_result.clone().unwrap_or(GuardResult::Passed);
        let task = self.find_unchecked_task()?;
        if redacted_texts.is_empty() && task.is_none() && !items.iter().any(|item| item.is_steered)
        {
            return Ok(Some(previous_result));
        }
        let original_request = self.load_sent_request(call)?;
        let (mut llm_request, mut task_copy) = (original_request.clone(), task.clone());
        let mut messages = list_new_messages(&mut llm_request);
        let task_index = task.as_ref().map(|task| {
            messages.iter().position(|message| **message == *task).unwrap_or(messages.len())
        });
        messages.extend(task_copy.as_mut());
        let mut redacted_indexes = BTreeSet::new();
        for (item_index, text) in redacted_texts {
            if let Some((index, field)) = items.get(*item_index).and_then(|item| item.location) {
                write_field(messages[index], field, text.clone());
                redacted_indexes.insert(index);
            }
        }
        for (index, message) in messages.iter().enumerate() {
            self.finish_steered_check(message, redacted_indexes.contains(&index));
        }
        if let Some((task, index)) = task.zip(task_index) {
            self.finish_task_check(
                Some(messages[index].clone()).filter(|sent_task| *sent_task != task),
            )?;
        }
        if llm_request == original_request {
            return Ok(Some(previous_result));
        }
        if let GuardResult::Redacted(_) = previous_result {
            return Ok(None);
        }
        let origin = EventOrigin::new(guard::redacted_id(&call.id), &call.id, ENGINE_SOURCE);
        let event = self.record_event(origin, Payload::LlmRedacted(llm_request))?;
        Ok(Some(GuardResult::Redacted(event.envelope.seq)))
    }

    fn block_model_call(&mut self, mut call: Call, reason: String, spend: Ledger) -> Result<()> {
        self.fail_model_call(call.clone(), &Failure::new(error_type::GUARDRAIL_BLOCKED, reason))?;
        self.settle_reservation(&mut call, spend)
    }

    pub(super) fn record_withheld_reply(
        &mut self,
        call: &Call,
        reply: &LlmCompleted,
    ) -> Result<()> {
        self.record_unused_state(call, reply.state_id.clone())?;
        let LlmCompleted { usage, cost, .. } = *reply;
        let withheld_reply = LlmWithheld {
            tag: reply.tag.clone(),
            request: call.id.clone(),
            usage,
            cost,
            rates: reply.rates.clone(),
        };
        self.record_event(
            EventOrigin::from_cause(&call.id, "guard:withheld"),
            Payload::LlmWithheld(withheld_reply),
        )
        .map(drop)
    }

    pub fn record_unused_state(&mut self, call: &Call, id: Option<String>) -> Result<()> {
        let Some(state_id) = id else { return Ok(()) };
        let origin =
            EventOrigin::from_cause(&call.id, &format!("guard:state:{}", self.record.next_seq));
        self.record_event(origin, Payload::StateUnused(StateUnused { state_id })).map(drop)
    }

    /// Whether a reply may be modified or withheld before it is logged.
    pub fn is_reply_provisional(&self) -> bool {
        self.is_enforced(Stage::Output)
            || self.transition.host.as_read_only().is_redaction_enabled()
    }
}
