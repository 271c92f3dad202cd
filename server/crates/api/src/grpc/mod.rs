//! The engine as a gRPC service. Each RPC is the engine's method of the same name.

mod access;
mod authentication;
mod service;
mod status;

use std::{sync::Arc, task::Poll};

pub use authentication::Authentication;
use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, OptionFuture},
    stream,
    stream::BoxStream,
};
use runlog_common::error::{Error, Result};
use runlog_engine::{Caller, Credential, Engine, ResponseStream};
use runlog_proto::v1;
pub use service::Service;
pub(crate) use status::convert_error;
use tonic::{Request, Response, Status, Streaming};

use crate::auth::build_unauthenticated_error;

/// Called before a run is started or waited for. It returns once the server can execute runs.
pub type PrepareHook = Arc<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

pub struct Api {
    engine: Arc<Engine>,
    prepare_hook: Option<PrepareHook>,
}

/// Opens the `Work` stream of a built-in worker, without encoding its messages.
pub fn open_built_in_stream(
    engine: Arc<Engine>,
    requests: BoxStream<'static, v1::WorkRequest>,
) -> BoxFuture<'static, Result<RpcStream<v1::WorkResponse>, Status>> {
    Box::pin(async move {
        let caller = Caller::from_credential(None, None, None).map_err(convert_error)?;
        let caller = Caller { is_built_in: true, ..caller };
        let responses = engine.work(&caller, requests.map(Ok)).await.map_err(convert_error)?;
        Ok(responses.map_err(convert_error).boxed())
    })
}

impl Api {
    async fn run_prepare_hook(&self) -> Result<()> {
        match &self.prepare_hook {
            Some(hook) => hook().await,
            None => Ok(()),
        }
    }
}

type RpcResult<T> = Result<Response<T>, Status>;
pub(crate) type RpcStream<T> = BoxStream<'static, Result<T, Status>>;

/// Returns the error for a stream of `credential`, once that has expired or been revoked.
async fn wait_until_invalid(credential: Arc<Credential>) -> Error {
    let expiry = OptionFuture::from(credential.expires_at.map(tokio::time::sleep_until));
    tokio::select! {
        biased;
        Some(()) = expiry => build_unauthenticated_error(),
        // The client then reconnects, which succeeds if the credential has only changed.
        () = credential.revocation_token.cancelled() => {
            Error::Unavailable("a reload has changed or removed the stream's credential".into())
        }
    }
}

/// Converts `responses` to a gRPC stream that fails when the caller's credential becomes invalid.
fn build_stream_response<T: Send + 'static>(
    caller: &Caller,
    mut responses: ResponseStream<T>,
) -> Response<RpcStream<T>> {
    if let Some(credential) = caller.credential.clone() {
        let mut invalidation = Box::pin(wait_until_invalid(credential));
        let mut valid_responses = Some(responses);
        let limited_stream = stream::poll_fn(move |cx| {
            let Some(responses) = &mut valid_responses else { return Poll::Ready(None) };
            let Poll::Ready(error) = invalidation.as_mut().poll(cx) else {
                return responses.poll_next_unpin(cx);
            };
            valid_responses = None;
            Poll::Ready(Some(Err(error)))
        });
        responses = limited_stream.boxed();
    }
    Response::new(responses.map_err(convert_error).boxed())
}

