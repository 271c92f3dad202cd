//! Retries: new run trees that keep what an ended tree has finished.
//!
//! A run is usually continued from a copy of its log. A workflow that went on after failures is
//! restarted instead, and reuses its results.

mod continuation;
mod kept_results;
mod new_log;
mod source;

use std::{collections::VecDeque, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use runlog_agent::{Definition, UNKNOWN_DEFINITION};
use runlog_common::{
    error::{Error, ErrorReason, Result},
    kv::entry_kind::EntryKind,
    names::to_non_empty,
};
use runlog_kernel::{
    Command, ControlAction, Reply, UNLIMITED_SCAN,
    restore::{RunState, SourceLog},
    state::{
        TransactionBuffer,
        holds::Holds,
        keys::{self, RunKey},
        log,
        restored::{ForkOrigin, MAX_GENERATIONS, format_incarnation},
        run_record::RunRecord,
    },
};
use runlog_proto::{
    catalog::{
        Budget, Ledger, OutcomeKind, Payload, RetryOrigin, ReuseScope, RunStarted, ToolsHeld,
    },
    ids, v1,
};

use self::{continuation::ReopenedChild, new_log::NewLog, source::SourceRun};
use super::{fork::prefix::LogPrefix, run_loader::RunTree};
use crate::{Caller, Engine, db::run_cpu_bound};

const RESUME_CONCURRENCY: usize = 64;

/// One run of the retry, before its log is built.
struct PlannedRun {
    source: SourceRun,
    key: RunKey,
    definition: Arc<Definition>,
    budget: Budget,
    parent: Option<String>,
    tag: Option<String>,
}

fn build_not_retryable_error(message: impl Into<String>) -> Error {
    Error::Rejected(ErrorReason::NotRetryable, message.into())
}

/// Returns why the run with `record` has nothing to retry, if it has not.
pub fn find_retry_obstacle(record: &RunRecord) -> Option<String> {
    let is_turn = record.turn.is_some();
    Some(match record.end.map(|end| end.kind) {
        _ if record.is_erased => "it has been erased".into(),
        _ if record.session.is_some() || is_turn => {
            "it is a session or a turn: send the message again".into()
        }
        _ if let Some(root) = record.ancestors.first() => {
            format!("it is a child: retry its root {:?}", root.id)
        }
        _ if record.get_fork_generation() >= MAX_GENERATIONS => {
            format!("it ends a chain of {MAX_GENERATIONS} retries or forks")
        }
        _ if record.definition_hash == UNKNOWN_DEFINITION => {
            "it was imported without its definition".into()
        }
        None => "it has not ended".into(),
        Some(OutcomeKind::Success) if record.failed_item_count > 0 => return None,
        Some(
            OutcomeKind::Failed
            | OutcomeKind::Timeout
            | OutcomeKind::BudgetExceeded
            | OutcomeKind::Cancelled,
        ) => return None,
        Some(kind) => format!("it ended as {kind}, so fork it instead"),
    })
}

impl Engine {
    pub async fn retry_run(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::RetryRunRequest,
    ) -> Result<v1::RetryRunResponse> {
        let source_run = caller.build_run_key(&request.run_id)?;
        let record = self.db.run_transaction(|buffer| RunRecord::load(buffer, &source_run)).await?;
        // The retry acts on behalf of the original's user.
        to_non_empty(&record.user).map_or(Ok(()), |user| caller.check_can_act_as(user))?;
        let settings = v1::ForkRunRequest {
            model: request.model,
            budget: request.budget,
            ..Default::default()
        };
        let (retry, created) = self.start_retry(&source_run, &record, &settings).await?;
        Ok(v1::RetryRunResponse { run: self.load_run_message(&retry).await?, created })
    }

    /// Returns the retry of `source_run`, and whether this call has linked it. Each stage is
    /// idempotent and the link is the last, so a repeat completes an interrupted retry.
    pub(super) async fn start_retry(
        self: &Arc<Self>,
        source_run: &RunKey,
        record: &RunRecord,
        settings: &v1::ForkRunRequest,
    ) -> Result<(RunKey, bool)> {
        if let Some(id) = &record.retried_by {
            return Ok((source_run.with_id(&**id), false));
        }
        let add_context = |message| {
            build_not_retryable_error(format!("{source_run} cannot be retried: {message}"))
        };
        if let Some(obstacle) = find_retry_obstacle(record) {
            return Err(add_context(obstacle));
        }
        // An erasure reaches a retry as it does a fork.
        let origin = ForkOrigin {
            original: source_run.id.to_string(),
            incarnation: format_incarnation(record.incarnation),
            seq: record.end.map_or(0, |end| end.seq),
            generation: record.get_fork_generation() + 1,
        };
        let id = ids::stable_id("", &[&source_run.id, &origin.incarnation, "retry"], 26);
        let retry = source_run.with_id(&*id);
        if !self.is_fork_stored(&retry, &origin).await? {
            match self.create_retry(source_run, &retry, &origin, settings).await {
                Err(Error::Rejected(ErrorReason::RunExists, _))
                    if self.is_fork_stored(&retry, &origin).await? => {}
                // Another request is storing the same retry.
                Err(Error::Rejected(ErrorReason::RunExists, message)) => {
                    return Err(Error::Unavailable(message));
                }
                Err(Error::Rejected(
                    ErrorReason::NotForkable | ErrorReason::NotRetryable,
                    cause,
                )) => {
                    return Err(add_context(cause));
                }
                result => result?,
            }
        }
        self.resume_restored_tree(&retry).await?;
        let (run, action) = (source_run.clone(), ControlAction::RecordRetry(id));
        let reply = self.execute_command(Command::Control { run, action, by: None }).await?;
        Ok((retry, matches!(reply, Reply::Updated)))
    }

    /// Stores the whole tree of the retry, paused.
    async fn create_retry(
        self: &Arc<Self>,
        source_run: &RunKey,
        retry: &RunKey,
        origin: &ForkOrigin,
        settings: &v1::ForkRunRequest,
    ) -> Result<()> {
        let _permit = self.admit_start(retry).await?;
        let source = self.load_source_run(source_run.clone()).await?;
        let root_record = source.record.clone();
        let (definition, budget) =
            self.resolve_fork_settings(source_run, &root_record, settings).await?;
        let mut held_tools = self.find_source_holds(source_run).await?;
        let (key, parent, tag) = (retry.clone(), None, None);
        let mut pending_runs =
            VecDeque::from([PlannedRun { source, key, definition, budget, parent, tag }]);
        let mut logs = Vec::new();
        while let Some(run) = pending_runs.pop_front() {
            let (mut log, children) = self.build_new_log(&run).await?;
            for child in children {
                pending_runs.push_back(self.plan_child(&run, child).await?);
            }
            // Only the root, which is first, records holds and has an origin.
            held_tools
                .take()
                .into_iter()
                .for_each(|held| log.push_payload(&Payload::ToolsHeld(held)));
            let fork = logs.is_empty().then(|| origin.clone());
            let log = run_cpu_bound(run.source.count_data_bytes(), || {
                convert_to_source_log(log, &run.definition, fork)
            })?;
            logs.push((log, run.definition));
        }
        let total_bytes = logs.iter().map(|(log, _)| log.byte_count()).sum();
        let tree =
            run_cpu_bound(total_bytes, || RunTree::new(self.restore_tree(logs)?, Vec::new()))?;
        let check_source_unchanged =
            |buffer: &mut TransactionBuffer| root_record.check_unchanged(buffer, source_run);
        let results = self.store_trees(&[tree], &check_source_unchanged).await?;
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    async fn find_source_holds(&self, root: &RunKey) -> Result<Option<ToolsHeld>> {
        let holds = Holds(root.clone());
        let tools = self.db.run_transaction(|buffer| holds.list_held_tools(buffer, &[])).await?;
        let reason = format!(
            "a call to this tool in the tree of {root}, which this run retries, may have taken effect"
        );
        let has_holds = tools.as_ref().is_none_or(|tools| !tools.is_empty());
        Ok(has_holds.then_some(ToolsHeld { tools, reason }))
    }

    async fn build_new_log(&self, run: &PlannedRun) -> Result<(NewLog, Vec<ReopenedChild>)> {
        let PlannedRun { source, key, definition, .. } = run;
        let Payload::RunStarted(source_start) = &source.events[0].payload else {
            return Err(Error::Corrupt(format!("{} does not begin with its start", source.key)));
        };
        let (now, needs_restart) = (self.now(), source.needs_restart());
        let start = RunStarted {
            parent: run.parent.clone(),
            run_tag: run.tag.clone(),
            budget: run.budget,
            definition: definition.hash.clone(),
            forked_from: None,
            retry: Some(RetryOrigin { run_id: source.key.id.to_string(), started_at_ms: now }),
            reuse: needs_restart
                .then(|| ReuseScope { run_id: key.id.to_string(), prefix: String::new() }),
            ..source_start.clone()
        };
        let mut log = NewLog::new(key.clone(), &source.events[0].event, start, now);
        if needs_restart {
            log.events[0].time = Some(log::convert_to_timestamp(now));
            return self.append_kept_results(source, &mut log).await.map(|()| (log, Vec::new()));
        }
        let children =
            run_cpu_bound(source.count_data_bytes(), || continuation::copy_log(source, &mut log));
        Ok((log, children))
    }

    /// A child gets the definition that its agent has in the new definition of `parent`.
    async fn plan_child(&self, parent: &PlannedRun, child: ReopenedChild) -> Result<PlannedRun> {
        let ReopenedChild { source_key, key, tag } = child;
        let source = match self.load_source_run(source_key).await {
            Err(Error::NotFound(message)) => Err(build_not_retryable_error(message)),
            result => result,
        }?;
        // An imported log can name any run as its child.
        let parent_id = source.record.ancestors.last().map(|ancestor| &ancestor.id);
        if parent_id != Some(&parent.source.key.id) {
            return Err(build_not_retryable_error(format!("{} has another parent", source.key)));
        }
        let old_hash = &source.record.definition_hash;
        let mut old_agents = parent.source.definition.resolved.agents.iter();
        let agent = old_agents.find(|(_, hash)| *hash == old_hash && !source.record.is_adopted);
        let new_hash = agent.and_then(|(name, _)| parent.definition.resolved.agents.get(name));
        let hash = new_hash.unwrap_or(old_hash);
        let definition = self.load_run_definition((&source.key, &source.record), hash).await?;
        // A limit that the agent has changed since replaces the old one.
        let budget = match definition.file.budget == source.definition.file.budget {
            true => source.record.budget,
            false => definition.file.budget.or(source.record.budget),
        };
        let parent = Some(parent.key.id.to_string());
        Ok(PlannedRun { source, key, definition, budget, parent, tag })
    }

    /// Resumes each parent before its children, so that it can receive their completions.
    async fn resume_restored_tree(&self, root: &RunKey) -> Result<()> {
        let mut runs = vec![root.clone()];
        while !runs.is_empty() {
            let resumptions = stream::iter(runs).map(|run| self.resume_and_list_children(run));
            runs = resumptions.buffered(RESUME_CONCURRENCY).try_concat().await?;
        }
        Ok(())
    }

    /// Returns the children that were open before `run` was resumed.
    async fn resume_and_list_children(&self, run: RunKey) -> Result<Vec<RunKey>> {
        let transaction = self.db.run_transaction(|buffer| {
            let range = EntryKind::Child.to_key_range();
            let rows =
                RunRecord::load(buffer, &run)?.entries.scan(buffer, &run, &range, UNLIMITED_SCAN);
            let parse_child = |key| Ok(run.with_id(keys::unpack::<(u16, String)>(key)?.1));
            rows.iter().map(|(key, _)| parse_child(key)).collect::<Result<Vec<_>>>()
        });
        let children = transaction.await?;
        self.execute_command(Command::ResumeRestored { run, held_tools: None }).await?;
        Ok(children)
    }
}

/// Finds where the algorithm continues in `log`, and updates its model requests for `definition`.
fn convert_to_source_log(
    log: NewLog,
    definition: &Definition,
    fork: Option<ForkOrigin>,
) -> Result<SourceLog> {
    let mut prefix = LogPrefix::from_events(&log.key, log.events);
    let resume_point = prefix.build_log()?.find_resume_point(definition, false)?;
    prefix.rewrite_model_requests(&resume_point.requests)?;
    let mut log = prefix.build_log()?;
    log.state = Some(RunState {
        agent: definition.file.name.clone(),
        // The kept steps are in the ledger, and do not count against the retry's budget.
        spent: Some(Ledger::default()),
        next_unapplied_seq: resume_point.next_unapplied_seq,
        deliveries: resume_point.next_delivery.into_iter().collect(),
        fork,
        ..RunState::default()
    });
    Ok(log)
}
