//! The tenants that the configuration file names.

use runlog_common::names;

use super::{ANY_TENANT, Config};

/// One occurrence of a tenant's name in a setting.
#[derive(Clone, Debug)]
pub struct TenantReference {
    /// The setting, such as `limits.tenants`.
    pub path: String,
    pub tenant: String,
    /// Whether the setting restricts this tenant. Otherwise it permits this tenant alone.
    pub is_restriction: bool,
}

impl Config {
    pub(super) fn collect_tenant_references(&self) -> Vec<TenantReference> {
        let mut references = Vec::new();
        let mut add_references = |path: String, tenants: &Option<Vec<String>>, is_restriction| {
            references.extend(tenants.iter().flatten().map(|tenant| TenantReference {
                path: path.clone(),
                tenant: tenant.clone(),
                is_restriction,
            }));
        };
        for guard in &self.guards {
            add_references(format!("guards.{}.tenants", guard.name), &guard.tenants, true);
        }
        let retention_tenants = self.retention.iter().filter_map(|policy| policy.tenant.clone());
        add_references("retention".into(), &Some(retention_tenants.collect()), true);
        add_references("limits.tenants".into(), &Some(self.limits.list_tenants()), true);
        for (name, provider) in &self.providers {
            add_references(format!("providers.{name}.tenants"), &provider.tenants, false);
        }
        for (name, tool) in &self.tools {
            add_references(format!("tools.{name}.tenants"), &tool.tenants, false);
        }
        for (name, server) in &self.mcp {
            add_references(format!("mcp.{name}.tenants"), &server.tenants, false);
        }
        for (name, validator) in &self.validators {
            add_references(format!("validators.{name}.tenants"), &validator.tenants, false);
        }
        for (name, schedule) in &self.schedules {
            let tenants = schedule.tenant.clone().map(|tenant| vec![tenant]);
            add_references(format!("schedules.{name}.tenant"), &tenants, false);
        }
        for (name, webhook) in &self.webhooks {
            let tenants = webhook.tenant.clone().map(|tenant| vec![tenant]);
            add_references(format!("webhooks.{name}.tenant"), &tenants, false);
        }
        references
    }

    pub fn list_credential_tenants(&self) -> impl Iterator<Item = &str> {
        self.auth.iter().flat_map(|auth| {
            let key_tenants = auth.keys.values().map(|key| key.tenant.as_str());
            let token_tenants = auth.jwt.iter().filter_map(|jwt| jwt.tenant.as_deref());
            key_tenants.chain(token_tenants).filter(|tenant| *tenant != ANY_TENANT)
        })
    }

    /// Whether no credential can name a tenant other than [`Config::list_credential_tenants`].
    pub fn has_fixed_tenants(&self) -> bool {
        self.auth.as_ref().is_some_and(|auth| {
            auth.keys.values().all(|key| key.tenant != ANY_TENANT)
                && auth.jwt.as_ref().is_none_or(|jwt| jwt.tenant.is_some())
        })
    }

    /// Whether `reference` is a misspelling of `tenant`, and its setting does not also list
    /// `tenant`.
    pub fn is_misspelled_reference(&self, reference: &TenantReference, tenant: &str) -> bool {
        let lists_tenant =
            |other: &TenantReference| other.path == reference.path && other.tenant == tenant;
        names::is_misspelling(&reference.tenant, tenant)
            && !self.tenant_references.iter().any(lists_tenant)
    }
}
