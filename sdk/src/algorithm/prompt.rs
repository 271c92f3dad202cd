//! A request to a model.

use crate::{
    Json,
    catalog::LlmRequested,
    model::{Conv, Message, ModelRequest, Role, ToolSpec},
};

/// A model request. A string converts to a prompt with one user message.
///
/// ```
/// use runlog_sdk::algorithm::Prompt;
///
/// let prompt = Prompt::from("Where is order A1?").system("Be brief.").tools(["lookup_order"]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Prompt(pub(super) LlmRequested);

impl Prompt {
    /// Continues the conversation of the request `previous`, after its reply. Only `messages` are
    /// logged, so the cost of a turn does not depend on the conversation's length. Nothing else is
    /// inherited: set the model and the tools again.
    pub fn after(previous: impl Into<String>, messages: impl IntoIterator<Item = Message>) -> Self {
        let mut prompt = Self::from(ModelRequest::default());
        prompt.0.conv = Some(Conv::new(previous, messages.into_iter().collect()));
        prompt
    }

    /// Inserts a system message before this prompt's own messages.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.0.get_new_messages().insert(0, Message::new(Role::System, text));
        self
    }

    /// One of the agent's `models`, instead of its `model`.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.0.request.model = Some(model.into());
        self
    }

    /// Offers the agent's `tools` with these `names`. The server adds their descriptions and
    /// parameters.
    pub fn tools(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.0.request.tools = names.into_iter().map(ToolSpec::named).collect();
        self
    }

    /// Offers tools that need no declaration, such as those that the function runs as steps.
    pub fn tool_specs(mut self, specs: impl IntoIterator<Item = ToolSpec>) -> Self {
        self.0.request.tools = specs.into_iter().collect();
        self
    }

    /// After [`Prompt::after`]: uses the previous request's tools and response schema, without
    /// logging them again.
    pub fn same_schemas(mut self) -> Self {
        self.0.conv.iter_mut().for_each(|conv| conv.same_schemas = true);
        self
    }

    /// Requests a JSON reply that conforms to `schema`.
    pub fn response_schema(mut self, schema: impl Into<Json>) -> Self {
        self.0.request.response_schema = Some(schema.into());
        self
    }

    /// A parameter for the provider, such as `temperature`.
    pub fn param(mut self, name: impl Into<String>, value: impl Into<serde_json::Value>) -> Self {
        self.0.request.params.insert(name.into(), value.into().into());
        self
    }

    /// Streams the reply into the log as `aaa.llm.delta` events.
    pub fn stream(mut self) -> Self {
        self.0.request.stream = true;
        self
    }
}

impl From<ModelRequest> for Prompt {
    fn from(request: ModelRequest) -> Self {
        Self(LlmRequested { request, tag: String::new(), conv: None })
    }
}

impl From<Vec<Message>> for Prompt {
    fn from(messages: Vec<Message>) -> Self {
        ModelRequest { messages, ..Default::default() }.into()
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        vec![Message::new(Role::User, text)].into()
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}
