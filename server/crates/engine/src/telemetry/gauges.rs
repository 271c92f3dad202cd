//! The metrics that are read when they are scraped.

use std::{collections::BTreeMap, time::Duration};

use metrics::Recorder;
use metrics_exporter_prometheus::PrometheusBuilder;

use super::metrics::{MAX_LABEL_VALUES, METADATA, OTHER_LABEL, build_metric_key};

pub struct Gauges {
    pub worker_count: usize,
    /// `None` if the store is unavailable.
    pub store_gauges: Option<StoreGauges>,
}

/// Gauges of the whole store, which are the same on every server.
pub struct StoreGauges {
    pub open_run_count: u64,
    pub backlogs: Vec<Backlog>,
}

/// One tenant's calls that wait in one queue.
pub struct Backlog {
    pub queue: String,
    pub depth: usize,
    /// The age of the oldest call.
    pub age: Duration,
}

impl Gauges {
    /// In Prometheus's text format. The recorder is new, so a queue that has emptied is left out.
    pub fn render_metrics(&self) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        let set_gauge = |name: &'static str, labels: &[_], value: f64, help: &'static str| {
            recorder.describe_gauge(name.into(), None, help.into());
            recorder.register_gauge(&build_metric_key(name, labels), &METADATA).set(value);
        };
        let (version, is_up) = (env!("CARGO_PKG_VERSION"), self.store_gauges.is_some());
        set_gauge("runlog_build_info", &[("version", version)], 1.0, "The server's version.");
        set_gauge(
            "runlog_workers",
            &[],
            self.worker_count as f64,
            "Workers connected to this server.",
        );
        set_gauge(
            "runlog_store_up",
            &[],
            f64::from(is_up),
            "Whether the store answered this scrape.",
        );
        if let Some(StoreGauges { open_run_count, backlogs }) = &self.store_gauges {
            set_gauge("runlog_open_runs", &[], *open_run_count as f64, "Runs that have not ended.");
            for (queue, (depth, age)) in aggregate_by_queue(backlogs) {
                let (labels, age) = (&[("queue", queue)], age.as_secs_f64());
                set_gauge(
                    "runlog_queue_depth",
                    labels,
                    depth as f64,
                    "Calls that wait for a worker.",
                );
                set_gauge(
                    "runlog_queue_age_seconds",
                    labels,
                    age,
                    "How long the oldest has waited.",
                );
            }
        }
        recorder.handle().render()
    }
}

fn aggregate_by_queue(backlogs: &[Backlog]) -> BTreeMap<&str, (usize, Duration)> {
    let mut queues: BTreeMap<&str, (usize, Duration)> = BTreeMap::new();
    for backlog in backlogs {
        let has_own_label = queues.len() < MAX_LABEL_VALUES || queues.contains_key(&*backlog.queue);
        let (depth, age) =
            queues.entry(if has_own_label { &backlog.queue } else { OTHER_LABEL }).or_default();
        (*depth, *age) = (*depth + backlog.depth, backlog.age.max(*age));
    }
    queues
}
