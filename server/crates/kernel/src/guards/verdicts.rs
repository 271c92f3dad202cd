//! Combines the findings of a stage's guards for one text, and records each guard's verdict.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use runlog_common::{
    codec::encode,
    error::{Error, Result},
};
use runlog_config::guards::{Analysis, AnalysisRequest, Guard, TextDigest};
use runlog_proto::{
    Money, Rates,
    catalog::{Ledger, Payload},
    guard::{Action, Finding, GuardCheck, GuardVerdict, Stage},
    model::Usage,
};
use sha2::{Digest, Sha256};

use super::{MAX_VERDICTS_PER_TRANSITION, check_request::CheckRequest, item::EvaluationItem};
use crate::{
    state::call::Call,
    step::{
        fold::get_spend,
        run::{ENGINE_SOURCE, EventOrigin, Run},
    },
};

const MAX_ERROR_CHARS: usize = 200;

/// The combined findings of the enforcing guards.
#[derive(Default)]
pub struct CombinedVerdict {
    /// The most severe action, as interpreted for the stage.
    pub action: Action,
    categories: BTreeSet<String>,
    pub text: Option<String>,
    /// Whether `text` is a note in place of a blocked text.
    pub is_note: bool,
}

impl CombinedVerdict {
    fn add_finding(&mut self, stage: Stage, finding: &Finding) {
        let action = match finding.action {
            Action::Allow => return,
            Action::Redact if stage == Stage::ToolCall => Action::Block,
            Action::Approve if stage != Stage::ToolCall => Action::Block,
            action => action,
        };
        self.action = self.action.max(action);
        self.categories.extend(finding.categories.iter().cloned());
    }

    /// Converts a block to the redaction of the whole text, which the note calls `subject`.
    pub fn into_note(self, subject: &str) -> Self {
        let note =
            format!("[{}]", self.format_with_categories(&format!("a guard stopped the {subject}")));
        Self { action: Action::Redact, text: Some(note), is_note: true, ..self }
    }

    /// Returns `message` followed by the categories.
    pub fn format_with_categories(&self, message: &str) -> String {
        let categories = Vec::from_iter(self.categories.iter().map(String::as_str)).join(", ");
        if categories.is_empty() { message.into() } else { format!("{message} ({categories})") }
    }
}

/// A guard's finding or error, with its usage and cost.
pub struct CheckResult {
    pub finding: Result<Finding, String>,
    pub usage: Usage,
    pub cost: Money,
    pub rates: Vec<Rates>,
}

impl From<Result<Finding, String>> for CheckResult {
    fn from(finding: Result<Finding, String>) -> Self {
        Self { finding, usage: Usage::default(), cost: Money::default(), rates: Vec::new() }
    }
}

type Findings = BTreeMap<String, Finding>;

impl Run<'_, '_> {
    fn build_analysis_request(&self, item: &EvaluationItem) -> Option<AnalysisRequest> {
        let guards = self.iter_guards().chain(&item.extra_guards).filter(|guard| {
            guard.applies_to_stage(item.subject.stage)
                && !(item.ignores_length && guard.config.max_length.is_some())
        });
        let guards: Vec<_> = guards.cloned().collect();
        (!guards.is_empty() && !item.has_passed)
            .then(|| AnalysisRequest { subject: item.subject.clone(), guards })
    }

    /// If the host defers the analysis, this aborts the transition, and the host applies the
    /// command again. The analyses of `later_items` are requested too, so that one retry is enough.
    fn analyze_text(
        &mut self,
        request: AnalysisRequest,
        later_items: &[EvaluationItem],
    ) -> Result<Arc<Analysis>> {
        if let Some(analysis) = self.transition.host.analyze_text(request) {
            return Ok(analysis);
        }
        for item in later_items.iter().take(MAX_VERDICTS_PER_TRANSITION) {
            if let Some(request) = self.build_analysis_request(item) {
                self.transition.host.analyze_text(request);
            }
        }
        Err(Error::Unavailable("a guard's analysis is pending".into()))
    }

    /// Evaluates the guards for `item`. Judges run last: they are external providers, so they
    /// receive only text that has passed the other guards.
    pub(super) fn evaluate_item(
        &mut self,
        call: &Call,
        item: &EvaluationItem,
        later_items: &[EvaluationItem],
        findings: &mut Findings,
    ) -> Result<Result<CombinedVerdict, CheckRequest>> {
        let (stage, mut verdict) = (item.subject.stage, CombinedVerdict::default());
        let Some(request) = self.build_analysis_request(item) else { return Ok(Ok(verdict)) };
        let original_analysis = self.analyze_text(request, later_items)?;
        let guards = original_analysis.request.guards.iter().enumerate();
        let (judges, other_guards): (Vec<_>, Vec<_>) =
            guards.partition(|(_, guard)| guard.get_judge_config().is_some());
        let mut redacting_guards = Vec::new();
        for (index, guard) in other_guards {
            let Some(finding) =
                self.get_guard_finding(call, &original_analysis, index, findings)?
            else {
                return self.build_check_request(guard, &original_analysis).map(Err);
            };
            if guard.is_enforced() {
                verdict.add_finding(stage, &finding);
                redacting_guards
                    .extend((finding.action == Action::Redact).then_some((index, guard)));
            }
        }
        // `redacted_text` is analyzed only when another guard needs it.
        let (mut latest_analysis, mut redacted_text) = (original_analysis.clone(), None);
        for (index, guard) in redacting_guards.into_iter().chain(judges) {
            if verdict.action == Action::Block {
                return Ok(Ok(verdict));
            }
            if let Some(text) = redacted_text.take() {
                latest_analysis =
                    self.analyze_text(original_analysis.request.with_text(text), later_items)?;
            }
            let Some(finding) = self.get_guard_finding(call, &latest_analysis, index, findings)?
            else {
                return self.build_check_request(guard, &latest_analysis).map(Err);
            };
            if guard.is_enforced() {
                verdict.add_finding(stage, &finding);
                if finding.action == Action::Redact {
                    self.record_redaction(guard);
                    redacted_text = finding.text;
                }
            }
        }
        if verdict.action == Action::Redact {
            verdict.text =
                Some(redacted_text.unwrap_or_else(|| latest_analysis.check.text.clone()));
        }
        Ok(Ok(verdict))
    }

