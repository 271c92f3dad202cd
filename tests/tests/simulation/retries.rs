//! Retries of batches whose items fail, under faults.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use rand::{SeedableRng, rngs::StdRng};
use runlog_proto::ids;
use runlog_tests::{
    parse_data,
    sim::{FaultConfig, RecordedRuns, Scenario, run_simulation, scenario::ClientAction},
};
use serde_json::{Value, json};

const ITEM_COUNT: u64 = 6;
const ITEM_AGENT: &str = "
    name: item
    algorithm: workflow
    output: ship
    nodes:
      - {id: charge, tool: charge, args: {n: '${input.n}'}}
      - {id: ship, after: [charge], tool: ship, args: {n: '${results.charge}'}}";

/// `ship` fails its first two executions for every third item.
fn build_scenario(on_error: &str, is_bulk: bool) -> Scenario {
    let batch_agent = format!(
        "{{name: batch, algorithm: workflow, output: m, nodes: [
            {{id: m, over: input.items, max_parallel: 3, on_error: {on_error}, agent: item}}]}}"
    );
    let items = Value::from_iter((0..ITEM_COUNT).map(|n| json!({"n": n})));
    let execution_counts = RefCell::new(BTreeMap::new());
    let mut scenario =
        Scenario::new(&[&batch_agent, ITEM_AGENT], |_| unreachable!(), json!({"items": items}))
            .with_tool("charge", |arguments| Ok(arguments["n"].clone()))
            .with_tool("ship", move |arguments| {
                let n = arguments["n"].as_u64().unwrap();
                let count = *execution_counts
                    .borrow_mut()
                    .entry(n)
                    .and_modify(|count| *count += 1)
                    .or_insert(1);
                if n % 3 == 1 && count <= 2 {
                    Err("the key is wrong".into())
                } else {
                    Ok(json!(10 * n))
                }
            })
            .with_action(1_000, ClientAction::Pause { duration_ms: 2_000 })
            .with_action(0, ClientAction::Retry { is_bulk });
    scenario.agents.reverse();
    scenario.tools.iter_mut().for_each(|tool| tool.duration_ms = 1..800);
    scenario
}

/// Returns the tool, the arguments and the idempotency key of each execution that has a result. A
/// copied result has the key of its original.
fn list_completed_executions(records: &RecordedRuns) -> BTreeSet<(String, String, String)> {
    let mut executions = BTreeSet::new();
    for record in records.values() {
        for start in record.filter_by_type("aaa.tool.started") {
            let result = record.find_event(&ids::result_of(&start.causation_id));
            if result.is_some_and(|result| result.r#type == "aaa.tool.completed") {
                let request = parse_data(record.find_event(&start.causation_id).unwrap());
                let key = parse_data(start)["idempotency_key"].to_string();
                executions.insert((
                    request["name"].to_string(),
                    request["arguments"].to_string(),
                    key,
                ));
            }
        }
    }
    executions
}

#[test]
fn retries_complete_every_item_and_repeat_no_finished_call() {
    let mut event_types = BTreeSet::new();
    for seed in 0..12 {
        let scenario = build_scenario(["fail", "continue"][seed as usize % 2], seed % 4 >= 2);
        let faults = FaultConfig::random(&mut StdRng::seed_from_u64(seed));
        let report = run_simulation(Rc::new(scenario), faults, seed, false);
        let records = report.result.unwrap_or_else(|error| panic!("seed {seed} failed: {error:#}"));
        let roots = records.values().map(|record| &record.run).filter(|run| run.agent == "batch");
        let [last_root] = Vec::from_iter(roots.filter(|run| run.retried_by.is_empty()))[..] else {
            panic!("seed {seed}: the retries do not form one chain");
        };
        let expected = Value::from_iter((0..ITEM_COUNT).map(|n| 10 * n)).to_string();
        assert_eq!(last_root.outcome.as_ref().unwrap().value, expected, "seed {seed}");
        let executions = list_completed_executions(&records);
        assert_eq!(executions.len() as u64, 2 * ITEM_COUNT, "seed {seed}: {executions:?}");
        event_types
            .extend(records.into_values().flat_map(|record| record.log).map(|event| event.r#type));
    }
    for expected_type in ["runlog.event.omitted", "runlog.result.reused", "runlog.run.resumed"] {
        assert!(event_types.contains(expected_type), "no seed produced {expected_type}");
    }
}
