//! A complete server in one process: the engine, its built-in worker, and its listeners.

mod built_in_workers;
mod security;

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
pub use runlog_api::grpc::Service;
use runlog_api::{
    grpc::{Authentication, PrepareHook},
    http::{ListenerService, build_listener_service},
    monitor,
};
use runlog_common::{
    error::{Error, Result},
    kv::Store,
};
use runlog_config::Config;
pub use runlog_engine::ExecutionScope;
use runlog_engine::{Engine, Environment, catch_panic};
use runlog_proto::v1::engine_server::SERVICE_NAME;
use runlog_sdk::Client;
use tokio::{
    net::{TcpListener, UnixListener},
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

use self::built_in_workers::{BuiltInWorkers, HttpProviderStates};
pub use self::security::ListenerSecurity;
use crate::listener::{Connections, build_server, erase_io_type, serve_connections};

const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait for responses in flight when the listeners close.
const LISTENER_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it stops the server immediately, like a crash.
pub struct Node {
    engine: Arc<Engine>,
    built_in_workers: Arc<BuiltInWorkers>,
    service: Service,
    health: HealthReporter,
    shutdown_token: CancellationToken,
    listeners: TaskTracker,
}

impl Node {
    pub async fn start(
        store: Arc<dyn Store>,
        config: Arc<Config>,
        scope: ExecutionScope,
    ) -> anyhow::Result<Self> {
        Self::start_with_environment(Environment::default(), store, config, scope).await
    }

    /// Like [`Node::start`], with the clock and random number generator of `environment`.
    pub async fn start_with_environment(
        environment: Environment,
        store: Arc<dyn Store>,
        config: Arc<Config>,
        scope: ExecutionScope,
    ) -> anyhow::Result<Self> {
        if scope == ExecutionScope::All {
            runlog_executors::check_webhook_secrets(&config)?;
        }
        let provider_states = HttpProviderStates::new(&config);
        let engine = Engine::open(
            store,
            config,
            scope,
            environment,
            Some(Box::new(provider_states.clone())),
        )
        .await?;
        let built_in_workers = Arc::new(BuiltInWorkers::new(engine.clone(), provider_states));
        let lazy_workers = built_in_workers.clone();
        let prepare: PrepareHook = Arc::new(move || lazy_workers.clone().ensure_started().boxed());
        let service = Service::new(engine.clone(), Some(prepare), Authentication::Disabled);
        let (health, shutdown_token, listeners) =
            (HealthReporter::new(), CancellationToken::new(), TaskTracker::new());
        let node = Self { engine, built_in_workers, service, health, shutdown_token, listeners };
        if scope == ExecutionScope::All {
            node.start_workers_with_retry().await?;
        }
        node.report_health().await;
        Ok(node)
    }

    /// Retries in the background if the store is unavailable. Any other error is returned.
    async fn start_workers_with_retry(&self) -> Result<()> {
        if self.engine.is_serving() {
            match self.built_in_workers.clone().ensure_started().await {
                Err(Error::Unavailable(_)) => {}
                result => return result,
            }
        }
        let retry = self.built_in_workers.clone().retry_until_started();
        let retry = self.shutdown_token.clone().run_until_cancelled_owned(retry);
        self.engine.spawn_critical("the start", retry.map(drop));
        Ok(())
    }

    /// Puts `config` in force. Calls in flight finish under the old one, which stays in force if
    /// this fails. Follow it with [`Node::store_configured_resources`].
    pub async fn replace_config(&self, config: Arc<Config>) -> anyhow::Result<()> {
        runlog_executors::check_webhook_secrets(&config)?;
        Ok(self.built_in_workers.replace_config(config).await?)
    }

    /// Stores the schedules and webhooks of the current configuration. Waits while the store is
    /// unavailable.
    pub async fn store_configured_resources(&self) -> Result<()> {
        loop {
            match self.engine.store_configured_resources().await {
                Err(Error::Unavailable(_)) => sleep(built_in_workers::RETRY_DELAY).await,
                result => return result,
            }
        }
    }

    /// Keeps the health service up to date: `runlog.v1.Engine` and the whole server are serving
    /// while the store responds and the server is not draining.
    async fn report_health(&self) {
        async fn set_status(health: &HealthReporter, is_serving: bool) {
            let status =
                if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
            health.set_service_status("", status).await;
            health.set_service_status(SERVICE_NAME, status).await;
        }
        let (engine, health, mut is_serving) =
            (self.engine.clone(), self.health.clone(), self.engine.is_serving());
        set_status(&health, is_serving).await;
        health.set_service_status(monitor::LIVENESS_SERVICE, ServingStatus::Serving).await;
        self.engine.spawn_critical("the health reporter", async move {
            loop {
                sleep(HEALTH_CHECK_INTERVAL).await;
                if engine.is_serving() != is_serving {
                    is_serving = !is_serving;
                    set_status(&health, is_serving).await;
                }
            }
        });
    }

    /// Completes when the server stops, with the cause if a critical task has failed. The process
    /// should then exit.
    pub fn wait_for_failure(&self) -> impl Future<Output = Option<String>> + use<> {
        let engine = self.engine.clone();
        async move { engine.wait_until_stopped().await }
    }

    fn spawn_listener(&self, server: Server, service: ListenerService, connections: Connections) {
        let listener = serve_connections(server, service, connections, self.shutdown_token.clone());
        let engine = self.engine.clone();
        self.listeners.spawn(async move {
            let result = catch_panic(listener).await;
            if let Err(cause) =
                result.and_then(|serve_result| serve_result.map_err(|error| error.to_string()))
            {
                engine.stop_with_failure(format!("a listener failed: {cause}"));
            }
        });
    }

    /// The gRPC service, for in-process calls. It does not authenticate its callers.
    pub fn service(&self) -> Service {
        self.service.clone()
    }

    /// For a test that controls the server's clock.
    #[doc(hidden)]
    pub fn get_engine(&self) -> Arc<Engine> {
        self.engine.clone()
    }

    pub fn client(&self) -> Client {
        Client::from_service(self.service())
    }

    pub fn listen_tcp(
        &self,
        listener: TcpListener,
        ListenerSecurity { tls, authentication }: ListenerSecurity,
    ) {
        let service = self.service().with_authentication(authentication);
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        match tls {
            Some(tls) => self.serve_api(service, erase_io_type(tls.accept_connections(incoming))),
            None => self.serve_api(service, erase_io_type(incoming)),
        }
    }

    /// Serves health and metrics without authentication.
    pub fn listen_monitor(&self, listener: TcpListener) {
        let routes =
            monitor::build_routes(Routes::new(self.build_health_service()), self.engine.clone());
        self.spawn_listener(
            Server::builder().accept_http1(true),
            ListenerService::new(routes.prepare()),
            erase_io_type(TcpIncoming::from(listener)),
        );
    }

    fn build_health_service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.health.clone()))
    }

    /// Any client that can connect to the socket is trusted.
    pub fn listen_unix(&self, listener: UnixListener) {
        self.serve_api(self.service(), erase_io_type(UnixListenerStream::new(listener)));
    }

    fn serve_api(&self, service: Service, connections: Connections) {
        let reflection_builder = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(runlog_proto::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = Routes::new(self.build_health_service())
            .add_service(reflection_builder().build_v1().expect("the descriptors are built in"))
            .add_service(
                reflection_builder().build_v1alpha().expect("the descriptors are built in"),
            );
        let service = build_listener_service(service, routes, self.engine.clone());
        self.spawn_listener(build_server().accept_http1(true), service, connections);
    }

    /// Stops accepting work, waits up to `grace` for calls in flight, and stops.
    pub async fn drain(self, grace: Duration) {
        let started_at = Instant::now();
        self.engine.begin_drain();
        self.built_in_workers.drain(grace).await;
        while self.engine.has_workers() && started_at.elapsed() < grace {
            sleep(Duration::from_millis(5)).await;
        }
        self.shutdown_token.cancel();
        self.listeners.close();
        // A client that stops reading must not keep the process alive.
        drop(timeout(LISTENER_SHUTDOWN_TIMEOUT, self.listeners.wait()).await);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shutdown_token.cancel();
        self.engine.stop();
        self.built_in_workers.stop();
    }
}
