//! Tests guards at each stage: built-in guards, worker guards and judges.

mod coverage;
mod policy;

use std::sync::{Arc, Mutex};

use runlog_sdk::{
    Failure, Guard, ModelCall, Provider, Run, Worker, WorkerHandle,
    catalog::{Budget, OutcomeKind},
    guard::{Action, Finding},
    model::{Message, ModelReply, Role, ToolCall, Usage},
    v1,
};
use runlog_tests::{
    mock_model, read_event_data, read_event_types, read_log, wait_for_events, wait_until,
    with_timeout,
};
use serde_json::{Value, json};

use crate::engine::{Fixture, sleep_ms, wait_for_outcome_kind};

const AGENT: &str = "{name: mirror, model: mirror/m, stream: true, tools: [echo]}";

/// The message texts of each request that a provider received.
pub type PromptLog = Arc<Mutex<Vec<Vec<String>>>>;

/// Creates a provider that streams the last user message reversed, in two deltas, and calls `echo`
/// once for each `!` in it. The model `judge` reports a violation for `evil`, and returns invalid
/// output for `riddle`.
pub fn create_mirror_provider(prompts: &PromptLog) -> Provider {
    let prompts = prompts.clone();
    Provider::new("mirror", move |call: ModelCall| {
        prompts
            .lock()
            .unwrap()
            .push(call.messages.iter().map(|input_message| input_message.text().into()).collect());
        async move {
            let user_message_index =
                call.messages.iter().rposition(|message| message.role == Role::User).unwrap();
            let text = call.messages[user_message_index].text();
            let reply_text: String = match &*call.model {
                "judge" if text.contains("riddle") => text.into(),
                "judge" => {
                    json!({"violation": text.contains("evil"), "categories": ["harm", text]})
                        .to_string()
                }
                _ => text.chars().rev().collect(),
            };
            for part in <[_; 2]>::from(reply_text.split_at(reply_text.len() / 2)) {
                call.deltas.push(part);
                sleep_ms(40).await;
            }
            let mut reply = ModelReply::default();
            reply.response.message = Message::new(Role::Assistant, reply_text);
            reply.response.usage =
                Usage { prompt_tokens: 10, completion_tokens: 5, ..Usage::default() };
            if (call.messages.len() - user_message_index) / 2 < text.matches('!').count() {
                reply.response.message.tool_calls.push(ToolCall::new("echo", json!({})));
            }
            Ok(reply)
        }
    })
}

/// Creates a guard that redacts `secret`, blocks `evil`, fails on `crash` and hangs on `stall`.
fn create_keyword_guard() -> Guard {
    Guard::new("picky", |check, _| async move {
        match check.text {
            text if text.contains("stall") => std::future::pending().await,
            text if text.contains("crash") => Err(Failure::new("Broken", "it crashed")),
            text if text.contains("evil") => Ok(Finding::new(Action::Block, "harm")),
            text if text.contains("secret") => {
                Ok(Finding::redact("private", text.replace("secret", "***")))
            }
            _ => Ok(Finding::allow()),
        }
    })
}

struct GuardFixture {
    base: Fixture,
    prompts: PromptLog,
    worker: WorkerHandle,
}

impl GuardFixture {
    async fn with_guards(guards: &str) -> Self {
        let prices = "{price_in_per_mtok: 1000, price_out_per_mtok: 1000}";
        let provider = format!("{{api: worker, models: {{m: {prices}, judge: {prices}}}}}");
        let config = format!("providers: {{mirror: {provider}}}\nguards: {guards}");
        let (fixture, prompts) =
            (Fixture::with_config(&config, |worker| worker).await, PromptLog::default());
        let worker = Worker::new(fixture.client.clone())
            .provider(create_mirror_provider(&prompts))
            .guard(create_keyword_guard());
        Self { worker: worker.start().await.unwrap(), base: fixture, prompts }
    }

