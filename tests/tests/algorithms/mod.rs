//! Tests of the built-in algorithms. Most are data-driven: each entry of a file in `cases/` has a
//! definition, a model script and the expected log.

mod case;
mod examples;
mod fixture;
mod reference;
mod scale;
mod simulated;

use std::path::{Path, PathBuf};

use crate::algorithms::{case::Case, fixture::Fixture};

/// Resolves `path` relative to the repository root.
fn resolve_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Runs the cases of a file, and then checks the store against the logs.
async fn run_case_file(file: &str) {
    let (fixture, mut failures) = (Fixture::new().await, Vec::new());
    for case in Case::load_file(file) {
        if let Err(error) = case.run_and_check(&fixture).await {
            failures.push(format!("{}: {error:#}", case.name));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n\n"));
    fixture.verify_store().await;
}

macro_rules! case_files {
    ($($file:ident),*) => {
        const CASE_FILES: &[&str] = &[$(stringify!($file)),*];
        $(
            #[tokio::test]
            async fn $file() {
                run_case_file(stringify!($file)).await;
            }
        )*
    };
}
case_files!(
    definitions,
    fsm,
    generate_test_repair,
    generator_critic,
    plan_and_execute,
    react,
    router,
    self_consistency,
    supervisor,
    tool_loop,
    workflow,
    workflow_map
);

#[tokio::test]
async fn run_uses_referenced_agents_as_resolved_at_start() {
    let fixture = Fixture::new().await;
    let build_inner_agent =
        |output| format!("{{name: inner, algorithm: workflow, nodes: [], output: [{output}]}}");
    fixture.client.put_agent(build_inner_agent("old")).await.unwrap();
    let outer_agent = "{name: outer, algorithm: fsm, initial: a, transitions: {a: {go: b}}, terminal: [b], \
                 on_enter: {b: {agent: inner}}, output: '${results.b[0]}'}";
    fixture.client.put_agent(outer_agent).await.unwrap();
    let run_before_update = fixture.client.start("outer").await.unwrap();
    fixture.client.put_agent(build_inner_agent("new")).await.unwrap();
    let run_after_update = fixture.client.start("outer").await.unwrap();
    for (run, expected) in [(run_before_update, "old"), (run_after_update, "new")] {
        run.signal("go", serde_json::json!({})).await.unwrap();
        assert_eq!(run.result().await.unwrap().value.to_text(), expected);
    }
}
