//! This process's counters and histograms. Until [`enable_recording`] is called, nothing is
//! counted.

use std::{
    collections::BTreeMap,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use metrics::{Counter, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};
use parking_lot::RwLock;
use runlog_common::kv::StoreError;
use runlog_proto::{Money, catalog::OutcomeKind, model::Usage};

/// The maximum number of values of a user-defined label. Further values are aggregated under
/// [`OTHER_LABEL`].
pub(super) const MAX_LABEL_VALUES: usize = 200;
pub(super) const OTHER_LABEL: &str = "other";
pub(super) static METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

const COMMIT_SECONDS: &str = "runlog_commit_duration_seconds";
const COMMIT_COMMANDS: &str = "runlog_commit_commands";
const SECONDS_BUCKETS: &[f64] =
    &[0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0];
const COMMANDS_BUCKETS: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0];
/// The recorder retains each sample until upkeep runs, and there may be no scrape to trigger that.
const COMMITS_PER_UPKEEP: u32 = 1_024;

const OUTCOMES: [OutcomeKind; 8] = {
    use OutcomeKind::*;
    [Success, NoSolution, InvalidInput, Blocked, Failed, Timeout, BudgetExceeded, Cancelled]
};

static METRICS: OnceLock<Metrics> = OnceLock::new();

struct Metrics {
    recorder: PrometheusRecorder,
    commit_count: AtomicU32,
    commit_seconds: Histogram,
    commit_commands: Histogram,
    conflicts: Counter,
    leases_lost: Counter,
    runs_started: Counter,
    runs_ended: [(OutcomeKind, Counter); OUTCOMES.len()],
    models: RwLock<BTreeMap<String, &'static ModelMetrics>>,
}

pub(super) fn build_metric_key(name: &'static str, labels: &[(&'static str, &str)]) -> Key {
    let labels = labels.iter().map(|&(label, value)| Label::new(label, value.to_owned()));
    Key::from_parts(name, labels.collect::<Vec<_>>())
}

fn register_counter(recorder: &PrometheusRecorder, key: Key, help: &'static str) -> Counter {
    recorder.describe_counter(key.name().to_owned().into(), None, help.into());
    recorder.register_counter(&key, &METADATA)
}

impl Metrics {
    fn new() -> Self {
        let recorder = [(COMMIT_SECONDS, SECONDS_BUCKETS), (COMMIT_COMMANDS, COMMANDS_BUCKETS)]
            .into_iter()
            .try_fold(PrometheusBuilder::new(), |builder, (name, buckets)| {
                builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets)
            })
            .expect("the buckets are not empty")
            .build_recorder();
        let register_histogram = |name: &'static str, help: &'static str| {
            recorder.describe_histogram(name.into(), None, help.into());
            recorder.register_histogram(&build_metric_key(name, &[]), &METADATA)
        };
        let register_unlabeled =
            |name, help| register_counter(&recorder, build_metric_key(name, &[]), help);
        let register_outcome_counter = |kind: OutcomeKind| {
            let key =
                build_metric_key("runlog_runs_ended_total", &[("outcome", &kind.to_string())]);
            (kind, register_counter(&recorder, key, "Runs that ended."))
        };
        Self {
            commit_count: AtomicU32::new(0),
            commit_seconds: register_histogram(
                COMMIT_SECONDS,
                "From a transaction's start to its commit.",
            ),
            commit_commands: register_histogram(
                COMMIT_COMMANDS,
                "The size of a transaction's batch.",
            ),
            conflicts: register_unlabeled(
                "runlog_commit_conflicts_total",
                "Transactions that lost to another.",
            ),
            leases_lost: register_unlabeled(
                "runlog_leases_lost_total",
                "Leases that expired or were given up.",
            ),
            runs_started: register_unlabeled("runlog_runs_started_total", "Runs that started."),
            runs_ended: OUTCOMES.map(register_outcome_counter),
            models: RwLock::default(),
            recorder,
        }
    }

    fn get_model_metrics(&self, model: &str) -> &'static ModelMetrics {
        if let Some(model_metrics) = self.models.read().get(model) {
            return model_metrics;
        }
        let mut models = self.models.write();
        let has_own_label = models.len() < MAX_LABEL_VALUES || models.contains_key(model);
        let model = if has_own_label { model } else { OTHER_LABEL };
        let create_metrics = || &*Box::leak(Box::new(ModelMetrics::new(&self.recorder, model)));
        models.entry(model.into()).or_insert_with(create_metrics)
    }
}

