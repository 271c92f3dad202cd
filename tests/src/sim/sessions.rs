//! A client that runs a session, and an operator who changes the policy concurrently.

use std::sync::Arc;

use anyhow::Result;
use runlog_common::error::{Error, ErrorReason};
use runlog_engine::Engine;
use runlog_proto::{session::turn_run_id, v1};

use super::{
    Simulation,
    clients::{ignore_rejection, rpc},
    observer::create_caller,
    scenario::{Job, PolicyChange},
};

impl Simulation {
    pub(super) async fn create_session(&self, job: &Job) -> Result<()> {
        let v1::StartRunRequest { run_id, agent, budget, .. } = job.start_request.clone();
        let request =
            v1::CreateSessionRequest { session_id: run_id, agent, budget, ..Default::default() };
        rpc!(self, job.tenant, create_session, request)?;
        Ok(())
    }

    /// Sends each message once the previous one has its reply, and then closes the session.
    pub(super) async fn send_messages(&self, job: &Job) -> Result<()> {
        let (tenant, session_id) = (job.tenant, &job.start_request.run_id);
        for (turn, (text, cancel_after_ms)) in (0..).zip(&job.messages) {
            let run_id = turn_run_id(session_id, turn);
            if self.history.borrow().redefined_tenants.contains(tenant) {
                self.history
                    .borrow_mut()
                    .turns_after_change
                    .insert((tenant.into(), run_id.clone()));
            }
            let request = v1::SendMessageRequest {
                session_id: session_id.clone(),
                text: text.clone(),
                nonce: run_id.clone(),
                ..Default::default()
            };
            let send_request = async |engine: Arc<Engine>| {
                engine.send_message(&create_caller(tenant), request.clone()).await.map(drop)
            };
            match self.call_rpc(send_request).await {
                Err(Error::Rejected(ErrorReason::RunEnded, _)) => break,
                result => result?,
            }
            if let Some(after_ms) = *cancel_after_ms {
                self.environment.sleep_random(after_ms..after_ms + 1).await;
                let request =
                    v1::CancelRunRequest { run_id: run_id.clone(), reason: String::new() };
                rpc!(self, tenant, cancel_run, request)?;
            }
            self.watch_run(tenant, &run_id).await?;
        }
        let request =
            v1::CloseSessionRequest { session_id: session_id.clone(), reason: String::new() };
        ignore_rejection(ErrorReason::RunEnded, rpc!(self, tenant, close_session, request))?;
        Ok(())
    }

    /// Restarts every server with the new configuration, and then applies the new agent.
    pub(super) async fn change_policy(&self, change: &PolicyChange) -> Result<()> {
        self.environment.sleep_random(change.after_ms..change.after_ms + 1).await;
        self.environment.log_trace(format_args!("the policy changes"));
        self.config.replace(change.config.clone());
        self.servers.iter().for_each(|server| server.process.borrow().kill_token.cancel());
        // No commit that an old server has sent can be applied after this.
        self.database.fail_until(self.environment.now() + 2);
        self.environment.sleep_random(1..2).await;
        let records = self.observer.read_records(&self.scenario.list_tenants())?;
        let log_lengths =
            records.into_iter().map(|(run_key, record)| (run_key, record.run.next_seq));
        self.history.borrow_mut().log_lengths_at_change = Some(log_lengths.collect());
        for tenant in self.scenario.list_tenants() {
            rpc!(
                self,
                tenant,
                put_agent,
                v1::PutAgentRequest { definition: change.agent.clone() }
            )?;
            self.history.borrow_mut().redefined_tenants.insert(tenant);
        }
        Ok(())
    }
}
