//! RPCs that create sessions and send messages to them.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use runlog_common::{
    Millis,
    error::{Error, ErrorReason, Result},
    names,
};
use runlog_kernel::{
    Command, Reply,
    state::{
        keys::RunKey,
        run_record::RunRecord,
        session::{MessageStatus, SentMessage},
    },
};
use runlog_proto::{
    Json,
    session::{OnBusy, SessionInput, SessionMessage, turn_run_id},
    v1,
};

use super::{
    input,
    listing::Listings,
    runs::{self, StartResult},
    turns::TurnTrigger,
};
use crate::{Caller, Engine, ResponseStream, telemetry::traces};

/// Leaves space for the turn number in a turn's run id.
const MAX_SESSION_ID_BYTES: usize = 180;

pub fn build_session_message(key: &RunKey, record: &RunRecord) -> Option<v1::Session> {
    record.session.as_ref().map(|session| v1::Session {
        run: Some(runs::build_run_message(key, record)),
        title: session.title.clone(),
        turns: session.turn_count,
        busy_run_id: session.get_active_run_id(&key.id).unwrap_or_default(),
        queued_messages: session.queue.len() as u32,
    })
}

/// The fields that every response of `SendMessage` has.
fn build_send_response(session: &RunKey, message: SentMessage) -> v1::SendMessageResponse {
    let status = match message.status {
        MessageStatus::Started => v1::MessageStatus::Started,
        MessageStatus::Queued => v1::MessageStatus::Queued,
        MessageStatus::Steered => v1::MessageStatus::Steered,
        MessageStatus::Answered => v1::MessageStatus::Answered,
    };
    let has_turn = message.status != MessageStatus::Queued;
    v1::SendMessageResponse {
        turn: message.turn,
        run_id: if has_turn { turn_run_id(&session.id, message.turn) } else { String::new() },
        message_seq: message.seq,
        status: status.into(),
        ..Default::default()
    }
}

impl Engine {
    pub async fn create_session(
        &self,
        caller: &Caller,
        request: v1::CreateSessionRequest,
    ) -> Result<v1::CreateSessionResponse> {
        let v1::CreateSessionRequest {
            session_id,
            agent,
            definition,
            model,
            user,
            meta,
            labels,
            title,
            budget,
            turn_budget,
            priority,
        } = request;
        names::check_length("session id", &session_id, MAX_SESSION_ID_BYTES)?;
        names::check_label("title", &title)?;
        let settings = SessionInput {
            inner: String::new(),
            title,
            turn_budget: input::parse_budget(turn_budget)?,
            model: names::to_non_empty(&model).map(String::from),
        };
        let start_request = v1::StartRunRequest {
            run_id: session_id,
            agent,
            definition,
            model,
            user,
            meta,
            labels,
            priority,
            budget,
            ..Default::default()
        };
        let StartResult { run, created, .. } =
            self.start_run_or_session(caller, start_request, Some(settings), None).await?;
        Ok(v1::CreateSessionResponse {
            session: self.load_session(caller, &run.run_id).await?,
            created,
        })
    }

    async fn load_session(&self, caller: &Caller, id: &str) -> Result<Option<v1::Session>> {
        let key = caller.build_run_key(id)?;
        let record = self.db.run_transaction(|buffer| RunRecord::find(buffer, &key)).await?;
        let session = record.and_then(|record| build_session_message(&key, &record));
        session.map(Some).ok_or_else(|| Error::NotFound(format!("there is no session {id:?}")))
    }

    pub async fn get_session(
        &self,
        caller: &Caller,
        request: v1::GetSessionRequest,
    ) -> Result<v1::GetSessionResponse> {
        Ok(v1::GetSessionResponse {
            session: self.load_session(caller, &request.session_id).await?,
        })
    }

    pub async fn list_sessions(
        &self,
        caller: &Caller,
        request: v1::ListSessionsRequest,
    ) -> Result<v1::ListSessionsResponse> {
        names::check_label("user", &request.user)?;
        let facets =
            [(RunRecord::get_session_facet(!request.include_closed), request.user.as_str())];
        let page = self.list_runs_by_facets(
            &caller.tenant,
            Listings::Intersection(&facets),
            0..Millis::MAX,
            (request.page_size, &request.page_token),
            build_session_message,
        );
        let (sessions, next_page_token) = page.await?;
        Ok(v1::ListSessionsResponse { sessions, next_page_token })
    }

    pub async fn close_session(
        &self,
        caller: &Caller,
        request: v1::CloseSessionRequest,
    ) -> Result<v1::CloseSessionResponse> {
        let reason = input::parse_reason(&request.reason)?.unwrap_or_else(|| "closed".into());
        self.try_execute_command(Command::CloseSession {
            run: caller.build_run_key(&request.session_id)?,
            reason,
        })
        .await?;
        Ok(v1::CloseSessionResponse {
            session: self.load_session(caller, &request.session_id).await?,
        })
    }

