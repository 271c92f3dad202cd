//! The scheduled job that starts a turn for a session's first queued message.

use runlog_common::{
    error::{Error, ErrorReason, Result},
    kv::Key,
};
use runlog_kernel::{Command, Reply, state::keys::RunKey};

use super::turns::TurnTrigger;
use crate::Engine;

impl Engine {
    /// If the agent cannot run, the turn is cancelled with the cause, so that the message gets a
    /// reply and does not block those behind it.
    pub(crate) async fn start_queued_turn(&self, session: &RunKey, job_key: &Key) -> Result<()> {
        let mut failure = None;
        loop {
            let attempt = async {
                let plan = self
                    .plan_turn(session, TurnTrigger::Queue { failure: failure.as_deref() })
                    .await?;
                let (run, job_key) = (session.clone(), job_key.clone());
                self.execute_command(Command::StartQueuedTurn { run, job_key, plan }).await
            };
            match attempt.await {
                Ok(Reply::Outdated) => {}
                Ok(_) => return Ok(()),
                Err(Error::Rejected(ErrorReason::DefinitionGone, _)) if failure.is_none() => {
                    self.definitions.definition_cache.clear()
                }
                Err(Error::Invalid(cause) | Error::NotFound(cause) | Error::Rejected(_, cause)) => {
                    if failure.replace(format!("the turn cannot start: {cause}")).is_some() {
                        return Err(Error::Invalid(cause));
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }
}
