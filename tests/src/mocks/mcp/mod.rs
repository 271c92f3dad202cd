//! An MCP server, over stdio (the program `mock_mcp`) or streamable HTTP.

mod http;
mod stdio;

use std::{env, process};

pub use http::{CLIENT_SECRET, HttpMcpServer};
use parking_lot::Mutex;
use serde_json::{Value, json};
pub use stdio::{INTERVALS_FILE, MESSAGE_LOG_FILE, serve_stdio};

use super::get_items;

const CURRENT_REVISION: &str = "2026-07-28";

/// The transport-independent part of the server: the tools, and the response to each request.
struct Protocol {
    /// The only revision that the server accepts.
    revision: String,
    /// Tool definitions besides the fixed ones. A call to one returns its name and `label`.
    extra_tools: Mutex<Vec<Value>>,
    label: String,
}

pub fn define_tool(name: &str) -> Value {
    json!({"name": name, "inputSchema": {"type": "object"}})
}

fn build_text_result(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

impl Protocol {
    fn is_current_revision(&self) -> bool {
        self.revision == CURRENT_REVISION
    }

    /// Returns `None` for a notification and for a call to `hang`.
    fn handle_message(&self, message: &Value) -> Option<Value> {
        let (id, params) = (message.get("id")?, &message["params"]);
        let capabilities = json!({"tools": {"listChanged": true}});
        let has_revision =
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] == CURRENT_REVISION;
        let outcome = match message["method"].as_str()? {
            _ if self.is_current_revision() && !has_revision => {
                Err(json!({"code": -32022, "message": "unsupported protocol version"}))
            }
            "server/discover" if self.is_current_revision() => Ok(json!({
                "supportedVersions": [self.revision], "capabilities": capabilities,
                "ttlMs": 0, "cacheScope": "private",
            })),
            "subscriptions/listen" if self.is_current_revision() => {
                let mut notification =
                    build_notification("notifications/subscriptions/acknowledged", Some(id));
                notification["params"]["notifications"] = params["notifications"].clone();
                return Some(notification);
            }
            "initialize" => Ok(json!({
                "protocolVersion": self.revision, "capabilities": capabilities,
                "serverInfo": {"name": "mock", "version": "1"},
            })),
            "tools/list" => Ok(self.list_tools(params)),
            "tools/call" if params["name"] == "hang" => return None,
            "tools/call" => self.call_tool(params),
            _ => Err(json!({"code": -32601, "message": "method not found"})),
        };
        Some(match outcome {
            Ok(mut result) => {
                if self.is_current_revision() && result["resultType"].is_null() {
                    result["resultType"] = "complete".into();
                }
                json!({"jsonrpc": "2.0", "id": id, "result": result})
            }
            Err(error) => json!({"jsonrpc": "2.0", "id": id, "error": error}),
        })
    }

    fn list_tools(&self, params: &Value) -> Value {
        if params["cursor"].is_null() {
            let tools = ["crash_reading", "read"].map(|name| {
                let mut tool = define_tool(name);
                tool["annotations"] = json!({"readOnlyHint": true});
                tool
            });
            return json!({"tools": tools, "nextCursor": "2"});
        }
        let names = ["inspect", "respond", "fail", "quit", "hang", "crash", "write", "set_tools"];
        let tools = names.map(define_tool).into_iter().chain(self.extra_tools.lock().clone());
        json!({"tools": Value::from_iter(tools), "ttlMs": 3_600_000})
    }

    fn call_tool(&self, params: &Value) -> Result<Value, Value> {
        let (name, arguments) = (params["name"].as_str().unwrap_or_default(), &params["arguments"]);
        Ok(match name {
            "inspect" | "crash_reading" => {
                let variables = env::vars_os().map(|(name, _)| name.into_string().ok());
                let call_details = json!({"arguments": arguments, "meta": params["_meta"],
                                  "pid": process::id(), "variables": Value::from_iter(variables)});
                let mut result = build_text_result(&call_details.to_string());
                result["structuredContent"] = call_details;
                result
            }
            // The arguments are the response. With `in_two_rounds`, an interim result precedes it.
            "respond" if arguments["in_two_rounds"] == true && params["requestState"].is_null() => {
                json!({"resultType": "input_required", "requestState": "started"})
            }
            "respond" => arguments.get("result").cloned().ok_or(arguments["error"].clone())?,
            "fail" => {
                let mut result = build_text_result("No such order.");
                result["isError"] = true.into();
                result
            }
            "set_tools" => {
                *self.extra_tools.lock() = get_items(&arguments["tools"]).into();
                build_text_result("Done.")
            }
            "quit" | "read" | "write" => build_text_result("Done."),
            _ if self.extra_tools.lock().iter().any(|tool| tool["name"] == name) => {
                build_text_result(&format!("{name} at {}", self.label))
            }
            _ => return Err(json!({"code": -32602, "message": "unknown tool"})),
        })
    }
}

fn build_notification(method: &str, subscription_id: Option<&Value>) -> Value {
    let meta = subscription_id.map(|id| json!({"io.modelcontextprotocol/subscriptionId": id}));
    json!({"jsonrpc": "2.0", "method": method, "params": {"_meta": meta.unwrap_or(json!({}))}})
}
