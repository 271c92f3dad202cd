//! Tests the console in headless Chromium, driven by the scripts in `tests/browser`.

use std::path::Path;

use runlog_tests::{
    fdb,
    process::{find_in_path, get_program_path},
    report_skip,
};
use tokio::process::Command;

/// Builds the `node` command. Reports `test_name` as skipped and returns `None` if the browser
/// tooling is unavailable.
fn build_node_command(test_name: &str) -> Option<Command> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("browser");
    let skip_reason = match [find_in_path("chromium"), find_in_path("node")] {
        [None, _] => "chromium is not on PATH",
        [_, None] => "node is not on PATH",
        _ if !directory.join("node_modules").exists() => {
            "`npm ci` has not been run in tests/browser"
        }
        [Some(chromium), Some(node)] => {
            let mut node = Command::new(node);
            node.env("CHROMIUM", chromium).env("RUNLOG", get_program_path("runlog_under_test"));
            node.current_dir(directory).kill_on_drop(true);
            return Some(node);
        }
    };
    report_skip(test_name, skip_reason);
    None
}

#[tokio::test]
async fn the_console_works_in_a_browser() {
    let Some(mut node) = build_node_command("the console in a browser") else { return };
    match fdb::get_cluster_file() {
        Some(cluster_file) => _ = node.env("TEST_CLUSTER_FILE", cluster_file),
        None => runlog_tests::print_skip("the console on a cluster", "FoundationDB is unavailable"),
    }
    let output = node.args(["--test-reporter=spec", "console.test.js"]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[tokio::test]
async fn the_chat_example_works_in_a_browser() {
    const TEST_NAME: &str = "the chat example in a browser";
    let Some(mut node) = build_node_command(TEST_NAME) else { return };
    if !Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/chat/node_modules").exists() {
        report_skip(TEST_NAME, "`npm ci` has not been run in examples/chat");
        return;
    }
    let output = node.args(["--test-reporter=spec", "chat.test.js"]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
