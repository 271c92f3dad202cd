//! The commands that a client sends.

use std::sync::Arc;

use runlog_agent::{AgentFile, Definition};
use runlog_common::kv::Key;
use runlog_config::yaml;
use runlog_proto::{
    catalog::{ApprovalDecision, Budget, Payload, QuestionAnswered},
    session::{HistorySize, OnBusy},
};
use serde_json::{Value, from_value, json};

use super::{Harness, Output, ROOT_ID, build_run_key};
use crate::{
    Command, EventDraft, Resolution, StartCommand, TurnPlan,
    state::{ReadSet, index::ScheduledJob, keys},
};

impl Harness {
    /// Resolves the agent file `agent_yaml`. Its default name is `agent`.
    fn resolve_definition(&mut self, agent_yaml: &str) -> Arc<Definition> {
        let fields = yaml::parse(agent_yaml).expect("the agent file is a YAML map");
        let file = AgentFile::parse_nested(&fields, "agent").expect("the agent file is valid");
        let definition = self.store.transact(|buffer| self.host.resolve_agent(buffer, &file));
        definition.expect("the agent can be resolved")
    }

    pub fn build_start(&mut self, agent_yaml: &str) -> StartCommand {
        StartCommand {
            labels: Default::default(),
            claim_key: None,
            read_set: ReadSet::default(),
            run: build_run_key(ROOT_ID),
            definition: self.resolve_definition(agent_yaml),
            input: json!({"task": "the task"}).into(),
            budget: Budget::default(),
            user: String::new(),
            meta: String::new(),
            parent: None,
            tag: None,
            is_session: false,
            model: None,
            inline_file: None,
            priority: None,
            trace: None,
        }
    }

    pub fn start_run(&mut self, agent_yaml: &str) -> Output {
        let start = self.build_start(agent_yaml);
        self.apply(Command::Start(start.into()))
    }

    /// Starts a tool loop whose first model reply calls each of `tools`.
    pub fn start_tool_calls(&mut self, tools: &[&str]) -> Output {
        self.start_run("tools: [pay, read, gated]").assert_ok();
        self.reply_with_calls(tools)
    }

    pub fn start_session(&mut self, budget: Budget) -> Output {
        self.start_session_of("{}", budget)
    }

    pub fn start_session_of(&mut self, agent_yaml: &str, budget: Budget) -> Output {
        let input = json!({"inner": "tool_loop"}).into();
        let start =
            StartCommand { is_session: true, input, budget, ..self.build_start(agent_yaml) };
        self.apply(Command::Start(start.into()))
    }

    fn plan_turn(&mut self, agent_yaml: &str) -> Option<Box<TurnPlan>> {
        Some(Box::new(TurnPlan {
            next_seq: self.get_root().record.next_seq,
            definition: self.resolve_definition(agent_yaml),
            history: HistorySize::default(),
            unchecked_seqs: Vec::new(),
            unknown_outcome_tools: Vec::new(),
            failure: None,
        }))
    }

    /// Sends `text` to the session. Its turn runs the agent `agent_yaml`.
    pub fn send_message(&mut self, agent_yaml: &str, nonce: &str, text: &str) -> Output {
        self.send_message_with(agent_yaml, nonce, text, None)
    }

    pub fn send_message_with(
        &mut self,
        agent_yaml: &str,
        nonce: &str,
        text: &str,
        on_busy: Option<OnBusy>,
    ) -> Output {
        let message = from_value(json!({"turn": 0, "text": text, "nonce": nonce})).unwrap();
        let (run, plan) = (build_run_key(ROOT_ID), self.plan_turn(agent_yaml));
        self.apply(Command::SendMessage { run, message, on_busy, by: None, trace: None, plan })
    }

