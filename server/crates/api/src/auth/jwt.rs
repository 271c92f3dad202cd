//! Verification of JWTs against the issuer's published keys.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey, Validation,
    jwk::{Jwk, PublicKeyUse},
};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_config::JwtConfig;
use runlog_engine::Credential;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{CreateHttpClient, build_unauthenticated_error};

/// How long the keys are cached, and so how long a revoked key may still be accepted.
const KEY_CACHE_TTL: Duration = Duration::from_secs(600);
/// Prevents tokens with arbitrary key ids from flooding the issuer with requests.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(10);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_JWKS_BYTES: usize = 1 << 20;
/// Tolerance for clock skew.
const LEEWAY_S: u64 = 30;

/// Entra and Okta issue `scp`. A token that has both is limited by each.
const SCOPE_CLAIMS: [&str; 2] = ["scope", "scp"];

type KeysById = HashMap<String, Arc<DecodingKey>>;

pub struct Verifier {
    pub config: JwtConfig,
    /// The token of every credential that it issues.
    pub revocation_token: CancellationToken,
    create_client: CreateHttpClient,
    /// The cached keys and their fetch time.
    keys: parking_lot::Mutex<Option<(Instant, KeysById)>>,
    /// The time of the last fetch attempt. The lock is held during a fetch.
    last_fetch_at: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    exp: f64,
    #[serde(flatten)]
    other_claims: Map<String, Value>,
}

/// Whether `claim`, an array or a space-separated string, contains `scope`.
fn has_scope(claim: &Value, scope: &str) -> bool {
    match claim {
        Value::Array(list) => list.iter().any(|item| item == scope),
        text => text.as_str().unwrap_or_default().split(' ').any(|word| word == scope),
    }
}

fn reject_token(cause: impl std::fmt::Display) -> Error {
    tracing::info!("a token was refused: {:?}", cause.to_string());
    build_unauthenticated_error()
}

impl Verifier {
    /// `jwks_file` must be readable at startup. `jwks_url` is fetched lazily, since the issuer may
    /// be unavailable.
    pub async fn new(config: &JwtConfig, create_client: CreateHttpClient) -> anyhow::Result<Self> {
        let (keys, last_fetch_at, revocation_token) = Default::default();
        let verifier =
            Self { config: config.clone(), revocation_token, create_client, keys, last_fetch_at };
        if let Some(file) = &config.jwks_file {
            verifier.fetch_keys().await.with_context(|| file.display().to_string())?;
        }
        Ok(verifier)
    }

    /// Takes the keys that `newer` has read from `jwks_file`.
    pub fn take_keys(&self, newer: &Self) {
        if let Some(keys) = newer.keys.lock().take() {
            *self.keys.lock() = Some(keys);
        }
    }

    pub async fn verify_token(self: &Arc<Self>, token: &str) -> Result<Credential> {
        let header = jsonwebtoken::decode_header(token).map_err(reject_token)?;
        let key = self.get_key(&header.kid.ok_or_else(|| reject_token("it has no `kid`"))?).await?;
        let validation = self.build_validation(key.family().algorithms());
        let claims = jsonwebtoken::decode(token, &key, &validation).map_err(reject_token)?.claims;
        self.build_credential(claims).map_err(reject_token)
    }

    fn build_validation(&self, algorithms: &[Algorithm]) -> Validation {
        let mut validation = Validation {
            algorithms: algorithms.to_vec(),
            leeway: LEEWAY_S,
            validate_nbf: true,
            ..Validation::default()
        };
        validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        validation.set_issuer(&[&self.config.issuer]);
        validation.set_audience(&[&self.config.audience]);
        validation
    }

