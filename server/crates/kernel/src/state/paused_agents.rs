//! The agents whose new runs start paused.
//!
//! Their names follow the groups in the value of [`keys::groups_key`]. Every transition reads that
//! key, so a start needs no other.

use std::collections::BTreeSet;

use runlog_common::{
    codec::{decode, encode, skip_value},
    error::{Error, ErrorReason, Result},
};

use super::{TransactionBuffer, group::Group, keys};

const MAX_PAUSED_AGENTS: usize = 64;

pub fn load_names(buffer: &mut TransactionBuffer, tenant: &str) -> Result<BTreeSet<String>> {
    let value = buffer.get_hot_key(&keys::groups_key(tenant));
    match value.as_deref().map(skip_value).transpose()? {
        None | Some([]) => Ok(BTreeSet::new()),
        Some(encoded_names) => decode(encoded_names),
    }
}

pub fn set_paused(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    agent: &str,
    is_paused: bool,
) -> Result<()> {
    let mut names = load_names(buffer, tenant)?;
    let is_changed = if is_paused { names.insert(agent.into()) } else { names.remove(agent) };
    if names.len() > MAX_PAUSED_AGENTS {
        let message = format!("a tenant may have {MAX_PAUSED_AGENTS} paused agents, and no more");
        return Err(Error::Rejected(ErrorReason::LimitReached, message));
    }
    if is_changed {
        let encoded_groups = encode(&Group::load_all(buffer, tenant)?);
        write_value(buffer, tenant, &encoded_groups, &names);
    }
    Ok(())
}

/// Replaces the tenant's groups, and keeps its paused agents.
pub fn store_groups(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    encoded_groups: &[u8],
) -> Result<()> {
    let names = load_names(buffer, tenant)?;
    write_value(buffer, tenant, encoded_groups, &names);
    Ok(())
}

fn write_value(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    encoded_groups: &[u8],
    names: &BTreeSet<String>,
) {
    let encoded_names = if names.is_empty() { Default::default() } else { encode(names) };
    buffer.set(keys::groups_key(tenant), [encoded_groups, &encoded_names[..]].concat().into());
}
