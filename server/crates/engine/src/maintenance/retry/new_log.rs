//! The log of one run of a retry, while it is built.

use runlog_common::Millis;
use runlog_kernel::{
    ENGINE_SOURCE,
    state::{keys::RunKey, log},
};
use runlog_proto::{
    catalog::{Payload, RunStarted},
    ids, v1,
};

pub struct NewLog {
    pub key: RunKey,
    pub events: Vec<v1::Event>,
    now: Millis,
}

impl NewLog {
    /// `source_start` is the first event of the original.
    pub fn new(key: RunKey, source_start: &v1::Event, start: RunStarted, now: Millis) -> Self {
        let first_event = v1::Event {
            id: format!("{}:started", key.id),
            run_id: key.id.to_string(),
            data: Payload::RunStarted(start).encode(),
            ..source_start.clone()
        };
        Self { key, events: vec![first_event], now }
    }

    pub fn push_event(&mut self, event: v1::Event) {
        self.events.push(v1::Event { seq: self.events.len() as u64, ..event });
    }

    pub fn build_event(&self, id: String, cause: &str, payload: &Payload) -> v1::Event {
        v1::Event {
            id,
            run_id: self.key.id.to_string(),
            tenant: self.key.tenant.to_string(),
            time: Some(log::convert_to_timestamp(self.now)),
            r#type: payload.event_type().into(),
            source: ENGINE_SOURCE.into(),
            causation_id: cause.into(),
            data: payload.encode(),
            ..Default::default()
        }
    }

    /// Returns an unused id for the next event.
    pub fn derive_event_id(&self) -> String {
        ids::derived(&format!("{}/retry", self.key.id), self.events.len() as u32)
    }

    /// Appends an event that has no cause.
    pub fn push_payload(&mut self, payload: &Payload) {
        self.push_event(self.build_event(self.derive_event_id(), "", payload));
    }
}
