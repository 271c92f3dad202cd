//! What a foreign runtime tells the SDK.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    Error, Failure, Json, Result,
    catalog::{
        ChildRequested, LlmRequested, Outcome, OutcomeKind, Payload, StepOptions, TimerSet,
        ToolRequested,
    },
    ids,
    model::ModelRequest,
    worker::RaisedError,
};

/// With the suffix of a repeated key, it is still a valid `call_id` or `tag`.
const MAX_KEY_BYTES: usize = 100;
const MAX_NAME_BYTES: usize = 128;

pub(super) enum Request {
    /// An event to append.
    Action { payload: Box<Payload>, key: Option<String>, ignores_changes: bool },
    /// The next signal of this type.
    Signal(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum RequestType {
    Step,
    Model,
    Tool,
    Child,
    Sleep,
    Signal,
    Emit,
}

/// The fields of every type in one struct, since serde cannot read [`Json`] in a tagged enum.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(rename = "type")]
    request_type: RequestType,
    key: Option<String>,
    #[serde(default)]
    ignore_changes: bool,
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    #[serde(default)]
    at_least_once: bool,
    #[serde(default)]
    requires_approval: bool,
    #[serde(default)]
    timeout_ms: u64,
    #[serde(default)]
    max_attempts: u32,
    model: Option<String>,
    messages: Option<Vec<crate::model::Message>>,
    tools: Option<Vec<crate::model::ToolSpec>>,
    response_schema: Option<Json>,
    params: Option<std::collections::BTreeMap<String, Json>>,
    #[serde(default)]
    stream: bool,
    agent: Option<String>,
    input: Option<&'a RawValue>,
    delay_ms: Option<u64>,
    event_type: Option<String>,
    data: Option<&'a RawValue>,
}

fn parse_json<'a, T: Deserialize<'a>>(subject: &str, text: &'a str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::invalid_argument(format!("{subject}: {error}")))
}

fn require_field<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid_argument(format!("request: `{field}` is missing")))
}

/// The server would refuse the same, but only by parking the run.
fn read_name(field: &str, name: Option<String>) -> Result<String> {
    let name = require_field(field, name)?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.bytes().all(is_allowed) {
        let rule = format!("1 to {MAX_NAME_BYTES} letters, digits, `_`, `.` or `-`");
        return Err(Error::invalid_argument(format!(
            "request: `{field}` must be {rule}, not {name:?}"
        )));
    }
    Ok(name)
}

fn read_object(field: &str, value: Option<&RawValue>) -> Result<Json> {
    Json::parse_object(value.map_or("", RawValue::get))
        .map_err(|error| Error::invalid_argument(format!("request: `{field}`: {error}")))
}

fn read_event_type(event_type: Option<String>) -> Result<String> {
    let event_type = read_name("event_type", event_type)?;
    match ids::is_engine_type(&event_type) {
        true => Err(Error::invalid_argument(format!(
            "request: the event type {event_type} is reserved"
        ))),
        false => Ok(event_type),
    }
}

impl Request {
    pub fn parse(text: &str) -> Result<Self> {
        let fields: Fields = parse_json("request", text)?;
        let is_invalid = |key: &&String| {
            key.is_empty() || key.len() > MAX_KEY_BYTES || key.contains(char::is_control)
        };
        if let Some(key) = fields.key.as_ref().filter(is_invalid) {
            let rule = format!("1 to {MAX_KEY_BYTES} bytes without control characters");
            return Err(Error::invalid_argument(format!(
                "request: `key` must be {rule}, not {key:?}"
            )));
        }
        let Fields { at_least_once, requires_approval, timeout_ms, max_attempts, .. } = fields;
        let options = StepOptions { at_least_once, requires_approval, timeout_ms, max_attempts };
        let payload = match fields.request_type {
            RequestType::Step | RequestType::Tool => Payload::ToolRequested(ToolRequested {
                call_id: String::new(),
                name: read_name("name", fields.name)?,
                arguments: read_object("arguments", fields.arguments)?,
                raw_arguments: None,
                step: matches!(fields.request_type, RequestType::Step).then_some(options),
            }),
            RequestType::Model => {
                let request = ModelRequest {
                    model: fields.model,
                    messages: require_field("messages", fields.messages)?,
                    tools: fields.tools.unwrap_or_default().into(),
                    response_schema: fields.response_schema,
                    params: fields.params.unwrap_or_default(),
                    stream: fields.stream,
                    ..ModelRequest::default()
                };
                Payload::LlmRequested(LlmRequested { request, tag: String::new(), conv: None })
            }
            RequestType::Child => Payload::ChildRequested(ChildRequested {
                agent: read_name("agent", fields.agent)?,
                input: read_object("input", fields.input)?,
                tag: None,
            }),
            RequestType::Sleep => Payload::TimerSet(TimerSet {
                kind: "sleep".into(),
                delay_ms: require_field("delay_ms", fields.delay_ms)?,
            }),
            RequestType::Emit => Payload::Other {
                event_type: read_event_type(fields.event_type)?,
                data: read_object("data", fields.data)?,
            },
            RequestType::Signal => return read_event_type(fields.event_type).map(Self::Signal),
        };
        let (key, ignores_changes) = (fields.key, fields.ignore_changes);
        Ok(Self::Action { payload: Box::new(payload), key, ignores_changes })
    }
}

/// How a function or a step's closure has ended.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Completion {
    Value(Json),
    Error(RaisedError),
    Outcome(Outcome),
}

impl Completion {
    pub fn parse(text: &str) -> Result<Self> {
        parse_json("result", text)
    }

    /// It fails only to park the run.
    pub fn into_outcome(self) -> Result<Outcome, Failure> {
        let failure = match self {
            Self::Value(value) => return Ok(Outcome::success(value)),
            Self::Outcome(outcome) => return Ok(outcome),
            Self::Error(error) => Failure::from(error),
        };
        if failure.park {
            return Err(failure);
        }
        #[derive(serde::Serialize)]
        struct Failed {
            error: crate::catalog::ToolError,
        }
        let error = failure.to_error();
        let reason = Some(format!("{}: {}", error.error_type, error.message));
        Ok(Outcome { kind: OutcomeKind::Failed, value: Json::encode(&Failed { error })?, reason })
    }

    pub fn into_step_result(self) -> Result<Result<Json, Failure>> {
        match self {
            Self::Value(value) => Ok(Ok(value)),
            Self::Error(error) => Ok(Err(error.into())),
            Self::Outcome(_) => Err(Error::invalid_argument("result: a step has no `outcome`")),
        }
    }
}
