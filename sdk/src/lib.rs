//! Start, follow and serve runlog agent runs.
//!
//! A [`Client`] starts runs, and a [`Run`] watches and controls one. A [`Worker`] serves tools,
//! model providers and consumer groups. Both retry, resume and fail over automatically. The module
//! [`algorithm`] is for agents whose logic is your own code.
//!
//! ```no_run
//! use runlog_sdk::{Client, Failure, TaskContext, Tool, Worker};
//!
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Lookup {
//!     /// The order's id.
//!     id: String,
//! }
//!
//! async fn lookup(order: Lookup, _: TaskContext) -> Result<String, Failure> {
//!     Ok(tokio::fs::read_to_string("orders.txt").await?.contains(&order.id).to_string())
//! }
//!
//! # async fn example() -> Result<(), runlog_sdk::Error> {
//! let client = Client::connect("http://127.0.0.1:7470")?;
//! let tool = Tool::new("order_exists", "Says whether an order exists.", lookup).at_least_once();
//! let worker = Worker::new(client.clone()).tool(tool).start().await?;
//!
//! let run = client.start("support").task("Is there an order A1?").await?;
//! println!("{}", run.result().await?.value);
//! worker.drain(std::time::Duration::from_secs(5)).await;
//! # Ok(()) }
//! ```

pub mod algorithm;
#[cfg(feature = "binding")]
pub mod binding;
mod client;
mod codec;
mod control;
mod encoded;
mod erase;
mod error;
mod fork;
mod listing;
mod payload;
#[doc(hidden)]
pub mod payload_memory;
mod preview;
mod questions;
mod retry;
mod run;
mod schedules;
mod session;
mod start;
mod streams;
mod transport;
mod unresolved;
mod worker;

pub use client::Client;
pub use control::{BulkOperation, RetryRun};
pub use erase::Erase;
pub use error::{Error, Result};
pub use fork::ForkRun;
pub use preview::{PreviewChange, Previews};
pub use run::Run;
pub use runlog_proto::{Json, Money, Rates, catalog, guard, ids, limits, memory, model, v1};
pub use schedules::Schedule;
pub use session::{NewMessage, SentMessage, Session, Turn};
pub use start::StartRun;
pub use streams::{Items, RunUpdate};
pub use tonic::Code;
pub use transport::{Connection, Engine, WorkChannel};
pub use worker::{
    DeltaSink, Failure, Group, Guard, MemoryCall, MemoryStore, ModelCall, Provider, TaskContext,
    Tool, Validator, Worker, WorkerHandle, assemble_request, shutdown_signal,
};
