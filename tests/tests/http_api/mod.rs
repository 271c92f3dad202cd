//! Tests the HTTP API and the MCP endpoint. Their authorization is tested in `tenancy`.

mod calls;
pub mod mcp_client;
mod mcp_server;
mod origins;
mod streams;

use reqwest::{Method, RequestBuilder, Response};
use runlog_sdk::{Client, Tool, Worker, WorkerHandle, v1};
use runlog_tests::{Server, TestEnvironment, mock_model, with_timeout};
use serde_json::{Value, json};

/// A task with which the mock model calls `gated`, and so waits for approval.
const GATED_TASK: &str = r#"[[["gated", {}]]]"#;

/// A server without authentication, with a worker and the agent `pseudo`.
struct Fixture {
    environment: TestEnvironment,
    server: Server,
    client: Client,
    _worker: WorkerHandle,
}

impl Fixture {
    async fn new(config: Value) -> Self {
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config.to_string());
        Self::start(environment).await
    }

    async fn start(environment: TestEnvironment) -> Self {
        let server = environment.start_server().await;
        let client = server.create_client();
        let build_echo_tool = |name: &str| {
            let declaration = v1::ToolDeclaration { name: name.into(), ..Default::default() };
            Tool::raw(declaration, |arguments, _| async { Ok(arguments) })
        };
        let worker = Worker::new(client.clone())
            .provider(mock_model::create_provider())
            .tool(build_echo_tool("echo"))
            .tool(build_echo_tool("gated").requires_approval());
        let _worker = worker.start().await.unwrap();
        let agent = json!({
            "name": "pseudo", "description": "Plays a script.", "model": mock_model::MODEL,
            "tools": ["echo", "gated"], "ask_user": true,
        });
        client.put_agent(agent.to_string()).await.unwrap();
        Self { environment, server, client, _worker }
    }

    /// Calls a unary RPC that must succeed.
    async fn call_rpc(&self, name: &str, request: Value) -> Value {
        let response = fetch_json(build_rpc(&self.server, name, &request)).await;
        assert!(response.get("error").is_none(), "{name}: {response}");
        response
    }

    /// Waits until a call needs approval, and returns that approval.
    async fn wait_for_approval(&self) -> Value {
        runlog_tests::wait_until("an approval", async || {
            self.call_rpc("ListApprovals", json!({})).await["approvals"].get(0).cloned()
        })
        .await
    }

    async fn grant_approval(&self) {
        let approval = self.wait_for_approval().await;
        let request =
            json!({"run_id": approval["run_id"], "call_id": approval["call_id"], "granted": true});
        self.call_rpc("ResolveApproval", request).await;
    }
}

/// Each client has its own connections, so that no connection outlives its test's runtime.
pub fn build_request(method: Method, server_url: &str, path: &str) -> RequestBuilder {
    // Loading the system's certificates is slow.
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    client.request(method, format!("{server_url}/{path}"))
}

pub fn build_get(server: &Server, path: &str) -> RequestBuilder {
    build_request(Method::GET, &server.url, path)
}

pub fn build_post(server: &Server, path: &str) -> RequestBuilder {
    build_request(Method::POST, &server.url, path)
}

pub fn build_rpc(server: &Server, name: &str, request: &Value) -> RequestBuilder {
    build_post(server, &format!("v1/{name}")).json(request)
}

pub async fn send_request(request: RequestBuilder) -> Response {
    with_timeout("a response", request.send()).await.unwrap()
}

pub async fn fetch_status(request: RequestBuilder) -> u16 {
    send_request(request).await.status().as_u16()
}

pub async fn fetch_json(request: RequestBuilder) -> Value {
    send_request(request).await.json().await.unwrap()
}

/// A server-sent event. A comment has no field.
#[derive(Debug, Default, PartialEq)]
pub struct SseEvent {
    pub name: Option<String>,
    pub id: Option<String>,
    pub data: Option<Value>,
}

pub struct SseReader {
    response: Response,
    buffer: Vec<u8>,
}

impl SseReader {
    pub fn new(response: Response) -> Self {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Self { response, buffer: Vec::new() }
    }

    pub async fn open(request: RequestBuilder) -> Self {
        Self::new(send_request(request).await)
    }

    /// Returns the next event or comment, or `None` at the end of the body.
    pub async fn read_event(&mut self) -> Option<SseEvent> {
        let length = loop {
            match memchr::memmem::find(&self.buffer, b"\n\n") {
                Some(offset) => break offset + 2,
                None => {
                    let chunk = with_timeout("an event", self.response.chunk()).await.unwrap()?;
                    self.buffer.extend_from_slice(&chunk);
                }
            }
        };
        let text = String::from_utf8(self.buffer.drain(..length).collect()).unwrap();
        let find_field = |prefix: &str| text.lines().find_map(|line| line.strip_prefix(prefix));
        Some(SseEvent {
            name: find_field("event: ").map(String::from),
            id: find_field("id: ").map(String::from),
            data: find_field("data: ").map(|data| serde_json::from_str(data).unwrap()),
        })
    }

    /// Returns the remaining events, without comments.
    pub async fn read_to_end(&mut self) -> Vec<SseEvent> {
        let mut events = Vec::new();
        while let Some(event) = self.read_event().await {
            events.extend(Some(event).filter(|event| event.data.is_some()));
        }
        events
    }

    /// Returns the data of the remaining messages of an RPC that must succeed.
    pub async fn read_messages(&mut self) -> Vec<Value> {
        let mut events = self.read_to_end().await;
        let last_event = events.pop().unwrap();
        assert_eq!(last_event.name.as_deref(), Some("end"), "{last_event:?}");
        events.into_iter().filter_map(|event| event.data).collect()
    }
}
