//! Reduces a model request with a whole conversation to what the log does not have yet.

use std::{collections::HashMap, mem};

use crate::{
    catalog::LlmRequested,
    ids,
    model::{Conv, Message, Role, count_leading_system},
};

/// The hashes of the parts of a request.
pub(super) struct Fingerprint {
    /// The leading system messages, which frameworks change between turns.
    system: String,
    /// The other messages.
    messages: String,
    /// The tools and the response schema.
    schemas: String,
}

struct AnsweredRequest {
    id: String,
    fingerprint: Fingerprint,
}

/// The answered requests, by the hash of their messages and their reply.
#[derive(Default)]
pub(super) struct Conversations(HashMap<String, AnsweredRequest>);

fn hash_with(previous: &str, value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).expect("requests are plain data");
    ids::stable_id("", &[previous, &text], 26)
}

/// Covers only what survives a conversion to a framework's types and back.
fn hash_reply(messages: &str, reply: &Message) -> String {
    let call_ids = Vec::from_iter(reply.tool_calls.iter().map(|call| &call.id));
    hash_with(messages, &(reply.text(), call_ids))
}

impl Conversations {
    /// Replaces the longest prefix that is an earlier request and its reply with a reference.
    pub fn compact(&self, requested: &mut LlmRequested) -> Fingerprint {
        let request = &mut requested.request;
        let schemas = hash_with("", &(&request.tools, &request.response_schema));
        let system_count = count_leading_system(&request.messages);
        let system = hash_with("", &&request.messages[..system_count]);
        let mut messages = String::new();
        let mut longest_prefix = None;
        for (index, message) in request.messages.iter().enumerate().skip(system_count) {
            if message.role == Role::Assistant
                && let Some(answered) = self.0.get(&hash_reply(&messages, message))
            {
                longest_prefix = Some((index + 1, answered));
            }
            messages = hash_with(&messages, message);
        }
        // A system message at the start of the rest could not be told from the replacements.
        if let Some((length, previous)) = longest_prefix
            && let replaces_system = previous.fingerprint.system != system
            && !(replaces_system && count_leading_system(&request.messages[length..]) > 0)
        {
            let has_schemas = !request.tools.is_empty() || request.response_schema.is_some();
            let same_schemas = has_schemas && previous.fingerprint.schemas == schemas;
            if same_schemas {
                request.tools = Default::default();
                request.response_schema = None;
            }
            let mut delta = mem::take(&mut request.messages);
            delta.drain(if replaces_system { system_count } else { 0 }..length);
            requested.conv =
                Some(Conv { prev: previous.id.clone(), delta, same_schemas, replaces_system });
        }
        Fingerprint { system, messages, schemas }
    }

    /// Of equal conversations the first is kept, so that a replay refers to the same.
    pub fn add_reply(&mut self, request_id: String, request: Fingerprint, reply: &Message) {
        let key = hash_reply(&request.messages, reply);
        self.0.entry(key).or_insert(AnsweredRequest { id: request_id, fingerprint: request });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ModelRequest, ToolSpec};

    fn build_request(texts: &[&str], tool: &str) -> LlmRequested {
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let messages = roles.zip(texts).map(|(role, text)| Message::new(role, *text)).collect();
        let tools = [ToolSpec::named(tool)].into();
        let request = ModelRequest { messages, tools, ..ModelRequest::default() };
        LlmRequested { request, tag: String::new(), conv: None }
    }

    #[test]
    fn the_longest_answered_prefix_is_replaced() {
        let mut conversations = Conversations::default();
        for (id, texts, reply) in [("r1", &["q1"][..], "a1"), ("r2", &["q1", "a1", "q2"], "a2")] {
            let fingerprint = conversations.compact(&mut build_request(texts, "search"));
            conversations.add_reply(id.into(), fingerprint, &Message::new(Role::Assistant, reply));
        }
        for (texts, tool, expected) in [
            (&["q1", "a1", "q2", "a2", "q3"][..], "search", Some(("r2", 1, true))),
            (&["q1", "a1", "q2", "a2", "q3"], "other", Some(("r2", 1, false))),
            (&["q1", "a1", "q2", "edited", "q3"], "search", Some(("r1", 3, true))),
            (&["edited", "a1", "q2", "a2", "q3"], "search", None),
        ] {
            let mut requested = build_request(texts, tool);
            conversations.compact(&mut requested);
            let conv = requested.conv.as_ref();
            let actual = conv.map(|conv| (&*conv.prev, conv.delta.len(), conv.same_schemas));
            assert_eq!(actual, expected, "{texts:?}");
            assert_eq!(requested.request.messages.is_empty(), expected.is_some());
            assert_eq!(requested.request.tools.is_empty(), expected.is_some_and(|e| e.2));
        }
    }
}
