//! Generates a candidate, evaluates it, and retries with the feedback until one is accepted.

use std::num::NonZeroU32;

use runlog_common::error::Result;
use runlog_config::json_schema::model_output::strip_code_fence;
use runlog_proto::{
    Json,
    catalog::{LlmCompleted, Outcome, OutcomeKind, Payload, Verdict},
    model::{Message, ModelRequest, Role},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    chat::{self, ChatInput, Params},
    replies,
};
use crate::{Context, EventRef};

const TAG: &str = "gen";
const DEFAULT_MAX_ITERATIONS: u32 = 3;
/// The key of the only state entry.
const LATEST_CANDIDATE_KEY: u16 = 0;

/// Declares a struct with the parameters that both refinement algorithms share added to its own.
macro_rules! refining_parameters {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        crate::parameters! {
            $(#[$meta])*
            pub struct $name {
                #[serde(default)]
                system: String,
                /// Parameters that are passed to the provider that generates the candidates.
                #[serde(default)]
                params: crate::runtime::chat::Params,
                /// The maximum number of candidates. The default is 3.
                max_iterations: Option<std::num::NonZeroU32>,
                /// Whether a code fence around a whole reply is removed. The default is true.
                extract_code: Option<bool>,
                $($fields)*
            }
        }

        impl $name {
            fn build_refinement(&self) -> crate::runtime::refine::Refinement<'_> {
                crate::runtime::refine::Refinement {
                    system: &self.system,
                    params: &self.params,
                    max_iterations: self.max_iterations,
                    extract_code: self.extract_code.unwrap_or(true),
                    judge: self,
                }
            }
        }
    };
}
pub(crate) use refining_parameters;

pub trait Judge {
    /// Requests a verdict on `candidate`. `iteration` starts at 1.
    fn request_verdict(&self, cx: &mut Context, candidate: &str, iteration: u32) -> Result<()>;

    /// The verdict in `event`, if any.
    fn extract_verdict(&self, event: &Payload) -> Option<Verdict>;
}

pub struct Refinement<'a> {
    pub system: &'a str,
    pub params: &'a Params,
    pub max_iterations: Option<NonZeroU32>,
    pub extract_code: bool,
    pub judge: &'a dyn Judge,
}

/// The latest candidate.
#[derive(Serialize, Deserialize)]
struct LatestCandidate {
    iteration: u32,
    request_id: String,
    reply_seq: u64,
}

impl Refinement<'_> {
    pub fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        match event.payload {
            Payload::RunStarted(start_event) => {
                if let Some(input) = ChatInput::parse_or_finish(cx, &start_event.input) {
                    let messages = input.into_messages(self.system, "");
                    chat::request_completion(
                        cx,
                        TAG,
                        ModelRequest { messages, ..chat::build_request(cx, self.params) },
                    );
                }
            }
            Payload::LlmCompleted(reply) if reply.tag == TAG => {
                let iteration = cx
                    .get_state::<LatestCandidate>(LATEST_CANDIDATE_KEY)?
                    .map_or(0, |previous_candidate| previous_candidate.iteration)
                    + 1;
                let request_id = chat::get_request_id(event);
                cx.set_state(
                    LATEST_CANDIDATE_KEY,
                    &LatestCandidate { iteration, request_id, reply_seq: event.seq },
                );
                match replies::get_complete_text(reply) {
                    Ok(_) => {
                        self.judge.request_verdict(cx, self.extract_candidate(reply), iteration)?
                    }
                    Err(truncation_error) => {
                        self.handle_verdict(cx, &Verdict::reject(truncation_error))?
                    }
                }
            }
            Payload::LlmFailed(failure) => cx.finish_run(chat::to_failure_outcome(failure)),
            payload => {
                if let Some(verdict) = self.judge.extract_verdict(payload) {
                    self.handle_verdict(cx, &verdict)?;
                }
            }
        }
        Ok(())
    }

    fn extract_candidate<'r>(&self, reply: &'r LlmCompleted) -> &'r str {
        let text = reply.response.message.text();
        if self.extract_code { strip_code_fence(text) } else { text }
    }

    fn handle_verdict(
        &self,
        cx: &mut Context,
        Verdict { ok, feedback, .. }: &Verdict,
    ) -> Result<()> {
        let LatestCandidate { iteration, request_id, reply_seq } =
            cx.require_state(LATEST_CANDIDATE_KEY)?;
        if !ok && iteration < self.max_iterations.map_or(DEFAULT_MAX_ITERATIONS, NonZeroU32::get) {
            let text = format!(
                "That was not accepted:\n{feedback}\n\nPut it right, and give the whole answer again."
            );
            let delta = vec![Message::new(Role::User, text)];
            chat::continue_conversation(
                cx,
                TAG,
                chat::build_request(cx, self.params),
                request_id,
                delta,
            );
            return Ok(());
        }
        let Payload::LlmCompleted(reply) = cx.read_payload(reply_seq)? else {
            return Err(cx.build_corruption_error("its candidate is not a reply"));
        };
        let value = Json::from(
            json!({"candidate": self.extract_candidate(&reply), "iterations": iteration}),
        );
        let reason = format!("candidate {iteration}, the last, was rejected: {feedback}");
        cx.finish_run(match ok {
            true => Outcome::success(value),
            false => Outcome { value, ..Outcome::because(OutcomeKind::NoSolution, reason) },
        });
        Ok(())
    }
}
