//! RPCs that start, read and end runs.

use std::{sync::Arc, time::Duration};

use runlog_agent::Definition;
use runlog_common::{
    codec::encode,
    error::{Error, ErrorReason, Result},
    kv::Key,
    names::{self, to_non_empty},
};
use runlog_kernel::{
    Command, Reply, StartCommand,
    state::{
        ReadSet, TransactionBuffer,
        keys::{RunChange, RunKey},
        log,
        run_record::RunRecord,
    },
};
use runlog_proto::{
    Json,
    catalog::{Outcome, Payload, TimerSet},
    session::SessionInput,
    v1,
};
use tokio::time::{sleep, timeout};

use super::input;
use crate::{
    Caller, Engine, build_shutdown_error,
    definitions::{cache::HashedAgentFile, resolver::AgentRef},
    run_until_cancelled,
    telemetry::traces,
};

/// If this is the only server, or its worker leased a run's first call, the run will probably end
/// here, which notifies the waiter directly. The store is checked for its end only after this delay.
const REMOTE_END_CHECK_DELAY: Duration = Duration::from_millis(500);

pub(crate) struct StartResult {
    pub run: v1::Run,
    pub created: bool,
    is_leased: bool,
    incarnation: u64,
}

/// Builds the protobuf message for a run, without its outcome.
pub fn build_run_message(key: &RunKey, record: &RunRecord) -> v1::Run {
    let fork = record.fork.as_deref().filter(|_| record.retry_of.is_none());
    let pause_reason = record.get_pause_reason();
    v1::Run {
        run_id: key.id.to_string(),
        agent: record.agent.clone(),
        status: record.get_status(),
        outcome: None,
        ledger: Some(record.ledger.into()),
        budget: Some(record.budget.into()),
        started_at: Some(log::convert_to_timestamp(record.started_at)),
        ended_at: record.end.map(|end| log::convert_to_timestamp(end.ended_at)),
        next_seq: record.next_seq,
        parent_run_id: record
            .ancestors
            .last()
            .map(|parent| parent.id.to_string())
            .unwrap_or_default(),
        user: record.user.clone(),
        meta: record.meta.clone(),
        labels: record.labels.clone(),
        error_type: record.error_type.clone().unwrap_or_default(),
        tenant: key.tenant.to_string(),
        priority: v1::Priority::from(record.priority).into(),
        paused: pause_reason.is_some(),
        pause_reason: pause_reason.map(|reason| reason.to_string()).unwrap_or_default(),
        waiting_for: Vec::new(),
        retry_of: record.retry_of.clone().unwrap_or_default(),
        retried_by: record.retried_by.clone().unwrap_or_default(),
        failed_items: record.failed_item_count,
        forked_from: fork.map(|fork| fork.original.clone()).unwrap_or_default(),
        forked_at_seq: fork.map_or(0, |fork| fork.seq),
    }
}

pub(super) fn read_run(
    buffer: &mut TransactionBuffer,
    key: &RunKey,
) -> Result<(v1::Run, RunRecord)> {
    let record = RunRecord::load(buffer, key)?;
    let mut run = build_run_message(key, &record);
    if let Some(end) = record.end {
        let data = log::read_last_event(buffer, key, end.seq)?.load_data(buffer, key, &[])?;
        let outcome: Outcome = serde_json::from_str(&data)
            .map_err(|error| Error::Corrupt(format!("the outcome of {key}: {error}")))?;
        run.outcome = Some(outcome.into());
    }
    Ok((run, record))
}

impl Engine {
    pub async fn start_run(
        &self,
        caller: &Caller,
        mut request: v1::StartRunRequest,
    ) -> Result<v1::StartRunResponse> {
        let wait_timeout = Duration::from_millis(request.wait_ms);
        request.run_id = self.ensure_id(&request.run_id);
        let key = caller.build_run_key(&request.run_id)?;
        let end_receiver =
            (!wait_timeout.is_zero()).then(|| self.end_notifier.subscribe(key.clone()));
        let StartResult { mut run, created, is_leased, incarnation } =
            self.start_run_or_session(caller, request, None, None).await?;
        if let Some(mut end_receiver) = end_receiver.filter(|_| run.outcome.is_none()) {
            if run.parent_run_id.is_empty() {
                self.add_awaited_root(key.clone());
            }
            let stored_end = async {
                if is_leased || !self.db.store.is_shared() {
                    run_until_cancelled(
                        &self.drain_token,
                        sleep(REMOTE_END_CHECK_DELAY.min(wait_timeout / 2)),
                    )
                    .await;
                }
                self.wait_until_ended(&key).await
            };
            // An earlier run with this id may have ended and been deleted before this one started.
            let notified_end = async {
                end_receiver.recv().await.filter(|end| end.record.incarnation == incarnation)
            };
            // The run has started, so a failed wait is not an error.
            tokio::select! {
                biased;
                Some(ended_run) = notified_end => {
                    let outcome = Some(ended_run.outcome.clone().into());
                    run = v1::Run { outcome, ..build_run_message(&key, &ended_run.record) };
                }
                stored_end = timeout(wait_timeout, stored_end) => if let Ok(Ok(ended_run)) = stored_end {
                    run = ended_run;
                }
            }
        }
        Ok(v1::StartRunResponse { run: Some(run), created })
    }

