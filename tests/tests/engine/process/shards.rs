//! All commands of a run tree use one commit shard, which keeps the id of its last commit.

use std::{collections::BTreeSet, time::Duration};

use runlog_tests::wait_for_events;
use serde_json::json;

use super::{Fixture, IDLE_AGENT, SHARD_PREFIX, contains_text, read_rows};

#[tokio::test(flavor = "multi_thread")]
async fn s15_every_command_of_a_tree_commits_in_the_shard_of_its_root() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    let start_run = |id: &str| node.client().start("").definition(IDLE_AGENT).id(id);
    start_run("tree").await.unwrap();
    for index in 0..4 {
        let child = start_run(&format!("tree.{index}")).parent("tree").await.unwrap();
        start_run(&format!("tree.{index}.leaf")).parent(child.id()).await.unwrap();
        child.signal("acme.note", json!({})).await.unwrap();
        child.set_timer("soon", Duration::from_millis(1)).await.unwrap();
        wait_for_events(&child, "aaa.timer.fired", 1).await;
        child.cancel("done").await.unwrap();
    }
    let commits = fixture.instrumentation.commits.lock().unwrap();
    let tree_commits =
        commits.iter().filter(|keys| keys.iter().any(|key| contains_text(key, "tree")));
    let shard_keys: BTreeSet<_> =
        tree_commits.flatten().filter(|key| key.starts_with(SHARD_PREFIX)).collect();
    assert_eq!(shard_keys.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn starting_server_keeps_the_commit_ids_of_a_running_one() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    node.client().start("").definition(IDLE_AGENT).await.unwrap();
    let _other_node = fixture.start_node().await;
    let rows = read_rows(&*fixture.store).await;
    assert_eq!(rows.iter().filter(|(key, _)| key.starts_with(SHARD_PREFIX)).count(), 1);
}
