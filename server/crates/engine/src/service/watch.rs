//! Streams a run's log as it is written.

use std::{mem, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use runlog_common::error::{Error, Result};
use runlog_kernel::{
    LogUpdate,
    state::keys::{RunChange, RunKey},
};
use runlog_proto::{
    limits::{KEEP_ALIVE, MAX_INLINE_BYTES},
    v1,
};
use tokio::time::{Instant, sleep, timeout_at};

use super::events::EventPage;
use crate::{Caller, Engine, ResponseStream, notifier::Receiver, previews::PreviewReader};

/// After a delta, the next step probably commits on the same server. The store is checked for other
/// servers' writes only if none arrives within the interval between delta commits, and this delay.
const REMOTE_STEP_CHECK_DELAY: Duration = Duration::from_millis(250);

struct RunWatcher {
    engine: Arc<Engine>,
    run: RunKey,
    page: EventPage,
    receiver: Receiver<LogUpdate>,
    /// Whether the last notification was a delta that this server committed.
    is_streaming: bool,
}

impl Engine {
    /// A page is read only after the previous one is consumed, so a stalled reader holds one page.
    pub async fn watch_run(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::WatchRunRequest,
    ) -> Result<ResponseStream<v1::WatchRunResponse>> {
        let run = caller.build_run_key(&request.run_id)?;
        let receiver = self.step_notifier.subscribe(run.clone());
        let page = self.read_event_page(&run, request.from_seq, MAX_INLINE_BYTES, &[]).await?;
        let preview_reader = request
            .previews
            .then(|| self.previews.create_reader(&run, page.record.incarnation, request.from_seq));
        let watcher =
            Box::new(RunWatcher { engine: self.clone(), run, page, receiver, is_streaming: false });
        let responses = stream::try_unfold(watcher, |mut watcher| async move {
            Ok(watcher
                .wait_for_events()
                .await?
                .map(|events| (v1::WatchRunResponse { events, previews: Vec::new() }, watcher)))
        });
        Ok(match preview_reader {
            Some(reader) => add_previews(responses.boxed(), reader),
            None => responses.boxed(),
        })
    }
}

/// Sends the previews of `reader` while `responses` has no events.
fn add_previews(
    responses: ResponseStream<v1::WatchRunResponse>,
    reader: PreviewReader,
) -> ResponseStream<v1::WatchRunResponse> {
    let responses = stream::unfold((responses, reader), async |(mut responses, mut reader)| {
        let response = tokio::select! {
            biased;
            response = responses.next() => {
                response?.inspect(|response| reader.observe_events(&response.events))
            }
            previews = reader.wait_for_previews() => {
                Ok(v1::WatchRunResponse { events: Vec::new(), previews })
            }
        };
        Some((response, (responses, reader)))
    });
    responses.boxed()
}

impl RunWatcher {
    /// Returns the next events, an empty list after an idle timeout, or `None` at the end of an
    /// ended run.
    async fn wait_for_events(&mut self) -> Result<Option<Vec<v1::Event>>> {
        let (engine, idle_deadline) = (self.engine.clone(), Instant::now() + KEEP_ALIVE);
        while self.page.events.is_empty() {
            if self.page.next_seq >= self.page.record.next_seq {
                if self.page.record.end.is_some() {
                    return Ok(None);
                }
                let notification =
                    async { Ok(timeout_at(idle_deadline, self.wait_for_step()).await) };
                let Ok(notification) = engine.run_until_drain(notification).await? else {
                    return Ok(Some(Vec::new()));
                };
                match notification.filter(|step| step.incarnation == self.page.record.incarnation) {
                    Some(step) if step.next_seq <= self.page.next_seq => continue,
                    Some(LogUpdate { delta: Some(delta), .. })
                        if delta.seq == self.page.next_seq =>
                    {
                        self.page.next_seq += 1;
                        return Ok(Some(vec![*delta]));
                    }
                    _ => {}
                }
            }
            let next_page = engine
                .read_event_page(&self.run, self.page.next_seq, MAX_INLINE_BYTES, &[])
                .await?;
            if next_page.record.incarnation != self.page.record.incarnation {
                return Err(Error::NotFound(format!("{} has been deleted", self.run)));
            }
            self.page = next_page;
        }
        Ok(Some(mem::take(&mut self.page.events)))
    }

    /// Waits until the run may have changed. Returns the step if this server committed it.
    async fn wait_for_step(&mut self) -> Option<LogUpdate> {
        let wait_for_store = async {
            if self.is_streaming || self.engine.previews.is_streaming(&self.run) {
                sleep(self.engine.previews.get_commit_interval() + REMOTE_STEP_CHECK_DELAY).await;
            }
            let encoded_record = self.page.encoded_record.as_ref();
            self.engine.wait_for_change(&self.run, RunChange::Transition, encoded_record).await;
        };
        let notification = tokio::select! {
            biased;
            step = self.receiver.recv() => step,
            () = wait_for_store => None,
        };
        self.is_streaming = notification.as_ref().is_some_and(|step| step.delta.is_some());
        notification
    }
}
