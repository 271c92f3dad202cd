//! Tests export files: from other writers, for other readers, and corrupted.

use std::path::Path;

use runlog_sdk::v1;
use runlog_tests::{TestEnvironment, report_skip, with_timeout};
use serde_json::{Value, json};

use crate::portability::{
    Fixture, parse_json_lines, parse_run_events, released::load_format_1, run_import,
};

const REFERENCE_LOG_VARIABLE: &str = "RUNLOG_REFERENCE_LOG";

async fn list_run_ids(environment: &TestEnvironment) -> Vec<String> {
    let runs = parse_json_lines(&environment.get_stdout(&["runs", "--json"]).await);
    runs.iter().map(|run| run["run_id"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn invalid_line_is_reported_and_its_whole_tree_is_skipped() {
    let export =
        load_format_1().get_stdout(&["export", "--whole", "answered", "parent", "failed"]).await;
    let (lines, values): (Vec<_>, _) = (export.lines().collect(), parse_json_lines(&export));
    let is_child_event =
        |line: &Value| line["correlationid"] == "parent" && line["runid"] != "parent";
    let invalid_index = values
        .iter()
        .position(|line| is_child_event(line) && line["type"] == "aaa.tool.completed")
        .unwrap();
    let (line, environment) = (lines[invalid_index], TestEnvironment::with_embedded_store());
    for (replacement, expected_error) in [
        (&line[..line.len() / 2], "EOF while parsing"),
        (lines[invalid_index - 1], "is due"),
        (&line.replace("\"result\":", "\"outcome\":"), "missing field `result`"),
        (&line.replace(":result\"", ":other\""), "is not the `<request>:result`"),
        (&line.replace("\"default\"", "\"a b\""), "tenant: "),
        ("[]", "a CloudEvent"),
    ] {
        let text = [&lines[..invalid_index], &[replacement], &lines[invalid_index + 1..]]
            .concat()
            .join("\n");
        let import_result = run_import(&environment, &text, &[]).await;
        let has_line_number =
            import_result.stderr.contains(&format!("import.jsonl: line {}: ", invalid_index + 1));
        assert!(
            !import_result.is_ok
                && has_line_number
                && import_result.stderr.contains(expected_error),
            "{import_result:?}"
        );
        assert_eq!(list_run_ids(&environment).await, ["answered"]);
    }
    let truncated_result = run_import(&environment, &lines[..invalid_index].join("\n"), &[]).await;
    assert!(
        truncated_result.stderr.contains("at the end of the file: run "),
        "{truncated_result:?}"
    );
    let first_tree_index = values.iter().position(|line| line["type"] == "runlog.tree").unwrap();
    for (text, expected_error) in
        [(lines[..=first_tree_index].join("\n"), "is truncated"), ("\n".into(), "is empty")]
    {
        let import_result = run_import(&environment, &text, &[]).await;
        assert!(
            !import_result.is_ok && import_result.stderr.contains(expected_error),
            "{import_result:?}"
        );
    }
    let modified_result =
        run_import(&environment, &export.replace("Finds an order", "Loses an order"), &[]).await;
    assert!(
        modified_result.stderr.contains("line 2: id: it is not the hash"),
        "{modified_result:?}"
    );

    let text_with_bom_and_crlf = format!("\u{feff}{}", lines.join("\r\n\r\n"));
    run_import(&environment, &text_with_bom_and_crlf, &[])
        .await
        .assert_totals(json!({"runs": 3, "present_runs": 1}));
    assert!(
        parse_run_events(&environment.get_stdout(&["export"]).await) == parse_run_events(&export)
    );
    environment.get_stdout(&["verify"]).await;
}

#[tokio::test]
async fn single_runs_import_unless_they_lack_an_open_child() {
    let (source, environment) = (load_format_1(), TestEnvironment::create());
    let import_result = run_import(
        &environment,
        &source.get_stdout(&["export", "waiting", "parent", "talk:t1"]).await,
        &[],
    )
    .await;
    import_result.assert_totals(json!({"runs": 2, "problems": 1}));
    assert!(
        import_result.stderr.contains(r#"run "waiting" lacks its open child"#),
        "{import_result:?}"
    );
    assert_eq!(list_run_ids(&environment).await, ["talk:t1", "parent"]);
    environment.get_stdout(&["verify"]).await;
}

#[tokio::test]
async fn a_completion_under_another_id_is_renamed() {
    let export = load_format_1().get_stdout(&["export", "answered"]).await;
    let foreign_export =
        export.replace("answered:completed", "01ARZ3NDEK").replace(r#""tenant":"default","#, "");
    let environment = TestEnvironment::create();
    run_import(&environment, &foreign_export, &["--tenant", "acme"])
        .await
        .assert_totals(json!({"runs": 1}));
    let stored_export = environment.get_stdout(&["export", "answered", "--tenant", "acme"]).await;
    let moved_export = export.replace("/tenants/default/", "/tenants/acme/");
    assert_eq!(stored_export, moved_export.replace("\"default\"", "\"acme\""));
}

#[tokio::test]
#[ignore = "needs the reference log"]
async fn the_reference_librarys_log_imports_and_can_be_read() {
    let path = std::env::var_os(REFERENCE_LOG_VARIABLE).expect(REFERENCE_LOG_VARIABLE);
    let (text, environment) = (std::fs::read_to_string(path).unwrap(), TestEnvironment::create());
    let import_result = run_import(&environment, &text, &[]).await;
    assert!(import_result.is_ok, "{import_result:?}");
    let (expected, actual) =
        (parse_run_events(&text), parse_run_events(&environment.get_stdout(&["export"]).await));
    assert_eq!(expected.len(), actual.len());
    for (mut expected, actual) in expected.into_iter().zip(actual) {
        if expected["type"] == "aaa.run.completed" {
            expected["id"] = format!("{}:completed", expected["runid"].as_str().unwrap()).into();
        }
        assert_eq!(expected["source"], actual["producer"]);
        for field in ["id", "type", "seq", "causationid", "data"] {
            assert_eq!(expected[field], actual[field]);
        }
    }
    environment.verify_store(&environment.start_server().await).await;
}

#[tokio::test]
async fn the_cloudevents_sdk_for_python_reads_an_export() {
    let example_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/python");
    let python = example_directory.join(".venv/bin/python");
    if !python.exists() {
        return report_skip("the CloudEvents SDK", "examples/check-languages has not been run");
    }
    let environment = load_format_1();
    let export = environment.get_stdout(&["export"]).await;
    let mut reader = tokio::process::Command::new(python);
    reader
        .arg(example_directory.join("read_export.py"))
        .arg(environment.write_file("full.jsonl", &export));
    let output = with_timeout("Python", reader.output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let summarize_line =
        |line: &Value| json!([line["runid"], line["seq"], line["type"], line["id"], line["data"]]);
    let parsed_events = parse_json_lines(str::from_utf8(&output.stdout).unwrap());
    assert!(parsed_events == Vec::from_iter(parse_json_lines(&export).iter().map(summarize_line)));
}

#[tokio::test]
async fn uninitialized_store_is_not_treated_as_empty() {
    let environment = TestEnvironment::create();
    for command in ["verify", "export"] {
        let output = environment.run_command(&[command]).await;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let has_expected_error =
            stderr.contains("no data directory") || stderr.contains("nothing under the prefix");
        assert!(!output.status.success() && has_expected_error, "{stderr}");
    }
}

#[tokio::test]
async fn source_and_id_are_unique_across_tenants_runs_and_line_types() {
    let fixture = Fixture::new().await;
    for id in ["first", "second"] {
        let run = fixture.build_start(id, json!([[["gated", {}]]])).await.unwrap();
        let event = v1::NewEvent {
            id: "paid".into(),
            r#type: "acme.paid".into(),
            data: "{}".into(),
            ..Default::default()
        };
        run.append(vec![event], None).await.unwrap();
    }
    let export = fixture.export_store().await;
    let (environment, other_tenant_export) =
        (TestEnvironment::create(), export.replace(r#""tenant":"default""#, r#""tenant":"other""#));
    for text in [&export, &other_tenant_export] {
        let import_result = run_import(&environment, text, &[]).await;
        assert!(import_result.is_ok, "{import_result:?}");
    }
    let mut source_id_pairs = std::collections::HashSet::new();
    for tenant in ["default", "other"] {
        let text = environment.get_stdout(&["export", "--tenant", tenant]).await;
        assert_eq!(text.matches(r#""id":"paid""#).count(), 2);
        for line in text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            assert!(source_id_pairs.insert(json!([line["source"], line["id"]])), "{line}");
        }
    }
}
