//! Tests forks: at every point of a run, with different settings, and when their original is
//! erased.

use std::{collections::BTreeSet, fs, path::Path};

use futures::TryStreamExt;
use runlog_sdk::{
    Erase, ModelCall, Provider, Run,
    catalog::{Budget, Outcome, Payload},
    model::{Message, ModelReply, Role},
    v1,
};
use runlog_tests::{
    TestEnvironment, mock_model, parse_data, read_event_data, read_event_types, read_log,
    wait_for_events, with_timeout,
};
use serde_json::json;

use crate::portability::{
    Fixture, TOOLS, get_error_reason, parse_json_lines, wait_for_result_text,
};

const RESULT_EVENT_TYPES: [&str; 4] =
    ["aaa.llm.completed", "aaa.llm.failed", "aaa.tool.completed", "aaa.tool.failed"];

/// Watches `run` from `seq` until it ends, and approves each call except those with the argument
/// `deny`.
async fn decide_approvals_until_end(run: &Run, seq: u64) -> Outcome {
    let mut events = run.events(seq);
    while let Some(event) = with_timeout("an event", events.try_next()).await.unwrap() {
        match event.payload().unwrap() {
            Payload::ApprovalRequested(call) if call.arguments.as_str().contains("deny") => {
                run.deny(call.call_id, "no").await.unwrap();
            }
            Payload::ApprovalRequested(call) => run.approve(call.call_id).await.unwrap(),
            _ => {}
        }
    }
    run.result().await.unwrap()
}

