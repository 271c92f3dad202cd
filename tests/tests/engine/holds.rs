//! After an at-most-once call fails, calls that could repeat its effect require approval.

use futures::TryStreamExt;
use runlog_sdk::{
    Client, Erase, Failure, Group, Json, ModelCall, Provider, Run, Session, Tool, Worker,
    algorithm::Context,
    model::{Message, ModelReply, ModelResponse, Role, ToolCall},
    v1,
};
use runlog_tests::{
    mock_model, process::read_lines, read_event_data, wait_for_events, wait_until, with_timeout,
};
use serde_json::{Value, json};

use crate::engine::{CallLog, Fixture, build_declaration, get_error_reason, wait_for_outcome_kind};

/// Builds a tool that records its effect, and then returns the result that its argument `end`
/// selects.
fn build_refund_tool(calls: CallLog) -> Tool {
    Tool::raw(build_declaration("refund"), move |arguments: Json, _| {
        calls.lock().unwrap().push("refund".into());
        async move {
            match arguments.decode::<Value>()?["end"].as_str() {
                Some("lost") => Err(Failure::abandoned("the connection broke")),
                Some("error") => Err(Failure::new("Declined", "no")),
                Some("no_effect") => Err(Failure::new("Declined", "no").no_effect()),
                Some("invalid") => Err(Failure::new("InvalidResult", "too large")),
                Some("hang") => std::future::pending().await,
                _ => Ok(arguments),
            }
        }
    })
}

/// Builds a provider with which a planner plans one step, and a supervisor delegates once per turn.
fn build_delegating_provider() -> Provider {
    Provider::new("delegator", |call: ModelCall| async move {
        let has_tool_result =
            call.messages.last().is_some_and(|last_message| last_message.role == Role::Tool);
        let plan = json!({"steps": [{"id": "a", "description": "pay", "depends_on": []}]});
        let mut message = Message::new(Role::Assistant, plan.to_string());
        if !call.request.tools.is_empty() && !has_tool_result {
            message.tool_calls.push(ToolCall::new("delegate_payer", json!({"task": "pay"})));
        }
        let response = ModelResponse { message, ..Default::default() };
        Ok(ModelReply { response, ..Default::default() })
    })
}

async fn create_fixture(configure_worker: impl FnOnce(Worker) -> Worker) -> Fixture {
    let calls = CallLog::default();
    let add_refund =
        |worker: Worker| configure_worker(worker.tool(build_refund_tool(calls.clone())));
    let fixture = Fixture::with_config("", add_refund).await;
    Fixture { calls, ..fixture }
}

fn build_refund_call(result_kind: &str) -> Value {
    json!(["refund", {"end": result_kind}])
}

async fn start_run(fixture: &Fixture, turns: Value) -> Run {
    mock_model::start_run(&fixture.client, &["refund", "echo"], turns).await
}

async fn create_session(fixture: &Fixture) -> Session {
    let definition = mock_model::build_agent_definition(&["refund", "echo"]);
    let settings = v1::CreateSessionRequest { definition, ..Default::default() };
    fixture.client.create_session(settings).await.unwrap()
}

async fn send_turns(session: &Session, turns: Value) -> Run {
    session.send(turns.to_string()).await.unwrap().run
}

async fn list_approvals(client: &Client) -> Vec<v1::Approval> {
    client.approvals().try_collect().await.unwrap()
}

async fn wait_for_approvals(client: &Client, count: usize) -> Vec<v1::Approval> {
    let check_approvals =
        async || Some(list_approvals(client).await).filter(|approvals| approvals.len() == count);
    wait_until("the requests for approval", check_approvals).await
}

async fn list_unresolved_calls(client: &Client) -> Vec<v1::UnresolvedCall> {
    client.unresolved_calls().try_collect().await.unwrap()
}

