//! `runlog chat`.

use std::{
    collections::{HashSet, VecDeque},
    io::{self, IsTerminal},
    pin::pin,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::TryStreamExt;
use runlog_sdk::{Client, Code, NewMessage, SentMessage, Session, v1};
use tokio::sync::mpsc;

use super::{
    agent_file::read_definition,
    args::{BusyMode, ChatArgs, collect_labels},
    follow::FOLLOW_RETRY_TIMEOUT,
    output::{Output, print_diagnostic},
    run::follow_and_print_outcome,
    stdin,
};

/// A message whose reply has not been printed.
enum PendingMessage {
    Sent(SentMessage),
    /// The session refused it during a turn, so it is sent after that turn.
    Unsent(NewMessage),
}

struct Chat {
    client: Client,
    session: Session,
    on_busy: Option<BusyMode>,
    reads_stdin: bool,
    pending_messages: VecDeque<PendingMessage>,
    /// Several messages can belong to one turn, whose reply is printed once.
    followed_run_ids: HashSet<String>,
    exit_code: ExitCode,
}

pub async fn run_chat(client: &Client, output: &mut Output, args: ChatArgs) -> Result<ExitCode> {
    let session = open_session(client, &args)
        .await
        .with_context(|| format!("cannot chat with {}", args.agent))?;
    if args.session.is_none() {
        print_diagnostic(format_args!(
            "to continue this chat later, add --session {}",
            session.id()
        ));
    }
    let mut chat = Chat {
        client: client.clone(),
        session: client.with_patience(FOLLOW_RETRY_TIMEOUT).session(session.id()),
        on_busy: args.on_busy,
        reads_stdin: args.text.is_none(),
        pending_messages: VecDeque::new(),
        followed_run_ids: HashSet::new(),
        exit_code: ExitCode::SUCCESS,
    };
    // First finish a turn that an earlier command left open. If `args.text` equals its task, this
    // command is a retry of that one.
    let busy_run_id = session.state().await?.busy_run_id;
    if !busy_run_id.is_empty() {
        let start_event =
            client.run(&busy_run_id).history(0).try_next().await?.map(|event| event.data);
        let start_event: serde_json::Value =
            serde_json::from_str(&start_event.unwrap_or_default())?;
        if args.text.as_ref().is_none_or(|text| start_event["input"]["task"] == **text) {
            let state = client.run(&busy_run_id).state().await?;
            chat.follow_turn(output, busy_run_id, Some(state)).await?;
            if args.text.is_some() {
                return Ok(chat.exit_code);
            }
            chat.exit_code = ExitCode::SUCCESS;
        }
    }
    match args.text {
        Some(text) => chat
            .pending_messages
            .push_back(PendingMessage::Unsent(build_message(text, args.on_busy))),
        None if io::stdin().is_terminal() => print_diagnostic(
            "during a turn, press Enter to type. Begin a line with /enqueue, /interrupt or /steer to choose what it does",
        ),
        None => {}
    }
    while let Some(message) = chat.take_next_message().await? {
        let message = match message {
            PendingMessage::Sent(message) => message,
            PendingMessage::Unsent(message) => chat.submit_message(message).await?,
        };
        let run = message.turn().await?.run;
        if !chat.followed_run_ids.contains(run.id()) {
            let is_new = message.status == v1::MessageStatus::Started;
            let state = if is_new { None } else { Some(run.state().await?) };
            chat.follow_turn(output, run.id().into(), state).await?;
        }
    }
    Ok(chat.exit_code)
}

fn build_message(text: String, mode: Option<BusyMode>) -> NewMessage {
    let on_busy = match mode {
        None => v1::OnBusy::Unspecified,
        Some(BusyMode::Reject) => v1::OnBusy::Reject,
        Some(BusyMode::Enqueue) => v1::OnBusy::Enqueue,
        Some(BusyMode::Interrupt) => v1::OnBusy::Interrupt,
        Some(BusyMode::Steer) => v1::OnBusy::Steer,
    };
    NewMessage { text, on_busy, ..NewMessage::default() }
}

impl Chat {
    /// On a terminal, a prefix such as `/steer ` selects the line's `on_busy`.
    fn parse_line(&self, line: &str) -> NewMessage {
        let command = line.strip_prefix('/').and_then(|rest| rest.split_once(' '));
        let command = command.filter(|_| io::stdin().is_terminal());
        match command.and_then(|(name, text)| Some((BusyMode::from_str(name, false).ok()?, text))) {
            Some((mode, text)) => build_message(text.trim().into(), Some(mode)),
            None => build_message(line.into(), self.on_busy),
        }
    }

    async fn take_next_message(&mut self) -> Result<Option<PendingMessage>> {
        while self.pending_messages.is_empty() && self.reads_stdin {
            if io::stdin().is_terminal() {
                eprint!("> ");
            }
            match stdin::read_line().await? {
                Some(line) if line.is_empty() => {}
                Some(line) => return Ok(Some(PendingMessage::Unsent(self.parse_line(&line)))),
                None => break,
            }
        }
        Ok(self.pending_messages.pop_front())
    }

    async fn submit_message(&self, message: NewMessage) -> runlog_sdk::Result<SentMessage> {
        let sent_message = self.session.submit(message).await?;
        if sent_message.status == v1::MessageStatus::Queued {
            print_diagnostic("the message is queued");
        }
        Ok(sent_message)
    }

    /// Follows the turn `run_id`, and sends the lines that are typed meanwhile.
    async fn follow_turn(
        &mut self,
        output: &mut Output,
        run_id: String,
        state: Option<v1::Run>,
    ) -> Result<()> {
        self.followed_run_ids.insert(run_id.clone());
        let (client, (sender, mut lines)) = (self.client.clone(), mpsc::unbounded_channel());
        let sender = self.reads_stdin.then_some(sender);
        let mut turn = pin!(follow_and_print_outcome(&client, output, &run_id, state, sender));
        let exit_code = loop {
            tokio::select! {
                biased;
                Some(line) = lines.recv() => self.send_during_turn(&line).await?,
                exit_code = &mut turn => break exit_code?,
            }
        };
        while let Ok(line) = lines.try_recv() {
            self.send_during_turn(&line).await?;
        }
        if exit_code != ExitCode::SUCCESS {
            self.exit_code = ExitCode::FAILURE;
        }
        Ok(())
    }

    async fn send_during_turn(&mut self, line: &str) -> Result<()> {
        let message = self.parse_line(line);
        // A line without a mode of its own must not overtake one that waits here.
        let is_unsent = |message: &PendingMessage| matches!(message, PendingMessage::Unsent(_));
        if message.on_busy == v1::OnBusy::Unspecified && self.pending_messages.iter().any(is_unsent)
        {
            self.pending_messages.push_back(PendingMessage::Unsent(message));
            return Ok(());
        }
        match self.submit_message(message.clone()).await {
            // The session handles it before the lines that wait here.
            Ok(sent_message) => {
                let index = self.pending_messages.iter().position(is_unsent);
                self.pending_messages.insert(
                    index.unwrap_or(self.pending_messages.len()),
                    PendingMessage::Sent(sent_message),
                );
            }
            Err(error) if error.reason().as_deref() == Some("SESSION_BUSY") => {
                print_diagnostic("the message will be sent after this turn");
                self.pending_messages.push_back(PendingMessage::Unsent(message));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

async fn open_session(client: &Client, args: &ChatArgs) -> Result<Session> {
    let definition = read_definition(&args.agent)?;
    let mut user = args.user.clone();
    if let (Some(session_id), None) = (&args.session, &user) {
        match client.session(session_id).state().await {
            Err(error) if error.code() == Code::NotFound => {}
            state => user = state?.run.map(|run| run.user),
        }
    }
    let request = v1::CreateSessionRequest {
        session_id: args.session.clone().unwrap_or_default(),
        agent: if definition.is_some() { String::new() } else { args.agent.clone() },
        definition: definition.unwrap_or_default(),
        model: args.model.clone().unwrap_or_default(),
        user: user.unwrap_or_default(),
        priority: args.priority.map_or(v1::Priority::Unspecified, Into::into).into(),
        labels: collect_labels(&args.labels)?,
        budget: Some(v1::Budget {
            max_cost: args.max_cost.map(|max| max.dollars()),
            ..Default::default()
        }),
        ..Default::default()
    };
    Ok(client.create_session(request).await?)
}
