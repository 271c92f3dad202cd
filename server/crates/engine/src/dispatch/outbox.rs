//! The queue of messages to send to one worker.

use std::collections::VecDeque;

use parking_lot::Mutex;
use runlog_common::error::{Error, Result};
use runlog_kernel::LeasedTask;
use runlog_proto::{limits::MAX_INLINE_BYTES, v1};
use tokio::sync::Notify;

use super::tool_lists::SentToolLists;

/// While this many bytes are unread, the worker is granted no tasks and its requests are not read.
const MAX_UNREAD_BYTES: usize = 8 << 20;
/// The approximate size of an item, excluding an event's data and meta.
const ITEM_OVERHEAD_BYTES: usize = 2048;

pub enum OutboxItem {
    Task(Box<LeasedTask>),
    Revoked(String),
    Receipt(v1::Receipt),
    /// The run's incarnation.
    EndedRun(u64),
}

impl OutboxItem {
    fn estimate_bytes(&self) -> usize {
        let Self::Task(task) = self else { return ITEM_OVERHEAD_BYTES };
        let event = task.message.event.as_ref();
        ITEM_OVERHEAD_BYTES
            + event.map_or(0, |event| event.data.len() + event.meta.len())
            + task.omitted_tools.as_ref().map_or(0, |tools| tools.get_json().len())
    }
}

#[derive(Default)]
pub struct Outbox {
    state: Mutex<OutboxState>,
    item_added: Notify,
    item_removed: Notify,
}

#[derive(Default)]
struct OutboxState {
    items: VecDeque<OutboxItem>,
    pending_bytes: usize,
    /// The stream's final status, which follows the remaining items.
    final_status: Option<Result<()>>,
    /// Present if the worker caches tool lists.
    sent_tool_lists: Option<SentToolLists>,
}

impl Outbox {
    pub fn enable_tool_lists(&self) {
        self.state.lock().sent_tool_lists = Some(SentToolLists::default());
    }

    pub fn push(&self, item: OutboxItem) {
        let mut state = self.state.lock();
        if state.final_status.is_none() {
            state.pending_bytes += item.estimate_bytes();
            state.items.push_back(item);
            self.item_added.notify_one();
        }
    }

    pub fn finish(&self) {
        self.close(Ok(()));
    }

    pub fn fail(&self, error: Error) {
        self.close(Err(error));
    }

    fn close(&self, status: Result<()>) {
        self.state.lock().final_status.get_or_insert(status);
        self.item_added.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().final_status.is_some()
    }

    pub fn is_accepting(&self) -> bool {
        let state = self.state.lock();
        state.final_status.is_none() && state.pending_bytes < MAX_UNREAD_BYTES
    }

    pub async fn wait_for_capacity(&self) {
        while self.state.lock().pending_bytes >= MAX_UNREAD_BYTES {
            self.item_removed.notified().await;
        }
    }

    /// Waits for items, and returns as many as fit in one message. Returns `None` at the end of the
    /// stream.
    pub async fn wait_for_response(&self) -> Result<Option<v1::WorkResponse>> {
        loop {
            if let Some(response) = self.try_take_response() {
                return response;
            }
            self.item_added.notified().await;
        }
    }

    fn try_take_response(&self) -> Option<Result<Option<v1::WorkResponse>>> {
        let mut state = self.state.lock();
        if state.items.is_empty() {
            return state.final_status.clone().map(|status| status.map(|()| None));
        }
        let (mut response, initial_bytes) = (v1::WorkResponse::default(), state.pending_bytes);
        while initial_bytes - state.pending_bytes < MAX_INLINE_BYTES
            && let Some(item) = state.items.pop_front()
        {
            state.pending_bytes -= item.estimate_bytes();
            match item {
                OutboxItem::Task(task) => response.tasks.push(match &mut state.sent_tool_lists {
                    Some(sent_tool_lists) => sent_tool_lists.build_message(*task),
                    None => task.into_complete_message(),
                }),
                OutboxItem::Revoked(lease) => response.revoked.push(lease),
                OutboxItem::Receipt(receipt) => response.receipts.push(receipt),
                OutboxItem::EndedRun(incarnation) => response.ended_runs.push(incarnation),
            }
        }
        self.item_removed.notify_one();
        Some(Ok(Some(response)))
    }
}
