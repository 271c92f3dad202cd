//! Emits a transition's metrics and traces. They do not affect any decision.

use runlog_proto::{
    Money,
    catalog::OutcomeKind,
    model::{ModelResponse, Usage},
};

use super::run::Run;
use crate::{
    Effect, Span, TelemetryEvent,
    state::{
        call::{Call, Lease, Work},
        keys,
        trace::Trace,
    },
};

/// The error types of attempts that ended without a report from their worker.
const LEASE_LOST: &str = "LeaseLost";
const LEASE_REVOKED: &str = "LeaseRevoked";

impl Run<'_, '_> {
    fn emit_telemetry(&mut self, event: TelemetryEvent) {
        self.transition.effects.push(Effect::Telemetry(event));
    }

    fn get_recorded_trace(&self) -> Option<&Trace> {
        self.record.trace.as_deref().filter(|trace| trace.is_recorded)
    }

    /// Updates the global count of open runs. The transitions of a transaction share one time, and
    /// so one shard key. A run that predates the counter is added at its next transition.
    pub fn update_global_count(&mut self) {
        if self.record.in_global_count != self.is_open() {
            self.record.in_global_count = self.is_open();
            let shard_key = keys::extend(
                &keys::open_runs_prefix(),
                self.transition.now % keys::OPEN_RUNS_SHARD_COUNT,
            );
            self.transition.buffer.add(shard_key, if self.record.in_global_count { 1 } else { -1 });
        }
    }

    pub fn observe_start(&mut self) {
        self.emit_telemetry(TelemetryEvent::RunStarted);
    }

    pub fn observe_end(&mut self, kind: OutcomeKind) {
        if let Some(trace) = self.get_recorded_trace() {
            let span = Span::from_run(&self.key, &self.record, trace, kind, self.transition.now);
            self.emit_telemetry(TelemetryEvent::Span(span.into()));
        }
        let trace_id = self.record.trace.as_ref().map(|trace| trace.id);
        self.emit_telemetry(TelemetryEvent::RunEnded { run: self.key.clone(), kind, trace_id });
    }

    /// The `traceparent` and `tracestate` of a task.
    pub fn build_trace_context(&self, call: &Call, lease: &Lease) -> (String, String) {
        let Some(trace) = &self.record.trace else { return Default::default() };
        let trace = trace.with_parent_span(call.derive_span_id(self.record.incarnation, lease));
        (trace.format_traceparent(), trace.state)
    }

    /// Emits the span of an attempt that has ended. Its result is added later in the transition.
    pub fn observe_attempt(&mut self, call: &Call, lease: &Lease) {
        if let Some(trace) = self.get_recorded_trace() {
            let span = Span::from_attempt(
                &self.key,
                &self.record,
                trace,
                (call, lease),
                self.transition.now,
            );
            self.emit_telemetry(TelemetryEvent::Span(span.into()));
        }
    }

    pub fn observe_revocation(&mut self, call: &Call) {
        self.update_span(call, |span| span.record_failure(LEASE_REVOKED));
    }

    pub fn observe_loss(&mut self, call: &Call) {
        self.update_span(call, |span| span.record_failure(LEASE_LOST));
        self.emit_telemetry(TelemetryEvent::LeaseLost {
            run: self.key.clone(),
            seq: call.seq,
            attempt: call.attempt_count,
        });
    }

    pub fn observe_failure(&mut self, call: &Call, error_type: &str) {
        self.update_span(call, |span| span.record_failure(error_type));
        if let Work::Model(work) = &call.work {
            self.emit_telemetry(TelemetryEvent::ModelFailed { model: work.model.clone() });
        }
    }

    pub fn observe_reply(
        &mut self,
        call: &Call,
        model: &str,
        response: &ModelResponse,
        usage: Usage,
        cost: Option<Money>,
    ) {
        self.update_span(call, |span| span.record_reply(response, &usage, cost));
        self.emit_telemetry(TelemetryEvent::ModelReplied { model: model.into(), usage, cost });
    }

    /// Updates the span of the attempt that has just ended, which is the transition's last span.
    fn update_span(&mut self, call: &Call, update: impl FnOnce(&mut Span)) {
        if self.get_recorded_trace().is_none() {
            return;
        }
        let last_span = self.transition.effects.iter_mut().rev().find_map(|effect| match effect {
            Effect::Telemetry(TelemetryEvent::Span(span)) => Some(&mut **span),
            _ => None,
        });
        last_span.filter(|span| span.call_seq == Some(call.seq)).map(update);
    }
}
