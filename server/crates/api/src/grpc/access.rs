//! The authorization rule of each RPC. An RPC whose request has no rule here does not compile.

use runlog_common::{error::Result, names::to_non_empty};
use runlog_config::Scope::{self, Admin, Approve, Define, Pool, Read, Run, Work};
use runlog_engine::{Caller, Engine};
use runlog_proto::v1;
use tonic::{Request, Streaming};

use crate::auth::build_unauthenticated_error;

/// The permissions that a request requires.
#[derive(Default)]
pub struct AccessRule<'a> {
    /// The caller needs at least one of these.
    scopes: &'static [Scope],
    /// A scope that is required in addition.
    extra_scope: Option<Scope>,
    /// A run that the caller must have access to.
    run_id: Option<&'a str>,
    /// The id of a run to be started.
    new_run_id: &'a str,
    /// The user on whose behalf a run acts.
    owner: Option<&'a mut String>,
    /// The user by which a list is filtered.
    user_filter: Option<&'a mut String>,
    requires_all_tenants: bool,
}

pub trait HasAccessRule {
    fn get_access_rule(&mut self) -> AccessRule<'_>;
}

fn require_any_scope(scopes: &'static [Scope]) -> AccessRule<'static> {
    AccessRule { scopes, ..AccessRule::default() }
}

fn require_run_access<'a>(run_id: &'a str, scopes: &'static [Scope]) -> AccessRule<'a> {
    AccessRule { run_id: Some(run_id), scopes, ..AccessRule::default() }
}

/// An inline definition can use any tool, and a model override any price, so `overrides` require
/// `Define`.
fn require_start_access<'a>(
    new_run_id: &'a str,
    user: &'a mut String,
    overrides: [&str; 2],
) -> AccessRule<'a> {
    let extra_scope = (overrides != ["", ""]).then_some(Define);
    AccessRule {
        scopes: &[Run],
        extra_scope,
        new_run_id,
        owner: Some(user),
        ..AccessRule::default()
    }
}

fn require_list_access(user: &mut String) -> AccessRule<'_> {
    AccessRule { scopes: &[Read], user_filter: Some(user), ..AccessRule::default() }
}

macro_rules! impl_access_rules {
    ($($request:ty => |$r:pat_param| $rule:expr,)*) => {
        $(impl HasAccessRule for $request {
            fn get_access_rule(&mut self) -> AccessRule<'_> {
                let $r = self;
                $rule
            }
        })*
    };
}

