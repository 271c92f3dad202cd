//! Converts decisions to payloads that can be compared. A child's start becomes a `ChildRequested`.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use runlog_agent::{Action, AgentFile, NewChild};
use runlog_kernel::replay::LoggedEvent;
use runlog_proto::catalog::{ChildRequested, Payload};

use super::recording::Tree;

pub fn convert_logged_decision(
    tree: &Tree,
    run_id: &str,
    decision: &LoggedEvent,
) -> Result<Payload> {
    let Payload::ChildStarted(child) = decision.payload else {
        return Ok(decision.payload.clone());
    };
    let start_event = tree.get_child_start(run_id, &child.child_run_id)?;
    let (agent, input, tag) = (start_event.agent, start_event.input, child.tag.clone());
    Ok(Payload::ChildRequested(ChildRequested { agent, input, tag }))
}

/// Converts the actions of a built-in algorithm.
pub struct ActionConverter {
    /// By child key.
    inline_agents: HashMap<String, Arc<AgentFile>>,
    /// The inline agent of each child that the algorithm has started with one, by run id.
    pub inline_children: HashMap<String, Arc<AgentFile>>,
}

impl ActionConverter {
    pub fn new(file: &AgentFile) -> Result<Self> {
        let mut inline_agents = HashMap::new();
        for child in file.algorithm.get_requirements().agents {
            if let Some(inline_file) = child.parse_inline(&file.name) {
                inline_agents.insert(child.agent.key().into(), inline_file?.into());
            }
        }
        Ok(Self { inline_agents, inline_children: HashMap::new() })
    }

    pub fn convert_action(&mut self, action: Action) -> Option<Payload> {
        match action {
            Action::Emit { payload, .. } => Some(*payload),
            Action::Finish(outcome) => Some(Payload::RunCompleted(outcome)),
            // A child's cancellation is not in the parent's log, but the transition that causes it
            // is.
            Action::CancelChild { .. } => None,
            Action::StartChild(NewChild { run_id, mut agent, input, tag, .. }) => {
                if let Some(file) = self.inline_agents.get(&agent) {
                    agent.clone_from(&file.name);
                    self.inline_children.insert(run_id, file.clone());
                }
                Some(Payload::ChildRequested(ChildRequested { agent, input, tag }))
            }
        }
    }
}
