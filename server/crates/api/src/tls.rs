//! TLS for a listener. tonic's built-in TLS offers only HTTP/2, and so rejects HTTP/1.1 clients.

use std::{io, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{Stream, StreamExt, future::ready};
use parking_lot::RwLock;
use runlog_config::TlsConfig;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// High, since a stalled client occupies a slot for the whole of [`HANDSHAKE_TIMEOUT`].
const MAX_HANDSHAKES: usize = 16_384;

/// Clones share the certificate.
#[derive(Clone)]
pub struct TlsListener(Arc<RwLock<TlsAcceptor>>);

impl TlsListener {
    pub fn new(TlsConfig { cert, key }: &TlsConfig) -> anyhow::Result<Self> {
        let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect);
        let chain = chain.with_context(|| cert.display().to_string())?;
        let key = PrivateKeyDer::from_pem_file(key).with_context(|| key.display().to_string())?;
        let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        Ok(Self(Arc::new(RwLock::new(Arc::new(config).into()))))
    }

    /// Uses the certificate of `newer` for later connections.
    pub fn replace(&self, newer: &Self) {
        let acceptor = newer.0.read().clone();
        *self.0.write() = acceptor;
    }

    /// Performs the handshakes of `incoming`, and yields the connections that succeed.
    pub fn accept_connections(
        self,
        incoming: impl Stream<Item = io::Result<TcpStream>>,
    ) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
        let handshakes = incoming.map(move |connection| {
            let acceptor = self.0.read().clone();
            tokio::spawn(
                async move { timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection?)).await? },
            )
        });
        handshakes.buffer_unordered(MAX_HANDSHAKES).filter_map(|join_result| {
            let handshake_result = join_result.unwrap_or_else(|error| Err(error.into()));
            ready(
                handshake_result
                    .inspect_err(|error| tracing::debug!(%error, "TLS handshake failed"))
                    .ok()
                    .map(Ok),
            )
        })
    }
}
