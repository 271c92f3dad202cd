//! Tests the durable function API. The test kit replays the function before every event.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{
    StreamExt, TryStreamExt,
    future::{Either, join_all, select},
    stream,
};
use runlog::testkit::{Builder, Ended, TestKit};
use runlog_sdk::{
    Failure, Group, Json, Tool, Validator,
    algorithm::{Context, Prompt},
    catalog::{Outcome, OutcomeKind},
};
use runlog_tests::wait_for_events;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const AGENT: &str =
    "{name: f, algorithm: external, model: any/one, tools: [double], agents: [helper]}";
const HOUR: Duration = Duration::from_secs(3_600);

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
struct Number {
    n: u64,
}

fn create_kit_builder<O: Serialize + 'static, F>(
    function: impl Fn(Context) -> F + Send + Sync + 'static,
) -> Builder
where
    F: Future<Output = Result<O, Failure>> + Send + 'static,
{
    let double_tool = Tool::new("double", "Doubles a number.", |Number { n }, _| async move {
        n.checked_mul(2).ok_or(Failure::new("Overflow", "too large"))
    });
    TestKit::builder()
        .agent("{name: helper, model: any/two}")
        .agent(AGENT)
        .tool(double_tool)
        .group(Group::durable("f", move |cx, _: Json| function(cx)))
}

async fn run_to_completion(kit: Builder) -> anyhow::Result<Ended> {
    kit.start().await.unwrap().run("f", "").await
}

fn get_success_value(completed_run: &Ended) -> Value {
    assert_eq!(completed_run.outcome.kind, OutcomeKind::Success, "{:?}", completed_run.outcome);
    completed_run.outcome.value.decode().unwrap()
}

#[tokio::test]
async fn joined_requests_are_issued_in_one_step() {
    let function = |cx: Context| async move {
        let start_time = cx.now();
        let (reply, doubled_value, child, ()) = futures::join!(
            cx.ask(Prompt::from("one").stream()),
            cx.call::<u64>("double", Number { n: 4 }),
            cx.child::<Value>("helper", json!({"task": "two"})),
            cx.sleep(Duration::from_millis(30)),
        );
        let has_slept = cx.now().duration_since(start_time)?.as_millis() >= 30;
        Ok(json!([reply?.text(), doubled_value?, child?["text"], has_slept]))
    };
    let completed_run =
        run_to_completion(create_kit_builder(function).reply("text: 'said {{last}}'"))
            .await
            .unwrap();
    assert_eq!(get_success_value(&completed_run), json!(["said one", 8, "said two", true]));
    assert_eq!(
        completed_run.types()[1..5],
        ["aaa.llm.requested", "aaa.tool.requested", "runlog.child.requested", "runlog.timer.set"]
    );
}

#[tokio::test]
async fn bounded_fan_out_replays_in_result_order() {
    let function = |cx: Context| async move {
        let calls = stream::iter(0..40).map(|n| cx.call::<u64>("double", Number { n }));
        let results: Vec<_> = calls.buffer_unordered(8).try_collect().await?;
        let second_calls = results.iter().map(|&n| cx.call::<u64>("double", Number { n }));
        join_all(second_calls).await.into_iter().sum::<Result<u64, _>>()
    };
    assert_eq!(
        get_success_value(&run_to_completion(create_kit_builder(function)).await.unwrap()),
        4 * (0..40).sum::<u64>()
    );
}

#[tokio::test]
async fn a_conversation_offers_the_agents_tools_and_logs_each_message_once() {
    let function = |cx: Context| async move {
        let first_reply = cx.ask(Prompt::from("Double 21.").tools(["double"])).await?;
        let results =
            join_all(first_reply.tool_calls().iter().map(|call| cx.call_for_model(call))).await;
        let last_reply =
            cx.ask(Prompt::after(first_reply.request, results).tools(["double"])).await?;
        Ok(last_reply.text().to_owned())
    };
    let kit = create_kit_builder(function)
        .reply("{turn: 1, tool_calls: [{name: nope}, {name: double, arguments: {n: 21}}]}")
        .reply("{turn: 2, text: 'It is {{last}}.'}");
    let completed_run = run_to_completion(kit).await.unwrap();
    assert_eq!(completed_run.text(), "It is 42.");
    let second_request = &completed_run.data_of("aaa.llm.requested")[1];
    assert_eq!(second_request["request"]["tools"][0]["description"], "Doubles a number.");
    assert_eq!(second_request["request"]["messages"], json!([]));
    assert!(
        second_request["conv"]["delta"][0]["content"].as_str().unwrap().starts_with("UnknownTool")
    );
}

