//! An engine that executes nothing, and reads the current state of the store without faults.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use futures::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use runlog_common::{
    codec::decode,
    error::{Error, Result},
};
use runlog_config::Config;
use runlog_engine::{
    Caller, Engine, ExecutionScope,
    memory::{self, RequestOrigin},
};
use runlog_kernel::state::{keys, run_record::RunRecord};
use runlog_proto::{
    history::{Detail, LogReader, read_turns},
    memory::{MemoryAnswer, MemoryRequested},
    model::Message,
    session::History,
    v1,
};

use super::{
    copies::is_imported, environment::Environment, erasure::is_erasable, servers::EPOCH,
    store::Database,
};

/// A tenant and a run's id.
pub type RunKey = (String, String);

/// A run and its whole log.
#[derive(Debug)]
pub struct RecordedRun {
    pub run: v1::Run,
    pub log: Vec<v1::Event>,
    /// How many events a fork, a retry or an import had when it was stored. 0 for any other run.
    pub copied_count: u64,
}

pub type RecordedRuns = BTreeMap<RunKey, RecordedRun>;

pub fn get_run_key(event: &v1::Event) -> RunKey {
    (event.tenant.clone(), event.run_id.clone())
}

pub fn create_caller(tenant: &str) -> Caller {
    Caller::new(tenant).expect("a tenant has a valid name")
}

fn decode_record(value: &[u8]) -> RunRecord {
    decode(value).expect("a run's record key has a record")
}

fn poll_once<T>(future: impl Future<Output = T>) -> T {
    tokio::task::unconstrained(future).now_or_never().expect("the observer's store never waits")
}

pub struct Observer {
    engine: Arc<Engine>,
    database: Arc<Database>,
    /// The runs of the export that is imported. Children that they start later are not copies.
    pub imported_run_ids: Mutex<BTreeSet<String>>,
}

impl Observer {
    pub fn new(
        environment: &Environment,
        database: &Arc<Database>,
        config: Arc<Config>,
    ) -> Result<Self> {
        let engine_environment = runlog_engine::Environment {
            clock: Box::new(|| EPOCH),
            rng: environment.create_rng(),
            thread_count: 2,
        };
        poll_once(Engine::open(
            database.connect(None),
            config,
            ExecutionScope::Awaited,
            engine_environment,
            None,
        ))
        .map(|engine| Self {
            engine,
            database: database.clone(),
            imported_run_ids: Mutex::default(),
        })
    }

    /// Runs `read` on the store as it was just before `run` was erased, or else as it is. If that
    /// fails, it includes the commit that began the erasure, whose batch may have earlier commands.
    pub fn read_before_erasure<T>(
        &self,
        run: &RunKey,
        read: impl Fn() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if !is_erasable(&run.1) {
            return read();
        }
        let key = keys::RunKey::new(&*run.0, &*run.1).record_key();
        let version = self.database.find_version(&key, |version, value| {
            value.is_none_or(|value| decode_record(value).is_erased).then_some(version)
        });
        let Some(version) = version else { return read() };
        let result = self.database.observe_version(version - 1, &read);
        result.or_else(|_| self.database.observe_version(version, &read))
    }

    fn count_copied_events(&self, run: &v1::Run) -> u64 {
        let key = keys::RunKey::new(&*run.tenant, &*run.run_id).record_key();
        let first_record = self.database.find_version(&key, |_, value| {
            Some(decode_record(value?)).filter(|record| record.import_token.is_none())
        });
        let was_exported = is_imported(run) && self.imported_run_ids.lock().contains(&run.run_id);
        let is_copy = |record: &RunRecord| record.is_restored || was_exported;
        first_record.filter(is_copy).map_or(0, |record| record.next_seq)
    }

    pub fn recall_memories(&self, run: &v1::Run, request: MemoryRequested) -> Result<MemoryAnswer> {
        let (run, user) = (keys::RunKey::new(&*run.tenant, &*run.run_id), run.user.clone());
        let origin = RequestOrigin { run, user, incarnation: 0, seq: 0 };
        poll_once(memory::execute_request(&self.engine.db, &origin, request, EPOCH))
    }