macro_rules! impl_rpcs {
    (
        unary { $($unary:ident($request:ident) -> $response:ident;)* }
        executing { $($executing:ident($executing_request:ident) -> $executing_response:ident;)* }
        streaming { $($streaming:ident($stream_request:ident) -> $stream:ident<$item:ident>;)* }
    ) => {
        #[tonic::async_trait]
        impl v1::engine_server::Engine for Api {
            $(async fn $unary(&self, request: Request<v1::$request>) -> RpcResult<v1::$response> {
                let (caller, request) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                Ok(Response::new(self.engine.$unary(&caller, request).await.map_err(convert_error)?))
            })*

            $(async fn $executing(&self, request: Request<v1::$executing_request>) -> RpcResult<v1::$executing_response> {
                let (caller, request) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                self.run_prepare_hook().await.map_err(convert_error)?;
                Ok(Response::new(self.engine.$executing(&caller, request).await.map_err(convert_error)?))
            })*

            $(type $stream = RpcStream<v1::$item>;

            async fn $streaming(&self, request: Request<v1::$stream_request>) -> RpcResult<Self::$stream> {
                let (caller, request) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                Ok(build_stream_response(&caller, self.engine.$streaming(&caller, request).await.map_err(convert_error)?))
            })*

            type SendMessageStream = RpcStream<v1::SendMessageResponse>;

            async fn send_message(&self, request: Request<v1::SendMessageRequest>) -> RpcResult<Self::SendMessageStream> {
                let (caller, request) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                self.run_prepare_hook().await.map_err(convert_error)?;
                Ok(build_stream_response(&caller, self.engine.send_message(&caller, request).await.map_err(convert_error)?))
            }

            type WorkStream = RpcStream<v1::WorkResponse>;

            async fn work(&self, request: Request<Streaming<v1::WorkRequest>>) -> RpcResult<Self::WorkStream> {
                let (caller, requests) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                Ok(build_stream_response(&caller, self.engine.work(&caller, requests.map_err(status::convert_client_error)).await.map_err(convert_error)?))
            }

            type ImportRunsStream = RpcStream<v1::ImportRunsResponse>;

            async fn import_runs(
                &self,
                request: Request<Streaming<v1::ImportRunsRequest>>,
            ) -> RpcResult<Self::ImportRunsStream> {
                let (caller, mut requests) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                let first = requests.message().await?.unwrap_or_default();
                if first.resume {
                    access::check_may_resume(&caller).map_err(convert_error)?;
                    self.run_prepare_hook().await.map_err(convert_error)?;
                }
                Ok(build_stream_response(&caller, self.engine.import_runs(first, requests.map_err(status::convert_client_error).boxed()).map_err(convert_error)?))
            }

            async fn write_payload(
                &self,
                request: Request<Streaming<v1::WritePayloadRequest>>,
            ) -> RpcResult<v1::WritePayloadResponse> {
                let (caller, chunks) = access::authorize_request(&self.engine, request).await.map_err(convert_error)?;
                Ok(Response::new(self.engine.write_payload(&caller, chunks.map_err(status::convert_client_error)).await.map_err(convert_error)?))
            }
        }
    };
}

