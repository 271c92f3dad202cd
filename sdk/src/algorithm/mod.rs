//! Agents whose logic is your own code, in a worker.
//!
//! The agent's file has `algorithm: external`, and lists the `model`, `tools` and `agents` that the
//! code may use. The code is one of two kinds:
//!
//! - A durable function ([`Group::durable`](crate::Group::durable)) is an `async fn` that awaits
//!   the methods of a [`Context`]. A worker that does not have it in memory replays the run's log.
//! - An [`Algorithm`] ([`Group::algorithm`](crate::Group::algorithm)) reacts to one event at a time.
//!   Its state has snapshots, so a run may be of any length.
//!
//! Both must be deterministic: the same events must lead to the same requests. If a replay's
//! requests differ from the log, the run is parked, unchanged, until a worker connects or
//! disconnects.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use runlog_sdk::{Client, Failure, Group, Json, Worker, algorithm::Context};
//!
//! #[derive(serde::Deserialize)]
//! struct Ticket {
//!     task: String,
//! }
//!
//! async fn answer(cx: Context, ticket: Ticket) -> Result<String, Failure> {
//!     let draft = cx.ask(format!("Draft an answer to: {}", ticket.task)).await?;
//!     let day = Duration::from_secs(86_400);
//!     match cx.timeout(day, cx.signal::<Json>("acme.approved")).await {
//!         Some(_) => Ok(draft.text().into()),
//!         None => Err(Failure::new("Unapproved", "nobody approved the draft within a day")),
//!     }
//! }
//!
//! # async fn example() -> runlog_sdk::Result<()> {
//! let client = Client::connect("http://127.0.0.1:7470")?;
//! client.put_agent("{name: answer, algorithm: external, model: openai/gpt-6.1-sol}").await?;
//! Worker::new(client).group(Group::durable("answer", answer)).run().await
//! # }
//! ```

mod actions;
mod bridge;
mod code;
mod context;
mod durable;
mod event;
mod instance;
mod mailbox;
mod mismatch;
mod program;
mod prompt;
mod reducer;
mod replay_buffer;
mod step;
mod step_attempt;

pub use actions::Actions;
pub use bridge::{Bridge, Command, Resolution};
pub use code::Code;
pub use context::{Context, Reply};
pub use event::Event;
pub(crate) use instance::InstanceCache;
pub use mailbox::Pending;
pub use mismatch::Mismatch;
pub use prompt::Prompt;
pub use reducer::Algorithm;
pub use step::Step;
