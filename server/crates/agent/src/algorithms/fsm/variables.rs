//! The variables of a state machine's expressions, and the stored state that they come from.

use runlog_common::error::{Result, try_collect_all};
use runlog_config::expression::{References, Scope};
use runlog_proto::{Json, catalog::Payload};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Fsm, KeyPrefix};
use crate::{Context, runtime::calls};

/// The visit count and latest call result of one state.
#[derive(Default, Serialize, Deserialize)]
pub struct StateHistory {
    pub visit_count: u32,
    /// The seq of the event that completed the state's latest call.
    pub result_seq: Option<u64>,
}

impl StateHistory {
    pub fn load(cx: &mut Context, state: usize) -> Result<Self> {
        Ok(cx.get_state((KeyPrefix::State as u16, state))?.unwrap_or_default())
    }

    pub fn update(
        cx: &mut Context,
        state: usize,
        apply_update: impl FnOnce(&mut Self),
    ) -> Result<()> {
        let mut history = Self::load(cx, state)?;
        apply_update(&mut history);
        cx.set_state((KeyPrefix::State as u16, state), &history);
        Ok(())
    }
}

fn to_event_data(event: &Payload) -> Result<Value> {
    calls::decode_value(&calls::encode_value(event)?)
}

/// Builds an object of the `names` that `references` includes, omitting those for which `get_value`
/// returns `None`.
fn build_variable<'n>(
    references: &References,
    names: impl IntoIterator<Item = &'n String>,
    mut get_value: impl FnMut(usize) -> Result<Option<Value>>,
) -> Result<Value> {
    let referenced_names = names
        .into_iter()
        .enumerate()
        .filter(|(_, name)| references.uses_whole_value || references.children.contains_key(*name));
    let values: Vec<_> = try_collect_all(
        referenced_names.map(|(index, name)| Ok(get_value(index)?.map(|value| (name, value)))),
    )?;
    Ok(values.into_iter().flatten().collect())
}

impl Fsm {
    /// The result of the latest call in `state`. It is null if the call failed.
    pub(super) fn read_state_result(&self, cx: &mut Context, state: usize) -> Result<Option<Json>> {
        let completed_call =
            StateHistory::load(cx, state)?.result_seq.zip(self.on_enter.get(&self.states[state]));
        let Some((seq, entry_action)) = completed_call else { return Ok(None) };
        Ok(Some(entry_action.call().extract_result(&cx.read_payload(seq)?).unwrap_or_default()))
    }

    /// Builds the scope for `references`. `cause_seq` is the seq of the variable `event`.
    pub(super) fn build_scope(
        &self,
        cx: &mut Context,
        references: &References,
        cause_seq: u64,
    ) -> Result<Scope> {
        let mut scope = calls::build_input_scope(cx, references)?;
        for (name, nested_references) in &references.children {
            let value = match name.as_str() {
                "event" => to_event_data(&cx.read_payload(cause_seq)?)?,
                "visits" => build_variable(nested_references, &self.states, |index| {
                    Ok(Some(StateHistory::load(cx, index)?.visit_count.into()))
                })?,
                "results" => build_variable(nested_references, &self.states, |index| {
                    self.read_state_result(cx, index)?.as_ref().map(calls::decode_value).transpose()
                })?,
                "signals" => build_variable(nested_references, &self.event_types, |index| {
                    let seq = cx.get_state((KeyPrefix::Signal as u16, index))?;
                    seq.map(|seq| to_event_data(&cx.read_payload(seq)?)).transpose()
                })?,
                _ => continue,
            };
            scope.insert(name.clone(), value);
        }
        Ok(scope)
    }
}
