//! The commands that list and respond to approval requests and questions.

use anyhow::Result;
use futures::StreamExt;
use runlog_sdk::{Client, Code, Json, Run, v1};
use serde::Serialize;

use super::{
    output::{Output, Row, print_diagnostic, to_optional},
    timestamps::format_timestamp,
};

/// The fields that both listings have.
#[derive(Serialize)]
struct RequestFields {
    agent: String,
    user: Option<String>,
    requested_at: Option<String>,
    expires_at: Option<String>,
}

impl RequestFields {
    fn new(agent: String, user: String, times: [Option<prost_types::Timestamp>; 2]) -> Self {
        let [requested_at, expires_at] = times.map(format_timestamp);
        Self { agent, user: to_optional(user), requested_at, expires_at }
    }

    fn format_cells(&self) -> [String; 3] {
        [Some(self.agent.clone()), self.user.clone(), self.expires_at.clone()]
            .map(|cell| cell.unwrap_or("-".into()))
    }
}

#[derive(Serialize)]
struct ApprovalRow {
    run_id: String,
    call_id: String,
    name: String,
    arguments: Json,
    reason: String,
    #[serde(flatten)]
    request: RequestFields,
}

impl Row for ApprovalRow {
    const HEADER: &[&str] = &["RUN", "CALL_ID", "TOOL", "AGENT", "USER", "EXPIRES", "ARGUMENTS"];

    /// The arguments are not truncated, since they are what the user approves.
    fn format_cells(&self) -> Vec<String> {
        let ids = [&self.run_id, &self.call_id, &self.name].map(String::clone);
        [&ids[..], &self.request.format_cells(), &[self.arguments.to_string()]].concat()
    }
}

#[derive(Serialize)]
struct QuestionRow {
    run_id: String,
    call_id: String,
    question: String,
    choices: Vec<String>,
    #[serde(flatten)]
    request: RequestFields,
}

impl Row for QuestionRow {
    const HEADER: &[&str] = &["RUN", "CALL_ID", "AGENT", "USER", "EXPIRES", "QUESTION"];

    fn format_cells(&self) -> Vec<String> {
        let question = match &self.choices[..] {
            [] => self.question.clone(),
            choices => format!("{} [{}]", self.question, choices.join(" | ")),
        };
        let ids = [&self.run_id, &self.call_id].map(String::clone);
        [&ids[..], &self.request.format_cells(), &[question]].concat()
    }
}

/// Fails on an unknown run id, for which a listing would be empty.
async fn find_run(client: &Client, run_id: Option<String>) -> Result<Option<Run>> {
    let Some(run) = run_id.map(|id| client.run(id)) else { return Ok(None) };
    match run.state().await {
        // The scope `approve` can list a run's approvals, but cannot read the run.
        Err(error) if error.code() != Code::PermissionDenied => Err(error.into()),
        _ => Ok(Some(run)),
    }
}

pub async fn list_approvals(
    client: &Client,
    output: &mut Output,
    run_id: Option<String>,
) -> Result<()> {
    let run = find_run(client, run_id).await?;
    let rows = run.map_or_else(|| client.approvals(), |run| run.tree_approvals()).map(|approval| {
        let approval = approval?;
        Ok(ApprovalRow {
            run_id: approval.run_id,
            call_id: approval.call_id,
            name: approval.name,
            arguments: serde_json::from_str(&approval.arguments)?,
            reason: approval.reason,
            request: RequestFields::new(
                approval.agent,
                approval.user,
                [approval.requested_at, approval.expires_at],
            ),
        })
    });
    output.write_rows(rows).await
}

pub async fn list_questions(
    client: &Client,
    output: &mut Output,
    run_id: Option<String>,
) -> Result<()> {
    let run = find_run(client, run_id).await?;
    let rows = run.map_or_else(|| client.questions(), |run| run.questions()).map(|question| {
        let v1::Question {
            run_id,
            call_id,
            question,
            choices,
            agent,
            user,
            asked_at,
            expires_at,
            ..
        } = question?;
        let request = RequestFields::new(agent, user, [asked_at, expires_at]);
        Ok(QuestionRow { run_id, call_id, question, choices, request })
    });
    output.write_rows(rows).await
}

pub async fn approve_call(
    run: &Run,
    call_id: String,
    arguments: Option<Json>,
) -> runlog_sdk::Result<()> {
    let arguments = arguments.map(|json| json.to_string()).unwrap_or_default();
    send_decision(
        run,
        v1::ResolveApprovalRequest { call_id, granted: true, arguments, ..Default::default() },
    )
    .await
}

pub async fn deny_call(run: &Run, call_id: String, reason: String) -> runlog_sdk::Result<()> {
    send_decision(run, v1::ResolveApprovalRequest { call_id, reason, ..Default::default() }).await
}

async fn send_decision(run: &Run, request: v1::ResolveApprovalRequest) -> runlog_sdk::Result<()> {
    let verb = if request.granted { "approved" } else { "denied" };
    match run.resolve_approval(request).await? {
        response if !response.already_decided => {}
        response if response.decided_by.is_empty() => {
            print_diagnostic(format_args!("the call was {verb} already"))
        }
        response => print_diagnostic(format_args!(
            "the call was {verb} already by {:?}",
            response.decided_by
        )),
    }
    Ok(())
}
