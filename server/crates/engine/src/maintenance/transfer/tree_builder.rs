//! Groups the lines of an import file into complete run trees.
//!
//! A full export marks the end of each tree. Any other file has only events, grouped by run, with
//! runs in any order. There a tree is complete once its root and all the children that its logs
//! reference have been read, or else at the end of the file.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    sync::Arc,
};

use runlog_agent::{INLINE_HASH_PREFIX, is_inline};
use runlog_common::{
    error::{Error, Result},
    hash::hash_text,
};
use runlog_kernel::{
    restore::{RunState, SourceLog},
    state::{keys::RunKey, restored::MAX_GENERATIONS},
};
use runlog_proto::v1;

use super::{
    DEFINITION_LINE_TYPE, DefinitionData, RUN_LINE_TYPE, TREE_LINE_TYPE, TreeData, parse_line_data,
};

/// The logs and definitions of one run tree, as read from the file.
#[derive(Default)]
pub struct TreeLogs {
    /// The root first, and every other run after its parent.
    pub logs: Vec<SourceLog>,
    /// By hash.
    pub definitions: BTreeMap<String, Arc<str>>,
}

#[derive(Default)]
pub struct TreeBuilder {
    /// From the `runlog.run` line that precedes the next run's events.
    next_run_header: Option<(RunKey, RunState)>,
    current_log: Option<SourceLog>,
    /// The tree of a full export that is currently being read.
    current_tree: TreeLogs,
    pending_trees: PendingTrees,
    pub complete_trees: Vec<TreeLogs>,
}

impl TreeBuilder {
    pub fn accepts_line(line: &v1::Event) -> bool {
        !line.run_id.is_empty()
            || [RUN_LINE_TYPE, DEFINITION_LINE_TYPE, TREE_LINE_TYPE].contains(&&*line.r#type)
    }

    pub fn add_line(&mut self, line: v1::Event) -> Result<()> {
        let is_current =
            |log: &&mut SourceLog| *log.key.id == line.run_id && *log.key.tenant == line.tenant;
        if let Some(log) = self.current_log.as_mut().filter(is_current).filter(|_| line.seq > 0) {
            return log.push_event(line);
        }
        // Validate this line before finishing the previous run. If it is invalid, it may belong to
        // that run.
        if !line.run_id.is_empty() {
            let mut log = SourceLog::from_first_event(line)?;
            match self.next_run_header.take() {
                Some((run, _)) if run != log.key => return Err(build_missing_events_error(&run)),
                header => log.state = header.map(|(_, state)| state),
            }
            self.finish_run()?;
            if log.state.is_none() || log.run_started.parent.is_none() {
                self.check_no_tree_is_open()?;
            }
            self.current_log = Some(log);
            return Ok(());
        }
        self.finish_run()?;
        if let Some((run, _)) = self.next_run_header.take() {
            return Err(build_missing_events_error(&run));
        }
        match &*line.r#type {
            RUN_LINE_TYPE => {
                let state: RunState = parse_line_data(&line)?;
                if state.fork.as_ref().is_some_and(|fork| fork.generation > MAX_GENERATIONS) {
                    return Err(Error::invalid("fork.generation", "it is over the limit"));
                }
                self.next_run_header = Some((RunKey::new(line.tenant, line.id), state));
            }
            DEFINITION_LINE_TYPE => {
                let DefinitionData { text } = parse_line_data(&line)?;
                if line.id
                    != [
                        if is_inline(&line.id) { INLINE_HASH_PREFIX } else { "" },
                        &hash_text(&text),
                    ]
                    .concat()
                {
                    return Err(Error::invalid("id", "it is not the hash of this definition"));
                }
                self.current_tree.definitions.insert(line.id, text);
            }
            _ => {
                let (TreeData { runs }, log_count) =
                    (parse_line_data(&line)?, self.current_tree.logs.len());
                if runs != log_count || runs == 0 {
                    return Err(Error::Invalid(format!(
                        "the tree {:?} has {log_count} of its {runs} runs",
                        line.id
                    )));
                }
                self.complete_trees.push(mem::take(&mut self.current_tree));
            }
        }
        Ok(())
    }

