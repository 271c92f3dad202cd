//! Retries of one run tree.

use std::{fs, path::Path};

use runlog_sdk::{Erase, Failure, Group, Json, Worker, algorithm::Context, catalog::Budget};
use runlog_tests::{TestEnvironment, read_event_data, wait_for_events, wait_until};
use serde_json::{Value, json};

use super::{Fixture, parse_value, wait_for_status};

const LOOP_AGENT: &str = "{name: loop, model: pseudo/one, tools: [echo, pay]}";

/// Returns a task in which the model calls `pay` with `first`, and then `echo` with `second`.
fn build_task(first: &str, second: &str) -> Value {
    json!({"task": json!([[["pay", {"v": first}]], [["echo", {"v": second}]]]).to_string()})
}

fn build_map_agent(fields: &str) -> String {
    format!("{{name: batch, algorithm: workflow, nodes: [{{id: m, over: input.items, {fields}}}]}}")
}

#[tokio::test]
async fn retry_repeats_only_the_failed_model_call_and_is_idempotent() {
    let fixture = Fixture::start().await;
    let run = fixture.start_run(LOOP_AGENT, build_task("a", "wrong")).await;
    wait_for_status(&run, "failed").await;
    assert_eq!(fixture.take_calls(), ["echo wrong", "model", "model", "pay a"]);
    let second_failure = run.retry().await.unwrap();
    wait_for_status(&second_failure, "failed").await;

    fixture.repair_worker();
    let retry = second_failure.retry().await.unwrap();
    let state = wait_for_status(&retry, "success").await;
    assert_eq!(parse_value(&state), json!({"text": r#"["wrong"]"#, "turns": 3}));
    assert_eq!(fixture.take_calls(), ["model"]);
    assert_eq!((&*state.retry_of, &*state.forked_from), (second_failure.id(), ""));
    assert_eq!(state.ledger.unwrap().tokens, 15, "the ledger has only the new reply");
    assert_eq!(second_failure.state().await.unwrap().retried_by, retry.id());
    assert_eq!(second_failure.retry().await.unwrap().id(), retry.id());
    assert_eq!(retry.retry().await.unwrap_err().reason().unwrap(), "NOT_RETRYABLE");
    fixture.verify_store().await;

    run.erase(Erase::default()).await.unwrap();
    assert!(!read_event_data(&retry, "aaa.tool.completed").await[0].to_string().contains("pay"));
    fixture.verify_store().await;
}

#[tokio::test]
async fn retry_of_an_exhausted_map_executes_each_item_once() {
    let fixture = Fixture::start().await;
    let items = Vec::from_iter(0..250);
    let agent = build_map_agent("max_parallel: 4, tool: echo, args: {v: '${item}'}");
    let budget = Budget { max_steps: Some(130), ..Budget::default() };
    let start = fixture.client.start("").definition(agent).input(json!({"items": items}));
    let run = start.budget(budget).await.unwrap();
    wait_for_status(&run, "budget_exceeded").await;

    let state = wait_for_status(&run.retry().await.unwrap(), "success").await;
    assert_eq!(parse_value(&state), json!({"m": items}));
    assert_eq!(fixture.take_calls().len(), items.len());
    fixture.verify_store().await;
}

#[tokio::test]
async fn retry_keeps_finished_children_and_continues_the_failed_one() {
    let fixture = Fixture::start().await;
    fixture.client.put_agent(LOOP_AGENT).await.unwrap();
    let items = [build_task("a", "b"), build_task("c", "wrong"), build_task("d", "e")];
    let agent = build_map_agent("max_parallel: 1, agent: loop");
    let run = fixture.start_run(&agent, json!({"items": items})).await;
    wait_for_status(&run, "failed").await;
    fixture.take_calls();
    let child_id = &read_event_data(&run, "aaa.child.started").await[1]["child_run_id"];
    let error = fixture.client.run(child_id.as_str().unwrap()).retry().await.unwrap_err();
    assert!(error.to_string().contains("retry its root"), "{error}");

    fixture.repair_worker();
    let state = wait_for_status(&run.retry().await.unwrap(), "success").await;
    assert_eq!(parse_value(&state)["m"].as_array().unwrap().len(), 3);
    assert_eq!(fixture.take_calls(), ["echo e", "model", "model", "model", "model", "pay d"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn failed_items_are_counted_and_only_they_and_their_dependents_are_repeated() {
    let fixture = Fixture::start().await;
    fixture.client.put_agent(LOOP_AGENT).await.unwrap();
    let agent = "
        name: batch
        algorithm: workflow
        nodes:
          - {id: m, over: input.items, max_parallel: 1, on_error: continue, agent: loop}
          - {id: same, after: [m], tool: pay, args: {v: constant}}
          - {id: each, after: [m], over: results.m, on_error: continue, tool: echo, args: {v: '${item.text}'}}";
    let items = [build_task("a", "wrong"), build_task("b", "c"), build_task("d", "wrong")];
    let run = fixture.start_run(agent, json!({"items": items})).await;
    assert_eq!(wait_for_status(&run, "success").await.failed_items, 4);
    fixture.take_calls();
    let unrepaired_retry = run.retry().await.unwrap();
    assert_eq!(wait_for_status(&unrepaired_retry, "success").await.failed_items, 4);
    assert_eq!(fixture.take_calls(), [""; 0]);

    fixture.repair_worker();
    let retry = unrepaired_retry.retry().await.unwrap();
    let state = wait_for_status(&retry, "success").await;
    assert_eq!((state.failed_items, state.ledger.unwrap().tokens), (0, 30));
    assert_eq!(parse_value(&state)["each"], json!([r#"["wrong"]"#, r#"["c"]"#, r#"["wrong"]"#]));
    assert_eq!(fixture.take_calls(), ["echo [wrong]", "echo [wrong]", "model", "model"]);
    fixture.verify_store().await;

    let (target, export) = (TestEnvironment::create(), fixture.run_cli(&["export"]).await);
    target.write_file("export.jsonl", export);
    target.get_stdout(&["import", "export.jsonl"]).await;
    target.get_stdout(&["verify"]).await;
    let row: Value =
        serde_json::from_str(&target.get_stdout(&["status", run.id(), "--json"]).await).unwrap();
    assert_eq!(
        (&row["failed_items"], &row["retried_by"]),
        (&json!(4), &json!(unrepaired_retry.id()))
    );
}

#[tokio::test]
async fn repeat_of_a_call_that_may_have_had_an_effect_waits_for_approval() {
    let fixture = Fixture::start().await;
    let mut runs = Vec::new();
    for (on_error, status) in [("fail", "failed"), ("continue", "success")] {
        let fields =
            format!("max_parallel: 1, on_error: {on_error}, tool: pay, args: {{v: '${{item}}'}}");
        let run =
            fixture.start_run(&build_map_agent(&fields), json!({"items": ["a", "bad"]})).await;
        wait_for_status(&run, status).await;
        runs.push(run);
    }
    fixture.take_calls();
    fixture.repair_worker();
    for run in runs {
        let retry = run.retry().await.unwrap();
        let request = wait_for_events(&retry, "aaa.approval.requested", 1).await.remove(0);
        assert!(
            request["reason"].as_str().unwrap().contains("the run that is retried"),
            "{request}"
        );
        assert_eq!(fixture.take_calls(), [""; 0]);
        retry.approve("m:1").await.unwrap();
        assert_eq!(
            parse_value(&wait_for_status(&retry, "success").await),
            json!({"m": ["a", "bad"]})
        );
        assert_eq!(fixture.take_calls(), ["pay bad"]);
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn retry_of_a_function_keeps_its_steps_its_signals_and_its_clock() {
    let fixture = Fixture::start().await;
    let state = fixture.state.clone();
    let group = Group::durable("f", move |cx: Context, _: Json| {
        let state = state.clone();
        async move {
            let started_at: Value = cx.call("echo", json!({"v": cx.now()})).await?;
            let signal: Value = cx.signal("acme.go").await?;
            for name in ["good", "bad"] {
                let state = state.clone();
                let closure = async move |_| {
                    state.execute_call(name.into(), name == "bad").map_err(Failure::no_effect)
                };
                cx.step(name, closure).await?;
            }
            Ok::<_, Failure>(json!([started_at == json!(null), signal]))
        }
    });
    let worker = Worker::new(fixture.client.clone()).group(group);
    let _worker =
        worker.agent("{name: f, algorithm: external, tools: [echo]}").start().await.unwrap();
    let run = fixture.client.start("f").await.unwrap();
    run.signal("acme.go", json!({"n": 7})).await.unwrap();
    wait_for_status(&run, "failed").await;
    assert_eq!(fixture.take_calls().len(), 2);

    fixture.repair_worker();
    let state = wait_for_status(&run.retry().await.unwrap(), "success").await;
    assert_eq!(parse_value(&state), json!([false, {"n": 7}]));
    assert_eq!(fixture.take_calls(), ["bad"]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn budget_pause_survives_a_restart_and_an_export_and_is_not_copied_to_a_fork() {
    let mut fixture = Fixture::start().await;
    fixture.client.put_agent(LOOP_AGENT).await.unwrap();
    let input = build_task("a", "b").to_string();
    let flags = ["--id", "r", "--max-steps", "2", "--on-exhausted", "pause", "--detach"];
    let start_args = [&["run", "loop", "--input", &input], &flags[..]].concat();
    fixture.run_cli(&start_args).await;
    let run = fixture.client.run("r");
    let state =
        wait_until("the pause", async || run.state().await.ok().filter(|run| run.paused)).await;
    fixture.server.restart().await;
    assert_eq!(
        fixture.run_cli(&["status", "r"]).await,
        "r: paused (budget)\n  waiting for budget r\n"
    );
    fixture.verify_store().await;

    let target = TestEnvironment::create();
    target.write_file("export.jsonl", fixture.run_cli(&["export"]).await);
    target.get_stdout(&["import", "export.jsonl", "--resume", "--source-stopped"]).await;
    assert!(target.get_stdout(&["status", "r"]).await.starts_with("r: paused (budget)"));
    target.get_stdout(&["verify"]).await;

    let budget = Budget { max_steps: Some(5), ..Budget::default() };
    wait_for_status(&run.fork(state.next_seq - 1).budget(budget).await.unwrap(), "success").await;
    fixture.run_cli(&["budget", "r", "--max-steps", "5"]).await;
    assert_eq!(wait_for_status(&run, "success").await.ledger.unwrap().steps, 5);
    fixture.run_cli(&start_args).await;
    fixture.verify_store().await;
}

#[tokio::test]
async fn retry_uses_the_recorded_result_of_a_call_whose_outcome_was_unknown() {
    let environment = TestEnvironment::create();
    environment.write_file("runlog.yaml", "tools: {slow: {command: [sh, -c, exit 124]}}");
    environment
        .write_file("a.yaml", "{name: a, algorithm: workflow, nodes: [{id: a, tool: slow}]}");
    assert!(!environment.run_command(&["run", "a.yaml", "--id", "r"]).await.status.success());
    environment.get_stdout(&["resolve", "r", "a", "--result", "7"]).await;
    assert_eq!(environment.get_stdout(&["retry", "r"]).await, "{\"a\":7}\n");
}

/// Their children's tags and ids derive from event ids, which a retry rewrites.
#[tokio::test]
async fn supervisor_and_plan_give_the_same_result_when_retried_after_every_step() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/algorithms");
    let environment = TestEnvironment::create();
    let server = environment
        .start_server_with(|command| {
            _ = command.env("RUNLOG_CONFIG", directory.join("runlog.yaml"))
        })
        .await;
    let client = server.create_client();
    for name in ["supervisor.yaml", "plan_and_execute.yaml"] {
        let definition = fs::read_to_string(directory.join(name)).unwrap();
        let task = definition.split_once("$ runlog").unwrap().1.split('\'').nth(1).unwrap();
        let build_start = || client.start("").definition(&definition).task(task);
        let expected = wait_for_status(&build_start().await.unwrap(), "success").await;
        let budget = Budget { max_steps: Some(1), ..Budget::default() };
        let (mut run, mut token_count) = (build_start().budget(budget).await.unwrap(), 0);
        for _ in 1..expected.ledger.unwrap().steps {
            token_count += wait_for_status(&run, "budget_exceeded").await.ledger.unwrap().tokens;
            run = run.retry().await.unwrap();
        }
        let state = wait_for_status(&run, "success").await;
        assert_eq!(state.outcome, expected.outcome, "{name}");
        assert_eq!(token_count + state.ledger.unwrap().tokens, expected.ledger.unwrap().tokens);
    }
    environment.verify_store(&server).await;
}
