//! The state machine definition in an agent file, and its validation.

use std::{borrow::Cow, collections::BTreeMap, fmt, num::NonZeroU32};

use indexmap::IndexSet;
use runlog_common::{
    bounds::check_seconds,
    error::{Error, Result},
    names,
};
use runlog_config::expression::{Expression, References, Template};
use runlog_proto::ids;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{SeqAccess, Visitor, value::SeqAccessDeserializer},
};

use crate::{parameters, runtime::calls::with_call};

/// The event types that complete a state's call.
pub const RESULT_EVENT_TYPES: [&str; 5] = [
    "aaa.tool.completed",
    "aaa.tool.failed",
    "aaa.llm.completed",
    MODEL_FAILED,
    "aaa.child.completed",
];
pub const MODEL_FAILED: &str = "aaa.llm.failed";
pub const TIMER_FIRED: &str = "aaa.timer.fired";
const VARIABLES: &[&str] = &["input", "task", "results", "signals", "visits", "event"];

parameters! {
    /// A state machine whose transitions are triggered by signals, call results and timeouts.
    pub struct Fsm {
        pub(super) initial: String,
        /// For each state, the event types that trigger a transition, and their targets.
        #[serde(default)]
        pub(super) transitions: BTreeMap<String, BTreeMap<String, Target>>,
        /// The states in which the run succeeds.
        pub(super) terminal: Vec<String>,
        #[serde(default)]
        pub(super) on_enter: BTreeMap<String, Entrance>,
        #[serde(default)]
        pub(super) timeouts: BTreeMap<String, Timeout>,
        /// Signal types that are never ignored: they are buffered until a state consumes them.
        #[serde(default)]
        pub(super) keep: Vec<String>,
        /// The run's value. The default is `{state, path, text}`.
        pub(super) output: Option<Template>,
        /// The default is 10,000.
        pub(super) max_transitions: Option<NonZeroU32>,
        /// Stored state refers to `states` and `event_types` by index.
        #[serde(skip)]
        pub(super) states: IndexSet<String>,
        #[serde(skip)]
        pub(super) event_types: IndexSet<String>,
    }
}

with_call! {
    /// One of `tool`, `prompt`, `agent` and `emit`.
    pub struct Entrance {
        /// Appends an event of this custom type to the log.
        pub emit: Option<String>,
        /// The data of the emitted event.
        pub data: Option<Template>,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    pub after_s: f64,
    pub to: String,
}

/// The first branch whose condition is true is taken.
pub struct Target(pub Vec<Branch>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Branch {
    pub when: Option<Expression>,
    pub to: String,
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TargetVisitor;

        impl<'de> Visitor<'de> for TargetVisitor {
            type Value = Vec<Branch>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a state, or a list of {when, to}")
            }

            fn visit_str<E>(self, state: &str) -> Result<Vec<Branch>, E> {
                Ok(vec![Branch { when: None, to: state.into() }])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, branches: A) -> Result<Vec<Branch>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(branches))
            }
        }
        deserializer.deserialize_any(TargetVisitor).map(Self)
    }
}

impl JsonSchema for Target {
    fn schema_name() -> Cow<'static, str> {
        "Target".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A state, or branches of which the first that holds is taken.",
            "anyOf": [{"type": "string"}, generator.subschema_for::<Vec<Branch>>()],
        })
    }
}

impl Entrance {
    pub fn get_references(&self) -> References {
        self.data
            .as_ref()
            .map_or_else(|| self.call().get_references(), |data| data.references().clone())
    }

    fn validate_fields(&self, path: &str) -> Result<()> {
        let message = match &self.emit {
            _ if self.call().count_targets() + usize::from(self.emit.is_some()) != 1 => {
                "give one of `tool`, `prompt`, `agent` and `emit`"
            }
            None if self.data.is_some() => "`data` needs `emit`",
            Some(_) if self.data.as_ref().is_some_and(|data| !data.may_be_object()) => {
                "`data` must be a mapping, or one ${…}"
            }
            Some(event_type) if ids::is_engine_type(event_type) => {
                "`emit` takes a type of your own"
            }
            emit => {
                emit.iter()
                    .try_for_each(|name| names::check_name(&format!("{path}.emit"), name))?;
                return self.call().validate_fields(path);
            }
        };
        Err(Error::invalid(path, message))
    }
}

