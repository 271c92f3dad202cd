//! RPCs that list and resolve the tool calls whose outcome is unknown.

use runlog_common::{
    codec::decode,
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_kernel::{
    Command, Resolution,
    state::{
        TransactionBuffer,
        holds::UnresolvedCall,
        keys::{self, RunKey},
        log,
        run_record::RunRecord,
    },
};
use runlog_proto::{
    Json,
    catalog::{ApprovalDecision, Payload},
    limits::MAX_INLINE_BYTES,
    v1::{self, resolve_call_request::Finding},
};

use super::listing::{apply_page_token, build_next_page_token};
use crate::{Caller, Engine};

const PAGE_SIZE: usize = 100;
const MAX_RESULT_BYTES: usize = 64 << 10;

/// Builds the client's view of `call`, with its arguments up to `MAX_INLINE_BYTES`. Returns `None`
/// if it belongs to neither `ancestor` nor a descendant, or if its run is being erased.
fn describe_call(
    buffer: &mut TransactionBuffer,
    tenant: &str,
    call: UnresolvedCall,
    ancestor: &str,
) -> Result<Option<v1::UnresolvedCall>> {
    let run = RunKey::new(tenant, &*call.request.run_id);
    let event = log::read_event(buffer, &run, call.request.seq);
    // An import writes these rows before the run is visible.
    let Some(record) =
        RunRecord::find(buffer, &run)?.filter(|record| record.import_token.is_none())
    else {
        return Ok(None);
    };
    let mut ancestor_ids = record.ancestors.iter().map(|entry| &entry.id).chain([&run.id]);
    if record.is_erased || !ancestor.is_empty() && !ancestor_ids.any(|id| **id == *ancestor) {
        return Ok(None);
    }
    let (event, mut arguments) = (event?, String::new());
    if event.count_data_bytes(&[]) <= MAX_INLINE_BYTES {
        let payload =
            Payload::decode(&event.envelope.event_type, &event.load_data(buffer, &run, &[])?);
        let Ok(Payload::ToolRequested(request)) = payload else {
            let seq = call.request.seq;
            return Err(Error::Corrupt(format!("event {seq} of {run} is not a tool request")));
        };
        arguments = request.arguments.to_string();
    }
    if let Some(seq) = call.correction_seq {
        let data = log::read_event(buffer, &run, seq)?.load_data(buffer, &run, &[])?;
        let decision = serde_json::from_str::<ApprovalDecision>(&data)
            .map_err(|error| Error::Corrupt(format!("event {seq} of {run}: {error}")))?;
        arguments = decision.arguments.unwrap_or_default().to_string();
    }
    Ok(Some(v1::UnresolvedCall {
        run_id: call.request.run_id,
        call_id: call.call_id,
        name: call.identity.tool,
        arguments,
        idempotency_key: call.idempotency_key,
        seq: call.request.seq,
        requested_at: Some(log::convert_to_timestamp(event.envelope.time)),
        agent: record.agent,
        user: record.user,
    }))
}

impl Engine {
    pub async fn list_unresolved(
        &self,
        caller: &Caller,
        request: v1::ListUnresolvedRequest,
    ) -> Result<v1::ListUnresolvedResponse> {
        let transaction = self.db.run_transaction(|buffer| {
            let mut prefix = keys::unresolved_calls_prefix(
                &caller.tenant,
                caller.user.as_deref().unwrap_or_default(),
            );
            if !request.run_id.is_empty() {
                let run = caller.build_run_key(&request.run_id)?;
                prefix = keys::extend(&prefix, &**RunRecord::load(buffer, &run)?.get_root_id(&run));
            }
            let rows = buffer.scan(
                &apply_page_token(KeyRange::from_prefix(&prefix), &request.page_token)?,
                PAGE_SIZE,
            );
            let (mut calls, mut total_bytes, mut limit) = (Vec::new(), 0, PAGE_SIZE);
            for (index, (_, row)) in rows.iter().enumerate() {
                let call = describe_call(buffer, &caller.tenant, decode(row)?, &request.run_id);
                total_bytes +=
                    call.iter().flatten().map(|call| call.arguments.len()).sum::<usize>();
                calls.extend(call.transpose());
                if total_bytes >= MAX_INLINE_BYTES {
                    limit = index + 1;
                    break;
                }
            }
            let calls = calls.into_iter().collect::<Result<_>>()?;
            Ok(v1::ListUnresolvedResponse {
                calls,
                next_page_token: build_next_page_token(&rows, limit),
            })
        });
        transaction.await
    }

    pub async fn resolve_call(
        &self,
        caller: &Caller,
        request: v1::ResolveCallRequest,
    ) -> Result<v1::ResolveCallResponse> {
        names::check_label("call_id", &request.call_id)?;
        let result = match request.finding {
            Some(Finding::Result(text)) => {
                names::check_length("result", &text, MAX_RESULT_BYTES)?;
                Some(Json::parse(&text).map_err(|error| Error::invalid("result", error))?)
            }
            Some(Finding::NoEffect(true)) => None,
            _ => {
                return Err(Error::invalid("finding", "give either `result` or `no_effect: true`"));
            }
        };
        let resolution = Resolution { call_id: request.call_id, result, by: caller.get_subject() };
        self.try_execute_command(Command::ResolveCall {
            run: caller.build_run_key(&request.run_id)?,
            resolution,
        })
        .await?;
        Ok(v1::ResolveCallResponse {})
    }
}
