//! Copies salvaged data into an intact store, by exporting and importing each run tree. The import
//! validates each log, rebuilds every index, and leaves open runs paused.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
};
use runlog_kernel::state::{
    keys::{self, RunKey},
    run_record::RunRecord,
};
use runlog_proto::{DEFAULT_TENANT, v1};
use serde::Serialize;

use crate::{Caller, Engine};

/// Each of these trees is held in memory while it is imported.
const CONCURRENT_TREE_COUNT: usize = 8;

#[derive(Default, Serialize)]
pub struct SavedCounts {
    pub runs: u64,
    pub paused_runs: u64,
    pub agents: u64,
    pub groups: u64,
    pub memories: u64,
}

/// A run that was not saved completely or, if `run_id` is empty, other data of the tenant.
#[derive(Serialize)]
pub struct Loss {
    pub tenant: String,
    pub run_id: String,
    /// 0 if the run was not saved.
    pub saved_events: u64,
    pub cause: String,
}

pub struct Repair {
    target: Arc<Engine>,
    counts: SavedCounts,
    resource_losses: Vec<Loss>,
    /// The first problem of each run that has one.
    problems: BTreeMap<RunKey, String>,
}

/// Separates an error in the data from a failure of either store, which ends the repair.
fn separate_failure<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error @ (Error::Unavailable(_) | Error::Overloaded)) => Err(error),
        result => Ok(result),
    }
}

impl SavedCounts {
    fn add_response(&mut self, response: &v1::ImportRunsResponse) {
        self.runs += response.runs;
        self.paused_runs += response.paused_runs;
        self.agents += response.agents;
        self.groups += response.groups;
        self.memories += response.memories;
    }
}

impl Engine {
    /// Imports `text`, and treats a problem with one of its trees as an error.
    async fn import_text(self: &Arc<Self>, text: String) -> Result<Vec<v1::ImportRunsResponse>> {
        let request =
            v1::ImportRunsRequest { chunk: text.into(), last: true, ..Default::default() };
        let responses: Vec<_> =
            self.import_runs(request, stream::empty().boxed())?.try_collect().await?;
        match responses.iter().flat_map(|response| &response.problems).next() {
            Some(problem) => Err(Error::Invalid(problem.description.clone())),
            None => Ok(responses),
        }
    }

    /// Copies the tree of `run` to `target`, if `run` is a root.
    async fn copy_tree(
        self: &Arc<Self>,
        run: &RunKey,
        target: &Arc<Self>,
    ) -> Result<Vec<v1::ImportRunsResponse>> {
        let record = self.db.run_transaction(|buffer| RunRecord::find(buffer, run)).await?;
        if !record
            .is_some_and(|record| record.ancestors.is_empty() && record.import_token.is_none())
        {
            return Ok(Vec::new());
        }
        let request =
            v1::ExportRunsRequest { run_ids: vec![run.id.to_string()], ..Default::default() };
        let responses = self.export_runs(&Caller::new(&run.tenant)?, request).await?;
        target.import_text(responses.map_ok(|response| response.text).try_collect().await?).await
    }
}

impl Repair {
    pub fn new(target: Arc<Engine>) -> Self {
        let (counts, resource_losses, problems) = Default::default();
        Self { target, counts, resource_losses, problems }
    }

    /// Copies all of `source` that can be exported. Returns the roots of the other trees.
    pub async fn copy_all(&mut self, source: &Arc<Engine>) -> Result<Vec<RunKey>> {
        let operator = Caller::new(DEFAULT_TENANT)?;
        for caller in source.list_tenant_callers(&operator).await? {
            self.copy_tenant_resources(source, &caller).await?;
        }
        let (mut remaining_range, mut failed_roots) =
            (KeyRange::from_prefix(&keys::runs_prefix()), Vec::new());
        while remaining_range.begin < remaining_range.end {
            let runs = source.find_runs(&mut remaining_range).await?;
            failed_roots.extend(self.copy_trees(source, runs).await?);
        }
        // This also finds the runs that only an index or another run still refers to.
        let mut responses = source.verify(&operator, v1::VerifyRequest::default()).await?;
        while let Some(response) = responses.try_next().await? {
            for v1::Problem { tenant, run_id, description } in response.problems {
                self.problems.entry(RunKey::new(tenant, run_id)).or_insert(description);
            }
        }
        Ok(failed_roots)
    }

    /// Copies the trees whose roots are among `runs`. Returns the roots that failed.
    pub async fn copy_trees(
        &mut self,
        source: &Arc<Engine>,
        runs: Vec<RunKey>,
    ) -> Result<Vec<RunKey>> {
        let (target, mut failed_roots) = (&self.target, Vec::new());
        let copy_tree = |run: RunKey| async move { (source.copy_tree(&run, target).await, run) };
        let mut copies = stream::iter(runs).map(copy_tree).buffered(CONCURRENT_TREE_COUNT);
        while let Some((result, root)) = copies.next().await {
            match separate_failure(result)? {
                Ok(responses) => {
                    responses.iter().for_each(|response| self.counts.add_response(response))
                }
                Err(error) => {
                    self.problems.entry(root.clone()).or_insert_with(|| error.to_string());
                    failed_roots.push(root);
                }
            }
        }
        Ok(failed_roots)
    }

    async fn copy_tenant_resources(&mut self, source: &Arc<Engine>, caller: &Caller) -> Result<()> {
        // The stream continues after an agent that cannot be read.
        let mut texts = source.export_tenant_resources(caller, false);
        while let Some(text) = texts.next().await {
            let result = match text {
                Ok(text) if text.is_empty() => continue,
                Ok(text) => self.target.import_text(text).await,
                Err(error) => Err(error),
            };
            match separate_failure(result)? {
                Ok(responses) => {
                    responses.iter().for_each(|response| self.counts.add_response(response))
                }
                Err(error) => self.resource_losses.push(Loss {
                    tenant: caller.tenant.to_string(),
                    run_id: String::new(),
                    saved_events: 0,
                    cause: error.to_string(),
                }),
            }
        }
        Ok(())
    }

    pub async fn finish(self) -> Result<(SavedCounts, Vec<Loss>)> {
        let mut losses = self.resource_losses;
        for (run, cause) in self.problems {
            let record =
                self.target.db.run_transaction(|buffer| RunRecord::find(buffer, &run)).await?;
            let (tenant, run_id) = (run.tenant.to_string(), run.id.to_string());
            let saved_events = record.map_or(0, |record| record.next_seq);
            losses.push(Loss { tenant, run_id, saved_events, cause });
        }
        Ok((self.counts, losses))
    }
}