#[tokio::test]
async fn e1_later_turn_requires_approval_after_an_unknown_outcome() {
    let mut fixture = create_fixture(|worker| worker).await;
    let session = create_session(&fixture).await;
    let first_run = send_turns(&session, json!([[build_refund_call("lost")]])).await;
    let tool_results = mock_model::get_tool_results(&first_run).await.remove(0);
    assert!(
        tool_results.starts_with("OutcomeUnknown")
            && tool_results.contains("will wait for a person"),
        "{tool_results}"
    );
    fixture.server.restart().await;

    let second_run = send_turns(&session, json!([[build_refund_call("ok")]])).await;
    let approval = wait_for_approvals(&fixture.client, 1).await.remove(0);
    assert!(approval.reason.contains(first_run.id()), "{}", approval.reason);
    second_run.deny(approval.call_id, "no").await.unwrap();
    assert!(
        mock_model::get_tool_results(&second_run).await[0]
            .contains("needed approval because an earlier call")
    );
    assert_eq!(fixture.get_calls().len(), 1);

    let third_run =
        send_turns(&session, json!([[build_refund_call("ok")], [build_refund_call("again")]]))
            .await;
    third_run.approve(&wait_for_approvals(&fixture.client, 1).await[0].call_id).await.unwrap();
    assert_eq!(mock_model::get_tool_results(&third_run).await, [r#"{"end":"again"}"#]);
    assert_eq!(fixture.get_calls().len(), 3);
    fixture.verify_store().await;
}

#[tokio::test]
async fn e1_hold_applies_in_every_algorithm_that_starts_children() {
    let start_child = |cx: Context, _: Json| async move {
        Ok::<_, Failure>(cx.child::<Json>("payer", json!({})).await.is_ok())
    };
    let fixture = create_fixture(|worker| {
        worker.provider(build_delegating_provider()).group(Group::durable("coded", start_child))
    })
    .await;
    let payer = json!({"name": "payer", "algorithm": "workflow",
                       "nodes": [{"id": "pay", "tool": "refund", "args": {"end": "lost"}}]});
    fixture.client.put_agent(payer.to_string()).await.unwrap();
    let child = json!({"agent": "payer", "description": "Pays."});
    let agents = [
        json!({"algorithm": "router", "classifier": "'payer'", "routes": {"payer": child}}),
        json!({"algorithm": "supervisor", "workers": {"payer": child}}),
        json!({"algorithm": "plan_and_execute", "executor": "payer", "max_replans": 0}),
        json!({"algorithm": "workflow", "nodes": [{"id": "a", "agent": "payer"}]}),
        json!({"algorithm": "workflow", "nodes": [{"id": "a", "over": "[1]", "agent": "payer", "input": "pay"}]}),
        json!({"algorithm": "fsm", "initial": "a", "terminal": ["b"], "on_enter": {"a": {"agent": "payer"}},
               "transitions": {"a": {"aaa.child.completed": "b"}}}),
        json!({"name": "coded", "algorithm": "external", "agents": ["payer"]}),
    ];
    for (index, mut agent) in agents.into_iter().enumerate() {
        agent.as_object_mut().unwrap().entry("name").or_insert("parent".into());
        agent["model"] = "delegator/m".into();
        let settings =
            v1::CreateSessionRequest { definition: agent.to_string(), ..Default::default() };
        let session = fixture.client.create_session(settings).await.unwrap();
        with_timeout("the first turn", session.send("pay").await.unwrap().reply()).await.unwrap();
        assert_eq!(fixture.get_calls().len(), index + 1, "{agent}");
        session.send("try again").await.unwrap();
        assert_eq!(wait_for_approvals(&fixture.client, 1).await[0].name, "refund", "{agent}");
        let unresolved_calls: Vec<_> =
            session.run().unresolved_calls().try_collect().await.unwrap();
        assert_eq!((unresolved_calls.len(), fixture.get_calls().len()), (1, index + 1), "{agent}");
        session.close().await.unwrap();
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn e1_a_replan_does_not_repeat_an_unknown_outcome() {
    let fixture = create_fixture(|worker| worker.provider(build_delegating_provider())).await;
    let executor = json!({"algorithm": "workflow",
                          "nodes": [{"id": "pay", "tool": "refund", "args": {"end": "lost"}}]});
    let agent = json!({"name": "planner", "algorithm": "plan_and_execute",
                       "model": "delegator/m", "executor": executor});
    let run = fixture.client.start("").definition(agent.to_string()).task("pay").await.unwrap();
    wait_for_approvals(&fixture.client, 1).await;
    assert_eq!(
        (read_event_data(&run, "aaa.plan.revised").await.len(), fixture.get_calls().len()),
        (1, 1)
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn e1_a_fork_inherits_the_holds_of_its_original_tree() {
    let fixture = create_fixture(|worker| worker).await;
    let session = create_session(&fixture).await;
    let first_run = send_turns(&session, json!([[build_refund_call("lost")]])).await;
    wait_for_outcome_kind(&first_run).await;
    let second_run = send_turns(&session, json!([[build_refund_call("ok")]])).await;
    wait_for_approvals(&fixture.client, 1).await;
    second_run.cancel("").await.unwrap();
    let standalone_run =
        start_run(&fixture, json!([[build_refund_call("lost")], [build_refund_call("ok")]])).await;
    let approval_seq = wait_for_approvals(&fixture.client, 1).await[0].seq;
    standalone_run.cancel("").await.unwrap();

    // The cases: a call of another turn, a call after the fork point, and a call in the copied
    // events.
    for (original_run, at_seq) in [
        (&second_run, 0),
        (&first_run, 0),
        (&standalone_run, 0),
        (&standalone_run, approval_seq - 2),
    ] {
        let fork = original_run.fork(at_seq).await.unwrap();
        assert_eq!(wait_for_approvals(&fixture.client, 1).await[0].run_id, fork.id());
        fork.cancel("").await.unwrap();
    }
    assert_eq!(fixture.get_calls().len(), 2);
    let fork = second_run.fork(0).await.unwrap();
    fork.approve(&wait_for_approvals(&fixture.client, 1).await[0].call_id).await.unwrap();
    assert_eq!(mock_model::get_tool_results(&fork).await, [r#"{"end":"ok"}"#]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_call_that_a_cancel_interrupts_has_an_unknown_outcome() {
    let fixture = create_fixture(|worker| worker).await;
    let session = create_session(&fixture).await;
    let first_run = send_turns(&session, json!([[build_refund_call("hang")]])).await;
    let start_data = wait_for_events(&first_run, "aaa.tool.started", 1).await.remove(0);
    session.interrupt().await.unwrap();
    send_turns(&session, json!([[build_refund_call("ok")]])).await;
    wait_for_approvals(&fixture.client, 1).await;
    let call = list_unresolved_calls(&fixture.client).await.remove(0);
    assert_eq!((&*call.run_id, &*call.arguments), (first_run.id(), r#"{"end":"hang"}"#));
    assert_eq!(start_data["idempotency_key"], call.idempotency_key);
    fixture.verify_store().await;
}

#[tokio::test]
async fn e4_a_reported_error_holds_only_an_immediate_repeat() {
    let fixture = create_fixture(|worker| worker).await;
    let (failing_call, echo_call) =
        (json!(["refund", {"end": "error", "sum": 1}]), json!(["echo", {}]));
    for turns in [
        json!([[failing_call], [echo_call], [failing_call]]),
        json!([[failing_call], [["refund", {"end": "error", "sum": 2}]]]),
        json!([[build_refund_call("no_effect")], [build_refund_call("no_effect")]]),
    ] {
        assert!(
            mock_model::get_tool_results(&start_run(&fixture, turns).await).await[0]
                .starts_with("Declined")
        );
    }
    assert_eq!(fixture.get_calls().len(), 6);
    let reordered_call = json!(["refund", {"sum": 1.0, "end": "error"}]);
    let session = create_session(&fixture).await;
    wait_for_outcome_kind(&send_turns(&session, json!([[failing_call]])).await).await;
    send_turns(&session, json!([[reordered_call]])).await;
    start_run(&fixture, json!([[failing_call], [build_refund_call("no_effect")], [failing_call]]))
        .await;
    let approvals = wait_for_approvals(&fixture.client, 2).await;
    assert!(approvals.iter().all(|approval| approval.reason.contains("same arguments")));
    assert_eq!(
        (fixture.get_calls().len(), list_unresolved_calls(&fixture.client).await.len()),
        (9, 0)
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn invalid_result_is_an_unknown_outcome() {
    let fixture = create_fixture(|worker| worker).await;
    let run =
        start_run(&fixture, json!([[build_refund_call("invalid")], [build_refund_call("ok")]]))
            .await;
    wait_for_approvals(&fixture.client, 1).await;
    assert_eq!(
        read_event_data(&run, "aaa.tool.failed").await[0]["error"]["type"],
        "OutcomeUnknown"
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn e2_e4_command_exit_status_determines_which_calls_are_held() {
    let script = "read -r arguments; echo >> effects-$RUNLOG_RUN_ID; eval \"$RUNLOG_USER\"";
    let config = json!({"tools": {"refund": {"command": ["sh", "-c", script]}}});
    let fixture = Fixture::with_config(&config.to_string(), |worker| worker).await;
    let cases = [
        ("sh -c 'kill -9 $$'; exit $?", "OutcomeUnknown", 1),
        ("exit 124", "OutcomeUnknown", 1),
        ("exit 28", "CommandFailed", 1),
        ("exit 75", "CommandFailed", 3),
    ];
    for (exit_command, error_type, effect_count) in cases {
        let turns = json!(vec![[build_refund_call("any")]; 3]).to_string();
        let builder =
            fixture.client.start("").definition(mock_model::build_agent_definition(&["refund"]));
        let run = builder.user(exit_command).task(turns).await.unwrap();
        match effect_count {
            1 => drop(wait_for_events(&run, "aaa.approval.requested", 1).await),
            _ => drop(wait_for_outcome_kind(&run).await),
        }
        assert_eq!(read_event_data(&run, "aaa.tool.failed").await[0]["error"]["type"], error_type);
        let effects_path = fixture.environment.resolve_path(&format!("effects-{}", run.id()));
        assert_eq!(read_lines(&effects_path).len(), effect_count, "{exit_command}");
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_map_item_holds_another_item_only_if_their_arguments_are_equal() {
    let fixture = create_fixture(|worker| worker).await;
    let pay_node = json!({"id": "pay", "tool": "refund", "args": {"end": "${input.end}"}});
    let tool_map = json!({"tool": "refund", "args": "${item}"});
    let agent_map =
        json!({"agent": {"algorithm": "workflow", "nodes": [pay_node]}, "input": "${item}"});
    for (index, mut map) in [tool_map, agent_map].into_iter().enumerate() {
        let settings = json!({"id": "items", "over": "input.items", "max_parallel": 1, "on_error": "continue"});
        map.as_object_mut().unwrap().extend(settings.as_object().cloned().unwrap());
        let final_node =
            json!({"id": "after", "after": ["items"], "tool": "refund", "args": {"end": "last"}});
        let agent = json!({"name": "batch", "algorithm": "workflow", "nodes": [map, final_node]});
        let items = json!({"items": [{"end": "lost"}, {"end": "ok"}, {"end": "lost"}]});
        let run =
            fixture.client.start("").definition(agent.to_string()).input(items).await.unwrap();
        let approval = wait_for_approvals(&fixture.client, 1).await.remove(0);
        assert_eq!(
            (&*approval.arguments, fixture.get_calls().len()),
            (r#"{"end":"lost"}"#, 2 * index + 2)
        );
        fixture.client.run(approval.run_id).deny(approval.call_id, "").await.unwrap();
        // A node outside the map is not an independent item.
        wait_for_events(&run, "aaa.approval.requested", 2 - index).await;
        assert_eq!(list_approvals(&fixture.client).await[0].arguments, r#"{"end":"last"}"#);
        run.cancel("").await.unwrap();
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn resolving_a_call_decides_held_calls_and_notifies_the_model() {
    let fixture = create_fixture(|worker| worker).await;
    let turns = json!([
        [build_refund_call("lost")],
        [build_refund_call("lost"), build_refund_call("other")]
    ]);
    let run = start_run(&fixture, turns.clone()).await;
    wait_for_approvals(&fixture.client, 2).await;
    let call_id = list_unresolved_calls(&fixture.client).await.remove(0).call_id;
    for _ in 0..2 {
        run.resolve_with_result(&call_id, json!({"refund": "re_7"})).await.unwrap();
    }
    assert_eq!(get_error_reason(run.resolve_with_no_effect(&call_id).await), "NOT_PENDING");
    assert_eq!(get_error_reason(run.resolve_with_no_effect("call_unknown").await), "NOT_PENDING");
    let tool_results = mock_model::get_tool_results(&run).await;
    assert!(
        tool_results[0].starts_with("ApprovalDenied") && tool_results[1] == r#"{"end":"other"}"#,
        "{tool_results:?}"
    );
    let last_request = read_event_data(&run, "aaa.llm.requested").await.pop().unwrap().to_string();
    assert!(last_request.contains("it took effect") && last_request.contains("re_7"));
    assert_eq!(
        (fixture.get_calls().len(), list_unresolved_calls(&fixture.client).await.len()),
        (2, 0)
    );

    let run =
        start_run(&fixture, json!([[build_refund_call("lost")], [build_refund_call("lost")]]))
            .await;
    wait_for_approvals(&fixture.client, 1).await;
    run.resolve_with_no_effect(&list_unresolved_calls(&fixture.client).await[0].call_id)
        .await
        .unwrap();
    wait_for_outcome_kind(&run).await;
    assert_eq!(fixture.get_calls().len(), 4);
    fixture.verify_store().await;
}

#[tokio::test]
async fn the_command_line_resolves_a_call_of_an_ended_turn() {
    let fixture = create_fixture(|worker| worker).await;
    let session = create_session(&fixture).await;
    let first_run = send_turns(&session, json!([[build_refund_call("lost")]])).await;
    wait_for_outcome_kind(&first_run).await;
    let run_command = async |arguments: &[&str]| {
        fixture
            .environment
            .get_stdout(&[arguments, &["--server", &fixture.server.url]].concat())
            .await
    };
    let row: Value =
        serde_json::from_str(&run_command(&["unresolved", session.id(), "--json"]).await).unwrap();
    let keys = Vec::from_iter(row.as_object().unwrap().keys());
    assert_eq!(keys, ["run_id", "call_id", "name", "arguments", "idempotency_key"]);
    assert_eq!(
        (&row["run_id"], &row["arguments"]),
        (&json!(first_run.id()), &json!({"end": "lost"}))
    );
    run_command(&["resolve", first_run.id(), row["call_id"].as_str().unwrap(), "--no-effect"])
        .await;
    assert_eq!(run_command(&["unresolved"]).await, "");
    let second_run = send_turns(&session, json!([[build_refund_call("ok")]])).await;
    assert_eq!(mock_model::get_tool_results(&second_run).await, [r#"{"end":"ok"}"#]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn erasing_a_turn_unlists_its_call_and_keeps_the_hold() {
    let fixture = create_fixture(|worker| worker).await;
    let session = create_session(&fixture).await;
    let first_run = send_turns(&session, json!([[build_refund_call("lost")]])).await;
    wait_for_outcome_kind(&first_run).await;
    first_run.erase(Erase { delete: true, ..Erase::default() }).await.unwrap();
    assert!(list_unresolved_calls(&fixture.client).await.is_empty());
    send_turns(&session, json!([[build_refund_call("ok")]])).await;
    wait_for_approvals(&fixture.client, 1).await;
    fixture.verify_store().await;
}
