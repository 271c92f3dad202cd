//! `router`: forwards the input to one of several agents, selected by an expression or by the
//! model.

use runlog_common::error::{Error, Result};
use runlog_config::expression::Expression;
use runlog_proto::{
    Json,
    catalog::{Outcome, OutcomeKind, Payload, RouteSelected},
};
use serde_json::{Value, json};

use crate::{
    Algorithm, Context, EventRef, Requirements, parameters,
    runtime::{
        calls,
        chat::{self, ChatInput},
        nested::Members,
        replies,
    },
};

const PROMPT: &str = "Decide who should handle the user's request. Reply with only the JSON \
    object {\"route\": \"<name>\"}, with one of these names:";

parameters! {
    /// Forwards the input to one of several agents, and finishes with that agent's outcome.
    pub struct Router {
        routes: Members,
        /// CEL over `input` and `task` that returns a route's name, or null to let the model select
        /// one.
        classifier: Option<Expression>,
        /// The route to use when no other is selected.
        default: Option<String>,
    }
}

impl Algorithm for Router {
    fn validate_and_init(&mut self) -> Result<()> {
        self.routes.validate_names("routes")?;
        if let Some(name) = self.default.as_ref().filter(|name| !self.routes.0.contains_key(*name))
        {
            return Err(Error::invalid("default", format_args!("there is no route {name:?}")));
        }
        self.classifier.iter().try_for_each(|classifier| {
            classifier.references().check_variables("classifier", &["input", "task"])
        })
    }

    fn get_requirements(&self) -> Requirements<'_> {
        Requirements {
            uses_model: self.classifier.is_none(),
            agents: self.routes.list_children("routes"),
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        match event.payload {
            Payload::RunStarted(start_event) => self.select_route(cx, &start_event.input)?,
            Payload::LlmCompleted(reply) => {
                let choice: Value = replies::parse_structured(reply).unwrap_or_default();
                self.start_route(cx, choice["route"].as_str())?;
            }
            Payload::LlmFailed(failure) => cx.finish_run(chat::to_failure_outcome(failure)),
            Payload::ChildCompleted(child) if child.own_tag().is_some() => {
                cx.finish_run(child.outcome.clone())
            }
            _ => {}
        }
        Ok(())
    }
}

impl Router {
    fn select_route(&self, cx: &mut Context, input: &Json) -> Result<()> {
        let mut classified_route = Value::Null;
        if let Some(classifier) = &self.classifier {
            let scope = calls::build_input_scope(cx, classifier.references())?;
            classified_route = classifier
                .evaluate_json(&scope)
                .map_err(|error| Error::invalid("classifier", error))?;
        }
        let classified_route =
            classified_route.as_str().filter(|name| self.routes.0.contains_key(*name));
        if classified_route.is_some() || cx.definition.model().is_none() {
            return self.start_route(cx, classified_route);
        }
        let Some(input) = ChatInput::parse_or_finish(cx, input) else { return Ok(()) };
        let schema = json!({
            "type": "object",
            "properties": {"route": {"type": "string", "enum": Vec::from_iter(self.routes.0.keys())}},
            "required": ["route"],
            "additionalProperties": false,
        });
        let system = [PROMPT, &self.routes.format_list()].concat();
        chat::request_completion(
            cx,
            "route",
            chat::build_single_turn_request(cx, &system, input.into_task(), Some(schema)),
        );
        Ok(())
    }

    fn start_route(&self, cx: &mut Context, route_name: Option<&str>) -> Result<()> {
        let mut candidates = [route_name, self.default.as_deref()].into_iter().flatten();
        match candidates.find_map(|name| self.routes.0.get_key_value(name)) {
            Some((name, route)) => {
                let input = cx.read_input()?;
                cx.start_child(&route.agent, name, input, None);
                cx.emit_event(Payload::RouteSelected(RouteSelected { route: name.clone() }));
            }
            None => {
                let reason = "no route was chosen, and there is no `default`";
                cx.finish_run(Outcome::because(OutcomeKind::InvalidInput, reason));
            }
        }
        Ok(())
    }
}
