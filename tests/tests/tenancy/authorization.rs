//! Tests what a credential authorizes: users, delegation, worker pools, and per-tenant providers
//! and tools.

use futures::TryStreamExt;
use runlog_sdk::{
    Client, Code, Guard,
    guard::{Action, Finding},
    v1,
};
use runlog_tests::{
    mock_model,
    mocks::model::{MockModel, build_error_response},
    read_event_data, with_timeout,
};
use serde_json::json;

use crate::tenancy::{
    Fixture, build_worker, get_error_reason, start_gated_run, start_worker_and_put_agent,
};

async fn list_run_ids(client: &Client) -> Vec<String> {
    let runs = client.runs(v1::ListRunsRequest::default()).map_ok(|run| run.run_id);
    runs.try_collect().await.unwrap()
}

#[tokio::test]
async fn user_reads_and_approves_only_their_own_runs() {
    let fixture = Fixture::new(json!({})).await;
    let (acme, ann, bob) =
        (fixture.create_client("acme"), fixture.create_client("ann"), fixture.create_client("bob"));
    let _worker = start_worker_and_put_agent(&acme).await;
    let mut events = bob.subscribe(["aaa.run.started"]).await.unwrap();
    let (ann_run, ann_call_id) = start_gated_run(&ann, "a").await;
    let (bob_run, bob_call_id) = start_gated_run(&bob, "b").await;
    assert_eq!(with_timeout("an event", events.try_next()).await.unwrap().unwrap().run_id, "b");
    assert_eq!(ann_run.state().await.unwrap().user, "ann");
    assert_eq!(list_run_ids(&bob).await, ["b"]);
    let approvals: Vec<_> =
        bob.approvals().map_ok(|approvals| approvals.run_id).try_collect().await.unwrap();
    assert_eq!(approvals, ["b"]);
    let other_user_request = v1::ListRunsRequest { user: "ann".into(), ..Default::default() };
    assert_eq!(get_error_reason(bob.runs(other_user_request).try_next().await), "DENIED");

    let arguments = ["approvals", "a", "--server", &fixture.server.url, "--token", "approve"];
    assert!(fixture.environment.get_stdout(&arguments).await.contains(&ann_call_id));

    let forged_data = json!({"call_id": ann_call_id, "by": "the boss"});
    let run_scope_handle = fixture.create_client("run").run("a");
    assert_eq!(
        get_error_reason(run_scope_handle.signal("aaa.approval.granted", &forged_data).await),
        "DENIED"
    );
    let approve_scope_handle = fixture.create_client("approve").run("a");
    assert_eq!(
        get_error_reason(approve_scope_handle.signal("aaa.approval.granted", &forged_data).await),
        "INVALID"
    );
    approve_scope_handle
        .signal("aaa.approval.granted", json!({"call_id": ann_call_id}))
        .await
        .unwrap();
    bob_run.deny(bob_call_id, "").await.unwrap();
    assert_eq!(read_event_data(&ann_run, "aaa.approval.granted").await[0]["by"], "approve");
    assert_eq!(read_event_data(&bob_run, "aaa.approval.denied").await[0]["by"], "bob");
    assert!(bob.approvals().try_next().await.unwrap().is_none());

    // A user cannot choose tools or prices, or exhaust the tenant's group limit.
    assert_eq!(
        get_error_reason(bob.start("").definition(mock_model::build_agent_definition(&[])).await),
        "DENIED"
    );
    assert_eq!(get_error_reason(bob.start("pseudo").model("pseudo/dear").await), "DENIED");
    for _ in 1..8 {
        drop(bob.subscribe(["*"]).await.unwrap());
    }
    assert_eq!(get_error_reason(bob.subscribe(["*"]).await), "LIMIT_REACHED");
    fixture.verify_store().await;
}

#[tokio::test]
async fn only_the_delegate_scope_can_specify_users_and_tenants() {
    let fixture = Fixture::new(json!({})).await;
    let (acme, root) = (fixture.create_client("acme"), fixture.create_client("root"));
    let _worker = start_worker_and_put_agent(&acme).await;
    let start_run = |client: &Client, id: &str| client.start("pseudo").id(id).task("[]");
    start_run(&acme, "by-field").user("ann").await.unwrap();
    start_run(&root.for_tenant("acme").for_user("zoë"), "by-header").await.unwrap();
    assert_eq!(list_run_ids(&fixture.create_client("ann")).await, ["by-field"]);
    assert_eq!(list_run_ids(&acme.for_user("zoë")).await, ["by-header"]);
    assert_eq!(get_error_reason(acme.for_user("zoë").run("by-field").state().await), "NOT_FOUND");
    assert_eq!(get_error_reason(acme.for_user("zoë").groups().await), "DENIED");
    assert_eq!(get_error_reason(acme.for_user("").run("by-field").state().await), "INVALID");
    for key in ["run", "bob"] {
        assert_eq!(
            get_error_reason(start_run(&fixture.create_client(key), "x").user("ann").await),
            "DENIED"
        );
        assert_eq!(
            get_error_reason(start_run(&fixture.create_client(key).for_user("ann"), "x").await),
            "DENIED"
        );
    }
    assert_eq!(get_error_reason(acme.for_tenant("globex").run("x").state().await), "DENIED");
    assert!(list_run_ids(&root).await.is_empty());
}

