//! Server streams that are reopened after an error or an idle timeout.

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use runlog_proto::limits::MAX_SILENCE;
use tonic::{Response, Status, Streaming};

use crate::{
    Client, Engine, Error, Result, Run, client::rpc, retry::RetryState,
    transport::EndpointGeneration, v1,
};

/// A stream that ends after its first error.
pub type Items<T> = BoxStream<'static, Result<T>>;

/// Streams the items of the batches that `next_batch` returns, starting from `initial_state`.
pub(crate) fn stream_batches<S, T, F>(
    initial_state: S,
    next_batch: impl FnMut(S) -> F + Send + 'static,
) -> Items<T>
where
    S: Send + 'static,
    T: Send + 'static,
    F: Future<Output = Result<Option<(Vec<T>, S)>>> + Send + 'static,
{
    let batches = stream::try_unfold(initial_state, next_batch);
    batches.map_ok(|batch| stream::iter(batch).map(Ok)).try_flatten().boxed()
}

/// Fetches claimed data one event at a time, so that only one large payload is held.
pub(crate) fn resolve_claims(client: Client, events: Items<v1::Event>) -> Items<v1::Event> {
    let next_event = |(client, mut events): (Client, Items<v1::Event>)| async move {
        let Some(event) = events.try_next().await? else { return Ok(None) };
        Ok(Some((client.resolve_claim(event).await?, (client, events))))
    };
    stream::try_unfold((client, events), next_event).boxed()
}

pub(crate) fn idle_timeout_status() -> Status {
    Status::unavailable(format!("the server was silent for {MAX_SILENCE:?}"))
}

pub(crate) async fn with_idle_timeout<T>(
    future: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    tokio::time::timeout(MAX_SILENCE, future).await.unwrap_or_else(|_| Err(idle_timeout_status()))
}

/// A server stream, and the request that resumes it.
pub(crate) struct ResumableStream<R, T> {
    client: Client,
    pub request: R,
    open_stream: Option<(EndpointGeneration, Streaming<T>)>,
    retry: RetryState,
}

impl<R: Clone, T> ResumableStream<R, T> {
    pub fn new(client: Client, request: R) -> Self {
        Self { client, request, open_stream: None, retry: RetryState::default() }
    }

    /// Returns the next response, or `None` if the server has ended the stream with OK.
    async fn next_response<F>(&mut self, rpc: fn(Engine, R) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<Response<Streaming<T>>, Status>>,
    {
        loop {
            let (generation, stream) = match self.open_stream.take() {
                Some((generation, stream)) => (generation, Ok(stream)),
                None => {
                    let (generation, engine) = self.client.get_connection();
                    let open_result = with_idle_timeout(rpc(engine, self.request.clone())).await;
                    (generation, open_result.map(Response::into_inner))
                }
            };
            let status = match stream {
                Ok(mut stream) => match with_idle_timeout(stream.message()).await {
                    Ok(None) => return Ok(None),
                    Ok(response) => {
                        self.open_stream = Some((generation, stream));
                        self.retry = RetryState::default();
                        return Ok(response);
                    }
                    Err(status) => status,
                },
                Err(status) => status,
            };
            self.retry.wait_for_retry(&self.client, generation, status.into()).await?;
        }
    }

    /// Treats an end with OK as a disconnection, and waits before the retry.
    async fn handle_early_end(&mut self) -> Result<()> {
        let error = Error::from(Status::unavailable("the server ended the stream"));
        let generation = self.client.get_connection().0;
        self.retry.wait_for_retry(&self.client, generation, error).await
    }
}

/// An item of [`Run::watch`].
#[derive(Clone, Debug, PartialEq)]
pub enum RunUpdate {
    Event(Box<v1::Event>),
    Preview(v1::Preview),
}

impl Run {
    /// Streams the log from `from_seq` until the run ends: each event once and in order, across
    /// reconnections.
    pub fn events(&self, from_seq: u64) -> Items<v1::Event> {
        let events = self.open_watch(from_seq, false, |response| response.events);
        resolve_claims(self.client.clone(), events)
    }

    /// As [`Run::events`], and also streams the text of model replies before it is logged. Previews
    /// and delta events overlap: [`Previews`](crate::Previews) merges them.
    pub fn watch(&self, from_seq: u64) -> Items<RunUpdate> {
        let updates = self.open_watch(from_seq, true, |response| {
            let events = response.events.into_iter().map(Box::new).map(RunUpdate::Event);
            events.chain(response.previews.into_iter().map(RunUpdate::Preview)).collect()
        });
        let next_update = |(client, mut updates): (Client, Items<RunUpdate>)| async move {
            let Some(mut update) = updates.try_next().await? else { return Ok(None) };
            if let RunUpdate::Event(event) = &mut update {
                **event = client.resolve_claim(std::mem::take(event)).await?;
            }
            Ok(Some((update, (client, updates))))
        };
        stream::try_unfold((self.client.clone(), updates), next_update).boxed()
    }

    fn open_watch<T: Send + 'static>(
        &self,
        from_seq: u64,
        previews: bool,
        list_items: fn(v1::WatchRunResponse) -> Vec<T>,
    ) -> Items<T> {
        let request = v1::WatchRunRequest { run_id: self.id.clone(), from_seq, previews };
        // Boxed, since the stream moves its state for each response.
        let watch = Box::new(ResumableStream::new(self.client.clone(), request));
        stream_batches(watch, move |mut watch| async move {
            let Some(response) = watch.next_response(rpc!(watch_run)).await? else {
                return Ok(None);
            };
            if let Some(last_event) = response.events.last() {
                watch.request.from_seq = last_event.seq + 1;
            }
            Ok(Some((list_items(response), watch)))
        })
    }
}

pub(crate) type Subscription = ResumableStream<v1::SubscribeRequest, v1::SubscribeResponse>;

impl Subscription {
    pub async fn next_events(&mut self) -> Result<Vec<v1::Event>> {
        loop {
            let Some(response) = self.next_response(rpc!(subscribe)).await? else {
                self.handle_early_end().await?;
                continue;
            };
            if !response.cursor.is_empty() {
                self.request.cursor = response.cursor;
            }
            return Ok(response.events);
        }
    }
}

impl Client {
    /// Streams the tenant's events whose type matches one of the patterns `types`, from the time
    /// that this returns. The stream resumes automatically. If it is disconnected until its
    /// subscription expires, it ends with the reason `SUBSCRIPTION_EXPIRED`: no event is skipped
    /// silently.
    pub async fn subscribe(
        &self,
        types: impl IntoIterator<Item: Into<String>>,
    ) -> Result<Items<v1::Event>> {
        let types = types.into_iter().map(Into::into).collect();
        let request = v1::SubscribeRequest { types, ..Default::default() };
        let mut subscription = Subscription::new(self.clone(), request);
        let first_events = subscription.next_events().await?;
        let later_events = stream_batches(subscription, |mut subscription| async {
            Ok(Some((subscription.next_events().await?, subscription)))
        });
        Ok(resolve_claims(
            self.clone(),
            stream::iter(first_events).map(Ok).chain(later_events).boxed(),
        ))
    }
}
