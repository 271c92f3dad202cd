//! `generator_critic`: a second model call judges each candidate.

use runlog_common::{
    error::{Error, Result},
    names::split_model,
};
use runlog_proto::{
    catalog::{Payload, Verdict},
    model::Message,
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    Algorithm, Context, EventRef, Requirements,
    runtime::{
        chat::{self, ChatInput},
        refine::{Judge, refining_parameters},
        replies,
    },
};

const TAG: &str = "critic";
const DEFAULT_CRITIC_PROMPT: &str =
    "Judge strictly whether the candidate does all that the task asks.";
const FORMAT_INSTRUCTIONS: &str = "Reply with only the JSON object {\"ok\": true or false, \"feedback\": \
    \"what must change\"}.";

refining_parameters! {
    /// Generates a candidate, and retries with a critic's feedback until the critic accepts one.
    pub struct GeneratorCritic {
        /// The critic's system prompt: the criteria to check.
        critic_system: Option<String>,
        /// The default is `model`.
        critic_model: Option<String>,
    }
}

impl Algorithm for GeneratorCritic {
    fn validate_and_init(&mut self) -> Result<()> {
        let model = self.critic_model.as_deref().map(split_model).transpose();
        model.map(drop).map_err(|error| Error::invalid("critic_model", error))
    }

    fn get_requirements(&self) -> Requirements<'_> {
        let other_models = self.critic_model.as_deref().into_iter().collect();
        Requirements {
            uses_model: true,
            other_models,
            prompts: vec![&self.system],
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        self.build_refinement().reduce(cx, event)
    }
}

impl Judge for GeneratorCritic {
    fn request_verdict(&self, cx: &mut Context, candidate: &str, _: u32) -> Result<()> {
        let task = ChatInput::from_context(cx)?.into_task();
        let content = Some(format!("Task:\n{}\n\nCandidate:\n{candidate}", task.text()));
        let schema = json!({
            "type": "object",
            "properties": {"ok": {"type": "boolean"}, "feedback": {"type": "string"}},
            "required": ["ok", "feedback"],
            "additionalProperties": false,
        });
        let system =
            [self.critic_system.as_deref().unwrap_or(DEFAULT_CRITIC_PROMPT), FORMAT_INSTRUCTIONS]
                .join("\n\n");
        let mut request =
            chat::build_single_turn_request(cx, &system, Message { content, ..task }, Some(schema));
        request.model = self.critic_model.clone().or(request.model);
        chat::request_completion(cx, TAG, request);
        Ok(())
    }

    fn extract_verdict(&self, event: &Payload) -> Option<Verdict> {
        #[derive(Deserialize)]
        struct Critique {
            ok: bool,
            feedback: Option<String>,
        }
        let Payload::LlmCompleted(reply) = event else { return None };
        Some(match replies::parse_structured(reply) {
            Ok(Critique { ok, feedback }) => {
                Verdict { ok, ..Verdict::reject(feedback.unwrap_or_default()) }
            }
            Err(error) => {
                Verdict::reject(format!("the critic's verdict could not be read: {error}"))
            }
        })
    }
}
