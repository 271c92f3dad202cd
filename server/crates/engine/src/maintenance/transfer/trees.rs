//! Stores a batch of imported trees as runs, and resumes them if the request asks for it.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use quick_cache::sync::Cache;
use runlog_agent::{Definition, NO_DEFINITION, UNKNOWN_DEFINITION, is_inline, is_stored};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_kernel::{
    Command, Reply,
    restore::SourceLog,
    state::{
        keys::{self, RunKey},
        run_record::RunRecord,
    },
};
use runlog_proto::{
    catalog::{Payload, ToolsHeld},
    v1,
};

use super::{snapshot::read_open_subtree, tree_builder::TreeLogs};
use crate::{
    Engine,
    db::run_cpu_bound,
    definitions::resolver::AgentRef,
    maintenance::run_loader::{LoadResult, RunTree},
};

const DEFINITION_CACHE_SIZE: usize = 32;
const MAX_PROBLEM_BYTES: usize = 1 << 10;

pub struct TreeImporter {
    engine: Arc<Engine>,
    should_resume: bool,
    /// The hold that each resumed tree records first.
    held_tools: Option<ToolsHeld>,
    /// Recently used definitions from the file or the store, by tenant and hash.
    definitions: Cache<(Arc<str>, String), Arc<Definition>>,
}

/// The result of resuming a tree's paused open runs.
#[derive(Default)]
struct ResumeResult {
    open_count: u64,
    resumed_count: u64,
    error: Option<Error>,
}

/// Adds `error` to `progress` as a problem of the tree at `root`. Returns it instead if it is a
/// server failure.
fn record_problem(
    progress: &mut v1::ImportRunsResponse,
    root: &RunKey,
    error: Error,
) -> Result<()> {
    if let Error::Unavailable(_) | Error::Overloaded = error {
        return Err(error);
    }
    let description = names::truncate_text(&error.to_string(), MAX_PROBLEM_BYTES);
    progress.problems.push(v1::Problem {
        tenant: root.tenant.to_string(),
        run_id: root.id.to_string(),
        description,
    });
    Ok(())
}

impl TreeImporter {
    pub fn new(engine: Arc<Engine>, request: &v1::ImportRunsRequest) -> Self {
        let reason =
            "this run was restored from a backup, and its source may have made the call since";
        let held_tools =
            (!request.source_stopped).then(|| ToolsHeld { tools: None, reason: reason.into() });
        Self {
            engine,
            should_resume: request.resume,
            held_tools,
            definitions: Cache::new(DEFINITION_CACHE_SIZE),
        }
    }

    /// Stores `batch`, and adds the results to `progress`.
    pub async fn store_batch(
        &self,
        batch: Vec<TreeLogs>,
        mut progress: v1::ImportRunsResponse,
    ) -> Result<v1::ImportRunsResponse> {
        let mut trees = Vec::new();
        for logs in batch {
            let root = logs.logs[0].key.clone();
            match self.build_tree(logs).await {
                Ok(tree) => trees.push(tree),
                Err(error) => record_problem(&mut progress, &root, error)?,
            }
            tokio::task::consume_budget().await;
        }
        let mut paused_trees = Vec::new();
        for (tree, load_result) in
            trees.iter().zip(self.engine.store_trees(&trees, &|_| Ok(())).await?)
        {
            match load_result {
                Ok(LoadResult::Stored) => progress.runs += tree.runs.len() as u64,
                Ok(LoadResult::AlreadyPresent) => progress.present_runs += tree.runs.len() as u64,
                Err(error) => {
                    record_problem(&mut progress, tree.root(), error)?;
                    continue;
                }
            }
            paused_trees.extend(tree.runs.iter().any(|run| run.record.is_restored).then_some(tree));
        }
        let resume_result = join_all(paused_trees.iter().map(|tree| self.resume_tree(tree))).await;
        for (tree, resume_result) in paused_trees.iter().zip(resume_result) {
            let ResumeResult { open_count, resumed_count, error: resume_error } = resume_result?;
            progress.paused_runs += open_count.saturating_sub(resumed_count);
            progress.resumed_runs += resumed_count;
            resume_error
                .map_or(Ok(()), |error| record_problem(&mut progress, tree.root(), error))?;
        }
        Ok(progress)
    }

