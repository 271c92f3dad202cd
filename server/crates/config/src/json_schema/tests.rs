use serde_json::json;

use super::*;

/// The violation, which must have been found within the quota of its three passes.
fn find_violation(schema: Value, instance: Value) -> Option<String> {
    let (schema, text) = (Schema::compile(&schema).unwrap(), instance.to_string());
    let (violation, spent_nanos) =
        cost::run_with_quota(Nanos::MAX, || schema.find_violation("$", &text));
    assert!(spent_nanos <= 4 * (BASE_QUOTA + text.len() as u64 * QUOTA_PER_BYTE), "{spent_nanos}");
    violation
}

#[test]
fn s7_recursive_alternatives_have_bounded_cost() {
    for keyword in ["anyOf", "oneOf"] {
        let build_branch = |name: &str| json!({"type": "object", "required": [name], "properties": {"child": {"$ref": "#"}}});
        let schema = json!({keyword: [build_branch("a"), build_branch("b"), build_branch("c"), {"type": "integer"}]});
        let build_nested = |leaf| (0..40).fold(leaf, |child, _| json!({"c": 0, "child": child}));
        assert_eq!(find_violation(schema.clone(), build_nested(json!(1))), None);
        assert!(
            find_violation(schema, build_nested(json!("wrong"))).unwrap().contains("not valid")
        );
    }
}

#[test]
fn references_that_double_at_each_level_have_bounded_cost() {
    for keyword in ["anyOf", "allOf", "oneOf"] {
        let build_reference = |level: u32| json!({"$ref": format!("#/$defs/{level}")});
        let mut schema = build_reference(40);
        schema["$defs"] = json!({"0": false});
        for level in 1..=40 {
            schema["$defs"][level.to_string()] =
                json!({keyword: vec![build_reference(level - 1); 2]});
        }
        assert!(find_violation(schema, json!(1)).is_some(), "{keyword}");
    }
}

#[test]
fn large_instance_is_validated_with_short_errors() {
    let schema = json!({"items": {"type": "object", "properties": {"n": {"type": "integer"}}}});
    assert_eq!(find_violation(schema.clone(), json!(vec![json!({"n": 1}); 50_000])), None);
    let violation = find_violation(schema.clone(), json!(vec![json!({"n": "x"}); 50_000]));
    assert_eq!(violation.unwrap(), r#"$/0/n: "x" is not of type "integer""#);
    let violation = find_violation(schema, json!(["é".repeat(100_000)]));
    assert_eq!(violation.unwrap(), r#"$/0: value is not of type "object""#);
}

#[test]
fn backtracking_pattern_matches_with_bounded_cost() {
    let schema = json!({"items": {"pattern": r"^(?!\.)(a|aa)+(?=b)"}});
    assert_eq!(find_violation(schema.clone(), json!(["aab"])), None);
    assert!(find_violation(schema.clone(), json!([".ab"])).is_some());
    assert!(find_violation(schema, json!(["a".repeat(60)])).is_some());
}
