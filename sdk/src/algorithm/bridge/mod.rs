//! Durable functions in another language's runtime, which Rust neither polls nor calls.

mod command_queue;
mod commands;
mod conversations;
mod journal;
mod machine;
mod requests;
mod signals;
mod step_slot;
mod wakeups;

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use foldhash::HashMap;
use parking_lot::Mutex;

pub use self::commands::{Command, Resolution};
use self::{
    command_queue::CommandQueue,
    journal::Journal,
    machine::{ForeignMachine, Instance},
    requests::{Completion, Request},
    step_slot::StepSlot,
    wakeups::Wakeups,
};
use super::{
    durable::list_event_types,
    program::{MachineFactory, build_group},
};
use crate::{Code, Error, Group, Json, Result};

/// The boundary between the SDK and a foreign runtime: a queue of commands for the runtime, and
/// methods through which it answers. All are synchronous and thread-safe, and need no tokio context.
///
/// An *instance* is one execution of a function from its start. The requests and results
/// are JSON, in the forms that `docs/bindings.md` lists.
#[derive(Clone)]
pub struct Bridge(Arc<Shared>);

struct Shared {
    notify: Box<dyn Fn() + Send + Sync>,
    commands: Mutex<CommandQueue>,
    instances: Mutex<HashMap<u64, Weak<Instance>>>,
    /// The closures that are running.
    step_tasks: Mutex<HashMap<u64, Arc<StepSlot>>>,
    last_id: AtomicU64,
    wakeups: Arc<Wakeups>,
}

impl Group {
    /// Serves the runs of `agent`, whose definition has `algorithm: external`, with a durable
    /// function in the runtime behind `bridge`.
    pub fn foreign(agent: &str, bridge: &Bridge) -> Self {
        let (bridge, name) = (bridge.clone(), agent.to_owned());
        let factory = MachineFactory::Foreign(Box::new(move |run, tenant| {
            Box::new(ForeignMachine::new(&bridge, &name, run, tenant))
        }));
        build_group(agent, list_event_types(), true, factory)
    }
}

impl Bridge {
    /// `notify` is called when there are commands to take, from any thread and also from within
    /// these methods. It must not block.
    pub fn new(notify: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared {
            notify: Box::new(notify),
            commands: Mutex::default(),
            instances: Mutex::default(),
            step_tasks: Mutex::default(),
            last_id: AtomicU64::new(0),
            wakeups: Arc::default(),
        }))
    }

    /// The commands must be applied in order. If they include a step, [`Self::flush`] must follow.
    pub fn take_commands(&self) -> Vec<Command> {
        self.0.commands.lock().take_commands()
    }

    /// Makes a request, and returns the handle that its `resolve` command will name.
    pub fn request(&self, instance: u64, request: &str) -> Result<u64> {
        let (request, handle) = (Request::parse(request)?, self.generate_id());
        self.get_instance(instance)?.update(|journal| journal.add_request(handle, request))?;
        Ok(handle)
    }

    /// The function no longer awaits `handle`, and has not received its value. The work continues,
    /// and a signal stays unconsumed. A replay withholds the value too.
    pub fn cancel_request(&self, instance: u64, handle: u64) {
        if let Ok(instance) = self.get_instance(instance) {
            instance.update(|journal| journal.cancel_request(handle));
        }
    }

    /// Logs and returns the JSON `value`. A replay returns the one that was logged for this use of
    /// `name`.
    pub fn record(&self, instance: u64, name: &str, value: &str) -> Result<String> {
        let value = Json::parse(value)
            .map_err(|error| Error::invalid_argument(format!("value: {error}")))?;
        let value = self.get_instance(instance)?.update(|journal| journal.record(name, value))?;
        Ok(value.as_str().into())
    }

    /// As [`Context::changed`](super::Context::changed).
    pub fn changed(&self, instance: u64, label: &str) -> Result<bool> {
        self.get_instance(instance)?.update(|journal| journal.check_change(label))
    }

    /// The function cannot progress. `number` is that of the last command applied to `instance`.
    pub fn report_idle(&self, instance: u64, number: u64) {
        if let Ok(instance) = self.get_instance(instance) {
            instance.update_and_defer_wakeup(|journal| journal.set_idle(number));
        }
    }

    /// The function has returned or raised an error.
    pub fn finish(&self, instance: u64, result: &str) -> Result<()> {
        let outcome = Completion::parse(result)?.into_outcome();
        self.get_instance(instance)?.update_and_defer_wakeup(|journal| journal.finish(outcome))
    }

    /// The runtime is shutting down and has cancelled the function. Nothing is logged, its lease is
    /// released, and its running steps may still finish.
    pub fn abandon(&self, instance: u64) {
        if let Ok(instance) = self.get_instance(instance) {
            instance.update(Journal::abandon);
        }
    }

    /// The closure of a `run_step` command has returned or raised an error.
    pub fn finish_step(&self, task: u64, result: &str) -> Result<()> {
        let result = Completion::parse(result)?.into_step_result()?;
        let mut step_tasks = self.0.step_tasks.lock();
        let (slot, is_last) = (step_tasks.remove(&task), step_tasks.is_empty());
        drop(step_tasks);
        if let Some(waker) = slot.and_then(|slot| slot.set_result(result)) {
            self.0.wakeups.schedule_wakeup(move || waker.wake());
        }
        if is_last {
            self.0.wakeups.flush();
        }
        Ok(())
    }

    /// The event loop has run its ready callbacks, and can take more steps. Without this, the worker
    /// acts on [`Self::report_idle`], [`Self::finish`] and [`Self::finish_step`] up to 10 ms later.
    pub fn flush(&self) {
        self.0.wakeups.flush();
        self.update_queue(CommandQueue::start_next_group);
    }

    fn generate_id(&self) -> u64 {
        self.0.last_id.fetch_add(1, Relaxed) + 1
    }

    fn get_instance(&self, instance: u64) -> Result<Arc<Instance>> {
        let found = self.0.instances.lock().get(&instance).and_then(Weak::upgrade);
        found.ok_or_else(|| Error::new(Code::NotFound, format!("instance {instance} has stopped")))
    }

    /// Returns whether the runtime must be notified.
    fn enqueue(&self, commands: impl IntoIterator<Item = Command>) -> bool {
        self.0.commands.lock().push_commands(commands)
    }

    fn send(&self, command: Command) {
        self.update_queue(|queue| queue.push_commands([command]));
    }

    /// `change` returns whether the runtime must be notified, which happens outside the lock.
    fn update_queue(&self, change: impl FnOnce(&mut CommandQueue) -> bool) {
        let must_notify = change(&mut self.0.commands.lock());
        if must_notify {
            (self.0.notify)();
        }
    }
}
