//! The TLS and authentication of a network listener.

use anyhow::{Context, ensure};
use runlog_api::{auth::Authenticator, grpc::Authentication, tls::TlsListener};
use runlog_config::Config;

/// Clones share the certificate and the credentials.
#[derive(Clone)]
pub struct ListenerSecurity {
    pub(super) tls: Option<TlsListener>,
    pub(super) authentication: Authentication,
}

impl ListenerSecurity {
    pub async fn new(config: &Config) -> anyhow::Result<Self> {
        let authentication = match &config.auth {
            Some(auth) => Authentication::Enabled(
                Authenticator::load(auth, runlog_executors::create_client_builder)
                    .await
                    .context("auth")?
                    .into(),
            ),
            None => Authentication::Disabled,
        };
        let tls = config.tls.as_ref().map(TlsListener::new).transpose().context("tls")?;
        Ok(Self { tls, authentication })
    }

    fn get_authenticator(&self) -> Option<&Authenticator> {
        match &self.authentication {
            Authentication::Enabled(authenticator) => Some(authenticator),
            Authentication::BuiltIn | Authentication::Disabled => None,
        }
    }

    /// Reads the certificate and the credentials of `config`, for [`ListenerSecurity::replace`].
    pub async fn prepare_replacement(&self, config: &Config) -> anyhow::Result<Self> {
        ensure!(
            config.auth.is_some() == self.get_authenticator().is_some(),
            "adding or removing `auth` needs a restart"
        );
        ensure!(
            config.tls.is_some() == self.tls.is_some(),
            "adding or removing `tls` needs a restart"
        );
        Self::new(config).await
    }

    pub fn replace(&self, newer: &Self) {
        if let (Some(tls), Some(newer_tls)) = (&self.tls, &newer.tls) {
            tls.replace(newer_tls);
        }
        if let Some((current, newer)) = self.get_authenticator().zip(newer.get_authenticator()) {
            current.replace(newer);
        }
    }
}
