//! Spans that follow OpenTelemetry's semantic conventions for generative AI. They contain no
//! message content.

use runlog_common::{Millis, names};
use runlog_proto::{
    Money,
    catalog::OutcomeKind,
    memory::MemoryOp,
    model::{ModelResponse, Usage},
};

use crate::state::{
    call::{Call, Lease, Work},
    keys::RunKey,
    run_record::RunRecord,
    trace::Trace,
};

const OPERATION: &str = "gen_ai.operation.name";
/// The maximum size of a name that a worker provides.
const MAX_NAME_BYTES: usize = 256;

/// A span that has ended.
pub struct Span {
    /// For an attempt's span: the seq of the call's request.
    pub call_seq: Option<u64>,
    pub trace: Trace,
    pub id: u64,
    pub name: String,
    pub kind: SpanKind,
    pub time_range: [Millis; 2],
    pub attributes: Vec<(&'static str, AttributeValue)>,
    pub error_type: Option<String>,
}

pub enum SpanKind {
    Internal,
    Client,
    Consumer,
}

#[derive(Debug, PartialEq)]
pub enum AttributeValue {
    Text(String),
    TextList(Vec<String>),
    Integer(i64),
    Float(f64),
}

impl Span {
    fn new(run: &RunKey, trace: Trace, id: u64, time_range: [Millis; 2]) -> Self {
        let attributes = vec![
            ("runlog.tenant", AttributeValue::Text(run.tenant.to_string())),
            ("runlog.run.id", AttributeValue::Text(run.id.to_string())),
        ];
        let (name, kind) = (String::new(), SpanKind::Internal);
        Self { call_seq: None, trace, id, name, kind, time_range, attributes, error_type: None }
    }

    pub fn from_run(
        run: &RunKey,
        record: &RunRecord,
        trace: &Trace,
        kind: OutcomeKind,
        now: Millis,
    ) -> Self {
        let mut span =
            Self::new(run, trace.clone(), record.derive_span_id(), [record.started_at, now]);
        span.set_operation("invoke_agent", "gen_ai.agent.name", &record.agent);
        span.add_string_attribute("runlog.outcome", &kind.to_string());
        span.add_integer_attribute("runlog.ledger.steps", record.ledger.steps);
        span.add_integer_attribute("runlog.ledger.tokens", record.ledger.tokens);
        span.attributes
            .push(("runlog.ledger.cost", AttributeValue::Float(record.ledger.cost.dollars())));
        if let Some(turn) = &record.turn {
            span.add_string_attribute("gen_ai.conversation.id", &turn.history.session_id);
        }
        span.error_type = (kind != OutcomeKind::Success).then(|| kind.to_string());
        span
    }

    pub fn from_attempt(
        run: &RunKey,
        record: &RunRecord,
        trace: &Trace,
        (call, lease): (&Call, &Lease),
        now: Millis,
    ) -> Self {
        let (trace, id) = (
            trace.with_parent_span(record.derive_span_id()),
            call.derive_span_id(record.incarnation, lease),
        );
        let mut span = Self::new(run, trace, id, [lease.granted_at, now]);
        span.call_seq = Some(call.seq);
        span.add_integer_attribute("runlog.seq", call.seq);
        span.add_integer_attribute("runlog.attempt", call.attempt_count.into());
        span.add_string_attribute("runlog.worker", &lease.worker_name);
        match &call.work {
            Work::Model(work) => {
                let (provider, model) = work.model.split_once('/').unwrap_or(("", &work.model));
                span.kind = SpanKind::Client;
                span.set_operation("chat", "gen_ai.request.model", model);
                span.add_string_attribute("gen_ai.provider.name", get_conventional_name(provider));
                if work.output_limit > 0 {
                    span.add_integer_attribute("gen_ai.request.max_tokens", work.output_limit);
                }
            }
            Work::Tool(tool) => {
                span.set_operation("execute_tool", "gen_ai.tool.name", &tool.name);
                span.add_string_attribute("gen_ai.tool.call.id", &tool.call_id);
                span.add_string_attribute("gen_ai.tool.type", "function");
            }
            Work::Validation(name) => span.name = format!("validate {name}"),
            Work::Memory(work) => {
                let operation = match work.op {
                    MemoryOp::Recall => "search_memory",
                    MemoryOp::Remember => "upsert_memory",
                    MemoryOp::Forget => "delete_memory",
                };
                span.name = operation.into();
                span.add_string_attribute(OPERATION, operation);
            }
            Work::Check(_) => span.name = "guard".into(),
            Work::Delivery(delivery) => {
                (span.name, span.kind) =
                    (format!("process {}", delivery.group), SpanKind::Consumer);
            }
        }
        span
    }

