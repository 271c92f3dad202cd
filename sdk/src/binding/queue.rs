//! A queue from Rust threads to an event loop.

use std::mem;

use parking_lot::Mutex;

pub struct Queue<T> {
    items: Mutex<Vec<T>>,
    notify: Box<dyn Fn() + Send + Sync>,
}

impl<T> Queue<T> {
    /// `notify` is called when the queue stops being empty.
    pub fn new(notify: impl Fn() + Send + Sync + 'static) -> Self {
        Self { items: Mutex::default(), notify: Box::new(notify) }
    }

    pub fn push(&self, item: T) {
        let mut items = self.items.lock();
        items.push(item);
        let is_first = items.len() == 1;
        drop(items);
        if is_first {
            self.notify_reader();
        }
    }

    pub(super) fn notify_reader(&self) {
        (self.notify)();
    }

    pub fn take_items(&self) -> Vec<T> {
        mem::take(&mut self.items.lock())
    }
}
