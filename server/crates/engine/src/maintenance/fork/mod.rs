//! Forks: new runs that start with a copy of a source run's events.

pub(super) mod ids;
pub(super) mod prefix;

use std::sync::Arc;

use runlog_agent::{AgentFile, Definition, UNKNOWN_DEFINITION};
use runlog_common::{
    error::{Error, ErrorReason, Result},
    names::to_non_empty,
};
use runlog_kernel::{
    Command, check_models_have_prices,
    restore::RunState,
    state::{
        TransactionBuffer,
        holds::Holds,
        keys::RunKey,
        restored::{ForkOrigin, MAX_GENERATIONS, format_incarnation},
        run_record::RunRecord,
        session::Turn,
    },
};
use runlog_proto::{
    catalog::{Budget, ForkPoint, Payload, RunStarted, ToolsHeld},
    v1,
};

use self::prefix::LogPrefix;
use super::run_loader::RunTree;
use crate::{
    Caller, Engine,
    db::run_cpu_bound,
    definitions::{cache::HashedAgentFile, resolver::AgentRef},
    service::input,
};

fn build_not_forkable_error(message: impl Into<String>) -> Error {
    Error::Rejected(ErrorReason::NotForkable, message.into())
}

fn check_forkable(record: &RunRecord, at_seq: u64) -> Result<()> {
    Err(build_not_forkable_error(match record {
        _ if record.is_erased => "it has been erased".into(),
        _ if record.session.is_some() => "it is a session: fork one of its turns".into(),
        _ if at_seq >= record.next_seq => {
            format!("its last event is at seq {}", record.next_seq - 1)
        }
        _ if record.get_fork_generation() >= MAX_GENERATIONS => {
            format!("it is a fork of forks {MAX_GENERATIONS} deep, and no more are allowed")
        }
        _ => return Ok(()),
    }))
}

impl Engine {
    pub async fn fork_run(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::ForkRunRequest,
    ) -> Result<v1::ForkRunResponse> {
        let source_run = caller.build_run_key(&request.run_id)?;
        let fork = caller.build_run_key(&self.ensure_id(&request.fork_id))?;
        let record = self.db.run_transaction(|buffer| RunRecord::load(buffer, &source_run)).await?;
        // The fork acts on behalf of the source run's user.
        to_non_empty(&record.user).map_or(Ok(()), |user| caller.check_can_act_as(user))?;
        let fork_origin = ForkOrigin {
            original: source_run.id.to_string(),
            incarnation: format_incarnation(record.incarnation),
            seq: request.at_seq,
            generation: record.get_fork_generation() + 1,
        };
        let created = !self.is_fork_stored(&fork, &fork_origin).await?
            && match self.create_fork((&source_run, &record), &fork, &fork_origin, &request).await {
                Err(Error::Rejected(ErrorReason::RunExists, _))
                    if self.is_fork_stored(&fork, &fork_origin).await? =>
                {
                    false
                }
                Err(Error::Rejected(ErrorReason::NotForkable, message)) => {
                    let at_seq = request.at_seq;
                    return Err(build_not_forkable_error(format!(
                        "{source_run} cannot be forked at seq {at_seq}: {message}"
                    )));
                }
                result => result.map(|()| true)?,
            };
        if !created {
            self.check_same_overrides(&fork, &request).await?;
        }
        let held_tools = self.find_inherited_holds((&source_run, &record), &fork).await?;
        self.execute_command(Command::ResumeRestored { run: fork.clone(), held_tools }).await?;
        Ok(v1::ForkRunResponse { run: self.load_run_message(&fork).await?, created })
    }

    /// Fails if `request` sets an agent, a model or a budget that the stored `fork` lacks.
    async fn check_same_overrides(
        &self,
        fork: &RunKey,
        request: &v1::ForkRunRequest,
    ) -> Result<()> {
        let record = self.db.run_transaction(|buffer| RunRecord::load(buffer, fork)).await?;
        let exists_error = |detail: &str| {
            Error::Rejected(ErrorReason::RunExists, format!("{fork} exists already, {detail}"))
        };
        if record.is_erased {
            return Err(exists_error("and has been erased"));
        }
        let definition = self.load_run_definition((fork, &record), &record.definition_hash).await?;
        // `record.budget` may have been changed since the start.
        let events = self.read_full_events(fork, &record, 0).await?;
        let Some(Payload::RunStarted(start)) =
            events.first().map(prefix::decode_payload).transpose()?
        else {
            return Err(Error::Corrupt(format!("{fork} does not begin with its start")));
        };
        let file = to_non_empty(&request.definition).map(AgentFile::parse).transpose()?;
        let budget = input::parse_budget(request.budget)?.or(start.budget);
        let tenant_limit = self.config().limits.get_limits(&fork.tenant).budget;
        let (agent, model) = (to_non_empty(&request.agent), to_non_empty(&request.model));
        let differences = [
            ("agent", agent.is_some_and(|agent| agent != record.agent)),
            ("definition", file.is_some_and(|file| file.json != definition.file.json)),
            ("model", model.is_some() && model != definition.resolved.model.as_deref()),
            ("budget", budget.within(tenant_limit) != start.budget.within(tenant_limit)),
        ];
        match differences.into_iter().find(|(_, is_different)| *is_different) {
            Some((setting_name, _)) => Err(exists_error(&format!("with another {setting_name}"))),
            None => Ok(()),
        }
    }

