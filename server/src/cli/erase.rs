//! `runlog erase` and `runlog compact`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use runlog_common::kv::StoreError;
use runlog_sdk::{Client, Erase, v1};
use serde_json::json;

use super::{
    args::{EraseArgs, GlobalArgs},
    output::{Output, print_diagnostic},
};

/// Exits 1 if any of the selected data remains.
pub async fn erase_data(
    client: &Client,
    output: &mut Output,
    globals: &GlobalArgs,
    EraseArgs { run, user, delete, force, reason }: EraseArgs,
) -> Result<ExitCode> {
    // RUNLOG_TENANT in the environment must not make a bare `erase` erase a whole tenant.
    let is_tenant_flag =
        |argument: &str| argument == "--tenant" || argument.starts_with("--tenant=");
    let has_tenant_flag =
        std::env::args_os().any(|argument| argument.to_str().is_some_and(is_tenant_flag));
    let options = Erase { delete, force, reason: reason.unwrap_or_default() };
    let response = match (run, user, globals.tenant.as_ref().filter(|_| has_tenant_flag)) {
        (Some(run), ..) => client.run(run).erase(options).await?,
        (_, Some(user), _) => client.erase_user(user, options).await?,
        (_, _, Some(tenant)) => client.erase_tenant(tenant, options).await?,
        _ => bail!("specify what to erase: a run, --user USER or --tenant TENANT"),
    };
    let v1::Erased { runs, events, blobs, provider_state, provider_state_left, skipped_open } =
        response;
    let counts = json!({
        "mode": if delete { "delete" } else { "scrub" }, "runs": runs, "events": events, "blobs": blobs,
        "provider_state": provider_state, "provider_state_left": provider_state_left, "skipped_open": skipped_open,
    });
    let verb = if delete { "deleted" } else { "scrubbed" };
    let text = format!(
        "{verb}: runs {runs}, events {events}, blobs {blobs}, at providers {provider_state}"
    );
    output.write_result(&counts, &text)?;
    if provider_state_left > 0 {
        print_diagnostic(format_args!(
            "responses kept by providers that the server cannot ask: {provider_state_left}"
        ));
    }
    if skipped_open > 0 {
        print_diagnostic(format_args!(
            "open runs that were left: {skipped_open}. --force cancels and erases them"
        ));
    }
    Ok(if provider_state_left + skipped_open == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn compact_store(globals: &GlobalArgs) -> Result<ExitCode> {
    let path = globals.require_data_directory("compact")?;
    match runlog_store::compact_embedded(&path) {
        Err(StoreError::Locked) => {
            bail!("another runlog process holds {}: stop it first", path.display())
        }
        result => Ok(result.map(|()| ExitCode::SUCCESS)?),
    }
}
