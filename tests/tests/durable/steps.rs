//! Inline steps of a Rust durable function.

use std::{future::pending, sync::Arc, time::Duration};

use futures::{TryStreamExt, future::try_join_all};
use runlog::testkit::TestKit;
use runlog_sdk::{
    Failure, Group, Guard, Json,
    algorithm::{Context, Prompt, Step},
    catalog::{Budget, OutcomeKind},
    guard::Finding,
    model::{Message, Role, ToolSpec},
};
use runlog_tests::{
    TestEnvironment,
    mocks::model::{API_KEY, MockModel, Reply},
    read_event_data, read_event_types, read_log, wait_for_events, wait_until, with_timeout,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Barrier;

use super::fixture::{AGENT, Effects, Fixture, wait_for_approval, wait_for_value};

fn build_group<O: Serialize + 'static, F>(
    effects: &Effects,
    function: impl Fn(Context, Effects) -> F + Send + Sync + 'static,
) -> Group
where
    F: Future<Output = Result<O, Failure>> + Send + 'static,
{
    let effects = effects.clone();
    Group::durable("f", move |cx, _: Json| function(cx, effects.clone()))
}

/// A step that records `name` as its effect, and returns it.
async fn run_step(
    cx: &Context,
    effects: &Effects,
    step: Step,
    name: &str,
) -> Result<String, Failure> {
    let (effects, name) = (effects.clone(), name.to_owned());
    let closure = async move |_| {
        effects.add(&name);
        Ok(name)
    };
    cx.step(step, closure).await
}

/// Two steps, a wait for `acme.go`, and two more steps.
async fn run_four_steps(cx: Context, effects: Effects) -> Result<Vec<String>, Failure> {
    let mut names = Vec::new();
    for name in ["a", "b", "c", "d"] {
        if name == "c" {
            cx.emit("acme.waiting", json!({"now": cx.now()}));
            cx.signal::<Json>("acme.go").await?;
        }
        names.push(run_step(&cx, &effects, name.into(), name).await?);
    }
    Ok(names)
}

