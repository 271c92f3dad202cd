//! Guard evaluation: checks a call's texts with the run's guards.
//!
//! An evaluation runs until it finishes or needs a judge or a worker. It is then stored outside the
//! log, and the call itself is leased as a check, which reuses the logic for leases, budgets and
//! cancellation. When the result arrives, the evaluation runs again with the earlier findings.

mod check_request;
mod checks;
mod item;
mod messages;
mod placeholders;
mod policy;
mod stages;
mod task;
mod verdicts;

use std::{collections::BTreeMap, sync::Arc};

pub use checks::GuardCheckCall;
use runlog_agent::format_memory_queue;
use runlog_common::{
    error::{Error, Result},
    hash::hash_text,
};
use runlog_config::guards::{Guard, GuardConfig};
use runlog_proto::{
    Json,
    catalog::{Ledger, LlmCompleted},
    guard::{Action, Finding, Stage},
    memory::MemoryOp,
};
use serde::{Deserialize, Serialize};
use verdicts::CombinedVerdict;

use self::check_request::CheckRequest;
use crate::{
    Failure,
    state::{
        blob,
        call::{Call, CheckWork, GuardResult, Work},
    },
    step::{reduce::MAX_ACTIONS, run::Run},
};

/// After this many verdicts, an evaluation defers its remaining texts to a later transition.
const MAX_VERDICTS_PER_TRANSITION: usize = 256;

/// The subject of an evaluation: a result that is withheld until it finishes, or the kind of
/// request.
#[derive(Serialize, Deserialize)]
pub enum GuardSubject {
    Input,
    Output(Box<LlmCompleted>),
    ToolCall,
    ToolResult(Json),
    ToolFailure(Box<Failure>),
    MemoryQuery,
}

/// Stored as JSON, because its subject contains JSON values.
#[derive(Serialize, Deserialize)]
struct GuardEvaluation {
    #[serde(rename = "held")]
    subject: GuardSubject,
    /// The number of texts that have passed.
    #[serde(rename = "passed")]
    passed_count: usize,
    /// The redacted texts, by item index.
    #[serde(rename = "redacted")]
    redacted_texts: BTreeMap<usize, String>,
    /// The findings for the next text, by verdict id.
    findings: BTreeMap<String, Finding>,
    #[serde(rename = "question")]
    check_request: Option<CheckRequest>,
    /// The fingerprint of the added guards when the evaluation began.
    #[serde(default)]
    #[serde(rename = "added_guards")]
    added_guards_fingerprint: u64,
    /// The added guards that have returned a result. They apply even on a server whose
    /// configuration lacks them.
    #[serde(default)]
    #[serde(rename = "answered_guards")]
    completed_guards: Vec<GuardConfig>,
}

impl GuardEvaluation {
    fn add_completed_guard(&mut self, guard: &Guard) -> Result<()> {
        for config in &self.completed_guards {
            if *Guard::compile(config)? == *guard {
                return Ok(());
            }
        }
        self.completed_guards.push(guard.config.clone());
        Ok(())
    }
}

impl GuardSubject {
    fn list_stages(&self) -> &'static [Stage] {
        match self {
            // A request can contain a result that no guard has checked, such as a child's output.
            Self::Input => &[Stage::Input, Stage::ToolResult],
            Self::MemoryQuery => &[Stage::Input],
            Self::Output(_) => &[Stage::Output],
            Self::ToolCall => &[Stage::ToolCall],
            Self::ToolResult(_) | Self::ToolFailure(_) => &[Stage::ToolResult],
        }
    }
}

impl Run<'_, '_> {
    /// Returns what guards check before `call` is made.
    fn get_request_subject(&self, call: &Call) -> Option<GuardSubject> {
        match &call.work {
            Work::Model(_) => Some(GuardSubject::Input),
            Work::Tool(_) => Some(GuardSubject::ToolCall),
            // The built-in store does not send the query to an external service.
            Work::Memory(work) if work.op == MemoryOp::Recall => {
                let store = self.definition.resolved.memory.as_ref()?;
                (store.queue == format_memory_queue(false)).then_some(GuardSubject::MemoryQuery)
            }
            _ => None,
        }
    }

    /// Returns what guards must check before `call` is made, or `None` if that is done or
    /// unnecessary.
    pub fn find_unchecked_subject(&self, call: &Call) -> Option<GuardSubject> {
        let is_unchecked = call.guard_result.is_none() || call.needs_guard_check;
        let guard_subject = self.get_request_subject(call).filter(|_| is_unchecked)?;
        let needs_check = guard_subject.list_stages().iter().any(|stage| self.is_guarded(*stage))
            || matches!(guard_subject, GuardSubject::ToolCall) && self.may_have_placeholders();
        needs_check.then_some(guard_subject)
    }

    /// Evaluates guards for a call that is about to be dispatched, if guards were added to the
    /// configuration since its admission. Returns whether it did. A call that passes becomes ready
    /// again.
    pub fn reevaluate_changed_guards(&mut self, call: &Call) -> Result<bool> {
        let Some(guard_subject) = self.get_request_subject(call) else { return Ok(false) };
        let added_guards_fingerprint = self.fingerprint_added_guards(guard_subject.list_stages());
        if added_guards_fingerprint == 0
            || added_guards_fingerprint == call.added_guards_fingerprint
        {
            return Ok(false);
        }
        let mut call = call.clone();
        self.exit_phase(&mut call)?;
        call.guard_result.take_if(|guard_result| !matches!(guard_result, GuardResult::Redacted(_)));
        self.evaluate_guards(call, guard_subject, Ledger::default()).map(|()| true)
    }

