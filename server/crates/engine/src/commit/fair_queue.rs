//! A queue that serves tenants in turn, so that one tenant's backlog does not delay another.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

/// Items of one tenant keep their order.
pub struct FairQueue<T> {
    /// No queue is empty.
    queues: HashMap<Arc<str>, VecDeque<T>>,
    /// The keys of `queues`, in the order in which they are served.
    rotation: VecDeque<Arc<str>>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { queues: HashMap::new(), rotation: VecDeque::new() }
    }
}

impl<T> FairQueue<T> {
    pub fn is_empty(&self) -> bool {
        self.rotation.is_empty()
    }

    pub fn push_back(&mut self, tenant: Arc<str>, item: T) {
        let queue = self.queues.entry(tenant).or_insert_with_key(|tenant| {
            self.rotation.push_back(tenant.clone());
            VecDeque::new()
        });
        queue.push_back(item);
    }

    /// Returns an `item` that was popped but not processed.
    pub fn push_front(&mut self, tenant: Arc<str>, item: T) {
        let queue = self.queues.entry(tenant).or_insert_with_key(|tenant| {
            self.rotation.push_front(tenant.clone());
            VecDeque::new()
        });
        queue.push_front(item);
    }

    pub fn pop_front(&mut self) -> Option<T> {
        let tenant = self.rotation.pop_front()?;
        let queue = self.queues.get_mut(&tenant)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&tenant);
        } else {
            self.rotation.push_back(tenant);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    #[test]
    fn backlog_delays_another_tenant_by_one_item() {
        let mut queue = FairQueue::default();
        (0..1_000).for_each(|item| queue.push_back("busy".into(), item));
        queue.push_back("quiet".into(), -1);
        let items: Vec<_> = iter::from_fn(|| queue.pop_front()).collect();
        assert_eq!(items, [0, -1].into_iter().chain(1..1_000).collect::<Vec<_>>());
        assert!(queue.is_empty());
    }

    #[test]
    fn returned_items_precede_their_tenants_later_items() {
        let mut queue = FairQueue::default();
        queue.push_back("busy".into(), 3);
        for (tenant, item) in [("busy", 2), ("quiet", -1), ("busy", 1)] {
            queue.push_front(tenant.into(), item);
        }
        assert_eq!(iter::from_fn(|| queue.pop_front()).collect::<Vec<_>>(), [-1, 1, 2, 3]);
    }
}
