//! Replays one run's algorithm over its log, and compares the decisions.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use runlog_agent::AgentFile;
use runlog_kernel::{get_spend, limit_outcome_size, replay::Replayer};
use runlog_proto::{
    catalog::{ChildStarted, Ledger, Payload, RunStarted},
    session::{ALGO_PREFIX, turn_run_id},
};
use runlog_sdk::algorithm::{Code, Mismatch};

use super::{
    Difference,
    actions::{ActionConverter, convert_logged_decision},
    recording::{RecordedLog, Tree},
    settings,
};

/// A run to replay, and what it inherits from its parent.
#[derive(Clone, Default)]
pub struct ReplayTarget {
    pub run_id: String,
    /// The run's inline agent. `None` if the agent is looked up by name.
    pub inline_agent: Option<Arc<AgentFile>>,
    /// Overrides the agent's model.
    pub model: Option<String>,
    /// Whether the run has inherited its parent's session turn.
    pub has_turn: bool,
}

impl ReplayTarget {
    pub fn from_run_id(run_id: &str) -> Self {
        Self { run_id: run_id.into(), ..Self::default() }
    }
}

#[derive(Default)]
pub struct Comparison {
    pub decision_count: usize,
    pub difference: Option<Difference>,
    /// The children that started before any difference.
    pub children: Vec<ReplayTarget>,
}

fn is_session(log: &RecordedLog) -> bool {
    log.start_event.algo.starts_with(ALGO_PREFIX)
}

fn is_turn_of(session: &str, run_id: &str, tag: &Option<String>) -> bool {
    let turn = tag.as_ref().and_then(|tag| tag.strip_prefix("turn:")?.parse().ok());
    turn.is_some_and(|turn| turn_run_id(session, turn) == run_id)
}

fn find_agent_code<'a>(file: &AgentFile, code: &'a [Code]) -> Result<&'a Code> {
    code.iter().find(|code| code.is_for(&file.name)).with_context(|| {
        let hint = "the test kit can replay it, if it is a durable function or an `Algorithm`";
        format!("the agent {:?} is external, and its code is not here: {hint}", file.name)
    })
}

pub fn compare_decisions(
    tree: &Tree,
    log: &RecordedLog,
    target: &ReplayTarget,
    file: &Arc<AgentFile>,
    code: &[Code],
) -> Result<Comparison> {
    let (run_id, RunStarted { parent, run_tag, input, .. }) = (&target.run_id, &log.start_event);
    let model_override =
        settings::get_model_override(log).filter(|_| target.inline_agent.is_none());
    let model = target.model.clone().or(model_override).or(file.model.clone());
    let is_turn =
        target.has_turn || parent.as_ref().is_some_and(|id| is_turn_of(id, run_id, run_tag));
    let mut converter = ActionConverter::new(file)?;
    let definition = settings::build_definition(log, file, model.clone())?;
    let logged_events = log.list_logged_events();
    let mut replayer = Replayer::new(&definition, run_id, is_turn, &logged_events);
    let is_external = file.algorithm.get_requirements().is_external && !is_session(log);
    let mut external_replayer =
        is_external.then(|| find_agent_code(file, code)).transpose()?.map(Code::replay);
    // Converted first, so that a missing child is an error whatever else differs.
    let mut payloads_by_seq = HashMap::new();
    for decision in replayer.list_pending_decisions() {
        payloads_by_seq.insert(decision.seq, convert_logged_decision(tree, run_id, decision)?);
    }
    let (mut comparison, mut spent) = (Comparison::default(), Ledger::default());

    for (event, logged_event) in log.events.iter().zip(&logged_events) {
        let payload = logged_event.payload;
        // After the last decision, the log does not record which events the algorithm received.
        let should_apply = replayer.has_pending_decisions();
        let decisions = replayer.take_logged_decisions(logged_event);
        let expected: Vec<_> =
            decisions.iter().filter_map(|decision| payloads_by_seq.remove(&decision.seq)).collect();
        let actual = match &mut external_replayer {
            _ if !should_apply => Ok(Vec::new()),
            Some(code) => code(event, &expected),
            None => {
                let actions = replayer.apply_event(logged_event)?.into_iter();
                Ok(actions.filter_map(|action| converter.convert_action(action)).collect())
            }
        };
        spent = spent + get_spend(payload);
        let mismatch = match actual {
            _ if is_session(log) => None,
            Ok(actual) => Mismatch::between(&normalize_actions(actual), &expected)
                .or_else(|| settings::find_budget_mismatch(log, file, spent, payload))
                .or_else(|| settings::find_write_back_mismatch(log, file, event.seq as usize)),
            Err(failure) => Some(Mismatch::new("", "no error".into(), failure.to_string())),
        };
        if let Some(mismatch) = mismatch {
            comparison.difference = Some(Difference::from_event(event, &file.name, mismatch));
            break;
        }
        comparison.decision_count += expected.len();

        if let Payload::ChildStarted(ChildStarted { child_run_id, tag }) = payload {
            let is_own_turn = is_turn_of(run_id, child_run_id, tag);
            let inline_agent = match is_own_turn {
                true => Some(file.clone()),
                false => converter.inline_children.remove(child_run_id),
            };
            let inherits_model =
                is_own_turn || inline_agent.as_ref().is_some_and(|file| file.model.is_none());
            let has_same_input = tree.get_child_start(run_id, child_run_id)?.input == *input;
            comparison.children.push(ReplayTarget {
                run_id: child_run_id.clone(),
                inline_agent,
                model: model.clone().filter(|_| inherits_model),
                has_turn: is_turn && has_same_input,
            });
        }
    }
    Ok(comparison)
}

/// Normalizes `actions` as the kernel would: drops those after the run's end, and truncates its
/// outcome.
fn normalize_actions(mut actions: Vec<Payload>) -> Vec<Payload> {
    let end_index = actions.iter().position(|action| matches!(action, Payload::RunCompleted(_)));
    actions.truncate(end_index.map_or(usize::MAX, |end_index| end_index + 1));
    if let Some(Payload::RunCompleted(outcome)) = actions.last_mut() {
        *outcome = limit_outcome_size(outcome.clone());
    }
    actions
}
