//! Fails queued calls whose tool, provider, validator or memory store was removed from the server.

use futures::future::try_join_all;
use runlog_agent::split_queue;
use runlog_common::{codec::decode, error::Result, kv::KeyRange};
use runlog_config::Api;
use runlog_kernel::{
    Command,
    state::{
        index::QueuedCall,
        keys::{self, RunKey},
    },
};
use runlog_tool_catalog::ToolStatus;

use crate::Engine;

const PAGE_SIZE: usize = 256;

impl Engine {
    /// The reason why the built-in `queue` has no executor, or `None` if it has one.
    fn explain_removal(&self, queue: &str) -> Option<String> {
        let (config, (_, kind, name)) = (self.config(), split_queue(queue));
        let is_served = match kind {
            "tool" => match self.definitions.built_in_tools.read().get_status(name) {
                ToolStatus::Unusable(reason) => return Some(reason),
                status => status != ToolStatus::Absent,
            },
            "model" => {
                config.providers.get(name).is_some_and(|entry| !matches!(entry.api, Api::Worker))
            }
            "validator" => config.validators.get(name).is_some_and(|entry| entry.is_built_in()),
            "memory" => config.memory.is_built_in(),
            _ => true,
        };
        (!is_served).then(|| format!("the server no longer has the {kind} {name:?}"))
    }

    /// The built-in queues that have calls and no executor, each with the reason.
    pub(super) async fn find_unserved_queues(&self) -> Result<Vec<(String, String)>> {
        let mut unserved_queues = Vec::new();
        // `/` follows `.`, so these are the names that begin with `server.`.
        let mut remaining_range =
            KeyRange { begin: keys::queue_prefix("server."), end: keys::queue_prefix("server/") };
        while let Some((key, _)) = self.db.read_page(&mut remaining_range, 1).await?.pop() {
            let (queue, ..) = RunKey::parse_queued_call_key(&key)?;
            remaining_range =
                remaining_range.with_start(KeyRange::from_prefix(&keys::queue_prefix(&queue)).end);
            unserved_queues.extend(self.explain_removal(&queue).map(|reason| (queue, reason)));
        }
        Ok(unserved_queues)
    }

    pub(super) async fn reject_queued_calls(&self, queues: Vec<(String, String)>) -> Result<()> {
        for (queue, reason) in queues {
            let mut remaining_range = KeyRange::from_prefix(&keys::queue_prefix(&queue));
            while remaining_range.begin < remaining_range.end {
                let mut commands = Vec::new();
                for (key, value) in self.db.read_page(&mut remaining_range, PAGE_SIZE).await? {
                    let queued_call: QueuedCall = decode(&value)?;
                    if self.should_execute(&queued_call.run.tenant, &queued_call.root) {
                        let reason = reason.clone();
                        commands.push(self.execute_command(Command::RejectCall {
                            queued_call,
                            key,
                            reason,
                        }));
                    }
                }
                try_join_all(commands).await?;
            }
        }
        Ok(())
    }
}
