//! Measures each workload at its base size and at ten times that size, on a new server. Costs are
//! per unit of work, so a ratio of 1 means linear scaling.

mod agents;
mod operations;

use std::{ffi::OsString, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, builder::PossibleValuesParser, value_parser};
use futures::future::LocalBoxFuture;
use runlog_sdk::{Client, WorkerHandle};
use serde_json::{Map, Value, json};

use crate::{
    machine::{Stopwatch, round_to_decimals},
    mocks,
    target::BenchTarget,
};

const SCALE_FACTOR: usize = 10;
const MAX_IN_FLIGHT: usize = 16;

#[derive(Args)]
pub struct Options {
    /// The sizes and repeat counts, as a percentage of the defaults
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(1..))]
    size: u16,
    /// Only these cases
    #[arg(long, value_name = "CASE", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(list_cases().map(|case| case.name)))]
    only: Vec<String>,
    /// The command that starts examples/python/worker.py, without the address argument. If omitted,
    /// that case is skipped
    #[arg(long, value_name = "WORD", num_args = 1..)]
    python_worker: Vec<OsString>,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    /// The unit of the size.
    size_unit: &'static str,
    base_size: usize,
    /// The largest size that the server's limits allow.
    max_size: usize,
    /// The number of repetitions at the larger size.
    repeats: usize,
    /// The contents of the configuration file.
    config: &'static str,
    kind: CaseKind,
}

#[derive(Clone, Copy)]
enum CaseKind {
    /// Runs of the agent with these fields, whose task and answer are the size.
    Agent(fn(usize) -> String),
    Custom(for<'a> fn(&'a mut Trial<'_>) -> LocalBoxFuture<'a, Result<()>>),
}

const fn build_case(
    name: &'static str,
    base_size: usize,
    size_unit: &'static str,
    repeats: usize,
    kind: CaseKind,
) -> Case {
    Case { name, size_unit, base_size, max_size: usize::MAX, repeats, config: "{}", kind }
}

fn list_cases() -> impl Iterator<Item = Case> {
    agents::CASES.iter().chain(operations::CASES).copied()
}

/// One case at one size.
struct Trial<'a> {
    target: &'a mut BenchTarget,
    client: Client,
    worker: WorkerHandle,
    name: &'static str,
    size: usize,
    repeats: usize,
    concurrency: usize,
    /// The repeat count of the larger size, for operations whose cost should not depend on the
    /// size.
    fixed_repeats: usize,
    python_worker: &'a [OsString],
    /// The pids of this process and of any worker that the case started.
    client_pids: Vec<u32>,
    /// Each measurement's name, unit and cost per unit.
    costs: Vec<(&'static str, &'static str, Value)>,
}

impl Trial<'_> {
    /// Measures `operation`, which processes `unit_count` units of `unit`.
    async fn measure_cost(
        &mut self,
        name: &'static str,
        (unit_count, unit): (usize, &'static str),
        operation: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let server_stopwatch = Stopwatch::start(self.target.list_server_pids());
        let client_stopwatch = Stopwatch::start(self.client_pids.clone());
        operation.await?;
        let to_micros_per_unit =
            |seconds: f64| round_to_decimals(seconds * 1e6 / unit_count as f64, 1);
        let cost = json!({
            "time": to_micros_per_unit(server_stopwatch.elapsed_seconds()),
            "server_cpu": server_stopwatch.elapsed_cpu_seconds().map(to_micros_per_unit),
            "client_cpu": client_stopwatch.elapsed_cpu_seconds().map(to_micros_per_unit),
        });
        self.costs.push((name, unit, cost));
        Ok(())
    }
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget) -> Result<Value> {
        let is_selected = |case: &Case| match self.only.is_empty() {
            true => case.name != operations::PYTHON_CASE || !self.python_worker.is_empty(),
            false => self.only.iter().any(|name| name == case.name),
        };
        let mut rows = Map::new();
        for case in list_cases().filter(is_selected) {
            let scale = |count: usize| (count * usize::from(self.size)).div_ceil(100);
            let (size, repeats) =
                (scale(case.base_size).min(case.max_size / SCALE_FACTOR), scale(case.repeats));
            let mut run_at_size = async |size, multiplier| {
                let costs = self.run_trial(target, case, size, repeats * multiplier, repeats).await;
                costs.with_context(|| format!("{} at size {size}", case.name))
            };
            let (base_cost, large_cost) = (
                run_at_size(size, SCALE_FACTOR).await?,
                run_at_size(size * SCALE_FACTOR, 1).await?,
            );
            for ((name, unit, base_cost), (.., large_cost)) in base_cost.into_iter().zip(large_cost)
            {
                let mut row = json!({"sizes": [size, size * SCALE_FACTOR], "of": case.size_unit, "unit": unit});
                for metric in ["time", "server_cpu", "client_cpu"] {
                    let pair = large_cost[metric].as_f64().zip(base_cost[metric].as_f64());
                    row[format!("{metric}_us")] = json!([base_cost[metric], large_cost[metric]]);
                    row[format!("{metric}_ratio")] =
                        pair.map(|(a, b)| round_to_decimals(a / b, 2)).into();
                }
                rows.insert(name.into(), row);
            }
        }
        Ok(rows.into())
    }

    async fn run_trial(
        &self,
        target: &mut BenchTarget,
        case: Case,
        size: usize,
        repeats: usize,
        fixed_repeats: usize,
    ) -> Result<Vec<(&'static str, &'static str, Value)>> {
        let client = target.restart_with_empty_store(case.config).await?;
        let worker = mocks::start_worker(&client).await?;
        let mut trial = Trial {
            target,
            client,
            worker,
            name: case.name,
            size,
            repeats,
            concurrency: fixed_repeats.min(MAX_IN_FLIGHT),
            fixed_repeats,
            python_worker: &self.python_worker,
            client_pids: vec![std::process::id()],
            costs: Vec::new(),
        };
        match case.kind {
            CaseKind::Agent(build_fields) => {
                agents::run_agent_case(&mut trial, &build_fields(size), case.size_unit).await?
            }
            CaseKind::Custom(operation) => operation(&mut trial).await?,
        }
        trial.worker.drain(Duration::ZERO).await;
        Ok(trial.costs)
    }
}