    /// The holds in the source run's tree that the fork's own log does not reproduce.
    async fn find_inherited_holds(
        &self,
        (source_run, record): (&RunKey, &RunRecord),
        fork: &RunKey,
    ) -> Result<Option<ToolsHeld>> {
        let transaction = self.db.run_transaction(|buffer| {
            let mut copied_seqs = Holds(fork.clone()).list_root_calls(buffer)?;
            copied_seqs.retain(|_| record.ancestors.is_empty());
            Holds(source_run.with_id(record.get_root_id(source_run).clone()))
                .list_held_tools(buffer, &copied_seqs)
        });
        let tools = transaction.await?;
        let reason = format!(
            "a call to this tool in the tree of {source_run}, from which this run was forked, may \
             have taken effect"
        );
        Ok(tools
            .as_ref()
            .is_none_or(|tools| !tools.is_empty())
            .then_some(ToolsHeld { tools, reason }))
    }

    /// Whether `fork` already exists with `fork_origin`. Fails if another run has its id.
    pub(super) async fn is_fork_stored(
        &self,
        fork: &RunKey,
        fork_origin: &ForkOrigin,
    ) -> Result<bool> {
        let record = self.db.run_transaction(|buffer| RunRecord::find(buffer, fork)).await?;
        match record.filter(|record| record.import_token.is_none()) {
            Some(record) if record.fork.as_deref() != Some(fork_origin) => Err(Error::Rejected(
                ErrorReason::RunExists,
                format!("{fork} exists already, and is not this fork"),
            )),
            record => Ok(record.is_some()),
        }
    }

    /// Stores the fork in the paused state.
    async fn create_fork(
        self: &Arc<Self>,
        (source_run, record): (&RunKey, &RunRecord),
        fork: &RunKey,
        fork_origin: &ForkOrigin,
        request: &v1::ForkRunRequest,
    ) -> Result<()> {
        check_forkable(record, fork_origin.seq)?;
        let _permit = self.admit_start(fork).await?;
        let (definition, budget) = self.resolve_fork_settings(source_run, record, request).await?;
        let mut prefix = LogPrefix::new(source_run, fork, fork_origin.seq, self.now());
        let mut seq = 0;
        while seq < record.next_seq && prefix.needs_event(seq) {
            for event in self.read_full_events(source_run, record, seq).await? {
                seq = event.seq + 1;
                prefix.process_event(event)?;
            }
        }
        let tree = run_cpu_bound(prefix.data_bytes(), || {
            prefix.replace_start_event(&definition, |input| RunStarted {
                algo: definition.file.algorithm_name.clone(),
                input,
                parent: None,
                run_tag: None,
                priority: record.priority,
                labels: record.labels.clone(),
                budget,
                agent: definition.file.name.clone(),
                definition: definition.hash.clone(),
                retry: None,
                reuse: None,
                forked_from: Some(ForkPoint {
                    run_id: fork_origin.original.clone(),
                    seq: fork_origin.seq,
                }),
            })?;
            let turn =
                record.turn.clone().map(|turn| Turn { resume: None, state_id: None, ..turn });
            let resume_point = prefix.build_log()?.find_resume_point(&definition, turn.is_some());
            let resume_point = resume_point.map_err(prefix::add_fork_hint)?;
            prefix.rewrite_model_requests(&resume_point.requests)?;
            let mut log = prefix.build_log()?;
            log.state = Some(RunState {
                agent: definition.file.name.clone(),
                next_unapplied_seq: resume_point.next_unapplied_seq,
                deliveries: resume_point.next_delivery.into_iter().collect(),
                fork: Some(fork_origin.clone()),
                turn,
                ..RunState::default()
            });
            RunTree::new(self.restore_tree(vec![(log, definition.clone())])?, Vec::new())
        })?;
        let check_source_unchanged =
            |buffer: &mut TransactionBuffer| record.check_unchanged(buffer, source_run);
        self.store_trees(&[tree], &check_source_unchanged)
            .await?
            .into_iter()
            .try_for_each(|load_result| load_result.map(drop))
    }

    /// A fork is a new run, so its agent is resolved again under the current configuration.
    pub(super) async fn resolve_fork_settings(
        &self,
        source_run: &RunKey,
        record: &RunRecord,
        request: &v1::ForkRunRequest,
    ) -> Result<(Arc<Definition>, Budget)> {
        let tenant = &*source_run.tenant;
        let source_definition =
            self.load_run_definition((source_run, record), &record.definition_hash).await?;
        let (mut model, mut is_different_agent) = (to_non_empty(&request.model), true);
        let agent = match (to_non_empty(&request.agent), to_non_empty(&request.definition)) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("agent", "give either it or a `definition`"));
            }
            (Some(name), None) => AgentRef::Name(name),
            (None, Some(text)) => AgentRef::Inline(HashedAgentFile::parse(text)?),
            (None, None) if record.definition_hash == UNKNOWN_DEFINITION => {
                return Err(build_not_forkable_error(
                    "it was imported without its definition, so name an agent",
                ));
            }
            (None, None) => {
                (model, is_different_agent) =
                    (model.or(source_definition.resolved.model.as_deref()), false);
                AgentRef::Inline(HashedAgentFile::new(AgentFile::from_stored(
                    &source_definition.file.json,
                )?))
            }
        };
        let definition = self.resolve_definition(tenant, &agent, model).await?;
        let agent_budget =
            if is_different_agent { definition.file.budget } else { Budget::default() };
        let budget = input::parse_budget(request.budget)?.or(agent_budget).or(record.budget);
        let budget = budget.within(self.config().limits.get_limits(tenant).budget);
        check_models_have_prices(&definition, &budget).map(|()| (definition, budget))
    }
}
