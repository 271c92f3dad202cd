//! Guards and redaction check everything that a model or a tool receives, as decoded text.

use std::sync::{Arc, Mutex};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use runlog_sdk::{
    Failure, Group, Json, MemoryCall, MemoryStore, ModelCall, Provider, Run, Tool, Worker,
    algorithm::{Context, Prompt},
    catalog::OutcomeKind,
    memory::{MemoryAnswer, MemoryItem},
    model::{Message, ModelReply, Part, Role, ToolCall},
    v1,
};
use runlog_tests::{read_event_data, wait_for_events, with_timeout};
use serde_json::{Value, json};

use super::read_log_text;
use crate::engine::{Fixture, build_declaration, wait_for_outcome_kind};

const CARD: &str = "4242424242424242";
const CARD_GUARD: &str = r"guards: [{name: cards, regex: {card: '\b\d{16}\b'}, action: redact}]";
const AGENT: &str = "{name: a, model: spy/m, tools: [act]}";

type TextLog = Arc<Mutex<Vec<String>>>;

/// A server whose model, tool and memory store record what they receive.
struct GuardFixture {
    base: Fixture,
    prompts: TextLog,
    arguments: TextLog,
    queries: TextLog,
}

/// The JSON of `messages`, followed by their decoded attachments.
fn render_messages(messages: &[Message]) -> String {
    let data = messages.iter().flat_map(|message| &message.parts).flat_map(|part| &part.data);
    let attachments =
        data.map(|data| String::from_utf8(BASE64_STANDARD.decode(data).unwrap()).unwrap());
    json!(messages).to_string() + &attachments.collect::<String>()
}

impl GuardFixture {
    /// The model replies to `call NAME ARGUMENTS` with that tool call. The tool `act` returns
    /// `result`.
    async fn new(config: &str, result: Result<&str, Failure>) -> Self {
        let (prompts, arguments, queries) = <(TextLog, TextLog, TextLog)>::default();
        let text_log = prompts.clone();
        let model = Provider::new("spy", move |call: ModelCall| {
            text_log.lock().unwrap().push(render_messages(&call.messages));
            let command = call.messages.last().unwrap().text().strip_prefix("call ");
            let mut reply = ModelReply::default();
            reply.response.message = Message::new(Role::Assistant, "done");
            if let Some((name, json)) = command.and_then(|command| command.split_once(' ')) {
                let call = ToolCall::new(name, Json::parse(json).unwrap());
                reply.response.message.tool_calls.push(call);
            }
            async { Ok(reply) }
        });
        let (text_log, result) = (arguments.clone(), result.map(|json| Json::parse(json).unwrap()));
        let tool = Tool::raw(build_declaration("act"), move |arguments, _| {
            text_log.lock().unwrap().push(arguments.to_string());
            std::future::ready(result.clone())
        });
        let text_log = queries.clone();
        let store = MemoryStore::new(move |MemoryCall { request, .. }| {
            text_log.lock().unwrap().extend(request.query);
            let item = MemoryItem { text: format!("pays with {CARD}"), ..Default::default() };
            async { Ok(MemoryAnswer::Recalled { items: vec![item] }) }
        });
        let config = format!("memory: {{store: worker}}\n{config}");
        let base =
            Fixture::with_config(&config, |worker| worker.provider(model).tool(tool).memory(store))
                .await;
        Self { base, prompts, arguments, queries }
    }

    async fn start_run(&self, agent: &str, input: Value) -> Run {
        self.base.client.start("").definition(agent).input(input).await.unwrap()
    }

    async fn run_task(&self, agent: &str, task: &str) -> Run {
        let run = self.start_run(agent, json!({"task": task})).await;
        assert_eq!(
            wait_for_outcome_kind(&run).await,
            OutcomeKind::Success,
            "{:?}",
            run.result().await
        );
        run
    }

    /// Asserts that no prompt contains `CARD`, and that the last prompt contains `expected`.
    fn assert_card_is_hidden(&self, expected: &str) {
        let prompts = self.prompts.lock().unwrap();
        assert!(prompts.iter().all(|prompt| !prompt.contains(CARD)), "{prompts:#?}");
        assert!(prompts.last().unwrap().contains(expected), "{prompts:#?}");
    }
}

fn build_text_attachment(name: &str, text: &str) -> Value {
    let data = BASE64_STANDARD.encode(text);
    json!({"type": "file", "media_type": "text/plain", "name": name, "data": data})
}

