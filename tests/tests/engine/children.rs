//! Run trees.

use runlog_sdk::{Run, catalog::OutcomeKind};
use runlog_tests::{
    mock_model, process, read_event_data, read_event_types, wait_for_events, wait_until,
};
use serde_json::json;

use crate::engine::{Fixture, get_error_reason, wait_for_outcome_kind};

#[tokio::test]
async fn parent_records_its_child_and_includes_its_usage() {
    let fixture = Fixture::new().await;
    let parent = fixture.build_hanging_run().user("ann").meta(json!({"team": "a"})).await.unwrap();
    let start_child = || {
        fixture
            .client
            .start("")
            .definition(mock_model::build_agent_definition(&[]))
            .task("[]")
            .id("child")
            .parent(parent.id())
            .tag("t")
    };
    let child = start_child().await.unwrap();
    start_child().await.unwrap();
    let completion = wait_for_events(&parent, "aaa.child.completed", 1).await.remove(0);
    assert_eq!(
        read_event_data(&parent, "aaa.child.started").await,
        [json!({"child_run_id": "child", "tag": "t"})]
    );
    assert_eq!(completion["outcome"]["kind"], "success");
    assert_eq!(completion["ledger"], json!({"steps": 1, "tokens": 15, "cost": 0.0}));
    wait_for_events(&parent, "aaa.tool.started", 1).await;
    assert_eq!(parent.state().await.unwrap().ledger.unwrap().tokens, 30);
    let state = child.state().await.unwrap();
    assert_eq!((&*state.user, &*state.meta), ("ann", r#"{"team":"a","user":"ann"}"#));
    parent.cancel("").await.unwrap();
    assert_eq!(
        get_error_reason(fixture.build_hanging_run().parent(parent.id()).await),
        "RUN_ENDED"
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn r10_cancel_kills_a_grandchilds_processes_and_survives_a_restart() {
    let config = "tools: {spawn: {command: [sh, -c, 'sleep 600 & echo $! >> pids; wait'], delivery: at_least_once}}";
    let mut fixture = Fixture::with_config(config, |worker| worker).await;
    let parent = fixture.build_hanging_run().await.unwrap();
    let child = fixture.build_hanging_run().parent(parent.id()).await.unwrap();
    let turns = json!([[["spawn", {}]], [["echo", {}]]]).to_string();
    let grandchild = fixture
        .client
        .start("")
        .definition(mock_model::build_agent_definition(&["spawn", "echo"]))
        .task(turns);
    let grandchild = grandchild.parent(child.id()).await.unwrap();
    let pid_file = fixture.environment.resolve_path("pids");
    let pid =
        wait_until("the command to start", async || process::read_lines(&pid_file).pop()).await;
    parent.cancel("stop").await.unwrap();
    wait_until("the command's child process to exit", async || {
        (!process::is_running(&pid)).then_some(())
    })
    .await;
    fixture.server.restart().await;
    for run in [&parent, &child, &grandchild] {
        assert_eq!(wait_for_outcome_kind(run).await, OutcomeKind::Cancelled);
        assert_eq!(
            read_event_types(run).await.iter().filter(|kind| *kind == "run.completed").count(),
            1
        );
    }
    assert_eq!(
        read_event_data(&parent, "aaa.child.completed").await[0]["outcome"]["kind"],
        "cancelled"
    );
    assert_eq!((process::read_lines(&pid_file).len(), fixture.get_calls().len()), (1, 0));
    fixture.verify_store().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_tree_is_cancelled_over_several_steps_and_a_restart() {
    let mut fixture = Fixture::new().await;
    let parent = fixture.start_idle_run().await;
    let starts = (0..600).map(|_| fixture.build_hanging_run().parent(parent.id()).into_future());
    let children: Vec<Run> = futures::future::try_join_all(starts).await.unwrap();
    parent.cancel("").await.unwrap();
    fixture.server.restart().await;
    wait_for_events(&parent, "aaa.child.completed", 600).await;
    for child in &children {
        assert_eq!(wait_for_outcome_kind(child).await, OutcomeKind::Cancelled);
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn tree_depth_is_limited() {
    let fixture = Fixture::new().await;
    let root = fixture.build_hanging_run().await.unwrap();
    let mut deepest_run = fixture.client.run(root.id());
    for _ in 0..16 {
        deepest_run = fixture.build_hanging_run().parent(deepest_run.id()).await.unwrap();
    }
    assert_eq!(
        get_error_reason(fixture.build_hanging_run().parent(deepest_run.id()).await),
        "LIMIT_REACHED"
    );
    root.cancel("").await.unwrap();
    assert_eq!(wait_for_outcome_kind(&deepest_run).await, OutcomeKind::Cancelled);
    fixture.verify_store().await;
}
