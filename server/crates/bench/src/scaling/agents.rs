//! Scaling cases that consist of runs of one agent.

use anyhow::Result;

use super::{Case, CaseKind::Agent, Trial, build_case};
use crate::mocks::{expect_answer, put_agent, run_concurrently};

/// An answer that bypassed the guards differs from the task, so it fails the check.
const GUARDS: &str = r#"
guards:
  - {name: cards, regex: {card: '\b\d{16}\b', seen: '^unguarded '}, action: redact, replacement: ''}
  - {name: words, denylist: [forbidden, out of bounds]}
  - {name: length, max_length: 10000}
  - {name: tools, tool_allowlist: {allowed: [next]}}
"#;
const VALIDATOR: &str = "validators: {default: {expression: candidate == context.task.task}}";
const INCREMENT_AGENT: &str = "{model: actor/next}";

pub const CASES: &[Case] = &[
    build_case(
        "tool_loop",
        20,
        "turn",
        32,
        Agent(|n| build_counter_agent("count", "tools: [next]", n)),
    ),
    build_case(
        "react",
        20,
        "turn",
        32,
        Agent(|n| build_counter_agent("react", "algorithm: react, tools: [next]", n)),
    ),
    build_case("supervisor", 10, "delegation", 32, Agent(build_supervisor_agent)),
    Case {
        max_size: 256,
        ..build_case("plan_and_execute", 10, "step", 32, Agent(build_planner_agent))
    },
    build_case("router", 5, "route", 160, Agent(build_router_agent)),
    Case { max_size: 500, ..build_case("workflow", 20, "node", 32, Agent(build_chain_workflow)) },
    Case {
        max_size: 100_000,
        ..build_case(
            "map_of_tools",
            1_000,
            "item",
            1,
            Agent(|n| build_map_workflow(MAP_TOOL_CALL, n)),
        )
    },
    Case {
        max_size: 100_000,
        ..build_case(
            "map_of_agents",
            500,
            "item",
            1,
            Agent(|n| build_map_workflow(MAP_CHILD_CALL, n)),
        )
    },
    Case { max_size: 9_000, ..build_case("fsm", 20, "transition", 32, Agent(|_| FSM.into())) },
    Case {
        config: VALIDATOR,
        ..build_case(
            "generate_test_repair",
            5,
            "candidate",
            96,
            Agent(|n| build_refinement_agent("generate_test_repair", n)),
        )
    },
    build_case(
        "generator_critic",
        5,
        "candidate",
        96,
        Agent(|n| build_refinement_agent(CRITIC, n)),
    ),
    Case {
        max_size: 100,
        ..build_case("self_consistency", 5, "sample", 160, Agent(build_voting_agent))
    },
    build_case("durable", 20, "call", 32, Agent(|_| "algorithm: external, tools: [next]".into())),
    build_case("steps", 20, "step", 32, Agent(|_| "algorithm: external".into())),
    Case {
        config: GUARDS,
        ..build_case(
            "guards",
            20,
            "turn",
            32,
            Agent(|n| build_counter_agent("guarded", "tools: [next]", n)),
        )
    },
    build_case(
        "large_results",
        5,
        "result",
        2,
        Agent(|n| build_counter_agent("count", "tools: [next_large]", n)),
    ),
];

pub async fn run_agent_case(trial: &mut Trial<'_>, fields: &str, unit: &'static str) -> Result<()> {
    let Trial { name, size, repeats, concurrency, .. } = *trial;
    let client = &trial.client.clone();
    put_agent(client, name, fields).await?;
    let run_once =
        async |_| expect_answer(&client.start(name).task(size.to_string()).await?, size).await;
    trial
        .measure_cost(
            name,
            (size * repeats, unit),
            run_concurrently(repeats, concurrency, run_once),
        )
        .await
}

fn build_counter_agent(model: &str, fields: &str, turns: usize) -> String {
    format!("model: actor/{model}, {fields}, max_turns: {}", turns + 1)
}

fn build_supervisor_agent(turns: usize) -> String {
    build_counter_agent(
        "count",
        &format!("algorithm: supervisor, workers: {{next: {INCREMENT_AGENT}}}"),
        turns,
    )
}

fn build_planner_agent(_: usize) -> String {
    format!(
        "algorithm: plan_and_execute, model: actor/planner, synthesize: false, executor: {INCREMENT_AGENT}"
    )
}

fn build_router_agent(routes: usize) -> String {
    let format_route =
        |n| format!("r{n}: {{algorithm: workflow, nodes: [], output: {{text: '{n}'}}}},");
    let routes = String::from_iter((1..=routes).map(format_route));
    format!("algorithm: router, model: actor/router, routes: {{{routes}}}")
}

fn build_chain_workflow(node_count: usize) -> String {
    let format_node = |n: usize| {
        let args = format!("{{task: '${{results.n{n}}}'}}");
        format!("{{id: n{}, after: [n{n}], tool: next, args: {args}}},", n + 1)
    };
    let (first_node, remaining_nodes) =
        ("{id: n1, tool: next, args: {task: '0'}}", (1..node_count).map(format_node));
    format!(
        "algorithm: workflow, output: n{node_count}, nodes: [{first_node}, {}]",
        String::from_iter(remaining_nodes)
    )
}

/// A map's call, and the expression for the number in its result `r`.
const MAP_TOOL_CALL: [&str; 2] = ["tool: next, args: {task: '${string(item)}'}", "r"];
const MAP_CHILD_CALL: [&str; 2] =
    ["agent: {model: actor/next}, input: '${string(item)}'", "r.text"];

/// The workflow's answer is twice the mean of the results minus one, which equals `item_count`.
fn build_map_workflow([call, number_expression]: [&str; 2], item_count: usize) -> String {
    let node = format!("{{id: all, over: 'range({item_count})', max_parallel: 64, {call}}}");
    let sum = format!("results.all.map(r, int({number_expression})).sum()");
    format!("algorithm: workflow, nodes: [{node}], output: '${{2 * {sum} / {item_count} - 1}}'")
}

const FSM: &str = r#"algorithm: fsm, initial: a, terminal: [b], output: '${results.a}',
    on_enter: {a: {tool: next, args: {task: '${results.?a.orValue("0")}'}}},
    transitions: {a: {aaa.tool.completed: [{when: event.result == task, to: b}, {to: a}]}}"#;

const CRITIC: &str = "generator_critic, critic_model: actor/critic";

fn build_refinement_agent(algorithm: &str, candidate_count: usize) -> String {
    format!("algorithm: {algorithm}, model: actor/turn, max_iterations: {candidate_count}")
}

fn build_voting_agent(sample_count: usize) -> String {
    format!("algorithm: self_consistency, model: actor/echo, n: {sample_count}")
}
