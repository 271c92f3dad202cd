//! `GET /v1/runs/ID/events`: a run's log, in the form that `EventSource` can resume.

use axum::response::{IntoResponse, Response, sse::Event};
use http::{HeaderMap, StatusCode, Uri};
use prost::Message;
use prost_reflect::MessageDescriptor;
use runlog_common::error::Error;
use runlog_proto::{
    transcode::{find_message, format_message},
    v1,
};
use serde::Deserialize;

use super::{
    ApiError, Client, PathParameters, Rpc, parameters::parse_query, sse::build_rpc_response,
};

const LAST_EVENT_ID: &str = "last-event-id";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct EventsQuery {
    from_seq: u64,
    previews: bool,
}

/// Returns the seq that follows the header `Last-Event-ID`.
fn parse_resume_seq(headers: &HeaderMap) -> Result<Option<u64>, Error> {
    let Some(header) = headers.get(LAST_EVENT_ID).filter(|header| !header.is_empty()) else {
        return Ok(None);
    };
    let last_seq = header.to_str().ok().and_then(|text| text.parse::<u64>().ok());
    match last_seq.and_then(|seq| seq.checked_add(1)) {
        Some(seq) => Ok(Some(seq)),
        None => Err(Error::invalid(LAST_EVENT_ID, format!("expected a seq, found {header:?}"))),
    }
}

pub async fn stream_events(
    client: Client,
    PathParameters(run_id): PathParameters<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let EventsQuery { from_seq, previews } = parse_query(&uri)?;
    let resume_seq = parse_resume_seq(&headers)?;
    if let Some(resume_seq) = resume_seq {
        let request = v1::GetRunRequest { run_id: run_id.clone() };
        let run = client.call_rpc(Rpc::get_run, request).await?.run.unwrap_or_default();
        // `EventSource` reconnects whenever a stream ends, until it gets this status.
        if run.ended_at.is_some() && resume_seq >= run.next_seq {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
    }
    let request =
        v1::WatchRunRequest { run_id, from_seq: resume_seq.unwrap_or(from_seq), previews };
    let responses = client.call_rpc(Rpc::watch_run, request).await?;
    Ok(build_rpc_response(responses, split_response))
}

fn format_item(descriptor: &MessageDescriptor, item: &impl Message) -> String {
    format_message(descriptor, &item.encode_to_vec()).expect("`descriptor` describes `item`")
}

/// Converts each event and preview to a server-sent event.
fn split_response(response: v1::WatchRunResponse) -> Vec<Event> {
    let [event_descriptor, preview_descriptor] =
        ["Event", "Preview"].map(|name| find_message(name).expect("the descriptors are built in"));
    let events = response.events.iter().map(|event| {
        Event::default().id(event.seq.to_string()).data(format_item(&event_descriptor, event))
    });
    let previews = response.previews.iter().map(|preview| {
        Event::default().event("preview").data(format_item(&preview_descriptor, preview))
    });
    events.chain(previews).collect()
}
