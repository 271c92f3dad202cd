//! The tools that the server executes itself: its commands, and the tools listed by its MCP
//! servers.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use runlog_config::{Config, McpConfig};
use tokio::{sync::watch, time::timeout};

/// After one MCP server has listed a tool, how long to wait for the others to list the same name.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(2);

/// The status of a tool name on this server.
#[derive(Clone, Debug, PartialEq)]
pub enum ToolStatus {
    /// The tool's `ToolSettings`, as JSON.
    Declared(Bytes),
    /// An MCP server that could provide it has not listed its tools, or the built-in worker has
    /// not started.
    NotListedYet,
    /// An MCP server has a tool of this name that cannot be called, for this reason.
    Unusable(String),
    /// No command or MCP server provides it.
    Absent,
}

#[derive(Clone, Debug, PartialEq)]
pub struct McpTool {
    /// The name that the MCP server uses.
    pub remote_name: String,
    /// The tool's `ToolSettings`, as JSON.
    pub settings: Bytes,
}

/// One server's tools by the names that agents use. An `Err` says why a tool cannot be called.
pub type Listing = BTreeMap<String, Result<McpTool, String>>;

/// The settings of each command, once the built-in worker has declared it.
pub type Commands = BTreeMap<String, Option<Bytes>>;

#[derive(Default)]
pub struct ServerState {
    pub config: McpConfig,
    /// The last successful listing, which stays valid while the server is unavailable.
    pub listing: Option<Listing>,
    /// Why the last attempt to list the tools failed.
    pub error: Option<String>,
    has_attempt: bool,
    /// The number of the latest request for a listing.
    last_request: u64,
    /// The number of the latest request that an attempt has answered.
    answered_request: u64,
}

impl ServerState {
    /// Whether the next attempt should start without delay.
    fn is_requested(&self) -> bool {
        self.last_request > self.answered_request
    }
}

pub struct CatalogState {
    pub commands: Commands,
    pub servers: BTreeMap<String, ServerState>,
    /// Whether the tasks that serve listing requests have been started.
    is_started: bool,
}

impl CatalogState {
    pub fn get_status(&self, name: &str) -> ToolStatus {
        if let Some(settings) = self.commands.get(name) {
            return settings.clone().map_or(ToolStatus::NotListedYet, ToolStatus::Declared);
        }
        match self.find_mcp_tool(name) {
            Some((_, Ok(tool))) => ToolStatus::Declared(tool.settings),
            Some((_, Err(reason))) => ToolStatus::Unusable(reason),
            None if self.find_candidates(name).any(|(_, server)| server.listing.is_none()) => {
                ToolStatus::NotListedYet
            }
            None => ToolStatus::Absent,
        }
    }

    /// The server that lists `name`, and its tool. A command has precedence. A name that two
    /// servers list is unusable, since a call could reach the wrong one.
    pub fn find_mcp_tool(&self, name: &str) -> Option<(&str, Result<McpTool, String>)> {
        if self.commands.contains_key(name) {
            return None;
        }
        let mut providers = self.servers.iter().filter_map(|(server_name, server)| {
            Some((server_name.as_str(), server.listing.as_ref()?.get(name)?))
        });
        let (first_server, tool) = providers.next()?;
        Some(match providers.next() {
            None => (
                first_server,
                tool.clone().map_err(|reason| format!("mcp.{first_server}: {reason}")),
            ),
            Some((second_server, _)) => {
                let hint = "give one a `prefix`, or choose with `only`";
                (
                    first_server,
                    Err(format!(
                        "mcp.{first_server} and mcp.{second_server} both provide it: {hint}"
                    )),
                )
            }
        })
    }

    /// The names that MCP servers have listed. A name that two servers list occurs twice.
    pub fn list_mcp_names(&self) -> impl Iterator<Item = &String> {
        self.servers.values().flat_map(|server| server.listing.iter().flat_map(Listing::keys))
    }

    /// Why an MCP server does not provide `name`, if one could.
    pub fn explain_absence(&self, name: &str) -> Option<String> {
        if let ToolStatus::Unusable(reason) = self.get_status(name) {
            return Some(reason);
        }
        let failures = self.find_candidates(name).filter_map(|(server_name, server)| {
            Some(format!("mcp.{server_name} is unavailable: {}", server.error.as_ref()?))
        });
        failures.reduce(|message, failure| format!("{message}; {failure}"))
    }

    /// Whether a server that could provide `name` has not finished its first attempt to connect.
    pub fn is_awaiting_first_attempt(&self, name: &str) -> bool {
        self.is_started && self.find_candidates(name).any(|(_, server)| !server.has_attempt)
    }

    /// Whether some server has never been asked for its tools.
    pub fn has_idle_server(&self) -> bool {
        self.servers.values().any(|server| !server.has_attempt && !server.is_requested())
    }

    fn find_candidates(&self, name: &str) -> impl Iterator<Item = (&String, &ServerState)> {
        self.servers.iter().filter(move |(_, server)| server.config.may_provide(name))
    }

    fn has_answered(&self, requests: &BTreeMap<String, u64>) -> bool {
        requests.iter().all(|(name, request)| {
            self.servers.get(name).is_none_or(|server| server.answered_request >= *request)
        })
    }
}

pub struct ToolCatalog(watch::Sender<CatalogState>);

