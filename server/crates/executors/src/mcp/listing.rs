//! Keeps the catalog's copy of one MCP server's tool list current.

use std::{sync::Arc, time::Duration};

use rmcp::model::Tool;
use runlog_agent::ToolSettings;
use runlog_common::names;
use runlog_config::{Config, McpConfig};
use runlog_proto::v1;
use runlog_tool_catalog::{Listing, McpTool, ToolCatalog};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::server::Server;

/// Bounds the load from a stream of notifications, or of starts that name an unknown tool.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// Detects changes on a server that sends no notifications. Also the maximum retry delay.
const POLL_INTERVAL: Duration = Duration::from_secs(60);
const MAX_TOOL_COUNT: usize = 1_000;

/// Lists the tools on request, after a notification or a failure, and periodically.
pub async fn follow_tool_list(server: Arc<Server>, config: Arc<Config>, catalog: Arc<ToolCatalog>) {
    let name = server.name.as_str();
    catalog.wait_for_request(name).await;
    // The definitions and their listing. Compiling the schemas is repeated only after a change.
    let mut cached_listing: Option<(Vec<Value>, Result<Listing, String>)> = None;
    let mut retry_delay = MIN_INTERVAL;
    loop {
        let request = catalog.get_last_request(name);
        let result = server.list_tools().await.and_then(|definitions| {
            cached_listing
                .take_if(|(previous_definitions, _)| *previous_definitions != definitions);
            let build = || {
                let listing = build_listing(name, &definitions, &config);
                (definitions, listing)
            };
            cached_listing.get_or_insert_with(build).1.clone()
        });
        let delay = match &result {
            Ok(_) => {
                retry_delay = MIN_INTERVAL;
                POLL_INTERVAL
            }
            Err(error) => {
                if catalog.read().servers[name].error.as_ref() != Some(error) {
                    tracing::warn!(server = name, error, "an MCP server is unavailable");
                }
                retry_delay = POLL_INTERVAL.min(2 * retry_delay);
                retry_delay
            }
        };
        let is_listed = result.is_ok();
        catalog.record_attempt(name, request, result);
        sleep(MIN_INTERVAL).await;
        tokio::select! {
            () = catalog.wait_for_request(name) => {}
            () = server.list_changed.notified(), if is_listed => {}
            () = sleep(delay) => {}
        }
    }
}

fn build_listing(
    server_name: &str,
    definitions: &[Value],
    config: &Config,
) -> Result<Listing, String> {
    let server_config = &config.mcp[server_name];
    let named_tools = definitions.iter().filter_map(|tool| Some((tool["name"].as_str()?, tool)));
    let mut selected_tools =
        Vec::from_iter(named_tools.filter(|(name, _)| server_config.is_tool_selected(name)));
    if selected_tools.len() > MAX_TOOL_COUNT {
        let tool_count = selected_tools.len();
        return Err(format!(
            "{tool_count} tools is over the limit of {MAX_TOOL_COUNT}: set `only`"
        ));
    }
    // If `a/b` and `a_b` collide, the tool whose name needs no replacement is served.
    selected_tools.sort_by_key(|(name, _)| !server_config.get_local_name(name).ends_with(name));
    let mut listing = Listing::new();
    for (remote_name, definition) in selected_tools {
        let name = server_config.get_local_name(remote_name);
        let key = names::truncate_text(&name, names::MAX_NAME_BYTES + 1);
        listing.entry(key).or_insert_with(|| build_tool(name, definition, server_name, config));
    }
    add_missing_tools(&mut listing, server_config);
    for (tool, entry) in &listing {
        if let Err(error) = entry {
            tracing::warn!(server = server_name, tool, error, "an MCP tool is unusable");
        }
    }
    Ok(listing)
}

fn add_missing_tools(listing: &mut Listing, server_config: &McpConfig) {
    for remote_name in server_config.only.iter().flatten() {
        let reason = || Err(format!("`only` names {remote_name:?}, which is not in the tool list"));
        listing.entry(server_config.get_local_name(remote_name)).or_insert_with(reason);
    }
}

fn build_tool(
    name: String,
    definition: &Value,
    server_name: &str,
    config: &Config,
) -> Result<McpTool, String> {
    let tool = Tool::deserialize(definition).map_err(|error| format!("invalid tool: {error}"))?;
    let annotations = tool.annotations.as_ref();
    let is_read_only = annotations.is_some_and(|hints| hints.read_only_hint == Some(true));
    let is_idempotent = annotations.is_some_and(|hints| hints.idempotent_hint == Some(true));
    let delivery = match is_read_only || is_idempotent {
        true => v1::Delivery::AtLeastOnce,
        false => v1::Delivery::AtMostOnce,
    };
    // The configured `parameters` also replace a schema that does not compile.
    let parameters = config.tools.get(&name).and_then(|policy| policy.parameters.clone());
    let declaration = v1::ToolDeclaration {
        name,
        description: tool.description.as_deref().unwrap_or_default().into(),
        parameters: parameters.unwrap_or_else(|| json!(tool.input_schema)).to_string(),
        delivery: delivery.into(),
        sequential: !is_read_only,
        order_group: server_name.into(),
        ..Default::default()
    };
    let settings =
        ToolSettings::from_declaration(&declaration, true).map_err(|error| error.to_string())?;
    Ok(McpTool { remote_name: tool.name.into(), settings: settings.to_json().into() })
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn request_during_an_attempt_is_answered_by_the_next_listing_or_by_a_failure() {
        let mut config = Config::default();
        config.mcp.insert("files".into(), McpConfig::default());
        let catalog = ToolCatalog::new(&config);
        for (outcome, is_pending) in [(Ok(Listing::new()), true), (Err("timeout".into()), false)] {
            let request = catalog.get_last_request("files");
            catalog.request_all_listings();
            catalog.record_attempt("files", request, outcome);
            assert_eq!(catalog.wait_for_request("files").now_or_never().is_some(), is_pending);
        }
    }
}