#[tokio::test]
async fn only_a_pool_key_serves_every_tenant() {
    let fixture = Fixture::new(json!({})).await;
    let start_run = |key| {
        let start_run = fixture
            .create_client(key)
            .start("")
            .definition(mock_model::build_agent_definition(&["echo"]));
        start_run.task(r#"[[["echo", {"n": 1}]]]"#)
    };
    let _tenant_worker = build_worker(&fixture.create_client("root")).start().await.unwrap();
    assert_eq!(get_error_reason(start_run("acme").await), "UNDECLARED");
    let _pool_worker = build_worker(&fixture.create_client("pool")).start().await.unwrap();
    for tenant in ["acme", "globex"] {
        assert_eq!(
            mock_model::get_tool_results(&start_run(tenant).await.unwrap()).await,
            [r#"{"n":1}"#]
        );
    }
    let error = build_worker(&fixture.create_client("read")).start().await.err().unwrap();
    assert_eq!(error.code(), Code::PermissionDenied);
    fixture.verify_store().await;
}

#[tokio::test]
async fn providers_and_tools_can_be_restricted_to_some_tenants() {
    let model = MockModel::start(|_| build_error_response(400, "it is never asked")).await;
    let fixture = Fixture::new(json!({
        "providers": {"pseudo": {"api": "worker", "tenants": ["acme"]}, "open": {"api": "openai-chat", "base_url": model.base_url()}},
        "tools": {"cat": {"command": ["cat"], "tenants": ["acme"]}},
    }))
    .await;
    let _pool_worker = build_worker(&fixture.create_client("pool")).start().await.unwrap();
    let run =
        mock_model::start_run(&fixture.create_client("acme"), &["cat"], json!([[["cat", {}]]]))
            .await;
    assert_eq!(mock_model::get_tool_results(&run).await, ["{}"]);
    let start_run = |tools| {
        fixture
            .create_client("globex")
            .start("")
            .definition(mock_model::build_agent_definition(tools))
    };
    let error_message = start_run(&[]).await.unwrap_err().to_string();
    assert!(error_message.contains("no provider \"pseudo\""), "{error_message}");
    let error_message = start_run(&["cat"]).model("open/m").await.unwrap_err().to_string();
    assert!(error_message.contains("no tool \"cat\""), "{error_message}");
}

#[tokio::test]
async fn tenant_cannot_serve_a_guard_of_the_shared_pool() {
    let config = json!({"guards": [{"name": "rules", "worker": true}]});
    let fixture = Fixture::new(config).await;
    let start_guard_worker = |key, action| {
        let guard = Guard::new("rules", move |_, _| async move { Ok(Finding::new(action, "any")) });
        build_worker(&fixture.create_client(key)).guard(guard).start()
    };
    let error_message = start_guard_worker("acme", Action::Allow).await.err().unwrap().to_string();
    assert!(error_message.contains("only the shared pool"), "{error_message}");
    let _pool_worker = start_guard_worker("pool", Action::Block).await.unwrap();
    let run = mock_model::start_run(&fixture.create_client("acme"), &[], json!([])).await;
    let verdicts = runlog_tests::wait_for_events(&run, "aaa.guard.verdict", 1).await;
    assert_eq!(verdicts[0]["categories"], json!(["any"]));
}

#[tokio::test]
async fn tenant_can_serve_a_guard_with_tenants_may_serve() {
    let config = json!({"guards": [{"name": "rules", "worker": true, "tenants_may_serve": true}]});
    let fixture = Fixture::new(config).await;
    let guard = Guard::new("rules", |_, _| async { Ok(Finding::new(Action::Block, "own")) });
    let _tenant_worker =
        build_worker(&fixture.create_client("acme")).guard(guard).start().await.unwrap();
    let run = mock_model::start_run(&fixture.create_client("acme"), &[], json!([])).await;
    let verdicts = runlog_tests::wait_for_events(&run, "aaa.guard.verdict", 1).await;
    assert_eq!(verdicts[0]["categories"], json!(["own"]));
}
