//! Metrics, traces and log lines about runs. The kernel returns [`TelemetryEvent`]s among its
//! effects, so only committed changes are reported, and only once.

mod gauges;
pub mod metrics;
mod scrape;
mod span;
pub mod traces;

pub use gauges::{Backlog, Gauges, StoreGauges};
use runlog_kernel::TelemetryEvent;

pub fn record_event(event: TelemetryEvent) {
    match event {
        TelemetryEvent::RunStarted => metrics::record_run_start(),
        TelemetryEvent::RunEnded { run, kind, trace_id } => {
            metrics::record_run_end(kind);
            tracing::info!(
                tenant = &*run.tenant,
                run = &*run.id,
                outcome = %kind,
                trace_id = trace_id.map(|id| format!("{id:032x}")),
                "a run ended"
            );
        }
        TelemetryEvent::LeaseLost { run, seq, attempt } => {
            metrics::record_lease_loss();
            let (tenant, run) = (&*run.tenant, &*run.id);
            tracing::info!(tenant, run, seq, attempt, "a lease was lost");
        }
        TelemetryEvent::ModelReplied { model, usage, cost } => {
            if let Some(model_metrics) = metrics::get_model_metrics(&model) {
                model_metrics.record_reply(&usage, cost);
            }
        }
        TelemetryEvent::ModelFailed { model } => {
            if let Some(model_metrics) = metrics::get_model_metrics(&model) {
                model_metrics.record_failure();
            }
        }
        TelemetryEvent::Span(span) => traces::export_span(*span),
    }
}
