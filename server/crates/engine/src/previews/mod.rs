//! Streamed text that is not in the log yet. A worker's connection buffers it here until it is
//! committed, and this server's watchers read it as previews.
//!
//! A buffer continues the log from a [`ReplyPosition`], at which the kernel found its lease valid
//! and its text permitted. A watcher reads the buffer only if it has sent the log up to that
//! position, and no later event that could have extended or ended the attempt. So a preview
//! always precedes the event that logs or retracts its text.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runlog_kernel::{Delta, ReplyPosition, state::keys::RunKey};
use runlog_proto::{
    catalog::DELTA_TYPES,
    v1::{self, PreviewKind},
};
use tokio::sync::Notify;

const MIN_COMMIT_INTERVAL: Duration = Duration::from_millis(250);
const MAX_COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// Between those bounds, a server commits the deltas of 1,000 replies a second.
const COMMIT_INTERVAL_PER_REPLY: Duration = Duration::from_millis(1);
/// A larger buffer is not previewed, which bounds a response. Its commit delivers the text.
const MAX_PREVIEW_BYTES: usize = 64 << 10;
/// The approximate size of a delta, excluding its text.
const DELTA_OVERHEAD_BYTES: usize = 128;

#[derive(Default)]
pub struct PreviewRegistry {
    runs: Mutex<HashMap<RunKey, Weak<RunBuffers>>>,
    buffer_count: AtomicUsize,
    next_buffer_id: AtomicU64,
}

/// Shared by a run's writers and readers, and unregistered when the last one is dropped.
struct RunBuffers {
    registry: Arc<PreviewRegistry>,
    run: RunKey,
    buffers: Mutex<BTreeMap<u64, Buffer>>,
    changed: Notify,
}

/// The uncommitted deltas of one lease on one connection, in order.
#[derive(Default)]
struct Buffer {
    /// `None` withholds the deltas from watchers.
    position: Option<ReplyPosition>,
    deltas: Vec<Delta>,
    byte_count: usize,
    /// The deltas up to this number were removed. A worker that reconnects may send them again.
    removed_number: u32,
}

pub fn estimate_delta_bytes(delta: &Delta) -> usize {
    DELTA_OVERHEAD_BYTES + delta.content.count_bytes()
}

impl PreviewRegistry {
    /// Returns the time between two commits of one reply's deltas.
    pub fn get_commit_interval(&self) -> Duration {
        let buffer_count = self.buffer_count.load(Relaxed).try_into().unwrap_or(u32::MAX);
        (COMMIT_INTERVAL_PER_REPLY * buffer_count).clamp(MIN_COMMIT_INTERVAL, MAX_COMMIT_INTERVAL)
    }

    /// Whether a worker of this server is streaming a reply of `run`.
    pub fn is_streaming(&self, run: &RunKey) -> bool {
        let run_buffers = self.runs.lock().get(run).and_then(Weak::upgrade);
        run_buffers.is_some_and(|run_buffers| !run_buffers.buffers.lock().is_empty())
    }

    pub fn create_writer(self: &Arc<Self>, run: &RunKey) -> PreviewWriter {
        self.buffer_count.fetch_add(1, Relaxed);
        PreviewWriter { run: self.open_run(run), id: self.next_buffer_id.fetch_add(1, Relaxed) }
    }

    /// Creates the reader for a watcher that sends the log from `from_seq`.
    pub fn create_reader(
        self: &Arc<Self>,
        run: &RunKey,
        incarnation: u64,
        from_seq: u64,
    ) -> PreviewReader {
        let state = ReaderState {
            incarnation,
            next_seq: from_seq,
            min_seq: from_seq,
            cursors: BTreeMap::new(),
        };
        PreviewReader { run: self.open_run(run), state }
    }

    fn open_run(self: &Arc<Self>, run: &RunKey) -> Arc<RunBuffers> {
        let mut runs = self.runs.lock();
        runs.get(run).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (registry, buffers, changed) = (self.clone(), Mutex::default(), Notify::new());
            let run_buffers = Arc::new(RunBuffers { registry, run: run.clone(), buffers, changed });
            runs.insert(run.clone(), Arc::downgrade(&run_buffers));
            run_buffers
        })
    }
}

