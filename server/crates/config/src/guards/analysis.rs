//! All guard computation on one text. It is pure, so a commit shard can offload an expensive
//! analysis to another thread, and reapply its command with the result.

use std::sync::Arc;

use runlog_proto::{
    Json,
    guard::{Action, Finding, GuardCheck, Stage},
};
use sha2::{Digest, Sha256};

use super::Guard;

/// Estimated costs of hashing and copying a text, and of normalizing JSON.
const TEXT_NANOS_PER_BYTE: u64 = 2;
const JSON_NANOS_PER_BYTE: u64 = 40;
/// A text with escapes is searched again once they are decoded.
const ESCAPE_COST_FACTOR: u64 = 3;

#[derive(Clone, PartialEq)]
pub enum Content {
    Text(String),
    /// Guards get a string's text, or else [`Json::to_canonical_text`].
    Json(Json),
}

/// A text to check, and its context.
#[derive(Clone, PartialEq)]
pub struct Subject {
    pub stage: Stage,
    pub content: Content,
    pub tool: Option<String>,
    pub has_media: bool,
}

#[derive(Clone, PartialEq)]
pub struct AnalysisRequest {
    pub subject: Subject,
    pub guards: Vec<Arc<Guard>>,
}

pub struct Analysis {
    pub request: AnalysisRequest,
    pub check: GuardCheck,
    pub digest: TextDigest,
    /// By index in `request.guards`. `None` for a guard that needs a judge or a worker.
    pub findings: Vec<Option<Result<Finding, String>>>,
}

pub type TextDigest = [u8; 32];

pub fn digest_text(text: &str) -> TextDigest {
    Sha256::digest(text).into()
}

impl AnalysisRequest {
    /// The same request for `text`, which a redaction has produced.
    pub fn with_text(&self, text: String) -> Self {
        let Subject { stage, tool, has_media, .. } = &self.subject;
        let content = Content::Text(text);
        let subject = Subject { stage: *stage, content, tool: tool.clone(), has_media: *has_media };
        Self { subject, guards: self.guards.clone() }
    }

    /// A pessimistic estimate of the CPU time of [`AnalysisRequest::analyze`]. It uses no clock, so
    /// a simulation stays deterministic.
    pub fn estimate_nanos(&self) -> u64 {
        let (text, base_cost) = match &self.subject.content {
            Content::Text(text) => (text.as_str(), TEXT_NANOS_PER_BYTE),
            Content::Json(json) => (json.as_str(), JSON_NANOS_PER_BYTE),
        };
        let guard_cost: u64 = self.guards.iter().map(|guard| guard.estimate_nanos_per_byte()).sum();
        let factor = if text.contains('\\') { ESCAPE_COST_FACTOR } else { 1 };
        text.len() as u64 * (base_cost + factor * guard_cost)
    }

    pub fn analyze(self) -> Analysis {
        let Subject { stage, content, tool, has_media } = &self.subject;
        let text = match content {
            Content::Text(text) => text.clone(),
            Content::Json(json) => json.to_canonical_text(),
        };
        let check = GuardCheck { stage: *stage, text, tool: tool.clone(), has_media: *has_media };
        let findings = self.guards.iter().map(|guard| guard.evaluate_check(&check)).collect();
        Analysis { digest: digest_text(&check.text), check, findings, request: self }
    }

    /// The analysis of this text, then of each text that its redactions produce in order.
    pub fn analyze_with_redactions(self) -> Vec<Arc<Analysis>> {
        let original_analysis = Arc::new(self.analyze());
        let mut analyses = vec![original_analysis.clone()];
        for (index, guard) in original_analysis.request.guards.iter().enumerate() {
            let get_redaction = |analysis: &Analysis| match &analysis.findings[index] {
                Some(Ok(Finding { action: Action::Redact, text, .. })) => text.clone(),
                _ => None,
            };
            if guard.is_enforced()
                && get_redaction(&original_analysis).is_some()
                && let Some(text) =
                    analyses.last().and_then(|latest_analysis| get_redaction(latest_analysis))
            {
                analyses.push(original_analysis.request.with_text(text).analyze().into());
            }
        }
        analyses
    }
}
