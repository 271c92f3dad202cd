//! The records of consumer groups and subscriptions.

use std::sync::Arc;

use bytes::Bytes;
use runlog_common::{Millis, codec::decode, error::Result};
use runlog_proto::ids;
pub use runlog_proto::ids::ALGORITHM_PREFIX;
use serde::{Deserialize, Serialize};

use super::{
    TransactionBuffer,
    keys::{self, RunKey},
    log::Envelope,
};

/// A consumer group, or, without a name, a subscription.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: u64,
    pub name: String,
    pub patterns: Vec<String>,
    pub max_attempts: u32,
    pub lease_ttl_ms: u64,
    /// For a subscription: the one user whose events it gets.
    pub user: Option<Arc<str>>,
    /// Whether it also receives user-defined event types, except for events that it returned
    /// itself.
    pub receives_signals: bool,
    /// For one attempt. Zero selects the default.
    #[serde(default)]
    pub timeout_ms: u64,
}

impl Group {
    pub fn load_all(buffer: &mut TransactionBuffer, tenant: &str) -> Result<Vec<Self>> {
        buffer.get_hot_key(&keys::groups_key(tenant)).map_or(Ok(Vec::new()), |bytes| decode(&bytes))
    }

    /// As [`Group::load_all`], but the commands of one transaction share the decoded groups.
    pub fn load_shared(buffer: &mut TransactionBuffer, tenant: &str) -> Result<Arc<[Self]>> {
        let Some(value) = buffer.get_hot_key(&keys::groups_key(tenant)) else {
            return Ok(Arc::default());
        };
        if let Some((decoded_value, groups)) = &buffer.decoded_groups
            && *decoded_value == value
        {
            return Ok(groups.clone());
        }
        let groups: Arc<[Self]> = decode::<Vec<Self>>(&value)?.into();
        buffer.decoded_groups = Some((value, groups.clone()));
        Ok(groups)
    }

    pub fn is_subscription(&self) -> bool {
        self.name.is_empty()
    }

    /// The agent whose external algorithm this group is.
    pub fn get_algorithm_agent(&self) -> Option<&str> {
        self.name.strip_prefix(ALGORITHM_PREFIX)
    }

    pub fn matches_event(&self, Envelope { event_type, source, .. }: &Envelope) -> bool {
        self.patterns.iter().any(|pattern| ids::matches(pattern, event_type))
            || self.receives_signals && !ids::is_engine_type(event_type) && *source != self.name
    }
}

/// An entry of a subscription's feed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeedEntry {
    pub run_id: Arc<str>,
    pub incarnation: u64,
    pub seq: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    pub ttl_ms: u64,
    pub expires_at: Millis,
    /// The feed has been deleted up to and including this versionstamp.
    pub trimmed_through: Bytes,
    /// A time and the reader's position at that time. The feed is trimmed to that position `ttl_ms`
    /// later.
    pub checkpoint: (Millis, Bytes),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParkedDelivery {
    pub run: RunKey,
    pub seq: u64,
    pub error: String,
    #[serde(default)]
    pub parked_at: Option<Millis>,
}
