//! Restores runs from logs, for an import or a fork. It is pure: it returns the rows of paused
//! runs, and stores nothing.

mod holds;
mod log;
mod rebuild;
mod resume_point;
mod run;

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

pub use log::SourceLog;
pub use rebuild::rebuild_record;
pub use resume_point::build_partial_decision_error;
use runlog_agent::{Definition, is_stored};
use runlog_common::{
    error::{Error, Result},
    kv::Row,
};
use runlog_proto::catalog::Ledger;
use serde::{Deserialize, Serialize};

use self::run::RebuiltRun;
use crate::{
    ReadOnlyHost, Transition,
    run::{children::MAX_DEPTH, holds::get_map_items},
    state::{
        TransactionBuffer,
        keys::RunKey,
        log::Envelope,
        restored::ForkOrigin,
        run_record::{Ancestor, RunRecord},
        session::Turn,
    },
    step::host::OfflineHost,
};

/// The state of a run that is not in its log. As JSON, it is the data of a `runlog.run` line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunState {
    /// Idempotency keys derive from it. Empty to generate a new one.
    pub incarnation: String,
    pub agent: String,
    pub next_seq: u64,
    /// The spend counted against its budget, including the possible spend of lost attempts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spent: Option<Ledger>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "unseen")]
    pub next_unapplied_seq: Option<u64>,
    /// By group: the seq of the first event that it has not handled.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub deliveries: BTreeMap<String, u64>,
    /// An external algorithm's state, and the seq of the event that it follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<(u64, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<ForkOrigin>,
    /// Set for the fork of a turn, which has no parent session to derive it from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
}

pub struct RestoredRun {
    pub key: RunKey,
    pub record: RunRecord,
    /// All of the run's rows except its record.
    pub rows: Vec<Row>,
    /// The [`fingerprint_event`] of each event.
    pub event_fingerprints: Vec<u64>,
}

/// Distinguishes `event` from any other event at the same seq of a run with the same id.
pub fn fingerprint_event(event: &Envelope) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&event.id, event.time).hash(&mut hasher);
    hasher.finish()
}

/// Prevents an erasure from removing the inline definitions of a restored run.
pub fn retain_definitions(
    buffer: &mut TransactionBuffer,
    host: &dyn ReadOnlyHost,
    run: &RestoredRun,
) -> Result<()> {
    let has_own_definition = run.record.has_own_definition();
    match has_own_definition && is_stored(&run.record.definition_hash) {
        true => Transition::new(buffer, &mut OfflineHost(host), 0)
            .retain_definitions(&run.key, &run.record.definition_hash),
        false => Ok(()),
    }
}

/// Restores one tree. The root comes first, and every other run after its parent.
pub fn restore_tree(
    host: &dyn ReadOnlyHost,
    generate_incarnation: &mut dyn FnMut() -> u64,
    logs: Vec<(SourceLog, Arc<Definition>)>,
) -> Result<Vec<RestoredRun>> {
    let mut runs: Vec<RebuiltRun> = Vec::with_capacity(logs.len());
    let mut indexes_by_id: HashMap<Arc<str>, usize> = HashMap::new();
    for (log, definition) in logs {
        if indexes_by_id.insert(log.key.id.clone(), runs.len()).is_some() {
            return Err(Error::Invalid(format!("{} occurs twice", log.key)));
        }
        let inherited_record = match runs.is_empty() {
            true => RunRecord {
                turn: log.state.as_ref().and_then(|state| state.turn.clone()),
                ..RunRecord::default()
            },
            false => {
                let parent = log.run_started.parent.as_deref().and_then(|id| indexes_by_id.get(id));
                build_inherited_record(parent.and_then(|index| runs.get_mut(*index)), &log)?
            }
        };
        let run = run::rebuild_run(host, generate_incarnation, log, definition, inherited_record)?;
        // The ledger of an ended child is already included in its parent's.
        let ledger =
            if run.run.record.end.is_none() { run.run.record.ledger } else { Ledger::default() };
        for ancestor in run.run.record.ancestors.iter().filter(|ancestor| ancestor.has_budget_limit)
        {
            let owner = &mut runs[indexes_by_id[&ancestor.id]];
            owner.descendant_spend = owner.descendant_spend + ledger + run.lost_spend;
        }
        runs.push(run);
    }
    let changes = runs.iter_mut().flat_map(|run| std::mem::take(&mut run.hold_changes)).collect();
    holds::restore_holds(&mut runs[0].run, changes)?;
    runs.into_iter().map(RebuiltRun::into_restored_run).collect()
}

/// Builds the record fields that `child` inherits from `parent`. Fails if their logs are
/// inconsistent.
fn build_inherited_record(parent: Option<&mut RebuiltRun>, child: &SourceLog) -> Result<RunRecord> {
    let mismatch_error =
        |subject| Error::Invalid(format!("{} and its parent disagree on {subject}", child.key));
    let parent = parent.filter(|parent| parent.run.key.tenant == child.key.tenant);
    let parent = parent.ok_or_else(|| Error::Invalid(format!("{} lacks its parent", child.key)))?;
    let link = parent
        .children
        .remove(&*child.key.id)
        .ok_or_else(|| mismatch_error("whether it started"))?;
    if link.is_open != child.is_open() {
        return Err(mismatch_error(
            "whether it has ended, so they were not exported at one moment",
        ));
    }
    let RestoredRun { key, record, .. } = &parent.run;
    if record.ancestors.len() >= MAX_DEPTH {
        return Err(Error::Invalid(format!("{} is over {MAX_DEPTH} children deep", child.key)));
    }
    let ancestor = Ancestor { id: key.id.clone(), has_budget_limit: record.has_budget_limit() };
    let inherited_turn = record.turn.clone().filter(|_| parent.input == child.run_started.input);
    let map_item_tag = child.run_started.run_tag.as_deref().filter(|_| !link.is_adopted);
    Ok(RunRecord {
        map_items: get_map_items(
            &key.id,
            record,
            &parent.definition,
            map_item_tag.unwrap_or_default(),
        ),
        ancestors: record.ancestors.iter().cloned().chain([ancestor]).collect(),
        in_child_listing: true,
        is_adopted: link.is_adopted,
        parent_completion_seq: link.parent_completion_seq,
        turn: link.turn.or(inherited_turn),
        ..RunRecord::default()
    })
}