    fn build_check_request(&self, guard: &Guard, analysis: &Analysis) -> Result<CheckRequest> {
        Ok(CheckRequest {
            guard_index: self.find_definition_index(guard).unwrap_or_default(),
            check: analysis.check.clone(),
            added_guard: self.describe_if_added(guard)?,
        })
    }

    /// Returns the finding of the guard at `index` in `analysis`, or `None` if a judge or a worker
    /// must be called.
    fn get_guard_finding(
        &mut self,
        call: &Call,
        analysis: &Analysis,
        index: usize,
        findings: &mut Findings,
    ) -> Result<Option<Finding>> {
        let Analysis { request, check, digest, .. } = analysis;
        let guard = &request.guards[index];
        let (id, _) = self.build_verdict_id(guard, check, digest);
        if !findings.contains_key(&id) {
            // A redaction is recomputed, because its text is not stored.
            let previous_finding =
                self.transition.buffer.read::<Finding>(&self.key.verdict_key(&id))?;
            if let Some(previous_finding) = previous_finding
                .filter(|previous_finding| previous_finding.action != Action::Redact)
            {
                return Ok(Some(previous_finding));
            }
            if let Some(finding) = analysis.findings[index].clone() {
                self.record_verdict(call, guard, (check, digest), finding.into(), findings)?;
            }
        }
        Ok(findings.get(&id).cloned())
    }

    /// Returns the verdict id and the hash that it contains. The hash is salted with the
    /// incarnation, which is random and not in the log, so a reader of the log cannot brute-force a
    /// short text.
    pub(super) fn build_verdict_id(
        &self,
        guard: &Guard,
        check: &GuardCheck,
        digest: &TextDigest,
    ) -> (String, String) {
        // A changed guard may keep its name and version, and must not reuse the earlier verdicts.
        let fingerprint = self.find_definition_index(guard).is_none().then_some(guard.fingerprint);
        let salt =
            (&*self.key.id, self.record.incarnation, &check.tool, check.has_media, fingerprint);
        let hash = Sha256::new().chain_update(encode(&salt)).chain_update(digest);
        let hash: String = hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let Guard { config, version, .. } = guard;
        let id = format!(
            "{}:guard:{}:{version}:{}:{hash}",
            self.key.id,
            config.name,
            check.stage.name()
        );
        (id, hash)
    }

    /// Adds a check result to `findings`, logs it unless it duplicates an earlier verdict, and
    /// returns its spend.
    pub(super) fn record_verdict(
        &mut self,
        call: &Call,
        guard: &Guard,
        (check, digest): (&GuardCheck, &TextDigest),
        CheckResult { finding, usage, cost, rates }: CheckResult,
        findings: &mut Findings,
    ) -> Result<Ledger> {
        let (id, hash) = self.build_verdict_id(guard, check, digest);
        let error =
            finding.as_ref().err().map(|error| error.chars().take(MAX_ERROR_CHARS).collect());
        let finding = finding.unwrap_or_else(|_| guard.get_error_finding());
        let (key, seq) = (self.key.verdict_key(&id), self.record.next_seq);
        let stored_finding = Finding { text: None, ..finding.clone() };
        findings.insert(id.clone(), finding);
        let id = match self.transition.buffer.read::<Finding>(&key)? {
            _ if error.is_some() => format!("{id}:error:{seq}"),
            Some(previous_finding)
                if previous_finding == stored_finding && usage == Usage::default() =>
            {
                return Ok(Ledger::default());
            }
            Some(_) => format!("{id}:{seq}"),
            None => id,
        };
        let verdict = GuardVerdict {
            guard: guard.config.name.clone(),
            version: guard.version.clone(),
            stage: check.stage,
            mode: guard.config.mode,
            action: stored_finding.action,
            categories: stored_finding.categories,
            scores: stored_finding.scores,
            hash,
            error,
            usage,
            cost,
            rates,
            tool: check.tool.clone(),
        };
        let event = self.record_event(
            EventOrigin::new(id, &call.id, ENGINE_SOURCE),
            Payload::GuardVerdict(verdict),
        )?;
        Ok(get_spend(&event.payload))
    }
}
