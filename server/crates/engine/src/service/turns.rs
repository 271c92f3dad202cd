//! Prepares a session's next turn: resolves its agent again, and measures its history.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use runlog_agent::{AgentFile, Definition, is_inline};
use runlog_common::error::{Error, Result};
use runlog_kernel::{
    TurnPlan, calculate_token_bound,
    state::{TransactionBuffer, keys::RunKey, log, run_record::RunRecord, session::Session},
};
use runlog_proto::{
    catalog::Payload,
    history::{Detail, LogReader, read_turns},
    ids,
    session::HistorySize,
    v1,
};

use crate::{
    Engine,
    definitions::{cache::HashedAgentFile, resolver::AgentRef},
};

/// Reads a tenant's logs from the store.
pub(crate) struct StoreReader<'a> {
    pub engine: &'a Engine,
    pub tenant: &'a Arc<str>,
}

impl LogReader for StoreReader<'_> {
    type Error = Error;

    async fn read_events(
        &self,
        run_id: &str,
        seqs: Range<u64>,
        types: &[&str],
    ) -> Result<Vec<v1::Event>> {
        let run = RunKey::new(self.tenant.clone(), run_id);
        let record = self.engine.db.run_transaction(|buffer| RunRecord::find(buffer, &run)).await?;
        let Some(record) = record.filter(|record| record.import_token.is_none()) else {
            return Ok(Vec::new());
        };
        // Until cancellation finishes, an interrupted call is in neither the run's history nor the
        // holds.
        if record.end.is_some()
            && record.open_call_count + record.open_child_count > 0
            && !record.is_restored
        {
            return Err(Error::Unavailable(format!("{run} is still cancelling its work")));
        }
        let (mut events, mut seq) = (Vec::new(), seqs.start);
        while seq < seqs.end.min(record.next_seq) {
            let page = self.engine.read_full_events(&run, &record, seq).await?;
            seq = page.last().map_or(record.next_seq, |last_event| last_event.seq + 1);
            events.extend(page.into_iter().filter(|event| {
                event.seq < seqs.end && types.iter().any(|name| ids::matches(name, &event.r#type))
            }));
        }
        Ok(events)
    }
}

/// The message for which a turn is planned.
#[derive(Clone, Copy)]
pub(crate) enum TurnTrigger<'a> {
    NewMessage {
        nonce: &'a str,
    },
    /// The first queued message. `failure` is why its agent cannot run.
    Queue {
        failure: Option<&'a str>,
    },
}

/// The inputs for planning the next turn.
struct TurnSource {
    next_seq: u64,
    agent: String,
    session: Session,
    /// The definition that the session was created with.
    original_definition: Arc<Definition>,
    /// The tools of that definition and its children. Removing one of them must not end the
    /// session.
    original_tools: BTreeSet<String>,
    /// `None` if the agent is resolved by name.
    file: Option<String>,
}

impl Engine {
    /// Returns `None` if the message starts no turn now.
    pub(crate) async fn plan_turn(
        &self,
        key: &RunKey,
        trigger: TurnTrigger<'_>,
    ) -> Result<Option<Box<TurnPlan>>> {
        let source =
            self.db.run_transaction(|buffer| self.read_turn_source(buffer, key, trigger)).await?;
        let Some(source) = source else { return Ok(None) };
        let (from_seq, previous_size) = source.session.history.unwrap_or_default();
        let reader = StoreReader { engine: self, tenant: &key.tenant };
        let read_history = read_turns(&reader, &key.id, from_seq..source.next_seq, Detail::Full);
        let failure = match trigger {
            TurnTrigger::Queue { failure } => failure.map(String::from),
            TurnTrigger::NewMessage { .. } => None,
        };
        let resolve_agent = async {
            match failure {
                Some(_) => Ok(source.original_definition.clone()),
                None => self.resolve_turn_agent(key, &source).await,
            }
        };
        let (definition, turns) = tokio::try_join!(resolve_agent, read_history)?;
        let token_count =
            if turns.messages.is_empty() { 0 } else { calculate_token_bound(&turns.messages) };
        let mut plan = TurnPlan {
            next_seq: source.next_seq,
            definition,
            history: HistorySize {
                messages: previous_size.messages + turns.messages.len(),
                tokens: previous_size.tokens.saturating_add(token_count),
            },
            unchecked_seqs: Vec::new(),
            unknown_outcome_tools: Vec::new(),
            failure,
        };
        // Turns of formats 1 to 3 recorded no holds, and guards did not check a failed turn's
        // message.
        if source.session.history.is_none() {
            plan.unchecked_seqs = turns.failed_seqs;
            plan.unknown_outcome_tools.extend(turns.uncertain_tools);
        }
        Ok(Some(plan.into()))
    }

