//! Rebuilds one run: folds its log, and infers the state of the attempts that the log leaves open.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
};

use runlog_agent::{Definition, NO_DEFINITION, UNKNOWN_DEFINITION};
use runlog_common::{
    Millis,
    codec::decode,
    error::{Error, Result},
    kv::entry_kind::EntryKind,
    names,
};
use runlog_proto::{
    Json,
    catalog::{Ledger, Payload},
    ids,
    limits::MAX_SNAPSHOT_BYTES,
    session::{ALGO_PREFIX, turn_run_id},
};

use super::{RestoredRun, RunState, SourceLog, fingerprint_event};
use crate::{
    ReadOnlyHost, Transition,
    run::restored::UNLIMITED_SCAN,
    state::{
        TransactionBuffer, blob,
        call::{Call, GuardResult, Work},
        erasure::{EraseOptions, ErasureProgress, ErasureStage, is_scrubbed},
        holds::HoldChange,
        log::{self, Envelope},
        restored::PauseState,
        run_record::{RunEnd, RunRecord},
        session::{Session, Turn},
    },
    step::{
        host::OfflineHost,
        run::{RecordedEvent, Run},
    },
};

/// The state of a child according to its parent's log.
#[derive(Default)]
pub struct ChildState {
    pub is_open: bool,
    pub is_adopted: bool,
    pub parent_completion_seq: Option<u64>,
    pub turn: Option<Turn>,
}

/// A restored run, with the data that is needed to restore the rest of its tree.
pub struct RebuiltRun {
    pub run: RestoredRun,
    pub input: Json,
    pub definition: Arc<Definition>,
    pub hold_changes: Vec<(Millis, HoldChange)>,
    /// The children that have not been restored yet.
    pub children: HashMap<String, ChildState>,
    /// The possible spend of its lost attempts.
    pub lost_spend: Ledger,
    /// The spend of its descendants that is not in its ledger.
    pub descendant_spend: Ledger,
    exported_spend: Option<Ledger>,
}

impl RebuiltRun {
    pub fn into_restored_run(mut self) -> Result<RestoredRun> {
        let RestoredRun { key, record, .. } = &mut self.run;
        if let Some((id, _)) = self.children.iter().find(|(_, child_state)| child_state.is_open) {
            let hint = "export its whole tree, with --whole";
            return Err(Error::Invalid(format!("{key} lacks its open child {id:?}: {hint}")));
        }
        if record.has_budget_limit() && !record.is_erased {
            record.account.spent = self
                .exported_spend
                .unwrap_or(record.ledger + self.lost_spend + self.descendant_spend);
        }
        Ok(self.run)
    }
}

/// The state that is accumulated while a log is replayed.
#[derive(Default)]
struct ReplayState {
    children: HashMap<String, ChildState>,
    /// The run id and the state of the turn whose message has been replayed.
    pending_turn: Option<(String, Turn)>,
    lost_spend: Ledger,
    /// The seqs of requests whose last attempt has not ended, and of those that used another run's
    /// idempotency key.
    interrupted_seqs: BTreeSet<u64>,
    foreign_key_seqs: BTreeSet<u64>,
    hold_changes: Vec<(Millis, HoldChange)>,
}

fn derive_run_state(
    log: &SourceLog,
    definition: &Definition,
    record: &RunRecord,
) -> Result<RunState> {
    if let Some(state) = &log.state {
        return Ok(state.clone());
    }
    let run_started = &log.run_started;
    let agent = if run_started.agent.is_empty() { &run_started.algo } else { &run_started.agent };
    let mut state =
        RunState { agent: agent.trim_start_matches(ALGO_PREFIX).into(), ..RunState::default() };
    if log.is_open()
        && definition.hash != UNKNOWN_DEFINITION
        && !run_started.algo.starts_with(ALGO_PREFIX)
    {
        let resume_point = log.find_resume_point(definition, record.turn.is_some())?;
        (state.next_unapplied_seq, state.deliveries) =
            (resume_point.next_unapplied_seq, resume_point.next_delivery.into_iter().collect());
    }
    Ok(state)
}

