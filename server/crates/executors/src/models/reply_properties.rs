//! Seeded property tests of the reply parsers.

use parking_lot::Mutex;
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use runlog_config::Api;
use runlog_proto::model::{Message, ModelResponse, ReplyDelta, Role};
use serde_json::{Value, json};

use super::{
    anthropic, chat,
    deltas::OnDelta,
    fault::Fault,
    prompt::Params,
    reply_parser::ParseReply,
    responses,
    tests::build_prompt,
    think_tags::{StreamSplitter, find_answer_start},
};

const TEXT_TOKENS: &[&str] =
    &["<think>", "</think>", "[THINK]", "[/THINK]", "</th", "<", "ink>", " ", "\n", "é", "{"];
const APIS: &[Api] = &[Api::OpenaiChat, Api::Anthropic, Api::OpenaiResponses];

/// Builds the events of a reply with the text `Hi` and one call.
fn build_events(api: Api) -> Value {
    let arguments = r#"{"n":1}"#;
    match api {
        Api::OpenaiChat => json!([
            {"model": "m", "choices": [{"delta": {"content": "Hi", "reasoning_content": "So"}}]},
            {"choices": [{"delta": {"reasoning_details": [{"type": "reasoning.text", "text": "a", "index": 0}],
                "tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": arguments}}]}}]},
            {"choices": [{"finish_reason": "tool_calls"}], "usage": {"prompt_tokens": 9, "completion_tokens": 4,
                "total_tokens": 13, "prompt_tokens_details": {"cached_tokens": 2},
                "completion_tokens_details": {"reasoning_tokens": 1}}},
        ]),
        Api::Anthropic => json!([
            {"type": "message_start", "message": {"model": "m", "usage": {"input_tokens": 9,
                "cache_read_input_tokens": 2, "cache_creation_input_tokens": 3}}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
            {"type": "content_block_start", "index": 1,
                "content_block": {"type": "tool_use", "id": "c", "name": "f", "input": {}}},
            {"type": "content_block_delta", "index": 1,
                "delta": {"type": "input_json_delta", "partial_json": arguments}},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 4}},
        ]),
        _ => json!([
            {"type": "response.output_text.delta", "delta": "Hi"},
            {"type": "response.output_item.added", "output_index": 1, "item": {"type": "function_call", "name": "f"}},
            {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": arguments},
            {"type": "response.completed", "response": {"id": "r", "model": "m", "status": "completed",
                "output": [
                    {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
                    {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}],
                "usage": {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 2}}}},
        ]),
    }
}

fn parse_events(api: Api, events: &Value) -> Result<ModelResponse, Fault> {
    fn parse_with<R: ParseReply>(api: Api, events: &Value) -> Result<ModelResponse, Fault> {
        let mut parser = R::default();
        for event in events.as_array().into_iter().flatten() {
            parser.parse_event(&event.to_string(), &|_, _| {})?;
        }
        let (messages, params) = ([Message::new(Role::User, "hi")], Params::default());
        parser.into_parsed_reply()?.into_response(&build_prompt(api, &messages, &params))
    }
    match api {
        Api::OpenaiChat => parse_with::<chat::ReplyParser>(api, events),
        Api::Anthropic => parse_with::<anthropic::ReplyParser>(api, events),
        _ => parse_with::<responses::ReplyParser>(api, events),
    }
}

/// Descends from `value` along `path`, as far as there are children.
fn select_descendant<'a>(value: &'a mut Value, path: &[Index]) -> &'a mut Value {
    let child_count = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len()));
    let ([index, rest @ ..], Some(count @ 1..)) = (path, child_count) else { return value };
    let child = match value {
        Value::Array(items) => items.get_mut(index.index(count)),
        value => value.as_object_mut().and_then(|map| map.values_mut().nth(index.index(count))),
    };
    select_descendant(child.unwrap(), rest)
}

fn split_fragments<'a>(fragments: impl Iterator<Item = &'a str>) -> (String, String) {
    let (mut splitter, delta) = (StreamSplitter::default(), Mutex::new(ReplyDelta::default()));
    let on_delta: OnDelta = &|kind, text| _ = delta.lock().push(kind, text);
    fragments.for_each(|fragment| splitter.push(fragment, on_delta));
    splitter.flush(on_delta);
    let delta = delta.into_inner();
    (delta.reasoning, delta.text)
}

#[test]
fn undamaged_replies_are_accepted() {
    for &api in APIS {
        let message = parse_events(api, &build_events(api)).unwrap().message;
        assert_eq!((message.text(), message.tool_calls.len()), ("Hi", 1), "{api:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn reply_with_any_field_values_fails_or_is_well_formed(
        api in select(APIS),
        edits in vec((vec(any::<Index>(), 1..10), any::<Index>()), 1..4),
    ) {
        let values = json!([null, true, 0, -1, 1.5, u64::MAX, "", "é", "{", [], [null], [[]], {}]);
        let mut events = build_events(api);
        for (path, value) in edits {
            *select_descendant(&mut events, &path) = value.get(values.as_array().unwrap()).clone();
        }
        if let Ok(ModelResponse { message, usage, .. }) = parse_events(api, &events) {
            prop_assert!(message.tool_calls.iter().all(|call| call.arguments.is_object()));
            prop_assert!(usage.cached_tokens <= usage.prompt_tokens, "{usage:?}");
        }
    }

    #[test]
    fn reasoning_is_split_alike_at_any_fragment_boundaries(tokens in vec(select(TEXT_TOKENS), 0..10)) {
        let text = tokens.concat();
        let (reasoning, answer) = split_fragments([&*text].into_iter());
        let expected = (reasoning, answer.clone());
        prop_assert_eq!(&split_fragments(tokens.iter().copied()), &expected);
        prop_assert_eq!(&split_fragments(text.split_inclusive(|_: char| true)), &expected);
        // Without an opening tag, a stream cannot know that a closing tag follows.
        if answer != text {
            prop_assert_eq!(&text[find_answer_start(&text)..], &*answer);
        }
    }
}
