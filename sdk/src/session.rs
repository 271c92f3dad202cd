//! Multi-turn conversations.

use futures::TryStreamExt;
use runlog_proto::session::{SessionReply, turn_run_id};

use crate::{
    Client, Code, Engine, Error, Result, Run,
    catalog::Payload,
    client::{ensure_id, require_field},
    model::Part,
    streams::with_idle_timeout,
    v1,
};

/// A conversation with one agent.
///
/// ```no_run
/// # use runlog_sdk::{Client, v1};
/// # async fn example(client: Client) -> runlog_sdk::Result<()> {
/// let settings = v1::CreateSessionRequest { agent: "support".into(), ..Default::default() };
/// let session = client.create_session(settings).await?;
/// let reply = session.send("Where is order A1?").await?.reply().await?;
/// println!("{}", reply.text);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Session {
    run: Run,
}

/// The turn of a stored message. It continues whether or not a caller waits for it.
#[derive(Clone, Debug)]
pub struct Turn {
    /// Zero-based.
    pub number: u64,
    /// The turn's own run: watch its events, resolve its approvals, or cancel it.
    pub run: Run,
    session: Run,
    /// The seq in the session's log from which to search for this turn's reply.
    from_seq: u64,
}

/// A message to send with [`Session::submit`]. A text converts to one.
#[derive(Clone, Debug, Default)]
pub struct NewMessage {
    pub text: String,
    pub attachments: Vec<Part>,
    /// Messages with the same nonce are one message. If it is empty, the SDK generates one.
    pub nonce: String,
    /// Overrides the agent's `on_busy`.
    pub on_busy: v1::OnBusy,
}

impl From<&str> for NewMessage {
    fn from(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

/// A message that the session has stored.
#[derive(Clone, Debug)]
pub struct SentMessage {
    /// What the message had done when it was acknowledged.
    pub status: v1::MessageStatus,
    session: Run,
    turn_number: u64,
    seq: u64,
}

impl Client {
    /// Creates a session, or returns the existing one that has this `session_id` and the same
    /// settings.
    pub async fn create_session(&self, mut settings: v1::CreateSessionRequest) -> Result<Session> {
        ensure_id(&mut settings.session_id);
        let session = self.session(&settings.session_id);
        self.call_unary(settings).await?;
        Ok(session)
    }

    /// Returns a handle to the session `id`, without calling the server.
    pub fn session(&self, id: impl Into<String>) -> Session {
        Session { run: self.run(id) }
    }
}

impl Session {
    pub fn id(&self) -> &str {
        self.run.id()
    }

    /// The session's own run, whose log has its messages and replies.
    pub fn run(&self) -> &Run {
        &self.run
    }

    pub async fn state(&self) -> Result<v1::Session> {
        let request = v1::GetSessionRequest { session_id: self.id().into() };
        require_field(self.run.client.call_unary(request).await?.session)
    }

    /// Sends a message, and returns the turn that it starts, joins or answers. During an earlier
    /// turn the agent's `on_busy` applies, which by default fails with the reason `SESSION_BUSY`.
    pub async fn send(&self, text: impl Into<String>) -> Result<Turn> {
        self.send_with(text, &[], "").await
    }

    /// As [`Session::send`]. Repeated calls with the same `nonce` return the same turn.
    pub async fn send_with(
        &self,
        text: impl Into<String>,
        attachments: &[Part],
        nonce: impl Into<String>,
    ) -> Result<Turn> {
        let (text, attachments, nonce) = (text.into(), attachments.into(), nonce.into());
        self.submit(NewMessage { text, attachments, nonce, ..Default::default() })
            .await?
            .turn()
            .await
    }

    /// Returns as soon as `message` is stored, even if it must wait for its turn.
    pub async fn submit(&self, message: impl Into<NewMessage>) -> Result<SentMessage> {
        let NewMessage { text, attachments, mut nonce, on_busy } = message.into();
        ensure_id(&mut nonce);
        let request = v1::SendMessageRequest {
            session_id: self.id().into(),
            text,
            attachments: serde_json::to_string(&attachments).map_err(Error::invalid_argument)?,
            nonce,
            // Requests no events: callers read them through the turn's run.
            from_seq: u64::MAX,
            previews: false,
            payload_id: String::new(),
            on_busy: on_busy.into(),
        };
        let read_first_response = |mut engine: Engine, request| async move {
            let mut responses = engine.send_message(request).await?.into_inner();
            with_idle_timeout(responses.message()).await.map(tonic::Response::new)
        };
        let response: v1::SendMessageResponse =
            require_field(self.run.client.call_with_payloads(request, read_first_response).await?)?;
        Ok(SentMessage {
            status: response.status(),
            session: self.run.clone(),
            turn_number: response.turn,
            seq: response.message_seq,
        })
    }

    /// Cancels the turn that has no reply yet, if there is one.
    pub async fn interrupt(&self) -> Result<()> {
        let busy_run_id = self.state().await?.busy_run_id;
        if !busy_run_id.is_empty() {
            self.run.client.run(busy_run_id).cancel("interrupted").await?;
        }
        Ok(())
    }

    /// Ends the session, and cancels a turn that is running.
    pub async fn close(&self) -> Result<()> {
        let request =
            v1::CloseSessionRequest { session_id: self.id().into(), reason: String::new() };
        self.run.client.call_unary(request).await.map(drop)
    }
}

impl SentMessage {
    /// Waits until the message has started a turn or joined one. Fails if the session ends first.
    pub async fn turn(&self) -> Result<Turn> {
        let build_turn = |number, from_seq| {
            let run = self.session.client.run(turn_run_id(self.session.id(), number));
            Turn { number, run, session: self.session.clone(), from_seq }
        };
        if self.status != v1::MessageStatus::Queued {
            return Ok(build_turn(self.turn_number, self.seq));
        }
        let mut events = self.session.events(self.seq);
        while let Some(event) = events.try_next().await? {
            match event.payload() {
                Ok(Payload::SessionMessage(message)) if message.queued_seq == Some(self.seq) => {
                    return Ok(build_turn(message.turn, event.seq));
                }
                Ok(Payload::SessionSteered(message)) if message.queued_seq == self.seq => {
                    return Ok(build_turn(message.turn, event.seq));
                }
                _ => {}
            }
        }
        let message =
            format!("session {:?} ended before this message had a turn", self.session.id());
        Err(Error::new(Code::FailedPrecondition, message))
    }
}

impl Turn {
    /// Waits for the turn to end. A reply whose kind is not `success` is returned as `Ok`.
    pub async fn reply(&self) -> Result<SessionReply> {
        self.run.wait().await?;
        let reply = self.session.read(self.from_seq, &["aaa.session.reply"]).try_next().await?;
        serde_json::from_str(&require_field(reply)?.data).map_err(Error::malformed_response)
    }
}
