//! Runs the cases in the simulation, and checks that no fault changes an outcome.

use runlog_sdk::model::{Message, ModelRequest, Role};
use runlog_tests::sim::{
    Scenario, assert_unaffected,
    scenario::{ClientAction, build_event},
};
use serde_json::Value;

use crate::algorithms::{
    CASE_FILES,
    case::Case,
    fixture::{echo_value, validate_is_42},
};

/// The environment variable that sets the number of seeds per case. The default is 3.
const SEEDS_VARIABLE: &str = "RUNLOG_ALGORITHM_SEEDS";

fn build_scenario(case: &Case) -> Scenario {
    let (script, main_agent) = (case.script.clone(), case.build_definition());
    let model = move |request: &ModelRequest| {
        let rule = script.iter().find(|rule| rule.is_match(&request.messages));
        rule.map_or_else(
            || Message::new(Role::Assistant, "unscripted"),
            |rule| rule.build_message(),
        )
    };
    let mut scenario =
        Scenario::new(&[&main_agent], model, case.get_input()).with_tool("echo", echo_value);
    scenario.agents.splice(0..0, case.other_agents.iter().map(Value::to_string));
    scenario.validators.push(("is_42", validate_is_42));
    let signals = case.client_actions.iter().enumerate().filter_map(|(index, action)| {
        Some(build_event(
            &format!("signal{index}"),
            action.signal.as_ref()?,
            action.data.clone().into(),
        ))
    });
    let signals = Vec::from_iter(signals);
    if signals.is_empty() {
        scenario
    } else {
        scenario.with_action(0, ClientAction::Append(signals))
    }
}

#[test]
fn faults_do_not_change_the_outcome_of_any_algorithm() {
    let seed_count = std::env::var(SEEDS_VARIABLE).map_or(3, |count| count.parse().unwrap());
    let mut first_seed = 0;
    for file in CASE_FILES.iter().filter(|file| **file != "definitions") {
        let cases =
            Vec::from_iter(Case::load_file(file).into_iter().filter(|case| case.is_simulated));
        assert!(!cases.is_empty(), "no case of {file} is simulated");
        for case in cases {
            println!("{file}: {}", case.name);
            let records =
                assert_unaffected(build_scenario(&case), first_seed..first_seed + seed_count);
            first_seed += seed_count;
            let outcome = records[&("default".into(), "main".into())].run.outcome.as_ref().unwrap();
            assert_eq!(
                serde_json::from_str(&outcome.value).ok(),
                case.expected_value,
                "{outcome:?}"
            );
        }
    }
}
