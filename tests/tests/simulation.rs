//! The deterministic simulation. `simulate --seeds A..B` runs more seeds.

#[path = "simulation/retries.rs"]
mod retries;
#[path = "simulation/schedules.rs"]
mod schedules;

use std::{collections::BTreeSet, ops::Range};

use runlog_proto::v1;
use runlog_tests::{
    mock_model, parse_data,
    sim::{
        Scenario, assert_unaffected, run_seed,
        scenario::{Group, build_event},
    },
};
use serde_json::json;

const SEEDS: Range<u64> = 0..40;

#[test]
fn a_fork_that_races_with_an_erasure_reports_no_corruption() {
    let report = run_seed(9997, false);
    assert!(report.has_erasure && report.result.is_ok(), "{report}");
}

#[test]
fn a_session_whose_prompts_take_minutes_of_the_token_limit_ends() {
    let report = run_seed(2397, false);
    assert!(report.result.is_ok(), "{report}");
}

#[test]
fn a_call_that_awaits_approval_again_in_a_retry_stays_within_the_budget() {
    let report = run_seed(5693, false);
    assert!(report.result.is_ok(), "{report}");
}

#[test]
fn invariants_hold_under_faults() {
    let mut observed_names = BTreeSet::new();
    for seed in SEEDS {
        let report = run_seed(seed, false);
        let Ok(records) = report.result else { panic!("{report}") };
        observed_names.extend((report.preview_count > 0).then(|| "a preview".into()));
        observed_names.extend(report.has_erasure.then(|| "an erasure".into()));
        for record in records.into_values() {
            if record.copied_count > 0 {
                observed_names.insert(match &record.run {
                    run if !run.retry_of.is_empty() => "a retry".into(),
                    run if !run.forked_from.is_empty() => "a fork".into(),
                    _ => "an import".into(),
                });
            }
            observed_names.extend(record.run.labels.get("schedule").map(|_| "a tick".into()));
            observed_names.insert(record.run.status);
            if record.log.iter().any(|event| event.data.contains(r#""early":"#)) {
                observed_names.insert("an early result".into());
            }
            let find_data = |event_type, text| {
                record
                    .log
                    .iter()
                    .filter(move |event| event.r#type == event_type && event.data.contains(text))
            };
            for (name, event_type, text) in [
                ("corrected arguments", "aaa.tool.completed", "corrected_arguments"),
                ("a repair", "aaa.llm.requested", "That answer cannot be used"),
            ] {
                observed_names.extend(find_data(event_type, text).map(|_| name.into()));
            }
            for event in find_data("aaa.session.message", "queued_seq") {
                let queued_event =
                    &record.log[parse_data(event)["queued_seq"].as_u64().unwrap() as usize];
                observed_names.insert(format!("a turn of {}", parse_data(queued_event)["on_busy"]));
            }
            observed_names.extend(record.log.into_iter().map(|event| event.r#type));
        }
    }
    // A workload that no longer produced these statuses and events would pass vacuously.
    for expected_name in [
        "success",
        "cancelled",
        "timeout",
        "budget_exceeded",
        "aaa.approval.granted",
        "aaa.approval.denied",
        "aaa.child.completed",
        "aaa.llm.delta",
        "aaa.tool.fenced",
        "aaa.tool.stale_result",
        "aaa.session.reply",
        "runlog.tool.interrupted",
        "runlog.tool.resolved",
        "acme.echo",
        "aaa.memory.completed",
        "runlog.llm.redacted",
        "runlog.llm.withheld",
        "runlog.tools.held",
        "a fork",
        "a retry",
        "a tick",
        "an erasure",
        "an import",
        "an early result",
        "a preview",
        "runlog.llm.attempt_failed",
        "corrected arguments",
        "a repair",
        "runlog.question.answered",
        "runlog.question.expired",
        "runlog.run.interrupted",
        "runlog.run.resumed",
        "runlog.budget.changed",
        "runlog.session.answered",
        "runlog.session.steered",
        r#"a turn of "enqueue""#,
        r#"a turn of "interrupt""#,
        // It lost the race with the end of the turn that it was to join.
        r#"a turn of "steer""#,
    ] {
        assert!(observed_names.contains(expected_name), "no seed produced {expected_name}");
    }
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    for seed in 0..3 {
        let [first_trace, second_trace] = [(); 2].map(|()| run_seed(seed, true).trace);
        assert!(first_trace.len() > 100, "seed {seed} produced at most 100 trace entries");
        let difference = first_trace
            .iter()
            .zip(&second_trace)
            .find(|(first_trace, second_trace)| first_trace != second_trace);
        assert_eq!((difference, first_trace.len()), (None, second_trace.len()), "seed {seed}");
    }
}

#[test]
fn faults_do_not_change_the_result_of_a_tool_loop() {
    let turns = json!([[["double", {"n": 1}]], [["double", {"n": 2}], ["double", {"n": "x"}]]]);
    let scenario = Scenario::new(
        &["{name: sums, model: sim/one, tools: [double], stream: true}"],
        |request| {
            mock_model::build_reply(&request.messages)
                .expect("the task is a script")
                .response
                .message
        },
        json!({"task": turns.to_string()}),
    )
    .with_tool("double", |arguments| Ok(json!(2 * arguments["n"].as_i64().ok_or("not a number")?)));

    let runs = assert_unaffected(scenario, 0..10);
    let outcome = runs[&("default".into(), "main".into())].run.outcome.clone().unwrap();
    let text = json!(["4", "Simulated: not a number"]).to_string();
    assert_eq!(outcome.value, json!({"text": text, "turns": 3}).to_string());
}

#[test]
fn a_child_may_end_its_parent_before_its_sibling_exists() {
    let agents = [
        "{name: pair, algorithm: external, agents: [child], budget: {max_tokens: 1}}",
        "{name: child, model: sim/one}",
    ];
    let mut scenario = Scenario::new(&agents, |_| panic!("no call fits the budget"), json!({}));
    scenario.agents.reverse();
    scenario.groups.push(Group {
        declaration: v1::GroupDeclaration {
            name: "aaa.algo.pair".into(),
            types: vec!["aaa.run.started".into()],
            ..Default::default()
        },
        handler: |_| vec![build_event("", "runlog.child.requested", json!({"agent": "child"})); 2],
    });

    let runs = assert_unaffected(scenario, 0..1);
    let mut statuses = Vec::from_iter(runs.values().map(|record| record.run.status.as_str()));
    statuses.sort_unstable();
    assert_eq!(statuses, ["budget_exceeded", "cancelled", "cancelled"]);
}

#[test]
fn saturated_provider_serves_high_priority_first_and_spend_limit_holds() {
    use runlog_tests::sim::{FaultConfig, limits, run_simulation};

    let scenario = std::rc::Rc::new(limits::build_saturated_scenario());
    for seed in 0..3 {
        let rng = &mut <rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(seed);
        let faults = if seed == 0 { FaultConfig::default() } else { FaultConfig::random(rng) };
        let records = run_simulation(scenario.clone(), faults, seed, false).result;
        let records = records.unwrap_or_else(|error| panic!("seed {seed} failed: {error:#}"));
        let capped_run = &records[&(limits::CAPPED_TENANT.into(), "main".into())].run;
        // Each of three servers can admit one call of at most 150 tokens against the same remainder.
        let expected_tokens = limits::DAILY_TOKENS..limits::DAILY_TOKENS + 450;
        assert_eq!(capped_run.status, "budget_exceeded");
        assert!(expected_tokens.contains(&capped_run.ledger.unwrap().tokens), "{capped_run:?}");
        if seed > 0 {
            continue;
        }
        let get_time_ms = |event: &runlog_sdk::v1::Event| {
            event.time.map(|time| time.seconds * 1_000 + i64::from(time.nanos) / 1_000_000).unwrap()
        };
        for record in records.values().filter(|record| record.run.run_id.starts_with("chat")) {
            // A reply takes up to 400 ms.
            let times = get_time_ms(&record.log[0])..get_time_ms(record.log.last().unwrap());
            let duration_ms = times.end - times.start;
            let replies =
                records.values().flat_map(|record| record.filter_by_type("aaa.llm.completed"));
            let replies = replies.filter(|reply| times.contains(&get_time_ms(reply)));
            assert!(
                duration_ms < 1_400,
                "{} took {duration_ms} ms, during which these tenants had replies: {:?}",
                record.run.run_id,
                Vec::from_iter(
                    replies.map(|reply| (&reply.tenant, get_time_ms(reply) - times.start))
                )
            );
        }
        let replies =
            records.values().flat_map(|record| record.filter_by_type("aaa.llm.completed"));
        let mut times = Vec::from_iter(replies.map(get_time_ms));
        times.sort_unstable();
        let per_min = times.len() as i64 * 60_000 / (times[times.len() - 1] - times[0]);
        assert!(
            per_min > i64::from(limits::REQUESTS_PER_MIN) * 9 / 10,
            "{per_min} requests a minute"
        );
    }
}
