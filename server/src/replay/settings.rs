//! Compares the settings of an agent file other than its algorithm's decisions: tools, budget and
//! write-back.

use anyhow::Result;
use runlog_agent::{
    AgentFile, Definition, MemorySettings, ResolvedDefinition, ToolSettings, find_tool_in_prompt,
};
use runlog_proto::{
    Json, Money,
    catalog::{Budget, Ledger, OutcomeKind, Payload},
    model::ToolSpec,
    session::answer_text,
    v1,
};
use runlog_sdk::algorithm::Mismatch;

use super::recording::RecordedLog;

/// Builds a definition from `file`, with the tool specs from the run's first model request, since
/// no worker is available to declare them.
pub fn build_definition(
    log: &RecordedLog,
    file: &AgentFile,
    model: Option<String>,
) -> Result<Definition> {
    let first_request = log.payloads.iter().find_map(|payload| match payload {
        Payload::LlmRequested(llm_request) => Some(&llm_request.request),
        _ => None,
    });
    let build_recorded_tool = |name: &&str| {
        let spec = first_request.and_then(|request| {
            let offered_spec = request.tools.iter().find(|spec| spec.name == *name).cloned();
            offered_spec.or_else(|| find_tool_in_prompt(request.messages.first()?.text(), name))
        });
        let declaration = v1::ToolDeclaration { name: name.to_string(), ..Default::default() };
        let settings = ToolSettings::from_declaration(&declaration, false)?;
        Ok(ToolSettings { spec: spec.unwrap_or_else(|| ToolSpec::named(*name)), ..settings })
    };
    let (requirements, store) =
        (file.get_requirements(), MemorySettings::from_declaration(&Default::default(), true));
    let names = indexmap::IndexSet::<_>::from_iter(requirements.tools);
    let tools = (names.iter().map(build_recorded_tool))
        .chain(
            requirements
                .internal_tools
                .iter()
                .map(|algorithm_tool| ToolSettings::from_declaration(algorithm_tool, false)),
        )
        .chain(requirements.memory_tools.iter().map(|op| store.build_tool_settings(*op)));
    let tools = tools.collect::<Result<_, _>>()?;
    let resolved_definition = ResolvedDefinition {
        file: Json::parse(&file.json)?,
        model,
        tools,
        ..ResolvedDefinition::default()
    };
    Ok(Definition::from_stored("", &serde_json::to_string(&resolved_definition)?)?)
}

/// The model override of the run's start, if the recording has that information.
pub fn get_model_override(log: &RecordedLog) -> Option<String> {
    log.original_definition.filter(|original| original.model != original.file.model)?.model.clone()
}

/// Finds a budget limit that `file` has changed, and that would have ended the run differently at
/// the point where it had used `spent` and logged `payload`.
pub fn find_budget_mismatch(
    log: &RecordedLog,
    file: &AgentFile,
    spent: Ledger,
    payload: &Payload,
) -> Option<Mismatch> {
    let list_limits = |budget: Budget| {
        let Budget { max_steps, max_tokens, max_cost, deadline_s, .. } = budget;
        let [steps, tokens] = [max_steps, max_tokens].map(|count| count.map(|count| count as f64));
        [steps, tokens, max_cost.map(Money::dollars), deadline_s]
    };
    let (current, recorded) = (list_limits(file.budget), list_limits(log.start_event.budget));
    let original = log
        .original_definition
        .map(|original| list_limits(original.file.budget.unwrap_or_default()));
    let spent = [spent.steps as f64, spent.tokens as f64, spent.cost.dollars(), 0.0];
    let names = ["max_steps", "max_tokens", "max_cost", "deadline_s"];
    names.into_iter().enumerate().find_map(|(index, name)| {
        let is_from_file = original.map(|original| original[index] == recorded[index]);
        let is_exceeded = match payload {
            Payload::BudgetExceeded(_) => name != "deadline_s",
            Payload::TimerFired(timer) => name == "deadline_s" && timer.kind == "deadline",
            _ => false,
        };
        let logged = match (recorded[index], current[index]) {
            _ if is_from_file == Some(false) => return None,
            (_, Some(current)) if spent[index] > current && recorded[index] != Some(current) => {
                format!("{} spent", spent[index])
            }
            (Some(recorded), current)
                if is_exceeded
                    && original.is_some()
                    && current.is_none_or(|current| current > recorded) =>
            {
                format!("ended under a limit of {recorded}")
            }
            _ => return None,
        };
        let replayed =
            current[index].map_or("no limit".into(), |current| format!("a limit of {current}"));
        Some(Mismatch::new(format!("budget.{name}"), logged, replayed))
    })
}

/// Compares `file.write_back` with the log, if the event at `seq` is the run's end.
pub fn find_write_back_mismatch(
    log: &RecordedLog,
    file: &AgentFile,
    seq: usize,
) -> Option<Mismatch> {
    let Payload::RunCompleted(outcome) = &log.payloads[seq] else { return None };
    let has_answer =
        outcome.value != Json::null() && !answer_text(&outcome.value).trim().is_empty();
    let has_written = log.payloads[seq..]
        .iter()
        .any(|later_payload| matches!(later_payload, Payload::MemoryRequested(_)));
    let is_observable = has_written || has_answer && outcome.kind == OutcomeKind::Success;
    (is_observable && has_written != file.write_back)
        .then(|| Mismatch::new("write_back", has_written.to_string(), file.write_back.to_string()))
}
