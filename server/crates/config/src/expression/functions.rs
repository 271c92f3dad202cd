//! The functions that expressions may call. Those whose cost can exceed the size of their operands
//! are implemented here, and charge their cost before they run.

use std::sync::{Arc, LazyLock};

use cel::{Context, Env, ExecutionError, IdedExpr, ResolveResult, Value as Cel, extractors::This};
use regex::{Regex, RegexBuilder};

use super::{
    meter::{self, VALUE_COST, charge_cost},
    template::to_text,
    to_cel, to_json,
};

const FUNCTION_NAMES: &str = "bool capture contains double dyn endsWith fromJson hasValue int join lower \
                     matches orValue range replace size split startsWith string sum toJson trim \
                     type uint upper";
const MAX_PATTERN_BYTES: usize = 1 << 20;

type Text = Arc<String>;
type List = Arc<Vec<Cel>>;

pub static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    meter::register_functions(&mut environment);
    Arc::new(environment)
});

pub static ROOT_CONTEXT: LazyLock<Context<'static, 'static>> = LazyLock::new(|| {
    let mut root = Context::with_env(ENVIRONMENT.clone());
    let added = [
        root.add_function("capture", capture_group),
        root.add_function("fromJson", parse_json),
        root.add_function("join", join_items),
        root.add_function("lower", |This(text): This<Text>| text.to_lowercase()),
        root.add_function("matches", matches_pattern),
        root.add_function("range", build_range),
        root.add_function("replace", replace_text),
        root.add_function("split", split_text),
        root.add_function("sum", sum_numbers),
        root.add_function("toJson", |value: Cel| serialize_json("toJson", &value)),
        root.add_function("trim", |This(text): This<Text>| text.trim().to_owned()),
        root.add_function("upper", |This(text): This<Text>| text.to_uppercase()),
    ];
    added.into_iter().collect::<Result<(), _>>().expect("the function names are unique");
    root
});

pub fn check_function_names(expression: &IdedExpr) -> Result<(), String> {
    let references = expression.references();
    // Operators also appear as functions, but their names are not identifiers.
    let is_unknown = |name: &&str| {
        name.chars().all(|c| c.is_alphanumeric() || c == '_')
            && !FUNCTION_NAMES.split(' ').any(|function_name| function_name == *name)
    };
    match references.functions().into_iter().filter(is_unknown).min() {
        Some(name) => Err(format!("there is no function `{name}`; there are: {FUNCTION_NAMES}")),
        None => Ok(()),
    }
}

fn multiply_saturating(a: usize, b: usize) -> u64 {
    (a as u64).saturating_mul(b as u64)
}

fn compile_pattern(function: &str, text: &str, pattern: &str) -> Result<Regex, ExecutionError> {
    charge_cost(MAX_PATTERN_BYTES as u64 / 16 + multiply_saturating(text.len(), pattern.len()))?;
    let result = RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
    result.map_err(|error| ExecutionError::function_error(function, error))
}

fn matches_pattern(This(text): This<Text>, regex: Text) -> ResolveResult {
    Ok(compile_pattern("matches", &text, &regex)?.is_match(&text).into())
}

/// The first group of the first match, or all of it if there is no group; null without a match.
fn capture_group(This(text): This<Text>, regex: Text) -> ResolveResult {
    let groups = compile_pattern("capture", &text, &regex)?.captures(&text);
    let group = groups.and_then(|groups| groups.get(1).or(groups.get(0)));
    Ok(group.map_or(Cel::Null, |group| group.as_str().into()))
}

fn parse_json(text: Text) -> ResolveResult {
    charge_cost(multiply_saturating(text.len(), VALUE_COST as usize / 2))?;
    let value = serde_json::from_str(&text);
    Ok(to_cel(&value.map_err(|error| ExecutionError::function_error("fromJson", error))?))
}

fn serialize_json(function: &str, value: &Cel) -> ResolveResult {
    let json = to_json(value).map_err(|error| ExecutionError::function_error(function, error))?;
    Ok(json.to_string().into())
}

/// Items that are not strings are written as JSON.
fn join_items(This(items): This<List>, separator: Text) -> ResolveResult {
    charge_cost(multiply_saturating(items.len(), separator.len()))?;
    let texts = items.iter().map(|item| to_json(item).map(to_text));
    let texts: Result<Vec<_>, _> = texts.collect();
    Ok(texts
        .map_err(|error| ExecutionError::function_error("join", error))?
        .join(&separator)
        .into())
}

fn build_range(count: i64) -> ResolveResult {
    charge_cost(count.max(0).unsigned_abs().saturating_mul(VALUE_COST))?;
    Ok((0..count).collect::<Vec<_>>().into())
}

fn replace_text(This(text): This<Text>, pattern: Text, replacement: Text) -> ResolveResult {
    charge_cost(multiply_saturating(text.matches(pattern.as_str()).count(), replacement.len()))?;
    Ok(text.replace(pattern.as_str(), &replacement).into())
}

fn split_text(This(text): This<Text>, separator: Text) -> ResolveResult {
    charge_cost(multiply_saturating(text.split(separator.as_str()).count(), VALUE_COST as usize))?;
    Ok(text.split(separator.as_str()).collect::<Vec<_>>().into())
}

/// JSON does not distinguish 2 from 2.0, so a list may mix integers and floats.
fn sum_numbers(This(items): This<List>) -> ResolveResult {
    let build_error =
        || ExecutionError::function_error("sum", "it takes numbers whose sum fits in 64 bits");
    items.iter().try_fold(Cel::Int(0), |total, item| match (total, item) {
        (Cel::Int(a), Cel::Int(b)) => a.checked_add(*b).map(Cel::Int).ok_or_else(build_error),
        (Cel::Int(a), Cel::Float(b)) => Ok(Cel::Float(a as f64 + b)),
        (Cel::Float(a), Cel::Int(b)) => Ok(Cel::Float(a + *b as f64)),
        (Cel::Float(a), Cel::Float(b)) => Ok(Cel::Float(a + b)),
        _ => Err(build_error()),
    })
}
