//! The questions of `ask_user` that wait for an answer.

use crate::{Client, Items, Result, Run, listing::paginate, v1};

impl Client {
    /// The tenant's pending questions, oldest first.
    pub fn questions(&self) -> Items<v1::Question> {
        paginate!(self, v1::ListQuestionsRequest::default(), questions)
    }
}

impl Run {
    /// The pending questions of this run and its descendants, oldest first.
    pub fn questions(&self) -> Items<v1::Question> {
        let request = v1::ListQuestionsRequest { run_id: self.id.clone(), ..Default::default() };
        paginate!(self.client, request, questions)
    }

    /// Answers this run's question `call_id`.
    pub async fn answer(&self, call_id: impl Into<String>, text: impl Into<String>) -> Result<()> {
        let (run_id, call_id, text) = (self.id.clone(), call_id.into(), text.into());
        let request = v1::AnswerQuestionRequest { run_id, call_id, text };
        self.client.call_unary(request).await.map(drop)
    }
}
