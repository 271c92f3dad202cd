//! Finds the approval requests and the questions of a run tree.

use futures::{StreamExt, TryStreamExt, stream};
use runlog_sdk::{Client, Items, Result, Run, catalog::Payload, v1};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RequestKind {
    Approval,
    Question,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RequestId {
    pub kind: RequestKind,
    pub run_id: String,
    pub call_id: String,
}

/// A call that waits for a person.
pub struct Request {
    pub id: RequestId,
    pub description: String,
    pub choices: Vec<String>,
}

pub enum RequestUpdate {
    Pending(Request),
    /// The request no longer waits, for this reason.
    Closed(RequestId, &'static str),
}

impl RequestUpdate {
    fn from_approval(
        run_id: String,
        call_id: String,
        name: &str,
        arguments: &str,
        reason: &str,
    ) -> Self {
        let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
        let id = RequestId { kind: RequestKind::Approval, run_id, call_id };
        let description = format!("approval needed{reason}: {name} {arguments}");
        Self::Pending(Request { id, description, choices: Vec::new() })
    }

    fn from_question(
        run_id: String,
        call_id: String,
        question: &str,
        choices: Vec<String>,
    ) -> Self {
        let id = RequestId { kind: RequestKind::Question, run_id, call_id };
        Self::Pending(Request { id, description: format!("question: {question}"), choices })
    }

    pub fn from_event(event: &v1::Event) -> Option<Self> {
        let is_relevant = ["aaa.approval.", "runlog.question."]
            .iter()
            .any(|prefix| event.r#type.starts_with(prefix));
        let run_id = is_relevant.then(|| event.run_id.clone())?;
        let (kind, call_id, has_expired) = match event.payload().ok()? {
            Payload::ApprovalRequested(call) => {
                return Some(Self::from_approval(
                    run_id,
                    call.call_id,
                    &call.name,
                    call.arguments.as_str(),
                    &call.reason,
                ));
            }
            Payload::QuestionAsked(call) => {
                return Some(Self::from_question(
                    run_id,
                    call.call_id,
                    &call.question,
                    call.choices,
                ));
            }
            Payload::ApprovalGranted(decision) | Payload::ApprovalDenied(decision) => {
                (RequestKind::Approval, decision.call_id, decision.expired)
            }
            Payload::QuestionAnswered(answer) => (RequestKind::Question, answer.call_id, false),
            Payload::QuestionExpired(expiry) => (RequestKind::Question, expiry.call_id, true),
            _ => return None,
        };
        let reason = if has_expired { "expired" } else { "answered elsewhere" };
        Some(Self::Closed(RequestId { kind, run_id, call_id }, reason))
    }
}

/// The requests of `run` and its descendants that are pending now.
pub fn list_pending_requests(run: &Run) -> Items<RequestUpdate> {
    let approvals = run.tree_approvals().map_ok(|call| {
        RequestUpdate::from_approval(
            call.run_id,
            call.call_id,
            &call.name,
            &call.arguments,
            &call.reason,
        )
    });
    let questions = run.questions().map_ok(|call| {
        RequestUpdate::from_question(call.run_id, call.call_id, &call.question, call.choices)
    });
    approvals.chain(questions).boxed()
}

/// Streams the requests of the descendants of `event`'s run: first those pending now, then each
/// change. One subscription covers the whole tree. A call may be reported twice.
pub fn watch_descendant_requests(client: &Client, event: &v1::Event) -> Items<RequestUpdate> {
    let (client, ancestor_id, correlation_id) =
        (client.clone(), event.run_id.clone(), event.correlation_id.clone());
    let updates = async move {
        let changes = client.subscribe(["aaa.approval.*", "runlog.question.*"]).await?;
        let pending_requests = list_pending_requests(&client.run(&ancestor_id));
        let changes = changes.try_filter_map(move |event| {
            let (client, ancestor_id, is_in_tree) =
                (client.clone(), ancestor_id.clone(), event.correlation_id == correlation_id);
            async move {
                let is_descendant_event = is_in_tree
                    && is_descendant(&client, event.run_id.clone(), &ancestor_id).await?;
                Ok(RequestUpdate::from_event(&event).filter(|_| is_descendant_event))
            }
        });
        Result::<_>::Ok(pending_requests.chain(changes))
    };
    stream::once(updates).try_flatten().boxed()
}

async fn is_descendant(client: &Client, mut id: String, ancestor: &str) -> Result<bool> {
    while !id.is_empty() {
        id = client.run(id).state().await?.parent_run_id;
        if id == ancestor {
            return Ok(true);
        }
    }
    Ok(false)
}
