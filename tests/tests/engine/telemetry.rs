//! Tests the metrics of the monitor port, and the trace context that workers receive. `tests/ops`
//! checks the same output with the Prometheus and OpenTelemetry tools.

use std::collections::BTreeMap;

use runlog_sdk::{Json, TaskContext, Tool, Worker, catalog::OutcomeKind};
use runlog_tests::{
    Server, TestEnvironment, mock_model, process::find_free_port, read_event_data, wait_for_events,
    wait_until,
};
use serde_json::{Value, json};

use super::{Fixture, build_declaration, create_hanging_tool, wait_for_outcome_kind};

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

struct MonitoredServer {
    server: Server,
    metrics_url: String,
}

impl MonitoredServer {
    async fn new(environment: &TestEnvironment) -> Self {
        let address = format!("127.0.0.1:{}", find_free_port());
        let server = environment
            .start_server_with(|command| _ = command.args(["--monitor-listen", &address]))
            .await;
        Self { server, metrics_url: format!("http://{address}/metrics") }
    }

    /// Returns the samples by name and labels, without the `runlog_` prefix.
    async fn scrape_metrics(&self) -> BTreeMap<String, f64> {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let text = client.get(&self.metrics_url).send().await.unwrap().text().await.unwrap();
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("runlog_")?.rsplit_once(' '));
        samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
    }
}

