//! Resolves a bearer token to a credential.

mod jwt;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, ensure};
use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use futures::future::BoxFuture;
use parking_lot::RwLock;
use runlog_common::error::{Error, ErrorReason, Result};
use runlog_config::{ANY_TENANT, API_KEY_PREFIX, AuthConfig, KeyConfig, read_secret};
use runlog_engine::Credential;
use sha2::{Digest, Sha256};

/// The minimum length of a key from `key_env`, which `runlog key` may not have generated.
const MIN_KEY_BYTES: usize = 20;

/// Configures an HTTP client for requests to a URL.
pub type CreateHttpClient = fn(&str) -> reqwest::ClientBuilder;

pub struct Authenticator(RwLock<KnownCredentials>);

#[derive(Clone)]
struct KnownCredentials {
    /// Keyed by hash, so lookup timing can leak only hashes, not keys.
    keys: HashMap<String, Arc<Credential>>,
    jwt: Option<Arc<jwt::Verifier>>,
}

pub fn generate_key() -> String {
    [API_KEY_PREFIX, &BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())].concat()
}

pub fn hash_key(key: &str) -> String {
    Sha256::digest(key).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn get_key_hash(config: &KeyConfig) -> anyhow::Result<String> {
    let Some(variable) = &config.key_env else { return Ok(config.sha256.clone()) };
    let key = read_secret(variable)?;
    ensure!(
        key.len() >= MIN_KEY_BYTES && key.bytes().all(|byte| byte.is_ascii_graphic()),
        "{variable} must hold {MIN_KEY_BYTES} or more ASCII characters, with no space: `runlog key` makes a key"
    );
    Ok(hash_key(&key))
}

fn has_same_permissions(a: &Credential, b: &Credential) -> bool {
    (&a.subject, &a.tenant, &a.user, &a.scopes) == (&b.subject, &b.tenant, &b.user, &b.scopes)
}

/// All authentication failures return the same error.
pub fn build_unauthenticated_error() -> Error {
    let message = "the bearer token is missing, unknown or expired: give a valid one with --token";
    Error::Rejected(ErrorReason::Unauthenticated, message.into())
}

impl Authenticator {
    /// Boxed, so that the caller's crate does not compile the key parser again.
    pub fn load(
        config: &AuthConfig,
        create_client: CreateHttpClient,
    ) -> BoxFuture<'_, anyhow::Result<Self>> {
        Box::pin(Self::load_credentials(config, create_client))
    }

    async fn load_credentials(
        config: &AuthConfig,
        create_client: CreateHttpClient,
    ) -> anyhow::Result<Self> {
        let mut keys = HashMap::new();
        for (name, key) in &config.keys {
            let credential = Credential {
                subject: name.clone(),
                tenant: Some(key.tenant.clone()).filter(|tenant| tenant != ANY_TENANT),
                user: key.user.clone(),
                scopes: key.scopes.clone(),
                expires_at: None,
                revocation_token: Default::default(),
            };
            let hash = get_key_hash(key).with_context(|| format!("keys.{name}"))?;
            if let Some(duplicate) = keys.insert(hash, Arc::new(credential)) {
                anyhow::bail!("keys.{name} and keys.{} are the same key", duplicate.subject);
            }
        }
        let jwt = match &config.jwt {
            Some(jwt) => Some(jwt::Verifier::new(jwt, create_client).await?.into()),
            None => None,
        };
        Ok(Self(RwLock::new(KnownCredentials { keys, jwt })))
    }

    /// Takes the credentials of `newer`, and revokes those that it removes or changes.
    pub fn replace(&self, newer: &Self) {
        let (mut next, mut current) = (newer.0.read().clone(), self.0.write());
        for (hash, credential) in &current.keys {
            match next.keys.get_mut(hash).filter(|new| has_same_permissions(new, credential)) {
                Some(unchanged) => *unchanged = credential.clone(),
                None => credential.revocation_token.cancel(),
            }
        }
        match (&current.jwt, &mut next.jwt) {
            (Some(verifier), Some(unchanged)) if verifier.config == unchanged.config => {
                verifier.take_keys(unchanged);
                *unchanged = verifier.clone();
            }
            (Some(verifier), _) => verifier.revocation_token.cancel(),
            (None, _) => {}
        }
        *current = next;
    }

    pub async fn authenticate(&self, token: &str) -> Result<Arc<Credential>> {
        let verifier = {
            let (hash, credentials) = (hash_key(token), self.0.read());
            if let Some(credential) = credentials.keys.get(&hash) {
                return Ok(credential.clone());
            }
            credentials.jwt.clone().ok_or_else(build_unauthenticated_error)?
        };
        verifier.verify_token(token).await.map(Arc::new)
    }
}
