//! CEL expressions and the templates that embed them. Evaluation is deterministic on every server:
//! nothing here reads a clock, and cost is counted, not timed.

mod functions;
mod meter;
mod references;
mod template;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::HashMap, fmt};

use cel::{IdedExpr, Value as Cel, objects::Key};
pub use references::References;
use runlog_common::{
    cost::{self, QuotaExceeded, VALUE_NANOS},
    names,
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value};
pub use template::Template;

const MAX_SOURCE_BYTES: usize = 4 << 10;
const MAX_DEPTH: u16 = 32;
/// The parser and the interpreter recurse deeper than a default stack allows. Few of these pages
/// are used.
const STACK_BYTES: usize = 64 << 20;
/// The maximum stack use of an evaluation: for its values, and per level of its expression.
/// Allocating a stack costs more than a typical evaluation, so the thread's stack is used if it has
/// this much left.
const VALUE_STACK_BYTES: usize = 512 << 10;
const LEVEL_STACK_BYTES: usize = 128 << 10;
/// The interpreter's errors may quote a whole value.
const MAX_ERROR_BYTES: usize = 400;

/// Variables by name.
pub type Scope = Map<String, Value>;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Expression {
    source: String,
    metered_ast: IdedExpr,
    references: References,
    depth: usize,
}

impl TryFrom<String> for Expression {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        names::check_length("expression", &source, MAX_SOURCE_BYTES)
            .map_err(|error| error.to_string())?;
        stacker::grow(STACK_BYTES, || Self::compile(source.trim().to_owned()))
    }
}

impl Expression {
    fn compile(source: String) -> Result<Self, String> {
        let format_error = |cause: &str| format!("in the expression `{source}`: {cause}");
        let parser = functions::ENVIRONMENT.parser().max_recursion_depth(MAX_DEPTH);
        let mut metered_ast = parser.parse(&source).map_err(|failure| {
            let first_error = failure.errors.first();
            format_error(
                &first_error.map_or_else(|| failure.to_string(), |error| error.msg.clone()),
            )
        })?;
        let (references, depth) =
            References::from_expression(&metered_ast).map_err(|cause| format_error(&cause))?;
        functions::check_function_names(&metered_ast).map_err(|cause| format_error(&cause))?;
        meter::instrument_expression(&mut metered_ast);
        Ok(Self { source, metered_ast, references, depth })
    }

    pub fn references(&self) -> &References {
        &self.references
    }

    pub fn evaluate_json(&self, scope: &Scope) -> Result<Value, String> {
        let mut context = functions::ROOT_CONTEXT.new_inner_scope();
        for (name, references) in &self.references.children {
            if let Some(value) = scope.get(name) {
                let value = select_cel(value, references)
                    .map_err(|error| self.format_error(&error.to_string()))?;
                context.add_variable_from_value(name, value);
            }
        }
        let resolve_value =
            || context.resolve(&self.metered_ast).map_err(|error| error.to_string());
        let required_stack_bytes = VALUE_STACK_BYTES + self.depth * LEVEL_STACK_BYTES;
        let value = stacker::maybe_grow(required_stack_bytes, STACK_BYTES, || {
            meter::run_metered(resolve_value)
        });
        value.and_then(|value| to_json(&value)).map_err(|cause| self.format_error(&cause))
    }

    pub fn evaluate_bool(&self, scope: &Scope) -> Result<bool, String> {
        self.evaluate_json(scope)?
            .as_bool()
            .ok_or_else(|| self.format_error("it must give true or false"))
    }

    /// Formats an error message with this expression's source and `cause`.
    pub fn format_error(&self, cause: &str) -> String {
        format!("`{}`: {}", self.source, names::truncate_text(cause, MAX_ERROR_BYTES))
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}

impl JsonSchema for Expression {
    fn schema_name() -> Cow<'static, str> {
        "Expression".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"description": "A CEL expression.", "type": "string"})
    }
}

/// Converts the referenced parts of `value` to CEL. The copy is charged, since each evaluation
/// makes its own.
fn select_cel(value: &Value, references: &References) -> Result<Cel, QuotaExceeded> {
    let Some(fields) = value.as_object().filter(|_| !references.uses_whole_value) else {
        return charge_copy(value).map(|()| to_cel(value));
    };
    let parts = references.children.iter().filter_map(|(name, references)| {
        Some(select_cel(fields.get(name)?, references).map(|part| (name.clone(), part)))
    });
    Ok(parts.collect::<Result<HashMap<_, _>, _>>()?.into())
}

fn charge_copy(value: &Value) -> Result<(), QuotaExceeded> {
    cost::charge_cost(VALUE_NANOS + value.as_str().map_or(0, str::len) as u64)?;
    match value {
        Value::Array(items) => items.iter().try_for_each(charge_copy),
        Value::Object(fields) => fields.values().try_for_each(charge_copy),
        _ => Ok(()),
    }
}

fn to_cel(value: &Value) -> Cel {
    match value {
        Value::Null => Cel::Null,
        Value::Bool(value) => Cel::Bool(*value),
        Value::Number(number) => (number.as_i64().map(Cel::Int))
            .or(number.as_u64().map(Cel::UInt))
            .or(number.as_f64().map(Cel::Float))
            .unwrap_or(Cel::Null),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| (name.clone(), to_cel(value)));
            fields.collect::<HashMap<_, _>>().into()
        }
    }
}

/// Sorts map keys, since CEL maps are unordered.
fn to_json(value: &Cel) -> Result<Value, String> {
    Ok(match value {
        Cel::Null => Value::Null,
        Cel::Bool(value) => (*value).into(),
        Cel::Int(number) => (*number).into(),
        Cel::UInt(number) => (*number).into(),
        Cel::Float(number) if number.is_finite() => (*number).into(),
        Cel::String(text) => text.as_str().into(),
        Cel::List(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        Cel::Map(map) => {
            let mut fields: Vec<(&Key, &Cel)> = map.map.iter().collect();
            fields.sort_unstable_by_key(|(key, _)| *key);
            let convert_field = |(key, value): (&Key, _)| Ok((key.to_string(), to_json(value)?));
            Value::Object(fields.into_iter().map(convert_field).collect::<Result<_, String>>()?)
        }
        unsupported_value => {
            return Err(format!("this {} has no form in JSON", unsupported_value.type_of()));
        }
    })
}
