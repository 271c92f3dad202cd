//! The commands that a foreign runtime has not taken. It gets its steps in groups.
//!
//! An event loop that started all steps at once would finish them at once, so it and the server
//! would take turns. In groups, the server commits one while the loop runs the next.

use std::mem;

use foldhash::HashSet;

use super::Command;

/// A smaller group would cost more in messages and commits than it gains.
const MIN_GROUP_SIZE: usize = 16;
/// Larger groups keep the time linear if many steps are queued.
const MAX_GROUP_COUNT: usize = 4;

#[derive(Default)]
pub(super) struct CommandQueue {
    commands: Vec<Command>,
    /// The number of steps that the runtime has taken since its last flush.
    started_count: usize,
    /// Whether the runtime has been notified, and has not taken the commands since.
    is_notified: bool,
}

impl CommandQueue {
    /// Returns whether the runtime must be notified.
    pub fn push_commands(&mut self, commands: impl IntoIterator<Item = Command>) -> bool {
        self.commands.extend(commands);
        !self.commands.is_empty() && !mem::replace(&mut self.is_notified, true)
    }

    /// Starts the next group. Returns whether the runtime must be notified.
    pub fn start_next_group(&mut self) -> bool {
        self.started_count = 0;
        self.push_commands([])
    }

    /// Withdraws the step `task` if the runtime has not taken it, so that it never starts. Returns
    /// whether the runtime must be notified.
    pub fn cancel_step(&mut self, task: u64) -> bool {
        let is_step =
            |command: &Command| matches!(command, Command::RunStep { task: id, .. } if *id == task);
        let Some(index) = self.commands.iter().position(is_step) else {
            return self.push_commands([Command::CancelStep { task }]);
        };
        self.commands.remove(index);
        false
    }

    /// Keeps the steps that exceed the group's size, and the later commands of their instances.
    pub fn take_commands(&mut self) -> Vec<Command> {
        self.is_notified = false;
        let group_size = MIN_GROUP_SIZE.max(self.commands.len() / MAX_GROUP_COUNT);
        let mut kept_instances = HashSet::default();
        let should_take = |command: &mut Command| match *command {
            Command::RunStep { instance, .. } if self.started_count >= group_size => {
                kept_instances.insert(instance);
                false
            }
            Command::RunStep { .. } => {
                self.started_count += 1;
                true
            }
            Command::Resolve { instance, .. } | Command::Stop { instance } => {
                !kept_instances.contains(&instance)
            }
            Command::Start { .. } | Command::CancelStep { .. } => true,
        };
        self.commands.extract_if(.., should_take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Json;

    fn build_step(instance: u64) -> Command {
        let (idempotency_key, user, traceparent, tracestate) = Default::default();
        Command::RunStep {
            instance,
            handle: 0,
            task: instance + 100,
            arguments: Json::null(),
            changed: false,
            attempt: 1,
            idempotency_key,
            user,
            traceparent,
            tracestate,
        }
    }

    #[test]
    fn steps_past_the_group_wait_for_a_flush_with_their_later_commands() {
        let mut queue = CommandQueue::default();
        assert!(queue.push_commands((0..17).map(build_step)));
        assert!(!queue.push_commands([16, 0].map(|instance| Command::Stop { instance })));
        assert!(matches!(
            queue.take_commands()[15..],
            [Command::RunStep { instance: 15, .. }, Command::Stop { instance: 0 }]
        ));
        assert!(queue.take_commands().is_empty());
        assert!(queue.start_next_group());
        assert!(matches!(
            queue.take_commands()[..],
            [Command::RunStep { instance: 16, .. }, Command::Stop { instance: 16 }]
        ));
        assert!(!queue.start_next_group());
    }

    #[test]
    fn cancelled_step_is_withdrawn_unless_it_was_taken() {
        let mut queue = CommandQueue::default();
        queue.push_commands([0, 1].map(build_step));
        assert!(!queue.cancel_step(100));
        assert!(matches!(queue.take_commands()[..], [Command::RunStep { task: 101, .. }]));
        assert!(queue.cancel_step(101));
        assert!(matches!(queue.take_commands()[..], [Command::CancelStep { task: 101 }]));
    }
}
