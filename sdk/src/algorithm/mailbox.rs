//! Routes a run's events to the futures that await them.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    pin::Pin,
    sync::Arc,
    task::{self, Poll, Waker},
};

use parking_lot::Mutex;

use super::Event;
use crate::catalog::Payload;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Topic {
    /// The result of the request with this id.
    Response(String),
    /// The signals of this type.
    Signal(String),
}

#[derive(Default)]
pub(super) struct Mailbox {
    /// The waker of each future, by topic and creation order, so that the wake order is the same in
    /// a replay.
    wakers: BTreeMap<(Topic, u64), Option<Waker>>,
    buffered_events: HashMap<Topic, VecDeque<Event>>,
    future_count: u64,
}

impl Mailbox {
    /// Buffers a signal until it is awaited, and a response only if its future has not been
    /// dropped.
    pub fn deliver_event(&mut self, event: Event) {
        let topic = match (&event.payload, event.answers()) {
            (Payload::Other { event_type, .. }, _) => Topic::Signal(event_type.clone()),
            (_, Some(request)) => Topic::Response(request.into()),
            (_, None) => return,
        };
        let mut should_buffer = matches!(topic, Topic::Signal(_));
        for (_, waker) in self.wakers.range_mut((topic.clone(), 0)..(topic.clone(), u64::MAX)) {
            should_buffer = true;
            waker.take().into_iter().for_each(Waker::wake);
        }
        if should_buffer {
            self.buffered_events.entry(topic).or_default().push_back(event);
        }
    }

    /// Whether any event could wake the function.
    pub fn is_awaited(&self) -> bool {
        self.wakers.values().any(Option::is_some)
    }
}

/// The result of a request that has been made, or the next signal of a type.
///
/// Dropping it does not stop the request, whose result is then ignored. A signal is consumed only
/// by the future that returns it.
#[must_use = "the request is made whether or not this is awaited"]
pub struct Pending<T> {
    mailbox: Arc<Mutex<Mailbox>>,
    key: (Topic, u64),
    decode_result: fn(Event) -> T,
}

impl<T> Pending<T> {
    pub(super) fn new(
        mailbox: &Arc<Mutex<Mailbox>>,
        topic: Topic,
        decode_result: fn(Event) -> T,
    ) -> Self {
        let mut guard = mailbox.lock();
        guard.future_count += 1;
        let key = (topic, guard.future_count);
        guard.wakers.insert(key.clone(), None);
        Self { mailbox: mailbox.clone(), key, decode_result }
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context) -> Poll<T> {
        let mut mailbox = self.mailbox.lock();
        let event = mailbox.buffered_events.get_mut(&self.key.0).and_then(VecDeque::pop_front);
        mailbox.wakers.insert(self.key.clone(), event.is_none().then(|| task.waker().clone()));
        drop(mailbox);
        event.map_or(Poll::Pending, |event| Poll::Ready((self.decode_result)(event)))
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let mut mailbox = self.mailbox.lock();
        mailbox.wakers.remove(&self.key);
        if let topic @ Topic::Response(_) = &self.key.0 {
            mailbox.buffered_events.remove(topic);
        }
    }
}
