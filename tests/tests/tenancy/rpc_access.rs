//! Calls every RPC with no credential, with each wrong scope, as another user and as another
//! tenant, over gRPC and over HTTP.

use std::collections::BTreeSet;

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream};
use prost::Message;
use runlog_sdk::{Client, Code, Engine, Group, v1};
use runlog_tests::{mock_model, read_log, wait_for_events, with_timeout};
use serde_json::json;
use tonic::Status;

use crate::tenancy::{
    Fixture, TENANT_SCOPES, build_declaration, http_gateway::create_gateway_client,
    start_worker_and_put_agent,
};

/// The resources that the requests refer to. All belong to the user ann in the tenant acme.
#[derive(Clone, Default)]
struct ResourceIds {
    run_id: String,
    call_id: String,
    approval_seq: u64,
    session_id: String,
    agent: String,
    group: String,
    unresolved_call_id: String,
    question_call_id: String,
    lease: String,
    model_lease: String,
    cursor: String,
    tool: String,
    user: String,
}

/// The response that a caller other than the owner must receive.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ExpectedResponse {
    Error(Code),
    /// The same error as for a resource that does not exist.
    NotFound,
    /// A successful response without the owner's resources.
    Filtered,
    /// A successful response, since the request refers to none of ann's resources.
    Allowed,
}

const DENIED: ExpectedResponse = ExpectedResponse::Error(Code::PermissionDenied);
const INVALID: ExpectedResponse = ExpectedResponse::Error(Code::InvalidArgument);
/// A substring of each of ann's resource names.
const OWNER_MARKER: &str = "anns";

type RpcCall = fn(Engine, ResourceIds) -> LocalBoxFuture<'static, Result<String, Status>>;

struct RpcCase {
    rpc: &'static str,
    scopes: &'static str,
    other_user: ExpectedResponse,
    other_tenant: ExpectedResponse,
    call: RpcCall,
}

macro_rules! request {
    ($name:ident { $($field:ident: $value:expr),* }) => {{
        #[allow(clippy::needless_update)]
        let request = v1::$name { $($field: $value.into(),)* ..Default::default() };
        request
    }};
}

macro_rules! table {
    ($n:ident; $($rpc:ident $(. $first:ident)?, $scopes:literal, $user:expr, $tenant:expr, $request:expr;)*) => {
        vec![$(RpcCase {
            rpc: stringify!($rpc),
            scopes: $scopes,
            other_user: $user,
            other_tenant: $tenant,
            call: |mut engine, $n| async move {
                let _ = &$n;
                #[allow(unused_mut)]
                let mut response = engine.$rpc($request).await?.into_inner();
                Ok(format!("{:?}", response$(.$first().await?)?))
            }.boxed_local(),
        }),*]
    };
}

fn build_hello(tool: &str) -> v1::Hello {
    let tools = vec![v1::ToolDeclaration { lease_ttl_ms: 3_600_000, ..build_declaration(tool) }];
    request!(Hello { worker_id: rand::random::<u64>().to_string(), tools: tools })
}

fn build_dry_run(id: &str) -> v1::StartBulkOperationRequest {
    let (action, filter) = (v1::BulkAction::Pause, request!(RunFilter { agent: "none" }));
    request!(StartBulkOperationRequest {
        operation_id: id,
        action: action,
        filter: filter,
        dry_run: true
    })
}

