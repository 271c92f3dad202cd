//! The task that a lease is granted for.

use std::sync::Arc;

use runlog_agent::Definition;
use runlog_common::error::Result;
use runlog_proto::{limits::MAX_INLINE_BYTES, v1};

use crate::{
    ReadOnlyHost, Transition,
    state::{
        TransactionBuffer,
        call::{Call, LeaseToken, Work},
        references::EMPTY_LIST,
        run_record::RunRecord,
    },
    step::{host::OfflineHost, run::Run},
};

pub struct LeasedTask {
    pub message: v1::Task,
    /// The tools of a model request, for which `message` has an empty list. A worker may have them
    /// already.
    pub omitted_tools: Option<OmittedTools>,
}

pub struct OmittedTools {
    pub definition: Arc<Definition>,
    fragment_index: usize,
    /// The offset of the empty list in the event's data.
    offset: usize,
}

impl OmittedTools {
    pub fn get_json(&self) -> &str {
        &self.definition.resolved.fragments[self.fragment_index]
    }
}

impl LeasedTask {
    /// Returns the message with its tools.
    pub fn into_complete_message(mut self) -> v1::Task {
        if let (Some(tools), Some(event)) = (&self.omitted_tools, &mut self.message.event) {
            let range = tools.offset..tools.offset + EMPTY_LIST.len();
            event.data.replace_range(range, tools.get_json());
        }
        self.message
    }
}

impl Run<'_, '_> {
    /// The event that the tasks of `call` carry, and the tools that it lacks.
    pub fn load_task_event(&mut self, call: &Call) -> Result<(v1::Event, Option<OmittedTools>)> {
        let is_model_call = matches!(call.work, Work::Model(_));
        let fragment_index = self.definition.tools_fragment_index.filter(|_| is_model_call);
        let (envelope, data) =
            self.render_event(call.get_sent_seq(), MAX_INLINE_BYTES, fragment_index)?;
        let offset = data.as_ref().and_then(|data| data.omitted_offset);
        let omitted_tools = fragment_index.zip(offset).map(|(fragment_index, offset)| {
            OmittedTools { definition: self.definition.clone(), fragment_index, offset }
        });
        let event = envelope.into_event(&self.key, &self.record, data.map(|data| data.text));
        Ok((event, omitted_tools))
    }
}

/// Rebuilds the task of `token`, without a write. `None` if its lease has ended.
pub fn find_leased_task(
    buffer: &mut TransactionBuffer,
    host: &dyn ReadOnlyHost,
    token: &LeaseToken,
) -> Result<Option<v1::Task>> {
    let record = RunRecord::find(buffer, &token.run)?;
    let Some(record) =
        record.filter(|record| record.incarnation == token.incarnation && !record.is_erased)
    else {
        return Ok(None);
    };
    let mut host = OfflineHost(host);
    let mut transition = Transition::new(buffer, &mut host, 0);
    let mut run = transition.open_run(token.run.clone(), record)?;
    let call = run.get_call(token.call)?.filter(|call| run.is_open() || call.can_outlive_run());
    match call.as_ref().and_then(|call| Some((call, call.get_lease()?))) {
        Some((call, lease)) if lease.secret == token.secret => {
            Ok(Some(run.build_task(call, lease)?.1.into_complete_message()))
        }
        _ => Ok(None),
    }
}
