//! Agent files, the definitions that they resolve to, and the built-in algorithms.
//!
//! An algorithm is a pure reducer that decides what a run does next. The kernel applies each event
//! of a run to it in order, usually in the transaction that records the event.

mod algorithms;
mod definition;
mod runtime;

pub use algorithms::{AnyDefinition, react::find_tool_in_prompt};
use definition::file::Source;
pub use definition::{file::AgentFile, *};
use runlog_common::error::Result;
use runlog_proto::{catalog::Payload, memory::MemoryOp, v1};
pub use runtime::{
    chat::{check_single_form, get_task_message, get_task_text, list_input_messages},
    context::{
        Action, Context, DefinitionLookup, EventRef, NewChild, StateStore, build_layout_key,
    },
    nested::{Agent, ChildAgent},
    recall::is_recall_message,
    tool_choice,
};

pub trait Algorithm: Send + Sync {
    /// Validates constraints across parameters, and computes derived fields.
    fn validate_and_init(&mut self) -> Result<()> {
        Ok(())
    }

    /// The dependencies to resolve and store in the run's definition.
    fn get_requirements(&self) -> Requirements<'_>;

    /// The map node id and item index that `name`, a call id or child tag, refers to, if any.
    fn find_map_item<'a>(&self, _name: &'a str) -> Option<(&'a str, u32)> {
        None
    }

    /// Whether every call and child has a unique name, and depends only on the results of others.
    /// A retry can then repeat a failure that the run has continued after.
    fn is_dataflow(&self) -> bool {
        false
    }

    /// Whether a model's `reply` fails its call, although the provider returned it.
    fn is_invalid_reply(&self, _reply: &Payload) -> bool {
        false
    }

    /// Applies `event`. Stored state must depend only on the events and the definition, since
    /// `verify` replays the log. `Error::Invalid` fails the run.
    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()>;
}

#[derive(Default)]
pub struct Requirements<'a> {
    /// Whether it calls the agent's own `model`.
    pub uses_model: bool,
    pub other_models: Vec<&'a str>,
    /// Whether it may name other models too, which then have the operator's current settings.
    pub allows_any_model: bool,
    pub tools: Vec<&'a str>,
    /// Tools that the algorithm offers to the model, and that no worker serves.
    pub internal_tools: Vec<v1::ToolDeclaration>,
    pub validators: Vec<&'a str>,
    /// Whether it requests memory operations.
    pub uses_memory: bool,
    pub memory_tools: &'a [MemoryOp],
    pub agents: Vec<ChildAgent<'a>>,
    /// Texts that recur in its requests, which are stored once.
    pub prompts: Vec<&'a str>,
    /// Whether an external worker runs the algorithm.
    pub is_external: bool,
}

/// Declares an algorithm's parameters together with the common agent fields. Any other field is an
/// error that reports its line.
macro_rules! parameters {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            #[serde(rename = "name")]
            _name: Option<String>,
            /// The agent's purpose. A router or supervisor that defines it inline includes this in
            /// its prompt.
            #[serde(rename = "description")]
            _description: Option<String>,
            #[serde(rename = "algorithm")]
            _algorithm: Option<String>,
            /// `provider/model`.
            #[serde(rename = "model")]
            _model: Option<String>,
            /// The models that take over, in this order, when a call to `model` fails.
            #[serde(rename = "fallback_models", default)]
            _fallback_models: Vec<String>,
            #[serde(rename = "budget")]
            _budget: Option<runlog_proto::catalog::Budget>,
            /// Writes the task and answer of a successful run to memory.
            #[serde(rename = "write_back", default)]
            _write_back: bool,
            #[serde(rename = "ask_user")]
            _ask_user: Option<$crate::definition::ask_user::AskUserField>,
            /// In a session: what happens to a message that arrives during a turn.
            #[serde(rename = "on_busy")]
            _on_busy: Option<runlog_proto::session::OnBusy>,
            $($fields)*
        }
    };
}
use parameters;