impl Drop for RunBuffers {
    fn drop(&mut self) {
        let mut runs = self.registry.runs.lock();
        if runs.get(&self.run).is_some_and(|entry| entry.strong_count() == 0) {
            runs.remove(&self.run);
        }
    }
}

/// Owns one buffer.
pub struct PreviewWriter {
    run: Arc<RunBuffers>,
    id: u64,
}

impl PreviewWriter {
    fn update_buffer<T>(&self, update: impl FnOnce(&mut Buffer) -> T) -> T {
        update(self.run.buffers.lock().entry(self.id).or_default())
    }

    /// Appends `delta` unless it is a duplicate, and returns whether it did.
    pub fn push_delta(&self, delta: Delta) -> bool {
        let mut buffers = self.run.buffers.lock();
        let buffer = buffers.entry(self.id).or_default();
        if delta.number <= buffer.deltas.last().map_or(buffer.removed_number, |last| last.number) {
            return false;
        }
        buffer.byte_count += estimate_delta_bytes(&delta);
        buffer.deltas.push(delta);
        let is_visible = buffer.position.is_some();
        drop(buffers);
        if is_visible {
            self.run.changed.notify_waiters();
        }
        true
    }

    pub fn clone_deltas(&self) -> Vec<Delta> {
        self.update_buffer(|buffer| buffer.deltas.clone())
    }

    pub fn count_bytes(&self) -> usize {
        self.update_buffer(|buffer| buffer.byte_count)
    }

    /// Withholds the buffer from watchers until it gets a new position.
    pub fn clear_position(&self) {
        self.update_buffer(|buffer| buffer.position = None);
    }

    /// Removes the deltas up to `last_number`, and returns their size. The remaining deltas
    /// continue the log from `position`.
    pub fn advance(&self, last_number: u32, position: Option<ReplyPosition>) -> usize {
        let mut buffers = self.run.buffers.lock();
        if let Some(ReplyPosition { request, .. }) = &position {
            // A worker that has reconnected has a buffer on each connection.
            for buffer in buffers.values_mut() {
                buffer.position.take_if(|other| other.request == *request);
            }
        }
        let buffer = buffers.entry(self.id).or_default();
        buffer.removed_number = buffer.removed_number.max(last_number);
        let count = buffer.deltas.partition_point(|delta| delta.number <= last_number);
        let byte_count = buffer.deltas.drain(..count).map(|d| estimate_delta_bytes(&d)).sum();
        buffer.byte_count -= byte_count;
        buffer.position = position;
        if buffer.position.is_some() && !buffer.deltas.is_empty() {
            self.run.changed.notify_waiters();
        }
        byte_count
    }
}

impl Drop for PreviewWriter {
    fn drop(&mut self) {
        self.run.buffers.lock().remove(&self.id);
        self.run.registry.buffer_count.fetch_sub(1, Relaxed);
    }
}

/// One watcher's progress in a run's buffers. It holds no text, so a stalled watcher costs nothing.
pub struct PreviewReader {
    run: Arc<RunBuffers>,
    state: ReaderState,
}

struct ReaderState {
    incarnation: u64,
    /// The seq of the next event that the watcher will send.
    next_seq: u64,
    /// The seq after the last event that is not a delta. Any such event may have ended an attempt.
    min_seq: u64,
    /// By request. Cleared when `min_seq` changes.
    cursors: BTreeMap<String, Cursor>,
}

#[derive(Default)]
struct Cursor {
    /// The seq after the request's last delta event.
    min_seq: u64,
    buffer_id: u64,
    /// The number of the last delta that was sent from that buffer.
    sent_number: u32,
    /// The position to which `offsets` refers. `None` if they must be computed.
    position_seq: Option<u64>,
    /// The uncommitted bytes that were sent, by kind and call index.
    offsets: BTreeMap<(PreviewKind, u32), u32>,
}