/// Lists the cases in an order in which the owner can make each call.
fn list_rpc_cases() -> Vec<RpcCase> {
    use ExpectedResponse::{Allowed, Filtered, NotFound};
    table! { n;
        put_agent, "define", DENIED, Allowed, request!(PutAgentRequest { definition: mock_model::build_agent_definition(&["gated"]) });
        get_agent, "read define", Allowed, NotFound, request!(GetAgentRequest { name: n.agent });
        list_agents, "read define", Allowed, Filtered, request!(ListAgentsRequest {});
        get_run_agent, "read", NotFound, NotFound, request!(GetRunAgentRequest { run_id: n.run_id });
        start_run, "run", NotFound, NotFound, request!(StartRunRequest { agent: "pseudo", parent_run_id: n.run_id });
        get_run, "read", NotFound, NotFound, request!(GetRunRequest { run_id: n.run_id });
        wait_run, "read", NotFound, NotFound, request!(WaitRunRequest { run_id: n.run_id, wait_ms: 500u64 });
        list_runs, "read", Filtered, Filtered, request!(ListRunsRequest {});
        fork_run, "run", NotFound, NotFound, request!(ForkRunRequest { run_id: n.run_id });
        pause_run, "run", NotFound, NotFound, request!(PauseRunRequest { run_id: n.run_id });
        resume_run, "run", NotFound, NotFound, request!(ResumeRunRequest { run_id: n.run_id });
        update_budget, "admin", DENIED, NotFound,
            request!(UpdateBudgetRequest { run_id: n.run_id, budget: request!(Budget { deadline_s: 3_600.0 }) });
        start_bulk_operation, "admin", DENIED, Allowed, build_dry_run("");
        get_bulk_operation, "admin", DENIED, NotFound, request!(GetBulkOperationRequest { operation_id: n.agent });
        list_bulk_operations, "admin", DENIED, Filtered, request!(ListBulkOperationsRequest {});
        set_timer, "run", NotFound, NotFound, request!(SetTimerRequest { run_id: n.run_id, kind: "k" });
        append, "run", NotFound, NotFound,
            request!(AppendRequest { run_id: n.run_id, events: [request!(NewEvent { r#type: "my.note" })] });
        signal, "run", NotFound, NotFound, request!(SignalRequest { run_id: n.run_id, r#type: "my.note" });
        read_events, "read work", NotFound, NotFound, request!(ReadEventsRequest { run_id: n.run_id });
        watch_run.message, "read", NotFound, NotFound, request!(WatchRunRequest { run_id: n.run_id });
        subscribe.message, "read", ExpectedResponse::Error(Code::OutOfRange), ExpectedResponse::Error(Code::OutOfRange),
            request!(SubscribeRequest { cursor: n.cursor });
        read_payload.message, "read approve work", NotFound, NotFound, request!(ReadPayloadRequest { run_id: n.run_id });
        write_payload, "run work", Allowed, Allowed, stream::iter([request!(WritePayloadRequest { chunk: "{}" })]);
        work.message, "work", DENIED, INVALID,
            stream::iter([request!(WorkRequest { hello: v1::Hello { leases: vec![n.lease], ..build_hello("other") } })])
                .chain(stream::pending());
        acquire_task, "work", DENIED, Filtered, request!(AcquireTaskRequest { hello: build_hello(&n.tool), wait_ms: 1_000u64 });
        renew_lease, "work", DENIED, INVALID, request!(RenewLeaseRequest { lease: n.lease });
        complete_task, "work", DENIED, INVALID,
            request!(CompleteTaskRequest { result: request!(TaskResult { lease: n.lease }) });
        read_transcript.message, "work", DENIED, INVALID, request!(ReadTranscriptRequest { lease: n.model_lease });
        wake_algorithm, "work", DENIED, NotFound, request!(WakeAlgorithmRequest { run_id: n.run_id });
        read_snapshot, "work", DENIED, NotFound, request!(ReadSnapshotRequest { run_id: n.run_id });
        list_approvals, "read approve", Filtered, Filtered, request!(ListApprovalsRequest {});
        resolve_approval, "approve", NotFound, NotFound, request!(ResolveApprovalRequest { run_id: n.run_id, call_id: n.call_id });
        get_decision, "read approve", NotFound, NotFound,
            request!(GetDecisionRequest { run_id: n.run_id, call_id: n.call_id, seq: n.approval_seq });
        list_questions, "read", NotFound, Filtered, request!(ListQuestionsRequest { run_id: n.run_id });
        answer_question, "run", NotFound, NotFound, request!(AnswerQuestionRequest { run_id: n.run_id, call_id: n.question_call_id });
        list_unresolved, "read approve", Filtered, Filtered, request!(ListUnresolvedRequest {});
        resolve_call, "approve", NotFound, NotFound,
            request!(ResolveCallRequest { run_id: n.run_id, call_id: n.unresolved_call_id, finding: v1::resolve_call_request::Finding::NoEffect(true) });
        send_message.message, "run", NotFound, NotFound, request!(SendMessageRequest { session_id: n.session_id, text: "[]" });
        get_session, "read", NotFound, NotFound, request!(GetSessionRequest { session_id: n.session_id });
        list_sessions, "read", Filtered, Filtered, request!(ListSessionsRequest {});
        close_session, "run", NotFound, NotFound, request!(CloseSessionRequest { session_id: n.session_id });
        create_session, "run", ExpectedResponse::Error(Code::AlreadyExists), Allowed,
            request!(CreateSessionRequest { session_id: n.session_id, agent: "pseudo" });
        list_usage, "read", DENIED, Allowed, request!(ListUsageRequest { user: n.user });
        list_outcomes, "read", DENIED, Allowed, request!(ListOutcomesRequest {});
        list_rate_limits, "", DENIED, DENIED, request!(ListRateLimitsRequest {});
        list_queues, "admin", DENIED, Filtered, request!(ListQueuesRequest {});
        list_tools, "admin", DENIED, Filtered, request!(ListToolsRequest {});
        list_workers, "admin", DENIED, Filtered, request!(ListWorkersRequest {});
        get_caller, "run read approve work define admin delegate chat", Allowed, Allowed, request!(GetCallerRequest {});
        put_schedule, "", DENIED, Allowed,
            request!(PutScheduleRequest { name: "yearly", settings: request!(ScheduleSettings { cron: "@yearly", agent: "pseudo" }) });
        get_schedule, "admin", DENIED, NotFound, request!(GetScheduleRequest { name: n.agent });
        list_schedules, "admin", DENIED, Filtered, request!(ListSchedulesRequest {});
        resume_schedule, "admin", DENIED, NotFound, request!(ResumeScheduleRequest { name: n.agent });
        pause_schedule, "admin", DENIED, NotFound, request!(PauseScheduleRequest { name: n.agent });
        trigger_schedule, "admin", DENIED, NotFound, request!(TriggerScheduleRequest { name: n.agent });
        delete_schedule, "admin", DENIED, NotFound, request!(DeleteScheduleRequest { name: n.agent });
        list_groups, "admin", DENIED, Filtered, request!(ListGroupsRequest {});
        list_parked, "admin", DENIED, NotFound, request!(ListParkedRequest { group: n.group });
        retry_parked, "admin", DENIED, NotFound, request!(RetryParkedRequest { group: n.group });
        delete_group, "admin", DENIED, NotFound, request!(DeleteGroupRequest { name: n.group });
        list_tenants, "", DENIED, DENIED, request!(ListTenantsRequest {});
        verify.message, "", DENIED, DENIED, request!(VerifyRequest {});
        export_runs.message, "read", NotFound, NotFound, request!(ExportRunsRequest { run_ids: [n.run_id] });
        import_runs.message, "", DENIED, DENIED, stream::iter([request!(ImportRunsRequest { last: true })]);
        complete_run, "run", NotFound, NotFound,
            request!(CompleteRunRequest { run_id: n.run_id, outcome: request!(Outcome { kind: "failed" }) });
        cancel_run, "run", NotFound, NotFound, request!(CancelRunRequest { run_id: n.run_id });
        retry_run, "run", NotFound, NotFound, request!(RetryRunRequest { run_id: n.run_id });
        erase_run, "admin", DENIED, NotFound, request!(EraseRunRequest { run_id: n.run_id, force: true });
        erase_owner, "admin", DENIED, Allowed,
            request!(EraseOwnerRequest { owner: v1::erase_owner_request::Owner::User(n.user), force: true });
    }
}

#[test]
fn the_table_has_every_rpc() {
    let files = prost_types::FileDescriptorSet::decode(runlog_proto::FILE_DESCRIPTOR_SET).unwrap();
    let methods =
        files.file.iter().flat_map(|file| &file.service).flat_map(|service| &service.method);
    let declared_rpcs: BTreeSet<_> = methods.map(|method| method.name().to_lowercase()).collect();
    assert_eq!(
        declared_rpcs,
        list_rpc_cases().iter().map(|case| case.rpc.replace('_', "")).collect()
    );
}

async fn acquire_model_task(fixture: &Fixture) -> v1::Task {
    let providers = [request!(ProviderDeclaration { name: "manual" })];
    let hello = request!(Hello { worker_id: "model", providers: providers });
    let acquire_task = async |wait_ms: u64| {
        let request = request!(AcquireTaskRequest { hello: hello.clone(), wait_ms: wait_ms });
        fixture
            .create_client("acme")
            .engine()
            .acquire_task(request)
            .await
            .unwrap()
            .into_inner()
            .task
    };
    acquire_task(1).await;
    let agent = json!({"name": "anns-model", "model": "manual/m"});
    fixture.create_client("acme").put_agent(agent.to_string()).await.unwrap();
    fixture.create_client("ann").start("anns-model").task("Hello.").await.unwrap();
    acquire_task(60_000).await.unwrap()
}

async fn create_resources(fixture: &Fixture) -> ResourceIds {
    let (acme, ann) = (fixture.create_client("acme"), fixture.create_client("ann"));
    let turns =
        r#"[[["lost", {}]], [["gated", {}], ["gated", {}], ["ask_user", {"question": "Which?"}]]]"#;
    let agent = json!({
        "name": "loser", "model": mock_model::MODEL, "tools": ["lost", "gated"], "ask_user": true,
    });
    acme.put_agent(agent.to_string()).await.unwrap();
    let run = ann.start("loser").id("anns-run").task(turns).await.unwrap();
    let get_call_id =
        |events: Vec<serde_json::Value>| events[0]["call_id"].as_str().unwrap().into();
    let call_id = get_call_id(wait_for_events(&run, "aaa.approval.requested", 2).await);
    let approvals = ann.engine().list_approvals(request!(ListApprovalsRequest {})).await;
    let approval_seq = approvals.unwrap().into_inner().approvals[0].seq;
    let unresolved_call_id = get_call_id(wait_for_events(&run, "aaa.tool.failed", 1).await);
    let question_call_id = get_call_id(wait_for_events(&run, "runlog.question.asked", 1).await);
    let session = request!(CreateSessionRequest { session_id: "anns-session", agent: "pseudo" });
    ann.create_session(session).await.unwrap();
    let acquire_task = async |wait_ms: u64| {
        let request =
            request!(AcquireTaskRequest { hello: build_hello("manual"), wait_ms: wait_ms });
        acme.engine().acquire_task(request).await.unwrap().into_inner().task
    };
    acquire_task(1).await;
    let agent = json!({"name": "anns-agent", "model": mock_model::MODEL, "tools": ["manual"]});
    acme.put_agent(agent.to_string()).await.unwrap();
    let settings = request!(ScheduleSettings { cron: "@yearly", agent: "pseudo" });
    acme.schedule("anns-agent").put(settings).await.unwrap();
    acme.start_bulk_operation(build_dry_run("anns-agent")).await.unwrap();
    let queued_run =
        ann.start("anns-agent").id("anns-calls").task(r#"[[["manual", {}], ["manual", {}]]]"#);
    wait_for_events(&queued_run.await.unwrap(), "aaa.tool.requested", 2).await;
    let subscribe_request = request!(SubscribeRequest { types: ["my.*".into()] });
    let mut subscription = ann.engine().subscribe(subscribe_request).await.unwrap().into_inner();
    ResourceIds {
        run_id: run.id().into(),
        call_id,
        approval_seq,
        unresolved_call_id,
        question_call_id,
        session_id: "anns-session".into(),
        agent: "anns-agent".into(),
        group: "anns-group".into(),
        lease: acquire_task(60_000).await.unwrap().lease,
        model_lease: acquire_model_task(fixture).await.lease,
        cursor: subscription.message().await.unwrap().unwrap().cursor,
        tool: "manual".into(),
        user: "ann".into(),
    }
}

#[tokio::test]
async fn each_rpc_rejects_unauthorized_callers() {
    check_rpc_cases(|url| Client::connect(url).unwrap(), &[]).await;
}

#[tokio::test]
async fn each_rpc_rejects_unauthorized_callers_over_http() {
    check_rpc_cases(create_gateway_client, &["work"]).await;
}

/// `connect` takes the server's URL, and returns the client that makes the table's calls.
async fn check_rpc_cases(connect: fn(&str) -> Client, omitted_rpcs: &[&str]) {
    let list_cases =
        || list_rpc_cases().into_iter().filter(|case| !omitted_rpcs.contains(&case.rpc));
    let fixture =
        Fixture::new(json!({"providers": {"manual": {"api": "worker", "lease_ttl_s": 3600}}}))
            .await;
    let _workers = (
        start_worker_and_put_agent(&fixture.create_client("acme")).await,
        start_worker_and_put_agent(&fixture.create_client("globex")).await,
    );
    let group = Group::new("anns-group", ["none"], |_, _| async { Ok(Vec::new()) });
    let abandoning_tool = runlog_sdk::Tool::raw(build_declaration("lost"), |_, _| async {
        Err(runlog_sdk::Failure::abandoned("the connection broke"))
    });
    let _group = runlog_sdk::Worker::new(fixture.create_client("acme"))
        .group(group)
        .tool(abandoning_tool)
        .tool(runlog_sdk::Tool::raw(build_declaration("anns-tool"), async |arguments, _| {
            Ok(arguments)
        }))
        .start()
        .await
        .unwrap();
    let resource_ids = create_resources(&fixture).await;
    let build_missing_name = || String::from("none");
    let (run, session, agent, group, tool) = (
        build_missing_name(),
        build_missing_name(),
        build_missing_name(),
        build_missing_name(),
        build_missing_name(),
    );
    let missing_ids = ResourceIds {
        run_id: run,
        session_id: session,
        agent,
        group,
        tool,
        user: build_missing_name(),
        ..ResourceIds::default()
    };
    let original_log = read_log(&fixture.create_client("ann").run(&resource_ids.run_id)).await;

    let client = connect(&fixture.server.url);
    let create_engine = |key: &str| client.with_token(key).engine();
    for RpcCase { rpc, scopes, other_user, other_tenant, call } in list_cases() {
        let call_with_key = async |key: &str, resource_ids: &ResourceIds| {
            with_timeout(rpc, call(create_engine(key), resource_ids.clone())).await
        };
        let get_code =
            |result: Result<String, Status>| result.err().map_or(Code::Ok, |error| error.code());
        let anonymous_result = call(client.engine(), resource_ids.clone()).await;
        assert_eq!(get_code(anonymous_result), Code::Unauthenticated, "{rpc}");
        assert_eq!(
            get_code(call_with_key("unknown", &resource_ids).await),
            Code::Unauthenticated,
            "{rpc}"
        );
        for scope in TENANT_SCOPES.split(' ') {
            let is_allowed = scopes.split(' ').any(|is_allowed| is_allowed == scope);
            let result =
                call_with_key(scope, if is_allowed { &missing_ids } else { &resource_ids }).await;
            assert_eq!(
                get_code(result) != Code::PermissionDenied,
                is_allowed,
                "{rpc} with {scope}"
            );
        }
        for (other_key, expected_response) in [("bob", other_user), ("globex", other_tenant)] {
            let result = call_with_key(other_key, &resource_ids).await;
            match expected_response {
                ExpectedResponse::Error(expected_code) => {
                    assert_eq!(get_code(result), expected_code, "{rpc} by {other_key}")
                }
                ExpectedResponse::NotFound => {
                    let (hidden_status, missing_result) =
                        (result.unwrap_err(), call_with_key(other_key, &missing_ids).await);
                    let owner_names = [
                        &resource_ids.run_id,
                        &resource_ids.session_id,
                        &resource_ids.agent,
                        &resource_ids.group,
                    ];
                    let message = owner_names
                        .iter()
                        .fold(hidden_status.message().to_owned(), |message, name| {
                            message.replace(*name, "none")
                        });
                    assert_eq!(hidden_status.code(), Code::NotFound, "{rpc} by {other_key}");
                    assert_eq!(
                        message,
                        missing_result.unwrap_err().message(),
                        "{rpc} by {other_key}"
                    );
                }
                ExpectedResponse::Filtered => {
                    assert!(!result.unwrap().contains(OWNER_MARKER), "{rpc} by {other_key}")
                }
                ExpectedResponse::Allowed => {
                    assert_eq!(get_code(result), Code::Ok, "{rpc} by {other_key}")
                }
            }
        }
    }
    assert_eq!(
        read_log(&fixture.create_client("ann").run(&resource_ids.run_id)).await,
        original_log
    );

    for RpcCase { rpc, other_user, other_tenant, call, .. } in list_cases() {
        let owner = match (other_user, other_tenant) {
            (DENIED, DENIED) => "root",
            (DENIED, _) => "acme",
            _ => "ann",
        };
        let result = with_timeout(rpc, call(create_engine(owner), resource_ids.clone())).await;
        let result = result.unwrap_or_else(|status| panic!("{rpc} by {owner}: {status}"));
        assert!(
            other_tenant != ExpectedResponse::Filtered || result.contains(OWNER_MARKER),
            "{rpc} shows {result}"
        );
    }
    fixture.verify_store().await;
}
