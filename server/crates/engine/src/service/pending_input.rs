//! Lists the calls that wait for a person, oldest first.

use runlog_common::{
    codec::decode,
    error::{Error, Result, try_collect_all},
    kv::KeyRange,
    names,
};
use runlog_kernel::state::{
    TransactionBuffer,
    keys::{self, RunKey},
    log,
    pending_input::{InputKind, ListingPosition, ListingScope, PendingInput},
    run_record::RunRecord,
};
use runlog_proto::{catalog::Payload, limits::MAX_INLINE_BYTES};

use super::listing::{apply_page_token, build_next_page_token};
use crate::{Caller, Engine};

const PAGE_SIZE: usize = 100;

pub(super) struct InputFilter<'a> {
    pub kind: InputKind,
    /// Empty for every run that the caller can access.
    pub run_id: &'a str,
    /// A session's descendants are always included.
    pub includes_descendants: bool,
    pub page_token: &'a str,
}

pub(super) struct WaitingCall {
    pub run: RunKey,
    pub call_id: String,
    pub agent: String,
    pub user: String,
    pub input: PendingInput,
    /// The event at `input.seq`, unless it is over `MAX_INLINE_BYTES`.
    pub payload: Option<Payload>,
}

/// Returns `None` if the call's run has ended, and its rows are about to be removed.
fn load_waiting_call(
    buffer: &mut TransactionBuffer,
    kind: InputKind,
    run: RunKey,
    call_id: String,
) -> Result<Option<WaitingCall>> {
    let input = buffer.read::<PendingInput>(&kind.build_key(&run, &call_id))?;
    let record = RunRecord::find(buffer, &run)?.filter(|record| record.end.is_none());
    Ok(input.zip(record).map(|(input, RunRecord { agent, user, .. })| WaitingCall {
        run,
        call_id,
        agent,
        user,
        input,
        payload: None,
    }))
}

fn load_payload(buffer: &mut TransactionBuffer, call: &WaitingCall) -> Result<Payload> {
    let event = log::read_event(buffer, &call.run, call.input.seq)?;
    Payload::decode(&event.envelope.event_type, &event.load_data(buffer, &call.run, &[])?).map_err(
        |error| Error::Corrupt(format!("event {} of {}: {error}", call.input.seq, call.run)),
    )
}

impl Engine {
    /// Returns one page, and the token for the next.
    pub(super) async fn list_waiting_calls(
        &self,
        caller: &Caller,
        filter: InputFilter<'_>,
    ) -> Result<(Vec<WaitingCall>, String)> {
        let run =
            names::to_non_empty(filter.run_id).map(|id| caller.build_run_key(id)).transpose()?;
        // The caller's access to the run has been checked, and its descendants have the same user.
        let scope = match (&run, &caller.user) {
            (Some(run), _) => ListingScope::Run(&run.id),
            (None, Some(user)) => ListingScope::User(user),
            (None, None) => ListingScope::Tenant,
        };
        let full_range =
            KeyRange::from_prefix(&filter.kind.build_listing_prefix(&caller.tenant, scope));
        let range = apply_page_token(full_range.clone(), filter.page_token)?;
        let transaction = self.db.run_transaction(|buffer| {
            let rows = buffer.scan(&range, PAGE_SIZE);
            let record =
                run.as_ref().map(|run| RunRecord::find(buffer, run)).transpose()?.flatten();
            let is_exact = !filter.includes_descendants
                && record.is_some_and(|record| record.session.is_none());
            let (mut calls, mut total_bytes, mut limit) = (Vec::new(), 0, PAGE_SIZE);
            for (index, (key, call_id)) in rows.iter().enumerate() {
                let (_, run_id, _): ListingPosition = keys::unpack_suffix(&full_range, key)?;
                if is_exact && run_id != filter.run_id {
                    continue;
                }
                let run = RunKey::new(caller.tenant.clone(), run_id);
                let call = load_waiting_call(buffer, filter.kind, run, decode(call_id)?)?;
                total_bytes +=
                    call.as_ref().map_or(0, |call| call.input.byte_count.min(MAX_INLINE_BYTES));
                calls.extend(call);
                if total_bytes >= MAX_INLINE_BYTES {
                    limit = index + 1;
                    break;
                }
            }
            let small_calls =
                calls.iter_mut().filter(|call| call.input.byte_count <= MAX_INLINE_BYTES);
            try_collect_all::<_, ()>(small_calls.map(|call| {
                load_payload(buffer, call).map(|payload| call.payload = Some(payload))
            }))?;
            Ok((calls, build_next_page_token(&rows, limit)))
        });
        transaction.await
    }
}
