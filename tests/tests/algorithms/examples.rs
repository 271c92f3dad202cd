//! Tests the published examples and the JSON schemas of their files.

use std::fs;

use runlog_config::yaml;
use runlog_tests::TestEnvironment;
use serde_json::Value;

use crate::algorithms::resolve_repository_path;

const EXAMPLES_DIRECTORY: &str = "examples/algorithms";

fn read_schema(name: &str) -> String {
    fs::read_to_string(resolve_repository_path(&format!("docs/schemas/{name}.json"))).unwrap()
}

/// Each example begins with comments that give its command, after `$`, and the expected output.
#[tokio::test]
async fn each_example_prints_its_documented_output() {
    let (environment, mut example_count) = (TestEnvironment::with_embedded_store(), 0);
    let config = resolve_repository_path(&format!("{EXAMPLES_DIRECTORY}/runlog.yaml"));
    for entry in fs::read_dir(resolve_repository_path(EXAMPLES_DIRECTORY)).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "yaml")
            || path.ends_with("runlog.yaml")
        {
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        let comments = text.lines().map_while(|line| line.strip_prefix('#')).map(str::trim);
        let mut lines = comments.skip_while(|line| !line.starts_with('$'));
        let command = format!("$ runlog run {} ", path.file_name().unwrap().display());
        let argument = lines.next().and_then(|line| line.strip_prefix(&command)).expect(&command);
        let mut args = vec!["--config", config.to_str().unwrap(), "run", path.to_str().unwrap()];
        args.extend(argument.split('\'').map(str::trim).filter(|word| !word.is_empty()));
        let stdout = environment.get_stdout(&args).await;
        assert_eq!(
            Vec::from_iter(stdout.lines().map(str::trim)),
            Vec::from_iter(lines),
            "{command}"
        );
        example_count += 1;
    }
    assert_eq!(example_count, 11);
    environment.verify_store(&environment.start_server().await).await;
}

#[tokio::test]
async fn published_schemas_match_generated_schemas() {
    for name in ["agent", "config"] {
        let is_current = TestEnvironment::with_embedded_store().get_stdout(&["schema", name]).await
            == read_schema(name);
        assert!(is_current, "run: cargo run -- schema {name} > docs/schemas/{name}.json");
    }
}

#[test]
fn schemas_accept_examples_and_reject_invalid_files() {
    let is_valid = |name, text: &str| {
        let schema: Value = serde_json::from_str(&read_schema(name)).unwrap();
        jsonschema::is_valid(&schema, &yaml::parse(text).unwrap())
    };
    let read_example = |name| {
        fs::read_to_string(resolve_repository_path(&format!("{EXAMPLES_DIRECTORY}/{name}.yaml")))
            .unwrap()
    };
    assert!(
        is_valid("config", &read_example("runlog")) && is_valid("agent", &read_example("workflow"))
    );
    assert!(!is_valid("config", "validator: {}"));
    for invalid_definition in [
        "model: a/b",
        "{name: a, tool: []}",
        "{name: a, algorithm: routr}",
        "{name: a, algorithm: router, routes: {b: {max_turns: many}}}",
    ] {
        assert!(!is_valid("agent", invalid_definition), "{invalid_definition}");
    }
}

#[tokio::test]
async fn files_with_cross_references_are_applied_in_any_order() {
    let environment = TestEnvironment::with_embedded_store();
    environment.write_file("a.yaml", "{name: a, algorithm: router, routes: {only: b}}");
    environment.write_file("b.yaml", "{name: b, algorithm: router, routes: {only: c}}");
    environment.write_file("c.yaml", "name: c");
    let output = environment.run_command(&["apply", "a.yaml", "b.yaml"]).await;
    assert!(
        String::from_utf8_lossy(&output.stderr).contains(r#"routes.only: there is no agent "c""#)
    );
    assert_eq!(environment.get_stdout(&["apply", "a.yaml", "b.yaml", "c.yaml"]).await, "c\nb\na\n");
}
