//! Durable functions in a foreign runtime.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::{Either, join, select, try_join_all};
use parking_lot::Mutex;
use runlog_sdk::{
    Code, Group, ModelCall, Provider, Run,
    algorithm::Bridge,
    catalog::{Budget, OutcomeKind},
    model::{Message, ModelReply, Role, ToolCall},
};
use runlog_tests::{
    foreign::{self, Completion, Instance, Pending},
    read_event_data, read_log, wait_for_events, with_timeout,
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::fixture::{Effects, Fixture, wait_for_approval, wait_for_value};

fn build_group<F: Future<Output = Completion> + Send + 'static>(
    effects: &Effects,
    function: impl Fn(Instance, Effects) -> F + Send + 'static,
) -> Group {
    let effects = effects.clone();
    foreign::serve("f", move |instance| function(instance, effects.clone()))
}

/// A step that records its name and its argument `n` as its effect, and returns them.
fn run_step(instance: &Instance, effects: &Effects, name: &'static str, n: u64) -> Pending {
    let effects = effects.clone();
    instance.run_step(json!({"name": name, "arguments": {"n": n}}), move |command| {
        let effect = format!("{name}{}", command["arguments"]["n"]);
        effects.add(&effect);
        async { Ok(effect.into()) }
    })
}

/// Lets a test replace the worker, which forces a replay of all that precedes.
async fn wait_for_go_signal(instance: &Instance) -> Completion {
    instance.emit("acme.waiting");
    instance.wait_for_signal("acme.go").await
}

async fn send_go_signal(run: &Run) {
    run.signal("acme.go", json!({})).await.unwrap();
}

/// Runs `first` up to its wait, and `second` from there on a new worker.
async fn run_across_workers(fixture: &Fixture, first: Group, second: Group) -> (Run, Value) {
    let worker = fixture.start_worker(first).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    let _worker = fixture.replace_worker(worker, second).await;
    send_go_signal(&run).await;
    let value = wait_for_value(&run).await;
    fixture.verify_store().await;
    (run, value)
}

#[tokio::test]
async fn a_sequence_of_steps_needs_no_replay_and_no_other_event() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |instance: Instance, effects: Effects| {
        effects.add("start");
        for n in 0..3 {
            run_step(&instance, &effects, "a", n).await?;
        }
        Ok(instance.input.clone())
    };
    let _worker = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.client.start("f").input(json!({"x": 1})).await.unwrap();
    assert_eq!(wait_for_value(&run).await, json!({"x": 1}));
    assert_eq!(effects.list(), ["start", "a0", "a1", "a2"]);
    let results = read_event_data(&run, "aaa.tool.completed").await;
    assert!(results.iter().all(|result| result["early"].is_object()), "{results:?}");
}

#[tokio::test]
async fn requests_match_the_log_in_any_order_and_at_any_time() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let build_version = |delays_ms: [u64; 4]| {
        build_group(&effects, move |instance, effects| async move {
            let branches = (0..).zip(delays_ms).map(async |(n, delay_ms)| {
                sleep(Duration::from_millis(delay_ms)).await;
                let first = run_step(&instance, &effects, "a", n).await?;
                sleep(Duration::from_millis(delay_ms)).await;
                Ok::<_, Value>(json!([first, run_step(&instance, &effects, "b", n).await?]))
            });
            let results = try_join_all(branches).await?;
            wait_for_go_signal(&instance).await?;
            Ok(results.into())
        })
    };
    let (first, second) = (build_version([0, 30, 60, 90]), build_version([90, 60, 30, 0]));
    let (_, value) = run_across_workers(&fixture, first, second).await;
    assert_eq!(value, json!([["a0", "b0"], ["a1", "b1"], ["a2", "b2"], ["a3", "b3"]]));
    assert_eq!(effects.list().len(), 8);
}

#[tokio::test]
async fn a_late_request_is_sent_while_another_branch_waits() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |instance: Instance, effects: Effects| {
        let late = async {
            sleep(Duration::from_millis(50)).await;
            run_step(&instance, &effects, "late", 0).await
        };
        join(instance.wait_for_signal("acme.go"), late).await.1
    };
    let _worker = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "aaa.tool.completed", 1).await;
    send_go_signal(&run).await;
    assert_eq!(wait_for_value(&run).await, "late0");
    fixture.verify_store().await;
}