impl_rpcs! {
    unary {
        put_agent(PutAgentRequest) -> PutAgentResponse;
        get_agent(GetAgentRequest) -> GetAgentResponse;
        list_agents(ListAgentsRequest) -> ListAgentsResponse;
        get_run_agent(GetRunAgentRequest) -> GetRunAgentResponse;
        get_run(GetRunRequest) -> GetRunResponse;
        list_runs(ListRunsRequest) -> ListRunsResponse;
        cancel_run(CancelRunRequest) -> CancelRunResponse;
        complete_run(CompleteRunRequest) -> CompleteRunResponse;
        pause_run(PauseRunRequest) -> PauseRunResponse;
        resume_run(ResumeRunRequest) -> ResumeRunResponse;
        update_budget(UpdateBudgetRequest) -> UpdateBudgetResponse;
        list_bulk_operations(ListBulkOperationsRequest) -> ListBulkOperationsResponse;
        set_timer(SetTimerRequest) -> SetTimerResponse;
        erase_run(EraseRunRequest) -> EraseRunResponse;
        erase_owner(EraseOwnerRequest) -> EraseOwnerResponse;
        append(AppendRequest) -> AppendResponse;
        signal(SignalRequest) -> SignalResponse;
        read_events(ReadEventsRequest) -> ReadEventsResponse;
        acquire_task(AcquireTaskRequest) -> AcquireTaskResponse;
        renew_lease(RenewLeaseRequest) -> RenewLeaseResponse;
        complete_task(CompleteTaskRequest) -> CompleteTaskResponse;
        read_snapshot(ReadSnapshotRequest) -> ReadSnapshotResponse;
        wake_algorithm(WakeAlgorithmRequest) -> WakeAlgorithmResponse;
        list_approvals(ListApprovalsRequest) -> ListApprovalsResponse;
        resolve_approval(ResolveApprovalRequest) -> ResolveApprovalResponse;
        list_questions(ListQuestionsRequest) -> ListQuestionsResponse;
        answer_question(AnswerQuestionRequest) -> AnswerQuestionResponse;
        list_unresolved(ListUnresolvedRequest) -> ListUnresolvedResponse;
        resolve_call(ResolveCallRequest) -> ResolveCallResponse;
        get_decision(GetDecisionRequest) -> GetDecisionResponse;
        get_session(GetSessionRequest) -> GetSessionResponse;
        list_sessions(ListSessionsRequest) -> ListSessionsResponse;
        close_session(CloseSessionRequest) -> CloseSessionResponse;
        list_groups(ListGroupsRequest) -> ListGroupsResponse;
        delete_group(DeleteGroupRequest) -> DeleteGroupResponse;
        list_parked(ListParkedRequest) -> ListParkedResponse;
        retry_parked(RetryParkedRequest) -> RetryParkedResponse;
        list_queues(ListQueuesRequest) -> ListQueuesResponse;
        list_workers(ListWorkersRequest) -> ListWorkersResponse;
        get_caller(GetCallerRequest) -> GetCallerResponse;
        list_usage(ListUsageRequest) -> ListUsageResponse;
        list_outcomes(ListOutcomesRequest) -> ListOutcomesResponse;
        list_rate_limits(ListRateLimitsRequest) -> ListRateLimitsResponse;
        list_tenants(ListTenantsRequest) -> ListTenantsResponse;
    }
    executing {
        start_run(StartRunRequest) -> StartRunResponse;
        create_session(CreateSessionRequest) -> CreateSessionResponse;
        fork_run(ForkRunRequest) -> ForkRunResponse;
        retry_run(RetryRunRequest) -> RetryRunResponse;
        start_bulk_operation(StartBulkOperationRequest) -> StartBulkOperationResponse;
        get_bulk_operation(GetBulkOperationRequest) -> GetBulkOperationResponse;
        wait_run(WaitRunRequest) -> WaitRunResponse;
        list_tools(ListToolsRequest) -> ListToolsResponse;
        put_schedule(PutScheduleRequest) -> PutScheduleResponse;
        get_schedule(GetScheduleRequest) -> GetScheduleResponse;
        list_schedules(ListSchedulesRequest) -> ListSchedulesResponse;
        delete_schedule(DeleteScheduleRequest) -> DeleteScheduleResponse;
        pause_schedule(PauseScheduleRequest) -> PauseScheduleResponse;
        resume_schedule(ResumeScheduleRequest) -> ResumeScheduleResponse;
        trigger_schedule(TriggerScheduleRequest) -> TriggerScheduleResponse;
    }
    streaming {
        watch_run(WatchRunRequest) -> WatchRunStream<WatchRunResponse>;
        subscribe(SubscribeRequest) -> SubscribeStream<SubscribeResponse>;
        read_payload(ReadPayloadRequest) -> ReadPayloadStream<ReadPayloadResponse>;
        read_transcript(ReadTranscriptRequest) -> ReadTranscriptStream<ReadTranscriptResponse>;
        export_runs(ExportRunsRequest) -> ExportRunsStream<ExportRunsResponse>;
        verify(VerifyRequest) -> VerifyStream<VerifyResponse>;
    }
}
