//! One decision of an algorithm, and its limits. They are the same in a transition and in a replay.

use runlog_agent::{Action, Context, Definition, EventRef, StateStore};
use runlog_common::{
    cost::{self, MILLISECOND, Nanos},
    error::{Error, Result},
};
use runlog_proto::{
    catalog::{Outcome, OutcomeKind},
    limits::MAX_PAYLOAD_BYTES,
};

/// A decision cannot be divided, so one that costs more fails its run.
const MAX_DECISION_COST: Nanos = 3_000 * MILLISECOND;

/// Applies `event` to the algorithm of `definition`. Returns its actions and their metered cost.
pub fn make_decision(
    definition: &Definition,
    run_id: &str,
    is_turn: bool,
    state_store: &mut dyn StateStore,
    event: &EventRef,
) -> (Result<Vec<Action>>, Nanos) {
    let mut context = Context::new(definition, run_id, state_store, event.id);
    context.is_turn = is_turn;
    let reduce = || definition.file.algorithm.reduce(&mut context, event);
    let (result, decision_cost) = cost::run_with_quota(MAX_DECISION_COST, reduce);
    if decision_cost > MAX_DECISION_COST {
        let cause = "one decision needs more computation than is allowed: its expressions read or build too much data";
        return (Err(Error::Invalid(cause.into())), decision_cost);
    }
    (result.map(|()| context.into_actions()), decision_cost)
}

/// Replaces an invalid decision with the action that the log has for it: the run's failure.
pub fn finish_if_invalid(actions: Result<Vec<Action>>) -> Result<Vec<Action>> {
    match actions {
        Err(Error::Invalid(reason)) => {
            Ok(vec![Action::Finish(Outcome::because(OutcomeKind::Failed, reason))])
        }
        actions => actions,
    }
}

/// Fails if a decision reads several payloads that together exceed the limit of one.
pub fn check_read_size(payload_count: usize, total_bytes: usize) -> Result<()> {
    if payload_count > 1 && total_bytes > MAX_PAYLOAD_BYTES {
        let message = format!("{total_bytes} bytes is over the limit of {MAX_PAYLOAD_BYTES}");
        return Err(Error::invalid("results to be used together", message));
    }
    Ok(())
}