    /// Resumes the paused runs of the stored tree, which may have more runs than the file's.
    async fn resume_tree(&self, tree: &RunTree) -> Result<ResumeResult> {
        let transaction = self.engine.db.run_transaction(|buffer| {
            let subtree_records = read_open_subtree(buffer, tree.root(), None)?.into_iter();
            let mut records: BTreeMap<_, _> =
                subtree_records.map(|(id, (record, _))| (id, record)).collect();
            for run in tree.runs.iter().filter(|run| run.record.is_restored) {
                records.extend(
                    RunRecord::find(buffer, &run.key)?.map(|record| (run.key.id.clone(), record)),
                );
            }
            Ok(records)
        });
        let (mut result, mut runs_by_depth) =
            (ResumeResult::default(), BTreeMap::<_, Vec<_>>::new());
        for (id, record) in transaction.await?.into_iter().filter(|(_, record)| record.is_restored)
        {
            result.open_count += u64::from(record.end.is_none());
            runs_by_depth.entry(record.ancestors.len()).or_default().push(tree.root().with_id(id));
        }
        // Resume parents first, so that they can receive their children's completions.
        for runs in runs_by_depth.into_values().filter(|_| self.should_resume) {
            let commands = runs.into_iter().map(|run| {
                self.engine.execute_command(Command::ResumeRestored {
                    run,
                    held_tools: self.held_tools.clone(),
                })
            });
            for reply in join_all(commands).await {
                result.resumed_count += u64::from(matches!(reply, Ok(Reply::Resumed)));
                result.error = result.error.or(reply.err());
            }
            if result.error.is_some() {
                break;
            }
        }
        Ok(result)
    }

    async fn build_tree(&self, TreeLogs { logs, definitions: texts }: TreeLogs) -> Result<RunTree> {
        let tenant = logs[0].key.tenant.clone();
        let mut file_definitions = BTreeMap::new();
        for (hash, text) in &texts {
            let parse = || Definition::from_stored(hash, text).map(Arc::new);
            let key = (tenant.clone(), hash.clone());
            let cached_definition = self
                .definitions
                .get(&key)
                .filter(|cached_definition| cached_definition.hash == *hash);
            let definition =
                cached_definition.map_or_else(parse, Ok).map_err(|error| match error {
                    Error::Corrupt(cause) => Error::Invalid(cause),
                    other => other,
                })?;
            if let Some(child_hash) = definition
                .resolved
                .agents
                .values()
                .find(|child_hash| !texts.contains_key(*child_hash))
            {
                return Err(Error::Invalid(format!("the file lacks the definition {child_hash}")));
            }
            self.definitions.insert(key, definition.clone());
            file_definitions.insert(hash, definition);
        }
        let (mut logs_with_definitions, mut total_bytes) = (Vec::new(), 0);
        for log in logs {
            let definition = match file_definitions.get(&log.run_started.definition) {
                _ if log.is_erased() => {
                    self.load_definition_or_placeholder(&tenant, NO_DEFINITION).await?
                }
                Some(definition) => definition.clone(),
                None => self.find_definition(&log).await?,
            };
            total_bytes += log.byte_count();
            logs_with_definitions.push((log, definition));
        }
        let texts = texts.into_iter().collect();
        run_cpu_bound(total_bytes, || {
            RunTree::new(self.engine.restore_tree(logs_with_definitions)?, texts)
        })
    }

    /// Loads the stored definition with `hash`, or the placeholder for an unknown definition.
    async fn load_definition_or_placeholder(
        &self,
        tenant: &str,
        hash: &str,
    ) -> Result<Arc<Definition>> {
        let transaction = self.engine.db.run_transaction(|buffer| {
            let is_missing =
                is_stored(hash) && buffer.get(&keys::definition_key(tenant, hash)).is_none();
            self.engine.definitions.load(
                buffer,
                tenant,
                if is_missing { UNKNOWN_DEFINITION } else { hash },
            )
        });
        transaction.await
    }

    /// Finds the definition of a run that was exported without one. A local agent may resolve to
    /// the same hash.
    async fn find_definition(&self, log: &SourceLog) -> Result<Arc<Definition>> {
        let (tenant, start_event) = (&log.key.tenant, &log.run_started);
        let hash = if start_event.definition.is_empty() {
            UNKNOWN_DEFINITION
        } else {
            &start_event.definition
        };
        let key = (tenant.clone(), hash.to_owned());
        // An ended run does not need its definition, so skip the read.
        if let Some(cached_definition) = self
            .definitions
            .get(&key)
            .filter(|cached_definition| !log.is_open() && !is_stored(&cached_definition.hash))
        {
            return Ok(cached_definition);
        }
        let stored_definition = self.load_definition_or_placeholder(tenant, hash).await?;
        self.definitions.insert(key, stored_definition.clone());
        if is_stored(&stored_definition.hash) || !self.should_resume || !log.is_open() {
            return Ok(stored_definition);
        }
        let engine = &self.engine;
        let Ok(agent_file) = engine
            .db
            .run_transaction(|buffer| engine.load_agent(buffer, tenant, &start_event.agent))
            .await
        else {
            return Ok(stored_definition);
        };
        let agent = if is_inline(hash) {
            AgentRef::Inline(agent_file)
        } else {
            AgentRef::Name(&start_event.agent)
        };
        let requested_model = log.iter_payloads().find_map(|payload| match payload {
            Payload::LlmRequested(llm_request) => llm_request.request.model.as_deref(),
            _ => None,
        });
        for model in [None, requested_model] {
            match engine.resolve_definition(tenant, &agent, model).await {
                Ok(definition) if definition.hash == hash => return Ok(definition),
                Err(error @ Error::Unavailable(_)) => return Err(error),
                _ => {}
            }
        }
        Ok(stored_definition)
    }
}
