//! A minimal binding over `Bridge`, as another language would write it. It uses only the JSON API,
//! and its functions may use tokio's timers and tasks, so their order is not reproducible.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use runlog_sdk::{Group, algorithm::Bridge};
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    task::AbortHandle,
};

/// A value, or an error object.
pub type Completion = Result<Value, Value>;
/// It gets the `run_step` command.
type Closure = Arc<dyn Fn(Value) -> BoxFuture<'static, Completion> + Send + Sync>;

#[derive(Clone)]
pub struct Instance {
    pub bridge: Bridge,
    pub id: u64,
    pub input: Value,
    closures: Arc<Mutex<HashMap<u64, Closure>>>,
    waiters: Arc<Mutex<HashMap<u64, oneshot::Sender<Completion>>>>,
}

/// A request's result. Dropping it cancels the request.
pub struct Pending {
    instance: Instance,
    handle: u64,
    result: Option<oneshot::Receiver<Completion>>,
}

impl Future for Pending {
    type Output = Completion;

    fn poll(mut self: std::pin::Pin<&mut Self>, context: &mut Context) -> Poll<Completion> {
        let result = std::task::ready!(self.result.as_mut().unwrap().poll_unpin(context));
        self.result = None;
        Poll::Ready(result.unwrap())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.result.is_some() {
            self.instance.bridge.cancel_request(self.instance.id, self.handle);
        }
    }
}

impl Instance {
    pub fn request(&self, request: Value) -> Pending {
        self.register(request, None)
    }

    /// `request` needs no `type`.
    pub fn run_step<F: Future<Output = Completion> + Send + 'static>(
        &self,
        mut request: Value,
        closure: impl Fn(Value) -> F + Send + Sync + 'static,
    ) -> Pending {
        request["type"] = "step".into();
        self.register(request, Some(Arc::new(move |command| closure(command).boxed())))
    }

    pub fn wait_for_signal(&self, event_type: &str) -> Pending {
        self.request(json!({"type": "signal", "event_type": event_type}))
    }

    pub fn emit(&self, event_type: &str) {
        let request = json!({"type": "emit", "event_type": event_type}).to_string();
        self.bridge.request(self.id, &request).unwrap();
    }

    fn register(&self, request: Value, closure: Option<Closure>) -> Pending {
        let (sender, result) = oneshot::channel();
        // A stopped instance's task is about to be aborted.
        let handle = match self.bridge.request(self.id, &request.to_string()) {
            Err(error) if error.code() == runlog_sdk::Code::NotFound => 0,
            handle => handle.unwrap(),
        };
        self.closures.lock().extend(closure.map(|closure| (handle, closure)));
        self.waiters.lock().insert(handle, sender);
        Pending { instance: self.clone(), handle, result: Some(result) }
    }

    /// Polls `function` after each batch of `resolve` commands, and then reports that it is idle.
    async fn poll_function(
        self,
        function: impl Future<Output = Completion>,
        mut commands: mpsc::UnboundedReceiver<Value>,
    ) {
        let (mut function, mut number) = (pin!(function), 1);
        let completion = poll_fn(|context| {
            while let Poll::Ready(Some(mut command)) = commands.poll_recv(context) {
                number = get_number(&command, "number");
                let result = match command["error"].take() {
                    Value::Null => Ok(command["value"].take()),
                    error => Err(error),
                };
                let waiter = self.waiters.lock().remove(&get_number(&command, "handle"));
                waiter.unwrap().send(result).ok();
            }
            let polled = function.as_mut().poll(context);
            if polled.is_pending() {
                self.bridge.report_idle(self.id, number);
                self.bridge.flush();
            }
            polled
        });
        let completion = tokio::task::unconstrained(completion).await;
        self.bridge.finish(self.id, &encode(completion)).ok();
    }
}

fn get_number(command: &Value, field: &str) -> u64 {
    command[field].as_u64().unwrap()
}

fn encode(completion: Completion) -> String {
    completion.map_or_else(|e| json!({"error": e}), |value| json!({"value": value})).to_string()
}

/// The group that serves `agent` with `function`, and an event loop for it on the current runtime.
pub fn serve<F: Future<Output = Completion> + Send + 'static>(
    agent: &str,
    function: impl Fn(Instance) -> F + Send + 'static,
) -> Group {
    let has_commands = Arc::new(Notify::new());
    let notify = has_commands.clone();
    let bridge = Bridge::new(move || notify.notify_one());
    let group = Group::foreign(agent, &bridge);
    let mut instances = HashMap::new();
    let mut step_tasks = HashMap::<u64, AbortHandle>::new();
    let mut apply = {
        let bridge = bridge.clone();
        move |mut command: Value| {
            let id = command["instance"].as_u64().unwrap_or_default();
            match command["type"].as_str().unwrap() {
                "start" => {
                    let (closures, waiters) = Default::default();
                    let input = command["input"].take();
                    let instance =
                        Instance { bridge: bridge.clone(), id, input, closures, waiters };
                    let (sender, commands) = mpsc::unbounded_channel();
                    let driver =
                        instance.clone().poll_function(function(instance.clone()), commands);
                    instances.insert(id, (instance, sender, tokio::spawn(driver)));
                }
                "resolve" => drop(instances[&id].1.send(command)),
                "run_step" => {
                    let (task, handle) =
                        (get_number(&command, "task"), get_number(&command, "handle"));
                    let closure = instances[&id].0.closures.lock()[&handle].clone();
                    let bridge = bridge.clone();
                    let work = async move {
                        bridge.finish_step(task, &encode(closure(command).await)).unwrap();
                        bridge.flush();
                    };
                    step_tasks.insert(task, tokio::spawn(work).abort_handle());
                }
                "cancel_step" => step_tasks[&get_number(&command, "task")].abort(),
                "stop" => instances.remove(&id).into_iter().for_each(|(.., task)| task.abort()),
                other => panic!("unknown command {other}"),
            }
        }
    };
    tokio::spawn(async move {
        loop {
            has_commands.notified().await;
            for command in bridge.take_commands() {
                apply(serde_json::from_str(&serde_json::to_string(&command).unwrap()).unwrap());
            }
            bridge.flush();
        }
    });
    group
}