#[tokio::test]
async fn more_requests_than_fit_a_commit_are_sent_in_batches() {
    let fixture = Fixture::start().await;
    let function = async |instance: Instance| {
        (0..1_500).for_each(|_| instance.emit("acme.note"));
        wait_for_go_signal(&instance).await
    };
    let [first, second] = [(); 2].map(|()| foreign::serve("f", function));
    let (run, _) = run_across_workers(&fixture, first, second).await;
    assert_eq!(read_event_data(&run, "acme.note").await.len(), 1_500);
}

#[tokio::test]
async fn a_slow_reaction_does_not_delay_a_result() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let (open_gate, gate) = tokio::sync::watch::channel(false);
    let function = move |instance: Instance, effects: Effects| {
        let mut gate = gate.clone();
        async move {
            run_step(&instance, &effects, "a", 0).await?;
            gate.wait_for(|is_open| *is_open).await.unwrap();
            run_step(&instance, &effects, "b", 0).await?;
            wait_for_go_signal(&instance).await
        }
    };
    let worker = fixture.start_worker(build_group(&effects, function.clone())).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "aaa.tool.completed", 1).await;
    open_gate.send_replace(true);
    wait_for_events(&run, "acme.waiting", 1).await;
    let _worker = fixture.replace_worker(worker, build_group(&effects, function)).await;
    send_go_signal(&run).await;
    wait_for_value(&run).await;
    assert_eq!(effects.list(), ["a0", "b0"]);
}

#[tokio::test]
async fn a_replay_has_the_same_winners_values_and_signals() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let function = async |instance: Instance, effects: Effects| {
        let Instance { bridge, id, .. } = &instance;
        let random = bridge.record(*id, "random", &rand::random::<u32>().to_string()).unwrap();
        // The signal is preferred, so it would win a replay that had both results at once.
        let timer = instance.request(json!({"type": "sleep", "delay_ms": 1}));
        let is_timer_first =
            matches!(select(instance.wait_for_signal("acme.note"), timer).await, Either::Right(_));
        // A timeout by the runtime's own clock, whose step ends before the replay.
        let slow = instance.run_step(json!({"name": "slow"}), async |_| {
            sleep(Duration::from_millis(300)).await;
            Ok(Value::Null)
        });
        let is_timed_out = timeout(Duration::from_millis(50), slow).await.is_err();
        effects.add(json!([random, is_timer_first, is_timed_out]));
        wait_for_go_signal(&instance).await?;
        instance.wait_for_signal("acme.note").await
    };
    let worker = fixture.start_worker(build_group(&effects, function)).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    run.signal("acme.note", json!({"n": 1})).await.unwrap();
    wait_for_events(&run, "aaa.tool.completed", 1).await;
    let _worker = fixture.replace_worker(worker, build_group(&effects, function)).await;
    send_go_signal(&run).await;
    assert_eq!(wait_for_value(&run).await, json!({"n": 1}));
    let seen = effects.list();
    assert!(seen.len() > 1 && seen.iter().all(|values| *values == seen[0]), "{seen:?}");
    assert!(seen[0].ends_with("true,true]"), "{seen:?}");
}

#[tokio::test]
async fn changed_code_parks_the_run_and_names_the_step() {
    let (fixture, effects) = (Fixture::start().await, Effects::default());
    let build_version = |version: &'static str| {
        build_group(&effects, move |instance, effects| async move {
            let is_new = version == "renamed"
                || version == "guarded" && instance.bridge.changed(instance.id, "v2").unwrap();
            if version == "removed" {
                return Ok(Value::Null);
            }
            let name = if is_new { "reserve" } else { "charge" };
            let first =
                run_step(&instance, &effects, name, u64::from(version == "argument")).await?;
            wait_for_go_signal(&instance).await?;
            Ok(first)
        })
    };
    let mut worker = fixture.start_worker(build_version("first")).await;
    let run = fixture.start_run().await;
    wait_for_events(&run, "acme.waiting", 1).await;
    worker.drain(Duration::from_secs(60)).await;
    send_go_signal(&run).await;
    let events = read_log(&run).await;
    for (version, detail) in
        [("renamed", "reserve"), ("argument", "arguments.n"), ("removed", "aaa.run.completed")]
    {
        worker = fixture.replace_worker(worker, build_version(version)).await;
        runlog_tests::wait_until(version, async || {
            let error = fixture.wait_until_parked().await.error;
            assert!(error.starts_with("LogMismatch") && error.contains("charge"), "{error}");
            error.contains(detail).then_some(())
        })
        .await;
    }
    assert_eq!(read_log(&run).await, events);
    let worker = fixture.replace_worker(worker, build_version("guarded")).await;
    assert_eq!(wait_for_value(&run).await, "charge0");
    worker.drain(Duration::from_secs(60)).await;
    let (_, value) =
        run_across_workers(&fixture, build_version("guarded"), build_version("guarded")).await;
    assert_eq!(value, "reserve0");
    assert_eq!(effects.list(), ["charge0", "reserve0"]);
}

