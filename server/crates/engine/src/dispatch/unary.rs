//! Unary lease RPCs, for workers that cannot keep a stream open.

use std::{sync::Arc, time::Duration};

use runlog_common::error::{Error, Result};
use runlog_kernel::{Command, Reply, Report, ReportStatus};
use runlog_proto::{limits::KEEP_ALIVE, v1};
use tokio::time::{Instant, timeout_at};

use super::{lease::parse_lease, session::build_receipt};
use crate::{Caller, Engine, service::input::list_result_upload_ids};

const DEFAULT_WAIT_MS: u64 = 1_000;
const MAX_WAIT_MS: u64 = 60_000;

impl Engine {
    /// Opens a worker session that lasts for one task.
    pub async fn acquire_task(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::AcquireTaskRequest,
    ) -> Result<v1::AcquireTaskResponse> {
        let hello = v1::Hello { capacity: 1, ..request.hello.unwrap_or_default() };
        if !hello.leases.is_empty() {
            return Err(Error::invalid("hello.leases", "renew each lease with RenewLease"));
        }
        let session = self.open_worker_session(caller, hello).await?;
        let wait_ms =
            if request.wait_ms == 0 { DEFAULT_WAIT_MS } else { request.wait_ms.min(MAX_WAIT_MS) };
        let (worker, deadline) =
            (&session.connection.worker, Instant::now() + Duration::from_millis(wait_ms));
        loop {
            worker.record_heartbeat();
            let is_draining = session.connection.drain_token.is_cancelled();
            let next_keep_alive_at = Instant::now() + KEEP_ALIVE;
            match timeout_at(
                if is_draining { next_keep_alive_at } else { next_keep_alive_at.min(deadline) },
                worker.outbox.wait_for_response(),
            )
            .await
            {
                Ok(result) => {
                    let task = result?.and_then(|response| response.tasks.into_iter().next());
                    return Ok(v1::AcquireTaskResponse { task });
                }
                // A grant may be in flight, so the session is drained instead of dropped.
                Err(_) if Instant::now() >= deadline => session.connection.drain_token.cancel(),
                Err(_) => {}
            }
        }
    }

    pub async fn renew_lease(
        &self,
        caller: &Caller,
        request: v1::RenewLeaseRequest,
    ) -> Result<v1::RenewLeaseResponse> {
        let token = parse_lease(caller, &request.lease)?;
        let reply = self.execute_command(Command::Report { token, report: Report::Renew }).await?;
        Ok(v1::RenewLeaseResponse { revoked: matches!(reply, Reply::Status(ReportStatus::Stale)) })
    }

    pub async fn complete_task(
        &self,
        caller: &Caller,
        request: v1::CompleteTaskRequest,
    ) -> Result<v1::CompleteTaskResponse> {
        let v1::TaskResult { lease, outcome } = request.result.unwrap_or_default();
        let token = parse_lease(caller, &lease)?;
        let (tenant, upload_ids) =
            (token.run.tenant.clone(), list_result_upload_ids(outcome.as_ref()));
        let _reservation = self.reserve_uploads(&tenant, &upload_ids).await?;
        let report = self.parse_task_result(&tenant, outcome).await?;
        let reply = self.execute_command(Command::Report { token, report }).await?;
        self.delete_uploads(&tenant, &upload_ids).await;
        Ok(v1::CompleteTaskResponse { receipt: Some(build_receipt(lease, reply)) })
    }
}
