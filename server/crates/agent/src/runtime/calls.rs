//! A call declared in an agent file: to a tool, a model or a child agent.

use runlog_common::{
    cost,
    error::{Error, Result},
    names,
};
use runlog_config::{
    expression::{References, Scope, Template},
    json_schema::{Schema, model_output::extract_object},
};
use runlog_proto::{
    Json,
    catalog::{NodeFailed, Outcome, OutcomeKind, Payload, ToolFailed},
    model::{Message, ModelRequest, Role, ToolCall},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    chat::{self, ChatInput, Params},
    replies,
};
use crate::{Agent, Context, Requirements, algorithms::tool_loop::request_tool};

/// Declares a struct with the call fields added to its own. `#[serde(flatten)]` would accept
/// unknown fields.
macro_rules! with_call {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($fields)*
            /// Calls this tool.
            tool: Option<String>,
            /// The tool's arguments.
            args: Option<runlog_config::expression::Template>,
            /// Sends this prompt to the model.
            prompt: Option<runlog_config::expression::Template>,
            system: Option<String>,
            /// Defaults to the agent's model.
            model: Option<String>,
            /// Parameters that are passed to the provider.
            params: Option<crate::runtime::chat::Params>,
            /// A JSON Schema for the reply, which is then parsed as a JSON object.
            schema: Option<crate::runtime::calls::ReplySchema>,
            /// Starts this agent as a child.
            agent: Option<crate::Agent>,
            /// The child's input. A string is used as its task.
            input: Option<runlog_config::expression::Template>,
        }

        impl $name {
            pub fn call(&self) -> crate::runtime::calls::Call<'_> {
                crate::runtime::calls::Call {
                    tool: self.tool.as_deref(),
                    args: self.args.as_ref(),
                    prompt: self.prompt.as_ref(),
                    system: self.system.as_deref(),
                    model: self.model.as_deref(),
                    params: self.params.as_ref(),
                    schema: self.schema.as_ref(),
                    agent: self.agent.as_ref(),
                    input: self.input.as_ref(),
                }
            }
        }
    };
}
pub(crate) use with_call;

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Scope")]
#[schemars(with = "Scope")]
pub struct ReplySchema {
    pub json: Json,
    pub validator: Schema,
}

impl TryFrom<Scope> for ReplySchema {
    type Error = String;

