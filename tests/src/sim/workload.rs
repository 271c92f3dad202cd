//! The mixed workload, which exercises every feature in different proportions for each seed.

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use runlog_proto::{model::Message, v1};
use serde_json::{Value, json};

use super::{
    conversations, copies, erasure, guards, memory,
    scenario::{
        ClientAction, Group, Job, PolicyChange, Scenario, Tool, UNLIMITED_ATTEMPTS, build_config,
        build_event, build_start_request,
    },
    schedules, steps,
};
use crate::{mock_model, parse_data};

/// The group `acme.echoer` responds to each event of this type with an [`ECHO`] that contains its
/// seq.
pub const NOTE: &str = "acme.note";
pub const ECHO: &str = "acme.echo";
const NEW_PROMPT: &str = "The rules have changed.";
const FAN_OUT_TAG: &str = "own";
/// Over the size at which a payload becomes a blob, and over that at which it is staged.
const BLOB_BYTES: usize = 20_000;
const STAGED_BYTES: usize = 1_070_000;

pub fn generate_mixed_scenario(rng: &mut StdRng) -> Scenario {
    let tools = build_tools();
    let names: Vec<_> = tools.iter().map(|tool| &tool.declaration.name).collect();
    let agents = [
        json!({"name": "loop", "model": "sim/one", "tools": names, "params": {"max_tokens": 200},
               "stream": rng.random_bool(0.5)}),
        json!({"name": "relay", "algorithm": "workflow",
               "nodes": [{"id": "a", "agent": "loop"}, {"id": "b", "agent": "loop"}]}),
        json!({"name": "crew", "algorithm": "external", "agents": ["loop"]}),
        json!({"name": "boss", "algorithm": "external", "agents": ["loop", "crew"]}),
        json!({"name": steps::AGENT, "algorithm": "external"}),
        conversations::build_agent(&names),
    ];
    let algorithm_event_types = ["aaa.run.started", "aaa.child.completed", "aaa.timer.fired"];
    let mut changed_loop = agents[0].clone();
    changed_loop["system"] = NEW_PROMPT.into();
    let change = rng.random_ratio(1, 3).then(|| PolicyChange {
        after_ms: rng.random_range(1_000..10_000),
        config: build_config(json!({"tools": {
            "gated": {"approval_expiry_s": 4},
            "again": {"requires_approval": true},
            "hasty": {"requires_approval": true, "approval_expiry_s": 2},
        }})),
        agent: changed_loop.to_string(),
        marker: NEW_PROMPT,
    });
    let mut stepper = build_group(
        "aaa.algo.stepper",
        &steps::EVENT_TYPES,
        UNLIMITED_ATTEMPTS,
        steps::request_next_step,
    );
    // Its steps have this lease, like the at-most-once tools.
    stepper.declaration.lease_ttl_ms = 8_000;
    let mut jobs =
        Vec::from_iter((0..rng.random_range(2..6)).map(|number| generate_job(rng, number)));
    jobs.extend(rng.random_bool(0.5).then(|| conversations::generate_job(rng)));
    super::control::add_pauses(&mut jobs);
    Scenario {
        policy_change: change,
        config: build_config(json!({"tools": {
            "gated": {"approval_expiry_s": 4},
            "again": {"requires_approval": "arguments.bytes == 0"},
        }})),
        agents: agents.iter().map(Value::to_string).collect(),
        model: Box::new(|request| {
            if let Some(message) = conversations::build_output_reply(request) {
                return message;
            }
            let reply = mock_model::build_reply(&request.messages);
            reply.map_or_else(|_| Message::default(), |reply| reply.response.message)
        }),
        tools,
        validators: Vec::new(),
        groups: vec![
            build_group("acme.echoer", &[NOTE], 2, echo_note),
            build_group(
                "aaa.algo.crew",
                &algorithm_event_types,
                UNLIMITED_ATTEMPTS,
                fan_out_children,
            ),
            build_group("aaa.algo.boss", &algorithm_event_types, 3, fan_out_children),
            stepper,
        ],
        jobs,
        has_conflicting_approvals: true,
        erasure: None,
    }
}

