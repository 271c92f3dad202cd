//! Tests the scope of an erasure: children, turns, owners and retention.

use futures::{TryStreamExt, future::try_join_all};
use runlog_sdk::{
    Client, Erase, ModelCall, Provider, Worker,
    model::{Message, ModelReply, ModelResponse, Role},
    v1,
};
use runlog_tests::{
    TestEnvironment, mock_model, parse_data, read_event_data, read_log, wait_until,
};
use serde_json::{Value, json};

use crate::tenancy::{Fixture, get_error_reason, start_gated_run, start_worker_and_put_agent};

fn build_delete_options() -> Erase {
    Erase { delete: true, ..Erase::default() }
}

/// Lists the ids of the runs that have not been erased, and of those that have been scrubbed.
async fn list_intact_and_scrubbed_runs(client: &Client) -> [String; 2] {
    let mut run_ids = [Vec::new(), Vec::new()];
    let runs = client.runs(v1::ListRunsRequest::default()).map_ok(|run| run.run_id);
    for id in runs.try_collect::<Vec<_>>().await.unwrap() {
        let marker = client.run(&id).read(0, &["aaa.run.erased"]).try_next().await;
        run_ids[usize::from(!matches!(marker, Ok(None)))].push(id);
    }
    run_ids.map(|mut ids| {
        ids.sort();
        ids.join(" ")
    })
}

async fn run_to_completion(client: &Client, id: &str) {
    mock_model::get_tool_results(&client.start("pseudo").id(id).task("[]").await.unwrap()).await;
}

