//! `runlog key`.

use std::process::ExitCode;

use anyhow::Result;
use runlog_api::auth;
use runlog_common::names;
use runlog_config::KeyConfig;
use runlog_proto::DEFAULT_TENANT;
use serde_json::json;

use super::{
    args::{GlobalArgs, KeyArgs},
    output::{Output, print_diagnostic},
};

pub fn generate_key(
    globals: &GlobalArgs,
    KeyArgs { name, scopes, user }: KeyArgs,
) -> Result<ExitCode> {
    names::check_name("name", &name)?;
    let (key, tenant) = (auth::generate_key(), globals.tenant.as_deref().unwrap_or(DEFAULT_TENANT));
    let entry = KeyConfig {
        sha256: auth::hash_key(&key),
        key_env: None,
        tenant: tenant.into(),
        user,
        scopes,
    };
    entry.validate_fields()?;
    let mut output = Output::new(globals.json);
    output.write_json_or_text(&json!({"key": key, "name": name, "entry": entry}), &key)?;
    output.flush()?;
    if !globals.json {
        print_diagnostic(
            "The key is not stored anywhere. Add this to runlog.yaml, and reload or restart the server:",
        );
        for line in ["auth:", "  keys:", &format!("    {name}: {}", json!(entry))] {
            print_diagnostic(line);
        }
    }
    Ok(ExitCode::SUCCESS)
}
