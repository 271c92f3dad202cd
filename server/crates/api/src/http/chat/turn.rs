//! Follows the logs of a turn and its descendants, and keeps the turn's message up to date.

use std::collections::HashMap;

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{BoxStream, SelectAll},
};
use runlog_config::Scope;
use runlog_proto::{
    Json,
    catalog::{Outcome, OutcomeKind, Payload},
    session::answer_text,
    v1,
};
use tonic::{Code, Status};

use super::{
    log_reader,
    parts::{MessageMetadata, Part, Parts},
    request::UserResponses,
    retry::call_with_retry,
    run_fold::{CallPhase, RunFold},
};
use crate::http::{Client, Rpc, error::ignore_not_pending};

/// Later descendants are not shown, so that a large map does not open a stream for each item.
const MAX_RUNS: usize = 200;
const ROOT_INDEX: usize = 0;
const EVENT_TYPES: &[&str] = &[
    "aaa.run.started",
    "aaa.run.completed",
    "aaa.child.started",
    "aaa.child.completed",
    "aaa.llm.delta",
    "runlog.llm.reasoning_delta",
    "runlog.llm.attempt_failed",
    "aaa.llm.completed",
    "aaa.llm.failed",
    "aaa.tool.requested",
    "aaa.tool.started",
    "aaa.tool.completed",
    "aaa.tool.failed",
    "aaa.approval.requested",
    "aaa.approval.granted",
    "aaa.approval.denied",
    "runlog.question.asked",
    "runlog.question.answered",
];

pub struct Turn {
    client: Client,
    pub parts: Parts,
    /// Set once the turn has ended.
    pub metadata: Option<MessageMetadata>,
    /// The turn's run, and then its descendants in the order in which they were found.
    runs: Vec<RunCursor>,
    run_indexes: HashMap<String, usize>,
    /// The responses of `WatchRun`, each with the index of its run.
    updates: SelectAll<BoxStream<'static, Result<(usize, v1::WatchRunResponse), Status>>>,
    /// The runs before this index have a stream in `updates`, or need none.
    watched_run_count: usize,
}

struct RunCursor {
    fold: RunFold,
    next_seq: u64,
    has_ended: bool,
}

impl Turn {
    /// Reads the logs as far as they are written.
    pub async fn load(client: Client, run_id: String) -> Result<Self, Status> {
        let mut turn = Self {
            client,
            parts: Parts::default(),
            metadata: None,
            runs: Vec::new(),
            run_indexes: HashMap::new(),
            updates: SelectAll::new(),
            watched_run_count: 0,
        };
        turn.add_run(run_id, true);
        turn.read_open_runs().await?;
        Ok(turn)
    }