    /// Creates two fixtures with the same rules: one with built-in guards, and one with a worker
    /// guard.
    async fn create_built_in_and_worker_variants(guard_stage: &str) -> [Self; 2] {
        let built_in_guards = format!(
            "[{{name: a, stages: [{guard_stage}], regex: {{private: secret}}, action: redact, replacement: '***'}},
              {{name: b, stages: [{guard_stage}], regex: {{harm: evil}}}}]"
        );
        let worker_guards =
            format!("[{{name: picky, stages: [{guard_stage}], worker: true, timeout_s: 600}}]");
        tokio::join!(Self::with_guards(&built_in_guards), Self::with_guards(&worker_guards)).into()
    }

    fn build_start(&self, task: &str) -> runlog_sdk::StartRun {
        self.base.client.start("").definition(AGENT).task(task)
    }

    async fn run_task(&self, task: &str, expected_kind: OutcomeKind) -> Run {
        let run = self.build_start(task).await.unwrap();
        assert_eq!(
            wait_for_outcome_kind(&run).await,
            expected_kind,
            "{task}: {:?}",
            run.result().await
        );
        run
    }

    fn get_last_prompt(&self) -> Vec<String> {
        self.prompts.lock().unwrap().last().unwrap().clone()
    }

    fn has_prompt_containing(&self, word: &str) -> bool {
        self.prompts.lock().unwrap().iter().flatten().any(|text| text.contains(word))
    }
}

pub async fn read_log_text(run: &Run) -> String {
    read_log(run).await.into_iter().map(|event| event.data).collect()
}

async fn read_verdict_fields(run: &Run, field: &str) -> Value {
    read_event_data(run, "aaa.guard.verdict")
        .await
        .iter()
        .map(|verdict| verdict[field].clone())
        .collect()
}

async fn get_steps_and_tokens(run: &Run) -> (u64, u64) {
    let ledger = run.state().await.unwrap().ledger.unwrap();
    (ledger.steps, ledger.tokens)
}

