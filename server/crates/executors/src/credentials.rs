//! The request headers for a configured host, and redaction of their secrets from errors.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use runlog_config::read_secret;

/// A shorter secret is a placeholder for a server that needs no key. Redacting it would corrupt
/// messages.
const MIN_SECRET_BYTES: usize = 4;

/// How a key is sent.
pub enum AuthScheme {
    Bearer,
    Header(&'static str),
}

#[derive(Clone, Default)]
pub struct Credentials {
    pub headers: HeaderMap,
    secrets: Vec<String>,
}

impl Credentials {
    /// Reads the environment variables named by `key_variable` and `env_headers`.
    pub fn from_env(
        key_variable: Option<&str>,
        scheme: AuthScheme,
        static_headers: &BTreeMap<String, String>,
        env_headers: &BTreeMap<String, String>,
    ) -> anyhow::Result<Self> {
        let mut credentials = Self::default();
        for (name, value) in static_headers {
            credentials.headers.insert(HeaderName::try_from(name)?, value.try_into()?);
        }
        if let Some(variable) = key_variable {
            match scheme {
                AuthScheme::Bearer => {
                    credentials.add_secret_header(AUTHORIZATION.as_str(), "Bearer ", variable)?
                }
                AuthScheme::Header(name) => credentials.add_secret_header(name, "", variable)?,
            }
        }
        for (name, variable) in env_headers {
            credentials.add_secret_header(name, "", variable)?;
        }
        Ok(credentials)
    }

    fn add_secret_header(
        &mut self,
        header: &str,
        prefix: &str,
        variable: &str,
    ) -> anyhow::Result<()> {
        let secret = &*read_secret(variable)?;
        let mut value = HeaderValue::try_from([prefix, secret].concat()).with_context(|| {
            format!("{variable} contains a character that is invalid in a header")
        })?;
        value.set_sensitive(true);
        self.headers.insert(HeaderName::try_from(header)?, value);
        // For a value such as `Basic abc`, a host may echo only the last word.
        let token = secret.rsplit(' ').next().unwrap_or(secret);
        if token.len() >= MIN_SECRET_BYTES {
            self.secrets.extend([token.replace('/', "\\/"), token.into()]);
        }
        Ok(())
    }

    /// Removes the secrets from `text`, in which the host may have echoed one.
    pub fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.into(), |text, secret| text.replace(secret, "[redacted]"))
    }
}

/// The client follows no redirects, since a redirect could send a secret to another host.
fn create_base_client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        // HTTP/2 would multiplex all calls on one connection, where servers allow only about 100
        // streams.
        .http1_only()
        .user_agent(concat!("runlog/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(std::time::Duration::from_secs(30))
}

/// Like [`create_base_client_builder`], for requests to `url`. Ignores the proxy variables for a
/// loopback address, which a proxy cannot reach.
pub fn create_client_builder(url: &str) -> reqwest::ClientBuilder {
    if is_local_url(url) {
        create_base_client_builder().no_proxy()
    } else {
        create_base_client_builder()
    }
}

fn is_local_url(url: &str) -> bool {
    let Ok(url) = reqwest::Url::parse(url) else { return false };
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.rsplit('.').next() == Some("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_unspecified_addresses_are_local() {
        for host in
            ["localhost:1", "api.LOCALHOST", "127.9.0.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0"]
        {
            assert!(is_local_url(&format!("http://{host}/v1")), "{host}");
        }
        for host in ["localhost.example.com", "127.0.0.1.example.com", "192.0.2.1"] {
            assert!(!is_local_url(&format!("http://{host}/v1")), "{host}");
        }
    }
}