#[tokio::test]
async fn a_result_and_the_next_start_share_a_commit() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |cx: Context, effects: Effects| {
        effects.add("start");
        let mut sum = 0;
        for n in 1..=20 {
            sum = cx.step("add", async move |_| Ok(sum + n)).await?;
        }
        Ok(sum)
    };
    let _worker = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.start_run().await;
    assert_eq!(wait_for_value(&run).await, 210);
    assert_eq!(effects.list(), ["start"], "the function is never replayed");
    let results = read_event_data(&run, "aaa.tool.completed").await;
    assert!(results.len() == 20 && results.iter().all(|result| result["early"].is_object()));
    // The events of one commit have one time.
    for events in read_log(&run).await[3..].chunks(3) {
        assert!(events.iter().all(|event| event.time == events[0].time), "{events:?}");
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn another_worker_replays_early_results_and_repeats_no_step() {
    let (mut fixture, effects) = (Fixture::start().await, Effects::default());
    let worker = fixture.start_worker(build_group(&effects, run_four_steps)).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    fixture.server.restart().await;
    let _worker = fixture.replace_worker(worker, build_group(&effects, run_four_steps)).await;
    run.signal("acme.go", json!({})).await.unwrap();
    assert_eq!(wait_for_value(&run).await, json!(["a", "b", "c", "d"]));
    assert_eq!(effects.list(), ["a", "b", "c", "d"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn parallel_steps_overlap() {
    let fixture = Fixture::start().await;
    let barrier = Arc::new(Barrier::new(5));
    let group = Group::durable("f", move |cx: Context, _: Json| {
        let steps = (0..5).map(|n| {
            let barrier = barrier.clone();
            cx.step("meet", async move |_| {
                barrier.wait().await;
                Ok(n)
            })
        });
        try_join_all(steps)
    });
    let _worker = fixture.start_worker(group).await;
    assert_eq!(wait_for_value(&fixture.start_run().await).await, json!([0, 1, 2, 3, 4]));
}

#[tokio::test]
async fn signals_that_race_with_steps_repeat_none() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |cx: Context, effects: Effects| {
        for n in 0..40 {
            run_step(&cx, &effects, "count".into(), &n.to_string()).await?;
        }
        cx.signal::<Json>("acme.go").await
    };
    let _first = fixture.start_worker(build_group(&effects, function)).await;
    let _second = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.start_run().await;
    // Each signal is a task for the function, so an unbounded sender could outpace it forever.
    for step_count in 1..=40 {
        for _ in 0..3 {
            run.signal("acme.noise", json!({})).await.unwrap();
        }
        let has_progressed = async || (effects.list().len() >= step_count).then_some(());
        runlog_tests::wait_until("the next step", has_progressed).await;
    }
    run.signal("acme.go", json!({})).await.unwrap();
    wait_for_value(&run).await;
    assert_eq!(effects.list(), Vec::from_iter((0..40).map(|n| n.to_string())));
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_wait_for_approval_holds_no_lease() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |cx: Context, effects: Effects| {
        let mut results = Vec::new();
        for amount in [500, 900] {
            let (step, effects) = (Step::new("refund").requires_approval(), effects.clone());
            let closure = async move |arguments: Value, _| {
                effects.add(&arguments["amount"]);
                Ok("paid".to_owned())
            };
            let result = cx.step_with(step, json!({"amount": amount}), closure).await;
            results.push(result.unwrap_or_else(|failure| failure.error_type));
        }
        Ok(results)
    };
    let worker = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.start_run().await;
    let call_id = wait_for_approval(&run, 1).await;
    let _worker = fixture.replace_worker(worker, build_group(&effects, function)).await;
    assert!(effects.list().is_empty());
    run.approve(call_id).await.unwrap();
    run.deny(wait_for_approval(&run, 2).await, "too much").await.unwrap();
    assert_eq!(wait_for_value(&run).await, json!(["paid", "ApprovalDenied"]));
    assert_eq!(effects.list(), ["500"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn the_operators_rule_for_a_name_applies_to_a_step() {
    let fixture = Fixture::start_with_config("tools: {a: {requires_approval: true}}").await;
    let effects = Effects::default();
    let _worker = fixture.start_worker(build_group(&effects, run_four_steps)).await;
    let run = fixture.start_run().await;
    let call_id = wait_for_approval(&run, 1).await;
    assert!(effects.list().is_empty());
    run.approve(call_id).await.unwrap();
    wait_for_events(&run, "acme.waiting", 1).await;
}

#[tokio::test]
async fn a_failure_holds_a_repeat_unless_it_had_no_effect() {
    let fixture = Fixture::start().await;
    let function = async |cx: Context, _: Json| {
        let first_attempt: Value = cx.signal("acme.failure").await?;
        let step = Step::new("charge").timeout(Duration::from_millis(200));
        let closure = async move |_| match first_attempt["kind"].as_str() {
            Some("timeout") => pending().await,
            Some("error") => Err::<(), _>(Failure::new("Declined", "")),
            _ => Err(Failure::new("Declined", "").no_effect()),
        };
        let failure = cx.step(step, closure).await.unwrap_err();
        cx.step("charge", async |_| Ok(())).await?;
        Ok(failure.error_type)
    };
    let _worker = fixture.start_worker(Group::durable("f", function)).await;
    for (kind, error_type, is_held, unresolved_count) in [
        ("timeout", "Timeout", true, 1),
        ("error", "Declined", true, 0),
        ("none", "Declined", false, 0),
    ] {
        let run = fixture.start_run().await;
        run.signal("acme.failure", json!({"kind": kind})).await.unwrap();
        if is_held {
            run.approve(wait_for_approval(&run, 1).await).await.unwrap();
        }
        assert_eq!(wait_for_value(&run).await, error_type);
        let unresolved: Vec<_> = run.unresolved_calls().try_collect().await.unwrap();
        assert_eq!(unresolved.len(), unresolved_count, "{kind}");
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn only_an_at_least_once_step_is_retried() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |cx: Context, effects: Effects| {
        let mut results = Vec::new();
        for step in [
            Step::new("a").at_least_once(),
            Step::new("b").at_least_once().max_attempts(1),
            Step::new("c"),
        ] {
            let effects = effects.clone();
            let closure = async move |task: runlog_sdk::TaskContext| {
                effects.add(task.idempotency_key);
                match task.attempt {
                    1 => Err(Failure::new("Busy", "try again").retryable()),
                    attempt => Ok(attempt),
                }
            };
            results.push(cx.step(step, closure).await.ok());
        }
        Ok(results)
    };
    let _worker = fixture.start_worker(build_group(&effects, function)).await;
    let budget = Budget { max_steps: Some(3), ..Budget::default() };
    let run = fixture.client.start("f").budget(budget).await.unwrap();
    assert_eq!(wait_for_value(&run).await, json!([2, null, null]));
    let keys = effects.list();
    assert!(keys.len() == 4 && keys[0] == keys[1] && keys[1] != keys[2], "{keys:?}");
    let failed = read_event_data(&run, "runlog.step.attempt_failed").await;
    assert!(failed.len() == 1 && failed[0]["error"]["type"] == "Busy", "{failed:?}");
    fixture.verify_store().await;
}

#[tokio::test]
async fn changed_code_parks_an_approved_step_and_a_deploy_runs_it() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let build_version = |name: &'static str| {
        build_group(&effects, move |cx, effects| async move {
            run_step(&cx, &effects, Step::new(name).requires_approval(), name).await
        })
    };
    let worker = fixture.start_worker(build_version("charge")).await;
    let run = fixture.start_run().await;
    let call_id = wait_for_approval(&run, 1).await;
    let worker = fixture.replace_worker(worker, build_version("reserve")).await;
    run.approve(call_id).await.unwrap();
    let error = fixture.wait_until_parked().await.error;
    assert!(["LogMismatch", "charge", "reserve"].iter().all(|p| error.contains(p)), "{error}");
    assert!(effects.list().is_empty());
    fixture.verify_store().await;

    let _worker = fixture.replace_worker(worker, build_version("charge")).await;
    assert_eq!(wait_for_value(&run).await, "charge");
    assert_eq!(effects.list(), ["charge"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn large_arguments_and_results_survive_a_replay() {
    let fixture = Fixture::start().await;
    let function = async |cx: Context, _: Json| {
        let size = cx.step("measure", async |_| Ok(1_500_000)).await?;
        let double = async |arguments: Value, _| Ok(arguments["text"].as_str().unwrap().repeat(2));
        let text = cx.step_with("double", json!({"text": "é".repeat(size)}), double).await?;
        cx.emit("acme.waiting", json!({}));
        cx.signal::<Json>("acme.go").await?;
        Ok(text.len())
    };
    let worker = fixture.start_worker(Group::durable("f", function)).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    let _worker = fixture.replace_worker(worker, Group::durable("f", function)).await;
    run.signal("acme.go", json!({})).await.unwrap();
    assert_eq!(wait_for_value(&run).await, 6_000_000);
    fixture.verify_store().await;
}

#[tokio::test]
async fn the_function_gets_a_result_as_it_was_redacted() {
    let fixture = Fixture::start_with_config("redaction:").await;
    let function = async |cx: Context, _: Json| {
        let address = cx.step("find", async |_| Ok("ann@shop.example".to_owned())).await?;
        let traceback = "at ann@shop.example";
        let fail = async move |_| Err::<(), _>(Failure::new("E", "").with_traceback(traceback));
        cx.step("fail", fail).await.unwrap_err();
        Ok(address.starts_with("[REDACTED"))
    };
    let _worker = fixture.start_worker(Group::durable("f", function)).await;
    assert_eq!(wait_for_value(&fixture.start_run().await).await, true);
    assert!(!fixture.export().await.contains("ann@shop"));
}

#[tokio::test]
async fn a_budget_and_a_cancel_stop_steps() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |cx: Context, effects: Effects| {
        run_step(&cx, &effects, "a".into(), "a").await?;
        cx.step("hang", async |_| pending::<Result<(), Failure>>().await).await
    };
    let _worker = fixture.start_worker(build_group(&effects, function)).await;
    let budget = Budget { max_steps: Some(1), ..Budget::default() };
    let limited = fixture.client.start("f").budget(budget).await.unwrap();
    let outcome = with_timeout("the run to end", limited.result()).await.unwrap();
    assert_eq!(outcome.kind, OutcomeKind::BudgetExceeded);
    assert_eq!(read_event_data(&limited, "aaa.tool.started").await.len(), 1);

    let cancelled = fixture.start_run().await;
    wait_for_events(&cancelled, "aaa.tool.started", 2).await;
    cancelled.cancel("").await.unwrap();
    wait_until("the closure to be dropped", async || {
        read_event_types(&cancelled).await.contains(&"tool.fenced".into()).then_some(())
    })
    .await;
    assert_eq!(read_event_data(&cancelled, "runlog.tool.interrupted").await[0]["name"], "hang");
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_waiting_function_is_dropped_when_its_run_is_cancelled() {
    struct DropRecorder(Effects);
    impl Drop for DropRecorder {
        fn drop(&mut self) {
            self.0.add("dropped");
        }
    }
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |cx: Context, effects: Effects| {
        let _recorder = DropRecorder(effects);
        cx.emit("acme.waiting", json!({}));
        cx.signal::<Json>("acme.go").await
    };
    let _worker = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    assert!(effects.list().is_empty());
    run.cancel("not needed").await.unwrap();
    wait_until("the function is dropped", async || (effects.list() == ["dropped"]).then_some(()))
        .await;
}

#[tokio::test]
async fn a_fork_at_any_result_runs_only_the_later_steps() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let _worker = fixture.start_worker(build_group(&effects, run_four_steps)).await;
    let run = fixture.start_run().await;
    run.signal("acme.go", json!({})).await.unwrap();
    let expected = wait_for_value(&run).await;
    let events = read_log(&run).await;
    let results = events.iter().filter(|event| event.r#type == "aaa.tool.completed");
    for (index, result) in results.enumerate() {
        let earlier_count = effects.list().len();
        let fork = run.fork(result.seq).await.unwrap();
        // The fork may have ended already, with its original's signal.
        fork.signal("acme.go", json!({})).await.ok();
        assert_eq!(wait_for_value(&fork).await, expected);
        assert_eq!(effects.list()[earlier_count..], ["a", "b", "c", "d"][index + 1..]);
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn an_exported_run_resumes_elsewhere_and_replays_offline() {
    let (source, target, effects) =
        (Fixture::start().await, Fixture::start().await, Effects::default());
    let _source_worker = source.start_worker(build_group(&effects, run_four_steps)).await;
    let _target_worker = target.start_worker(build_group(&effects, run_four_steps)).await;
    let run = source.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    target.environment.write_file("runs.jsonl", source.export().await);
    let url = &target.server.url;
    let import = ["import", "runs.jsonl", "--resume", "--source-stopped", "--server", url];
    target.environment.get_stdout(&import).await;
    let run = target.client.run(run.id());
    run.signal("acme.go", json!({})).await.unwrap();
    assert_eq!(wait_for_value(&run).await, json!(["a", "b", "c", "d"]));
    target.verify_store().await;

    let export = target.export().await;
    let start_kit = |group| TestKit::builder().agent(AGENT).group(group).start();
    let kit = start_kit(build_group(&effects, run_four_steps)).await.unwrap();
    kit.replay(&export).await.unwrap();
    assert_eq!(effects.list(), ["a", "b", "c", "d"]);
    let changed = async |cx: Context, effects: Effects| {
        run_step(&cx, &effects, "a".into(), "a").await?;
        run_step(&cx, &effects, "other".into(), "other").await
    };
    let kit = start_kit(build_group(&effects, changed)).await.unwrap();
    let difference = kit.replay(&export).await.unwrap_err().to_string();
    assert!(difference.contains("other"), "{difference}");
}

#[tokio::test]
async fn the_test_kit_replays_before_every_step() {
    let effects = Effects::default();
    let kit = TestKit::builder().agent(AGENT).group(build_group(&effects, run_four_steps));
    let kit = kit.start().await.unwrap();
    let run = kit.client().start("f").await.unwrap();
    run.signal("acme.go", json!({})).await.unwrap();
    assert_eq!(kit.wait(&run).await.unwrap().outcome.kind, OutcomeKind::Success);
    assert_eq!(effects.list(), ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn guards_check_a_steps_call_result_and_failure() {
    let guards = json!({"guards": [
        {"name": "cards", "regex": {"card": "\\d{16}"}, "action": "redact", "stages": ["tool_result"]},
        {"name": "tools", "tool_allowlist": {"allowed": ["fail"], "escalate": ["find"]}},
        {"name": "remote", "worker": true, "stages": ["tool_call", "tool_result"]},
    ]});
    let fixture = Fixture::start_with_config(&guards.to_string()).await;
    let function = async |cx: Context, _: Json| {
        const CARD: &str = "4242424242424242";
        let card = cx.step("find", async |_| Ok(CARD.to_owned())).await?;
        let fail = async |_| Err::<(), _>(Failure::new("E", CARD).with_traceback(CARD).retryable());
        let failed = cx.step(Step::new("fail").at_least_once().max_attempts(2), fail).await;
        let blocked = cx.step("other", async |_| Ok(())).await;
        Ok([card, failed.unwrap_err().message, blocked.unwrap_err().error_type])
    };
    let guard = Guard::new("remote", async |_, _| Ok(Finding::allow()));
    let worker = fixture.build_worker(Group::durable("f", function)).guard(guard);
    let _worker = worker.start().await.unwrap();
    let run = fixture.start_run().await;
    run.approve(wait_for_approval(&run, 1).await).await.unwrap();
    assert_eq!(wait_for_value(&run).await, json!(["[REDACTED]", "[REDACTED]", "Blocked"]));
    assert!(!fixture.export().await.contains("4242424242424242"));
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_program_needs_no_file_for_its_agent_model_or_tools() {
    let model = MockModel::start(|request| request.build_response(&Reply::text("Done."))).await;
    let environment = TestEnvironment::create();
    let variables = [("OPENAI_BASE_URL", model.base_url()), ("OPENAI_API_KEY", API_KEY.into())];
    let server = environment.start_server_with(|command| _ = command.envs(variables)).await;
    let fixture = Fixture { client: server.create_client(), environment, server };
    let function = async |cx: Context, _: Json| {
        let search = ToolSpec { description: "Searches.".into(), ..ToolSpec::named("search") };
        let first = cx.ask(Prompt::from("One").model("openai/any").tool_specs([search])).await?;
        let next = Prompt::after(first.request, [Message::new(Role::User, "Two")]);
        Ok(cx.ask(next.model("openai/any").same_schemas()).await?.text().to_owned())
    };
    let _worker = fixture.start_worker(Group::durable("f", function)).await;
    let run = fixture.start_run().await;
    assert_eq!(wait_for_value(&run).await, "Done.");
    let last_body = model.requests().remove(1).body;
    assert_eq!(last_body["messages"].as_array().unwrap().len(), 3);
    assert_eq!(last_body["tools"][0]["function"]["description"], "Searches.");
    assert_eq!(read_event_data(&run, "aaa.llm.requested").await[1]["request"]["tools"], json!([]));
}
