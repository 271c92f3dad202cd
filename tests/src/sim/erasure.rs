//! Erases a run or its user, while the run makes calls and clients fork it and start a child.
//!
//! These runs lose their logs, so the other checks omit them.

use std::{cell::Cell, collections::BTreeSet};

use anyhow::{Result, bail, ensure};
use futures::future::try_join3;
use rand::{RngExt, rngs::StdRng};
use runlog_common::error::Error;
use runlog_proto::v1::{self, erase_owner_request::Owner};
use serde_json::json;

use super::{
    Simulation,
    clients::rpc,
    environment::Millis,
    memory,
    observer::create_caller,
    scenario::{Scenario, build_start_request},
};
use crate::parse_data;

const TENANT: &str = "north";
/// The name of the agent, and the prefix of the id of each run that is erased.
pub const NAME: &str = "erasable";
/// These two share no substring with other data, so compression leaves them readable in the store.
const SECRET: &str = "qz7xk2vw9j";
const USER: &str = "jv4qx8zw3k";

#[derive(Clone, Copy, Debug)]
pub struct Erasure {
    start_after_ms: Millis,
    /// From the start of the run.
    erase_after_ms: Millis,
    should_delete: bool,
    is_by_user: bool,
}

pub fn is_erasable(run_id: &str) -> bool {
    run_id.starts_with(NAME)
}

pub fn add_erasure(scenario: &mut Scenario, rng: &mut StdRng) {
    memory::enable_memory(scenario);
    scenario.erasure = Some(Erasure {
        start_after_ms: rng.random_range(0..6_000),
        erase_after_ms: rng.random_range(1..7_000),
        should_delete: rng.random_bool(0.5),
        is_by_user: rng.random_bool(0.5),
    });
}

fn build_request(run_id: &str, erasure: Erasure) -> v1::StartRunRequest {
    let mut turns = vec![json!([["once", {"note": SECRET}], ["again", {"note": SECRET}]])];
    let mut agent = json!({"name": NAME, "model": "sim/one", "tools": ["once", "again"]});
    // Erasing a run does not erase its user's memories.
    if erasure.is_by_user {
        agent = memory::build_agent(NAME);
        turns.insert(0, json!([["remember", {"text": SECRET}]]));
    }
    let input = json!({"task": json!(turns).to_string()});
    v1::StartRunRequest { definition: agent.to_string(), ..build_start_request(run_id, "", &input) }
}

/// A request that races with the erasure may be rejected.
fn ignore_race<T>(result: Result<T, Error>) -> Result<()> {
    match result {
        Ok(_) | Err(Error::NotFound(_) | Error::Rejected(..)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl Simulation {
    pub(super) async fn run_erasure(&self, mut erasure: Erasure) -> Result<()> {
        let environment = &self.environment;
        environment.sleep_until(environment.now() + erasure.start_after_ms).await;
        let request = v1::StartRunRequest { user: USER.into(), ..build_request(NAME, erasure) };
        let attempt_count = Cell::new(0);
        self.call_rpc(async |engine| {
            attempt_count.update(|count| count + 1);
            engine.start_run(&create_caller(TENANT), request.clone()).await
        })
        .await?;
        // A deletion frees the id, so an earlier attempt that arrives late would start a new run.
        erasure.should_delete &= attempt_count.get() == 1;
        ensure!(self.database.find_key_with(SECRET).is_some(), "the search misses {SECRET}");

        let max_delay_ms = erasure.erase_after_ms + 100;
        let fork = async {
            environment.sleep_random(0..max_delay_ms).await;
            let request = v1::ForkRunRequest {
                run_id: NAME.into(),
                fork_id: format!("{NAME}.fork"),
                at_seq: environment.random_range(0..6),
                ..Default::default()
            };
            ignore_race(rpc!(self, TENANT, fork_run, request))
        };
        let child = async {
            environment.sleep_random(0..max_delay_ms).await;
            let request = build_request(&format!("{NAME}.child"), erasure);
            let request = v1::StartRunRequest { parent_run_id: NAME.into(), ..request };
            ignore_race(rpc!(self, TENANT, start_run, request))
        };
        try_join3(fork, child, self.request_erasure(erasure)).await?;
        self.history.borrow_mut().erasure = Some(erasure);
        Ok(())
    }

    async fn request_erasure(&self, erasure: Erasure) -> Result<()> {
        self.environment.sleep_until(self.environment.now() + erasure.erase_after_ms).await;
        self.environment.log_trace(format_args!("{erasure:?}"));
        let (delete, force, reason) = (erasure.should_delete, true, String::new());
        if erasure.is_by_user {
            let owner = Some(Owner::User(USER.into()));
            let request = v1::EraseOwnerRequest { owner, delete, force, reason };
            rpc!(self, TENANT, erase_owner, request)?;
        } else {
            let request = v1::EraseRunRequest { run_id: NAME.into(), delete, force, reason };
            match rpc!(self, TENANT, erase_run, request) {
                // An earlier attempt has deleted it.
                Err(Error::NotFound(_)) if delete => {}
                result => _ = result?,
            }
        }
        self.check_secret_is_erased("when its erasure is acknowledged")
    }

    fn check_secret_is_erased(&self, context: &str) -> Result<()> {
        match self.database.find_key_with(SECRET) {
            Some(key) => bail!("{context}, erased data is stored under {key}"),
            None => Ok(()),
        }
    }

    /// If the erasure's server stopped, another one removes the user's name from the usage later.
    pub(super) fn find_erased_user(&self) -> Option<String> {
        self.scenario.erasure?;
        let key = self.database.find_key_with(USER)?;
        Some(format!("the erased user's name is stored under {key}"))
    }

    /// No late result has restored data, and each run is deleted or scrubbed as requested.
    pub(super) fn check_erasure(&self) -> Result<()> {
        let history = self.history.borrow();
        let Some(erasure) = history.erasure else { return Ok(()) };
        self.check_secret_is_erased("at the end")?;
        let mut runs = self.observer.list_runs(TENANT, "")?;
        runs.retain(|run| is_erasable(&run.run_id));
        ensure!(runs.is_empty() == erasure.should_delete, "{erasure:?} has left {runs:?}");
        for run in runs {
            let log = self.observer.read_log(&(TENANT.into(), run.run_id.clone()), 0, &[])?;
            let unscrubbed_events = log.iter().filter(|event| parse_data(event)["$erased"] != true);
            let event_types = Vec::from_iter(unscrubbed_events.map(|event| &*event.r#type));
            ensure!(
                event_types == ["aaa.run.erased"],
                "the scrubbed run {} has the data of {event_types:?}",
                run.run_id
            );
        }
        let mut calls = BTreeSet::new();
        for event in history.attempts.iter().map(|attempt| &attempt.event) {
            let is_at_most_once = is_erasable(&event.run_id) && parse_data(event)["name"] == "once";
            ensure!(
                !is_at_most_once || calls.insert((&event.run_id, event.seq)),
                "promise 4: the at-most-once call {} was made twice",
                event.id
            );
        }
        Ok(())
    }
}
