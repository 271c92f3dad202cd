//! The agent `steps`, whose worker process aborts once, at the point that a run's input names.

use std::{fs::File, io::Write, time::Duration};

use runlog_sdk::{
    Client, Failure, Group, Worker,
    algorithm::{Context, Step},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::foreign::{self, Completion, Instance};

#[derive(Clone, Deserialize)]
struct Input {
    step_count: usize,
    at_least_once: bool,
    /// `before`, `inside` or `after`, and a step's index.
    abort_at: String,
}

impl Input {
    fn abort_if_at(&self, point: &str, index: usize) {
        if self.abort_at == format!("{point}{index}") && File::create_new("aborted").is_ok() {
            std::process::abort();
        }
    }

    fn perform_step(&self, index: usize) -> String {
        let mut effects = File::options().create(true).append(true).open("effects").unwrap();
        writeln!(effects, "step{index}").unwrap();
        self.abort_if_at("inside", index);
        "done".into()
    }
}

async fn run_native(cx: Context, input: Input) -> Result<Vec<String>, Failure> {
    let mut results = Vec::new();
    for index in 0..input.step_count {
        input.abort_if_at("before", index);
        let step = Step::new(format!("step{index}"));
        let step = if input.at_least_once { step.at_least_once() } else { step };
        let captured = input.clone();
        let result = cx.step(step, async move |_| Ok(captured.perform_step(index))).await;
        input.abort_if_at("after", index);
        results.push(result.unwrap_or_else(|failure| failure.error_type));
    }
    Ok(results)
}

async fn run_foreign(instance: Instance) -> Completion {
    let input: Input = serde_json::from_value(instance.input.clone()).unwrap();
    let mut results = Vec::new();
    for index in 0..input.step_count {
        input.abort_if_at("before", index);
        let step = json!({"name": format!("step{index}"), "at_least_once": input.at_least_once});
        let captured = input.clone();
        let closure = move |_| std::future::ready(Ok(captured.perform_step(index).into()));
        let result = instance.run_step(step, closure).await;
        input.abort_if_at("after", index);
        results.push(result.unwrap_or_else(|error| error["type"].clone()));
    }
    Ok(Value::from(results))
}

pub fn build_worker(client: Client, is_foreign: bool) -> Worker {
    let group = match is_foreign {
        true => foreign::serve("steps", run_foreign),
        false => Group::durable("steps", run_native),
    };
    let group = group.lease_ttl(Duration::from_secs(2));
    Worker::new(client).group(group).agent("{name: steps, algorithm: external}")
}
