//! Converts a command to the name of its handler in Python, and that handler's arguments.

use pyo3::{
    IntoPyObjectExt, intern,
    prelude::*,
    types::{PyAny, PyString},
};
use runlog_sdk::algorithm::{Command, Resolution};
use serde::Serialize;

fn encode_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a command is plain data")
}

/// The two commands of every step have their fields as arguments, so that Python parses no JSON
/// that it does not use.
pub fn convert_command(py: Python, command: Command) -> PyResult<Bound<PyAny>> {
    match command {
        Command::Resolve { instance, number, handle, time_ms, replaying, result } => {
            let result = match result {
                Resolution::Value(value) => {
                    (intern!(py, "value"), PyString::new(py, value.as_str()))
                }
                Resolution::Error(error) => {
                    (intern!(py, "error"), PyString::new(py, &encode_json(&error)))
                }
            };
            let arguments = (instance, handle, result, number, time_ms, replaying);
            (intern!(py, "resolve"), arguments).into_bound_py_any(py)
        }
        Command::RunStep {
            instance,
            handle,
            task,
            arguments,
            changed,
            attempt,
            idempotency_key,
            user,
            traceparent,
            tracestate,
        } => {
            let fields =
                (user, attempt, idempotency_key, traceparent, tracestate, arguments.as_str());
            (intern!(py, "run_step"), (instance, handle, task, changed, fields))
                .into_bound_py_any(py)
        }
        command => convert_json_command(py, encode_json(&command)),
    }
}

pub fn convert_json_command(py: Python, json: String) -> PyResult<Bound<PyAny>> {
    (intern!(py, "json"), (json,)).into_bound_py_any(py)
}