    /// The turn continues even if the client does not read the stream.
    pub async fn send_message(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::SendMessageRequest,
    ) -> Result<ResponseStream<v1::SendMessageResponse>> {
        let v1::SendMessageRequest {
            session_id,
            text,
            attachments,
            payload_id,
            nonce,
            from_seq,
            previews,
            on_busy,
        } = request;
        let on_busy =
            v1::OnBusy::try_from(on_busy).map_err(|error| Error::invalid("on_busy", error))?;
        let session = caller.build_run_key(&session_id)?;
        names::check_label("nonce", &nonce)?;
        let reservation =
            self.reserve_uploads(&caller.tenant, std::slice::from_ref(&payload_id)).await?;
        let attachments =
            match self.resolve_payload(&caller.tenant, attachments, &payload_id).await?.as_str() {
                "" => Vec::new(),
                text => Json::parse(text)
                    .and_then(|json| Ok(json.decode()?))
                    .map_err(|error| Error::invalid("attachments", error))?,
            };
        let nonce = self.ensure_id(&nonce);
        self.admit_message(&session, &nonce).await?;
        let nonce_key = session.nonce_key(&nonce);
        let message =
            SessionMessage { turn: 0, text, nonce, attachments, history: None, queued_seq: None };
        let sent_message =
            self.store_message(caller, &session, message, OnBusy::from_wire(on_busy)).await?;
        drop(reservation);
        self.delete_uploads(&caller.tenant, &[payload_id]).await;
        if sent_message.status != MessageStatus::Queued {
            return self.stream_turn(caller, &session, sent_message, from_seq, previews).await;
        }
        self.add_awaited_root(session.clone());
        let queued_response = build_send_response(&session, sent_message);
        let request =
            v1::WatchRunRequest { run_id: session_id, from_seq: sent_message.seq, previews: false };
        let session_updates = self.watch_run(caller, request).await?;
        let (engine, caller) = (self.clone(), caller.clone());
        let first_response = stream::iter([Ok(queued_response.clone())]);
        // Yields a keep-alive for each update of the session, and finally the turn's stream.
        let later_streams = stream::try_unfold(Some(session_updates), move |updates| {
            let (engine, caller, session) = (engine.clone(), caller.clone(), session.clone());
            let (nonce_key, keep_alive) = (nonce_key.clone(), queued_response.clone());
            async move {
                let Some(mut updates) = updates else { return Ok(None) };
                let Some(update) = updates.try_next().await? else {
                    let message = format!("{session} ended before this message had a turn");
                    return Err(Error::Rejected(ErrorReason::RunEnded, message));
                };
                let mut current_message = None;
                if !update.events.is_empty() {
                    current_message = engine
                        .db
                        .run_transaction(|buffer| buffer.read::<SentMessage>(&nonce_key))
                        .await?;
                }
                let started_message =
                    current_message.filter(|message| message.status != MessageStatus::Queued);
                let Some(message) = started_message else {
                    return Ok(Some((stream::iter([Ok(keep_alive)]).boxed(), Some(updates))));
                };
                let turn = engine.stream_turn(&caller, &session, message, from_seq, previews);
                Ok(Some((turn.await?, None)))
            }
        });
        Ok(first_response.chain(later_streams.try_flatten()).boxed())
    }

    /// Streams the turn that `sent_message` belongs to, from `from_seq` up to its reply.
    async fn stream_turn(
        self: &Arc<Self>,
        caller: &Caller,
        session: &RunKey,
        sent_message: SentMessage,
        from_seq: u64,
        previews: bool,
    ) -> Result<ResponseStream<v1::SendMessageResponse>> {
        let first_response = build_send_response(session, sent_message);
        let (session_id, run_id) = (session.id.to_string(), first_response.run_id.clone());
        let (progress_response, final_response) = (first_response.clone(), first_response.clone());
        let events =
            self.watch_run(caller, v1::WatchRunRequest { run_id, from_seq, previews }).await?;
        let events = events.map_ok(move |watch_response| v1::SendMessageResponse {
            events: watch_response.events,
            previews: watch_response.previews,
            ..progress_response.clone()
        });
        let (engine, caller) = (self.clone(), caller.clone());
        let reply = async move {
            Ok(v1::SendMessageResponse {
                reply: engine.find_reply(&caller, session_id, sent_message.seq).await?,
                ..final_response
            })
        };
        Ok(stream::once(async { Ok(first_response) })
            .chain(events)
            .chain(stream::once(reply))
            .boxed())
    }

    async fn store_message(
        &self,
        caller: &Caller,
        session: &RunKey,
        message: SessionMessage,
        on_busy: Option<OnBusy>,
    ) -> Result<SentMessage> {
        let trace = traces::start_trace(caller.trace.as_deref());
        loop {
            let plan =
                self.plan_turn(session, TurnTrigger::NewMessage { nonce: &message.nonce }).await?;
            let (run, message, trace) = (session.clone(), message.clone(), trace.clone());
            let by = caller.get_subject();
            match self
                .try_execute_command(Command::SendMessage {
                    run,
                    message,
                    on_busy,
                    by,
                    trace,
                    plan,
                })
                .await
            {
                Ok(Reply::MessageSent(sent_message)) => return Ok(sent_message),
                Ok(_) => {}
                Err(Error::Rejected(ErrorReason::DefinitionGone, _)) => {
                    self.definitions.definition_cache.clear()
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The first reply at or after `from_seq`. A turn's end and its reply commit together.
    async fn find_reply(
        &self,
        caller: &Caller,
        run_id: String,
        from_seq: u64,
    ) -> Result<Option<v1::Event>> {
        let mut request = v1::ReadEventsRequest {
            run_id,
            from_seq,
            max_bytes: 1,
            types: vec!["aaa.session.reply".into()],
        };
        loop {
            let mut page = self.read_events(caller, request.clone()).await?;
            if !page.events.is_empty() || !page.more {
                return Ok(page.events.pop());
            }
            request.from_seq = page.next_seq;
        }
    }
}