#[tokio::test]
async fn erasing_a_child_scrubs_its_outcome_from_an_open_parent() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let client = server.create_client();
    let _worker = start_worker_and_put_agent(&client).await;
    let (parent, call_id) = start_gated_run(&client, "parent").await;
    let build_start =
        || client.start("pseudo").id("child").task(r#"[[["echo", {"a": "secret"}]]]"#);
    let child = build_start().parent("parent").await.unwrap();
    mock_model::get_tool_results(&child).await;
    child.erase(Erase::default()).await.unwrap();
    let completion = &read_event_data(&parent, "aaa.child.completed").await[0];
    assert_eq!(
        (&completion["outcome"], &completion["ledger"]["tokens"]),
        (&json!({"kind": "success"}), &json!(30))
    );
    assert_eq!(get_error_reason(build_start().parent("parent").await), "RUN_EXISTS");
    environment.verify_store(&server).await;

    child.erase(build_delete_options()).await.unwrap();
    assert_eq!(get_error_reason(build_start().parent("parent").await), "RUN_EXISTS");
    mock_model::get_tool_results(&build_start().await.unwrap()).await;
    parent.approve(call_id).await.unwrap();
    mock_model::get_tool_results(&parent).await;
    // The run that now has the id is not a child of `parent`.
    assert_eq!(parent.erase(build_delete_options()).await.unwrap().runs, 1);
    assert_eq!(list_intact_and_scrubbed_runs(&client).await, ["child", ""]);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn session_continues_without_an_erased_turn() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let echo_provider = Provider::new("parrot", |call: ModelCall| async move {
        let user_messages = call.messages.iter().filter(|message| message.role == Role::User);
        let message = Message::new(
            Role::Assistant,
            Vec::from_iter(user_messages.map(Message::text)).join(" "),
        );
        Ok(ModelReply {
            response: ModelResponse { message, ..Default::default() },
            ..Default::default()
        })
    });
    let _worker =
        Worker::new(server.create_client()).provider(echo_provider).start().await.unwrap();
    let settings = v1::CreateSessionRequest {
        definition: "{name: a, model: parrot/m}".into(),
        ..Default::default()
    };
    let session = server.create_client().create_session(settings).await.unwrap();
    let send_message = async |text| session.send(text).await.unwrap().reply().await.unwrap();
    send_message("one").await;
    let turn_run_id = send_message("secret").await.run_id;
    server.create_client().run(turn_run_id).erase(build_delete_options()).await.unwrap();
    assert!(read_log(session.run()).await.iter().all(|event| !event.data.contains("secret")));
    assert_eq!(send_message("three").await.text, "one [erased] three");
    environment.verify_store(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_open_tree_with_a_long_log_is_erased_in_steps() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let client = server.create_client();
    let _worker = start_worker_and_put_agent(&client).await;
    let calls = json!([vec![json!(["gated", {}]); 600]]).to_string();
    let root = client.start("pseudo").id("root").task(calls).await.unwrap();
    let start_child =
        |_| client.start("pseudo").task(r#"[[["gated", {}]]]"#).parent("root").into_future();
    try_join_all((0..300).map(start_child)).await.unwrap();
    for _ in 0..40 {
        // This data has the same prefix as a scrubbed event.
        root.signal("my.note", json!({"$erased": true, "a": "secret"})).await.unwrap();
    }
    let erase_result = root.erase(Erase { force: true, ..Erase::default() }).await.unwrap();
    assert_eq!(erase_result.runs, 301);
    let events = read_log(&root).await;
    let (marker, scrubbed_events) = events.split_last().unwrap();
    assert_eq!(marker.id, "root:erased");
    assert!(
        scrubbed_events
            .iter()
            .all(|event| parse_data(event)["$erased"] == true && !event.data.contains("secret"))
    );
    assert_eq!(root.state().await.unwrap().status, "cancelled");
    assert!(client.approvals().try_next().await.unwrap().is_none());
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn runs_that_are_erased_together_are_each_scrubbed_and_counted() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let client = server.create_client();
    let definition = "{name: quick, algorithm: workflow, nodes: [], output: '${task}'}";
    let start_run = |task: &str| client.start("").definition(definition).user("ann").task(task);
    let mut runs = try_join_all((0..150).map(|_| start_run("secret").into_future())).await.unwrap();
    // This run has blobs, so it is not erased in a batch.
    runs.push(start_run(&"secret".repeat(10_000)).await.unwrap());
    let event_count = (runs.len() * read_log(&runs[0]).await.len()) as u64;
    let erase_result = client.erase_user("ann", Erase::default()).await.unwrap();
    assert_eq!((erase_result.runs, erase_result.events, erase_result.blobs), (151, event_count, 2));
    let export = environment.get_stdout(&["export", "--server", &server.url]).await;
    assert_eq!(export.matches("aaa.run.erased").count(), 151);
    assert!(!export.contains("secret"));
    environment.verify_store(&server).await;
    assert_eq!(client.erase_tenant("default", build_delete_options()).await.unwrap().runs, 151);
    assert_eq!(list_intact_and_scrubbed_runs(&client).await, ["", ""]);
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn erasing_an_owner_affects_no_other_owner() {
    let fixture = Fixture::new(json!({})).await;
    let (acme, globex) = (fixture.create_client("acme"), fixture.create_client("globex"));
    let _workers =
        (start_worker_and_put_agent(&acme).await, start_worker_and_put_agent(&globex).await);
    run_to_completion(&fixture.create_client("ann"), "ann1").await;
    start_gated_run(&fixture.create_client("ann"), "ann2").await;
    run_to_completion(&fixture.create_client("bob"), "bob1").await;
    run_to_completion(&globex.for_user("ann"), "ann1").await;
    let run_erase_command = async |args: &[&str]| {
        let mut command = fixture.environment.build_command(&[
            "erase",
            "--json",
            "--server",
            &fixture.server.url,
        ]);
        let command = command.args(args).env("RUNLOG_TOKEN", "acme").env("RUNLOG_TENANT", "acme");
        let output = command.output().await.unwrap();
        let counts = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
        (output.status.success(), counts["runs"].as_u64(), counts["skipped_open"].as_u64())
    };
    assert_eq!(run_erase_command(&[]).await, (false, None, None));
    assert_eq!(run_erase_command(&["--user", ""]).await, (false, None, None));
    assert_eq!(run_erase_command(&["--user", "ann"]).await, (false, Some(1), Some(1)));
    assert_eq!(list_intact_and_scrubbed_runs(&acme).await, ["ann2 bob1", "ann1"]);
    assert_eq!(
        run_erase_command(&["--user", "ann", "--force", "--delete"]).await,
        (true, Some(1), Some(0))
    );
    assert_eq!(list_intact_and_scrubbed_runs(&acme).await, ["bob1", "ann1"]);
    assert_eq!(
        run_erase_command(&["--tenant", "acme", "--delete"]).await,
        (true, Some(2), Some(0))
    );
    assert_eq!(list_intact_and_scrubbed_runs(&acme).await, ["", ""]);
    assert_eq!(get_error_reason(acme.agent("pseudo").await), "NOT_FOUND");
    assert_eq!(list_intact_and_scrubbed_runs(&globex).await, ["ann1", ""]);

    acme.put_agent(mock_model::build_agent_definition(&["echo", "gated"])).await.unwrap();
    run_to_completion(&acme, "ann1").await;
    fixture.verify_store().await;
}

#[tokio::test]
async fn retention_scrubs_and_later_deletes_ended_runs() {
    let retention = json!([
        {"older_than": "1ms"},
        {"older_than": "1ms", "tenant": "acme"},
        {"older_than": "2s", "tenant": "acme", "delete": true},
        {"older_than": "30d", "tenant": "default"},
    ]);
    let fixture = Fixture::new(json!({"retention": retention})).await;
    let _pool_worker =
        crate::tenancy::build_worker(&fixture.create_client("pool")).start().await.unwrap();
    let clients = ["root", "globex", "acme"].map(|key| fixture.create_client(key));
    for client in &clients {
        client.put_agent(mock_model::build_agent_definition(&["gated"])).await.unwrap();
        start_gated_run(client, "open").await;
        start_gated_run(client, "ended").await.0.cancel("").await.unwrap();
    }
    let [retained_tenant, scrubbed_tenant, deleted_tenant] = &clients;
    wait_until("the deletion", async || {
        (list_intact_and_scrubbed_runs(deleted_tenant).await == ["open", ""]).then_some(())
    })
    .await;
    assert_eq!(list_intact_and_scrubbed_runs(scrubbed_tenant).await, ["open", "ended"]);
    assert_eq!(
        read_event_data(&scrubbed_tenant.run("ended"), "aaa.run.erased").await[0]["reason"],
        "retention"
    );
    assert_eq!(list_intact_and_scrubbed_runs(retained_tenant).await, ["ended open", ""]);
    fixture.verify_store().await;
}
