//! Schedules on a cluster with faults.

use std::{collections::BTreeMap, rc::Rc};

use rand::{SeedableRng, rngs::StdRng};
use runlog_proto::v1;
use runlog_tests::{
    mock_model,
    sim::{FaultConfig, Scenario, run_simulation, scenario::build_config},
};
use serde_json::{Value, json};

const OVERLAPS: [&str; 3] = ["skip", "queue", "allow"];
/// The ticks, in seconds since the simulation began. They continue after the faults have stopped.
const TICKS: [u32; 8] = [3, 6, 9, 12, 15, 18, 21, 24];

/// Returns each schedule's runs, sorted by tick.
fn simulate_schedules(faults: FaultConfig, seed: u64) -> BTreeMap<String, Vec<(u32, v1::Run)>> {
    let mut scenario = Scenario::new(
        &["{name: job, model: sim/one, tools: [work]}"],
        |request| mock_model::build_reply(&request.messages).unwrap().response.message,
        json!({"task": "[]"}),
    )
    .with_tool("work", |_| Ok(Value::Null));
    // Each run outlasts the interval.
    scenario.tools[0].duration_ms = 3_500..4_000;
    // The simulation ends with this run, when no tick can still be queued.
    scenario.jobs[0].after_ms = 120_000;
    let schedules = OVERLAPS.map(|overlap| {
        let input = json!({"task": r#"[[["work", {}]]]"#});
        (overlap, json!({"cron": "3-24/3 0 8 15 1 *", "agent": "job", "input": input, "overlap": overlap}))
    });
    scenario.config = build_config(json!({"schedules": Value::from_iter(schedules)}));
    let result = run_simulation(Rc::new(scenario), faults, seed, false).result;
    let records = result.unwrap_or_else(|error| panic!("seed {seed} failed: {error:#}"));
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for run in records.into_values().map(|record| record.run) {
        let Some(name) = run.labels.get("schedule") else { continue };
        let meta: Value = run.meta.parse().unwrap();
        let second =
            meta["scheduled_at"].as_str().unwrap().strip_prefix("2027-01-15T08:00:").unwrap();
        runs.entry(name.clone()).or_default().push((second[..2].parse().unwrap(), run));
    }
    runs.values_mut().for_each(|runs| runs.sort_by_key(|(tick, _)| *tick));
    runs
}

fn list_ticks(runs: &[(u32, v1::Run)]) -> Vec<u32> {
    runs.iter().map(|(tick, _)| *tick).collect()
}

fn has_overlap(runs: &[(u32, v1::Run)]) -> bool {
    runs.windows(2).any(|pair| {
        let [end, next_start] = [pair[0].1.ended_at, pair[1].1.started_at].map(Option::unwrap);
        (next_start.seconds, next_start.nanos) < (end.seconds, end.nanos)
    })
}

#[test]
fn overlap_skips_queues_or_allows_a_tick() {
    let runs = simulate_schedules(FaultConfig::default(), 0);
    assert_eq!(list_ticks(&runs["skip"]), [3, 9, 15, 21]);
    assert_eq!(list_ticks(&runs["queue"]), TICKS);
    assert_eq!(list_ticks(&runs["allow"]), TICKS);
    assert_eq!(OVERLAPS.map(|overlap| has_overlap(&runs[overlap])), [false, false, true]);
}

#[test]
fn a_tick_has_at_most_one_run_under_faults() {
    let mut missed_tick_count = 0;
    for seed in 0..12 {
        let faults = FaultConfig::random(&mut StdRng::seed_from_u64(seed));
        let are_clocks_equal = faults.skew_ms == 0;
        for (overlap, runs) in simulate_schedules(faults, seed) {
            let (ticks, context) = (list_ticks(&runs), format!("seed {seed}, {overlap}"));
            assert!(ticks.is_sorted_by(|a, b| a < b), "{context}: {ticks:?}");
            assert!(ticks.iter().all(|tick| TICKS.contains(tick)), "{context}: {ticks:?}");
            assert!(overlap == "skip" || ticks.last() == TICKS.last(), "{context}: {ticks:?}");
            assert!(overlap == "allow" || !are_clocks_equal || !has_overlap(&runs), "{context}");
            missed_tick_count += if overlap == "allow" { TICKS.len() - ticks.len() } else { 0 };
        }
    }
    // After an outage that spans several ticks, only the latest fires.
    assert!(missed_tick_count > 0, "no seed missed a tick");
}