impl ToolCatalog {
    pub fn new(config: &Config) -> Self {
        let (commands, servers) = Default::default();
        let catalog =
            Self(watch::Sender::new(CatalogState { commands, servers, is_started: false }));
        catalog.add_commands(config);
        catalog.set_servers(config);
        catalog
    }

    /// Adds the commands of `config` that are new. Returns the commands from before the call.
    pub fn add_commands(&self, config: &Config) -> Commands {
        let previous_commands = self.read().commands.clone();
        let tools = config.tools.iter().filter(|(_, tool)| tool.command.is_some());
        let new_commands = tools.map(|(name, _)| (name.clone(), None));
        self.set_commands(new_commands.chain(previous_commands.clone()).collect());
        previous_commands
    }

    pub fn set_commands(&self, commands: Commands) {
        self.0.send_modify(|state| state.commands = commands);
    }

    /// Removes the commands that `config` does not have.
    pub fn retain_commands(&self, config: &Config) {
        let is_command =
            |name: &str| config.tools.get(name).is_some_and(|tool| tool.command.is_some());
        self.0.send_modify(|state| state.commands.retain(|name, _| is_command(name)));
    }

    /// Replaces the MCP servers with those of `config`. A server that remains keeps the tools that
    /// it may still provide until it is listed again, so that their calls do not fail meanwhile.
    pub fn set_servers(&self, config: &Config) {
        self.0.send_modify(|state| {
            state.servers.retain(|name, _| config.mcp.contains_key(name));
            for (name, server_config) in &config.mcp {
                let server = state.servers.entry(name.clone()).or_default();
                server.config = server_config.clone();
                if let Some(listing) = &mut server.listing {
                    listing.retain(|tool_name, _| server_config.may_provide(tool_name));
                }
            }
        });
    }

    /// Holds a read lock until it is dropped.
    pub fn read(&self) -> watch::Ref<'_, CatalogState> {
        self.0.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<CatalogState> {
        self.0.subscribe()
    }

    /// Records the `settings` of the command `name`. Any other name is ignored.
    pub fn declare_command(&self, name: &str, settings: &Bytes) {
        self.0.send_if_modified(|state| {
            state.commands.get_mut(name).map(|slot| *slot = Some(settings.clone())).is_some()
        });
    }

    /// Asks the selected servers for their tools. Returns the number of each request.
    fn request_listings(&self, filter: impl Fn(&ServerState) -> bool) -> BTreeMap<String, u64> {
        let mut requests = BTreeMap::new();
        self.0.send_if_modified(|state| {
            for (name, server) in state.servers.iter_mut().filter(|(_, server)| filter(server)) {
                server.last_request += 1;
                requests.insert(name.clone(), server.last_request);
            }
            !requests.is_empty()
        });
        requests
    }

    /// Asks every server for its tools, and does not wait for them.
    pub fn request_all_listings(&self) {
        self.request_listings(|_| true);
    }

    /// Starts the first connection to the selected servers, and does not wait for it.
    pub fn connect_servers(&self, filter: impl Fn(&McpConfig) -> bool) {
        self.request_listings(|server| server.last_request == 0 && filter(&server.config));
    }

    /// Asks the servers that could provide `name` for their tools. Returns when one has listed it,
    /// or all have answered or failed.
    pub async fn search_servers(&self, name: &str) {
        let requests = self.request_listings(|server| server.config.may_provide(name));
        self.wait_until(|state| {
            matches!(state.get_status(name), ToolStatus::Declared(_))
                || state.has_answered(&requests)
        })
        .await;
        let first_attempts = self.wait_until(|state| !state.is_awaiting_first_attempt(name));
        drop(timeout(CONFLICT_TIMEOUT, first_attempts).await);
    }

    /// Asks every server for its tools, and returns when all have answered or failed.
    pub async fn refresh_servers(&self) {
        let requests = self.request_listings(|_| true);
        self.wait_until(|state| state.has_answered(&requests)).await;
    }

    /// Returns immediately in a process that executes no tools, since no listing would ever arrive.
    async fn wait_until(&self, condition: impl Fn(&CatalogState) -> bool) {
        drop(self.subscribe().wait_for(|state| !state.is_started || condition(state)).await);
    }

    pub fn mark_started(&self) {
        self.0.send_modify(|state| state.is_started = true);
    }

    pub async fn wait_for_request(&self, server_name: &str) {
        drop(self.subscribe().wait_for(|state| state.servers[server_name].is_requested()).await);
    }

    pub fn get_last_request(&self, server_name: &str) -> u64 {
        self.read().servers[server_name].last_request
    }

    /// Records the outcome of an attempt to list a server's tools, which started after `request`.
    pub fn record_attempt(
        &self,
        server_name: &str,
        request: u64,
        outcome: Result<Listing, String>,
    ) {
        self.0.send_modify(|state| {
            let server = state.servers.get_mut(server_name).expect("the server is configured");
            server.has_attempt = true;
            // A listing may be older than a later request. A failure answers that request too, so
            // that its caller does not wait for a second timeout.
            server.answered_request = if outcome.is_ok() { request } else { server.last_request };
            match outcome {
                Ok(listing) => (server.listing, server.error) = (Some(listing), None),
                Err(error) => server.error = Some(error),
            }
        });
    }
}
