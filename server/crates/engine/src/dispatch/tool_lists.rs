//! The tool lists that a worker with `caches_tool_lists` has been sent on its stream.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use runlog_agent::Definition;
use runlog_kernel::LeasedTask;
use runlog_proto::v1;

/// At either limit the numbers restart at 1, which makes the worker discard its lists.
const MAX_TOTAL_BYTES: usize = 8 << 20;
const MAX_LIST_COUNT: usize = 1024;

#[derive(Default)]
pub struct SentToolLists {
    /// Each list's number, by the address of its definition. The weak reference keeps that address
    /// from being reused.
    numbers: HashMap<usize, (u32, Weak<Definition>)>,
    total_bytes: usize,
}

impl SentToolLists {
    /// Builds the message for `task`, with its tools only if they have not been sent. The worker
    /// must receive the messages in the order of the calls.
    pub fn build_message(&mut self, task: LeasedTask) -> v1::Task {
        let LeasedTask { mut message, omitted_tools } = task;
        let (Some(tools), Some(v1::task::Kind::Model(model))) = (omitted_tools, &mut message.kind)
        else {
            return message;
        };
        let address = Arc::as_ptr(&tools.definition).addr();
        if !self.numbers.contains_key(&address) {
            model.tool_list = tools.get_json().into();
            if self.numbers.len() >= MAX_LIST_COUNT
                || self.total_bytes + model.tool_list.len() > MAX_TOTAL_BYTES
            {
                *self = Self::default();
            }
            self.total_bytes += model.tool_list.len();
            let number = self.numbers.len() as u32 + 1;
            self.numbers.insert(address, (number, Arc::downgrade(&tools.definition)));
        }
        model.tool_list_number = self.numbers[&address].0;
        message
    }
}
