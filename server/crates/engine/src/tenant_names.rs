//! A guard, limit or retention policy for a misspelled tenant would silently have no effect. So an
//! entry that matches no tenant prevents the server, or the intended tenant's runs, from starting.

use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_config::{Config, TenantReference};
use runlog_kernel::state::keys;

use crate::Engine;

/// The maximum number of stored tenants that the startup check compares with. Others are checked
/// per run.
const MAX_LISTED_TENANTS: usize = 1_000;

fn describe_mismatch(TenantReference { path, tenant, .. }: &TenantReference, hint: &str) -> String {
    format!("{path} in runlog.yaml: no key or run has the tenant {tenant:?}{hint}")
}

impl Engine {
    /// Whether a credential names `tenant`, or the store has a run of it.
    async fn is_known_tenant(&self, config: &Config, tenant: &str) -> Result<bool> {
        if config.list_credential_tenants().any(|credential_tenant| credential_tenant == tenant) {
            return Ok(true);
        }
        let mut run_range = KeyRange::from_prefix(&keys::extend(&keys::runs_prefix(), tenant));
        Ok(!self.db.read_page(&mut run_range, 1).await?.is_empty())
    }

    /// Rejects a restriction for an unknown tenant if it is a misspelling of a known one, or if the
    /// credentials allow no other tenants.
    pub(super) async fn check_tenant_references(&self, config: &Config) -> Result<()> {
        let mut unknown_references = Vec::new();
        for reference in &config.tenant_references {
            if !self.is_known_tenant(config, &reference.tenant).await? {
                unknown_references.push(reference);
            }
        }
        if unknown_references.is_empty() {
            return Ok(());
        }
        let mut known_tenants = self.list_tenants_with_runs("", MAX_LISTED_TENANTS).await?;
        known_tenants.extend(config.list_credential_tenants().map(String::from));
        for reference in unknown_references {
            let hint = names::format_suggestion(
                &reference.tenant,
                known_tenants.iter().map(String::as_str),
            );
            let message = describe_mismatch(reference, &hint);
            let is_misspelled = known_tenants
                .iter()
                .any(|tenant| config.is_misspelled_reference(reference, tenant));
            // An unknown name in an allowlist of tenants grants nothing, so it is only a warning.
            if reference.is_restriction && (is_misspelled || config.has_fixed_tenants()) {
                return Err(Error::Invalid(message));
            }
            tracing::warn!("{message}");
        }
        Ok(())
    }

    /// Fails if a restriction names an unknown tenant that is a misspelling of `tenant`.
    pub(super) async fn check_tenant_spelling(&self, tenant: &str) -> Result<()> {
        let config = &*self.config();
        for reference in
            config.tenant_references.iter().filter(|candidate| candidate.is_restriction)
        {
            if config.is_misspelled_reference(reference, tenant)
                && !self.is_known_tenant(config, &reference.tenant).await?
            {
                let hint = format!("; did you mean {tenant:?}?");
                return Err(Error::Invalid(describe_mismatch(reference, &hint)));
            }
        }
        Ok(())
    }
}
