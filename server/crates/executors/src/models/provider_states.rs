//! Deletes the responses that providers have stored.

use std::collections::BTreeMap;

use runlog_common::error::{Error, Result};
use runlog_config::{Api, Config};

use super::endpoint::Endpoint;

/// The providers that can store responses, by name. Any of them may have stored some under earlier
/// settings.
pub struct ProviderStates(BTreeMap<String, Endpoint>);

impl ProviderStates {
    pub fn new(config: &Config) -> Self {
        let stateful_providers =
            config.providers.iter().filter(|(_, provider)| provider.api == Api::OpenaiResponses);
        Self(
            stateful_providers
                .map(|(name, provider)| (name.clone(), Endpoint::new(provider)))
                .collect(),
        )
    }

    /// Deletes `state_id` at each of the run's `providers`. Returns false if none of them is
    /// configured to store responses.
    pub async fn delete_response(&self, providers: &[String], state_id: &str) -> Result<bool> {
        let mut is_requested = false;
        for name in providers {
            let Some(endpoint) = self.0.get(name) else { continue };
            endpoint.delete_response(state_id).await.map_err(|cause| {
                Error::Unavailable(format!("provider {name} did not delete a response: {cause}"))
            })?;
            is_requested = true;
        }
        Ok(is_requested)
    }
}