// The engine filters Subscribe, ListApprovals, ListQuestions and ListUnresolved to the runs that
// the caller can access. It limits `Approve` in ReadPayload and GetDecision to what it can decide.
impl_access_rules! {
    v1::PutAgentRequest => |_| require_any_scope(&[Define]),
    v1::GetAgentRequest => |_| require_any_scope(&[Read, Define]),
    v1::ListAgentsRequest => |_| require_any_scope(&[Read, Define]),
    v1::GetRunAgentRequest => |r| require_run_access(&r.run_id, &[Read]),
    v1::StartRunRequest => |r| AccessRule {
        run_id: to_non_empty(&r.parent_run_id),
        ..require_start_access(&r.run_id, &mut r.user, [&r.definition, &r.model])
    },
    v1::GetRunRequest => |r| require_run_access(&r.run_id, &[Read]),
    v1::WaitRunRequest => |r| require_run_access(&r.run_id, &[Read]),
    v1::ListRunsRequest => |r| require_list_access(&mut r.user),
    v1::CancelRunRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::CompleteRunRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::ForkRunRequest => |r| AccessRule {
        extra_scope: ([&r.definition, &r.model] != ["", ""]).then_some(Define),
        new_run_id: &r.fork_id,
        ..require_run_access(&r.run_id, &[Run])
    },
    v1::PauseRunRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::ResumeRunRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::UpdateBudgetRequest => |r| require_run_access(&r.run_id, &[Admin]),
    v1::RetryRunRequest => |r| AccessRule {
        extra_scope: (!r.model.is_empty()).then_some(Define),
        ..require_run_access(&r.run_id, &[Run])
    },
    v1::StartBulkOperationRequest => |r| AccessRule { extra_scope: (!r.model.is_empty()).then_some(Define), ..require_any_scope(&[Admin]) },
    v1::GetBulkOperationRequest => |_| require_any_scope(&[Admin]),
    v1::ListBulkOperationsRequest => |_| require_any_scope(&[Admin]),
    v1::SetTimerRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::EraseRunRequest => |r| require_run_access(&r.run_id, &[Admin]),
    v1::EraseOwnerRequest => |_| require_any_scope(&[Admin]),
    v1::AppendRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::SignalRequest => |r| require_run_access(&r.run_id, match r.r#type.starts_with("aaa.approval.") {
        true => &[Approve],
        false => &[Run],
    }),
    v1::ReadEventsRequest => |r| require_run_access(&r.run_id, &[Read, Work, Pool]),
    v1::WatchRunRequest => |r| require_run_access(&r.run_id, &[Read]),
    v1::SubscribeRequest => |_| require_any_scope(&[Read]),
    v1::ReadPayloadRequest => |r| require_run_access(&r.run_id, &[Read, Approve, Work, Pool]),
    Streaming<v1::WritePayloadRequest> => |_| require_any_scope(&[Run, Work, Pool]),
    Streaming<v1::WorkRequest> => |_| require_any_scope(&[Work, Pool]),
    v1::AcquireTaskRequest => |_| require_any_scope(&[Work, Pool]),
    v1::RenewLeaseRequest => |_| require_any_scope(&[Work, Pool]),
    v1::CompleteTaskRequest => |_| require_any_scope(&[Work, Pool]),
    v1::ReadTranscriptRequest => |_| require_any_scope(&[Work, Pool]),
    v1::WakeAlgorithmRequest => |r| require_run_access(&r.run_id, &[Work, Pool]),
    v1::ReadSnapshotRequest => |r| require_run_access(&r.run_id, &[Work, Pool]),
    v1::ListApprovalsRequest => |r| AccessRule { run_id: to_non_empty(&r.run_id), ..require_any_scope(&[Read, Approve]) },
    v1::ResolveApprovalRequest => |r| require_run_access(&r.run_id, &[Approve]),
    v1::ListQuestionsRequest => |r| AccessRule { run_id: to_non_empty(&r.run_id), ..require_any_scope(&[Read]) },
    v1::AnswerQuestionRequest => |r| require_run_access(&r.run_id, &[Run]),
    v1::ListUnresolvedRequest => |r| AccessRule { run_id: to_non_empty(&r.run_id), ..require_any_scope(&[Read, Approve]) },
    v1::ResolveCallRequest => |r| require_run_access(&r.run_id, &[Approve]),
    v1::GetDecisionRequest => |r| require_run_access(&r.run_id, &[Read, Approve]),
    v1::CreateSessionRequest => |r| require_start_access(&r.session_id, &mut r.user, [&r.definition, &r.model]),
    v1::SendMessageRequest => |r| require_run_access(&r.session_id, &[Run]),
    v1::GetSessionRequest => |r| require_run_access(&r.session_id, &[Read]),
    v1::ListSessionsRequest => |r| require_list_access(&mut r.user),
    v1::CloseSessionRequest => |r| require_run_access(&r.session_id, &[Run]),
    v1::PutScheduleRequest => |_| AccessRule { extra_scope: Some(Run), ..require_any_scope(&[Admin]) },
    v1::GetScheduleRequest => |_| require_any_scope(&[Admin]),
    v1::ListSchedulesRequest => |_| require_any_scope(&[Admin]),
    v1::DeleteScheduleRequest => |_| require_any_scope(&[Admin]),
    v1::PauseScheduleRequest => |_| require_any_scope(&[Admin]),
    v1::ResumeScheduleRequest => |_| require_any_scope(&[Admin]),
    v1::TriggerScheduleRequest => |_| require_any_scope(&[Admin]),
    v1::ListGroupsRequest => |_| require_any_scope(&[Admin]),
    v1::DeleteGroupRequest => |_| require_any_scope(&[Admin]),
    v1::ListParkedRequest => |_| require_any_scope(&[Admin]),
    v1::RetryParkedRequest => |_| require_any_scope(&[Admin]),
    v1::ListQueuesRequest => |_| require_any_scope(&[Admin]),
    v1::ListToolsRequest => |_| require_any_scope(&[Admin]),
    v1::ListWorkersRequest => |_| require_any_scope(&[Admin]),
    v1::GetCallerRequest => |_| require_any_scope(&Scope::ALL),
    v1::ListUsageRequest => |r| AccessRule {
        extra_scope: r.all_tenants.then_some(Admin),
        requires_all_tenants: r.all_tenants,
        ..require_list_access(&mut r.user)
    },
    v1::ListOutcomesRequest => |_| require_any_scope(&[Read]),
    // All tenants share the rate limits.
    v1::ListRateLimitsRequest => |_| AccessRule { requires_all_tenants: true, ..require_any_scope(&[Admin]) },
    v1::ListTenantsRequest => |_| AccessRule { requires_all_tenants: true, ..require_any_scope(&[Admin]) },
    v1::VerifyRequest => |_| AccessRule { requires_all_tenants: true, ..require_any_scope(&[Admin]) },
    v1::ExportRunsRequest => |r| AccessRule {
        extra_scope: r.all_tenants.then_some(Admin),
        requires_all_tenants: r.all_tenants,
        ..require_any_scope(&[Read])
    },
    // An import file can contain forged engine events, so only the operator may import.
    Streaming<v1::ImportRunsRequest> => |_| AccessRule { requires_all_tenants: true, extra_scope: Some(Define), ..require_any_scope(&[Admin]) },
}

