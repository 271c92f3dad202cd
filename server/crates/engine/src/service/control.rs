//! RPCs that pause and resume a run, and change its budget.

use runlog_common::error::{Error, ErrorReason, Result};
use runlog_config::Scope;
use runlog_kernel::{
    Command, ControlAction,
    state::{paused_agents, run_record::RunRecord},
};
use runlog_proto::{catalog::Budget, v1};

use super::input;
use crate::{Caller, Engine};

impl Engine {
    async fn control_run(
        &self,
        caller: &Caller,
        run_id: &str,
        action: ControlAction,
    ) -> Result<Option<v1::Run>> {
        let run = caller.build_run_key(run_id)?;
        let command = Command::Control { run: run.clone(), action, by: caller.get_subject() };
        self.try_execute_command(command).await?;
        self.load_run_with_waits(&run).await.map(Some)
    }

    pub async fn pause_run(
        &self,
        caller: &Caller,
        request: v1::PauseRunRequest,
    ) -> Result<v1::PauseRunResponse> {
        let run = self.control_run(caller, &request.run_id, ControlAction::Pause).await?;
        Ok(v1::PauseRunResponse { run })
    }

    pub async fn resume_run(
        &self,
        caller: &Caller,
        request: v1::ResumeRunRequest,
    ) -> Result<v1::ResumeRunResponse> {
        if !caller.has_scope(Scope::Admin) {
            self.check_agent_not_paused(caller, &request.run_id).await?;
        }
        let run = self.control_run(caller, &request.run_id, ControlAction::Resume).await?;
        Ok(v1::ResumeRunResponse { run })
    }

    /// Pausing an agent needs `admin`, so a lesser scope must not undo it.
    async fn check_agent_not_paused(&self, caller: &Caller, run_id: &str) -> Result<()> {
        let run = caller.build_run_key(run_id)?;
        let transaction = self.db.run_transaction(|buffer| {
            let mut agent_names = paused_agents::load_names(buffer, &run.tenant)?;
            Ok(agent_names.take(&RunRecord::load(buffer, &run)?.agent))
        });
        transaction.await?.map_or(Ok(()), |agent| {
            let message = format!("the agent {agent:?} is paused, so this needs the scope `admin`");
            Err(Error::Rejected(ErrorReason::Denied, message))
        })
    }

    pub async fn update_budget(
        &self,
        caller: &Caller,
        request: v1::UpdateBudgetRequest,
    ) -> Result<v1::UpdateBudgetResponse> {
        let changes = input::parse_budget(request.budget)?;
        if changes == Budget::default() {
            return Err(Error::invalid("budget", "at least one field must be set"));
        }
        let action = ControlAction::UpdateBudget(changes);
        Ok(v1::UpdateBudgetResponse {
            run: self.control_run(caller, &request.run_id, action).await?,
        })
    }
}
