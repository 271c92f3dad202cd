//! Tests the chat routes. The test plays the model, so it decides when each step happens.

mod access;
mod human_input;
mod messages;
mod ui_client;

use runlog_sdk::{
    Client, Failure, ModelCall, Provider, Tool, Worker, WorkerHandle,
    model::{Message, ModelReply, Role, ToolCall},
    v1,
};
use runlog_tests::{Server, TestEnvironment, with_timeout};
use serde_json::{Value, json};
use sha2::Digest;
use tokio::sync::{mpsc, oneshot};
use ui_client::{UiStream, summarize_parts};

const SYSTEM_PROMPT: &str = "The discount code is PLUM.";

/// A model call that waits for the test to respond.
struct PendingModelCall {
    call: ModelCall,
    result_sender: oneshot::Sender<Result<Message, Failure>>,
}

impl PendingModelCall {
    fn respond(self, result: Result<Message, Failure>) {
        assert!(self.result_sender.send(result).is_ok(), "the task was revoked");
    }

    fn reply_with_text(self, text: &str) {
        self.respond(Ok(Message::new(Role::Assistant, text)));
    }

    fn reply_with_calls(self, calls: &[(&str, Value)]) {
        let calls = calls.iter().map(|(name, arguments)| ToolCall::new(*name, arguments.clone()));
        self.respond(Ok(Message { tool_calls: calls.collect(), ..Message::default() }));
    }

    fn list_texts(&self) -> Vec<&str> {
        self.call.messages.iter().map(Message::text).collect()
    }
}

/// A server with the agent `desk`, and API keys whose secrets are their names.
struct Fixture {
    server: Server,
    environment: TestEnvironment,
    client: Client,
    model_calls: mpsc::UnboundedReceiver<PendingModelCall>,
    _worker: WorkerHandle,
}

impl Fixture {
    async fn start(mut config: Value) -> Self {
        for (name, tenant, user, scopes) in [
            ("operator", "acme", None, "run read approve work define admin"),
            ("ann", "acme", Some("ann"), "chat approve"),
            ("bob", "acme", Some("bob"), "chat approve"),
            ("ann-without-approve", "acme", Some("ann"), "chat"),
            ("ann-without-read", "acme", Some("ann"), "run"),
            ("ann-without-run", "acme", Some("ann"), "read"),
            ("other-tenant", "globex", Some("ann"), "chat approve"),
        ] {
            let digest = sha2::Sha256::digest(name);
            let hash = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
            let scopes = Vec::from_iter(scopes.split(' '));
            let key = &mut config["auth"]["keys"][name];
            *key = json!({"sha256": hash, "tenant": tenant, "scopes": scopes});
            if let Some(user) = user {
                key["user"] = user.into();
            }
        }
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config.to_string());
        let server = environment.start_server().await;
        let client = server.create_client().with_token("operator");
        let (call_sender, model_calls) = mpsc::unbounded_channel();
        let provider = Provider::new("manual", move |call: ModelCall| {
            let (result_sender, result) = oneshot::channel();
            call_sender.send(PendingModelCall { call, result_sender }).ok();
            async {
                let mut reply = ModelReply::default();
                reply.response.message = result.await??;
                Ok(reply)
            }
        });
        let build_echo_tool = |name: &str| {
            let declaration = v1::ToolDeclaration { name: name.into(), ..Default::default() };
            Tool::raw(declaration, |arguments, _| async { Ok(arguments) })
        };
        let worker = Worker::new(client.clone()).provider(provider).tool(build_echo_tool("lookup"));
        let worker = worker.tool(build_echo_tool("refund").requires_approval());
        let worker = worker.start().await.unwrap();
        let agent = json!({
            "name": "desk", "model": "manual/m", "system": SYSTEM_PROMPT, "stream": true,
            "tools": ["lookup", "refund"], "ask_user": true,
        });
        client.put_agent(agent.to_string()).await.unwrap();
        Self { server, environment, client, model_calls, _worker: worker }
    }

    /// The chat `id` with the agent `desk`, as the user `ann`.
    fn open_chat(&self, id: &'static str) -> Chat {
        Chat { server_url: self.server.url.clone(), agent: "desk", id, key: "ann" }
    }

    async fn take_model_call(&mut self) -> PendingModelCall {
        with_timeout("a model call", self.model_calls.recv()).await.unwrap()
    }
}

#[derive(Clone)]
struct Chat {
    server_url: String,
    agent: &'static str,
    id: &'static str,
    key: &'static str,
}

impl Chat {
    fn with_key(&self, key: &'static str) -> Self {
        Self { key, ..self.clone() }
    }

    async fn send_request(&self, path: &str, body: Option<Value>) -> reqwest::Response {
        let url = format!("{}/v1/agents/{}/chat{path}", self.server_url, self.agent);
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = match body {
            Some(body) => client.post(url).json(&body),
            None => client.get(url),
        };
        with_timeout("a response", request.bearer_auth(self.key).send()).await.unwrap()
    }

    async fn post_messages(&self, messages: Value) -> reqwest::Response {
        let body = json!({"id": self.id, "messages": messages, "trigger": "submit-message"});
        self.send_request("", Some(body)).await
    }

    async fn send_text(&self, message_id: &str, text: &str) -> UiStream {
        let response = self.post_messages(json!([build_user_message(message_id, text)])).await;
        UiStream::new(response, json!([])).await
    }

    /// Posts an assistant message, as `useChat` does after an approval or an answer.
    async fn continue_message(&self, message: &Value) -> UiStream {
        UiStream::new(self.post_messages(json!([message])).await, message["parts"].clone()).await
    }

    async fn request_stream(&self) -> reqwest::Response {
        self.send_request(&format!("/{}/stream", self.id), None).await
    }

    async fn resume_stream(&self) -> UiStream {
        UiStream::new(self.request_stream().await, json!([])).await
    }

    async fn read_page(&self, page_token: &str) -> Value {
        let path = format!("/{}?page_token={page_token}", self.id);
        self.send_request(&path, None).await.error_for_status().unwrap().json().await.unwrap()
    }

    async fn list_messages(&self) -> Vec<Value> {
        self.read_page("").await["messages"].as_array().unwrap().clone()
    }

    /// Asserts that the history ends with the message that `stream` has built.
    async fn assert_history_matches(&self, stream: &UiStream) {
        assert_eq!(self.list_messages().await.last(), Some(&stream.message));
    }
}

fn build_user_message(id: &str, text: &str) -> Value {
    json!({"id": id, "role": "user", "parts": [{"type": "text", "text": text}]})
}

fn list_ids(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["id"].as_str().unwrap()).collect()
}

/// Returns the status of a failed response, and its error's reason and message.
async fn read_error(response: reqwest::Response) -> (u16, String) {
    let (status, body) = (response.status().as_u16(), response.json::<Value>().await.unwrap());
    let [reason, message] = ["reason", "message"].map(|name| body["error"][name].as_str().unwrap());
    (status, format!("{reason}: {message}"))
}
