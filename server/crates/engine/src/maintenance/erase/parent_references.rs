//! Scrubs a surviving parent's copies of an erased child's data: its outcome and, for a turn, its
//! text.

use std::collections::BTreeMap;

use runlog_common::error::{Result, try_collect_all};
use runlog_kernel::{
    get_spend,
    state::{
        TransactionBuffer, blob,
        erasure::build_scrubbed_data,
        keys::RunKey,
        log::{self, StoredData, StoredEvent},
        run_record::RunRecord,
    },
};
use runlog_proto::{
    catalog::{Ledger, Payload},
    guard, ids,
};

use super::page::{MAX_PAGE_BATCHES, load_retained_payload};

/// The seq of the session message that started the run, if it is a turn.
fn get_message_seq(record: &RunRecord) -> Option<u64> {
    let (history, parent) = (&record.turn.as_ref()?.history, record.ancestors.last()?);
    (*history.session_id == *parent.id).then_some(history.next_seq)
}

/// The seq of the first copy in the parent's log.
pub fn find_first_seq(buffer: &mut TransactionBuffer, run: &RunKey) -> Result<Option<u64>> {
    let record = RunRecord::load(buffer, run)?;
    Ok(get_message_seq(&record).or(record.parent_completion_seq))
}

/// Scrubs the copies in the page of the parent's log that starts at `seq`. Returns the first seq of
/// the next page.
pub fn scrub_page(buffer: &mut TransactionBuffer, run: &RunKey, seq: u64) -> Result<Option<u64>> {
    let record = RunRecord::load(buffer, run)?;
    let Some(parent) = record.ancestors.last().map(|parent| run.with_id(parent.id.clone())) else {
        return Ok(None);
    };
    let (message_event_seq, completion_id) = (get_message_seq(&record), ids::end_of_child(&run.id));
    let redaction_id = message_event_seq.map(|seq| guard::task_redacted_id(&parent.id, seq));
    let turn_event_prefix = format!("{}:{}:", parent.id, record.tag.as_deref().unwrap_or_default());
    // Any later summary may include a turn's content.
    let is_copy = |event: &&StoredEvent| match &*event.envelope.event_type {
        "aaa.child.completed" => event.envelope.id == completion_id,
        "aaa.session.message" => Some(event.envelope.seq) == message_event_seq,
        "runlog.task.redacted" => redaction_id.as_ref() == Some(&event.envelope.id),
        "runlog.session.steered" | "runlog.session.answered" => {
            event.envelope.id.starts_with(&turn_event_prefix)
        }
        "aaa.session.reply" => event.envelope.cause == completion_id,
        "aaa.session.summary" => message_event_seq.is_some(),
        _ => false,
    };
    // The events in a record's tail cannot be rewritten.
    let mut parent_record = RunRecord::load(buffer, &parent)?;
    parent_record.log_tail.checkpoint(buffer, &parent);
    parent_record.store(buffer, &parent);
    let events = log::read_events(buffer, &parent, seq, MAX_PAGE_BATCHES)?;
    let mut copies = Vec::from_iter(events.iter().filter(is_copy).cloned());
    let mut batch_count = MAX_PAGE_BATCHES;
    if message_event_seq.is_some() {
        let queued_messages = list_queued_messages(buffer, &parent, &copies)?;
        for message in &queued_messages {
            scrub_events(buffer, &parent, std::slice::from_ref(message), message.envelope.seq, 1)?;
        }
        // Each of those rewrites can split a value of this page in two.
        batch_count += queued_messages.len();
        // An event must be listed once, because its scrub removes its blob.
        let redactions = list_orphaned_redactions(buffer, &parent, &events)?;
        copies.extend(redactions.into_iter().filter(|event| !is_copy(&event)));
    }
    scrub_events(buffer, &parent, &copies, seq, batch_count)?;
    let mut parent_record = RunRecord::load(buffer, &parent)?;
    parent_record.scrub_count += 1;
    if let Some(session) = parent_record.session.as_mut().filter(|_| message_event_seq.is_some()) {
        (session.summary_seq, session.state_id) = (None, None);
    }
    let (is_parent_root, end_seq) = (parent_record.ancestors.is_empty(), parent_record.next_seq);
    parent_record.store(buffer, &parent);
    if !is_parent_root {
        invalidate_history(buffer, &run.with_id(record.get_root_id(run).clone()))?;
    }
    buffer.set(parent.erased_child_key(&run.id), Default::default());
    let next_seq = events.last().map(|last_event| last_event.envelope.seq + 1);
    Ok(next_seq.filter(|next_seq| message_event_seq.is_some() && *next_seq < end_seq))
}

/// Scrubs `events`, which are in the `batch_count` log batches from `seq`.
fn scrub_events(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    events: &[StoredEvent],
    seq: u64,
    batch_count: usize,
) -> Result<()> {
    let mut replacements = BTreeMap::new();
    for event in events.iter().filter(|event| !event.is_scrubbed()) {
        let payload = load_retained_payload(buffer, run, event)?;
        let spend = payload.as_ref().map_or_else(Ledger::default, get_spend);
        replacements.insert(event.envelope.seq, build_scrubbed_data(payload.as_ref(), spend));
        if let StoredData::Blob { hash, .. } = &event.data {
            blob::remove(buffer, run.blob_key(hash));
        }
    }
    log::rewrite_events(buffer, run, seq, batch_count, &replacements)
}

/// The `runlog.session.queued` events of the messages among `copies`. They precede the turn's own
/// events by any distance.
fn list_queued_messages(
    buffer: &mut TransactionBuffer,
    session: &RunKey,
    copies: &[StoredEvent],
) -> Result<Vec<StoredEvent>> {
    let mut seqs = Vec::new();
    for event in copies.iter().filter(|event| !event.is_scrubbed()) {
        match load_retained_payload(buffer, session, event)? {
            Some(Payload::SessionMessage(message)) => seqs.extend(message.queued_seq),
            Some(Payload::SessionSteered(message)) => seqs.push(message.queued_seq),
            _ => {}
        }
    }
    try_collect_all(seqs.into_iter().map(|seq| log::read_event(buffer, session, seq)))
}

/// The redacted forms, among `events`, of the queued messages that have been scrubbed.
fn list_orphaned_redactions(
    buffer: &mut TransactionBuffer,
    session: &RunKey,
    events: &[StoredEvent],
) -> Result<Vec<StoredEvent>> {
    let mut redactions = Vec::new();
    for event in events
        .iter()
        .filter(|event| event.envelope.event_type == "runlog.task.redacted" && !event.is_scrubbed())
    {
        if let Some(Payload::TaskRedacted(task)) = load_retained_payload(buffer, session, event)?
            && log::read_event(buffer, session, task.seq)?.is_scrubbed()
        {
            redactions.push(event.clone());
        }
    }
    Ok(redactions)
}

/// If `root` is a session, its history includes the calls of its turns' descendants. Invalidating
/// it prevents workers and providers from reusing a cached copy.
fn invalidate_history(buffer: &mut TransactionBuffer, root: &RunKey) -> Result<()> {
    let mut record = RunRecord::load(buffer, root)?;
    if let Some(session) = &mut record.session {
        (session.summary_seq, session.state_id) = (None, None);
        record.scrub_count += 1;
        record.store(buffer, root);
    }
    Ok(())
}