    fn build_credential(
        &self,
        Claims { sub, exp, other_claims }: Claims,
    ) -> anyhow::Result<Credential> {
        let claim = self.config.tenant_claim.as_deref().unwrap_or("tenant");
        let tenant = self.config.tenant.as_deref().or_else(|| other_claims.get(claim)?.as_str());
        let tenant = tenant.with_context(|| format!("it has no claim `{claim}`"))?;
        names::check_name("tenant", tenant)?;
        names::check_user(&sub)?;
        let mut scopes = self.config.scopes.clone();
        let claims: Vec<_> =
            SCOPE_CLAIMS.iter().filter_map(|name| other_claims.get(*name)).collect();
        scopes.retain(|scope| match claims.is_empty() {
            true => scope.is_user_scope(),
            false => claims.iter().all(|claim| has_scope(claim, &scope.to_string())),
        });
        let remaining_s = exp + LEEWAY_S as f64 - jsonwebtoken::get_current_timestamp() as f64;
        let remaining_lifetime = Duration::try_from_secs_f64(remaining_s.max(0.0)).ok();
        Ok(Credential {
            user: scopes.iter().all(|scope| scope.is_user_scope()).then(|| sub.clone()),
            subject: sub,
            tenant: Some(tenant.into()),
            scopes,
            revocation_token: self.revocation_token.clone(),
            expires_at: remaining_lifetime
                .and_then(|remaining_lifetime| Instant::now().checked_add(remaining_lifetime)),
        })
    }

    /// Returns the key `id`. While the issuer is unavailable, the cached keys remain valid.
    async fn get_key(self: &Arc<Self>, id: &str) -> Result<Arc<DecodingKey>> {
        let find_cached_key = || {
            let keys = self.keys.lock();
            keys.as_ref().map(|(timestamp, keys)| {
                (timestamp.elapsed() < KEY_CACHE_TTL, keys.get(id).cloned())
            })
        };
        let last_fetch_at = match find_cached_key() {
            Some((true, Some(key))) => return Ok(key),
            // One request refreshes the keys, while the others use the stale cache.
            Some((false, Some(_))) => self.last_fetch_at.clone().try_lock_owned().ok(),
            _ => Some(self.last_fetch_at.clone().lock_owned().await),
        };
        if let Some(mut timestamp) = last_fetch_at.filter(|timestamp| {
            timestamp.is_none_or(|timestamp| timestamp.elapsed() > MIN_FETCH_INTERVAL)
        }) {
            // A separate task, since other callers need the keys even if this one is cancelled.
            let verifier = self.clone();
            let fetch = tokio::spawn(async move {
                *timestamp = Some(Instant::now());
                if let Err(error) = verifier.fetch_keys().await {
                    tracing::warn!("cannot read the keys of auth.jwt: {error:#}");
                }
                drop(timestamp);
            });
            drop(fetch.await);
        }
        let build_unavailable_error =
            || Error::Unavailable("the server cannot read the token issuer's keys".into());
        find_cached_key()
            .ok_or_else(build_unavailable_error)?
            .1
            .ok_or_else(|| reject_token("its `kid` is unknown"))
    }

    async fn fetch_keys(&self) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<Value>,
        }
        let text = match &self.config.jwks_file {
            Some(file) => tokio::fs::read(file).await?,
            None => {
                download_jwks(
                    self.create_client,
                    self.config.jwks_url.as_deref().unwrap_or_default(),
                )
                .await?
            }
        };
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let key_set: KeySet = serde_json::from_slice(text)?;
        let keys: KeysById = key_set.keys.into_iter().filter_map(parse_signing_key).collect();
        ensure!(!keys.is_empty(), "there is no RSA, EC or Ed25519 signing key with a `kid`");
        *self.keys.lock() = Some((Instant::now(), keys));
        Ok(())
    }
}

/// Returns `None` for a key that is not for signatures, and for an HMAC key, whose secret would be
/// public.
fn parse_signing_key(jwk_json: Value) -> Option<(String, Arc<DecodingKey>)> {
    let jwk: Jwk = serde_json::from_value(jwk_json).ok()?;
    let key = DecodingKey::from_jwk(&jwk).ok()?;
    let is_signing_key =
        jwk.common.public_key_use.is_none_or(|usage| usage == PublicKeyUse::Signature);
    (is_signing_key && key.family() != AlgorithmFamily::Hmac)
        .then_some((jwk.common.key_id?, key.into()))
}

async fn download_jwks(create_client: CreateHttpClient, url: &str) -> anyhow::Result<Vec<u8>> {
    let response = create_client(url).timeout(FETCH_TIMEOUT).build()?.get(url).send().await?;
    let (mut chunks, mut body) = (response.error_for_status()?.bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await? {
        body.extend(chunk);
        ensure!(body.len() <= MAX_JWKS_BYTES, "over the limit of {MAX_JWKS_BYTES} bytes");
    }
    Ok(body)
}