    /// Reads the events of `types`, or of all types if it is empty, from `from_seq`, with claim
    /// checks resolved.
    pub fn read_log(&self, run: &RunKey, from_seq: u64, types: &[&str]) -> Result<Vec<v1::Event>> {
        let types = types.iter().map(ToString::to_string).collect();
        let mut request =
            v1::ReadEventsRequest { run_id: run.1.clone(), from_seq, types, max_bytes: 0 };
        let mut log = Vec::new();
        loop {
            let page = poll_once(self.engine.read_events(&create_caller(&run.0), request.clone()))?;
            for event in page.events {
                log.push(self.resolve_claim(event)?);
            }
            if !page.more {
                return Ok(log);
            }
            request.from_seq = page.next_seq;
        }
    }

    /// Returns the messages that a worker substitutes for `history`.
    pub fn read_history(&self, tenant: &str, history: &History) -> Result<Vec<Message>> {
        let (logs, seqs) = (TenantLogs(self, tenant), 0..history.next_seq);
        Ok(poll_once(read_turns(&logs, &history.session_id, seqs, Detail::Full))?.messages)
    }

    pub fn resolve_claim(&self, event: v1::Event) -> Result<v1::Event> {
        if !event.claimed {
            return Ok(event);
        }
        let request = v1::ReadPayloadRequest { run_id: event.run_id.clone(), seq: event.seq };
        let (data, _) =
            poll_once(self.engine.load_payload(&create_caller(&event.tenant), request))?;
        Ok(v1::Event { data, claimed: false, ..event })
    }

    /// Lists the tenant's runs that have `status`, or all if it is empty.
    pub fn list_runs(&self, tenant: &str, status: &str) -> Result<Vec<v1::Run>> {
        let mut request = v1::ListRunsRequest { status: status.into(), ..Default::default() };
        let mut runs = Vec::new();
        loop {
            let page = poll_once(self.engine.list_runs(&create_caller(tenant), request.clone()))?;
            runs.extend(page.runs);
            if page.next_page_token.is_empty() {
                return Ok(runs);
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Reads every run except those that are to be erased.
    pub fn read_records(&self, tenants: &[&str]) -> Result<RecordedRuns> {
        let mut records = RecordedRuns::new();
        for tenant in tenants {
            let runs = self.list_runs(tenant, "")?.into_iter();
            for v1::Run { run_id, .. } in runs.filter(|run| !is_erasable(&run.run_id)) {
                let run_key = (tenant.to_string(), run_id.clone());
                let run = poll_once(
                    self.engine.get_run(&create_caller(tenant), v1::GetRunRequest { run_id }),
                )?;
                let (run, log) = (run.run.unwrap_or_default(), self.read_log(&run_key, 0, &[])?);
                let copied_count = self.count_copied_events(&run);
                records.insert(run_key, RecordedRun { run, log, copied_count });
            }
        }
        Ok(records)
    }

    pub fn list_groups(&self, tenant: &str) -> Result<Vec<v1::Group>> {
        Ok(poll_once(self.engine.list_groups(&create_caller(tenant), v1::ListGroupsRequest {}))?
            .groups)
    }

    pub fn verify_store(&self) -> anyhow::Result<()> {
        let responses =
            poll_once(self.engine.verify(&create_caller("default"), v1::VerifyRequest {}))?;
        let problems = poll_once(responses.map_ok(|response| response.problems).try_concat())?;
        anyhow::ensure!(problems.is_empty(), "verify found {problems:?}");
        Ok(())
    }
}

/// The logs of one tenant.
struct TenantLogs<'a>(&'a Observer, &'a str);

impl LogReader for TenantLogs<'_> {
    type Error = Error;

    async fn read_events(
        &self,
        run_id: &str,
        seqs: Range<u64>,
        types: &[&str],
    ) -> Result<Vec<v1::Event>> {
        let mut events = self.0.read_log(&(self.1.into(), run_id.into()), seqs.start, types)?;
        events.retain(|event| event.seq < seqs.end);
        Ok(events)
    }
}
