//! A decoded event, as it is passed to an algorithm.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{
    Failure, Json,
    catalog::{EarlyResult, Payload},
    ids, v1,
};

/// An event of the run, with its data decoded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    pub id: String,
    pub seq: u64,
    pub run_id: String,
    /// When it was recorded. Unlike the worker's clock, this is the same in a replay.
    pub time: SystemTime,
    /// The run's `meta`, an object.
    pub meta: Json,
    pub payload: Payload,
}

fn get_early_result(payload: &Payload) -> Option<EarlyResult> {
    if let Payload::ToolCompleted(completion) = payload { completion.early } else { None }
}

impl Event {
    pub(super) fn decode(event: v1::Event) -> Result<Self, Failure> {
        let payload = event.payload()?;
        let time = match get_early_result(&payload) {
            Some(early) => UNIX_EPOCH + Duration::from_millis(early.time_ms),
            None => event.time.unwrap_or_default().try_into()?,
        };
        Ok(Self {
            payload,
            time,
            meta: Json::parse_object(&event.meta)?,
            id: event.id,
            seq: event.seq,
            run_id: event.run_id,
        })
    }

    /// The seq in the ids of the actions that it causes.
    pub(super) fn get_cause_seq(&self) -> u64 {
        get_early_result(&self.payload).map_or(self.seq, |early| early.request_seq)
    }

    /// If this is the result of a call, a child or a timer, returns the id that
    /// [`Actions`](super::Actions) returned for the request.
    pub fn answers(&self) -> Option<&str> {
        match &self.payload {
            Payload::ChildCompleted(child) => child.own_tag(),
            Payload::TimerFired(_) => self.id.strip_suffix(":fired"),
            _ => ids::request_of(&self.id),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn child_that_a_client_started_answers_no_request() {
        for (is_adopted, expected) in [(false, Some("do-0-0")), (true, None)] {
            let data = json!({
                "child_run_id": "c", "tag": "do-0-0", "adopted": is_adopted,
                "outcome": {"kind": "success"}, "ledger": {"steps": 0, "tokens": 0, "cost": 0},
            });
            let (r#type, data) = ("aaa.child.completed".into(), data.to_string());
            let event = Event::decode(v1::Event { r#type, data, ..Default::default() }).unwrap();
            assert_eq!(event.answers(), expected);
        }
    }
}
