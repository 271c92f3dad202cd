//! A child's start and end commit together with its parent's record of them.

use runlog_common::error::ErrorReason;

use super::harness::{Harness, ROOT_ID, build_run_key};
use crate::{Command, StartCommand};

const PARENT: &str = "{algorithm: workflow, nodes: [{id: a, agent: {name: child}}]}";

#[test]
fn child_ledger_is_added_to_its_parent() {
    let mut harness = Harness::new();
    harness
        .start_run(PARENT)
        .assert_events("run.started child.started [child] run.started llm.requested");
    harness.reply_with_text("Done.").assert_events(
        "child.completed/success run.completed/success [child] llm.completed run.completed/success",
    );
    assert_eq!(harness.get_root().record.ledger.tokens, 15);
}

#[test]
fn cancel_reaches_every_descendant() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: workflow
        nodes:
          - id: a
            agent: {name: child, algorithm: workflow, nodes: [{id: b, agent: {name: grandchild}}]}";
    harness.start_run(agent).assert_ok();
    harness.cancel_run(ROOT_ID).assert_events(
        "run.cancel run.completed/cancelled child.completed/cancelled
         [child] run.cancel run.completed/cancelled child.completed/cancelled
         [grandchild] run.cancel run.completed/cancelled",
    );
    assert!(harness.tasks.is_empty());
}

#[test]
fn cancelled_child_fails_its_workflow() {
    let mut harness = Harness::new();
    harness.start_run(PARENT).assert_ok();
    let child_id = harness.runs[1].key.id.clone();
    harness.cancel_run(&child_id).assert_events(
        "child.completed/cancelled run.completed/failed [child] run.cancel run.completed/cancelled",
    );
}

#[test]
fn client_can_start_a_child_only_while_the_parent_is_open() {
    let start_child = |harness: &mut Harness, id| {
        let (run, parent) = (build_run_key(id), Some(ROOT_ID.into()));
        let start = StartCommand { run, parent, ..harness.build_start("name: adopted") };
        harness.apply(Command::Start(start.into()))
    };
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    start_child(&mut harness, "first")
        .assert_events("child.started [adopted] run.started llm.requested");
    harness.reply_with_text("Done.").assert_events(
        "llm.completed run.completed/success child.completed/cancelled
         [adopted] run.cancel run.completed/cancelled",
    );
    start_child(&mut harness, "second").assert_rejected(ErrorReason::RunEnded);
}