pub fn rebuild_run(
    host: &dyn ReadOnlyHost,
    generate_incarnation: &mut dyn FnMut() -> u64,
    log: SourceLog,
    definition: Arc<Definition>,
    inherited_record: RunRecord,
) -> Result<RebuiltRun> {
    let state = derive_run_state(&log, &definition, &inherited_record)?;
    names::check_label("agent", &state.agent)?;
    let incarnation = match state.incarnation.as_str() {
        "" => generate_incarnation(),
        text => {
            u64::from_str_radix(text, 16).map_err(|error| Error::invalid("incarnation", error))?
        }
    };
    let retained_spend = log.is_erased.then(|| log.sum_retained_spend()).transpose()?;
    let is_open = log.is_open();
    let SourceLog { key, run_started, meta, user, events, .. } = log;
    let mut record = RunRecord {
        incarnation,
        agent: state.agent.clone(),
        definition_hash: definition.hash.clone(),
        budget: run_started.budget,
        priority: run_started.priority,
        started_at: (run_started.retry.as_ref())
            .map_or(events[0].envelope.time, |retry| retry.started_at_ms),
        retry_of: run_started.retry.as_ref().map(|retry| retry.run_id.clone()),
        reuse: run_started.reuse.clone().map(Box::new),
        // No event needs to be applied to the algorithm of an ended run.
        next_unapplied_seq: if is_open { state.next_unapplied_seq } else { Some(0) },
        fork: state.fork.clone().map(Box::new),
        ..inherited_record
    };
    if retained_spend.is_none() {
        (record.tag, record.user, record.meta) = (run_started.run_tag, user, meta);
    }
    let event_fingerprints =
        events.iter().map(|event| fingerprint_event(&event.envelope)).collect();
    let mut replay_state = ReplayState::default();
    let (record, rows) = TransactionBuffer::run_on_empty_store(|buffer| {
        let mut host = OfflineHost(host);
        let mut transition = Transition::new(buffer, &mut host, 0);
        let mut run = transition.open_run_with_definition(key.clone(), record, definition.clone());
        for event in events {
            run.restore_event(event, &mut replay_state, retained_spend.is_none(), is_open)?;
        }
        run.store_log()?;
        match retained_spend {
            Some(ledger) => {
                run.finalize_erased_run(ledger, run_started.algo.starts_with(ALGO_PREFIX))
            }
            None => run.finalize_paused_run(&state, &replay_state)?,
        }
        run.record.next_unapplied_seq = state.next_unapplied_seq.filter(|_| is_open);

        Ok(std::mem::take(run.flush_record()))
    })?;
    replay_state
        .children
        .values_mut()
        .for_each(|child_state| child_state.is_open &= !record.is_erased);
    Ok(RebuiltRun {
        run: RestoredRun { key, record, rows, event_fingerprints },
        input: run_started.input,
        definition,
        hold_changes: replay_state.hold_changes,
        children: replay_state.children,
        lost_spend: replay_state.lost_spend,
        descendant_spend: Ledger::default(),
        exported_spend: state.spent,
    })
}

impl Run<'_, '_> {
    fn restore_event(
        &mut self,
        mut event: RecordedEvent,
        replay_state: &mut ReplayState,
        has_data: bool,
        is_run_open: bool,
    ) -> Result<()> {
        self.add_references(&mut event);
        let event = Rc::new(event);
        self.new_events.push(event.clone());
        let RecordedEvent { envelope, payload, .. } = &*event;
        self.track_children(&event, replay_state);
        if !has_data {
            return Ok(());
        }
        let call = self.find_cause_call(envelope)?;
        if let Some(call) = call.filter(|call| is_run_open || call.can_outlive_run()) {
            self.track_attempt(call, &event, replay_state)?;
        }
        if let Payload::LlmAttemptFailed(attempt_failure) = payload {
            replay_state.lost_spend = replay_state.lost_spend + attempt_failure.possible_spend;
        }
        self.collect_hold_changes(envelope, payload, replay_state)?;
        self.fold_event(envelope, payload)?;
        self.replay_event(envelope, payload)
    }

