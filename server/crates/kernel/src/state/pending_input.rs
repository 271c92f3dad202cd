//! The calls that wait for a person: approval requests and questions. Each has one record, and a
//! row in the time-ordered listings of its tenant, its user, its run and each ancestor.

use runlog_common::{Millis, kv::Key};
use serde::{Deserialize, Serialize};

use super::{
    TransactionBuffer,
    keys::{self, RunKey},
    run_record::RunRecord,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputKind {
    Approval = 0,
    Question = 1,
}

/// The calls that one listing has.
#[derive(Clone, Copy)]
pub enum ListingScope<'a> {
    Tenant,
    User(&'a str),
    /// The run with this id, and its descendants.
    Run(&'a str),
}

/// The part of a listing's key after its prefix: the time, the run id and the request's seq. The
/// row's value is the call id.
pub type ListingPosition = (Millis, String, u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingInput {
    pub request_seq: u64,
    /// The seq of `aaa.approval.requested` or `runlog.question.asked`, and the size of its data.
    pub seq: u64,
    pub byte_count: usize,
    pub name: String,
    pub reason: String,
    #[serde(default)]
    pub requested_at: Millis,
    #[serde(default)]
    pub expires_at: Option<Millis>,
}

impl InputKind {
    /// The key of the call's [`PendingInput`].
    pub fn build_key(self, run: &RunKey, call_id: &str) -> Key {
        match self {
            Self::Approval => run.approval_key(call_id),
            Self::Question => run.question_key(call_id),
        }
    }

    pub fn build_listing_prefix(self, tenant: &str, scope: ListingScope) -> Key {
        let (scope, name): (u16, &str) = match scope {
            ListingScope::Tenant => (0, ""),
            ListingScope::User(user) => (1, user),
            ListingScope::Run(id) => (2, id),
        };
        keys::extend(&keys::pending_inputs_prefix(), (tenant, self as u16, scope, name))
    }
}

impl PendingInput {
    pub fn list_listing_keys(&self, kind: InputKind, run: &RunKey, record: &RunRecord) -> Vec<Key> {
        let user = (!record.user.is_empty()).then_some(ListingScope::User(&record.user));
        let lineage = record.ancestors.iter().map(|ancestor| &ancestor.id).chain([&run.id]);
        let scopes =
            lineage.map(|id| ListingScope::Run(id)).chain(user).chain([ListingScope::Tenant]);
        let position = (self.requested_at, &*run.id, self.request_seq);
        scopes
            .map(|scope| keys::extend(&kind.build_listing_prefix(&run.tenant, scope), position))
            .collect()
    }

    /// Writes the record and its rows in the listings.
    pub fn store(
        &self,
        buffer: &mut TransactionBuffer,
        kind: InputKind,
        (run, record): (&RunKey, &RunRecord),
        call_id: &str,
    ) {
        buffer.write(kind.build_key(run, call_id), self);
        for key in self.list_listing_keys(kind, run, record) {
            buffer.write(key, call_id);
        }
    }
}
