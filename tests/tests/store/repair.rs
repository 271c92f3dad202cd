//! Tests the CLI on a damaged data directory.

use std::{collections::BTreeMap, fs, path::Path};

use rand::{SeedableRng, rngs::StdRng, seq::IteratorRandom};
use runlog_common::kv::KeyRange;
use runlog_tests::{TestEnvironment, mock_model, wait_for_events};
use serde_json::{Value, json};

use super::{
    corruption::{apply_fault, read_released_image},
    image::{DirectoryImage, SECTOR_BYTES, find_commit_ends},
    scan_range,
};

const JOURNAL_FILE: &str = "store/0.jnl";
/// Sets the number of trials in `repair_saves_only_original_events_and_reports_any_loss`.
const TRIAL_COUNT_VARIABLE: &str = "RUNLOG_REPAIR_TRIALS";

/// The events of each run, without the extension attributes.
type Logs = BTreeMap<String, Vec<[Value; 3]>>;

async fn export_logs(environment: &TestEnvironment, directory: &str) -> Logs {
    let mut logs = Logs::new();
    for line in environment.get_stdout(&["export", "--data", directory]).await.lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        if let Some(run_id) = event["runid"].as_str() {
            let fields = ["id", "type", "data"].map(|field| event[field].clone());
            logs.entry(run_id.into()).or_default().push(fields);
        }
    }
    logs
}

/// Runs `count` refunds to their end, one after another, and kills the server.
async fn run_refunds(environment: &TestEnvironment, count: usize) {
    let mut server = environment.start_server().await;
    let _worker = environment.start_worker(&server.url, "worker", 60_000).await;
    for index in 0..count {
        let (id, client) = (format!("refund-{index}"), server.create_client());
        let task = json!([[["once", {"label": id}]]]).to_string();
        let builder = client
            .start("")
            .id(&id)
            .definition(mock_model::build_agent_definition(&["once"]))
            .task(task);
        mock_model::get_tool_results(&builder.await.unwrap()).await;
    }
    server.process.kill().await;
}

fn replace_directory(environment: &TestEnvironment, image: &DirectoryImage) {
    drop(fs::remove_dir_all(environment.resolve_path(".runlog")));
    image.write(&environment.resolve_path(".runlog"));
}

/// Repairs `.runlog` into `target`, which must verify. Returns the lines of the report.
async fn run_repair(environment: &TestEnvironment, target: &str) -> Vec<Value> {
    let original_image = DirectoryImage::read(&environment.resolve_path(".runlog"));
    let output = environment.run_command(&["repair", "--to", target, "--json"]).await;
    assert!(
        DirectoryImage::read(&environment.resolve_path(".runlog")) == original_image,
        "the repair changed its source"
    );
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let lines: Vec<Value> = lines.map(Result::unwrap).collect();
    let totals = lines.last().unwrap_or_else(|| panic!("{output:?}"));
    assert_eq!(totals["complete"], output.status.success(), "{output:?}");
    environment.get_stdout(&["verify", "--data", target]).await;
    lines
}

#[tokio::test]
async fn zeroed_sector_fails_every_command_and_repair_recovers_the_other_runs() {
    let environment = TestEnvironment::with_embedded_store();
    run_refunds(&environment, 30).await;
    let original_logs = export_logs(&environment, ".runlog").await;
    let mut image = DirectoryImage::read(&environment.resolve_path(".runlog"));
    let journal = &mut image.get_file(JOURNAL_FILE).data;
    let offset = journal.len() / 4;
    journal.chunks_mut(SECTOR_BYTES).nth(offset / SECTOR_BYTES).unwrap().fill(0);
    replace_directory(&environment, &image);

    let serve_arguments = ["serve", "--listen", "127.0.0.1:0"];
    for arguments in [&["verify"][..], &["runs"], &["export"], &["compact"], &serve_arguments] {
        let output = environment.run_command(arguments).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "{arguments:?}");
        assert!(
            message.contains(JOURNAL_FILE) && message.contains("runlog repair --to"),
            "{message}"
        );
        assert!(
            DirectoryImage::read(&environment.resolve_path(".runlog")) == image,
            "{arguments:?} changed a file"
        );
    }

    let report = run_repair(&environment, "repaired").await;
    assert!(report[0]["file"].as_str().unwrap().ends_with(JOURNAL_FILE), "{report:?}");
    assert!(report.last().unwrap()["missing_commits"].as_u64() > Some(0), "{report:?}");
    let saved_logs = export_logs(&environment, "repaired").await;
    let intact_count =
        original_logs.iter().filter(|(id, log)| saved_logs.get(*id) == Some(log)).count();
    assert!(intact_count >= 28, "{intact_count} runs are intact: {report:?}");
}

