//! Access tokens for an HTTP server, from the OAuth client credentials grant.

use anyhow::Context;
use parking_lot::Mutex;
use rmcp::transport::auth::{AuthClient, AuthorizationManager, ClientCredentialsConfig};
use runlog_config::{OAuthConfig, read_secret};

use super::http_client::HttpClient;

pub struct OAuthClient {
    url: String,
    issuer: String,
    grant: ClientCredentialsConfig,
    /// The client secret, the current token and the previous one, which a call may still use.
    secrets: Mutex<[String; 3]>,
}

impl OAuthClient {
    /// For the MCP server at `url`.
    pub fn new(config: &OAuthConfig, url: &str) -> anyhow::Result<Self> {
        let client_secret = read_secret(&config.client_secret_env)?;
        Ok(Self {
            url: url.into(),
            issuer: config.issuer.clone(),
            secrets: Mutex::new([client_secret.clone(), String::new(), String::new()]),
            grant: ClientCredentialsConfig::ClientSecret {
                client_id: config.client_id.clone(),
                client_secret,
                scopes: config.scopes.clone(),
                resource: Some(url.into()),
            },
        })
    }

    /// Discovers the token endpoint, and returns `client` with a new token.
    pub async fn authorize(&self, client: HttpClient) -> anyhow::Result<AuthClient<HttpClient>> {
        let discover = async {
            let mut manager =
                AuthorizationManager::new_allowing_private_addresses(&self.url).await?;
            // The MCP server advertises its authorization server, and must not control who receives
            // the client secret.
            manager.set_expected_issuer(&self.issuer)?;
            let resolution = manager.resolve_metadata().await?;
            manager.set_metadata(resolution.metadata);
            manager.validate_client_credentials_metadata(&self.grant)?;
            manager.configure_client_credentials(&self.grant)?;
            anyhow::Ok(manager)
        };
        let client = AuthClient::new(client, discover.await.context("OAuth discovery failed")?);
        self.renew_token(&client).await?;
        Ok(client)
    }

    /// Requests a token unless `client` has one that is not about to expire. rmcp renews only with
    /// a refresh token, which this grant does not issue.
    pub async fn renew_token(&self, client: &AuthClient<HttpClient>) -> anyhow::Result<()> {
        let manager = client.auth_manager.lock().await;
        if manager.get_access_token().await.is_err() {
            let exchange = manager.exchange_client_credentials(&self.grant).await;
            exchange.context("cannot get an OAuth token")?;
            let token = manager.get_access_token().await.context("the OAuth token has expired")?;
            let [_, current, previous] = &mut *self.secrets.lock();
            *previous = std::mem::replace(current, token);
        }
        Ok(())
    }

    pub fn redact(&self, text: &str) -> String {
        let secrets = self.secrets.lock();
        let secrets = secrets.iter().filter(|secret| !secret.is_empty());
        secrets.fold(text.into(), |text, secret| text.replace(secret, "[redacted]"))
    }
}
