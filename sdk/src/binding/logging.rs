//! Passes the SDK's warnings and errors to the runtime's logger.

use std::{
    fmt,
    sync::{Arc, Once, Weak},
};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tracing::{Event, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use super::Queue;

/// The command queue of each worker in this process, oldest first.
static QUEUES: Mutex<Vec<Weak<Queue<String>>>> = Mutex::new(Vec::new());

pub fn forward_logs(queue: &Arc<Queue<String>>) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let filter = Targets::new().with_target("runlog_sdk", LevelFilter::WARN);
        let subscriber = tracing_subscriber::registry().with(Forwarder.with_filter(filter));
        tracing::subscriber::set_global_default(subscriber).expect("a native module has no other");
    });
    let mut queues = QUEUES.lock();
    queues.retain(|queue| queue.strong_count() > 0);
    queues.push(Arc::downgrade(queue));
}

struct Forwarder;

impl<S: Subscriber> Layer<S> for Forwarder {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Map::new();
        event.record(&mut FieldCollector(&mut fields));
        let level = event.metadata().level().as_str();
        // An event does not say which worker it is from, so all get it and one logs it.
        for (index, queue) in QUEUES.lock().iter().rev().filter_map(Weak::upgrade).enumerate() {
            let command =
                json!({"type": "log", "level": level, "fields": fields, "is_copy": index > 0});
            queue.push(command.to_string());
        }
    }
}

struct FieldCollector<'a>(&'a mut Map<String, Value>);

impl tracing::field::Visit for FieldCollector<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
