//! Tests the test kit from a user's perspective, on the SDK's example.

use std::time::Duration;

use runlog::testkit::TestKit;
use runlog_sdk::{Group, Json, Worker, algorithm::Context, catalog::OutcomeKind, v1};
use serde_json::json;

#[path = "../../../sdk/examples/refund.rs"]
#[expect(dead_code, reason = "its `main`")]
mod refund;

#[tokio::test]
async fn refund_example_pays_small_or_approved_claims() -> anyhow::Result<()> {
    let kit = TestKit::builder().agent(refund::AGENT).reply("text: '{{last}}'");
    let kit = kit.worker(refund::register_handlers).start().await?;
    for (order, is_approved, is_paid) in
        [("A1", true, true), ("A1", false, false), ("B2", false, true)]
    {
        let run = kit.client().start("refund").input(json!({"order": order})).await?;
        if order == "A1" {
            run.signal("shop.decided", json!({"approved": is_approved})).await?;
        }
        let completed_run = kit.wait(&run).await?;
        assert_eq!(completed_run.text().contains("granted"), is_paid, "{}", completed_run.text());
        assert_eq!(completed_run.data_of("aaa.tool.completed").len(), 1 + usize::from(is_paid));
    }
    Ok(())
}

#[tokio::test]
async fn a_configured_provider_keeps_its_prices_and_replies_from_the_script() -> anyhow::Result<()>
{
    let kit = TestKit::builder()
        .config(
            "providers: {openai: {models: {big: {price_in_per_mtok: 1, price_out_per_mtok: 2}}}}",
        )
        .agent("{name: a, model: openai/big}")
        .reply(json!({"text": "hi", "usage": {"prompt_tokens": 1_000_000, "completion_tokens": 0}}))
        .start()
        .await?;
    let completed_run = kit.run("a", "hello").await?;
    assert_eq!(
        (completed_run.outcome.kind, completed_run.text().as_str()),
        (OutcomeKind::Success, "hi")
    );
    assert_eq!(completed_run.data_of("aaa.llm.completed")[0]["cost"].as_f64(), Some(1.0));
    Ok(())
}

#[tokio::test]
async fn invalid_kit_input_returns_an_error_with_its_location() {
    let error = async |kit: runlog::testkit::Builder| {
        let completed_run = async { kit.start().await?.run("a", "").await };
        format!("{:#}", completed_run.await.unwrap_err())
    };
    let create_builder = || TestKit::builder().agent("{name: a, model: any/one}");
    let slow_kit = create_builder().reply("delay_ms: 3600000").patience(Duration::from_millis(10));
    for (kit, expected) in [
        (create_builder().reply("{}").reply("{"), "reply 2"),
        (create_builder().reply("txet: hi"), "txet"),
        (create_builder().agent("{name: b, tols: []}"), "agent 2"),
        (slow_kit, "its last event is aaa.llm.requested"),
    ] {
        let error = error(kit).await;
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn a_recorded_run_of_a_durable_function_is_a_regression_test() -> anyhow::Result<()> {
    let environment = runlog_tests::TestEnvironment::with_embedded_store();
    environment
        .write_file("runlog.yaml", "providers: {openai: {api: scripted, script: replies.yaml}}");
    environment.write_file("replies.yaml", "replies: [{text: Sorry.}]");
    let server = environment.start_server().await;
    let _worker = refund::register_handlers(Worker::new(server.create_client())).start().await?;
    let run =
        server.create_client().start("").definition(refund::AGENT).input(json!({"order": "A1"}));
    let run = run.await?;
    run.signal("shop.decided", json!({"approved": false})).await?;
    run.result().await?;
    let export = environment.get_stdout(&["export", "--server", &server.url]).await;

    let kit = || TestKit::builder().agent(refund::AGENT);
    kit().worker(refund::register_handlers).start().await?.replay(&export).await?;
    let changed_function = async |cx: Context, claim: Json| {
        cx.call::<u64>("price_of", &claim).await?;
        cx.call::<()>("pay_back", &claim).await
    };
    let changed_kit = kit().group(Group::durable("refund", changed_function)).start().await?;
    let difference = changed_kit.replay(&export).await.unwrap_err().to_string();
    let expected_substrings = ["(aaa.tool.completed)", "recorded: runlog.timer.set", "pay_back"];
    assert!(
        expected_substrings.iter().all(|substring| difference.contains(substring)),
        "{difference}"
    );
    Ok(())
}

/// The kit replays the function before each event, against requests that the server has modified.
#[tokio::test]
async fn redaction_and_session_history_do_not_cause_a_log_mismatch() -> anyhow::Result<()> {
    let function = async |cx: Context, _: Json| {
        Ok(cx.ask("Write to ann@shop.example today").await?.text().to_owned())
    };
    let kit = TestKit::builder().config("redaction:").reply("text: '{{last}}'");
    let kit = kit.agent("{name: a, algorithm: external, model: any/m}");
    let kit = kit.group(Group::durable("a", function)).start().await?;
    let settings = v1::CreateSessionRequest { agent: "a".into(), ..Default::default() };
    let session = kit.client().create_session(settings).await?;
    for _ in 0..2 {
        let completed_run = kit.wait(&session.send("hi").await?.run).await?;
        assert_eq!(completed_run.text(), "Write to [REDACTED:email] today");
    }
    Ok(())
}
