//! Tests of the reply formats that servers send. tests/tests/providers.rs has the end-to-end tests.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use futures::{executor::block_on, stream};
use runlog_config::OutputLimitParam;
use runlog_proto::model::{Message, ToolSpec};
use serde_json::{Value, json};

use super::{reply_parser::ParseReply, *};

pub fn build_prompt<'a>(api: Api, messages: &'a [Message], params: &'a Params) -> Prompt<'a> {
    static PART_CACHE: LazyLock<PartCache> = LazyLock::new(PartCache::default);
    static PROMPT_COUNT: AtomicU64 = AtomicU64::new(0);
    let cache_scope = PART_CACHE.select_scope(PROMPT_COUNT.fetch_add(1, Relaxed));
    Prompt {
        provider: "p",
        api,
        model: "m",
        messages,
        tools: &[],
        response_schema: None,
        params,
        is_streaming: true,
        should_store: false,
        continuation: None,
        includes_opaque: true,
        modalities: &[PartKind::Image],
        adjustments: Adjustments::default(),
        tool_cache: cache_scope,
        message_cache: cache_scope,
    }
}

/// Parses a stream that arrives one byte at a time.
fn parse_stream_text<R: ParseReply>(prompt: Prompt, text: &str) -> Result<ModelResponse, Fault> {
    let (mut parser, bytes) = (R::default(), text.bytes().map(|byte| Ok(Bytes::from(vec![byte]))));
    block_on(endpoint::read_events(&mut parser, stream::iter(bytes), &|_, _| {}))?;
    parser.into_parsed_reply()?.into_response(&prompt)
}

fn parse_stream_events<R: ParseReply>(api: Api, events: &[Value]) -> Result<ModelResponse, Fault> {
    let text: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    parse_stream_text::<R>(
        build_prompt(api, &[Message::new(Role::User, "hi")], &Params::default()),
        &text,
    )
}

fn parse_chat_deltas(deltas: &[Value]) -> ModelResponse {
    let chunks = deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]}));
    let end = json!({"choices": [{"finish_reason": "stop"}]});
    parse_stream_events::<chat::ReplyParser>(Api::OpenaiChat, &Vec::from_iter(chunks.chain([end])))
        .unwrap()
}

