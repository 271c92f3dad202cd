//! A session whose client keeps sending during its turns, so that messages race with a turn's model
//! calls, its questions and its end.

use anyhow::Result;
use futures::future::try_join_all;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use runlog_common::error::ErrorReason;
use runlog_proto::{
    model::{Message, ModelRequest, Role},
    v1::{self, OnBusy},
};
use serde_json::{Value, json};

use super::{
    Simulation,
    clients::{ignore_rejection, rpc},
    observer::create_caller,
    scenario::{ConcurrentMessage, Job, build_start_request},
    workload::generate_call,
};
use crate::{mock_model, parse_data};

const AGENT: &str = "clerk";
const SYSTEM_PROMPT: &str = "You are a clerk.";

pub fn build_agent(tools: &[&String]) -> Value {
    json!({"name": AGENT, "model": "sim/one", "system": SYSTEM_PROMPT, "tools": tools,
           "ask_user": {"expiry_s": 2}, "on_busy": "steer", "output_schema": {"type": "array"}})
}

/// For this agent: an invalid answer in place of some final ones, and the reply to a repair.
pub fn build_output_reply(request: &ModelRequest) -> Option<Message> {
    let messages = &request.messages;
    messages[0].text().starts_with(SYSTEM_PROMPT).then_some(())?;
    match mock_model::build_reply(messages) {
        // A repair prompt is not a script.
        Err(_) => Some(Message::new(Role::Assistant, "[]")),
        Ok(reply)
            if reply.response.message.tool_calls.is_empty() && messages.len().is_multiple_of(3) =>
        {
            Some(Message::new(Role::Assistant, "not JSON"))
        }
        Ok(_) => None,
    }
}

pub fn generate_job(rng: &mut StdRng) -> Job {
    let (mut after_ms, mut follows_question) = (0, false);
    let messages = (0..rng.random_range(4..9)).map(|_| {
        // A turn with no calls is one model call, which takes up to 400 ms. A question is asked
        // after such a call, and expires after 2 s.
        let max_delay_ms = *[50, 500, 2_500].choose(rng).expect("it is not empty");
        after_ms += rng.random_range(if follows_question { 300..3_500 } else { 0..max_delay_ms });
        follows_question = rng.random_range(0..3) == 0;
        let script = if follows_question {
            json!([[["ask_user", {"question": "Which?"}]]])
        } else if rng.random_bool(0.5) {
            json!([[generate_call(rng), generate_call(rng)]])
        } else {
            json!([])
        };
        let modes = [OnBusy::Unspecified, OnBusy::Steer, OnBusy::Enqueue, OnBusy::Interrupt];
        let on_busy = *modes.choose(rng).expect("it is not empty");
        ConcurrentMessage { after_ms, text: script.to_string(), on_busy }
    });
    Job {
        concurrent_messages: messages.collect(),
        ..Job::new(
            "north",
            rng.random_range(0..8_000),
            build_start_request("desk", AGENT, &json!({})),
        )
    }
}

/// The arguments with which an approval in `log` last replaced those of `request_id`.
pub fn find_correction(log: &[v1::Event], request_id: &str) -> Option<Value> {
    let grants = log.iter().rev().filter(|event| event.r#type == "aaa.approval.granted");
    let mut grants = grants.filter(|event| event.causation_id == request_id);
    grants.find_map(|grant| parse_data(grant).get("arguments").cloned())
}

impl Simulation {
    /// Sends each message at its time and reads its stream up to the reply, then closes the session.
    pub(super) async fn send_concurrent_messages(&self, job: &Job) -> Result<()> {
        let (tenant, session_id) = (job.tenant, &job.start_request.run_id);
        let messages = job.concurrent_messages.iter().enumerate();
        try_join_all(messages.map(async |(index, message)| {
            self.environment.sleep_random(message.after_ms..message.after_ms + 1).await;
            let request = v1::SendMessageRequest {
                session_id: session_id.clone(),
                text: message.text.clone(),
                nonce: format!("message{index}"),
                on_busy: message.on_busy.into(),
                from_seq: u64::MAX,
                ..Default::default()
            };
            let key = ((tenant.to_owned(), session_id.clone()), request.nonce.clone());
            self.read_stream(
                async |engine| engine.send_message(&create_caller(tenant), request.clone()).await,
                |response| {
                    _ = self.history.borrow_mut().message_responses.insert(key.clone(), response)
                },
            )
            .await
        }))
        .await?;
        let request =
            v1::CloseSessionRequest { session_id: session_id.clone(), reason: String::new() };
        rpc!(self, tenant, close_session, request)?;
        Ok(())
    }

    /// Simulates a user whose answer races with the session's next message and with the expiry.
    pub(super) async fn answer_question(&self, event: &v1::Event, call_id: String) -> Result<()> {
        self.environment.sleep_random(0..8_000).await;
        let request = v1::AnswerQuestionRequest {
            run_id: event.run_id.clone(),
            call_id,
            text: "This one.".into(),
        };
        ignore_rejection(
            ErrorReason::NotPending,
            rpc!(self, &event.tenant, answer_question, request),
        )?;
        Ok(())
    }
}
