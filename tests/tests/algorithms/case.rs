//! One entry of a file in `cases/`.

use std::{collections::BTreeMap, fs, sync::LazyLock};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use runlog::replay::{Agents, Recording};
use runlog_config::yaml;
use runlog_sdk::{Run, v1};
use runlog_tests::{TIMEOUT, parse_data, read_event_data, read_log, wait_for_events};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::algorithms::{
    CASE_FILES,
    fixture::{Fixture, Rule, ScriptedModel},
    resolve_repository_path,
};

const EMPTY_WORKFLOW: &str = "{name: stray, algorithm: workflow, nodes: []}";

static AGENT_SCHEMA: LazyLock<jsonschema::Validator> = LazyLock::new(|| {
    let text = fs::read_to_string(resolve_repository_path("docs/schemas/agent.json")).unwrap();
    jsonschema::validator_for(&serde_json::from_str(&text).unwrap()).unwrap()
});

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    pub name: String,
    /// Agents that are applied first.
    #[serde(rename = "others")]
    pub other_agents: Vec<Value>,
    /// A string is the agent file itself. A mapping defaults to the name `main` and the model
    /// `sim/one`.
    agent: Value,
    pub input: Option<Value>,
    /// Messages to send in a session instead of starting a run. `expected_value` is then the list
    /// of replies.
    #[serde(rename = "chat")]
    chat_messages: Vec<String>,
    pub script: Vec<Rule>,
    #[serde(rename = "then")]
    pub client_actions: Vec<ClientAction>,

    /// A substring of the error that applying the agent must return.
    #[serde(rename = "refused")]
    expected_error: Option<String>,
    /// The events between the run's start and its end, in the format of [`summarize_event`].
    #[serde(rename = "log")]
    expected_log: Option<String>,
    /// Whether calls race, so that the order of the log is not checked.
    #[serde(rename = "any_order")]
    ignores_order: bool,
    /// The expected outcome kind. The default is `success`.
    #[serde(rename = "kind")]
    expected_kind: Option<String>,
    #[serde(rename = "value")]
    pub expected_value: Option<Value>,
    /// A substring of the outcome's reason.
    #[serde(rename = "reason")]
    expected_reason: String,
    /// Texts that the model's prompts must contain, and texts that they must not contain.
    #[serde(rename = "asked")]
    expected_prompt_texts: Vec<String>,
    #[serde(rename = "never_asked")]
    forbidden_prompt_texts: Vec<String>,
    /// The expected event data, by event type.
    #[serde(rename = "data")]
    expected_data: BTreeMap<String, Vec<Value>>,

    /// Whether it also runs in the simulation.
    #[serde(rename = "simulate")]
    pub is_simulated: bool,
    /// The id of the corresponding run in the reference log.
    #[serde(rename = "reference")]
    pub reference_run_id: Option<String>,
}

/// An action that the client performs once the run has an event of type `after_event`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientAction {
    #[serde(rename = "after")]
    after_event: Option<String>,
    pub signal: Option<String>,
    pub data: serde_json::Map<String, Value>,
    approve: Option<bool>,
    cancel: bool,
    /// Starts a child with this tag, which ends immediately.
    #[serde(rename = "adopt")]
    child_tag: Option<String>,
}

