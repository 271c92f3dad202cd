//! Tests an agent in this process: a real server on a temporary store, a scripted model, and your
//! own tools and algorithms. No real model is called, whichever models the agents name.
//!
//! ```
//! use runlog::testkit::TestKit;
//! use runlog_sdk::{Failure, TaskContext, Tool};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Lookup {
//!     id: String,
//! }
//!
//! async fn lookup(order: Lookup, _: TaskContext) -> Result<String, Failure> {
//!     Ok(format!("{} has shipped", order.id))
//! }
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! let kit = TestKit::builder()
//!     .agent("{name: support, model: openai/gpt-6.1-sol, tools: [lookup]}")
//!     .reply("{turn: 1, tool_calls: [{name: lookup, arguments: {id: A1}}]}")
//!     .reply("text: 'Good news: {{last}}.'")
//!     .tool(Tool::new("lookup", "Finds an order.", lookup))
//!     .start()
//!     .await?;
//! let ended = kit.run("support", "Where is A1?").await?;
//! assert_eq!(ended.text(), "Good news: A1 has shipped.");
//! assert_eq!(ended.data_of("aaa.tool.requested")[0]["arguments"]["id"], "A1");
//! # Ok(()) }
//! ```

use std::{collections::BTreeSet, fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::TryStreamExt;
use runlog_config::{Api, Config, yaml};
use runlog_sdk::{
    Client, Group, Run, Tool, Worker, WorkerHandle, algorithm::Code, catalog::Outcome, v1,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::{
    node::{ExecutionScope, Node},
    replay::{Agents, Recording},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const PARKED_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A server and a worker. Dropping it stops them and deletes their store.
pub struct TestKit {
    client: Client,
    wait_timeout: Duration,
    algorithms: Vec<Code>,
    _worker: WorkerHandle,
    _node: Node,
    _directory: TempDir,
}

/// Configures a [`TestKit`]. Configuration errors are reported by [`start`](Self::start).
#[derive(Default)]
#[must_use]
pub struct Builder {
    agents: Vec<String>,
    replies: Vec<String>,
    config: String,
    worker_modifiers: Vec<Box<dyn FnOnce(Worker) -> Worker + Send>>,
    wait_timeout: Option<Duration>,
}

impl Builder {
    /// Adds an agent from the text of its file. Add an agent after those that it references.
    pub fn agent(mut self, definition: impl Into<String>) -> Self {
        self.agents.push(definition.into());
        self
    }

    /// Adds one entry of a `scripted` provider's `replies`, as YAML or JSON. The first entry whose
    /// conditions match answers a call.
    pub fn reply(mut self, reply: impl ToString) -> Self {
        self.replies.push(reply.to_string());
        self
    }

    /// Sets the text of a `runlog.yaml`, for prices, policies and commands. Its paths resolve
    /// against the current directory. Its providers also reply from the script, unless they have
    /// `api: worker`. Its webhooks are ignored, so that a test contacts no receiver.
    pub fn config(mut self, text: impl Into<String>) -> Self {
        self.config = text.into();
        self
    }

    pub fn tool(self, tool: Tool) -> Self {
        self.worker(|worker| worker.tool(tool))
    }

    /// Adds a durable function, an algorithm or any other group. The first two are replayed before
    /// each event, so that nondeterministic code fails its test.
    pub fn group(self, group: Group) -> Self {
        self.worker(|worker| worker.group(group))
    }

    /// Adds anything else to the worker, or changes its settings.
    pub fn worker(mut self, modifier: impl FnOnce(Worker) -> Worker + Send + 'static) -> Self {
        self.worker_modifiers.push(Box::new(modifier));
        self
    }

    /// Sets the timeout of [`TestKit::wait`]. The default is one minute.
    pub fn patience(mut self, wait_timeout: Duration) -> Self {
        self.wait_timeout = Some(wait_timeout);
        self
    }

    pub async fn start(self) -> Result<TestKit> {
        let directory = tempfile::tempdir()?;
        let script = directory.path().join("replies.json");
        fs::write(
            &script,
            json!({"replies": parse_documents("reply", &self.replies)?}).to_string(),
        )?;
        let config = Arc::new(self.build_scripted_config(&script)?);
        let store = runlog_store::open_embedded(&directory.path().join("store"))?;
        let node = Node::start(store, config, ExecutionScope::All).await?;
        let client = node.client();
        let worker = Worker::new(client.clone()).name("testkit").cached_runs(0);
        let worker =
            self.worker_modifiers.into_iter().fold(worker, |worker, modifier| modifier(worker));
        let algorithms = worker.algorithms().to_vec();
        let worker = worker.start().await?;
        for (number, agent) in (1..).zip(self.agents) {
            client.put_agent(agent).await.with_context(|| format!("agent {number}"))?;
        }
        let wait_timeout = self.wait_timeout.unwrap_or(DEFAULT_TIMEOUT);
        Ok(TestKit {
            client,
            wait_timeout,
            algorithms,
            _worker: worker,
            _node: node,
            _directory: directory,
        })
    }

    fn build_scripted_config(&self, script: &Path) -> Result<Config> {
        let mut config = Config::parse(&self.config, Path::new(".")).context("config")?;
        config.webhooks.clear();
        let mut provider_names = BTreeSet::new();
        for agent in parse_documents("agent", &self.agents)? {
            find_providers("", &agent, &mut provider_names);
        }
        for name in provider_names {
            config.providers.entry(name).or_default();
        }
        for provider in config.providers.values_mut().filter(|provider| provider.api != Api::Worker)
        {
            (provider.api, provider.script) = (Api::Scripted, Some(script.into()));
        }
        Ok(config)
    }
}

fn parse_documents(label: &str, texts: &[String]) -> Result<Vec<Value>> {
    let parse = |(number, text): (usize, &String)| {
        yaml::parse(text).map_err(|error| anyhow!("{label} {number}: {error}"))
    };
    (1..).zip(texts).map(parse).collect()
}

/// Adds to `provider_names` the providers of the models that an agent names, at any depth.
fn find_providers(key: &str, value: &Value, provider_names: &mut BTreeSet<String>) {
    match value {
        Value::String(model) if key.trim_end_matches('s').ends_with("model") => {
            provider_names.extend(model.split_once('/').map(|(provider, _)| provider.into()));
        }
        Value::Array(items) => {
            items.iter().for_each(|item| find_providers(key, item, provider_names))
        }
        Value::Object(map) => {
            map.iter().for_each(|(key, item)| find_providers(key, item, provider_names))
        }
        _ => {}
    }
}

impl TestKit {
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The client, to start a run with any input, and to signal, approve or cancel it.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Runs an agent on `{"task": task}`, and [waits](Self::wait) for it.
    pub async fn run(&self, agent: &str, task: &str) -> Result<Ended> {
        self.wait(&self.client.start(agent).task(task).await?).await
    }

    /// Waits for a run to end. Fails if any run is parked, or after the timeout set by
    /// [`Builder::patience`].
    ///
    /// ```
    /// use runlog::testkit::TestKit;
    /// use runlog_sdk::{Failure, Group, Json, algorithm::Context};
    ///
    /// async fn greet(cx: Context, _: Json) -> Result<String, Failure> {
    ///     let guest: Json = cx.signal("acme.arrived").await?;
    ///     Ok(cx.ask(format!("Greet {guest}")).await?.text().into())
    /// }
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let kit = TestKit::builder()
    ///     .agent("{name: greet, algorithm: external, model: local/small}")
    ///     .reply("{contains: Ada, text: Hello Ada}")
    ///     .group(Group::durable("greet", greet))
    ///     .start()
    ///     .await?;
    /// let run = kit.client().start("greet").await?;
    /// run.signal("acme.arrived", serde_json::json!({"name": "Ada"})).await?;
    /// assert_eq!(kit.wait(&run).await?.text(), "Hello Ada");
    /// # Ok(()) }
    /// ```
    pub async fn wait(&self, run: &Run) -> Result<Ended> {
        let outcome = async {
            tokio::select! {
                outcome = run.result() => Ok(outcome?),
                parked_event = self.wait_for_parked_event() => {
                    let v1::Parked { run_id, error, .. } = parked_event?;
                    bail!("run {run_id:?} is parked: {error}")
                }
            }
        };
        let outcome = timeout(self.wait_timeout, outcome).await;
        let events: Vec<_> = run.history(0).try_collect().await?;
        let outcome = outcome.map_err(|_| {
            let last_event_type = events.last().map_or("", |event| &event.r#type);
            anyhow!(
                "run {:?} has not ended in {:?}; its last event is {last_event_type}",
                run.id(),
                self.wait_timeout
            )
        })??;
        Ok(Ended { outcome, events })
    }

    /// Checks that the kit's agents, durable functions and algorithms make the same decisions as
    /// the runs in `export`, given the same replies and results. No model or tool is called. The
    /// error describes the first difference.
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let agent = std::fs::read_to_string("support.yaml")?;
    /// let kit = runlog::testkit::TestKit::builder().agent(agent).start().await?;
    /// kit.replay(&std::fs::read_to_string("incident.jsonl")?).await
    /// # }
    /// ```
    pub async fn replay(&self, export: &str) -> Result<()> {
        let mut agents = Agents::new(Some(self.client.clone()), self.algorithms.clone());
        for tree in Recording::read(export.as_bytes())?.trees()? {
            let report = tree.replay(&mut agents, None).await?;
            ensure!(report.difference.is_none(), "{report}");
        }
        Ok(())
    }

    async fn wait_for_parked_event(&self) -> Result<v1::Parked> {
        loop {
            sleep(PARKED_POLL_INTERVAL).await;
            for group in self.client.groups().await?.into_iter().filter(|group| group.parked > 0) {
                if let Some(parked_event) = self.client.parked(group.name).try_next().await? {
                    return Ok(parked_event);
                }
            }
        }
    }
}

/// A run that has ended, and its log.
#[derive(Clone, Debug)]
pub struct Ended {
    pub outcome: Outcome,
    pub events: Vec<v1::Event>,
}

impl Ended {
    /// The answer: the `text` of the outcome's value if it has one, and otherwise the value.
    pub fn text(&self) -> String {
        let value = &self.outcome.value;
        let text =
            value.decode::<Value>().ok().and_then(|answer| Some(answer["text"].as_str()?.into()));
        text.unwrap_or_else(|| value.to_text())
    }

    /// The type of each event, in order.
    pub fn types(&self) -> Vec<&str> {
        self.events.iter().map(|event| event.r#type.as_str()).collect()
    }

    /// The data of the events of one type, in order.
    pub fn data_of(&self, event_type: &str) -> Vec<Value> {
        let events = self.events.iter().filter(|event| event.r#type == event_type);
        events.map(|event| serde_json::from_str(&event.data).unwrap_or_default()).collect()
    }
}
