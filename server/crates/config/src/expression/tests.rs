use serde_json::json;

use super::{LEVEL_STACK_BYTES, VALUE_STACK_BYTES, *};

fn build_scope() -> Scope {
    let input =
        json!({"n": 2, "s": " a,B ", "xs": [1, 2.5], "m": {"z": 1, "a": 2, "k": 3}, "a-b": 7});
    Scope::from_iter([("input".into(), input)])
}

fn evaluate_source(source: &str) -> Result<Value, String> {
    Expression::try_from(source.to_owned())?.evaluate_json(&build_scope())
}

fn render_template(template: Value) -> Result<Value, String> {
    Template::try_from(template)?.render_value(&build_scope())
}

#[test]
fn expressions_evaluate_to_json() {
    for (source, expected) in [
        ("input.n * 2 + input['a-b']", json!(11)),
        ("input.xs[1] > input.n ? 'more' : 'less'", json!("more")),
        ("input.xs.sum()", json!(3.5)),
        ("input.s.trim().lower().split(',')", json!(["a", "b"])),
        ("input.s.replace(',', '+').upper().capture('A(.)')", json!("+")),
        ("input.s.matches('^ a') && size(input.s) == 5 && 'k' in input.m", json!(true)),
        ("[has(input.m.q), has(input.m.k), input.?q.orValue(5)]", json!([false, true, 5])),
        ("range(4).filter(i, i % 2 == 1).map(i, {'i': i}).join(';')", json!(r#"{"i":1};{"i":3}"#)),
        ("fromJson(toJson(input.m)).k", json!(3)),
        ("input.xs.exists_one(x, type(x) == int) && input.xs.all(x, x > 0)", json!(true)),
    ] {
        assert_eq!(evaluate_source(source), Ok(expected), "{source}");
    }
}

#[test]
fn maps_iterate_and_serialize_in_key_order() {
    for _ in 0..20 {
        assert_eq!(evaluate_source("input.m.map(k, k)"), Ok(json!(["a", "k", "z"])));
        assert_eq!(evaluate_source("input.m").unwrap().to_string(), r#"{"a":2,"k":3,"z":1}"#);
    }
}

#[test]
fn long_list_stays_within_cost_limit() {
    assert_eq!(
        evaluate_source("size(range(100000).map(i, i + 1).filter(i, i > 10))"),
        Ok(json!(99_990))
    );
}

#[test]
fn computation_and_memory_are_limited() {
    let exponential_source = format!("['aaaaaaaa']{}", ".map(s, s + s + s + s)".repeat(20));
    let long_text = "range(100000).join('')";
    for source in [
        "range(1000000000000)",
        "range(100000).all(a, range(100000).all(b, true)) || true",
        &exponential_source,
        &format!("{long_text}.replace('', {long_text})"),
        &format!("range(100000).join({long_text})"),
    ] {
        assert!(evaluate_source(source).unwrap_err().contains("more data than"), "{source}");
    }
}

#[test]
fn invalid_expressions_are_rejected_with_cause() {
    for (source, expected_cause) in [
        ("input.n +", "Syntax error"),
        ("", "Syntax error"),
        ("input.s.lenght()", "no function `lenght`"),
        (&["(".repeat(1000), "1".into(), ")".repeat(1000)].concat(), "Recursion limit"),
        (&format!("1{}", "+1".repeat(2000)), "in the expression"),
        (&format!("input{}", ".a".repeat(2000)), "in the expression"),
        (&" ".repeat(5000), "over the limit"),
        ("input.missing", "No such key: missing"),
        ("1.0 / 0.0", "no form in JSON"),
    ] {
        let error = evaluate_source(source).unwrap_err();
        assert!(error.contains(expected_cause), "{error}");
    }
}

#[test]
fn scope_projection_includes_only_referenced_fields() {
    let expression = Expression::try_from("input.m.a + input.xs.map(x, x)[0]".to_owned()).unwrap();
    let projected_scope = expression.references().project_scope(&build_scope());
    assert_eq!(Value::Object(projected_scope), json!({"input": {"m": {"a": 2}, "xs": [1, 2.5]}}));
    assert!(expression.references().check_variables("here", &["input"]).is_ok());
    assert!(expression.references().check_variables("here", &["item"]).is_err());
}

#[test]
fn templates_preserve_types_and_interpolate_text() {
    let template =
        json!({"n": "${input.n}", "t": ["n=${input.n}, ${ {'a': '}'} } $${x} $5", "", 1]});
    assert_eq!(
        render_template(template),
        Ok(json!({"n": 2, "t": [r#"n=2, {"a":"}"} ${x} $5"#, "", 1]}))
    );
    assert!(render_template(json!("${input.n")).unwrap_err().contains("has no `}`"));
}

#[test]
fn expression_of_any_depth_does_not_overflow_stack() {
    let nested_source = format!("fromJson('{}{}')", "[".repeat(120), "]".repeat(120));
    let chains =
        [("1", "+1"), ("[1]", ".map(x, x)"), ("'a'", ".trim()"), (&nested_source, ".map(x, x)")];
    for (base, suffix) in chains {
        let sources = (0..).map(|repeat_count| [base, &suffix.repeat(repeat_count)].concat());
        for expression in sources.map_while(|source| Expression::try_from(source).ok()) {
            // One stack that is just large enough to evaluate on directly, and one that is too
            // small.
            let required_bytes = VALUE_STACK_BYTES + (expression.depth + 1) * LEVEL_STACK_BYTES;
            for stack_bytes in [required_bytes, 1 << 20] {
                let (thread, expression_copy) =
                    (std::thread::Builder::new().stack_size(stack_bytes), expression.clone());
                thread
                    .spawn(move || expression_copy.evaluate_json(&build_scope()).unwrap())
                    .unwrap()
                    .join()
                    .unwrap();
            }
        }
    }
}