#[tokio::test]
async fn an_error_keeps_its_type_traceback_and_details() {
    let fixture = Fixture::start().await;
    let error =
        json!({"type": "KeyError", "message": "'x'", "traceback": "File a.py", "details": [1]});
    let raised = error.clone();
    let group = foreign::serve("f", move |instance| {
        let raised = raised.clone();
        let step = json!({"name": "find", "key": "call_1", "requires_approval": true});
        instance.run_step(step, move |_| std::future::ready(Err(raised.clone())))
    });
    let _worker = fixture.start_worker(group).await;
    let run = fixture.start_run().await;
    assert_eq!(wait_for_approval(&run, 1).await, "call_1");
    run.approve("call_1").await.unwrap();
    let outcome = with_timeout("the run to end", run.result()).await.unwrap();
    assert_eq!(
        (outcome.kind, outcome.reason.unwrap()),
        (OutcomeKind::Failed, "KeyError: 'x'".into())
    );
    assert_eq!(outcome.value.decode::<Value>().unwrap()["error"], error);
    assert_eq!(read_event_data(&run, "aaa.tool.failed").await[0]["error"], error);
}

#[tokio::test]
async fn a_conversation_logs_each_message_and_schema_once() {
    let fixture = Fixture::start().await;
    let requests = Arc::new(Mutex::new(Vec::new()));
    let received = requests.clone();
    let provider = Provider::new("mock", move |call: ModelCall| {
        let has_schema = call.request.response_schema.is_some();
        let is_handed_off = call.messages[0].text() == "You are the editor.";
        received.lock().push((
            call.messages.len(),
            call.request.tools.len(),
            has_schema,
            is_handed_off,
        ));
        call.deltas.push("thinking");
        let mut reply = ModelReply::default();
        let tool_calls = vec![ToolCall::new("search", json!({}))];
        reply.response.message =
            Message { tool_calls, ..Message::new(Role::Assistant, "thinking") };
        async { Ok(reply) }
    });
    let function = async |instance: Instance| {
        let instructions = format!("Today is day {}.", rand::random::<u64>());
        let mut messages = vec![json!({"role": "system", "content": instructions})];
        for turn in 0..4 {
            if turn == 1 {
                messages[0]["content"] = "You are the editor.".into();
            }
            if turn == 2 {
                wait_for_go_signal(&instance).await?;
            }
            let response = instance.request(json!({
                "type": "model", "model": "mock/any", "messages": messages, "stream": true,
                "tools": [{"name": "search", "description": "Searches the archive."}],
                "response_schema": {"title": "Findings"}, "ignore_changes": true,
            }));
            let reply = response.await?["message"].take();
            let id = &reply["tool_calls"][0]["id"];
            let result =
                json!({"role": "tool", "tool_call_id": id, "content": format!("page {turn}")});
            messages.extend([reply, result]);
        }
        Ok(Value::Null)
    };
    let start_worker =
        || fixture.build_worker(foreign::serve("f", function)).provider(provider.clone()).start();
    let worker = start_worker().await.unwrap();
    let limit = Budget { max_tokens: Some(1_000_000), ..Budget::default() };
    let run = fixture.client.start("f").budget(limit).await.unwrap();
    wait_for_events(&run, "acme.waiting", 1).await;
    worker.drain(Duration::from_secs(60)).await;
    let _worker = start_worker().await.unwrap();
    send_go_signal(&run).await;
    wait_for_value(&run).await;
    assert_eq!(*requests.lock(), [1, 3, 5, 7].map(|length| (length, 1, true, length > 1)));
    let logged = json!(read_event_data(&run, "aaa.llm.requested").await).to_string();
    for text in ["Today is", "the editor", "Searches the archive", "Findings", "page 0", "page 2"] {
        assert_eq!(logged.matches(text).count(), 1, "{text} in {logged}");
    }
    assert_eq!(read_event_data(&run, "aaa.llm.delta").await.len(), 4);
    fixture.verify_store().await;
}

