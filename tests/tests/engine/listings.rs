//! Tests the listings: runs by several filters, definitions, workers and backlogs.

use std::time::Duration;

use futures::TryStreamExt;
use runlog_sdk::{Client, Worker, v1};
use runlog_tests::{mock_model, wait_for_events, wait_until};
use serde_json::{Value, json};

use crate::engine::{Fixture, create_hanging_tool};

fn build_fsm_definition(name: &str) -> String {
    let transitions = "{open: {my.close: closed}}";
    format!(
        "{{name: {name}, algorithm: fsm, initial: open, terminal: [closed], transitions: {transitions}}}"
    )
}

#[tokio::test]
async fn a_rare_value_among_common_ones_is_found_in_one_page() {
    let fixture = Fixture::new().await;
    let client = &fixture.client;
    for n in 0..30 {
        let agent = build_fsm_definition(if n % 10 == 0 { "rare" } else { "common" });
        let run = client.start("").definition(agent).id(format!("r{n:02}")).user("ann");
        let run = run.await.unwrap();
        if n % 4 == 0 {
            run.cancel("").await.unwrap();
        }
    }
    let build_request = |agent: &str, page_size| v1::ListRunsRequest {
        user: "ann".into(),
        status: "running".into(),
        agent: agent.into(),
        page_size,
        ..Default::default()
    };
    let page = client.engine().list_runs(build_request("rare", 4)).await.unwrap().into_inner();
    assert_eq!(Vec::from_iter(page.runs.iter().map(|run| &*run.run_id)), ["r10"]);
    assert_eq!(page.next_page_token, "");

    let mut expected_runs: Vec<_> = client.runs(Default::default()).try_collect().await.unwrap();
    expected_runs.retain(|run| run.status == "running" && run.agent == "common");
    assert_eq!(expected_runs.len(), 21);
    for page_size in [1, 2, 5] {
        let paged_runs = client.runs(build_request("common", page_size)).try_collect::<Vec<_>>();
        assert_eq!(paged_runs.await.unwrap(), expected_runs);
    }
}

#[tokio::test]
async fn get_run_agent_returns_the_initial_definition() {
    let fixture = Fixture::new().await;
    fixture.client.put_agent(mock_model::build_agent_definition(&["hang"])).await.unwrap();
    fixture.client.start("pseudo").id("r").model("pseudo/other").task("[]").await.unwrap();
    fixture.client.put_agent(mock_model::build_agent_definition(&["echo"])).await.unwrap();
    let request = v1::GetRunAgentRequest { run_id: "r".into() };
    let response = fixture.client.engine().get_run_agent(request).await.unwrap().into_inner();
    let definition: Value = serde_json::from_str(&response.agent.unwrap().definition).unwrap();
    assert_eq!((&definition["tools"], &*response.model), (&json!(["hang"]), "pseudo/other"));
}

async fn find_queue(client: &Client, name: &str) -> Option<v1::Queue> {
    let response = client.engine().list_queues(v1::ListQueuesRequest::default()).await.unwrap();
    response.into_inner().queues.into_iter().find(|queue| queue.name == name)
}

#[tokio::test]
async fn queues_show_a_tenants_own_backlog_and_workers() {
    let config = "tools: {slow: {timeout_s: 900}, private: {command: [cat], tenants: [zeta]}}";
    let fixture = Fixture::with_config(config, |worker| worker).await;
    let (mut workers, mut clients) = (Vec::new(), Vec::new());
    for (tenant, call_count) in [("alpha", 2), ("beta", 4), ("zeta", 1)] {
        let client = fixture.server.create_client().for_tenant(tenant);
        let model_worker =
            Worker::new(client.clone()).name("model").provider(mock_model::create_provider());
        let tool_worker =
            Worker::new(client.clone()).name(tenant).capacity(1).tool(create_hanging_tool("slow"));
        workers.extend([model_worker.start().await.unwrap(), tool_worker.start().await.unwrap()]);
        let run = mock_model::start_run(
            &client,
            &["slow"],
            json!([vec![("slow", json!({})); call_count]]),
        )
        .await;
        wait_for_events(&run, "aaa.tool.started", 1).await;
        clients.push((client, call_count as u64 - 1));
    }
    for (client, expected_waiting_count) in &clients {
        let slow_queue = find_queue(client, "slow").await.unwrap();
        assert_eq!(
            (&*slow_queue.kind, slow_queue.waiting, slow_queue.workers),
            ("tool", *expected_waiting_count, 1)
        );
        assert!(*expected_waiting_count > 0 || slow_queue.oldest_wait_ms == 0);
        assert_eq!(slow_queue.tool.unwrap().timeout_ms, 900_000);
    }
    assert_eq!(find_queue(&clients[0].0, "private").await, None);
    assert!(find_queue(&clients[2].0, "private").await.unwrap().built_in);

    let mut engine = clients[1].0.engine();
    let mut listed_workers = wait_until("the lease to be held", async || {
        let listed_workers = engine.list_workers(v1::ListWorkersRequest::default()).await.unwrap();
        let listed_workers = listed_workers.into_inner().workers;
        listed_workers
            .iter()
            .any(|worker| worker.name == "beta" && worker.leases == 1)
            .then_some(listed_workers)
    })
    .await;
    listed_workers.sort_by(|a, b| a.name.cmp(&b.name));
    assert_eq!(
        Vec::from_iter(listed_workers.iter().map(|worker_info| &*worker_info.name)),
        ["beta", "model", "runlog"]
    );
    assert_eq!(
        (listed_workers[0].capacity, &*listed_workers[0].queues),
        (1, &["tool/slow".to_owned()][..])
    );
    assert!(
        listed_workers[2].built_in && !listed_workers[2].queues.contains(&"tool/private".into())
    );
}

#[tokio::test]
async fn each_page_of_queues_has_its_own_backlogs() {
    let fixture = Fixture::new().await;
    let names = Vec::from_iter((0..210).map(|n| format!("t{n:03}")));
    let worker = Worker::new(fixture.client.clone()).capacity(1);
    let worker = names.iter().fold(worker, |worker, name| worker.tool(create_hanging_tool(name)));
    worker.start().await.unwrap().drain(Duration::ZERO).await;
    let calls = json!([[["t000", {}], ["t209", {}], ["t209", {}]]]);
    wait_for_events(
        &mock_model::start_run(&fixture.client, &["t000", "t209"], calls).await,
        "aaa.tool.requested",
        3,
    )
    .await;

    let (mut request, mut backlogs) = (v1::ListQueuesRequest::default(), Vec::new());
    for _ in 0..2 {
        let page = fixture.client.engine().list_queues(request).await.unwrap().into_inner();
        let nonempty_queues = page.queues.into_iter().filter(|queue| queue.waiting > 0);
        backlogs.push(Vec::from_iter(nonempty_queues.map(|queue| (queue.name, queue.waiting))));
        request = v1::ListQueuesRequest { page_token: page.next_page_token };
    }
    assert_eq!(backlogs, [[("t000".to_owned(), 1)], [("t209".to_owned(), 2)]]);
    assert_eq!(request.page_token, "");
}
