//! The payloads of a call to the tool `ask_user`, which a person answers.

use serde::{Deserialize, Serialize};

use crate::payloads::payloads;

pub const ASK_USER_TOOL: &str = "ask_user";

payloads! {
    /// The arguments of `ask_user`.
    #[derive(Default)]
    pub struct Question {
        pub question: String,
        /// Suggested answers. Any other text is accepted too.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub choices: Vec<String>,
        /// Without an answer in this time, the call fails with `QuestionExpired`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub expiry_s: Option<f64>,
    }

    pub struct QuestionAsked {
        pub call_id: String,
        pub question: String,
        pub choices: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub expiry_ms: Option<u64>,
    }

    pub struct QuestionAnswered {
        pub call_id: String,
        pub text: String,
        /// The user who answered, or else the name of the credential.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub by: Option<String>,
    }

    pub struct QuestionExpired {
        pub call_id: String,
    }
}

impl From<&str> for Question {
    fn from(question: &str) -> Self {
        Self { question: question.into(), ..Self::default() }
    }
}
