//! Any RPC by its name, on encoded messages. This is what the bindings of other languages call.
//!
//! A call behaves as its typed method does: it is retried under an id that makes that safe, large
//! JSON is uploaded and downloaded, and `WatchRun` and `Subscribe` resume.

use futures::{
    StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::uri::PathAndQuery;
use prost::Message;
use runlog_proto::UnaryRequest;
use tonic::Request;

use crate::{
    Client, Engine, Erase, Error, Items, Result, RunUpdate,
    client::{ensure_id, rpc},
    codec::PassThroughCodec,
    streams::Subscription,
    v1,
};

const MAX_UPDATES_PER_RESPONSE: usize = 256;

impl Client {
    /// Calls the unary RPC `method`, such as `GetRun`.
    pub async fn call_encoded(&self, method: &str, request: Vec<u8>) -> Result<Vec<u8>> {
        match method {
            "StartRun" => {
                let mut request: v1::StartRunRequest = decode_request(&request)?;
                ensure_id(&mut request.run_id);
                Ok(self.call_with_payloads(request, rpc!(start_run)).await?.encode_to_vec())
            }
            "ForkRun" => {
                self.call_with_id::<v1::ForkRunRequest>(&request, |r| &mut r.fork_id).await
            }
            "StartBulkOperation" => {
                self.call_with_id::<v1::StartBulkOperationRequest>(&request, |r| {
                    &mut r.operation_id
                })
                .await
            }
            "SetTimer" => self.call_with_id::<v1::SetTimerRequest>(&request, |r| &mut r.id).await,
            "CreateSession" => {
                self.call_with_id::<v1::CreateSessionRequest>(&request, |r| &mut r.session_id).await
            }
            "TriggerSchedule" => {
                self.call_with_id::<v1::TriggerScheduleRequest>(&request, |r| &mut r.run_id).await
            }
            "WaitRun" => match decode_request(&request)? {
                v1::WaitRunRequest { run_id, wait_ms: 0 } => {
                    let run = Some(self.run(run_id).wait().await?);
                    Ok(v1::WaitRunResponse { run }.encode_to_vec())
                }
                _ => self.call_path(build_path(method)?, request).await,
            },
            "Signal" => {
                let mut request: v1::SignalRequest = decode_request(&request)?;
                ensure_id(&mut request.id);
                let mut response = self.call_with_payloads(request, rpc!(signal)).await?;
                self.download_events(&mut response.event).await?;
                Ok(response.encode_to_vec())
            }
            "Append" => {
                let request: v1::AppendRequest = decode_request(&request)?;
                let run = self.run(request.run_id);
                let events = run.append(request.events, request.expected_seq).await?;
                Ok(v1::AppendResponse { events }.encode_to_vec())
            }
            "EraseRun" => {
                let v1::EraseRunRequest { run_id, delete, force, reason } =
                    decode_request(&request)?;
                let erased = Some(self.run(run_id).erase(Erase { delete, force, reason }).await?);
                Ok(v1::EraseRunResponse { erased }.encode_to_vec())
            }
            "ReadEvents" => {
                let request: v1::ReadEventsRequest = decode_request(&request)?;
                let mut response = self.call_unary(request).await?;
                self.download_events(&mut response.events).await?;
                Ok(response.encode_to_vec())
            }
            "ListApprovals" => {
                let request: v1::ListApprovalsRequest = decode_request(&request)?;
                let mut response = self.call_unary(request).await?;
                for approval in &mut response.approvals {
                    self.load_arguments(&approval.run_id, approval.seq, &mut approval.arguments)
                        .await?;
                }
                Ok(response.encode_to_vec())
            }
            "ListUnresolved" => {
                let request: v1::ListUnresolvedRequest = decode_request(&request)?;
                let mut response = self.call_unary(request).await?;
                for call in &mut response.calls {
                    self.load_arguments(&call.run_id, call.seq, &mut call.arguments).await?;
                }
                Ok(response.encode_to_vec())
            }
            _ => self.call_path(build_path(method)?, request).await,
        }
    }

    /// Calls the server-streaming RPC `method`.
    pub fn watch_encoded(&self, method: &str, request: Vec<u8>) -> Items<Vec<u8>> {
        let (client, method) = (self.clone(), method.to_owned());
        async move { client.open_server_stream(&method, request).await }
            .try_flatten_stream()
            .boxed()
    }

    /// Calls the client-streaming RPC `method`. It is not retried, since `requests` are consumed.
    pub fn upload_encoded(
        &self,
        method: &str,
        requests: BoxStream<'static, Vec<u8>>,
    ) -> Items<Vec<u8>> {
        let (client, path) = (self.clone(), build_path(method));
        let open = async move {
            let responses =
                client.open_grpc().streaming(Request::new(requests), path?, PassThroughCodec).await;
            Ok::<_, Error>(responses?.into_inner().err_into())
        };
        open.try_flatten_stream().boxed()
    }

    async fn open_server_stream(&self, method: &str, request: Vec<u8>) -> Result<Items<Vec<u8>>> {
        match method {
            "WatchRun" => {
                let request: v1::WatchRunRequest = decode_request(&request)?;
                let run = self.run(request.run_id);
                let updates = if request.previews {
                    run.watch(request.from_seq)
                } else {
                    run.events(request.from_seq).map_ok(Box::new).map_ok(RunUpdate::Event).boxed()
                };
                let responses = updates
                    .ready_chunks(MAX_UPDATES_PER_RESPONSE)
                    .flat_map(|updates| stream::iter(group_updates(updates)));
                Ok(responses.map_ok(|response| response.encode_to_vec()).boxed())
            }
            "Subscribe" => {
                let subscription = Subscription::new(self.clone(), decode_request(&request)?);
                let state = (self.clone(), subscription);
                let responses = stream::try_unfold(state, |(client, mut subscription)| async {
                    let mut events = subscription.next_events().await?;
                    client.download_events(&mut events).await?;
                    let cursor = subscription.request.cursor.clone();
                    let response = v1::SubscribeResponse { events, cursor };
                    Ok(Some((response.encode_to_vec(), (client, subscription))))
                });
                Ok(responses.boxed())
            }
            "SendMessage" => {
                let mut request: v1::SendMessageRequest = decode_request(&request)?;
                ensure_id(&mut request.nonce);
                let responses = self.call_with_payloads(request, rpc!(send_message)).await?;
                let client = self.clone();
                let download = move |mut response: v1::SendMessageResponse| {
                    let client = client.clone();
                    async move {
                        client.download_events(&mut response.events).await?;
                        client.download_events(&mut response.reply).await?;
                        Ok(response.encode_to_vec())
                    }
                };
                Ok(responses.err_into().and_then(download).boxed())
            }
            _ => {
                let path = &build_path(method)?;
                let open = |_: Engine, request| async move {
                    let request = Request::new(request);
                    self.open_grpc().server_streaming(request, path.clone(), PassThroughCodec).await
                };
                Ok(self.call(request, open).await?.err_into().boxed())
            }
        }
    }

    /// `get_id` selects the field that makes the RPC idempotent. It is generated if it is empty.
    async fn call_with_id<R: UnaryRequest + Default>(
        &self,
        request: &[u8],
        get_id: fn(&mut R) -> &mut String,
    ) -> Result<Vec<u8>> {
        let mut request: R = decode_request(request)?;
        ensure_id(get_id(&mut request));
        self.call_path(PathAndQuery::from_static(R::PATH), request.encode_to_vec()).await
    }

    async fn download_events(
        &self,
        events: impl IntoIterator<Item = &mut v1::Event, IntoIter: Send>,
    ) -> Result<()> {
        for event in events {
            *event = self.resolve_claim(std::mem::take(event)).await?;
        }
        Ok(())
    }
}

/// Joins consecutive events, and consecutive previews. Each response costs a binding a round trip
/// between threads.
fn group_updates(updates: Vec<Result<RunUpdate>>) -> Vec<Result<v1::WatchRunResponse>> {
    let mut responses = Vec::<Result<v1::WatchRunResponse>>::new();
    for update in updates {
        let last_response = responses.last_mut().and_then(|response| response.as_mut().ok());
        match update {
            Ok(RunUpdate::Event(event)) => match last_response {
                Some(response) if response.previews.is_empty() => response.events.push(*event),
                _ => responses
                    .push(Ok(v1::WatchRunResponse { events: vec![*event], previews: vec![] })),
            },
            Ok(RunUpdate::Preview(preview)) => match last_response {
                Some(response) if response.events.is_empty() => response.previews.push(preview),
                _ => responses
                    .push(Ok(v1::WatchRunResponse { events: vec![], previews: vec![preview] })),
            },
            Err(error) => responses.push(Err(error)),
        }
    }
    responses
}

fn decode_request<T: Message + Default>(encoded: &[u8]) -> Result<T> {
    T::decode(encoded).map_err(Error::invalid_argument)
}

fn build_path(method: &str) -> Result<PathAndQuery> {
    format!("/runlog.v1.Engine/{method}").parse().map_err(Error::invalid_argument)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grouped_updates_keep_their_order_and_precede_an_error() {
        let updates = "eeppe!".chars().map(|kind| match kind {
            'e' => Ok(RunUpdate::Event(Box::default())),
            'p' => Ok(RunUpdate::Preview(v1::Preview::default())),
            _ => Err(Error::invalid_argument("test")),
        });
        let counts = group_updates(updates.collect()).into_iter().map(|response| {
            response.ok().map(|response| (response.events.len(), response.previews.len()))
        });
        assert_eq!(Vec::from_iter(counts), [Some((2, 0)), Some((0, 2)), Some((1, 0)), None]);
    }
}