impl Fsm {
    pub(super) fn index_and_validate(&mut self) -> Result<()> {
        let list_non_terminal_states = || self.transitions.keys().chain(self.timeouts.keys());
        if let Some(state) = list_non_terminal_states().find(|state| self.terminal.contains(state))
        {
            return Err(Error::invalid(
                "terminal",
                format_args!("{state:?} has a transition or a timeout"),
            ));
        }
        self.states = list_non_terminal_states().chain(&self.terminal).cloned().collect();
        self.event_types = self.transitions.values().flat_map(BTreeMap::keys).cloned().collect();
        self.states.iter().try_for_each(|state| names::check_name("a state's name", state))?;
        self.check_state("initial", &self.initial)?;
        for (state, targets) in &self.transitions {
            for (event_type, target) in targets {
                self.check_transition(
                    &format!("transitions.{state}.{event_type}"),
                    event_type,
                    target,
                )?;
            }
        }
        for (state, Timeout { after_s, to }) in &self.timeouts {
            check_seconds(&format!("timeouts.{state}.after_s"), *after_s)?;
            self.check_state(&format!("timeouts.{state}.to"), to)?;
        }
        for (state, entry_action) in &self.on_enter {
            let path = format!("on_enter.{state}");
            self.check_state(&path, state)?;
            entry_action.validate_fields(&path)?;
            self.check_references(&path, &entry_action.get_references(), VARIABLES)?;
        }
        self.keep.iter().try_for_each(|event_type| self.check_signal("keep", event_type))?;
        let output_variables = &VARIABLES[..VARIABLES.len() - 1];
        self.output.iter().try_for_each(|output| {
            self.check_references("output", output.references(), output_variables)
        })
    }

    fn check_transition(&self, path: &str, event_type: &str, target: &Target) -> Result<()> {
        names::check_name(path, event_type)?;
        if ids::is_engine_type(event_type)
            && event_type != TIMER_FIRED
            && !RESULT_EVENT_TYPES.contains(&event_type)
        {
            let result_types = RESULT_EVENT_TYPES.join(", ");
            let message = format!(
                "of the engine's types, only these move a state: {result_types}, {TIMER_FIRED}"
            );
            return Err(Error::invalid(path, message));
        }
        target.0.iter().try_for_each(|Branch { when, to }| {
            self.check_state(path, to)?;
            when.iter()
                .try_for_each(|when| self.check_references(path, when.references(), VARIABLES))
        })
    }

    fn check_state(&self, path: &str, state: &str) -> Result<()> {
        if self.states.contains(state) {
            return Ok(());
        }
        let message =
            format!("there is no state {state:?} in `transitions`, `timeouts` or `terminal`");
        Err(Error::invalid(path, message))
    }

    fn check_signal(&self, path: &str, event_type: &str) -> Result<()> {
        if self.event_types.contains(event_type) && !RESULT_EVENT_TYPES.contains(&event_type) {
            return Ok(());
        }
        Err(Error::invalid(path, format_args!("no transition is on a signal {event_type:?}")))
    }

    fn check_references(
        &self,
        path: &str,
        references: &References,
        variables: &[&str],
    ) -> Result<()> {
        references.check_variables(path, variables)?;
        let list_referenced_keys = |variable| {
            references.children.get(variable).into_iter().flat_map(|part| part.children.keys())
        };
        list_referenced_keys("results")
            .chain(list_referenced_keys("visits"))
            .try_for_each(|state| self.check_state(path, state))?;
        list_referenced_keys("signals")
            .try_for_each(|event_type| self.check_signal(path, event_type))
    }
}
