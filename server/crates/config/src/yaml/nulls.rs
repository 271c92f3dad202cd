//! A key without a value is null, which most settings treat as absent. For a restrictive setting,
//! that would silently remove the restriction.

use serde_json::Value;

/// Keys whose values are user-defined JSON, in which null is valid data.
const DATA_KEYS: [&str; 10] = [
    "args",
    "data",
    "filters",
    "input",
    "input_schema",
    "output",
    "output_schema",
    "parameters",
    "params",
    "schema",
];
/// Keys whose values map user-defined names to settings.
const NAMED_KEYS: [&str; 16] = [
    "keys",
    "labels",
    "mcp",
    "mcp_agents",
    "models",
    "on_enter",
    "providers",
    "routes",
    "schedules",
    "tenants",
    "timeouts",
    "tools",
    "transitions",
    "validators",
    "webhooks",
    "workers",
];

/// Rejects a null in `document` unless `is_nullable` accepts its key and its zero-based depth.
pub fn check_nulls(document: &Value, is_nullable: fn(&str, usize) -> bool) -> Result<(), String> {
    match find_null(document, false, 0, is_nullable) {
        Some(path) => Err(format!(
            "{}: this setting has no value: give it one, or remove the key",
            path.trim_start_matches('.').escape_debug()
        )),
        None => Ok(()),
    }
}

/// The path of the first disallowed null. `has_names` is whether the keys of `value` are
/// user-defined names.
fn find_null(
    value: &Value,
    has_names: bool,
    depth: usize,
    is_nullable: fn(&str, usize) -> bool,
) -> Option<String> {
    match value {
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            Some(format!("[{index}]{}", find_null(item, false, depth + 1, is_nullable)?))
        }),
        Value::Object(fields) => fields.iter().find_map(|(key, value)| {
            let subpath = match value {
                Value::Null => (!is_nullable(key, depth)).then(String::new),
                _ if !has_names && DATA_KEYS.contains(&key.as_str()) => None,
                _ => {
                    let has_names = !has_names && NAMED_KEYS.contains(&key.as_str());
                    find_null(value, has_names, depth + 1, is_nullable)
                }
            };
            Some(format!(".{key}{}", subpath?))
        }),
        _ => None,
    }
}
