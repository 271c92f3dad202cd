//! The configuration keys `auth` and `tls`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use runlog_common::names;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::yaml::checked;

/// As a key's tenant, allows any tenant that a request specifies.
pub const ANY_TENANT: &str = "*";
/// Lets secret scanners recognize an API key.
pub const API_KEY_PREFIX: &str = "rlk_";

/// A permission of a credential. No scope implies another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// Start, signal and cancel runs and sessions
    Run,
    /// Read runs, sessions and their events
    Read,
    /// Answer requests for approval
    Approve,
    /// Serve tasks as a worker
    Work,
    /// Store agents, and start runs with an inline definition or a model override
    Define,
    /// Erase, and manage consumer groups
    Admin,
    /// Specify the user, and for a key of any tenant the tenant, on each request
    Delegate,
    /// Serve the tasks of every tenant as a worker
    Pool,
    /// Use the chat routes, without access to runs or logs
    Chat,
}

impl Scope {
    pub const ALL: [Self; 9] = [
        Self::Run,
        Self::Read,
        Self::Approve,
        Self::Work,
        Self::Define,
        Self::Admin,
        Self::Delegate,
        Self::Pool,
        Self::Chat,
    ];

    /// Whether the scope can be restricted to one user's runs.
    pub fn is_user_scope(self) -> bool {
        matches!(self, Self::Run | Self::Read | Self::Approve | Self::Chat)
    }

    pub fn list_defaults() -> Vec<Self> {
        vec![Self::Run, Self::Read]
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    /// API keys by name, as `runlog key` prints them.
    #[serde(deserialize_with = "checked::deserialize_named_map")]
    pub keys: BTreeMap<String, KeyConfig>,
    pub jwt: Option<JwtConfig>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyConfig {
    /// The SHA-256 hash of the key, in hexadecimal.
    #[serde(default)]
    pub sha256: String,
    /// Instead of `sha256`: the environment variable that contains the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_env: Option<String>,
    /// A tenant, or `*` for any tenant that a request specifies.
    pub tenant: String,
    /// Restricts the key to this user's runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default = "Scope::list_defaults")]
    pub scopes: Vec<Scope>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtConfig {
    /// The URL of the issuer's JSON Web Key Set.
    #[serde(default, deserialize_with = "checked::deserialize_url")]
    pub jwks_url: Option<String>,
    /// Instead of `jwks_url`.
    pub jwks_file: Option<PathBuf>,
    pub issuer: String,
    pub audience: String,
    /// The claim that names the tenant. The default is `tenant`.
    pub tenant_claim: Option<String>,
    /// Instead of `tenant_claim`: the tenant of every token.
    pub tenant: Option<String>,
    /// The scopes that a token may have. A token with no `scope` or `scp` claim gets those of
    /// `run`, `read`, `approve` and `chat` that are listed here.
    #[serde(default = "Scope::list_defaults")]
    pub scopes: Vec<Scope>,
}

/// Paths of PEM files.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    /// The server's certificate, followed by its chain.
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// Whether `tenant` is in the allowlist `tenants`. `None` allows every tenant.
pub(super) fn is_tenant_allowed(tenants: &Option<Vec<String>>, tenant: &str) -> bool {
    tenants.as_ref().is_none_or(|tenants| tenants.iter().any(|name| name == tenant))
}

impl AuthConfig {
    pub(super) fn normalize_and_validate(&mut self, directory: &Path) -> anyhow::Result<()> {
        ensure!(
            !self.keys.is_empty() || self.jwt.is_some(),
            "give `keys` or `jwt`, or leave `auth` out: `runlog key` makes a key"
        );
        let mut hashes = BTreeSet::new();
        for (name, key) in &mut self.keys {
            key.sha256.make_ascii_lowercase();
            key.validate_fields().with_context(|| format!("keys.{name}"))?;
            ensure!(
                key.key_env.is_some() || hashes.insert(&key.sha256),
                "keys.{name}: another key has the same `sha256`"
            );
        }
        self.jwt.as_mut().map_or(Ok(()), |jwt| jwt.normalize_and_validate(directory).context("jwt"))
    }
}

impl KeyConfig {
    pub fn validate_fields(&self) -> anyhow::Result<()> {
        ensure!(
            self.sha256.is_empty() == self.key_env.is_some(),
            "give either `sha256` or `key_env`"
        );
        // The errors omit the values, since a common mistake is to put the key itself here.
        match &self.key_env {
            Some(variable) => ensure!(
                !variable.starts_with(API_KEY_PREFIX),
                "`key_env` must be the name of a variable, not the key"
            ),
            None => ensure!(
                self.sha256.len() == 64 && self.sha256.bytes().all(|byte| byte.is_ascii_hexdigit()),
                "`sha256` must be the 64 hexadecimal digits that `runlog key` prints, not the key"
            ),
        }
        let has_scope = |scope| self.scopes.contains(&scope);
        if self.tenant == ANY_TENANT {
            ensure!(
                has_scope(Scope::Delegate) || self.scopes == [Scope::Pool],
                "a key of any tenant needs the scope `delegate`, or `pool` alone"
            );
        } else {
            names::check_name("tenant", &self.tenant)?;
            ensure!(!has_scope(Scope::Pool), "the scope `pool` needs the tenant \"{ANY_TENANT}\"");
        }
        if let Some(user) = &self.user {
            names::check_user(user)?;
            ensure!(
                self.scopes.iter().all(|scope| scope.is_user_scope()),
                "a user's key may have only the scopes `run`, `read`, `approve` and `chat`"
            );
        }
        Ok(())
    }
}

impl JwtConfig {
    fn normalize_and_validate(&mut self, directory: &Path) -> anyhow::Result<()> {
        ensure!(
            self.jwks_url.is_some() != self.jwks_file.is_some(),
            "give either `jwks_url` or `jwks_file`"
        );
        if let Some(url) = &self.jwks_url {
            let url = url::Url::parse(url)?;
            ensure!(
                url.scheme() == "https"
                    || matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")),
                "`jwks_url` must begin with https://, or a network attacker could forge tokens"
            );
        }
        ensure!(
            self.tenant.is_none() || self.tenant_claim.is_none(),
            "give `tenant` or `tenant_claim`, not both"
        );
        ensure!(!self.scopes.contains(&Scope::Pool), "only a key can have the scope `pool`");
        self.tenant.iter().try_for_each(|tenant| names::check_name("tenant", tenant))?;
        self.jwks_file = self.jwks_file.take().map(|file| directory.join(file));
        Ok(())
    }
}
