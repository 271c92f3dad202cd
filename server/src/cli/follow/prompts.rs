//! Prompts for approvals and answers on a terminal. Otherwise prints the commands that give them.

use std::{
    collections::{HashSet, VecDeque},
    io::{self, IsTerminal, Write},
};

use anyhow::Result;
use runlog_sdk::{Client, Code, Json};
use tokio::sync::mpsc;

use super::{
    progress::Progress,
    requests::{Request, RequestId, RequestKind, RequestUpdate},
};
use crate::cli::{
    output::{print_diagnostic, to_single_line},
    pending_input::{approve_call, deny_call},
    stdin,
};

/// Where a chat that reads standard input receives the lines that are typed during a turn.
pub type ChatSender = mpsc::UnboundedSender<String>;

pub struct Prompter {
    client: Client,
    is_interactive: bool,
    chat_sender: Option<ChatSender>,
    reported_requests: HashSet<RequestId>,
    /// The first entry is the one displayed.
    pending_requests: VecDeque<Request>,
}

impl Prompter {
    pub fn new(client: Client, can_prompt: bool, chat_sender: Option<ChatSender>) -> Self {
        let is_interactive = can_prompt && io::stdin().is_terminal() && io::stderr().is_terminal();
        let (reported_requests, pending_requests) = Default::default();
        Self { client, is_interactive, chat_sender, reported_requests, pending_requests }
    }

    /// The next line of a piped chat answers a question, but never approves a call.
    fn can_prompt_for(&self, request: &Request) -> bool {
        self.is_interactive
            || self.chat_sender.is_some() && request.id.kind == RequestKind::Question
    }

    pub fn handle_update(&mut self, update: RequestUpdate, progress: &mut Progress) {
        match update {
            RequestUpdate::Pending(request)
                if !self.reported_requests.insert(request.id.clone()) => {}
            RequestUpdate::Pending(request) if !self.can_prompt_for(&request) => {
                print_commands(&request, progress)
            }
            RequestUpdate::Pending(request) => {
                self.pending_requests.push_back(request);
                if self.pending_requests.len() == 1 {
                    self.show_next_request(progress);
                }
            }
            RequestUpdate::Closed(id, reason) => {
                let index = self.pending_requests.iter().position(|request| request.id == id);
                self.reported_requests.insert(id);
                if index.and_then(|index| self.pending_requests.remove(index)).is_some()
                    && index == Some(0)
                {
                    print_diagnostic(reason);
                    self.show_next_request(progress);
                }
            }
        }
    }

    /// Waits until a line is needed and has been read. Returns `None` at the end of input.
    pub async fn read_line(&self) -> Result<Option<String>> {
        match !self.pending_requests.is_empty() || self.is_interactive && self.chat_sender.is_some()
        {
            true => stdin::read_line().await,
            false => std::future::pending().await,
        }
    }

    pub async fn handle_line(
        &mut self,
        line: Option<String>,
        progress: &mut Progress,
    ) -> Result<()> {
        let Some(line) = line else {
            (self.is_interactive, self.chat_sender) = (false, None);
            print_diagnostic("");
            self.pending_requests.drain(..).for_each(|request| print_commands(&request, progress));
            progress.resume();
            return Ok(());
        };
        let Some(request) = self.pending_requests.front() else {
            self.forward_line(line, progress);
            return Ok(());
        };
        if line.starts_with("/interrupt ") && self.chat_sender.is_some() {
            self.forward_line(line, progress);
            return Ok(());
        }
        match self.send_response(request, &line).await {
            Some(Ok(())) => {}
            Some(Err(error)) if error.code() == Code::FailedPrecondition => print_diagnostic(error),
            Some(Err(error)) if error.code() != Code::InvalidArgument => return Err(error.into()),
            invalid_response => {
                invalid_response.and_then(Result::err).inspect(|error| print_diagnostic(error));
                self.print_prompt(request);
                return Ok(());
            }
        }
        self.pending_requests.pop_front();
        self.show_next_request(progress);
        Ok(())
    }

    /// An empty line hides the status area, which would overwrite the next one as it is typed.
    fn forward_line(&self, line: String, progress: &mut Progress) {
        if line.is_empty() {
            progress.pause();
            write!(io::stderr(), "> ").ok();
        } else if let Some(sender) = &self.chat_sender {
            sender.send(line).ok();
            progress.resume();
        }
    }

    /// Returns `None` if `line` is not a response to `request`.
    async fn send_response(&self, request: &Request, line: &str) -> Option<runlog_sdk::Result<()>> {
        let (run, call_id) = (self.client.run(&request.id.run_id), request.id.call_id.clone());
        if line.is_empty() {
            return None;
        }
        if request.id.kind == RequestKind::Question {
            return Some(run.answer(call_id, select_choice(&request.choices, line)).await);
        }
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        Some(match (word.to_lowercase().as_str(), rest.trim()) {
            ("y" | "yes", "") => approve_call(&run, call_id, None).await,
            ("n" | "no", reason) => deny_call(&run, call_id, reason.into()).await,
            ("e" | "edit", arguments) => {
                let arguments =
                    Json::parse(arguments).inspect_err(|error| print_diagnostic(error)).ok()?;
                approve_call(&run, call_id, Some(arguments)).await
            }
            _ => return None,
        })
    }

    fn show_next_request(&mut self, progress: &mut Progress) {
        let Some(request) = self.pending_requests.front() else { return progress.resume() };
        progress.pause();
        if self.is_interactive {
            // Input typed before the prompt must not be treated as the response.
            stdin::discard_typed_input();
        }
        print_request(request, progress);
        self.print_prompt(request);
    }

    fn print_prompt(&self, request: &Request) {
        let prompt = match request.id.kind {
            _ if !self.is_interactive => "",
            RequestKind::Approval => {
                "Allow it? [y, n and an optional reason, or e and new arguments] "
            }
            RequestKind::Question => "Answer: ",
        };
        write!(io::stderr(), "{prompt}").ok();
    }
}

/// A choice's number selects it, unless some choice is itself a number.
fn select_choice<'a>(choices: &'a [String], line: &'a str) -> &'a str {
    let index = line.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
    index
        .filter(|_| can_number(choices))
        .and_then(|index| choices.get(index))
        .map_or(line, String::as_str)
}

fn can_number(choices: &[String]) -> bool {
    choices.iter().all(|choice| choice.parse::<usize>().is_err())
}

fn print_request(request: &Request, progress: &Progress) {
    progress.print_line(&to_single_line(&request.description));
    let has_numbers = can_number(&request.choices);
    for (number, choice) in (1..).zip(&request.choices) {
        let marker = if has_numbers { format!("{number}.") } else { "-".into() };
        progress.print_line(&format!("  {marker} {}", to_single_line(choice)));
    }
}

fn print_commands(request: &Request, progress: &Progress) {
    let RequestId { kind, run_id, call_id } = &request.id;
    let ids = format!("{} {}", quote_for_shell(run_id), quote_for_shell(call_id));
    print_request(request, progress);
    progress.print_line(&match kind {
        RequestKind::Approval => {
            format!("answer with `runlog approve {ids}` or `runlog deny {ids}`")
        }
        RequestKind::Question => format!("answer with `runlog answer {ids} TEXT`"),
    });
}

/// Quotes `text` for a shell: an external algorithm chooses its own call ids, and users paste the
/// printed command.
fn quote_for_shell(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "_.:@-".contains(c)) {
        return text.into();
    }
    format!("'{}'", to_single_line(text).replace('\'', r"'\''"))
}
