//! Memory in the mixed workload. Workers forward each operation to the built-in store of a random
//! server, so that its transactions meet the store's faults.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use runlog_engine::memory::{self, RequestOrigin};
use runlog_proto::{
    ids,
    memory::{MemoryAnswer, MemoryRequested},
    v1::{self, task_result::Outcome},
};
use serde_json::{Value, json};

use super::{
    Simulation,
    observer::{RecordedRun, RecordedRuns},
    scenario::{Job, Scenario, build_start_request},
    tasks::build_failure,
};
use crate::{mocks::get_items, parse_data};

const AGENT: &str = "keeper";
/// Each is a tenant and a user.
const SCOPES: [(&str, &str); 4] =
    [("north", "ann"), ("north", "bob"), ("north", ""), ("south", "ann")];

pub fn build_agent(name: &str) -> Value {
    json!({"name": name, "model": "sim/one", "tools": ["once", "again", "gated"], "recall": {},
           "write_back": true, "memory_tools": ["remember", "recall"]})
}

pub fn enable_memory(scenario: &mut Scenario) {
    scenario.update_configs(json!({"memory": {"store": "worker"}}), |config, file| {
        config.memory = file.memory.clone()
    });
}

/// A word that only the memories of this scope contain.
fn format_scope_marker(tenant: &str, user: &str) -> String {
    format!("scope{tenant}{user}marker")
}

/// Adds runs that remember a fact and then recall it. Their tasks share words, so the recall before
/// the first model call matches the memories of every scope.
pub fn add_memory_jobs(scenario: &mut Scenario, rng: &mut StdRng) {
    enable_memory(scenario);
    for index in 0..2 {
        let (tenant, user) = *SCOPES.choose(rng).expect("the array is not empty");
        let text = format!("common fact{index} {}", format_scope_marker(tenant, user));
        let query = format!("fact{index}");
        let task = json!([[["remember", {"text": text}]], [["recall", {"query": query}]]]);
        let start_request = v1::StartRunRequest {
            definition: build_agent(AGENT).to_string(),
            user: user.into(),
            ..build_start_request(
                &format!("{AGENT}{index}"),
                "",
                &json!({"task": task.to_string()}),
            )
        };
        scenario.jobs.push(Job::new(tenant, rng.random_range(0..8_000), start_request));
    }
}

fn find_result<'a>(record: &'a RecordedRun, request: &v1::Event) -> Option<&'a v1::Event> {
    record.find_event(&ids::result_of(&request.id))
}

/// A write-back continues after its run has ended.
pub fn find_pending_write(records: &RecordedRuns) -> Option<String> {
    records.values().find_map(|record| {
        let mut requests = record.filter_by_type("aaa.memory.requested");
        let request = requests.find(|request| {
            parse_data(request)["tag"] == "writeback" && find_result(record, request).is_none()
        })?;
        Some(format!("the write-back {} of {} has no result", request.id, record.run.run_id))
    })
}

impl Simulation {
    pub(super) async fn execute_memory_request(
        &self,
        origin: &RequestOrigin,
        request: &MemoryRequested,
    ) -> Outcome {
        let answer = self.call_rpc(async |engine| {
            memory::execute_request(&engine.db, origin, request.clone(), engine.now()).await
        });
        match answer.await {
            Ok(answer) => Outcome::Value(json!(answer).to_string()),
            Err(error) => build_failure(error.to_string(), false, false),
        }
    }

    /// A run reads only its own scope and reads its own writes, and no acknowledged write is lost.
    pub(super) fn check_memory(&self, record: &RecordedRun) -> Result<()> {
        let v1::Run { agent, tenant, user, status, .. } = &record.run;
        if agent != AGENT {
            return Ok(());
        }
        for scope in SCOPES.into_iter().filter(|scope| *scope != (&**tenant, &**user)) {
            let marker = format_scope_marker(scope.0, scope.1);
            let event = record.log.iter().find(|event| event.data.contains(&marker));
            ensure!(event.is_none(), "it has a memory of {scope:?} in {event:?}");
        }
        let mut written_ids = Vec::new();
        for mut completion in record.filter_by_type("aaa.tool.completed").map(parse_data) {
            if completion["name"] == "remember" {
                written_ids.push(completion["result"]["ids"][0].take());
                continue;
            }
            let items = get_items(&completion["result"]);
            ensure!(
                written_ids.iter().all(|id| items.iter().any(|item| item["id"] == *id)),
                "it remembered {written_ids:?}, and then recalled {items:?}"
            );
        }
        let is_write_back = |data: &Value| data["tag"] == "writeback";
        let requests = record.filter_by_type("aaa.memory.requested").map(parse_data);
        let write_back_count = requests.filter(is_write_back).count();
        ensure!(
            write_back_count == usize::from(status == "success"),
            "it ended as {status} with {write_back_count} write-backs"
        );
        // The first entry is the task, which has the marker.
        let completions = record.filter_by_type("aaa.memory.completed").map(parse_data);
        written_ids.extend(completions.filter(is_write_back).map(|mut data| data["ids"][0].take()));
        let request = MemoryRequested {
            k: Some(100),
            ..MemoryRequested::recall(format_scope_marker(tenant, user))
        };
        let stored_ids = match self.observer.recall_memories(&record.run, request)? {
            MemoryAnswer::Recalled { items } => items.into_iter().map(|item| item.id).collect(),
            _ => BTreeSet::new(),
        };
        ensure!(
            written_ids.iter().all(|id| id.as_str().is_some_and(|id| stored_ids.contains(id))),
            "promise 1: it wrote the memories {written_ids:?}, but the store has {stored_ids:?}"
        );
        Ok(())
    }
}