    /// Returns `None` if the turn has been erased.
    pub async fn find(client: Client, run_id: String) -> Result<Option<Self>, Status> {
        match Self::load(client, run_id).await {
            Err(status) if status.code() == Code::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn get_run_id(&self) -> &str {
        &self.runs[ROOT_INDEX].fold.run_id
    }

    /// Whether a call waits for this user, and no visible work is in progress. `useChat` posts a
    /// response only after the stream has ended.
    pub fn is_waiting_for_user(&self) -> bool {
        let can_approve = self.client.caller().has_scope(Scope::Approve);
        let mut is_waiting = false;
        for call in self.runs.iter().flat_map(|run| run.fold.list_open_calls()) {
            match call.phase {
                CallPhase::Running => return false,
                CallPhase::AwaitingAnswer => is_waiting = true,
                CallPhase::AwaitingApproval { .. } => is_waiting |= can_approve,
                CallPhase::Requested => {}
            }
        }
        is_waiting && !self.runs.iter().any(|run| run.fold.is_streaming())
    }

    /// Submits the responses that belong to pending calls. If someone else responds first, the
    /// message shows that response.
    pub async fn submit_responses(&mut self, mut responses: UserResponses) -> Result<(), Status> {
        let (mut decisions, mut answers) = (Vec::new(), Vec::new());
        for RunCursor { fold, .. } in &self.runs {
            for call in fold.list_open_calls() {
                let (run_id, call_id) = (fold.run_id.clone(), call.request.call_id.clone());
                if let CallPhase::AwaitingApproval { approval_id } = &call.phase
                    && let Some(decision) = responses.decisions.remove(approval_id)
                {
                    decisions.push(v1::ResolveApprovalRequest {
                        run_id,
                        call_id,
                        granted: decision.is_approved,
                        reason: decision.reason,
                        ..Default::default()
                    });
                } else if call.phase == CallPhase::AwaitingAnswer
                    && let Some(output) = responses.outputs.remove(&call.tool_call_id)
                {
                    let text = serde_json::from_str::<String>(output.get());
                    let text = text.unwrap_or_else(|_| output.get().into());
                    answers.push(v1::AnswerQuestionRequest { run_id, call_id, text });
                }
            }
        }
        for request in decisions {
            ignore_not_pending(
                call_with_retry(&self.client, Rpc::resolve_approval, request).await,
            )?;
        }
        for request in answers {
            ignore_not_pending(call_with_retry(&self.client, Rpc::answer_question, request).await)?;
        }
        self.read_open_runs().await
    }

    /// Waits for the next response of any open run, and applies it.
    pub async fn apply_next_update(&mut self) -> Result<(), Status> {
        while let Some(run) = self.runs.get(self.watched_run_count) {
            let index = self.watched_run_count;
            self.watched_run_count += 1;
            if !run.has_ended {
                let request = v1::WatchRunRequest {
                    run_id: run.fold.run_id.clone(),
                    from_seq: run.next_seq,
                    previews: run.fold.has_visible_text,
                };
                let responses = call_with_retry(&self.client, Rpc::watch_run, request).await?;
                self.updates.push(responses.map_ok(move |response| (index, response)).boxed());
            }
        }
        let Some((index, response)) = self.updates.try_next().await? else {
            return Err(Status::unavailable("WatchRun ended before the turn's outcome"));
        };
        self.apply_events(index, response.events).await?;
        let run = &mut self.runs[index];
        if !run.has_ended {
            for preview in response.previews {
                run.fold.apply_preview(&mut self.parts, preview);
            }
        }
        Ok(())
    }

    fn add_run(&mut self, run_id: String, has_visible_text: bool) {
        if self.runs.len() < MAX_RUNS {
            self.run_indexes.insert(run_id.clone(), self.runs.len());
            let fold = RunFold::new(run_id, has_visible_text);
            self.runs.push(RunCursor { fold, next_seq: 0, has_ended: false });
        }
    }

    async fn read_open_runs(&mut self) -> Result<(), Status> {
        let mut index = 0;
        // Reading a run can add its children.
        while index < self.runs.len() {
            self.read_run(index).await?;
            index += 1;
        }
        Ok(())
    }

    /// Reads a run's log as far as it is written. It is boxed because it recurses into children.
    fn read_run(&mut self, index: usize) -> BoxFuture<'_, Result<(), Status>> {
        async move {
            while !self.runs[index].has_ended {
                let (run_id, from_seq) =
                    (self.runs[index].fold.run_id.clone(), self.runs[index].next_seq);
                let page = log_reader::read_page(&self.client, &run_id, from_seq, EVENT_TYPES);
                let page = match page.await {
                    Err(status) if status.code() == Code::NotFound && index != ROOT_INDEX => {
                        self.close_run(index);
                        break;
                    }
                    page => page?,
                };
                self.apply_events(index, page.events).await?;
                self.runs[index].next_seq = page.next_seq;
                if !page.more {
                    break;
                }
            }
            Ok(())
        }
        .boxed()
    }

    async fn apply_events(&mut self, index: usize, events: Vec<v1::Event>) -> Result<(), Status> {
        for mut event in events {
            // `read_run` has finished the run ahead of its stream.
            if self.runs[index].has_ended {
                break;
            }
            self.runs[index].next_seq = event.seq + 1;
            if !EVENT_TYPES.contains(&event.r#type.as_str()) {
                continue;
            }
            log_reader::resolve_claim(&self.client, &mut event).await?;
            // A scrubbed event lacks fields.
            let Ok(payload) = event.payload() else { continue };
            match payload {
                Payload::ChildStarted(child) => {
                    let has_visible_text = self.runs[index].fold.has_visible_children();
                    self.add_run(child.child_run_id, has_visible_text);
                }
                // The child's parts precede whatever its parent does next.
                Payload::ChildCompleted(child) => {
                    if let Some(child_index) = self.run_indexes.get(&child.child_run_id).copied() {
                        self.read_run(child_index).await?;
                    }
                }
                Payload::RunCompleted(outcome) => {
                    self.close_run(index);
                    if index == ROOT_INDEX {
                        self.finish_turn(outcome).await?;
                    }
                }
                payload => self.runs[index].fold.apply_event(&mut self.parts, &event, payload),
            }
        }
        Ok(())
    }

    fn close_run(&mut self, index: usize) {
        self.runs[index].has_ended = true;
        self.runs[index].fold.close_parts(&mut self.parts);
    }

    async fn finish_turn(&mut self, outcome: Outcome) -> Result<(), Status> {
        // The turn's end cancels its open descendants, perhaps in later commits.
        self.read_open_runs().await?;
        (0..self.runs.len()).for_each(|index| self.close_run(index));
        if outcome.kind == OutcomeKind::Success && outcome.value != Json::null() {
            let answer = answer_text(&outcome.value);
            let last_text = self.parts.find_last_text().unwrap_or_default();
            if ![last_text.trim(), ""].contains(&answer.trim()) {
                self.parts.push(Part::from_text(answer));
            }
        }
        self.metadata = Some(MessageMetadata::from(&outcome));
        Ok(())
    }
}
