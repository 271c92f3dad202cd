//! Prints a run's progress to standard error. A terminal also gets tool calls, and a status area
//! with the streaming reply and the spend.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use runlog_sdk::{Previews, RunUpdate, catalog::Payload, v1};

use crate::cli::{
    output::{escape_control_chars, format_excerpt, print_diagnostic},
    spend::Spend,
};

/// The status area shows at most this many trailing bytes of a reply.
const PREVIEW_BYTES: usize = 600;
const PREVIEW_LINES: usize = 8;
const TICK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Progress {
    is_terminal: bool,
    /// `None` while a prompt is displayed.
    status_bar: Option<ProgressBar>,
    previews: Previews,
    spend: Spend,
}

impl Progress {
    pub fn new(id: &str, initial_state: Option<&v1::Run>) -> Self {
        print_diagnostic(format_args!(
            "{} run {id}",
            if initial_state.is_some() { "following" } else { "started" }
        ));
        let spend = initial_state.and_then(|run| run.ledger).into();
        let is_terminal = io::stderr().is_terminal();
        let mut progress =
            Self { is_terminal, status_bar: None, previews: Previews::default(), spend };
        progress.resume();
        progress
    }

    pub fn pause(&mut self) {
        self.status_bar.take().inspect(|status_bar| status_bar.finish_and_clear());
    }

    pub fn resume(&mut self) {
        if self.is_terminal && self.status_bar.is_none() {
            let style = ProgressStyle::with_template("{msg}{spinner} {prefix:.dim}");
            let status_bar =
                ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
            status_bar.enable_steady_tick(TICK_INTERVAL);
            self.status_bar = Some(status_bar);
            self.redraw();
        }
    }

    pub fn print_line(&self, line: &str) {
        match &self.status_bar {
            Some(status_bar) => status_bar.suspend(|| print_diagnostic(line)),
            None => print_diagnostic(line),
        }
    }

    pub fn show_update(&mut self, update: &RunUpdate) {
        match update {
            RunUpdate::Event(event) => self.show_event(event),
            RunUpdate::Preview(_) if self.is_terminal => {
                self.previews.apply_update(update);
                self.redraw();
            }
            RunUpdate::Preview(_) => {}
        }
    }

    fn show_event(&mut self, event: &v1::Event) {
        let is_always_shown =
            ["runlog.llm.attempt_failed", "runlog.run.paused"].contains(&&*event.r#type);
        if !self.is_terminal && !is_always_shown {
            return;
        }
        self.previews.apply(event);
        let line = event.payload().ok().and_then(|payload| {
            self.add_spend(&payload);
            describe_payload(&payload)
        });
        self.redraw();
        line.inspect(|line| self.print_line(line));
    }

    fn add_spend(&mut self, payload: &Payload) {
        let (steps, tokens, cost) = match payload {
            Payload::LlmCompleted(reply) => {
                (1, reply.usage.total_tokens, reply.cost.unwrap_or_default())
            }
            Payload::ToolCompleted(_) | Payload::ToolFailed(_) => (1, 0, Default::default()),
            Payload::ChildCompleted(child) => {
                (child.ledger.steps, child.ledger.tokens, child.ledger.cost)
            }
            _ => return,
        };
        self.spend.steps = self.spend.steps.saturating_add(steps);
        self.spend.tokens = self.spend.tokens.saturating_add(tokens);
        self.spend.cost += cost.dollars();
    }

    fn redraw(&self) {
        let Some(status_bar) = &self.status_bar else { return };
        let text = self.previews.open().next().map_or("", |(_, text)| text);
        let text = escape_control_chars(
            &text[text.ceil_char_boundary(text.len().saturating_sub(PREVIEW_BYTES))..],
        );
        let lines = text.lines().skip(text.lines().count().saturating_sub(PREVIEW_LINES));
        status_bar.set_message(lines.flat_map(|line| [line, "\n"]).collect::<String>());
        status_bar.set_prefix(self.spend.to_string());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.pause();
        if self.is_terminal {
            print_diagnostic(self.spend);
        }
    }
}

fn describe_payload(payload: &Payload) -> Option<String> {
    Some(match payload {
        Payload::LlmCompleted(reply) => {
            let message = &reply.response.message;
            let has_text_with_calls =
                !message.tool_calls.is_empty() && !message.text().trim().is_empty();
            has_text_with_calls.then(|| message.text().trim().to_owned())?
        }
        Payload::RunPaused(pause) => match &pause.message {
            Some(message) => format!("paused ({}): {message}", pause.reason),
            None => format!("paused ({})", pause.reason),
        },
        Payload::RunResumed(_) => "resumed".into(),
        Payload::LlmAttemptFailed(failure) => {
            let retry_delay =
                humantime::format_duration(Duration::from_millis(failure.retry_in_ms?));
            let (error_type, message) =
                (&failure.error.error_type, format_excerpt(&failure.error.message));
            format!(
                "the model call failed ({error_type}: {message}); trying again in {retry_delay}"
            )
        }
        Payload::ToolRequested(call) => {
            format!("→ {} {}", format_excerpt(&call.name), format_excerpt(call.arguments.as_str()))
        }
        Payload::ApprovalGranted(decision) => {
            format!("approved with {}", format_excerpt(decision.arguments.as_ref()?.as_str()))
        }
        Payload::RunInterrupted(_) => "interrupted".into(),
        Payload::ToolCompleted(call) => {
            format!("← {} {}", format_excerpt(&call.name), format_excerpt(&call.result.to_text()))
        }
        Payload::ToolFailed(call) => {
            let error = format!("{}: {}", call.error.error_type, call.error.message);
            format!("✗ {} {}", format_excerpt(&call.name), format_excerpt(&error))
        }
        Payload::ChildStarted(child) => format!("child {} started", child.child_run_id),
        Payload::ChildCompleted(child) => {
            format!("child {} ended {}", child.child_run_id, child.outcome.kind)
        }
        _ => return None,
    })
}
