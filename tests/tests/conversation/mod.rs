//! Tests a person's part in a run: corrected arguments, questions, messages during a turn, and typed
//! answers. The test plays the model and the tool, so it decides when each step happens.

mod cli;
mod crashes;
mod functions;
mod guards;
mod interruptions;
mod listings;
mod portability;

use futures::TryStreamExt;
use runlog_sdk::{
    Client, Failure, Json, ModelCall, NewMessage, Provider, Run, SentMessage, Session, Tool,
    Worker, WorkerHandle,
    model::{Message, ModelReply, Role, ToolCall},
    v1::{self, OnBusy},
};
use runlog_tests::{Server, TestEnvironment, wait_until, with_timeout};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

const CONFIG: &str = "tools: {refund: {requires_approval: arguments.amount > 100}}";
const AGENT: &str =
    "{name: desk, model: manual/m, tools: [refund], ask_user: true, on_busy: steer}";

/// A call that waits for the test to respond.
struct PendingCall<Request, Response> {
    request: Request,
    response_sender: oneshot::Sender<Response>,
}

type PendingModelCall = PendingCall<Vec<Message>, Message>;
type PendingToolCall = PendingCall<Value, Value>;

impl<Request, Response> PendingCall<Request, Response> {
    async fn forward(
        sender: mpsc::UnboundedSender<Self>,
        request: Request,
    ) -> Result<Response, Failure> {
        let (response_sender, response) = oneshot::channel();
        sender.send(Self { request, response_sender }).ok();
        Ok(response.await?)
    }

    fn respond(self, response: Response) {
        assert!(self.response_sender.send(response).is_ok(), "the task was revoked");
    }
}

impl PendingModelCall {
    fn reply_with_text(self, text: &str) {
        self.respond(Message::new(Role::Assistant, text));
    }

    fn reply_with_call(self, tool: &str, arguments: Value) {
        self.respond(Message {
            tool_calls: vec![ToolCall::new(tool, arguments)],
            ..Message::default()
        });
    }

    /// The non-empty texts of the transcript, without the system prompt.
    fn list_texts(&self) -> Vec<&str> {
        let messages = self.request.iter().filter(|message| message.role != Role::System);
        messages.map(Message::text).filter(|text| !text.is_empty()).collect()
    }
}

struct Fixture {
    environment: TestEnvironment,
    server: Server,
    client: Client,
    model_calls: mpsc::UnboundedReceiver<PendingModelCall>,
    refund_calls: mpsc::UnboundedReceiver<PendingToolCall>,
    _worker: WorkerHandle,
}

impl Fixture {
    async fn start(config: &str) -> Self {
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config);
        let server = environment.start_server().await;
        let client = server.create_client();
        let ((model_sender, model_calls), (refund_sender, refund_calls)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let provider = Provider::new("manual", move |call: ModelCall| {
            let message = PendingModelCall::forward(model_sender.clone(), call.messages.to_vec());
            async {
                let mut reply = ModelReply::default();
                reply.response.message = message.await?;
                Ok(reply)
            }
        });
        let parameters = json!({"type": "object", "properties": {"amount": {"type": "number"}}});
        let declaration = v1::ToolDeclaration {
            name: "refund".into(),
            parameters: parameters.to_string(),
            ..Default::default()
        };
        let refund = Tool::raw(declaration, move |arguments: Json, _| {
            let result =
                PendingToolCall::forward(refund_sender.clone(), arguments.decode().unwrap());
            async { Ok(result.await?.into()) }
        });
        let worker =
            Worker::new(client.clone()).provider(provider).tool(refund).start().await.unwrap();
        Self { environment, server, client, model_calls, refund_calls, _worker: worker }
    }

    /// Stores `agent`, which must be named `desk`, and creates the session `s`.
    async fn create_session(&self, agent: &str) -> Session {
        self.client.put_agent(agent).await.unwrap();
        let request = v1::CreateSessionRequest {
            session_id: "s".into(),
            agent: "desk".into(),
            user: "ann".into(),
            ..Default::default()
        };
        self.client.create_session(request).await.unwrap()
    }

    async fn take_model_call(&mut self) -> PendingModelCall {
        with_timeout("a model call", self.model_calls.recv()).await.unwrap()
    }

    async fn take_refund_call(&mut self) -> PendingToolCall {
        with_timeout("a refund", self.refund_calls.recv()).await.unwrap()
    }

    /// Runs `runlog ARGS` against the server, and returns its standard output.
    async fn get_stdout(&self, args: &[&str]) -> String {
        self.environment.get_stdout(&[args, &["--server", &self.server.url]].concat()).await
    }

    async fn verify_store(&self) {
        self.environment.verify_store(&self.server).await;
    }
}

async fn submit_text(session: &Session, text: &str, on_busy: OnBusy) -> SentMessage {
    session
        .submit(NewMessage {
            on_busy,
            nonce: runlog_sdk::ids::stable_id("", &[text], 26),
            ..text.into()
        })
        .await
        .unwrap()
}

async fn wait_for_question(run: &Run) -> v1::Question {
    wait_until("a question", async || run.questions().try_next().await.unwrap()).await
}

async fn wait_for_approval(run: &Run) -> v1::Approval {
    wait_until("an approval request", async || run.approvals().try_next().await.unwrap()).await
}
