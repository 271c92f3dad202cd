//! Bulk operations: an action on every run that matches a filter, as durable work.

mod execution;
mod record;

use std::sync::Arc;

use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::KeyRange,
    names::{self, to_non_empty},
};
use runlog_config::redaction::Redactor;
use runlog_kernel::state::{keys, paused_agents};
use runlog_proto::v1;

use self::record::{Action, Operation, OperationRequest};
use crate::{
    Caller, Engine,
    service::{
        input,
        listing::{RunFilter, apply_page_token, build_next_page_token},
    },
};

const LIST_PAGE_SIZE: usize = 100;

fn parse_request(
    request: v1::StartBulkOperationRequest,
    redactor: Option<&Redactor>,
) -> Result<OperationRequest> {
    let action = match request.action() {
        v1::BulkAction::Unspecified => return Err(Error::invalid("action", "it is not set")),
        v1::BulkAction::Pause => Action::Pause,
        v1::BulkAction::Resume => Action::Resume,
        v1::BulkAction::Retry => {
            to_non_empty(&request.model).map(names::split_model).transpose()?;
            Action::Retry { model: request.model, budget: input::parse_budget(request.budget)? }
        }
        v1::BulkAction::Cancel => {
            let mut reason = input::parse_cancel_reason(&request.reason)?;
            // The operation is stored before any of its commands is redacted.
            if let Some(redactor) = redactor {
                redactor.redact_text(&mut reason);
            }
            Action::Cancel { reason }
        }
    };
    let filter = RunFilter::parse(request.filter.unwrap_or_default())?;
    if filter == RunFilter::default() {
        return Err(Error::invalid("filter", "at least one field must be set"));
    }
    Ok(OperationRequest { action, filter, is_dry_run: request.dry_run })
}

fn check_operation_id(id: &str) -> Result<()> {
    names::check_run_id(id).map_err(|error| Error::invalid("operation_id", error))
}

impl Engine {
    pub async fn start_bulk_operation(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::StartBulkOperationRequest,
    ) -> Result<v1::StartBulkOperationResponse> {
        let id = self.ensure_id(&request.operation_id);
        check_operation_id(&id)?;
        let key = Operation::build_key(&caller.tenant, &id);
        let request = parse_request(request, self.config().redactor.as_ref())?;
        let new_operation = Operation {
            tenant: caller.tenant.clone(),
            id,
            remaining_statuses: request.list_statuses()?,
            request,
            by: caller.get_subject(),
            started_at: self.now(),
            ended_at: None,
            executor_token: self.generate_random_u64(),
            job_due_at: 0,
            page_token: String::new(),
            applied_count: 0,
            failed_count: 0,
            run_ids: Vec::new(),
            failures: Vec::new(),
        };
        let request = &new_operation.request;
        let transaction = self.db.run_transaction(|buffer| {
            if let Some(operation) = buffer.read::<Operation>(&key)? {
                return Ok(operation);
            }
            if let (Some(agent), Action::Pause | Action::Resume) =
                (request.get_whole_agent(), &request.action)
            {
                let is_paused = request.action == Action::Pause;
                paused_agents::set_paused(buffer, &caller.tenant, agent, is_paused)?;
            }
            Ok(self.store_operation(buffer, new_operation.clone(), None))
        });
        let operation = transaction.await?;
        if operation.request != *request {
            let message =
                format!("operation {:?} exists already, with other settings", operation.id);
            return Err(Error::Rejected(ErrorReason::RunExists, message));
        }
        if operation.executor_token == new_operation.executor_token {
            self.spawn_operation(operation.clone());
        }
        Ok(v1::StartBulkOperationResponse { operation: Some(operation.into()) })
    }

    pub async fn get_bulk_operation(
        &self,
        caller: &Caller,
        request: v1::GetBulkOperationRequest,
    ) -> Result<v1::GetBulkOperationResponse> {
        let id = &request.operation_id;
        check_operation_id(id)?;
        let key = Operation::build_key(&caller.tenant, id);
        let operation = self.db.run_transaction(|buffer| buffer.read::<Operation>(&key)).await?;
        let operation =
            operation.ok_or_else(|| Error::NotFound(format!("there is no operation {id:?}")))?;
        Ok(v1::GetBulkOperationResponse { operation: Some(operation.into()) })
    }

    pub async fn list_bulk_operations(
        &self,
        caller: &Caller,
        request: v1::ListBulkOperationsRequest,
    ) -> Result<v1::ListBulkOperationsResponse> {
        let range = KeyRange::from_prefix(&keys::bulk_operations_prefix(&caller.tenant));
        let range = apply_page_token(range, &request.page_token)?;
        let transaction = self.db.run_transaction(|buffer| {
            Ok((
                buffer.scan(&range, LIST_PAGE_SIZE),
                paused_agents::load_names(buffer, &caller.tenant)?,
            ))
        });
        let (rows, agent_names) = transaction.await?;
        let summarize = |operation: Operation| {
            Operation { run_ids: Vec::new(), failures: Vec::new(), ..operation }.into()
        };
        Ok(v1::ListBulkOperationsResponse {
            operations: rows
                .iter()
                .map(|(_, row)| decode(row).map(summarize))
                .collect::<Result<_>>()?,
            next_page_token: build_next_page_token(&rows, LIST_PAGE_SIZE),
            paused_agents: agent_names.into_iter().collect(),
        })
    }
}