    fn collect_hold_changes(
        &mut self,
        event: &Envelope,
        payload: &Payload,
        replay_state: &mut ReplayState,
    ) -> Result<()> {
        let call = self.find_cause_call(event)?;
        match (payload, call) {
            (Payload::ToolStarted(tool_started), Some(call))
                if tool_started.idempotency_key != self.build_idempotency_key(&call) =>
            {
                self.put_call(Call {
                    foreign_idempotency_key: Some(tool_started.idempotency_key.clone()),
                    ..call
                });
            }

            (Payload::ChildStarted(_), _) => self.record.may_have_holds = true,
            _ => {}
        }
        let change = self.get_hold_change(event, payload)?;
        if let Some(HoldChange::UnknownOutcome(call)) = &change {
            self.index_unresolved_call(call);
        }
        replay_state.hold_changes.extend(change.map(|change| (event.time, change)));
        Ok(())
    }

    fn track_children(
        &mut self,
        RecordedEvent { envelope, payload, data, .. }: &RecordedEvent,
        replay_state: &mut ReplayState,
    ) {
        match (payload, &self.record.session) {
            (Payload::SessionMessage(message), Some(session)) => {
                let turn = self.build_next_turn(session, envelope.seq, message.history);
                replay_state.pending_turn = Some((turn_run_id(&self.key.id, message.turn), turn));
            }
            (Payload::ChildStarted(child), _) => {
                let turn = replay_state.pending_turn.take_if(|(id, _)| *id == child.child_run_id);
                let (turn, is_adopted) = (turn.map(|(_, turn)| turn), envelope.cause.is_empty());
                let child_state =
                    ChildState { is_open: true, is_adopted, parent_completion_seq: None, turn };
                replay_state.children.insert(child.child_run_id.clone(), child_state);
            }
            (Payload::ChildCompleted(child), _) => {
                let child_state =
                    replay_state.children.entry(child.child_run_id.clone()).or_default();
                (child_state.is_open, child_state.is_adopted) = (false, child.adopted);
                child_state.parent_completion_seq = Some(envelope.seq);
                if is_scrubbed(data, true) && self.record.definition_hash != NO_DEFINITION {
                    self.record.scrub_count += 1;
                    self.transition
                        .buffer
                        .set(self.key.erased_child_key(&child.child_run_id), Default::default());
                }
            }
            _ => {}
        }
    }

    /// Tracks the attempt state of an open call, which the fold does not derive from `event`.
    fn track_attempt(
        &mut self,
        mut call: Call,
        event: &RecordedEvent,
        replay_state: &mut ReplayState,
    ) -> Result<()> {
        let is_in_progress = match &event.payload {
            Payload::LlmCompleted(reply) => {
                let has_budget_limit = self.record.has_budget_limit()
                    || self.record.ancestors.iter().any(|ancestor| ancestor.has_budget_limit);
                return if has_budget_limit {
                    self.restore_conversation_length(call, reply)
                } else {
                    Ok(())
                };
            }
            Payload::ToolStarted(tool_started) => {
                if tool_started.idempotency_key != self.build_idempotency_key(&call) {
                    replay_state.foreign_key_seqs.insert(call.seq);
                }
                true
            }
            Payload::LlmDelta(_)
            | Payload::LlmReasoningDelta(_)
            | Payload::LlmArgumentsDelta(_)
            | Payload::MemoryStarted(_) => true,
            Payload::LlmAttemptFailed(_)
            | Payload::StepAttemptFailed(_)
            | Payload::ContextSummary(_) => false,
            Payload::LlmRedacted(_) => {
                call.guard_result = Some(GuardResult::Redacted(event.envelope.seq));
                call.needs_guard_check = true;
                false
            }
            _ => return Ok(()),
        };
        if is_in_progress {
            replay_state.interrupted_seqs.insert(call.seq)
        } else {
            replay_state.interrupted_seqs.remove(&call.seq)
        };
        if !matches!(call.work, Work::Tool(_)) {
            call.attempt_count = call
                .attempt_count
                .max(ids::parse_attempt_number(&event.envelope.id, &call.id).unwrap_or(0));
        }
        self.put_call(call);
        Ok(())
    }