    /// Evaluates guards for `call`, which must have exited its phase, and settles its reservation
    /// with `spend`.
    pub fn evaluate_guards(
        &mut self,
        call: Call,
        guard_subject: GuardSubject,
        spend: Ledger,
    ) -> Result<()> {
        let (passed_count, redacted_texts, findings, check_request, completed_guards) =
            Default::default();
        let added_guards_fingerprint = self.fingerprint_added_guards(guard_subject.list_stages());
        let evaluation = GuardEvaluation {
            subject: guard_subject,
            passed_count,
            redacted_texts,
            findings,
            check_request,
            added_guards_fingerprint,
            completed_guards,
        };
        self.advance_evaluation(call, evaluation, spend)
    }

    /// Evaluates guards for a tool's `failure`, because a model will read its message.
    pub fn evaluate_failure_guards(&mut self, mut call: Call, failure: &Failure) -> Result<()> {
        self.exit_phase(&mut call)?;
        self.observe_failure(&call, &failure.error_type);
        // Guards check only the message, which the diagnostics usually repeat.
        let failure = Failure { traceback: None, details: None, ..failure.clone() };
        self.evaluate_guards(call, GuardSubject::ToolFailure(failure.into()), Ledger::STEP)
    }

    fn advance_evaluation(
        &mut self,
        call: Call,
        mut evaluation: GuardEvaluation,
        spend: Ledger,
    ) -> Result<()> {
        let mut items = self.list_items(&call, &evaluation.subject)?;
        for config in &evaluation.completed_guards {
            let guard = Guard::compile(config)?;
            if self.iter_guards().all(|known_guard| *known_guard != guard) {
                items.iter_mut().for_each(|item| item.extra_guards.push(guard.clone()));
            }
        }
        let max_event_count =
            (self.new_events.len() + MAX_VERDICTS_PER_TRANSITION).min(2 * MAX_ACTIONS);
        let mut verdict = CombinedVerdict::default();
        while let Some(item) =
            items.get(evaluation.passed_count).filter(|_| verdict.action <= Action::Redact)
        {
            if self.new_events.len() >= max_event_count {
                return self.suspend_evaluation(call, evaluation, spend);
            }
            let later_items = &items[evaluation.passed_count + 1..];
            verdict =
                match self.evaluate_item(&call, item, later_items, &mut evaluation.findings)? {
                    Ok(verdict) => verdict,
                    Err(check_request) => {
                        let check_request = Some(check_request);
                        return self.suspend_evaluation(
                            call,
                            GuardEvaluation { check_request, ..evaluation },
                            spend,
                        );
                    }
                };
            if let Some(subject) = item.removal_label.filter(|_| verdict.action == Action::Block) {
                verdict = verdict.into_note(subject);
            }
            evaluation
                .redacted_texts
                .extend(verdict.text.take().map(|text| (evaluation.passed_count, text)));
            evaluation.findings.clear();
            evaluation.passed_count += 1;
        }
        self.finish_evaluation(call, evaluation, &items, &verdict, spend)
    }

    /// Stores `evaluation`, and converts `call` to a check.
    fn suspend_evaluation(
        &mut self,
        mut call: Call,
        evaluation: GuardEvaluation,
        spend: Ledger,
    ) -> Result<()> {
        let text: Arc<str> = Json::encode(&evaluation)
            .map_err(|error| Error::invalid("a guard's answer", error))?
            .as_str()
            .into();
        // `next_seq` makes the name differ from that of a blob that this transition may have just
        // removed.
        let name = format!("held-{}-{}-{}", call.seq, self.record.next_seq, hash_text(&text));
        self.transition.reference_blob(self.key.blob_key(&name), text)?;
        call.work = Work::Check(Box::new(CheckWork {
            original_work: call.work.clone(),
            original_attempt_count: std::mem::take(&mut call.attempt_count),
            blob_name: name,
            output_limit: 0,
            output_retry: Default::default(),
        }));
        self.settle_and_readmit(call, spend, evaluation.check_request.is_none().into())
    }

    fn load_evaluation(&mut self, call: &Call) -> Result<GuardEvaluation> {
        let corruption_error =
            |cause: &str| Error::Corrupt(format!("the check of {}: {cause}", call.id));
        let Work::Check(check) = &call.work else {
            return Err(corruption_error("the call is not a check"));
        };
        let key = self.key.blob_key(&check.blob_name);
        let text = blob::find(self.transition.buffer, &key)?
            .ok_or_else(|| corruption_error("its blob is missing"))?;
        serde_json::from_str(&text).map_err(|error| corruption_error(&error.to_string()))
    }

    /// Loads and deletes the stored evaluation, and restores the original work of `call`.
    fn take_evaluation(&mut self, call: &mut Call) -> Result<GuardEvaluation> {
        let evaluation = self.load_evaluation(call)?;
        if let Work::Check(check) = &call.work {
            blob::remove(self.transition.buffer, self.key.blob_key(&check.blob_name));
        }
        *call = call.clone().without_check();
        Ok(evaluation)
    }

    /// Discards the withheld result of a call whose run has ended, and records its cost.
    pub fn drop_check(&mut self, call: &mut Call) -> Result<()> {
        match self.take_evaluation(call)?.subject {
            GuardSubject::Output(reply) => self.record_withheld_reply(call, &reply),
            _ => Ok(()),
        }
    }
}
