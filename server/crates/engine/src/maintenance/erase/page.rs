//! Computes the scrubbed form of one page of a log, and collects what its events reference.

use std::{collections::BTreeMap, sync::Arc};

use runlog_common::error::{Error, Result};
use runlog_kernel::{
    get_spend,
    state::{
        TransactionBuffer,
        erasure::build_scrubbed_data,
        keys::RunKey,
        log::{StoredData, StoredEvent},
        run_record::RunRecord,
    },
};
use runlog_proto::{
    catalog::{Ledger, Payload},
    ids,
};

use crate::Engine;

/// One step reads and rewrites at most this many log values, and about `MAX_PAGE_BYTES` of data.
pub const MAX_PAGE_BATCHES: usize = 16;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// The part of a log that one erasure step processes.
#[derive(Default)]
pub struct ScrubPage {
    /// The scrubbed data of each event, by seq.
    pub scrubbed_data: BTreeMap<u64, Arc<str>>,
    pub blob_count: u64,
    pub children: Vec<RunKey>,
    pub state_ids: Vec<String>,
    pub providers: Vec<String>,
    pub next_seq: u64,
    pub is_last: bool,
}

/// Loads the payload of `event`, or returns `None` if a scrub retains none of it.
pub fn load_retained_payload(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    event: &StoredEvent,
) -> Result<Option<Payload>> {
    let event_type = &*event.envelope.event_type;
    // Nothing is retained of a request, which has references. Two summaries may share a blob that is
    // already deleted.
    let retains_nothing = event.has_references() || event_type == "aaa.session.summary";
    if retains_nothing || !ids::is_engine_type(event_type) {
        return Ok(None);
    }
    let payload = Payload::decode(event_type, &event.load_data(buffer, run, &[])?);
    let corruption_error =
        |error| Error::Corrupt(format!("event {} of {run}: {error}", event.envelope.seq));
    payload.map(Some).map_err(corruption_error)
}

impl Engine {
    /// Builds a page from the leading `events`. Returns `None` if `run` no longer exists.
    pub(super) fn build_scrub_page(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        events: &[StoredEvent],
    ) -> Result<Option<ScrubPage>> {
        let Some(record) = RunRecord::find(buffer, run)? else { return Ok(None) };
        let (mut page, mut total_bytes, mut payloads) = (ScrubPage::default(), 0, Vec::new());
        for event in events {
            if total_bytes > MAX_PAGE_BYTES {
                break;
            }
            (total_bytes, page.next_seq) =
                (total_bytes + event.count_data_bytes(&[]), event.envelope.seq + 1);
            let needs_scrub = !event.is_scrubbed();
            if needs_scrub || event.envelope.event_type == "aaa.child.started" {
                payloads.push((event, needs_scrub, load_retained_payload(buffer, run, event)));
            }
        }
        // Errors are checked only here, so that all missing blobs are fetched in one round.
        for (event, needs_scrub, payload) in payloads {
            let payload = payload?;
            match &payload {
                Some(Payload::ChildStarted(child)) => {
                    page.children.push(run.with_id(&*child.child_run_id))
                }
                Some(Payload::LlmCompleted(reply)) => page.state_ids.extend(reply.state_id.clone()),
                Some(Payload::StateUnused(unused_state)) => {
                    page.state_ids.push(unused_state.state_id.clone())
                }
                _ => {}
            }
            if needs_scrub {
                let spend = payload.as_ref().map_or_else(Ledger::default, get_spend);
                page.scrubbed_data
                    .insert(event.envelope.seq, build_scrubbed_data(payload.as_ref(), spend));
                page.blob_count += u64::from(matches!(event.data, StoredData::Blob { .. }));
            }
        }
        if !page.state_ids.is_empty() {
            let definition = self.definitions.load(buffer, &run.tenant, &record.definition_hash)?;
            let models = definition.resolved.models.values();
            page.providers = models.map(|model| model.provider.clone()).collect();
            if definition.file.algorithm.get_requirements().allows_any_model {
                page.providers.extend(self.config().providers.keys().cloned());
                page.providers.sort();
            }
            page.providers.dedup();
        }
        page.is_last = events.is_empty() || page.next_seq >= record.next_seq;
        Ok(Some(page))
    }
}