    fn store_log(&mut self) -> Result<()> {
        let stored_events = self.new_events.clone().into_iter().map(|event| {
            // The log is written in multiple transactions, so the inline limit of a transition does
            // not apply.
            self.transition.inline_bytes = 0;
            self.build_stored_event(&event)
        });
        let stored_events = stored_events.collect::<Result<Vec<_>>>()?;
        log::append_events(self.transition.buffer, &self.key, &stored_events);
        Ok(())
    }

    fn finalize_paused_run(&mut self, state: &RunState, replay_state: &ReplayState) -> Result<()> {
        if !self.is_open() {
            self.record.open_call_count = 0;
            for kind in [EntryKind::Request, EntryKind::Timer, EntryKind::OrderGroup] {
                for (key, value) in self.list_entries(kind, UNLIMITED_SCAN) {
                    if !(matches!(kind, EntryKind::Request)
                        && decode::<Call>(&value)?.can_outlive_run())
                    {
                        self.remove_entry(&key);
                    }
                }
            }
        }
        // The provider's conversation state may still contain an erased turn.
        if let Some(session) = self.record.session.as_mut().filter(|_| self.record.scrub_count > 0)
        {
            session.state_id = None;
        }
        if let Some((seq, snapshot)) = state.snapshot.as_ref().filter(|_| self.is_open()) {
            names::check_length("snapshot", snapshot, MAX_SNAPSHOT_BYTES)?;
            blob::write(self.transition.buffer, self.key.snapshot_key(), snapshot);
            self.record.snapshot_seq = Some(*seq);
        }
        let mut pause =
            PauseState { deliveries: state.deliveries.clone(), ..PauseState::default() };
        let calls = self.list_entries(EntryKind::Request, UNLIMITED_SCAN);
        for (_, call) in &calls {
            let Call { seq, .. } = decode(call)?;
            pause.interrupted_seqs.extend(replay_state.interrupted_seqs.get(&seq));
            pause.has_foreign_idempotency_keys |= replay_state.foreign_key_seqs.contains(&seq);
        }
        let has_work =
            self.record.open_child_count > 0 || !calls.is_empty() || pause != PauseState::default();
        self.record.is_restored = self.is_open() || has_work;
        if self.record.is_restored {
            self.transition.buffer.write(self.key.pause_key(), &pause);
        }
        Ok(())
    }

    /// Writes the state that a completed erasure leaves. Scrubbed events cannot be folded.
    fn finalize_erased_run(&mut self, ledger: Ledger, is_session: bool) {
        let mut turn_count = 0;
        for RecordedEvent { envelope, payload, .. } in self.new_events.iter().map(|event| &**event)
        {
            turn_count += u64::from(envelope.event_type == "aaa.session.message");
            match payload {
                Payload::RunCompleted(outcome) => {
                    self.record.end = Some(RunEnd {
                        kind: outcome.kind,
                        seq: envelope.seq,
                        ended_at: envelope.time,
                    });
                }
                Payload::RunErased(run_erased) => {
                    let options = EraseOptions {
                        delete: false,
                        reason: run_erased.reason.clone(),
                        keep_forks: false,
                    };
                    let erasure = ErasureProgress {
                        options,
                        stage: ErasureStage::Done,
                        event_count: run_erased.events,
                        blob_count: run_erased.blobs,
                        provider_state_count: run_erased.provider_state,
                    };
                    self.transition.buffer.write(self.key.erasure_key(), &erasure);
                }
                _ => {}
            }
        }
        self.record.session = is_session.then(|| Session { turn_count, ..Session::default() });
        (self.record.next_seq, self.record.ledger) = (self.new_events.len() as u64, ledger);
        (self.record.is_erased, self.record.turn) = (true, None);
        self.transition.buffer.set(self.key.status_key(), Default::default());
    }
}