/// Each feature is in a share of the seeds, so that every combination occurs in some.
pub fn add_optional_features(scenario: &mut Scenario, rng: &mut StdRng) {
    if rng.random_ratio(1, 5) {
        guards::add_guards(scenario, rng);
    }
    if rng.random_ratio(1, 5) {
        memory::add_memory_jobs(scenario, rng);
    }
    copies::add_forks_and_retries(scenario, rng);
    if rng.random_ratio(1, 4) {
        copies::add_import(scenario, rng);
    }
    if rng.random_ratio(1, 4) {
        erasure::add_erasure(scenario, rng);
    }
    if rng.random_ratio(1, 6) {
        schedules::add_schedule(scenario);
    }
}

pub fn build_tools() -> Vec<Tool> {
    let tool = |name, configure: fn(&mut v1::ToolDeclaration)| {
        let mut tool = Tool::new(name, |arguments| match arguments["bytes"].as_u64() {
            Some(0) => Err("there is nothing to make".into()),
            bytes => Ok("x".repeat(bytes.unwrap_or(1) as usize).into()),
        });
        configure(&mut tool.declaration);
        tool
    };
    fn set_at_most_once(tool: &mut v1::ToolDeclaration) {
        (tool.delivery, tool.lease_ttl_ms) = (v1::Delivery::AtMostOnce.into(), 8_000);
    }
    vec![
        tool("once", set_at_most_once),
        tool("again", |tool| tool.max_attempts = 3),
        tool("gated", |tool| {
            set_at_most_once(tool);
            tool.requires_approval = true;
        }),
        tool("hasty", |tool| {
            set_at_most_once(tool);
            tool.timeout_ms = 1_500;
        }),
    ]
}

fn build_group(
    name: &str,
    types: &[&str],
    max_attempts: u32,
    handler: fn(&[v1::Event]) -> Vec<v1::NewEvent>,
) -> Group {
    let (name, types) = (name.into(), types.iter().map(ToString::to_string).collect());
    let declaration = v1::GroupDeclaration {
        name,
        types,
        max_attempts,
        lease_ttl_ms: 2_000,
        ..Default::default()
    };
    Group { declaration, handler }
}

/// The returned event has no id, so only the acknowledgement prevents it from being stored twice.
fn echo_note(notes: &[v1::Event]) -> Vec<v1::NewEvent> {
    notes.last().map(|note| build_event("", ECHO, json!({"seq": note.seq}))).into_iter().collect()
}

/// Starts the children that the input lists and a timer, and finishes when all have ended.
fn fan_out_children(events: &[v1::Event]) -> Vec<v1::NewEvent> {
    let input = parse_data(&events[0])["input"].take();
    let children = input["children"].as_array().cloned().unwrap_or_default();
    if events.len() == 1 {
        let timer = json!({"kind": FAN_OUT_TAG, "delay_ms": input["delay_ms"]});
        let children =
            children.into_iter().map(|child| build_event("", "runlog.child.requested", child));
        return children.chain([build_event("", "runlog.timer.set", timer)]).collect();
    }
    let has_fan_out_tag =
        |event_data: &Value| event_data["tag"] == FAN_OUT_TAG || event_data["kind"] == FAN_OUT_TAG;
    let ended_count = events.iter().map(parse_data).filter(has_fan_out_tag).count();
    let build_completion =
        || build_event("", "aaa.run.completed", json!({"kind": "success", "value": ended_count}));
    (ended_count > children.len()).then(build_completion).into_iter().collect()
}

pub(super) fn generate_call(rng: &mut StdRng) -> Value {
    let tools = ["once", "once", "once", "again", "again", "again", "gated", "hasty", "absent"];
    let bytes = match rng.random_range(0..600) {
        0 => STAGED_BYTES,
        1..20 => BLOB_BYTES,
        20..60 => 0,
        _ => 8,
    };
    json!([tools.choose(rng), {"bytes": bytes}])
}

