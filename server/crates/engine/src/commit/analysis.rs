//! Moves guard analyses out of the commit shards unless they are cheap.

use std::sync::Arc;

use runlog_common::error::Error;
use runlog_config::guards::{Analysis, AnalysisRequest};

use super::Job;
use crate::Engine;

/// The estimated CPU time that a shard may spend on analyses in one round over its commands.
const INLINE_BUDGET_NANOS: u64 = 1_000_000;
/// An analysis up to this cost always runs inline, since deferring it would cost more.
const TRIVIAL_NANOS: u64 = 20_000;

/// Answers the kernel's requests for analyses.
#[derive(Default)]
pub struct Analyzer {
    spent_nanos: u64,
    /// The analyses that were precomputed for the current command.
    pub precomputed_analyses: Vec<Arc<Analysis>>,
    /// The current command's requests that exceeded the budget.
    pub deferred_requests: Vec<AnalysisRequest>,
}

impl Analyzer {
    pub fn analyze(&mut self, request: AnalysisRequest) -> Option<Arc<Analysis>> {
        if let Some(cached_analysis) =
            self.precomputed_analyses.iter().find(|analysis| analysis.request == request)
        {
            return Some(cached_analysis.clone());
        }
        let nanos = request.estimate_nanos();
        if nanos > TRIVIAL_NANOS && self.spent_nanos + nanos > INLINE_BUDGET_NANOS {
            self.deferred_requests.push(request);
            return None;
        }
        self.spent_nanos += nanos;
        Some(request.analyze().into())
    }
}

impl Engine {
    /// Computes `requests` on another thread, and then resubmits `job` to its shard.
    pub(super) async fn analyze_and_resubmit(&self, mut job: Job, requests: Vec<AnalysisRequest>) {
        for request in requests {
            // One permit per text, so that one command's texts do not block other commands.
            let _permit = self.committer.analysis_threads.acquire().await;
            match tokio::task::spawn_blocking(|| request.analyze_with_redactions()).await {
                Ok(analyses) => job.analyses.extend(analyses),
                Err(error) => {
                    return job.finish(Err(Error::Unavailable(format!("a guard failed: {error}"))));
                }
            }
        }
        self.committer.send(job);
    }
}

#[cfg(test)]
mod tests {
    use runlog_config::{
        guards::{self, Content, GuardConfig, Subject},
        yaml,
    };
    use runlog_proto::guard::Stage;

    use super::*;

    fn build_request(text: String) -> AnalysisRequest {
        let configs: Vec<GuardConfig> = yaml::parse("[{name: g, denylist: [secret]}]").unwrap();
        let content = Content::Text(text);
        let subject = Subject { stage: Stage::Input, content, tool: None, has_media: false };
        AnalysisRequest { subject, guards: guards::compile_guards(&configs).unwrap() }
    }

    #[test]
    fn defers_large_text_and_texts_over_inline_budget() {
        let mut analyzer = Analyzer::default();
        let large_request = build_request("it’s ".repeat(150_000));
        assert!(analyzer.analyze(large_request.clone()).is_none());
        analyzer.precomputed_analyses =
            analyzer.deferred_requests.remove(0).analyze_with_redactions();
        assert!(analyzer.analyze(large_request).is_some());

        let medium_requests = (0..100).map(|index| build_request(format!("{index:5000}")));
        let inline_count = medium_requests.filter_map(|request| analyzer.analyze(request)).count();
        assert!((1..10).contains(&inline_count), "{inline_count}");
        assert!(analyzer.analyze(build_request("short".into())).is_some());
    }
}
