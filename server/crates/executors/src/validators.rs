//! The validators of the configuration file: a JSON Schema, an expression or a command.

use std::{path::Path, sync::Arc};

use runlog_config::{
    ValidatorConfig, ValidatorInput,
    expression::{Expression, Scope},
    json_schema::Schema,
};
use runlog_proto::{
    Json,
    catalog::{ValidateRequested, Verdict, error_type},
    limits::MAX_REASON_BYTES,
};
use runlog_sdk::{Failure, TaskContext, Validator};
use serde_json::Value;

use crate::{
    TOOL_CONCURRENCY, build_command_variables, command,
    process::{Program, StderrTail},
};

/// Returns `None` for an entry that has only policy.
pub fn build_validator(
    name: &str,
    config: &ValidatorConfig,
    directory: &Path,
) -> anyhow::Result<Option<Validator>> {
    if let Some(schema) = &config.schema {
        let schema = Schema::compile(schema).map_err(anyhow::Error::msg)?;
        return Ok(Some(build_blocking_validator(name, move |request| {
            Ok(validate_by_schema(&schema, &request.candidate))
        })));
    }
    if let Some(expression) = config.expression.clone() {
        return Ok(Some(build_blocking_validator(name, move |request| {
            validate_by_expression(&expression, request)
        })));
    }
    let command = config.command.as_ref();
    let program =
        command.and_then(|command| Program::new(command, &config.env, &config.pass_env, directory));
    Ok(program.map(Arc::new).map(|program| {
        let stdin = config.stdin;
        let run = move |request, call| validate_by_command(program.clone(), stdin, request, call);
        Validator::new(name, run).capacity(config.concurrency.unwrap_or(TOOL_CONCURRENCY))
    }))
}

/// Builds a CPU-bound validator. It runs on a blocking thread, so that a large candidate does not
/// block the server's tasks.
fn build_blocking_validator(
    name: &str,
    validate: impl Fn(ValidateRequested) -> Result<Verdict, Failure> + Send + Sync + 'static,
) -> Validator {
    let validate = Arc::new(validate);
    let run = move |request, _| {
        let validate = validate.clone();
        async move { tokio::task::spawn_blocking(move || validate(request)).await? }
    };
    Validator::new(name, run).capacity(TOOL_CONCURRENCY)
}

fn validate_by_schema(schema: &Schema, candidate: &str) -> Verdict {
    schema.find_violation("$", candidate).map_or_else(Verdict::accept, Verdict::reject)
}

fn validate_by_expression(
    expression: &Expression,
    request: ValidateRequested,
) -> Result<Verdict, Failure> {
    let scope = Scope::from_iter([
        ("candidate".into(), Value::String(request.candidate)),
        ("context".into(), request.context.decode()?),
    ]);
    let build_failure = |error| Failure::new(error_type::EXPRESSION, error);
    Ok(match expression.evaluate_json(&scope).map_err(build_failure)? {
        Value::Bool(false) => Verdict::reject(format!("it must hold that: {expression}")),
        value => Verdict::read(&value.into()).map_err(|error| {
            build_failure(format!("it gave neither a boolean nor a verdict: {error}"))
        })?,
    })
}

async fn validate_by_command(
    program: Arc<Program>,
    stdin: Option<ValidatorInput>,
    request: ValidateRequested,
    call: TaskContext,
) -> Result<Verdict, Failure> {
    let input = match stdin {
        Some(ValidatorInput::Request) => format!("{}\n", Json::encode(&request)?),
        Some(ValidatorInput::Candidate) | None => request.candidate,
    };
    let stderr_tail = StderrTail::default();
    let (exit_code, output) =
        command::execute_program(&program, input, &build_command_variables(&call), &stderr_tail)
            .await?;
    let output = String::from_utf8_lossy(&output);
    let output = output.trim_start_matches('\u{feff}').trim();
    let reported_verdict = Json::parse(output).ok().and_then(|json| Verdict::read(&json).ok());
    Ok(match reported_verdict {
        Some(verdict) if exit_code == 0 || !verdict.ok => verdict,
        _ if exit_code == 0 => Verdict::accept(),
        _ => {
            // A test runner's summary comes last.
            let tail_start =
                output.ceil_char_boundary(output.len().saturating_sub(MAX_REASON_BYTES / 2));
            let exit_message =
                stderr_tail.format_message(&format!("the check exited with status {exit_code}"));
            Verdict::reject(format!("{}\n{exit_message}", &output[tail_start..]).trim())
        }
    })
}
