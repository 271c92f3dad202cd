use super::*;
use crate::yaml;

fn compile_yaml(yaml_text: &str) -> Result<Vec<Arc<Guard>>> {
    compile_guards(&yaml::parse::<Vec<GuardConfig>>(yaml_text).unwrap())
}

#[test]
fn denylist_matches_whole_phrases_ignoring_case_and_whitespace() {
    let yaml_text =
        "[{name: g, denylist: [red, red fox, C++, café], action: redact, replacement: $0}]";
    let guard = compile_yaml(yaml_text).unwrap().remove(0);
    for (text, expected_text) in [
        ("bored foxes, redder", None),
        ("a RED \n Fox.", Some("a $0.")),
        ("cafe, CAFÉ, cafe\u{301}", Some("cafe, $0, $0")),
        ("in c++, red", Some("in $0, $0")),
        (r#"{"a":"the\nred\tfox"}"#, Some(r#"{"a":"the\n$0"}"#)),
        (r"caf\u00e9 it’s \\nred", Some(r"$0 it’s \\n$0")),
        ("red foxes, red_", Some("$0 foxes, red_")),
    ] {
        let check =
            GuardCheck { stage: Stage::Input, text: text.into(), tool: None, has_media: false };
        assert_eq!(
            guard.evaluate_check(&check).unwrap().unwrap().text.as_deref(),
            expected_text,
            "{text}"
        );
    }
}

#[test]
fn invalid_guard_config_is_rejected() {
    for (fields, expected_error) in [
        ("", "give one of"),
        ("worker: true, max_length: 1", "give one of"),
        ("max_length: 1, action: redact", "only `regex` and `denylist`"),
        ("regex: {open: '('}", "open: regex parse error"),
        ("regex: {any: 'x*'}", "any: it matches empty text"),
        ("regex: {}", "`regex` is empty"),
        ("max_length: 1, tenants_may_serve: true", "needs `worker: true`"),
        ("denylist: [' ']", "blank phrase"),
        ("worker: true, stages: []", "`stages` is empty"),
        ("tool_allowlist: {}, stages: [input]", "only the stage `tool_call`"),
        ("tool_allowlist: {arguments: 'args.n > 1'}", "no variable `args`"),
        ("llm_judge: {model: m, policies: {a: b}}", "provider/model"),
        ("worker: true}, {name: g, worker: true", "an earlier guard has this name"),
    ] {
        let error = compile_yaml(&format!("[{{name: g, {fields}}}]")).err().unwrap().to_string();
        assert!(
            error.starts_with("guards[") && error.contains(expected_error),
            "{fields}: {error}"
        );
    }
}
