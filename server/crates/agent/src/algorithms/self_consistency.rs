//! `self_consistency`: samples several replies to one prompt, and returns the majority answer.

use indexmap::IndexMap;
use runlog_common::{
    bounds::check_count,
    error::{Error, Result},
};
use runlog_config::expression::{Expression, Scope};
use runlog_proto::{
    catalog::{Outcome, OutcomeKind, Payload},
    model::ModelRequest,
};
use serde_json::{Value, json};

use crate::{
    Algorithm, Context, EventRef, Requirements, parameters,
    runtime::{
        chat::{self, ChatInput, Params},
        replies,
    },
};

const DEFAULT_SAMPLES: usize = 5;
const MAX_SAMPLES: usize = 100;
const ANSWER_MARKER: &str = "answer:";
const FORMAT_INSTRUCTIONS: &str = "Reason step by step. End with a line that begins with Answer: and holds \
    only the answer, as short as it can be.";
/// State key of the seqs of the results received so far.
const RESULT_SEQS_KEY: u16 = 0;

parameters! {
    /// Samples several replies to one prompt, and returns the majority answer.
    pub struct SelfConsistency {
        /// The number of replies to request, at most 100. The default is 5.
        n: Option<usize>,
        /// The default is the provider's.
        temperature: Option<f64>,
        #[serde(default)]
        system: String,
        /// Parameters that are passed to the provider.
        #[serde(default)]
        params: Params,
        /// CEL over `reply` that returns its answer, or null if it has none. By default the model
        /// is instructed to end with an `Answer:` line.
        extract: Option<Expression>,
    }
}

impl Algorithm for SelfConsistency {
    fn validate_and_init(&mut self) -> Result<()> {
        if let Some(temperature) = self.temperature {
            self.params.entry("temperature".into()).or_insert(temperature.into());
        }
        check_count("n", self.get_sample_count(), MAX_SAMPLES)?;
        self.extract
            .iter()
            .try_for_each(|extract| extract.references().check_variables("extract", &["reply"]))
    }

    fn get_requirements(&self) -> Requirements<'_> {
        Requirements { uses_model: true, prompts: vec![&self.system], ..Requirements::default() }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        match event.payload {
            Payload::RunStarted(start_event) => {
                let Some(input) = ChatInput::parse_or_finish(cx, &start_event.input) else {
                    return Ok(());
                };
                let instructions = if self.extract.is_none() { FORMAT_INSTRUCTIONS } else { "" };
                let messages = input.into_messages(&self.system, instructions);
                let request = ModelRequest { messages, ..chat::build_request(cx, &self.params) };
                (0..self.get_sample_count()).for_each(|index| {
                    chat::request_completion(cx, &format!("s{index}"), request.clone())
                });
            }
            Payload::LlmCompleted(_) | Payload::LlmFailed(_) => {
                let mut result_seqs: Vec<u64> = cx.get_state(RESULT_SEQS_KEY)?.unwrap_or_default();
                result_seqs.push(event.seq);
                cx.set_state(RESULT_SEQS_KEY, &result_seqs);
                if result_seqs.len() == self.get_sample_count() {
                    let outcome = self.count_votes(&cx.read_payloads(&result_seqs)?)?;
                    cx.finish_run(outcome);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl SelfConsistency {
    fn get_sample_count(&self) -> usize {
        self.n.unwrap_or(DEFAULT_SAMPLES)
    }

    /// Extracts the answer from `result`. The inner error is the reason that it has none.
    fn extract_answer(&self, result: &Payload) -> Result<Result<String, String>> {
        let text = match result {
            Payload::LlmCompleted(reply) => replies::get_complete_text(reply),
            Payload::LlmFailed(failure) => {
                Err(chat::to_failure_outcome(failure).reason.unwrap_or_default())
            }
            _ => Err(String::new()),
        };
        let answer = match (text, &self.extract) {
            (Err(reason), _) => return Ok(Err(reason)),
            (Ok(text), None) => find_marked_answer(text).to_owned(),
            (Ok(text), Some(extract)) => {
                let scope = Scope::from_iter([("reply".into(), text.into())]);
                match extract
                    .evaluate_json(&scope)
                    .map_err(|error| Error::invalid("extract", error))?
                {
                    Value::Null => String::new(),
                    Value::String(answer) => answer,
                    value => value.to_string(),
                }
            }
        };
        Ok(if answer.is_empty() { Err("the reply has no answer".into()) } else { Ok(answer) })
    }

    fn count_votes(&self, results: &[Payload]) -> Result<Outcome> {
        let (mut votes_by_answer, mut last_error) =
            (IndexMap::<String, (String, u32)>::new(), String::new());
        for result in results {
            match self.extract_answer(result)? {
                Ok(answer) => {
                    votes_by_answer.entry(normalize_answer(&answer)).or_insert((answer, 0)).1 += 1
                }
                Err(reason) => last_error = reason,
            }
        }
        let sample_count: u32 = votes_by_answer.values().map(|(_, vote_count)| vote_count).sum();
        // `max_by_key` returns the last maximum, so reverse to prefer the first answer in a tie.
        let Some((answer, vote_count)) =
            votes_by_answer.into_values().rev().max_by_key(|(_, vote_count)| *vote_count)
        else {
            let reason = format!("no sample gave an answer; the last: {last_error}");
            return Ok(Outcome::because(OutcomeKind::Failed, reason));
        };
        let agreement = (f64::from(vote_count) / f64::from(sample_count) * 1e3).round() / 1e3;
        let value = json!({"answer": answer, "votes": vote_count, "samples": sample_count, "agreement": agreement});
        Ok(Outcome::success(value))
    }
}

/// The first non-empty line after the last `Answer:` (case-insensitive), or else the last line.
fn find_marked_answer(reply: &str) -> &str {
    let after_marker = reply
        .to_ascii_lowercase()
        .rfind(ANSWER_MARKER)
        .map(|offset| &reply[offset + ANSWER_MARKER.len()..]);
    let line =
        after_marker.map_or_else(|| reply.trim().lines().last(), |rest| rest.trim().lines().next());
    line.unwrap_or_default().trim()
}

fn normalize_answer(answer: &str) -> String {
    let is_significant = |c: &char| c.is_alphanumeric() || c.is_whitespace() || "_.-".contains(*c);
    let filtered_text: String = answer.to_lowercase().chars().filter(is_significant).collect();
    filtered_text.trim().trim_end_matches('.').into()
}