/// An imported definition controls which tools need approval, so its runs can start any call.
pub fn check_may_resume(caller: &Caller) -> Result<()> {
    [Run, Approve].into_iter().try_for_each(|scope| caller.require_any_scope(&[scope]))
}

/// Authorizes `request` and fills in its user, or rejects it.
pub async fn authorize_request<T: HasAccessRule>(
    engine: &Engine,
    request: Request<T>,
) -> Result<(Caller, T)> {
    let (_, mut extensions, mut message) = request.into_parts();
    let caller: Caller = extensions.remove().ok_or_else(build_unauthenticated_error)?;
    enforce_rule(engine, &caller, message.get_access_rule()).await?;
    Ok((caller, message))
}

async fn enforce_rule(engine: &Engine, caller: &Caller, rule: AccessRule<'_>) -> Result<()> {
    caller.require_any_scope(rule.scopes)?;
    rule.extra_scope.map_or(Ok(()), |scope| caller.require_any_scope(&[scope]))?;
    if rule.requires_all_tenants {
        caller.require_all_tenants()?;
    }
    // Workers are not rate-limited, since that would only delay work that is already admitted.
    if !(rule.scopes.contains(&Work) && (caller.has_scope(Work) || caller.has_scope(Pool)))
        && !caller.is_built_in
    {
        engine.admit_request(&caller.tenant)?;
    }
    // A caller that can read the whole tenant may filter by any user.
    for user in rule.owner.into_iter().chain(rule.user_filter.filter(|_| caller.user.is_some())) {
        match user.as_str() {
            "" => user.push_str(caller.user.as_deref().unwrap_or_default()),
            requested_user => caller.check_can_act_as(requested_user)?,
        }
    }
    if let Some(run_id) = rule.run_id {
        engine.check_run_access(caller, run_id).await?;
    }
    engine.check_can_start_run(caller, rule.new_run_id).await
}
