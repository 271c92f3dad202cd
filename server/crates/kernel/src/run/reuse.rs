//! Reuse of finished calls and children, in the retry of a workflow that continued after failures.
//!
//! Such a retry cannot continue the original's log, because later decisions depend on the failures.
//! It starts again instead, with a `runlog.result.kept` event for each result of the original tree.
//! A request of the retry or of a descendant takes the next unused one with its key.

use runlog_agent::{Definition, NewChild};
use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
};
use runlog_proto::{
    Json,
    catalog::{ChildStarted, Payload, ResultKept, ResultReused, ReuseScope},
    ids,
    model::Message,
};

use crate::{
    state::{
        call::{Call, Work},
        holds::hash_arguments,
        keys, log,
    },
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

/// A lookup needs several dependent reads, so it counts as this many decisions of its transition.
const DECISIONS_PER_REUSE: usize = 8;

fn build_result_key(prefix: &str, parts: &[&str]) -> String {
    format!("{prefix}/{}", ids::stable_id("", parts, 20))
}

/// Returns the key of the result of `request`, unless it is not a request. The key contains no
/// event id, since those differ in a retry, and no model, since a retry may replace it.
pub fn identify_request(
    definition: &Definition,
    prefix: &str,
    request: &Payload,
) -> Option<String> {
    let (name, content) = match request {
        Payload::ToolRequested(tool) => {
            let name = if definition.file.algorithm.is_dataflow() { &*tool.call_id } else { "" };
            (name, format!("{} {}", tool.name, hash_arguments(&tool.arguments)))
        }
        Payload::LlmRequested(llm) => {
            let messages = llm.conv.as_ref().map_or(&llm.request.messages, |conv| &conv.delta);
            let remove_ids = |message: &Message| {
                let mut message = Message { tool_call_id: None, ..message.clone() };
                message.tool_calls.iter_mut().for_each(|call| call.id.clear());
                message
            };
            let messages = messages.iter().filter(|message| !message.is_notice()).map(remove_ids);
            let content = Json::encode(&Vec::from_iter(messages)).ok()?.to_string();
            (if definition.is_external { "" } else { &*llm.tag }, content)
        }
        Payload::MemoryRequested(memory) => {
            let mut memory = memory.clone();
            memory.tag.clear();
            ("", Payload::MemoryRequested(memory).encode())
        }
        Payload::ValidateRequested(_) => ("", request.encode()),
        _ => return None,
    };
    Some(build_result_key(prefix, &[request.event_type(), name, &content]))
}

/// Returns the key of the result of `child`, which is also the prefix of its own results' keys.
pub fn identify_child(definition: &Definition, prefix: &str, child: &NewChild) -> String {
    let tag = child.tag.as_deref().filter(|_| definition.file.algorithm.is_dataflow());
    build_result_key(prefix, &[&child.agent, tag.unwrap_or_default(), child.input.as_str()])
}

/// How a retry starts a child.
pub enum ChildReuse {
    /// Its start and its original result have been recorded.
    Completed,
    /// It must run, with this scope.
    Start(Option<Box<ReuseScope>>),
}

impl Run<'_, '_> {
    /// Finds the next unused result with `key`. Returns the event that marks it as used, and the
    /// event that it contains.
    fn find_kept_result(
        &mut self,
        scope: &ReuseScope,
        key: String,
    ) -> Result<Option<(Payload, Option<Payload>)>> {
        let (buffer, owner) = (&mut *self.transition.buffer, self.key.with_id(&*scope.run_id));
        // An imported log can name any run.
        let is_in_lineage = owner == self.key
            || self.record.ancestors.iter().any(|ancestor| ancestor.id == owner.id);
        if !is_in_lineage {
            return Ok(None);
        }
        let prefix = owner.kept_results_prefix(&key);
        let full_range = KeyRange::from_prefix(&prefix);
        let unused_range = match buffer.read::<u64>(&self.key.reuse_cursor_key(&key))? {
            Some(seq) => full_range.clone().with_start_after(&keys::extend(&prefix, seq)),
            None => full_range.clone(),
        };
        let Some((row_key, _)) = buffer.scan(&unused_range, 1).pop() else { return Ok(None) };
        let seq = keys::unpack_suffix(&full_range, &row_key)?;
        self.transition.decision_count += DECISIONS_PER_REUSE;
        let data = log::read_event(buffer, &owner, seq)?.load_data(buffer, &owner, &[])?;
        let invalid_error = |error| Error::Invalid(format!("event {seq} of {owner}: {error}"));
        let ResultKept { event_type, data, .. } =
            serde_json::from_str(&data).map_err(invalid_error)?;
        let result = (!event_type.is_empty()).then(|| Payload::decode(&event_type, data.as_str()));
        let result = result.transpose().map_err(invalid_error)?;
        Ok(Some((Payload::ResultReused(ResultReused { key, seq }), result)))
    }

    /// Completes `call` with a kept result, or returns it if it must be executed.
    pub fn reuse_call_result(&mut self, call: Call) -> Result<Option<Call>> {
        let is_eligible = !call.is_reuse_checked
            && !call.can_outlive_run()
            && !matches!(call.work, Work::Check(_));
        let Some(scope) = self.record.reuse.clone().filter(|_| is_eligible) else {
            return Ok(Some(call));
        };
        let request = self.load_payload(call.seq)?;
        let key = identify_request(&self.definition, &scope.prefix, &request);
        let kept_result = key.map(|key| self.find_kept_result(&scope, key)).transpose()?;
        let Some((reused, result)) = kept_result.flatten() else { return Ok(Some(call)) };
        self.put_call(call.clone());
        self.record_event(EventOrigin::from_call(&call, "decision:reused"), reused)?;
        let mut result = match result {
            Some(repeated @ Payload::ToolRepeated(_)) => {
                self.record_event(EventOrigin::from_call(&call, "decision:repeated"), repeated)?;
                return self.get_call(call.key);
            }
            Some(result) => result,
            None => return self.get_call(call.key),
        };
        match (&mut result, request) {
            (Payload::LlmCompleted(reply), Payload::LlmRequested(request)) => {
                reply.tag = request.tag;
                reply.response.normalize_message(&call.id);
                if self.get_combined_limits()? != Default::default() {
                    self.restore_conversation_length(call.clone(), reply)?;
                }
            }
            (Payload::LlmFailed(failure), Payload::LlmRequested(request)) => {
                failure.tag = request.tag
            }
            (Payload::ToolCompleted(completion), Payload::ToolRequested(request)) => {
                (completion.call_id, completion.early) = (request.call_id, None)
            }
            (Payload::ToolFailed(failure), Payload::ToolRequested(request)) => {
                failure.call_id = request.call_id
            }
            (Payload::MemoryCompleted(completion), Payload::MemoryRequested(request)) => {
                completion.tag = request.tag
            }
            (Payload::MemoryFailed(failure), Payload::MemoryRequested(request)) => {
                failure.tag = request.tag
            }
            (Payload::ValidateCompleted(_), Payload::ValidateRequested(_)) => {}
            _ => {
                return Err(Error::Invalid(format!(
                    "the kept result of {} has another type",
                    call.id
                )));
            }
        }
        self.record_event(EventOrigin::from_call(&call, "result"), result).map(|_| None)
    }

    /// Records the start and the kept result of `child`, if it has one.
    pub fn reuse_child_result(&mut self, cause: &str, child: &NewChild) -> Result<ChildReuse> {
        let Some(scope) = self.record.reuse.clone() else { return Ok(ChildReuse::Start(None)) };
        let key = identify_child(&self.definition, &scope.prefix, child);
        let start_id = format!("{}:childstarted", child.run_id);
        if let Some((reused, result)) = self.find_kept_result(&scope, key.clone())? {
            self.record_event(
                EventOrigin::new(format!("{start_id}:reused"), "", ENGINE_SOURCE),
                reused,
            )?;
            if let Some(Payload::ChildCompleted(mut completion)) = result {
                completion.tag.clone_from(&child.tag);
                let child_run_id = completion.child_run_id.clone();
                self.record_event(
                    EventOrigin::new(start_id.clone(), cause, ENGINE_SOURCE),
                    Payload::ChildStarted(ChildStarted { child_run_id, tag: child.tag.clone() }),
                )?;
                self.record_event(
                    EventOrigin::new(ids::end_of_child(&child.run_id), &start_id, ENGINE_SOURCE),
                    Payload::ChildCompleted(completion),
                )?;
                return Ok(ChildReuse::Completed);
            }
        }
        Ok(ChildReuse::Start(Some(Box::new(ReuseScope { prefix: key, ..*scope }))))
    }
}