#[tokio::test]
async fn replies_are_counted_by_model_with_their_cost() {
    let environment = TestEnvironment::create();
    let reply = "{text: hi, usage: {prompt_tokens: 100, completion_tokens: 7, cached_tokens: 40}}";
    let failure = "{until_attempt: 1, error: {type: TransientError, message: busy}}";
    environment.write_file("replies.yaml", format!("replies: [{failure}, {reply}]"));
    let models = "{m: {price_in_per_mtok: 1, price_out_per_mtok: 2}}";
    let provider = format!("{{api: scripted, script: replies.yaml, models: {models}}}");
    environment.write_file("runlog.yaml", format!("providers: {{p: {provider}}}"));
    let monitored_server = MonitoredServer::new(&environment).await;
    // A repeated start is counted once.
    for id in ["a", "b", "b"] {
        let builder =
            monitored_server.server.create_client().start("").definition("{name: x, model: p/m}");
        assert_eq!(
            wait_for_outcome_kind(&builder.id(id).task("hello").await.unwrap()).await,
            OutcomeKind::Success
        );
    }
    let ended_series = r#"runs_ended_total{outcome="success"}"#;
    let check_both_ended = async || {
        Some(monitored_server.scrape_metrics().await).filter(|metrics| metrics[ended_series] == 2.0)
    };
    let metrics = wait_until("both ends to be counted", check_both_ended).await;
    for (series, sample_value) in [
        ("runs_started_total", 2),
        ("open_runs", 0),
        (r#"model_replies_total{model="p/m"}"#, 2),
        (r#"model_failures_total{model="p/m"}"#, 2),
        (r#"model_tokens_total{model="p/m",type="input"}"#, 200),
        (r#"model_tokens_total{model="p/m",type="output"}"#, 14),
        (r#"model_cached_tokens_total{model="p/m"}"#, 80),
        (r#"model_cost_nanodollars_total{model="p/m"}"#, 228_000),
    ] {
        assert_eq!(metrics[series], f64::from(sample_value), "{series}");
    }
    assert!(metrics["commit_duration_seconds_sum"] > 0.0);
    assert!(metrics["commit_commands_sum"] >= 7.0);
}

#[tokio::test]
async fn a_judges_tokens_count_for_its_own_model() {
    let environment = TestEnvironment::create();
    let verdict = "{model: judge, text: '{}', usage: {prompt_tokens: 31}}";
    environment.write_file("replies.yaml", format!("replies: [{verdict}, {{text: hi}}]"));
    let judge = "{model: p/judge, policies: {rude: Is rude.}}";
    let guard = format!("{{name: g, stages: [output], mode: observe, llm_judge: {judge}}}");
    let provider = "{api: scripted, script: replies.yaml}";
    environment
        .write_file("runlog.yaml", format!("{{providers: {{p: {provider}}}, guards: [{guard}]}}"));
    let monitored_server = MonitoredServer::new(&environment).await;
    let builder =
        monitored_server.server.create_client().start("").definition("{name: x, model: p/m}");
    wait_for_outcome_kind(&builder.task("hello").await.unwrap()).await;
    let series = r#"model_tokens_total{model="p/judge",type="input"}"#;
    let get_token_count = async || {
        monitored_server.scrape_metrics().await.remove(series).filter(|tokens| *tokens > 0.0)
    };
    assert_eq!(wait_until("the judge's tokens", get_token_count).await, 31.0);
}

#[tokio::test]
async fn open_run_and_backlog_gauges_survive_a_restart_and_lost_leases_are_counted() {
    const QUEUE_DEPTH_SERIES: &str = r#"queue_depth{queue="tool/hang"}"#;
    let environment = TestEnvironment::create();
    environment.write_file("runlog.yaml", "tools: {hang: {lease_ttl_s: 1}}");
    let mut monitored_server = MonitoredServer::new(&environment).await;
    let client = monitored_server.server.create_client();
    let _model_worker =
        Worker::new(client.clone()).provider(mock_model::create_provider()).start().await.unwrap();
    let start_tool_worker =
        || Worker::new(client.clone()).tool(create_hanging_tool("hang")).start();
    start_tool_worker().await.unwrap().drain(runlog_tests::TIMEOUT).await;
    let mut runs = Vec::new();
    for _ in 0..3 {
        let builder = client.start("").definition(mock_model::build_agent_definition(&["hang"]));
        runs.push(builder.task(json!([[["hang", {}]]]).to_string()).await.unwrap());
        wait_for_events(&runs[runs.len() - 1], "aaa.tool.requested", 1).await;
    }
    monitored_server.server.restart().await;
    runs.pop().unwrap().cancel("").await.unwrap();
    let metrics = monitored_server.scrape_metrics().await;
    assert_eq!(
        (metrics["open_runs"], metrics[QUEUE_DEPTH_SERIES], metrics["store_up"]),
        (2.0, 2.0, 1.0)
    );
    assert!(metrics[r#"queue_age_seconds{queue="tool/hang"}"#] > 0.0);

    let worker = start_tool_worker().await.unwrap();
    for run in &runs {
        wait_for_events(run, "aaa.tool.started", 1).await;
    }
    drop(worker);
    for run in &runs {
        wait_for_outcome_kind(run).await;
    }
    let metrics = monitored_server.scrape_metrics().await;
    assert_eq!((metrics["open_runs"], metrics["leases_lost_total"]), (0.0, 2.0));
    assert!(!metrics.contains_key(QUEUE_DEPTH_SERIES));
    environment.verify_store(&monitored_server.server).await;
}

#[tokio::test]
async fn without_an_exporter_the_callers_context_reaches_workers_and_commands_unchanged() {
    let headers_tool = Tool::raw(build_declaration("headers"), async |_, call: TaskContext| {
        Ok(Json::from(json!(BTreeMap::from_iter(call.trace_headers()))))
    });
    let config = "tools: {variables: {command: [sh, -c, 'echo \"$TRACEPARENT/$TRACESTATE\"']}}";
    let fixture = Fixture::with_config(config, |worker| worker.tool(headers_tool)).await;
    let get_propagated_context = async |traceparent: &str, tracestate: &str| -> Vec<Value> {
        let builder = fixture.client.with_trace(traceparent, tracestate).start("");
        let builder =
            builder.definition(mock_model::build_agent_definition(&["headers", "variables"]));
        let run = builder.task(json!([[["headers", {}]], [["variables", {}]]]).to_string());
        let run = run.await.unwrap();
        wait_for_outcome_kind(&run).await;
        read_event_data(&run, "aaa.tool.completed")
            .await
            .iter()
            .map(|completion| completion["result"].clone())
            .collect()
    };
    let expected_headers = json!({"traceparent": TRACEPARENT, "tracestate": "acme=1"});
    assert_eq!(
        get_propagated_context(TRACEPARENT, "acme=1").await,
        [expected_headers, json!(format!("{TRACEPARENT}/acme=1"))]
    );
    let long_tracestate = format!("a={0},b={0},c={0}", "x".repeat(200));
    assert_eq!(
        get_propagated_context(TRACEPARENT, &long_tracestate).await[0],
        json!({"traceparent": TRACEPARENT})
    );
    for invalid_traceparent in
        ["", "nonsense", "two\nlines", &TRACEPARENT.replace("b7ad6b7169203331", "0")]
    {
        assert_eq!(
            get_propagated_context(invalid_traceparent, "acme=1").await,
            [json!({}), json!("/")],
            "{invalid_traceparent:?}"
        );
    }
}