#[tokio::test]
async fn an_unknown_provider_and_a_missing_price_fail_the_model_call() {
    let fixture = Fixture::start().await;
    let function = async |instance: Instance| {
        let request = json!({"type": "model", "model": instance.input["model"], "messages": []});
        Ok(instance.request(request).await.unwrap_err())
    };
    let worker = fixture.build_worker(foreign::serve("f", function));
    let _worker = worker.provider(Provider::new("mock", |_| pending())).start().await.unwrap();
    let limit = Budget { max_cost: Some(serde_json::from_str("1").unwrap()), ..Budget::default() };
    for (model, expected) in [("absent/any", "no provider"), ("mock/any", "price"), ("any", "form")]
    {
        let run = fixture.client.start("f").input(json!({"model": model})).budget(limit);
        let error = wait_for_value(&run.await.unwrap()).await;
        assert_eq!(error["type"], "LLMConfigError");
        assert!(error["message"].as_str().unwrap().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn children_with_one_key_get_their_own_outcomes() {
    let fixture = Fixture::start().await;
    let function = async |instance: Instance| {
        let start = |n| json!({"type": "child", "agent": "echo", "key": "k", "input": {"n": n}});
        let outcomes = try_join_all([1, 2].map(|n| instance.request(start(n)))).await?;
        Ok(outcomes.iter().map(|outcome| outcome["value"]["n"].clone()).collect())
    };
    let echo = foreign::serve("echo", async |instance: Instance| Ok(instance.input));
    let worker = fixture.build_worker(foreign::serve("f", function)).group(echo).cached_runs(0);
    let worker = worker.agent("{name: echo, algorithm: external}");
    let _worker =
        worker.agent("{name: f, algorithm: external, agents: [echo]}").start().await.unwrap();
    assert_eq!(wait_for_value(&fixture.start_run().await).await, json!([1, 2]));
}

#[tokio::test]
async fn a_hung_runtime_loses_its_task_at_the_groups_timeout() {
    let fixture = Fixture::start().await;
    let is_first = Arc::new(AtomicBool::new(true));
    let group = foreign::serve("f", move |_| {
        let hangs = is_first.swap(false, SeqCst);
        async move { if hangs { pending().await } else { Ok("done".into()) } }
    });
    let _worker = fixture.start_worker(group.timeout(Duration::from_millis(300))).await;
    assert_eq!(wait_for_value(&fixture.start_run().await).await, "done");
}

#[tokio::test]
async fn an_abandoned_instance_logs_nothing_and_is_started_again() {
    let fixture = Fixture::start().await;
    let is_first = Arc::new(AtomicBool::new(true));
    let group = foreign::serve("f", move |instance| {
        if is_first.swap(false, SeqCst) {
            instance.emit("acme.lost");
            instance.bridge.abandon(instance.id);
        }
        async { Ok(Value::Null) }
    });
    let _worker = fixture.start_worker(group).await;
    let run = fixture.start_run().await;
    wait_for_value(&run).await;
    assert_eq!(read_log(&run).await.len(), 2);
}

#[test]
fn a_malformed_request_is_refused_with_its_cause() {
    let bridge = Bridge::new(|| {});
    for (request, expected) in [
        (json!({"type": "step"}), "`name` is missing"),
        (json!({"type": "step", "name": "<lambda>"}), "<lambda>"),
        (json!({"type": "step", "name": "a", "arguments": []}), "`arguments`"),
        (json!({"type": "step", "name": "a", "key": "k".repeat(101)}), "`key`"),
        (json!({"type": "step", "name": "a", "retries": 1}), "retries"),
        (json!({"type": "emit", "event_type": "aaa.run.completed"}), "reserved"),
        (json!({"type": "wait"}), "wait"),
    ] {
        let error = bridge.request(1, &request.to_string()).unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.to_string().contains(expected), "{error}");
    }
    let sleep = r#"{"type": "sleep", "delay_ms": 1}"#;
    assert_eq!(bridge.request(1, sleep).unwrap_err().code(), Code::NotFound);
}
