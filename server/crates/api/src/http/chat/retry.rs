//! A chat request makes several RPCs. Its first one is rejected if the tenant exceeds its request
//! rate. The later ones wait instead, since otherwise a low limit would reject every request.

use tonic::Status;
use tonic_types::StatusExt;

use crate::http::{Client, RpcMethod};

const MAX_RETRIES: usize = 100;
const RATE_LIMIT_NAME: &str = "requests_per_s";

/// Calls `method`, and repeats it while the request rate limit rejects it.
pub async fn call_with_retry<'a, R: Clone, T>(
    client: &'a Client,
    method: RpcMethod<'a, R, T>,
    request: R,
) -> Result<T, Status> {
    let mut retry_count = 0;
    loop {
        match client.call_rpc(method, request.clone()).await {
            Ok(response) => return Ok(response),
            Err(status) => wait_for_retry(status, &mut retry_count).await?,
        }
    }
}

/// Returns `status` unless the request rate limit has caused it.
pub async fn wait_for_retry(status: Status, retry_count: &mut usize) -> Result<(), Status> {
    let limit = status.get_details_error_info().and_then(|mut info| info.metadata.remove("limit"));
    let can_retry = limit.as_deref() == Some(RATE_LIMIT_NAME) && *retry_count < MAX_RETRIES;
    match status.get_details_retry_info().and_then(|info| info.retry_delay) {
        Some(delay) if can_retry => tokio::time::sleep(delay).await,
        _ => return Err(status),
    }
    *retry_count += 1;
    Ok(())
}
