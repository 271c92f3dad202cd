//! The payloads that control side effects: approvals, and what at-most-once calls may have done.

use serde::{Deserialize, Serialize};

use crate::{
    Json,
    model::{Message, Role},
    payloads::payloads,
    session::parse_steered_name,
};

/// The `name` of the messages that the server adds to a model request.
const NOTICE_NAME: &str = "runlog-notice";

/// The possible side effect of an at-most-once call that failed after it had started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolEffect {
    /// The outcome is unknown. Every later call to the tool needs approval.
    Unknown,
    /// The tool reported an error. An immediate repeat with equal arguments needs approval.
    Possible,
    /// The tool reported that it changed nothing.
    None,
}

impl ToolEffect {
    /// Returns the text that tells a model which of its next calls will need approval.
    pub fn describe_hold(self) -> Option<&'static str> {
        match self {
            Self::Unknown => Some("Another call to this tool will wait for a person's approval."),
            Self::Possible => Some(
                "The call may have had an effect, so an immediate repeat with the same arguments \
                 will wait for a person's approval.",
            ),
            Self::None => None,
        }
    }
}

payloads! {
    #[derive(Default)]
    pub struct ApprovalDecision {
        pub call_id: String,
        /// The user who decided, or else the name of the credential.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub by: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// The approver's correction, which replaces the arguments of the request.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub arguments: Option<Json>,
        /// The server denied the call, because nobody decided in time.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub expired: bool,
    }

    /// References an event of the same run tree.
    pub struct EventRef {
        pub run_id: String,
        pub seq: u64,
    }

    /// The run ended while an at-most-once call was in progress, so its outcome is unknown.
    pub struct ToolInterrupted {
        pub call_id: String,
        pub name: String,
    }

    /// The manually verified outcome of a call whose outcome was unknown.
    pub struct ToolResolved {
        pub call_id: String,
        pub name: String,
        /// The seq of the call's `aaa.tool.requested`.
        pub request_seq: u64,
        pub no_effect: bool,
        /// Null if the call had no effect.
        pub result: Json,
        /// The user who resolved the call, or else the name of the credential.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub by: Option<String>,
    }

    /// Schedules a notice to the run's model about the `runlog.tool.resolved` at `seq` of `run_id`.
    pub struct ToolNotice {
        pub run_id: String,
        pub seq: u64,
        /// Set for a session with guards, because they do not check its history.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub omits_result: bool,
    }

    /// Calls that are missing from this tree's logs may have taken effect, so `tools` need
    /// approval.
    pub struct ToolsHeld {
        /// `None` means every at-most-once tool.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub tools: Option<Vec<String>>,
        pub reason: String,
    }
}

fn build_notice(text: String) -> Message {
    Message { name: Some(NOTICE_NAME.into()), ..Message::new(Role::User, text) }
}

impl ToolResolved {
    pub fn to_message(&self, omits_result: bool) -> Message {
        let finding = match (self.no_effect, omits_result) {
            (true, _) => "it had no effect".into(),
            (false, true) => "it took effect".into(),
            (false, false) => {
                format!("it took effect, with this result: {}", self.result.to_text())
            }
        };
        let Self { call_id, name, .. } = self;
        build_notice(format!(
            "A person checked the earlier call {call_id} to the tool {name}: {finding}"
        ))
    }
}

impl ApprovalDecision {
    /// The notice that tells a model of corrected arguments, if the decision has any.
    pub fn to_message(&self) -> Option<Message> {
        let (call_id, arguments) = (&self.call_id, self.arguments.as_ref()?);
        let text = format!(
            "A person changed the arguments of the call {call_id} when approving it. Its result is \
             for these arguments: {arguments}"
        );
        Some(build_notice(text))
    }
}

impl Message {
    /// Whether the server added this message, rather than the run's algorithm.
    pub fn is_notice(&self) -> bool {
        self.name
            .as_deref()
            .is_some_and(|name| name == NOTICE_NAME || parse_steered_name(name).is_some())
    }
}