/// Checks that a fork at `fork_seq` has the original's outcome, or is rejected at a point that is
/// not forkable.
async fn check_fork(original: &Run, events: &[v1::Event], fork_seq: usize) -> Option<Run> {
    let count_events = |event_type| {
        events[..=fork_seq].iter().filter(|logged_event| logged_event.r#type == event_type).count()
    };
    let location = format!("{} at {fork_seq}, {}", original.id(), events[fork_seq].r#type);
    let fork = match original.fork(fork_seq as u64).await {
        Ok(fork) => fork,
        Err(error) => {
            let is_rejection_allowed = !RESULT_EVENT_TYPES.contains(&&*events[fork_seq].r#type)
                || count_events("aaa.child.started") > count_events("aaa.child.completed");
            assert!(
                is_rejection_allowed && error.reason().as_deref() == Some("NOT_FORKABLE"),
                "{location}: {error}"
            );
            return None;
        }
    };
    assert_eq!(
        decide_approvals_until_end(&fork, fork_seq as u64 + 1).await,
        original.result().await.unwrap(),
        "{location}"
    );
    let fork_events = read_log(&fork).await;
    assert!(
        fork_events
            .iter()
            .zip(&events[..=fork_seq])
            .all(|(fork_event, original_event)| fork_event.r#type == original_event.r#type),
        "{location}"
    );
    let original_ids: BTreeSet<_> = events.iter().map(|event| &event.id).collect();
    assert!(fork_events.iter().all(|event| !original_ids.contains(&event.id)), "{location}");
    Some(fork)
}

#[tokio::test]
async fn a_tool_loop_forked_at_every_seq_ends_the_same_and_repeats_no_call() {
    let environment = TestEnvironment::create();
    environment.write_file(
        "runlog.yaml",
        "guards: [{name: no_secrets, denylist: [secret], action: redact}]",
    );
    let fixture = Fixture::with_environment(environment, |worker| worker).await;
    let turns = json!([
        [["echo", {"n": "secret"}]],
        [["echo", {"n": 2}], ["missing", {}], ["echo", {"n": 3}]],
        [["gated", {"n": 4}], ["gated", {"deny": true}], ["echo", {"n": 5}]],
    ]);
    let budget = Budget { max_steps: Some(11), max_tokens: Some(50_000), ..Budget::default() };
    let original = fixture.build_start("original", turns).budget(budget).await.unwrap();
    decide_approvals_until_end(&original, 0).await;
    let (events, ledger) = (read_log(&original).await, original.state().await.unwrap().ledger);
    let count_tool_starts = |events: &[v1::Event]| {
        events.iter().filter(|event| event.r#type == "aaa.tool.started").count()
    };
    let checks = (0..events.len()).map(|fork_seq| check_fork(&original, &events, fork_seq));
    let (mut fork_count, mut call_count) = (0, count_tool_starts(&events));
    for (fork_seq, fork) in futures::future::join_all(checks).await.into_iter().enumerate() {
        let Some(fork) = fork else { continue };
        let state = fork.state().await.unwrap();
        assert_eq!(
            (&*state.forked_from, state.forked_at_seq, state.ledger),
            ("original", fork_seq as u64, ledger)
        );
        assert_eq!(
            count_tool_starts(&read_log(&fork).await),
            count_tool_starts(&events),
            "at {fork_seq}"
        );
        (fork_count, call_count) =
            (fork_count + 1, call_count + count_tool_starts(&events[fork_seq + 1..]));
    }
    assert_eq!(fixture.get_called_tools().len(), call_count);
    // Not forkable: two points within each decision of three calls, and the end.
    assert_eq!(fork_count, events.len() - 5);
    assert_eq!(get_error_reason(original.fork(events.len() as u64).await), "NOT_FORKABLE");
    fixture.verify_store().await;
}

#[tokio::test]
async fn each_algorithm_has_the_same_outcome_after_a_fork_and_survives_a_migration() {
    let examples_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/algorithms");
    let (environment, config) = (TestEnvironment::create(), examples_directory.join("runlog.yaml"));
    let server =
        environment.start_server_with(|command| _ = command.arg("--config").arg(&config)).await;
    let mut checks = Vec::new();
    for entry in fs::read_dir(&examples_directory).unwrap() {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        let Some(command) = text.lines().find_map(|line| line.strip_prefix("# $ runlog run "))
        else {
            continue;
        };
        let argument = command.split('\'').nth(1).unwrap();
        let input = if command.contains("--input") {
            parse_json_lines(argument).remove(0)
        } else {
            json!({"task": argument})
        };
        let builder = server
            .create_client()
            .start("")
            .id(command.split('.').next().unwrap())
            .input(input)
            .definition(&text);
        checks.push(async {
            let original = builder.await.unwrap();
            decide_approvals_until_end(&original, 0).await;
            let events = read_log(&original).await;
            futures::future::join_all(
                (0..events.len()).map(|fork_seq| check_fork(&original, &events, fork_seq)),
            )
            .await;
        });
    }
    assert!(futures::future::join_all(checks).await.len() > 10);
    environment.verify_store(&server).await;

    let (export, target) = (
        environment.get_stdout(&["export", "--server", &server.url]).await,
        TestEnvironment::with_embedded_store(),
    );
    let import_result = crate::portability::run_import(&target, &export, &[]).await;
    assert!(
        import_result.is_ok && target.get_stdout(&["export"]).await == export,
        "{import_result:?}"
    );
    target.get_stdout(&["verify"]).await;
}

#[tokio::test]
async fn a_run_that_an_earlier_version_stored_forks_even_within_a_streamed_reply() {
    let environment = crate::portability::released::load_format_1();
    let server = environment.start_server().await;
    let original = server.create_client().run("answered");
    let events = read_log(&original).await;
    assert!(events.iter().any(|event| event.r#type == "aaa.llm.delta"));
    for fork_seq in 0..events.len() - 1 {
        assert!(check_fork(&original, &events, fork_seq).await.is_some(), "at {fork_seq}");
    }
    environment.verify_store(&server).await;
}

#[tokio::test]
async fn retention_does_not_erase_an_open_fork() {
    let fixture = Fixture::new().await;
    let original = fixture.build_start("r", json!([[["gated", {}]]])).await.unwrap();
    decide_approvals_until_end(&original, 0).await;
    let fork = original.fork(2).await.unwrap();
    let Fixture { environment, mut server, client, .. } = fixture;
    environment.write_file("runlog.yaml", "retention: [{older_than: 1s}]");
    server.restart().await;
    wait_for_events(&original, "aaa.run.erased", 1).await;
    assert_eq!(fork.state().await.unwrap().status, "running");
    client.run("r").erase(Erase::default()).await.unwrap();
    assert_eq!(read_event_types(&fork).await.last().unwrap(), "run.erased");
}

#[tokio::test]
async fn fork_does_not_repeat_an_unfinished_call_and_requests_an_unused_approval_again() {
    let fixture = Fixture::new().await;
    let open_run = fixture.build_start("open", json!([[["repeatable", {}]]])).await.unwrap();
    wait_for_events(&open_run, "aaa.tool.started", 1).await;
    assert!(
        mock_model::get_tool_results(&open_run.fork(4).await.unwrap()).await[0]
            .starts_with("OutcomeUnknown")
    );

    let approved_run = fixture.build_start("granted", json!([[["gated", {}]]])).await.unwrap();
    decide_approvals_until_end(&approved_run, 0).await;
    let fork = approved_run.fork(5).await.unwrap();
    assert_eq!(
        read_event_types(&fork).await[4..],
        ["approval.requested", "approval.granted", "approval.requested"]
    );
    assert_eq!(fixture.get_called_tools(), ["repeatable", "gated"]);
    // The copied approval does not answer the fork's request, even after the fork has ended.
    let request = read_event_data(&fork, "aaa.approval.requested").await.remove(1);
    fork.cancel("").await.unwrap();
    let result = fork.approve(request["call_id"].as_str().unwrap()).await;
    assert_eq!(get_error_reason(result), "NOT_PENDING");

    fixture.build_start("child", json!([[["hang", {}]]])).parent("open").await.unwrap();
    let error_message = open_run.fork(5).await.unwrap_err().to_string();
    assert!(error_message.contains(r#"its child "child" is open"#), "{error_message}");
    fixture.verify_store().await;
}

#[tokio::test]
async fn fork_continues_with_another_model_definition_or_budget() {
    let reporting_provider = Provider::new("teller", |call: ModelCall| async move {
        let mut reply = ModelReply::default();
        let request_summary = format!(
            "{} {} {}",
            call.model,
            call.messages[0].role == Role::System,
            call.messages.len()
        );
        reply.response.message = Message::new(Role::Assistant, request_summary);
        Ok(reply)
    });
    let fixture = Fixture::with_environment(TestEnvironment::create(), |worker| {
        worker.provider(reporting_provider)
    })
    .await;
    let original = fixture
        .build_start("r", json!([[["echo", {}]], [["echo", {}]]]))
        .user("ann")
        .await
        .unwrap();
    wait_for_result_text(&original).await;
    let agent_with_system_prompt =
        json!({"name": "new", "model": "teller/two", "system": "Be brief.", "tools": TOOLS});
    fixture.environment.write_file("new.yaml", agent_with_system_prompt.to_string());
    // At a result, and at the request after it.
    for fork_seq in ["5", "6"] {
        let run_fork_command = async |flags: &[&str]| {
            fixture
                .environment
                .get_stdout(&[&["fork", "r", "--at", fork_seq], flags].concat())
                .await
        };
        assert_eq!(run_fork_command(&["--model", "teller/one"]).await, "one false 3\n");
        assert_eq!(run_fork_command(&["--agent", "new.yaml"]).await, "two true 4\n");
    }
    let low_budget_fork =
        original.fork(5).id("tight").budget(Budget { max_steps: Some(3), ..Budget::default() });
    let low_budget_fork = low_budget_fork.await.unwrap();
    assert_eq!(wait_for_result_text(&low_budget_fork).await, "budget_exceeded");
    assert_eq!(read_event_data(&low_budget_fork, "aaa.llm.completed").await.len(), 2);
    assert_eq!(
        parse_data(&read_log(&low_budget_fork).await[0])["forked_from"],
        json!({"run_id": "r", "seq": 5})
    );
    assert_eq!(low_budget_fork.state().await.unwrap().user, "ann");

    let log_length = read_log(&low_budget_fork).await.len();
    assert_eq!(read_log(&original.fork(5).id("tight").await.unwrap()).await.len(), log_length);
    let build_repeat = || original.fork(5).id("tight");
    let build_budget = |max_steps| Budget { max_steps: Some(max_steps), ..Budget::default() };
    build_repeat().budget(build_budget(3)).model(mock_model::MODEL).await.unwrap();
    for changed_fork in [
        original.fork(2).id("tight"),
        build_repeat().budget(build_budget(4)),
        build_repeat().model("pseudo/other"),
        build_repeat().agent("other"),
        build_repeat().definition(json!({"name": "other", "model": mock_model::MODEL}).to_string()),
    ] {
        assert_eq!(get_error_reason(changed_fork.await), "RUN_EXISTS");
    }
    let single_turn_agent =
        json!({"name": "new", "model": mock_model::MODEL, "max_turns": 1}).to_string();
    let error_message =
        original.fork(5).definition(single_turn_agent).await.unwrap_err().to_string();
    assert!(
        error_message.contains("decides otherwise than the log on the event at seq 2"),
        "{error_message}"
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn fork_of_a_turn_has_the_history_and_does_not_modify_the_session() {
    let environment = crate::portability::released::load_format_1();
    let original_events = environment.get_stdout(&["events", "talk"]).await;
    assert_eq!(
        environment.get_stdout(&["fork", "talk:t1", "--at", "0", "--id", "f"]).await,
        "got two\n"
    );
    let request =
        parse_json_lines(&environment.get_stdout(&["events", "f", "--json"]).await).remove(1);
    assert_eq!(request["data"]["request"]["history"]["messages"], 2);
    assert_eq!(environment.get_stdout(&["events", "talk"]).await, original_events);
    assert_eq!(
        environment.run_command(&["fork", "talk", "--at", "0"]).await.status.code(),
        Some(1)
    );
    environment.get_stdout(&["erase", "talk", "--force"]).await;
    assert!(environment.get_stdout(&["events", "f"]).await.contains("aaa.run.erased"));
}

#[tokio::test]
async fn erasing_the_original_erases_its_forks_even_after_a_migration() {
    let (source, fixture) = (
        Fixture::with_environment(TestEnvironment::with_embedded_store(), |worker| worker).await,
        Fixture::new().await,
    );
    let original = source
        .build_start("r", json!([[["echo", {"is": "private"}]], [["gated", {}]]]))
        .await
        .unwrap();
    decide_approvals_until_end(&original, 0).await;
    let fork = original.fork(5).id("fork").await.unwrap();
    decide_approvals_until_end(&fork, 0).await;
    wait_for_events(&fork.fork(5).id("open").await.unwrap(), "aaa.approval.requested", 1).await;
    wait_for_result_text(&original.fork(11).id("alone").await.unwrap()).await;
    source.client.run("alone").erase(Erase { delete: true, ..Erase::default() }).await.unwrap();
    assert!(fixture.import_text(&source.export_store().await, &[]).await.is_ok);

    for fixture in [source, fixture] {
        let original = fixture.client.run("r");
        assert_eq!(original.erase(Erase::default()).await.unwrap().runs, 3);
        assert!(!fixture.export_store().await.contains("private"));
        assert_eq!(get_error_reason(original.fork(0).await), "NOT_FORKABLE");
        fixture.verify_store().await;
        original.erase(Erase { delete: true, ..Erase::default() }).await.unwrap();
        let remaining_types = parse_json_lines(&fixture.export_store().await)
            .into_iter()
            .map(|line| line["type"].clone());
        // The tenant's total spend outlives its runs.
        let expected_types = ["runlog.export.begin", "runlog.usage", "runlog.export.end"];
        assert_eq!(Vec::from_iter(remaining_types), expected_types);
    }
}
