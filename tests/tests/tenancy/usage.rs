//! Tests `runlog usage`, and the spend limits of open runs.

use std::time::Duration;

use futures::{TryStreamExt, future::join_all};
use runlog_sdk::{
    Client, Erase, Run,
    catalog::{Budget, OnExhausted, Priority},
    v1,
};
use runlog_tests::{wait_for_events, with_timeout};
use serde_json::{Value, json};

use crate::tenancy::{Fixture, get_error_reason, start_worker_and_put_agent};

/// A reply of the mock model is 15 tokens, and costs a cent.
async fn create_fixture(limits: Value) -> Fixture {
    let prices = json!({"api": "worker", "models": {"one": {"price_in_per_mtok": 1000}}});
    Fixture::new(json!({"limits": {"default": limits}, "providers": {"pseudo": prices}})).await
}

fn build_task(tool_call_count: usize) -> String {
    Value::from(vec![json!([["echo", {}]]); tool_call_count]).to_string()
}

async fn wait_for_run(run: &Run) -> v1::Run {
    with_timeout("the run to end", run.wait()).await.unwrap()
}

async fn read_usage(fixture: &Fixture, token: &str, args: &[&str]) -> Vec<Value> {
    let command = ["usage", "--json", "--server", &fixture.server.url, "--token", token];
    let stdout = fixture.environment.get_stdout(&[&command, args].concat()).await;
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn usage_is_grouped_counts_a_fork_once_and_forgets_an_erased_user() {
    let fixture = create_fixture(json!({})).await;
    let [acme, globex] = ["acme", "globex"].map(|key| fixture.create_client(key));
    let _workers =
        (start_worker_and_put_agent(&acme).await, start_worker_and_put_agent(&globex).await);
    let run =
        acme.start("pseudo").user("ann").priority(Priority::Low).task(build_task(1)).await.unwrap();
    wait_for_run(&run).await;
    // Seq 2 is the first reply, which the fork does not pay for again.
    let fork = wait_for_run(&run.fork(2).await.unwrap()).await;
    assert_eq!((fork.ledger.unwrap().tokens, fork.priority()), (30, v1::Priority::Low));
    wait_for_run(&acme.start("pseudo").user("bob").task("[]").await.unwrap()).await;
    wait_for_run(&globex.start("pseudo").task("[]").await.unwrap()).await;

    let bob_row =
        json!({"user": "bob", "model": "pseudo/one", "steps": 1, "tokens": 15, "cost": 0.01});
    let expected_rows = [
        json!({"user": "ann", "model": null, "steps": 2, "tokens": 0, "cost": 0.0}),
        json!({"user": "ann", "model": "pseudo/one", "steps": 3, "tokens": 45, "cost": 0.03}),
        bob_row.clone(),
    ];
    assert_eq!(read_usage(&fixture, "acme", &["--by", "user,model"]).await, expected_rows);
    assert_eq!(read_usage(&fixture, "bob", &["--by", "user,model"]).await, [bob_row]);
    let rows = read_usage(&fixture, "root", &["--by", "tenant,agent,day", "--since", "1d"]).await;
    assert!(
        rows.iter().all(|row| row["agent"] == "pseudo" && row["day"].as_str().unwrap().len() == 10)
    );
    assert_eq!(
        (&rows[0]["tenant"], &rows[rows.len() - 1]["tenant"]),
        (&json!("acme"), &json!("globex"))
    );
    for range in [["--until", "2020-01-01"], ["--since", "2999-01-01"]] {
        assert!(read_usage(&fixture, "acme", &range).await.is_empty());
    }
    let list_usage = |query| acme.usage(query).try_collect::<Vec<_>>();
    let all_tenants = v1::ListUsageRequest { all_tenants: true, ..Default::default() };
    assert_eq!(get_error_reason(list_usage(all_tenants).await), "DENIED");
    let unknown_key = v1::ListUsageRequest { by: vec!["colour".into()], ..Default::default() };
    assert_eq!(get_error_reason(list_usage(unknown_key).await), "INVALID");

    let export_args = ["export", "--server", &fixture.server.url, "--token", "root"];
    let export_path = fixture
        .environment
        .write_file("export", fixture.environment.get_stdout(&export_args).await);
    let target = create_fixture(json!({})).await;
    for _ in 0..2 {
        let args = [
            "import",
            export_path.to_str().unwrap(),
            "--server",
            &target.server.url,
            "--token",
            "root",
        ];
        target.environment.get_stdout(&args).await;
        assert_eq!(read_usage(&target, "acme", &["--by", "user,model"]).await, expected_rows);
        assert_eq!(read_usage(&target, "acme", &[]).await[0]["tokens"], 60);
    }

    acme.erase_user("ann", Erase::default()).await.unwrap();
    let expected_rows = [
        json!({"user": null, "steps": 5, "tokens": 45, "cost": 0.03}),
        json!({"user": "bob", "steps": 1, "tokens": 15, "cost": 0.01}),
    ];
    assert_eq!(read_usage(&fixture, "acme", &["--by", "user"]).await, expected_rows);
    acme.erase_tenant("acme", Erase::default()).await.unwrap();
    let expected_row = json!({"tenant": "globex", "steps": 1, "tokens": 15, "cost": 0.01});
    assert_eq!(read_usage(&fixture, "root", &["--by", "tenant"]).await, [expected_row]);
}

#[tokio::test]
async fn outcomes_count_each_root_and_turn_once_and_listings_page_across_children() {
    let fixture = create_fixture(json!({})).await;
    let acme = fixture.create_client("acme");
    let _worker = start_worker_and_put_agent(&acme).await;
    let nodes = ["a", "b", "c"].map(|id| json!({"id": id, "agent": "pseudo"}));
    let workflow = json!({"name": "parent", "algorithm": "workflow", "nodes": nodes});
    let parent = acme.start("").definition(workflow.to_string()).task("[]").await.unwrap();
    assert_eq!(wait_for_run(&parent).await.status, "success");
    let budget = Budget { max_steps: Some(1), ..Budget::default() };
    let exhausted_run = acme.start("pseudo").budget(budget).task(build_task(2)).await.unwrap();
    wait_for_run(&exhausted_run).await;
    // The retry appends an event to the ended run, which must not count it again.
    wait_for_run(&exhausted_run.retry().await.unwrap()).await;
    let server_args = ["--json", "--server", &fixture.server.url, "--token", "acme"];
    let run_command = async |args: &[&str]| -> Vec<Value> {
        let stdout = fixture.environment.get_stdout(&[args, &server_args].concat()).await;
        stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    run_command(&["chat", "pseudo", "[]", "--session", "s"]).await;
    acme.session("s").close().await.unwrap();

    let rows = run_command(&["outcomes", "--by", "agent", "--since", "1d"]).await;
    let counts = Value::from_iter(rows.iter().map(|row| json!([row["agent"], row["runs"]])));
    let expected_counts =
        json!([["parent", {"success": 1}], ["pseudo", {"budget_exceeded": 2, "success": 1}]]);
    assert_eq!(counts, expected_counts);
    let state = parent.state().await.unwrap();
    let [started_at, ended_at] = [state.started_at, state.ended_at]
        .map(|time| std::time::SystemTime::try_from(time.unwrap()).unwrap());
    let duration_ms = ended_at.duration_since(started_at).unwrap().as_millis() as u64;
    assert!(rows[0]["p50_ms"].as_u64().unwrap().abs_diff(duration_ms) <= duration_ms / 32);
    assert!(run_command(&["outcomes", "--until", "2020-01-01"]).await.is_empty());

    let list_ids = async |roots_only, page_size| -> Vec<String> {
        let request = v1::ListRunsRequest { roots_only, page_size, ..Default::default() };
        acme.runs(request).map_ok(|run| run.run_id).try_collect().await.unwrap()
    };
    let all_ids = list_ids(false, 0).await;
    assert_eq!((all_ids.len(), list_ids(false, 3).await), (8, all_ids));
    let request = v1::ListRunsRequest { roots_only: true, page_size: 4, ..Default::default() };
    let first_page = acme.engine().list_runs(request).await.unwrap().into_inner();
    assert_eq!(first_page.runs.len(), 4, "children must take no space in a page of roots");
    fixture.verify_store().await;

    acme.erase_tenant("acme", Erase::default()).await.unwrap();
    assert!(run_command(&["outcomes"]).await.is_empty());
}

/// Starts concurrent runs that would each make 21 model calls, and returns their total tokens.
async fn run_until_exhausted(client: &Client, user: &str, limit_name: &str) -> u64 {
    let start_run = |_| client.start("pseudo").user(user).task(build_task(20)).into_future();
    let mut tokens = 0;
    for run in join_all((0..4).map(start_run)).await.into_iter().flatten() {
        let run = wait_for_run(&run).await;
        assert_eq!(run.status, "budget_exceeded");
        assert!(run.outcome.unwrap().reason().contains(&format!("`{limit_name}`")));
        tokens += run.ledger.unwrap().tokens;
    }
    let error = start_run(0).await.expect_err("the start is rejected");
    assert!(error.to_string().contains(&format!("`{limit_name}`")), "{error}");
    tokens
}

#[tokio::test]
async fn spend_limits_of_a_user_and_of_a_tenant_stop_open_runs() {
    let fixture =
        create_fixture(json!({"monthly_cost": 0.08, "per_user": {"daily_tokens": 75}})).await;
    let acme = fixture.create_client("acme");
    let _worker = start_worker_and_put_agent(&acme).await;
    let acme = acme.with_patience(Duration::ZERO);
    assert_eq!(run_until_exhausted(&acme, "ann", "per_user.daily_tokens").await, 75);
    let settings = v1::CreateSessionRequest {
        agent: "pseudo".into(),
        user: "ann".into(),
        ..Default::default()
    };
    assert_eq!(get_error_reason(acme.create_session(settings).await), "TENANT_LIMIT");
    assert_eq!(run_until_exhausted(&acme, "bob", "monthly_cost").await, 45);
    fixture.verify_store().await;
}

#[tokio::test]
async fn usage_of_many_users_is_paged_without_gaps() {
    let fixture = create_fixture(json!({})).await;
    let build_line = |line_index: usize| {
        let sums = (0..500).map(|index| {
            let (user, ledger) = (format!("u{:05}", line_index * 500 + index), json!({"steps": 1, "tokens": 2, "cost": 0}));
            json!({"user": user, "day": 20_000 + index % 2, "agent": "a", "model": "p/m", "ledger": ledger})
        });
        let line = json!({"specversion": "1.0", "id": format!("u{line_index}"), "source": "test",
            "type": "runlog.usage", "tenant": "acme", "data": {"sums": Value::from_iter(sums)}});
        format!("{line}\n")
    };
    fixture.environment.write_file("usage", (0..13).map(build_line).collect::<String>());
    fixture
        .environment
        .get_stdout(&["import", "usage", "--server", &fixture.server.url, "--token", "root"])
        .await;
    let rows = read_usage(&fixture, "acme", &["--by", "user"]).await;
    let users = rows.iter().map(|row| row["user"].as_str().unwrap().to_owned());
    assert!(users.eq((0..6_500).map(|index| format!("u{index:05}"))));
    // Day 20,000 is 2024-10-04.
    for range in [["--until", "2024-10-05"], ["--since", "2024-10-05"]] {
        assert_eq!(
            read_usage(&fixture, "acme", &[&range[..], &["--by", "user"]].concat()).await.len(),
            3_250
        );
        assert_eq!(read_usage(&fixture, "acme", &range).await[0]["tokens"], 6_500);
    }
}

#[tokio::test]
async fn run_that_pauses_at_a_spend_limit_continues_once_the_limit_is_raised() {
    let mut fixture = create_fixture(json!({"daily_tokens": 15})).await;
    let acme = fixture.create_client("acme");
    let _worker = start_worker_and_put_agent(&acme).await;
    let budget = Budget { on_exhausted: Some(OnExhausted::Pause), ..Budget::default() };
    let run = acme.start("pseudo").budget(budget).task(build_task(1)).await.unwrap();
    wait_for_events(&run, "runlog.run.paused", 1).await;
    let config = std::fs::read_to_string(fixture.environment.resolve_path("runlog.yaml")).unwrap();
    fixture
        .environment
        .write_file("runlog.yaml", config.replace(r#""daily_tokens":15"#, r#""daily_tokens":99"#));
    fixture.server.restart().await;
    run.resume().await.unwrap();
    assert_eq!(wait_for_run(&run).await.status, "success");
    fixture.verify_store().await;
}