#[tokio::test]
async fn y7_a_card_in_a_result_or_an_error_reaches_no_provider_in_any_encoding() {
    let failure = Failure::new("Declined", format!("card {CARD} was declined"));
    let results = [
        Ok(r#"{"note":"card:\n4242424242424242"}"#),
        Ok(r#"{"card":4242424242424242}"#),
        Ok(r#"{"card":4.242424242424242e15}"#),
        Ok(r#"{"a\t4242424242424242":true}"#),
        Ok(r#"{"a":"4242424242424242","a":"x"}"#),
        Ok(r#""{\"note\":\"\\u0034242424242424242\"}""#),
        Err(failure),
    ];
    let guard_config = CARD_GUARD.replace("action:", "stages: [tool_result], action:");
    for (index, result) in results.into_iter().enumerate() {
        for config in [&guard_config, "redaction:"] {
            // Redaction keeps only the last of equal keys.
            let expected = if (index, config) == (4, "redaction:") { "x" } else { "[REDACTED" };
            let fixture = GuardFixture::new(config, result.clone()).await;
            let run = fixture.run_task(AGENT, "call act {}").await;
            fixture.assert_card_is_hidden(expected);
            assert!(!read_log_text(&run).await.contains("242424242424242"), "{config}: {index}");
            fixture.base.verify_store().await;
        }
    }
}

#[tokio::test]
async fn y7_a_blocked_error_keeps_its_type_and_a_result_is_checked_once() {
    let config = CARD_GUARD.replace("action: redact", "stages: [tool_result]");
    let fixture = GuardFixture::new(&config, Err(Failure::new("Declined", CARD))).await;
    let run = fixture.run_task(AGENT, "call act {}").await;
    fixture.assert_card_is_hidden("Declined: [a guard stopped the result (card)]");
    assert_eq!(read_event_data(&run, "aaa.guard.verdict").await.len(), 1);
    assert_eq!(run.state().await.unwrap().ledger.unwrap().steps, 3);
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn y7_every_message_and_attachment_of_the_input_is_checked() {
    let call = json!({"id": "c", "name": "act", "arguments": {"card": CARD}});
    let messages = json!([
        {"role": "system", "content": format!("The card is {CARD}.")},
        {"role": "assistant", "content": CARD, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": CARD},
        {"role": "user", "content": "hi", "parts": [build_text_attachment(CARD, CARD)]},
    ]);
    let guard_config = CARD_GUARD.replace("action:", "stages: [input], action:");
    for config in [&guard_config, "redaction:"] {
        let fixture = GuardFixture::new(config, Ok("1")).await;
        let run = fixture.start_run(AGENT, json!({"messages": messages})).await;
        assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
        fixture.assert_card_is_hidden("[REDACTED");
        assert_eq!(fixture.prompts.lock().unwrap()[0].matches("[REDACTED").count(), 6);

        // The second turn gets the first one's attachment from the history.
        let settings = v1::CreateSessionRequest { definition: AGENT.into(), ..Default::default() };
        let session = fixture.base.client.create_session(settings).await.unwrap();
        let part: Part = serde_json::from_value(build_text_attachment("a.txt", CARD)).unwrap();
        for parts in [vec![part], vec![]] {
            let turn = session.send_with("read it", &parts, "").await.unwrap();
            with_timeout("a reply", turn.reply()).await.unwrap();
        }
        fixture.assert_card_is_hidden("[REDACTED");
        fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn the_agents_own_system_prompt_is_not_checked() {
    let config = "guards: [{name: a, denylist: [rival]}, {name: b, max_length: 10}]";
    let fixture = GuardFixture::new(config, Ok("1")).await;
    fixture.run_task("{name: a, model: spy/m, system: Never mention a rival.}", "hi").await;
    let system = json!({"role": "system", "content": "a rival"});
    let run = fixture.start_run(AGENT, json!({"messages": [system]})).await;
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Blocked);
}

#[tokio::test]
async fn y7_recalled_memories_and_the_query_are_checked() {
    let agent = "{name: a, model: spy/m, recall: {}}";
    let fixture = GuardFixture::new(CARD_GUARD, Ok("1")).await;
    let run = fixture.run_task(agent, &format!("is it {CARD}?")).await;
    fixture.assert_card_is_hidden("pays with [REDACTED]");
    assert_eq!(*fixture.queries.lock().unwrap(), ["is it [REDACTED]?"]);

    let events = runlog_tests::read_log(&run).await;
    let redaction = events.iter().find(|event| event.r#type == "runlog.llm.redacted").unwrap();
    let fork = run.fork(redaction.seq).model("spy/other").await.unwrap();
    assert_eq!(wait_for_outcome_kind(&fork).await, OutcomeKind::Success);
    fixture.assert_card_is_hidden("pays with [REDACTED]");
    fixture.base.verify_store().await;

    // A stored memory must not block every later run of its user.
    let fixture = GuardFixture::new(&CARD_GUARD.replace("redact", "block"), Ok("1")).await;
    fixture.run_task(agent, "hello").await;
    fixture.assert_card_is_hidden("[a guard stopped the recalled memories (card)]");
    assert_eq!(
        wait_for_outcome_kind(&fixture.start_run(agent, json!({"task": CARD})).await).await,
        OutcomeKind::Blocked
    );
    assert_eq!(*fixture.queries.lock().unwrap(), ["hello"]);
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn y7_prompts_of_an_external_algorithm_are_checked() {
    let fixture = GuardFixture::new(CARD_GUARD, Ok("1")).await;
    let algorithm = Group::durable("own", |cx: Context, _: Json| async move {
        let reply = cx.ask(Prompt::from("hi").system(format!("The card is {CARD}."))).await?;
        cx.ask(Prompt::after(reply.request, [Message::new(Role::Tool, CARD)])).await.map(drop)
    });
    let _worker = Worker::new(fixture.base.client.clone()).group(algorithm).start().await.unwrap();
    fixture.run_task("{name: own, algorithm: external, model: spy/m}", "").await;
    fixture.assert_card_is_hidden("The card is [REDACTED].");
    assert_eq!(fixture.prompts.lock().unwrap().len(), 2);
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn y6_a_tool_gets_exactly_the_arguments_that_were_checked_and_approved() {
    const DUPLICATE_KEY_ARGUMENTS: &str = r#"{"id":"B2","more":{"n":9,"n":1.50},"\u0069d":"A1"}"#;
    const EXPECTED_ARGUMENTS: &str = r#"{"more":{"n":1.50},"\u0069d":"A1"}"#;
    let config = r#"
        tools: {act: {requires_approval: true}}
        guards: [{name: g, tool_allowlist: {allowed: [act], arguments: "arguments.id == 'A1'"}}]"#;
    let fixture = GuardFixture::new(&config.replace("        ", ""), Ok("1")).await;
    let algorithm = Group::durable("own", |cx: Context, _: Json| async move {
        cx.call::<Json>("act", Json::parse(DUPLICATE_KEY_ARGUMENTS)?).await
    });
    // Without a cache, each event replays the request and compares it with the log.
    let worker = Worker::new(fixture.base.client.clone()).cached_runs(0).group(algorithm);
    let _worker = worker.start().await.unwrap();
    for agent in [AGENT, "{name: own, algorithm: external, tools: [act]}"] {
        let run = fixture
            .start_run(agent, json!({"task": format!("call act {DUPLICATE_KEY_ARGUMENTS}")}))
            .await;
        let request = wait_for_events(&run, "aaa.approval.requested", 1).await.remove(0);
        let events = runlog_tests::read_log(&run).await;
        assert!(events.last().unwrap().data.contains(EXPECTED_ARGUMENTS), "{:?}", events.last());
        run.approve(request["call_id"].as_str().unwrap()).await.unwrap();
        assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    }
    assert_eq!(*fixture.arguments.lock().unwrap(), [EXPECTED_ARGUMENTS; 2]);
    fixture.base.verify_store().await;
}

#[tokio::test]
async fn y8_a_tool_never_runs_on_a_placeholder() {
    let build_config = |replacement: &str| {
        format!(
            "guards: [{{name: g, stages: [input], denylist: [ann@example.com], action: redact, \
             replacement: '{replacement}'}}]"
        )
    };
    for (config, placeholder) in [
        ("redaction:".into(), "[REDACTED:email]"),
        (build_config("[REDACTED]"), "[REDACTED]"),
        (build_config("<email>"), "<email>"),
        (build_config("***"), "***"),
    ] {
        let fixture = GuardFixture::new(&config, Ok("1")).await;
        let run = fixture.run_task(AGENT, r#"call act {"to":["ann@example.com"]}"#).await;
        let error = read_event_data(&run, "aaa.tool.failed").await.remove(0)["error"].take();
        assert_eq!(error["type"], "Blocked");
        assert!(error["message"].as_str().unwrap().contains(placeholder), "{error}");
        assert_eq!(fixture.arguments.lock().unwrap().len(), 0);

        fixture.run_task(AGENT, r#"call act {"text":"***bold***"}"#).await;
        assert_eq!(*fixture.arguments.lock().unwrap(), [r#"{"text":"***bold***"}"#]);
        fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn s8_large_text_is_checked_outside_the_commit_shard_with_the_same_result() {
    let phrases: Vec<_> = (0..500).map(|index| format!("phrase number {index}")).collect();
    let guards = json!([
        {"name": "words", "denylist": phrases, "action": "redact", "replacement": "[W]"},
        {"name": "cards", "regex": {"card": r"\b\d{16}\b"}, "action": "redact"},
    ]);
    let text = format!("{}Phrase\nnumber 499, {CARD}.", "it’s fine. ".repeat(20_000));
    let result = json!({"text": text}).to_string();
    let fixture = GuardFixture::new(&format!("guards: {guards}"), Ok(&result)).await;
    let mut messages = vec![
        json!({"role": "user", "content": &text[text.floor_char_boundary(text.len() - 13_000)..]});
        8
    ];
    messages.push(json!({"role": "user", "content": "call act {}"}));
    let run = fixture.start_run(AGENT, json!({"messages": messages})).await;
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    fixture.assert_card_is_hidden("fine. [W], [REDACTED].");
    assert_eq!(fixture.prompts.lock().unwrap()[1].matches("[W], [REDACTED].").count(), 9);
    fixture.base.verify_store().await;
}