#[tokio::test]
async fn r12_each_signal_is_consumed_once_regardless_of_arrival_time() {
    let function = |cx: Context| async move {
        let next_signal = || cx.signal::<Number>("acme.n");
        // A future that `select` drops consumes no signal.
        let has_timer_fired_first =
            matches!(select(next_signal(), cx.sleep(Duration::ZERO)).await, Either::Right(_));
        cx.emit("acme.n", Number { n: 0 });
        cx.signal::<Json>("acme.go").await?;
        let (first_signal, is_malformed, second_signal) =
            (next_signal().await?, next_signal().await.is_err(), next_signal().await?);
        let is_exhausted = cx.timeout(Duration::from_millis(1), next_signal()).await.is_none();
        cx.emit("acme.ready", json!({}));
        let late_signal = cx.timeout(HOUR, next_signal()).await.transpose()?;
        Ok(json!([
            has_timer_fired_first,
            first_signal.n,
            is_malformed,
            second_signal.n,
            is_exhausted,
            late_signal
        ]))
    };
    let kit = create_kit_builder(function).start().await.unwrap();
    let run = kit.client().start("f").await.unwrap();
    wait_for_events(&run, "acme.n", 1).await;
    for n in [json!(1), json!("two"), json!(3)] {
        run.signal("acme.n", json!({"n": n})).await.unwrap();
    }
    run.signal("acme.go", json!({})).await.unwrap();
    wait_for_events(&run, "acme.ready", 1).await;
    run.signal("acme.n", Number { n: 4 }).await.unwrap();
    assert_eq!(
        get_success_value(&kit.wait(&run).await.unwrap()),
        json!([true, 1, true, 3, true, {"n": 4}])
    );
}

#[tokio::test]
async fn call_failures_are_returned_and_a_function_error_fails_the_run() {
    let function = |cx: Context| async move {
        let model_error = cx.ask("?").await.unwrap_err();
        let child_error = cx.child::<Json>("helper", json!({})).await.unwrap_err();
        cx.emit("acme.saw", json!({"types": [model_error.error_type, child_error.error_type]}));
        cx.call::<u64>("double", Number { n: u64::MAX }).await
    };
    let completed_run = run_to_completion(create_kit_builder(function)).await.unwrap();
    assert_eq!(completed_run.data_of("acme.saw")[0]["types"], json!(["FatalError", "failed"]));
    assert_eq!(completed_run.outcome, Outcome::because(OutcomeKind::Failed, "Overflow: too large"));
}

#[tokio::test]
async fn input_of_the_wrong_type_ends_the_run_as_invalid() {
    let kit = TestKit::builder()
        .agent("{name: f, algorithm: external}")
        .group(Group::durable("f", |_, Number { n }| async move { Ok(n) }));
    let Outcome { kind, reason, .. } = run_to_completion(kit).await.unwrap().outcome;
    assert_eq!(kind, OutcomeKind::InvalidInput);
    assert!(reason.unwrap().contains("missing field `n`"));
}

#[tokio::test]
async fn validator_returns_a_verdict_for_each_candidate() {
    let length_validator =
        Validator::new(
            "short",
            |request, _| async move { Ok((request.candidate.len() < 3).into()) },
        );
    let function = |cx: Context, _: Json| async move {
        let verdicts =
            join_all(["ok", "too long"].map(|text| cx.validate("short", text, json!({}))));
        Ok(Vec::from_iter(verdicts.await.iter().map(|verdict| verdict.ok)))
    };
    let kit =
        TestKit::builder().agent("{name: f, algorithm: external, validators: [short]}").worker(
            move |worker| worker.validator(length_validator).group(Group::durable("f", function)),
        );
    assert_eq!(get_success_value(&run_to_completion(kit).await.unwrap()), json!([true, false]));
}

#[tokio::test]
async fn a_recorded_value_is_the_same_in_every_replay() {
    let function = |cx: Context| async move {
        let n = cx.record(rand::random::<u32>).into();
        Ok(cx.call::<u64>("double", Number { n }).await? == 2 * n)
    };
    assert_eq!(
        get_success_value(&run_to_completion(create_kit_builder(function)).await.unwrap()),
        true
    );
}

#[tokio::test]
async fn function_bugs_park_the_run_with_a_reason() {
    async fn get_parking_error<F>(function: fn(Context) -> F) -> String
    where
        F: Future<Output = Result<u64, Failure>> + Send + 'static,
    {
        run_to_completion(create_kit_builder(function)).await.unwrap_err().to_string()
    }
    let nondeterministic_error =
        get_parking_error(|cx| cx.call("double", Number { n: rand::random::<u32>().into() }));
    let non_durable_error = get_parking_error(|_| async {
        tokio::time::sleep(HOUR).await;
        Ok(0)
    });
    for (error, expected) in [
        (nondeterministic_error.await, "LogMismatch: the code no longer matches"),
        (non_durable_error.await, "NotDurable: at event 0"),
        (get_parking_error(|_| async { panic!("oh no") }).await, "Panic: at event 0: oh no"),
        (
            get_parking_error(|cx| cx.call("double", 7)).await,
            "the data for double: not a JSON object",
        ),
        (get_parking_error(|_| async { Err(Failure::new("Later", "").park()) }).await, "Later"),
    ] {
        assert!(error.contains("is parked") && error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn a_cached_function_is_not_replayed_by_any_member() {
    let start_count = Arc::new(AtomicU32::new(0));
    let shared_start_count = start_count.clone();
    let function = move |cx: Context| {
        shared_start_count.fetch_add(1, SeqCst);
        async move {
            let calls = (0..200).map(|n| cx.call::<u64>("double", Number { n }));
            join_all(calls).await.into_iter().sum::<Result<u64, _>>()
        }
    };
    let kit = create_kit_builder(function.clone())
        .worker(|worker| worker.cached_runs(1))
        .start()
        .await
        .unwrap();
    let group = Group::durable("f", move |cx, _: Json| function(cx));
    let _other_worker =
        runlog_sdk::Worker::new(kit.client().clone()).group(group).start().await.unwrap();
    assert_eq!(get_success_value(&kit.run("f", "").await.unwrap()), 2 * (0..200).sum::<u64>());
    assert!(start_count.load(SeqCst) <= 2, "{start_count:?}");
}