#[tokio::test]
async fn a_run_with_a_gap_is_saved_up_to_the_gap_and_its_refund_waits_for_approval() {
    let environment = TestEnvironment::with_embedded_store();
    run_refunds(&environment, 1).await;
    let original_log = export_logs(&environment, ".runlog").await.remove("refund-0").unwrap();
    let mut image = DirectoryImage::read(&environment.resolve_path(".runlog"));
    // The commit that has the model's tool call. The next one has the tool's result.
    let journal = &mut image.get_file(JOURNAL_FILE).data;
    let commit_ends = find_commit_ends(journal);
    let commit_end = commit_ends[find_tool_call_commit(journal, &commit_ends)];
    journal[commit_end - 20] ^= 1;
    replace_directory(&environment, &image);

    let report = run_repair(&environment, "repaired").await;
    let saved_log = export_logs(&environment, "repaired").await.remove("refund-0").unwrap();
    assert!(saved_log.len() < original_log.len() && original_log.starts_with(&saved_log));
    let loss = report.iter().find(|line| line["run_id"] == "refund-0").unwrap();
    assert_eq!(loss["saved_events"], saved_log.len());
    assert_eq!(report.last().unwrap()["saved"]["paused_runs"], 1);

    fs::remove_dir_all(environment.resolve_path(".runlog")).unwrap();
    fs::rename(environment.resolve_path("repaired"), environment.resolve_path(".runlog")).unwrap();
    environment.write_file("runs.jsonl", environment.get_stdout(&["export"]).await);
    environment.get_stdout(&["import", "runs.jsonl", "--resume"]).await;
    let server = environment.start_server().await;
    let _worker = environment.start_worker(&server.url, "worker", 60_000).await;
    wait_for_events(&server.create_client().run("refund-0"), "aaa.approval.requested", 1).await;
    assert_eq!(environment.read_effects().len(), 1, "the refund was repeated");
}

/// Returns the index of the third-last commit that writes to the run. The last two have the tool's
/// result and the final reply.
fn find_tool_call_commit(journal: &[u8], commit_ends: &[usize]) -> usize {
    let has_run = |index: &usize| {
        let commit = &journal[commit_ends[index - 1]..commit_ends[*index]];
        commit.windows(8).any(|bytes| bytes == b"refund-0")
    };
    (1..commit_ends.len()).filter(has_run).nth_back(2).unwrap()
}

/// The released store has children, sessions, agents, groups and memories, in a table and a journal.
#[tokio::test]
async fn repair_saves_only_original_events_and_reports_any_loss() {
    let trial_count = std::env::var(TRIAL_COUNT_VARIABLE).map_or(3, |text| text.parse().unwrap());
    let environment = TestEnvironment::with_embedded_store();
    replace_directory(&environment, &read_released_image(3));
    let original_logs = export_logs(&environment, ".runlog").await;
    let intact_image = DirectoryImage::read(&environment.resolve_path(".runlog"));
    assert_eq!(run_repair(&environment, "copy").await.len(), 1);
    assert_eq!(export_logs(&environment, "copy").await, original_logs);
    let count_resources = async |directory| {
        let export = environment.get_stdout(&["export", "--data", directory]).await;
        ["runlog.agent", "runlog.group", "runlog.memory"].map(|name| export.matches(name).count())
    };
    assert_eq!(count_resources("copy").await, count_resources(".runlog").await);

    for seed in 0..trial_count {
        let (mut rng, mut image) = (StdRng::seed_from_u64(seed), intact_image.clone());
        let paths = intact_image.0.iter().filter(|(_, file)| file.data.len() > 8 * SECTOR_BYTES);
        let path = paths.choose(&mut rng).unwrap().0;
        let fault = apply_fault(&mut image, path, &mut rng);
        replace_directory(&environment, &image);
        let target = format!("repaired-{seed}");
        let report = run_repair(&environment, &target).await;
        let saved_logs = export_logs(&environment, &target).await;
        println!(
            "seed {seed}: {fault} in {path:?}: {} of {} runs",
            saved_logs.len(),
            original_logs.len()
        );
        assert!(
            saved_logs.iter().all(|(id, log)| original_logs[id].starts_with(log)),
            "seed {seed}"
        );
        assert!(
            saved_logs == original_logs || report.last().unwrap()["complete"] == false,
            "seed {seed}"
        );
    }
}

#[tokio::test]
async fn repair_rejects_unusable_directories() {
    let environment = TestEnvironment::with_embedded_store();
    let assert_error = async |arguments: &[&str], expected: &str| {
        let output = environment.run_command(&[&["repair"], arguments].concat()).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(expected), "{message}");
        assert!(!environment.resolve_path("new").exists());
    };
    assert_error(&["--to", "new"], "there is no data").await;
    let server = environment.start_server().await;
    assert_error(&["--to", "new"], "stop it first").await;
    assert_error(&["--to", "new", "--server", &server.url], "not with --server").await;
    assert_error(&["--to", ".runlog/new"], "inside the data directory").await;
    assert_error(&["--to", ".runlog"], "already exists").await;
    assert_error(&["--to", "new/deeper"], "the parent directory").await;
    assert_error(&["--to", "new", "--data", ".runlog/store/keyspaces"], "none of the files").await;
}

#[tokio::test]
async fn verify_changes_no_row_and_names_a_damaged_table() {
    let environment = TestEnvironment::with_embedded_store();
    replace_directory(&environment, &read_released_image(3));
    environment.get_stdout(&["runs"]).await;
    let read_rows = async || {
        let full_range = KeyRange { begin: Vec::new().into(), end: vec![0xff].into() };
        scan_range(&environment.open_store(), full_range, usize::MAX).await
    };
    let original_rows = read_rows().await;
    environment.get_stdout(&["verify"]).await;
    assert!(read_rows().await == original_rows);

    let (mut image, table) =
        (DirectoryImage::read(&environment.resolve_path(".runlog")), "store/keyspaces/1/tables/0");
    image.get_file(table).data[200_000] ^= 1;
    replace_directory(&environment, &image);
    let output = environment.run_command(&["verify"]).await;
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(table));
    assert!(
        DirectoryImage::read(&environment.resolve_path(".runlog")).0[Path::new(table)]
            == image.0[Path::new(table)]
    );
}
