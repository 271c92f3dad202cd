//! Appending to a run's log, and reading it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use runlog_common::error::{Error, Result};
use runlog_config::Scope;
use runlog_kernel::{
    Command, EventDraft, Reply,
    state::{TransactionBuffer, keys::RunKey, log, run_record::RunRecord},
};
use runlog_proto::{Json, catalog::Payload, ids, limits::MAX_INLINE_BYTES, v1};
use runlog_sdk::payload_memory::{Reservation, Stage};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{decisions::check_awaits_approver, input};
use crate::{Caller, Engine, ResponseStream};

/// The maximum number of log batches that one page scans.
const MAX_PAGE_BATCHES: usize = 128;
/// The approximate encoded size of an event's envelope, excluding its strings.
const ENVELOPE_BYTES: usize = 512;

pub(crate) struct EventPage {
    pub events: Vec<v1::Event>,
    pub next_seq: u64,
    pub record: RunRecord,
    /// The encoded run record, used to wait for a change.
    pub encoded_record: Option<Bytes>,
}

/// Rejects fields that the command would ignore, since the sender may rely on them.
fn check_command_fields(event_type: &str, data: &Json) -> Result<()> {
    let allowed_fields: &[&str] = match event_type {
        "aaa.run.cancel" => &["reason"],
        "aaa.approval.granted" => &["call_id", "reason", "arguments"],
        _ => &["call_id", "reason"],
    };
    let fields: BTreeMap<String, Json> =
        data.decode().map_err(|error| Error::invalid("data", error))?;
    match fields.keys().find(|name| !allowed_fields.contains(&name.as_str())) {
        Some(name) => Err(Error::invalid(
            "data",
            format_args!("{event_type} takes the fields {allowed_fields:?}, and not {name:?}"),
        )),
        None => Ok(()),
    }
}

const CHUNK_TIMEOUT: Duration = Duration::from_secs(30);

