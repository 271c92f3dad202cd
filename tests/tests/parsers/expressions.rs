//! Expressions and templates.

use proptest::prelude::*;
use runlog_config::expression::{Expression, Scope, Template};
use serde_json::{Value, json};

use super::{build_config, generate_token_text};

const TEMPLATE_TOKENS: &[&str] = &["$", "{", "}", "${", "'", "\"", "\\", "é", " ", "input.n", "\n"];
const OPERANDS: &[&str] = &[
    "input",
    "input.n",
    "input.text",
    "input.items",
    "input.absent",
    "0",
    "-1",
    "1u",
    "1e308",
    "9223372036854775807",
    "''",
    "'é('",
    "b'\\xff'",
    "null",
    "true",
    "[]",
    "{1: 2}",
];
/// `@` stands for an operand.
const OPERATIONS: &[&str] = &[
    "@ + @",
    "@ - @",
    "@ * @",
    "@ / @",
    "@ % @",
    "-@",
    "@ < @",
    "@ in @",
    "@[@]",
    "[@, @]",
    "{@: @}",
    "size(@)",
    "int(@)",
    "string(@)",
    "range(@)",
    "toJson(@)",
    "fromJson(@)",
    "@.sum()",
    "@.trim()",
    "@.upper()",
    "@.split(@)",
    "@.join(@)",
    "@.replace(@, @)",
    "@.capture(@)",
    "@.matches(@)",
    "@.map(x, @)",
    "@.filter(x, @)",
];

fn build_scope() -> Scope {
    Scope::from_iter([("input".into(), json!({"n": 2, "text": "a,é", "items": [1, 2.5, "x"]}))])
}

fn render_template(text: &str) -> Result<Value, String> {
    Template::try_from(Value::from(text))?.render_value(&build_scope())
}

fn generate_expression() -> impl Strategy<Value = String> {
    prop::sample::select(OPERANDS).prop_map(String::from).prop_recursive(2, 8, 2, |operand| {
        (prop::sample::select(OPERATIONS), prop::array::uniform3(operand)).prop_map(
            |(operation, operands)| {
                operands.iter().fold(operation.to_owned(), |source, operand| {
                    source.replacen('@', &format!("({operand})"), 1)
                })
            },
        )
    })
}

proptest! {
    #![proptest_config(build_config(64))]

    #[test]
    fn escaped_text_renders_as_itself(text in generate_token_text(TEMPLATE_TOKENS, 12)) {
        prop_assert_eq!(render_template(&text.replace("${", "$${")), Ok(text.into()));
    }

    #[test]
    fn string_literal_may_contain_braces_and_quotes(text in generate_token_text(TEMPLATE_TOKENS, 8)) {
        let template = format!("<${{ {{'key': {}}}.key }}>", Value::from(&*text));
        prop_assert_eq!(render_template(&template), Ok(format!("<{text}>").into()));
    }

    #[test]
    fn malformed_template_fails_with_its_cause(text in generate_token_text(TEMPLATE_TOKENS, 8)) {
        if let Err(message) = render_template(&text) {
            prop_assert!(message.contains("expression") || message.contains("has no `}`"), "{message}");
        }
    }

    #[test]
    fn operations_on_any_operands_evaluate_as_in_a_template(source in generate_expression()) {
        let expression = Expression::try_from(source.clone());
        let result = expression.and_then(|expression| expression.evaluate_json(&build_scope()));
        prop_assert_eq!(render_template(&format!("${{{source}}}")).ok(), result.ok());
    }
}