    /// If `session` is set, starts a session with it as the input. If `claim_key` is set, a new run
    /// starts only if that key exists, and deletes it.
    pub(crate) async fn start_run_or_session(
        &self,
        caller: &Caller,
        request: v1::StartRunRequest,
        session: Option<SessionInput>,
        claim_key: Option<Key>,
    ) -> Result<StartResult> {
        if self.drain_token.is_cancelled() {
            return Err(build_shutdown_error());
        }
        let run = caller.build_run_key(&self.ensure_id(&request.run_id))?;
        let agent = match (to_non_empty(&request.agent), to_non_empty(&request.definition)) {
            (Some(name), None) => AgentRef::Name(name),
            (None, Some(text)) => AgentRef::Inline(HashedAgentFile::parse(text)?),
            _ => return Err(Error::invalid("agent", "give either it or a `definition`")),
        };
        let budget = input::parse_budget(request.budget)?;
        names::check_label("tag", &request.tag)?;
        let priority = v1::Priority::try_from(request.priority)
            .map(runlog_proto::catalog::Priority::from_wire)
            .map_err(|error| Error::invalid("priority", error))?;
        names::check_run_labels(&request.labels)?;
        let meta = input::build_meta(&request.meta, &request.user)?;
        let parent =
            to_non_empty(&request.parent_run_id).map(|id| caller.build_run_key(id)).transpose()?;
        let _reservation =
            self.reserve_uploads(&caller.tenant, std::slice::from_ref(&request.payload_id)).await?;
        let input_text =
            self.resolve_payload(&caller.tenant, request.input, &request.payload_id).await?;
        let input = input::parse_object("input", &input_text)?;
        drop(input_text);
        self.check_user_limits(&run.tenant, &request.user, || run.record_key()).await?;
        let _permit = self.admit_start(&run).await?;
        let model = to_non_empty(&request.model);
        let inline_file = match (&agent, &session) {
            (AgentRef::Inline(agent_file), Some(_)) => Some(
                Json::parse(&agent_file.file.json)
                    .map_err(|error| Error::invalid("definition", error))?,
            ),
            _ => None,
        };
        let mut cached_resolution = self.resolve_from_cache(&caller.tenant, &agent, model);
        let reply = loop {
            let (definition, read_set) = match cached_resolution.take() {
                Some(resolution) => resolution,
                None => {
                    (self.resolve_start_definition(&run, &agent, model).await?, ReadSet::default())
                }
            };
            let session_input = session.clone().and_then(|session| {
                let inner = definition.file.algorithm_name.clone();
                Json::encode(&SessionInput { inner, ..session }).ok()
            });
            let start = StartCommand {
                read_set,
                is_session: session.is_some(),
                model: model.map(String::from),
                inline_file: inline_file.clone(),
                // A session lasts too long for one span, so each of its turns is traced instead.
                trace: session
                    .is_none()
                    .then(|| traces::start_trace(caller.trace.as_deref()))
                    .flatten(),
                run: run.clone(),
                definition,
                input: session_input.unwrap_or_else(|| input.clone()),
                budget,
                priority,
                user: request.user.clone(),
                meta: meta.clone(),
                labels: request.labels.clone(),
                claim_key: claim_key.clone(),
                parent: parent.as_ref().map(|parent| parent.id.clone()),
                tag: to_non_empty(&request.tag).map(String::from),
            };
            match self.try_execute_command(Command::Start(Box::new(start))).await {
                Ok(Reply::Outdated) => {}
                reply => break reply,
            }
        };
        if let Err(Error::Rejected(ErrorReason::DefinitionGone, _)) = reply {
            self.definitions.definition_cache.clear();
        }
        let reply = reply?;
        self.delete_uploads(&caller.tenant, &[request.payload_id]).await;
        let Reply::Started { record, is_created: created, is_leased } = reply else {
            unreachable!("Start replies with Reply::Started")
        };
        let run = match record.end {
            None => build_run_message(&run, &record),
            Some(_) => self.db.run_transaction(|buffer| read_run(buffer, &run)).await?.0,
        };
        Ok(StartResult { run, created, is_leased, incarnation: record.incarnation })
    }

