//! An imported or copied log, validated as each event is added.

use std::collections::HashMap;

use runlog_common::{
    Millis,
    bounds::check_budget,
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{Ledger, Payload, RunStarted},
    ids,
    limits::{MAX_OUTCOME_BYTES, MAX_PAYLOAD_BYTES, MAX_REASON_BYTES},
    v1,
};
use serde::Deserialize;

use super::RunState;
use crate::{
    state::{erasure, keys::RunKey, log::Envelope},
    step::run::RecordedEvent,
};

/// An engine event id is an external id or a run id, followed by a short suffix.
const MAX_ID_BYTES: usize = 1 << 10;
const MAX_META_BYTES: usize = 8 << 10;
/// Allows for the value, the reason with every byte escaped, and fields that other writers add.
const MAX_COMPLETION_BYTES: usize = MAX_OUTCOME_BYTES + 8 * MAX_REASON_BYTES;
/// Leaves enough numbers for a restored call's later attempts, whose event ids must be unique.
const MAX_ATTEMPT_NUMBER: u32 = u32::MAX / 2;

pub struct SourceLog {
    pub key: RunKey,
    pub run_started: RunStarted,
    /// The run's state that is not in its log, if known.
    pub state: Option<RunState>,
    pub(super) meta: String,
    pub(super) user: String,
    pub(super) events: Vec<RecordedEvent>,
    pub(super) is_erased: bool,
    seqs_by_id: HashMap<String, u64>,
    /// The original id of the completion event.
    completion_id: Option<String>,
    byte_count: usize,
}

fn parse_meta_user(meta: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Meta {
        user: Option<String>,
    }
    names::check_length("aaameta", meta, MAX_META_BYTES)?;
    let meta = Json::parse_object(meta).and_then(|meta| Ok(meta.decode::<Meta>()?));
    let user = meta.map_err(|error| Error::invalid("aaameta", error))?.user.unwrap_or_default();
    names::check_label("user", &user).map(|()| user)
}

fn convert_to_millis(time: Option<prost_types::Timestamp>) -> Result<Millis> {
    let time = time.and_then(|time| std::time::SystemTime::try_from(time).ok());
    let since_epoch = time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    Ok(since_epoch.ok_or_else(|| Error::invalid("time", "it is before 1970"))?.as_millis()
        as Millis)
}

/// Returns the request event type that corresponds to `result_type`.
fn get_request_type(result_type: &str) -> Option<String> {
    let (family, suffix) = result_type.strip_prefix("aaa.")?.split_once('.')?;
    let is_result = ["llm", "tool", "memory", "validate"].contains(&family)
        && ["completed", "failed"].contains(&suffix);
    is_result.then(|| format!("aaa.{family}.requested"))
}

/// `event` must be about the request that is its cause.
fn check_attempt_number(event: &v1::Event, payload: &Payload) -> Result<()> {
    let attempt = match payload {
        Payload::ToolStarted(tool_started) => tool_started.attempt,
        _ => ids::parse_attempt_number(&event.id, &event.causation_id).unwrap_or(0),
    };
    if attempt > MAX_ATTEMPT_NUMBER {
        let message = format!("{attempt} is over the limit of {MAX_ATTEMPT_NUMBER}");
        return Err(Error::invalid("attempt", message));
    }
    Ok(())
}