    pub fn record_reply(&mut self, response: &ModelResponse, usage: &Usage, cost: Option<Money>) {
        self.add_integer_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens);
        self.add_integer_attribute("gen_ai.usage.output_tokens", usage.completion_tokens);
        self.add_integer_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens);
        self.add_integer_attribute(
            "gen_ai.usage.cache_write.input_tokens",
            usage.cache_write_tokens,
        );
        // A count that the provider does not report is also 0.
        for (key, count) in [
            ("gen_ai.usage.reasoning.output_tokens", usage.reasoning_tokens),
            ("gen_ai.usage.audio.input_tokens", usage.prompt_audio_tokens),
            ("gen_ai.usage.audio.output_tokens", usage.completion_audio_tokens),
        ] {
            if count > 0 {
                self.add_integer_attribute(key, count);
            }
        }
        if let Some(tier) = &response.billing.service_tier {
            self.add_string_attribute("gen_ai.response.service_tier", tier);
        }
        if !response.model.is_empty() {
            self.add_string_attribute("gen_ai.response.model", &response.model);
        }
        if let Some(reason) = &response.finish_reason {
            let reasons = vec![names::truncate_text(reason, MAX_NAME_BYTES)];
            self.attributes
                .push(("gen_ai.response.finish_reasons", AttributeValue::TextList(reasons)));
        }
        self.attributes
            .extend(cost.map(|cost| ("runlog.cost", AttributeValue::Float(cost.dollars()))));
    }

    /// An error's message is left out, since it may quote content.
    pub fn record_failure(&mut self, error_type: &str) {
        self.error_type = Some(names::truncate_text(error_type, MAX_NAME_BYTES));
    }

    fn set_operation(&mut self, operation: &'static str, subject_key: &'static str, subject: &str) {
        self.name = format!("{operation} {subject}");
        self.add_string_attribute(OPERATION, operation);
        self.add_string_attribute(subject_key, subject);
    }

    fn add_string_attribute(&mut self, key: &'static str, text: &str) {
        self.attributes
            .push((key, AttributeValue::Text(names::truncate_text(text, MAX_NAME_BYTES))));
    }

    fn add_integer_attribute(&mut self, key: &'static str, number: u64) {
        self.attributes
            .push((key, AttributeValue::Integer(i64::try_from(number).unwrap_or(i64::MAX))));
    }
}

/// The conventions' name for a provider, where it differs from the usual one in `runlog.yaml`.
fn get_conventional_name(provider: &str) -> &str {
    match provider {
        "gemini" => "gcp.gemini",
        "azure" => "azure.ai.openai",
        "bedrock" => "aws.bedrock",
        "xai" => "x_ai",
        "moonshot" => "moonshot_ai",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reply_attributes_follow_semantic_conventions() {
        let run = RunKey { tenant: "t".into(), id: "r".into() };
        let trace = Trace {
            id: 1,
            parent_span_id: 0,
            is_sampled: true,
            is_recorded: true,
            state: String::new(),
        };
        let mut span = Span::new(&run, trace, 1, [0, 1]);
        let usage = Usage { cache_write_tokens: 7, reasoning_tokens: 3, ..Usage::default() };
        let mut response = ModelResponse::default();
        response.billing.service_tier = Some("flex".into());
        span.record_reply(&response, &usage, None);
        for expected in [
            ("gen_ai.usage.cache_write.input_tokens", AttributeValue::Integer(7)),
            ("gen_ai.usage.reasoning.output_tokens", AttributeValue::Integer(3)),
            ("gen_ai.response.service_tier", AttributeValue::Text("flex".into())),
        ] {
            assert!(span.attributes.contains(&expected), "{expected:?}");
        }
    }
}