    fn read_turn_source(
        &self,
        buffer: &mut TransactionBuffer,
        key: &RunKey,
        trigger: TurnTrigger,
    ) -> Result<Option<TurnSource>> {
        let is_duplicate = matches!(trigger, TurnTrigger::NewMessage { nonce } if buffer.get(&key.nonce_key(nonce)).is_some());
        let record = RunRecord::find(buffer, key)?;
        let is_ready =
            |record: &RunRecord| !is_duplicate && record.end.is_none() && !record.is_restored;
        let Some(record) = record.filter(is_ready) else { return Ok(None) };
        let can_start_turn = |session: &Session| match trigger {
            TurnTrigger::NewMessage { .. } => !session.is_busy(),
            TurnTrigger::Queue { .. } => session.find_startable_message().is_some(),
        };
        let Some(session) = record.session.filter(can_start_turn) else { return Ok(None) };
        let original_definition =
            self.definitions.load(buffer, &key.tenant, &record.definition_hash)?;
        let file = match session.agent_seq {
            None => is_inline(&original_definition.hash)
                .then(|| original_definition.file.json.to_string()),
            Some(seq) => {
                let event = log::read_event(buffer, key, seq)?;
                match Payload::decode(
                    &event.envelope.event_type,
                    &event.load_data(buffer, key, &[])?,
                ) {
                    Ok(Payload::SessionRedefined(agent)) => agent.file.map(|file| file.to_string()),
                    _ => return Err(Error::Corrupt(format!("event {seq} of {key} has no agent"))),
                }
            }
        };
        let original_tools =
            self.list_tool_names(buffer, &key.tenant, &original_definition.hash)?;
        let RunRecord { next_seq, agent, .. } = record;
        Ok(Some(TurnSource { next_seq, agent, session, original_definition, original_tools, file }))
    }

    /// The tools of the definition with `hash` and of all its descendants.
    fn list_tool_names(
        &self,
        buffer: &mut TransactionBuffer,
        tenant: &str,
        hash: &str,
    ) -> Result<BTreeSet<String>> {
        let (mut pending_hashes, mut visited_hashes, mut names) =
            (vec![hash.to_owned()], BTreeSet::new(), BTreeSet::new());
        while let Some(hash) = pending_hashes.pop() {
            let definition = self.definitions.load(buffer, tenant, &hash)?;
            names.extend(definition.tool_specs.iter().map(|spec| spec.name.clone()));
            let children = definition.resolved.agents.values();
            pending_hashes
                .extend(children.filter(|child| visited_hashes.insert(child.to_string())).cloned());
        }
        Ok(names)
    }

    async fn resolve_turn_agent(
        &self,
        key: &RunKey,
        source: &TurnSource,
    ) -> Result<Arc<Definition>> {
        let agent = match &source.file {
            Some(file) => AgentRef::Inline(HashedAgentFile::new(AgentFile::from_stored(file)?)),
            None => AgentRef::Name(&source.agent),
        };
        let model =
            source.session.model.as_deref().or(source.original_definition.get_model_override());
        self.resolve_with_optional_tools(&key.tenant, &agent, model, &source.original_tools).await
    }
}