impl PreviewReader {
    /// Records that the watcher has sent `events`.
    pub fn observe_events(&mut self, events: &[v1::Event]) {
        let state = &mut self.state;
        for event in events {
            state.next_seq = event.seq + 1;
            if DELTA_TYPES.contains(&event.r#type.as_str()) {
                state.cursors.entry(event.causation_id.clone()).or_default().min_seq =
                    event.seq + 1;
            } else {
                state.min_seq = event.seq + 1;
                state.cursors.clear();
            }
        }
    }

    /// Waits for text that the watcher has not sent. It is cancel safe.
    pub async fn wait_for_previews(&mut self) -> Vec<v1::Preview> {
        loop {
            let changed = pin!(self.run.changed.notified());
            let previews = self.state.read_previews(&self.run.buffers.lock());
            if !previews.is_empty() {
                return previews;
            }
            changed.await;
        }
    }
}

impl ReaderState {
    fn read_previews(&mut self, buffers: &BTreeMap<u64, Buffer>) -> Vec<v1::Preview> {
        let (mut previews, mut byte_count) = (Vec::new(), 0);
        for (id, buffer) in buffers {
            let Some(position) = &buffer.position else { continue };
            let is_current = position.incarnation == self.incarnation
                && (self.min_seq..=self.next_seq).contains(&position.next_seq);
            if !is_current || buffer.byte_count > MAX_PREVIEW_BYTES {
                continue;
            }
            let cursor = match self.cursors.get_mut(&position.request) {
                Some(cursor) => cursor,
                None => self.cursors.entry(position.request.clone()).or_default(),
            };
            if cursor.min_seq <= position.next_seq {
                byte_count += cursor.read_deltas(*id, position, &buffer.deltas, &mut previews);
            }
            if byte_count > MAX_PREVIEW_BYTES {
                break;
            }
        }
        previews
    }
}

impl Cursor {
    /// Appends the unsent `deltas` of the buffer `buffer_id` to `previews`, and returns their size.
    fn read_deltas(
        &mut self,
        buffer_id: u64,
        position: &ReplyPosition,
        deltas: &[Delta],
        previews: &mut Vec<v1::Preview>,
    ) -> usize {
        if self.buffer_id != buffer_id {
            *self = Self { min_seq: self.min_seq, buffer_id, ..Self::default() };
        }
        let (sent, unsent) =
            deltas.split_at(deltas.partition_point(|d| d.number <= self.sent_number));
        if self.position_seq.replace(position.next_seq) != Some(position.next_seq) {
            self.offsets.clear();
            for (kind, call_index, _, text) in sent.iter().flat_map(list_fragments) {
                *self.offsets.entry((kind, call_index)).or_default() += text.len() as u32;
            }
        }
        let first_index = previews.len();
        for (kind, call_index, tool, text) in unsent.iter().flat_map(list_fragments) {
            let offset = self.offsets.entry((kind, call_index)).or_default();
            match previews[first_index..].last_mut() {
                Some(last)
                    if (last.kind(), last.call_index, &*last.tool) == (kind, call_index, tool) =>
                {
                    last.text.push_str(text)
                }
                _ => previews.push(v1::Preview {
                    request: position.request.clone(),
                    attempt: position.attempt,
                    kind: kind.into(),
                    offset: *offset,
                    text: text.into(),
                    call_index,
                    tool: tool.into(),
                }),
            }
            *offset += text.len() as u32;
        }
        self.sent_number = unsent.last().map_or(self.sent_number, |delta| delta.number);
        unsent.iter().map(estimate_delta_bytes).sum()
    }
}

/// Lists the kind, call index, tool name and text of each part of `delta`, in the log's order.
fn list_fragments(delta: &Delta) -> impl Iterator<Item = (PreviewKind, u32, &str, &str)> {
    let content = &delta.content;
    let texts = [(PreviewKind::Reasoning, &content.reasoning), (PreviewKind::Text, &content.text)];
    let texts = texts.into_iter().filter(|(_, text)| !text.is_empty());
    let calls = content.calls.iter();
    texts
        .map(|(kind, text)| (kind, 0, "", text.as_str()))
        .chain(calls.map(|call| (PreviewKind::Arguments, call.index, &*call.name, &*call.text)))
}

#[cfg(test)]
mod tests;