/// Formats `event` as its type without the prefix, followed by the labels that distinguish it from
/// other events of that type.
fn summarize_event(event: &v1::Event) -> Option<String> {
    let (data, name) =
        (parse_data(event), event.r#type.trim_start_matches("aaa.").trim_start_matches("runlog."));
    let labels = [
        &data["tag"],
        &data["name"],
        &data["node_id"],
        &data["route"],
        &data["to"],
        &data["event"],
        &data["step_id"],
        &data["outcome"]["kind"],
    ];
    let labels =
        labels.into_iter().filter_map(Value::as_str).filter(|label| !label.starts_with("call_"));
    let is_included =
        !["run.started", "run.completed", "tool.started", "llm.delta"].contains(&name);
    is_included.then(|| [name].into_iter().chain(labels).collect::<Vec<_>>().join("/"))
}

impl Case {
    pub fn load_file(name: &str) -> Vec<Self> {
        let path = resolve_repository_path(&format!("tests/tests/algorithms/cases/{name}.yaml"));
        yaml::parse(&fs::read_to_string(path).unwrap())
            .unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn load_all() -> impl Iterator<Item = Self> {
        CASE_FILES.iter().flat_map(|file| Self::load_file(file))
    }

    pub fn build_definition(&self) -> String {
        let Value::Object(fields) = &self.agent else { return self.agent.as_str().unwrap().into() };
        let mut agent = json!({"name": "main", "model": "sim/one"});
        agent.as_object_mut().unwrap().extend(fields.clone());
        agent.to_string()
    }

    pub fn get_input(&self) -> Value {
        self.input.clone().unwrap_or(json!({"task": "the task"}))
    }

    /// Returns the run, or `None` if the case expects the agent to be rejected.
    pub async fn run_and_check(&self, fixture: &Fixture) -> Result<Option<Run>> {
        for other_agent in &self.other_agents {
            fixture.client.put_agent(other_agent.to_string()).await?;
        }
        let put_result = fixture.client.put_agent(self.build_definition()).await;
        if let Some(expected) = &self.expected_error {
            let error = put_result.err().context("the invalid agent was accepted")?.to_string();
            ensure!(
                error.contains(expected),
                "the agent was rejected with an unexpected error: {error}"
            );
            return Ok(None);
        }
        let stored_definition = serde_json::from_str(&put_result?.definition)?;
        ensure!(
            AGENT_SCHEMA.is_valid(&stored_definition),
            "the definition does not match the published schema"
        );
        *fixture.model.lock() =
            ScriptedModel { script: self.script.clone(), request_log: Vec::new() };
        let execution = async {
            if self.chat_messages.is_empty() {
                self.execute_run(fixture).await
            } else {
                self.execute_session(fixture).await
            }
        };
        let (run, value) =
            tokio::time::timeout(TIMEOUT, execution).await.context("the case timed out")??;
        ensure!(
            self.expected_value.as_ref().is_none_or(|expected| *expected == value),
            "unexpected outcome value: {value}"
        );
        self.check_log(&run).await?;
        self.check_replay(fixture, &run).await?;
        let prompts = fixture.model.lock().request_log.join("\n");
        let missing_text = self.expected_prompt_texts.iter().find(|text| !prompts.contains(*text));
        let forbidden_text =
            self.forbidden_prompt_texts.iter().find(|text| prompts.contains(*text));
        ensure!(
            missing_text.or(forbidden_text).is_none(),
            "{missing_text:?} is missing, or {forbidden_text:?} is in:\n{prompts}"
        );
        Ok(Some(run))
    }

    async fn execute_run(&self, fixture: &Fixture) -> Result<(Run, Value)> {
        let run = fixture.client.start("main").input(self.get_input()).await?;
        for action in &self.client_actions {
            action.execute(fixture, &run).await?;
        }
        let outcome = run.result().await?;
        let is_expected = outcome.kind.to_string()
            == self.expected_kind.as_deref().unwrap_or("success")
            && outcome.reason.as_deref().unwrap_or_default().contains(&self.expected_reason);
        ensure!(is_expected, "unexpected outcome: {outcome:?}");
        Ok((run, outcome.value.decode()?))
    }

    async fn execute_session(&self, fixture: &Fixture) -> Result<(Run, Value)> {
        let settings = v1::CreateSessionRequest { agent: "main".into(), ..Default::default() };
        let (session, mut replies) = (fixture.client.create_session(settings).await?, Vec::new());
        for text in &self.chat_messages {
            let reply = session.send(text).await?.reply().await?;
            replies.push(reply.reason.unwrap_or(reply.text));
        }
        Ok((session.run().clone(), replies.into()))
    }

    /// Checks that replaying the log with the unchanged agent gives the same decisions.
    async fn check_replay(&self, fixture: &Fixture, run: &Run) -> Result<()> {
        let (mut events, mut runs) = (Vec::new(), vec![run.clone()]);
        while let Some(run) = runs.pop() {
            let run_events = read_log(&run).await;
            let child_start_events =
                run_events.iter().filter(|event| event.r#type == "aaa.child.started");
            runs.extend(child_start_events.map(|start_event| {
                fixture.client.run(parse_data(start_event)["child_run_id"].as_str().unwrap())
            }));
            events.extend(run_events);
        }
        let mut agents = Agents::new(Some(fixture.client.clone()), Vec::new());
        agents.add(EMPTY_WORKFLOW)?;
        let report = Recording::new(events)?.trees()?[0].replay(&mut agents, None).await?;
        ensure!(report.difference.is_none(), "{report}");
        Ok(())
    }

    async fn check_log(&self, run: &Run) -> Result<()> {
        for (event_type, expected) in &self.expected_data {
            let actual = read_event_data(run, event_type).await;
            ensure!(actual == *expected, "unexpected {event_type} data: {}", json!(actual));
        }
        let Some(expected) = &self.expected_log else { return Ok(()) };
        let mut actual: Vec<_> = read_log(run).await.iter().filter_map(summarize_event).collect();
        let (actual_log, mut expected) =
            (actual.join(" "), Vec::from_iter(expected.split_whitespace()));
        if self.ignores_order {
            actual.sort_unstable();
            expected.sort_unstable();
        }
        ensure!(actual == expected, "unexpected log: {actual_log}");
        Ok(())
    }
}

impl ClientAction {
    async fn execute(&self, fixture: &Fixture, run: &Run) -> Result<()> {
        if let Some(event_type) = &self.after_event {
            wait_for_events(run, event_type, 1).await;
        }
        if let Some(event_type) = &self.signal {
            run.signal(event_type, &self.data).await?;
        }
        if let Some(tag) = &self.child_tag {
            fixture.client.start("").definition(EMPTY_WORKFLOW).parent(run.id()).tag(tag).await?;
        }
        if let Some(is_granted) = self.approve {
            let get_pending_approval = async || run.approvals().try_next().await.ok().flatten();
            let call_id = runlog_tests::wait_until("a request for approval", get_pending_approval)
                .await
                .call_id;
            if is_granted { run.approve(call_id).await? } else { run.deny(call_id, "no").await? }
        }
        if self.cancel {
            run.cancel("no longer needed").await?;
        }
        Ok(())
    }
}
