//! Shows a run's progress and its tree's approval requests and questions until it ends.

mod progress;
mod prompts;
mod requests;

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use runlog_sdk::{Client, RunUpdate, v1};
use tokio_util::task::AbortOnDropHandle;

pub use self::prompts::ChatSender;
use self::{progress::Progress, prompts::Prompter, requests::RequestUpdate};

/// The retry timeout for following an existing run. It covers a server restart, or another process
/// taking over the data directory.
pub const FOLLOW_RETRY_TIMEOUT: Duration = Duration::from_secs(900);

/// Returns the run once it has ended. `initial_state` is `None` for a run that was just started.
pub async fn follow_run(
    client: &Client,
    id: &str,
    initial_state: Option<v1::Run>,
    can_prompt: bool,
    chat_sender: Option<ChatSender>,
) -> Result<v1::Run> {
    let run = client.run(id);
    // Without a server, this `wait` call is what makes the process execute the run.
    let awaited_run = run.clone();
    let mut wait_task =
        AbortOnDropHandle::new(tokio::spawn(async move { awaited_run.wait().await }));

    let mut progress = Progress::new(id, initial_state.as_ref());
    let mut prompter = Prompter::new(client.clone(), can_prompt, chat_sender);
    let mut run_updates = run.watch(initial_state.as_ref().map_or(0, |run| run.next_seq));
    let mut updates = stream::SelectAll::new();
    let mut has_children = false;
    if initial_state.is_some() {
        updates.push(requests::list_pending_requests(&run));
        if let Some(child) = run.read(0, &["aaa.child.started"]).try_next().await? {
            updates.push(requests::watch_descendant_requests(client, &child));
            has_children = true;
        }
    }
    loop {
        tokio::select! {
            update = run_updates.try_next() => {
                let Some(update) = update? else { return Ok(wait_task.await??) };
                progress.show_update(&update);
                let RunUpdate::Event(event) = update else { continue };
                if event.r#type == "aaa.child.started" && !has_children {
                    updates.push(requests::watch_descendant_requests(client, &event));
                    has_children = true;
                }
                if let Some(update) = RequestUpdate::from_event(&event) {
                    prompter.handle_update(update, &mut progress);
                }
            }
            Some(update) = updates.next() => prompter.handle_update(update?, &mut progress),
            line = prompter.read_line() => prompter.handle_line(line?, &mut progress).await?,
            run = &mut wait_task => {
                let run = run??;
                // The last events may arrive slightly later. The timeout avoids blocking on an
                // unavailable server.
                let remaining_events = run_updates.try_for_each(|update| {
                    progress.show_update(&update);
                    std::future::ready(Ok(()))
                });
                tokio::time::timeout(std::time::Duration::from_secs(1), remaining_events).await.ok();
                return Ok(run);
            }
        }
    }
}
