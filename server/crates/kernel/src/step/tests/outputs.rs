//! `output_schema`: validation of the final answer, and repair turns.

use serde_json::json;

use super::harness::Harness;

const SCHEMA: &str =
    "output_schema: {type: object, properties: {n: {type: integer}}, required: [n]}";
const AGENTS: [&str; 3] =
    ["algorithm: tool_loop", "algorithm: react", "algorithm: supervisor\nworkers: {w: {}}"];

fn start_run(agent_yaml: &str) -> Harness {
    let mut harness = Harness::new();
    harness.start_run(&format!("{agent_yaml}\n{SCHEMA}")).assert_ok();
    harness
}

#[test]
fn invalid_answer_is_repaired_with_structured_output() {
    for agent in AGENTS {
        let mut harness = start_run(agent);
        let first_request = harness.get_last_event("llm.requested")["request"].take();
        assert_eq!(first_request["response_schema"].is_null(), agent.contains("react"), "{agent}");
        assert!(
            first_request["messages"][0]["content"]
                .as_str()
                .unwrap()
                .contains(r#""required":["n"]"#)
        );
        harness.reply_with_text(r#"{"n": "one"}"#).assert_events("llm.completed llm.requested");
        let repair = harness.get_last_event("llm.requested");
        assert!(repair["conv"]["delta"][0]["content"].as_str().unwrap().contains("output/n"));
        assert_eq!(repair["request"]["response_schema"]["required"], json!(["n"]));
        let answer = json!({"n": 1, "note": "Action: none"});
        harness
            .reply_with_text(&answer.to_string())
            .assert_events("llm.completed run.completed/success");
        let value = harness.get_last_event("run.completed")["value"].take();
        assert_eq!((&value["output"], &value["turns"]), (&answer, &json!(2)), "{agent}");
    }
}

#[test]
fn repairs_are_bounded_and_an_invalid_answer_never_succeeds() {
    for agent in AGENTS {
        for (limit, repair_count) in [("", 2), ("max_repairs: 0", 0), ("max_turns: 2", 1)] {
            let mut harness = start_run(&format!("{agent}\n{limit}"));
            for _ in 0..repair_count {
                harness.reply_with_text("one").assert_events("llm.completed llm.requested");
            }
            harness.reply_with_text("{}").assert_events("llm.completed run.completed/no_solution");
            assert_eq!(harness.get_last_event("run.completed")["value"].get("output"), None);
        }
    }
}

#[test]
fn schema_of_another_type_is_validated_but_not_sent_as_structured_output() {
    let mut harness = Harness::new();
    harness.start_run("output_schema: {type: array, items: {type: integer}}").assert_ok();
    assert!(harness.get_last_event("llm.requested")["request"]["response_schema"].is_null());
    harness.reply_with_text("```json\n[1, 2]\n```").assert_ok();
    assert_eq!(harness.get_last_event("run.completed")["value"]["output"], json!([1, 2]));
}