    /// Resolves `agent`. If that is rejected and `run` exists, falls back to its stored definition,
    /// since its tools may have been removed after it started.
    async fn resolve_start_definition(
        &self,
        run: &RunKey,
        agent: &AgentRef<'_>,
        model: Option<&str>,
    ) -> Result<Arc<Definition>> {
        match self.resolve_definition(&run.tenant, agent, model).await {
            Err(error @ Error::Rejected(..)) => {
                let stored_definition = self.db.run_transaction(|buffer| {
                    let record = RunRecord::find(buffer, run)?.ok_or_else(|| error.clone())?;
                    self.definitions.load(buffer, &run.tenant, &record.definition_hash)
                });
                Some(stored_definition.await?)
                    .filter(|stored_definition| stored_definition.file.name == agent.name())
                    .ok_or(error)
            }
            result => result,
        }
    }

    /// Waits until the run has ended, and returns it.
    async fn wait_until_ended(&self, key: &RunKey) -> Result<v1::Run> {
        loop {
            let (run, record) = self.db.run_transaction(|buffer| read_run(buffer, key)).await?;
            if record.end.is_some() {
                return Ok(run);
            }
            self.add_awaited_root(key.with_id(record.get_root_id(key).clone()));
            let wait_for_end = async {
                let status = record.pause.as_ref().map(encode);
                self.wait_for_change(key, RunChange::End, status.as_ref()).await;
                Ok(())
            };
            self.run_until_drain(wait_for_end).await?;
        }
    }

    pub(crate) async fn load_run_message(&self, key: &RunKey) -> Result<Option<v1::Run>> {
        Ok(Some(self.db.run_transaction(|buffer| read_run(buffer, key)).await?.0))
    }

    pub async fn get_run(
        &self,
        caller: &Caller,
        request: v1::GetRunRequest,
    ) -> Result<v1::GetRunResponse> {
        Ok(v1::GetRunResponse {
            run: Some(self.load_run_with_waits(&caller.build_run_key(&request.run_id)?).await?),
        })
    }

    pub async fn wait_run(
        &self,
        caller: &Caller,
        request: v1::WaitRunRequest,
    ) -> Result<v1::WaitRunResponse> {
        let key = caller.build_run_key(&request.run_id)?;
        let wait_timeout = if request.wait_ms == 0 {
            Duration::MAX
        } else {
            Duration::from_millis(request.wait_ms)
        };
        let run = match timeout(wait_timeout, self.wait_until_ended(&key)).await {
            Ok(run) => Some(run?),
            Err(_) => self.load_run_message(&key).await?,
        };
        Ok(v1::WaitRunResponse { run })
    }

    pub async fn cancel_run(
        &self,
        caller: &Caller,
        request: v1::CancelRunRequest,
    ) -> Result<v1::CancelRunResponse> {
        let run = caller.build_run_key(&request.run_id)?;
        let reason = input::parse_cancel_reason(&request.reason)?;
        self.try_execute_command(Command::Cancel { run: run.clone(), reason }).await?;
        Ok(v1::CancelRunResponse { run: self.load_run_message(&run).await? })
    }

    pub async fn complete_run(
        &self,
        caller: &Caller,
        request: v1::CompleteRunRequest,
    ) -> Result<v1::CompleteRunResponse> {
        let (run, outcome) =
            (caller.build_run_key(&request.run_id)?, input::parse_outcome(request.outcome)?);
        self.try_execute_command(Command::Complete { run: run.clone(), outcome }).await?;
        Ok(v1::CompleteRunResponse { run: self.load_run_message(&run).await? })
    }

    pub async fn set_timer(
        &self,
        caller: &Caller,
        request: v1::SetTimerRequest,
    ) -> Result<v1::SetTimerResponse> {
        let timer = Payload::TimerSet(TimerSet { kind: request.kind, delay_ms: request.delay_ms });
        let draft = input::build_draft(request.id, String::new(), timer)?;
        self.append_drafts(caller.build_run_key(&request.run_id)?, vec![draft], None).await?;
        Ok(v1::SetTimerResponse {})
    }
}