impl SourceLog {
    pub fn from_first_event(first_event: v1::Event) -> Result<Self> {
        names::check_name("tenant", &first_event.tenant)?;
        names::check_run_id(&first_event.run_id)?;
        let key = RunKey::new(&*first_event.tenant, &*first_event.run_id);
        if first_event.seq != 0 {
            let rule = "a run's events must be together and in order, from seq 0";
            return Err(Error::Invalid(format!("{key} begins at seq {}: {rule}", first_event.seq)));
        }
        if first_event.r#type != "aaa.run.started"
            || first_event.id != format!("{}:started", key.id)
        {
            return Err(Error::Invalid(format!("{key} does not begin with `{}:started`", key.id)));
        }
        let is_erased = erasure::is_scrubbed(&first_event.data, true);
        let run_started = match is_erased {
            true => serde_json::from_str(&first_event.data.replacen('{', r#"{"input":null,"#, 1)),
            false => serde_json::from_str(&first_event.data),
        };
        let run_started: RunStarted = run_started.map_err(|error| Error::invalid("data", error))?;
        check_budget(&run_started.budget)?;
        names::check_label("run_tag", run_started.run_tag.as_deref().unwrap_or_default())?;
        names::check_run_labels(&run_started.labels)?;
        names::check_label("definition", &run_started.definition)?;
        let mut log = Self {
            key,
            run_started,
            state: None,
            user: parse_meta_user(&first_event.meta)?,
            meta: first_event.meta.clone(),
            events: Vec::new(),
            is_erased,
            seqs_by_id: HashMap::new(),
            completion_id: None,
            byte_count: 0,
        };
        log.push_event(first_event).map(|()| log)
    }

    pub fn push_event(&mut self, mut event: v1::Event) -> Result<()> {
        let seq = self.next_seq();
        if event.seq != seq {
            return Err(Error::Invalid(format!(
                "{} has seq {} where {seq} is due",
                self.key, event.seq
            )));
        }
        names::check_name("type", &event.r#type)?;
        names::check_label("source", &event.source)?;
        names::check_length("id", &event.id, MAX_ID_BYTES)?;
        names::check_length("causationid", &event.causation_id, MAX_ID_BYTES)?;
        self.normalize_completion_id(&mut event)?;
        if event.id.is_empty() || self.seqs_by_id.contains_key(&event.id) {
            return Err(Error::invalid(
                "id",
                format_args!("{:?} is empty or occurs twice", event.id),
            ));
        }
        self.check_result(&event)?;
        let payload = self.decode_payload(&event)?;
        let cause_seq = self.seqs_by_id.get(&event.causation_id).copied().filter(|cause| {
            let cause_type = &self.events[*cause as usize].envelope.event_type;
            let is_awaited = cause_type.ends_with(".requested") || cause_type == "runlog.timer.set";
            is_awaited
                && ids::is_engine_type(cause_type)
                && ids::is_engine_type(&event.r#type)
                && event.id.starts_with(&event.causation_id)
        });
        if cause_seq.is_some() {
            check_attempt_number(&event, &payload)?;
        }
        self.byte_count += event.data.len() + 2 * event.id.len() + event.causation_id.len();
        self.seqs_by_id.insert(event.id.clone(), seq);
        let envelope = Envelope {
            seq,
            time: convert_to_millis(event.time)?,
            id: event.id,
            event_type: event.r#type.into(),
            source: event.source.into(),
            cause: event.causation_id,
            cause_seq,
        };
        let (data, references) = (event.data.into(), Vec::new());
        self.events.push(RecordedEvent { envelope, payload, data, references });
        Ok(())
    }

    /// Gives the completion event its canonical id. Other writers may use any id.
    fn normalize_completion_id(&mut self, event: &mut v1::Event) -> Result<()> {
        let canonical_id = || format!("{}:completed", self.key.id);
        if event.r#type == "aaa.run.completed" {
            names::check_length("the outcome", &event.data, MAX_COMPLETION_BYTES)?;
            self.completion_id = Some(std::mem::replace(&mut event.id, canonical_id()));
        } else if self.completion_id.as_ref() == Some(&event.causation_id) {
            event.causation_id = canonical_id();
        }
        Ok(())
    }

    fn check_result(&self, event: &v1::Event) -> Result<()> {
        let Some(expected_type) = get_request_type(&event.r#type) else { return Ok(()) };
        let request = ids::request_of(&event.id).filter(|request| *request == event.causation_id);
        match request.and_then(|request| self.seqs_by_id.get(request)) {
            Some(seq) if self.events[*seq as usize].envelope.event_type == expected_type => Ok(()),
            _ => Err(Error::Invalid(format!(
                "{:?} is not the `<request>:result` of an earlier {expected_type} that is its cause",
                event.id
            ))),
        }
    }

    fn decode_payload(&self, event: &v1::Event) -> Result<Payload> {
        names::check_length("data", &event.data, MAX_PAYLOAD_BYTES + MAX_COMPLETION_BYTES)?;
        let payload = erasure::decode_payload(&event.r#type, &event.data);
        let payload = match payload {
            Err(_) if self.is_erased && event.r#type != "aaa.run.completed" => {
                Payload::decode("", &event.data)
            }
            payload => payload,
        };
        match payload
            .map_err(|error| Error::invalid(&format!("the data of {}", event.r#type), error))?
        {
            Payload::RunStarted(_) if event.seq > 0 => {
                Err(Error::Invalid(format!("{} starts twice", self.key)))
            }
            Payload::BudgetChanged(changed) => {
                check_budget(&changed.budget).map(|()| Payload::BudgetChanged(changed))
            }
            Payload::RunPaused(_) | Payload::RunResumed(_) if !self.is_open() => {
                Err(Error::Invalid(format!("{} has {} after its end", self.key, event.r#type)))
            }
            payload => Ok(payload),
        }
    }

    /// Returns the spend of an erased run. Fails if its erasure is incomplete.
    pub(super) fn sum_retained_spend(&self) -> Result<Ledger> {
        let incomplete_error =
            || Error::Invalid(format!("the erasure of {} was not over", self.key));
        let (last_event, scrubbed_events) =
            self.events.split_last().ok_or_else(incomplete_error)?;
        if !matches!(last_event.payload, Payload::RunErased(_)) || self.is_open() {
            return Err(incomplete_error());
        }
        scrubbed_events.iter().try_fold(
            Ledger::default(),
            |sum, RecordedEvent { envelope, data, .. }| {
                let is_scrubbed =
                    erasure::is_scrubbed(data, ids::is_engine_type(&envelope.event_type));
                let spend = erasure::parse_retained_spend(data).ok().filter(|_| is_scrubbed);
                Ok(sum + spend.ok_or_else(incomplete_error)?)
            },
        )
    }

    pub fn next_seq(&self) -> u64 {
        self.events.len() as u64
    }

    pub fn find_seq(&self, id: &str) -> Option<u64> {
        self.seqs_by_id.get(id).copied()
    }

    pub fn is_open(&self) -> bool {
        self.completion_id.is_none()
    }

    pub fn is_erased(&self) -> bool {
        self.is_erased
    }

    /// The approximate memory size of the log.
    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    pub fn iter_payloads(&self) -> impl Iterator<Item = &Payload> {
        self.events.iter().map(|event| &event.payload)
    }

    /// The ids of the children that it has started.
    pub fn iter_child_ids(&self) -> impl Iterator<Item = &str> {
        self.iter_payloads().filter_map(|payload| match payload {
            Payload::ChildStarted(child) => Some(&*child.child_run_id),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempt_number_that_could_overflow_is_rejected() {
        let payload = Payload::decode("acme.note", "{}").unwrap();
        for (attempt, is_valid) in [(MAX_ATTEMPT_NUMBER, true), (u32::MAX, false)] {
            let (id, causation_id) = (format!("q:attempt:{attempt}:failed"), "q".into());
            let event = v1::Event { id, causation_id, ..Default::default() };
            assert_eq!(check_attempt_number(&event, &payload).is_ok(), is_valid);
        }
    }
}
