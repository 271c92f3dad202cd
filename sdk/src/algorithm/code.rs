//! An agent's code without a worker or server, for checking it against a recorded log.

use std::sync::Arc;

use futures::FutureExt;

use super::{
    instance::CachedInstance,
    program::{MachineFactory, Program},
    replay_buffer::is_subscribed_to,
};
use crate::{Failure, catalog::Payload, v1};

/// A durable function or an [`Algorithm`](super::Algorithm), from
/// [`Worker::algorithms`](crate::Worker::algorithms).
#[derive(Clone)]
pub struct Code(pub(crate) Arc<Program>);

impl Code {
    pub fn is_for(&self, agent: &str) -> bool {
        self.0.group.name.strip_prefix(crate::ids::ALGORITHM_PREFIX) == Some(agent)
    }

    /// Returns a function that replays a run from its start. Call it with each event of the log in
    /// order, and the logged actions for that event. It returns the actions that the code takes.
    pub fn replay(
        &self,
    ) -> impl FnMut(&v1::Event, &[Payload]) -> Result<Vec<Payload>, Failure> + '_ {
        let mut instance = match &self.0.factory {
            MachineFactory::Native(create_machine) => Some(CachedInstance::new(create_machine())),
            MachineFactory::Foreign(_) => None,
        };
        move |event, logged_actions| match &mut instance {
            None => Err(Failure::new("Unsupported", "a foreign function needs a server to replay")),
            Some(_) if !is_subscribed_to(&self.0.group, event) => Ok(Vec::new()),
            Some(instance) => {
                let replay = instance.replay(event.clone(), logged_actions.to_vec());
                replay.now_or_never().expect("native code is never pending")
            }
        }
    }
}
