//! Erasure records, and the data that a scrubbed event retains.

use std::sync::Arc;

use runlog_common::{codec::encode, kv::Key};
use runlog_proto::catalog::{Ledger, Payload};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::keys;

/// The prefix of the data of each scrubbed event.
const SCRUBBED_PREFIX: &str = r#"{"$erased":true"#;
/// Replaces a turn's text in its session, because providers reject an empty message.
const ERASED_TEXT_PLACEHOLDER: &str = "[erased]";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EraseOptions {
    pub delete: bool,
    pub reason: String,
    /// Set by retention, which keeps a fork until the fork's own retention period ends.
    #[serde(default)]
    pub keep_forks: bool,
}

/// The progress of one run's erasure. It is first written with the tombstone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ErasureProgress {
    pub options: EraseOptions,
    pub stage: ErasureStage,
    pub event_count: u64,
    pub blob_count: u64,
    pub provider_state_count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ErasureStage {
    /// The log is scrubbed up to this seq, and the children and provider state that it referenced
    /// are erased.
    Log(u64),
    /// The parent's log has no copies before this seq.
    Parent(u64),
    /// The keys other than the log and the run record remain to be deleted.
    #[serde(rename = "Rest")]
    Finalize,
    Done,
}

/// A requested erasure. It remains stored until it completes, so that any server can finish it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErasureJob {
    pub tenant: Arc<str>,
    pub target: ErasureTarget,
    pub options: EraseOptions,
    pub force: bool,
    /// Its position in the listing of the target's runs.
    pub cursor: Key,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ErasureTarget {
    Run { id: Arc<str>, incarnation: u64 },
    User(String),
    Tenant,
}

impl ErasureJob {
    pub fn build_key(&self) -> Key {
        let job_id = encode(&(&self.tenant, &self.target, self.options.delete, self.force));
        keys::extend(&keys::erasure_jobs_prefix(), &*job_id)
    }
}

/// Only engine events retain any fields when they are scrubbed.
pub fn is_scrubbed(data: &str, is_engine_event: bool) -> bool {
    data.strip_prefix(SCRUBBED_PREFIX)
        .is_some_and(|retained_data| is_engine_event || retained_data == "}")
}

/// Decodes an event of a run that has not been erased. Of its copies of an erased child's data,
/// only a summary retains no fields.
pub fn decode_payload(event_type: &str, data: &str) -> serde_json::Result<Payload> {
    let is_blank = event_type == "aaa.session.summary" && is_scrubbed(data, true);
    Payload::decode(if is_blank { "" } else { event_type }, data)
}

/// Returns the amount that a scrubbed event added to the ledger.
pub fn parse_retained_spend(data: &str) -> serde_json::Result<Ledger> {
    #[derive(Deserialize)]
    struct RetainedData {
        #[serde(default)]
        ledger: Ledger,
    }
    serde_json::from_str(data).map(|retained_data: RetainedData| retained_data.ledger)
}

/// Builds the data of a scrubbed event. Event types that can be scrubbed in a run that is not
/// erased remain decodable.
pub fn build_scrubbed_data(payload: Option<&Payload>, spend: Ledger) -> Arc<str> {
    let mut retained_data = match payload {
        Some(Payload::RunStarted(run)) => {
            json!({"algo": run.algo, "parent": run.parent, "run_tag": run.run_tag, "budget": run.budget})
        }
        Some(Payload::RunCompleted(outcome)) => json!({"kind": outcome.kind}),
        Some(Payload::ChildStarted(child)) => json!({"child_run_id": child.child_run_id}),
        Some(Payload::ChildCompleted(child)) => {
            json!({"child_run_id": child.child_run_id, "tag": child.tag, "adopted": child.adopted,
                   "outcome": {"kind": child.outcome.kind}, "ledger": spend})
        }
        Some(Payload::SessionMessage(message)) => {
            let mut data =
                json!({"turn": message.turn, "text": ERASED_TEXT_PLACEHOLDER, "nonce": ""});
            if let Some(seq) = message.queued_seq {
                data["queued_seq"] = seq.into();
            }
            data
        }
        Some(Payload::SessionQueued(message)) => {
            json!({"text": ERASED_TEXT_PLACEHOLDER, "nonce": "", "on_busy": message.on_busy})
        }
        Some(Payload::SessionSteered(message)) => {
            json!({"turn": message.turn, "text": ERASED_TEXT_PLACEHOLDER, "nonce": "",
                   "queued_seq": message.queued_seq, "run_id": message.run_id, "request_seq": message.request_seq})
        }
        Some(Payload::SessionAnswered(message)) => {
            json!({"turn": message.turn, "text": ERASED_TEXT_PLACEHOLDER, "nonce": "", "run_id": message.run_id, "call_id": ""})
        }
        Some(Payload::TaskRedacted(task)) => {
            json!({"seq": task.seq, "text": ERASED_TEXT_PLACEHOLDER})
        }
        Some(Payload::SessionReply(reply)) => {
            json!({"turn": reply.turn, "text": ERASED_TEXT_PLACEHOLDER, "kind": reply.kind, "run_id": reply.run_id})
        }
        _ => json!({}),
    };
    if spend != Ledger::default() {
        retained_data["ledger"] = json!(spend);
    }
    let fields = retained_data.as_object().into_iter().flatten();
    let fields: String =
        fields.map(|(name, value)| format!(",{}:{value}", Value::from(&**name))).collect();
    [SCRUBBED_PREFIX, &fields, "}"].concat().into()
}