fn generate_loop_input(rng: &mut StdRng) -> Value {
    let turns = (0..rng.random_range(1..3)).map(|_| {
        // Occasionally, more calls than fit in a run's record.
        let call_count = if rng.random_ratio(1, 20) { 8 } else { rng.random_range(1..4) };
        (0..call_count).map(|_| generate_call(rng)).collect::<Value>()
    });
    json!({"task": turns.collect::<Value>().to_string()})
}

/// Generates an agent with at most `depth` levels of children, and its input.
fn generate_run_tree(rng: &mut StdRng, depth: usize) -> (&'static str, Value) {
    if depth == 0 {
        return ("loop", generate_loop_input(rng));
    }
    let children = (0..rng.random_range(1..4)).map(|_| {
        let depth = rng.random_range(0..depth);
        let (agent, input) = generate_run_tree(rng, depth);
        json!({"agent": agent, "input": input, "tag": FAN_OUT_TAG})
    });
    let children: Value = children.collect();
    let input = json!({"children": children, "delay_ms": rng.random_range(0..4_000)});
    (if depth == 1 { "crew" } else { "boss" }, input)
}

fn generate_steps_input(rng: &mut StdRng) -> Value {
    json!({"calls": Value::from_iter((0..5).map(|_| generate_call(rng)))})
}

pub(super) fn generate_agent_and_input(rng: &mut StdRng) -> (&'static str, Value) {
    match rng.random_range(0..4) {
        0 => (steps::AGENT, generate_steps_input(rng)),
        kind => generate_run_tree(rng, usize::from(kind == 1)),
    }
}

fn generate_budget(rng: &mut StdRng) -> Option<v1::Budget> {
    Some(v1::Budget {
        max_steps: rng.random_ratio(1, 6).then(|| rng.random_range(1..14)),
        max_tokens: rng.random_ratio(1, 6).then(|| rng.random_range(1_000..6_000)),
        max_cost: rng.random_ratio(1, 8).then(|| rng.random_range(0.001..0.008)),
        deadline_s: rng.random_ratio(1, 8).then(|| rng.random_range(0.01..10.0)),
        ..Default::default()
    })
}

fn generate_job(rng: &mut StdRng, job_index: usize) -> Job {
    let depth = *[0, 0, 0, 0, 0, 1, 2].choose(rng).expect("the array is not empty");
    let (mut agent, mut input) = generate_run_tree(rng, depth);
    let mut messages = Vec::new();
    if rng.random_ratio(1, 4) {
        agent = if rng.random_ratio(1, 4) { "relay" } else { "loop" };
        for _ in 0..rng.random_range(2..4) {
            let text =
                generate_loop_input(rng)["task"].as_str().expect("a task is text").to_owned();
            messages.push((text, rng.random_ratio(1, 4).then(|| rng.random_range(0..3_000))));
        }
    } else if rng.random_ratio(1, 4) {
        agent = steps::AGENT;
        input = generate_steps_input(rng);
    }
    // Tenants share ids, which must not make them share anything else.
    let (tenant, run_id) = (["north", "south"][job_index % 2], format!("run{}", job_index / 2));
    let actions = (0..rng.random_range(0..4)).map(|action_index| {
        let build_note = |suffix: &str| {
            build_event(&format!("note{action_index}{suffix}"), NOTE, json!({"n": action_index}))
        };
        let action = match rng.random_range(0..10) {
            0..4 => ClientAction::Append(vec![build_note("a"), build_note("b")]),
            4..6 => ClientAction::Signal(build_note("")),
            6..8 => ClientAction::Timer {
                id: format!("timer{action_index}"),
                delay_ms: rng.random_range(0..3_000),
            },
            8 => ClientAction::Cancel,
            _ => {
                let child = build_start_request(
                    &format!("{run_id}.{action_index}"),
                    "loop",
                    &generate_loop_input(rng),
                );
                ClientAction::StartChild(Box::new(v1::StartRunRequest {
                    budget: generate_budget(rng),
                    ..child
                }))
            }
        };
        (rng.random_range(0..4_000), action)
    });
    let actions = actions.collect();
    let start = v1::StartRunRequest {
        budget: generate_budget(rng),
        ..build_start_request(&run_id, agent, &input)
    };
    Job { actions, messages, ..Job::new(tenant, rng.random_range(0..8_000), start) }
}