#[tokio::test]
async fn redacted_or_blocked_input_is_not_sent_to_the_provider() {
    for mut guard_fixture in GuardFixture::create_built_in_and_worker_variants("input").await {
        let blocked_run = guard_fixture.run_task("an evil secret", OutcomeKind::Blocked).await;
        let error = &read_event_data(&blocked_run, "aaa.llm.failed").await[0]["error"];
        assert_eq!(error["type"], "GuardrailBlocked");
        assert!(error["message"].as_str().unwrap().contains("harm"));
        assert!(guard_fixture.prompts.lock().unwrap().is_empty());

        // A second worker, with an empty cache, continues the run.
        let client = guard_fixture.base.client.clone();
        let agent = "{name: m, model: mirror/m, tools: [echo]}";
        let run = client.start("").definition(agent).task("my secret!!!!").await.unwrap();
        wait_for_events(&run, "aaa.llm.completed", 1).await;
        guard_fixture.worker.drain(runlog_tests::TIMEOUT).await;
        let worker = Worker::new(client)
            .provider(create_mirror_provider(&guard_fixture.prompts))
            .guard(create_keyword_guard());
        guard_fixture.worker = worker.start().await.unwrap();
        assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
        assert_eq!(
            (guard_fixture.get_last_prompt().len(), &*guard_fixture.get_last_prompt()[0]),
            (9, "my ***!!!!")
        );
        assert!(
            !guard_fixture.has_prompt_containing("secret")
                && read_log_text(&run).await.contains("my secret")
        );
        guard_fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn history_and_memory_do_not_restore_redacted_input() {
    for guard_fixture in GuardFixture::create_built_in_and_worker_variants("input").await {
        let definition = "{name: m, model: mirror/m, recall: {}, write_back: true}".into();
        let settings = v1::CreateSessionRequest { definition, ..Default::default() };
        let session = guard_fixture.base.client.create_session(settings).await.unwrap();
        for text in ["my secret", "evil", "my turn"] {
            let reply =
                with_timeout("a reply", session.send(text).await.unwrap().reply()).await.unwrap();
            if reply.kind == OutcomeKind::Success {
                wait_for_events(
                    &guard_fixture.base.client.run(&reply.run_id),
                    "aaa.memory.completed",
                    2,
                )
                .await;
            }
        }
        let last_prompt = guard_fixture.get_last_prompt();
        assert!(last_prompt[0].ends_with("\n- my ***"), "{last_prompt:?}");
        let blocked_turn =
            ["[a message that the guards have not checked]", "[This turn ended as blocked]"];
        assert_eq!(
            last_prompt[1..],
            [&["my ***", "*** ym"][..], &blocked_turn, &["my turn"]].concat()
        );
        assert!(
            !guard_fixture.has_prompt_containing("secret")
                && !guard_fixture.has_prompt_containing("evil")
        );
        guard_fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn redacted_or_blocked_output_is_charged_but_not_logged() {
    for guard_fixture in GuardFixture::create_built_in_and_worker_variants("output").await {
        let redacted_run = guard_fixture.run_task("!!terces", OutcomeKind::Success).await;
        assert_eq!(guard_fixture.get_last_prompt(), ["!!terces", "***!!", "{}", "***!!", "{}"]);
        assert!(
            !guard_fixture.has_prompt_containing("secret")
                && !read_log_text(&redacted_run).await.contains("secret")
        );
        assert_eq!(get_steps_and_tokens(&redacted_run).await, (5, 45));

        let blocked_run = guard_fixture.run_task("live", OutcomeKind::Blocked).await;
        let mut types = read_event_types(&blocked_run).await;
        types.dedup();
        let expected =
            "run.started llm.requested guard.verdict runlog.llm.withheld llm.failed run.completed";
        assert_eq!(types.join(" "), expected);
        assert!(!read_log_text(&blocked_run).await.contains("evil"));
        assert_eq!(get_steps_and_tokens(&blocked_run).await, (1, 15));
        guard_fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn a_tools_arguments_and_results_are_guarded() {
    let turn = json!([[["echo", {"a": "fine"}], ["echo", {"z": 1, "a": "secret"}], ["echo", {"a": "evil"}]]]);
    for guard_fixture in GuardFixture::create_built_in_and_worker_variants("tool_call").await {
        let tool_results = mock_model::get_tool_results(
            &mock_model::start_run(&guard_fixture.base.client, &["echo"], turn.clone()).await,
        )
        .await;
        let format_blocked_message =
            |category| format!("Blocked: a guard stopped the call ({category})");
        assert_eq!(
            tool_results,
            [
                r#"{"a":"fine"}"#.into(),
                format_blocked_message("private"),
                format_blocked_message("harm")
            ]
        );
        assert_eq!(guard_fixture.base.get_calls(), ["echo"]);
        guard_fixture.base.verify_store().await;
    }
    for guard_fixture in GuardFixture::create_built_in_and_worker_variants("tool_result").await {
        let tool_results = mock_model::get_tool_results(
            &mock_model::start_run(&guard_fixture.base.client, &["echo"], turn.clone()).await,
        )
        .await;
        assert_eq!(
            tool_results,
            [r#"{"a":"fine"}"#, r#"{"a":"***","z":1}"#, "[a guard stopped the result (harm)]"]
        );
        guard_fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn allowlist_distinguishes_tools_with_equal_arguments() {
    let allowlist = "{allowed: [echo], escalate: [gated], arguments: 'arguments.n < 5'}";
    let GuardFixture { base: fixture, .. } =
        GuardFixture::with_guards(&format!("[{{name: tools, tool_allowlist: {allowlist}}}]")).await;
    let calls = [("echo", 1), ("echo", 1), ("hang", 1), ("echo", 9), ("gated", 1)];
    let turn = json!([calls.map(|(tool, n)| json!([tool, {"n": n}]))]);
    let start_run =
        || mock_model::start_run(&fixture.client, &["echo", "hang", "gated"], turn.clone());
    let (run, identical_run) = (start_run().await, start_run().await);
    let approval = wait_for_events(&run, "aaa.approval.requested", 1).await.remove(0);
    assert_eq!(approval["reason"], "a guard asks for approval (tool_needs_approval)");
    run.approve(approval["call_id"].as_str().unwrap()).await.unwrap();
    let tool_results = mock_model::get_tool_results(&run).await;
    assert!(
        tool_results[2].contains("tool_not_allowed")
            && tool_results[3].contains("tool_arguments_rejected")
    );
    assert_eq!(
        read_verdict_fields(&run, "action").await,
        json!(["allow", "block", "block", "approve"])
    );
    assert_eq!(read_verdict_fields(&run, "tool").await, json!(["echo", "hang", "echo", "gated"]));
    assert_ne!(
        wait_for_events(&identical_run, "aaa.guard.verdict", 1).await[0]["hash"],
        read_verdict_fields(&run, "hash").await[0]
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn failed_or_unavailable_guard_blocks_unless_it_fails_open() {
    for (on_error, expected_kind) in
        [("closed", OutcomeKind::Blocked), ("open", OutcomeKind::Success)]
    {
        let guards = format!(
            "[{{name: picky, worker: true, stages: [input], on_error: {on_error}, timeout_s: 600}}]"
        );
        let crash_fixture = GuardFixture::with_guards(&guards).await;
        let crashed_run = crash_fixture.run_task("crash", expected_kind).await;
        assert_eq!(read_verdict_fields(&crashed_run, "error").await, json!(["Broken: it crashed"]));
        let timeout_guards = ["picky", "absent"].map(|name| {
            json!({"name": name, "worker": true, "stages": ["input"], "on_error": on_error, "timeout_s": 0.2})
        });
        let guard_fixture = GuardFixture::with_guards(&json!(timeout_guards).to_string()).await;
        let errors =
            read_verdict_fields(&guard_fixture.run_task("stall", expected_kind).await, "error")
                .await;
        assert!(
            [0, 1].iter().all(|index| errors[index].as_str().unwrap().starts_with("Timeout: ")),
            "{errors}"
        );
        guard_fixture.base.verify_store().await;
    }
}

#[tokio::test]
async fn observe_mode_records_verdicts_and_a_run_retains_its_initial_guards() {
    let guards = "[{name: size, max_length: 3, mode: observe}, {name: none, max_length: 0, tenants: [other]},
                   {name: words, denylist: [evil], stages: [tool_result]}]";
    let mut guard_fixture = GuardFixture::with_guards(guards).await;
    let run = guard_fixture.run_task("long", OutcomeKind::Success).await;
    assert_eq!(read_verdict_fields(&run, "action").await, json!(["block", "block"]));
    assert_eq!(read_verdict_fields(&run, "usage").await, json!([{}, {}]));
    assert!(read_event_types(&run).await.contains(&"llm.delta".into()));

    let turn = json!([[["gated", {"a": "evil"}]]]);
    let old_run = mock_model::start_run(&guard_fixture.base.client, &["gated"], turn.clone()).await;
    let approval = wait_for_events(&old_run, "aaa.approval.requested", 1).await.remove(0);
    guard_fixture.base.environment.write_file("runlog.yaml", "");
    guard_fixture.base.server.restart().await;
    old_run.approve(approval["call_id"].as_str().unwrap()).await.unwrap();
    assert_eq!(
        mock_model::get_tool_results(&old_run).await,
        ["[a guard stopped the result (denied_phrase)]"]
    );
    assert_eq!(
        read_verdict_fields(&guard_fixture.run_task("long", OutcomeKind::Success).await, "action")
            .await,
        json!([])
    );
    guard_fixture.base.verify_store().await;
}

#[tokio::test]
async fn judge_receives_redacted_text_and_is_charged_to_the_budget() {
    let guards = "[{name: j, stages: [input], llm_judge: {model: mirror/judge, policies: {harm: Evil.}, max_chars: 20}},
                   {name: r, stages: [input], denylist: [secret], action: redact}]";
    let guard_fixture = GuardFixture::with_guards(guards).await;
    let allowed_run = guard_fixture.run_task("a secret", OutcomeKind::Success).await;
    assert_eq!(
        (get_steps_and_tokens(&allowed_run).await, guard_fixture.has_prompt_containing("secret")),
        ((2, 30), false)
    );
    assert_eq!(read_verdict_fields(&allowed_run, "cost").await, json!([0.0, 0.015]));
    for (task, category, expected_usage) in [
        ("evil", "harm", (1, 15)),
        ("riddle", "guard_error", (1, 15)),
        (&"x".repeat(21), "guard_error", (0, 0)),
    ] {
        let blocked_run = guard_fixture.run_task(task, OutcomeKind::Blocked).await;
        assert_eq!(read_verdict_fields(&blocked_run, "categories").await, json!([[], [category]]));
        assert_eq!(get_steps_and_tokens(&blocked_run).await, expected_usage);
    }
    // This budget covers the run's own call, but not the judge's longer prompt.
    let call_count = guard_fixture.prompts.lock().unwrap().len();
    let low_budget_start = guard_fixture
        .build_start("hi")
        .budget(Budget { max_tokens: Some(600), ..Budget::default() });
    assert_eq!(
        wait_for_outcome_kind(&low_budget_start.await.unwrap()).await,
        OutcomeKind::BudgetExceeded
    );
    assert_eq!(guard_fixture.prompts.lock().unwrap().len(), call_count);
    let sufficient_budget_start = guard_fixture
        .build_start("hi")
        .budget(Budget { max_tokens: Some(2_000), ..Budget::default() });
    assert_eq!(
        wait_for_outcome_kind(&sufficient_budget_start.await.unwrap()).await,
        OutcomeKind::Success
    );
    guard_fixture.base.verify_store().await;
}

#[tokio::test]
async fn reply_awaiting_a_guard_survives_a_crash_and_is_charged_on_cancel() {
    let mut guard_fixture =
        GuardFixture::with_guards("[{name: late, worker: true, stages: [output], timeout_s: 600}]")
            .await;
    let (check_count, release_sender) =
        (Arc::new(Mutex::new(0)), tokio::sync::watch::Sender::new(false));
    let (guard_check_count, release_receiver) = (check_count.clone(), release_sender.subscribe());
    let blocking_guard = Guard::new("late", move |_, _| {
        *guard_check_count.lock().unwrap() += 1;
        let mut release_receiver = release_receiver.clone();
        async move {
            Ok(release_receiver
                .wait_for(|is_released| *is_released)
                .await
                .map(|_| Finding::allow())?)
        }
    });
    let _worker =
        Worker::new(guard_fixture.base.client.clone()).guard(blocking_guard).start().await.unwrap();
    // JSON escaping doubles the quotes, so this reply is staged before the step that stores it for
    // the guard.
    let surviving_run = guard_fixture.build_start(&"\"".repeat(300_000)).await.unwrap();
    let cancelled_run = guard_fixture.build_start("dlehhtiw").await.unwrap();
    wait_until("both checks", async || (*check_count.lock().unwrap() == 2).then_some(())).await;
    guard_fixture.base.verify_store().await;
    guard_fixture.base.server.restart().await;
    cancelled_run.cancel("enough").await.unwrap();
    release_sender.send_replace(true);
    assert_eq!(wait_for_outcome_kind(&surviving_run).await, OutcomeKind::Success);
    assert_eq!(
        [get_steps_and_tokens(&surviving_run).await, get_steps_and_tokens(&cancelled_run).await],
        [(1, 15); 2]
    );
    assert_eq!(guard_fixture.prompts.lock().unwrap().len(), 2);
    assert!(!read_log_text(&cancelled_run).await.contains("withheld"));
    guard_fixture.base.verify_store().await;
}

#[tokio::test]
async fn long_conversation_is_checked_over_several_steps() {
    let guard_fixture = GuardFixture::with_guards(
        "[{name: r, stages: [input], denylist: [secret], action: redact}]",
    )
    .await;
    let messages =
        Vec::from_iter((0..400).map(|n| json!({"role": "user", "content": format!("secret {n}")})));
    let builder = guard_fixture.base.client.start("").definition(AGENT);
    let run = builder.input(json!({"messages": messages})).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    assert_eq!(
        (
            guard_fixture.get_last_prompt()[399].as_str(),
            guard_fixture.has_prompt_containing("secret")
        ),
        ("[REDACTED] 399", false)
    );
    assert_eq!(read_event_data(&run, "aaa.guard.verdict").await.len(), 400);
    guard_fixture.base.verify_store().await;
}