    fn finish_run(&mut self) -> Result<()> {
        let Some(log) = self.current_log.take() else { return Ok(()) };
        match log.state.as_ref().map(|state| state.next_seq) {
            Some(expected_count) if expected_count != log.next_seq() => {
                let message =
                    format!("{} has {} of its {expected_count} events", log.key, log.next_seq());
                return Err(Error::Invalid(message));
            }
            Some(_) => self.current_tree.logs.push(log),
            None => self.complete_trees.extend(self.pending_trees.add_log(log)?),
        }
        Ok(())
    }

    fn check_no_tree_is_open(&self) -> Result<()> {
        let truncation_error =
            |root: &SourceLog| Error::Invalid(format!("the tree of {} is truncated", root.key));
        self.current_tree.logs.first().map(truncation_error).map_or(Ok(()), Err)
    }

    /// Call at the end of the file.
    pub fn finish(&mut self) -> Result<()> {
        self.finish_run()?;
        self.next_run_header
            .take()
            .map_or(Ok(()), |(run, _)| Err(build_missing_events_error(&run)))?;
        self.check_no_tree_is_open()?;
        self.complete_trees.extend(mem::take(&mut self.pending_trees).into_trees()?);
        Ok(())
    }
}

fn build_missing_events_error(run: &RunKey) -> Error {
    Error::Invalid(format!("the events of {run} do not follow its `{RUN_LINE_TYPE}` line"))
}

/// The runs of incomplete trees, each with the ids of its children that are not complete yet.
#[derive(Default)]
struct PendingTrees(HashMap<RunKey, (SourceLog, BTreeSet<String>)>);

fn get_parent_key(log: &SourceLog) -> Option<RunKey> {
    log.run_started.parent.as_deref().map(|id| log.key.with_id(id))
}

impl PendingTrees {
    fn find_child(&self, parent: &RunKey, id: &str) -> Option<&(SourceLog, BTreeSet<String>)> {
        self.0
            .get(&parent.with_id(id))
            .filter(|(child, _)| get_parent_key(child).as_ref() == Some(parent))
    }

    /// Adds `log`, and returns the tree that it completes, if any.
    fn add_log(&mut self, log: SourceLog) -> Result<Option<TreeLogs>> {
        let is_pending = |id: &&str| {
            self.find_child(&log.key, id)
                .is_none_or(|(_, pending_children)| !pending_children.is_empty())
        };
        let (pending_children, mut run) =
            (log.iter_child_ids().filter(is_pending).map(String::from).collect(), log.key.clone());
        if self.0.insert(run.clone(), (log, pending_children)).is_some() {
            return Err(Error::Invalid(format!("{run} occurs twice")));
        }
        while let Some((log, _)) =
            self.0.get(&run).filter(|(_, pending_children)| pending_children.is_empty())
        {
            let Some(parent) = get_parent_key(log) else { return Ok(self.remove_tree(&run)) };
            if !self
                .0
                .get_mut(&parent)
                .is_some_and(|(_, pending_children)| pending_children.remove(&*run.id))
            {
                break;
            }
            run = parent;
        }
        Ok(None)
    }

    fn remove_tree(&mut self, root: &RunKey) -> Option<TreeLogs> {
        let (mut logs, mut index) = (vec![self.0.remove(root)?.0], 0);
        while let Some(parent) = logs.get(index) {
            let ids =
                parent.iter_child_ids().filter(|id| self.find_child(&parent.key, id).is_some());
            let children: Vec<_> = ids.map(|id| parent.key.with_id(id)).collect();
            logs.extend(
                children.iter().filter_map(|child| self.0.remove(child)).map(|(log, _)| log),
            );
            index += 1;
        }
        Some(TreeLogs { logs, ..TreeLogs::default() })
    }

    /// A run whose parent is not in the file is a root.
    fn into_trees(mut self) -> Result<Vec<TreeLogs>> {
        let is_root = |log: &SourceLog| {
            get_parent_key(log).is_none_or(|parent| !self.0.contains_key(&parent))
        };
        let roots = self.0.values().filter(|(log, _)| is_root(log)).map(|(log, _)| log.key.clone());
        let roots: BTreeSet<_> = roots.collect();
        let trees = roots.iter().filter_map(|root| self.remove_tree(root)).collect();
        match self.0.keys().min() {
            Some(run) => {
                Err(Error::Invalid(format!("the log of the parent of {run} does not start it")))
            }
            None => Ok(trees),
        }
    }
}