impl Engine {
    pub async fn append(
        &self,
        caller: &Caller,
        request: v1::AppendRequest,
    ) -> Result<v1::AppendResponse> {
        let run = caller.build_run_key(&request.run_id)?;
        if let Some(reserved_event) =
            request.events.iter().find(|event| ids::is_engine_type(&event.r#type))
        {
            let message = format!(
                "{:?} is reserved: use a prefix of your own, not `aaa.` or `runlog.`",
                reserved_event.r#type
            );
            return Err(Error::invalid("type", message));
        }
        let upload_ids = input::list_upload_ids(&request.events);
        let _memory = self.reserve_uploads(&caller.tenant, &upload_ids).await?;
        let drafts = self.parse_drafts(&caller.tenant, request.events).await?;
        let events = self.append_drafts(run, drafts, request.expected_seq).await?;
        self.delete_uploads(&caller.tenant, &upload_ids).await;
        Ok(v1::AppendResponse { events })
    }

    pub(crate) async fn append_drafts(
        &self,
        run: RunKey,
        mut drafts: Vec<EventDraft>,
        expected_seq: Option<u64>,
    ) -> Result<Vec<v1::Event>> {
        drafts
            .iter_mut()
            .filter(|draft| draft.id.is_empty())
            .for_each(|draft| draft.id = self.generate_id());
        match self.try_execute_command(Command::Append { run, drafts, expected_seq }).await? {
            Reply::Events(events) => Ok(events),
            _ => unreachable!("Append replies with Reply::Events"),
        }
    }

    pub async fn signal(
        &self,
        caller: &Caller,
        request: v1::SignalRequest,
    ) -> Result<v1::SignalResponse> {
        let v1::SignalRequest { run_id, r#type, data, id, payload_id } = request;
        let is_command = ["aaa.approval.granted", "aaa.approval.denied", "aaa.run.cancel"]
            .contains(&r#type.as_str());
        if !is_command {
            let events =
                vec![v1::NewEvent { id, r#type, data, payload_id, causation_id: String::new() }];
            let mut response = self
                .append(caller, v1::AppendRequest { run_id, events, expected_seq: None })
                .await?;
            return Ok(v1::SignalResponse { event: response.events.pop() });
        }
        let data = self.resolve_payload(&caller.tenant, data, &payload_id).await?;
        let data = input::parse_object("data", &data)?;
        check_command_fields(&r#type, &data)?;
        let payload = Payload::decode(&r#type, data.as_str());
        let granted = matches!(payload, Ok(Payload::ApprovalGranted(_)));
        match payload.map_err(|error| Error::invalid("data", error))? {
            Payload::ApprovalGranted(decision) | Payload::ApprovalDenied(decision) => {
                let (call_id, reason) = (decision.call_id, decision.reason.unwrap_or_default());
                let arguments = decision.arguments.map(|json| json.to_string()).unwrap_or_default();
                self.resolve_approval(
                    caller,
                    v1::ResolveApprovalRequest { run_id, call_id, granted, reason, arguments },
                )
                .await?;
            }
            Payload::RunCancel(cancel) => {
                let reason = cancel.reason.unwrap_or_default();
                self.cancel_run(caller, v1::CancelRunRequest { run_id, reason }).await?;
            }
            _ => unreachable!("only these types are commands"),
        }
        Ok(v1::SignalResponse { event: None })
    }

    /// Converts `stored_events` to protobuf events until `remaining_bytes` reaches 0.
    pub(crate) fn convert_events(
        &self,
        buffer: &mut TransactionBuffer,
        (key, record): (&RunKey, &RunRecord),
        stored_events: impl IntoIterator<Item = log::StoredEvent>,
        remaining_bytes: &mut usize,
    ) -> Result<Vec<v1::Event>> {
        let definition = self.definitions.load(buffer, &key.tenant, &record.definition_hash)?;
        let fragments = &definition.resolved.fragments;
        let mut events = Vec::new();
        for event in stored_events {
            if *remaining_bytes == 0 {
                break;
            }
            let size =
                Some(event.count_data_bytes(fragments)).filter(|size| *size <= MAX_INLINE_BYTES);
            let string_bytes = record.meta.len()
                + 2 * key.id.len()
                + event.envelope.id.len()
                + event.envelope.cause.len();
            *remaining_bytes =
                remaining_bytes.saturating_sub(size.unwrap_or(0) + string_bytes + ENVELOPE_BYTES);
            let data = size.map(|_| event.load_data(buffer, key, fragments)).transpose();
            events.push(data.map(|data| event.envelope.into_event(key, record, data)));
        }
        // Errors are checked only here, so that all missing blobs are fetched in one round.
        events.into_iter().collect()
    }

    pub(crate) async fn read_event_page(
        &self,
        key: &RunKey,
        from_seq: u64,
        max_bytes: usize,
        types: &[String],
    ) -> Result<EventPage> {
        let transaction = self.db.run_transaction(|buffer| {
            let stored_events = log::read_events(buffer, key, from_seq, MAX_PAGE_BATCHES)?;
            let record = RunRecord::load(buffer, key)?;
            let scan_end_seq =
                stored_events.last().map_or(from_seq, |last_event| last_event.envelope.seq + 1);
            let matches_types = |event: &log::StoredEvent| {
                types.is_empty()
                    || types.iter().any(|pattern| ids::matches(pattern, &event.envelope.event_type))
            };
            let mut remaining_bytes = max_bytes;
            let events = self.convert_events(
                buffer,
                (key, &record),
                stored_events.into_iter().filter(matches_types),
                &mut remaining_bytes,
            )?;
            let next_seq = events
                .last()
                .filter(|_| remaining_bytes == 0)
                .map_or(scan_end_seq, |last_event| last_event.seq + 1);
            Ok(EventPage {
                events,
                next_seq,
                record,
                encoded_record: buffer.get(&key.record_key()),
            })
        });
        transaction.await
    }

    pub async fn read_events(
        &self,
        caller: &Caller,
        request: v1::ReadEventsRequest,
    ) -> Result<v1::ReadEventsResponse> {
        if !request.types.is_empty() {
            input::check_patterns(&request.types)?;
        }
        let max_bytes = Some(request.max_bytes as usize)
            .filter(|byte_count| (1..MAX_INLINE_BYTES).contains(byte_count));
        let (key, max_bytes) =
            (caller.build_run_key(&request.run_id)?, max_bytes.unwrap_or(MAX_INLINE_BYTES));
        let EventPage { events, next_seq, record, .. } =
            self.read_event_page(&key, request.from_seq, max_bytes, &request.types).await?;
        Ok(v1::ReadEventsResponse { events, next_seq, more: next_seq < record.next_seq })
    }

    /// Returns the data of one event, and its reservation of payload memory.
    pub async fn load_payload(
        &self,
        caller: &Caller,
        request: v1::ReadPayloadRequest,
    ) -> Result<(String, Reservation)> {
        let key = caller.build_run_key(&request.run_id)?;
        let find_event = |buffer: &mut TransactionBuffer| {
            let record = RunRecord::load(buffer, &key)?;
            if request.seq >= record.next_seq {
                return Err(Error::NotFound(format!("{key} has no event {}", request.seq)));
            }
            let definition = self.definitions.load(buffer, &key.tenant, &record.definition_hash)?;
            Ok((log::read_event(buffer, &key, request.seq)?, definition))
        };
        let size = self
            .db
            .run_transaction(|buffer| Ok(find_event(buffer)?.0.count_data_bytes(&[])))
            .await?;
        let mut reservation = Reservation::new(Stage::Download);
        reservation.grow(size).await;
        let can_read_log =
            [Scope::Read, Scope::Work, Scope::Pool].iter().any(|scope| caller.has_scope(*scope));
        let data = self.db.run_transaction(|buffer| {
            let (event, definition) = find_event(buffer)?;
            let data = event.load_data(buffer, &key, &definition.resolved.fragments)?;
            if !can_read_log {
                check_awaits_approver(buffer, &key, &event.envelope, &data)?;
            }
            Ok(data)
        });
        Ok((data.await?, reservation))
    }

    pub async fn read_payload(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::ReadPayloadRequest,
    ) -> Result<ResponseStream<v1::ReadPayloadResponse>> {
        let (data, reservation) = self.load_payload(caller, request).await?;
        // A separate task sends the chunks, so that a client that stops reading does not hold the
        // memory reservation.
        let (sender, receiver) = mpsc::channel(1);
        let chunk_count = data.len().div_ceil(MAX_INLINE_BYTES);
        self.spawn(async move {
            for chunk in data.as_bytes().chunks(MAX_INLINE_BYTES) {
                let response = v1::ReadPayloadResponse { chunk: chunk.to_vec() };
                if sender.send_timeout(Ok(response), CHUNK_TIMEOUT).await.is_err() {
                    break;
                }
            }
            drop(reservation);
        });
        let interruption_error = Err(Error::Unavailable("the download was interrupted".into()));
        let chunks = ReceiverStream::new(receiver).chain(stream::iter([interruption_error]));
        Ok(chunks.take(chunk_count).boxed())
    }
}