    fn try_from(schema: Scope) -> Result<Self, String> {
        let schema = Value::Object(schema);
        let validator = Schema::compile(&schema);
        Ok(Self {
            validator: validator.map_err(|error| format!("not a JSON Schema: {error}"))?,
            json: schema.into(),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub tool: Option<&'a str>,
    pub args: Option<&'a Template>,
    pub prompt: Option<&'a Template>,
    pub system: Option<&'a str>,
    pub model: Option<&'a str>,
    pub params: Option<&'a Params>,
    pub schema: Option<&'a ReplySchema>,
    pub agent: Option<&'a Agent>,
    pub input: Option<&'a Template>,
}

impl<'a> Call<'a> {
    /// Counts how many of `tool`, `prompt` and `agent` are set.
    pub fn count_targets(self) -> usize {
        [self.tool.is_some(), self.prompt.is_some(), self.agent.is_some()]
            .map(usize::from)
            .iter()
            .sum()
    }

    pub fn validate_fields(self, path: &str) -> Result<()> {
        let has_model_options =
            self.system.or(self.model).is_some() || self.params.is_some() || self.schema.is_some();
        let checks = [
            (self.args.is_some() && self.tool.is_none(), "`args` needs a `tool`"),
            (self.input.is_some() && self.agent.is_none(), "`input` needs an `agent`"),
            (
                has_model_options && self.prompt.is_none(),
                "`system`, `model`, `params` and `schema` need a `prompt`",
            ),
            (
                self.args.is_some_and(|args| !args.may_be_object()),
                "`args` must be a mapping, or one ${…}",
            ),
        ];
        if let Some((_, message)) = checks.into_iter().find(|(is_violated, _)| *is_violated) {
            return Err(Error::invalid(path, message));
        }
        let tool_check = self.tool.map_or(Ok(()), |tool| names::check_name("tool", tool));
        let model_check = self.model.map(names::split_model).transpose();
        tool_check.and(model_check.map(drop)).map_err(|error| Error::invalid(path, error))
    }

    fn get_template(self) -> Option<&'a Template> {
        self.args.or(self.prompt).or(self.input)
    }

    pub fn get_references(self) -> References {
        self.get_template().map(|template| template.references().clone()).unwrap_or_default()
    }

    pub fn add_requirements(self, path: String, requirements: &mut Requirements<'a>) {
        requirements.uses_model |= self.prompt.is_some() && self.model.is_none();
        requirements.other_models.extend(self.model);
        requirements.tools.extend(self.tool);
        requirements.agents.extend(self.agent.map(|agent| agent.with_path(path)));
        requirements.prompts.extend(self.system);
    }

    /// Emits the call as `name`. Returns the error message if its template fails to render. Without
    /// a template, a tool or child receives `item`; without `item`, a child receives the run's
    /// input.
    pub fn emit_request(
        self,
        cx: &mut Context,
        name: &str,
        scope: &Scope,
        item: Option<Json>,
    ) -> Result<Option<String>> {
        let argument =
            match self.get_template().map(|template| template.render_value(scope)).transpose() {
                Ok(rendered_value) => rendered_value.map(Json::from).or(item),
                Err(error) => return Ok(Some(error)),
            };
        if let Some(tool) = self.tool {
            let call = ToolCall::new(tool, argument.unwrap_or_else(Json::empty_object));
            request_tool(cx, &ToolCall { id: name.into(), ..call });
        } else if let Some(agent) = self.agent {
            let input = match argument {
                Some(input) if input.is_object() => input,
                Some(task) => json!({"task": task.to_text()}).into(),
                None => cx.read_input()?,
            };
            cx.start_child(agent, name, input, None);
        } else {
            let system = self.system.map(|system| Message::new(Role::System, system));
            let user_message = Message::new(Role::User, argument.unwrap_or_default().to_text());
            let base_request = chat::build_request(cx, self.params.unwrap_or(&Params::new()));
            let request = ModelRequest {
                model: self.model.map(String::from).or(base_request.model.clone()),
                messages: system.into_iter().chain([user_message]).collect(),
                response_schema: self.schema.map(|schema| schema.json.clone()),
                ..base_request
            };
            chat::request_completion(cx, name, request);
        }
        Ok(None)
    }

    /// Extracts the call's result from `completion`, or returns the run outcome for its failure.
    pub fn extract_result(self, completion: &Payload) -> Result<Json, Outcome> {
        let result = match completion {
            Payload::ToolCompleted(tool_result) => Ok(tool_result.result.clone()),
            Payload::LlmCompleted(reply) => {
                replies::get_complete_text(reply).and_then(|text| self.parse_reply(text))
            }
            Payload::LlmFailed(failure) => return Err(chat::to_failure_outcome(failure)),
            Payload::ChildCompleted(child) => replies::get_outcome_value(&child.outcome)
                .cloned()
                .map_err(|description| format!("the child {description}")),
            Payload::ToolFailed(ToolFailed { error, .. })
            | Payload::NodeFailed(NodeFailed { error, .. }) => {
                Err(format!("{}: {}", error.error_type, error.message))
            }
            _ => Ok(Json::null()),
        };
        result.map_err(|reason| Outcome::because(OutcomeKind::Failed, reason))
    }

    fn parse_reply(self, reply: &str) -> Result<Json, String> {
        let Some(schema) = self.schema else { return Ok(Value::from(reply).into()) };
        let object = extract_object(reply).map_err(|error| format!("the reply is {error}"))?;
        schema.validator.find_violation("reply", object.as_str()).map_or(Ok(object), Err)
    }
}

/// Prefixes the reason in `failure` with the `path` of the failed call.
pub fn prefix_failure(path: &str, failure: Outcome) -> Outcome {
    Outcome::because(failure.kind, format!("{path}: {}", failure.reason.unwrap_or_default()))
}

/// The name of the call that `event` completes, if any.
pub fn get_completed_call_name(event: &Payload) -> Option<&str> {
    match event {
        Payload::ToolCompleted(completion) => Some(&completion.call_id),
        Payload::ToolFailed(failure) => Some(&failure.call_id),
        Payload::LlmCompleted(reply) => Some(&reply.tag),
        Payload::LlmFailed(failure) => Some(&failure.tag),
        Payload::ChildCompleted(child) => child.own_tag(),
        _ => None,
    }
}

/// Builds a scope with the variables `input` and `task`, each only if `references` includes it.
pub fn build_input_scope(cx: &mut Context, references: &References) -> Result<Scope> {
    let mut scope = Scope::new();
    if references.children.contains_key("input") {
        scope.insert("input".into(), decode_value(&cx.read_input()?)?);
    }
    if references.children.contains_key("task") {
        scope.insert("task".into(), ChatInput::from_context(cx)?.into_task().text().into());
    }
    Ok(scope)
}

pub fn decode_value(json: &Json) -> Result<Value> {
    cost::decode_json(json)
        .map_err(|error| Error::invalid("a value that an expression reads", error))
}

pub fn encode_value(value: &impl Serialize) -> Result<Json> {
    Json::encode(value).map_err(|error| Error::Invalid(error.to_string()))
}
