//! Reads logs through RPCs.

use futures::TryStreamExt;
use runlog_proto::v1;
use tonic::Status;

use super::retry::call_with_retry;
use crate::http::{Client, Rpc};

pub async fn read_page(
    client: &Client,
    run_id: &str,
    from_seq: u64,
    types: &[&str],
) -> Result<v1::ReadEventsResponse, Status> {
    let types = Vec::from_iter(types.iter().copied().map(String::from));
    let request = v1::ReadEventsRequest { run_id: run_id.into(), from_seq, max_bytes: 0, types };
    call_with_retry(client, Rpc::read_events, request).await
}

/// Replaces the data of `event` with its payload, if it is a claim check.
pub async fn resolve_claim(client: &Client, event: &mut v1::Event) -> Result<(), Status> {
    if !event.claimed {
        return Ok(());
    }
    let request = v1::ReadPayloadRequest { run_id: event.run_id.clone(), seq: event.seq };
    let mut responses = call_with_retry(client, Rpc::read_payload, request).await?;
    let mut data = Vec::new();
    while let Some(response) = responses.try_next().await? {
        data.extend_from_slice(&response.chunk);
    }
    event.data = String::from_utf8(data).map_err(|error| Status::data_loss(error.to_string()))?;
    Ok(())
}
