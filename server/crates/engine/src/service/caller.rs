//! The caller's identity and its authorization checks.

use std::sync::Arc;

use runlog_common::{
    error::{Error, ErrorReason, Result},
    names,
};
use runlog_config::Scope;
use runlog_kernel::state::{keys::RunKey, run_record::RunRecord, trace::Trace};
use runlog_proto::{DEFAULT_TENANT, v1};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Engine;

#[derive(Clone, Debug)]
pub struct Caller {
    pub tenant: Arc<str>,
    /// If set, the caller can access only this user's runs. Otherwise it can access the whole
    /// tenant.
    pub user: Option<Arc<str>>,
    /// The credential that the caller presented. `None` means a trusted caller.
    pub credential: Option<Arc<Credential>>,
    /// Whether this is the server's built-in worker, which serves every tenant.
    pub is_built_in: bool,
    /// The trace context that its request carries.
    pub trace: Option<Box<Trace>>,
}

/// The identity and permissions of an API key or a token.
#[derive(Clone, Debug)]
pub struct Credential {
    /// The key's name, or the token's `sub`.
    pub subject: String,
    /// `None` allows any tenant that a request specifies.
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub scopes: Vec<Scope>,
    pub expires_at: Option<Instant>,
    /// Cancelled when a reload removes or changes the credential.
    pub revocation_token: CancellationToken,
}

fn build_denied_error(message: String) -> Error {
    Error::Rejected(ErrorReason::Denied, message)
}

impl Caller {
    /// A trusted caller.
    pub fn new(tenant: &str) -> Result<Self> {
        names::check_name("tenant", tenant)?;
        Ok(Self {
            tenant: tenant.into(),
            user: None,
            credential: None,
            is_built_in: false,
            trace: None,
        })
    }

    /// Builds the caller for a request that specifies `tenant` and `user`. Fails unless
    /// `credential` permits both.
    pub fn from_credential(
        credential: Option<Arc<Credential>>,
        tenant: Option<&str>,
        user: Option<&str>,
    ) -> Result<Self> {
        let credential_tenant =
            credential.as_ref().and_then(|credential| credential.tenant.as_deref());
        let caller = Self::new(credential_tenant.or(tenant).unwrap_or(DEFAULT_TENANT))?;
        if tenant.is_some_and(|requested_tenant| *requested_tenant != *caller.tenant) {
            return Err(build_denied_error(format!(
                "this credential is for the tenant {:?}",
                caller.tenant
            )));
        }
        let credential_user =
            credential.as_ref().and_then(|credential| credential.user.as_deref()).map(Arc::from);
        let mut caller = Self { credential, user: credential_user, ..caller };
        if let Some(user) = user {
            names::check_user(user)?;
            caller.check_can_act_as(user)?;
            caller.user = Some(user.into());
        }
        Ok(caller)
    }

    /// A caller that acts as a user has only user-level scopes.
    pub fn has_scope(&self, scope: Scope) -> bool {
        (self.user.is_none() || scope.is_user_scope())
            && self.credential.as_ref().is_none_or(|credential| credential.scopes.contains(&scope))
    }

    pub fn require_any_scope(&self, scopes: &[Scope]) -> Result<()> {
        if scopes.iter().any(|scope| self.has_scope(*scope)) {
            return Ok(());
        }
        let scope_names: Vec<_> = scopes.iter().map(|scope| format!("`{scope}`")).collect();
        let subject = if self.user.is_some() { "a user's request" } else { "the credential" };
        Err(build_denied_error(format!(
            "this needs the scope {}, which {subject} lacks",
            scope_names.join(" or ")
        )))
    }

    pub fn check_can_act_as(&self, user: &str) -> Result<()> {
        if self.user.as_deref() == Some(user) {
            Ok(())
        } else {
            self.require_any_scope(&[Scope::Delegate])
        }
    }

    pub fn require_all_tenants(&self) -> Result<()> {
        match self.credential.as_ref().and_then(|credential| credential.tenant.as_ref()) {
            Some(tenant) => Err(build_denied_error(format!(
                "this concerns all tenants, and the credential is for {tenant:?}"
            ))),
            None => Ok(()),
        }
    }

    /// Whether the caller, as a worker, receives the tasks of all tenants. A trusted caller does
    /// not by default.
    pub fn serves_all_tenants(&self) -> bool {
        self.is_built_in || self.credential.is_some() && self.has_scope(Scope::Pool)
    }

    /// The actor to record in the log.
    pub(crate) fn get_subject(&self) -> Option<String> {
        let credential_subject = self.credential.as_ref().map(|credential| &*credential.subject);
        self.user.as_deref().or(credential_subject).map(String::from)
    }

    pub(crate) fn build_run_key(&self, id: &str) -> Result<RunKey> {
        names::check_run_id(id)?;
        Ok(RunKey::new(self.tenant.clone(), id))
    }
}

impl Engine {
    pub async fn get_caller(
        &self,
        caller: &Caller,
        _: v1::GetCallerRequest,
    ) -> Result<v1::GetCallerResponse> {
        let scopes = Scope::ALL.iter().filter(|scope| caller.has_scope(**scope));
        Ok(v1::GetCallerResponse {
            subject: caller
                .credential
                .as_ref()
                .map(|credential| credential.subject.clone())
                .unwrap_or_default(),
            tenant: caller.tenant.to_string(),
            user: caller.user.as_deref().unwrap_or_default().into(),
            scopes: scopes.map(Scope::to_string).collect(),
            any_tenant: caller.require_all_tenants().is_ok(),
        })
    }

    /// Whether `run` belongs to `caller.user`, or `None` if the run does not exist.
    async fn is_run_owner(&self, caller: &Caller, run: &RunKey) -> Result<Option<bool>> {
        let record = self.db.run_transaction(|buffer| RunRecord::find(buffer, run)).await?;
        Ok(record.map(|record| caller.user.as_deref() == Some(&*record.user)))
    }

    /// Reports another user's run as not found.
    pub async fn check_run_access(&self, caller: &Caller, run_id: &str) -> Result<()> {
        if caller.user.is_none() {
            return Ok(());
        }
        let run = caller.build_run_key(run_id)?;
        match self.is_run_owner(caller, &run).await? {
            Some(true) => Ok(()),
            _ => Err(RunRecord::build_not_found_error(&run)),
        }
    }

    /// If `run_id` belongs to another user, reveals only that the id is in use.
    pub async fn check_can_start_run(&self, caller: &Caller, run_id: &str) -> Result<()> {
        if caller.user.is_none() || run_id.is_empty() {
            return Ok(());
        }
        match self.is_run_owner(caller, &caller.build_run_key(run_id)?).await? {
            Some(false) => {
                Err(Error::Rejected(ErrorReason::RunExists, format!("the id {run_id:?} is taken")))
            }
            _ => Ok(()),
        }
    }
}
