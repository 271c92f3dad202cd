//! Exports and imports memories.

use foundationdb_tuple::Element;
use runlog_common::{
    codec::{decode, split_by_bytes},
    error::{Error, Result},
    kv::{Key, KeyRange},
    names,
};
use runlog_kernel::state::{TransactionBuffer, keys};
use serde::{Deserialize, Serialize};

use super::{MemoryRecord, Scope, WORDS_PER_TRANSACTION, build_key_range};
use crate::db::Db;

const PAGE_SIZE: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct ExportedMemory {
    user: String,
    memory: MemoryRecord,
}

impl ExportedMemory {
    pub fn id(&self) -> &str {
        &self.memory.id
    }

    pub fn validate(&self) -> Result<()> {
        names::check_label("user", &self.user).and_then(|()| self.memory.validate())
    }
}

/// Reads a page of the tenant's memories from `start_key`, and returns the next page's key. Returns
/// `None` at the end.
pub fn read_page(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    start_key: &Key,
) -> Result<Option<(Vec<ExportedMemory>, Key)>> {
    let full_range = build_key_range(tenant, None);
    let Some((key, _)) = buffer.scan(&full_range.clone().with_start(start_key.clone()), 1).pop()
    else {
        return Ok(None);
    };
    let Some(Element::String(user)) =
        keys::unpack_suffix::<Vec<Element>>(&full_range, &key)?.into_iter().next()
    else {
        return Err(Error::Corrupt("a memory's key has no user".into()));
    };
    let record_range: KeyRange =
        Scope::new(tenant, &user).build_record_range().with_start(start_key.clone());
    let rows = buffer.scan(&record_range, PAGE_SIZE);
    let next_key = match rows.len() {
        PAGE_SIZE => record_range.get_scanned_range(&rows, PAGE_SIZE).end,
        _ => build_key_range(tenant, Some(&user)).end,
    };
    let memories = rows
        .iter()
        .map(|(_, value)| Ok(ExportedMemory { user: user.to_string(), memory: decode(value)? }));
    Ok(Some((memories.collect::<Result<_>>()?, next_key)))
}

/// Stores the `memories` whose ids are not in use. Returns how many were added.
pub async fn restore_memories(db: &Db, memories: &[(String, ExportedMemory)]) -> Result<u64> {
    let (mut added_count, count_words) =
        (0, |(_, entry): &(String, ExportedMemory)| 1 + entry.memory.count_words());
    for batch in split_by_bytes(memories, WORDS_PER_TRANSACTION, count_words).collect::<Vec<_>>() {
        let transaction = db.run_transaction(|buffer| {
            let mut added_count = 0;
            for (tenant, ExportedMemory { user, memory }) in batch {
                let scope = Scope::new(tenant, user);
                if scope.read_record(buffer, &memory.id)?.is_none() {
                    scope.replace_record(buffer, &memory.id, Some(memory))?;
                    added_count += 1;
                }
            }
            Ok(added_count)
        });
        added_count += transaction.await?;
    }
    Ok(added_count)
}
