//! Imports of exports whose lines are valid JSON, but have been edited.

use std::fs;

use futures::{TryStreamExt, stream};
use proptest::{prelude::*, sample::Index, strategy::ValueTree, test_runner::TestRunner};
use runlog_proto::v1;
use runlog_tests::{TestEnvironment, with_timeout};
use serde_json::Value;
use tonic::Code;

use super::{build_config, generate_boundary_value, replace_nested_value};
use crate::portability::unpack_archive;

const MAX_TREE_BYTES: usize = 40_000;

/// Returns the lines of each small run tree in `export`.
fn split_into_trees(export: &str) -> Vec<Vec<Value>> {
    let lines = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let tree_line_types = ["runlog.definition", "runlog.run", "runlog.tree"];
    let lines = Vec::from_iter(lines.filter(|line| {
        line.get("runid").is_some() || tree_line_types.iter().any(|name| line["type"] == *name)
    }));
    let trees = lines.split_inclusive(|line| line["type"] == "runlog.tree").map(<[Value]>::to_vec);
    trees.filter(|tree| Value::from(&tree[..]).to_string().len() < MAX_TREE_BYTES).collect()
}

/// Removes, repeats or moves a line, or replaces one of its values. Returns a description.
fn edit_lines(lines: &mut Vec<Value>, kind: u8, [line, other]: [Index; 2], value: Value) -> String {
    let index = line.index(lines.len());
    let line_type = lines[index]["type"].clone();
    let edit = match kind {
        0 => format!("removed {}", lines.remove(index)["id"]),
        1 => {
            lines.insert(index, lines[index].clone());
            "repeated".into()
        }
        2 => {
            let other_index = other.index(lines.len());
            lines.swap(index, other_index);
            format!("swapped with line {other_index}")
        }
        _ => {
            format!("{value} at {}", replace_nested_value(&mut lines[index], other, value.clone()))
        }
    };
    format!("line {index} ({line_type}): {edit}")
}

#[tokio::test]
async fn edited_export_is_rejected_or_imported_as_a_consistent_tree() {
    let environment = TestEnvironment::create();
    unpack_archive(&environment, "format-3.tar.gz", &["export.jsonl"]);
    let trees =
        split_into_trees(&fs::read_to_string(environment.resolve_path("export.jsonl")).unwrap());
    let server = environment.start_server().await;
    let (client, config) = (server.create_client(), build_config(60));
    let (case_count, mut runner) = (config.cases, TestRunner::new(config));
    let strategy = (any::<Index>(), 0..12_u8, any::<[Index; 2]>(), generate_boundary_value());
    let (mut imported_count, mut rejected_count) = (0, 0);
    for case_index in 0..case_count {
        let (tree, kind, indexes, value) = strategy.new_tree(&mut runner).unwrap().current();
        let mut lines = tree.get(&trees).clone();
        lines.iter_mut().for_each(|line| line["tenant"] = format!("case{case_index}").into());
        let description = edit_lines(&mut lines, kind, indexes, value);
        println!("case{case_index}: {description}");
        let chunk = String::from_iter(lines.iter().map(|line| format!("{line}\n"))).into();
        let request =
            v1::ImportRunsRequest { chunk, last: true, resume: true, ..Default::default() };
        let import = async {
            let responses = client.engine().import_runs(stream::iter([request])).await?;
            responses
                .into_inner()
                .try_fold(0, async |count, response| Ok(count + response.runs))
                .await
        };
        match with_timeout("the import", import).await {
            Ok(0) => rejected_count += 1,
            Ok(_) => imported_count += 1,
            Err(status) => {
                assert_eq!(status.code(), Code::InvalidArgument, "{description}: {status}");
                rejected_count += 1;
            }
        }
    }
    assert!(imported_count > 0 && rejected_count > 0, "{imported_count} and {rejected_count}");
    let server_output = fs::read_to_string(&server.log_path).unwrap();
    assert!(!server_output.contains("panicked"), "{server_output}");
    environment.verify_store(&server).await;
    environment.get_stdout(&["export", "--server", &server.url]).await;
}
