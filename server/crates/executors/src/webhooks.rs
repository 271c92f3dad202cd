//! Sends events to the configured URLs, as Standard Webhooks specifies.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use http::{StatusCode, header::CONTENT_TYPE};
use jiff::Timestamp;
use runlog_common::names::to_non_empty;
use runlog_config::{Config, WebhookConfig, format_webhook_group, read_secret};
use runlog_proto::{catalog::Labels, ids, v1};
use runlog_sdk::{Failure, Group, TaskContext};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::create_client_builder;

const WEBHOOK_FAILED: &str = "WebhookFailed";
const SECRET_PREFIX: &str = "whsec_";
const MIN_SECRET_BYTES: usize = 16;
const DEFAULT_CONCURRENCY: u32 = 32;

struct Webhook {
    url: String,
    tenant: String,
    signing_keys: Vec<hmac::Key>,
    client: reqwest::Client,
}

/// Every field is immutable, so each attempt sends the same body.
#[derive(Serialize)]
struct Body<'a> {
    r#type: &'a str,
    timestamp: String,
    tenant: &'a str,
    run_id: &'a str,
    seq: u64,
    agent: &'a str,
    parent_run_id: Option<&'a str>,
    user: Option<&'a str>,
    labels: &'a Labels,
    data: &'a RawValue,
}

/// The errors omit the secret.
fn read_signing_keys(variable: &str) -> anyhow::Result<Vec<hmac::Key>> {
    let parse_key = |secret: &str| {
        let bytes = BASE64_STANDARD.decode(secret.strip_prefix(SECRET_PREFIX).unwrap_or(secret));
        let bytes = bytes.unwrap_or_default();
        ensure!(
            bytes.len() >= MIN_SECRET_BYTES,
            "{variable} must be `{SECRET_PREFIX}` and {MIN_SECRET_BYTES} or more bytes in base64, \
             as from `echo {SECRET_PREFIX}$(openssl rand -base64 32)`"
        );
        Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    };
    read_secret(variable)?.split_whitespace().map(parse_key).collect()
}

/// Fails unless this process can sign the requests of every webhook.
pub fn check_webhook_secrets(config: &Config) -> anyhow::Result<()> {
    config.webhooks.iter().try_for_each(|(name, webhook)| {
        read_signing_keys(&webhook.secret_env).map(drop).with_context(|| format!("webhooks.{name}"))
    })
}

/// Returns `None` without a valid secret. The events then wait for a process that has one.
pub fn build_group(name: &str, config: &WebhookConfig) -> anyhow::Result<Option<Group>> {
    let Ok(signing_keys) = read_signing_keys(&config.secret_env) else { return Ok(None) };
    let timeout = Duration::from_secs_f64(config.get_timeout_s());
    let webhook = Arc::new(Webhook {
        url: config.url.clone(),
        tenant: config.get_tenant().into(),
        signing_keys,
        client: create_client_builder(&config.url).timeout(timeout).build()?,
    });
    let group = Group::new(format_webhook_group(name), &config.types, move |event, context| {
        let webhook = webhook.clone();
        async move { webhook.send_event(event, context).await.map(|()| Vec::new()) }
    });
    Ok(Some(group.capacity(config.concurrency.unwrap_or(DEFAULT_CONCURRENCY))))
}

impl Webhook {
    async fn send_event(&self, event: v1::Event, context: TaskContext) -> Result<(), Failure> {
        // The backlog from before a change of `tenant` must not reach the new tenant's URL.
        if event.tenant != self.tenant {
            return Err(Failure::new(WEBHOOK_FAILED, "the webhook now has another tenant").park());
        }
        let run = context.client.run(&event.run_id).state().await?;
        let time = event.time.unwrap_or_default();
        let body = Body {
            r#type: &event.r#type,
            timestamp: Timestamp::new(time.seconds, time.nanos)?.to_string(),
            tenant: &event.tenant,
            run_id: &event.run_id,
            seq: event.seq,
            agent: &run.agent,
            parent_run_id: to_non_empty(&run.parent_run_id),
            user: to_non_empty(&run.user),
            labels: &run.labels,
            data: serde_json::from_str(&event.data)?,
        };
        // The time distinguishes a run from a deleted run with the same id.
        let id_parts = [body.tenant, body.run_id, &body.seq.to_string(), &body.timestamp];
        let (id, body) = (ids::stable_id("msg_", &id_parts, 26), serde_json::to_vec(&body)?);
        let sent_at = Timestamp::now().as_second();
        let request = self
            .client
            .post(&self.url)
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", sent_at)
            .header("webhook-signature", self.sign_message(&id, sent_at, &body));
        // A URL can contain a token, and a tenant's administrator can read the error.
        let response = request.body(body).send().await.map_err(|error| {
            Failure::new(WEBHOOK_FAILED, Failure::from(error.without_url()).message)
        })?;
        let status = response.status();
        let failure = Failure::new(WEBHOOK_FAILED, format!("the receiver responded with {status}"));
        match status {
            _ if status.is_success() => Ok(()),
            StatusCode::GONE => Err(failure.park()),
            _ => Err(failure),
        }
    }

    fn sign_message(&self, id: &str, sent_at: i64, body: &[u8]) -> String {
        let signatures = self.signing_keys.iter().map(|key| {
            let mut context = hmac::Context::with_key(key);
            context.update(format!("{id}.{sent_at}.").as_bytes());
            context.update(body);
            format!("v1,{}", BASE64_STANDARD.encode(context.sign()))
        });
        Vec::from_iter(signatures).join(" ")
    }
}