#[test]
fn call_fragments_are_joined_for_any_index_and_id_scheme() {
    let fragment = |index: Option<u8>, id: Option<&str>, name: Option<&str>, arguments: &str| {
        let function = json!({"name": name, "arguments": arguments});
        json!({"tool_calls": [{"index": index, "id": id, "function": function}]})
    };
    let (zero, one, id_x, id_y, name_a, name_b) =
        (Some(0), Some(1), Some("x"), Some("y"), Some("a"), Some("b"));
    let (first_start, first_end, second_arguments) = (r#"{"n":"#, "1}", r#"{"n":2}"#);
    for (case_name, second_name, fragments) in [
        (
            "interleaved",
            "b",
            [
                fragment(zero, id_x, name_a, first_start),
                fragment(one, id_y, name_b, second_arguments),
                fragment(zero, None, None, first_end),
            ],
        ),
        (
            "no index",
            "a",
            [
                fragment(None, id_x, name_a, first_start),
                fragment(None, id_y, name_a, second_arguments),
                fragment(None, id_x, None, first_end),
            ],
        ),
        (
            "one index",
            "a",
            [
                fragment(zero, id_x, name_a, first_start),
                fragment(zero, None, None, first_end),
                fragment(zero, id_y, name_a, second_arguments),
            ],
        ),
        (
            "no id",
            "b",
            [
                fragment(None, None, name_a, first_start),
                fragment(None, None, None, first_end),
                fragment(None, None, name_b, second_arguments),
            ],
        ),
        (
            "one id",
            "a",
            [
                fragment(zero, id_x, name_a, first_start),
                fragment(zero, id_x, name_a, first_end),
                fragment(one, id_x, name_a, second_arguments),
            ],
        ),
        (
            "all alike",
            "a",
            [
                fragment(zero, id_x, name_a, first_start),
                fragment(zero, id_x, name_a, first_end),
                fragment(zero, id_x, name_a, second_arguments),
            ],
        ),
        (
            "new ids",
            "b",
            [
                fragment(zero, id_x, name_a, first_start),
                fragment(zero, id_y, Some(""), first_end),
                fragment(one, id_y, name_b, second_arguments),
            ],
        ),
    ] {
        let calls = parse_chat_deltas(&fragments).message.tool_calls;
        let calls =
            Vec::from_iter(calls.iter().map(|call| format!("{}{}", call.name, call.arguments)));
        assert_eq!(
            calls,
            [r#"a{"n":1}"#.into(), format!("{second_name}{second_arguments}")],
            "{case_name}"
        );
    }
}

#[test]
fn stream_stopped_early_by_groq_fails() {
    let text = json!({"choices": [{"delta": {"content": "Half"}}]});
    let end = json!({"choices": [{"finish_reason": "stop"}], "x_groq": {"error": "over capacity"}});
    let fault =
        parse_stream_events::<chat::ReplyParser>(Api::OpenaiChat, &[text, end]).unwrap_err();
    assert!(fault.message.contains("over capacity"), "{}", fault.message);
}

#[test]
fn mistral_reasoning_preserves_signature() {
    let thinking = json!({"type": "thinking", "thinking": [{"text": "Hm."}], "signature": "s1"});
    let reply = parse_chat_deltas(&[json!({"content": [thinking]}), json!({"content": "Yes."})]);
    assert!(reply.message.opaque.unwrap().data.as_str().contains(r#""signature":"s1""#));
}

#[test]
fn only_json_object_is_accepted_as_arguments() {
    for (input, expected_arguments, expected_raw) in [
        (json!(""), "{}", None),
        (json!({"n": 1}), r#"{"n":1}"#, None),
        (json!(r#"{"n": 123456789012345678901234}"#), r#"{"n":123456789012345678901234}"#, None),
        (json!("[1]"), "{}", Some("[1]")),
        (json!(r#"{"a":"\ud800"}"#), "{}", Some(r#"{"a":"\ud800"}"#)),
    ] {
        let delta = json!({"tool_calls": [{"function": {"name": "a", "arguments": input}}]});
        let call = parse_chat_deltas(&[delta]).message.tool_calls.remove(0);
        assert_eq!(
            (call.arguments.as_str(), call.raw_arguments.as_deref()),
            (expected_arguments, expected_raw)
        );
    }
}

#[test]
fn stream_may_have_bom_comments_crlf_and_no_trailing_newline() {
    let text = "\u{feff}: ping\r\n\r\ndata:{\"choices\":[{\"delta\":{\"content\":\"é\"}}]}\r\n\r\n\
                data: \r\n\r\ndata: [DONE]";
    let params = Params::default();
    let reply =
        parse_stream_text::<chat::ReplyParser>(build_prompt(Api::OpenaiChat, &[], &params), text);
    assert_eq!(reply.unwrap().message.text(), "é");
}

#[test]
fn chunk_may_have_duplicate_keys_or_be_empty() {
    let chunks = [
        r#"{"choices":null}"#,
        r#"{"choices":[{"delta":null}]}"#,
        r#"{"usage":null,"usage":null,"choices":[{"delta":{"content":"a"}}]}"#,
        "[DONE]",
    ];
    let (text, params) = (chunks.map(|data| format!("data: {data}\n\n")), Params::default());
    let reply = parse_stream_text::<chat::ReplyParser>(
        build_prompt(Api::OpenaiChat, &[], &params),
        &text.concat(),
    );
    assert_eq!(reply.unwrap().message.text(), "a");
}

#[test]
fn incomplete_stream_is_billed_transient_fault() {
    let faults = [
        parse_stream_events::<chat::ReplyParser>(
            Api::OpenaiChat,
            &[json!({"choices": [{"delta": {"content": "a"}}]})],
        ),
        parse_stream_events::<responses::ReplyParser>(
            Api::OpenaiResponses,
            &[json!({"type": "response.created"})],
        ),
        parse_stream_events::<anthropic::ReplyParser>(
            Api::Anthropic,
            &[json!({"type": "message_start"})],
        ),
    ];
    for fault in faults.map(Result::unwrap_err) {
        assert!(fault.kind == FaultKind::Transient && fault.may_be_billed, "{fault:?}");
    }
}

#[test]
fn chat_reasoning_is_joined_and_sent_back() {
    let build_detail = |text, signature: Option<&str>| json!({"type": "reasoning.text", "index": 0, "text": text, "signature": signature});
    let extra = json!({"google": {"thought_signature": "g"}});
    let reply = parse_chat_deltas(&[
        json!({"reasoning": "a", "reasoning_details": [build_detail("a", None)]}),
        json!({"reasoning": "b", "reasoning_details": [build_detail("b", Some("s"))]}),
        json!({"tool_calls": [{"id": "x", "function": {"name": "t"}, "extra_content": extra}]}),
    ]);
    let (messages, params) = ([reply.message], Params::default());
    let body = chat::build_body(
        &build_prompt(Api::OpenaiChat, &messages, &params),
        OutputLimitParam::MaxTokens,
    );
    let call = json!({"id": "x", "type": "function", "extra_content": extra,
                      "function": {"name": "t", "arguments": "{}"}});
    let expected = json!({"role": "assistant", "content": null, "tool_calls": [call],
                      "reasoning": "ab", "reasoning_details": [build_detail("ab", Some("s"))]});
    assert_eq!(body.unwrap().into_value()["messages"][0], expected);
}

#[test]
fn anthropic_blocks_are_resent_in_order_and_only_to_same_provider() {
    let blocks = json!([
        {"type": "thinking", "thinking": "one", "signature": "s1"},
        {"type": "text", "text": "fïrst"},
        {"type": "tool_use", "id": "toolu_1", "name": "t", "input": {"n": 1}},
        {"type": "redacted_thinking", "data": "two"},
        {"type": "text", "text": "second"},
    ]);
    let (mut parser, params) = (anthropic::ReplyParser::default(), Params::default());
    parser.parse_body(&json!({"content": blocks, "stop_reason": "tool_use"}).to_string()).unwrap();
    let reply = parser.into_parsed_reply().unwrap().into_response(&build_prompt(
        Api::Anthropic,
        &[],
        &params,
    ));
    let messages = [reply.unwrap().message];
    let original_prompt = build_prompt(Api::Anthropic, &messages, &params);
    let build_content = |prompt| {
        anthropic::build_body(&prompt, false).unwrap().into_value()["messages"][0]["content"]
            .clone()
    };
    assert_eq!(build_content(original_prompt), blocks);
    let other_provider_content = build_content(Prompt { provider: "other", ..original_prompt });
    let kinds = Vec::from_iter(
        fields::read_array(&other_provider_content).iter().map(|block| &block["type"]),
    );
    assert_eq!(kinds, ["text", "tool_use"]);
}

#[test]
fn thinking_budget_is_capped_below_output_limit() {
    for (cap, expected_limit, expected_budget) in [
        (None, 128_000, json!(4000)),
        (Some(3000), 3000, json!(1500)),
        (Some(900), 900, json!(null)),
    ] {
        let thinking = ("thinking".into(), json!({"type": "enabled", "budget_tokens": 4000}));
        let params = Params::from_entries([thinking], [cap, None]).unwrap();
        let body = anthropic::build_body(&build_prompt(Api::Anthropic, &[], &params), true)
            .unwrap()
            .fields;
        let body = Value::from(body);
        assert_eq!(
            (&body["max_tokens"], &body["thinking"]["budget_tokens"]),
            (&json!(expected_limit), &expected_budget)
        );
    }
}

#[test]
fn response_at_output_limit_without_incomplete_details_is_truncated() {
    let params = Params { output_limit: Some(16), ..Params::default() };
    for (details, reason) in [("", "length"), (r#""incomplete_details":null,"#, "stop")] {
        let mut parser = responses::ReplyParser::default();
        parser
            .parse_body(&format!(r#"{{{details}"output":[],"usage":{{"output_tokens":16}}}}"#))
            .unwrap();
        let reply = parser.into_parsed_reply().unwrap().into_response(&build_prompt(
            Api::OpenaiResponses,
            &[],
            &params,
        ));
        assert_eq!(reply.unwrap().finish_reason.unwrap(), reason);
    }
}

#[test]
fn tool_with_invalid_name_is_called_by_wire_name() {
    let parameters = ToolSpec::any_object();
    let tools = [ToolSpec { name: "git.status".into(), description: String::new(), parameters }];
    let params = Params::default();
    let prompt = Prompt { tools: &tools, ..build_prompt(Api::OpenaiChat, &[], &params) };
    let name = &chat::build_body(&prompt, OutputLimitParam::MaxTokens).unwrap().into_value()["tools"]
        [0]["function"]["name"];
    assert_ne!(name, "git.status");
    let choice =
        json!({"delta": {"tool_calls": [{"function": {"name": name}}]}, "finish_reason": "stop"});
    let reply = parse_stream_text::<chat::ReplyParser>(
        prompt,
        &format!("data: {}", json!({"choices": [choice]})),
    );
    assert_eq!(reply.unwrap().message.tool_calls[0].name, "git.status");
}

fn parse_unstreamed_body<R: ParseReply>(api: Api, body: Value) -> Result<ModelResponse, Fault> {
    let mut parser = R::default();
    parser.parse_body(&body.to_string())?;
    parser.into_parsed_reply()?.into_response(&build_prompt(api, &[], &Params::default()))
}

#[test]
fn abnormal_finish_reason_is_never_overwritten_or_treated_as_success() {
    for (final_choices, expected_kind) in [
        (json!([{"finish_reason": "network_error"}]), FaultKind::Transient),
        (json!([{"finish_reason": "error"}, {"finish_reason": "stop"}]), FaultKind::Transient),
        (json!([{"finish_reason": "SAFETY"}]), FaultKind::ContentFiltered),
        (json!([{"finish_reason": "tool_calls"}]), FaultKind::Unusable),
        (
            json!([{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]),
            FaultKind::Unusable,
        ),
    ] {
        let text = json!({"delta": {"content": "Half of"}});
        let choices = [&text].into_iter().chain(fields::read_array(&final_choices));
        let events = Vec::from_iter(choices.map(|choice| json!({"choices": [choice]})));
        assert_eq!(
            parse_stream_events::<chat::ReplyParser>(Api::OpenaiChat, &events).unwrap_err().kind,
            expected_kind,
            "{final_choices}"
        );
    }
}

#[test]
fn mistral_thinking_parts_are_parsed_as_reasoning_and_resent_as_parts() {
    let thinking = |text| json!({"type": "thinking", "thinking": [{"type": "text", "text": text}]});
    let reply = parse_chat_deltas(&[
        json!({"content": [thinking("One, ")]}),
        json!({"content": [thinking("two.")]}),
        json!({"content": "Three."}),
    ]);
    assert_eq!(reply.message.text(), "Three.");
    let (messages, params) = ([reply.message], Params::default());
    let build_content = |prompt| {
        chat::build_body(&prompt, OutputLimitParam::MaxTokens).unwrap().into_value()["messages"][0]
            ["content"]
            .clone()
    };
    let original_prompt = build_prompt(Api::OpenaiChat, &messages, &params);
    assert_eq!(
        build_content(original_prompt),
        json!([thinking("One, two."), {"type": "text", "text": "Three."}])
    );
    assert_eq!(build_content(Prompt { model: "other", ..original_prompt }), "Three.");
}

#[test]
fn commentary_is_not_part_of_a_final_answer() {
    let item =
        |phase, text| json!({"type": "message", "phase": phase, "content": [{"text": text}]});
    let commentary = item("commentary", "Counting.");
    for (output, expected) in [
        (json!([commentary, item("final_answer", "3")]), "3"),
        (json!([commentary, {"type": "function_call", "name": "t"}]), "Counting."),
    ] {
        let body = json!({"status": "completed", "output": output});
        assert_eq!(
            parse_unstreamed_body::<responses::ReplyParser>(Api::OpenaiResponses, body)
                .unwrap()
                .message
                .text(),
            expected
        );
    }
}

#[test]
fn anthropic_reports_its_tier_speed_and_long_cache_writes() {
    let usage = json!({"input_tokens": 5, "cache_creation_input_tokens": 30, "output_tokens": 1,
                       "cache_creation": {"ephemeral_1h_input_tokens": 20},
                       "service_tier": "priority", "speed": "fast", "inference_geo": "us"});
    let end = json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"},
                     "usage": {"input_tokens": 0, "output_tokens": 9, "speed": null}});
    let events = [json!({"type": "message_start", "message": {"usage": usage}}), end];
    let ModelResponse { usage, billing, .. } =
        parse_stream_events::<anthropic::ReplyParser>(Api::Anthropic, &events).unwrap();
    assert_eq!(
        (usage.prompt_tokens, usage.cache_write_long_tokens, usage.completion_tokens),
        (35, 20, 9)
    );
    assert_eq!(
        json!(billing),
        json!({"service_tier": "priority", "speed": "fast", "inference_geo": "us"})
    );
}

#[test]
fn chat_params_are_renamed_for_responses() {
    let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": {}}});
    let entries = [("reasoning_effort", json!("low")), ("response_format", format)];
    let params =
        Params::from_entries(entries.map(|(name, value)| (name.into(), value)), [None; 2]).unwrap();
    let body =
        responses::build_body(&build_prompt(Api::OpenaiResponses, &[], &params)).unwrap().fields;
    assert_eq!(body["reasoning"], json!({"effort": "low"}));
    assert_eq!(body["text"], json!({"format": {"type": "json_schema", "name": "n", "schema": {}}}));
    assert!(!body.contains_key("reasoning_effort") && !body.contains_key("response_format"));
}

#[test]
fn cached_parts_give_the_body_that_an_empty_cache_gives() {
    let layout = json!({"api": "openai-chat", "model": "m", "places": []});
    let call = json!({"id": "c", "name": "t", "arguments": {"n": 1}, "provider_id": "original"});
    let messages = json!([
        {"role": "system", "content": "Be \"brief\"."},
        {"role": "user", "content": "One."},
        {"role": "assistant", "tool_calls": [call], "opaque": {"provider": "p", "data": layout}},
        {"role": "tool", "tool_call_id": "c", "content": "Two."},
        {"role": "system", "content": "Hurry."},
        {"role": "user", "content": "One."},
    ]);
    let messages: Vec<Message> = serde_json::from_str(&messages.to_string()).unwrap();
    let (tools, params) = ([ToolSpec::named("t"), ToolSpec::named("u")], Params::default());
    let build_body = |prompt: &Prompt| match prompt.api {
        Api::Anthropic => anthropic::build_body(prompt, true),
        Api::OpenaiResponses => responses::build_body(prompt),
        _ => chat::build_body(prompt, OutputLimitParam::MaxTokens),
    };
    let changes: [fn(&mut Prompt); 7] = [
        |_| {},
        |prompt| prompt.model = "other",
        |prompt| prompt.includes_opaque = false,
        |prompt| prompt.tools = &prompt.tools[1..],
        |prompt| prompt.messages = &prompt.messages[1..],
        |prompt| prompt.adjustments.adds_reasoning_content = true,
        |prompt| prompt.adjustments.sends_one_system_message = true,
    ];
    for api in [Api::OpenaiChat, Api::OpenaiResponses, Api::Anthropic] {
        let Prompt { tool_cache, message_cache, .. } = build_prompt(api, &[], &params);
        for (length, change) in (1..=messages.len()).flat_map(|n| changes.map(|change| (n, change)))
        {
            let mut prompt =
                Prompt { tools: &tools, ..build_prompt(api, &messages[..length], &params) };
            change(&mut prompt);
            let cached_body = build_body(&Prompt { tool_cache, message_cache, ..prompt });
            assert_eq!(
                cached_body.unwrap().into_value(),
                build_body(&prompt).unwrap().into_value()
            );
        }
    }
}

#[test]
fn a_part_is_encoded_once_in_each_scope() {
    let (cache, mut encode_count) = (PartCache::default(), 0);
    for scope in ["a", "a", "b"] {
        let part = cache.select_scope(scope).get_or_encode("input", || {
            encode_count += 1;
            Ok([json!(1), json!("2")])
        });
        assert_eq!(part.unwrap(), r#"1,"2""#);
    }
    assert_eq!(encode_count, 2);
}

#[test]
fn anthropic_block_that_is_not_an_object_does_not_panic() {
    let content = json!([{"type": "text", "text": "Hi"}, [{"n": 1}]]);
    let body = json!({"content": content, "stop_reason": "end_turn"});
    let reply = parse_unstreamed_body::<anthropic::ReplyParser>(Api::Anthropic, body);
    assert_eq!(reply.unwrap().message.text(), "Hi");
}
