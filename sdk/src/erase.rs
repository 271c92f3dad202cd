//! Erasing runs, users and tenants.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{
    Client, Code, Result, Run,
    client::require_field,
    v1::{self, erase_owner_request::Owner},
};

/// Erasure options. The default scrubs the runs that have ended.
#[derive(Clone, Debug, Default)]
pub struct Erase {
    /// Deletes everything, including the events' envelopes.
    pub delete: bool,
    /// Cancels open runs.
    pub force: bool,
    /// Recorded in `aaa.run.erased`.
    pub reason: String,
}

impl Run {
    /// Erases the run and its descendants. The server finishes this even if the call fails.
    pub async fn erase(&self, Erase { delete, force, reason }: Erase) -> Result<v1::Erased> {
        let request = v1::EraseRunRequest { run_id: self.id().into(), delete, force, reason };
        let attempt_count = AtomicU32::new(0);
        let erase_call = self.client.call(request, |mut engine, request| {
            attempt_count.fetch_add(1, Relaxed);
            async move { engine.erase_run(request).await }
        });
        match erase_call.await {
            // An earlier attempt, whose response was lost, deleted the run.
            Err(error)
                if delete && error.code() == Code::NotFound && attempt_count.load(Relaxed) > 1 =>
            {
                Ok(v1::Erased::default())
            }
            response => require_field(response?.erased),
        }
    }
}

impl Client {
    /// Erases all data of `user` in this client's tenant.
    pub async fn erase_user(&self, user: impl Into<String>, options: Erase) -> Result<v1::Erased> {
        self.erase_owner(Owner::User(user.into()), options).await
    }

    /// Erases all data of `tenant`.
    pub async fn erase_tenant(
        &self,
        tenant: impl AsRef<str>,
        options: Erase,
    ) -> Result<v1::Erased> {
        self.for_tenant(&tenant).erase_owner(Owner::Tenant(tenant.as_ref().into()), options).await
    }

    async fn erase_owner(&self, owner: Owner, options: Erase) -> Result<v1::Erased> {
        let Erase { delete, force, reason } = options;
        let request = v1::EraseOwnerRequest { owner: Some(owner), delete, force, reason };
        require_field(self.call_unary(request).await?.erased)
    }
}