pub fn enable_recording() {
    METRICS.get_or_init(Metrics::new);
}

/// In Prometheus's text format.
pub fn render_process_metrics() -> String {
    METRICS.get().map(|metrics| metrics.recorder.handle().render()).unwrap_or_default()
}

pub fn record_commit(start_time: Instant, command_count: usize) {
    let Some(metrics) = METRICS.get() else { return };
    metrics.commit_seconds.record(start_time.elapsed());
    metrics.commit_commands.record(command_count as f64);
    if metrics.commit_count.fetch_add(1, Relaxed).is_multiple_of(COMMITS_PER_UPKEEP) {
        metrics.recorder.handle().run_upkeep();
    }
}

fn increment_counter(counter: impl FnOnce(&Metrics) -> Option<&Counter>) {
    METRICS.get().and_then(counter).inspect(|counter| counter.increment(1));
}

pub fn record_store_error(error: &StoreError) {
    increment_counter(|metrics| {
        matches!(error, StoreError::Conflict).then_some(&metrics.conflicts)
    });
}

pub(super) fn record_lease_loss() {
    increment_counter(|metrics| Some(&metrics.leases_lost));
}

pub(super) fn record_run_start() {
    increment_counter(|metrics| Some(&metrics.runs_started));
}

pub(super) fn record_run_end(kind: OutcomeKind) {
    increment_counter(|metrics| {
        Some(&metrics.runs_ended.iter().find(|(counter_kind, _)| *counter_kind == kind)?.1)
    });
}

pub struct ModelMetrics {
    replies: Counter,
    failures: Counter,
    input_tokens: Counter,
    output_tokens: Counter,
    cached_tokens: Counter,
    cost: Counter,
}

impl ModelMetrics {
    fn new(recorder: &PrometheusRecorder, model: &str) -> Self {
        let register_model_counter = |name, help| {
            register_counter(recorder, build_metric_key(name, &[("model", model)]), help)
        };
        let register_token_counter = |direction| {
            let key = build_metric_key(
                "runlog_model_tokens_total",
                &[("model", model), ("type", direction)],
            );
            register_counter(recorder, key, "Tokens that replies used.")
        };
        Self {
            replies: register_model_counter("runlog_model_replies_total", "Replies from a model."),
            failures: register_model_counter(
                "runlog_model_failures_total",
                "Attempts that a model failed.",
            ),
            input_tokens: register_token_counter("input"),
            output_tokens: register_token_counter("output"),
            cached_tokens: register_model_counter(
                "runlog_model_cached_tokens_total",
                "Input tokens from a cache.",
            ),
            cost: register_model_counter(
                "runlog_model_cost_nanodollars_total",
                "What replies cost.",
            ),
        }
    }

    pub(super) fn record_reply(&self, usage: &Usage, cost: Option<Money>) {
        self.replies.increment(1);
        self.input_tokens.increment(usage.prompt_tokens);
        self.output_tokens.increment(usage.completion_tokens);
        self.cached_tokens.increment(usage.cached_tokens);
        self.cost.increment(cost.map_or(0, |cost| cost.nanos));
    }

    pub(super) fn record_failure(&self) {
        self.failures.increment(1);
    }
}

pub(super) fn get_model_metrics(model: &str) -> Option<&'static ModelMetrics> {
    Some(METRICS.get()?.get_model_metrics(model))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_above_label_limit_share_one_label() {
        let metrics = Metrics::new();
        (0..MAX_LABEL_VALUES + 50)
            .for_each(|index| metrics.get_model_metrics(&format!("p/{index}")).record_failure());
        metrics.get_model_metrics("p/0").record_failure();
        let text = metrics.recorder.handle().render();
        let series = text.lines().filter(|line| line.starts_with("runlog_model_failures_total{"));
        assert_eq!(series.count(), MAX_LABEL_VALUES + 1);
        assert!(text.contains("runlog_model_failures_total{model=\"other\"} 50\n"));
        assert!(text.contains("runlog_model_failures_total{model=\"p/0\"} 2\n"));
    }
}
