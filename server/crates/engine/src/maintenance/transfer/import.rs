//! Parses an import file as it arrives, and passes its trees on in batches that are stored
//! concurrently.

use std::{mem, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{DEFAULT_TENANT, v1};

use super::{
    AGENT_LINE_TYPE, BEGIN_LINE_TYPE, END_LINE_TYPE, GROUP_LINE_TYPE, MEMORY_LINE_TYPE,
    SCHEDULE_LINE_TYPE, USAGE_LINE_TYPE, parse_line_data, spawn_detached,
    tree_builder::TreeBuilder, trees::TreeImporter,
};
use crate::{
    Engine, ResponseStream,
    db::run_cpu_bound,
    maintenance::cloud_event::{Line, LineReader, build_line_error},
    memory::backup::{self, ExportedMemory},
};

const BATCH_CONCURRENCY: usize = 4;
/// Measured in input bytes. Events are stored compressed, so a batch is about one transaction.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_BATCH_TREES: usize = 256;

/// The sequential part of an import.
struct ImportParser {
    engine: Arc<Engine>,
    only_tenant: String,
    requests: ResponseStream<v1::ImportRunsRequest>,
    /// The current request, and the read offset in its chunk.
    current_request: (v1::ImportRunsRequest, usize),
    reader: LineReader,
    tree_builder: TreeBuilder,
    memories: Vec<(String, ExportedMemory)>,
    progress: v1::ImportRunsResponse,
    has_lines: bool,
    /// How many exports have a begin line but no end line yet. Files may have been concatenated.
    open_export_count: i64,
    is_finished: bool,
}

impl Engine {
    pub fn import_runs(
        self: &Arc<Self>,
        first_request: v1::ImportRunsRequest,
        requests: ResponseStream<v1::ImportRunsRequest>,
    ) -> Result<ResponseStream<v1::ImportRunsResponse>> {
        let tenant = names::to_non_empty(&first_request.only_tenant).unwrap_or(DEFAULT_TENANT);
        names::check_name("only_tenant", tenant)?;
        if first_request.source_stopped && !first_request.resume {
            return Err(Error::invalid("source_stopped", "it applies only with `resume`"));
        }
        let importer = Arc::new(TreeImporter::new(self.clone(), &first_request));
        let parser = ImportParser {
            engine: self.clone(),
            only_tenant: first_request.only_tenant.clone(),
            reader: LineReader::new(tenant),
            requests,
            current_request: (first_request, 0),
            tree_builder: TreeBuilder::default(),
            memories: Vec::new(),
            progress: Default::default(),
            has_lines: false,
            open_export_count: 0,
            is_finished: false,
        };
        // Trees that were complete before an error are stored before the error is reported.
        let batches = stream::unfold(parser, |mut parser| async move {
            if parser.is_finished && parser.tree_builder.complete_trees.is_empty() {
                return None;
            }
            let error = parser.read_batch().await.err();
            parser.is_finished |= error.is_some();
            let tree_count = if error.is_some() { usize::MAX } else { MAX_BATCH_TREES };
            let complete_trees = &mut parser.tree_builder.complete_trees;
            let trees = complete_trees.split_off(complete_trees.len().saturating_sub(tree_count));
            let batch = Ok((trees, mem::take(&mut parser.progress)));
            Some((stream::iter([batch].into_iter().chain(error.map(Err))), parser))
        });
        let results = batches.flatten().map(move |batch| {
            let importer = importer.clone();
            spawn_detached(async move {
                let (trees, progress) = batch?;
                importer.store_batch(trees, progress).await
            })
        });
        Ok(results.buffered(BATCH_CONCURRENCY).boxed())
    }
}

impl ImportParser {
    async fn read_batch(&mut self) -> Result<()> {
        let mut batch_bytes = 0;
        let result = async {
            while !self.is_finished
                && batch_bytes < MAX_BATCH_BYTES
                && self.tree_builder.complete_trees.len() < MAX_BATCH_TREES
            {
                batch_bytes += self.read_line().await?;
            }
            Ok(())
        };
        let result = result.await;
        self.progress.memories +=
            backup::restore_memories(&self.engine.db, &mem::take(&mut self.memories)).await?;
        result
    }

    /// Processes one line, or the part of it that has arrived. Returns the number of bytes
    /// consumed.
    async fn read_line(&mut self) -> Result<usize> {
        let (request, offset) = &mut self.current_request;
        let mut remaining_input = &request.chunk[*offset..];
        let length = remaining_input.len();
        if length == 0 && !request.last {
            let next_request = self.engine.run_until_drain(self.requests.try_next()).await?;
            let truncation_error =
                || Error::Unavailable("the stream ended before the file did".into());
            self.current_request = (next_request.ok_or_else(truncation_error)?, 0);
            return Ok(0);
        }
        let line = run_cpu_bound(self.reader.buffered_bytes(), || {
            self.reader.read_line(&mut remaining_input)
        })?;
        let consumed_bytes = length - remaining_input.len();
        *offset += consumed_bytes;
        if let Some(Line { number, event }) = line {
            self.process_line(event).await.map_err(|error| match error {
                Error::Invalid(cause) | Error::Rejected(_, cause) => {
                    build_line_error(number, cause)
                }
                other => other,
            })?;
        }
        if length == 0 {
            self.is_finished = true;
            self.finish().map_err(|error| Error::invalid("at the end of the file", error))?;
        }
        Ok(consumed_bytes)
    }

    fn finish(&mut self) -> Result<()> {
        self.tree_builder.finish()?;
        match (self.has_lines, self.open_export_count) {
            (false, _) => Err(Error::Invalid("it is empty".into())),
            (_, 1..) => {
                Err(Error::Invalid(format!("the export is truncated: it lacks `{END_LINE_TYPE}`")))
            }
            _ => Ok(()),
        }
    }

    async fn process_line(&mut self, line: v1::Event) -> Result<()> {
        names::check_name("tenant", &line.tenant)?;
        self.has_lines = true;
        match &*line.r#type {
            BEGIN_LINE_TYPE if line.run_id.is_empty() => self.open_export_count += 1,
            END_LINE_TYPE if line.run_id.is_empty() => self.open_export_count -= 1,
            _ if !self.only_tenant.is_empty() && line.tenant != self.only_tenant => {
                self.progress.skipped_lines += 1
            }
            _ if TreeBuilder::accepts_line(&line) => {
                run_cpu_bound(line.data.len(), || self.tree_builder.add_line(line))?
            }
            AGENT_LINE_TYPE => {
                self.progress.agents += u64::from(self.engine.import_agent(&line).await?)
            }
            GROUP_LINE_TYPE => {
                self.progress.groups += u64::from(self.engine.import_group(&line).await?)
            }
            SCHEDULE_LINE_TYPE => {
                self.progress.schedules += u64::from(self.engine.import_schedule(&line).await?)
            }
            USAGE_LINE_TYPE => self.engine.import_usage(&line).await?,
            MEMORY_LINE_TYPE => {
                let memory: ExportedMemory = parse_line_data(&line)?;
                memory.validate()?;
                self.memories.push((line.tenant, memory));
            }
            _ => self.progress.skipped_lines += 1,
        }
        Ok(())
    }
}
