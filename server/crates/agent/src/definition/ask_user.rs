//! The tool `ask_user`. No worker serves it: its call waits for a person's answer.

use runlog_common::{
    bounds::check_seconds,
    error::{Error, Result},
};
use runlog_proto::{catalog::ASK_USER_TOOL, v1};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_QUESTION_CHARS: usize = 8_000;
const MAX_CHOICES: usize = 32;
const MAX_CHOICE_CHARS: usize = 1_000;
/// 100 years.
const MAX_EXPIRY_S: u64 = 100 * 365 * 86_400;
/// In these a model writes the arguments, so it is not offered `expiry_s`.
const MODEL_DRIVEN_ALGORITHMS: [&str; 3] = ["tool_loop", "react", "supervisor"];
const OTHER_ALGORITHMS_WITH_TOOLS: [&str; 3] = ["workflow", "fsm", "external"];

/// Offers the tool `ask_user`, whose call waits for a person's answer.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "`ask_user` must be true, false or {expiry_s}")]
pub enum AskUserField {
    Flag(bool),
    Settings {
        /// A question that is not answered in this time fails with `QuestionExpired`.
        expiry_s: f64,
    },
}

pub struct AskUser {
    pub expiry_s: Option<f64>,
    has_expiry_parameter: bool,
}

impl AskUser {
    /// Returns `None` if `field` is false.
    pub fn from_field(field: AskUserField, algorithm: &str) -> Result<Option<Self>> {
        let expiry_s = match field {
            AskUserField::Flag(false) => return Ok(None),
            AskUserField::Flag(true) => None,
            AskUserField::Settings { expiry_s } => Some(expiry_s),
        };
        expiry_s.map(|seconds| check_seconds("ask_user.expiry_s", seconds)).transpose()?;
        let has_expiry_parameter = OTHER_ALGORITHMS_WITH_TOOLS.contains(&algorithm);
        if !has_expiry_parameter && !MODEL_DRIVEN_ALGORITHMS.contains(&algorithm) {
            let cause = format!("{algorithm} calls no tools: set it on an agent that does");
            return Err(Error::invalid("ask_user", cause));
        }
        Ok(Some(Self { expiry_s, has_expiry_parameter }))
    }

    pub fn build_declaration(&self) -> v1::ToolDeclaration {
        let mut parameters = json!({
            "type": "object",
            "properties": {
                "question": {"type": "string", "minLength": 1, "maxLength": MAX_QUESTION_CHARS},
                "choices": {
                    "type": "array",
                    "description": "Suggested answers, if there are only a few.",
                    "items": {"type": "string", "maxLength": MAX_CHOICE_CHARS},
                    "maxItems": MAX_CHOICES,
                },
            },
            "required": ["question"],
            "additionalProperties": false,
        });
        if self.has_expiry_parameter {
            parameters["properties"]["expiry_s"] =
                json!({"type": "number", "exclusiveMinimum": 0, "maximum": MAX_EXPIRY_S});
        }
        v1::ToolDeclaration {
            name: ASK_USER_TOOL.into(),
            description: "Asks the user a question, and returns their answer.".into(),
            parameters: parameters.to_string(),
            // It has no side effect, so no hold applies to it.
            delivery: v1::Delivery::AtLeastOnce.into(),
            ..Default::default()
        }
    }
}
