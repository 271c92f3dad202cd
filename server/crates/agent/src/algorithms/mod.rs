//! The built-in algorithms, and their registry.

pub mod external;
mod fsm;
mod generate_test_repair;
mod generator_critic;
mod plan_and_execute;
pub mod react;
mod router;
mod self_consistency;
mod supervisor;
pub mod tool_loop;
mod workflow;

use std::borrow::Cow;

use runlog_common::error::{Error, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::{Algorithm, definition::file::Source};

const DEFAULT_ALGORITHM: &str = "tool_loop";

/// All algorithms, by the name used in agent files.
const ALGORITHMS: &[AlgorithmEntry] = &[
    build_entry::<tool_loop::ToolLoop>(DEFAULT_ALGORITHM),
    build_entry::<react::React>("react"),
    build_entry::<supervisor::Supervisor>("supervisor"),
    build_entry::<plan_and_execute::PlanAndExecute>("plan_and_execute"),
    build_entry::<router::Router>("router"),
    build_entry::<workflow::Workflow>("workflow"),
    build_entry::<fsm::Fsm>("fsm"),
    build_entry::<generate_test_repair::GenerateTestRepair>("generate_test_repair"),
    build_entry::<generator_critic::GeneratorCritic>("generator_critic"),
    build_entry::<self_consistency::SelfConsistency>("self_consistency"),
    build_entry::<external::External>("external"),
];

struct AlgorithmEntry {
    name: &'static str,
    parse: fn(Source) -> Result<Box<dyn Algorithm>>,
    build_schema: fn(&mut SchemaGenerator) -> Schema,
}

const fn build_entry<A: Algorithm + DeserializeOwned + JsonSchema + 'static>(
    name: &'static str,
) -> AlgorithmEntry {
    AlgorithmEntry {
        name,
        parse: |source| Ok(Box::new(source.parse::<A>()?)),
        build_schema: SchemaGenerator::subschema_for::<A>,
    }
}

pub fn get_default_algorithm() -> String {
    DEFAULT_ALGORITHM.into()
}

pub fn list_algorithm_names() -> Vec<&'static str> {
    ALGORITHMS.iter().map(|entry| entry.name).collect()
}

pub fn parse_algorithm(name: &str, source: Source) -> Result<Box<dyn Algorithm>> {
    let entry = ALGORITHMS.iter().find(|entry| entry.name == name).ok_or_else(|| {
        Error::invalid(
            "algorithm",
            format_args!("{name:?} is not one of {}", list_algorithm_names().join(", ")),
        )
    })?;
    let mut algorithm = (entry.parse)(source)?;
    algorithm.validate_and_init()?;
    Ok(algorithm)
}

/// Represents an agent definition of any algorithm in a JSON Schema.
pub struct AnyDefinition;

impl JsonSchema for AnyDefinition {
    fn schema_name() -> Cow<'static, str> {
        "Definition".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let build_case = |entry: &AlgorithmEntry| {
            let required_fields: &[_] =
                if entry.name == DEFAULT_ALGORITHM { &[] } else { &["algorithm"] };
            let condition = json!({"properties": {"algorithm": {"const": entry.name}}, "required": required_fields});
            json!({"if": condition, "then": (entry.build_schema)(generator)})
        };
        let cases: Vec<_> = ALGORITHMS.iter().map(build_case).collect();
        json_schema!({
            "type": "object",
            "properties": {"algorithm": {"enum": list_algorithm_names(), "default": DEFAULT_ALGORITHM}},
            "allOf": cases,
        })
    }
}