    /// Executes the scheduled job that starts a turn, which must exist.
    #[track_caller]
    pub fn start_queued_turn(&mut self, agent_yaml: &str) -> Output {
        let job_key = self.find_queued_turn_job().expect("a turn is scheduled");
        let (run, plan) = (build_run_key(ROOT_ID), self.plan_turn(agent_yaml));
        self.apply(Command::StartQueuedTurn { run, job_key, plan })
    }

    pub fn find_queued_turn_job(&self) -> Option<Key> {
        let job = ScheduledJob::StartQueuedTurn(build_run_key(ROOT_ID));
        let rows = self.store.scan(&keys::timer_index_range(), usize::MAX);
        rows.into_iter().map(|(key, _)| key).find(|key| {
            let (_, due_at, _): (u16, u64, Vec<u8>) = keys::unpack(key).unwrap();
            *key == keys::timer_index_key(due_at, &job)
        })
    }

    /// Answers the question at `question_index`, in log order.
    pub fn answer_question(&mut self, question_index: usize, text: &str) -> Output {
        let (run_id, call_id) = self.list_call_ids("question.asked").remove(question_index);
        let answer = QuestionAnswered { call_id, text: text.into(), by: Some("ann".into()) };
        self.apply(Command::AnswerQuestion { run: build_run_key(&run_id), answer })
    }

    pub fn cancel_run(&mut self, run_id: &str) -> Output {
        self.apply(Command::Cancel { run: build_run_key(run_id), reason: "not needed".into() })
    }

    /// Appends an event to the root run.
    pub fn append_event(&mut self, id: &str, event_type: &str, data: Value) -> Output {
        let payload = Payload::decode(event_type, &data.to_string()).expect("`data` is valid");
        let drafts = vec![EventDraft { id: id.into(), cause: String::new(), payload }];
        self.apply(Command::Append { run: build_run_key(ROOT_ID), drafts, expected_seq: None })
    }

    pub fn send_signal(&mut self, event_type: &str) -> Output {
        self.append_event(&self.generate_event_id(), event_type, json!({}))
    }

    pub fn set_timer(&mut self, kind: &str, delay_ms: u64) -> Output {
        let data = json!({"kind": kind, "delay_ms": delay_ms});
        self.append_event(&self.generate_event_id(), "runlog.timer.set", data)
    }

    fn generate_event_id(&self) -> String {
        format!("event-{}", self.get_root().record.next_seq)
    }

    /// Returns the run id and call id of each event of `event_type` in the tree.
    pub fn list_call_ids(&self, event_type: &str) -> Vec<(String, String)> {
        let mut ids = Vec::new();
        for run in &self.runs {
            for data in run.list_event_data(event_type) {
                ids.push((run.key.id.to_string(), data["call_id"].as_str().unwrap().into()));
            }
        }
        ids
    }

    /// Grants the approval request at `request_index`, in log order.
    pub fn grant_approval(&mut self, request_index: usize) -> Output {
        self.decide_approval(request_index, true, json!({}))
    }

    pub fn deny_approval(&mut self, request_index: usize) -> Output {
        self.decide_approval(request_index, false, json!({}))
    }

    /// `fields` are those of the decision, other than `call_id`.
    pub fn decide_approval(
        &mut self,
        request_index: usize,
        is_granted: bool,
        mut fields: Value,
    ) -> Output {
        let (run_id, call_id) = self.list_call_ids("approval.requested").remove(request_index);
        fields["call_id"] = call_id.into();
        let decision: ApprovalDecision = from_value(fields).unwrap();
        self.apply(Command::DecideApproval { run: build_run_key(&run_id), is_granted, decision })
    }

    /// Resolves the failed tool call at `failure_index`. `result` is `None` if it had no effect.
    pub fn resolve_call(&mut self, failure_index: usize, result: Option<Value>) -> Output {
        let (run_id, call_id) = self.list_call_ids("tool.failed").remove(failure_index);
        let resolution = Resolution { call_id, result: result.map(Into::into), by: None };
        self.apply(Command::ResolveCall { run: build_run_key(&run_id), resolution })
    }
}
